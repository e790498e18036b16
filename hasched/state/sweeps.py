"""`Control` and `Update`: finding the jobs that a command means, a slice at a time.

A command becomes a sweep over ranges of ids, in ascending order, which ends at the last id that existed when it was
given. What the entry's budget does not cover is stored as work and goes on in later entries. An array comes before its
elements, so an element that gets a record while a sweep is under way is never missed by it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from msgspec.structs import replace

from hasched.model import arrays, levels
from hasched.model.commands import Control, Done, Refusal, Selector, Update
from hasched.model.jobs import ENDED, Job
from hasched.state import actions, codes, lifecycle, orders, room
from hasched.state.agenda import sweep_bytes
from hasched.state.elements import last_id, waiting_state
from hasched.state.handlers import handler
from hasched.state.rows import Sweep
from hasched.state.txn import Refused, Txn, clip

MAX_NAMED = 10_000
MAX_REPORTED = 1000
MAX_WORK = 10_000
"""Below `SHARED_WORK`, no sweep is stored while this much work is queued."""
MAX_SWEEP_BYTES = 16 << 20
"""From there on, none of a user whose sweeps take this much."""
MANY_ELEMENTS = 100
"""So many named elements of one array are cancelled together, and get no records, as when the whole array is."""
LEAST_BUDGET = 20
"""For each command, however much those before it in the entry have spent."""
LOOK_COST = 0.05
_SLICE = 500
# fmt: off
SIGNALS = frozenset({
    "ABRT", "ALRM", "BUS", "CHLD", "CLD", "CONT", "FPE", "HUP", "ILL", "INT", "IO", "IOT", "KILL", "PIPE", "POLL",
    "PROF", "PWR", "QUIT", "RTMAX", "RTMIN", "SEGV", "STKFLT", "STOP", "SYS", "TERM", "TRAP", "TSTP", "TTIN", "TTOU",
    "URG", "USR1", "USR2", "VTALRM", "WINCH", "XCPU", "XFSZ",
})
"""Spelled out, since the `signal` module's list depends on the machine."""
# fmt: on


@dataclass
class _Tally:
    named: frozenset[int] = frozenset()
    ids: list[int] = field(default_factory=list)
    count: int = 0
    skipped: dict[int, str] = field(default_factory=dict)
    others: bool = False
    """Jobs of another user were changed."""


@handler(for_anybody=True)
def control(txn: Txn, command: Control) -> Done:
    selector = command.jobs
    if selector == Selector():
        raise Refused("invalid", f"say which jobs to {command.action}: by id, user, name, queue or state")
    if len(selector.ids) > MAX_NAMED:
        raise Refused("invalid", f"name at most {MAX_NAMED:,} jobs at a time, or select them by user, name or queue")
    if command.action == "signal" and command.signal not in SIGNALS:
        raise Refused("invalid", f"{clip(command.signal, 40)!r} is not a signal; name one without SIG, such as USR1")
    if not txn.privileged and selector.user not in ("", txn.user):
        raise Refused("forbidden", f"only an admin may {command.action} the jobs of {selector.user}")
    if command.order:
        command = replace(command, order=txn.state.header.entries)
    for each in command.updates:
        _check_throttle(txn.state.job(each.job), each)
    tally = _Tally(frozenset(selector.ids))
    ranges = [] if selector.ids else [(1, txn.state.next_id - 1)]
    compact: dict[int, list[int]] = {}
    for id_ in sorted(tally.named):
        if txn.state.is_compact_waiting(id_) and (parent := txn.state.array_of(id_)):
            _check_owner(txn, parent, id_)
            compact.setdefault(parent.id, []).append(id_)
        elif job := txn.state.job(id_):
            _check_owner(txn, job, id_)
            ranges.append((id_, last_id(job)))
        else:
            tally.skipped[id_] = _gone(txn, id_)
    for array, ids in compact.items():
        if not _cancel_together(txn, command, txn.state.jobs[array], ids, tally):
            ranges += arrays.from_ids(ids)
    txn.spend_more(LOOK_COST * len(tally.named))
    done = _start(txn, Sweep(command, arrays.union(ranges), txn.user, txn.admin), tally)
    if txn.user and (tally.others or (done.work and txn.admin and selector.user != txn.user)):
        txn.audit(command.action, _describe(selector))
    return replace(done, version=command.order)


@handler(for_anybody=True)
def update(txn: Txn, command: Update) -> Done:
    job = txn.state.job(command.job)
    if job is None:
        raise Refused("not_found", f"job {command.job}: {_gone(txn, command.job)}")
    _check_owner(txn, job, job.id)
    if not command.changes:
        raise Refused("invalid", "the update changes nothing; name a field")
    _check_throttle(job, command)
    try:
        _within_room(txn, actions.update, job, command)
    except Refused as refused:
        raise Refused(refused.code, f"job {job.id}: {refused.message}") from None
    if txn.user not in ("", job.user):
        txn.audit("update", f"job {job.id}: {', '.join(sorted(command.changes))}")
    elements = ((job.id + 1, last_id(job)),) if job.array else ()
    return Done(ids=(job.id,), count=1, work=_start(txn, Sweep(command, elements, txn.user, txn.admin), _Tally()).work)


def _check_throttle(job: Job | None, command: Update) -> None:
    if "throttle" in command.changes:
        throttle = command.changes["throttle"]
        if (job and job.array is None) or type(throttle) is not int or not 0 <= throttle <= arrays.MAX_ELEMENTS:
            raise Refused("invalid", "only an array has a throttle, which is a whole number; 0 lifts it")


