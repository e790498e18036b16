import asyncio

import msgspec

from hasched.controller.replication.proposals import LARGE_BYTES, Proposals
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
