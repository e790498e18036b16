"""The rules for holds, suspensions and signals, each with the nearest run that it must let pass."""

import pytest

from hasched_soak.evidence import Reply
from tests.soak.sample_runs import SampleRun


@pytest.fixture
def run():
    return SampleRun()


def only(rule, when):
    return {rule} if when else set()


@pytest.mark.parametrize(
    ("acted", "undoing", "at", "broken"),
    [
        (True, "release", 9, True),
        (True, "release", 4, False),
        (True, "release", 1, True),
        (True, "release", 1.95, False),
        (True, "requeue", 4, False),
        (False, "release", 9, False),
    ],
)
def test_a_job_that_was_held_later_waits_for_a_release_that_came_after(run, acted, undoing, at, broken):
    job = run.job(5, 6)
    run.order("hold", job, 2, acted)
    run.order(undoing, job, at)
    assert run.broken() == only("P3 ran_while_held", broken)


@pytest.mark.parametrize("held_again", [False, True])
def test_a_released_job_is_held_only_by_a_later_hold(run, held_again):
    job = run.submit(hold=True, runnable=False)
    run.order("release", job, 1)
    if held_again:
        run.order("hold", job, 2)
    run.read(job, 3, "held", 0)
    run.listed(job, "held", None, ())
    assert run.broken() == (set() if held_again else {"P1 lost_release", "P7 stale_read"})


@pytest.mark.parametrize(
    ("acted", "undoing", "at", "broken"),
    [
        (True, "resume", 2, False),
        (True, "resume", 5, True),
        (True, "release", 5, True),
        (False, "resume", 2, True),
    ],
)
def test_a_job_is_held_once_it_has_lost_a_suspended_attempt(run, acted, undoing, at, broken):
    job = run.submit(hold=True, runnable=False)
    run.order("release", job, 1)
    run.order("suspend", job, 3, acted)
    run.order(undoing, job, at)
    run.read(job, 7, "held", 0)
    run.listed(job, "held", None, ())
    assert run.broken() == ({"P1 lost_release", "P7 stale_read"} if broken else set())


@pytest.mark.parametrize(("at", "stale"), [(2.05, False), (3, True), (3.95, False)])
@pytest.mark.parametrize(
    ("op", "undoing", "start", "shown"),
    [("hold", "release", 5, ("pending", 0)), ("suspend", "resume", 1, ("running", 1))],
)
def test_a_read_shows_a_hold_or_a_suspension_that_stands(run, op, undoing, start, shown, at, stale):
    job = run.job(start, 6)
    run.order(op, job, 2)
    run.order(undoing, job, 4)
    run.read(job, at, *shown)
    assert run.broken() == only("P7 stale_read", stale)


def test_a_suspension_does_not_bind_the_next_attempt(run):
    job = run.submit()
    run.ran(job, 1, 2, None)
    run.order("suspend", job, 2)
    run.order("requeue", job, 3)
    run.ran(job, 4, 30, attempt=2)
    run.read(job, 20, "running", 2)
    run.listed(job, outcomes=["w1:stopped", "w1:exited"])
    assert run.broken() == set()


@pytest.mark.parametrize(
    ("alive", "harm", "broken"),
    [
        (4, None, False),
        (10, None, True),
        (10, {"cuts": ("w1",)}, False),
        (10, {"control": True}, False),
        (10, {"cuts": ("w2",)}, True),
        (18, {"cuts": ("w1",)}, True),
        (21, None, False),
    ],
)
def test_a_suspended_task_stands_still_once_its_host_has_heard(run, alive, harm, broken):
    job = run.job(1, 25)
    run.order("suspend", job, 2)
    run.order("resume", job, 20)
    run.wrote(job, "alive", alive)
    if harm:
        run.fault(1, 12, **harm)
    assert run.broken() == only("P1 lost_suspend", broken)


def test_a_suspended_task_is_woken_to_be_stopped(run):
    job = run.submit()
    run.ran(job, 1, 16, None)
    run.order("suspend", job, 2)
    run.order("cancel", job, 15)
    run.listed(job, "cancelled", 143, ["w1:stopped"])
    assert run.broken() == set()


@pytest.mark.parametrize(
    ("fields", "host", "broken"),
    [
        ({"cpus": 5}, "w1", set()),
        ({"gpus": 1, "devices": (2,)}, "w1", {"P5 gpu_overused"}),
        ({"licences": 2}, "w2", {"P5 shared_overused"}),
        ({"cpus": 6, "user": "capped"}, "w2", {"P5 limit_exceeded"}),
    ],
)
def test_a_suspension_frees_only_the_cpus_of_the_host(run, fields, host, broken):
    job = run.job(1, 9, **fields)
    run.order("suspend", job, 2)
    run.job(3, 4, host, **fields)
    run.order("resume", job, 5)
    assert run.broken() == broken


@pytest.mark.parametrize(("reply", "broken"), [(Reply("unknown"), False), (Reply("acknowledged", 200), True)])
def test_a_suspension_that_met_no_job_frees_nothing(run, reply, broken):
    job = run.job(1, 9, cpus=5)
    run.call("suspend", 2, reply, job=job)
    run.job(3, 4, cpus=5)
    assert run.broken() == only("P5 host_overused", broken)


@pytest.mark.parametrize(("running_at", "broken"), [(6, True), (8.5, False)])
def test_a_resumed_job_waits_for_its_cpus(run, running_at, broken):
    job = run.job(1, 10, cpus=5)
    run.order("suspend", job, 2)
    run.wrote(run.job(3, 8, cpus=5), "alive", 7)
    run.order("resume", job, 5)
    run.read(job, running_at)
    assert run.broken() == only("P5 host_overused", broken)


@pytest.mark.parametrize("suspended", [False, True])
def test_a_task_that_is_silent_since_its_suspension_may_be_lost_much_later(run, suspended):
    job = run.submit()
    run.ran(job, 1, 2, None)
    run.order("suspend", job, 2, suspended)
    run.fault(50, 51, destroys=("w1",))
    run.listed(job, "lost", None, ["w1:lost"])
    assert run.broken() == only("P4 needless_loss", not suspended)


@pytest.mark.parametrize(
    ("sent", "got", "stop", "broken"),
    [
        ([2], [3], 20, set()),
        ([2], [], 20, {"P1 lost_signal"}),
        ([2], [], 4, set()),
        ([2, 2.2], [3], 20, set()),
        ([2, 6], [3], 20, {"P1 lost_signal"}),
        ([2], [3, 9], 20, {"P2 signal_repeated"}),
        ([2, 9], [3, 4], 10, {"P2 signal_repeated"}),
        ([], [3], 20, {"P2 signal_repeated"}),
    ],
)
def test_a_signal_arrives_once(run, sent, got, stop, broken):
    job = run.job(1, stop)
    for time in sent:
        run.order("signal", job, time)
    run.wrote(job, "signal", *got)
    assert run.broken() == broken


def test_a_signal_does_not_come_again_in_the_next_attempt(run):
    job = run.submit(retries=1)
    run.order("signal", job, 2)
    for attempt, start in ((1, 1), (2, 5)):
        run.ran(job, start, start + 3, 2 - attempt, attempt)
        run.wrote(job, "signal", start + 2, attempt=attempt)
    run.listed(job, outcomes=["w1:exited"] * 2)
    assert run.broken() == {"P2 signal_repeated"}
