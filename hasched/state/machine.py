"""`apply`: from a log entry to results and changes.

An entry moves the clocks, applies its calls in order, each all or nothing, and then does a slice of upkeep. The outcome
depends on the state and the entry alone.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hasched.model import commands
from hasched.model.commands import LEVELS, LOG_FORMAT, Call, Done, Entry, Refusal, RequestKey, Result
from hasched.state import admin, dispatch, keys, notices, submit, sweeps, upkeep, workers
from hasched.state.rows import Changes, KeyPage
from hasched.state.store import State
from hasched.state.txn import Refused, Txn

CATCH_UP = 10
"""How many times faster than the summed clock the time that retention goes by may move."""

_Handler = Callable[[Txn, Any], Result]
_FOR_ANYBODY: dict[type, _Handler] = {
    commands.Submit: submit.submit,
    commands.Control: sweeps.control,
    commands.Update: sweeps.update,
    commands.CreateToken: admin.create_token,
    commands.RevokeToken: admin.revoke_token,
    commands.Audit: admin.audit,
    commands.Continue: lambda txn, command: Done(),
}
_HANDLERS: dict[type, _Handler] = _FOR_ANYBODY | {
    commands.ApplyConfig: admin.apply_config,
    commands.Claim: dispatch.claim,
    commands.Decide: dispatch.decide,
    commands.Register: workers.register,
    commands.Report: workers.report,
    commands.Lose: workers.lose,
    commands.Expire: workers.expire,
    commands.Drain: workers.drain,
    commands.RemoveWorker: workers.remove,
    commands.Enroll: admin.enroll,
    commands.CreateReservation: admin.create_reservation,
    commands.DeleteReservation: admin.delete_reservation,
    commands.SeeMember: admin.see_member,
    commands.Delivered: notices.delivered,
    commands.Purge: upkeep.purge,
}


class NewerEntry(Exception):
    """A later release wrote the entry. Its peers will apply it, so this replica must stop rather than skip it."""


class _Envelope(Struct):
    format: int


_ENTRY = msgspec.json.Decoder(Entry)
_CALL = msgspec.json.Decoder(Call)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def apply(state: State, entry: bytes) -> tuple[list[Result], Changes]:
    """Applies a JSON `Entry`. Gives a result for each of its calls, or none if the entry itself cannot be read."""
    try:
        decoded = _ENTRY.decode(entry)
    except _UNREADABLE as error:
        _check_format(_format_of(entry))
        return [], Changes(state.header, faults=[f"an entry could not be read: {error}"])
    _check_format(decoded.format)
    return apply_calls(state, decoded.time, decoded.elapsed, map(_decode_call, decoded.calls))


def _format_of(entry: bytes) -> int:
    try:
        return msgspec.json.decode(entry, type=_Envelope).format
    except _UNREADABLE:
        return LOG_FORMAT


def _check_format(format_: int) -> None:
    if format_ > LOG_FORMAT:
        raise NewerEntry(f"the log has an entry of format {format_}, and this release reads {LOG_FORMAT}; upgrade it")


def _decode_call(raw: msgspec.Raw) -> Call | Refusal:
    try:
        return _CALL.decode(raw)
    except _UNREADABLE as error:
        return Refusal("invalid", f"the command could not be read: {error}")


def apply_calls(
    state: State, time: float, elapsed: float, calls: Iterable[Call | Refusal]
) -> tuple[list[Result], Changes]:
    """`time` is the leader's wall clock, and `elapsed` its monotonic seconds since its last entry."""
    header, time, elapsed = state.header, float(time), max(0.0, float(elapsed))
    steady = header.steady_time or time
    state.header = replace(
        header,
        entries=header.entries + 1,
        time=time,
        clock=header.clock + elapsed,
        steady_time=max(steady, min(time, steady + CATCH_UP * elapsed)),
        id_debt=max(0.0, header.id_debt - submit.ID_RATE * elapsed),
    )
    txn = Txn(state)
    upkeep.expire_keys(txn)
    results = [call if isinstance(call, Refusal) else txn.atomically(_answer, call) for call in calls]
    txn.atomically(upkeep.keep_up)
    return results, txn.changes()


def _answer(txn: Txn, call: Call) -> Result:
    if call.key is None:
        return _run(txn, call)
    if (known := txn.state.known_result(call.user, call.key)) is not None:
        return known
    if txn.state.keys.full:
        raise Refused("too_many", "the cluster remembers as many recent requests as it can; slow down, or send batches")
    result = _run(txn, call)
    if isinstance(call.command, commands.Control) and isinstance(result, Done) and txn.state.keys.crowded:
        _remember(txn, call.user, call.key, keys.abridged(result))
    else:
        _remember(txn, call.user, call.key, result)
    return result


def _run(txn: Txn, call: Call) -> Result:
    command, kind = call.command, type(call.command)
    txn.user, txn.admin = call.user, call.admin
    if kind in LEVELS and LEVELS[kind] > txn.state.level:
        raise Refused("conflict", "not every controller knows this command yet; finish the upgrade first")
    if not (kind in _FOR_ANYBODY or txn.privileged or (isinstance(command, commands.Enroll) and command.joining)):
        raise Refused("forbidden", "only an admin may do this")
    return _HANDLERS[kind](txn, command)


def _remember(txn: Txn, user: str, key: RequestKey, result: Result) -> None:
    header, line = txn.state.header, keys.line_for(user, key, result)
    if (number := txn.state.keys.open_page(key.lasting, header.clock)) is not None:
        page = txn.state.key_pages[number]
        txn.put("key_pages", number, replace(page, lines=page.lines + line))
    else:
        txn.put("key_pages", header.next_key_page, KeyPage(header.clock, key.lasting, line))
        txn.head(next_key_page=header.next_key_page + 1)
