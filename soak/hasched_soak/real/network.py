"""The network between nodes: a TCP proxy on loopback for each way in which one node dials another.

A cut holds bytes back, in one direction, as a lossy route does under TCP: nothing is refused and nothing is lost, and
what was held arrives late once the cut ends, unless the connection is dropped first. Cuts and delays may overlap.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from hasched.deploy.local import HOST

Way = tuple[str, str]
"""From one node to another."""
CHUNK = 1 << 16


class _Condition:
    def __init__(self) -> None:
        self.cuts = 0
        self.delays: list[float] = []
        self.open = asyncio.Event()
        self.open.set()

    def count_cut(self, change: int) -> None:
        self.cuts += change
        (self.open.clear if self.cuts else self.open.set)()

    async def pass_through(self) -> None:
        if self.delays:
            await asyncio.sleep(sum(self.delays))
        await self.open.wait()


class ProxyNetwork:
    """Gives each node its own address for each other node, so that a fault can meet one direction of one pair."""

    def __init__(self) -> None:
        self._conditions: dict[Way, _Condition] = defaultdict(_Condition)
        self._servers: list[asyncio.Server] = []
        self._connections: dict[asyncio.Task[None], tuple[Way, int]] = {}
        self._closed_ports: list[int] = []
        self._routes: dict[tuple[str, str, int], str] = {}

    async def route(self, source: str, target: str, port: int) -> str:
        """The address at which `source` reaches that port of `target`."""
        if (source, target, port) not in self._routes:
            server = await asyncio.start_server(partial(self._accept, (source, target), port), HOST, 0, backlog=512)
            self._servers.append(server)
            self._routes[source, target, port] = f"{HOST}:{server.sockets[0].getsockname()[1]}"
        return self._routes[source, target, port]

    @contextmanager
    def cut(self, ways: Iterable[Way]) -> Iterator[None]:
        conditions = [self._conditions[way] for way in ways]
        for condition in conditions:
            condition.count_cut(1)
        try:
            yield
        finally:
            for condition in conditions:
                condition.count_cut(-1)

    @contextmanager
    def delay(self, ways: Iterable[Way], seconds: float) -> Iterator[None]:
        conditions = [self._conditions[way] for way in ways]
        for condition in conditions:
            condition.delays.append(seconds)
        try:
            yield
        finally:
            for condition in conditions:
                condition.delays.remove(seconds)

    @contextmanager
    def closed(self, port: int) -> Iterator[None]:
        """Whoever dials it is hung up on, and so is whoever has. Its owner's own calls go on."""
        self._closed_ports.append(port)
        for task, (_, dialled) in self._connections.items():
            if dialled == port:
                task.cancel()
        try:
            yield
        finally:
            self._closed_ports.remove(port)

    def drop(self, ways: Iterable[Way]) -> None:
        """Closes the connections between those nodes, whichever dialled, with all that they hold."""
        pairs = {frozenset(way) for way in ways}
        for task, (way, _) in self._connections.items():
            if frozenset(way) in pairs:
                task.cancel()

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        self.drop(way for way, _ in self._connections.values())
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, way: Way, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._connect(way, port, reader, writer))
        self._connections[task] = way, port
        task.add_done_callback(self._connections.pop)
        task.add_done_callback(lambda _: writer.close())

    async def _connect(self, way: Way, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        there, back = self._conditions[way], self._conditions[way[1], way[0]]
        await there.open.wait()
        if port in self._closed_ports:
            return
        try:
            far_reader, far_writer = await asyncio.open_connection(HOST, port)
        except OSError:
            return
        try:
            await asyncio.gather(_carry(reader, far_writer, there), _carry(far_reader, writer, back))
        finally:
            far_writer.close()


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, condition: _Condition) -> None:
    with suppress(OSError):
        while data := await reader.read(CHUNK):
            await condition.pass_through()
            if writer.is_closing():
                break
            writer.write(data)
            await writer.drain()
    # Word that a connection has ended travels like its bytes.
    await condition.pass_through()
    writer.close()
