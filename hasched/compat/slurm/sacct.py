"""`sacct`: jobs from the queue and the history alike, each followed by its batch step. Also `sacctmgr` and `sshare`."""

import copy
import os
import re
from collections.abc import Callable, Iterator

from hasched.client import routes
from hasched.client.jobs import ENDED, names_of
from hasched.client.transport import Transport
from hasched.compat import words
from hasched.compat.columns import Column, Field, fit, moment, named, print_lines, size, span
from hasched.compat.line import JOB_WORD, ONE_CLUSTER, CommandLine, UsageError, connect, job_refs, listed
from hasched.compat.listing import ListedJob, fetch, filters, picks_nothing
from hasched.model.errors import Invalid
from hasched.model.text import kept_apart, printable
from hasched.model.units import parse_moment
from hasched.options.table import Option, Settings, field, fixed, host_list, refused, word_list

_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_LONG = "JobID,JobIDRaw,JobName,Partition,MaxRSS,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,AllocTRES"


def _state(job: ListedJob) -> str:
    row = job.row
    if job.batch and row["state"] in ENDED and row["signal"] and words.recorded_state(job) != "OUT_OF_MEMORY":
        return "CANCELLED"
    by = row.get("cancelled_by")
    return f"CANCELLED by {words.uid(by)}" if by and not job.batch else words.recorded_state(job)


def _cpu_time(job: ListedJob) -> str:
    seconds = job.row["cpu_seconds"]
    return span(seconds) if seconds >= 3600 else f"{span(seconds)[3:]}.{int(seconds % 1 * 1000):03}"


