"""The connections of the API port, shared by user.

A connection is a stranger's until a request on it shows a known token. A new one is never turned away, since it may be
anybody's. Room for it is made by closing the least recently used one of the strangers, or of whoever has the most. The
port is accepted from here because a connection must count, and can be closed, while its TLS handshake is still open.

A handshake costs as much as ten requests, and nobody knows yet whose it is. So one begins in each turn of the loop,
the newest first: whoever connects after a burst does not wait for it.
"""

import asyncio
import logging
import os
import resource
import socket
import ssl
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 16_384
MAX_FOR_A_USER = 4096
"""A user's further connections count as strangers'."""
MAX_STRANGERS = 2048
BACKLOG = 2048
DESCRIPTORS = 65_536
OWN_DESCRIPTORS = 512
"""Kept for the controller's files, its peers and its workers."""
_ACCEPTS_A_TURN = 32
_PAUSE_SECONDS = 0.1
STRANGER = ""

# Bodies are not decompressed, so that their bound holds for what is really kept in memory.
HTTP_OPTIONS: dict[str, Any] = {
    "logger": log,
    "access_log": None,
    "auto_decompress": False,
    "max_headers": 64,
    "read_bufsize": 32 * 1024,
}


def _is_own_fault(record: logging.LogRecord) -> bool:
    """The report of a malformed request quotes it, token and all. The client is told, and the log is not."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


log.addFilter(_is_own_fault)


def room_for_connections() -> int:
    """Raises the limit on descriptors. A forwarded request takes two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_CONNECTIONS, max(soft - OWN_DESCRIPTORS, soft // 2) // 2)


class Connection(web.RequestHandler):
    opening: "asyncio.Task[object]"

    def __init__(self, port: "Port", server: web.Server) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **HTTP_OPTIONS)
        self._port = port

    def used_by(self, user: str) -> None:
        self._port.file(self, user)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._port.forget(self)
        super().connection_lost(exc)


class Port:
    def __init__(self, server: web.Server, tls: ssl.SSLContext | None, most: int) -> None:
        self._server, self._tls, self._most = server, tls, most
        self._loop = asyncio.get_running_loop()
        self._owners: dict[Connection, str] = {}
        self._by_owner: dict[str, OrderedDict[Connection, None]] = {}
        """Each owner's, the least recently used first."""
        self._handshakes: list[asyncio.Future[None]] = []

    @asynccontextmanager
    async def listening(self, host: str | None, port: int) -> AsyncIterator[None]:
        bound = await self._loop.create_server(asyncio.Protocol, host, port, reuse_address=True, start_serving=False)
        listeners = [socket.socket(fileno=os.dup(each.fileno())) for each in bound.sockets]
        bound.close()
        with ExitStack() as stack:
            for listener in listeners:
                stack.enter_context(listener).listen(BACKLOG)
                listener.setblocking(False)
                self._watch(listener)
                stack.callback(self._loop.remove_reader, listener.fileno())
            yield

    def _watch(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            try:
                accepted = listener.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                # Out of descriptors or memory, which trying again at once would not cure.
                self._loop.remove_reader(listener.fileno())
                self._loop.call_later(_PAUSE_SECONDS, self._watch, listener)
                return
            self._make_room()
            self._open(accepted)

    def _open(self, accepted: socket.socket) -> None:
        connection = Connection(self, self._server)
        connection.opening = asyncio.create_task(self._connect(connection, accepted))
        connection.opening.add_done_callback(partial(self._opened, connection))
        self._enter(connection, STRANGER)

    async def _connect(self, connection: Connection, accepted: socket.socket) -> None:
        if self._tls:
            turn: asyncio.Future[None] = self._loop.create_future()
            self._loop.add_reader(accepted.fileno(), self._line_up, accepted, turn)
            try:
                await turn
            except asyncio.CancelledError:
                self._loop.remove_reader(accepted.fileno())
                accepted.close()
                raise
        await self._loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)

    def _line_up(self, accepted: socket.socket, turn: "asyncio.Future[None]") -> None:
        """The client has spoken."""
        self._loop.remove_reader(accepted.fileno())
        if not self._handshakes:
            self._loop.call_soon(self._begin_handshake)
        elif len(self._handshakes) > 2 * MAX_STRANGERS:
            self._handshakes = [each for each in self._handshakes if not each.done()]
        self._handshakes.append(turn)

    def _begin_handshake(self) -> None:
        if not (turn := self._handshakes.pop()).done():
            turn.set_result(None)
        if self._handshakes:
            self._loop.call_soon(self._begin_handshake)

    def _opened(self, connection: Connection, opening: "asyncio.Task[object]") -> None:
        if opening.cancelled() or opening.exception():
            self.forget(connection)

    def _make_room(self) -> None:
        if len(self._by_owner.get(STRANGER, ())) >= MAX_STRANGERS:
            crowd = self._by_owner[STRANGER]
        elif len(self._owners) >= self._most:
            crowd = max(self._by_owner.values(), key=len)
        else:
            return
        self.forget(oldest := next(iter(crowd)))
        if oldest.transport:
            oldest.transport.abort()
        else:
            # By then the task has begun, and so closes its socket.
            self._loop.call_soon(oldest.opening.cancel)

    def file(self, connection: Connection, user: str) -> None:
        if (owner := self._owners.get(connection)) is None:
            return
        if owner != user and len(self._by_owner.get(user, ())) < MAX_FOR_A_USER:
            self.forget(connection)
            self._enter(connection, user)
        else:
            self._by_owner[owner].move_to_end(connection)

    def _enter(self, connection: Connection, owner: str) -> None:
        self._owners[connection] = owner
        self._by_owner.setdefault(owner, OrderedDict())[connection] = None

    def forget(self, connection: Connection) -> None:
        if (owner := self._owners.pop(connection, None)) is not None:
            del self._by_owner[owner][connection]
            if not self._by_owner[owner]:
                del self._by_owner[owner]
