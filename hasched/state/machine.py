"""`apply`: from a log entry to results and changes.

An entry moves the clocks, applies its calls in order, each all or nothing, and then does a slice of upkeep. The outcome
depends on the state and the entry alone. An entry is read at the level that it names, and one that cannot be read stops
the replica: skipping it would leave this replica different from the others for good.
"""

from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hasched.model import commands, levels
from hasched.model.cluster import ControllerSet
from hasched.model.commands import Call, Done, Entry, Refusal, RequestKey, Result
from hasched.state import (
    admin,
    attachment,
    controllers,
    dispatch,
    hostpools,
    ids,
    keys,
    learning,
    letters,
    lineage,
    memberships,
    notices,
    recall,
    recovery,
    revocations,
    schedules,
    submit,
    sweeps,
    tokens,
    upkeep,
    uploads,
    workers,
)
from hasched.state.handlers import HANDLERS
from hasched.state.rows import Changes, KeyPage
from hasched.state.store import State
from hasched.state.txn import Refused, Txn

CATCH_UP = 10
"""How many times faster than the summed clock the time that retention goes by may move."""

USER_BUDGET = 2000
"""Once a user's calls have spent this much in one entry, their further calls in it are put off."""
PUT_OFF = Refusal("too_many", "this entry of the log has done enough for one user; send the call again")
"""The leader does so by itself."""

_WITH_HANDLERS = (
    admin,
    attachment,
    controllers,
    dispatch,
    hostpools,
    letters,
    lineage,
    memberships,
    notices,
    recall,
    recovery,
    revocations,
    schedules,
    submit,
    sweeps,
    tokens,
    upkeep,
    uploads,
    workers,
)
"""Importing these is what fills `HANDLERS`."""


class UnreadableEntry(Exception):
    """The entry cannot be decoded here. Other replicas may apply it, so this one must stop rather than skip it."""


class _Envelope(Struct):
    format: int


_ENVELOPE = msgspec.json.Decoder(_Envelope)
_ENTRY = msgspec.json.Decoder(Entry)
_CALL = msgspec.json.Decoder(Call)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def apply(state: State, data: bytes) -> tuple[list[Result], Changes]:
    """Applies a JSON `Entry`, and gives a result for each call. Raises `UnreadableEntry` before it changes anything."""
    try:
        if (level := _ENVELOPE.decode(data).format) > levels.LEVEL:
            raise UnreadableEntry(f"it is of level {level}, and this release supports {levels.LEVEL}; upgrade it")
        entry = _ENTRY.decode(data)
        calls = [_decode_call(raw, max(level, 1)) for raw in entry.calls]
    except _UNREADABLE as error:
        raise UnreadableEntry(str(error)) from None
    return apply_calls(state, entry.time, entry.elapsed, calls, level, entry.controllers)


def _decode_call(raw: msgspec.Raw, level: int) -> Call | Refusal:
    """Reads the call as a release of that level does, so that a bound which has since been widened still holds."""
    if problem := levels.objection(raw, "Call", level):
        # A leader of 0.1.0 does not check bounds before it writes, and every replica refuses such a call alike.
        if level == 1 and levels.objection(raw, "Call", level, "unbounded") is None:
            return Refusal("invalid", f"the command could not be read: {problem}")
        raise UnreadableEntry(problem)
    call = _CALL.decode(raw)
    if isinstance(call.command, commands.Update) and (excess := levels.excess_of_update(call.command, level)):
        return Refusal("invalid", f"the job is not valid: {excess.what}")
    return call


def apply_calls(
    state: State,
    time: float,
    elapsed: float,
    calls: Iterable[Call | Refusal],
    level: int = 1,
    new_set: ControllerSet | None = None,
) -> tuple[list[Result], Changes]:
    """`time` is the leader's wall clock, and `elapsed` its monotonic seconds since its last entry."""
    header, time, elapsed = state.header, float(time), max(0.0, float(elapsed))
    steady = header.steady_time or time
    state.header = replace(
        header,
        entries=header.entries + 1,
        level=max(header.level, level),
        time=time,
        clock=header.clock + elapsed,
        steady_time=max(steady, min(time, steady + CATCH_UP * elapsed)),
        id_debt=ids.debt_after(header, elapsed, level),
    )
    txn = Txn(state)
    learning.adopt_defaults(txn, header.level)
    upkeep.expire_keys(txn)
    if new_set is not None:
        controllers.set_controllers(txn, new_set)
    results = [call if isinstance(call, Refusal) else _in_turn(txn, call) for call in calls]
    txn.atomically(upkeep.keep_up)
    state.settle_checksum()
    return results, txn.changes()


def _in_turn(txn: Txn, call: Call) -> Result:
    spent, before = txn.efforts.get(call.user, 0.0), txn.effort
    if call.user and spent >= USER_BUDGET and txn.state.level >= levels.SHARED_WORK:
        return PUT_OFF
    result = txn.atomically(_answer, call)
    txn.efforts[call.user] = spent + txn.effort - before
    return result


def _answer(txn: Txn, call: Call) -> Result:
    if call.key is None:
        return _run(txn, call)
    if (known := txn.state.known_result(call.user, call.key)) is not None:
        return known
    owner = call.user if txn.state.level >= levels.SHARED_ROOM else ""
    if txn.state.keys.is_full(owner):
        whose = f" of {owner}" if owner else ""
        advice = "slow down, or send batches"
        raise Refused("too_many", f"the cluster remembers as many recent requests{whose} as it can; {advice}")
    result = _run(txn, call)
    kept = result
    if isinstance(call.command, commands.Control) and isinstance(result, Done) and txn.state.keys.is_crowded(owner):
        kept = keys.abridged(result)
    _remember(txn, owner, call.key, keys.line_for(call.user, call.key, kept))
    return result


def _run(txn: Txn, call: Call) -> Result:
    command, handler = call.command, HANDLERS[type(call.command)]
    txn.user, txn.admin = call.user, call.admin
    if not (handler.for_anybody or txn.privileged or (isinstance(command, commands.Enroll) and command.joining)):
        raise Refused("forbidden", "only an admin may do this")
    if txn.state.level >= levels.LOCKED_CALLS and not txn.privileged and txn.state.is_locked(call.user):
        raise Refused("forbidden", f"{call.user} is locked out of this cluster; ask an admin")
    return handler.apply(txn, command)


def _remember(txn: Txn, owner: str, key: RequestKey, line: str) -> None:
    header = txn.state.header
    if (number := txn.state.keys.open_page(owner, key.lasting, header.clock)) is not None:
        page = txn.state.key_pages[number]
        txn.put("key_pages", number, replace(page, lines=page.lines + line))
    else:
        txn.put("key_pages", header.next_key_page, KeyPage(header.clock, key.lasting, line, owner))
        txn.head(next_key_page=header.next_key_page + 1)
