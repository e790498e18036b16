"""Tells what kind of file the simulator was given, by its content, and reads it."""

import gzip
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hasched.core.plugins import Plugins
from hasched.model.config import Config
from hasched.model.errors import Invalid
from hasched.model.text import decode_file
from hasched.scheduler.recording import FOLDER, SEGMENT_MARK, segments
from hasched.sim.history import Lab
from hasched.sim.reader import FIRST_WORDS, GZIP_MAGIC, Recording
from hasched.sim.recorded import workload_of
from hasched.sim.replay import Replay
from hasched.sim.runs import steps_of
from hasched.sim.sacct import looks_like_sacct, read_sacct
from hasched.sim.scenario import read_scenario
from hasched.sim.swf import looks_like_swf, read_swf
from hasched.sim.workload import Workload

MAX_TEXT = 1 << 30
_SQLITE_MAGIC = b"SQLite format 3\0"
_KINDS = "a recording, a snapshot or backup, a scenario (TOML), a trace (SWF) or the output of sacct --parsable2"


@dataclass
class Source:
    kind: Literal["recording", "snapshot", "scenario", "trace", "history"]
    content: Recording | Workload
    lab: Lab | None = None
    """With a history."""

    def workload(self, plugins: Plugins | None) -> Workload:
        if isinstance(self.content, Workload):
            return self.content
        return workload_of(steps_of(Replay(self.content, plugins, rounds=False)))


def open_source(
    path: Path,
    warn: Callable[[str], None],
    cpus: int | None = None,
    *,
    exact_estimates: bool = False,
    no_limits: bool = False,
    config: Callable[[], Config | None] = lambda: None,
) -> Source:
    """`config` is asked only for a history, which has neither a config nor hosts of its own."""
    if path.is_dir():
        if not (paths := segments(path) or segments(path / FOLDER)):
            raise Invalid(f"{path} holds no recording; name a file, a controller's folder or its {FOLDER} folder")
        return _recording(paths, path, warn)
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(1 << 16)
        if head.startswith(_SQLITE_MAGIC):
            from hasched.sim.stored import read_stored  # Only this kind needs the database's libraries.

            return Source("snapshot", read_stored(path))
        if SEGMENT_MARK + b"\0" in head or _unpacked_start(head).startswith(FIRST_WORDS):
            return _recording([path], path, warn)
    text = _read_text(path)
    if ".swf" not in map(str.lower, path.suffixes) and looks_like_sacct(text):
        lab = Lab(read_sacct(text, str(path)), config(), cpus)
        return Source("history", lab.workload, lab)
    if ".swf" in map(str.lower, path.suffixes) or looks_like_swf(text):
        return Source("trace", read_swf(text, str(path), cpus, exact_estimates=exact_estimates, no_limits=no_limits))
    return Source("scenario", read_scenario(text, str(path)))


def _recording(paths: list[Path], name: Path, warn: Callable[[str], None]) -> Source:
    recording = Recording(paths, warn)
    if (header := recording.header()) is None:
        raise Invalid(f"{name} is a recording with nothing readable in it")
    return Source("snapshot" if header.snapshot else "recording", recording)


def _unpacked_start(head: bytes) -> bytes:
    try:
        return zlib.decompressobj(wbits=31).decompress(head, len(FIRST_WORDS))
    except zlib.error:
        return head


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        try:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file).read(MAX_TEXT + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise Invalid(f"{path} is a damaged gzip file ({error}); fetch it again") from None
    if len(data) > MAX_TEXT:
        raise Invalid(f"{path} holds more than {MAX_TEXT >> 30} GiB of text, which is the most that is read")
    text = decode_file(data, str(path))
    if "\0" in text or not text.strip():
        raise Invalid(f"{path} is {'binary' if text.strip() else 'empty'}; the simulator reads {_KINDS}")
    return text
