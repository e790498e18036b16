"""Where the tasks of one `srun` go within a job's allocation.

Steps that run side by side keep off each other's CPUs and GPUs, or a script that starts one `srun -n1` for each CPU
would pile them all on the first host. The `srun`s of one host agree through locks on the bytes of a file in the job's
folder, a byte for each CPU and GPU, which the kernel frees however an `srun` ends.
"""

import fcntl
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hasched.client.answers import ShareView
from hasched.model.errors import Invalid
from hasched.options.table import Settings

_RETRY_SECONDS = 0.05
_TURN, _COUNT, _FIRST_UNIT = 0, 1, 2


class StepRoom(NamedTuple):
    """What a step may use of one host."""

    host: str
    tasks: int
    """The job's own number there."""
    cpus: int
    gpus: tuple[int, ...]


class StepPart(NamedTuple):
    """What it takes of one."""

    host: str
    tasks: int
    cpus: int
    gpus: tuple[int, ...]


class StepShape(NamedTuple):
    """What it asks for. Zero is unsaid."""

    tasks: int
    hosts: int = 0
    per_host: int = 0
    cpus: int = 1
    """For each task; zero overcommits."""
    gpus_per_task: int = 0
    gpus_per_host: int = 0


def rooms_of(shares: Sequence[ShareView], settings: Settings) -> list[StepRoom]:
    rooms = [
        StepRoom(
            share["host"], share["tasks"], share["cpus"], tuple(dict.fromkeys(gpu["index"] for gpu in share["gpus"]))
        )
        for share in shares
    ]
    named, avoided = settings.get("include_hosts", []), settings.get("exclude_hosts", [])
    if outside := [host for host in named if host not in {room.host for room in rooms}]:
        raise Invalid(f"{outside[0]} is not among the job's hosts")
    return [
        room
        for room in rooms[settings.get("relative", 0) :]
        if room.host not in avoided and (not named or room.host in named)
    ]


def shape_of(rooms: Sequence[StepRoom], settings: Settings, usual_cpus: int) -> StepShape:
    """Without a number of tasks, each host runs as many as the job has there. Raises `Invalid` if it can never fit."""
    hosts, per_host = settings.get("hosts", 0), settings.get("tasks_per_host", 0)
    tasks = settings.get("tasks") or sum(per_host or room.tasks for room in rooms[: hosts or None])
    hosts = min(hosts, tasks)
    per_task, gpus = settings.get("gpus", 0), settings.get("gpus_per_host", 0)
    if (total := settings.get("total_gpus", 0)) and not (per_task or gpus):
        gpus = -(-total // max(hosts or min(tasks, len(rooms)), 1))
    # A step may cut the job's CPUs into more tasks than the job has.
    for cpus in [0] if settings.get("overcommit") else [settings["cpus"]] if "cpus" in settings else [usual_cpus, 1]:
        shape = StepShape(tasks, hosts, per_host, cpus, per_task, 0 if per_task else gpus)
        if lay_out(rooms, shape):
            return shape
    asked = (
        f"{tasks} tasks of {cpus or 1} CPUs"
        + f" on {hosts} hosts" * bool(hosts)
        + " with GPUs" * bool(per_task or gpus)
    )
    has = f"{sum(room.cpus for room in rooms)} CPUs and {sum(len(room.gpus) for room in rooms)} GPUs"
    raise Invalid(f"More processors requested than permitted: {asked}, of {has} on {len(rooms)} hosts")


def lay_out(rooms: Sequence[StepRoom], shape: StepShape) -> list[StepPart]:
    """Over as many hosts as may be used, the first that have room. Empty where it does not fit."""
    most = {room: _capacity(room, shape) for room in rooms}
    usable = [room for room in rooms if most[room]]
    wanted = shape.hosts or min(shape.tasks, len(usable))
    chosen = usable[:wanted]
    if sum(most[room] for room in chosen) < shape.tasks:
        chosen = sorted(sorted(usable, key=lambda room: -most[room])[:wanted], key=usable.index)
    if len(chosen) < wanted or sum(most[room] for room in chosen) < shape.tasks:
        return []
    counts, left = dict.fromkeys(chosen, 0), shape.tasks
    # First up to the job's own numbers, so that a step of all its tasks lies as the job does.
    for bound in ({room: min(most[room], room.tasks) for room in chosen}, most):
        while left and (open_ := [room for room in chosen if counts[room] < bound[room]][:left]):
            counts.update({room: counts[room] + 1 for room in open_})
            left -= len(open_)
    return [
        StepPart(room.host, count, count * shape.cpus, room.gpus[: shape.gpus_per_host or count * shape.gpus_per_task])
        for room, count in counts.items()
    ]


def _capacity(room: StepRoom, shape: StepShape) -> int:
    if len(room.gpus) < shape.gpus_per_host:
        return 0
    by_cpus = room.cpus // shape.cpus if shape.cpus else shape.tasks
    by_gpus = len(room.gpus) // shape.gpus_per_task if shape.gpus_per_task else shape.tasks
    return min(by_cpus, by_gpus, shape.per_host or shape.tasks)


class StepLocks:
    """What this process has taken stays so until it ends. The file's length counts the steps so far."""

    def __init__(self, path: str, shares: Sequence[ShareView]) -> None:
        self._file = os.open(path, os.O_RDWR)
        self._cpus: dict[str, range] = {}
        self._gpus: dict[str, dict[int, int]] = {}
        at = _FIRST_UNIT
        for room in rooms_of(shares, {}):
            self._cpus[room.host] = range(at, at := at + room.cpus)
            self._gpus[room.host] = dict(zip(room.gpus, range(at, at := at + len(room.gpus)), strict=True))

    def next_number(self) -> int:
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _COUNT)
        number = os.fstat(self._file).st_size
        os.ftruncate(self._file, number + 1)
        self._free([_COUNT])
        return number

    def take(self, rooms: Sequence[StepRoom], shape: StepShape, on_wait: Callable[[], None]) -> list[StepPart]:
        """Waits until the step fits. Only the process whose turn it is looks, so the others sleep."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _TURN)
        if not (parts := self._try(rooms, shape)):
            on_wait()
        while not parts:
            time.sleep(_RETRY_SECONDS)
            parts = self._try(rooms, shape)
        self._free([_TURN])
        return parts

    def _try(self, rooms: Sequence[StepRoom], shape: StepShape) -> list[StepPart]:
        """Takes all that is free, and gives back what the step does not need."""
        cpus = {room.host: list(filter(self._lock, self._cpus[room.host])) for room in rooms}
        gpus = {
            room.host: tuple(each for each in room.gpus if self._lock(self._gpus[room.host][each])) for room in rooms
        }
        parts = lay_out([room._replace(cpus=len(cpus[room.host]), gpus=gpus[room.host]) for room in rooms], shape)
        taken = {part.host: part for part in parts}
        for room in rooms:
            part = taken.get(room.host, StepPart(room.host, 0, 0, ()))
            self._free(cpus[room.host][part.cpus :])
            self._free([self._gpus[room.host][each] for each in gpus[room.host] if each not in part.gpus])
        return parts

    def _lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _free(self, units: Sequence[int]) -> None:
        for byte in units:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
