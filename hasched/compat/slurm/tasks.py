"""The tasks of one `srun`, run side by side: their output, their input, signals, and how they ended.

Each task is a step of the client. A bounded number of threads take the tasks in turn: to start one, then to read it.
"""

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Sequence

from hasched.client.errors import NotFound
from hasched.client.requests import StepOptions
from hasched.client.streams import POLL, RemoteStep
from hasched.compat.line import complain
from hasched.console.attach import LAST_WORD_SECONDS, LOST_STEP, MAX_PARTIAL_LINE, TURN_SECONDS
from hasched.console.terminal import Console, in_background, kept_terminal, supervise, write_all

KILL_WAIT = 10.0
MAX_THREADS = 512
"""Each has a connection, and many logins may open only 1,024 files."""
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED = (*_ENDING, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_INPUT_CHUNK = 256 << 10


class LineBuffer:
    """One stream of one task. With a label or beside other tasks, only whole lines are let through."""

    def __init__(self, label: bytes, whole: bool) -> None:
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


class SrunTask:
    def __init__(
        self, step: RemoteStep, command: Sequence[str], fields: StepOptions, streams: tuple[LineBuffer, LineBuffer]
    ) -> None:
        self.step, self.command, self.fields = step, command, fields
        self.started = threading.Event()
        self.streams = streams

    @property
    def code(self) -> int:
        return LOST_STEP if self.step.exit_code is None else self.step.exit_code

    def failure(self) -> str:
        step = self.step
        if step.reason or step.exit_code is None:
            return step.reason or "it is gone, with its job or its host"
        if step.signal:
            return signal.strsignal(step.signal) or f"Signal {step.signal}"
        return f"Exited with exit code {step.exit_code}" if step.exit_code else ""


class SrunTasks:
    """Runs the tasks of one `srun` to their end.

    A task that has not ended is either in the queue of turns or with one thread, which starts it or reads it once and
    puts it back. So its output keeps its order, however few the threads. Ended tasks go to a second queue, whose reader
    reports failures and stops the rest where they would wait for good.

    `source` is the descriptor to copy to those that take input, and `sinks` are those for stdout and stderr.
    """

    def __init__(
        self, tasks: Sequence[SrunTask], source: int, sinks: tuple[int, int], *, kill_on_failure: bool
    ) -> None:
        self._tasks, self._source, self._sinks = tasks, source, sinks
        self._kill_on_failure = kill_on_failure
        self._console = Console(pty=True) if tasks[0].fields.get("pty") else None
        self._turns: queue.SimpleQueue[SrunTask] = queue.SimpleQueue()
        self._endings: queue.SimpleQueue[SrunTask | BaseException] = queue.SimpleQueue()
        self._signalling, self._writing = threading.Lock(), threading.Lock()
        self._ended_by: list[signal.Signals] = []
        self._last_news = time.monotonic()

    def run(self, time_limit: float | None) -> int:
        """The highest exit code. Signals are passed on; a second one that ends processes kills the tasks."""
        handlers: dict[signal.Signals, Callable[[signal.Signals], None]] = dict.fromkeys(_PASSED, self._pass_on)
        if self._console:
            handlers[signal.SIGWINCH] = self._console.resized
        try:
            with kept_terminal():
                return supervise(lambda: self._follow(time_limit), handlers)
        except BaseException:
            in_background(lambda: self._signal("KILL")).join(LAST_WORD_SECONDS)
            raise

    def _follow(self, time_limit: float | None) -> int:
        for each in self._tasks:
            self._turns.put(each)
        for _ in self._tasks[:MAX_THREADS]:
            threading.Thread(target=self._work, daemon=True).start()
        if not self._console:
            in_background(self._feed)
        if time_limit:
            _later(time_limit, self._time_is_up)
        first_failure = 0
        for _ in self._tasks:
            if isinstance(task := self._endings.get(), BaseException):
                raise task
            if failure := task.failure():
                complain("srun", f"{task.step.host}: task {task.fields['rank']}: {failure}")
                # Tasks that work together would wait for good for one that never started or was lost.
                if not first_failure and (self._kill_on_failure or task.step.reason or task.step.exit_code is None):
                    first_failure = task.code
                    self._stop()
        return first_failure or max(task.code for task in self._tasks)

    def _work(self) -> None:
        try:
            while True:
                task = self._turns.get()
                self._advance(task)
                (self._endings if task.step.ended else self._turns).put(task)
        except BaseException as error:
            self._endings.put(error)

    def _advance(self, task: SrunTask) -> None:
        pieces = b"", b""
        try:
            if not task.started.is_set():
                task.step.start(task.command, **task.fields)
            elif self._console and task.fields.get("pty"):
                self._console.converse(task.step)
            else:
                pieces = task.step.read(self._patience())
        except NotFound:
            task.step.ended = True
        finally:
            task.started.set()
        if any(pieces) or task.step.ended:
            self._last_news = time.monotonic()
        for stream, piece, sink in zip(task.streams, pieces, self._sinks, strict=True):
            if data := stream.take(piece, task.step.ended):
                self._write(sink, data)

    def _patience(self) -> float:
        """Where tasks outnumber threads, turns are short while anything happens, and grow as all stay quiet."""
        if len(self._tasks) <= MAX_THREADS:
            return POLL
        return min(TURN_SECONDS + (time.monotonic() - self._last_news) / 4, POLL)

    def _write(self, sink: int, data: bytes) -> None:
        if sink in (1, 2):
            write_all(sink, data)
            return
        with self._writing, open(sink, "ab", closefd=False) as file:
            file.write(data)

    def _feed(self) -> None:
        takers = [task for task in self._tasks if task.fields.get("input")]
        while takers:
            try:
                data = os.read(self._source, _INPUT_CHUNK)
            except OSError:
                data = b""
            takers = [task for task in takers if self._offer(task, data) and data]

    def _offer(self, task: SrunTask, data: bytes) -> bool:
        task.started.wait()
        with contextlib.suppress(NotFound):
            return task.step.write(data, close=not data)
        return False

    def _pass_on(self, number: signal.Signals) -> None:
        if number in _ENDING:
            self._ended_by.append(number)
        if len(self._ended_by) > 1:
            raise KeyboardInterrupt
        in_background(lambda: self._signal(number.name.removeprefix("SIG")))

    def _signal(self, name: str) -> None:
        with self._signalling:
            for task in self._tasks:
                task.started.wait()
                if not task.step.ended:
                    with contextlib.suppress(NotFound):
                        task.step.send_signal(name)

    def _time_is_up(self) -> None:
        complain("srun", "*** STEP CANCELLED DUE TO TIME LIMIT ***")
        self._stop()

    def _stop(self) -> None:
        in_background(lambda: self._signal("TERM"))
        _later(KILL_WAIT, lambda: self._signal("KILL"))


def _later(seconds: float, work: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, in_background, [work])
    timer.daemon = True
    timer.start()
