"""`sacct`: jobs from the queue and the history alike, each followed by its steps."""

import copy
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from hasched.client import routes
from hasched.client.jobs import ENDED, STATES
from hasched.client.transport import Transport
from hasched.compat import reports, words
from hasched.compat.columns import print_lines
from hasched.compat.line import (
    ONE_CLUSTER,
    CommandLine,
    UsageError,
    connect,
    listed,
    named_cluster,
    warn,
)
from hasched.compat.listing import ListedJob, fetch, filters, picks_nothing
from hasched.compat.slurm import steps
from hasched.compat.slurm.sacct_fields import FIELDS, NOT_MEASURED
from hasched.model.text import to_bytes
from hasched.options.slurm_times import parse_point, parse_time
from hasched.options.table import Option, Settings, amount, field, fixed, host_list, one_of, refused, word_list

_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_LONG = """
JobID JobIDRaw JobName Partition MaxVMSize MaxVMSizeNode MaxVMSizeTask AveVMSize MaxRSS MaxRSSNode MaxRSSTask AveRSS
MaxPages MaxPagesNode MaxPagesTask AvePages MinCPU MinCPUNode MinCPUTask AveCPU NTasks AllocCPUS Elapsed State ExitCode
AveCPUFreq ReqCPUFreqMin ReqCPUFreqMax ReqCPUFreqGov ReqMem ConsumedEnergy MaxDiskRead MaxDiskReadNode MaxDiskReadTask
AveDiskRead MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask AveDiskWrite ReqTRES AllocTRES TRESUsageInAve TRESUsageInMax
TRESUsageInMaxNode TRESUsageInMaxTask TRESUsageInMin TRESUsageInMinNode TRESUsageInMinTask TRESUsageInTot
TRESUsageOutMax TRESUsageOutMaxNode TRESUsageOutMaxTask TRESUsageOutAve TRESUsageOutTot
"""


def _jobs(text: str) -> Settings:
    refs = steps.step_refs(text)
    return {"ids": [job for job, _ in refs], "refs": refs}


def _past(text: str) -> float:
    return parse_point(text, past=True)


def _range(text: str) -> tuple[int, int]:
    low, dash, high = text.partition("-")
    return amount(low), amount(high if dash else low)