_VALUES: dict[str, tuple[int, Callable[[ListedJob], object]]] = {
    "JobID": (-12, lambda job: words.label(job) + ".batch" * job.batch),
    "JobIDRaw": (-12, lambda job: f"{words.raw_id(job)}{'.batch' * job.batch}"),
    "JobName": (10, lambda job: "batch" if job.batch else words.name(job)),
    "Partition": (10, lambda job: job.row["queue"]),
    "Account": (10, lambda job: job.row["project"]),
    "User": (9, lambda job: job.row["user"]),
    "UID": (6, lambda job: words.uid(job.row["user"])),
    "QOS": (10, lambda job: job.detail["spec"]["qos"] or "normal"),
    "Priority": (10, lambda job: job.row["priority"]),
    "State": (10, _state),
    "ExitCode": (8, words.exit_code),
    "DerivedExitCode": (15, words.exit_code),
    "Reason": (22, words.reason),
    "Submit": (19, lambda job: moment(job.row["submitted"])),
    "Eligible": (19, lambda job: moment(job.row["submitted"])),
    "Start": (19, lambda job: moment(job.row["started"], "None" if job.row["ended"] else "Unknown")),
    "End": (19, lambda job: moment(job.row["ended"])),
    "Elapsed": (10, lambda job: span(job.row["elapsed"])),
    "ElapsedRaw": (10, lambda job: int(job.row["elapsed"])),
    "Timelimit": (10, lambda job: span(job.row["time_limit"])),
    "TimelimitRaw": (10, lambda job: -int(-job.row["time_limit"] // 60) if job.row["time_limit"] else "UNLIMITED"),
    "CPUTime": (10, lambda job: span(int(job.row["elapsed"]) * job.row["cpus"])),
    "CPUTimeRAW": (10, lambda job: int(job.row["elapsed"]) * job.row["cpus"]),
    "TotalCPU": (10, _cpu_time),
    "AveCPU": (10, lambda job: span(job.row["cpu_seconds"] / job.row["tasks"])),
    "AllocCPUS": (10, lambda job: job.row["cpus"]),
    "NCPUS": (10, lambda job: job.row["cpus"]),
    "ReqCPUS": (8, lambda job: job.row["cpus"]),
    "NTasks": (8, lambda job: job.row["tasks"]),
    "NNodes": (8, words.node_count),
    "AllocNodes": (10, lambda job: len(job.hosts)),
    "ReqNodes": (8, words.node_count),
    "NodeList": (15, lambda job: words.node_list(job) or "None assigned"),
    "ReqMem": (10, lambda job: size(job.row["mem_mb"])),
    "MaxRSS": (10, lambda job: f"{job.row['peak_mem_mb'] * 1024}K" if job.row["ended"] else ""),
    "MaxVMSize": (10, lambda _: ""),
    "AllocTRES": (10, lambda job: words.resources(job) if job.hosts else ""),
    "ReqTRES": (10, words.resources),
    "WorkDir": (20, lambda job: job.row["cwd"]),
    "Comment": (14, lambda job: job.row["comment"]),
}
"""Each with its usual width, which is negative where it is set to the left."""
FIELDS = {name: Field("", name, value) for name, (_, value) in _VALUES.items()}
_OF_THE_JOB = {"Partition", "User", "UID", "QOS", "Priority", "Reason", "Timelimit", "TimelimitRaw", "ReqMem"}
_OF_THE_JOB |= {"ReqTRES", "WorkDir", "Comment"}
_FREE_TEXT = {"JobName", "Account", "User", "Partition", "QOS", "WorkDir", "Comment"}
_OF_THE_STEP = {"MaxRSS", "AveCPU", "NTasks"}


def _jobs(text: str) -> Settings:
    """`ID.batch` is the batch step alone. No other step is recorded, so `ID.0` names nothing."""
    steps = [word.partition(".")[::2] for word in re.findall(JOB_WORD, text)]
    whole, batch = (job_refs(" ".join(job for job, step in steps if step == kind)) for kind in ("", "batch"))
    return {"ids": whole + batch, "whole": whole, "batch": batch}


def _past(text: str) -> float:
    return parse_moment({"midnight": "today", "noon": "today 12:00"}.get(text.lower(), text), past=True)


OPTIONS = [
    Option("-j --jobs IDS", "these jobs, however old", _jobs, adds=True),
    listed("-u --user --uid NAMES", "of these users; by default your own, or all for an admin", "user", words.users),
    Option("-a --allusers", "of all users", fixed(everybody=True)),
    listed("-s --state STATES", "now in these states", "states", words.parse_states),
    listed("-r --partition NAMES", "in these queues", "queue"),
    listed("--name NAMES", "of these names", "name"),
    listed("-A --accounts NAMES", "of these projects", "project"),
    listed("-N --nodelist HOSTS", "on these hosts", "hosts", host_list),
    Option("-S --starttime TIME", "not ended by then; by default midnight", field("since", _past)),
    Option(
        "-E --endtime TIME", "submitted by then", field("until", lambda text: None if text == "now" else _past(text))
    ),
    Option("-X --allocations", "no batch steps", fixed(steps=False)),
    Option("--array", "a row for each waiting element", fixed(unfold=True)),
    listed("-o --format --fields FIELDS", "columns, like `JobID,State%20`", "fields", word_list),
    Option("-b --brief", "fewer columns", fixed(fields=["JobID", "State", "ExitCode"])),
    Option("-l --long", "more columns", fixed(fields=_LONG.split(","))),
    Option("-e --helpformat", "lists the fields", fixed(list_fields=True)),
    Option("-n --noheader", "no header", fixed(header=False)),
    Option("-p --parsable", "a bar after each value", fixed(closed=True)),
    Option("-P --parsable2", "a bar between values", fixed(closed=False)),
    Option("--delimiter TEXT", "in place of the bar", field("delimiter")),
    Option("-D --duplicates -L --allclusters --local --noconvert", "accepted: a job has one record"),
    ONE_CLUSTER,
    *refused("use 'hasched history --json'", "--json", "--yaml"),
    *refused("use 'hasched usage'", "-T --truncate"),
]
_LINE = CommandLine("sacct [OPTIONS]", "sacct -X -j 42 -o JobID,State,ExitCode,Elapsed", OPTIONS)


def sacct(argv: list[str]) -> int:
    settings = _LINE.read_alone(argv).settings
    if settings.get("list_fields"):
        print_lines(FIELDS)
        return 0
    columns = list(map(_column, settings.get("fields") or word_list(os.environ.get("SACCT_FORMAT") or _DEFAULT)))
    with connect() as transport:
        rows = [[_value(column, job) for column in columns] for job in _select(transport, settings)]
    titles = [[column.field.title for column in columns]] if settings.get("header", True) else []
    if "closed" in settings:
        bar = settings.get("delimiter", "|")
        barred = [bar * (column.field.title in _FREE_TEXT) for column in columns]
        rows = [list(map(kept_apart, row, barred)) for row in rows]
        print_lines(bar.join(row) + bar * settings["closed"] for row in titles + rows)
    else:
        rules = [["-" * column.width for column in columns] for _ in titles]
        print_lines("".join(map(_cell, columns, row)) for row in titles + rules + rows)
    return 0


def _select(transport: Transport, settings: Settings) -> Iterator[ListedJob]:
    if picks_nothing(settings):
        return
    query = filters(settings) | {"since": settings.get("since"), "until": settings.get("until")}
    ids, states, hosts = settings.get("ids"), settings.get("states"), set(settings.get("hosts", ()))
    whole = set(map(str, settings.get("whole", ())))
    if states:
        query["state"] = words.our_states(states)
    if ids is None:
        query["since"] = settings.get("since", _past("today"))
        if not (query["user"] or settings.get("everybody")):
            caller = routes.WHOAMI.call(transport)
            query["user"] = None if caller["role"] == "admin" else [caller["user"]]
    for job in fetch(transport, query, ids, fold=not settings.get("unfold")):
        if (states and words.recorded_state(job) not in states) or (hosts and not hosts & set(job.hosts)):
            continue
        if not settings.get("batch") or whole & names_of(job.row):
            yield job
        if job.hosts and settings.get("steps", True):
            step = copy.copy(job)
            step.batch = True
            yield step


def _column(word: str) -> Column[ListedJob]:
    name, percent, width = word.partition("%")
    if percent and not re.fullmatch(r"-?[0-9]{1,4}", width):
        raise UsageError(f"{word!r} is not FIELD or FIELD%WIDTH")
    # A name may be cut short, as in `start,end,ncpu`.
    fitting = sorted((known for known in FIELDS if name and known.lower().startswith(name.lower())), key=len)
    found = named(fitting[0] if fitting else name, FIELDS)
    signed = int(width or 0) or _VALUES[found.title][0]
    return Column(found, abs(signed), signed > 0)


def _value(column: Column[ListedJob], job: ListedJob) -> str:
    blank = column.field.title in (_OF_THE_JOB if job.batch else _OF_THE_STEP)
    return "" if blank else printable(str(column.field.value(job)))


def _cell(column: Column[ListedJob], text: str) -> str:
    return fit(text if len(text) <= column.width else f"{text[: column.width - 1]}+", column.width, column.right) + " "


def sacctmgr(argv: list[str]) -> int:
    """Tools ask which accounts a user may name, and take an empty list as leave to try any."""
    _, given = _ACCOUNTS.read(argv)
    if (
        given[:1] not in (["list"], ["show"])
        or not given[1:]
        or not given[1].lower().startswith(("user", "assoc", "acc"))
    ):
        raise Invalid("only 'list user', 'list associations' and 'list accounts' are supported; see 'hasched config'")
    return 0


def sshare(argv: list[str]) -> int:
    _SHARES.read_alone(argv)
    return 0


_PLAIN = [Option("-n --noheader -p --parsable -P --parsable2", "accepted: the list is always empty")]
_ACCOUNTS = CommandLine(
    "sacctmgr [OPTIONS] list (user | associations | accounts) ...",
    "sacctmgr -n list user $USER",
    [*_PLAIN, Option("-s --associations", "accepted")],
    mixed=True,
)
_SHARES = CommandLine(
    "sshare [OPTIONS]",
    "sshare -U --noheader",
    [
        *_PLAIN,
        Option("-U --Users -a --all", "accepted"),
        Option("-o --format -u --users -A --accounts LIST", "accepted"),
    ],
)
