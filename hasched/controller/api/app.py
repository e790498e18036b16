"""The way of a request from the socket to its handler.

A request takes a place under one of three bounds, so that readers and streams cannot crowd out writes. The leader
serves it and a follower forwards it. During an election it waits, and is tried again while that is safe. A stranger,
whose token this member cannot confirm, gets no place until the body is here, and waits for it under a smaller bound.

Nothing that the leader says is stale. A read takes a barrier first. A write is proven current by its own commit, and
takes a barrier only where it is refused before that.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from hasched.controller.api import access, bodies
from hasched.controller.api.forward import NOT_LEADER_HEADER, Forwarder
from hasched.controller.api.link import link_handler
from hasched.controller.api.route import Context, Route, Services
from hasched.controller.api.table import ROUTES
from hasched.controller.parts import Parts
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service.base import Caller, Refused, request_key
from hasched.model.api import MAX_BODY
from hasched.model.api.cluster import NoLeader
from hasched.model.errors import Invalid, nearest

log = logging.getLogger(__name__)

ELECTION_SECONDS = 2.0
RETRY_SECONDS = 0.1
MAX_IN_FLIGHT = {"read": 512, "write": 2048, "stream": 8192}
MAX_BYTES_IN_FLIGHT = 128 * 2**20
MAX_STRANGERS = 128
MAX_STRANGER_BYTES = 32 * 2**20
_LARGE_BODY = 64 * 1024
_STARTED = web.RequestKey("started", bool)
_AS_LEADER = web.RequestKey("as_leader", bool)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def build_apps(parts: Parts) -> tuple[web.Application, web.Application]:
    """The applications of the API port and of the link port."""
    server = Server(parts)
    return server.app(link=False), server.app(link=True)


def runner_for(app: web.Application) -> web.AppRunner:
    log.addFilter(_is_own_fault)
    # Bodies are not decompressed, so that their bound holds for what is really kept in memory.
    return web.AppRunner(
        app, logger=log, access_log=None, handler_cancellation=True, shutdown_timeout=0.5, auto_decompress=False
    )


def _is_own_fault(record: logging.LogRecord) -> bool:
    """The report of a malformed request quotes it, token and all. The client is told, and the log is not."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


