"""A job's steps as rows of Slurm's listings. Each is the job's own row, with the step's facts in place of the job's."""

from __future__ import annotations

import copy
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from hasched.client import routes
from hasched.client.errors import NotFound
from hasched.client.jobs import LIVE
from hasched.client.transport import Transport
from hasched.compat import words
from hasched.compat.columns import Field, moment, size, span
from hasched.compat.line import JOB_WORD, job_refs, warn
from hasched.compat.listing import ListedJob
from hasched.compat.reports import Fields
from hasched.model.errors import Invalid
from hasched.options.table import host_list

if TYPE_CHECKING:
    from hasched.client.answers import JobState, JobSteps, StepRecord, StepUsage

JOBS_AT_ONCE = 100
_STATES: dict[str, JobState] = {"done": "done", "cancelled": "cancelled", "timeout": "timeout"}

StepRef = tuple[int | str, str]
"""A job, and a step's number, `batch`, or nothing for the whole job."""


def step_refs(text: str) -> list[StepRef]:
    """From `42`, `42.0`, `42_7.batch` and their like, apart by commas or spaces."""
    refs: list[StepRef] = []
    for word in re.findall(JOB_WORD, text):
        job, dot, step = word.partition(".")
        if dot and not re.fullmatch("[0-9]{1,9}|batch|extern|interactive", step):
            raise Invalid(f"{word!r} is not a step; write it like 42.0 or 42.batch")
        refs += ((each, str(int(step)) if step.isdecimal() else step) for each in job_refs(job))
    return refs


def is_named(job: ListedJob, refs: Iterable[StepRef]) -> bool:
    """A whole job or array stands for all its steps."""
    row = job.row
    return any(
        str(id_) in map(str, (row["id"], row["label"], row["parent"])) and step in ("", job.step) for id_, step in refs
    )


def load_steps(program: str, transport: Transport, jobs: Sequence[ListedJob], *, usage: bool = False) -> None:
    """Gives each job its `history`, if it may have steps. With `usage`, running jobs are measured now."""
    wanted = {job.row["id"]: job for job in jobs if job.row["state"] in LIVE or job.row.get("step_count")}
    ids, at_once = list(wanted), 1 if usage else JOBS_AT_ONCE
    for start in range(0, len(ids), at_once):
        try:
            found = routes.STEPS.call(transport, query={"ids": ids[start : start + at_once], "usage": usage})["jobs"]
        except NotFound:
            return  # An older controller knows no steps.
        for each in found:
            wanted[each["job"]].history = each
            if not each["answered"]:
                warn(program, [f"the steps of job {each['job']} are not known while its first host is away"])


def note_missing(program: str, jobs: Iterable[ListedJob]) -> None:
    for job in jobs:
        if job.history and (kept := len(job.history["steps"]["records"])) < (count := job.history["steps"]["count"]):
            warn(program, [f"job {words.label(job)} has had {count:,} steps, of which {kept} are on record"])


def steps_of(job: ListedJob) -> Iterator[ListedJob]:
    """The script's first, where the job is no allocation of `srun` or `salloc`."""
    history = job.history
    if job.hosts and not (history and history["interactive"] and history["steps"]["count"]):
        yield _batch(job, history)
    for record in history["steps"]["records"] if history and job.hosts else ():
        yield _numbered(job, record)


def running_steps(jobs: Iterable[ListedJob]) -> list[ListedJob]:
    """In Slurm's order, which has the script last."""
    found = (sorted(steps_of(job), key=lambda step: step.step == "batch") for job in jobs)
    return [step for steps in found for step in steps if step.row["state"] in LIVE]


def _of(job: ListedJob, step: str) -> ListedJob:
    found = copy.copy(job)
    found.step, found.row, found.given = step, job.row.copy(), {}
    return found


