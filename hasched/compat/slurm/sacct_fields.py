"""The fields of `sacct`. A job's row has what was asked for, and a step's row what was used."""

import shlex
import time
from collections.abc import Callable

from hasched.client.jobs import ENDED
from hasched.compat import words
from hasched.compat.columns import moment, size, span
from hasched.compat.listing import ListedJob
from hasched.compat.reports import Fields
from hasched.compat.slurm.steps import USAGE_FIELDS, node_list


def state(job: ListedJob) -> str:
    row = job.row
    if job.step and row["state"] in ENDED and row["signal"] and not _is_own_end(job):
        return "CANCELLED"
    by = row.get("cancelled_by")
    return f"CANCELLED by {words.uid(by)}" if by and not job.step else words.recorded_state(job)


def _is_own_end(step: ListedJob) -> bool:
    """Whether it is known why the step was killed. The time limit of the job is not that of its script."""
    return words.recorded_state(step) == "OUT_OF_MEMORY" or (step.record is not None and step.row["state"] == "timeout")


def suspended(job: ListedJob) -> float:
    row = job.row
    if not row["started"] or not (row["ended"] or row["state"] == "suspended"):
        return 0
    return max((row["ended"] or time.time()) - row["started"] - row["elapsed"], 0)


def _cpu_time(job: ListedJob) -> str:
    seconds = job.row["cpu_seconds"]
    return span(seconds) if seconds >= 3600 else f"{span(seconds)[3:]}.{int(seconds % 1 * 1000):03}"


def _waited(job: ListedJob) -> int:
    until = job.row["started"] or job.row["ended"] or time.time()
    return max(int(until - (words.eligible(job) or until)), 0)


def _submit_line(job: ListedJob) -> str:
    if job.row["command"] == ["wrap"]:
        return f"sbatch --wrap {shlex.quote(job.given.get('wrap', '...'))}"
    program = "srun" if job.spec["interactive"] else {"slurm": "sbatch", "lsf": "bsub"}.get(job.spec["flavor"], "")
    return f"{program or 'hasched submit --'} {shlex.join(job.row['command'])}"


def _of_job(width: int, value: Callable[[ListedJob], object]) -> tuple[int, Callable[[ListedJob], object]]:
    return width, lambda job: "" if job.step else value(job)


def _of_step(width: int, value: Callable[[ListedJob], object]) -> tuple[int, Callable[[ListedJob], object]]:
    return width, lambda job: value(job) if job.step else ""


def _tasks(job: ListedJob) -> int:
    return 1 if job.step == "batch" else job.row["tasks"]


