"""Jobs that last only as long as the client that shows them. The leader judges who is gone: see `attendance`."""

from msgspec.structs import replace

from hasched.model.commands import Abandon, Attach, Done
from hasched.model.jobs import Stop
from hasched.state import codes, lifecycle
from hasched.state.handlers import handler
from hasched.state.txn import Refused, Txn

ABANDONED = f"{codes.CANCELLED}: the command that was showing it has gone"


@handler(for_anybody=True)
def attach(txn: Txn, command: Attach) -> Done:
    job = txn.state.jobs.get(command.job)
    if job is None or job.ended is not None or job.attached:
        return Done()
    if job.user != txn.user and not txn.privileged:
        raise Refused("forbidden", f"job {job.id} belongs to {job.user}")
    if job.array is not None:
        raise Refused("invalid", f"job {job.id} is an array, which no client can show")
    txn.put_job(replace(job, attached=True))
    return Done((job.id,), 1)


@handler()
def abandon(txn: Txn, command: Abandon) -> Done:
    count = 0
    for id_ in command.jobs:
        if id_ not in txn.state.attached:
            continue
        job = txn.state.jobs[id_]
        if (attempt := job.live_attempt) is None:
            count += lifecycle.cancel_waiting(txn, job, ABANDONED)
        elif not (attempt.stop and attempt.stop.then == "cancel"):
            stop = Stop("cancel", ABANDONED, txn.state.config.cluster.kill_grace)
            lifecycle.save(txn, lifecycle.noted(lifecycle.with_attempt(job, stop=stop), txn.now, ABANDONED))
            count += 1
    return Done(count=count)
