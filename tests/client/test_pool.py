"""`Client.pool`, and the executor's maps and large results, on a live cluster."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent import futures

import pytest

from hasched import Client, Invalid, JobFailed, Refused
from hasched.client.calls import lane, maps, warm
from hasched.client.calls.common import source_of
from tests.support.cluster import Cluster, wait_until
from tests.support.pipes import interrupt_write


@pytest.fixture
def client(cluster):
    with Client(cluster.config_file) as connected:
        yield connected


def gate(path):
    """A call that notes its job in `path`, and returns once that file is gone."""

    def wait():
        path.write_text(os.environ["HASCHED_JOB_ID"])
        while path.exists():
            time.sleep(0.01)
        return os.environ["HASCHED_JOB_ID"]

    return wait


def job_at(path):
    return int(wait_until(lambda: path.exists() and path.read_text()))


def test_calls_run_warm_in_ordinary_jobs_which_end_with_the_pool(client, capfd):
    def noisy(data, *, times):
        print("noise é")
        return data * times

    data = os.urandom(3_000_000)
    with client.pool(workers=2, name="warm") as pool:
        jobs = pool.jobs
        assert list(pool.map(pow, range(3000), itertools.repeat(2))) == [n * n for n in range(3000)]
        assert list(pool.map(str, range(10), chunksize=4, progress=True)) == list("0123456789")
        assert len(set(pool.map(lambda _: os.getpid(), range(100)))) <= 2
        assert pool.submit(noisy, data, times=2).result() == data * 2
        assert "in <lambda>" in str(pool.submit(lambda: 1 / 0).exception().__cause__)
        assert isinstance(pool.submit(threading.Lock).exception(), TypeError)
        assert isinstance(pool.submit(input).exception(), EOFError)
    assert "noise é\n" in capfd.readouterr().err
    assert [client.get(job).name for job in jobs] == ["warm", "warm"]
    assert "done" in {outcome.state for outcome in client.wait(jobs, timeout=0)}
    assert not any(client.logs(job) for job in jobs)
    with pytest.raises(RuntimeError, match="shutdown"):
        pool.submit(print)


def test_a_large_result_is_whole_though_the_job_is_suspended_while_it_sends():
    data = bytes(range(256)) * 4096
    command = [sys.executable, "-u", "-c", source_of("warm").replace("LONGEST_WAIT = ", "LONGEST_WAIT = 999 + ")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        warm.write(job.stdin, warm.PATHS, 0, pickle.dumps([]))
        warm.write(job.stdin, warm.FUNCTION, 0, pickle.dumps(bytes))
        # The second answer keeps a reader that misses bytes of the first from waiting for good.
        for number in range(2):
            warm.write(job.stdin, warm.CALL, number, pickle.dumps(((data,), {})))
        job.stdin.flush()
        assert warm.read(job.stdout)[0] == warm.READY
        interrupt_write(job)
        assert warm.read(job.stdout)[0] == warm.TOOK
        assert pickle.loads(warm.read(job.stdout)[2]) == data


def test_a_call_that_kills_its_process_fails_alone_after_its_retries(client, tmp_path):
    def work(n):
        with open(tmp_path / "ran", "a") as file:
            file.write(f"{n}\n")
        return os._exit(9) if n == 150 else n

    with client.pool(workers=1) as pool:
        calls = [pool.submit(work, n) for n in range(300)]
    with pytest.raises(JobFailed, match=r"in try 3, its last.*exit code 9"):
        calls.pop(150).result()
    assert [call.result() for call in calls] == [n for n in range(300) if n != 150]
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == sorted([*range(300), 150, 150])


def test_no_call_waits_behind_a_slow_one_and_a_lost_jobs_call_runs_elsewhere(client, tmp_path):
    with client.pool(workers=2) as pool:
        list(pool.map(abs, range(2000)))
        slow = pool.submit(gate(tmp_path / "gate"))
        assert list(pool.map(abs, range(2000), timeout=120)) == list(range(2000))
        first = job_at(tmp_path / "gate")
        client.cancel(first)
        wait_until(lambda: job_at(tmp_path / "gate") != first)
        (tmp_path / "gate").unlink()
        assert pool.jobs == [int(slow.result())]
        client.cancel(pool.jobs)
        wait_until(lambda: not pool.jobs)
        with pytest.raises(JobFailed, match=r"no job left.*cancelled"):
            pool.submit(abs, 1).result()


def test_jobs_that_die_or_idle_are_replaced_when_there_is_work(client):
    with client.pool(workers=1, idle=0.3, call_retries=0) as pool:
        first = pool.jobs
        with pytest.raises(JobFailed, match="in try 1"):
            pool.submit(lambda: os.kill(os.getppid(), signal.SIGKILL) or time.sleep(60)).result()
        second = int(pool.submit(os.getenv, "HASCHED_JOB_ID").result())
        assert [second] != first
        assert client.wait(second, timeout=60).ok
        assert int(pool.submit(os.getenv, "HASCHED_JOB_ID").result()) > second


def test_a_map_takes_inputs_as_it_is_read_and_is_finished_at_shutdown(client, tmp_path, monkeypatch):
    monkeypatch.setattr(maps, "MAX_INPUTS_AHEAD", 10)
    endless = itertools.count()
    with client.pool(workers=1) as pool:
        assert list(itertools.islice(pool.map(abs, endless), 50)) == list(range(50))
        assert next(endless) <= 61
        pool.map(lambda n: (tmp_path / str(n)).touch(), range(40))
        later = pool.map(abs, range(40))
    assert len(later) == 40
    assert list(later) == list(range(40))
    assert len(list(tmp_path.iterdir())) == 40


def test_a_pool_that_cannot_work_says_why(client):
    with pytest.raises(Invalid, match="workers"):
        client.pool(workers=0)
    with client.pool(workers=1, python="/no/python") as pool, pytest.raises(JobFailed, match="/no/python"):
        pool.submit(abs, 1).result()


def test_terminating_ends_running_and_waiting_jobs(client, tmp_path):
    waiting, running = client.pool(workers=1, hold=True), client.pool(workers=1)
    jobs = waiting.jobs + running.jobs
    never, under_way = waiting.submit(abs, 1), running.submit(gate(tmp_path / "gate"))
    job_at(tmp_path / "gate")
    waiting.terminate()
    running.terminate()
    assert not futures.wait([never, under_way], timeout=0).not_done
    assert never.cancelled()
    assert isinstance(under_way.exception(), JobFailed)
    assert [outcome.state for outcome in client.wait(jobs, timeout=60)] == ["cancelled"] * 2


def test_a_program_that_never_closes_its_pool_gets_its_calls_made(client, cluster, tmp_path):
    program = f"""
