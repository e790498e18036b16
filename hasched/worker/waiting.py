"""Waiting without holding up the keeper's loop: for a condition, or for a blocking call in a thread."""

import asyncio
import contextlib
import errno
import signal
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT)
"""Left to the loop's own thread. Another might pass one on only after the loop has taken a job's exit for its own."""

T = TypeVar("T")


class Condition:
    """A condition variable for one loop, so with no lock: whoever changes something notifies; waiters look again."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, predicate: Callable[[], object]) -> None:
        while not predicate():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.add(waiter)
            try:
                await waiter
            finally:
                self._waiters.discard(waiter)

    async def within(self, seconds: float, predicate: Callable[[], object]) -> bool:
        if seconds > 0 and not predicate():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.until(predicate)
        return bool(predicate())


class Threads:
    """A pool in which work starts at once or is refused.

    The standard pool queues work behind a thread that hangs, and when the host is out of processes it raises yet
    keeps the work for later, which could start a command twice.
    """

    def __init__(self, most: int, ready: int = 0) -> None:
        """`ready` threads start now, so that work within that number is never refused."""
        self._loop = asyncio.get_running_loop()
        self._work: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]] = SimpleQueue()
        self._unstarted = most
        self._idle = 0
        for _ in range(ready):
            self._grow()

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Raises `OSError`, with the work not done, where no thread is to be had."""
        if not self._idle:
            self._grow()
        self._idle -= 1
        future = self._loop.create_future()
        self._work.put((work, future))
        return future

    def _grow(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self._unstarted:
                threading.Thread(target=self._serve, daemon=True).start()
                self._unstarted -= 1
                self._idle += 1
                return
        raise OSError(errno.EAGAIN, "no thread is free")

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
        while True:
            work, future = self._work.get()
            value, failure = None, None
            try:
                value = work()
            except Exception as error:
                failure = error
            # Work that hung may return after the loop has closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._finish, future, value, failure)

    def _finish(self, future: asyncio.Future[Any], value: object, error: Exception | None) -> None:
        self._idle += 1
        if future.cancelled():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(value)
