"""How a supervisor gets a scheduler, and the launcher that makes it a real child process."""

import asyncio
import contextlib
import mmap
import os
import signal
import socket
import struct
import sys
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct

from hasched.node.logs import LogFormat, LogLevel
from hasched.node.memfd import memory_file

PID_FILE = "scheduler.pid"
READ_SIZE = 1 << 18
EXIT_WAIT = 0.2
_ATTENTION = struct.Struct("2q")
"""The cells of the core's `Attention`, in memory that the child shares."""


class Occupation(NamedTuple):
    job: int
    """The one that the child is working on, or 0."""
    serial: int
    """Changes with each piece of work."""
    cpu_seconds: float = 0.0


class SchedulerChild(Protocol):
    @property
    def pid(self) -> int: ...

    def send(self, data: bytes) -> None:
        """Never blocks. The supervisor bounds what is outstanding."""

    async def receive(self) -> bytes:
        """The next bytes from the child; none once it has gone."""

    async def end(self) -> str:
        """Kills the child if it still runs, and says how it ended."""

    def occupation(self) -> Occupation:
        """After its end too. A child that somebody else has stopped or killed has no job to blame."""


class Launcher(Protocol):
    async def launch(self) -> SchedulerChild:
        """Raises OSError where no child can be started."""


class Options(Struct, frozen=True):
    name: str
    folder: str
    recording_mb: int = 0
    log_format: LogFormat = "plain"
    log_level: LogLevel = "info"


class ProcessLauncher:
    def __init__(self, options: Options) -> None:
        self._options = options

    async def launch(self) -> SchedulerChild:
        ours, theirs = socket.socketpair()
        with theirs, memory_file("attention") as shared:
            shared.truncate(_ATTENTION.size)
            cells = mmap.mmap(shared.fileno(), 0)
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=READ_SIZE)
            try:
                # -P keeps the working folder off the import path.
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "hasched.scheduler", msgspec.json.encode(self._options).decode()),
                    str(shared.fileno()),
                    stdin=theirs.fileno(),
                    pass_fds=[shared.fileno()],
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                )
            except BaseException:
                writer.close()
                raise
        return _Process(process, reader, writer, Path(self._options.folder, PID_FILE), cells)


class _Process:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        file: Path,
        cells: mmap.mmap,
    ) -> None:
        self._cells, self._meddled_with = cells, False
        self.pid = process.pid
        self._process = process
        self._reader = reader
        self._writer = writer
        self._file = file
        # A full disk must not keep the scheduler from running.
        with contextlib.suppress(OSError):
            draft = file.with_suffix(".new")
            draft.write_text(f"{self.pid}\n")
            draft.replace(file)

    def send(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def receive(self) -> bytes:
        try:
            return await self._reader.read(READ_SIZE)
        except OSError:
            return b""

    def occupation(self) -> Occupation:
        job, serial = _ATTENTION.unpack(self._cells)
        return Occupation(job, serial, self._status()[1]) if job and not self._meddled_with else Occupation(0, serial)

    def _status(self) -> tuple[bool, float]:
        """Whether it is stopped, and its CPU time."""
        try:
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return False, 0.0
        return fields[0] in b"Tt", (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    async def end(self) -> str:
        self._writer.transport.abort()
        try:
            # A moment to write out the recording and give its own exit code.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), EXIT_WAIT)
        finally:
            self._meddled_with = self._status()[0] or self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    self._process.kill()
            with contextlib.suppress(OSError):
                self._file.unlink()
        code = await self._process.wait()
        return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
