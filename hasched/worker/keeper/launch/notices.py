"""The line in a job's error output that says why it was ended or suspended, or never started. No I/O."""

import time
from typing import NamedTuple

from hasched.model.jobs import Stop
from hasched.model.launch import Assignment
from hasched.model.text import printable
from hasched.worker.keeper.launch.patterns import expand
from hasched.worker.keeper.machine import Result


class _Cause(NamedTuple):
    words: str
    slurm: str | None = None
    """What follows the time in Slurm's banner, for which workflow tools search a job's output."""
    local: bool = False
    """The job's other hosts know nothing of it."""


_TIME = "%Y-%m-%dT%H:%M:%S"
_OUTCOMES = {
    "timeout": _Cause("ran out of time", " DUE TO TIME LIMIT"),
    "memory": _Cause("ran out of memory", local=True),
    "launch_failed": _Cause("could not start", local=True),
    "lost": _Cause("was lost", local=True),
}
_OFFENCE = _Cause("failed", local=True)
_STOPS = {
    "cancel": _Cause("was cancelled", ""),
    "preempt": _Cause("was preempted", " DUE TO PREEMPTION"),
    "requeue": _Cause("was requeued", " DUE TO JOB REQUEUE"),
}


def notice(job: Assignment, result: Result, stop: Stop | None, now: time.struct_time) -> str:
    """Empty where the job ended by itself, or another host says the same in the same file."""
    cause = _STOPS.get(stop.then) if stop and result.outcome == "stopped" else _OUTCOMES.get(result.outcome)
    if result.outcome == "exited" and result.exit_code and result.reason:
        cause = _OFFENCE
    if cause is None or not (cause.local or _has_own_error_output(job)):
        return ""
    when, host = time.strftime(_TIME, now), job.share.host
    reason = printable(" ".join(result.reason.splitlines()))
    if job.flavor == "slurm" and cause.slurm is not None:
        return f"hasched: {reason}{reason and ': '}*** JOB {job.job} ON {host} CANCELLED AT {when}{cause.slurm} ***\n"
    return f"hasched: job {job.job} {cause.words} on {host} at {when}{reason and ': '}{reason}\n"


def suspension_notice(job: Assignment, now: time.struct_time) -> str:
    """Never Slurm's banner, which tools take for the job's end."""
    when = time.strftime(_TIME, now)
    line = f"hasched: job {job.job} was preempted on {job.share.host} at {when}: suspended until its CPUs are free\n"
    return line if _has_own_error_output(job) else ""


def _has_own_error_output(job: Assignment) -> bool:
    pattern = job.stderr or job.stdout
    shared = pattern and expand(pattern, job, job.first_rank) == expand(pattern, job, 0, host_rank=0)
    return job.host_rank == 0 or (job.launch == "each" and not shared)
