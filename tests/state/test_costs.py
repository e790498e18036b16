"""What a user's requests cost every replica grows no faster than the work that they ask for.

Cost is counted, not timed: the calls that `apply` makes, and the bytes of the jobs that each entry sums and stores.
"""

import random
import re
import sys

import msgspec
import pytest

from hasched.model import arrays, idsets
from hasched.model import commands as c
from hasched.model.events import JobChanged
from hasched.model.jobs import Bitmap, Dependency
from hasched.model.memlimits import reserves_memory
from hasched.state import PUT_OFF, checksum, events, events_of, followers, sizes, sweeps, validate_state, waits
from tests.state.harness import Machine, spec, submission


class Meter:
    def __init__(self, m):
        self.m, self.calls, self.bytes = m, 0, 0

    def __enter__(self):
        self.m.listeners.append(self.weigh)
        sys.setprofile(self.count)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)
        self.m.listeners.remove(self.weigh)

    def count(self, *_):
        self.calls += 1

    def weigh(self, changes):
        self.bytes += len(msgspec.json.encode(changes.jobs))


def many(m, number, user="ann", **fields):
    return list(m.ok(submission(*[spec(**fields)] * number), user).ids)


def after(ids, on="ended"):
    return tuple(Dependency(id_, on) for id_ in ids)


def barrier(order):
    def case(m, size):
        first = many(m, size, hold=True)
        second = many(m, 3, after=after(first))
        with Meter(m) as meter:
            for ids in order(first):
                m.control("cancel", *ids)
            m.settle()
        assert [m[id_].waits_for for id_ in second] == [()] * 3
        return meter

    return case


def every_other(action):
    def case(m, size):
        array = m.submit(array=f"1-{4 * size}")
        with Meter(m) as meter:
            m.control(action, *range(array + 1, array + 4 * size, 2))
            m.settle()
        assert m[array].array.counts["pending"] == 2 * size
        return meter

    return case


def scattered_follower(m, size):
    first = m.submit(array=f"1-{2 * size}")
    second = m.submit(array=f"1-{2 * size}", after=(Dependency(first, "ended", each=True),))
    with Meter(m) as meter:
        m.ok(c.Control("cancel", c.Selector(tuple(range(first + 1, first + 2 * size, 2)))), "root", admin=True)
        m.settle()
    assert idsets.count(m[second].array.ready) == size
    return meter


def scattered_indexes(m, size):
    with Meter(m) as meter:
        m.start(m.submit(array=",".join(str(index * 7) for index in range(10 * size))) + 5 * size)
    return meter


CASES = {
    "barrier, together": barrier(lambda ids: [ids]),
    "barrier, in order": barrier(lambda ids: [[id_] for id_ in ids]),
    "barrier, backwards": barrier(lambda ids: [[id_] for id_ in reversed(ids)]),
    "barrier, shuffled": barrier(lambda ids: [[id_] for id_ in random.Random(1).sample(ids, len(ids))]),
    "cancel every other": every_other("cancel"),
    "hold every other": every_other("hold"),
    "scattered follower": scattered_follower,
    "scattered indexes": scattered_indexes,
}


@pytest.mark.parametrize("case", CASES)
def test_ten_times_the_work_costs_about_ten_times_as_much(case, monkeypatch):
    monkeypatch.setattr(waits, "LONG", 4)
    monkeypatch.setattr(idsets, "MAX_RANGES", 4)
    monkeypatch.setattr(sweeps, "MANY_ELEMENTS", 10)
    small, large = (CASES[case](Machine(check=False), size) for size in (30, 300))
    assert large.calls < 13 * small.calls
    assert large.bytes < 20 * small.bytes
    validate_state(large.m.state)


def test_interleaved_ranges_cost_nothing_for_their_elements():
    def cost(last):
        with Meter(m := Machine(check=False)) as meter:
            array = m.submit(array=f"1-{last}:3,2-{last}:3")
        assert m[array + 4].index == 5
        return meter.calls

    assert cost(29_999) < 1.1 * cost(299)


def test_ranges_that_must_be_listed_count_by_their_elements(m):
    overlapping = [spec(array=f"{first}-18000:2,{first}-18000:3") for first in range(30)]
    assert "split it" in m.refused(submission(*overlapping), "ann")
    m.ok(submission(*overlapping[:2]), "ann")


def test_an_array_s_indexes_are_read_once_while_it_is_in_memory(m):
    first = arrays.parse_array(m[m.submit(array="1,5,9")].spec.array)
    known = id(first)
    del first
    arrays.parse_array.cache_clear()
    assert id(arrays._in_use["1,5,9"]) == known


def test_the_scheduler_hears_of_a_scattered_array_a_part_at_a_time(m, monkeypatch):
    monkeypatch.setattr(events, "MAX_READY_RANGES", 3)
    array = m.submit(array="1-400")
    assert m.control("cancel", *range(2, 402, 2)).count == 200
    assert (isinstance(m[array].array.ready, Bitmap), len(m.state.jobs)) == (True, 1)
    m.start(3)
    told = [each.job for each in events_of(m.state, m.changes) if isinstance(each, JobChanged)]
    assert [job.elements for job in told if job.id == array] == [((5, 5), (7, 7), (9, 9))]
    assert m.control("requeue", array, states=("cancelled",)).count == 200
    assert idsets.ranges(m[array].array.ready) == ((2, 2), (4, 401))


