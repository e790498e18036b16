"""The routes of jobs on a live cluster."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import pytest

from hasched.model.codes import OutcomeCode, SkipCode
from hasched.model.decisions import ReasonCode
from tests.controller.api.wire import event_stream


def ids_of(cluster, path="/v1/jobs", **query):
    return [job["id"] for job in cluster.api("GET", path, query=query)["jobs"]]


def test_a_job_through_a_follower_with_its_event_log(cluster):
    follower = cluster.followers()[0]
    status, answer, headers = cluster.http(
        "POST", "/v1/jobs", {"jobs": [{"command": ["sh", "-c", "exit 3"]}]}, to=follower
    )
    assert (status, answer["warnings"]) == (200, [])
    assert headers["X-Hasched-Leader"] == cluster.http("GET", "/healthz")[1]["url"]

    waited = cluster.http("POST", "/v1/jobs/wait", {"ids": answer["ids"]}, to=follower)[1]
    assert waited["finished"] and waited["counts"]["failed"] == 1 and waited["jobs"][0]["exit_code"] == 3
    job = cluster.http("GET", f"/v1/jobs/{answer['ids'][0]}", to=follower)[1]
    assert (job["state"], job["exit_code"], job["attempt"], job["allocation"][0]["tasks"]) == ("failed", 3, 1, 1)
    events = [line["text"] for line in job["story"]]
    assert [text.split()[0] for text in events] == ["submitted", "attempt", "attempt", "ended"]
    assert "with code 3" in events[2]
    assert ids_of(cluster, "/v1/history", order="desc", limit=1) == answer["ids"]


def test_a_retried_key_gets_its_first_answer_even_where_the_job_would_now_be_refused(cluster):
    cluster.apply_config("[queues.normal]\ndefault = true\n[queues.brief]")
    body, key = {"jobs": [{"command": ["true"], "hold": True, "queue": "brief"}]}, {"Idempotency-Key": "nightly"}
    first = cluster.http("POST", "/v1/jobs", body, headers=key)[1]
    assert "brief" in cluster.apply_config("")["warnings"][0]

    assert cluster.http("POST", "/v1/jobs", body)[0] == 400
    assert cluster.http("POST", "/v1/jobs", body, headers=key, to=cluster.followers()[0])[1] == first
    assert cluster.http("POST", "/v1/jobs", {"jobs": [{"command": ["false"]}]}, headers=key)[0] == 409
    assert [queue["jobs"]["held"] for queue in cluster.api("GET", "/v1/queues")["queues"]] == [0, 1]


def test_a_job_that_never_fits_draws_a_warning_or_is_refused_when_strict(cluster):
    body = {"jobs": [{"command": ["true"], "cpus": 64}]}
    assert cluster.http("POST", "/v1/jobs?strict=1", body)[0] == 400
    rehearsed = cluster.api("POST", "/v1/jobs", body, query={"dry_run": 1})
    assert rehearsed["ids"] == [] == ids_of(cluster, state="active")

    submitted = cluster.api("POST", "/v1/jobs", body)
    assert submitted["warnings"] == rehearsed["warnings"] != []
    assert cluster.api("GET", f"/v1/jobs/{submitted['ids'][0]}/why")["reason"]["code"] == "never_fits"
    assert cluster.api("GET", "/v1/jobs?state=pending&reasons")["jobs"][0]["reason_code"] == "never_fits"


def test_an_array_is_one_row_unless_expanded(cluster, held):
    array = held(array="10-1000009")
    (row,) = cluster.api("GET", "/v1/jobs?state=held")["jobs"]
    assert (row["id"], row["array"]["counts"]["held"]) == (array, 10**6)
    assert ids_of(cluster, state="held", expand=1, order="desc", limit=2) == [array + 10**6, array + 10**6 - 1]
    assert cluster.job(f"{array}_12")["id"] == array + 3

    assert cluster.api("POST", "/v1/jobs/cancel", {"ids": [f"{array}_11"]})["count"] == 1
    assert ids_of(cluster, ids=array, expand=1, state="held", limit=2) == [array + 1, array + 3]


def test_a_bulk_cancel_is_answered_only_when_it_is_all_done(cluster):
    for _ in range(3):
        cluster.api("POST", "/v1/jobs", {"jobs": [{"command": ["true"], "hold": True, "name": "bulk"}] * 1000})
    assert cluster.api("POST", "/v1/jobs/cancel", {"name": "bulk"})["more"]
    assert cluster.status()["jobs"]["held"] == 0


def test_an_update(cluster, held):
    path = f"/v1/jobs/{held()}"
    job = cluster.api("PATCH", path, {"changes": {"priority": 7, "warning": {"signal": "sigusr1"}}})
    assert (job["priority"], job["spec"]["warning"]["signal"]) == (7, "USR1")
    for changes in ({}, {"priorty": 1}, {"priority": "high"}, {"requests": ["span["]}, {"command": ["false"]}):
        assert cluster.http("PATCH", path, {"changes": changes})[0] == 400


def test_a_wait_times_out_or_is_woken(cluster, held):
    array = held(array="1-2")
    body = {"ids": [f"{array}_2"], "timeout": 0.05}
    assert cluster.api("POST", "/v1/jobs/wait", body)["finished"] is False
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(cluster.http, "POST", "/v1/jobs/wait", body | {"timeout": 25})
        cluster.api("POST", "/v1/jobs/cancel", {"ids": [array]})
        assert waiting.result()[1]["jobs"][0]["state"] == "cancelled"


def test_events_tell_each_change_and_resume_after_the_last_one_seen(cluster, held):
    with event_stream(cluster, cluster.followers()[0], "kinds=job&user=alice") as events:
        held("bob")
        first, second = held("alice"), held("alice")
        seen, kind, data = next(events)
    assert (kind, data["id"], data["state"]) == ("job", first, "held")

    version = cluster.apply_config("[cluster]\nname = 'renamed'")["version"]
    with event_stream(cluster, cluster.leader(), "kinds=job,config", {"Last-Event-ID": seen}) as events:
        assert next(events)[2]["id"] == second
        assert next(events)[1:] == ("config", {"version": version})
    with event_stream(cluster, cluster.leader(), headers={"Last-Event-ID": "99-1-0"}) as events:
        assert next(events)[1] == "reset"


def test_a_stream_and_a_long_poll_end_when_their_token_is_revoked(cluster, new_token, held):
    token = new_token("alice")
    headers = {"Authorization": f"Bearer {token['secret']}"}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(cluster.http, "POST", "/v1/jobs/wait", {"ids": [held()]}, token=token["secret"])
        with event_stream(cluster, cluster.followers()[0], "kinds=config", headers) as events:
            cluster.api("DELETE", f"/v1/tokens/{token['id']}")
            assert list(events) == []
        assert waiting.result()[0] == 401


@pytest.mark.parametrize("kind", [OutcomeCode, ReasonCode, SkipCode], ids=["outcome", "reason", "skip"])
def test_every_code_is_documented(kind):
    page = (Path(__file__).parents[3] / "docs" / "programs/api.md").read_text().partition("\n## Codes\n")[2]
    assert [code for code in get_args(kind) if code and f"`{code}`" not in page] == []
