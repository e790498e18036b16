"""Numbered steps: what `srun` asks of a job's allocation, what it is granted, and what each host then runs.

The keeper on the job's first host shares out the allocation, numbers the steps and remembers how they ended. The client
starts the step's *part* on each host that it was granted, and follows it there (see `frames`). The log hears of steps
only once, in the first host's `Exit`. The client names a step by a random id, so every request can be repeated.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from hasched.model.jobs import Amount, Count, Duration, Mounts, Name, Names, Path, Record, StepUsage

MAX_TASKS_PER_HOST = 1024
MAX_HOSTS = 10_000

Number = Annotated[int, Meta(ge=0, le=2**31)]
Status = Annotated[int, Meta(ge=0, le=255)]
Command = Annotated[tuple[str, ...], Meta(max_length=100_000)]
Extent = Annotated[int, Meta(ge=0, le=65_535)]


class StepAsk(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a step needs of its job. Zero is unsaid."""

    name: Name = ""
    tasks: Count = 1
    hosts: Number = 0
    """Without it, as many as have room."""
    tasks_per_host: Number = 0
    """At most."""
    only_hosts: Names = ()
    include_hosts: Names = ()
    counts: Annotated[tuple[Count, ...], Meta(max_length=MAX_HOSTS)] = ()
    """The tasks on each of `only_hosts`, which then are the step's hosts in that order."""
    pack: bool = False
    """Fills each host before it uses the next."""
    cpus: Number = 1
    """For each task. Zero takes none, and runs on all."""
    exact: bool = False
    """Otherwise it takes all the job's CPUs on its hosts."""
    mem_mb: Amount = 0
    """On each host."""
    mem_per_cpu_mb: Amount = 0
    mem_per_gpu_mb: Amount = 0
    gpus_per_task: Number = 0
    gpus_per_host: Number | None = None
    """Without this and `gpus_per_task` it takes all the job's GPUs on its hosts."""
    overlap: bool = False
    """It waits for no other step, and none for it."""
    parent: Number | None = None
    """The step that starts this one, and so cannot end first. What that holds is lent to it."""
    time_limit: Duration | None = None
    """Only shown: the client keeps it."""


class StepShare(Record, frozen=True, omit_defaults=False):
    """What a step holds on one host."""

    host: str
    tasks: int
    cpus: tuple[int, ...] = ()
    """Places among the job's CPUs there, from 0."""
    mem_mb: int = 0
    gpus: tuple[int, ...] = ()
    """Places in the job's `Share.gpus` there."""


class TaskSpec(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    command: Command = ()
    """In place of the step's."""
    variables: dict[str, str | None] = {}
    """Set last of all. Null unsets one."""
    gpus: tuple[Number, ...] = ()
    """The indexes of those that it sees."""
    cores: tuple[Number, ...] = ()
    """By the kernel's numbers, in place of those that `PartSpec.bind` would choose."""
    input: bool = False


class PartSpec(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The tasks of one step on one host."""

    number: Number
    hosts: Annotated[Names, Meta(min_length=1)]
    ranks: tuple[tuple[Number, ...], ...]
    """For each of `hosts`, the ranks of its tasks."""
    command: Annotated[Command, Meta(min_length=1)]
    tasks: Annotated[tuple[TaskSpec, ...], Meta(min_length=1, max_length=MAX_TASKS_PER_HOST)]
    env: dict[str, str] = {}
    """The variables that describe the job and this host are set on top of it, and then `variables`."""
    variables: dict[str, str | None] = {}
    cwd: Path = ""
    """Where the host lacks it, the job's folder is used."""
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    cpus: tuple[Number, ...] = ()
    """As in `StepShare`. Without any it runs on all the job's."""
    cpus_per_task: Count = 1
    bind: Literal["none", "cores", "numa"] = "none"
    """A task runs on all the step's CPUs, on its own, or on all in the NUMA nodes of its own."""
    nearest_gpus: bool = False
    """Of its GPUs, a task sees only those in its NUMA nodes, if there are any."""
    mem_mb: Amount = 0
    """Its tasks are killed if together they use more."""
    stdin: Path = ""
    stdout: Path = ""
    stderr: Path = ""
    """File patterns, as for a job."""
    append: bool = False
    pty: bool = False
    """For the task of rank 0."""
    rows: Extent = 24
    columns: Extent = 80
    prolog: Path = ""
    epilog: Path = ""
    """Programs that run before and after each task, with its variables."""
    mpi: Name = ""
    container: Path = ""
    """With the next three, as for a job. Without it the tasks run in their job's image, if that has one."""
    container_mounts: Mounts = ()
    container_workdir: Path = ""
    container_env: Names = ()

    @property
    def size(self) -> int:
        return sum(map(len, self.ranks))


class StepEnding(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    exit_code: Status = 0
    """The highest of the tasks that exited."""
    signal: Status = 0
    """The highest of those that were killed."""
    cause: Literal["", "timeout", "memory"] = ""
    used: Annotated[tuple[StepUsage, ...], Meta(max_length=MAX_HOSTS)] = ()
    """By each of its hosts."""


class GpuReading(Record, frozen=True):
    """What the driver said of one GPU."""

    index: int
    at: float
    """On the boot-time clock."""
    percent: int | None = None
    """Of the time in which it was busy."""
    mem_mb: int = 0
    processes: dict[int, int] = {}
    """The MiB that each has, by its id."""


def total(parts: Sequence[StepUsage]) -> StepUsage:
    """Of several tasks, or of several hosts."""
    if not parts:
        return StepUsage()
    largest = max(parts, key=lambda each: each.peak_kb)
    busy = [each.gpu_percent for each in parts if each.gpu_percent is not None]
    return replace(
        min(parts, key=lambda each: each.least_cpu_seconds),
        cpu_seconds=round(sum(each.cpu_seconds for each in parts), 3),
        peak_kb=largest.peak_kb,
        peak_rank=largest.peak_rank,
        peak_host=largest.peak_host,
        summed_peaks_kb=min(sum(each.summed_peaks_kb for each in parts), 2**62),
        read_bytes=min(sum(each.read_bytes for each in parts), 2**62),
        written_bytes=min(sum(each.written_bytes for each in parts), 2**62),
        most_read_bytes=max(each.most_read_bytes for each in parts),
        most_written_bytes=max(each.most_written_bytes for each in parts),
        gpu_percent=round(sum(busy) / len(busy), 1) if busy else None,
        gpu_mem_mb=max(each.gpu_mem_mb for each in parts),
    )
