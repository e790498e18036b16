"""Output that the worker keeps for `hasched logs`, and what goes when there is too much.

A stream at its own bound loses its middle, so that its start and its end stay. When all streams together pass a bound,
or take the disk's last free space, the user who keeps the most gives way: first with ended streams, the oldest first,
then with the middles of live ones. So nobody loses output to a user who keeps more.

Each user's streams are in a folder of their own. Those directly in the spool's folder are from release 0.1.0, which
recorded no owner, and count as one further user's.
"""

import contextlib
import errno
import hashlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hasched.model.launch import Output
from hasched.model.text import to_bytes
from hasched.worker.keeper.protocol import KeeperSettings
from hasched.worker.keeper.streams.kept import KeptStream, load_streams

SEGMENTS = 8
"""Of a stream at its bound. The first is its start."""
MAX_STREAMS = 100_000
MAX_STEPS = 2000
"""Of one eviction, so that it never holds the loop for long. The next second's goes on."""
DISK_MARGIN = 4 << 20
"""Eviction begins this far above `min_free_disk`, and frees as much again, so that the worker need not pause."""
DISK_CHECK_EVERY = 1 << 20
SPARE_INODES = 200
SPARED = 1 << 20
"""A user who keeps no more than this loses nothing for lack of disk."""
FIRST_HOLD = 3.0
"""A reader that wants every byte has this long to turn up."""
HOLD = 60.0
"""And is waited for this long after each read, which outlasts a failover."""


@dataclass(eq=False, slots=True)
class _Owner:
    folder: Path
    streams: dict[str, KeptStream] = field(default_factory=dict)
    """Those written to longest ago come first."""
    size: int = 0


