"""Ends the attempt whose `TMPDIR` has filled its disk, since the worker can start nobody's job until there is room.

Nothing is done before the disk is full, when that attempt's own writes already fail. It is to blame only if its folder
holds most of what was free when it started, and no trifle of the disk. A disk that was filled otherwise ends no job.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hasched.model.launch import Key
from hasched.model.units import format_size
from hasched.worker.keeper.attempt import LiveAttempt
from hasched.worker.keeper.launch.tmpdirs import DiskRoom
from hasched.worker.keeper.machine import KeeperMachine, Result
from hasched.worker.keeper.protocol import boot_time
from hasched.worker.waiting import Threads

CHECK_EVERY = 2.0
SEARCH_EVERY = 30.0
"""While the disk stays full with nobody to blame."""
FULL = DiskRoom(1 << 20, 100)
TRIFLE = 0.05
MAX_ENTRIES = 1_000_000
"""Counted in one folder."""


async def end_overflows(machine: KeeperMachine, runs: dict[Key, LiveAttempt], changed: Callable[[], None]) -> None:
    """`changed` is called after inputs to the machine."""
    threads = Threads(1)
    while True:
        await asyncio.sleep(CHECK_EVERY)
        if not (folders := {run: run.files.tmpdir for run in runs.values() if run.files.tmpdir and not run.ending}):
            continue
        try:
            reasons = await threads.run(partial(_search, folders))
        except OSError:
            continue
        for run, reason in reasons.items():
            if reason and not run.ending:
                run.conduct.offence = reason
                machine.kill(run.job.key, Result(), boot_time())
                changed()
        if reasons and not any(reasons.values()):
            await asyncio.sleep(SEARCH_EVERY)


def blame(held: DiskRoom, at_start: DiskRoom, free: DiskRoom, whole: DiskRoom) -> str:
    """Why an attempt that holds this much is ended, if it is."""
    by_size, by_files = (
        total > 0 and left < least and own > max(before / 2, TRIFLE * total)
        for own, before, left, total, least in zip(held, at_start, free, whole, FULL, strict=True)
    )
    if not (by_size or by_files):
        return ""
    amount = format_size(held.size >> 20) if by_size else f"{held.files} files"
    return f"it filled the disk of its TMPDIR, with {amount}"


def _search(folders: dict[LiveAttempt, tuple[Path, DiskRoom]]) -> dict[LiveAttempt, str]:
    """An entry for each attempt whose disk is full."""
    reasons = {}
    for run, (path, at_start) in folders.items():
        with contextlib.suppress(OSError):
            disk = os.statvfs(path.parent)
            free, whole = DiskRoom.free_on(disk), DiskRoom(disk.f_blocks * disk.f_frsize, disk.f_files)
            if any(total and left < least for total, left, least in zip(whole, free, FULL, strict=True)):
                reasons[run] = blame(_held_in(path), at_start, free, whole)
    return reasons


def _held_in(top: Path) -> DiskRoom:
    """At least this much. A user who swaps a folder for a link meanwhile can only get their own job blamed."""
    device, folders, size, files = top.lstat().st_dev, [str(top)], 0, 0
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                status, is_folder = entry.stat(follow_symlinks=False), entry.is_dir(follow_symlinks=False)
                if status.st_dev == device or not is_folder:
                    size += status.st_blocks * 512 // (1 if is_folder else status.st_nlink or 1)
                    files += 1
                    folders += [entry.path] * is_folder
                if files >= MAX_ENTRIES:
                    return DiskRoom(size, files)
    return DiskRoom(size, files)