FIELDS: Fields[ListedJob] = {
    "Account": (10, lambda job: job.row["project"]),
    "AllocCPUS": (10, words.cpus),
    "AllocNodes": (10, lambda job: job.row["hosts"] if job.hosts else 0),
    "AllocTRES": (10, lambda job: words.resources(job) if job.hosts else ""),
    "Cluster": (10, lambda job: job.cluster),
    "Comment": _of_job(14, lambda job: job.row["comment"]),
    "Constraints": _of_job(19, lambda job: job.given.get("constraint", "")),
    "CPUTime": (10, lambda job: span(int(job.row["elapsed"]) * job.row["cpus"])),
    "CPUTimeRAW": (10, lambda job: int(job.row["elapsed"]) * job.row["cpus"]),
    "DBIndex": (-21, words.raw_id),
    "DerivedExitCode": _of_job(15, words.derived_exit_code),
    "Elapsed": (10, lambda job: span(job.row["elapsed"])),
    "ElapsedRaw": (10, lambda job: int(job.row["elapsed"])),
    "Eligible": (19, lambda job: moment(job.row["started"] if job.step else words.eligible(job))),
    "End": (19, lambda job: moment(job.row["ended"])),
    "ExitCode": (8, words.exit_code),
    "GID": _of_job(6, lambda job: words.group(job.row["user"])[1]),
    "Group": _of_job(9, lambda job: words.group(job.row["user"])[0]),
    "JobID": (-12, lambda job: words.label(job) + (job.step and f".{job.step}")),
    "JobIDRaw": (-12, lambda job: f"{words.raw_id(job)}{job.step and '.'}{job.step}"),
    "JobName": (10, lambda job: "batch" if job.step == "batch" else words.name(job)),
    "NCPUS": (10, words.cpus),
    "NNodes": (8, words.node_count),
    "NodeList": (15, lambda job: node_list(job) or "None assigned"),
    "NTasks": _of_step(8, _tasks),
    "Partition": _of_job(10, lambda job: job.row["queue"]),
    "Priority": _of_job(10, words.priority),
    "QOS": _of_job(10, words.qos),
    "Reason": _of_job(22, words.reason),
    "ReqCPUS": (8, words.cpus),
    "ReqMem": _of_job(10, lambda job: size(job.row["mem_mb"], job.units)),
    "ReqNodes": (8, words.node_count),
    "ReqTRES": _of_job(10, words.resources),
    "Reservation": _of_job(20, lambda job: job.spec["reservation"]),
    "Reserved": _of_job(10, lambda job: span(_waited(job))),
    "ResvCPU": _of_job(10, lambda job: span(_waited(job) * job.row["cpus"])),
    "ResvCPURAW": _of_job(10, lambda job: _waited(job) * job.row["cpus"]),
    "Start": (19, lambda job: moment(job.row["started"], "None" if job.row["ended"] else "Unknown")),
    "State": (10, state),
    "Submit": (19, lambda job: moment(job.row["started" if job.step else "submitted"])),
    "SubmitLine": _of_job(20, _submit_line),
    "Suspended": (10, lambda job: span(suspended(job))),
    "Timelimit": _of_job(10, lambda job: span(job.row["time_limit"])),
    "TimelimitRaw": _of_job(10, lambda job: words.minutes(job) or "UNLIMITED"),
    "TotalCPU": (10, _cpu_time),
    "UID": _of_job(6, lambda job: words.uid(job.row["user"])),
    "User": _of_job(9, lambda job: job.row["user"]),
    "WorkDir": _of_job(20, lambda job: job.row["cwd"]),
}
_WITHOUT_COUNTERPART = """
AdminComment:15 AssocID:7 BlockID:16 Container:19 Flags:19 Layout:9 McsLabel:12 QOSRAW:6 ReqCPUFreq:10 ReqCPUFreqGov:13
ReqCPUFreqMax:13 ReqCPUFreqMin:13 ReservationId:8 SystemComment:15 WCKey:10 WCKeyID:10
"""
_NOT_MEASURED = """
AveCPUFreq:10 AvePages:10 AveVMSize:10 ConsumedEnergy:14 ConsumedEnergyRaw:17 MaxDiskReadNode:15 MaxDiskReadTask:15
MaxDiskWriteNode:16 MaxDiskWriteTask:16 MaxPages:8 MaxPagesNode:12 MaxPagesTask:14 MaxVMSize:10
MaxVMSizeNode:14 MaxVMSizeTask:14 SystemCPU:10 UserCPU:10 TRESUsageInMax:14
TRESUsageInMaxNode:18 TRESUsageInMaxTask:18 TRESUsageInMin:14 TRESUsageInMinNode:18 TRESUsageInMinTask:18
TRESUsageOutAve:15 TRESUsageOutMax:15 TRESUsageOutMaxNode:19 TRESUsageOutMaxTask:19 TRESUsageOutMin:15
TRESUsageOutMinNode:19 TRESUsageOutMinTask:19 TRESUsageOutTot:15
"""
NOT_MEASURED = frozenset(word.partition(":")[0] for word in _NOT_MEASURED.split())
"""These are empty, as on a Slurm that gathers no such figures."""
FIELDS |= USAGE_FIELDS
FIELDS |= {
    name: (int(width), lambda _: "")
    for name, _, width in (word.partition(":") for word in (_WITHOUT_COUNTERPART + _NOT_MEASURED).split())
}
FIELDS = dict(sorted(FIELDS.items(), key=lambda item: item[0].lower()))
