"""A real worker that is restarted, frozen, wiped, drained and revoked, and its socket for local users."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest
import tomli_w

from tests.support.cluster import HASCHED, Cluster, is_alive, wait_until
from tests.worker.terminals import Watched, after

QUICK_LOSS = '[cluster]\nsilent_after = "2s"\nlost_after = "4s"\nlease = "6s"\n'
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("workers"), "--workers", 2, "--cpus", 4) as running:
        yield running


@pytest.fixture
def live(own_cluster):
    yield own_cluster
    if not all(map(own_cluster.pid, ("c1", "c2", "c3", "w1", "w2"))):
        own_cluster.up()
    own_cluster.cancel_all()
    own_cluster.apply_config("")


def submit(live, script, **fields):
    spec = {"command": ["sh", "-c", script], "only_hosts": ["w1"], **fields}
    return live.api("POST", "/v1/jobs", {"jobs": [spec]})["ids"][0]


def sleeper(live, folder, **fields):
    """A running job, and the pid of its first attempt."""
    job = submit(live, f"echo $$ > {folder}/$HASCHED_JOB_ID.$HASCHED_ATTEMPT; exec sleep 600", **fields)
    return job, pid_of(folder, job, 1)


def pid_of(folder, job, attempt):
    file = folder / f"{job}.{attempt}"
    return int(wait_until(lambda: file.exists() and file.read_text().strip(), f"attempt {attempt} of job {job}"))


def worker(live, name="w1"):
    return next(each for each in live.api("GET", "/v1/workers")["workers"] if each["name"] == name)


def reconfigure(live, **settings):
    """Restarts the agent of w1. None takes a setting away."""
    file = live.dir / "w1" / "worker.toml"
    merged = tomllib.loads(file.read_text()) | settings
    file.write_text(tomli_w.dumps({name: value for name, value in merged.items() if value is not None}))
    live.kill("w1", signum=signal.SIGTERM)
    live.up()


def test_jobs_and_their_readers_outlive_the_agent(live, tmp_path):
    ending = submit(live, f"touch {tmp_path}/up; " + after(tmp_path / "end", f"touch {tmp_path}/ended; exit 9"))
    staying = submit(live, f"echo before; {after(tmp_path / 'go', 'echo after')}")
    with Watched(live, "logs", staying, "-f") as logs:
        logs.expect("before")
        wait_until((tmp_path / "up").exists)
        live.kill("w1")
        (tmp_path / "end").touch()
        wait_until((tmp_path / "ended").exists)
        late = submit(live, "true")
        live.up()
        assert live.wait_for(ending)["exit_code"] == 9
        assert live.wait_for(late)["state"] == "done"
        (tmp_path / "go").touch()
        assert logs.finish() == 0
    assert logs.seen.endswith(b"after\n")
    assert live.wait_for(staying)["attempt"] == 1


@pytest.mark.slow
def test_a_step_from_inside_outlives_the_agent_and_a_frozen_leader(live, tmp_path):
    token = live.api("POST", "/v1/tokens", {"user": "ann"})["secret"]
    script = f"echo one; {after(tmp_path / 'two', 'echo two')}; {after(tmp_path / 'end', 'exit 6')}"
    command = [*HASCHED, "exec", "--host", "w2", "--", "sh", "-c", script]
    spec = {"command": command, "tasks": 2, "tasks_per_host": 1}
    job = live.http("POST", "/v1/jobs", {"jobs": [spec]}, token=token)[1]["ids"][0]
    with Watched(live, "logs", job, "-f") as logs:
        logs.expect("one")
        for name in ("w1", "w2"):
            live.kill(name)
        live.up()
        leader = live.leader()
        live.kill(leader, signum=signal.SIGSTOP)
        try:
            (tmp_path / "two").touch()
            logs.expect("two")
        finally:
            live.kill(leader, signum=signal.SIGCONT)
        (tmp_path / "end").touch()
        assert live.wait_for(job)["exit_code"] == 6


def test_a_dead_keeper_leaves_no_orphan_and_no_success(live, tmp_path):
    job, pid = sleeper(live, tmp_path)
    live.kill("w1", "keeper")
    ended = live.wait_for(job)
    assert (ended["state"], ended["exit_code"], is_alive(pid)) == ("lost", None, False)
    assert live.wait_for(submit(live, "true"))["state"] == "done"


def test_a_failover_kills_no_shell_and_loses_no_output(live, tmp_path):
    counting = f"seq 1000; {after(tmp_path / 'go', 'seq 1001 2000')}"
    with (
        Watched(live, "run", "--pty", "--", "sh", size=(24, 80)) as shell,
        Watched(live, "run", "--", "sh", "-c", counting) as run,
    ):
        shell.type("kept=yes; echo re''ady\n")
        shell.expect("ready")
        run.expect("1000\n")
        live.kill(live.leader())
        shell.type("echo kept $kept; exit 4\n")
        (tmp_path / "go").touch()
        shell.expect("kept yes")
        assert (shell.finish(), run.finish()) == (4, 0)
    assert [line for line in run.seen.decode().splitlines() if line.isdigit()] == [str(n) for n in range(1, 2001)]


@pytest.mark.slow
def test_each_policy_for_a_worker_that_is_cut_off_and_returns(live, tmp_path):
    live.apply_config(QUICK_LOSS)
    live.api("POST", "/v1/workers/drain", {"names": ["w2"], "reason": "test"})
    jobs = {policy: sleeper(live, tmp_path, on_lost=policy, only_hosts=[]) for policy in ("fail", "requeue", "fence")}
    live.api("POST", "/v1/workers/resume", {"names": ["w2"]})
    with Watched(live, "logs", jobs["fail"][0], "-f") as logs:
        live.kill("w1", signum=signal.SIGSTOP)
        try:
            assert live.wait_for(jobs["fail"][0])["state"] == "lost"
            pid_of(tmp_path, jobs["requeue"][0], 2)
            assert is_alive(jobs["requeue"][1])
            pid_of(tmp_path, jobs["fence"][0], 2)
            assert not is_alive(jobs["fence"][1])
            assert worker(live)["state"] == "lost"
            assert logs.finish() == 0
            logs.expect("w1, which is away")
        finally:
            live.kill("w1", signum=signal.SIGCONT)
    wait_until(lambda: worker(live)["state"] == "up")
    assert not any(is_alive(pid) for _, pid in jobs.values())
    assert [live.job(job)["attempt"] for job, _ in jobs.values()] == [1, 2, 2]


@pytest.mark.slow
def test_a_deleted_folder_starts_no_attempt_twice(live, tmp_path):
    failing, requeued = sleeper(live, tmp_path), sleeper(live, tmp_path, on_lost="requeue")
    agent = live.pid("w1")
    shutil.rmtree(live.dir / "w1")
    wait_until(lambda: not is_alive(agent), "the agent to notice")
    live.up()
    assert live.wait_for(failing[0])["state"] == "lost"
    pid_of(tmp_path, requeued[0], 2)
    assert [pid_of(tmp_path, job, 1) for job, _ in (failing, requeued)] == [failing[1], requeued[1]]
    wait_until(lambda: not is_alive(failing[1]) and not is_alive(requeued[1]), "the old keeper to end its jobs")
    assert live.run("logs", failing[0], "-f").stdout == ""


@pytest.mark.slow
def test_an_unhealthy_host_drains_and_a_full_one_pauses(live, tmp_path):
    unhealthy = tmp_path / "unhealthy"
    check = ["sh", "-c", f"if [ -e {unhealthy} ]; then echo fan broke; exit 1; fi"]
    reconfigure(live, health_check=check, health_interval=0.2, sensors=["echo scratch=12"])
    try:
        wait_until(lambda: worker(live)["gauges"].get("scratch") == 12)
        unhealthy.touch()
        assert "fan broke" in wait_until(lambda: worker(live)["drain"])
        job = submit(live, "true")
        assert live.wait_for(submit(live, "true", only_hosts=["w2"]))["state"] == "done"
        assert live.job(job)["state"] == "pending"
        reconfigure(live, health_check=None, min_free_disk="1000T")
        live.run("workers", "resume", "w1")
        assert live.wait_for(submit(live, "true", only_hosts=["w2"]))["state"] == "done"
        assert live.job(job)["state"] == "pending"
        assert "MiB free" in worker(live)["drain"]
    finally:
        reconfigure(live, health_check=None, min_free_disk=None, sensors=None)
    assert live.wait_for(job)["state"] == "done"


def test_a_second_agent_on_the_folder_and_a_wrong_name_are_refused(live):
    assert "is in use by process" in live.run("worker", "--dir", live.dir / "w1", check=False).stderr
    wrong = live.run("worker", "--dir", live.dir / "w1", "--name", "w2", check=False)
    assert "not the certificate of the worker w2" in wrong.stderr


def ask(path, method, target, body=None, *, user=None, headers=()):
    """One request on a local socket, as `user`: the status and the JSON."""
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    command = ["curl", "-s", "-w", "%{http_code}", "--unix-socket", Path(path).name, "-X", method]
    command += [word for header in headers for word in ("-H", header)] + (["-d", json.dumps(body)] if body else [])
    done = subprocess.run(
        [*command, f"http://localhost{target}"], user=user, cwd=Path(path).parent, capture_output=True
    )
    return int(done.stdout[-3:]), json.loads(done.stdout[:-3] or "null")


def test_a_plain_worker_speaks_for_no_idle_user_but_passes_tokens_on(live):
    socket = live.dir / "w1" / "socket"
    wait_until(lambda: ask(socket, "GET", "/readyz")[0] == 200)
    status, answer = ask(socket, "POST", "/v1/jobs", {"jobs": [{"command": ["true"]}]})
    assert (status, "use a token" in answer["error"]["message"]) == (403, True)
    assert ask(socket, "GET", "/v1/whoami", headers=[f"Authorization: Bearer {live.token}"])[1]["role"] == "admin"
    assert ask(socket, "GET", "/link")[0] == 404
    elsewhere = live.wait_for(submit(live, "sleep 600", only_hosts=["w2"]), "running")["id"]
    assert ask(socket, "PUT", f"/v1/jobs/{elsewhere}/steps/a", {"command": ["true"]})[0] == 403


@needs_root
def test_a_login_host_vouches_for_ordinary_users_until_it_is_revoked(live, tmp_path):
    token = live.api("POST", "/v1/tokens", {"role": "join", "vouch": True})["secret"]
    folder, nobody = tmp_path / "login", pwd.getpwnam("nobody").pw_uid
    live.run("join", live.endpoints[0], "--token", token, "--name", "login", "--dir", folder, "--login-only")
    with tempfile.TemporaryDirectory() as public:
        os.chmod(public, 0o755)
        socket = f"{public}/socket"
        agent = subprocess.Popen([*HASCHED, "worker", "--dir", folder, "--socket", socket], env=live.env)
        try:
            wait_until(lambda: ask(socket, "GET", "/readyz")[0] == 200)
            me = ask(socket, "GET", "/v1/whoami", user=nobody, headers=["X-Hasched-User: ann"])[1]
            assert (me["user"], me["role"], me["host"]) == ("nobody", "user", "login")
            job = ask(socket, "POST", "/v1/jobs", {"jobs": [{"command": ["true"]}]}, user=nobody)[1]["ids"][0]
            assert live.wait_for(job)["user"] == "nobody"
            assert ask(socket, "GET", "/v1/audit", user=nobody)[0] == 403
            assert ask(socket, "GET", "/v1/whoami")[1]["role"] == "viewer"
            assert "no user name" in ask(socket, "GET", "/v1/whoami", user=54_321)[1]["error"]["message"]
            assert not (folder / "keeper.pid").exists()
            assert "login" not in [each["name"] for each in live.status()["workers"]]
            live.run("workers", "revoke", "login")
            assert "revoked" in ask(socket, "GET", "/v1/whoami", user=nobody)[1]["error"]["message"]
        finally:
            agent.terminate()
            agent.wait()


@pytest.mark.slow
def test_a_copied_folder_is_refused_and_a_revoked_worker_is_cut_off(live, tmp_path):
    job, pid = sleeper(live, tmp_path)
    copy = tmp_path / "copy"
    copy.mkdir()
    for name in ("worker.toml", "ca.pem", "cert.pem", "key.pem"):
        shutil.copy(live.dir / "w1" / name, copy)
    try:
        with Watched(live, "worker", "--dir", copy) as rival:
            rival.expect("a second agent")
            assert any("second agent" in warning for warning in live.status()["warnings"])
    finally:
        os.kill(int((copy / "keeper.pid").read_text()), signal.SIGTERM)
    assert (live.job(job)["state"], is_alive(pid)) == ("running", True)

    live.run("workers", "revoke", "w2")
    wait_until(lambda: "has been revoked" in live.log("w2"))
    waiting = submit(live, "true", only_hosts=["w2"])
    assert live.wait_for(submit(live, "true"))["state"] == "done"
    assert live.job(waiting)["state"] == "pending"
