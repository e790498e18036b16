"""The controller's end of the stream to one scheduler: a snapshot, then events and messages in the order given.

It sends a slice at a time and yields between slices, so a million jobs never hold the controller's loop. Pings mark
places in the stream, and their echoes keep it within a window of what the scheduler has taken in.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from hasched.model.config import without_secrets
from hasched.model.events import ConfigChanged, Event, JobChanged
from hasched.scheduler.protocol import Events, Message, Ping, Reset, Synced, encode

SLICE = 500
"""Events of ordinary size."""
WINDOW = 2 << 20
PING_AFTER = WINDOW // 8
MAX_BACKLOG = 500_000
MOST_BULK = 10 * SLICE
"""Beyond this much in large events, the feed counts as burdened."""
LINGER = 0.1
"""How long a follower gathers events. Nothing waits on its scheduler, and one wake-up is cheaper than many."""


class Feed:
    """`Reset`, the snapshot, `Synced`, then the queue in order, never more than a window ahead of the last echo."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.eager = False
        self.synced = False
        self._write = write
        self._snapshot: Iterator[Event] | None = None
        self._queue: deque[Event | Message] = deque()
        self._stirred = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._sent = self._pinged = self._acknowledged = self._bulk = 0

    @property
    def backlog(self) -> int:
        return len(self._queue)

    @property
    def burdened(self) -> bool:
        return self.synced and self._bulk > MOST_BULK

    def restart(self, seed: int, snapshot: Iterator[Event]) -> None:
        """Drops all that is unsent, which the snapshot covers."""
        self._queue.clear()
        self._bulk = 0
        self._snapshot, self.synced = snapshot, False
        self._emit(Reset(seed))
        self._stirred.set()

    def add(self, events: Iterable[Event]) -> bool:
        """False once the backlog is over its bound; the caller then restarts the stream."""
        for event in events:
            self._queue.append(event)
            self._bulk += _bulk(event)
        if self._queue and self.eager:
            self._stirred.set()
        elif self._queue and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(LINGER, self._stop_lingering)
        return len(self._queue) <= MAX_BACKLOG

    def send(self, message: Message) -> None:
        self._queue.append(message)
        self._stirred.set()

    def ping(self) -> None:
        self._pinged = self._sent
        self._write(encode(Ping(self._sent)))

    def acknowledge(self, mark: int) -> None:
        self._acknowledged = mark
        self._stirred.set()

    def _stop_lingering(self) -> None:
        self._timer = None
        self._stirred.set()

    async def run(self) -> None:
        while True:
            await self._stirred.wait()
            self._stirred.clear()
            while (self._snapshot or self._queue) and self._sent - self._acknowledged < WINDOW:
                self._emit(self._next_message())
                if self._snapshot or self._queue:
                    await asyncio.sleep(0)

    def _next_message(self) -> Message:
        if self._snapshot:
            if events := _slice(self._snapshot):
                return _without_secrets(events)
            self._snapshot, self.synced = None, True
            return Synced()
        if isinstance(first := self._queue[0], Message):
            self._queue.popleft()
            return first
        return _without_secrets(_slice(self._queued_events()))

    def _queued_events(self) -> Iterator[Event]:
        while self._queue and not isinstance(event := self._queue[0], Message):
            self._queue.popleft()
            self._bulk -= _bulk(event)
            yield event

    def _emit(self, message: Message) -> None:
        line = encode(message)
        self._write(line)
        self._sent += len(line)
        if self._sent - self._pinged >= PING_AFTER or isinstance(message, Synced):
            self.ping()


def _bulk(event: Event) -> int:
    """By how many ordinary events it is larger than one."""
    if type(event) is not JobChanged:
        return 0
    needs = event.job.needs
    if not (needs.only_hosts or needs.include_hosts or needs.exclude_hosts or needs.requests or event.job.elements):
        return 0
    names = len(needs.only_hosts) + len(needs.include_hosts) + len(needs.exclude_hosts)
    return (names + len(event.job.elements or ())) // 10 + sum(map(len, needs.requests)) // 500


def _slice(events: Iterator[Event]) -> list[Event]:
    taken, left = [], SLICE
    for event in events:
        taken.append(event)
        left -= 1 + _bulk(event)
        if left <= 0:
            break
    return taken


def _without_secrets(events: list[Event]) -> Events:
    """All that the scheduler is sent gets recorded."""
    for position, event in enumerate(events):
        if type(event) is ConfigChanged:
            events[position] = replace(event, config=without_secrets(event.config))
    return Events(events)
