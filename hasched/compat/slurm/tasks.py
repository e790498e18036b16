"""Follows the tasks of one `srun` to their end: their output, their input, signals, and how they ended."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hasched.client.errors import NotFound
from hasched.client.streams import POLL
from hasched.compat.line import complain
from hasched.compat.slurm.streams import Exchange, TaskStream
from hasched.console.attach import ENDING_SIGNALS, LOST_STEP, MAX_PARTIAL_LINE, TURN_SECONDS
from hasched.console.terminal import (
    in_background,
    kept_terminal,
    may_read_input,
    read_input,
    supervise,
    terminal_size,
    write_all,
)
from hasched.model.frames import Frame, Kind
from hasched.options.table import Settings

if TYPE_CHECKING:
    from hasched.client.requests import PartUsage, StepEnding

KILL_WAIT = 10.0
MAX_THREADS = 512
"""Each has a connection, and many logins may open only 1,024 files."""
_PASSED = (*ENDING_SIGNALS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_LOST = json.dumps({"exit_code": LOST_STEP, "signal": 0, "reason": "it is gone, with its job or its host"}).encode()


class LineBuffer:
    """One stream of one task. With a label or beside other tasks, only whole lines are let through."""

    def __init__(self, sink: int | None, label: bytes, whole: bool) -> None:
        self.sink = sink
        self._label, self._whole = label, whole
        self._partial = b""

    def take(self, data: bytes, last: bool) -> bytes:
        if not (self._whole or self._label):
            return data
        data = self._partial + data
        cut = data.rfind(b"\n") + 1 if self._label else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        cut = len(data) if last or len(data) - cut > MAX_PARTIAL_LINE else cut
        data, self._partial = data[:cut], data[cut:]
        if not (self._label and data):
            return data
        return b"".join(self._label + line + b"\n" for line in data.removesuffix(b"\n").split(b"\n"))


@dataclass
class StepResult:
    code: int = 0
    """For `srun` to exit with."""
    exit_code: int = 0
    signal: int = 0
    cause: str = ""
    used: list[PartUsage] = field(default_factory=list)

    def ending(self) -> StepEnding:
        return {"exit_code": self.exit_code, "signal": self.signal, "cause": self.cause, "used": self.used}


class SrunTasks:
    """A stream that has not ended is either in the queue of turns or with one thread, which starts it or reads it once
    and puts it back. So its output keeps its order, however few the threads. Exits go to a second queue, whose reader
    reports failures and stops the rest where they would wait for good.

    `outputs` has the stdout and stderr of each rank, and `source` is copied to the streams that take input.
    """

    def __init__(
        self, streams: Sequence[TaskStream], outputs: dict[int, list[LineBuffer]], source: int, settings: Settings
    ) -> None:
        self._streams, self._outputs, self._source, self._settings = streams, outputs, source, settings
        self._exchange = Exchange([stream.step for stream in streams])
        self._started = {stream: threading.Event() for stream in streams}
        self._exited: set[int] = set()
        self._turns: queue.SimpleQueue[TaskStream] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[tuple[str, Frame] | BaseException] = queue.SimpleQueue()
        self._signalling, self._writing = threading.Lock(), threading.Lock()
        self._result = StepResult()
        self._stopped_with = 0
        self._complaints: list[str] = []
        self._ended_by: list[signal.Signals] = []
        self._last_news = time.monotonic()
        self._done, self._finish = os.pipe()
        """Its end stops the reading of input, so that what is typed next is left for the shell."""

    def run(self, end_otherwise: Callable[[signal.Signals], None] | None) -> StepResult:
        """Signals are passed on, or those that end processes given to `end_otherwise`. A second such one gives up."""

        def pass_on(number: signal.Signals) -> None:
            self._ended_by += [number] * (number in ENDING_SIGNALS)
            if len(self._ended_by) > 1:
                raise KeyboardInterrupt
            if end_otherwise and number in ENDING_SIGNALS:
                end_otherwise(number)
            else:
                in_background(lambda: self._signal(number.name.removeprefix("SIG")))

        handlers: dict[signal.Signals, Callable[[signal.Signals], None]] = dict.fromkeys(_PASSED, pass_on)
        if self._settings.get("pty"):
            handlers[signal.SIGWINCH] = self._resized
        try:
            with kept_terminal():
                if self._settings.get("pty") and os.isatty(0) and may_read_input():
                    tty.setraw(0, termios.TCSADRAIN)
                return supervise(self._follow, handlers)
        finally:
            os.close(self._finish)
            for complaint in self._complaints:
                complain("srun", complaint)

    def _follow(self) -> StepResult:
        for stream in self._streams:
            self._turns.put(stream)
        for _ in self._streams[:MAX_THREADS]:
            threading.Thread(target=self._work, daemon=True).start()
        in_background(self._feed)
        if time_limit := self._settings.get("time_limit"):
            _later(time_limit, self._time_is_up)
        result, left, linger = self._result, len(self._streams), self._settings.get("linger")
        while left:
            if isinstance(news := self._news.get(), BaseException):
                raise news
            host, frame = news
            if frame.kind == Kind.EXIT:
                self._take_exit(host, frame.number, **json.loads(frame.data))
                if linger:
                    _later(linger, self._lingered)
                    linger = 0
            elif frame.kind == Kind.ABORT:
                self._complain(f"{host}: {frame.data.decode(errors='replace')}")
                self._stop(frame.number or 1, "KILL")
            else:
                left, last = left - 1, json.loads(frame.data)
                result.used += [last["used"]] if "used" in last else []
                result.cause = "memory" if last.get("starved") else result.cause
        result.code = self._stopped_with or result.code
        if result.code and not (result.exit_code or result.signal):
            result.exit_code = result.code
        return result

    def _take_exit(self, host: str, rank: int, exit_code: int, signal: int, reason: str) -> None:
        result = self._result
        result.code, result.signal = max(result.code, exit_code), max(result.signal, signal)
        result.exit_code = max(result.exit_code, 0 if signal else exit_code)
        if exit_code:
            self._complain(f"{host}: task {rank}: {reason or _failure(exit_code, signal)}")
            # Tasks that work together would wait for good for one that never started or was lost.
            if reason or self._settings.get("kill"):
                self._stop(exit_code, "TERM")

    def _complain(self, text: str) -> None:
        """A terminal that is raw would garble it."""
        if self._settings.get("pty"):
            self._complaints.append(text)
        else:
            complain("srun", text)

    def _work(self) -> None:
        try:
            while True:
                stream = self._turns.get()
                frames = self._advance(stream)
                self._last_news = time.monotonic() if frames else self._last_news
                self._take(stream, frames)
                if not (frames and frames[-1].kind == Kind.END):
                    self._turns.put(stream)
        except BaseException as error:
            self._news.put(error)

    def _advance(self, stream: TaskStream) -> list[Frame]:
        try:
            if self._started[stream].is_set():
                frames = stream.read(self._patience())
                if not stream.step.ended or (frames and frames[-1].kind == Kind.END):
                    return frames
            else:
                stream.start()
                return []
        except NotFound:
            stream.step.ended = True
        finally:
            self._started[stream].set()
        lost = [Frame(Kind.EXIT, rank, _LOST) for rank in stream.ranks if rank not in self._exited]
        return [*lost, Frame(Kind.END, 0, b"{}")]

    def _take(self, stream: TaskStream, frames: Sequence[Frame]) -> None:
        for frame in frames:
            if frame.kind in (Kind.STDOUT, Kind.STDERR):
                self._write(self._outputs[frame.number][frame.kind == Kind.STDERR], frame.data, last=False)
                continue
            if frame.kind in (Kind.MESSAGE, Kind.GATHER):
                self._exchange.take(stream.node, frame)
                continue
            for rank in stream.ranks if frame.kind == Kind.END else [frame.number] * (frame.kind == Kind.EXIT):
                self._exited.add(rank)
                for output in self._outputs[rank]:
                    self._write(output, b"", last=True)
            if frame.kind == Kind.END:
                self._exchange.ended(stream.node)
            self._news.put((stream.step.host, frame))

    def _patience(self) -> float:
        """Where streams outnumber threads, turns are short while anything happens, and grow as all stay quiet."""
        if len(self._streams) <= MAX_THREADS:
            return POLL
        return min(TURN_SECONDS + (time.monotonic() - self._last_news) / 4, POLL)

    def _write(self, output: LineBuffer, data: bytes, last: bool) -> None:
        if output.sink is None or not (data := output.take(data, last)):
            return
        if output.sink in (1, 2):
            write_all(output.sink, data)
            return
        with self._writing, open(output.sink, "ab", closefd=False) as file:
            file.write(data)

    def _feed(self) -> None:
        takers = [stream for stream in self._streams if stream.takes_input]
        while takers:
            data = read_input(self._done, self._source)
            takers = [stream for stream in takers if self._offer(stream, data) and data]

    def _offer(self, stream: TaskStream, data: bytes) -> bool:
        self._started[stream].wait()
        with contextlib.suppress(NotFound):
            return stream.step.write(data, close=not data)
        return False

    def _resized(self, _: object) -> None:
        in_background(self._resize)

    def _resize(self) -> None:
        stream = next(stream for stream in self._streams if 0 in stream.ranks)
        self._started[stream].wait()
        # In turn, so that the last size to arrive is the latest.
        with self._signalling:
            if size := terminal_size():
                stream.step.resize(*size)

    def _signal(self, name: str) -> None:
        with self._signalling:
            for stream in self._streams:
                self._started[stream].wait()
                if not stream.step.ended:
                    with contextlib.suppress(NotFound):
                        stream.step.send_signal(name)

    def _time_is_up(self) -> None:
        self._complain("*** STEP CANCELLED DUE TO TIME LIMIT ***")
        self._result.cause = "timeout"
        self._stop(0, "TERM")

    def _lingered(self) -> None:
        self._complain(f"First task exited {self._settings['linger']}s ago")
        self._signal("KILL")

    def _stop(self, code: int, name: str) -> None:
        if not self._stopped_with:
            self._stopped_with = code
            in_background(lambda: self._signal(name))
            _later(KILL_WAIT, lambda: self._signal("KILL"))


def _failure(exit_code: int, number: int) -> str:
    return signal.strsignal(number) or f"Signal {number}" if number else f"Exited with exit code {exit_code}"


def _later(seconds: float, work: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, in_background, [work])
    timer.daemon = True
    timer.start()
