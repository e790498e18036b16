"""What people do to jobs, one at a time and in bulk."""

import pytest

from hasched.model import commands as c
from hasched.model.decisions import Resume
from hasched.state import events_of, validate_state
from hasched.state.txn import ENTRY_BUDGET
from tests.state.harness import Machine, spec, submission

ACTIONS = ("cancel", "hold", "release", "requeue", "suspend", "resume", "signal")
# What each action makes of a job in each state, once its worker and the scheduler have obeyed. A dash is a skip.
TABLE = """
pending    cancelled  held  -        -        -          -        -
held       cancelled  -     pending  -        -          -        -
running    cancelled  -     -        pending  suspended  -        running
suspended  cancelled  -     -        pending  -          running  suspended
done       -          -     -        pending  -          -        -
failed     -          -     -        pending  -          -        -
timeout    -          -     -        pending  -          -        -
cancelled  -          -     -        pending  -          -        -
lost       -          -     -        pending  -          -        -
"""


def bring(m, job, state):
    if state in ("held", "cancelled"):
        m.control("hold" if state == "held" else "cancel", job)
    elif state != "pending":
        m.start(job)
    if state == "suspended":
        m.control("suspend", job)
    elif state in ("done", "failed", "timeout", "lost"):
        m.exit(job, int(state != "done"), outcome=state if state in ("timeout", "lost") else "exited")
    assert m[job].state == state


@pytest.mark.parametrize("array", ["", "1-3"])
@pytest.mark.parametrize("row", TABLE.strip().splitlines(), ids=lambda row: row.split()[0])
def test_the_table_of_transitions(row, array):
    state, *expected = row.split()
    seen = []
    for action in ACTIONS:
        m = Machine()
        job = m.submit(array=array) + (2 if array else 0)
        bring(m, job, state)
        done = m.control(action, job, signal="USR1")
        if (attempt := m[job].live_attempt) and attempt.stop:
            m.exit(job, 143, outcome="stopped")
        elif attempt and attempt.suspension == "resuming":
            m.ok(m.batch(Resume(job, 1)))
        assert (done.ids, done.count, list(done.skipped)) in (((job,), 1, []), ((), 0, [job]))
        assert done.ids or m[job].state == state
        seen.append(m[job].state if done.ids else "-")
    assert seen == expected


def test_users_change_only_their_own_jobs(m):
    anns, bobs = m.submit(), m.submit("bob")
    assert m.refused(c.Control("cancel", c.Selector((anns, bobs))), "ann").startswith("forbidden")
    assert m.refused(c.Control("cancel", c.Selector(user="bob")), "ann").startswith("forbidden")
    assert m.refused(c.Update(bobs, {"name": "x"}), "ann").startswith("forbidden")
    assert m.control("hold", queue="normal").ids == (anns,)
    m.ok(c.Control("cancel", c.Selector(user="bob")), "root", admin=True)
    assert (m.states(anns, bobs), m[bobs].reason) == (["held", "cancelled"], "cancelled by root")
    last = m.state.audit[max(m.state.audit)]
    assert (last.user, last.action, last.detail) == ("root", "cancel", "user bob")


def test_selectors(m):
    m.submit(name="a"), m.submit(name="b"), m.submit(name="a", hold=True), m.run(m.submit(name="a"))
    assert m.refused(c.Control("cancel", c.Selector()), "ann").startswith("invalid")
    assert m.control("requeue", name="a").ids == ()
    assert m.control("cancel", name="a", states=("held",)).ids == (3,)
    assert m.control("cancel", 2, 99).skipped == {99: "there is no such job"}
    assert m.control("requeue", states=("cancelled",)).ids == (2, 3)


def test_signals_are_numbered_and_checked(m):
    m.start(m.submit())
    for _ in range(20):
        m.control("signal", 1, signal="HUP")
    assert [signal.number for signal in m[1].live_attempt.signals] == list(range(5, 21))
    assert "not a signal" in m.refused(c.Control("signal", c.Selector((1,)), "SIGNOPE"), "ann")


def test_a_bulk_cancel_is_spread_over_entries_and_spares_later_jobs():
    m = Machine(check=False)
    for _ in range(5):
        m.ok(submission(*[spec()] * 1000), "ann")
    done = m.control("cancel", user="ann")
    assert done.work in m.state.work
    assert len(m.changes.jobs) <= 2 * ENTRY_BUDGET
    later = m.submit()
    assert m.settle() >= 2
    assert (m.state.counts["cancelled"], m[later].state) == (5000, "pending")
    validate_state(m.state)


