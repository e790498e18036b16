"""`bsub`, `bjobs` and `bkill`. To LSF all elements of an array have the array's id, and differ in their index."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence

from hasched.client import routes
from hasched.client.answers import JobView
from hasched.client.jobs import ENDED, LIVE, STATES, WAITING, by_id, control, matching, names_of
from hasched.client.requests import ControlRequest, JobsQuery
from hasched.client.transport import Transport
from hasched.compat import words
from hasched.compat.columns import fit, print_lines
from hasched.compat.line import CommandLine, UsageError, connect, job_refs, listed, own_name
from hasched.compat.listing import ListedJob, fetch, picks_nothing
from hasched.compat.submitting import exit_code, interactive, script_layers, submit, understand, wait_for
from hasched.model.errors import nearest
from hasched.model.text import decode, kept_apart, printable
from hasched.model.units import parse_signal
from hasched.options.lsf import LSF
from hasched.options.table import Layer, Option, Settings, field, fixed, refused

FAILURE = 255
CLEAN_PERIOD = 3600
"""Seconds for which an ended job is still listed."""
_SNIFFED_BYTES = 64 << 10
_STATES = {"pending": "PEND", "held": "PSUSP", "running": "RUN", "suspended": "USUSP", "done": "DONE"}

BSUB_OPTIONS = [
    Option("-I", "shows the output here, and passes input on", fixed(interactive="pipe")),
    Option("-Ip -Is", "the same, on a terminal", fixed(interactive="pty")),
]
_BSUB = CommandLine(
    "bsub [OPTIONS] [COMMAND [ARG...]]", "bsub -n 4 -W 2:00 < job.sh", [*LSF.options, *BSUB_OPTIONS], flavor="lsf"
)


def bsub(argv: list[str]) -> int:
    given, command = _BSUB.read(argv)
    mode = given.settings.pop("interactive", "")
    layers = [interactive([], "", mode, "lsf")] if mode else []
    spec, switches = understand("bsub", [*layers, *_command_layers(command), given])
    with connect() as transport:
        if not (job := submit("bsub", transport, spec, switches)):
            return 0
        queue = spec.get("queue", "")
        taken = queue if queue and "," not in queue else routes.JOB.at(job).call(transport)["queue"]
        print(f"Job <{job}> is submitted to {'queue' if queue else 'default queue'} <{taken}>.", flush=True)
        if not (mode or switches.get("wait")):
            return 0
        print("<<Waiting for dispatch ...>>", file=sys.stderr, flush=True)
        if mode:
            from hasched.console.attach import attach

            return attach(transport, job)
        outcome = wait_for(transport, job)
    print("<<Job is finished>>", file=sys.stderr)
    return exit_code(outcome)


def _command_layers(command: Sequence[str]) -> list[Layer]:
    """The words are a line for the shell, in which one with spaces stays one word, unless it is the only one."""
    if not command or _has_directives(command[0]):
        return script_layers(command or ["-"], "bsub")
    from shlex import quote

    line = " ".join(word if len(command) == 1 or word.split() == [word] else quote(word) for word in command)
    # Others see a job's name but not its arguments, so the name is the program alone.
    name = os.path.basename(next(iter(line.split()), "sh"))[:256]
    return [Layer({"command": ["/bin/sh", "-c", line], "name": name, "flavor": "lsf"})]


def _has_directives(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        start = decode(file.read(_SNIFFED_BYTES), path, "replace")
    return bool(re.search(r"(?:^|[\r\n])\ufeff*#BSUB\s", start))


def _moment(seconds: float | None) -> str:
    return time.strftime("%b %e %H:%M", time.localtime(seconds)) if seconds else ""


def _name(job: ListedJob) -> str:
    return words.name(job) + (f"[{job.row['index']}]" if job.row["parent"] else "")


def _hosts(job: ListedJob) -> str:
    shares = job.row["allocation"]
    return ":".join(f"{share['tasks']}*{share['host']}" if share["tasks"] > 1 else share["host"] for share in shares)


_FIELDS: dict[str, Callable[[ListedJob], object]] = {
    "jobid": lambda job: job.row["parent"] or job.row["id"],
    "user": lambda job: job.row["user"],
    "stat": lambda job: _STATES.get(job.row["state"], "EXIT"),
    "queue": lambda job: job.row["queue"],
    "from_host": lambda job: job.row["submit_host"],
    "exec_host": _hosts,
    "job_name": _name,
    "submit_time": lambda job: _moment(job.row["submitted"]),
    "jobindex": lambda job: job.index,
    "first_host": lambda job: next(iter(job.hosts), ""),
    "proj_name": lambda job: job.row["project"] or "default",
    "job_description": lambda job: job.row["comment"],
    "command": lambda job: " ".join(job.row["command"]),
    "slots": lambda job: job.row["tasks"],
    "start_time": lambda job: _moment(job.row["started"]),
    "finish_time": lambda job: _moment(job.row["ended"]),
    "run_time": lambda job: f"{int(job.row['elapsed'])} second(s)",
    "cpu_used": lambda job: f"{job.row['cpu_seconds']:.1f} second(s)",
    "max_mem": lambda job: f"{job.row['peak_mem_mb']} Mbytes" if job.row["peak_mem_mb"] else "",
    "exit_code": lambda job: job.row["exit_code"] or "",
    "exit_reason": lambda job: job.row["reason"] if job.row["state"] in ENDED else "",
    "pend_reason": lambda job: job.row["reason"] if job.row["state"] in WAITING else "",
    "sub_cwd": lambda job: job.row["cwd"],
}
_FREE_TEXT = {
    "from_host",
    "job_name",
    "proj_name",
    "job_description",
    "command",
    "sub_cwd",
    "exit_reason",
    "pend_reason",
}
_ALIASES = {"id": "jobid", "name": "job_name", "project": "proj_name", "cmd": "command"}
_USUAL = {"jobid": 7, "user": 7, "stat": 5, "queue": 10, "from_host": 11, "exec_host": 11, "job_name": 10}
_SELECTING = [
    listed("-u USER", "jobs of this user, or `all`", "user"),
    listed("-q QUEUE", "jobs in this queue", "queue"),
    Option("-J NAME", "jobs of this name, in which `*` is anything", field("name")),
]
BJOBS_OPTIONS = [
    *_SELECTING,
    listed("-P PROJECT", "jobs of this project", "project"),
    Option("-a", "also those that ended in the last hour", fixed(state=list(STATES)), adds=True),
    Option("-d", "those that ended in the last hour", fixed(state=list(ENDED)), adds=True),
    Option("-p", "waiting jobs", fixed(state=list(WAITING)), adds=True),
    Option("-r", "running jobs", fixed(state=["running"]), adds=True),
    Option("-s", "suspended jobs", fixed(state=["suspended", "held"]), adds=True),
    Option("-w", "cuts nothing off", fixed(wide=True)),
    Option("-o FORMAT", "columns, like `jobid stat:6 delimiter=','`", field("format")),
    Option("-json", "with `-o`, prints JSON", fixed(as_json=True)),
    Option("-noheader", "no header", fixed(header=False)),
    *refused("use 'hasched show'", "-l", "-UF", "-A"),
]
BKILL_OPTIONS = [
    *_SELECTING,
    Option("-s SIGNAL", "sends it, and does not cancel", field("signal", parse_signal)),
    Option("-r -b", "accepted"),
]
_BJOBS = CommandLine("bjobs [OPTIONS] [ID...]", "bjobs -w -u all", BJOBS_OPTIONS, flavor="lsf", mixed=True)
_BKILL = CommandLine("bkill [OPTIONS] (ID... | 0)", "bkill 42 '43[1-5]'", BKILL_OPTIONS, flavor="lsf", mixed=True)


def _query(settings: Settings, me: Callable[[], str], by_ids: bool) -> JobsQuery:
    users = settings.get("user") or (["all"] if by_ids else [me()])
    return {
        "user": None if "all" in users else users,
        "queue": settings.get("queue"),
        "project": settings.get("project"),
    }


def _is_named(row: JobView, settings: Settings) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, settings.get("name", "*").split("*"))), row["name"], re.DOTALL))


def _missing(ids: Sequence[int | str], rows: Sequence[JobView]) -> list[str]:
    seen = {name for row in rows for name in names_of(row)}
    return [_reference(str(each)) for each in ids if str(each) not in seen]


def _complain_of_queues(transport: Transport, settings: Settings) -> bool:
    """Whether `-q` names an unknown queue. Asked only where no job fits: jobs may outlast their queue."""
    if not settings.get("queue"):
        return False
    known = {queue["name"] for queue in routes.QUEUES.call(transport)["queues"]}
    unknown = [name for name in settings["queue"] if name not in known]
    for name in unknown:
        print(printable(f"{name}: No such queue"), file=sys.stderr)
    return bool(unknown)


def _reference(label: str) -> str:
    return re.sub(r"_(.*)", r"[\1]", label)


def bjobs(argv: list[str]) -> int:
    layer, given = _BJOBS.read(argv)
    settings, ids = layer.settings, job_refs(" ".join(given)) if given else None
    states = settings.get("state") or (STATES if ids else (*WAITING, *LIVE))
    with connect() as transport:
        query = _query(settings, lambda: own_name(transport), bool(ids)) | {"state": states}
        query |= {"reasons": "pend_reason" in settings.get("format", "")}
        if not ids and set(states) & set(ENDED):
            query["since"] = time.time() - CLEAN_PERIOD
        found = [] if picks_nothing(settings) else fetch(transport, query, ids, fold=False)
        jobs = [job for job in found if _is_named(job.row, settings)]
        if not jobs and _complain_of_queues(transport, settings):
            return FAILURE
    lines = _formatted(jobs, settings) if "format" in settings else _usual(jobs, settings)
    print_lines(lines if jobs or settings.get("as_json") else [])
    missing = _missing(ids or (), [job.row for job in jobs])
    for reference in missing:
        print(f"Job <{reference}> is not found", file=sys.stderr)
    if not (jobs or ids):
        print("No job found" if "state" in settings else "No unfinished job found", file=sys.stderr)
    return FAILURE if missing else 0


def _usual(jobs: Sequence[ListedJob], settings: Settings) -> list[str]:
    def cell(name: str, text: str) -> str:
        width = _USUAL.get(name, 0)
        if settings.get("wide") or name == "jobid" or not 0 < width < len(text):
            return text.ljust(width)
        return f"*{text[1 - width :]}" if name == "job_name" else text[:width]

    names = [*_USUAL, "submit_time"]
    rows = [[name.upper() for name in names]] if settings.get("header", True) else []
    blank = {"exec_host": "-" * settings.get("wide", False)}
    rows += ([printable(str(_FIELDS[name](job))) or blank.get(name, "-") for name in names] for job in jobs)
    return [" ".join(map(cell, names, row)) for row in rows]


def _formatted(jobs: Sequence[ListedJob], settings: Settings) -> list[str]:
    text, _, delimiter = settings["format"].partition("delimiter=")
    columns = []
    for word in text.lower().split():
        found = re.fullmatch(r"(\w+)(?::(-?)([0-9]{0,4}))?", word)
        if not found or (name := _ALIASES.get(found[1], found[1])) not in _FIELDS:
            raise UsageError(f"{word!r} is not a field; {nearest(word, _FIELDS)}")
        columns.append((name, int(found[3] or 0), bool(found[2])))
    if settings.get("as_json"):
        records = [{name.upper(): str(_FIELDS[name](job)) for name, _, _ in columns} for job in jobs]
        return [json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2)]
    rows = [[name.upper() for name, _, _ in columns]] if settings.get("header", True) else []
    between = delimiter.strip().strip("'\"") or " "
    barred = [(name, between.strip() * (name in _FREE_TEXT)) for name, _, _ in columns]
    rows += ([kept_apart(printable(str(_FIELDS[name](job))), bar) or "-" for name, bar in barred] for job in jobs)
    return [
        between.join(fit(value, width, right) for value, (_, width, right) in zip(row, columns, strict=True))
        for row in rows
    ]


def bkill(argv: list[str]) -> int:
    """Without an id it takes the last job that fits, and with 0 all of them."""
    layer, given = _BKILL.read(argv)
    settings, ids = layer.settings, [] if given == ["0"] else job_refs(" ".join(given))
    if not (ids or given == ["0"] or (not given and any(settings.get(key) for key in ("user", "queue", "name")))):
        raise UsageError("Job ID or one of '-u', '-q' and '-J' must be specified")
    signal = settings.get("signal", "KILL")
    action = {"KILL": "cancel", "STOP": "suspend", "CONT": "resume"}.get(signal, "signal")
    with connect() as transport:
        query = _query(settings, lambda: own_name(transport), bool(ids))
        found = by_id(transport, query, ids) if ids else matching(transport, query | {"state": ["active"]})
        rows = [] if picks_nothing(settings) else [row for row in found if _is_named(row, settings)]
        if not rows and _complain_of_queues(transport, settings):
            return FAILURE
        rows = rows if given or "name" in settings else rows[-1:]
        body: ControlRequest = {"signal": signal} if action == "signal" else {}
        skipped = control(transport, action, [row["id"] for row in rows], body)["skipped"]
    failures = [f"Job <{each}>: No matching job found" for each in _missing(ids, rows)]
    for row in rows:
        job = f"Job <{_reference(row['label'])}>"
        if why := "Job has already finished" if row["state"] in ENDED else skipped.get(str(row["id"])):
            failures.append(f"{job}: {why}")
        else:
            print(f"{job} is being {'terminated' if action == 'cancel' else 'signaled'}")
    for failure in failures or ["No matching job found"] * (not rows):
        print(printable(failure), file=sys.stderr)
    return FAILURE if failures or not rows else 0
