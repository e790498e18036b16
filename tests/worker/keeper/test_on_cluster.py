"""Execution as users meet it, on a live cluster."""

import os
import pwd
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import CONTROLLERS, Cluster, is_alive, wait_until

TWO_BY_TWO = ("-N", 2, "--tasks-per-host", 2)
MEET = """
import os, socket, time
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
address = "127.0.0.1", int(os.environ["MASTER_PORT"])
if rank == 0:
    server = socket.create_server(address)
    print("met", sorted(server.accept()[0].recv(99).decode() for _ in range(size - 1)))
while rank:
    try:
        socket.create_connection(address).sendall(f"{rank} {os.environ['HASCHED_HOST_RANK']}".encode())
        break
    except ConnectionRefusedError:
        time.sleep(0.02)
"""
NVML = """
import os
import pynvml
from hasched.worker.gpus import watch
from tests.worker.nvml import Driver

class Failing(Driver):
    def nvmlInit(self):
        self.fallen = {1} if os.path.exists(os.environ["FAULTS"] + "/fallen") else set()
        if os.path.exists(os.environ["FAULTS"] + "/mismatch"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

Failing()
watch.CHECK_SECONDS = 0.2
"""


def finish(cluster, *words, **options):
    job = cluster.wait_for(cluster.submit(*words, **options))
    return job, cluster.run("logs", job["id"]).stdout


def test_tasks_on_two_hosts_meet_at_the_master_port(cluster):
    job, output = finish(cluster, *TWO_BY_TWO, "--launch", "each", "--", sys.executable, "-IS", "-c", MEET)
    assert (job["state"], output) == ("done", "met ['1 0', '2 1', '3 1']\n")


def test_one_command_reaches_its_other_host(cluster):
    script = """export LATE=x
    for host in $(uniq $HASCHED_HOSTFILE); do hasched exec --host $host -- printenv HASCHED_HOST LATE; done"""
    job, output = finish(cluster, *TWO_BY_TWO, "--", "sh", "-c", script, env={"PATH": "/usr/bin:/bin"})
    assert job["state"] == "done"
    assert output.split() == [word for share in job["allocation"] for word in (share["host"], "x")]


def test_a_task_that_fails_stops_the_rest(cluster):
    script = "[ $RANK = 3 ] && exit 9; sleep 600"
    job = cluster.wait_for(cluster.submit(*TWO_BY_TWO, "--launch", "each", "--", "sh", "-c", script))
    assert (job["state"], job["exit_code"]) == ("failed", 9)


def test_an_array_of_elements_with_several_tasks(cluster, tmp_path):
    say = "echo $HASCHED_ARRAY_INDEX $HASCHED_RANK $HASCHED_NTASKS"
    array = cluster.submit(
        "--array", "2-6:2", "-n", 5, "--launch", "each", "-o", "%a.%t", "--", "sh", "-c", say, cwd=tmp_path
    )
    cluster.run("wait", array)
    expected = {f"{index}.{rank}": f"{index} {rank} 5\n" for index in (2, 4, 6) for rank in range(5)}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == expected


def test_odd_text_reaches_the_job_unchanged(cluster, tmp_path):
    odd, folder = 'it\'s "$(a)" \n\t日本 \udcff', tmp_path / "a b\udcfe"
    folder.mkdir()
    script = 'printf "%s|" "$1" "$ODD" "$PWD"'
    job = cluster.submit("--", "sh", "-c", script, "sh", odd, env={"ODD": odd}, cwd=folder)
    cluster.wait_for(job)
    assert cluster.run("logs", job, text=False).stdout == os.fsencode(f"{odd}|{odd}|{folder}|")


def test_a_job_over_its_memory_fails_with_that_reason(cluster):
    hog = "import time; x = b'x' * (100 << 20); time.sleep(600)"
    job = cluster.wait_for(cluster.submit("--mem", "50M", "--", sys.executable, "-IS", "-c", hog))
    assert job["state"] == "failed" and "memory limit" in job["reason"]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("own"), "--workers", 2, "--cpus", 2) as running:
        yield running


def restart_worker(cluster, name, env=None, **settings):
    cluster.kill(name, signum=signal.SIGTERM)
    cluster.kill(name, "keeper", signal.SIGTERM)
    variables = {f"HASCHED_WORKER_{key.upper()}": value for key, value in settings.items()}
    cluster.run("up", "--dir", cluster.dir, env=variables | (env or {}))


@pytest.mark.slow
def test_a_time_limit_holds_with_no_controller_and_no_agent(own, tmp_path):
    job = own.submit("-t", "4s", "--", "sh", "-c", "echo $$ >new; mv new pid; exec sleep 600", cwd=tmp_path)
    wait_until((tmp_path / "pid").exists, "the job to start")
    for name in (*CONTROLLERS, "w1", "w2"):
        own.kill(name)
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())), "the time limit")
    own.up()
    assert own.wait_for(job)["state"] == "timeout"


