"""One user's flood of a pool, of the loop or of outside work delays only that user."""

import asyncio

import pytest

from hasched.node import sharing
from hasched.node.sharing import LoopShares, Pool, Turns, current_user
from tests.scheduler.rig import virtual


class Cpu:
    """A CPU clock that only `spend` moves."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    async def spend(self, seconds, steps=1):
        for _ in range(steps):
            self.now += seconds
            await asyncio.sleep(0)


def test_a_pool_keeps_room_for_light_users_however_many_flood_it():
    pool = Pool(160)
    taken = {user: sum(pool.take(user, 1) for _ in range(1000)) for user in "abcdef"}
    assert taken == {"a": 160, "b": 160, "c": 160, "d": 10, "e": 10, "f": 10}
    pool.give_back("a", 160)
    assert pool.take("d", 1)


@pytest.mark.parametrize(("requests", "cost"), [(2000, 0.0002), (200, 0.004), (200, 0.2)])
@virtual
async def test_a_flood_lets_the_loop_turn_and_costs_another_user_one_step_at_most(requests, cost):
    shares, turns = LoopShares(cpu := Cpu()), []
    flood = [asyncio.create_task(shares.run(("ann", "read"), cpu.spend(cost, 3))) for _ in range(requests)]
    for _ in range(20):
        before = cpu.now
        await asyncio.sleep(0)
        turns.append(cpu.now - before)
    before = cpu.now
    await asyncio.create_task(shares.run(("bob", "write"), cpu.spend(0.0001, 5)))
    assert cpu.now - before < 20 * sharing.LONG_STEP
    assert max(turns) <= 2 * sharing.TURN_SECONDS + cost
    await asyncio.gather(*flood)
    assert cpu.now == pytest.approx(3 * requests * cost + 0.0005)


@virtual
async def test_many_users_with_one_long_step_each_take_one_turn_each():
    shares, longest = LoopShares(cpu := Cpu()), 0
    crowd = asyncio.gather(*(shares.run((f"u{n}", "read"), cpu.spend(0.05)) for n in range(50)))
    while not crowd.done():
        before = cpu.now
        await asyncio.sleep(0 if cpu.now < 2.49 else 1)
        longest = max(longest, cpu.now - before)
    assert longest == pytest.approx(0.05)


@virtual
async def test_results_errors_timeouts_and_cancellations_pass_through_a_wait():
    shares, ends = LoopShares(cpu := Cpu()), []

    async def work(outcome):
        try:
            await cpu.spend(0.1)
            async with asyncio.timeout(1):
                await asyncio.sleep(5 * (outcome == "timeout"))
            return 1 / (outcome != "error")
        finally:
            ends.append(outcome)

    outcomes = ("cancel", "result", "error", "timeout")
    tasks = [asyncio.create_task(shares.run(("ann", "read"), work(each))) for each in outcomes]
    await asyncio.sleep(0.01)
    tasks[0].cancel()
    got = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(each) for each in got] == [asyncio.CancelledError, float, ZeroDivisionError, TimeoutError]
    assert sorted(ends) == sorted(outcomes)


@virtual
async def test_a_user_has_one_turn_at_a_time_even_after_giving_up():
    turns, running, now = Turns(2, rest_after=0.5), [], asyncio.get_running_loop().time

    async def ask(user):
        async def work():
            running.append((user, round(now() - began, 3)))
            await asyncio.sleep(1)

        current_user.set(user)
        await turns.run(work)

    began = now()
    first, *others = [asyncio.create_task(ask(user)) for user in ("ann", "ann", "ann", "bob")]
    await asyncio.sleep(0.1)
    first.cancel()
    await asyncio.gather(*others)
    assert running == [("ann", 0), ("bob", 0), ("ann", 2), ("ann", 4)]
