"""Reads what `sacct --parsable2` prints: a header, then a line for each job or step.

Each time that a job ran becomes a `PastRun`, so an array gives one for each element and a requeued job one for each
attempt. A job that never started is left out, since nothing says how long it would have run.

sacct does not escape its separator. A line with too many fields is cut in the way that leaves every date, number and
state where the header has one.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import combinations_with_replacement, islice
from typing import NamedTuple

from msgspec import Struct

from hasched.model.errors import Invalid
from hasched.model.units import parse_size

FORMAT = "JobID,User,Account,Partition,QOS,Submit,Eligible,Start,End,Elapsed,Timelimit,ReqTRES,AllocTRES,NodeList,Constraints,State,JobName"  # noqa: E501
MAX_RUNS = 2_000_000
_MAX_CUTS = 500
_AGAIN = f"export it with 'sacct -a -X -D --parsable2 -S START --format {FORMAT}'"
_NO_VALUE = ("", "unknown", "none", "n/a", "invalid", "unlimited", "partition_limit", "(null)", "none assigned")
_TEXT = ("jobname", "constraints", "comment", "admincomment", "systemcomment", "workdir", "submitline", "extra")
_NAMES = ("user", "account", "partition", "qos", "nodelist")
_NONE = "|Unknown|None|INVALID|UNLIMITED|Partition_Limit"
_SHAPES = {
    name: re.compile(pattern)
    for names, pattern in (
        ("jobid jobidraw", r"[0-9]\S*"),
        ("submit eligible start end", rf"[0-9]{{4}}-[0-9T: +-]+|[0-9]{{9,11}}|{_NONE}"),
        ("elapsed timelimit totalcpu usercpu", rf"[0-9:.-]*|{_NONE}"),
        ("elapsedraw timelimitraw uid gid", rf"[0-9]*|{_NONE}"),
        ("ncpus alloccpus reqcpus nnodes allocnodes reqnodes reqmem", r"([0-9.]+\S{0,3})?"),
        ("reqtres alloctres", r"(\S+=\S+)?"),
        ("state", r"[A-Z_+]+( by \S+)?"),
    )
    for name in names.split()
}
_NEEDED = (
    ("JobID", "JobIDRaw"),
    ("Submit",),
    ("Start",),
    ("End", "Elapsed", "ElapsedRaw"),
    ("AllocTRES", "ReqTRES", "AllocCPUS", "NCPUS", "ReqCPUS"),
)
_SIZED_BY = "alloctres reqtres alloccpus ncpus reqcpus allocnodes nnodes reqnodes reqmem allocgres reqgres"


class Size(NamedTuple):
    """Totals."""

    cpus: int
    hosts: int
    hosts_asked: bool
    mem_mb: int
    mem_counted: bool
    """Slurm set that memory aside. Where it does not count memory, a job that names none is shown with all of it."""
    gpus: int
    gpu_model: str
    others: tuple[tuple[str, int], ...]
    """By a name such as `gres/fpga` or `license/matlab`."""


class PastRun(Struct, gc=False):
    job: str
    name: str
    user: str
    project: str
    queue: str
    qos: str
    hosts: str
    constraint: str
    size: Size
    time_limit: float | None
    ready: float
    """From when it could have started: after its dependencies, hold and begin time, and its previous run."""
    started: float
    seconds: float
    """Infinite while it is not known."""


@dataclass
class History:
    runs: list[PastRun]
    """In the order in which they became ready."""
    skipped: Counter[str]
    warnings: list[str]


def looks_like_sacct(text: str) -> bool:
    """Also for the forms that `read_sacct` refuses by name."""
    return bool(_header(text) or re.match(r"\s*\w[^\n=#;|]*\|[^\n|]*\||\s*JobID(Raw)? +[A-Z]", text[:4096]))


def _header(text: str) -> tuple[int, str, list[str]] | None:
    """Its line's number, the separator, and the columns. A prompt or a remark may come before it."""
    for number, line in enumerate(text[:65536].split("\n")[:10], start=1):
        line = re.sub(r'[ "]', "", line)
        if found := re.fullmatch(r"[A-Za-z]+([^\w\s#=]{1,8}|\t)[A-Za-z]+(\1[A-Za-z]*)*", line):
            columns = line.lower().split(found[1])
            if not _SHAPES.keys().isdisjoint(columns):
                return number, found[1], columns
    return None


