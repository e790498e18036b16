"""`scancel`: ends or signals jobs. As in Slurm, a job that has ended or does not exist is no error."""

from __future__ import annotations

import itertools
import signal as signals
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from hasched.client import routes
from hasched.client.errors import NotFound, Refused
from hasched.client.jobs import LIVE, MAX_IDS, WAITING, by_id, conditions, control, matching, skips
from hasched.client.transport import Transport
from hasched.compat import words
from hasched.compat.line import (
    ONE_CLUSTER,
    CommandLine,
    UsageError,
    complain,
    connect,
    listed,
    own_name,
    require_cluster,
    say,
)
from hasched.compat.listing import ListedJob, filters, picks_nothing
from hasched.compat.slurm.steps import StepRef, step_refs
from hasched.model.units import parse_signal
from hasched.options.slurm import hosts_or_file
from hasched.options.table import Option, Settings, field, fixed, refused

if TYPE_CHECKING:
    from hasched.client.answers import Controlled
    from hasched.client.requests import ControlRequest

OPTIONS = [
    listed("-u --user NAMES", "jobs of these users", "user", words.users),
    Option("--me", "your own jobs", fixed(me=True)),
    listed("-n --name --jobname NAMES", "jobs of these names", "name"),
    listed("-p --partition NAMES", "jobs in these queues", "queue"),
    listed("-t --state STATES", "jobs in these states", "states", words.parse_states),
    listed("-A --account NAMES", "jobs of these projects", "project"),
    listed("-q --qos NAMES", "jobs with these QoS", "qos"),
    listed("-R --reservation NAME", "jobs in this reservation", "reservation"),
    listed("-w --nodelist HOSTS", "jobs on these hosts", "hosts", hosts_or_file),
    Option("-s --signal SIGNAL", "sends it to the job's steps, and does not cancel", field("signal", parse_signal)),
    Option("-b --batch", "the signal goes to the script alone", fixed(to="main")),
    Option("-f --full", "the signal goes to every process", fixed(to="all")),
    Option("-v --verbose", "names each job, and those that have ended or do not exist", fixed(verbose=True)),
    Option("-Q --quiet --ctld -H --hurry", "accepted"),
    Option("-M --clusters --cluster NAME", "there is one cluster; another name is refused", ONE_CLUSTER.effect),
    *refused("pick the jobs with squeue", "-i --interactive", "--wckey KEY"),
    *refused("there is one cluster", "--sibling NAME"),
]
VARIABLES = {"SLURM_CLUSTERS": "--clusters"} | {
    f"SCANCEL_{name.upper()}": f"--{name}"
    for name in (
        "account",
        "batch",
        "full",
        "interactive",
        "name",
        "partition",
        "qos",
        "state",
        "user",
        "verbose",
        "wckey",
    )
}
_LINE = CommandLine("scancel [OPTIONS] [ID...]", "scancel 42 43_[1-5]", OPTIONS, mixed=True)
_CONDITIONS = ("user", "name", "queue")
_LISTED_CONDITIONS = ("project", "qos", "reservation", "hosts")
"""The cluster does not select by these, so the jobs are listed first."""
_GONE = {"ended": "Job/step already completing or completed", "not_found": "Invalid job id specified"}


