"""What a person can do to one job.

Each action returns how many jobs it changed, or raises `Refused`, which undoes it. On an array it covers only
the elements without a record; `sweeps.py` brings it to the others one by one.
"""

from collections.abc import Callable
from typing import Literal

from msgspec.structs import asdict, replace

from hasched.model import idsets, levels
from hasched.model.commands import Action, Control, Submit, Update
from hasched.model.jobs import ENDED, LIVE, WAITING, Amendment, Job, JobSpec, JobState, Signal, Stop
from hasched.state import codes, dependencies, lifecycle, orders
from hasched.state.admission import (
    PLACEMENT_FIELDS,
    RUNNING_FIELDS,
    check_again,
    defaults_after,
    fingerprint,
    updated_spec,
)
from hasched.state.awaiting import is_awaiting
from hasched.state.elements import waiting_state
from hasched.state.lifecycle import event_time, noted, own_record, save, with_attempt
from hasched.state.memberships import unix_groups
from hasched.state.sizes import spec_bytes
from hasched.state.submit import check_reservation, check_size
from hasched.state.txn import BYTES_A_JOB, Refused, Txn
from hasched.state.waits import behind_namesake

MAX_SIGNALS = 16


def _by(txn: Txn, verb: str) -> str:
    return codes.by(txn.user, verb)


def _require(job: Job, states: frozenset[JobState] | set[JobState]) -> None:
    if job.state not in states:
        raise Refused("conflict", codes.wrong_state(job.state))


def _require_unstopped(job: Job) -> None:
    if job.attempts[-1].stop is not None:
        raise Refused("conflict", codes.STOPPING)


def _stop(txn: Txn, job: Job, order: Stop) -> int:
    save(txn, noted(with_attempt(job, stop=order), txn.now, order.reason))
    return 1


def _cancel(txn: Txn, job: Job, command: Control) -> int:
    if job.array is None:
        _require(job, WAITING | LIVE)
    text, number = _by(txn, codes.CANCELLED), 1
    if (attempt := job.live_attempt) is None:
        number = lifecycle.cancel_waiting(txn, job, text)
    elif not (attempt.stop and attempt.stop.then == "cancel"):
        _stop(txn, job, Stop("cancel", text, txn.state.config.cluster.kill_grace, as_done=command.as_done))
    if number and orders.overrules(txn, job):
        txn.put("jobs", job.id, orders.halted(txn, txn.state.jobs[job.id]))
    return number


def _hold(txn: Txn, job: Job, _: Control) -> int:
    taking_over = orders.would_halt(txn, job) or is_awaiting(job)
    if job.array is None:
        _require(job, WAITING if taking_over else {"pending"})
        job = own_record(txn, job.id)
    elif job.array.held and not taking_over:
        return 0
    job = orders.halted(txn, job)
    return _set_waiting(txn, noted(job, txn.now, _by(txn, "held"), reason=orders.hold_reason(job)), "held")


def _release(txn: Txn, job: Job, _: Control) -> int:
    if job.array is None:
        _require(job, {"held"})
    elif not job.array.held:
        return 0
    orders.require_unhalted(txn, job)
    free = noted(own_record(txn, job.id), txn.now, _by(txn, "released"), reason="", halted_by="")
    if not (number := _set_waiting(txn, free, "pending")) and job.halted_by:
        txn.put_job(replace(job, halted_by=""))
    return number


def _set_waiting(txn: Txn, job: Job, state: JobState) -> int:
    if job.array is None:
        save(txn, replace(job, state=state))
        return 1
    if number := idsets.count(job.array.ready) + idsets.count(job.array.blocked):
        array = lifecycle.recounted(job.array, waiting_state(job.array), state, number)
        lifecycle.save_array(txn, job, replace(array, held=state == "held"))
    return number


def _next_revision(txn: Txn, job: Job) -> int:
    return job.revision + (txn.state.level >= levels.DECLINED_DECISIONS)


def requeue(txn: Txn, job: Job, command: Control, outcomes: Submit | None = None) -> int:
    """`outcomes` tells of the dependencies that are in the history."""
    if change := next((each for each in command.updates if each.job in (job.id, job.parent)), None):
        job = _for_next_attempt(txn, job, change)
    number = _put_back(txn, job, command.hold, outcomes)
    if number and not txn.privileged and txn.state.level >= levels.SITE_RULES:
        try:
            asked = replace(job, spec=job.upcoming.spec) if job.upcoming else job
            check_again(asked, txn.state.config, unix_groups(txn.state, job.user))
        except Refused as refused:
            raise Refused("conflict", codes.NOT_ADMITTED + refused.message) from None
    if number and command.hold and ((job := txn.state.jobs[job.id]).array or job.state == "pending"):
        _hold(txn, job, command)
    for id_ in (job.id, job.parent) if number and command.order else ():
        if id_ and txn.state.jobs[id_].requeued != command.order:
            txn.put_job(replace(txn.state.jobs[id_], requeued=command.order))
    return number