def _batch(job: ListedJob, history: JobSteps | None) -> ListedJob:
    step, first = _of(job, "batch"), job.row["allocation"][0]
    row = step.row
    row.update({"allocation": [first], "hosts": 1, "tasks": 1, "cpus": first["cpus"], "mem_mb": first["mem_mb"]})
    row.update({"gpus": len(first["gpus"]), "name": "batch"})
    if history:
        running = (each["used"] for each in history["steps"]["records"] if each["ended"] is None)
        of_steps = history["steps"]["cpu_seconds"] + sum(used["cpu_seconds"] for used in running if used)
        row["cpu_seconds"] = max(history["used"]["cpu_seconds"] - of_steps, 0.0)
        row["peak_mem_mb"] = history["used"]["peak_mem_mb"]
    return step


def _numbered(job: ListedJob, record: StepRecord) -> ListedJob:
    step, ended, used = _of(job, str(record["number"])), record["ended"], record["used"]
    step.record, row = record, step.row
    # A long list is cut off, and then ends in a part of a name.
    named = set(host_list(re.sub(r",?[^,\[\]]*(\[[^\]]*)?\.\.\.$", "", record["hosts"])))
    row["allocation"] = [share for share in row["allocation"] if share["host"] in named] or row["allocation"][:1]
    row["state"] = _STATES.get(record["state"], "failed") if ended is not None else row["state"]
    row["outcome_code"] = "out_of_memory" if record["state"] == "memory" else ""
    row.update({"name": record["name"] or "step", "started": record["started"], "ended": ended, "cancelled_by": ""})
    row.update({"elapsed": max((ended or time.time()) - record["started"], 0), "time_limit": record["time_limit"]})
    row.update({"exit_code": record["exit_code"], "signal": record["signal"] or None, "hosts": record["host_count"]})
    row.update({"tasks": record["tasks"], "cpus": record["cpus"], "mem_mb": record["mem_mb"], "gpus": record["gpus"]})
    row.update(
        {"cpu_seconds": used["cpu_seconds"] if used else 0.0, "peak_mem_mb": used["peak_kb"] >> 10 if used else 0}
    )
    return step


def label(step: ListedJob) -> str:
    return f"{words.label(step)}.{step.step}"


def node_list(job: ListedJob) -> str:
    return job.record["hosts"] if job.record else words.node_list(job)


def used_by(job: ListedJob) -> StepUsage | None:
    """Of the script, what is known of its job."""
    if job.step != "batch":
        return job.record["used"] if job.record else None
    if not (job.row["ended"] or job.history):
        return None
    cpu, peak, host = job.row["cpu_seconds"], job.row["peak_mem_mb"] << 10, job.hosts[0]
    gpus = job.history["used"] if job.history else None
    return {
        "cpu_seconds": cpu,
        "least_cpu_seconds": cpu,
        "least_cpu_rank": 0,
        "least_cpu_host": host,
        "peak_kb": peak,
        "peak_rank": 0,
        "peak_host": host,
        "summed_peaks_kb": peak,
        "read_bytes": 0,
        "written_bytes": 0,
        "most_read_bytes": 0,
        "most_written_bytes": 0,
        "gpu_percent": gpus["gpu_percent"] if gpus else None,
        "gpu_mem_mb": gpus["gpu_mem_mb"] if gpus else 0,
    }


def _kilobytes(job: ListedJob, amount: float) -> str:
    return size(amount / 1024, job.units.strip("-") or "K")


def _disk(job: ListedJob, used: StepUsage, *, written: bool, average: bool) -> str:
    if job.record:
        total, most = (
            (used["written_bytes"], used["most_written_bytes"])
            if written
            else (used["read_bytes"], used["most_read_bytes"])
        )
        return f"{(total / job.row['tasks'] if average else most) / 2**20:.2f}M"
    if not job.row["ended"]:
        return ""
    # Only the job as a whole is measured, and that goes to its script.
    exits = job.detail["attempts"][-1]["exits"]
    amounts = [each.get("written_mb", 0) if written else each.get("read_mb", 0) for each in exits]
    return f"{(sum(amounts) / len(amounts) if average else max(amounts)) * 10**6 / 2**20:.2f}M"


