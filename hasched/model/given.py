"""A job's Slurm options as they were given, which Slurm repeats in the job's variables and in its listings.

A spec holds amounts, and no longer tells `--mem-per-cpu` from `--mem`. So `JobSpec.as_given` keeps such options by
their long names. Nothing is placed or limited by them. Standard library only.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hasched.model.jobs import Job, Share

MAX_LENGTH = 4096
WRAP_LENGTH = 1000
SOFT_FIELDS = ("as_given", "no_time_limit", "unmet_is_cancel", "on_lost_fallback")
"""`sbatch` must work during an upgrade, so these are left out for a cluster that cannot record them yet."""

COMMANDS_VARIABLE = "HASCHED_COMMANDS"
"""In a job's environment: the folder of the command that submitted it."""
PROFILE_VARIABLE = "HASCHED_LOGIN_PROFILE"
"""The job wants the variables of a login. The value names those of its own that the login's may replace."""

_MEMORY, _GPUS = ("mem_mb", "mem_per_host_mb"), ("gpus", "gpus_per_host")
_TASKS = ("tasks", "hosts", "tasks_per_host")
_DESCRIBES = {
    **dict.fromkeys(("mem-per-cpu", "mem-per-gpu"), _MEMORY),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task", "gres", "ntasks-per-gpu"), _GPUS),
    **dict.fromkeys(("cpus-per-gpu", "mincpus"), ("cpus",)),
    **dict.fromkeys(("ntasks", "nodes", "ntasks-per-node"), _TASKS),
    **dict.fromkeys(("constraint", "licenses", "tmp"), ("requests",)),
    "nice": ("priority",),
    "dependency": ("after",),
}
_REPEATED = {
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "dependency": "SLURM_JOB_DEPENDENCY",
    "distribution": "SLURM_DISTRIBUTION",
    "gpu-bind": "SLURM_GPU_BIND",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem-per-gpu": "SLURM_MEM_PER_GPU",
    "ntasks-per-core": "SLURM_NTASKS_PER_CORE",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "ntasks-per-socket": "SLURM_NTASKS_PER_SOCKET",
    "overcommit": "SLURM_OVERCOMMIT",
    "threads-per-core": "SLURM_THREADS_PER_CORE",
}
VARIABLES = frozenset(
    {*_REPEATED.values(), "SLURM_DIST_PLANESIZE", "SLURM_JOB_RESERVATION"}
    | {"SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_TASK", "SLURM_MEM_PER_NODE"}
)
"""Those that a job has only where it asked for the thing."""


def options(as_given: Iterable[str]) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in as_given)


def wrapped(line: str) -> dict[str, str]:
    """What is kept of `--wrap`. The job's script has all of it, but the history keeps no scripts."""
    return {"wrap": line if len(line) <= WRAP_LENGTH else line[:WRAP_LENGTH] + "..."}


def for_others(as_given: Iterable[str]) -> tuple[str, ...]:
    """A command line may hold secrets."""
    return tuple(item for item in as_given if not item.startswith("wrap="))


def still_true(as_given: Iterable[str], changed: Collection[str]) -> list[str]:
    """After an update of these fields of the spec."""
    return [item for item in as_given if not any(name in changed for name in _DESCRIBES.get(item.split("=")[0], ()))]


def variables(job: Job, shares: Iterable[Share], own: Share) -> dict[str, str]:
    """For the host that has `own`."""
    spec, given = job.spec, options(job.spec.as_given)
    found: dict[str, object] = {_REPEATED[name]: value for name, value in given.items() if name in _REPEATED}
    if spec.tasks or spec.tasks_per_host or spec.max_tasks or "ntasks" in given:
        found["SLURM_NTASKS"] = found["SLURM_NPROCS"] = given.get("ntasks") or sum(each.tasks for each in shares)
    if spec.tasks_per_host and given.keys().isdisjoint(("ntasks-per-node", "gpus-per-task")):
        found["SLURM_NTASKS_PER_NODE"] = spec.tasks_per_host
    if spec.cpus and "cpus" not in job.defaults and given.keys().isdisjoint(("cpus-per-gpu", "mincpus")):
        found["SLURM_CPUS_PER_TASK"] = spec.cpus
    if own.mem_mb and given.keys().isdisjoint(("mem-per-cpu", "mem-per-gpu")):
        if "mem_mb" in job.defaults and spec.mem_mb:
            found["SLURM_MEM_PER_CPU"] = max(spec.mem_mb // (spec.cpus or 1), 1)
        else:
            found["SLURM_MEM_PER_NODE"] = own.mem_mb
    if given.get("distribution", "").startswith("plane="):
        found["SLURM_DISTRIBUTION"], _, found["SLURM_DIST_PLANESIZE"] = given["distribution"].partition("=")
    if spec.reservation:
        found["SLURM_JOB_RESERVATION"] = spec.reservation
    return {name: str(value) for name, value in found.items()}
