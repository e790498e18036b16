"""`Recall`: the part of a requeue that needs the history, which `apply` cannot read.

The leader reads the records and puts them in the command. A record comes back into memory only together with its
requeue. Its row in the history stays until the job leaves again, and a job in memory hides it.

A record in the history changes only by being recalled. So one that was read while `Header.recalls` had its present
value is the latest, and no attempt's number is used twice.
"""

from collections import Counter

from msgspec.structs import replace

from hasched.model.commands import Done, Recall, Refusal
from hasched.model.jobs import ENDED, TRANSITIONS, Job
from hasched.state import actions, codes, lifecycle, room, sweeps, uploads
from hasched.state.blobs import blobs_of
from hasched.state.elements import compact_counts, compact_element, last_id
from hasched.state.handlers import handler
from hasched.state.txn import Refused, Txn


@handler(for_anybody=True)
def recall(txn: Txn, command: Recall) -> Done:
    state, records = txn.state, {job.id: job for job in command.records}
    gone = [job for job in command.records if job.id not in state.jobs]
    if (records and command.recalls != state.header.recalls) or any(
        name not in state.blobs for job in gone for name in blobs_of(job)
    ):
        raise Refused("stale", "the history has changed meanwhile; try again")
    ids, count, skipped = [], 0, {}
    for id_ in command.ids:
        outcome = txn.atomically(_requeue, command, id_, records)
        if isinstance(outcome, Refusal):
            if outcome.code == "stale":
                raise Refused("stale", outcome.message)
            skipped[id_] = outcome.message
        elif outcome:
            ids.append(id_)
            count += outcome
    if records:
        txn.head(recalls=command.recalls + 1)
        uploads.hand_over(txn, (name for job in gone if job.id in state.jobs for name in blobs_of(job)))
    return Done(ids=tuple(ids), count=count, skipped=skipped)


def _requeue(txn: Txn, command: Recall, id_: int, records: dict[int, Job]) -> int:
    state, array = txn.state, next((each for each in records.values() if each.id < id_ <= last_id(each)), None)
    job = state.job(id_) or records.get(id_) or (array and compact_element(array, id_))
    if job is None or (job.parent and job.parent not in state.jobs and array is None):
        raise Refused("stale", f"job {id_} has just moved to the history; try again")
    if job.requeued >= command.control.order or not (job.array or job.state in ENDED):
        return 0
    if not sweeps.matches(txn, command.control, job):
        return 0
    with room.kept(txn, job.user, slack=True):
        for record in (array, records.get(id_)):
            if record and record.id not in state.jobs:
                _bring_back(txn, record)
        if waits := command.twins.get(id_):
            job = lifecycle.own_record(txn, id_)
            txn.put_job(job := replace(job, waits_for=tuple(dict.fromkeys((*job.waits_for, *waits)))))
        if not (number := actions.requeue(txn, job, command.control, command.outcomes)):
            raise Refused("conflict", codes.no_element("requeue"))
    if txn.user not in ("", job.user):
        txn.audit("requeue", f"job {id_}")
    return number


def _bring_back(txn: Txn, job: Job) -> None:
    txn.state.pool.job(job, None)
    txn.put_job(job)
    left = Counter(txn.state.header.archived)
    left.subtract(dict(compact_counts(job.array)) if job.array else (job.state,))
    txn.head(archived={each: left[each] for each in TRANSITIONS if left[each] > 0})
