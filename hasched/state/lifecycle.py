"""Saving a job, with all that follows from a change of its state.

Every such change goes through `save`. It checks the table of transitions, counts an element into its array, posts
notices and mail, and queues the work of telling the jobs that wait. An array's own state is not chosen but summed up
from its elements, by `save_array`.
"""

from typing import Any

from msgspec.structs import replace

from hasched.model import idsets, levels
from hasched.model.jobs import ENDED, LIVE, TRANSITIONS, WAITING, Array, Awaited, Dependency, IdSet, Job, JobState, Note
from hasched.state import letters, notices, tallies, waits
from hasched.state.elements import last_id, waiting_state
from hasched.state.endings import NEVER_MET
from hasched.state.links import Links
from hasched.state.pool import MAX_SPEC_BYTES
from hasched.state.rows import Cascade, Follow
from hasched.state.sizes import element_bytes
from hasched.state.txn import Txn, clip
from hasched.state.waits import has_started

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


def save(txn: Txn, job: Job) -> None:
    """Replaces the record of a plain job or an element."""
    old = txn.state.jobs[job.id]
    txn.put_job(job := _with_waits_settled(txn, job, old))
    if job.state == old.state:
        return
    if job.state not in TRANSITIONS[old.state]:
        raise AssertionError(f"job {job.id} cannot go from {old.state} to {job.state}")
    if job.spec.mail_type or job.spec.mail_user:
        letters.job_moved(txn, old, job)
    if job.state in ENDED or not (has_started(old) or job.state in WAITING):
        _announce(txn, job)
    if job.parent:
        parent = txn.state.jobs[job.parent]
        assert parent.array is not None
        array = recounted(parent.array, old.state, job.state, 1)
        if array.tally and job.state in ENDED:
            array = replace(array, tally=tallies.counted(array.tally, job, 1))
        elif array.tally and old.state in ENDED:
            array = replace(array, tally=tallies.counted(array.tally, old, -1))
        if job.state in ENDED and job.exit_code is not None:
            array = replace(array, exit_code=max(job.exit_code, array.exit_code or 0))
        if txn.state.level >= levels.UNRUN_JOBS and not array.cancelled:
            # An array with an element whose dependency is never met has not ended by itself either.
            if job.state == "cancelled" and job.reason.startswith(NEVER_MET):
                array = replace(array, cancelled_for=job.reason)
            elif old.reason.startswith(NEVER_MET):
                array = replace(array, cancelled_for="")
        if parent.spec.mail_type or parent.spec.mail_user:
            array = letters.element_moved(txn, parent, array, old, job)
        save_array(txn, parent, array)


def _with_waits_settled(txn: Txn, job: Job, old: Job) -> Job:
    """Keeps the two rules of long lists: see `waits.py`."""
    if old.ended is not None and job.ended is None:
        return waits.remembering_end(txn.state, job, old)
    if old.waits_for and job.waits_for is old.waits_for and not waits.still_waits(job):
        return replace(job, waits_for=open_waits(txn, old))
    return job