@pytest.mark.slow
def test_a_failed_prolog_drains_its_host_and_the_job_runs_elsewhere(own, tmp_path):
    restart_worker(own, "w1", prolog="sh -c 'echo no scratch; exit 1'")
    jobs = [own.submit("-c", 2, "--hold", "--", "sh", "-c", "echo $HASCHED_HOST >>ran", cwd=tmp_path) for _ in "ab"]
    own.run("release", *jobs)
    own.run("wait", *jobs)
    assert (tmp_path / "ran").read_text() == "w2\nw2\n"
    assert re.search("w1 +drained .* which then ran on w2: .*no scratch", own.run("workers").stdout)
    restart_worker(own, "w1")
    own.api("POST", "/v1/workers/resume", {"names": ["w1"]})


@pytest.mark.slow
def test_jobs_whose_prolog_fails_everywhere_are_held_and_take_no_host_out(own):
    for name in ("w1", "w2"):
        restart_worker(own, name, prolog="sh -c 'test $HASCHED_JOB_USER != mallory'")
    try:
        bad = own.api("POST", "/v1/jobs", {"jobs": [{"command": ["true"]}] * 3, "user": "mallory"})["ids"]
        wait_until(lambda: "no job of mallory starts for now" in own.run("workers").stdout, "a refusal")
        assert own.run("run", "-N", 2, "--", "true").returncode == 0
        assert all("its prolog failed" in own.wait_for(job, "held", timeout=120)["reason"] for job in bad)
        assert [worker["state"] for worker in own.status()["workers"]] == ["up", "up"]
    finally:
        own.cancel_all()
        for name in ("w1", "w2"):
            restart_worker(own, name)


@pytest.mark.slow
@pytest.mark.parametrize("launch", ["once", "each"])
def test_a_job_on_two_hosts_waits_for_both_prologs_and_is_requeued_if_one_fails(own, tmp_path, launch):
    # The hosts' order is the scheduler's choice, so each takes its turn at failing, well after the other has passed.
    turn = f"mkdir {tmp_path}/failed-$HASCHED_HOST && sleep 1 && exit 1; exit 0"
    prolog = f"sh -c '[ $HASCHED_HOST = w$HASCHED_ATTEMPT ] || exit 0; {turn}'"
    for name in ("w1", "w2"):
        restart_worker(own, name, prolog=prolog)
    try:
        say = "echo $HASCHED_ATTEMPT $MASTER_PORT >>ran"
        job = own.submit("-N", 2, "--launch", launch, "--", "sh", "-c", say, cwd=tmp_path)
        assert "prolog failed on 2 hosts" in own.wait_for(job, "held")["reason"]
        own.run("release", job)
        assert own.wait_for(job)["state"] == "done"
        lines = (tmp_path / "ran").read_text().splitlines()
        assert lines == [f"3 {lines[0].split()[1]}"] * (2 if launch == "each" else 1)
    finally:
        for name in ("w1", "w2"):
            restart_worker(own, name)
        own.api("POST", "/v1/workers/resume", {"names": ["w1", "w2"]})


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_root_worker_runs_a_job_as_its_submitter(own):
    public = Path(tempfile.mkdtemp())
    try:
        public.chmod(0o755)
        restart_worker(own, "w2", run_as="submitter", scratch_dir=str(public), socket=str(public / "socket"))
        token = own.api("POST", "/v1/tokens", {"user": "nobody", "role": "user"})["secret"]
        job = {"command": ["s"], "script": "id -u", "only_hosts": ["w2"]}
        [number] = own.http("POST", "/v1/jobs", {"jobs": [job]}, token=token)[1]["ids"]
        assert own.wait_for(number)["state"] == "done"
        assert int(own.run("logs", number).stdout) == pwd.getpwnam("nobody").pw_uid
        restart_worker(own, "w2")
    finally:
        shutil.rmtree(public)


@pytest.mark.slow
def test_a_failing_gpu_driver_pauses_a_worker_and_a_gpu_that_vanishes_drains_it(own, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nif 'worker' in sys.orig_argv:\n    exec({NVML!r})")
    (tmp_path / "mismatch").touch()
    paths = f"{tmp_path}{os.pathsep}{Path(__file__).parents[3]}"
    restart_worker(own, "w1", {"PYTHONPATH": paths, "FAULTS": str(tmp_path)})
    wait_until(lambda: "version mismatch" in own.run("workers").stdout, "the pause")
    (tmp_path / "mismatch").unlink()
    wait_until(lambda: "version mismatch" not in own.run("workers").stdout, "the end of the pause")
    running = own.submit("--gpus", 1, "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec sleep 600")
    running = own.wait_for(running, "running")["id"]
    assert wait_until(lambda: own.run("logs", running).stdout).startswith("GPU-")
    (tmp_path / "fallen").touch()
    wait_until(lambda: "GPU 1 (GPU-1abc) has vanished" in own.run("workers").stdout, "the drain")
    waiting = own.submit("--gpus", 1, "--", "true")
    assert own.wait_for(own.submit("--", "true"))["state"] == "done"
    assert [own.job(job)["state"] for job in (running, waiting)] == ["running", "pending"]
