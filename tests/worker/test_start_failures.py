"""Who is blamed when a host cannot start a job."""

import pytest

from hasched.controller.workers.faults import MAX_JOBS, MAX_USERS, StartFailures
from hasched.model.jobs import Exit


@pytest.fixture
def faults():
    return StartFailures()


def fail(faults, job, host, fault="prolog", user="ann", now=0.0):
    faults.failed(Exit(job, 1, host, "host_failed", reason="no scratch", fault=fault), user, now)


def run(faults, job, host, user="ann"):
    """The host that is then drained."""
    blamed = faults.ran(Exit(job, 2, host, "exited", 0, ran_for=1.0), user)
    return blamed and blamed[0]


def test_a_host_refuses_only_that_user_and_for_longer_each_time(faults):
    now = 0.0
    for pause in (2, 4, 8, 16, 32, 60, 60):
        for job in range(5):
            fail(faults, job, "w1", now=now)
        assert faults.refused("w1", now + pause - 0.1) == {"ann": "no scratch"}
        now += pause
        assert faults.refused("w1", now) == faults.refused("w2", 0.0) == {}
    fail(faults, 9, "w1", now=now + 600)
    assert faults.refused("w1", now + 602) == {}


def test_a_job_of_the_user_that_runs_ends_the_refusal(faults):
    fail(faults, 1, "w1")
    run(faults, 2, "w1", "bob")
    assert faults.refused("w1", 1.0)
    run(faults, 3, "w1")
    assert not faults.refused("w1", 1.0)


@pytest.mark.parametrize(
    ("fault", "failures", "drained"),
    [("prolog", 1, "w1"), ("account", 2, None), ("account", 3, "w1"), ("shortage", 100, None)],
)
def test_a_host_is_drained_once_a_job_that_it_failed_has_run_elsewhere(faults, fault, failures, drained):
    for job in range(failures):
        fail(faults, job, "w1", fault)
    assert run(faults, 999, "w2") is None
    assert run(faults, 0, "w2") == drained


def test_a_host_that_has_run_a_job_since_is_not_drained(faults):
    fail(faults, 1, "w1")
    run(faults, 2, "w1", "bob")
    assert run(faults, 1, "w2") is None


def test_a_job_that_failed_on_two_hosts_proves_nothing(faults):
    fail(faults, 1, "w1")
    fail(faults, 1, "w2")
    assert run(faults, 1, "w3") is None


def test_an_outage_that_all_hosts_had_drains_none(faults):
    for job in range(20):
        fail(faults, job, f"w{job % 2}", "account")
    assert [run(faults, job, "w0") for job in range(20)] == [None] * 20


def test_what_is_remembered_is_bounded(faults):
    for job in range(MAX_JOBS + 1):
        fail(faults, job, "w1", user=f"user{job}")
    assert len(faults.refused("w1", 0.0)) == MAX_USERS
    assert [run(faults, job, "w2") for job in (0, 1)] == [None, "w1"]


def test_hosts_that_fail_a_user_together_do_not_open_together(faults):
    hosts = ("w1", "w2", "w3")
    for job, host in enumerate(hosts):
        fail(faults, job, host, now=job / 100)
    fail(faults, 9, "w4", user="bob")
    closed = [[host for host in (*hosts, "w4") if faults.refused(host, now)] for now in (1.9, 2.5, 3.1)]
    assert closed == [[*hosts, "w4"], ["w2", "w3"], []]
