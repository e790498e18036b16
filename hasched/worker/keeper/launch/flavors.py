"""The variables of Slurm and LSF, for jobs that came through `sbatch` or `bsub`. A value of None leaves one unset."""

from collections.abc import Callable
from typing import NamedTuple

from hasched.model.hostnames import short_counts, short_hosts
from hasched.model.launch import Assignment
from hasched.worker.keeper.launch.patterns import job_name
from hasched.worker.keeper.process.accounts import Account

MAX_LIST = 100_000
"""The kernel takes no variable over 128 kB, so a longer list of hosts is left out."""


class TaskPlace(NamedTuple):
    """One process's place in an attempt."""

    job: Assignment
    account: Account
    rank: int
    local_rank: int
    size: int
    ranked: bool = False
    """It is one of `size` alike tasks, not a script that starts them."""
    step: str = ""


Table = dict[str, Callable[[TaskPlace], object]]


def bounded(text: str) -> str | None:
    return text if len(text) <= MAX_LIST else None


def gpu_indexes(job: Assignment) -> str:
    return ",".join(dict.fromkeys(str(gpu.index) for gpu in job.share.gpus))


def _of_array(name: str) -> Callable[[TaskPlace], object]:
    return lambda task: getattr(task.job.element, name, None)


def _nodes(task: TaskPlace) -> str | None:
    return bounded(short_hosts(peer.host for peer in task.job.peers))


def _tasks_per_node(task: TaskPlace) -> str:
    """A job that named no number of tasks has room for as many as its CPUs can take."""
    job = task.job
    if job.asked is None or task.ranked or task.step:
        return short_counts(peer.tasks for peer in job.peers)
    if "SLURM_OVERCOMMIT" in job.asked and job.asked.get("SLURM_NTASKS", "").isdecimal():
        each, extra = divmod(int(job.asked["SLURM_NTASKS"][:9]), len(job.peers))
        return short_counts(each + (rank < extra) for rank in range(len(job.peers)))
    if "SLURM_NTASKS" in job.asked:
        return short_counts(peer.tasks for peer in job.peers)
    each = job.cpus_per_task if "SLURM_CPUS_PER_TASK" in job.asked else 1
    return short_counts(peer.cpus // each for peer in job.peers)


def asked_for(task: TaskPlace) -> dict[str, str]:
    """Slurm's variables that a job has only where it asked for the thing. A step brings all but its memory."""
    job = task.job
    size = dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(task.size))
    if job.asked is None:
        amounts = {"SLURM_CPUS_PER_TASK": job.cpus_per_task, "SLURM_MEM_PER_NODE": job.share.mem_mb}
        return size | {name: str(amount) for name, amount in amounts.items() if amount}
    if task.step:
        memory = {name: amount for name, amount in job.asked.items() if name.startswith("SLURM_MEM_")}
        return memory | (size if task.ranked else {})
    batch = {"ENVIRONMENT": "BATCH", "HOSTNAME": job.share.host, "SLURM_GTIDS": "0"}
    return job.asked | (size if task.ranked else batch if job.script and not job.interactive else {})


SLURM: Table = {
    "SLURM_JOB_ID": lambda task: task.job.job,
    "SLURM_JOBID": lambda task: task.job.job,
    "SLURM_JOB_NAME": lambda task: job_name(task.job),
    "SLURM_JOB_USER": lambda task: task.job.user,
    "SLURM_JOB_UID": lambda task: task.account.uid,
    "SLURM_JOB_GID": lambda task: task.account.gid,
    "SLURM_JOB_ACCOUNT": lambda task: task.job.project or None,
    "SLURM_JOB_PARTITION": lambda task: task.job.queue,
    "SLURM_JOB_QOS": lambda task: task.job.qos or "normal",
    "SLURM_CLUSTER_NAME": lambda task: task.job.cluster,
    "SLURM_SUBMIT_DIR": lambda task: task.job.cwd or None,
    "SLURM_SUBMIT_HOST": lambda task: task.job.submit_host or None,
    "SLURM_RESTART_COUNT": lambda task: task.job.attempt - 1 or None,
    "SLURM_JOB_NODELIST": _nodes,
    "SLURM_NODELIST": _nodes,
    "SLURM_JOB_NUM_NODES": lambda task: len(task.job.peers),
    "SLURM_NNODES": lambda task: len(task.job.peers),
    "SLURM_TASKS_PER_NODE": _tasks_per_node,
    "SLURM_JOB_CPUS_PER_NODE": lambda task: short_counts(peer.cpus for peer in task.job.peers),
    "SLURM_CPUS_ON_NODE": lambda task: task.job.share.cpus,
    "SLURM_JOB_GPUS": lambda task: gpu_indexes(task.job) or None,
    "SLURM_GPUS_ON_NODE": lambda task: len({gpu.index for gpu in task.job.share.gpus}) or None,
    "SLURMD_NODENAME": lambda task: task.job.share.host,
    "SLURM_NODE_ALIASES": lambda _: "(null)",
    "SLURM_PRIO_PROCESS": lambda _: 0,
    "SLURM_TOPOLOGY_ADDR": lambda task: task.job.share.host,
    "SLURM_TOPOLOGY_ADDR_PATTERN": lambda _: "node",
    "SLURM_NODEID": lambda task: task.job.host_rank,
    "SLURM_PROCID": lambda task: task.rank,
    "SLURM_LOCALID": lambda task: task.local_rank,
    "SLURM_ARRAY_JOB_ID": _of_array("array"),
    "SLURM_ARRAY_TASK_ID": _of_array("index"),
    "SLURM_ARRAY_TASK_COUNT": _of_array("count"),
    "SLURM_ARRAY_TASK_MIN": _of_array("first"),
    "SLURM_ARRAY_TASK_MAX": _of_array("last"),
    "SLURM_ARRAY_TASK_STEP": _of_array("step"),
}

LSF: Table = {
    "LSB_JOBID": lambda task: task.job.element.array if task.job.element else task.job.job,
    "LSB_JOBINDEX": lambda task: task.job.element.index if task.job.element else 0,
    "LSB_JOBINDEX_END": _of_array("last"),
    "LSB_JOBINDEX_STEP": _of_array("step"),
    "LSB_JOBNAME": lambda task: job_name(task.job),
    "LSB_QUEUE": lambda task: task.job.queue,
    "LSB_PROJECT_NAME": lambda task: task.job.project or "default",
    "LSB_SUB_HOST": lambda task: task.job.submit_host or None,
    "LS_SUBCWD": lambda task: task.job.cwd or None,
    "LSB_DJOB_NUMPROC": lambda task: task.job.tasks,
    "LSB_MAX_NUM_PROCESSORS": lambda task: task.job.tasks,
    "LSB_HOSTS": lambda task: bounded(" ".join(peer.host for peer in task.job.peers for _ in range(peer.tasks))),
    "LSB_MCPU_HOSTS": lambda task: bounded(" ".join(f"{peer.host} {peer.tasks}" for peer in task.job.peers)),
    "LSB_RESTART": lambda task: "Y" if task.job.attempt > 1 else None,
}

FLAVORS: dict[str, Table] = {"": {}, "slurm": SLURM, "lsf": LSF}

STALE_PREFIXES = ("SLURM_STEP", "SLURM_SRUN_", "SLURM_CPU_BIND", "SLURM_TOPOLOGY_", "SLURM_MEM_PER_", "LSB_DJOB_")
"""Of further variables that describe a parent job or step."""
