"""The product's API server on the simulated network: its own routes, bounds, retries and forwarding, less aiohttp.

A request and its answer are one message each, on a connection of their own.
"""

import asyncio
import re
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import msgspec
from aiohttp import web

from hasched.controller.api.app import Server
from hasched.controller.api.forward import NOT_LEADER_HEADER, Forwarder
from hasched.controller.api.table import ROUTES
from hasched.controller.parts import Parts
from hasched.controller.replication.replica import Unavailable
from hasched.controller.workers.hub import CertifiedNode
from hasched.node.dials import CONNECT_SECONDS
from hasched_soak.clients import ApiAnswer, ApiRequest, NoAnswer
from hasched_soak.sim.network import Messages

API_PORT, FORWARD_PORT = 7700, 7703
SECRET = "hs_simulated"
PATIENCE = 3.0
"""Of a client, for one try."""

_PATTERNS = [re.compile(f"{route.method} " + re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", route.path)) for route in ROUTES]


class _Sent(msgspec.Struct, array_like=True):
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes


class _Returned(msgspec.Struct, array_like=True):
    status: int
    body: bytes
    not_leader: bool


_encode = msgspec.msgpack.Encoder().encode
_SENT, _RETURNED = msgspec.msgpack.Decoder(_Sent), msgspec.msgpack.Decoder(_Returned)


@lru_cache(maxsize=1024)
def _route_of(method: str, path: str) -> tuple[int, re.Match[str]]:
    line = f"{method} {path}"
    return next((place, found) for place, each in enumerate(_PATTERNS) if (found := each.fullmatch(line)))


class _SimRequest(dict[object, object]):
    """As much of aiohttp's request as the server uses."""

    content = SimpleNamespace(is_eof=lambda: True)
    protocol = None

    def __init__(self, sent: _Sent, match_info: dict[str, str], peer: str) -> None:
        self.sent, self.match_info, self.peer = sent, match_info, CertifiedNode("controller", peer)
        self.method, self.path, self.headers = sent.method, sent.path, sent.headers
        self.query = self.query_string = sent.query
        self.content_length, self.body_exists = len(sent.body), bool(sent.body)

    async def read(self) -> bytes:
        return self.sent.body


def peer_of(request: _SimRequest) -> CertifiedNode:
    """Stands in for reading a certificate."""
    return request.peer


async def _exchange(connection: Messages, sent: _Sent) -> _Returned:
    try:
        connection.write(_encode(sent))
        return _RETURNED.decode(await connection.read())
    finally:
        connection.hang_up()


class _Forwarder(Forwarder):
    async def _exchange(self, request: Any, body: bytes, leader: str) -> web.StreamResponse:
        self._watcher = self._watcher or asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await Messages.dial(leader, FORWARD_PORT)
        except OSError:
            raise Unavailable(f"the leader, {leader}, cannot be reached") from None
        returned = await _exchange(connection, request.sent)
        if returned.not_leader:
            raise Unavailable(f"{leader} is no longer the leader")
        return web.Response(body=returned.body, status=returned.status)


class Api(Server):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._forwarder = _Forwarder(parts, self._places)
        self._handler_at = cache(lambda place, link: self._handler(ROUTES[place], link))

    async def _send_large(self, *_: object) -> None:
        """An answer is one message, however large."""

    async def listen(self) -> None:
        for port, link in ((API_PORT, False), (FORWARD_PORT, True)):
            factory = partial(Messages, partial(self._accept, link))
            await asyncio.get_running_loop().create_server(factory, self._replica.name, port)

    def _accept(self, link: bool, connection: Messages) -> None:
        # As on the real ports, a handler is cancelled when its client hangs up.
        connection.lost = asyncio.create_task(self._answer(connection, link)).cancel

    async def _answer(self, connection: Messages, link: bool) -> None:
        try:
            sent = _SENT.decode(await connection.read())
        except ConnectionError:
            return
        place, match = _route_of(sent.method, sent.path)
        request: Any = _SimRequest(sent, match.groupdict(), connection.peer)
        response: Any = await self._handler_at(place, link)(request)
        returned = _Returned(response.status, response.body, NOT_LEADER_HEADER in response.headers)
        connection.write(_encode(returned))


class SimulatedGateway:
    async def send(self, controller: str, request: ApiRequest) -> ApiAnswer:
        headers = {"Authorization": f"Bearer {request.token or SECRET}"} | (
            {"Idempotency-Key": request.key} if request.key else {}
        )
        body = b"" if request.body is None else msgspec.json.encode(request.body)
        sent, connection = _Sent(request.method, request.path, request.query or {}, headers, body), None
        try:
            async with asyncio.timeout(PATIENCE):
                connection = await Messages.dial(controller, API_PORT)
                returned = await _exchange(connection, sent)
        except OSError as error:
            raise NoAnswer(str(error) or "no answer in time", sent=connection is not None) from None
        return ApiAnswer(returned.status, msgspec.json.decode(returned.body))
