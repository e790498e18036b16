"""When a task's end is the step's."""

import pytest

from hasched.worker.keeper.pmi.attendance import Attendance
from hasched.worker.keeper.pmi.messages import Abort, Presence


def after(*events):
    """Of a host with the ranks 4 and 5. An event is a local rank, with what it did or its task's exit code."""
    attendance, news = Attendance((4, 5)), []
    for local, what in events:
        news.append(
            attendance.exited(local, what) if isinstance(what, int) else attendance.heard(Presence(local, what))
        )
    return attendance, [each for each in news if each]


BOTH = (0, "joined"), (1, "joined")


def test_a_task_may_fail_after_it_has_finalized():
    assert after(*BOTH, (0, "finalized"), (0, 3))[1] == []


@pytest.mark.parametrize("first", [(), ((1, "lost"),)])
def test_a_task_that_fails_inside_mpi_ends_the_step_with_its_code(first):
    assert after(*BOTH, *first, (1, 139))[1][-1] == Abort("task 5 ended with exit code 139 before MPI_Finalize", 139)


@pytest.mark.parametrize("going", [0, "lost"])
def test_leaving_without_finalize_ends_the_step_only_if_ranks_stay(going):
    attendance, [departure] = after(*BOTH, (0, going))
    assert "task 4 ended without MPI_Finalize" in attendance.overdue(departure).reason
    attendance.heard(Presence(1, "lost"))
    assert attendance.overdue(departure) is None
    attendance.heard(Presence(1, "joined"))
    assert attendance.overdue(departure) is None, "that is the next program"


def test_a_wrapper_that_fails_long_after_its_program_left_fails_alone():
    attendance, [departure, _] = after(*BOTH, (0, "lost"), (1, "lost"))
    assert (attendance.overdue(departure), attendance.exited(0, 1)) == (None, None)


@pytest.mark.parametrize("events", [[(0, 2), (1, "joined")], [(1, "joined"), (0, 2)]])
def test_a_task_that_never_joins_ends_the_step(events):
    attendance, [departure] = after(*events)
    assert attendance.overdue(departure) == Abort("task 4 ended without calling MPI_Init, which other tasks wait in", 2)


def test_a_rank_of_another_host_is_refused():
    with pytest.raises(ValueError, match="no local rank 2"):
        after((2, "joined"))
