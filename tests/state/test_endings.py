import pytest

from hasched.model import commands as c
from hasched.model.decisions import Preempt
from hasched.model.jobs import Dependency, Exit
from tests.state.harness import Machine, spec, submission

KINDS = ("done", "failed", "ended", "started")


def released(m, ids):
    return {kind for kind, id_ in zip(KINDS, ids, strict=True) if m[id_].state == "pending" and not m[id_].waits_for}


@pytest.mark.parametrize("array", ["", "1-3"])
@pytest.mark.parametrize(
    ("how", "flavor", "met"),
    [
        ("unmet", "", {"ended"}),
        ("unmet", "slurm", set()),
        ("unmet", "lsf", set()),
        ("cancel", "", {"ended", "started"}),
        ("cancel", "slurm", {"failed", "ended", "started"}),
        ("unmet_is_cancel", "slurm", {"failed", "ended", "started"}),
    ],
)
def test_what_a_job_that_never_ran_sets_off(m, array, how, flavor, met):
    first = m.submit()
    middle = m.submit(after=(Dependency(first),), array=array, unmet_is_cancel=how == "unmet_is_cancel")

    def waiters():
        return [m.submit(after=(Dependency(middle, kind),), flavor=flavor) for kind in KINDS]

    early = waiters()
    m.control("cancel", middle) if how == "cancel" else m.run(first, 1)
    late = waiters()
    assert released(m, early) == released(m, late) == met
    assert sum(m[id_].state == "cancelled" for id_ in early) == len(KINDS) - len(met)


def test_a_job_that_was_cancelled_as_it_ran_has_failed(m):
    m.start(m.submit())
    rescue = m.submit(after=(Dependency(1, "failed"),))
    m.control("cancel", 1)
    m.exit(1, 143)
    assert (m[1].state, m[rescue].state, m[rescue].waits_for) == ("cancelled", "pending", ())


def test_the_history_tells_too_that_a_job_never_ran(monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 0)
    m = Machine()
    m.control("cancel", m.submit())
    rescue = spec(after=(Dependency(1, "failed"),))
    m.ok(submission(rescue, archived={1: "cancelled"}, archived_unrun={1: "unrun"}), "ann")
    assert m.changes.archived[2].reason.endswith("but it was cancelled before it ran")


def test_a_singleton_takes_its_turn_after_a_namesake_that_never_ran(m):
    m.submit(), m.submit(name="x", after=(Dependency(1),))
    single = m.submit(name="x", singleton=True, flavor="slurm")
    m.run(1, 1)
    assert (m[single].state, m[single].waits_for) == ("pending", ())


def test_one_element_that_never_ran_holds_back_what_is_behind_its_array(m):
    first = m.submit(array="1-2")
    second = m.submit(array="1-2", after=(Dependency(first, each=True),), flavor="slurm")
    cleanup = m.submit(after=(Dependency(second, "ended"),), flavor="slurm")
    m.run(first + 1, 1), m.run(first + 2), m.run(second + 2)
    assert m[cleanup].state == "cancelled"


def test_elements_that_never_ran_set_off_no_element_that_waits_for_a_failure(m):
    first = m.submit(array="1-4")
    early = m.submit(array="1-4", after=(Dependency(first, "failed", True),))
    m.run(first + 1, 1)
    m.control("cancel", first + 2)
    m.control("cancel", first)
    late = m.submit(array="1-4", after=(Dependency(first, "failed", True),))
    assert m[early].array.counts == m[late].array.counts == {"pending": 1, "cancelled": 3}


@pytest.mark.parametrize(
    ("flavor", "on_lost", "state"),
    [("slurm", "fail", "failed"), ("slurm", "requeue", "pending"), ("", "fail", "pending")],
)
def test_a_preemption_does_not_run_a_slurm_job_twice_against_its_will(m, flavor, on_lost, state):
    m.ok(m.batch(m.dispatch(m.submit(flavor=flavor, on_lost=on_lost)), Preempt(1, 1, 9, "requeue")))
    m.ok(c.Report("j-w1", (Exit(1, 1, "w1", "stopped", 143),)))
    assert m[1].state == state
