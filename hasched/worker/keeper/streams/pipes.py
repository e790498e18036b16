"""The keeper's ends of its processes' pipes and terminals. What cannot be taken is left in the pipe, which holds up
the process that writes it and nothing else."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from typing import Protocol

from hasched.worker.keeper.process.accounts import Account
from hasched.worker.waiting import Condition

CHUNK = 1 << 16
WINDOW = 1 << 18
"""Bytes of a step's stream that wait to be read, or to be written."""
MAX_PIPE = 1 << 20


def pipe_for(account: Account) -> tuple[int, int]:
    """Only a pipe's owner can open it again by name, as scripts do with /dev/stderr."""
    ends = os.pipe()
    if account.groups is not None:
        # The job can do without, where the id is not mapped into this namespace.
        with contextlib.suppress(OSError):
            os.fchown(ends[0], account.uid, account.gid)
    return ends


class Sink(Protocol):
    @property
    def full(self) -> bool: ...

    def write(self, data: bytes) -> None:
        """Takes the data even when full."""


class Window:
    """Output that is kept until its reader has asked for what follows."""

    def __init__(self) -> None:
        self.start = 0
        self.data = bytearray()

    @property
    def full(self) -> bool:
        return len(self.data) >= WINDOW

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def write(self, data: bytes) -> None:
        self.data += data

    def drop_before(self, offset: int) -> None:
        count = max(0, min(offset, self.end) - self.start)
        del self.data[:count]
        self.start += count


class PipeReader:
    """Moves what comes out of a descriptor into sinks."""

    def __init__(self, descriptor: int, sinks: Sequence[Sink], condition: Condition) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.sinks = sinks
        self._condition = condition
        self._loop = asyncio.get_running_loop()
        self._watching = False
        self._at_end = False
        self.resume()

    @property
    def finished(self) -> bool:
        return self._at_end or self.descriptor < 0

    def resume(self) -> None:
        if not (self._watching or self.finished or any(sink.full for sink in self.sinks)):
            self._loop.add_reader(self.descriptor, self._readable)
            self._watching = True

    def drain(self) -> None:
        """Takes what has been written so far, however full the sinks."""
        for _ in range(MAX_PIPE // 4096):
            if self.finished or not self._move():
                return

    def close(self) -> None:
        if self.descriptor >= 0:
            self.drain()
            self._pause()
            os.close(self.descriptor)
            self.descriptor = -1

    def _pause(self) -> None:
        if self._watching:
            self._loop.remove_reader(self.descriptor)
            self._watching = False

    def _readable(self) -> None:
        self._move()
        if any(sink.full for sink in self.sinks):
            self._pause()

    def _move(self) -> bool:
        try:
            data = os.read(self.descriptor, CHUNK)
        except BlockingIOError:
            return False
        except OSError:
            # A terminal ends with an error where a pipe ends with no bytes.
            data = b""
        if data:
            for sink in self.sinks:
                sink.write(data)
        else:
            self._at_end = True
            self._pause()
        self._condition.notify()
        return bool(data)


class PipeWriter:
    """A process's input, taken by offset so that a repeated write adds nothing."""

    def __init__(self, descriptor: int, terminal: bool, condition: Condition) -> None:
        os.set_blocking(descriptor, False)
        self.received = 0
        self.closed = False
        self._descriptor = descriptor
        self._terminal = terminal
        self._condition = condition
        self._pending = bytearray()
        self._last = b"\n"

    @property
    def room(self) -> int:
        return WINDOW - len(self._pending)

    def offer(self, offset: int, data: bytes, close: bool) -> None:
        if self.closed or offset > self.received:
            return
        taken = data[self.received - offset :][: self.room]
        self._pending += taken
        self.received += len(taken)
        self._last = taken[-1:] or self._last
        if close and self.received >= offset + len(data):
            self.closed = True
            if self._terminal:
                # A terminal has no end to close: Ctrl-D ends the line, and on an empty line the input.
                self._pending += b"\x04" if self._last in b"\r\n" else b"\x04\x04"
        self._flush()

    def close(self) -> None:
        self.closed = True
        self._pending.clear()
        if self._descriptor >= 0:
            asyncio.get_running_loop().remove_writer(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1

    def _flush(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                del self._pending[: os.write(self._descriptor, self._pending)]
        except OSError:
            self.close()
        if self._pending:
            asyncio.get_running_loop().add_writer(self._descriptor, self._flush)
        elif self.closed:
            self.close()
        else:
            asyncio.get_running_loop().remove_writer(self._descriptor)
        self._condition.notify()
