"""Stand-ins for time, disks and the network, so that real nodes can run in one process, repeatably by seed."""

import asyncio
import contextvars
import math
import random
import selectors
from collections.abc import Callable, Sequence
from typing import Any

from hasched_raft.membership import Membership
from hasched_raft.protocols import Entry, Link, Listener, LogState


class _Clock(selectors.SelectSelector):
    """Where a real loop would sleep, time jumps."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("every task is waiting, and no timer is set")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop without I/O or threads. Blocking work runs on the loop, `work_delay()` seconds after its call."""

    def __init__(self, work_delay: Callable[[], float] = lambda: 0.001) -> None:
        self._clock = _Clock()
        self.work_delay = work_delay
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = self.create_future()

        def work() -> None:
            if not future.cancelled():
                try:
                    future.set_result(func(*args))
                except Exception as error:
                    future.set_exception(error)

        self.call_later(self.work_delay(), work)
        return future


class MemoryLog:
    """A LogStore. It is a bootstrap one, unless given a state such as `LogState(rejoining=True)`."""

    def __init__(self, state: LogState | None = None, entries: Sequence[Entry] = ()) -> None:
        self.state = state or LogState()
        self.entries = list(entries)
        self.error: Exception | None = None
        """Set it to have writes fail."""
        self.writes = 0

    def load(self) -> tuple[LogState, list[Entry]]:
        return self.state, list(self.entries)

    def write(self, state: LogState, entries: Sequence[Entry]) -> None:
        if self.error is not None:
            raise self.error
        del self.entries[: state.base[0] - self.state.base[0]]
        self.entries[state.last_index - len(entries) - state.base[0] :] = entries
        self.state = state
        self.writes += 1

    def after_power_cut(self) -> "MemoryLog":
        """What the next start finds. A write that is still under way reaches only the old object."""
        return MemoryLog(self.state, self.entries)


class MemorySource:
    """A SnapshotSource."""

    def __init__(self, data: bytes, position: tuple[int, int]) -> None:
        self.data = data
        self.position = position
        self.size = len(data)
        self.closed = False

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset : offset + size]

    def close(self) -> None:
        self.closed = True


class MemorySink:
    """A SnapshotSink."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.finished = False
        self.closed = False

    def write(self, data: bytes) -> None:
        self.data += data

    def finish(self) -> None:
        self.finished = True

    def close(self) -> None:
        self.closed = True


class MemoryHub:
    """The wires between MemoryNetworks. Change its attributes at any time to inject faults."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.delay = (0.0002, 0.001)
        self.loss = 0.0
        self.repeats = 0.0
        self.in_order = True
        self.blocked: set[tuple[str, str]] = set()
        """Pairs of sender and receiver between which everything is silently lost."""
        self.tap: Callable[[str, str, bytes], bytes | None] | None = None
        """Sees each message as it is sent, and returns what to deliver."""
        self.attached: dict[str, MemoryNetwork] = {}
        self._last_arrival: dict[tuple[str, str], float] = {}

    def network(self, name: str, info: Callable[[], bytes] = bytes) -> "MemoryNetwork":
        """For one start of one member."""
        return MemoryNetwork(self, name, info)

    def cut(self, one: str, other: str) -> None:
        self.blocked |= {(one, other), (other, one)}

    def heal(self) -> None:
        self.blocked.clear()

    def unplug(self, name: str, *, silently: bool = False) -> None:
        """The member is gone. Its peers see their connections close, unless it went as in a power cut."""
        gone = self.attached.pop(name, None)
        if gone is None:
            return
        gone.listener = None
        for other in self.attached.values():
            if not silently:
                self.carry(name, other, other.on_closed, gone)

    def carry(self, sender: str, receiver: "MemoryNetwork", arrive: Callable[..., None], *arguments: object) -> None:
        pair = (sender, receiver.name)
        if pair in self.blocked:
            return
        loop = asyncio.get_running_loop()
        when = loop.time() + self.rng.uniform(*self.delay)
        if self.in_order:
            # Timers that are due at the same time run in no given order.
            when = self._last_arrival[pair] = max(when, math.nextafter(self._last_arrival.get(pair, 0.0), math.inf))
        loop.call_at(when, arrive, *arguments, context=receiver.context)


class MemoryNetwork:
    """A Network. A peer counts as connected from its start, or its first message, until it is seen to go."""

    def __init__(self, hub: MemoryHub, name: str, info: Callable[[], bytes]) -> None:
        self.name = name
        self.listener: Listener | None = None
        self.context: contextvars.Context | None = None
        self._hub = hub
        self._info = info
        self._peers: dict[str, MemoryNetwork] = {}

    async def start(self, listener: Listener) -> None:
        hub = self._hub
        hub.unplug(self.name, silently=True)
        self.listener, self.context = listener, contextvars.copy_context()
        for other in hub.attached.values():
            hub.carry(self.name, other, other.on_opened, self)
            hub.carry(other.name, self, self.on_opened, other)
        hub.attached[self.name] = self

    async def stop(self) -> None:
        if self.listener is not None:
            self._hub.unplug(self.name)

    def send(self, peer: str, message: bytes) -> None:
        hub = self._hub
        if self.listener is None:
            return
        tapped = message if hub.tap is None else hub.tap(self.name, peer, message)
        receiver = hub.attached.get(peer)
        if tapped is None or receiver is None or hub.rng.random() < hub.loss:
            return
        for _ in range(2 if hub.rng.random() < hub.repeats else 1):
            hub.carry(self.name, receiver, receiver.on_message, self, tapped)

    def link(self, peer: str) -> Link:
        other = self._peers.get(peer)
        if other is None or other.listener is None or (peer, self.name) in self._hub.blocked:
            return Link(problem="it cannot be reached")
        return Link(True, other._info(), asyncio.get_running_loop().time())

    def set_members(self, committed: Membership, latest: Membership) -> None:
        """Whoever is on the hub reaches everybody else."""

    def on_opened(self, other: "MemoryNetwork") -> None:
        if self.listener is not None and other.listener is not None and self._peers.get(other.name) is not other:
            self._peers[other.name] = other
            self.listener.connected(other.name)

    def on_closed(self, other: "MemoryNetwork") -> None:
        if self.listener is not None and self._peers.get(other.name) is other:
            del self._peers[other.name]
            self.listener.disconnected(other.name)

    def on_message(self, other: "MemoryNetwork", message: bytes) -> None:
        self.on_opened(other)
        if self.listener is not None:
            self.listener.received(other.name, message)
