"""Bad requests get a clear error, from the leader and through a follower, and change nothing."""

import json
from contextlib import closing

import pytest

from hasched.model.api import MAX_BODY
from tests.controller.api.wire import ask, bearer, connect


def job(**fields):
    return {"jobs": [{"command": ["true"], "hold": True, **fields}]}


BAD_SUBMITS = {
    "cut short": (b'{"jobs": [', "not valid JSON"),
    "not JSON": (b"command=true", "not valid JSON"),
    "trailing text": (json.dumps(job()).encode() + b" x", "trailing"),
    "empty": (b"", "missing field 'jobs'"),
    "a list": ([], "the body: expected an object, got a list"),
    "no jobs": ({"jobs": []}, "jobs: must not be empty"),
    "too many jobs": ({"jobs": job()["jobs"] * 1001}, "jobs: expected a list of at most 1,000 items"),
    "no command": ({"jobs": [{}]}, "jobs[0]: missing field 'command'"),
    "command as text": (job(command="true"), "jobs[0].command: expected a list, got text"),
    "empty program": (job(command=[""]), "the first word is empty"),
    "unknown field": (job(time_limt=5), "unknown field 'time_limt'; did you mean 'time_limit'?"),
    "unknown inner field": (
        job(after=[{"job": 1, "eech": True}]),
        "jobs[0].after[0]: unknown field 'eech'; did you mean 'each'?",
    ),
    "unknown word": (job(on_lost="requeu"), "did you mean 'requeue'?"),
    "a flag as a number": (job(cpus=True), "jobs[0].cpus: expected a whole number or null, got true or false"),
    "negative": (job(cpus=-1), "jobs[0].cpus: expected a whole number of at least 1"),
    "a fraction": (job(cpus=1.5), "jobs[0].cpus: expected a whole number or null, got a number with a decimal point"),
    "no time": (job(time_limit=0), "jobs[0].time_limit: expected a number above 0"),
    "too much time": (job(time_limit=1e12), "jobs[0].time_limit: expected a number of at most 315,360,000"),
    "a long name": (job(name="x" * 300), "jobs[0].name: expected text of at most 256 characters"),
    "a number as a variable": (job(env={"A": 1}), "a value in jobs[0].env: expected text, got a whole number"),
    "huge": (job(priority=10**30), "jobs[0].priority"),
    "NaN": (job(time_limit=float("nan")), "JSON has no NaN"),
    "overflowing": (b'{"jobs": [{"command": ["true"], "begin": 1e999}]}', "jobs[0].begin"),
    "NUL in an argument": (job(command=["echo", "a\0b"]), "jobs[0].command[1]: holds a NUL byte"),
    "NUL in a value": (job(env={"A": "\0"}), "jobs[0].env.A: holds a NUL byte"),
    "NUL in a path": (job(stdout="a\0"), "jobs[0].stdout: holds a NUL byte"),
    "bad variable": (job(env={"A=B": ""}), "'A=B' cannot be the name of a variable"),
    "bad signal": (job(warning={"signal": "USER1"}), "did you mean 'USR1'?"),
    "bad UTF-8": (b'{"jobs": [{"command": ["\xff"]}]}', "UTF-8"),
    "lone surrogate": (job(name="\ud800"), "not valid JSON"),
    "deep": (b'{"jobs": ' + b"[" * 100_000, "jobs[0]: expected an object"),
    "unknown queue": (job(queue="norml"), "did you mean 'normal'?"),
    "bad array": (job(array="5-1"), "runs backwards"),
    "bad request string": (job(requests=["select[mem>]"]), "column"),
    "unknown dependency": (job(after=[{"job": 2**50}]), str(2**50)),
    "bad user": ({**job(), "user": "a b"}, "not a user name"),
    "one bad among good": ({"jobs": job()["jobs"] + job(queue="x")["jobs"]}, "jobs[1]: there is no queue"),
}
OTHER_REQUESTS = [
    ("GET", "/v1/jobs?stat=done", None, 400, "did you mean 'state'?"),
    ("GET", "/v1/jobs?state=runing", None, 400, "did you mean 'running'?"),
    ("GET", "/v1/jobs?limit=0", None, 400, "limit: expected a whole number of at least 1"),
    ("GET", "/v1/jobs?since=nan", None, 400, "since"),
    ("GET", "/v1/jobs?until=x", None, 400, "in the query string, until: expected a number"),
    ("GET", "/v1/jobs?cursor=x", None, 400, "cursor"),
    ("GET", "/v1/jobs?search=%00", None, 400, "NUL"),
    ("GET", "/v1/jobs/abc", None, 400, "not a job id"),
    ("GET", "/v1/jobs/" + "9" * 5000, None, 400, "not a job id"),
    ("GET", "/v1/jobs/0", None, 404, "no job 0"),
    ("GET", "/v1/jobs/999999999999", None, 404, "no job 999999999999"),
    ("GET", "/v1/jobs/999999999999_1", None, 404, "no job 999999999999_1"),
    ("GET", "/v1/statsu", None, 404, "did you mean '/v1/status'?"),
    ("GET", "/static/..%2Fpki.py", None, 404, "no file"),
    ("DELETE", "/v1/jobs", None, 405, "GET or POST"),
    ("POST", "/v1/jobs/cancel", {}, 400, "say which jobs"),
    ("POST", "/v1/jobs/cancel", {"ids": []}, 400, "ids: must not be empty"),
    ("POST", "/v1/jobs/signal", {"all": True, "signal": "NOPE"}, 400, "not a signal"),
    ("POST", "/v1/jobs/wait", {"ids": [999999999999]}, 404, "no job"),
    ("POST", "/v1/workers/drain", {"names": ["w1", "ww2"]}, 404, "did you mean 'w2'?"),
    ("POST", "/v1/leader/transfer", {"to": "c9"}, 404, "no controller 'c9'"),
    ("POST", "/v1/tokens", {"user": "a/b"}, 400, "not a user name"),
    ("PUT", "/v1/config", {"text": "[scheduler]\npickr = 'fcfs'"}, 400, "did you mean 'picker'?"),
    ("PUT", "/v1/config", {"text": "[scheduler]\npicker = 'absent'"}, 400, "absent"),
    ("PUT", "/v1/config", {"text": "", "expected": 10**6}, 409, "version"),
    ("POST", "/v1/config/rollback", {"version": 10**6}, 404, "no config version"),
]


