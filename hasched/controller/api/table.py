"""Every route. One that is not in this table is not served, and one that is has a role and a description."""

from functools import cache

from aiohttp import web

from hasched.controller.api import (
    backup,
    cluster,
    controllers,
    events,
    jobs,
    join,
    openapi,
    proof,
    public,
    recording,
    samples,
    schedules,
    steps,
    streams,
    sweeps,
    tokens,
    usage,
)
from hasched.controller.api.bodies import encode
from hasched.controller.api.route import Context, Route


@cache
def _description() -> bytes:
    return encode(openapi.document(ROUTES))


async def describe(ctx: Context) -> web.Response:
    return web.Response(body=_description(), content_type="application/json")


_MODULES = (
    jobs,
    sweeps,
    streams,
    samples,
    steps,
    schedules,
    cluster,
    controllers,
    tokens,
    join,
    recording,
    usage,
    backup,
    events,
    proof,
    public,
)
ROUTES: list[Route] = [
    *(route for module in _MODULES for route in module.ROUTES),
    Route("GET", "/openapi.json", "public", describe, "This description", answer="application/json", local=True),
]
