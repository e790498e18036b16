"""Connections between simulated hosts, behind asyncio's own `create_server` and `create_connection`.

They behave as TCP does. Data arrives in order, and each write whole. A partition holds it up, and lets it through once
healed. The sockets of a killed process are closed for it; those of a host without power say nothing until the host is
back and is sent something. No real socket is ever opened.
"""

import asyncio
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import WSMessage, WSMsgType

from hasched_soak.sim.loop import Loop, Process, current

Way = tuple[str, str]
"""From one host to another."""
Factory = Callable[[], asyncio.Protocol]

LOCAL_SECONDS = 0.0001
RETRANSMIT_SECONDS = 1.0


class Socket(asyncio.Transport):
    peer: "Socket"

    def __init__(self, network: "SimNetwork", process: Process, far_host: str) -> None:
        super().__init__({"peercert": {"name": far_host}})
        self.process, self.way = process, (process.host, far_host)
        self._network = network
        self._protocol: asyncio.Protocol | None = None
        self._closed = self._vanished = False
        self._held: list[bytes | None] = []
        self._last_arrival = 0.0
        network.sockets[self] = None

    def attach(self, factory: Factory) -> asyncio.Protocol:
        self._protocol = protocol = factory()
        protocol.connection_made(self)
        return protocol

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._closed:
            self._post(bytes(data))

    def get_write_buffer_size(self) -> int:
        return 0

    def is_closing(self) -> bool:
        return self._closed

    def close(self) -> None:
        if not self._closed:
            self._post(None)
            self.end(None)

    abort = close

    def end(self, error: Exception | None) -> None:
        """This end learns that the connection is over."""
        if not self._closed:
            self._closed = True
            del self._network.sockets[self]
            self.process.deliver(self._network.now, self._lost, error)

    def vanish(self) -> None:
        self._vanished = True
        self._held.clear()
        self.end(None)

    def send_held(self, delay: float) -> None:
        self._last_arrival = max(self._last_arrival, self._network.now + delay)
        held, self._held = self._held, []
        for data in held:
            self._post(data)

    def _post(self, data: bytes | None) -> None:
        """None is the end of the stream."""
        network, peer = self._network, self.peer
        if self.way in network.cuts:
            self._held.append(data)
            network.holding[self] = None
        elif peer._vanished:
            peer._vanished = False
            peer._post(None)
        else:
            if (arrival := network.now + network.latency(self.way)) > self._last_arrival:
                self._last_arrival = arrival
            peer.process.deliver(self._last_arrival, peer._arrive, data)

    def _arrive(self, data: bytes | None) -> None:
        if data is None:
            self.end(None)
        elif self._protocol and not self._closed:
            self._protocol.data_received(data)

    def _lost(self, error: Exception | None) -> None:
        if self._protocol:
            self._protocol.connection_lost(error)


class _Listener:
    def __init__(self, factory: Factory) -> None:
        self.factory, self.process, self.open = factory, current(), True

    def close(self) -> None:
        self.open = False


