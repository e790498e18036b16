"""An event loop whose time jumps, and on which every callback belongs to a process that can be paused or killed.

A callback's process comes with its context, so whatever a process starts is its own. A killed process is simply never
run again: none of its `finally` blocks gets a turn, as under SIGKILL. Ties in time go to what was scheduled first.
"""

import asyncio
import contextvars
import itertools
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from heapq import heappop, heappush
from typing import Any, TypeVar

from msgspec import Struct

T = TypeVar("T")

MOST_CALLBACKS_A_SECOND = 200_000
"""Some hundred times what a busy cluster needs."""
_LAST_TURNS = 100

_PROCESS: contextvars.ContextVar["Process"] = contextvars.ContextVar("process")


class Livelock(Exception):
    """Something keeps running while no time passes."""


def current() -> "Process":
    return _PROCESS.get()


class _Handle(Struct, eq=False):
    """A struct, since one is made for every callback and that then runs no Python."""

    callback: Callable[..., object] | None
    args: tuple[Any, ...]
    context: contextvars.Context
    is_input: bool = False

    def cancel(self) -> None:
        self.callback = None


class Process:
    def __init__(self, loop: "Loop", host: str, role: str = "", disk_time: Callable[[], float] = float) -> None:
        """`disk_time` gives the length of each piece of blocking work."""
        self.loop, self.host, self.disk_time = loop, host, disk_time
        self.name = f"{host} {role}".strip()
        self.alive = True
        self.holds = 0
        self.parked: list[_Handle] = []
        self.context = contextvars.Context()
        self.context.run(_PROCESS.set, self)

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        return self.loop.create_task(work, context=self.context.copy())

    def deliver(self, when: float, callback: Callable[..., object], *args: object) -> None:
        """Input from outside, which keeps its order whatever happens to the process."""
        loop = self.loop
        heappush(loop.timers, (when, next(loop.order), _Handle(callback, args, self.context, True)))

    def kill(self) -> None:
        self.alive = False
        self.holds += 1

    @contextmanager
    def paused(self, *, input_first: bool) -> Iterator[None]:
        """A process that wakes finds both input and timers waiting, and may turn to either first."""
        self.holds += 1
        try:
            yield
        finally:
            self.holds -= 1
            if not self.holds:
                self.loop.release(sorted(self.parked, key=lambda handle: handle.is_input != input_first))
                self.parked = []


class Loop(asyncio.BaseEventLoop):
    """Runs what is due, then sets the clock to the next timer. It reads no real clock, so a seed repeats exactly."""

    def __init__(self) -> None:
        super().__init__()
        self.set_debug(False)
        self.now = 0.0
        self.callbacks = 0
        self._due: deque[_Handle] = deque()
        self.timers: list[tuple[float, int, _Handle]] = []
        self.order = itertools.count()
        # Held, or the collector would run the `finally` blocks of a killed process at a time of its own choosing.
        self._tasks: list[asyncio.Task[Any]] = []
        self._parking: dict[Process, None] = {}
        self._winding_up = False
        # Every future costs a call of each, and these run no Python.
        vars(self).update(get_debug=bool, create_future=partial(asyncio.Future, loop=self))

    def time(self) -> float:
        return self.now

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Handle(callback, args, contextvars.copy_context() if context is None else context)
        self._due.append(handle)
        return handle

    def call_at(self, when: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Handle(callback, args, contextvars.copy_context() if context is None else context)
        heappush(self.timers, (when, next(self.order), handle))
        return handle

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Handle(callback, args, contextvars.copy_context() if context is None else context)
        heappush(self.timers, (self.now + delay, next(self.order), handle))
        return handle

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        self._tasks.append(task := asyncio.Task(coro, loop=self, **options))
        return task

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        """The work takes effect before its caller hears of it, and a crash may come on either side of that."""
        future, seconds = self.create_future(), current().disk_time()

        def work() -> None:
            try:
                self.call_later(0.2 * seconds, finish, future.set_result, func(*args))
            except Exception as error:
                self.call_later(0.2 * seconds, finish, future.set_exception, error)

        def finish(settle: Callable[[Any], None], outcome: object) -> None:
            if not future.cancelled():
                settle(outcome)

        self.call_later(0.8 * seconds, work)
        return future

    def release(self, handles: list[_Handle]) -> None:
        self._due.extend(handles)

    def play(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` in a process that no fault touches. Raises `Livelock`."""
        task = Process(self, "client").spawn(work)
        self._run_until(task.done)
        return task.result()

    def drop_finished(self) -> None:
        """A task whose exception nobody has asked for reports it once it is collected."""
        self._tasks = [task for task in self._tasks if not task.done()]

    def wind_up(self) -> None:
        """Lets every task end, those of the dead too, so that none is left for the collector."""
        self.set_exception_handler(lambda *_: None)
        for process in self._parking:
            self.release(process.parked)
        self._winding_up = True
        for _ in range(_LAST_TURNS):
            self.drop_finished()
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                with suppress(Livelock):
                    self.play(asyncio.sleep(1.0))
        self.timers.clear()
        self._due.clear()
        self.close()

    def _run_until(self, done: Callable[[], bool]) -> None:
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            while not done():
                self._run_second(done)
        finally:
            asyncio._set_running_loop(outer)

    def _run_second(self, done: Callable[[], bool]) -> None:
        """Each turn runs what was due when it began. Most have one callback, so a turn makes no call of its own."""
        due, timers, ran = self._due, self.timers, 0
        now, until = self.now, self.now + 1
        try:
            while now < until and not done():
                if ran > MOST_CALLBACKS_A_SECOND:
                    raise Livelock(f"{MOST_CALLBACKS_A_SECOND:,} callbacks ran within a second")
                if not due and timers[0][0] > now:
                    now = self.now = timers[0][0]
                while timers and timers[0][0] <= now:
                    due.append(heappop(timers)[2])
                left = len(due)
                while left:
                    left -= 1
                    handle = due.popleft()
                    if (callback := handle.callback) is None:
                        continue
                    process = handle.context[_PROCESS]
                    if process.holds and not self._winding_up:
                        self._parking[process] = None
                        process.parked.append(handle)
                        continue
                    ran += 1
                    try:
                        if handle.args:
                            handle.context.run(callback, *handle.args)
                        else:
                            handle.context.run(callback)
                    except (Exception, asyncio.CancelledError) as error:
                        message = f"a callback of {process.name} failed"
                        self.call_exception_handler({"message": message, "exception": error})
        finally:
            self.callbacks += ran