def _resources(job: ListedJob, used: StepUsage, tasks: int) -> str:
    amounts = {"cpu": span(used["cpu_seconds"] / tasks), "mem": _kilobytes(job, used["summed_peaks_kb"] / tasks)}
    if used["gpu_percent"] is not None or used["gpu_mem_mb"]:
        amounts |= {"gres/gpumem": size(used["gpu_mem_mb"], "M"), "gres/gpuutil": f"{used['gpu_percent'] or 0:.0f}"}
    return ",".join(f"{name}={amount}" for name, amount in sorted(amounts.items()))


def _measured(width: int, value: Callable[[ListedJob, StepUsage], object]) -> tuple[int, Callable[[ListedJob], object]]:
    return width, lambda job: value(job, used) if (used := used_by(job)) else ""


USAGE_FIELDS: Fields[ListedJob] = {
    "AveCPU": _measured(10, lambda job, used: span(used["cpu_seconds"] / job.row["tasks"])),
    "AveDiskRead": _measured(14, lambda job, used: _disk(job, used, written=False, average=True)),
    "AveDiskWrite": _measured(14, lambda job, used: _disk(job, used, written=True, average=True)),
    "AveRSS": _measured(10, lambda job, used: _kilobytes(job, used["summed_peaks_kb"] / job.row["tasks"])),
    "MaxDiskRead": _measured(12, lambda job, used: _disk(job, used, written=False, average=False)),
    "MaxDiskWrite": _measured(12, lambda job, used: _disk(job, used, written=True, average=False)),
    "MaxRSS": _measured(10, lambda job, used: _kilobytes(job, used["peak_kb"])),
    "MaxRSSNode": _measured(10, lambda _, used: used["peak_host"]),
    "MaxRSSTask": _measured(10, lambda _, used: used["peak_rank"]),
    "MinCPU": _measured(10, lambda _, used: span(used["least_cpu_seconds"])),
    "MinCPUNode": _measured(10, lambda _, used: used["least_cpu_host"]),
    "MinCPUTask": _measured(10, lambda _, used: used["least_cpu_rank"]),
    "TRESUsageInAve": _measured(14, lambda job, used: _resources(job, used, job.row["tasks"])),
    "TRESUsageInTot": _measured(14, lambda job, used: _resources(job, used, 1)),
}
"""Of `sacct` and `sstat`."""

QUEUE_FORMAT = "%.15i %.8j %.9P %.8u %.9M %N"
QUEUE_FIELDS: dict[str, Field[ListedJob]] = {
    "StepID": Field("i", "STEPID", label),
    "StepName": Field("j", "NAME", words.name),
    "StepState": Field("", "STATE", words.state),
    "NumTasks": Field("A", "TASKS", lambda step: step.row["tasks"]),
    "Nodes": Field("N", "NODELIST", node_list),
    "CPUFreq": Field("", "CPU_FREQ", lambda _: "N/A"),
    "ResvPort": Field("", "RESERVED_PORTS", lambda _: words.NULL),
    "tres-per-step": Field(
        "", "TRES_PER_STEP", lambda step: f"gres:gpu:{step.row['gpus']}" if step.row["gpus"] else "N/A"
    ),
}
"""Of `squeue -s`, on top of those of jobs."""


def described(step: ListedJob) -> list[dict[str, object]]:
    """The lines of `scontrol show step`."""
    row = step.row
    times = {"StartTime": moment(row["started"]), "TimeLimit": span(row["time_limit"] if step.record else None)}
    return [
        {"StepId": label(step), "UserId": words.uid(row["user"]), **times},
        {"State": words.state(step), "Partition": row["queue"], "NodeList": node_list(step)},
        {
            "Nodes": row["hosts"],
            "CPUs": row["cpus"],
            "Tasks": row["tasks"],
            "Name": words.name(step),
            "Network": words.NULL,
        },
        {"TRES": words.resources(step)},
    ]
