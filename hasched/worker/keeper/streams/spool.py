"""Output that the worker keeps for `hasched logs`.

A stream is a few files named `EPOCH.JOB.ATTEMPT.STREAM.OFFSET`, so offsets stay true when the oldest is dropped, and a
new keeper learns all from the names. A stream that has had no byte has no file. One that was dropped for lack of room
keeps an empty file, which tells a reader how much there was.
"""

import contextlib
import errno
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from hasched.model.launch import Output
from hasched.model.text import to_bytes
from hasched.worker.keeper.protocol import KeeperSettings

SEGMENTS = 4
"""A stream at its bound drops one part in this many."""
MAX_STREAMS = 100_000
FIRST_HOLD = 3.0
"""A reader that wants every byte has this long to turn up."""
HOLD = 60.0
"""And keeps its claim for this long, which outlasts a failover."""


@dataclass(slots=True)
class _Files:
    starts: list[int] = field(default_factory=list)
    end: int = 0
    written: float = 0.0

    @property
    def size(self) -> int:
        return self.end - self.starts[0] if self.starts else 0


class Spool:
    def __init__(self, folder: Path, settings: KeeperSettings) -> None:
        self.settings = settings
        self.trouble = ""
        """Why output was lost since the keeper last asked."""
        self._folder = folder
        self._streams: dict[str, _Files] = {}
        """Those written to longest ago come first."""
        self._total = 0
        folder.mkdir(mode=0o700, exist_ok=True)
        self._load()

    @property
    def stream_bound(self) -> int:
        return self.settings.output_mb << 20

    def size(self, name: str) -> int:
        return files.end if (files := self._streams.get(name)) else 0

    def append(self, name: str, offset: int, data: bytes) -> None:
        files = self._streams[name] = self._streams.pop(name, _Files())
        files.written = time.time()
        try:
            self._write(name, files, offset, data)
        except OSError as error:
            # The agent pauses a worker that is short of disk, and only until there is room again.
            if error.errno != errno.ENOSPC:
                self.trouble = f"the worker cannot keep its jobs' output: {error.strerror}"
            self._drop_all(name, files, offset + len(data))
        while files.size > self.stream_bound and len(files.starts) > 1:
            self._drop_oldest(name, files)
        if self._total > self.settings.total_output_mb << 20:
            self._make_room()

    def read(self, name: str, offset: int, limit: int) -> Output:
        files = self._streams.get(name) or _Files()
        offset = min(offset, files.end) if offset >= 0 else files.end + offset
        offset = max(offset, files.starts[0] if files.starts else files.end)
        for start, end in zip(files.starts, [*files.starts[1:], files.end], strict=False):
            if start <= offset < end:
                with contextlib.suppress(FileNotFoundError), self._path(name, start).open("rb") as file:
                    if data := os.pread(file.fileno(), min(limit, end - offset), offset - start):
                        return Output(data, offset, files.end)
                offset = end
        return Output(b"", offset, files.end)

    def expire(self) -> None:
        """Does a bounded share of the work."""
        before = time.time() - self.settings.output_retention
        for _ in range(2000):
            name = next(iter(self._streams), None)
            if name is None or (self._streams[name].written >= before and len(self._streams) <= MAX_STREAMS):
                return
            self._drop_all(name, self._streams.pop(name), 0)

    def _path(self, name: str, start: int) -> Path:
        return self._folder / f"{name}.{start}"

    def _write(self, name: str, files: _Files, offset: int, data: bytes) -> None:
        if offset != files.end:
            self._drop_all(name, files, offset)
        if not files.starts or files.end - files.starts[-1] >= max(1, self.stream_bound // SEGMENTS):
            files.starts.append(offset)
        with self._path(name, files.starts[-1]).open("ab") as file:
            file.write(data)
        files.end += len(data)
        self._total += len(data)

    def _drop_oldest(self, name: str, files: _Files) -> None:
        size = files.size
        with contextlib.suppress(OSError):
            self._path(name, files.starts.pop(0)).unlink()
        self._total -= size - files.size

    def _drop_all(self, name: str, files: _Files, end: int) -> None:
        while files.starts:
            self._drop_oldest(name, files)
        files.end = end
        if end:
            with contextlib.suppress(OSError):
                self._path(name, end).touch()
                files.starts.append(end)

    def _make_room(self) -> None:
        """Goes a tenth below the bound, so that the walk over the streams is rare."""
        target = (self.settings.total_output_mb << 20) * 0.9
        for name, files in self._streams.items():
            while self._total > target and len(files.starts) > 1:
                self._drop_oldest(name, files)
            if self._total <= target:
                return
            if files.size:
                self._drop_all(name, files, files.end)

    def _load(self) -> None:
        found: dict[str, _Files] = {}
        for entry in os.scandir(self._folder):
            name, _, start = entry.name.rpartition(".")
            if start.isascii() and start.isdigit():
                files, status = found.setdefault(name, _Files()), entry.stat()
                files.starts = sorted([*files.starts, int(start)])
                files.end = max(files.end, int(start) + status.st_size)
                files.written = max(files.written, status.st_mtime)
        self._streams = dict(sorted(found.items(), key=lambda item: item[1].written))
        self._total = sum(files.size for files in found.values())


class Spooled:
    """The writing end of one stream."""

    def __init__(self, spool: Spool, name: str, user: str) -> None:
        self._spool = spool
        self._user = user
        self._mid_line = False
        self._name = name
        self._end = 0
        self._held_from = 0
        self._held_until = time.monotonic() + FIRST_HOLD

    @property
    def full(self) -> bool:
        """More would soon drop what a reader has asked to have kept."""
        return self._end - self._held_from > self._spool.stream_bound // 2 and time.monotonic() < self._held_until

    def write(self, data: bytes) -> None:
        self._spool.append(self._name, self._end, data)
        self._end += len(data)
        self._mid_line = not data.endswith(b"\n")

    def add_line(self, line: str) -> None:
        self.write(to_bytes("\n" + line if self._mid_line else line))

    def hold(self, offset: int) -> None:
        self._held_from, self._held_until = offset, time.monotonic() + HOLD


def stream_name(epoch: int, job: int, attempt: int, stream: str) -> str:
    return f"{epoch}.{job}.{attempt}.{stream}"
