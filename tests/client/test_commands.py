"""What the commands do, done with `Client` on a live cluster."""

import signal
import sys
from datetime import date, timedelta

import pytest

from hasched import Client, ClientError, Invalid, Refused
from hasched.client import jobs
from tests.support.cluster import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def client(cluster):
    with Client(cluster.config_file) as connected:
        yield connected


def test_a_job_is_held_updated_signalled_suspended_and_requeued(client, cluster):
    line = "trap 'echo caught; exit 3' USR1; echo attempt $HASCHED_ATTEMPT; while sleep 0.05; do :; done"
    job = client.submit(line, begin="+1h", mem_per_host="50M", name="life")
    assert (client.hold(job), client.get(job).state) == (1, "held")
    again = client.hold(job)
    assert (again, list(again.skipped)) == (0, [job])
    updated = client.update(job, mem="100M", time_limit=timedelta(minutes=5), begin=0)
    assert (updated.raw["mem_mb"], updated.raw["time_limit"]) == (100, 300)
    assert client.release(updated).ids == (job,)
    wait_until(lambda: client.logs(job), "output")
    assert (client.suspend(job), client.get(job).state, client.resume(job)) == (1, "suspended", 1)
    cluster.wait_for(job, "running")

    inside = client.exec(job, "cat; echo $HASCHED_JOB_ID >&2; exit 2", input="x" * 3_000_000)
    assert (len(inside.stdout), inside.stderr, inside.exit_code, inside.ok) == (3_000_000, f"{job}\n", 2, False)
    assert client.signal(job, signal.SIGUSR1, to="main") == 1
    assert client.wait(job).exit_code == 3
    with pytest.raises(ClientError, match="only a running job"):
        client.exec(job, ["true"])
    assert client.requeue(client.history(name="life", state="failed")) == 1
    wait_until(lambda: client.logs(job) == "attempt 2\n", "the second attempt")
    assert client.logs(job, attempt=1, tail=1) == "caught\n"
    with pytest.raises(Invalid, match="does not run on 'w9'"):
        client.logs(job, host="w9")


def test_conditions_select_only_ones_own_jobs_and_a_slip_selects_none(client, cluster):
    spec = {"command": ["true"], "name": "chosen", "hold": True}
    (theirs,) = cluster.api("POST", "/v1/jobs", {"jobs": [spec], "user": "ada"})["ids"]
    ours = client.submit(["true"], name="chosen", hold=True)
    for slip in ({}, {"name": ""}, {"name": None}, {"state": []}, {"nmae": "x"}, {"user": "ada", "mine": True}):
        with pytest.raises(Invalid):
            client.cancel(**slip)
    assert client.cancel([], name="chosen") == 0
    assert [job.id for job in client.list(name="chosen", mine=True)] == [ours]
    assert client.cancel(name="chosen", state="active").ids == (ours,)
    assert client.cancel(name="chosen", user="ada", state="held").ids == (theirs,)
    assert [job.id for job in client.history(search="CHOSE", since="1h")] == [ours, theirs]
    assert [job.id for job in client.list([ours, theirs], limit=1)] == [theirs]
    assert client.history(name="chosen", until=date(2001, 1, 1)) == []


def test_run_gives_the_output_and_ctrl_c_cancels(client, monkeypatch):
    done = client.run("echo out; echo err >&2; exit 4")
    assert (done.stdout, done.stderr, done.exit_code, done.ok) == ("out\n", "err\n", 4, False)
    fed = client.run(["wc", "-c"], input=b"\xff" * 2_000_000)
    assert (fed.stdout, fed.ok) == ("2000000\n", True)

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(jobs, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        client.run(["true"], hold=True, name="interrupted")
    assert [job.state for job in client.list(name="interrupted")] == ["cancelled"]


def test_a_script_is_submitted_with_its_directives_and_has_steps(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = f'#!/bin/sh\n#SBATCH -J lines -c 2 --mem 300M\n{sys.executable} -m hasched compat run srun echo "$1"\n'
    (tmp_path / "job.sh").write_text(text.replace("\n", "\r\n"), encoding="utf-16")
    monkeypatch.setenv("COLOUR", "green")
    job = client.get(client.submit_script(tmp_path / "job.sh", "a b", cpus=1, requests=()))
    assert (job.name, job.raw["cpus"], job.raw["mem_mb"]) == ("lines", 1, 300)
    assert client.wait(job).ok
    assert (client.logs(job), client.script(job), client.environment(job)["COLOUR"]) == ("a b\n", text, "green")
    assert [(step["name"], step["exit_code"]) for step in client.steps(job)] == [("echo", 0)]
    assert all(0 <= sample["cpus"] <= 2 for sample in client.samples(job))


def test_check_submits_nothing(client):
    assert client.check(["true"], name="checked") == []
    assert len(client.check(["true"], name="checked", cpus=99)) == 1
    with pytest.raises(Refused):
        client.check(["true"], name="checked", cpus=99, strict=True)
    assert client.list(name="checked") == []


def test_reports_are_what_the_commands_say(client, cluster):
    cluster.apply_config("[queues.normal]\nmax_time = '2h'\n")
    events = client.events(kinds="job")
    job = client.submit(["sleep", "1.1"], project="reported")
    assert [next(events).kind, next(events).data["id"]] == ["start", job]
    client.wait(job)
    (used,) = client.usage(by=["user", "project"], project="reported", since=timedelta(hours=1))
    assert used["user"] == client.whoami()["user"]
    assert used["cpu_hours"] == pytest.approx(client.get(job).elapsed / 3600, abs=1 / 3600)
    assert sum(row["cpu_hours"] for row in client.usage(by=[], per="day", project="reported")) == used["cpu_hours"]
    for name in ("queues", "limits", "resources", "reservations"):
        assert getattr(client, name)() == cluster.api("GET", f"/v1/{name}")[name]
    assert "2h" in repr(client.queues())
    assert [worker["name"] for worker in client.workers()] == ["w1", "w2"]
    assert client.status()["leader"] == cluster.leader()
    assert used["user"] in [share["user"] for share in client.shares()]
    assert client.budgets(all_users=True) == []
    token = client.dashboard(lifetime="5m", read_only=True).partition("#token=")[2]
    assert cluster.http("GET", "/v1/whoami", token=token)[1]["role"] == "viewer"
