"""The controller's end of the stream to one scheduler: a snapshot, then events and messages in the order given.

It sends a slice at a time and yields between slices, so a million jobs never hold the controller's loop. Pings mark
places in the stream, and their echoes keep it within a window of what the scheduler has taken in.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from hasched.model.events import ConfigChanged, Event
from hasched.scheduler.protocol import Events, Message, Ping, Reset, Synced, encode

SLICE = 500
WINDOW = 2 << 20
PING_AFTER = WINDOW // 8
MAX_BACKLOG = 500_000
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
        self._sent = self._pinged = self._acknowledged = 0

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def restart(self, seed: int, snapshot: Iterator[Event]) -> None:
        """Drops all that is unsent, which the snapshot covers."""
        self._queue.clear()
        self._snapshot, self.synced = snapshot, False
        self._emit(Reset(seed))
        self._stirred.set()

    def add(self, events: Iterable[Event]) -> bool:
        """False once the backlog is over its bound; the caller then restarts the stream."""
        self._queue.extend(events)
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
            if events := list(islice(self._snapshot, SLICE)):
                return _without_secrets(events)
            self._snapshot, self.synced = None, True
            return Synced()
        events = []
        while self._queue and len(events) < SLICE:
            item = self._queue[0]
            if isinstance(item, Message) and events:
                break
            self._queue.popleft()
            if isinstance(item, Message):
                return item
            events.append(item)
        return _without_secrets(events)

    def _emit(self, message: Message) -> None:
        line = encode(message)
        self._write(line)
        self._sent += len(line)
        if self._sent - self._pinged >= PING_AFTER or isinstance(message, Synced):
            self.ping()


def _without_secrets(events: list[Event]) -> Events:
    """A receiver's command or address may hold a secret, and all that the scheduler is sent gets recorded."""
    for position, event in enumerate(events):
        if type(event) is ConfigChanged and event.config.notify:
            events[position] = replace(event, config=replace(event.config, notify={}))
    return Events(events)
