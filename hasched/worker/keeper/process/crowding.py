"""Finds a bound job that competes for its cores while others idle.

The kernel cannot move it, and its competitor may be out of the keeper's sight: a job of a worker in another container,
most likely, which chose the same cores by the same rule. Only the kernel's account of each core shows it.
"""

import random
from collections.abc import Mapping
from typing import NamedTuple

from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.process.cores import Cores

FULL, IDLE = 0.9, 0.25
"""Of a core's time."""
OWN, FOREIGN = 0.02, 0.3
"""In CPUs: what a job must be using, and others of its cores, before it counts as crowded."""


class CoreUse(NamedTuple):
    """In seconds, or as a part of some time."""

    user: float
    """Without the kernel's work, much of which is for the job and would follow it."""
    idle: float


def core_times() -> dict[int, CoreUse]:
    rows = (line.split() for line in procfs.read("/proc/stat").splitlines() if line.startswith(b"cpu"))
    return {
        int(name[3:]): CoreUse((int(user) + int(nice)) / procfs.TICKS, (int(idle) + int(waiting)) / procfs.TICKS)
        for name, user, nice, _, idle, waiting, *_ in rows
        if name != b"cpu"
    }


def use_between(before: Mapping[int, CoreUse], after: Mapping[int, CoreUse], seconds: float) -> dict[int, CoreUse]:
    return {
        core: CoreUse((now.user - before[core].user) / seconds, (now.idle - before[core].idle) / seconds)
        for core, now in after.items()
        if core in before
    }


def is_crowded(cores: Cores, own: float, use: Mapping[int, CoreUse]) -> bool:
    """`own` is how many CPUs the job has used."""
    return own >= OWN and sum(use[core].user for core in cores if core in use) - own >= FOREIGN


def roomier(cores: Cores, use: Mapping[int, CoreUse], spare: Mapping[int, bool]) -> Cores:
    """With idle cores in place of the full ones. `spare` says of each core that may be taken whether it is near.

    The competitor's keeper sees the same and may move to the same place, so chance decides whether and where to.
    """
    if random.random() < 0.5:
        return cores
    full = [core for core in cores if core in use and use[core].idle < 1 - FULL]
    idle = [core for core in spare if core in use and use[core].idle > 1 - IDLE]
    random.shuffle(full)
    idle.sort(key=lambda core: (not spare[core], random.random()))
    instead = dict(zip(full, idle, strict=False))
    return tuple(sorted(instead.get(core, core) for core in cores))
