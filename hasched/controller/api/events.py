"""Server-sent events. A stream ends when its leader or its token does; the client asks again with `Last-Event-ID`."""

import asyncio
from contextlib import suppress

from aiohttp import web

from hasched.controller.api.bodies import encode
from hasched.controller.api.places import SMALL, write_in_pieces
from hasched.controller.api.route import REAUTHORIZE_EVERY, Context, Route
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service.base import Refused
from hasched.controller.service.events import EventPosition, event_of, parse_position
from hasched.model.api.events import EventsQuery, JobEvent

EVENTS_A_TURN = 500
TICK_SECONDS = 1.0
GATHER_SECONDS = 0.05
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}


async def events(ctx: Context) -> web.StreamResponse:
    last = ctx.request.headers.get("Last-Event-ID")
    position = parse_position(last) if last else ctx.services.feed.end
    response = web.StreamResponse(headers=_HEADERS)
    await response.prepare(ctx.request)
    with suppress(Unavailable, Refused):
        await response.write(f"retry: 1000\nid: {position}\n\n".encode())
        await _follow(ctx, response, position)
    return response


async def _follow(ctx: Context, response: web.StreamResponse, position: EventPosition) -> None:
    feed, places, loop = ctx.services.feed, ctx.services.places, asyncio.get_running_loop()
    due = loop.time() + REAUTHORIZE_EVERY
    while ctx.parts.replica.leading:
        if loop.time() >= due:
            await ctx.reauthorize()
            # It keeps the connection alive, and moves the client past events that it did not ask for.
            await response.write(f"id: {position}\n\n".encode())
            due = loop.time() + REAUTHORIZE_EVERY
        if position == feed.end:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    await feed.moved()
            continue
        data, position = _next_events(ctx, position)
        caught_up = position == feed.end
        if data:
            with places.holding(places.answers, len(data) + SMALL):
                await write_in_pieces(response, data)
        pause = TICK_SECONDS if "tick" in ctx.query.kinds else GATHER_SECONDS
        await asyncio.sleep(pause if caught_up else 0)


def _next_events(ctx: Context, position: EventPosition) -> tuple[bytes, EventPosition]:
    feed, query = ctx.services.feed, ctx.query
    if set(query.kinds) == {"tick"}:
        return _frame(feed.end, "tick", b"{}"), feed.end
    if not feed.covers(position):
        return _frame(feed.end, "reset", b"{}"), feed.end
    rows, frames = feed.after(position, EVENTS_A_TURN), []
    for at, row in rows:
        kind, event = event_of(row)
        if kind in query.kinds and not (query.user and isinstance(event, JobEvent) and event.user != query.user):
            frames.append(_frame(at, kind, encode(event)))
    if len(rows) == EVENTS_A_TURN:
        return b"".join(frames), rows[-1][0]
    if "tick" in query.kinds:
        frames.append(_frame(feed.end, "tick", b"{}"))
    return b"".join(frames), feed.end


def _frame(position: EventPosition, kind: str, data: bytes) -> bytes:
    return f"id: {position}\nevent: {kind}\ndata: ".encode() + data + b"\n\n"


ROUTES = [
    Route(
        "GET",
        "/v1/events",
        "viewer",
        events,
        "Follow changes",
        query=EventsQuery,
        answer="text/event-stream",
        slow=True,
    )
]