class Server:
    """Takes each request through four stages: admit, dispatch, serve and describe a failure.

    `_admit` counts it against the bounds for as long as it lasts. `_dispatch` serves it here or forwards it, and tries
    again during an election, but never once the answer has begun, nor a write without a key that may have applied.
    `_serve` takes the barrier, checks the caller, decodes the request and calls the route's handler. Whatever is raised
    becomes an error with a code, or cuts the connection if the answer has begun.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._replica = parts.replica
        self._services = Services.of(parts)
        self._forwarder = Forwarder(parts)
        self._in_flight = dict.fromkeys(MAX_IN_FLIGHT, 0)
        self._bytes_in_flight = 0
        self._strangers = self._stranger_bytes = 0

    def app(self, *, link: bool) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY + 1)
        for route in ROUTES:
            app.router.add_route(route.method, route.path, handler := self._handler(route, link))
            if route.access == "public" and route.method == "GET":
                app.router.add_route("HEAD", route.path, handler)
        if link:
            app.router.add_route("GET", "/link", link_handler(self._parts.hub))
            app.on_shutdown.append(self._close_links)
        else:
            app.on_cleanup.append(lambda _: self._forwarder.close())
        app.router.add_route("*", "/{path:(?s:.*)}", _no_route)
        app.on_response_prepare.append(self._on_prepare)
        return app

    async def _close_links(self, _: web.Application) -> None:
        self._parts.hub.close()

    async def _on_prepare(self, request: web.Request, response: web.StreamResponse) -> None:
        request[_STARTED] = True
        response.headers["X-Content-Type-Options"] = "nosniff"
        if url := self._parts.members.leader_url:
            response.headers["X-Hasched-Leader"] = url
        if _AS_LEADER in request and (urls := self._parts.members.changed_urls):
            response.headers["X-Hasched-Controllers"] = urls

    def _handler(self, route: Route, link: bool) -> Handler:
        kind = "stream" if route.slow else "write" if route.writes else "read"
        observe = self._services.metrics.observer(route.method, route.path, timed=not route.slow)

        async def handle(request: web.Request) -> web.StreamResponse:
            began = time.perf_counter()
            try:
                response = await self._admit(request, route, kind, link)
            except Exception as error:
                response = self._failure(request, route, error, link)
            observe(response.status, time.perf_counter() - began)
            return response

        return handle

    def _failure(self, request: web.Request, route: Route, error: Exception, link: bool) -> web.StreamResponse:
        if _STARTED in request:
            # Too late for a status. Cutting the connection tells the client that the answer is incomplete.
            if not isinstance(error, ConnectionError):
                bodies.describe(error)
            if request.transport:
                request.transport.close()
            return web.Response(status=503)
        if not isinstance(error, Unavailable):
            return bodies.failure(error)
        if route.path == "/v1/status":
            own = (self._services.status.own_view(),)
            response = bodies.respond(NoLeader(error=bodies.describe(error), leader=None, controllers=own), 503)
        else:
            response = bodies.failure(error)
        if link and not self._replica.leading and not error.maybe_applied:
            response.headers[NOT_LEADER_HEADER] = "1"
        return response

    async def _admit(self, request: web.Request, route: Route, kind: str, link: bool) -> web.StreamResponse:
        size = (request.content_length or MAX_BODY) if request.body_exists else 0
        if size > MAX_BODY:
            raise bodies.too_large()
        if route.access == "public" and route.local and not route.body:
            # Probes must be answered however busy the member is.
            return await self._serve(request, route, link)
        if not link and route.access != "public" and not access.bearer(request):
            raise access.no_token()
        counted = size if size > _LARGE_BODY else 0
        if not link and not request.content.is_eof() and self._is_stranger(request, route):
            await self._read_apart(request, counted)
        if self._in_flight[kind] >= MAX_IN_FLIGHT[kind] or self._bytes_in_flight + counted > MAX_BYTES_IN_FLIGHT:
            raise Refused("overloaded", f"{self._replica.name} has too many {kind}s in flight; try again shortly")
        self._in_flight[kind] += 1
        self._bytes_in_flight += counted
        try:
            return await (self._serve if route.local else self._dispatch)(request, route, link)
        finally:
            self._in_flight[kind] -= 1
            self._bytes_in_flight -= counted

    def _is_stranger(self, request: web.Request, route: Route) -> bool:
        """No ground to refuse, since a follower may lag. A member that decides refuses before it reads a body."""
        if route.access == "public":
            return True
        if route.local or self._replica.leading:
            return False
        try:
            self._authorize(request, route, link=False)
        except Refused:
            return True
        return False

    async def _read_apart(self, request: web.Request, size: int) -> None:
        """The request keeps the body, for whoever reads it next."""
        if self._strangers >= MAX_STRANGERS or self._stranger_bytes + size > MAX_STRANGER_BYTES:
            message = f"{self._replica.name} awaits too many bodies from callers it does not know; try again shortly"
            raise Refused("overloaded", message)
        self._strangers += 1
        self._stranger_bytes += size
        try:
            await bodies.read_body(request)
        finally:
            self._strangers -= 1
            self._stranger_bytes -= size

    async def _dispatch(self, request: web.Request, route: Route, link: bool) -> web.StreamResponse:
        deadline, maybe_applied = None, False
        while True:
            try:
                return await self._try(request, route, link)
            except Unavailable as error:
                now = asyncio.get_running_loop().time()
                deadline = deadline or now + ELECTION_SECONDS
                maybe_applied |= error.maybe_applied and route.writes
                unsafe = _STARTED in request or (maybe_applied and "Idempotency-Key" not in request.headers)
                elsewhere = link and self._replica.leader != self._replica.name
                if unsafe or elsewhere or now >= deadline:
                    outcome = "the write may or may not have been applied" if maybe_applied else "nothing was changed"
                    message = f"{error}; {outcome}" if route.writes else str(error)
                    raise Unavailable(message, maybe_applied=maybe_applied) from None
            await self._pause()

    async def _try(self, request: web.Request, route: Route, link: bool) -> web.StreamResponse:
        replica = self._replica
        if replica.leading:
            request[_AS_LEADER] = True
            return await self._serve(request, route, link)
        if link or replica.leader in (None, replica.name):
            raise Unavailable(replica.why_not_leading())
        body = await bodies.read_body(request)
        if (leader := replica.leader) is None or leader == replica.name:
            raise Unavailable(replica.why_not_leading())
        return await self._forwarder.forward(request, body, leader)

    async def _pause(self) -> None:
        try:
            async with asyncio.timeout(RETRY_SECONDS):
                await self._replica.changed()
        except TimeoutError:
            pass

    async def _serve(self, request: web.Request, route: Route, link: bool) -> web.StreamResponse:
        if not route.writes and not route.local:
            await self._replica.barrier()
        state = self._replica.state
        try:
            answer = await route.handler(await self._context(request, route, link))
        except (Refused, Invalid):
            if not route.local and (route.writes or self._replica.state is not state):
                await self._replica.barrier()
            raise
        if not route.writes and not route.local and self._replica.state is not state:
            # The state that passed the barrier is gone, and one that is being rebuilt may still be empty.
            raise Unavailable(f"{self._replica.name} reloaded its state while it answered")
        return answer if isinstance(answer, web.StreamResponse) else bodies.respond(answer)

    async def _context(self, request: web.Request, route: Route, link: bool) -> Context:
        caller = self._authorize(request, route, link)
        query = bodies.decode_query(request, route.query) if route.query else None
        data, body, key = b"", None, None
        if route.body:
            term, applied = self._replica.term, self._replica.applied
            data = await bodies.read_body(request)
            if len(data) > _LARGE_BODY:
                async with self._services.bulk:
                    body = bodies.decode_body(data, route.body)
            else:
                body = bodies.decode_body(data, route.body)
            if (term, applied) != (self._replica.term, self._replica.applied):
                # The token may have been revoked while the body was on its way.
                caller = self._authorize(request, route, link)
        if route.writes and (given := request.headers.get("Idempotency-Key")) is not None:
            key = request_key(given, route.method.encode(), request.path.encode(errors="replace"), data)
        again = partial(self._reauthorize, request, route, link)
        return Context(request, self._parts, self._services, caller, body, query, key, again)

    def _authorize(self, request: web.Request, route: Route, link: bool) -> Caller:
        return access.authorize(request, route, self._replica, link=link)

    async def _reauthorize(self, request: web.Request, route: Route, link: bool) -> None:
        if not route.local:
            await self._replica.barrier()
        self._authorize(request, route, link)


async def _no_route(request: web.Request) -> web.StreamResponse:
    methods = sorted({route.method for route in ROUTES if route.matches(request.path)})
    if not methods:
        path = request.path[:200]
        return bodies.failure(Refused("not_found", f"no route {path!r}; {nearest(path, {r.path for r in ROUTES})}"))
    response = bodies.failure(Refused("method_not_allowed", f"this route takes {' or '.join(methods)}"))
    response.headers["Allow"] = ", ".join(methods)
    return response
