"""A pool's `map`, whose memory is bounded however many inputs it has.

Inputs are taken only so far ahead of the reader, and on the reader's thread. As with any executor, every call is made
unless the reader stops early: what nobody has read when the pool is shut down is submitted then.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import Any, TypeVar

from hasched.client.calls.backlog import Call, Line
from hasched.client.calls.common import Arguments
from hasched.client.calls.lane import Board

T = TypeVar("T")

MAX_INPUTS_AHEAD = 20_000
MAX_BYTES_AHEAD = 128 << 20


class Feed:
    """Submits a map's chunks in order. Whatever their size, `least` of them are under way, to keep every job busy."""

    def __init__(
        self, board: Board, put: Callable[[Line, Arguments], Call], chunks: Iterator[list[Arguments]], least: int
    ) -> None:
        self.wanted = True
        """Whether anybody may yet read the results."""
        self._board, self._put, self._least = board, put, least
        self._chunks: Iterator[list[Arguments]] | None = chunks
        self._line = Line()
        self._lock = threading.RLock()
        self._ahead: deque[tuple[Call, int]] = deque()
        self._inputs = self._bytes = 0

    @property
    def settled(self) -> bool:
        """Whether all its calls have been sent to jobs."""
        return self._chunks is None and not self._line.calls

    def top_up(self, everything: bool = False) -> None:
        with self._lock:
            while self._chunks and (everything or self._has_room()):
                if (chunk := next(self._chunks, None)) is None:
                    self._chunks = None
                else:
                    self._ahead.append((call := self._put(self._line, tuple(chunk)), len(chunk)))
                    self._inputs, self._bytes = self._inputs + len(chunk), self._bytes + call.size

    def _has_room(self) -> bool:
        return len(self._ahead) < self._least or (self._inputs < MAX_INPUTS_AHEAD and self._bytes < MAX_BYTES_AHEAD)

    def results(self, deadline: float | None) -> Iterator[Any]:
        while True:
            with self._lock:
                self.top_up()
                if not self._ahead:
                    return
                future = self._ahead[0][0].future
            values = future.result(None if deadline is None else deadline - time.monotonic())
            self._pass_first()
            yield from values

    def _pass_first(self) -> None:
        with self._lock:
            call, inputs = self._ahead.popleft()
            self._inputs, self._bytes = self._inputs - inputs, self._bytes - call.size
        with self._board.lock:
            call.line.unread -= call.result_size
            self._board.offer()

    def finish(self) -> None:
        """Submits the rest. Results that nobody can read are dropped as they come."""
        while not self.wanted and self._chunks and self._ahead:
            futures.wait([self._ahead[0][0].future])
            self._pass_first()
            self.top_up()
        self.top_up(everything=True)
        self.unpace()

    def stop(self, error: BaseException | None = None) -> None:
        """Takes no more inputs. A reader who gets that far is told so with `error`."""
        with self._lock:
            if self._chunks and error:
                self._ahead.append((call := Call(b"", b"", self._line, 0), 0))
                call.future.set_exception(error)
            self._chunks = None
        self.unpace()

    def cancel(self) -> None:
        self.stop()
        for call, _ in list(self._ahead):
            call.future.cancel()

    def unpace(self) -> None:
        with self._board.lock:
            self._line.paced = False
            self._board.offer()


class Results(Iterator[T]):
    """The results in order. Leaving it early cancels the calls that have not started, as with any executor."""

    def __init__(self, feed: Feed, deadline: float | None, total: int | None, progress: bool) -> None:
        self._feed, self._total = feed, total
        self._values = _read(feed, deadline, total, progress)

    def __next__(self) -> T:
        value: T = next(self._values)
        return value

    def __len__(self) -> int:
        """Of the whole map, for a progress bar such as tqdm's."""
        if self._total is None:
            raise TypeError("the inputs of this map have no length")
        return self._total

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._values.close()
        self._feed.cancel()

    def __del__(self) -> None:
        self._feed.wanted = False


def _read(feed: Feed, deadline: float | None, total: int | None, progress: bool) -> Generator[Any, None, None]:
    values = feed.results(deadline)
    try:
        if progress:
            from rich.console import Console
            from rich.progress import track

            yield from track(values, "map", total, console=Console(stderr=True))
        else:
            yield from values
    finally:
        feed.cancel()