class TestUpdate:
    def test_a_pending_job_keeps_its_task_count(self, m):
        m.ok(c.Update(m.submit(tasks=4, max_tasks=6), {"requests": ["span[ptile=2]"], "priority": 3}), "ann")
        slim = events_of(m.state, m.changes)[0].job
        assert (slim.needs.tasks, slim.needs.max_tasks, slim.needs.requests) == (4, 6, ("span[ptile=2]",))
        assert (slim.priority, slim.preference) == (0, 3)

    @pytest.mark.parametrize(
        ("changes", "words"),
        [
            ({"comand": ["x"]}, "cannot be updated"),
            ({"cpus": "two"}, "not valid"),
            ({"cpus": 0}, "not valid"),
            ({"queue": "none"}, "no queue"),
            ({"throttle": 3}, "only an array"),
            ({"after": [{"job": 1}]}, "only be cleared"),
            ({}, "changes nothing"),
        ],
    )
    def test_bad_changes(self, m, changes, words):
        before = m[m.submit()]
        assert words in m.refused(c.Update(1, changes), "ann")
        assert m[1] == before

    def test_a_running_job(self, m):
        m.start(m.submit(time_limit=60))
        assert "can no longer change" in m.refused(c.Update(1, {"cpus": 2}), "ann")
        assert m.refused(c.Update(1, {"time_limit": 61}), "ann").startswith("forbidden")
        m.ok(c.Update(1, {"time_limit": 30}), "ann")
        m.ok(c.Update(1, {"time_limit": 900}), "root", admin=True)
        assert m[1].spec.time_limit == 900

    def test_an_array_with_its_waiting_elements(self, m):
        m.submit(array="1-3%1")
        m.start(2)
        m.control("hold", 3)
        m.ok(c.Update(1, {"cpus": 2, "throttle": 2}), "ann")
        assert ([m[id_].spec.cpus for id_ in (2, 3, 4)], m[1].array.throttle) == ([None, 2, 2], 2)


class TestArrays:
    def test_a_million_are_submitted_held_and_cancelled_as_one_row(self, m):
        m.submit(array="0-1999998:2")
        assert (m.state.element(1, 10).id, m.state.element(1, 11), m[1_000_001].index) == (7, None, 1_999_998)
        assert (m.control("hold", 1).count, m.state.counts["held"]) == (10**6, 10**6)
        assert (m.control("cancel", 1).count, list(m.state.jobs)) == (10**6, [1])
        assert (m[1].state, m[500].state, m[500].reason) == ("cancelled", "cancelled", "cancelled by ann")
        assert (m.state.counts["cancelled"], m.state.queue_counts, m.state.next_id) == (10**6, {}, 1_000_002)

    def test_the_throttle_holds_at_dispatch(self, m):
        m.submit(array="1-5%2")
        assert "already runs 2" in m.ok(m.batch(*map(m.dispatch, (2, 3, 4)))).skipped[4]
        m.exit(2)
        m.start(4)
        assert m[1].array.counts == {"pending": 2, "running": 2, "done": 1}

    def test_its_state_sums_up_its_elements(self, m):
        m.submit(array="1-2")
        assert [m[m.start(2) - 1].state, m.exit(2, 4) and m[1].state] == ["running", "pending"]
        m.run(3)
        assert (m[1].state, m[1].exit_code, m[1].reason) == ("failed", 4, "1 of 2 elements did not end done")
        assert m.control("requeue", 1, states=("failed",)).ids == (2,)
        m.run(2)
        assert (m[1].state, m[1].exit_code, m[1].reason) == ("done", 0, "")

    def test_cancelling_it_reaches_every_element(self, m):
        m.submit(array="1-4")
        m.start(2)
        m.control("hold", 3)
        assert m.control("cancel", 1).count == 4
        assert m[1].state == "running"
        m.exit(2, 143, outcome="stopped")
        assert m.states(1, 2, 3, 4, 5) == ["cancelled"] * 5

    def test_the_scheduler_sees_which_ids_are_ready(self, m):
        m.submit(array="1-4%3")
        m.start(3)
        slims = {event.job.id: event.job for event in events_of(m.state, m.changes)}
        assert (slims[1].state, slims[1].elements) == ("pending", ((2, 2), (4, 5)))
        assert (slims[3].state, slims[3].parent, slims[3].throttle) == ("running", 1, 3)