def read_sacct(text: str, name: str) -> History:
    if (header := _header(text)) is None:
        raise Invalid(f"{name} looks like sacct's output, but has no header with | between the columns; {_AGAIN}")
    first, separator, columns = header
    if missing := [names[0] for names in _NEEDED if all(each.lower() not in columns for each in names)]:
        raise Invalid(f"{name} lacks the columns {', '.join(missing)}; {_AGAIN}")
    runs: dict[tuple[str, str, float], PastRun] = {}
    skipped, warnings, latest, running = Counter[str](), list[str](), 0.0, 0
    for number, line in islice(enumerate(text.split("\n"), start=1), first, None):
        if not line.strip():
            continue
        if (row := _row(_fields(line, separator), columns, separator)) is None:
            cause = "fields that do not match the header"
            warnings += [f"{name}, line {number}, is the first with {cause}"] * (cause not in skipped)
            skipped[cause] += 1
            continue
        job = row.get("jobid") or row.get("jobidraw", "")
        if "." in job or row["submit"].lower() == "submit":
            continue
        try:
            run = _run(job, row)
            latest = max(latest, _moment(row.get("end", "")) or 0.0, _moment(row["submit"]) or 0.0)
        except Invalid as error:
            raise Invalid(f"{name}, line {number}: {error}") from None
        if isinstance(run, str):
            skipped[run] += 1
            continue
        key = row.get("cluster", ""), job, run.started
        running += key not in runs and "end" in row and _moment(row["end"]) is None
        runs[key] = run
        if len(runs) > MAX_RUNS:
            raise Invalid(f"{name} has over {MAX_RUNS:,} jobs; export a shorter period")
    if not runs:
        raise Invalid(f"{name} holds no job that started{''.join(f'; {each}' for each in warnings)}; {_AGAIN}")
    if len(clusters := {key[0] for key in runs}) > 1:
        raise Invalid(f"{name} has jobs of {len(clusters)} clusters; export one at a time, with sacct -M")
    if running:
        warnings.append(f"{running:,} of the jobs had not ended; each runs for as long as it had so far")
    if "eligible" not in columns:
        warnings.append("there is no column Eligible, so time spent held or on dependencies counts as waiting")
    return History(_in_order(list(runs.values()), latest), skipped, warnings)


def _in_order(runs: list[PastRun], latest: float) -> list[PastRun]:
    runs.sort(key=lambda run: run.started)
    latest, ended = max(latest, runs[-1].started), dict[str, float]()
    for run in runs:
        run.seconds = max(1.0, latest - run.started if run.seconds == math.inf else run.seconds)
        run.ready = min(run.started, max(run.ready, ended.get(run.job, 0.0)))
        ended[run.job] = run.started + run.seconds
    return sorted(runs, key=lambda run: (run.ready, [int(part) for part in re.findall("[0-9]{1,18}", run.job)]))


def _fields(line: str, separator: str) -> list[str]:
    """sacct quotes nothing, but a spreadsheet that has saved its output does."""
    if len(separator) == 1 and '"' in line and (separator != "|" or line.startswith('"')):
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter=separator, strict=True))
    return line.split(separator)


def _row(fields: list[str], columns: list[str], separator: str) -> dict[str, str] | None:
    if len(fields) <= len(columns):
        return dict(zip(columns, map(str.strip, fields), strict=True)) if len(fields) == len(columns) else None
    rows = [row for row in _cuts(fields, columns, separator) if all(map(_well_shaped, row.items()))]
    return rows[0] if len({tuple(map(row.get, _NAMES)) for row in rows}) == 1 else None


def _well_shaped(field: tuple[str, str]) -> bool:
    return field[0] not in _SHAPES or bool(_SHAPES[field[0]].fullmatch(field[1]))


