"""The way of a request from the socket to its handler.

A request is some user's from its first moment, or a stranger's if this member does not know its token. It takes one of
that user's `places`, and all its work waits for that user's turn on the loop. The leader serves it and a follower
forwards it. During an election it waits, and is tried again while that is safe.

Nothing that the leader says is stale. A read takes a barrier first. A write is proven current by its own commit, and
takes a barrier only where it is refused before that.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial

from aiohttp import web

from hasched.controller.api import access, bodies
from hasched.controller.api.connections import HTTP_OPTIONS, Connection
from hasched.controller.api.forward import NOT_LEADER_HEADER, Forwarder
from hasched.controller.api.link import link_handler
from hasched.controller.api.places import SMALL, TLS_PIECE, write_in_pieces
from hasched.controller.api.route import Context, Route, Services
from hasched.controller.api.table import ROUTES
from hasched.controller.parts import Parts
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service.base import Caller, Refused, request_key
from hasched.model.api import MAX_BODY
from hasched.model.api.cluster import NoLeader
from hasched.model.errors import Invalid, nearest

ELECTION_SECONDS = 2.0
RETRY_SECONDS = 0.1
SEND_SECONDS = 60.0
"""For a client to take a large answer."""
DISCARD_SECONDS = 1.0
_BYTES_A_VALUE = 100
"""What a value of a JSON body takes once it is decoded."""
_STARTED = web.RequestKey("started", bool)
_AS_LEADER = web.RequestKey("as_leader", bool)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def build_apps(parts: Parts) -> tuple[web.Application, web.Application]:
    """The applications of the API port and of the link port."""
    server = Server(parts)
    return server.app(link=False), server.app(link=True)


def runner_for(app: web.Application) -> web.AppRunner:
    return web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.5, **HTTP_OPTIONS)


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
        self._places = self._services.places
        self._forwarder = Forwarder(parts, self._places)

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
        app.router.add_route("*", "/{path:(?s:.*)}", partial(self._no_route, link))
        app.on_response_prepare.append(partial(self._on_prepare, link))
        return app

    async def _close_links(self, _: web.Application) -> None:
        self._parts.hub.close()

    async def _on_prepare(self, link: bool, request: web.Request, response: web.StreamResponse) -> None:
        request[_STARTED] = True
        if request.secure and _swells(request, response, link) and not self._places.may_swell(request.task):
            response.force_close()
            response.headers["Connection"] = "close"
        response.headers["X-Content-Type-Options"] = "nosniff"
        if url := self._parts.members.leader_url:
            response.headers["X-Hasched-Leader"] = url
        if _AS_LEADER in request:
            response.headers["X-Hasched-Controllers"] = self._parts.members.voter_urls

    def _handler(self, route: Route, link: bool) -> Handler:
        observe = self._services.metrics.observer(route.method, route.path, timed=not route.slow)

        async def handle(request: web.Request) -> web.StreamResponse:
            began = time.perf_counter()
            try:
                response = await self._admit(request, route, link)
            except Exception as error:
                response = self._failure(request, route, error, link)
            observe(response.status, time.perf_counter() - began)
            return response

        return handle

    def _failure(self, request: web.Request, route: Route, error: Exception, link: bool) -> web.StreamResponse:
        if _STARTED in request:
            # Too late for a status. Cutting the connection tells the client that the answer is incomplete.
            if not isinstance(error, ConnectionError | TimeoutError):
                bodies.describe(error)
            if request.transport:
                request.transport.abort()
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

    def _user_of(self, request: web.Request, link: bool) -> str:
        user = access.likely_user(request, self._replica.state, link=link)
        if user and isinstance(request.protocol, Connection):
            request.protocol.used_by(user)
        return user

    async def _admit(self, request: web.Request, route: Route, link: bool) -> web.StreamResponse:
        access.unseal(request, self._services.salt, self._replica.state)
        user, shares = self._user_of(request, link), self._services.shares
        if route.access == "public" and route.local and not request.body_exists:
            # Probes must be answered however busy the member is.
            user = user or access.user_to_prove(request, self._replica.state)
            return await shares.run((user, route.path), self._respond(request, route, link))
        kind = "stream" if route.slow else "write" if route.writes else "read"
        size = (request.content_length or route.max_body) if request.body_exists else 0
        try:
            if size > route.max_body:
                raise bodies.too_large(route.max_body)
            if not link and route.access != "public" and not access.bearer(request):
                raise access.no_token(request)
            size += len(request.path) + sum(map(len, request.headers.values()))
            self._places.enter(user, kind, size)
        except Refused as refusal:
            return await self._turn_away(request, user, partial(bodies.failure, refusal))
        try:
            return await shares.run((user, kind), self._respond(request, route, link))
        finally:
            self._places.leave(user, kind, size)

    async def _turn_away(self, request: web.Request, user: str, word: Callable[[], web.Response]) -> web.Response:
        """A refusal waits for a turn too, or its client could ask again and again at no cost. It keeps no body."""

        async def refuse() -> web.Response:
            return word()

        with suppress(TimeoutError, ConnectionError, web.RequestPayloadError):
            async with asyncio.timeout(DISCARD_SECONDS):
                await request.release()
        return await self._services.shares.run((user, "refusal"), refuse()) if request.content.at_eof() else word()

    async def _no_route(self, link: bool, request: web.Request) -> web.StreamResponse:
        return await self._turn_away(request, self._user_of(request, link), partial(_no_such_route, request.path))

    async def _respond(self, request: web.Request, route: Route, link: bool) -> web.StreamResponse:
        try:
            response = await (self._serve if route.local else self._dispatch)(request, route, link)
            if (response.content_length or 0) > SMALL and not response.prepared:
                await self._send_large(request, route, response)
        except Exception as error:
            return self._failure(request, route, error, link)
        return response

    async def _send_large(self, request: web.Request, route: Route, response: web.StreamResponse) -> None:
        """It counts against its user until their client has taken it."""
        try:
            with self._places.holding(self._places.answers, response.content_length or 0):
                async with asyncio.timeout(SEND_SECONDS):
                    await response.prepare(request)
                    if isinstance(response, web.Response) and isinstance(body := response.body, bytes):
                        await write_in_pieces(response, body if request.method != "HEAD" else b"")
                        response.body = None
                    await response.write_eof()
        except Refused as refusal:
            if route.writes:
                raise Unavailable(str(refusal), maybe_applied=True) from None
            raise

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
            with ExitStack() as held:
                answer = await route.handler(await self._context(request, route, link, held))
        except (Refused, Invalid):
            if not route.local and (route.writes or self._replica.state is not state):
                await self._replica.barrier()
            raise
        if not route.writes and not route.local and self._replica.state is not state:
            # The state that passed the barrier is gone, and one that is being rebuilt may still be empty.
            raise Unavailable(f"{self._replica.name} reloaded its state while it answered")
        return answer if isinstance(answer, web.StreamResponse) else bodies.respond(answer)

    async def _context(self, request: web.Request, route: Route, link: bool, held: ExitStack) -> Context:
        caller = self._authorize(request, route, link)
        query = bodies.decode_query(request, route.query) if route.query else None
        data, body, key = b"", None, None
        if route.body:
            term, applied = self._replica.term, self._replica.applied
            if len(data := await bodies.read_body(request)) > route.max_body:
                raise bodies.too_large(route.max_body)
            if len(data) > SMALL:
                held.enter_context(self._places.holding(self._places.working, _BYTES_A_VALUE * data.count(b",")))
            body = bodies.decode_body(data, route.body)
            if len(data) > SMALL:
                await asyncio.sleep(0)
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


def _swells(request: web.Request, response: web.StreamResponse, link: bool) -> bool:
    """On the link port the answer counts too, since a follower or an agent reads it."""
    if isinstance(response, web.WebSocketResponse):
        return False
    size = response.content_length
    large_answer = size > TLS_PIECE if size is not None else response.chunked or "Transfer-Encoding" in response.headers
    return max(request.content_length or 0, request.content.total_bytes) > TLS_PIECE or (link and large_answer)


def _no_such_route(path: str) -> web.Response:
    methods = sorted({route.method for route in ROUTES if route.matches(path)})
    if not methods:
        path = path[:200]
        return bodies.failure(Refused("not_found", f"no route {path!r}; {nearest(path, {r.path for r in ROUTES})}"))
    response = bodies.failure(Refused("method_not_allowed", f"this route takes {' or '.join(methods)}"))
    response.headers["Allow"] = ", ".join(methods)
    return response
