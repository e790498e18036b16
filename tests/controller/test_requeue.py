"""A requeue that is repeated under its key, as after a failover, where its jobs were in the history."""

import pytest

from hasched.controller.service.base import Caller
from hasched.controller.service.jobs import JobService
from hasched.controller.service.requeue import Requeuer
from hasched.controller.service.submit import Submitter
from hasched.model.api.sweeps import RequeueRequest
from hasched.model.commands import Continue, Control, RequestKey, Selector
from hasched.model.levels import LEVEL
from hasched.state import store
from tests.controller.test_service import LoneReplica


@pytest.mark.parametrize(("array", "count", "more"), [("", 1, False), ("1-3", 1, True)])
async def test_a_repeat_tells_of_what_the_first_try_brought_back(monkeypatch, array, count, more):
    monkeypatch.setattr(store, "KEEP_ENDED", 0)
    replica = LoneReplica(LEVEL)
    (job,) = await replica.submit(array=array)
    replica.apply(Control("cancel", Selector(ids=(job,))))
    replica.apply(Continue())
    assert job not in replica.state.jobs
    replica.now += 1

    async def requeue():
        requeuer = Requeuer(replica, JobService(replica, None), Submitter(replica))
        return await requeuer.requeue(Caller("alice", "user"), RequeueRequest(ids=(job,)), RequestKey("k", "d"))

    first, again = await requeue(), await requeue()
    assert (first.ids, first.count, first.more) == ((job,), 3 if array else 1, False)
    assert (again.ids, again.count, again.more, again.skipped) == ((job,), count, more, {})
    assert sum("requeued" in note.text for note in replica.state.jobs[job].notes) == 1
