"""A process's environment: the submitter's, less what described a parent job, plus what describes this one. No I/O."""

import functools
import os
from dataclasses import dataclass

import msgspec

from hasched.model import given
from hasched.model.errors import Invalid
from hasched.model.launch import Assignment
from hasched.model.text import to_bytes, to_wire
from hasched.worker.keeper.launch.flavors import (
    FLAVORS,
    LSF,
    SLURM,
    STALE_PREFIXES,
    Table,
    TaskPlace,
    asked_for,
    bounded,
    gpu_indexes,
)
from hasched.worker.keeper.launch.gpus import JobGpus
from hasched.worker.keeper.launch.mpi import LAUNCHER_VARIABLES
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.plan import DEFAULT_PATH
from hasched.worker.keeper.process.procfs import MARKER

Env = dict[bytes, bytes]
PTY_SIZE = b"HASCHED_PTY_SIZE"
"""ROWSxCOLUMNS, from the client of an interactive job to the keeper."""


@dataclass(slots=True)
class HostVariables:
    """What the host adds to every process of one attempt."""

    fixed: dict[str, str]
    defaults: dict[str, str]
    """Set only where the user has not."""
    gpus: JobGpus
    path: str = ""
    """A folder to append to PATH."""
    tmpdir: str = ""


def _task_gpus(task: TaskPlace, gpus: JobGpus) -> str:
    uses, tasks = task.job.share.gpus, task.job.share.tasks
    if not task.ranked or len(uses) % tasks:
        return ""
    each = len(uses) // tasks
    return gpus.names([use.index for use in uses[task.local_rank % tasks * each :][:each]])


OWN: Table = {
    "HASCHED_JOB_ID": lambda task: task.job.job,
    "HASCHED_ATTEMPT": lambda task: task.job.attempt,
    "HASCHED_EPOCH": lambda task: task.job.epoch,
    "HASCHED_CLUSTER": lambda task: task.job.cluster or None,
    "HASCHED_JOB_NAME": lambda task: task.job.name or None,
    "HASCHED_JOB_QUEUE": lambda task: task.job.queue or None,
    "HASCHED_SUBMIT_DIR": lambda task: task.job.cwd or None,
    "HASCHED_ARRAY_ID": lambda task: task.job.element and task.job.element.array,
    "HASCHED_ARRAY_INDEX": lambda task: task.job.element and task.job.element.index,
    "HASCHED_ENTRY": lambda task: task.job.entry or None,
    "HASCHED_HOST": lambda task: task.job.share.host,
    "HASCHED_HOSTS": lambda task: bounded(",".join(peer.host for peer in task.job.peers)),
    "HASCHED_TASKS_PER_HOST": lambda task: bounded(",".join(str(peer.tasks) for peer in task.job.peers)),
    "HASCHED_NHOSTS": lambda task: len(task.job.peers),
    "HASCHED_HOST_RANK": lambda task: task.job.host_rank,
    "HASCHED_NTASKS": lambda task: task.size,
    "HASCHED_RANK": lambda task: task.rank,
    "HASCHED_LOCAL_RANK": lambda task: task.local_rank,
    "HASCHED_LOCAL_NTASKS": lambda task: task.job.share.tasks,
    "HASCHED_CPUS": lambda task: task.job.share.cpus,
    "HASCHED_MEM_MB": lambda task: task.job.share.mem_mb or None,
    "HASCHED_GPUS": lambda task: gpu_indexes(task.job) or None,
    "HASCHED_STEP": lambda task: task.step or None,
}

RANKED: Table = {
    "RANK": lambda task: task.rank,
    "WORLD_SIZE": lambda task: task.size,
    "LOCAL_RANK": lambda task: task.local_rank,
    "LOCAL_WORLD_SIZE": lambda task: task.job.share.tasks,
    "GROUP_RANK": lambda task: task.job.host_rank,
}

