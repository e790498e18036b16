"""No user can take all of what the jobs of all users share."""

import tracemalloc

import pytest

from hasched.model import commands as c
from hasched.model.jobs import Dependency, StepHistory, StepRecord
from hasched.state import apply, keys
from tests.state.harness import Machine, entry, spec, submission


def fill(m, user, make):
    """How many were accepted, and the refusal after them."""
    for number in range(1000):
        command, key = make(f"{user}{number}")
        if isinstance(result := m.call(command, user, key=key, elapsed=0.0), c.Refusal):
            assert result.code == "too_many", result
            return number, result.message
    raise AssertionError("there is no bound")


def scripted(name, size=20_000):
    return c.Submit((c.Submission(spec(), script=name),), {name: "x" * size})


POOLS = {
    "max_pending": lambda name: (submission(spec()), None),
    "spec_space": lambda name: (submission(spec(command=(name, "x" * 20_000))), None),
    "script_space": lambda name: (scripted(name), None),
    "recent requests": lambda name: (c.Continue(), c.RequestKey(name, "digest")),
}


@pytest.mark.parametrize("pool", POOLS)
def test_a_user_gets_four_fifths_of_what_is_free(pool, monkeypatch):
    monkeypatch.setattr(keys, "MAX_BYTES", 4000)
    m = Machine(check=False, cluster={pool: 50 if pool == "max_pending" else 1} if "_" in pool else {})
    (first, why), (second, _) = fill(m, "ann", POOLS[pool]), fill(m, "bob", POOLS[pool])
    assert pool in why and "ann" in why
    assert 39 <= first <= 52 and 6 <= second <= 10
    m.check = True
    m.ok(submission(spec()), "carol", key=c.RequestKey("k", "digest"))


def test_a_user_above_a_lowered_bound_keeps_nobody_out(m):
    m.ok(submission(*[spec()] * 30), "ann")
    m.configure(cluster={"max_pending": 10})
    m.submit("bob")
    assert m.refused(submission(spec()), "ann").startswith("too_many")


def test_holding_or_requeuing_makes_no_more_waiting_jobs_than_a_submit_could():
    m = Machine(cluster={"max_pending": 40})
    ended = m.run(m.submit())
    array = m.submit(array="1-100")
    assert m.control("hold", *range(array + 1, array + 101)).count == 35
    assert "max_pending" in m.control("requeue", ended).skipped[ended]
    m.submit("bob")
    assert m.control("cancel", array).count == 100


def test_an_update_and_dependencies_count_as_a_submit_s_arguments_do():
    m = Machine(check=False, cluster={"spec_space": 1})
    job, hosts = m.submit(), [f"{number:0100}" for number in range(8000)]
    assert "spec_space" in m.refused(c.Update(job, {"exclude_hosts": hosts}), "ann")
    array = m.submit(array="1-5000")
    assert "spec_space" in m.refused(submission(spec(after=tuple(map(Dependency, range(array, array + 5000))))), "ann")


def test_a_text_counts_once_for_each_user_and_not_after_the_end(m):
    first, second, _ = (m.ok(scripted("same"), user).ids[0] for user in ("ann", "ann", "bob"))
    assert m.state.space.scripts.by_user == {"ann": 20_002, "bob": 20_002}
    m.control("cancel", first, second)
    assert m.state.space.scripts.by_user == {"bob": 20_002}
    m.control("requeue", first)
    assert m.state.space.scripts.of("ann") == 20_002


@pytest.mark.parametrize("pool", ["spec_space", "script_space"])
def test_large_jobs_that_have_ended_leave_for_the_history_early(pool):
    m = Machine(cluster={pool: 1})
    accepted, _ = fill(m, "ann", POOLS[pool])
    m.control("cancel", user="ann")
    assert 0 < len(m.state.jobs) <= accepted // 3
    assert fill(m, "ann", lambda name: POOLS[pool](name.upper()))[0] == accepted


def test_the_records_of_a_job_s_steps_count_towards_what_ended_jobs_take(m):
    m.exit(m.start(m.submit()), steps=StepHistory(50, records=tuple(StepRecord(number=n) for n in range(50))))
    assert m.state.space.ended_specs.total > 50 * 500


def test_one_user_s_lasting_keys_push_out_only_their_own(m, monkeypatch):
    monkeypatch.setattr(keys, "MAX_LASTING_BYTES", 1000)
    bobs, anns = c.RequestKey("k", "digest", True), [c.RequestKey(str(number), "digest", True) for number in range(9)]
    m.ok(submission(spec()), "bob", key=bobs)
    for key in anns:
        m.ok(submission(spec()), "ann", key=key, elapsed=700)
    assert (m.state.known_result("bob", bobs).ids, m.state.known_result("ann", anns[0])) == ((1,), None)


@pytest.mark.parametrize(
    "fields",
    [
        lambda n: {"command": tuple(f"{n}.{word}" for word in range(3000))},
        lambda n: {"command": (f"{n}\U0001f600" + "x" * 50_000,)},
        lambda n: {"exclude_hosts": tuple(f"{n}.{word}" for word in range(3000))},
        lambda n: {"after": tuple(map(Dependency, range(1000, 2000)))},
        lambda n: {"array": ",".join(str(n + 3 * index) for index in range(3000))},
    ],
    ids=["words", "wide", "hosts", "dependencies", "indexes"],
)
def test_a_large_job_is_charged_for_the_memory_that_it_takes(fields):
    m = Machine(check=False)
    m.submit(array="1-3000")
    entries = [entry(m.time, 0.0, c.Call(submission(spec(**fields(n))), "bob")) for n in range(5)]
    tracemalloc.start()
    try:
        for each in entries:
            apply(m.state, each)
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.2 < taken / m.state.space.specs.of("bob") < 1.1


def test_a_flood_of_ended_jobs_pushes_out_only_its_own(monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 20)
    m = Machine()
    bobs = [m.run(m.submit("bob")) for _ in range(8)]
    flood = [m.run(m.submit()) for _ in range(40)]
    m.settle()
    assert list(m.state.ids) == bobs[-5:] + flood[-15:]
    assert m.control("requeue", bobs[-1], by="bob").count == 1


@pytest.mark.parametrize("key", ["spec_space", "script_space"])
def test_large_ended_jobs_push_out_only_their_own(key):
    m = Machine(cluster={key: 1})
    bobs = [m.run(m.ok(scripted("small", 10), "bob").ids[0]) for _ in range(10)]
    long = submission(spec(command=("x" * 100_000,)))
    large = [m.run(m.ok(long if key == "spec_space" else scripted(name, 100_000), "ann").ids[0]) for name in "abcde"]
    m.settle()
    assert list(m.state.ids) == bobs + large[-2:]
