"""Steps as the cluster knows them, and jobs whose client is gone, on a live cluster."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.compat.installed import environment
from tests.support.cluster import Cluster, wait_until
from tests.worker.terminals import after

HOG = 'python -c \'import time; kept = bytearray(b"x") * (90 << 20); open("big", "w"); time.sleep(99)\''
HIDDEN = "setsid env -i /bin/sh -c 'echo $$ > hidden; exec sleep 999' > /dev/null 2>&1 &"


def is_gone(file):
    return not psutil.pid_exists(int(file.read_text()))


def test_a_step_is_listed_measured_limited_and_cancelled_and_leaves_no_process(call, cluster, tmp_path):
    (tmp_path / "hide").write_text(f"{HIDDEN}\nuntil [ -s hidden ]; do sleep 0.05; done; umask; exit 3\n")
    script = f"umask 027; srun -n1 sh hide; srun -J hog -n1 {HOG}; echo $?; srun -n1 --mem=30 {HOG}; echo $?"
    (tmp_path / "job.sh").write_text(script)
    job = call.sbatch("--mem=400 -o out -e err job.sh")
    wait_until((tmp_path / "big").exists)
    assert is_gone(tmp_path / "hidden")
    assert call(f"squeue -h -s {job}.1 -o '%i %j'").lines == [f"{job}.1 hog"]
    assert f"StepId={job}.1 " in call(f"scontrol show step {job}.1").out
    wait_until(lambda: 90 << 10 < int(call(f"sstat -nP -j {job} -o MaxRSS").out.rstrip("K\n") or 0) < 150 << 10)
    assert re.search(rf"^{job}\.1 +hog +running", cluster.run("show", str(job)).stdout, re.MULTILINE)
    assert call(f"sacct -nXP -j {job} -o DerivedExitCode").lines == ["3:0"]
    call(f"scancel {job}.1")
    assert cluster.wait_for(job)["derived_exit_code"] == 3
    assert (tmp_path / "out").read_text().split() == ["0027", "137", "137"]
    assert call(f"sacct -nP -j {job} -o State,ExitCode").lines[2:] == [
        "FAILED|3:0",
        "CANCELLED|0:9",
        "OUT_OF_MEMORY|0:9",
    ]
    assert 20 < float(re.search(r"Memory Efficiency: (.*)% of 400.00 MB", call(f"seff {job}").out)[1]) < 60


def test_under_an_older_keeper_steps_still_keep_off_each_other(sh, tmp_path):
    (tmp_path / "older.py").write_text(
        "import hasched.compat.commands as c, hasched.compat.slurm.srun as s; real = s.live_placement\n"
        "s.live_placement = lambda *args: real(*args) | {'numbers_steps': False}; c.main('srun')"
    )
    task = "touch on-$CUDA_VISIBLE_DEVICES; until [ -e on-0 -a -e on-1 ]; do sleep 0.05; done; echo $SLURM_STEP_ID"
    script = f"#!/bin/sh\nfor i in 1 2; do python older.py -n1 --gres=gpu:1 sh -c '{task}' & done; wait"
    sh("sbatch -W -o out -N1 -n2 --gres=gpu:2 -t2", given=script)
    assert sorted((tmp_path / "out").read_text().split()) == ["0", "1"]


@pytest.fixture
def started(bin_folder, tmp_path):
    """Gives the client of a job that runs, and that job's id."""
    clients = []

    def start(cluster, name, *words):
        task = f"echo $HASCHED_JOB_ID > {name}.new; mv {name}.new {name}; {after('go')}"
        env = environment(cluster, bin_folder)
        clients.append(subprocess.Popen([*words, "sh", "-c", task], cwd=tmp_path, env=env, stdin=subprocess.DEVNULL))
        wait_until((tmp_path / name).exists)
        return clients[-1], int((tmp_path / name).read_text())

    yield start
    for client in clients:
        if client.poll() is None:
            kill_with_deputy(client.pid)
            client.wait()


def kill_with_deputy(pid):
    processes = [psutil.Process(pid), *psutil.Process(pid).children()]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for each in processes:
            each.send_signal(number)


def test_a_job_ends_with_its_killed_client(cluster, started):
    client, job = started(cluster, "up", "srun")
    client.kill()
    client.wait()
    assert cluster.wait_for(job, timeout=30)["state"] == "cancelled"


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_silence_ends_jobs_and_steps_and_a_failover_or_a_stopped_client_does_not(tmp_path, bin_folder, started):
    with Cluster(tmp_path / "cluster", "--workers", "2", "--cpus", "8") as cluster:
        run = [sys.executable, "-m", "hasched", "run", "--"]
        lasting = [started(cluster, *each) for each in (("a", "srun", "-N2"), ("b", *run))]
        doomed = [started(cluster, *each) for each in (("c", "salloc"), ("d", *run))]
        inner = "srun sh -c 'echo $$ > task$SLURM_PROCID; exec sleep 999' & echo $! > srun.pid; wait"
        script = f"#!/bin/sh\n{inner}; srun touch next; {after('go')}"
        words = ["sbatch", "--parsable", "-N2", "-o", "out"]
        env = environment(cluster, bin_folder)
        batch = int(subprocess.run(words, input=script.encode(), cwd=tmp_path, env=env, capture_output=True).stdout)
        wait_until(lambda: all((tmp_path / f"task{rank}").exists() for rank in (0, 1)))
        cluster.kill(cluster.leader())
        cluster.kill("w1")
        cluster.up()
        os.kill(lasting[1][0].pid, signal.SIGSTOP)
        for pid in (*(client.pid for client, _ in doomed), int((tmp_path / "srun.pid").read_text())):
            kill_with_deputy(pid)
        for client, job in doomed:
            client.wait()
            assert "has gone" in cluster.wait_for(job, "cancelled", timeout=60)["reason"]
        wait_until((tmp_path / "next").exists, timeout=30)
        assert is_gone(tmp_path / "task0") and is_gone(tmp_path / "task1")
        os.kill(lasting[1][0].pid, signal.SIGCONT)
        (tmp_path / "go").touch()
        assert [client.wait() for client, _ in lasting] == [0, 0]
        assert [each["state"] for each in cluster.wait_for(batch)["steps"]["records"]] == ["cancelled", "done"]
        assert cluster.job(lasting[0][1])["steps"]["records"][0]["state"] == "done"
