import asyncio

import msgspec

from hasched.controller.replication.proposals import LARGE_BYTES, Proposals, Unavailable
from hasched.model.commands import Audit, Call, Done, Entry


class Log:
    def __init__(self):
        self.entries = []

    def propose(self, data):
        self.entries.append((len(msgspec.json.decode(data, type=Entry).calls), asyncio.Future()))
        return self.entries[-1][1]

    async def sizes(self):
        for _ in range(3):
            await asyncio.sleep(0)
        return [size for size, _ in self.entries]


async def test_small_calls_gather_behind_the_entry_in_flight_and_large_ones_do_not():
    log = Log()
    proposals = Proposals(log.propose, lambda: 0.0, 1, lambda level: [])
    small, large = Call(Audit("note", "")), Call(Audit("note", "x" * LARGE_BYTES))
    first = proposals.add(small)
    assert await log.sizes() == [1]
    for _ in range(3):
        proposals.add(small)
        assert await log.sizes() == [1]
    log.entries[0][1].set_result([Done()])
    assert (await first, await log.sizes()) == (Done(), [1, 3])
    for _ in range(2):
        proposals.add(large)
        assert await log.sizes() == [1, 3, 1]


async def test_one_users_flood_of_calls_keeps_no_other_out_of_the_next_entry():
    log = Log()
    proposals = Proposals(log.propose, lambda: 0.0, 1, lambda level: [])
    flood = [proposals.add(Call(Audit("note", ""), "ann")) for _ in range(3000)]
    assert await log.sizes() == [16, 16]
    assert isinstance(flood[-1].exception(), Unavailable)
    others = [proposals.add(Call(Audit("note", ""), user)) for user in ("bob", "")]
    log.entries[0][1].set_result([Done()] * 16)
    size = (await log.sizes())[2]
    log.entries[2][1].set_result([Done()] * size)
    assert await asyncio.gather(*others) == [Done()] * 2


async def test_whoever_burdens_the_scheduler_waits_for_it_and_nobody_else_does():
    log, burdened = Log(), True
    proposals = Proposals(log.propose, lambda: 0.0, 1, lambda level: [], lambda: burdened)
    first = proposals.add(Call(Audit("note", ""), "ann"))
    await log.sizes()
    log.entries[0][1].set_result([Done()])
    await first
    _, others = (proposals.add(Call(Audit("note", ""), user)) for user in ("ann", "bob"))
    assert await log.sizes() == [1, 1]
    burdened = False
    log.entries[1][1].set_result([Done()])
    await others
    async with asyncio.timeout(30):
        while await log.sizes() != [1, 1, 1]:
            await asyncio.sleep(0.01)
