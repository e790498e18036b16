"""What the streaming commands need of this process's own terminal, signals and standard streams.

The network calls block, so they run in threads that end with the process. The main thread only waits for them and
for signals, and so always answers Ctrl-C, even in an outage.
"""

from __future__ import annotations

import contextlib
import os
import queue
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from hasched.client.errors import ClientError
from hasched.client.streams import RemoteStep
from hasched.model.text import printable

T = TypeVar("T")

DESCRIPTORS = {"stdout": 1, "stderr": 2}
_INPUT_CHUNK = 256 << 10
_writing = {descriptor: threading.Lock() for descriptor in DESCRIPTORS.values()}


def write_all(descriptor: int, data: bytes) -> None:
    """In one piece as far as other threads go, and also where another process has made the descriptor non-blocking."""
    rest = memoryview(data)
    with _writing[descriptor]:
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])


def remark(message: str) -> None:
    """A line of our own among the job's, which also looks right on a raw terminal."""
    with contextlib.suppress(OSError):
        ending = "\r\n" if os.isatty(2) else "\n"
        os.write(2, f"hasched: {printable(message)}{ending}".encode(errors="backslashreplace"))


def in_background(work: Callable[[], object]) -> threading.Thread:
    """For a call whose failure the reader of the output meets too, and reports."""

    def quietly() -> None:
        with contextlib.suppress(ClientError, OSError):
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def supervise(work: Callable[[], T], handlers: Mapping[signal.Signals, Callable[[signal.Signals], None]]) -> T:
    """Returns or raises what `work` does. Meanwhile calls the handlers, which may raise to give up on it."""
    events: queue.SimpleQueue[signal.Signals | tuple[T] | BaseException] = queue.SimpleQueue()

    def run() -> None:
        # Threads inherit the mask, and a signal that one of them took would not wake the main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, handlers)
        try:
            events.put((work(),))
        except BaseException as error:
            events.put(error)

    # One that is ignored stays so, as under nohup.
    wanted = [number for number in handlers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda got, _: events.put(signal.Signals(got))) for number in wanted}
    try:
        threading.Thread(target=run, daemon=True).start()
        while isinstance(event := events.get(), signal.Signals):
            handlers[event](event)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if isinstance(event, BaseException):
        raise event
    return event[0]


def terminal_size() -> tuple[int, int] | None:
    """Rows and columns."""
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows and columns:
                return rows, columns
    return None


def size_variables() -> list[str]:
    """What tells a new job the size of its terminal."""
    return [f"HASCHED_PTY_SIZE={size[0]}x{size[1]}"] if (size := terminal_size()) else []


def may_read_input() -> bool:
    """Not where it is closed, or is the terminal of a background process, which reading would stop."""
    try:
        os.fstat(0)
    except OSError:
        return False
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True


@contextlib.contextmanager
def kept_terminal() -> Iterator[None]:
    """Puts the terminal back as it was, whichever thread has made it raw."""
    modes = termios.tcgetattr(0) if os.isatty(0) and may_read_input() else None
    try:
        yield
    finally:
        if modes:
            with contextlib.suppress(termios.error):
                if termios.tcgetattr(0) != modes:
                    termios.tcsetattr(0, termios.TCSADRAIN, modes)


class Console:
    """Joins this process's standard streams to a step, or to one after another."""

    def __init__(self, *, pty: bool, with_input: bool = True) -> None:
        self.step: RemoteStep | None = None
        self._pty = pty
        self._with_input = with_input and may_read_input()
        self._resizing = threading.Lock()

    def converse(self, step: RemoteStep) -> None:
        """Returns when the step has ended and all its output is written. Call it inside `kept_terminal`."""
        self.step = step
        done, finish = os.pipe()
        try:
            with kept_terminal():
                if self._pty and self._with_input and os.isatty(0):
                    tty.setraw(0, termios.TCSADRAIN)
                in_background(lambda: self._feed(step, done))
                for stream, data in step.output():
                    write_all(DESCRIPTORS[stream], data)
        finally:
            os.close(finish)

    def resized(self, _: object = None) -> None:
        in_background(self._resize)

    def _resize(self) -> None:
        # In turn, so that the last size to arrive is the latest.
        with self._resizing:
            if self._pty and self.step and (size := terminal_size()):
                self.step.resize(*size)

    def _feed(self, step: RemoteStep, done: int) -> None:
        """Until the input or the step ends. `done` becomes readable with the step's end."""
        try:
            self._resize()
            while self._with_input and (data := read_input(done)):
                if not step.write(data):
                    return
            if not step.ended:
                step.write(b"", close=True)
        finally:
            os.close(done)


def read_input(done: int, source: int = 0) -> bytes:
    """Nothing once `done` is readable."""
    while done not in select.select([source, done], [], [])[0]:
        try:
            return os.read(source, _INPUT_CHUNK)
        except BlockingIOError:
            continue
        except OSError:
            break
    return b""
