"""Controllers, schedulers and agents die under real jobs. What ran is judged by what the jobs themselves wrote."""

import shutil
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import CONTROLLERS, Cluster, wait_until


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("failover"), "--cpus", 8) as running:
        yield running


@pytest.fixture
def cluster(own_cluster):
    yield own_cluster
    own_cluster.up()
    own_cluster.cancel_all()


def submit(cluster, script, *args, **fields):
    job = {"command": ["sh", "-c", script, "sh", *map(str, args)], **fields}
    return cluster.api("POST", "/v1/jobs", {"jobs": [job]})["ids"][0]


def gated_job(cluster, folder, name, code=0):
    """Starts a job that notes its start, waits for the file NAME.go, and exits with `code`."""
    script = 'echo started >> "$1.log"; until [ -e "$1.go" ]; do sleep 0.05; done; touch "$1.over"; exit $2'
    job = submit(cluster, script, folder / name, code)
    wait_until((folder / f"{name}.log").exists, f"{name} to start")
    return job


def digests_at_one_index(cluster):
    def read():
        answers = [cluster.http("GET", "/v1/digest", to=name) for name in CONTROLLERS]
        alike = all(status == 200 for status, _, _ in answers) and len({body["applied"] for _, body, _ in answers}) == 1
        return [body["digest"] for _, body, _ in answers] if alike else None

    return wait_until(read, "all controllers to reach one index")


@pytest.mark.parametrize(("fault", "total"), [(signal.SIGKILL, 1000), (signal.SIGSTOP, 300)], ids=["killed", "stopped"])
def test_every_job_runs_once_when_the_leader_is_lost_under_submits(cluster, tmp_path, fault, total):
    ledger, leader, name = tmp_path / "ledger", cluster.leader(), f"stream-{fault.name}"
    one_third, two_thirds = threading.Event(), threading.Event()

    def submit_one(number):
        job = submit(cluster, 'echo "$1 $HASCHED_JOB_ID" >> "$2"', number, ledger, name=name)
        for event, mark in ((one_third, total // 3), (two_thirds, 2 * total // 3)):
            if number >= mark:
                event.set()
        return job

    pid = cluster.pid(leader)
    with ThreadPoolExecutor(8) as pool:
        submits = pool.map(submit_one, range(total))
        assert one_third.wait(60)
        cluster.kill(leader, signum=fault)
        try:
            assert two_thirds.wait(60)
            assert wait_until(lambda: cluster.leader() != leader, "another leader")
        finally:
            if fault == signal.SIGSTOP:
                assert cluster.pid(leader) == pid
                cluster.kill(leader, signum=signal.SIGCONT)
        ids = list(submits)

    cluster.run("wait", *ids)
    assert len(set(ids)) == total
    assert Counter(ledger.read_text().splitlines()) == {f"{number} {job}": 1 for number, job in enumerate(ids)}
    listed = cluster.api("GET", "/v1/jobs", query={"name": name, "limit": 1000})
    assert sorted(job["id"] for job in listed["jobs"]) == sorted(ids)
    cluster.up()
    assert len(set(digests_at_one_index(cluster))) == 1


def test_true_exit_codes_arrive_after_all_controllers_were_killed(cluster, tmp_path):
    codes = {"zero": 0, "three": 3, "late": 7}
    jobs = {name: gated_job(cluster, tmp_path, name, code) for name, code in codes.items()}
    held = submit(cluster, "true", hold=True)
    for name in CONTROLLERS:
        cluster.kill(name)
    for name in ("zero", "three"):
        (tmp_path / f"{name}.go").touch()
        wait_until((tmp_path / f"{name}.over").exists, f"{name} to end")

    cluster.up()

    assert cluster.job(jobs["late"])["state"] == "running"
    (tmp_path / "late.go").touch()
    ended = {name: cluster.wait_for(job) for name, job in jobs.items()}
    assert {name: (job["state"], job["exit_code"], job["attempt"]) for name, job in ended.items()} == {
        "zero": ("done", 0, 1),
        "three": ("failed", 3, 1),
        "late": ("failed", 7, 1),
    }
    assert cluster.job(held)["state"] == "held"
    assert all((tmp_path / f"{name}.log").read_text() == "started\n" for name in codes)


def test_a_controller_whose_folder_was_deleted_reaches_the_same_state_and_can_lead(cluster):
    ended = cluster.wait_for(submit(cluster, "exit 5"))["id"]
    victim = cluster.leader()
    cluster.kill(victim)
    shutil.rmtree(cluster.dir / victim)
    held = submit(cluster, "true", hold=True)

    cluster.up()

    assert len(set(digests_at_one_index(cluster))) == 1
    cluster.run("leader", "transfer", victim)
    assert cluster.leader() == victim
    assert (cluster.job(ended)["exit_code"], cluster.job(held)["state"]) == (5, "held")
    cluster.run("release", held)
    assert cluster.wait_for(held)["state"] == "done"


@pytest.mark.parametrize("victim", ["scheduler", "agent"])
def test_running_jobs_go_on_and_pending_ones_start_after_a_kill(cluster, tmp_path, victim):
    running = gated_job(cluster, tmp_path, "running", 4)
    blocked = submit(cluster, "true", cpus=8)
    if victim == "scheduler":
        cluster.kill(cluster.leader(), "scheduler")
    else:
        cluster.kill("w1")
        cluster.up()

    assert (cluster.job(running)["state"], cluster.job(blocked)["state"]) == ("running", "pending")
    (tmp_path / "running.go").touch()

    assert cluster.wait_for(blocked)["state"] == "done"
    assert (cluster.job(running)["exit_code"], cluster.job(running)["attempt"]) == (4, 1)
    assert (tmp_path / "running.log").read_text() == "started\n"


def test_without_a_quorum_reads_and_writes_fail_and_say_why(cluster):
    job = submit(cluster, "true", hold=True)
    survivor, down = cluster.leader(), cluster.followers()
    for name in down:
        cluster.kill(name)

    commands = [("submit", "--", "true"), ("show", job), ("jobs",), ("status",)]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda words: cluster.run(*words, check=False, timeout=30), commands))

    for result in results:
        assert result.returncode != 0
        assert all(name in result.stderr + result.stdout for name in down), result
    assert [result.stdout for result in results[:3]] == ["", "", ""]
    status, body, headers = cluster.http("GET", f"/v1/jobs/{job}", to=survivor)
    assert (status, body["error"]["code"]) == (503, "unavailable")
    assert int(headers["Retry-After"]) >= 1
    assert cluster.http("GET", "/healthz", to=survivor, token="")[0] == 200