def _for_next_attempt(txn: Txn, job: Job, change: Update) -> Job:
    """The job with the changes of its requeue. A live attempt keeps its spec, by which it is charged."""
    if job.array is not None and not job.array.cancelled:
        return job
    if job.array is None:
        _require(job, LIVE | ENDED)
    if (parent := txn.state.jobs.get(job.parent)) and "throttle" in change.changes:
        _amend(txn, parent, Update(parent.id, {"throttle": change.changes["throttle"]}))
    if job.live_attempt:
        job = replace(job, upcoming=_amendment(txn, replace(job, attempts=()), change))
        return noted(job, txn.now, _by(txn, f"{', '.join(sorted(change.changes))} updated"))
    if job.id not in txn.state.jobs and "after" not in change.changes:
        _require_unfollowing(txn.state.jobs[job.parent])
    _amend(txn, job, change)
    return txn.state.jobs[job.id]


def _put_back(txn: Txn, job: Job, hold: bool, outcomes: Submit | None) -> int:
    text = _by(txn, "requeued")
    if job.array is not None:
        return _requeue_compact(txn, job, text, outcomes)
    _require(job, LIVE | ENDED)
    orders.require_unhalted(txn, job)
    if job.parent in txn.state.jobs:
        orders.require_unhalted(txn, txn.state.jobs[job.parent])
    if len(job.attempts) >= codes.MAX_ATTEMPTS:
        raise Refused("conflict", codes.TOO_MANY_ATTEMPTS)
    if attempt := job.live_attempt:
        if attempt.stop and attempt.stop.then in ("cancel", "requeue"):
            raise Refused("conflict", codes.STOPPING)
        order = Stop("requeue", text, txn.state.config.cluster.kill_grace, hold=hold)
        return _stop(txn, replace(job, halted_by=""), order)
    if job.parent and job.parent not in txn.state.jobs:
        raise Refused("conflict", codes.ARRAY_IN_HISTORY)
    if job.id not in txn.state.jobs:
        _require_unfollowing(txn.state.jobs[job.parent])
    waits = _rejudged(txn, job, outcomes).waits_for
    fresh = replace(own_record(txn, job.id), exit_code=None, signal=None, reason="", retried=0, waits_for=waits)
    fresh = replace(fresh, attached=False)
    save(txn, noted(fresh, txn.now, text, state="pending", ended=None, halted_by="", revision=_next_revision(txn, job)))
    return 1


def _requeue_compact(txn: Txn, job: Job, text: str, outcomes: Submit | None) -> int:
    array = job.array
    assert array is not None
    if not (number := idsets.count(array.cancelled)):
        return 0
    orders.require_unhalted(txn, job)
    _require_unfollowing(job)
    held = array.held and bool(array.ready)
    array = lifecycle.recounted(array, "cancelled", "held" if held else "pending", number)
    array = replace(array, ready=idsets.union(array.ready, array.cancelled), cancelled=(), cancelled_for="", held=held)
    job = noted(_rejudged(txn, job, outcomes), txn.now, text, halted_by=job.halted_by if held else "")
    lifecycle.save_array(txn, job, array)
    return number


def _require_unfollowing(parent: Job) -> None:
    if any(each.each for each in parent.spec.after):
        raise Refused("conflict", codes.STOPPED_FOLLOWING)


def _rejudged(txn: Txn, job: Job, outcomes: Submit | None) -> Job:
    """An ended job is told nothing, so what it never got to wait for is judged afresh."""
    try:
        waits, never = dependencies.unmet(txn.state, job, lifecycle.open_waits(txn, job), outcomes)
    except Refused:
        raise Refused("conflict", codes.DEPENDENCY_IN_HISTORY) from None
    if never:
        raise Refused("conflict", never)
    return behind_namesake(txn.state, replace(job, waits_for=waits))


def _suspend(txn: Txn, job: Job, _: Control) -> int:
    if job.array is not None:
        return 0
    _require(job, LIVE)
    _require_unstopped(job)
    attempt = job.attempts[-1]
    if attempt.suspension == "user" and not orders.would_halt(txn, job):
        raise Refused("conflict", codes.wrong_state("suspended"))
    since = event_time(job, txn.now) if attempt.suspended_at is None else attempt.suspended_at
    job = with_attempt(orders.halted(txn, job), suspension="user", suspended_at=since, warned=None)
    save(txn, noted(job, txn.now, _by(txn, "suspended"), state="suspended"))
    return 1


