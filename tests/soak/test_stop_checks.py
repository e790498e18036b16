"""The rules on tasks that have to stop, each with the nearest run that it must let pass."""

import msgspec
import pytest

from hasched_soak.evidence import Evidence
from tests.soak.sample_runs import SampleRun


@pytest.fixture
def run():
    return SampleRun()


@pytest.mark.parametrize(
    ("stop", "cut_until", "broken"), [(9, None, False), (10, None, True), (26, 20, False), (28, 20, True)]
)
def test_a_cancelled_task_stops_once_its_host_is_in_touch(run, stop, cut_until, broken):
    job = run.submit()
    run.ran(job, 1, stop)
    run.order("cancel", job, 2)
    if cut_until:
        run.fault(1.5, cut_until, cuts=("w1",))
    run.listed(job, "cancelled")
    assert run.broken() == ({"P1 cancel_ignored"} if broken else set())


def test_the_cancel_of_an_array_stops_its_elements(run):
    array = run.submit(array=1)
    element, place = run.element(array, 1)
    run.ran(element, 1, 20, index=1)
    run.order("cancel", array, 2)
    run.listed(array, "cancelled", None, (), is_array=True)
    run.listed(element, "cancelled", **place)
    assert run.broken() == {"P1 cancel_ignored"}


def test_an_attempt_after_a_requeue_is_not_the_cancelled_one(run):
    job = run.submit()
    run.ran(job, 1, 2, code=None)
    run.order("cancel", job, 2)
    run.order("requeue", job, 4)
    run.ran(job, 5, 30, attempt=2)
    run.listed(job, outcomes=("w1:stopped", "w1:exited"))
    assert run.broken() == set()


@pytest.mark.parametrize(
    ("stop", "cause", "broken"),
    [
        (10, None, False),
        (11, None, True),
        (11, "partition", True),
        (26, "paused keeper", False),
        (28, "paused keeper", True),
        (28, "suspended", False),
    ],
)
def test_a_task_stops_at_its_time_limit_with_or_without_controllers(run, stop, cause, broken):
    job = run.submit(time_limit=2.0)
    run.ran(job, 1, stop, code=None)
    if cause == "suspended":
        run.order("suspend", job, 2)
        run.order("resume", job, 3)
    elif cause:
        run.fault(2, 20, cuts=("w1",), unfences=("w1",) * (cause == "paused keeper"))
    run.listed(job, "timeout", 143, ("w1:timeout",))
    assert run.broken() == ({"P5 time_limit_ignored"} if broken else set())


@pytest.mark.parametrize(("stop", "broken"), [(36, False), (38, True)])
def test_a_lost_task_is_killed_when_its_worker_is_back(run, stop, broken):
    job = run.submit(on_lost="requeue")
    run.ran(job, 1, stop, code=None)
    run.fault(2, 30, cuts=("w1",))
    run.ran(job, 20, 21, attempt=2, host="w2")
    run.listed(job, outcomes=("w1:lost", "w2:exited"))
    assert run.broken() == ({"P5 lost_task_runs_on"} if broken else set())


def test_the_evidence_of_a_run_that_ended_early_reads_back():
    assert msgspec.json.decode(msgspec.json.encode(Evidence()), type=Evidence) == Evidence()