def test_an_admin_s_cancel_of_many_elements_halts_only_those(m):
    m.submit(array="1-400")
    m.ok(c.Control("cancel", c.Selector(tuple(range(2, 202)))), "root", admin=True)
    assert (m[2].halted_by, m[300].halted_by) == ("root", "")


@pytest.mark.parametrize("awaited", ["ann", "bob"])
def test_one_user_s_waiters_do_not_hold_up_another_s(awaited):
    m = Machine(check=False)
    first = m.submit(awaited)
    own = first if awaited == "bob" else m.submit("bob")
    crowd = many(m, 1500, after=after([first]))
    late = m.submit("bob", after=after([own]))
    m.apply(*(c.Call(c.Control("cancel", c.Selector((id_,)))) for id_ in sorted({first, own})))
    assert (m[late].waits_for, bool(m[crowd[-1]].waits_for)) == ((), True)


def test_ended_jobs_leave_memory_while_work_is_queued_but_only_once_their_waiters_know(monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 0)
    monkeypatch.setattr("hasched.state.upkeep.ENTRY_BUDGET", 40)
    monkeypatch.setattr("hasched.state.txn.ENTRY_BUDGET", 1)
    m = Machine()
    first = m.start(m.submit())
    waiter = m.submit(after=(Dependency(first),))
    many(m, 200, name="crowd")
    m.control("hold", name="crowd")
    m.exit(first, 1)
    assert m.state.work and first not in m.state.jobs
    assert m.unsaved.jobs[waiter].state == "cancelled"


def test_a_job_that_keeps_ending_queues_its_news_only_once(monkeypatch):
    monkeypatch.setattr(waits, "LONG", 1)
    monkeypatch.setattr("hasched.state.upkeep.ENTRY_BUDGET", 1)
    m = Machine(check=False)
    first = many(m, 3)
    many(m, 1000, after=after(first))
    m.apply(*[c.Call(c.Control(action, c.Selector((first[0],))), "ann") for action in ("cancel", "requeue")] * 20)
    assert len(m.state.work) == 1


def test_only_so_many_of_a_user_s_arrays_follow_one(m, monkeypatch):
    monkeypatch.setattr(followers, "MAX_FOLLOWERS", 2)
    follower = submission(spec(array="1", after=(Dependency(m.submit(array="1-9"), each=True),)))
    results = [m.call(follower, user) for user in ("ann", "ann", "ann", "bob")]
    assert [getattr(result, "code", "done") for result in results] == ["done", "done", "too_many", "done"]


def test_starting_large_jobs_and_elements_does_not_read_their_commands(monkeypatch):
    m, encoded = Machine(check=False), []
    plain, array = m.submit(command=("x" * 100_000,)), m.submit(command=("x" * 100_000,), array="1-2")
    for module in (checksum, sizes):
        monkeypatch.setattr(module, "_encode", lambda row: encoded.append(text := msgspec.json.encode(row)) or text)
    m.run(plain), m.run(array + 1)
    assert 0 < sum(map(len, encoded)) < 20_000
    assert m[array + 1].spec_bytes > 100_000


def test_large_jobs_are_changed_fewer_at_a_time():
    m = Machine(check=False)
    for _ in range(3):
        many(m, 10, command=("x" * 1_000_000,))
    assert m.control("hold", user="ann").work
    assert len(m.changes.jobs) <= 20


def test_calls_beyond_a_user_s_part_of_an_entry_are_put_off_and_another_user_s_are_not():
    m = Machine(check=False)
    large, small = m.submit(command=("x" * 2_000_000,)), m.submit("bob")
    calls = [c.Call(c.Update(large, {"priority": -1}), "ann")] * 10 + [c.Call(c.Update(small, {"priority": -1}), "bob")]
    results = m.apply(*calls)
    assert (results.count(PUT_OFF), results[-1].count) == (7, 1)
    m.ok(calls[0].command, "ann")


def test_a_user_s_queued_sweeps_take_no_place_from_another_s(monkeypatch):
    monkeypatch.setattr(sweeps, "MAX_SWEEP_BYTES", 5000)
    monkeypatch.setattr("hasched.state.txn.ENTRY_BUDGET", 1)
    m = Machine()
    many(m, 60), many(m, 60, "bob")
    results = m.apply(*(c.Call(c.Control("hold", c.Selector(user=user)), user) for user in ("ann", "ann", "bob")))
    assert [getattr(result, "code", "done") for result in results] == ["done", "too_many", "done"]


def test_a_memory_reservation_is_found_as_the_first_release_found_it():
    first = re.compile(r"rusage\s*\[(?:[^\]]{0,1000}[:,\s])?mem\s*=", re.IGNORECASE)
    rng, words = random.Random(1), ("rusage[", "RUSAGE [", "[", "]", "mem=", "Mem =", ":", " ", "x", "x" * 999)
    for _ in range(3000):
        text = "".join(rng.choices(words, k=6))
        assert reserves_memory(text) == bool(first.search(text)), text
