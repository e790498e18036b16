"""`bjobs` and `bhist`, which choose their jobs alike and differ in what they tell of each."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from hasched.client.jobs import ENDED, LIVE, STATES, WAITING
from hasched.client.requests import JobsQuery
from hasched.compat.columns import print_lines
from hasched.compat.line import CommandLine, connect, listed
from hasched.compat.listing import ListedJob
from hasched.compat.lsf import account, selecting
from hasched.compat.lsf.fields import ALIASES, FIELDS, FREE_TEXT
from hasched.compat.lsf.selecting import FAILURE, NOT_SELECTING, SELECTING
from hasched.compat.lsf.tables import LAYOUT, WIDE, Table
from hasched.options.table import Option, Settings, amount, field, fixed, refused

CLEAN_PERIOD = 3600
HISTORY_PERIOD = 7 * 86400
"""Seconds for which `bjobs`, and `bhist`, list an ended job that is not named."""

_CHOOSING = [
    *SELECTING,
    listed("-P PROJECT", "jobs of this project", "project"),
    Option("-a", "also those that ended lately", fixed(state=list(STATES)), adds=True),
    Option("-d", "those that ended lately", fixed(state=list(ENDED)), adds=True),
    Option("-p", "waiting jobs", fixed(state=list(WAITING)), adds=True),
    Option("-r", "running jobs", fixed(state=["running"]), adds=True),
    Option("-s", "suspended jobs", fixed(state=["suspended", "held"]), adds=True),
    Option("-l", "a long account of each", fixed(long=True)),
    Option("-UF", "the same, with no line broken", fixed(long=True, wrap=False)),
]
BJOBS_OPTIONS = [*_CHOOSING, *LAYOUT, *NOT_SELECTING, *refused("use 'hasched jobs'", "-A", "-W", "-sum")]
BHIST_OPTIONS = [
    *_CHOOSING,
    Option("-e", "those that ended in `EXIT`", fixed(state=[each for each in ENDED if each != "done"]), adds=True),
    Option("-n N", "with 0, looks through all of the history", field("logs", amount)),
    WIDE,
    *NOT_SELECTING,
    *refused("use 'hasched history'", "-C TIMES", "-D TIMES", "-S TIMES", "-T TIMES", "-t", "-f FILE"),
]
_BJOBS = CommandLine("bjobs [OPTIONS] [ID...]", "bjobs -w -u all", BJOBS_OPTIONS, flavor="lsf", mixed=True)
_BHIST = CommandLine("bhist [OPTIONS] [ID...]", "bhist -l 42", BHIST_OPTIONS, flavor="lsf", mixed=True)

_USUAL = {"jobid": 7, "user": 7, "stat": 5, "queue": 10, "from_host": 11, "exec_host": 11, "job_name": 10}
_JOBS = Table("bjobs", FIELDS, _USUAL | {"submit_time": 0}, ALIASES, FREE_TEXT)
_SPENT = ("pend", "psusp", "run", "ususp", "ssusp", "unkwn", "total")
_SUMMARY = "Summary of time in seconds spent in various states"

Describe = Callable[[Sequence[ListedJob], Settings], list[str]]


def bjobs(argv: list[str]) -> int:
    layer, given = _BJOBS.read(argv)
    return _list(layer.settings, given, CLEAN_PERIOD, _present)


def bhist(argv: list[str]) -> int:
    layer, given = _BHIST.read(argv)
    return _list(layer.settings, given, None if layer.settings.get("logs") == 0 else HISTORY_PERIOD, _past)


def _list(settings: Settings, given: Sequence[str], period: float | None, describe: Describe) -> int:
    ids = selecting.ids_in(given)
    states = settings.get("state") or (STATES if ids else (*WAITING, *LIVE))
    query: JobsQuery = {"state": states, "reasons": "long" in settings or "pend_reason" in settings.get("format", "")}
    if period and not ids and set(states) & set(ENDED):
        query["since"] = time.time() - period
    with connect() as transport:
        # A word that is empty, as from an unset variable, names no job.
        jobs = [] if given and not ids and given != ["0"] else selecting.to_list(transport, settings, ids, query)
        if not jobs and selecting.complain_of_queues(transport, settings):
            return FAILURE
        lines = describe(jobs, settings)
    print_lines(lines if jobs or settings.get("as_json") else [])
    if not (jobs or ids):
        print("No job found" if "state" in settings else "No unfinished job found", file=sys.stderr)
    return selecting.report([f"Job <{each}> is not found" for each in selecting.missing(ids, [j.row for j in jobs])])


def _present(jobs: Sequence[ListedJob], settings: Settings) -> list[str]:
    if "long" not in settings:
        return _JOBS.lines(jobs, settings)
    accounts = [[*account.opening(job), *account.start(job), *account.closing(job)] for job in jobs]
    return list(account.laid_out(accounts, wrap=settings.get("wrap", True)))


def _past(jobs: Sequence[ListedJob], settings: Settings) -> list[str]:
    now = time.time()
    times = {name: partial(lambda name, job: _spent(job, now)[name], name) for name in _SPENT}
    if "long" not in settings:
        usual = {"jobid": 7, "user": 7, "job_name": 9} | dict.fromkeys(_SPENT, 7)
        return [f"{_SUMMARY}:", *Table("bhist", FIELDS | times, usual).lines(jobs, settings)]
    table = Table("bhist", times, dict.fromkeys(_SPENT, 8))
    accounts = [[*_events(job), "", f"{_SUMMARY}:", *(f"  {line}" for line in table.lines([job], {}))] for job in jobs]
    return list(account.laid_out(accounts, wrap=settings.get("wrap", True)))


def _events(job: ListedJob) -> Iterator[str]:
    """Between the first and the last, which have LSF's words, they are in hasched's."""
    yield from account.opening(job)
    notes = job.detail["story"][1 : -1 if job.row["ended"] else None]
    yield from (account.at(note["time"], f"Event <{note['text']}>;") for note in notes)
    yield from account.closing(job)


def _spent(job: ListedJob, now: float) -> dict[str, int]:
    """No record tells when a job was held, so its wait counts as PSUSP while it is, and otherwise as PEND."""
    row = job.row
    end = row["ended"] or now
    if row["attempt"] == 1 and row["started"]:
        runs = [(end - row["started"], row["elapsed"])]
    else:
        attempts = job.detail["attempts"] if row["attempt"] else []
        runs = [((each["ended"] or now) - each["started"], each["elapsed"]) for each in attempts]
    placed, ran = sum(length for length, _ in runs), sum(elapsed for _, elapsed in runs)
    waited = end - row["submitted"] - placed
    parts = {"psusp" if row["state"] == "held" else "pend": waited, "run": ran, "ususp": placed - ran}
    seconds = {name: max(0, round(parts.get(name, 0))) for name in _SPENT}
    return seconds | {"total": sum(seconds.values())}
