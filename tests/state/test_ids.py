"""No id is issued twice after a restore or a recovery, however greedily the lost cluster went on."""

import random

import pytest

from hasched.model import commands as c
from hasched.model.errors import Invalid
from hasched.state import ids
from hasched.state.restore import recover, restore
from tests.state.harness import Machine, spec, submission
from tests.state.test_cluster import token

DAY = 86_400


def arrays(count, size=1_000_000):
    return submission(*[spec(array=f"1-{size}")] * count)


def exhaust(m, elapsed=0.0):
    m.ok(c.Continue(), elapsed=elapsed)
    for size in (1_000_000, 100_000, 10_000, 1000, 100):
        while isinstance(m.call(arrays(1, size), "ann", elapsed=0.0), c.Done):
            pass


def restored(m, now, name="new", **options):
    restore(m.state, now, token(name), same_authority=False, **options)
    return m.state.next_id


@pytest.mark.parametrize("seed", range(6))
def test_the_gap_covers_all_that_the_old_cluster_can_have_issued(seed):
    rng, old, copy = random.Random(seed), Machine(check=False), Machine(check=False)
    before = arrays(rng.randint(1, 20))
    old.ok(before, "ann"), copy.ok(before, "ann")
    for _ in range(3):
        exhaust(old, rng.choice((0.0, 60.0, DAY, 5 * DAY)))
    late_clock = old.time - rng.uniform(0, ids.CLOCK_ERROR)
    if seed % 2:
        recover(copy.state, late_clock, 9, "c1", token("new"))
    else:
        restored(copy, late_clock)
    assert old.state.next_id < copy.state.next_id < old.state.next_id + ids.BURST
    copy.ok(arrays(20), "ann")


def test_arrays_that_use_up_the_ids_keep_nobody_from_submitting_a_smaller_job():
    m = Machine(check=False)
    m.ok(arrays(23), "ann")
    assert "try again in" in m.refused(arrays(1), "ann", elapsed=0.0)
    m.ok(arrays(1, 5000), "bob")
    exhaust(m)
    while isinstance(m.call(submission(spec()), "ann", elapsed=0.0), c.Done):
        pass
    m.ok(arrays(1, 1000), "cy", elapsed=0.0)
    assert "split it" in m.refused(arrays(25), "ann", elapsed=30 * DAY)
    m.ok(arrays(23), "ann")


def test_what_was_issued_at_an_older_level_is_no_debt():
    m = Machine(check=False, level=2)
    m.ok(arrays(99), "ann")
    assert "try again in" in m.refused(arrays(5), "ann")
    m.level = 3
    m.ok(arrays(20), "ann")


@pytest.mark.parametrize(
    ("level", "age", "times"), [(3, 60, 80), (3, DAY, 65), (3, 365 * DAY, 1), (2, DAY, 50), (2, 365 * DAY, 15)]
)
def test_many_restores_fit_within_what_slurms_tools_hold(level, age, times):
    m = Machine(check=False, level=level)
    for number in range(times):
        before = m.state.next_id
        assert before + 2_000_000 < restored(m, m.state.time + age, f"new{number}") < 2**31


def test_a_gap_that_does_not_fit_is_left_to_the_operator():
    m = Machine(check=False)
    with pytest.raises(Invalid, match="give --next-id"):
        restored(m, m.time + 600 * DAY)
    assert restored(m, m.time + 600 * DAY, next_id=5000) == 5000


def test_after_an_older_level_the_gap_follows_the_clusters_own_pace():
    old, backup = Machine(check=False, level=2), Machine(check=False, level=2)
    backup.ok(arrays(40), "ann")
    for _ in range(6):
        old.ok(arrays(40), "ann", elapsed=DAY)
    assert old.state.next_id < restored(backup, backup.time + 5 * DAY) < 2**31