@pytest.mark.slow
def test_a_rolling_restart_under_load_fails_no_call(cluster):
    finished = threading.Event()

    def keep_submitting():
        ids = []
        while not finished.wait(0.01):
            ids.append(submit(cluster, "true", hold=True, name="rolling"))
        return ids

    with ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(keep_submitting) for _ in range(2)]
        try:
            for name in [*cluster.followers(), None]:
                name = name or cluster.leader()
                cluster.kill(name, signum=signal.SIGTERM)
                cluster.up()
        finally:
            finished.set()
    ids = [job for load in loads for job in load.result()]

    assert "handed over to" in cluster.log(name)
    assert cluster.status()["jobs"]["held"] == len(set(ids)) == len(ids) > 0


@pytest.mark.slow
def test_a_second_process_on_a_folder_is_refused(cluster):
    for role, name in (("controller", "c1"), ("worker", "w1")):
        pid = cluster.pid(name)
        second = cluster.run(role, "--dir", cluster.dir / name, check=False)
        assert second.returncode != 0
        assert f"in use by process {pid}" in second.stderr
        assert int((cluster.dir / name / "pid").read_text()) == cluster.pid(name) == pid


@pytest.mark.slow
def test_a_busy_port_is_named(cluster, tmp_path):
    victim = cluster.followers()[0]
    cluster.kill(victim)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for listener in ("api", "raft"):
            words = ("controller", "--dir", cluster.dir / victim, f"--bind-{listener}", f"127.0.0.1:{port}")
            refused = cluster.run(*words, check=False)
            assert refused.returncode != 0
            assert f"cannot listen on 127.0.0.1:{port}: another process" in refused.stderr
            assert "Traceback" not in refused.stderr
        refused = cluster.run("up", "--dir", tmp_path, "--port", port, check=False)
    assert refused.returncode != 0
    assert f"port {port} is in use" in refused.stderr
    assert not (tmp_path / "c1").exists()


def test_a_job_that_cannot_start_names_the_cause(cluster, tmp_path):
    no_command = cluster.wait_for(cluster.submit("--", "no-such-command-here"))
    no_folder = cluster.wait_for(cluster.submit("--chdir", tmp_path / "missing", "--", "true"))
    assert (no_command["state"], no_folder["state"]) == ("failed", "failed")
    assert "no-such-command-here" in no_command["reason"]
    assert str(tmp_path / "missing") in no_folder["reason"]