OPTIONS = [
    Option("-j --jobs IDS", "these jobs, however old", _jobs, adds=True),
    listed("-u --user --uid NAMES", "of these users; by default your own, or all for an admin", "user", words.users),
    Option("-a --allusers", "of all users", fixed(everybody=True)),
    listed("-g --group --gid NAMES", "of users with these primary groups", "groups"),
    listed("-s --state STATES", "in these states at some time of the period", "states", words.parse_states),
    listed("-r --partition NAMES", "in these queues", "queue"),
    listed("--name NAMES", "of these names", "name"),
    listed("-A --accounts NAMES", "of these projects", "project"),
    listed("-q --qos NAMES", "with these QoS", "qos"),
    listed("-C --constraints TAGS", "that asked for all of these", "constraints"),
    listed("-N --nodelist HOSTS", "on these hosts", "hosts", host_list),
    Option("-i --nnodes MIN[-MAX]", "with so many hosts", field("nodes", _range)),
    Option("-I --ncpus MIN[-MAX]", "with so many CPUs", field("cpus", _range)),
    Option("-k --timelimit-min TIME", "with this time limit, or with `-K` at least this", field("least", parse_time)),
    Option("-K --timelimit-max TIME", "with `-k`, at most this", field("most", parse_time)),
    Option("-S --starttime TIME", "not ended by then; by default midnight", field("since", _past)),
    Option(
        "-E --endtime TIME", "submitted by then", field("until", lambda text: None if text == "now" else _past(text))
    ),
    Option("-T --truncate", "cuts starts and ends to the period", fixed(truncate=True)),
    Option("-X --allocations", "no steps", fixed(steps=False)),
    Option("--array", "a row for each waiting element", fixed(unfold=True)),
    listed("-o --format --fields FIELDS", "columns, like `JobID,State%20`, or `ALL`", "fields", word_list),
    Option("-b --brief", "fewer columns", fixed(fields=["JobID", "State", "ExitCode"])),
    Option("-l --long", "more columns", fixed(fields=_LONG.split(), long=True)),
    Option("-e --helpformat", "lists the fields", fixed(list_fields=True)),
    Option("--json", "as JSON", fixed(json=True)),
    Option("-B --batch-script", "with `-j`, the script", fixed(source="script")),
    Option("--env-vars", "with `-j`, the variables that it was submitted with", fixed(source="env")),
    *reports.OPTIONS,
    Option("--delimiter TEXT", "in place of the bar", field("delimiter")),
    Option("--units UNIT", "sizes in this unit", field("units", lambda text: one_of(*"kmgtp")(text).upper())),
    Option("--noconvert", "sizes as they are stored", fixed(as_stored=True)),
    Option("-D --duplicates", "also the earlier attempts of a job that ran again", fixed(duplicates=True)),
    Option("-L --allclusters --local --federation --use-local-uid -v --verbose", "accepted: there is no more to show"),
    Option("--whole-hetjob [=yes]", "accepted: there is no more to show"),
    ONE_CLUSTER,
    *refused("use --json", "--yaml"),
    *refused("there is no such accounting", "-c --completion", "-f --file FILE", "-x --associations IDS"),
    *refused("there is no such accounting", "-F --flags FLAGS", "-R --reason REASONS", "-W --wckeys KEYS"),
]
_LINE = CommandLine("sacct [OPTIONS]", "sacct -X -j 42 -o JobID,State,ExitCode,Elapsed", OPTIONS)


def sacct(argv: list[str]) -> int:
    settings = _LINE.read_alone(argv).settings
    if settings.get("list_fields"):
        print_lines(FIELDS)
        return 0
    if "source" in settings and "ids" not in settings:
        raise UsageError("--batch-script and --env-vars need -j")
    columns = reports.columns(settings.get("fields") or word_list(os.environ.get("SACCT_FORMAT") or _DEFAULT), FIELDS)
    blank = [column.field.title for column in columns if column.field.title in NOT_MEASURED]
    if blank and len(blank) < len(NOT_MEASURED) and "long" not in settings and sys.stdout.isatty():
        warn("sacct", [f"{', '.join(blank)}: not measured, and so empty"])
    with connect() as transport:
        named_cluster("sacct", transport, settings)
        jobs = list(_select(transport, settings))
        if "source" in settings:
            return _print_sources(transport, jobs, settings["source"])
        if settings.get("steps", True):
            steps.load_steps("sacct", transport, jobs)
            steps.note_missing("sacct", jobs)
        if "json" in settings:
            from hasched.compat.slurm import dumps

            return dumps.print_json("jobs", (dumps.recorded_job(job, _steps(job, settings)) for job in jobs))
        reports.print_report(columns, (_cut(row, settings) for row in _with_steps(jobs, settings)), settings)
    return 0


def _select(transport: Transport, settings: Settings) -> Iterator[ListedJob]:
    if picks_nothing(settings):
        return
    query = filters(settings) | {"since": settings.get("since"), "until": settings.get("until")}
    ids, states = settings.get("ids"), settings.get("states", ())
    looks_back = ids is not None or "since" in settings or settings.get("until")
    if states:
        earlier = looks_back and not {"PENDING", "RUNNING"}.isdisjoint(states)
        query["state"] = STATES if earlier else words.our_states(states)
    if ids is None:
        query["since"] = settings.get("since", _past("today"))
        if not (query["user"] or settings.get("everybody") or "groups" in settings):
            caller = routes.WHOAMI.call(transport)
            query["user"] = None if caller["role"] == "admin" else [caller["user"]]
    # No end stands for now, since this host's clock may be behind the cluster's.
    start = settings.get("since", 0)
    end = settings.get("until", start) or math.inf
    for job in fetch(transport, query, ids, fold=not settings.get("unfold")):
        was = (_was(job, state, start, end, settings.get("until")) for state in states)
        in_state = not states or (any(was) if looks_back else words.recorded_state(job) in states)
        if in_state and words.is_picked(job, settings) and _is_of_size(job, settings):
            job.units = settings.get("units", "-" * settings.get("as_stored", False))
            yield job