def scancel(argv: list[str]) -> int:
    layer, given = _LINE.read(argv)
    settings = _LINE.from_environment(VARIABLES).settings | layer.settings
    refs = step_refs(" ".join(given))
    if named := [ref for ref in refs if ref[1]]:
        _signal_steps(named, settings)
        if len(named) == len(refs):
            return 0
    ids = [job for job, step in refs if not step] if given else None
    if not (ids or any(settings.get(key) for key in (*_CONDITIONS, *_LISTED_CONDITIONS, "states", "me"))):
        raise UsageError("No job identification provided")
    signal, to = settings.get("signal", "KILL"), settings.get("to", "steps")
    ends = signal == "KILL" and to != "main"
    states = [state for state in words.our_states(settings.get("states", [])) if state in (*WAITING, *LIVE)]
    if ("states" in settings and not states) or picks_nothing(settings):
        return 0
    results: list[Controlled] = []
    with connect() as transport:
        require_cluster(transport, settings)
        if settings.get("me") or not (ids or "user" in settings or _is_admin(transport)):
            settings["user"] = [own_name(transport)]
        known = _narrowed(transport, ids, settings)
        for user, name, queue in itertools.product(*(settings.get(key, [None]) for key in _CONDITIONS)):
            body = conditions(user, name, queue, states)
            if not ends:
                body |= {"signal": signal, "to": to}
            results += _acted_on(transport, "cancel" if ends else "signal", known, body)
    if settings.get("verbose"):
        _tell(ids, results, "Terminating job" if ends else f"Signal {signals.Signals[f'SIG{signal}'].value} to job")
    failures = {id_: why for result in results for id_, code, why in skips(result) if code in WAITING}
    for id_, why in failures.items():
        complain("scancel", f"Kill job error on job id {id_}: {why}")
    return int(bool(failures))


def _signal_steps(refs: Sequence[StepRef], settings: Settings) -> None:
    signal = settings.get("signal", "KILL")
    with connect() as transport:
        require_cluster(transport, settings)
        for job, step in refs:
            if settings.get("verbose"):
                say("scancel", f"{'Terminating' if signal == 'KILL' else f'Signal {signal} to'} step {job}.{step}")
            try:
                if step.isdecimal():
                    routes.SIGNAL_STEP.at(job, step).call(transport, {"signal": signal})
                elif step != "extern":
                    control(transport, "signal", [job], {"signal": signal, "to": "main"})
            except Refused as error:
                if error.code not in ("not_found", "conflict"):
                    raise
                if settings.get("verbose"):
                    complain("scancel", f"Kill job error on job step id {job}.{step}: {_GONE['ended']}")


def _acted_on(
    transport: Transport, action: str, ids: Sequence[int | str] | None, body: ControlRequest
) -> Iterator[Controlled]:
    """Looking elements up costs far more than cancelling them, so it is done only where some do not exist."""
    for some in [None] if ids is None else (ids[start : start + MAX_IDS] for start in range(0, len(ids), MAX_IDS)):
        try:
            yield control(transport, action, some, body)
        except NotFound:
            yield control(transport, action, resolved(transport, some or ()), body)


def _narrowed(transport: Transport, ids: list[int | str] | None, settings: Settings) -> list[int | str] | None:
    if settings.keys().isdisjoint(_LISTED_CONDITIONS):
        return ids
    query = filters(settings)
    query |= {"state": LIVE, "expand": True} if "hosts" in settings else {"state": (*WAITING, *LIVE)}
    rows = matching(transport, query) if ids is None else by_id(transport, query, ids)
    return [row["id"] for row in rows if words.is_picked(ListedJob(transport, row), settings)]


def _tell(ids: Sequence[int | str] | None, results: Sequence[Controlled], doing: str) -> None:
    for id_ in ids or [id_ for result in results for id_ in result["ids"]]:
        say("scancel", f"{doing} {id_}")
    gone = {id_: _GONE[code] for result in results for id_, code, _ in skips(result) if code in _GONE}
    for name, why in gone.items():
        complain("scancel", f"Kill job error on job id {name}: {why}")


def _is_admin(transport: Transport) -> bool:
    return routes.WHOAMI.call(transport)["role"] == "admin"


def resolved(transport: Transport, ids: Sequence[int | str]) -> list[int | str]:
    """Without the elements that do not exist, one of which would make the cluster refuse the whole request."""
    elements = by_id(transport, {}, [each for each in ids if isinstance(each, str)])
    return [*(each for each in ids if isinstance(each, int)), *(row["id"] for row in elements)]
