"""Saving a job, with all that follows from a change of its state.

Every such change goes through `save`. It checks the table of transitions, counts an element into its array, posts the
notice of an end, and queues the work of telling the jobs that wait. An array's own state is not chosen but summed up
from its elements, by `save_array`.
"""

from typing import Any

from msgspec.structs import replace

from hasched.model import arrays
from hasched.model.jobs import ENDED, LIVE, TRANSITIONS, WAITING, Array, Awaited, Job, JobState, Note, Ranges
from hasched.state import notices
from hasched.state.elements import last_id, waiting_state
from hasched.state.rows import Cascade, Follow
from hasched.state.txn import Txn, clip

MAX_NOTES = 50


def event_time(job: Job, now: float) -> float:
    """`now`, or the latest time in the job's event log where an earlier leader's clock was ahead."""
    latest = max(now, job.submitted, job.ended or 0.0, job.notes[-1].time if job.notes else 0.0)
    if not job.attempts:
        return latest
    last = job.attempts[-1]
    return max(latest, last.started, last.suspended_at or 0.0, last.ended or 0.0)


def noted(job: Job, now: float, text: str, **fields: Any) -> Job:
    """The job with one more line in its event log, and with `fields` changed."""
    return replace(job, notes=(*job.notes[1 - MAX_NOTES :], Note(event_time(job, now), clip(text))), **fields)


def with_attempt(job: Job, **fields: Any) -> Job:
    return replace(job, attempts=(*job.attempts[:-1], replace(job.attempts[-1], **fields)))


def has_started(job: Job) -> bool:
    """An end counts as a start. An array has started when none of its elements waits."""
    if job.array is not None:
        return not job.array.counts.keys() & WAITING
    return bool(job.attempts) or job.state in ENDED


def save(txn: Txn, job: Job) -> None:
    """Replaces the record of a plain job or an element."""
    old = txn.state.jobs[job.id]
    txn.put_job(job)
    if job.state == old.state:
        return
    if job.state not in TRANSITIONS[old.state]:
        raise AssertionError(f"job {job.id} cannot go from {old.state} to {job.state}")
    if job.state in ENDED or not (has_started(old) or job.state in WAITING):
        _announce(txn, job)
    if job.parent:
        parent = txn.state.jobs[job.parent]
        assert parent.array is not None
        array = recounted(parent.array, old.state, job.state, 1)
        if job.state in ENDED and job.exit_code is not None:
            array = replace(array, exit_code=max(job.exit_code, array.exit_code or 0))
        save_array(txn, parent, array)


def end(txn: Txn, job: Job, state: JobState, reason: str) -> None:
    """Ends a plain job or an element that has no live attempt."""
    save(txn, replace(job, state=state, reason=clip(reason), ended=event_time(job, txn.now)))


def recounted(array: Array, old: JobState, new: JobState, number: int) -> Array:
    counts = dict(array.counts)
    counts[old] = counts.get(old, 0) - number
    counts[new] = counts.get(new, 0) + number
    return replace(array, counts={state: counts[state] for state in TRANSITIONS if counts.get(state)})


def save_array(txn: Txn, job: Job, array: Array) -> None:
    old = txn.state.jobs[job.id]
    state = _summed_state(array)
    job = replace(job, array=array, state=state)
    if state in ENDED and old.state not in ENDED:
        failures = array.size - array.counts.get("done", 0)
        reason = array.cancelled_for if state == "cancelled" else ""
        reason = reason or (f"{failures:,} of {array.size:,} elements did not end done" if failures else "")
        exit_code = (array.exit_code or None) if failures else 0
        job = replace(job, ended=event_time(job, txn.now), exit_code=exit_code, reason=reason)
    elif old.state in ENDED and state not in ENDED:
        job = replace(job, ended=None, exit_code=None, reason="")
    txn.put_job(job)
    txn.budget -= 1 + (len(array.ready) + len(array.blocked) + len(array.cancelled)) // 100
    if (job.ended is not None and old.ended is None) or (has_started(job) and not has_started(old)):
        _announce(txn, job)


def _summed_state(array: Array) -> JobState:
    present = array.counts.keys()
    if present & LIVE:
        return "running" if "running" in present else "suspended"
    if present & WAITING:
        return "pending" if "pending" in present else "held"
    if present & {"failed", "timeout", "lost"}:
        return "failed"
    return "cancelled" if "cancelled" in present else "done"


def _announce(txn: Txn, job: Job) -> None:
    """The job has just started or ended."""
    if job.ended is not None:
        notices.job_ended(txn, job)
    _tell_waiters(txn, job.id, job.id)
    if job.parent:
        _tell_followers(txn, job.parent, job.id)


def _tell_waiters(txn: Txn, first: int, last: int) -> None:
    if txn.state.waiters and any(txn.state.waiters.irange((first,), (last + 1,))):
        txn.add_work(Cascade(first, last))


def _tell_followers(txn: Txn, array: int, element: int) -> None:
    if txn.state.followers and any(txn.state.followers.irange((array,), (array + 1,))):
        txn.add_work(Follow(array, element))


def own_record(txn: Txn, id_: int) -> Job:
    """The job's record. An element that had none leaves its array's ranges and gets one."""
    if (job := txn.state.jobs.get(id_)) is not None:
        return job
    job = txn.state.job(id_)
    assert job is not None
    parent = txn.state.jobs[job.parent]
    array = parent.array
    assert array is not None
    awaits = (Awaited(each.dependency, arrays.without(each.ids, id_)) for each in array.awaits)
    array = replace(
        array,
        ready=arrays.without(array.ready, id_),
        blocked=arrays.without(array.blocked, id_),
        cancelled=arrays.without(array.cancelled, id_),
        awaits=tuple(each for each in awaits if each.ids),
    )
    save_array(txn, parent, array)
    job = replace(job, spec=txn.state.pool.share(job.spec))
    txn.put_job(job)
    # The news of what it waits for may be on its way to its array, which no longer speaks for it.
    for dependency in job.waits_for if job.ended is None else ():
        if (target := txn.state.job(dependency.job)) and has_started(target):
            txn.add_work(Cascade(target.id, target.id, told=id_ - 1))
    return job


def cancel_compact(txn: Txn, parent: Job, ids: Ranges, reason: str) -> int:
    """Cancels waiting elements that have no record, at the cost of one. Returns how many."""
    array = parent.array
    assert array is not None
    if not (number := arrays.count(ids)):
        return 0
    awaits = (Awaited(each.dependency, arrays.subtract(each.ids, ids)) for each in array.awaits)
    array = replace(
        recounted(array, waiting_state(array), "cancelled", number),
        ready=arrays.subtract(array.ready, ids),
        blocked=arrays.subtract(array.blocked, ids),
        cancelled=arrays.union(array.cancelled, ids),
        awaits=tuple(each for each in awaits if each.ids),
        cancelled_at=event_time(parent, txn.now),
        cancelled_for=clip(reason),
    )
    save_array(txn, parent, array)
    _tell_waiters(txn, parent.id + 1, last_id(parent))
    _tell_followers(txn, parent.id, 0)
    return number


def cancel_waiting(txn: Txn, job: Job, reason: str) -> int:
    """Cancels a job that waits; of an array, the waiting elements that have no record. Returns how many."""
    if job.array is not None:
        return cancel_compact(txn, job, arrays.union(job.array.ready, job.array.blocked), reason)
    end(txn, own_record(txn, job.id), "cancelled", reason)
    return 1
