"""The fields of `squeue`, by their names for `-O` and their letters for `-o`.

What hasched has no counterpart for, such as a burst buffer, shows what Slurm shows for a job that has none.
"""

import math
import time
from collections.abc import Callable

from hasched.client.jobs import WAITING
from hasched.compat import words
from hasched.compat.columns import Field, moment, span
from hasched.compat.listing import ListedJob
from hasched.compat.words import NULL, SLURM_STATES

_TOP_PRIORITY = 2**32 - 1


def _where_or_why(job: ListedJob) -> str:
    return f"({words.reason(job)})" if job.row["state"] in (*WAITING, "failed", "timeout") else words.node_list(job)


def _time_left(job: ListedJob) -> str:
    limit = job.row["time_limit"]
    return span(limit and max(limit - job.row["elapsed"], 0), short=True)


def _waited(job: ListedJob) -> int:
    return int((job.row["started"] or job.row["ended"] or time.time()) - job.row["submitted"])


def _given(letter: str, title: str, option: str, unset: str = NULL, before: str = "") -> Field[ListedJob]:
    return Field(letter, title, lambda job: before + job.given[option] if option in job.given else unset)


def _never(letter: str, title: str, shown: object) -> Field[ListedJob]:
    return Field(letter, title, lambda _: shown)