_FOR_SRUN = {"SLURM_DISTRIBUTION", "SLURM_DIST_PLANESIZE", "SLURM_GPU_BIND", "SLURM_OVERCOMMIT"}
_OF_A_JOB = {
    *OWN,
    *SLURM,
    *LSF,
    *(given.VARIABLES - _FOR_SRUN),
    "SLURM_GTIDS",
    "SLURM_TASK_PID",
    MARKER,
    "HASCHED_JOB_DIR",
    "HASCHED_WORK_DIR",
    "HASCHED_CONTAINER",
    "HASCHED_HOSTFILE",
    "HASCHED_TMPDIR",
    "HASCHED_TASK_GPUS",
}
_INSIDE_A_JOB = {*RANKED, *_FOR_SRUN, *LAUNCHER_VARIABLES, "MASTER_ADDR", "MASTER_PORT"}
"""Names that users also set themselves, which are stale only where the submitter was a job."""


@functools.lru_cache(maxsize=32)
def submitted(text: str) -> Env:
    """From the stored JSON object. The result is shared, and must not be changed."""
    try:
        values = msgspec.json.decode(text, type=dict[str, str])
    except msgspec.DecodeError as error:
        raise Invalid(f"the job's stored environment cannot be read: {error}") from None
    stale = _OF_A_JOB | _INSIDE_A_JOB if values.keys() & {"HASCHED_JOB_ID", "SLURM_JOB_ID", "LSB_JOBID"} else _OF_A_JOB
    if (parents := values.get("HASCHED_TMPDIR")) and values.get("TMPDIR", "").startswith(parents):
        del values["TMPDIR"]
    return encoded(
        {name: value for name, value in values.items() if not (name in stale or name.startswith(STALE_PREFIXES))}
    )


def encoded(values: dict[str, str]) -> Env:
    # All in one piece, which is several times faster than each alone.
    words = to_bytes("\0".join([*values, *values.values()])).split(b"\0") if values else []
    if len(words) != 2 * len(values):
        name = next(name for name, value in values.items() if "\0" in name + value)
        raise Invalid(f"the variable {name!r} holds a zero byte, which no process can be given")
    return {name: value for name, value in zip(words, words[len(values) :], strict=False) if name and b"=" not in name}


@functools.lru_cache(maxsize=32)
def login(account: Account) -> Env:
    """The result is shared, and must not be changed."""
    values = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name, "SHELL": account.shell}
    values |= {"PATH": DEFAULT_PATH, "LANG": os.environ.get("LANG", "C.UTF-8")}
    return encoded({name: to_wire(value) for name, value in values.items()})


def chosen_tmpdir(base: Env) -> bytes:
    """The submitter's `TMPDIR`, unless it is the usual one, for which the job's private folder stands."""
    named = base.get(b"TMPDIR", b"")
    return named if named.startswith(b"/") and named.rstrip(b"/") != b"/tmp" else b""


def _chose_tmpdir(base: Env, job: Assignment) -> bool:
    """Whether these are the variables of one of the job's own processes, which has set another `TMPDIR`."""
    given = base.get(b"HASCHED_TMPDIR")
    return base.get(b"HASCHED_JOB_ID") == b"%d" % job.job and given is not None and base.get(b"TMPDIR", given) != given


def of_task(base: Env, task: TaskPlace, site: HostVariables) -> Env:
    values = site.fixed | site.gpus.variables(site.gpus.indexes)
    # Slurm names no rendezvous, and scripts choose their own only where none is set.
    unsaid = ("MASTER_ADDR", "MASTER_PORT") if task.job.flavor == "slurm" and not task.ranked else ()
    env = encoded({name: value for name, value in site.defaults.items() if name not in unsaid}) | base
    values["HASCHED_TMPDIR"] = site.tmpdir
    if not _chose_tmpdir(base, task.job):
        values["TMPDIR"] = site.tmpdir
    own = {"HASCHED_TASK_GPUS": lambda task: _task_gpus(task, site.gpus) or None}
    for table in (OWN, own, FLAVORS[task.job.flavor], RANKED if task.ranked else {}):
        for name, rule in table.items():
            if (value := rule(task)) is not None:
                values[name] = str(value)
            elif task.step:
                # A step's base may come from a process on another host.
                env.pop(name.encode(), None)
    if task.job.flavor == "slurm":
        values |= asked_for(task)
    env |= encoded(values)
    env.pop(PTY_SIZE, None)
    path = env.setdefault(b"PATH", DEFAULT_PATH.encode())
    if site.path and (folder := to_bytes(site.path)) not in path.split(b":"):
        env[b"PATH"] = path + b":" + folder
    return env
