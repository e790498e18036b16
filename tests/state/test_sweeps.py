"""Lines, tallies, growth, and requeues with changes."""

import pytest

from hasched.controller.service.summary import summary
from hasched.model import commands as c
from hasched.model import lines
from hasched.model.config import Queue
from hasched.state import uploads
from tests.formats.make_log import WideWalk
from tests.state.harness import Machine, on, spec, submission
from tests.state.walk import small_bounds

PAGES = {lines.name_of(page): page for page in ("a\nb", "c")}


@pytest.fixture
def m():
    return Machine(queues={"normal": {"default": True, "max_time": 300, "max_mem_per_cpu": 350}})


def test_an_element_knows_its_page_and_place(m):
    m.ok(c.Upload(PAGES), "ann")
    array = m.submit(array="1-3", lines=tuple(PAGES))
    assert [lines.line_of(PAGES[m[id_].spec.lines[0]], m[id_].line) for id_ in range(array + 1, array + 4)] == [*"abc"]
    assert m.state.uploads == {}
    assert "no line for the index 4" in m.refused(submission(spec(array="1-4", lines=tuple(PAGES))), "ann")


def test_pages_that_no_job_takes_are_dropped(m):
    m.ok(c.Upload(PAGES), "ann")
    m.ok(c.Purge(0), elapsed=uploads.LIFETIME + 1)
    assert m.state.blobs == {}
    assert "never uploaded" in m.refused(submission(spec(array="1", lines=tuple(PAGES))), "ann")


def test_memory_grows_up_to_the_queues_bound(m):
    job, had = m.submit(mem_mb=100, retries=3, grow=2.0), []
    while m[job].state == "pending":
        had.append(m[job].spec.mem_mb)
        m.exit(m.start(job, on("w1", mem_mb=had[-1])), 137, outcome="memory")
    assert (had, m[job].state) == ([100, 200, 350, 350], "failed")


def test_time_grows_until_it_cannot_and_only_with_grow(m):
    job, had = m.submit(time_limit=100.0, retries=9, grow=2.0), []
    while m[job].state == "pending":
        had.append(m[job].spec.time_limit)
        m.exit(m.start(job), 143, outcome="timeout")
    assert (had, m[job].state) == ([100, 200, 300], "timeout")
    m.exit(plain := m.start(m.submit(time_limit=100.0, retries=9)), 143, outcome="timeout")
    assert m[plain].state == "timeout"


def test_another_failure_grows_nothing(m):
    job = m.run(m.submit(mem_mb=100, time_limit=100.0, retries=1, grow=2.0), code=1)
    assert (m[job].state, m[job].spec.mem_mb, m[job].spec.time_limit) == ("pending", 100, 100)
    assert "give retries too" in m.refused(submission(spec(grow=2.0)), "ann")


def requeue(m, id_, states=(), **changes):
    return m.ok(c.Control("requeue", c.Selector((id_,), states=states), updates=(c.Update(id_, changes),)), "ann")


def test_a_requeue_changes_only_the_elements_that_it_means(m):
    array = m.submit(array="1-3", mem_mb=10)
    m.run(array + 1), m.run(array + 2, code=1)
    assert requeue(m, array, ("failed",), mem_mb=80).count == 1
    seen = [(m[id_].state, m[id_].spec.mem_mb) for id_ in range(array + 1, array + 4)]
    assert seen == [("done", 10), ("pending", 80), ("pending", 10)]


def test_a_running_attempt_keeps_its_request_until_it_has_stopped(m):
    job = m.start(m.submit(mem_mb=10))
    requeue(m, job, mem_mb=80)
    assert (m[job].state, m[job].spec.mem_mb) == ("running", 10)
    m.exit(job, 143, outcome="stopped")
    assert (m[job].state, m[job].spec.mem_mb) == ("pending", 80)


def test_a_change_beyond_the_queues_bounds_requeues_nothing(m):
    job = m.run(m.submit(mem_mb=10), code=1)
    assert list(requeue(m, job, mem_mb=9999).skipped) == [job]
    assert (m[job].state, m[job].spec.mem_mb) == ("failed", 10)


def summed(m, array):
    return summary(m[array], m[array].array.tally, Queue(), {})


def test_the_summary_follows_the_last_attempts(m):
    array = m.submit(array="1-4", mem_mb=100, time_limit=300.0)
    ends = [(0, "exited", 40), (0, "exited", 60), (3, "exited", 1), (137, "memory", 100)]
    for id_, (code, outcome, peak) in enumerate(ends, array + 1):
        m.start(id_, on("w1", mem_mb=100))
        m.time += 100
        m.exit(id_, code, outcome=outcome, peak_mem_mb=peak, ran_for=float(peak))
    first = summed(m, array)
    assert [(each.text, each.count) for each in first.failures] == [("exit code 3", 1), ("ran out of memory", 1)]
    assert (first.run_time.least, first.run_time.most, first.asked_mem_mb) == (40, 60, 100)
    assert (first.advice, first.advice_is_guess) == ({"mem_mb": 256, "time_limit": 120}, True)

    requeue(m, array, ("failed",), mem_mb=256)
    for id_ in (array + 3, array + 4):
        m.exit(m.start(id_, on("w1", mem_mb=256)), peak_mem_mb=150, ran_for=0.5)
    second = summed(m, array)
    assert (second.failures, second.peak_mem_mb.count, second.peak_mem_mb.most) == ((), 4, 150)
    assert (second.advice_options, second.advice_is_guess) == ("--mem 192M --time 2m", False)


@pytest.mark.parametrize("seed", range(2))
def test_recalls_from_the_history_keep_the_state_sound(seed, request):
    for patch in small_bounds():
        patch.start()
        request.addfinalizer(patch.stop)
    walk = WideWalk(seed)
    for _ in range(250):
        walk.step()
    assert walk.state.header.recalls > 3
