"""How a job's allocation is shared out among its steps, and what is kept of them."""

import random

import msgspec
import pytest

from hasched.model.errors import Invalid
from hasched.model.jobs import MAX_STEP_RECORDS, GpuUse, Share, StepUsage
from hasched.model.steps import StepAsk, StepEnding
from hasched.worker.keeper.steps.table import MAX_SPENT, SPARE_STEPS, StepTable

GPUS = (GpuUse(2, 100, 0), GpuUse(3, 100, 0))
SHARES = [Share("a", 2, 4, 400, GPUS), Share("b", 2, 4, 400, GPUS)]
SMALL = {"exact": True, "gpus_per_host": 0}


def opened(table, id_, **ask):
    step = table.try_to_open(id_, StepAsk(**ask), SHARES, 0.0)
    return step and [msgspec.structs.astuple(each) for each in step.shares]


def test_a_step_takes_all_on_its_hosts_unless_it_says_less():
    table = StepTable()
    assert opened(table, "w") == [("a", 1, (0, 1, 2, 3), 0, (0, 1))]
    assert opened(table, "x", exact=True, cpus=2, gpus_per_task=1, mem_per_cpu_mb=150) == [("b", 1, (0, 1), 300, (0,))]
    assert opened(table, "y", **SMALL, mem_mb=101) is None
    assert opened(table, "y", exact=True) is None
    assert opened(table, "y", exact=True, gpus_per_task=1, mem_mb=100) == [("b", 1, (2,), 100, (1,))]
    assert opened(table, "z", overlap=True, tasks=2) == [(host, 1, (0, 1, 2, 3), 0, (0, 1)) for host in "ab"]
    table.close("w", StepEnding(), 1.0)
    assert opened(table, "v")[0][0] == "a"


def test_steps_within_a_step_share_out_what_that_holds():
    table = StepTable()
    opened(table, "shell", tasks=2)
    inner = [opened(table, name, exact=True, gpus_per_task=1, only_hosts=("a",), parent=0) for name in "xyz"]
    assert [each and each[0][4] for each in inner] == [(0,), (1,), None]


@pytest.mark.parametrize(
    ("ask", "counts"),
    [
        ({"tasks": 4}, {"a": 2, "b": 2}),
        ({"tasks": 5, "pack": True}, {"a": 4, "b": 1}),
        ({"tasks": 3, "pack": True}, {"a": 3}),
        ({"tasks": 20, "cpus": 0}, {"a": 10, "b": 10}),
        ({"tasks": 2, "hosts": 1, "include_hosts": ("b",)}, {"b": 2}),
        ({"tasks": 3, "only_hosts": ("b", "a"), "counts": (2, 1)}, {"b": 2, "a": 1}),
    ],
)
def test_where_tasks_go(ask, counts):
    assert [each[:2] for each in opened(StepTable(), "s", **ask)] == list(counts.items())


@pytest.mark.parametrize(
    ("ask", "why"),
    [
        ({"tasks": 9}, "More processors requested than permitted"),
        ({"mem_mb": 401}, "Memory required by task is not available"),
        ({"tasks": 5, "gpus_per_task": 1}, "Invalid generic resource"),
        ({"include_hosts": ("c",)}, "c is not among the job's hosts"),
        ({"tasks": 3, "hosts": 3}, "3 hosts, of 2"),
        ({"tasks": 3000, "cpus": 0}, "at most 1024"),
    ],
)
def test_a_step_that_can_never_fit_is_refused(ask, why):
    with pytest.raises(Invalid, match=why):
        opened(StepTable(), "s", **ask)


def test_a_repeated_request_takes_nothing_more_and_a_late_one_nothing_at_all():
    table = StepTable()
    assert opened(table, "s") == opened(table, "s")
    for id_ in ("s", "s", "early"):
        table.close(id_, StepEnding(exit_code=1), 1.0)
        with pytest.raises(Invalid, match="cancelled"):
            opened(table, id_)
    assert (table.count, len(table.history().records)) == (1, 1)


def test_steps_that_take_nothing_are_bounded_too():
    table = StepTable()
    assert sum(bool(opened(table, str(number), overlap=True)) for number in range(200)) == SPARE_STEPS + 8


def test_nothing_is_held_twice():
    rng, table = random.Random(1), StepTable()
    for number in range(1500):
        ask = {"tasks": rng.randint(1, 4), "exact": rng.random() < 0.9, "mem_mb": rng.choice((0, 100, 250))}
        opened(table, str(number), **ask, **rng.choice(({"gpus_per_task": 1}, {"gpus_per_host": 0}, {})))
        for share in SHARES:
            held = [each for step in table.open.values() for each in step.shares if each.host == share.host]
            for units in ([at for each in held for at in each.cpus], [at for each in held for at in each.gpus]):
                assert len(units) == len(set(units))
            assert sum(each.mem_mb for each in held) <= share.mem_mb
        if table.open and rng.random() < 0.4:
            table.close(rng.choice(list(table.open)), StepEnding(), 0.0)
    assert table.count > 300


def test_what_is_kept_of_many_steps_is_bounded_and_the_worst_end_stays():
    table, steps = StepTable(), MAX_SPENT + 1000
    ends = {700: StepEnding(exit_code=3), 900: StepEnding(signal=9), 1100: StepEnding(exit_code=1)}
    for number in range(steps):
        opened(table, f"s{number}")
        table.close(f"s{number}", ends.get(number, StepEnding(used=(StepUsage(0.5),))), number)
    history = table.history()
    assert (history.count, history.exit_code, history.signal, history.cpu_seconds) == (steps, 3, 0, (steps - 3) / 2)
    states = {each.number: each.state for each in history.records}
    assert len(states) == MAX_STEP_RECORDS and {0, 49, steps - 50, steps - 1} <= states.keys()
    assert [states[number] for number in ends] == ["failed", "cancelled", "failed"]
    assert len(msgspec.json.encode(history)) < 40_000 and "s0" not in table._spent
