"""Status, workers, config, metrics and the OpenAPI document on a live cluster."""

import re
from pathlib import Path

import jsonschema
import openapi_spec_validator
from prometheus_client.parser import text_string_to_metric_families

from hasched.controller.api.table import ROUTES
from hasched.version import __version__
from tests.support.cluster import CONTROLLERS, wait_until

ROOT = Path(__file__).parents[3]


def test_status_shows_every_member(cluster):
    status = cluster.http("GET", "/v1/status", to=cluster.followers()[0])[1]
    assert sorted(each["role"] for each in status["controllers"]) == ["follower", "follower", "leader"]
    for each, url in zip(status["controllers"], cluster.endpoints, strict=True):
        assert (each["url"], each["version"]) == (url, __version__)
        assert each["lag"] >= 0 and each["cert_expires"] > status["time"] and each["clock_skew"] is not None
    assert status["workers"] == [{"name": "w1", "state": "up"}, {"name": "w2", "state": "up"}]
    assert status["warnings"] == []


def test_replicas_report_equal_digests(cluster):
    def agree():
        digests = [cluster.http("GET", "/v1/digest", to=name)[1] for name in CONTROLLERS]
        return digests if len({each["applied"] for each in digests}) == 1 else None

    digests = wait_until(agree, "the members to be level")
    assert [each["name"] for each in digests] == list(CONTROLLERS)
    assert len({each["digest"] for each in digests}) == 1


def test_workers_and_resources_show_what_is_allocated(cluster):
    cluster.apply_config("[resources.matlab]\nscope = 'shared'\ntotal = 10")
    spec = {"command": ["sleep", "60"], "cpus": 3, "gpus": 1, "only_hosts": ["w2"], "requests": ["rusage[matlab=2]"]}
    (job,) = cluster.api("POST", "/v1/jobs", {"jobs": [spec]})["ids"]
    cluster.api("POST", "/v1/jobs/wait", {"ids": [job], "until": "started"})
    cluster.api("POST", "/v1/workers/drain", {"names": ["w*"], "reason": "fans"})
    answer = cluster.api("GET", "/v1/workers")
    cluster.api("POST", "/v1/workers/resume", {"names": ["w*"]})

    assert [(each["state"], each["used_cpus"]) for each in answer["workers"]] == [("drained", 0), ("draining", 3)]
    assert sorted(gpu["jobs"] for gpu in answer["workers"][1]["gpus"]) == [[], [job]]
    assert answer["totals"] == {"workers": 2, "cpus": 8, "used_cpus": 3, "gpus": 4, "used_gpus": 1}
    (matlab,) = cluster.api("GET", "/v1/resources")["resources"]
    assert (matlab["used"], matlab["total"]) == (2, 10)
    assert [each["id"] for each in cluster.api("GET", "/v1/jobs?host=w2&state=running")["jobs"]] == [job]


def test_a_config_is_checked_applied_and_rolled_back(cluster):
    text, version = "[scheduler]\npicker = 'adaptive'\nbackfill = 'sjbf'  # why\n", cluster.status()["config_version"]
    checked = cluster.api("POST", "/v1/config/check", {"text": text})
    assert (checked["version"], checked["diff"]) == (version, ['~ scheduler.backfill: "easy" -> "sjbf"'])
    applied = cluster.api("PUT", "/v1/config", {"text": text}, key=f"config {version}")
    assert (
        applied
        == checked | {"version": version + 1}
        == cluster.api("PUT", "/v1/config", {"text": text}, key=f"config {version}")
    )
    assert cluster.api("GET", "/v1/config")["text"] == text

    assert cluster.api("POST", "/v1/config/rollback")["version"] == version + 2
    scheduler = cluster.api("GET", "/v1/config")["config"]["scheduler"]
    assert (scheduler["picker"], scheduler["backfill"]) == ("adaptive", "easy")
    assert cluster.api("GET", "/v1/config/history")["versions"][-1]["note"] == f"rollback to version {version}"


def test_a_reservation_takes_patterns_and_exclusions(cluster):
    made = cluster.api("POST", "/v1/reservations", {"duration": 60, "hosts": ["w*", "~w1"]})
    listed = cluster.api("GET", "/v1/reservations")["reservations"]
    cluster.api("DELETE", f"/v1/reservations/{made['name']}")
    assert listed == [made] and made["hosts"] == ["w2"]


def test_metrics_hold_no_job_data_and_all_that_the_alerts_and_the_manual_name(cluster, held):
    held("private-user", name="private-name")
    text = cluster.http("GET", "/metrics", token="")[1].decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert "private" not in text
    assert [each.value for each in samples if each.name == "hasched_jobs" and each.labels["state"] == "held"] == [1]
    for page in ("examples/alerts.yml", "docs/operators/monitoring.md"):
        named = set(re.findall(r"hasched_[a-z_]+", (ROOT / page).read_text()))
        assert named and named <= {each.name.removesuffix("_bucket") for each in samples}
    assert b"hasched_is_leader 0.0" in cluster.http("GET", "/metrics", token="", to=cluster.followers()[0])[1]


def test_the_openapi_document_is_valid_and_describes_the_real_answers(cluster, held):
    document = cluster.http("GET", "/openapi.json", token="")[1]
    openapi_spec_validator.validate(document)
    described = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert described == {(route.method, route.path) for route in ROUTES}

    job = held(array="1-3")
    by_token_id = ("/v1/join", "/v1/proof")
    readable = [
        r
        for r in ROUTES
        if r.method == "GET" and isinstance(r.answer, type) and not r.slow and r.path not in by_token_id
    ]
    for route in readable:
        status, answer, _ = cluster.http("GET", route.path.format(id=job))
        schema = document["paths"][route.path]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        assert status == 200, answer
        jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(answer)


def test_the_manual_lists_every_route():
    manual = (ROOT / "docs/programs/api.md").read_text()
    assert [f"{r.method} {r.path}" for r in ROUTES if f"`{r.method} {r.path}`" not in manual] == []


def test_probes_also_answer_head(cluster):
    assert [cluster.http("HEAD", path, token="")[0] for path in ("/", "/metrics")] == [200, 200]