FIELDS: dict[str, Field[ListedJob]] = {
    "JobArrayID": Field("i", "JOBID", words.label),
    "JobID": Field("A", "JOBID", words.raw_id),
    "ArrayJobID": Field("F", "ARRAY_JOB_ID", lambda job: job.row["parent"] or job.row["id"]),
    "ArrayTaskID": Field("K", "ARRAY_TASK_ID", words.indexes),
    "Name": Field("j", "NAME", words.name),
    "UserName": Field("u", "USER", lambda job: job.row["user"]),
    "UserID": Field("U", "UID", lambda job: words.uid(job.row["user"])),
    "GroupName": Field("g", "GROUP", lambda job: words.group(job.row["user"])[0]),
    "GroupID": Field("G", "GROUP", lambda job: words.group(job.row["user"])[1]),
    "Account": Field("a", "ACCOUNT", lambda job: job.row["project"] or NULL),
    "Partition": Field("P", "PARTITION", lambda job: job.row["queue"]),
    "Cluster": Field("", "CLUSTER", lambda job: job.cluster),
    "QOS": Field("q", "QOS", words.qos),
    "State": Field("T", "STATE", words.state),
    "StateCompact": Field("t", "ST", lambda job: SLURM_STATES[words.state(job)][0]),
    "Reason": Field("r", "REASON", words.reason),
    "ReasonList": Field("R", "NODELIST(REASON)", _where_or_why),
    "Dependency": Field("E", "DEPENDENCY", words.dependency),
    "PriorityLong": Field("Q", "PRIORITY", words.priority),
    "Priority": Field("p", "PRIORITY", lambda job: f"{words.priority(job) / _TOP_PRIORITY:.14f}"),
    "Nice": Field("y", "NICE", words.nice),
    "exit_code": Field("", "EXIT_CODE", words.wait_status),
    "DerivedEC": Field("", "DERIVED_EC", lambda job: words.as_wait_status(words.derived_exit_code(job))),
    "NodeList": Field("N", "NODELIST", words.node_list),
    "BatchHost": Field("B", "EXEC_HOST", lambda job: next(iter(job.hosts), "n/a")),
    "AllocNodes": Field("", "ALLOC_NODES", lambda job: job.row["submit_host"]),
    "ReqNodes": Field("n", "REQ_NODES", lambda job: words.short_hosts(job.spec["include_hosts"])),
    "ExcNodes": Field("x", "EXC_NODES", lambda job: words.short_hosts(job.spec["exclude_hosts"])),
    "NumNodes": Field("D", "NODES", words.node_count),
    "MaxNodes": Field(
        "", "MAX_NODES", lambda job: job.given.get("nodes", "").partition("-")[2] or words.node_count(job)
    ),
    "NumCPUs": Field("C", "CPUS", words.cpus),
    "MaxCPUs": Field("", "MAX_CPUS", words.cpus),
    "MinCpus": Field("c", "MIN_CPUS", words.least_cpus),
    "NumTasks": Field("", "TASKS", words.tasks),
    "cpus-per-task": Field("", "CPUS_PER_TASK", lambda job: job.spec["cpus"] or 1),
    "NTPerNode": _given("", "NTASKS_PER_NODE", "ntasks-per-node", "0"),
    "NTPerCore": _given("", "NTASKS_PER_CORE", "ntasks-per-core", "N/A"),
    "NTPerSocket": _given("", "NTASKS_PER_SOCKET", "ntasks-per-socket", "N/A"),
    "Threads": _given("J", "THREADS_PER_CORE", "threads-per-core", "*"),
    "MinMemory": Field("m", "MIN_MEMORY", words.memory),
    "MinTmpDisk": Field("d", "MIN_TMP_DISK", words.tmp_disk),
    "Feature": _given("f", "FEATURES", "constraint"),
    "Licenses": _given("W", "LICENSES", "licenses"),
    "OverSubscribe": Field("h", "OVER_SUBSCRIBE", words.oversubscribe),
    "tres-per-node": Field("b", "TRES_PER_NODE", words.gres),
    "Gres": Field("", "TRES_PER_NODE", words.gres),
    "tres-per-job": _given("", "TRES_PER_JOB", "gpus", "N/A", "gres:gpu:"),
    "tres-per-task": _given("", "TRES_PER_TASK", "gpus-per-task", "N/A", "gres:gpu:"),
    "cpus-per-tres": _given("", "CPUS_PER_TRES", "cpus-per-gpu", "N/A", "gres:gpu:"),
    "mem-per-tres": _given("", "MEM_PER_TRES", "mem-per-gpu", "N/A", "gres:gpu:"),
    "tres-bind": _given("", "TRES_BIND", "gpu-bind", "N/A", "gpu:"),
    "tres-alloc": Field("", "TRES_ALLOC", words.resources),
    "Reservation": Field("v", "RESERVATION", lambda job: job.spec["reservation"] or NULL),
    "TimeUsed": Field("M", "TIME", lambda job: span(job.row["elapsed"], short=True)),
    "TimeLimit": Field("l", "TIME_LIMIT", lambda job: span(job.row["time_limit"], short=True)),
    "MinTime": Field("", "TIME_MIN", lambda job: span(job.spec.get("estimate") or 0, short=True)),
    "TimeLeft": Field("L", "TIME_LEFT", _time_left),
    "PendingTime": Field("", "PENDING_TIME", _waited),
    "SubmitTime": Field("V", "SUBMIT_TIME", lambda job: moment(job.row["submitted"])),
    "EligibleTime": Field("", "ELIGIBLE_TIME", lambda job: moment(words.eligible(job), "N/A")),
    "AccrueTime": Field("", "ACCRUE_TIME", lambda job: moment(words.eligible(job), "N/A")),
    "StartTime": Field("S", "START_TIME", lambda job: moment(job.start, "N/A")),
    "EndTime": Field("e", "END_TIME", lambda job: moment(words.end(job), "N/A")),
    "Command": Field("o", "COMMAND", words.command),
    "WorkDir": Field("Z", "WORK_DIR", lambda job: job.row["cwd"]),
    "StdIn": Field("", "STDIN", lambda job: words.file(job, "stdin")),
    "StdOut": Field("", "STDOUT", lambda job: words.file(job, "stdout") or NULL),
    "StdErr": Field("", "STDERR", lambda job: words.file(job, "stderr") or NULL),
    "Comment": Field("k", "COMMENT", lambda job: job.row["comment"] or NULL),
    "BatchFlag": Field("", "BATCH_FLAG", lambda job: int(not job.spec["interactive"])),
    "Requeue": Field("", "REQUEUE", words.may_requeue),
    "RestartCnt": Field("", "RESTART_COUNT", words.restarts),
    "Contiguous": _never("O", "CONTIGUOUS", 0),
    "CoreSpec": _never("X", "CORE_SPEC", "N/A"),
    "Cores": _never("I", "CORES_PER_SOCKET", "*"),
    "SchedNodes": _never("Y", "SCHEDNODES", NULL),
    "SCT": _never("z", "S:C:T", "*:*:*"),
    "SelectJobInfo": _never("s", "", ""),
    "Sockets": _never("H", "SOCKETS_PER_NODE", "*"),
    "WCKey": _never("w", "WCKEY", NULL),
}
_WITHOUT_COUNTERPART = {
    NULL: "admin_comment BurstBuffer:BURST_BUFFER BurstBufferState:BURST_BUFFER_STATE ClusterFeature:CLUSTER_FEATURES "
    "Container MCSLabel Network Prefer system_comment",
    "N/A": "Deadline HetJobID:HET_JOB_ID HetJobIDSet:HET_JOB_ID_SET HetJobOffset:HET_JOB_OFFSET "
    "PreemptTime:PREEMPT_TIME LastSchedEval:LAST_SCHED_EVAL ResizeTime:RESIZE_TIME tres-freq:TRES_FREQ "
    "tres-per-socket:TRES_PER_SOCKET",
    "NA": "Origin OriginRaw:ORIGIN_RAW SiblingsActive:ACTIVE_SIBLINGS SiblingsActiveRaw:ACTIVE_SIBLINGS_RAW "
    "SiblingsViable:VIABLE_SIBLINGS SiblingsViableRaw:VIABLE_SIBLINGS_RAW",
    "0": "AllocSID:ALLOC_SID AssocID:ASSOC_ID BoardsPerNode:BOARDS_PER_NODE NTPerBoard:NTASKS_PER_BOARD Reboot "
    "ReqSwitch:REQ_SWITCH SPerBoard:SOCKETS_PER_BOARD",
    "0:00": "DelayBoot:DELAY_BOOT Wait4Switch",
    "NotSet": "Profile",
}
"""By what is shown: each name, and its title where that is more than the name in capitals."""
FIELDS |= {
    name: _never("", title or name.upper(), shown)
    for shown, names in _WITHOUT_COUNTERPART.items()
    for name, _, title in (word.partition(":") for word in names.split())
}

ORDERS: dict[str, Callable[[ListedJob], float]] = {
    "i": lambda job: job.row["id"],
    "K": lambda job: job.index,
    "M": lambda job: job.row["elapsed"],
    "l": lambda job: job.row["time_limit"] or math.inf,
    "L": lambda job: (job.row["time_limit"] or math.inf) - job.row["elapsed"],
    "m": lambda job: job.row["mem_mb"] // words.node_count(job),
    "S": lambda job: job.start or math.inf,
    "e": lambda job: words.end(job) or math.inf,
    "V": lambda job: job.row["submitted"],
}
"""For the letters whose text does not sort as their value does."""
