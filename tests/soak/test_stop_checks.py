"""The rules on tasks that have to stop, each with the nearest run that it must let pass."""

import msgspec
import pytest

from hasched_soak.evidence import Evidence
from tests.soak.tales import Tale


@pytest.fixture
def tale():
    return Tale()


@pytest.mark.parametrize(
    ("stop", "cut_until", "broken"), [(9, None, False), (10, None, True), (26, 20, False), (28, 20, True)]
)
def test_a_cancelled_task_stops_once_its_host_is_in_touch(tale, stop, cut_until, broken):
    job = tale.submit()
    tale.ran(job, 1, stop)
    tale.order("cancel", job, 2)
    if cut_until:
        tale.fault(1.5, cut_until, cuts=("w1",))
    tale.listed(job, "cancelled")
    assert tale.broken() == ({"P1 cancel_ignored"} if broken else set())


def test_the_cancel_of_an_array_stops_its_elements(tale):
    array = tale.submit(array=1)
    element, place = tale.element(array, 1)
    tale.ran(element, 1, 20, index=1)
    tale.order("cancel", array, 2)
    tale.listed(array, "cancelled", None, (), is_array=True)
    tale.listed(element, "cancelled", **place)
    assert tale.broken() == {"P1 cancel_ignored"}


def test_an_attempt_after_a_requeue_is_not_the_cancelled_one(tale):
    job = tale.submit()
    tale.ran(job, 1, 2, code=None)
    tale.order("cancel", job, 2)
    tale.order("requeue", job, 4)
    tale.ran(job, 5, 30, attempt=2)
    tale.listed(job, outcomes=("w1:stopped", "w1:exited"))
    assert tale.broken() == set()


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
def test_a_task_stops_at_its_time_limit_with_or_without_controllers(tale, stop, cause, broken):
    job = tale.submit(time_limit=2.0)
    tale.ran(job, 1, stop, code=None)
    if cause == "suspended":
        tale.order("suspend", job, 2)
        tale.order("resume", job, 3)
    elif cause:
        tale.fault(2, 20, cuts=("w1",), unfences=("w1",) * (cause == "paused keeper"))
    tale.listed(job, "timeout", 143, ("w1:timeout",))
    assert tale.broken() == ({"P5 time_limit_ignored"} if broken else set())


@pytest.mark.parametrize(("stop", "broken"), [(36, False), (38, True)])
def test_a_lost_task_is_killed_when_its_worker_is_back(tale, stop, broken):
    job = tale.submit(on_lost="requeue")
    tale.ran(job, 1, stop, code=None)
    tale.fault(2, 30, cuts=("w1",))
    tale.ran(job, 20, 21, attempt=2, host="w2")
    tale.listed(job, outcomes=("w1:lost", "w2:exited"))
    assert tale.broken() == ({"P5 lost_task_runs_on"} if broken else set())


def test_the_evidence_of_a_run_that_ended_early_reads_back():
    assert msgspec.json.decode(msgspec.json.encode(Evidence()), type=Evidence) == Evidence()
