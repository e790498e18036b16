"""Where the tasks of a step go within a job's allocation, and what they take there. No I/O.

As in Slurm, a step that is not `exact` takes all the job's CPUs on its hosts, and one that names no GPUs takes all
those. It gets only as many tasks on a host as the job has CPUs there, unless it takes none.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from hasched.model.jobs import Share
from hasched.model.steps import MAX_TASKS_PER_HOST, StepAsk, StepShare
from hasched.model.units import format_size


class StepRoom(NamedTuple):
    """What is free of the job's share of one host."""

    share: Share
    cpus: tuple[int, ...]
    mem_mb: int
    gpus: tuple[int, ...]

    @classmethod
    def beside(cls, share: Share, taken: Iterable[StepShare] = ()) -> Self:
        cpus, mem_mb, gpus = set(range(share.cpus)), share.mem_mb, set(range(len(share.gpus)))
        for each in taken:
            cpus.difference_update(each.cpus)
            gpus.difference_update(each.gpus)
            mem_mb -= each.mem_mb
        return cls(share, tuple(sorted(cpus)), max(mem_mb, 0), tuple(sorted(gpus)))


def lay_out(rooms: Sequence[StepRoom], ask: StepAsk) -> list[StepShare]:
    """Empty where it does not fit."""
    if ask.counts:
        named = {room.share.host: room for room in rooms}
        if len({*ask.only_hosts} & named.keys()) != len(ask.counts) or len(ask.only_hosts) != len(ask.counts):
            return []
        counts = [(named[host], count) for host, count in zip(ask.only_hosts, ask.counts, strict=True)]
        return [_taken(room, ask, count) for room, count in counts] if all(_fits(*each, ask) for each in counts) else []
    allowed = set(ask.only_hosts)
    usable = [room for room in rooms if (not allowed or room.share.host in allowed) and _fits(room, 1, ask)]
    most = [_capacity(room, ask) for room in usable]
    chosen = _choose(usable, most, ask)
    if not chosen:
        return []
    numbers = _pack(chosen, most, ask.tasks) if ask.pack else _spread(chosen, usable, most, ask.tasks)
    return [_taken(usable[at], ask, numbers[at]) for at in chosen]


def why_never(shares: Sequence[Share], ask: StepAsk) -> str:
    """Why the step would not fit even if it were the job's only one; empty if it would."""
    if lay_out([StepRoom.beside(share) for share in shares], ask):
        return ""
    hosts = {share.host for share in shares}
    if outside := [host for host in (*ask.only_hosts, *ask.include_hosts) if host not in hosts]:
        return f"Requested node configuration is not available: {outside[0]} is not among the job's hosts"
    allowed = set(ask.only_hosts) or hosts
    shares = [share for share in shares if share.host in allowed]
    if ask.hosts > len(shares):
        return f"Requested node configuration is not available: {ask.hosts} hosts, of {len(shares)}"
    if short := [share.mem_mb for share in shares if 0 < share.mem_mb < ask.mem_mb]:
        return f"Memory required by task is not available: {format_size(ask.mem_mb)}, of {format_size(min(short))}"
    gpus = sum(len(share.gpus) for share in shares)
    if ask.gpus_per_task * ask.tasks > gpus or any(len(share.gpus) < (ask.gpus_per_host or 0) for share in shares):
        each = f"{ask.gpus_per_task} for each task" if ask.gpus_per_task else f"{ask.gpus_per_host} on each host"
        return f"Invalid generic resource (gres) specification: the job's {gpus} GPUs do not give {each}"
    if not ask.cpus:
        return f"Too many tasks: at most {ask.tasks_per_host or MAX_TASKS_PER_HOST} on each of {len(shares)} hosts"
    asked = f"{ask.tasks} tasks of {ask.cpus} CPUs" + f" on {ask.hosts} hosts" * bool(ask.hosts)
    has = f"{sum(share.cpus for share in shares)} CPUs on {len(shares)} hosts"
    return f"More processors requested than permitted: {asked}, of {has}"


def _choose(usable: Sequence[StepRoom], most: Sequence[int], ask: StepAsk) -> list[int]:
    """The first hosts that have room, else the roomiest. By their places in `usable`."""
    named = set(ask.include_hosts)
    needed = [at for at, room in enumerate(usable) if room.share.host in named]
    others = [at for at, room in enumerate(usable) if room.share.host not in named]
    wanted = min(ask.hosts or len(usable), ask.tasks)
    if len(needed) < len(named) or not len(needed) <= wanted <= len(usable):
        return []
    for order in (others, sorted(others, key=lambda at: -most[at])):
        chosen = [*needed, *order][:wanted]
        room = sum(most[at] for at in chosen)
        if room >= ask.tasks:
            while ask.pack and not ask.hosts and len(chosen) > len(needed) and room - most[chosen[-1]] >= ask.tasks:
                room -= most[chosen.pop()]
            return sorted(chosen)
    return []


def _spread(chosen: Sequence[int], usable: Sequence[StepRoom], most: Sequence[int], tasks: int) -> dict[int, int]:
    counts = dict.fromkeys(chosen, 0)
    # First up to the job's own numbers, so that a step of all its tasks lies as the job does.
    for bound in ({at: min(most[at], usable[at].share.tasks) for at in chosen}, most):
        open_ = list(chosen)
        while tasks and (open_ := [at for at in open_ if counts[at] < bound[at]][:tasks]):
            counts.update({at: counts[at] + 1 for at in open_})
            tasks -= len(open_)
    return counts


def _pack(chosen: Sequence[int], most: Sequence[int], tasks: int) -> dict[int, int]:
    counts, left = {}, tasks - len(chosen)
    for at in chosen:
        counts[at] = 1 + min(most[at] - 1, left)
        left -= counts[at] - 1
    return counts


def _amounts(share: Share, tasks: int, ask: StepAsk) -> tuple[int, int, int]:
    """The CPUs, MiB and GPUs that so many tasks take."""
    cpus = tasks * ask.cpus if ask.exact or not ask.cpus else max(share.cpus, tasks * ask.cpus)
    gpus = tasks * ask.gpus_per_task or (len(share.gpus) if ask.gpus_per_host is None else ask.gpus_per_host)
    mem_mb = ask.mem_per_cpu_mb * cpus or ask.mem_per_gpu_mb * gpus
    # A job may have more CPUs than it has memory for, as one that takes whole hosts does.
    return cpus, ask.mem_mb or min(mem_mb, share.mem_mb or mem_mb), gpus


def _fits(room: StepRoom, tasks: int, ask: StepAsk) -> bool:
    cpus, mem_mb, gpus = _amounts(room.share, tasks, ask)
    has_memory = mem_mb <= room.mem_mb or not room.share.mem_mb
    return tasks <= MAX_TASKS_PER_HOST and cpus <= len(room.cpus) and gpus <= len(room.gpus) and has_memory


def _capacity(room: StepRoom, ask: StepAsk) -> int:
    most = min(ask.tasks_per_host or ask.tasks, ask.tasks, MAX_TASKS_PER_HOST)
    return bisect_left(range(1, most + 1), True, key=lambda tasks: not _fits(room, tasks, ask))


def _taken(room: StepRoom, ask: StepAsk, tasks: int) -> StepShare:
    cpus, mem_mb, gpus = _amounts(room.share, tasks, ask)
    return StepShare(room.share.host, tasks, room.cpus[:cpus], mem_mb, room.gpus[:gpus])
