"""Keeps attempts from filling the disk of their `TMPDIR`s or scratch folders, on which all the others write too.

Disk space is borrowed, like memory. An attempt may use what is free. When the disk is about to be full, the one that
holds most for each of its CPUs is ended. Kept output goes first, if one user keeps more of that. The less is free, the
more often the disk is looked at, so that this happens before anybody's write fails.

A disk that something else has filled ends no job: the attempts must hold most of what was free when that one started.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple, TypeVar

from hasched.model.launch import Key
from hasched.model.units import format_size
from hasched.worker.keeper.attempt import LiveAttempt
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.launch.jobfiles import Place
from hasched.worker.keeper.launch.trees import DiskRoom, held_in
from hasched.worker.keeper.machine import KeeperMachine, Result
from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.protocol import boot_time
from hasched.worker.waiting import Condition, Threads

K = TypeVar("K")

SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
FASTEST = DiskRoom(4 << 30, 200_000)
"""What jobs can take in a second."""
MARGIN = DiskRoom(256 << 20, 20_000)
"""On top of `min_free_disk`. No job is ended while more is free, nor while the jobs together hold less."""
SMALL_DISK_PART = 0.1
"""On a disk where the jobs have little room, the margin is this part of it."""
SEARCH_EVERY = 30.0
"""While the disk stays nearly full with nobody to blame, unless it gets fuller."""


class Holding(NamedTuple):
    held: DiskRoom
    free_at_start: DiskRoom
    cpus: int


class Overflow:
    def __init__(
        self,
        host: KeeperHost,
        machine: KeeperMachine,
        runs: dict[Key, LiveAttempt],
        condition: Condition,
        changed: Callable[[], None],
    ) -> None:
        """`condition` is notified when an attempt comes or goes. `changed` is called after inputs to the machine."""
        self._host = host
        self._machine = machine
        self._runs = runs
        self._condition = condition
        self._changed = changed
        self._threads = Threads(1)
        self._searched: dict[int, tuple[float, DiskRoom]] = {}
        """By device: when nobody was to blame, and what was free then."""

    async def run(self) -> None:
        pause = SHORTEST_PAUSE
        while True:
            await self._condition.until(lambda: self._runs)
            await asyncio.sleep(pause)
            disks: dict[int, list[tuple[LiveAttempt, Place]]] = {}
            for run in self._runs.values():
                for place in () if run.ending else run.files.places:
                    disks.setdefault(place.device, []).append((run, place))
            pause = LONGEST_PAUSE if disks else min(2 * pause, LONGEST_PAUSE / 4)
            for device, places in disks.items():
                with contextlib.suppress(OSError):
                    pause = min(pause, await self._mind(device, places))

    async def _mind(self, device: int, places: list[tuple[LiveAttempt, Place]]) -> float:
        """Returns how long the disk can be left alone."""
        disk = await self._threads.run(partial(os.statvfs, os.path.dirname(places[0][1].path)))
        free, whole = DiskRoom.free_on(disk), DiskRoom.whole_of(disk)
        margin = DiskRoom(MARGIN.size + (self._host.settings.min_free_mb << 20), MARGIN.files)
        lasts = min(
            (left - min(least, SMALL_DISK_PART * total)) / rate if total else inf
            for left, least, total, rate in zip(free, margin, whole, FASTEST, strict=True)
        )
        if lasts > 0:
            return max(lasts, SHORTEST_PAUSE)
        at, before = self._searched.get(device, (-inf, free))
        if boot_time() > at + SEARCH_EVERY or any(now < 0.8 * then for now, then in zip(free, before, strict=True)):
            asked = [(run, place, run.tree.members()) for run, place in places]
            holdings = await self._threads.run(partial(_holdings, asked))
            self._searched[device] = boot_time(), free
            kept = self._host.spool.size_on(device)
            if found := blame(holdings, kept, free, whole, margin):
                del self._searched[device]
                await self._make_room(*found, holdings[found[0]].held.size if kept and free.size < margin.size else inf)
        return SHORTEST_PAUSE

    async def _make_room(self, run: LiveAttempt, reason: str, held: float) -> None:
        if not (self._host.spool.give_up(MARGIN.size, spared=held) or run.ending):
            run.conduct.offence = reason
            self._machine.kill(run.job.key, Result(), boot_time())
            self._changed()
            # Its files go with it, and nobody else is blamed for them meanwhile.
            await self._condition.within(SEARCH_EVERY, lambda: run.job.key not in self._runs)


def blame(
    holdings: Mapping[K, Holding], kept: int, free: DiskRoom, whole: DiskRoom, margin: DiskRoom
) -> tuple[K, str] | None:
    """Who must give way and why, if anybody must. `kept` is the output that the worker keeps on the same disk."""
    for kind, own_total in enumerate(DiskRoom.total(each.held for each in holdings.values())):
        together = own_total + (kept, 0)[kind]
        nearly_full = free[kind] < min(margin[kind], SMALL_DISK_PART * (together + free[kind]))
        if whole[kind] and nearly_full and own_total > min(MARGIN[kind], SMALL_DISK_PART * whole[kind]):
            key = max(holdings, key=lambda key: holdings[key].held[kind] / max(holdings[key].cpus, 1))
            if together > holdings[key].free_at_start[kind] / 2:
                held = holdings[key].held
                amount = f"{held.files} files" if kind else format_size(held.size >> 20)
                return key, f"it filled the disk of its TMPDIR or scratch folder, with {amount}"
    return None


def _holdings(places: list[tuple[LiveAttempt, Place, list[int]]]) -> dict[LiveAttempt, Holding]:
    found: dict[LiveAttempt, Holding] = {}
    for run, place, pids in places:
        with contextlib.suppress(OSError):
            folder = Path(place.path)
            parts = [held_in(folder), _deleted_in(folder, pids), *([found[run].held] if run in found else [])]
            found[run] = Holding(DiskRoom.total(parts), place.free_at_start, run.job.share.cpus)
    return found


def _deleted_in(top: Path, pids: list[int]) -> DiskRoom:
    """Programs often delete a temporary file as soon as they have opened it."""
    sizes, inside = {}, f"{top.resolve()}/"
    for each in (each for pid in pids for each in procfs.open_files(pid)):
        with contextlib.suppress(OSError):
            if os.readlink(each.link).startswith(inside) and not (status := os.stat(each.link)).st_nlink:
                sizes[status.st_ino] = status.st_blocks * 512
    return DiskRoom(sum(sizes.values()), len(sizes))