def _was(job: ListedJob, state: str, start: float, end: float, until: float | None) -> bool:
    """Whether it was in that state at some time between `start` and `end`."""
    row = job.row
    if state == "PENDING":
        return row["submitted"] <= end and (row["started"] or row["ended"] or math.inf) >= start
    if state == "RUNNING":
        return (row["started"] or math.inf) <= end and (row["ended"] or math.inf) >= start
    return words.recorded_state(job) == state and not (until and (row["ended"] or 0) > until)


def _is_of_size(job: ListedJob, settings: Settings) -> bool:
    bounds: dict[str, Callable[[ListedJob], int]] = {"nodes": words.node_count, "cpus": words.cpus}
    if any(not settings[key][0] <= value(job) <= settings[key][1] for key, value in bounds.items() if key in settings):
        return False
    least = settings.get("least")
    return not least or least <= (job.row["time_limit"] or math.inf) <= (settings.get("most", least) or math.inf)


def _with_steps(jobs: Iterable[ListedJob], settings: Settings) -> Iterator[ListedJob]:
    """`ID.STEP` names that step alone."""
    refs = settings.get("refs", ())
    names_steps = any(step for _, step in refs)
    for job in jobs:
        if not names_steps or steps.is_named(job, refs):
            yield from _earlier_attempts(job) if settings.get("duplicates") else ()
            yield job
        yield from (step for step in _steps(job, settings) if not names_steps or steps.is_named(step, refs))


def _steps(job: ListedJob, settings: Settings) -> Iterable[ListedJob]:
    return steps.steps_of(job) if settings.get("steps", True) else ()


def _earlier_attempts(job: ListedJob) -> Iterator[ListedJob]:
    for attempt in job.detail["attempts"][: words.restarts(job)] if words.restarts(job) else ():
        earlier = copy.copy(job)
        earlier.row = job.row.copy()
        earlier.row.update({"started": attempt["started"], "ended": attempt["ended"], "elapsed": attempt["elapsed"]})
        earlier.row.update({"allocation": attempt["allocation"], "state": "pending", "cancelled_by": ""})
        earlier.row["cpu_seconds"] = sum(each["cpu_seconds"] for each in attempt["exits"])
        earlier.requeued = True
        yield earlier


def _cut(job: ListedJob, settings: Settings) -> ListedJob:
    row = job.row
    if not settings.get("truncate") or not row["started"]:
        return job
    since, until = (
        settings.get("since", 0 if "ids" in settings else _past("today")),
        settings.get("until") or time.time(),
    )
    started = min(max(row["started"], since), until)
    ended = max(min(row["ended"] or until, until), started)
    job = copy.copy(job)
    job.row = row.copy()
    job.row.update({"started": started, "elapsed": min(row["elapsed"], ended - started)})
    job.row["ended"] = ended if row["state"] in ENDED or settings.get("until") else None
    return job


def _print_sources(transport: Transport, jobs: Iterable[ListedJob], source: str) -> int:
    parts = []
    for job in jobs:
        sent = routes.SCRIPT.at(job.row["id"]).call(transport)
        variables = "".join(f"{name}={value}\n" for name, value in (sent["env"] or {}).items())
        title, text = (
            ("Batch Script for", sent["script"]) if source == "script" else ("Environment used for", variables)
        )
        parts.append(f"{title} {words.label(job)}\n{'-' * 80}\n{text or 'NONE'}\n")
    sys.stdout.buffer.write(to_bytes("".join(parts)))
    return 0
