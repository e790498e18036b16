"""The codes of outcomes and of skipped jobs, for records and results as the state machine really writes them."""

from contextlib import ExitStack
from typing import get_args

import pytest

from hasched.model import commands as c
from hasched.model.codes import OutcomeCode, SkipCode
from hasched.model.decisions import Preempt
from hasched.model.jobs import ENDED, Dependency
from hasched.state import codes
from hasched.state.codes import cancelled_by, outcome_code, skip_code
from tests.state.harness import Machine, on
from tests.state.walk import Walk, small_bounds

MISLEADING = ("", "cannot open /no/its memory/out", "it went over its memory", "cancelled by root", codes.NEVER_MET)


@pytest.mark.parametrize("reason", MISLEADING)
@pytest.mark.parametrize(
    ("outcome", "status", "code"),
    [
        ("exited", {"code": 0}, "done"),
        ("exited", {"code": 3}, "exit_code"),
        ("exited", {"code": 137, "signal": 9}, "signal"),
        ("exited", {"code": None}, "no_status"),
        ("memory", {"code": 137, "signal": 9}, "out_of_memory"),
        ("launch_failed", {"code": 127}, "launch_failed"),
        ("host_failed", {"code": None}, "host_failed"),
        ("timeout", {"code": 143, "signal": 15}, "time_limit"),
        ("lost", {"code": None}, "host_lost"),
        ("fenced", {"code": None}, "lease_expired"),
    ],
)
def test_the_exit_decides_whatever_its_text_says(outcome, status, code, reason):
    """At level 1, where a job that a host cannot start ends instead of being held."""
    m = Machine(level=1, cluster={"max_attempts": 1})
    job = m.start(m.submit())
    assert outcome_code(m[job]) == ""
    m.exit(job, outcome=outcome, reason=reason, **status)
    assert (outcome_code(m[job]), cancelled_by(m[job])) == (code, "")


def test_of_several_hosts_the_one_that_ended_the_job_decides(m):
    job = m.start(m.submit(tasks=2), on("w1", "w2"))
    m.exit(job, 137, "w2", "memory")
    m.exit(job, 143, "w1", "stopped")
    assert outcome_code(m[job]) == "out_of_memory"


def test_only_the_last_attempt_counts(m):
    job = m.start(m.submit(retries=1))
    m.exit(job, 137, outcome="memory")
    assert outcome_code(m[job]) == ""
    assert outcome_code(m[m.run(job, 2)]) == "exit_code"


def test_a_preempted_job_with_no_attempt_left():
    m = Machine(cluster={"max_attempts": 1})
    job = m.start(m.submit())
    m.ok(m.batch(Preempt(job, 1, 0, "requeue")))
    m.exit(job, 143, outcome="stopped")
    assert outcome_code(m[job]) == "preempted"


def test_a_person_or_a_dependency_cancels(m):
    running = m.start(m.submit())
    by_hand, let_down = (m.submit(after=(Dependency(running),)) for _ in range(2))
    array = m.submit(array="1-2", after=(Dependency(running),))
    m.control("cancel", by_hand, running)
    m.exit(running, 137, outcome="memory")
    m.settle()
    assert [(outcome_code(m[job]), cancelled_by(m[job])) for job in (running, by_hand, let_down, array, array + 1)] == [
        *[("cancelled", "ann")] * 2,
        *[("dependency_failed", "")] * 3,
    ]


def test_an_array_fails_by_its_elements(m):
    array = m.submit(array="1-2")
    m.run(array + 1, 1), m.run(array + 2)
    assert [outcome_code(m[array + n]) for n in range(3)] == ["elements_failed", "exit_code", "done"]


def test_why_an_action_skips_a_job(m, monkeypatch):
    def skipped(action, job):
        return skip_code(m.control(action, job, signal="HUP").skipped[job])

    job = m.submit()
    assert (skipped("cancel", 99), skipped("signal", job)) == ("not_found", "pending")
    m.control("hold", job)
    assert skipped("hold", job) == "held"
    m.control("release", job)
    assert skipped("hold", m.start(job)) == "running"
    m.control("suspend", job)
    assert skipped("suspend", job) == "suspended"
    m.control("resume", job)
    assert skipped("resume", job) == "resuming"
    m.control("cancel", job)
    assert skipped("requeue", job) == "stopping"
    m.exit(job, outcome="stopped")
    assert skipped("cancel", job) == "ended"
    assert skipped("release", m.submit(array="1-2")) == "no_elements"
    assert skipped("requeue", m.submit(after=(Dependency(job),))) == "dependency_failed"
    monkeypatch.setattr(codes, "MAX_ATTEMPTS", 1)
    assert skipped("requeue", job) == "too_many_attempts"


@pytest.mark.parametrize("seed", range(3))
def test_nothing_that_happens_lacks_a_code(seed):
    with ExitStack() as stack:
        for patch in small_bounds():
            stack.enter_context(patch)
        walk, skips = Walk(seed, check=False), set()
        for _ in range(200):
            walk.step()
            if isinstance(result := walk.m.apply(walk.control())[0], c.Done):
                skips |= set(map(skip_code, result.skipped.values()))
    assert "ended" in skips and skips <= set(get_args(SkipCode)) - {"internal"}
    for job in (walk.history | walk.state.jobs).values():
        assert outcome_code(job) in set(get_args(OutcomeCode)) - {"internal"}
        assert bool(outcome_code(job)) == (job.state in ENDED)
