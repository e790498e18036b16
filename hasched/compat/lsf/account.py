"""The long account of a job that `bjobs -l` and `bhist -l` print.

Scripts search it for words such as `TERM_MEMLIMIT`. Those come from the job's codes, and all that a user wrote stands
between angle brackets or on a line of hasched's own reasons.
"""

import time
from collections.abc import Iterator, Sequence

from hasched.client.jobs import WAITING
from hasched.compat.listing import ListedJob
from hasched.compat.lsf.fields import FIELDS
from hasched.compat.lsf.selecting import reference
from hasched.model.text import printable

_WIDTH, _INDENT = 79, 21
_ABOUT = {
    "Job Name": "job_name",
    "User": "user",
    "Project": "proj_name",
    "Status": "stat",
    "Queue": "queue",
    "Job Priority": "job_priority",
    "Command": "command",
    "Job Description": "job_description",
}
_ASKED = {
    "CWD": "sub_cwd",
    "Input File": "input_file",
    "Output File": "output_file",
    "Error File": "error_file",
    "Requested Resources": "combined_resreq",
    "Dependency Condition": "dependency",
}
_TERMINATIONS = {
    "out_of_memory": "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit",
    "time_limit": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
    "dependency_failed": "TERM_ORPHAN_SYSTEM: orphaned job terminated automatically by LSF",
    "preempted": "TERM_PREEMPT: job killed after preemption",
    "host_lost": "TERM_ZOMBIE: job exited while LSF is not available",
    "lease_expired": "TERM_ZOMBIE: job exited while LSF is not available",
}


def at(seconds: float, text: str) -> str:
    return f"{time.strftime('%a %b %e %H:%M:%S', time.localtime(seconds))}: {text}"


def _bracketed(job: ListedJob, titles: dict[str, str]) -> list[str]:
    return [f"{title} <{value}>" for title, name in titles.items() if (value := FIELDS[name](job))]


def opening(job: ListedJob) -> Iterator[str]:
    row = job.row
    yield ", ".join([f"Job <{reference(row['label'])}>", *_bracketed(job, _ABOUT)])
    tasks = [f"{row['tasks']} Task(s)"] * (row["tasks"] > 1)
    asked = [f"Submitted from host <{row['submit_host']}>", *tasks, *_bracketed(job, _ASKED)]
    yield at(row["submitted"], ", ".join(asked) + ";")
    if minutes := FIELDS["runtimelimit"](job):
        yield from ("", " RUNLIMIT", f" {minutes} min")
    if size := FIELDS["memlimit"](job):
        yield from ("", " MEMLIMIT", f" {size}")


def start(job: ListedJob) -> Iterator[str]:
    row = job.row
    if row["started"]:
        hosts = " ".join(f"<{each}>" for each in str(FIELDS["exec_host"](job)).split(":"))
        slots = f"Allocated {row['cpus']} Slot(s) on Host(s) {hosts}"
        yield at(row["started"], f"Started {row['tasks']} Task(s) on Host(s) {hosts}, {slots};")


def closing(job: ListedJob) -> Iterator[str]:
    row = job.row
    if row["state"] in WAITING:
        yield from ("", " PENDING REASONS:", f" {row['reason'] or 'Not looked at yet'};")
    if (ended := row["ended"]) is None:
        return
    code = f" with exit code {row['exit_code']}" if row["exit_code"] else ""
    used = f" The CPU time used is {row['cpu_seconds']:.1f} seconds." if row["started"] else ""
    yield at(ended, ("Done successfully." if row["state"] == "done" else f"Exited{code}.") + used)
    if termination := _termination(job):
        yield at(ended, f"Completed <exit>; {termination}.")
    if row["reason"]:
        yield at(ended, f"Reason <{row['reason']}>.")
    if peak := FIELDS["max_mem"](job):
        yield from ("", " MEMORY USAGE:", f" MAX MEM: {peak}")


def _termination(job: ListedJob) -> str:
    if (code := job.row.get("outcome_code", "")) != "cancelled":
        return _TERMINATIONS.get(code, "")
    by_owner = job.row.get("cancelled_by") == job.row["user"]
    return "TERM_OWNER: job killed by owner" if by_owner else "TERM_ADMIN: job killed by root or an administrator"


def laid_out(accounts: Sequence[Sequence[str]], *, wrap: bool) -> Iterator[str]:
    """A long line breaks at any character, as LSF's do, so readers join the pieces by taking the indent away."""
    for position, lines in enumerate(accounts):
        yield from ("-" * (_WIDTH - 1), "") if position else ("",)
        for line in map(printable, lines):
            first = _WIDTH if wrap else len(line)
            yield line[:first]
            for offset in range(first, len(line), _WIDTH - _INDENT):
                yield " " * _INDENT + line[offset : offset + _WIDTH - _INDENT]