def open_waits(txn: Txn, job: Job) -> tuple[Dependency, ...]:
    txn.spend_more(len(job.waits_for) // 10)
    return waits.open_waits(txn.state, job)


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
    array = packed(txn, array)
    job = replace(job, array=array, state=state)
    if state in ENDED and old.state not in ENDED:
        failures = array.size - array.counts.get("done", 0)
        reason = array.cancelled_for if state == "cancelled" else ""
        reason = reason or (f"{failures:,} of {array.size:,} elements did not end done" if failures else "")
        exit_code = (array.exit_code or None) if failures else 0
        job = replace(job, ended=event_time(job, txn.now), exit_code=exit_code, reason=reason)
        letters.job_moved(txn, old, job)
    elif old.state in ENDED and state not in ENDED:
        job = replace(job, ended=None, exit_code=None, reason="")
    txn.put_job(_with_waits_settled(txn, job, old))
    txn.spend(1 + sum(map(idsets.pieces, (array.ready, array.blocked, array.cancelled))) // 100)
    txn.spend_more(len(array.awaits) // 2)
    if (job.ended is not None and old.ended is None) or (has_started(job) and not has_started(old)):
        _announce(txn, job)


def packed(txn: Txn, array: Array) -> Array:
    sets = array.ready, array.blocked, array.cancelled, *(each.ids for each in array.awaits)
    if txn.state.level < levels.BITMAPS or not any(map(idsets.is_scattered, sets)):
        return array
    ready, blocked, cancelled, *awaited = map(idsets.packed, sets)
    awaits = tuple(Awaited(each.dependency, ids) for each, ids in zip(array.awaits, awaited, strict=True))
    return replace(array, ready=ready, blocked=blocked, cancelled=cancelled, awaits=awaits)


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
    for user in _lanes(txn, txn.state.waiters, first, last):
        _queue(txn, Cascade(first, last, user=user))


def _tell_followers(txn: Txn, array: int, element: int) -> None:
    for user in _lanes(txn, txn.state.followers, array, array):
        _queue(txn, Follow(array, element, user=user))


def _queue(txn: Txn, work: Cascade | Follow) -> None:
    """Telling goes by the job as it is by then, so one that has not begun will do for any number of changes."""
    if txn.state.level < levels.SHARED_WORK or work not in txn.state.agenda.tellings:
        txn.add_work(work)


def _lanes(txn: Txn, links: Links, first: int, last: int) -> list[str]:
    """Telling a waiter is work for its own user, whoever's job it waits for."""
    users = links.users_awaiting(first, last) if links.by_user else []
    return [""] if users and txn.state.level < levels.SHARED_WORK else users


def own_record(txn: Txn, id_: int) -> Job:
    """The job's record. An element that had none leaves its array's ranges and gets one."""
    if (job := txn.state.jobs.get(id_)) is not None:
        return job
    job = txn.state.job(id_)
    assert job is not None
    if waits.is_long(txn.state, job):
        job = waits.behind_namesake(txn.state, replace(job, waits_for=open_waits(txn, job)))
    parent = txn.state.jobs[job.parent]
    array = parent.array
    assert array is not None
    awaits = (Awaited(each.dependency, idsets.without(each.ids, id_)) for each in array.awaits)
    array = replace(
        array,
        ready=idsets.without(array.ready, id_),
        blocked=idsets.without(array.blocked, id_),
        cancelled=idsets.without(array.cancelled, id_),
        awaits=tuple(each for each in awaits if each.ids),
    )
    save_array(txn, parent, array)
    size = element_bytes(parent)
    job = replace(job, spec=txn.state.pool.share(job.spec) if size <= MAX_SPEC_BYTES else job.spec, spec_bytes=size)
    txn.put_job(job)
    # The news of what it waits for may be on its way to its array, which no longer speaks for it.
    for dependency in job.waits_for if job.ended is None else ():
        if not txn.state.is_compact_waiting(dependency.job) and _has_news(txn, dependency):
            lane = job.user if txn.state.level >= levels.SHARED_WORK else ""
            txn.add_work(Cascade(dependency.job, dependency.job, id_ - 1, lane))
    return job


def _has_news(txn: Txn, dependency: Dependency) -> bool:
    if (target := txn.state.job(dependency.job)) is None or not has_started(target):
        return False
    return target.ended is not None or dependency.on == "started" or txn.state.level < levels.SHARED_WORK


def cancel_compact(txn: Txn, parent: Job, ids: IdSet, reason: str) -> int:
    """Cancels waiting elements that have no record, at the cost of one. Returns how many."""
    array = parent.array
    assert array is not None
    if not (number := idsets.count(ids)):
        return 0
    awaits = (Awaited(each.dependency, idsets.subtract(each.ids, ids)) for each in array.awaits)
    array = replace(
        recounted(array, waiting_state(array), "cancelled", number),
        ready=idsets.subtract(array.ready, ids),
        blocked=idsets.subtract(array.blocked, ids),
        cancelled=idsets.union(array.cancelled, ids),
        awaits=tuple(each for each in awaits if each.ids),
        cancelled_at=event_time(parent, txn.now),
        cancelled_for=clip(reason),
    )
    save_array(txn, parent, array)
    if txn.state.level < levels.SHARED_WORK:
        _tell_waiters(txn, parent.id + 1, last_id(parent))
    else:
        txn.spend(idsets.pieces(ids) * (3 + len(array.awaits)) // 20)
        _tell_waiters(txn, idsets.lowest(ids), next(idsets.spans(ids, reverse=True))[1])
    _tell_followers(txn, parent.id, 0)
    return number


def cancel_waiting(txn: Txn, job: Job, reason: str) -> int:
    """Cancels a job that waits; of an array, the waiting elements that have no record. Returns how many."""
    if job.array is not None:
        return cancel_compact(txn, job, idsets.union(job.array.ready, job.array.blocked), reason)
    end(txn, own_record(txn, job.id), "cancelled", reason)
    return 1