class Spool:
    """Every change to a stream's files happens within `_counting`, so each owner's size is the sum of its streams'."""

    def __init__(self, folder: Path, settings: KeeperSettings) -> None:
        self.settings = settings
        self.trouble = ""
        """Why output was lost since the keeper last asked."""
        self._folder = folder
        self._owners: dict[Path, _Owner] = {}
        self._streams: dict[str, KeptStream] = {}
        self._total = 0
        self._unchecked = 0
        """Bytes written since the disk was last looked at."""
        self._short_of_disk = False
        folder.mkdir(mode=0o700, exist_ok=True)
        self._device = folder.stat().st_dev
        for place in (folder, *folder.glob("user-*")):
            owner = self._owners[place] = _Owner(place, {stream.name: stream for stream in load_streams(place)})
            self._streams |= owner.streams
            self._count(owner, sum(stream.size for stream in owner.streams.values()))

    @property
    def stream_bound(self) -> int:
        return min(self.settings.output_mb, self.settings.total_output_mb) << 20

    def size(self, name: str) -> int:
        """The offset that follows the stream's last byte."""
        return stream.end if (stream := self._streams.get(name)) else 0

    def append(self, name: str, user: str, offset: int, data: bytes) -> None:
        stream = self._streams.get(name) or self._open(name, user)
        owner = self._owners[stream.folder]
        owner.streams[name] = owner.streams.pop(name, stream)
        stream.written, stream.live = time.time(), True
        if not self._write(owner, stream, offset, data):
            self._evict(DISK_MARGIN, SPARED)
            self._write(owner, stream, offset, data)
        self._keep_to_total()
        self._unchecked += len(data)
        if self._unchecked >= DISK_CHECK_EVERY:
            self._keep_disk_free()

    def close(self, name: str) -> None:
        if stream := self._streams.get(name):
            stream.live = False

    def read(self, name: str, offset: int, limit: int) -> Output:
        return stream.read(offset, limit) if (stream := self._streams.get(name)) else Output()

    def size_on(self, device: int) -> int:
        """What is kept on that disk."""
        return self._total if device == self._device else 0

    def give_up(self, amount: int, spared: float) -> bool:
        """Drops up to `amount` of the output of those who keep more than `spared`. False if there was none."""
        before = self._total
        self._evict(amount, spared)
        return self._total < before

    def expire(self) -> None:
        """Called every second. Does a bounded part of the work."""
        before, steps = time.time() - self.settings.output_retention, MAX_STEPS
        for owner in list(self._owners.values()):
            while steps and owner.streams and next(iter(owner.streams.values())).written < before:
                self._forget_oldest(owner)
                steps -= 1
        self._thin_out(len(self._streams) - MAX_STREAMS)
        self._keep_to_total()
        self._keep_disk_free()

    def _open(self, name: str, user: str) -> KeptStream:
        folder = self._folder / f"user-{hashlib.sha256(to_bytes(user)).hexdigest()[:16]}"
        self._owners.setdefault(folder, _Owner(folder))
        stream = self._streams[name] = KeptStream(folder, name)
        return stream

    def _write(self, owner: _Owner, stream: KeptStream, offset: int, data: bytes) -> bool:
        """False if the disk is full. A lack of room or of descriptors is no trouble: the agent pauses the worker."""
        with self._counting(owner, stream):
            try:
                if not stream.segments:
                    stream.folder.mkdir(mode=0o700, exist_ok=True)
                stream.append(offset, data, self.stream_bound // SEGMENTS)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    return False
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    self.trouble = f"the worker cannot keep its jobs' output: {error.strerror}"
            while (stream.size > self.stream_bound or len(stream.segments) > 2 * SEGMENTS) and stream.drop_middle():
                pass
        return True

    def _keep_to_total(self) -> None:
        """Goes a tenth below the bound, so that the walk over the streams is rare."""
        if self._total > (bound := self.settings.total_output_mb << 20):
            self._evict(self._total - bound * 9 // 10)

    def _keep_disk_free(self) -> None:
        """Where something else has filled the disk, so that no eviction would do, the spool only stops growing."""
        growth, self._unchecked = self._unchecked if self._short_of_disk else 0, 0
        try:
            disk = os.statvfs(self._folder)
        except OSError:
            return
        lacking = (self.settings.min_free_mb << 20) - disk.f_bavail * disk.f_frsize
        self._short_of_disk = bool(disk.f_blocks) and lacking > -DISK_MARGIN
        if self._short_of_disk:
            evictable = sum(owner.size for owner in self._owners.values() if owner.size > SPARED)
            self._evict(lacking + 2 * DISK_MARGIN if lacking <= evictable else growth, SPARED)
        if disk.f_files and len(self._streams) >= SPARE_INODES:
            self._thin_out(SPARE_INODES - disk.f_favail)

    def _evict(self, amount: int, spared: float = 0) -> None:
        goal, steps = self._total - amount, {owner: self._give_way(owner) for owner in self._owners.values()}
        for _ in range(MAX_STEPS):
            owner = max(steps, key=lambda owner: owner.size, default=None)
            if self._total <= goal or owner is None or owner.size <= spared:
                return
            if not next(steps[owner], False):
                del steps[owner]

    def _give_way(self, owner: _Owner) -> Iterator[bool]:
        """Each step frees a little more."""
        live = []
        for stream in owner.streams.values():
            if stream.live:
                live.append(stream)
            elif any(stream.segments.values()):
                while self._trim(owner, stream):
                    yield True
                yield self._empty(owner, stream)
        while any(self._trim(owner, stream) for stream in sorted(live, key=lambda stream: -stream.size)):
            yield True
        for stream in sorted(live, key=lambda stream: -stream.size):
            yield self._empty(owner, stream)

    def _trim(self, owner: _Owner, stream: KeptStream) -> bool:
        with self._counting(owner, stream):
            return stream.drop_middle()

    def _empty(self, owner: _Owner, stream: KeptStream) -> bool:
        with self._counting(owner, stream):
            stream.drop_data()
        return True

    def _thin_out(self, count: int) -> None:
        for _ in range(min(count, MAX_STEPS)):
            self._forget_oldest(max(self._owners.values(), key=lambda owner: len(owner.streams)))

    def _forget_oldest(self, owner: _Owner) -> None:
        stream = owner.streams.pop(next(iter(owner.streams)))
        del self._streams[stream.name]
        with self._counting(owner, stream):
            stream.delete()
        if not owner.streams and owner.folder != self._folder:
            del self._owners[owner.folder]
            with contextlib.suppress(OSError):
                owner.folder.rmdir()

    @contextlib.contextmanager
    def _counting(self, owner: _Owner, stream: KeptStream) -> Iterator[None]:
        before = stream.size
        yield
        self._count(owner, stream.size - before)

    def _count(self, owner: _Owner, change: int) -> None:
        owner.size += change
        self._total += change


class Spooled:
    """The writing end of one stream."""

    def __init__(self, spool: Spool, name: str, user: str) -> None:
        self._spool = spool
        self._name = name
        self._user = user
        self._end = 0
        self.mid_line = False
        self._held_from = 0
        self._held_until = time.monotonic() + FIRST_HOLD

    @property
    def full(self) -> bool:
        """More would soon drop what a reader has asked to have kept."""
        return self._end - self._held_from > self._spool.stream_bound // 2 and time.monotonic() < self._held_until

    def write(self, data: bytes) -> None:
        self._spool.append(self._name, self._user, self._end, data)
        self._end += len(data)
        self.mid_line = not data.endswith(b"\n")

    def add_line(self, line: str) -> None:
        self.write(to_bytes("\n" + line if self.mid_line else line))

    def hold(self, offset: int) -> None:
        self._held_from, self._held_until = offset, time.monotonic() + HOLD

    def close(self) -> None:
        self._spool.close(self._name)


def stream_name(epoch: int, job: int, attempt: int, stream: str) -> str:
    return f"{epoch}.{job}.{attempt}.{stream}"
