"""The results that ended attempts have left in scratch folders. They are never deleted, so they are bounded instead.

A user whose results take more of the disk than is still free gets no further scratch folder on this host. One user can
so take about half of the room, and each further one half of the rest.
"""

import contextlib
import os
import pwd
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from hasched.model.units import format_size
from hasched.worker.keeper.launch.trees import DiskRoom, held_in

TRIFLE = 0.01
"""Of the disk. Less is never refused."""
WORTH_A_NOTE = DiskRoom(100 << 20, 10_000)
USERS_NAMED = 3


class Leftovers(NamedTuple):
    note: str = ""
    """For `hasched workers`."""
    refusals: dict[int, str] = {}
    """By uid."""


def survey(top: Path, in_use: Collection[str]) -> Leftovers:
    """Blocks."""
    held: dict[int, DiskRoom] = {}
    try:
        disk, entries = os.statvfs(top), list(os.scandir(top))
    except OSError:
        return Leftovers()
    for entry in entries:
        with contextlib.suppress(OSError):
            if entry.name not in in_use and (own := held_in(Path(entry.path))).files:
                uid = entry.stat().st_uid
                held[uid] = DiskRoom.total([held.get(uid, DiskRoom(0, 0)), own])
    return judged(top, held, DiskRoom.free_on(disk), DiskRoom.whole_of(disk))


def judged(top: Path, held: dict[int, DiskRoom], free: DiskRoom, whole: DiskRoom) -> Leftovers:
    refusals = {
        uid: f"the results of {_name(uid)} in {top} take {_amount(own)}, more than is free; fetch and delete them"
        for uid, own in held.items()
        if any(total and mine > max(left, TRIFLE * total) for mine, left, total in zip(own, free, whole, strict=True))
    }
    total = DiskRoom.total(held.values())
    if not (refusals or total.size >= WORTH_A_NOTE.size or total.files >= WORTH_A_NOTE.files):
        return Leftovers()
    largest = sorted(held, key=held.__getitem__, reverse=True)[:USERS_NAMED]
    whose = ", ".join(f"{_name(uid)} {format_size(held[uid].size >> 20)}" for uid in largest)
    return Leftovers(f"results wait to be fetched from {top}: {_amount(total)} ({whose})", refusals)


def _amount(room: DiskRoom) -> str:
    return f"{format_size(room.size >> 20)} in {room.files} file{'s' * (room.files != 1)}"


def _name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
