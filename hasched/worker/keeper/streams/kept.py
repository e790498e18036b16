"""One stream of kept output, on disk.

It is a few segments, each a file named `NAME.OFFSET`. Any of them can be dropped while the others' offsets stay true,
and a new keeper learns all from the names. A stream that has had no byte has no file. One whose end was dropped keeps
an empty file there, which tells a reader how much there was.
"""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from hasched.model.launch import Output

BLOCK = 4096
"""What the smallest file takes of a disk."""


@dataclass(slots=True)
class KeptStream:
    folder: Path
    name: str
    segments: dict[int, int] = field(default_factory=dict)
    """The size of each, by offset, in order."""
    end: int = 0
    written: float = 0.0
    live: bool = False
    """Its attempt still runs."""

    @property
    def size(self) -> int:
        """What it takes of the disk."""
        return sum(size + -size % BLOCK for size in self.segments.values())

    def append(self, offset: int, data: bytes, segment_size: int) -> None:
        """Raises `OSError`, and what was not written is then a gap, which a repeat fills."""
        stored = max((start + size for start, size in self.segments.items() if size), default=0)
        offset, data = max(offset, stored), data[max(stored - offset, 0) :]
        try:
            while data:
                start, size = next(reversed(self.segments.items()), (offset, 0))
                if start + size != offset or size >= segment_size:
                    self._drop_marker()
                    start, size = offset, 0
                with self._path(start).open("ab", buffering=0) as file:
                    self.segments[start] = size
                    count = file.write(data[: segment_size - size])
                self.segments[start] += count
                offset, data = offset + count, data[count:]
        finally:
            self.end = offset + len(data)
            if data:
                self._mark_end()

    def read(self, offset: int, limit: int) -> Output:
        """Up to the next gap. A read in a gap starts after it, and one that counts from the end after the last."""
        offset = min(offset, self.end) if offset >= 0 else max(self.end + offset, self._tail_start())
        data = b""
        for start, size in self.segments.items():
            place = offset + len(data)
            if len(data) >= limit or (data and start > place):
                break
            if start + size > place:
                skipped = max(start - place, 0)
                with contextlib.suppress(FileNotFoundError), self._path(start).open("rb") as file:
                    data += os.pread(file.fileno(), limit - len(data), place + skipped - start)
                    offset += skipped
        return Output(data, offset if data else self.end, self.end)

    def drop_middle(self) -> bool:
        """Drops the oldest segment that is neither the stream's start nor one of the last two, if there is one."""
        start = next((start for start in list(self.segments)[:-2] if start), None)
        if start is not None:
            self._drop(start)
        return start is not None

    def drop_data(self) -> None:
        self.delete()
        self._mark_end()

    def delete(self) -> None:
        for start in list(self.segments):
            self._drop(start)

    def _tail_start(self) -> int:
        first = self.end
        for start, size in reversed(self.segments.items()):
            if start + size < first:
                break
            first = start
        return first

    def _mark_end(self) -> None:
        self._drop_marker()
        with contextlib.suppress(OSError):
            self._path(self.end).touch()
            self.segments[self.end] = 0

    def _drop_marker(self) -> None:
        for start in [start for start, size in self.segments.items() if not size]:
            self._drop(start)

    def _drop(self, start: int) -> None:
        del self.segments[start]
        with contextlib.suppress(OSError):
            self._path(start).unlink()

    def _path(self, start: int) -> Path:
        return self.folder / f"{self.name}.{start}"


def load_streams(folder: Path) -> list[KeptStream]:
    """Those written to longest ago come first."""
    found: dict[str, KeptStream] = {}
    for entry in os.scandir(folder):
        name, _, start = entry.name.rpartition(".")
        if start.isascii() and start.isdigit():
            stream, status = found.setdefault(name, KeptStream(folder, name)), entry.stat()
            stream.segments = dict(sorted([*stream.segments.items(), (int(start), status.st_size)]))
            stream.end = max(stream.end, int(start) + status.st_size)
            stream.written = max(stream.written, status.st_mtime)
    return sorted(found.values(), key=lambda stream: stream.written)
