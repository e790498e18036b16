"""A follower passes each request to the leader's link port, unchecked, and streams the answer back.

The link port never forwards, so no request can go round in a loop. A request is given up soon after the member that it
went to stops being the leader: that member may be frozen, and would never answer.
"""

import asyncio
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from yarl import URL

from hasched.controller.api.access import bearer
from hasched.controller.api.places import SMALL, Places, write_in_pieces
from hasched.controller.parts import Parts
from hasched.controller.replication.replica import Unavailable
from hasched.node.dials import CONNECT_SECONDS, paced_dials

NOT_LEADER_HEADER = "X-Hasched-Not-Leader"
"""On a 503 of the link port: the request had no effect, and may go to another member."""

# A leader that hands over still finishes the writes that it has taken.
GRACE_SECONDS = 0.25
_BUFFERED = 6 * SMALL
"""For an answer that its client does not read."""
_REQUEST_HEADERS = ("Idempotency-Key", "Content-Type", "Last-Event-ID", "Range")
_HOP_HEADERS = frozenset({"connection", "keep-alive", "transfer-encoding", "date", "server", "upgrade"})


class Forwarder:
    """Passes requests on over one pool of connections, opened at the first of them.

    A forwarded request has no time limit while its target leads, since it may be a long poll or a stream. One task
    watches the leadership, and gives each request whose target has lost it `GRACE_SECONDS` to finish. A failure to
    connect means that nothing was applied; any later one leaves that open.
    """

    def __init__(self, parts: Parts, places: Places) -> None:
        self._parts, self._places = parts, places
        self._session: aiohttp.ClientSession | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._in_flight: dict[asyncio.Timeout, str] = {}

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._session:
            await self._session.close()

    async def forward(self, request: web.Request, body: bytes, leader: str) -> web.StreamResponse:
        """Raises `Unavailable` unless the leader's own answer has begun."""
        try:
            async with asyncio.timeout(None) as limit:
                self._in_flight[limit] = leader
                try:
                    return await self._exchange(request, body, leader)
                finally:
                    del self._in_flight[limit]
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise Unavailable(f"{self._parts.replica.name} cannot reach the leader, {leader}") from None
        except (aiohttp.ClientError, OSError):
            raise Unavailable(f"the leader, {leader}, was lost before it answered", maybe_applied=True) from None

    async def _exchange(self, request: web.Request, body: bytes, leader: str) -> web.StreamResponse:
        scheme = "https" if self._parts.client_tls else "http"
        url = URL(f"{scheme}://{self._parts.members.addresses(leader).link}{request.rel_url}", encoded=True)
        headers = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
        if secret := bearer(request):
            headers["Authorization"] = f"Bearer {secret}"
        async with self._open().request(
            request.method,
            url,
            data=body or None,
            headers=headers,
            allow_redirects=False,
            trace_request_ctx={"member": leader},
        ) as answer:
            if NOT_LEADER_HEADER in answer.headers:
                raise Unavailable(f"{leader} is no longer the leader")
            passed = _end_to_end(answer.headers)
            if answer.content_length is not None and answer.content_length <= SMALL:
                return web.Response(body=await answer.read(), status=answer.status, headers=passed)
            response = web.StreamResponse(status=answer.status, headers=passed)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                with self._places.holding(self._places.answers, len(chunk) + _BUFFERED):
                    await write_in_pieces(response, chunk)
            return response

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._watcher = asyncio.create_task(self._watch())
            self._session = aiohttp.ClientSession(
                # The bounds on requests in flight bound the connections too.
                connector=aiohttp.TCPConnector(ssl=self._parts.client_tls or False, limit=0, use_dns_cache=False),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                read_bufsize=SMALL,
                trace_configs=[paced_dials()],
            )
        return self._session

    async def _watch(self) -> None:
        replica, loop = self._parts.replica, asyncio.get_running_loop()
        while True:
            await replica.changed()
            for limit, leader in self._in_flight.items():
                if not limit.expired() and leader == replica.leader:
                    limit.reschedule(None)
                elif limit.when() is None:
                    limit.reschedule(loop.time() + GRACE_SECONDS)


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_HEADERS}