def _cuts(fields: list[str], columns: list[str], separator: str) -> Iterator[dict[str, str]]:
    """The ways to give the spare separators to the columns of free text."""
    free, spare = [name for name in _TEXT if name in columns], len(fields) - len(columns)
    for chosen in islice(combinations_with_replacement(free, spare), max(1, _MAX_CUTS * 10 // (spare + 10))):
        rest, extra = iter(fields), Counter(chosen)
        yield {name: separator.join(islice(rest, 1 + extra.pop(name, 0))).strip() for name in columns}


def _run(job: str, row: dict[str, str]) -> PastRun | str:
    """Or the cause for which it is left out."""
    submitted, eligible, started, ended = (_moment(row.get(key, "")) for key in ("submit", "eligible", "start", "end"))
    elapsed = _seconds(row.get("elapsed") or row.get("elapsedraw", ""))
    # A job that is cancelled while it waits gets that moment as its start.
    given_nothing = row.get("nodelist", "").lower() == "none assigned" or (
        not elapsed and started == ended and row.get("state", "").startswith("CANCELLED")
    )
    if started is None or submitted is None or given_nothing or row.get("state") == "PENDING":
        return "no start"
    if (size := _size(*(row.get(key, "") for key in _SIZED_BY.split()))) is None:
        return "no CPUs"
    if elapsed is None:
        elapsed = math.inf if ended is None else ended - started
    limit = _seconds(row["timelimit"], 60) if "timelimit" in row else _seconds(row.get("timelimitraw", ""), 60)
    return PastRun(
        job=job,
        name=row.get("jobname", ""),
        user=row.get("user") or row.get("uid") or "unknown",
        project=row.get("account", ""),
        queue=row.get("partition", "").partition(",")[0],
        qos=row.get("qos", ""),
        hosts=row.get("nodelist", ""),
        constraint=row.get("constraints", ""),
        size=size,
        time_limit=limit if limit and limit <= 3650 * 86400 else None,
        ready=max(submitted, eligible or 0.0),
        started=started,
        seconds=elapsed,
    )


@lru_cache(maxsize=64)
def _moment(text: str) -> float | None:
    if text.lower() in _NO_VALUE:
        return None
    try:
        moment = float(text) if text.isdigit() else datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        moment = -1
    if not 0 <= moment <= 2**35:
        raise Invalid(f"{text[:40]!r} is no time like 2031-05-04T18:00:05; export with SLURM_TIME_FORMAT unset, or %s")
    return moment


def _seconds(text: str, bare: int = 1) -> float | None:
    if text.lower() in _NO_VALUE:
        return None
    found = re.fullmatch(
        r"([0-9]{1,10})|(?:(?:([0-9]{1,5})-)?([0-9]{1,5}):)?([0-9]{1,2}):([0-9]{2})(?:\.[0-9]+)?", text
    )
    if not found:
        raise Invalid(f"{text[:40]!r} is no length of time like 1-12:30:00")
    plain, days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return float(plain * bare + ((days * 24 + hours) * 60 + minutes) * 60 + seconds)


def _count(text: str) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([KMGTP]?)(?:-\S+)?", text or "0")):
        raise Invalid(f"{text[:40]!r} is no count")
    return round(float(found[1]) * (1 << 10 * " KMGTP".index(found[2] or " ")))


def _tres(text: str) -> dict[str, str]:
    pairs = [word.partition("=") for word in text.split(",") if word]
    if not all(value for _, _, value in pairs):
        raise Invalid(f"{text[:60]!r} is no list like cpu=4,mem=8G,node=1")
    return {name.lower(): value for name, _, value in pairs}


def _gpus(tres: dict[str, str]) -> dict[str, int]:
    return {name[9:]: _count(count) for name, count in tres.items() if name == "gres/gpu" or name[:9] == "gres/gpu:"}


@lru_cache(maxsize=65536)
def _size(*texts: str) -> Size | None:
    row = dict(zip(_SIZED_BY.split(), texts, strict=True))
    got, asked = _tres(row["alloctres"]), _tres(row["reqtres"])
    counts = (got.get("cpu", ""), row["alloccpus"], row["ncpus"], asked.get("cpu", ""), row["reqcpus"])
    if not (cpus := next(filter(None, map(_count, counts)), 0)):
        return None
    counts = (got.get("node", ""), row["allocnodes"], row["nnodes"], asked.get("node", ""), row["reqnodes"])
    hosts = min(cpus, next(filter(None, map(_count, counts)), 0))
    memory = parse_size(got.get("mem") or asked.get("mem") or "0")
    if not memory and (found := re.fullmatch(r"([0-9.]+[KMGTP]?)([cn]?)", row["reqmem"])):
        memory = parse_size(found[1]) * {"c": cpus, "n": hosts or 1, "": 1}[found[2]]
    gpus, wanted = _gpus(got) or _gpus(asked), _gpus(asked).keys() - {""}
    total = gpus.get("") or sum(gpus.values())
    # Before Slurm 20.11 these had columns of their own, which count for each host.
    if not total and (old := re.search(r"gpu(?::[\w.-]+)?:([0-9]{1,4})\b", row["reqgres"] or row["allocgres"])):
        total = int(old[1]) * (hosts or 1)
    if cpus > 1_000_000 or total > 1024 * (hosts or 1) or memory > 2**40:
        raise Invalid("the job is larger than any can be: 1,000,000 CPUs, 1,024 GPUs on a host, or 2^40 MiB")
    others = tuple(
        (name, parse_size(count) if count[-1] in "MGTP" else _count(count))
        for name, count in (got or asked).items()
        if re.fullmatch(r"license/.+|gres/(?!gpu)[^:]+", name)
    )
    hosts_asked = _count(asked.get("node") or row["reqnodes"]) != 1
    model = wanted.pop() if len(wanted) == 1 else ""
    return Size(cpus, hosts, hosts_asked, memory, "mem" in got or not got, total, model, others)
