"""A long list of dependencies is not kept exact, and no user may see a difference."""

import random
from unittest import mock

import pytest

from hasched.model import commands as c
from hasched.model.jobs import Dependency
from hasched.state import waits
from tests.state.harness import Machine, spec, submission

KINDS = ("done", "ended", "ended", "ended", "started")


def history(seed, long):
    """What can be seen of each job after each step."""
    rng, m, seen = random.Random(seed), Machine(), []
    with mock.patch.object(waits, "LONG", long), mock.patch("hasched.state.store.KEEP_ENDED", 4):
        for _ in range(5):
            m.submit(array=rng.choice(("", "1-3")))
        awaited = range(1, m.state.next_id)
        for _ in range(4):
            after = (Dependency(id_, rng.choice(KINDS), group=rng.choice((0,) * 8 + (1,))) for id_ in awaited)
            m.submit(after=tuple(after), array=rng.choice(("", "1-2")), flavor=rng.choice(("", "slurm")))
        ids = range(1, m.state.next_id)
        for _ in range(60):
            id_ = rng.choice(rng.choice((awaited, awaited, ids)))
            job, action = m[id_], rng.choice(("run",) * 5 + ("requeue", "requeue", "hold", "release", "cancel"))
            if action != "run":
                m.call(c.Control(action, c.Selector((id_,))), "ann")
            elif job and job.live_attempt:
                m.exit(id_, int(rng.random() < 0.1))
            elif job and not job.array:
                m.call(m.batch(m.dispatch(id_)))
            m.settle()
            jobs = filter(None, map(m.state.job, ids))
            seen.append(
                {job.id: (job.state, waits.still_waits(job) and waits.open_waits(m.state, job)) for job in jobs}
            )
    return seen


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 50))])
def test_it_behaves_as_an_exact_list(seed):
    assert history(seed, 1) == history(seed, 1000)


def test_a_job_that_met_it_and_was_requeued_is_not_waited_for_again(m, monkeypatch):
    monkeypatch.setattr(waits, "LONG", 1)
    waiter = m.submit(after=tuple(Dependency(m.submit()) for _ in range(3)))
    m.control("requeue", m.run(1))
    assert (len(m[waiter].waits_for), len(waits.open_waits(m.state, m[waiter]))) == (3, 2)
    m.run(1, 1), m.run(2), m.run(3)
    assert (m[waiter].state, m[waiter].waits_for) == ("pending", ())


@pytest.mark.parametrize("array", ["", "1-2"])
def test_a_requeue_does_not_get_round_a_job_that_had_failed_it_and_left_memory_before_the_submit(m, monkeypatch, array):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 1)
    failed, others = m.run(m.submit(), 1), [m.submit() for _ in range(waits.LONG)]
    m.run(m.submit())
    job = spec(array=array, after=tuple(map(Dependency, [failed, *others])))
    [waiter] = m.ok(submission(job, archived={failed: "failed"}), "ann").ids
    assert (m[failed], m.control("requeue", waiter).count, m[waiter].state) == (None, 0, "cancelled")