class SimNetwork(Loop):
    def __init__(self, rng: random.Random, latency: float) -> None:
        """`latency` is the longest usual time from one host to another."""
        super().__init__()
        self.sockets: dict[Socket, None] = {}
        self.holding: dict[Socket, None] = {}
        self._rng, self._latency = rng, latency
        self._listeners: dict[tuple[str, int], _Listener] = {}
        self._names: dict[str, str] = {}
        self.cuts = Counter[Way]()
        self._delays: list[tuple[frozenset[Way], float]] = []

    def blocked(self, way: Way) -> bool:
        return way in self.cuts

    def latency(self, way: Way) -> float:
        if way[0] == way[1]:
            return LOCAL_SECONDS
        seconds = self._latency
        for ways, more in self._delays:
            seconds += more * (way in ways)
        return seconds * (0.3 + 0.7 * self._rng.random())

    @contextmanager
    def cut(self, ways: Iterable[Way]) -> Iterator[None]:
        cuts = Counter(ways)
        self.cuts += cuts
        yield
        self.cuts -= cuts
        for socket in [socket for socket in self.holding if not self.blocked(socket.way)]:
            del self.holding[socket]
            socket.send_held(self._rng.uniform(0, RETRANSMIT_SECONDS))

    @contextmanager
    def delay(self, ways: Iterable[Way], seconds: float) -> Iterator[None]:
        self._delays.append(delay := (frozenset(ways), seconds))
        yield
        self._delays.remove(delay)

    def reset(self, ways: Iterable[Way]) -> None:
        """Breaks the connections at both ends. What is on its way is lost."""
        chosen = set(ways)
        for socket in [socket for socket in self.sockets if socket.way in chosen]:
            for end in (socket, socket.peer):
                end.end(ConnectionResetError("the connection was reset"))

    def kill(self, process: Process, *, power: bool = False) -> None:
        process.kill()
        for socket in [socket for socket in self.sockets if socket.process is process]:
            socket.vanish() if power else socket.close()

    async def getaddrinfo(self, host: Any, port: Any, **_: Any) -> Any:
        """Raft's dialler wants a numeric address. It only ever leads back to the name."""
        numbers = {name: number for number, name in self._names.items()}
        number = numbers.get(host, f"127.0.0.{len(numbers) + 1}")
        self._names[number] = host
        return [(0, 0, 0, "", (number, port))]

    async def create_server(self, protocol_factory: Any, host: Any = None, port: Any = None, **_: Any) -> Any:
        listener = self._listeners[host, port] = _Listener(protocol_factory)
        return listener

    async def create_connection(self, protocol_factory: Any, host: Any = None, port: Any = None, **_: Any) -> Any:
        process, host = current(), self._names.get(host, host)
        out, back = (process.host, host), (host, process.host)
        await asyncio.sleep(self.latency(out) + self.latency(back))
        while self.blocked(out) or self.blocked(back):
            await asyncio.sleep(RETRANSMIT_SECONDS)
        listener = self._listeners.get((host, port))
        if listener is None or not (listener.open and listener.process.alive):
            raise ConnectionRefusedError("the connection was refused")
        near, far = Socket(self, process, host), Socket(self, listener.process, process.host)
        near.peer, far.peer = far, near
        listener.process.deliver(self.now, far.attach, listener.factory)
        return near, near.attach(protocol_factory)


class Messages(asyncio.Protocol):
    """A connection that carries whole messages, with as much of a WebSocket as the product's `Channel` uses."""

    _transport: Socket

    def __init__(self, opened: Callable[["Messages"], object] = bool, lost: Callable[[], object] = bool) -> None:
        self.lost = lost
        self.peer = ""
        self._opened = opened
        self._inbox: deque[bytes] = deque()
        self._reader: asyncio.Future[None] | None = None
        self._ended = False

    @classmethod
    async def dial(cls, host: str, port: int) -> "Messages":
        return (await asyncio.get_running_loop().create_connection(cls, host, port))[1]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, Socket)
        self._transport, self.peer = transport, transport.way[1]
        self._opened(self)

    def data_received(self, data: bytes) -> None:
        self._inbox.append(data)
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self._ended = True
        self._wake()
        self.lost()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def read(self) -> bytes:
        """For one reader at a time."""
        while not self._inbox:
            if self._ended:
                raise ConnectionResetError("the other end hung up")
            self._reader = self._transport.process.loop.create_future()
            await self._reader
        return self._inbox.popleft()

    def write(self, data: bytes) -> None:
        self._transport.write(data)

    def hang_up(self) -> None:
        self._transport.close()

    async def receive(self) -> WSMessage:
        return WSMessage(WSMsgType.BINARY, await self.read(), None)

    async def send_bytes(self, data: bytes) -> None:
        self.write(data)

    async def close(self) -> None:
        self.hang_up()
