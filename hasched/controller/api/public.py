"""What any member answers with no token and no quorum: its health, its metrics, and the dashboard's files."""

from functools import cache
from importlib.resources import files

from aiohttp import web

from hasched.controller.api.bodies import respond
from hasched.controller.api.route import Context, Route
from hasched.controller.service.base import Refused
from hasched.model.api.cluster import Health

_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def healthz(ctx: Context) -> Health:
    return ctx.services.status.health()


async def readyz(ctx: Context) -> web.Response:
    health = ctx.services.status.health()
    return respond(health, 200 if health.ready else 503)


async def metrics(ctx: Context) -> web.Response:
    return web.Response(body=ctx.services.metrics.render(), headers={"Content-Type": _PROMETHEUS})


@cache
def _files() -> dict[str, bytes]:
    """Read all at once, so that an upgrade on disk never mixes two releases, and a request never names a path."""
    entries = (files("hasched") / "web").iterdir()
    return {each.name: each.read_bytes() for each in entries if each.name.rpartition(".")[2] in _MEDIA_TYPES}


async def page(ctx: Context) -> web.Response:
    name = ctx.request.match_info.get("name", "index.html")
    if name not in _files():
        raise Refused("not_found", f"the dashboard has no file {name[:80]!r}")
    media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
    return web.Response(body=_files()[name], content_type=media_type, charset="utf-8", headers=_PAGE_HEADERS)


ROUTES = [
    Route("GET", "/healthz", "public", healthz, "Show this member's own view", answer=Health, local=True),
    Route("GET", "/readyz", "public", readyz, "Succeed if this member can serve", answer=Health, local=True),
    Route("GET", "/metrics", "public", metrics, "Prometheus metrics", answer="text/plain", local=True),
    Route("GET", "/", "public", page, "The dashboard", answer="text/html", local=True),
    Route("GET", "/static/{name}", "public", page, "A file of the dashboard", answer="*/*", local=True),
]
