"""`bkill`, `bstop` and `bresume`. Without an id each takes the last job that fits, and with 0 or `-J` all of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hasched.client.jobs import ENDED, WAITING, control
from hasched.compat.line import CommandLine, UsageError, connect
from hasched.compat.lsf import selecting
from hasched.compat.lsf.selecting import FAILURE, NOT_SELECTING, SELECTING
from hasched.model.units import parse_signal
from hasched.options.table import Option, Settings, field, fixed, refused

if TYPE_CHECKING:
    from hasched.client.answers import JobView
    from hasched.client.requests import ControlRequest

BKILL_OPTIONS = [
    *SELECTING,
    Option("-s SIGNAL", "sends it, and does not cancel", field("signal", parse_signal)),
    Option("-d", "a job that has started is recorded as `DONE`", fixed(as_done=True)),
    Option("-r -b", "accepted"),
    *NOT_SELECTING,
    *refused("pick the jobs with bjobs", "-stat STATE"),
    *refused("use 'kill -l'", "-l"),
    *refused("no reason is recorded; use bmod -Jd", "-C REASON"),
]
BSTOP_OPTIONS = [*SELECTING, *NOT_SELECTING]
_BKILL = CommandLine("bkill [OPTIONS] (ID... | 0)", "bkill 42 '43[1-5]'", BKILL_OPTIONS, flavor="lsf", mixed=True)
_BSTOP = CommandLine("bstop [OPTIONS] (ID... | 0)", "bstop 42", BSTOP_OPTIONS, flavor="lsf", mixed=True)
_BRESUME = CommandLine("bresume [OPTIONS] (ID... | 0)", "bresume 42", BSTOP_OPTIONS, flavor="lsf", mixed=True)

_ACTIONS = {
    "KILL": (("cancel",), "terminated"),
    "STOP": (("hold", "suspend"), "stopped"),
    "CONT": (("release", "resume"), "resumed"),
}
"""By signal: the actions, of which the first of two is for waiting jobs, and the word for them. A job that starts
between the two is met by the second."""


def bkill(argv: list[str]) -> int:
    layer, given = _BKILL.read(argv)
    signal = layer.settings.get("signal", "KILL")
    if signal != "KILL" and "as_done" in layer.settings:
        raise UsageError("-d ends the job, so it cannot go with -s")
    return _act(layer.settings, given, signal)


def bstop(argv: list[str]) -> int:
    layer, given = _BSTOP.read(argv)
    return _act(layer.settings, given, "STOP")


def bresume(argv: list[str]) -> int:
    layer, given = _BRESUME.read(argv)
    return _act(layer.settings, given, "CONT")


def _act(settings: Settings, given: Sequence[str], signal: str) -> int:
    ids = selecting.ids_in(given)
    narrowed = any(settings.get(key) for key in ("user", "queue", "hosts", "name"))
    if not (ids or given == ["0"] or (not given and narrowed)):
        raise UsageError("Job ID or one of '-m', '-u', '-q' and '-J' must be specified")
    actions, verb = _ACTIONS.get(signal, (("signal",), "signaled"))
    body: ControlRequest = {} if signal in _ACTIONS else {"signal": signal}
    if "as_done" in settings:
        body["as_done"] = True
    with connect() as transport:
        rows = selecting.to_act_on(transport, settings, ids)
        if not rows and selecting.complain_of_queues(transport, settings):
            return FAILURE
        if signal == "CONT" and not ids:
            rows = [row for row in rows if _is_stopped(row)]
        rows = rows if given or "name" in settings else rows[-1:]
        skipped = [control(transport, action, [row["id"] for row in rows], body) for action in actions]
    failures = [f"Job <{each}>: No matching job found" for each in selecting.missing(ids, rows)]
    for row in rows:
        job, id_ = f"Job <{selecting.reference(row['label'])}>", str(row["id"])
        whys = [each["skipped"].get(id_) for each in skipped]
        if row["state"] in ENDED:
            failures.append(f"{job}: Job has already finished")
        elif all(whys) and not (signal == "STOP" and _is_stopped(row)):
            failures.append(f"{job}: {whys[0 if row['state'] in WAITING else -1]}")
        else:
            print(f"{job} is being {verb}")
    return selecting.report(failures or ["No matching job found"] * (not rows))


def _is_stopped(row: JobView) -> bool:
    states = {state for state, number in row["array"]["counts"].items() if number} if row["array"] else {row["state"]}
    return not states.isdisjoint(("held", "suspended"))
