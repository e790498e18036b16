"""What the log keeps of steps, and of jobs that a client shows."""

from hasched.model import commands as c
from hasched.model.jobs import MAX_STEP_RECORDS, Exit, StepHistory, StepRecord
from hasched.model.link import MAX_EXITS
from hasched.worker.agent import _batches
from tests.state.harness import Machine

HISTORY = StepHistory(300, 4, records=tuple(StepRecord(number=number) for number in range(300)))


def test_only_attached_jobs_are_abandoned_and_a_requeue_detaches():
    m = Machine()
    waiting, running, batch = m.submit(), m.submit(), m.submit()
    m.start(running)
    assert "belongs to ann" in m.refused(c.Attach(batch), "bob")
    for id_ in (waiting, running):
        m.ok(c.Attach(id_), "ann")
    assert m.ok(c.Abandon((waiting, running, batch))).count == 2
    assert (m[waiting].state, m[running].attempts[-1].stop.then, m[batch].state) == ("cancelled", "cancel", "pending")
    m.control("requeue", waiting)
    m.ok(c.Abandon((waiting,)))
    assert m[waiting].state == "pending"


def test_a_job_keeps_a_bounded_number_of_records_and_only_of_its_last_attempt():
    m = Machine()
    id_ = m.submit(retries=1)
    for _ in range(2):
        m.start(id_)
        m.exit(id_, 1, steps=HISTORY)
    kept = [attempt.exits[0].steps for attempt in m[id_].attempts]
    assert [(len(each.records), each.count, each.exit_code) for each in kept] == [
        (0, 300, 4),
        (MAX_STEP_RECORDS, 300, 4),
    ]


def test_records_count_towards_the_size_of_a_report():
    exits = [Exit(job, 1, "w1", "exited", steps=HISTORY if job < 2 else None) for job in range(MAX_EXITS + 2)]
    assert [len(batch) for batch in _batches(exits)] == [1, MAX_EXITS - 300, 301]
