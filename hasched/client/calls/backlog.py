"""Which call goes to which of a pool's jobs, and what becomes of it when that job or its process dies. No I/O.

Calls wait in *lines*: one for `submit`, and one for each `map`. The lines take turns. A job is sent about `AHEAD`
seconds of work at once, judged by its last calls, so quick calls travel in batches and slow ones singly. The caller
holds one lock around all of this.
"""

import itertools
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

AHEAD = 0.05
MAX_CALLS_SENT = 2000
MAX_BYTES_SENT = 4 << 20
"""To one job and unanswered, unless it is a single call."""
MAX_BYTES_UNREAD = 128 << 20
"""A map whose reader is so far behind gets no turn."""


@dataclass(eq=False)
class Line:
    calls: deque["Call"] = field(default_factory=deque)
    unread: int = 0
    """Bytes of results that a map's reader has yet to take."""
    paced: bool = True

    @property
    def open(self) -> bool:
        return bool(self.calls) and not (self.paced and self.unread > MAX_BYTES_UNREAD)


@dataclass(eq=False, slots=True)
class Call:
    function: bytes
    arguments: bytes
    line: Line
    size: int
    """The bytes that are its own. A map's calls share their function."""
    future: Future[Any] = field(default_factory=Future)
    deaths: int = 0
    alone: bool = False
    """It was in a job or process that died. It now travels by itself, so that a further death is surely its own."""
    result_size: int = 0


@dataclass(eq=False)
class Load:
    """What one job has been sent and has not answered, in the order in which it will run."""

    calls: dict[int, Call] = field(default_factory=dict)
    size: int = 0
    limit: int = 1
    seconds: float = 0.0
    """A running mean of what its calls took."""

    def took(self, seconds: float) -> None:
        self.seconds += (seconds - self.seconds) / 8
        self.limit = max(min(int(AHEAD / max(self.seconds, 1e-6)), self.limit + 1, MAX_CALLS_SENT), 1)

    def pop(self, number: int) -> Call:
        call = self.calls.pop(number)
        self.size -= call.size
        return call

    def has_room(self, call: Call) -> bool:
        first = next(iter(self.calls.values()), None)
        if first is None:
            return True
        fits = len(self.calls) < self.limit and self.size + call.size <= MAX_BYTES_SENT
        return fits and not (call.alone or first.alone)


class Backlog:
    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._numbers = itertools.count()
        self._again = Line(paced=False)
        self._lines: deque[Line] = deque()
        """Those that have calls."""

    def __len__(self) -> int:
        return len(self._again.calls) + sum(len(line.calls) for line in self._lines)

    @property
    def has_work(self) -> bool:
        return self._next_line() is not None

    def add(self, call: Call) -> None:
        if not call.line.calls:
            self._lines.append(call.line)
        call.line.calls.append(call)

    def take(self, load: Load, jobs: int) -> list[tuple[int, Call]]:
        """Moves calls to one of so many jobs, up to its part of those that wait."""
        taken: list[tuple[int, Call]] = []
        part = -(-len(self) // jobs)
        while len(taken) < part and (line := self._next_line()) and load.has_room(line.calls[0]):
            call = line.calls.popleft()
            if line is not self._again and not line.calls:
                self._lines.remove(line)
            if line is self._again or call.future.set_running_or_notify_cancel():
                load.calls[number := next(self._numbers)] = call
                load.size += call.size
                taken.append((number, call))
        self._lines.rotate(-1)
        return taken

    def _next_line(self) -> Line | None:
        return next((line for line in (self._again, *self._lines) if line.open), None)

    def unstarted(self, load: Load, number: int) -> None:
        load.limit = 1
        self._again.calls.append(load.pop(number))

    def died(self, load: Load, number: int) -> list[Call]:
        """Its process died under the call. Returns it if that was its last try."""
        call = load.pop(number)
        call.deaths, call.alone = call.deaths + 1, True
        if call.deaths > self._retries:
            return [call]
        self._again.calls.append(call)
        return []

    def lost(self, load: Load) -> list[Call]:
        """The job is gone, perhaps with answers. Any of its calls may have run, but only a lone one is to blame."""
        if len(load.calls) == 1 or not self._retries:
            return [call for number in list(load.calls) for call in self.died(load, number)]
        for number, call in list(load.calls.items()):
            call.alone = True
            self.unstarted(load, number)
        return []

    def unstarted_futures(self) -> list[Future[Any]]:
        return [call.future for line in self._lines for call in line.calls]

    def drop_cancelled(self) -> None:
        for line in list(self._lines):
            while line.calls and line.calls[0].future.cancelled():
                line.calls.popleft().future.set_running_or_notify_cancel()
            if not line.calls:
                self._lines.remove(line)

    def clear(self) -> list[Call]:
        """Returns the calls that nobody has cancelled, which can no longer be."""
        calls = list(self._again.calls)
        calls += [call for line in self._lines for call in line.calls if call.future.set_running_or_notify_cancel()]
        for line in (self._again, *self._lines):
            line.calls.clear()
        self._lines.clear()
        return calls
