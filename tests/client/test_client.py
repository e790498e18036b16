"""`Client` and its executor, on a live cluster."""

import concurrent.futures as futures
import os
import threading
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import hasched
from hasched import Client, Invalid, JobFailed, JobOptions, NotFound, Refused
from hasched.client.records import job_fields
from hasched.client.streams import OutputChunk, OutputReader
from hasched.model.jobs import JobSpec
from tests.support.cluster import Cluster, wait_until


@pytest.fixture
def client(cluster):
    with Client(cluster.config_file) as connected:
        yield connected


def test_every_public_name_loads():
    assert all(getattr(hasched, name) for name in hasched.__all__)
    assert not hasattr(hasched, "Transport")


def test_the_options_cover_the_job_spec():
    fields = set(job_fields(dict.fromkeys(JobOptions.__annotations__, 1) | {"command": ["x"]}))
    set_by_commands = {"interactive", "submit_host", "as_given", "unmet_is_cancel", "on_lost_fallback"}
    set_by_commands |= {"container_steps_only", "lines"}
    assert fields - {"each_line", "throttle"} == set(JobSpec.__struct_fields__) - set_by_commands


def test_friendly_forms():
    begin = datetime(2031, 5, 4)
    given = {"mem": "1G", "time_limit": timedelta(minutes=2), "begin": begin, "array": range(0, 10, 3), "after": 7}
    assert job_fields({"command": "a | b", "requests": "ssd", **given}) == {
        "command": ["sh", "-c", "a | b"],
        "requests": ["ssd"],
        "mem_mb": 1024,
        "time_limit": 120,
        "begin": begin.timestamp(),
        "array": "0-9:3",
        "after": [{"job": 7}],
    }
    with pytest.raises(Invalid, match="did you mean 'cpus'"):
        job_fields({"command": ["x"], "cpu": 2})


def test_a_job_from_submit_to_end(client, tmp_path):
    job = client.submit(["sh", "-c", r"pwd; printf '\377' >&2; exit 4"], hold=True, chdir=tmp_path, name="whole")
    assert (client.why(job).code, client.get(job).finished) == ("held", False)
    with pytest.raises(TimeoutError):
        client.wait(job, timeout=0.05)
    assert client.release(job) == 1
    assert b"".join(client.read_logs(job, "stderr", follow=True)) == b"\xff"
    outcome = client.wait(job)
    assert (outcome.id, outcome.state, outcome.exit_code, outcome.ok) == (job, "failed", 4, False)
    assert outcome.outcome_code == "exit_code"
    assert client.logs(job) == f"{tmp_path}\n"
    assert client.list(name="whole", state="ended") == [client.get(job)]
    assert client.get(job).hosts in (("w1",), ("w2",))
    assert client.why(job).code == ""


def test_many_jobs(client):
    ids = client.submit_many([["true"], "exit 1", {"command": [Path("/bin/true")], "hold": True}], name="many")
    assert [outcome.ok for outcome in client.wait(ids[1::-1])] == [False, True]
    assert (client.cancel([]), client.wait([]), client.submit_many([])) == (0, [], [])
    assert client.cancel(ids) == 1
    assert [job.state for job in client.list(name="many")] == ["done", "failed", "cancelled"]


def test_a_gap_in_the_output_draws_a_warning(client, monkeypatch):
    job = client.submit(["echo", "start and end"])
    client.wait(job)
    kept = [OutputChunk(b"start", 0, 0), OutputChunk(b"end", 2005, 2000)]
    monkeypatch.setattr(OutputReader, "chunks", lambda self, follow: kept)
    with pytest.warns(RuntimeWarning, match="no longer has 2,000 bytes of stdout before offset 2,005"):
        assert client.logs(job) == "startend"


def test_errors_and_warnings(client, cluster):
    with pytest.raises(NotFound):
        client.get(999999999)
    with pytest.raises(Refused, match="nosuch"):
        client.submit_many([["true"], {"command": ["true"], "queue": "nosuch"}], name="all-or-none")
    assert client.list(name="all-or-none") == []
    with pytest.warns(UserWarning):
        client.submit(["true"], cpus=99)
    with pytest.raises(Refused) as caught:
        Client(endpoints=cluster.endpoints, token="wrong").list()
    assert caught.value.status == 401


def test_the_executor_returns_values_and_errors(client):
    def noisy(data, *, times):
        print("noise")
        return data * times, os.environ["HASCHED_JOB_ID"]

    data = os.urandom(300_000)
    with client.executor() as pool:
        value, error = pool.submit(noisy, data, times=2), pool.submit(lambda: 1 / 0)
        crash, unpicklable = pool.submit(os._exit, 9), pool.submit(threading.Lock)
        assert list(pool.map(pow, [2, 3], [3, 2])) == [8, 9]
    assert value.result(0) == (data * 2, str(value.job))
    assert client.logs(value.job, "stderr") == "noise\n"
    assert isinstance(error.exception(0), ZeroDivisionError)
    assert "in <lambda>" in str(error.exception(0).__cause__)
    assert isinstance(unpicklable.exception(0), TypeError)
    with pytest.raises(JobFailed, match="exit code 9"):
        crash.result(0)
    with pytest.raises(RuntimeError, match="shutdown"):
        pool.submit(print)


def test_the_executor_and_cancelling(client):
    pool = client.executor(hold=True)
    ours, theirs, last = (pool.submit(print) for _ in range(3))
    assert ours.cancel()
    client.cancel(theirs.job)
    assert not futures.wait([ours, theirs], timeout=60).not_done
    with pytest.raises(JobFailed, match="cancelled"):
        theirs.result(0)
    pool.shutdown(cancel_futures=True)
    assert [client.get(each.job).state for each in (ours, last)] == ["cancelled", "cancelled"]


@pytest.mark.slow
def test_threads_ride_out_the_death_of_the_leader(tmp_path):
    with Cluster(tmp_path / "cluster", "--cpus", 4) as cluster, futures.ThreadPoolExecutor(5) as threads:
        client = Client(cluster.config_file, patience=120)
        gate = client.submit(["true"], hold=True)
        waiting = threads.submit(client.wait, gate)
        line = f"echo $HASCHED_JOB_ID >> {tmp_path}/ran"
        submitted = [threads.submit(client.submit, line) for _ in range(200)]
        wait_until(submitted[20].done, pause=0.001)
        cluster.kill(cluster.leader())
        ids = [each.result() for each in submitted]
        client.release(gate)
        assert waiting.result().ok
        assert all(outcome.ok for outcome in client.wait(ids))
        assert sorted(map(int, (tmp_path / "ran").read_text().split())) == sorted(ids)
        assert len(client.list()) == 201


@pytest.mark.parametrize("empty", [{"user": ""}, {"queue": ""}, {"project": ""}, {"name": ""}, {"state": []}], ids=str)
def test_an_empty_filter_is_a_mistake(client, empty):
    with pytest.raises(Invalid, match="is empty"):
        client.list(**empty)