import hasched, pathlib
pool = hasched.Client({str(cluster.config_file)!r}).pool(workers=1)
pool.submit(pathlib.Path({str(tmp_path)!r}, "made").touch)
print(*pool.jobs)
"""
    job = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, timeout=50).stdout
    assert (tmp_path / "made").exists()
    assert client.get(int(job)).ok


def test_the_executors_map_is_one_array_of_chunks(client):
    with client.executor(name="chunked") as executor:
        assert list(executor.map(pow, range(7), itertools.repeat(2), chunksize=3)) == [n * n for n in range(7)]
    assert len(client.list(name="chunked")) == 1
    assert len(client.list(name="chunked", expand=True)) == 3


def test_the_executor_returns_more_than_a_worker_keeps(client):
    with client.executor() as executor:
        large = executor.submit(lambda: bytes(range(256)) * (70 << 12))
    assert large.result() == bytes(range(256)) * (70 << 12)
    assert client.get(large.job).ok


@pytest.mark.slow
def test_a_pool_rides_out_a_failover_and_makes_each_call_once(tmp_path):
    def work(n):
        time.sleep(0.002)
        with open(tmp_path / "ran", "a") as file:
            file.write(f"{n}\n")
        return n

    with Cluster(tmp_path / "cluster", "--cpus", 2) as cluster, Client(cluster.config_file).pool(workers=2) as pool:
        jobs, results = pool.jobs, pool.map(work, range(2000))
        assert next(results) == 0
        cluster.kill(cluster.leader())
        assert list(results) == list(range(1, 2000))
        assert pool.jobs == jobs
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(2000))


@pytest.mark.slow
def test_a_silent_programs_jobs_end_and_it_gets_new_ones_when_it_wakes(client, cluster):
    program = f"""
import hasched
with hasched.Client({str(cluster.config_file)!r}).pool(workers=1, idle=999) as pool:
    print(pool.submit(abs, -1).result(), *pool.jobs, flush=True)
    input()
    print(pool.submit(abs, -2).result())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with client.pool(workers=1, idle=999) as awake, subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        try:
            kept = awake.jobs
            _, job = child.stdout.readline().split()
            child.send_signal(signal.SIGSTOP)
            assert "has gone" in client.wait(int(job), timeout=60).reason
            child.send_signal(signal.SIGCONT)
            assert child.communicate("\n", timeout=60)[0] == "2\n"
        finally:
            child.kill()
        assert [int(awake.submit(os.getenv, "HASCHED_JOB_ID").result())] == kept


@pytest.mark.parametrize("line", ["kill -ILL $$", 'echo Welcome to the cluster, dear user; exec "$REAL" "$@"'])
def test_a_python_that_crashes_or_talks_at_its_start_is_not_tried_for_ever(client, tmp_path, monkeypatch, line):
    monkeypatch.setattr(lane, "_OUTCOME_WAIT", 0)
    (python := tmp_path / "python").write_text(f"#!/bin/sh\nulimit -c 0; REAL={sys.executable}\n{line}\n")
    python.chmod(0o755)
    pool = client.pool(workers=1, python=str(python), name=tmp_path.name)
    try:
        with pytest.raises(JobFailed, match="before it took a call"):
            pool.submit(abs, 1).result(20)
        wait_until(lambda: all(job.finished for job in client.list(name=tmp_path.name)))
    finally:
        pool.terminate()


def test_a_call_whose_sending_fails_is_made_again(client, monkeypatch):
    flush, flushes = lane._Input.flush, itertools.count()

    def fail_once(self):
        if next(flushes) == 1:
            raise Refused("the body came too slowly", 408, "timeout")
        flush(self)

    monkeypatch.setattr(lane._Input, "flush", fail_once)
    monkeypatch.setattr(lane, "_OUTCOME_WAIT", 0)
    pool = client.pool(workers=1)
    try:
        assert pool.submit(abs, -1).result(20) == 1
    finally:
        pool.terminate()


def test_a_map_that_is_refused_makes_no_later_call(client, tmp_path):
    with client.pool(workers=1) as pool, pytest.raises(TypeError, match="pickle"):
        pool.map(lambda path: path.touch(), [threading.Lock(), tmp_path / "made"])
    assert not (tmp_path / "made").exists()
