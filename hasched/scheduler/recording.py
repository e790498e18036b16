"""The recording's format, and the recorder that writes it within a bound on disk use.

A recording is JSON lines, in segments. A segment opens with a `RecordingHeader`, then a `Checkpoint` or a snapshot
(`Reset`, `Events`, `Synced`), so it replays without the ones before it. `Events` and `RoundMark` lines follow. On disk
each write is a whole gzip member with its own checksum: segments join by concatenation, `zcat` shows them, and a torn
write damages only itself.
"""

import contextlib
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from hasched.model.decisions import Decision
from hasched.scheduler.ingest import Checkpoint
from hasched.scheduler.protocol import Events, Message, Reset, Synced, encode
from hasched.version import __version__

log = logging.getLogger(__name__)

FORMAT = 1
FOLDER = "recordings"
SEGMENT_MARK = b"hasched-recording"
"""The file name in the gzip header of a segment's first member. A reader finds its way past damage by it."""

SEGMENTS = 8
CHECKPOINT_EVERY = 32 << 20
"""Bytes of lines, or four times the size of the last checkpoint where that is more."""
WRITE_EVERY = 1 << 20
RETRY_AFTER = 60.0
KEEP_FREE = 32 << 20
"""The raft log shares the disk, and needs its last megabytes more."""

_SEGMENT_NAME = re.compile(r"\d{10}\.rec")


class RecordingHeader(Message, frozen=True, tag="recording"):
    format: int
    version: str
    controller: str
    time: float
    snapshot: bool = False
    """The file is one checkpoint, saved to be simulated onward."""


class RoundMark(Message, frozen=True, tag="round"):
    time: float
    decisions: tuple[Decision, ...] = ()


Line = RecordingHeader | Reset | Synced | Checkpoint | Events | RoundMark


def opening(controller: str, now: float, snapshot: bool = False) -> bytes:
    """The gzip member that starts a segment."""
    buffer = io.BytesIO()
    with gzip.GzipFile(SEGMENT_MARK.decode(), "wb", fileobj=buffer, mtime=0) as file:
        file.write(encode(RecordingHeader(FORMAT, __version__, controller, now, snapshot)))
    return buffer.getvalue()


def member(lines: bytes) -> bytes:
    return zlib.compress(lines, level=1, wbits=31)


def segments(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in folder.glob("*.rec") if _SEGMENT_NAME.fullmatch(path.name))


class Store(Protocol):
    """Where segments are kept. Both methods raise OSError when there is no room."""

    bound: int

    def begin(self) -> None: ...

    def append(self, data: bytes) -> None: ...


class FolderStore:
    """Numbered files in a folder. The oldest go before a write that would pass the bound."""

    MAX_FILES = 200
    LEAST_USEFUL = 200
    """A smaller segment has no room for more than its opening."""

    def __init__(self, folder: Path, bound: int) -> None:
        self.bound = bound
        self._folder = folder
        self._older: dict[Path, int] = {}
        self._descriptor: int | None = None
        self._size = 0
        self._room = 0

    def begin(self) -> None:
        self.close()
        self._folder.mkdir(mode=0o700, exist_ok=True)
        paths = segments(self._folder)
        if paths and paths[-1].stat().st_size < self.LEAST_USEFUL:
            # Failed tries must not push out the segments that hold something.
            paths.pop().unlink()
        self._older = {path: path.stat().st_size for path in paths}
        number = int(paths[-1].stem) + 1 if paths else 1
        self._descriptor = os.open(self._folder / f"{number:010}.rec", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._size = self._room = 0

    def append(self, data: bytes) -> None:
        assert self._descriptor is not None
        if self._size + len(data) > self._room:
            self._make_room(len(data))
        try:
            if os.write(self._descriptor, data) < len(data):
                raise OSError("the disk is full")
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise
        self._size += len(data)

    def _make_room(self, wanted: int) -> None:
        needed = self._size + wanted
        if needed > self.bound:
            raise OSError("the scheduler's state is too large for recording_mb")
        while needed + sum(self._older.values()) > self.bound or len(self._older) >= self.MAX_FILES:
            oldest = next(iter(self._older))
            oldest.unlink(missing_ok=True)
            del self._older[oldest]
        disk = os.statvfs(self._folder)
        if disk.f_bavail * disk.f_frsize < KEEP_FREE + wanted:
            raise OSError("the disk is nearly full")
        self._room = min(needed + WRITE_EVERY, self.bound - sum(self._older.values()))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class Recorder:
    """Never raises: where the store fails, recording stops, and starts again later from a checkpoint."""

    def __init__(self, store: Store | None, controller: str = "") -> None:
        self.status = "on" if store else "off"
        self._store = store
        self._controller = controller
        self._open = False
        self._now = 0.0
        self._stopped_at = 0.0
        self._failures = 0
        self._unwritten = bytearray()
        self._written = 0
        self._stored = 0
        self._opening_size = (0, 0)

    def begin(self, first: Reset | Checkpoint, now: float) -> None:
        """Starts a segment."""
        if self._store is None:
            return
        self.flush()
        self._now = now
        try:
            self._store.begin()
            self._store.append(opening(self._controller, now))
        except OSError as error:
            self._stop(error)
            return
        self._open = True
        self._written = self._stored = 0
        self.add(encode(first))
        self.mark_start()
        if self._open:
            self.status, self._failures = "on", 0

    def mark_start(self) -> None:
        """Notes that the segment so far is only its starting state, which a checkpoint would not shorten."""
        self.flush()
        self._opening_size = (self._written, self._stored)

    def add(self, line: bytes) -> None:
        if self._open:
            self._unwritten += line
            if len(self._unwritten) >= WRITE_EVERY:
                self.flush()

    def flush(self) -> None:
        if not (self._unwritten and self._store):
            return
        lines, self._unwritten = bytes(self._unwritten), bytearray()
        data = member(lines)
        try:
            self._store.append(data)
        except OSError as error:
            self._stop(error)
        self._written += len(lines)
        self._stored += len(data)

    def _stop(self, error: OSError) -> None:
        status = f"stopped: {error.strerror or error}"
        if status != self.status:
            log.warning("the recording has %s; scheduling goes on", status)
        self.status, self._open, self._stopped_at = status, False, self._now
        self._failures += 1

    def tend(self, checkpoint: Callable[[float], Checkpoint], now: float) -> None:
        """Starts a segment from a checkpoint when this one is long enough, or it is time to try the store again."""
        self._now = now
        if self._store is None:
            return
        if self._open:
            written, stored = self._opening_size
            long = self._written - written >= max(CHECKPOINT_EVERY, 4 * written)
            due = long or self._stored - stored >= self._store.bound // SEGMENTS
        else:
            due = abs(now - self._stopped_at) >= RETRY_AFTER * min(self._failures, 10)
        if due:
            self.begin(checkpoint(now), now)
