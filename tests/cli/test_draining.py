import subprocess

import pytest

from hasched.compat import commands
from tests.support.cluster import HASCHED


@pytest.fixture
def drains(cluster):
    def reasons():
        return [each["drain"] for each in cluster.api("GET", "/v1/workers")["workers"]]

    yield reasons
    cluster.api("POST", "/v1/workers/resume", {"names": ["*"]})


def running(cluster, host, **fields):
    spec = {"command": ["sleep", "600"], "only_hosts": [host], **fields}
    return cluster.wait_for(cluster.api("POST", "/v1/jobs", {"jobs": [spec]})["ids"][0], "running")["id"]


@pytest.mark.parametrize(
    ("path", "code", "said"), [("jobs/cancel", 0, "drained: w1, w2"), ("workers/resume", 1, "w1 was resumed")]
)
def test_drain_waits_until_the_hosts_are_empty_and_stay_so(cluster, drains, path, code, said):
    job = running(cluster, "w1")
    command = [*HASCHED, "workers", "drain", "w[1-2]", "--wait"]
    with subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as it:
        assert it.stdout.readline() == "waiting for the jobs on w1\n"
        assert all(drains()) and it.poll() is None
        cluster.api("POST", f"/v1/{path}", {"names": ["w1"]} if code else {"ids": [job]})
        assert said in it.stdout.read()
    assert it.returncode == code


def test_a_drain_outlasts_a_wait_that_times_out(cluster, drains):
    running(cluster, "w1")
    done = cluster.run("workers", "drain", "w1", "--wait", "--timeout", "0.1", check=False)
    assert (done.returncode, "jobs still run on w1" in done.stderr, drains()) == (1, True, ["drained by hand", ""])


def test_scontrol_sets_the_state_and_the_reason_of_hosts(cluster, drains, monkeypatch, capsys):
    monkeypatch.setattr("os.environ", cluster.env)

    def update(*words):
        return capsys.readouterr().err if commands.run("scontrol", ["update", *words]) else drains()

    assert "must specify a reason" in update("NodeName=w1", "State=DRAIN")
    assert "w1 is not drained" in update("NodeName=w1", "Reason=fan")
    assert "cannot be set to 'POWER_UP'" in update("NodeName=w1", "State=POWER_UP")
    assert "no worker matches" in update("NodeName=w9", "State=RESUME")
    assert update("nodename=w1", "state=drained", 'reason="bad fan"') == ["bad fan", ""]
    assert update("NodeName=w1", "Reason=fan ordered") == ["fan ordered", ""]
    assert update("NodeName=ALL", "State=FAIL", "Reason=x") == ["x", "x"]
    assert update("NodeName=w[1-2]", "State=RESUME") == ["", ""]
    once, again, elsewhere = running(cluster, "w1"), running(cluster, "w1", on_lost="requeue"), running(cluster, "w2")
    assert update("NodeName=w1", "State=DOWN", "Reason=smoke") == ["smoke", ""]
    assert (cluster.wait_for(once)["state"], cluster.job(elsewhere)["state"]) == ("cancelled", "running")
    cluster.wait_for(again, "pending")