def _resume(txn: Txn, job: Job, command: Control) -> int:
    if job.array is not None:
        return 0
    if job.state == "held" and job.reason == orders.STILL_SUSPENDED:
        return _release(txn, job, command)
    _require(job, {"suspended"})
    orders.require_unhalted(txn, job)
    if job.halted_by and (stop := job.attempts[-1].stop) and stop.then != "cancel":
        # It is too late for this attempt, but the next need not wait.
        save(txn, noted(job, txn.now, _by(txn, "resume asked for"), halted_by=""))
        return 1
    _require_unstopped(job)
    if job.attempts[-1].suspension != "user":
        raise Refused("conflict", codes.RESUMING)
    save(txn, noted(with_attempt(job, suspension="resuming"), txn.now, _by(txn, "resume asked for"), halted_by=""))
    return 1


def signalled(job: Job, name: str, to: Literal["all", "main", "steps"] = "all") -> Job:
    sent = job.attempts[-1].signals
    signal = Signal(sent[-1].number + 1 if sent else 1, name, to)
    return with_attempt(job, signals=(*sent[1 - MAX_SIGNALS :], signal))


def _signal(txn: Txn, job: Job, command: Control) -> int:
    if job.array is not None:
        return 0
    _require(job, LIVE)
    if job.state == "suspended" and command.signal == "CONT":
        orders.require_unhalted(txn, job)
    job = signalled(job, command.signal, command.to)
    save(txn, noted(job, txn.now, _by(txn, f"signal {command.signal} sent")))
    return 1


ACTIONS: dict[Action, Callable[[Txn, Job, Control], int]] = {
    "cancel": _cancel,
    "hold": _hold,
    "release": _release,
    "requeue": requeue,
    "suspend": _suspend,
    "resume": _resume,
    "signal": _signal,
}


def _granted_after(txn: Txn, job: Job, spec: JobSpec) -> int | None:
    if txn.privileged or txn.state.level < levels.GRANTED_PRIORITY:
        return None
    granted = job.spec.priority if job.granted is None else job.granted
    return None if granted == spec.priority else granted


def update(txn: Txn, job: Job, command: Update) -> int:
    changes = command.changes
    _require(job, WAITING | LIVE)
    if job.id != command.job and changes.keys() == {"throttle"}:
        return 0
    if job.live_attempt and (fixed := sorted(changes.keys() - RUNNING_FIELDS - {"throttle"})):
        raise Refused("conflict", f"it has started, so its {', '.join(fixed)} can no longer change")
    if job.upcoming:
        raise Refused("conflict", codes.STOPPING)
    _amend(txn, job, command)
    return 1


def _amendment(txn: Txn, job: Job, command: Update) -> Amendment:
    changes = command.changes
    txn.spend_more(4 * job.spec_bytes // BYTES_A_JOB)
    if command.reviewed and command.reviewed != fingerprint(job.spec):
        raise Refused("conflict", "it has changed since the site's rules judged this update; try again")
    unix = unix_groups(txn.state, job.user)
    spec = updated_spec(job, changes, txn.state.config, txn.state.level, admin=txn.privileged, unix=unix)
    spec = txn.state.pool.spec(spec, size := spec_bytes(spec))
    if (size := txn.recorded_size(size)) > job.spec_bytes:
        txn.spend(4 * (size - job.spec_bytes) // BYTES_A_JOB)
        check_size(size)
    pinned = orders.pinned_after(txn, job, changes, spec)
    granted = _granted_after(txn, job, spec) if "priority" in changes else job.granted
    defaults = defaults_after(job, changes, spec) if txn.state.level >= levels.QUEUE_DEFAULTS else ()
    if "reservation" in changes:
        check_reservation(txn.state, spec, job.user)
    return Amendment(spec, pinned, granted, defaults, size)


def _amend(txn: Txn, job: Job, command: Update) -> None:
    changes, amendment, revision = command.changes, _amendment(txn, job, command), job.revision
    if job.live_attempt is None and changes.keys() & PLACEMENT_FIELDS:
        if txn.state.level < levels.DECLINED_DECISIONS:
            txn.void_decisions()
        revision = _next_revision(txn, job)
    job = noted(own_record(txn, job.id), txn.now, _by(txn, f"{', '.join(sorted(changes))} updated"))
    job = replace(job, **asdict(amendment), revision=revision)
    if "after" in changes:
        job = behind_namesake(txn.state, replace(job, waits_for=()))
    if (array := job.array) is None:
        save(txn, job)
        return
    if "after" in changes:
        array = replace(array, ready=idsets.union(array.ready, array.blocked), blocked=(), awaits=())
    if isinstance(throttle := changes.get("throttle"), int):
        array = replace(array, throttle=throttle)
    lifecycle.save_array(txn, job, array)
