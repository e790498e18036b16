"""Reads a trace in the Standard Workload Format: header lines after `;`, then a line of 18 numbers for each job.

The machine is one host, since a trace says nothing of where a job's processors were.
"""

import math
import re
from collections import Counter
from itertools import pairwise

from msgspec.structs import replace

from hasched.model.cluster import Facts, Worker
from hasched.model.config import Config
from hasched.model.defaults import with_defaults
from hasched.model.errors import Invalid
from hasched.model.events import ConfigChanged, SlimJob, WorkerChanged
from hasched.model.jobs import Needs
from hasched.model.levels import LEVEL
from hasched.sim.workload import Arrival, Happening, Workload

FIELDS = 18
HOST = "machine"
MAX_CPUS = 1_000_000
MAX_VALUE = 2**35
NO_ESTIMATE = "no positive estimate"
_NUMBER, _SUBMIT, _RUN, _ALLOCATED, _REQUESTED, _ESTIMATE, _USER, _GROUP = 0, 1, 3, 4, 7, 8, 11, 12
_USED = (_NUMBER, _SUBMIT, _RUN, _ALLOCATED, _REQUESTED, _ESTIMATE, _USER, _GROUP)
_MAX_PROCS = re.compile(r"[;\s]*MaxProcs\s*:\s*([0-9]{1,18})\s*(?:[^0-9,.\s].*)?", re.IGNORECASE)
_LONGEST_ESTIMATE = 10 * 365 * 86400


def looks_like_swf(text: str) -> bool:
    return bool(re.match(r"\s*(;|[0-9]+[ \t,;]+-?[0-9])", text))


def read_swf(
    text: str, name: str, cpus: int | None = None, *, exact_estimates: bool = False, no_limits: bool = False
) -> Workload:
    """With `exact_estimates` a job's time limit is its run time, whatever its user asked for.

    With `no_limits` it has none, and runs for as long as it would have under the one that it asked for.
    """
    jobs: dict[int, Arrival] = {}
    skipped: Counter[str] = Counter()
    needs: dict[int, Needs] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if words := line.partition(";")[0].split():
            try:
                fields = _numbers(words)
                if cause := _unusable(fields, exact_estimates or no_limits):
                    skipped[cause] += 1
                    continue
                arrival = _arrival(fields, needs, exact_estimates or fields[_ESTIMATE] <= 0)
                if no_limits:
                    seconds = min(fields[_RUN], arrival.job.time_limit or math.inf)
                    arrival = replace(arrival, job=replace(arrival.job, time_limit=None), run_time=seconds)
                if jobs.setdefault(arrival.job.id, arrival) is not arrival:
                    raise Invalid(f"job {arrival.job.id} appears twice; keep one line for each job")
            except Invalid as error:
                raise Invalid(f"{name}, line {number}: {error}") from None
        elif cpus is None and (header := _MAX_PROCS.fullmatch(line)):
            cpus = int(header[1])
    if not jobs and not skipped:
        raise Invalid(f"{name} holds no jobs")
    start = min((arrival.time for arrival in jobs.values()), default=0.0)
    machine: list[Happening] = [
        ConfigChanged(start, 1, with_defaults(Config(), ())),
        WorkerChanged(start, _machine(cpus, name)),
    ]
    arrivals, names = _in_order(list(jobs.values()))
    return Workload([*machine, *arrivals], names, skipped)


def _in_order(arrivals: list[Arrival]) -> tuple[list[Arrival], dict[int, str]]:
    """The core takes a lower id for an earlier job. Where the trace's numbers break that, they become names."""
    arrivals.sort(key=lambda arrival: (arrival.time, arrival.job.id))
    if all(first.job.id < second.job.id for first, second in pairwise(arrivals)) and all(
        a.job.id for a in arrivals[:1]
    ):
        return arrivals, {}
    numbered = list(enumerate(arrivals, start=1))
    names = {job_id: f"#{arrival.job.id}" for job_id, arrival in numbered}
    return [replace(arrival, job=replace(arrival.job, id=job_id)) for job_id, arrival in numbered], names


def _machine(cpus: int | None, name: str) -> Worker:
    if not cpus:
        raise Invalid(f"{name} has no '; MaxProcs: N' header; give the machine's size with --cpus N")
    if cpus > MAX_CPUS:
        raise Invalid(f"a machine of {cpus:,} CPUs is too large; the most is {MAX_CPUS:,}")
    return Worker(HOST, Facts(cpus=cpus, mem_mb=2**40, level=LEVEL))


def _numbers(words: list[str]) -> list[float]:
    if len(words) != FIELDS:
        raise Invalid(f"expected {FIELDS} numbers with blanks between them, and found {len(words)}")
    fields = []
    for position, word in enumerate(words):
        try:
            value = float(word)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or (position in _USED and abs(value) > MAX_VALUE):
            raise Invalid(f"field {position + 1} is {word[:40]!r}, which is not a usable number")
        fields.append(value)
    for position in (_NUMBER, _ALLOCATED, _REQUESTED):
        if not fields[position].is_integer():
            raise Invalid(f"field {position + 1} is {words[position]!r}, which is not a whole number")
    return fields


def _width(fields: list[float]) -> int:
    return int(fields[_REQUESTED] if fields[_REQUESTED] > 0 else fields[_ALLOCATED])


def _unusable(fields: list[float], exact_estimates: bool) -> str:
    if _width(fields) <= 0:
        return "no positive width"
    if fields[_RUN] <= 0:
        return "no positive run time"
    if fields[_ESTIMATE] <= 0 and not exact_estimates:
        return NO_ESTIMATE
    return "no submit time" if fields[_SUBMIT] < 0 else ""


def _arrival(fields: list[float], needs: dict[int, Needs], exact_estimates: bool) -> Arrival:
    width = _width(fields)
    if fields[_NUMBER] < 0 or width > MAX_CPUS:
        raise Invalid(f"a job's number must be 0 or more, and its width at most {MAX_CPUS:,}")
    if width not in needs:
        needs[width] = Needs(cpus=width)
    job = SlimJob(
        id=int(fields[_NUMBER]),
        user=f"u{fields[_USER]:.0f}" if fields[_USER] >= 0 else "unknown",
        queue="",
        submitted=fields[_SUBMIT],
        needs=needs[width],
        project=f"g{fields[_GROUP]:.0f}" if fields[_GROUP] >= 0 else "",
        time_limit=min(fields[_RUN if exact_estimates else _ESTIMATE], _LONGEST_ESTIMATE),
    )
    return Arrival(job.submitted, job, fields[_RUN])