@pytest.fixture
def unchanged(cluster):
    def facts():
        status = cluster.status()
        return status["jobs"], status["config_version"], status["workers"]

    before = facts()
    yield
    assert facts() == before


@pytest.mark.parametrize(("body", "said"), BAD_SUBMITS.values(), ids=BAD_SUBMITS)
def test_a_bad_submit(cluster, unchanged, body, said):
    for name in (cluster.leader(), cluster.followers()[0]):
        status, answer, _ = cluster.http("POST", "/v1/jobs", body, to=name)
        assert (status, answer["error"]["code"]) == (400, "invalid"), answer
        assert said in answer["error"]["message"] and "expected `" not in answer["error"]["message"]


@pytest.mark.parametrize(("method", "path", "body", "status", "said"), OTHER_REQUESTS, ids=lambda each: str(each)[:30])
def test_another_bad_request(cluster, unchanged, method, path, body, status, said):
    got, answer, _ = cluster.http(method, path, body, to=cluster.followers()[0])
    assert got == status and said in answer["error"]["message"], answer


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"cpus": "two"}, "changes.cpus: expected a whole number or null, got text"),
        ({"on_lost": "requeu"}, "changes.on_lost: unknown value 'requeu'; did you mean 'requeue'?"),
        ({"warning": {}}, "changes.warning: missing field 'signal'"),
    ],
)
def test_a_bad_update(cluster, held, changes, said):
    status, answer, _ = cluster.http("PATCH", f"/v1/jobs/{held()}", {"changes": changes})
    assert (status, answer["error"]["message"]) == (400, said)


@pytest.mark.parametrize("depth", [40, 100_000])
def test_deep_nesting(cluster, held, depth):
    body = b'{"changes": {"name": ' + b"[" * depth + b"]" * depth + b"}}"
    status, answer, _ = cluster.http("PATCH", f"/v1/jobs/{held()}", body)
    assert status == 400 and "nested more than 32 deep" in answer["error"]["message"]


@pytest.mark.parametrize("announced", [True, False])
def test_an_oversized_body(cluster, unchanged, announced):
    """One whose length is announced is refused before any of it is sent."""
    for name in (cluster.leader(), cluster.followers()[0]):
        with closing(connect(cluster, name)) as connection:
            length = {"Content-Length": str(MAX_BODY + 1)} if announced else {}
            body = None if announced else (b" " * 2**20 for _ in range(9))
            connection.request("POST", "/v1/jobs", body, bearer(cluster.token) | length)
            response = connection.getresponse()
            assert response.status == 413 and "8 MiB" in json.load(response)["error"]["message"]


def test_a_missing_token(cluster, unchanged):
    status, answer, headers = cluster.http("POST", "/v1/jobs", job(), token="")
    assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "Authorization: Bearer" in answer["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_an_editor_saves_it(cluster, encoding):
    body = json.dumps(job(name="größe"), indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    assert cluster.job(cluster.http("POST", "/v1/jobs", body)[1]["ids"][0])["name"] == "größe"


def test_the_cap_on_pending_jobs(cluster, held):
    cluster.apply_config("[cluster]\nmax_pending = 1")
    held()
    status, answer, headers = cluster.http("POST", "/v1/jobs", job())
    assert (status, answer["error"]["code"], headers["Retry-After"]) == (429, "too_many", None)


def test_a_malformed_header_is_refused_and_its_token_is_not_logged(cluster):
    leader = cluster.leader()
    with closing(connect(cluster, leader)) as connection:
        connection.request("GET", "/v1/status", headers=bearer(cluster.token + "\x01"))
        assert connection.getresponse().status == 400
    assert cluster.token not in cluster.log(leader)


@pytest.mark.parametrize(
    "query",
    [
        *(f"jobs?{name}=" for name in ("user", "queue", "project", "name", "ids", "host", "search", "since", "until")),
        *("history?user=,", "usage?user=", "usage?queue=", "usage?project=", "events?user="),
    ],
)
def test_an_empty_filter_is_refused(cluster, query):
    status, answer = ask(cluster, cluster.leader(), "GET", f"/v1/{query}", bearer(cluster.token))
    assert status == 400 and "is empty" in answer["error"]["message"]


def test_the_state_the_limit_and_the_cursor_may_be_left_blank(cluster, held):
    held()
    assert cluster.http("GET", "/v1/jobs?state=&limit=&cursor=")[1]["jobs"]


@pytest.mark.parametrize("empty", [{"ids": []}, {"user": ""}, {"name": ""}, {"queue": ""}, {"states": []}], ids=str)
def test_an_empty_condition_does_not_widen_an_action(cluster, held, empty):
    job = held(name="kept")
    status, answer, _ = cluster.http("POST", "/v1/jobs/cancel", {"name": "kept", "states": ["held"]} | empty)
    assert (status, cluster.job(job)["state"]) == (400, "held")
    assert answer["error"]["message"].startswith(f"{next(iter(empty))}: ")
