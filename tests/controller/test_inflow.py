"""What the leader does about large jobs before they reach the log, and after."""

from types import SimpleNamespace

import pytest

from hasched.controller.replication.replica import Replica
from hasched.controller.service import inflow
from hasched.controller.service.base import Refused
from hasched.model.commands import Continue, Done
from hasched.state import PUT_OFF
from tests.controller.test_service import LoneReplica


class Saver:
    name, saves, free = "c1", 0, 2**40

    def __init__(self):
        self.disk = SimpleNamespace(free_bytes=lambda: self.free)

    async def save(self):
        self.saves += 1


async def test_only_the_user_who_sends_much_waits_for_the_disk_or_is_refused():
    replica = Saver()
    flow = inflow.Inflow(replica)
    for _ in range(12):
        await flow.admit("ann", inflow.BURST_BYTES // 4)
    replica.free = 2**20
    await flow.admit("bob", 10_000)
    assert replica.saves == 2
    with pytest.raises(Refused, match="only 1 MiB free"):
        await flow.admit("ann", 10_000)


async def test_a_call_that_an_entry_put_off_is_sent_again():
    answers = iter([PUT_OFF, PUT_OFF, Done(count=1)])

    async def propose(call):
        return next(answers)

    assert await Replica.commit(SimpleNamespace(propose=propose), Continue(), "ann") == Done(count=1)


async def test_scattered_indexes_do_not_count_for_each_element():
    replica = LoneReplica()
    (array,) = await replica.submit(array=",".join(str(index * 101) for index in range(7000)))
    assert replica.state.jobs[array].array.size == 7000