def go_on(txn: Txn, sweep: Sweep) -> Sweep | None:
    """Works until the budget is spent, and returns what is left to do."""
    txn.user, txn.admin = sweep.user, sweep.admin
    rest = _advance(txn, sweep, _Tally())
    txn.spend_more(len(sweep.ids) // 200)
    return rest


def _gone(txn: Txn, id_: int) -> str:
    return codes.IN_HISTORY if 0 < id_ < txn.state.next_id else codes.NO_SUCH_JOB


def _cancel_together(txn: Txn, command: Control, parent: Job, ids: list[int], tally: _Tally) -> bool:
    """An array has one reason for all that it cancelled so, and an admin's mark on it would halt the others too."""
    assert parent.array is not None
    reason = codes.by(txn.user, codes.CANCELLED)
    if (
        command.action != "cancel"
        or len(ids) < MANY_ELEMENTS
        or txn.state.level < levels.BITMAPS
        or parent.id in tally.named
        or orders.overrules(txn, parent)
        or (parent.array.cancelled and parent.array.cancelled_for != reason)
        or not matches(txn, command, parent)
    ):
        return False
    with room.kept(txn, parent.user, slack=True):
        tally.count += lifecycle.cancel_compact(txn, parent, arrays.from_ids(ids), reason)
    tally.ids += ids
    tally.others |= parent.user != txn.user
    return True


def _within_room(txn: Txn, action: Callable[[Txn, Job, Any], int], job: Job, command: Control | Update) -> int:
    """A user can always let a job go on or end, and an admin can do anything to another user's."""
    grows = isinstance(command, Update) or command.action in ("hold", "requeue") or job.id not in txn.state.jobs
    if not grows or txn.user != job.user:
        return action(txn, job, command)
    with room.kept(txn, job.user, slack=True):
        return action(txn, job, command)


def _check_owner(txn: Txn, job: Job, id_: int) -> None:
    if job.user != txn.user and not txn.privileged:
        raise Refused("forbidden", f"job {id_} belongs to {job.user}; only they or an admin may change it")


def _describe(selector: Selector) -> str:
    parts = {"user": selector.user, "name": selector.name, "queue": selector.queue, "state": ",".join(selector.states)}
    parts["jobs"] = arrays.format_ranges(arrays.from_ids(selector.ids))
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value)


def _start(txn: Txn, sweep: Sweep, tally: _Tally) -> Done:
    txn.budget = max(txn.budget, LEAST_BUDGET)
    rest = _advance(txn, sweep, tally)
    if rest:
        _require_place(txn, rest)
    return Done(
        ids=tuple(tally.ids[:MAX_REPORTED]),
        count=tally.count,
        skipped=dict(islice(tally.skipped.items(), MAX_REPORTED)),
        work=txn.add_work(rest) if rest else 0,
    )


def _require_place(txn: Txn, sweep: Sweep) -> None:
    if txn.state.level < levels.SHARED_WORK:
        if len(txn.state.work) >= MAX_WORK:
            raise Refused("too_many", "the cluster is busy with other bulk changes; try again in a moment")
    elif (queued := txn.state.agenda.sweep_bytes.get(txn.user)) and queued + sweep_bytes(sweep) > MAX_SWEEP_BYTES:
        raise Refused("too_many", "the cluster is busy with your other bulk changes; try again in a moment")


def _advance(txn: Txn, sweep: Sweep, tally: _Tally) -> Sweep | None:
    ranges = sweep.ids
    named = sweep.command.jobs.ids if isinstance(sweep.command, Control) else ()
    # A named element may have no record, and so be in no index.
    loose = sorted({id_ for id_ in named if id_ not in txn.state.jobs})
    for at, (first, last) in enumerate(ranges):
        while ids := _next_ids(txn, first, last, loose):
            for id_ in ids:
                if txn.budget <= 0:
                    return replace(sweep, ids=((id_, last), *ranges[at + 1 :]))
                txn.spend(LOOK_COST)
                if job := txn.state.job(id_):
                    _visit(txn, sweep.command, job, tally)
            first = ids[-1] + 1
    return None


def _next_ids(txn: Txn, first: int, last: int, loose: list[int]) -> list[int]:
    ids = list(islice(txn.state.ids.irange(first, last), _SLICE))
    upto = ids[-1] if len(ids) == _SLICE else last
    return sorted({*ids, *loose[bisect_left(loose, first) : bisect_right(loose, upto)]}) if loose else ids


def _visit(txn: Txn, command: Control | Update, job: Job, tally: _Tally) -> None:
    if isinstance(command, Update):
        txn.atomically(_within_room, actions.update, job, command)
        return
    if not matches(txn, command, job):
        return
    outcome = txn.atomically(_within_room, actions.ACTIONS[command.action], job, command)
    if isinstance(outcome, Refusal):
        if job.id in tally.named or (command.order and job.state in ENDED):
            tally.skipped[job.id] = outcome.message
    elif outcome:
        tally.count += outcome
        tally.others |= job.user != txn.user
        tally.ids.append(job.id)
        tally.skipped.pop(job.parent, None)
    elif job.id in tally.named:
        tally.skipped[job.id] = codes.no_element(command.action)


def matches(txn: Txn, command: Control, job: Job) -> bool:
    return (job.user == txn.user or txn.privileged) and selects(command, job)


def selects(command: Control, job: Job) -> bool:
    """By all but its id."""
    selector, state = command.jobs, job.state
    if job.array is not None:
        state = "cancelled" if command.action == "requeue" else waiting_state(job.array)
    # A name or a queue alone would select every such job that has ever ended.
    if state in ENDED and not (selector.ids or selector.states):
        return False
    return (
        selector.user in ("", job.user)
        and selector.name in ("", job.spec.name)
        and selector.queue in ("", job.spec.queue)
        and (not selector.states or state in selector.states)
    )
