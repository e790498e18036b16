"""Reads a recording: an exported file, a controller's folder of segments, or the plain lines that `zcat` gives.

Damage costs the rest of its segment and a warning. Reading goes on at the next segment, which stands alone.
"""

import mmap
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from hasched.model.errors import Invalid
from hasched.scheduler import protocol
from hasched.scheduler.recording import FORMAT, SEGMENT_MARK, Line, RecordingHeader

GZIP_MAGIC = b"\x1f\x8b"
FIRST_WORDS = b'{"type":"recording"'
MAX_MEMBER = 4 << 30
_GZIP_HEADER = 10
_LINES: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)


class Bookmark(NamedTuple):
    file: int = 0
    offset: int = 0
    """Of a gzip member."""
    line: int = 0
    """Within that member."""


class _Version(msgspec.Struct):
    format: int
    version: str = "?"


class _Damage(Exception):
    pass


class Recording:
    def __init__(self, paths: Sequence[Path], warn: Callable[[str], None]) -> None:
        self._paths = paths
        self._warn = warn
        self._warned: set[tuple[int, int]] = set()
        self.sizes = [path.stat().st_size for path in paths]

    def progress(self, position: Bookmark) -> float:
        return (sum(self.sizes[: position.file]) + position.offset) / max(1, sum(self.sizes))

    def read(self, start: Bookmark | None = None) -> Iterator[tuple[Bookmark, Line]]:
        start = start or Bookmark()
        for index in range(start.file, len(self._paths)):
            if self.sizes[index]:
                yield from self._read_file(start if index == start.file else Bookmark(index))

    def _read_file(self, start: Bookmark) -> Iterator[tuple[Bookmark, Line]]:
        index, offset, skip = start
        try:
            file = self._paths[index].open("rb")
        except FileNotFoundError:
            self._warn(f"{self._paths[index]} was dropped by its controller before it could be read")
            return
        with file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            while 0 <= offset < len(data):
                try:
                    lines, end = _member(data, offset)
                    for number in range(skip, len(lines)):
                        yield Bookmark(index, offset, number), self._decode(lines[number], number, index)
                except _Damage as damage:
                    end = _next_segment(data, offset)
                    self._report(index, offset, str(damage), end)
                offset, skip = end, 0

    def _decode(self, line: bytes, number: int, index: int) -> Line:
        try:
            if line.startswith(FIRST_WORDS) and (found := msgspec.json.decode(line, type=_Version)).format > FORMAT:
                raise Invalid(
                    f"{self._paths[index]} is a recording of format {found.format}, from hasched {found.version}; "
                    f"this release reads up to format {FORMAT}, so use that release or a later one"
                )
            return protocol.decode(_LINES, line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _Damage(f"line {number + 1} from there: {error}") from None

    def _report(self, index: int, offset: int, damage: str, end: int) -> None:
        if (index, offset) not in self._warned:
            self._warned.add((index, offset))
            rest = "read up to the tear" if end < 0 else f"reading goes on at the next segment, at byte {end}"
            self._warn(f"{self._paths[index]} is torn at byte {offset} ({damage}); {rest}")

    def header(self) -> RecordingHeader | None:
        return next((line for _, line in self.read() if isinstance(line, RecordingHeader)), None)


def _member(data: mmap.mmap, offset: int) -> tuple[list[bytes], int]:
    """The lines of the gzip member at `offset`, once its checksum has held, and where the next starts."""
    if offset == 0 and data[:2] != GZIP_MAGIC and data[:1] == b"{":
        return [line for line in data[:].splitlines() if line.strip()], len(data)
    inflater = zlib.decompressobj(wbits=31)
    parts, size, step = [], 0, 1024
    while not inflater.eof:
        chunk = data[offset : offset + step]
        if not chunk:
            raise _Damage("it ends in the middle of a write")
        try:
            parts.append(inflater.decompress(chunk))
        except zlib.error:
            raise _Damage("the bytes there are damaged") from None
        offset, size, step = offset + len(chunk), size + len(parts[-1]), min(4 * step, 1 << 16)
        if size > MAX_MEMBER:
            raise _Damage(f"one write unpacks to more than {MAX_MEMBER >> 30} GiB")
    return b"".join(parts).splitlines(), offset - len(inflater.unused_data)


def _next_segment(data: mmap.mmap, offset: int) -> int:
    found = data.find(SEGMENT_MARK + b"\0", offset + _GZIP_HEADER + 1)
    return found - _GZIP_HEADER if found >= 0 else -1
