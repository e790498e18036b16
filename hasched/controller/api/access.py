"""Who is calling, and whether that is enough for a route.

A certificate is never a user. On the link port, a controller's only lets a forwarded token through, and a worker's lets
it name a local user within the bounds of `service_access.relayed`.
"""

from urllib.parse import unquote

from aiohttp import web

from hasched.controller.api.link import peer_of
from hasched.controller.api.route import Route
from hasched.controller.replication.replica import Replica
from hasched.controller.service import access as service_access
from hasched.controller.service.base import Caller, Refused
from hasched.controller.workers.hub import barred
from hasched.model.link import SYSTEM_HEADER, USER_HEADER

ANYBODY = Caller("", "viewer")
_ROLES = {
    "join": {"join", "admin"},
    "backup": {"backup", "admin"},
    "viewer": {"viewer", "user", "admin"},
    "user": {"user", "admin"},
    "admin": {"admin"},
}


def bearer(request: web.Request) -> str:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def no_token() -> Refused:
    return Refused("unauthorized", "this needs a token; send the header `Authorization: Bearer TOKEN`")


def authorize(request: web.Request, route: Route, replica: Replica, *, link: bool) -> Caller:
    if route.access == "public":
        return ANYBODY
    worker = _relaying_worker(request, replica) if link else None
    if secret := bearer(request):
        caller = service_access.bearer(replica.state, secret, replica.wall())
    elif worker and (user := request.headers.get(USER_HEADER)):
        job = request.match_info["id"] if route.steps else None
        system = SYSTEM_HEADER in request.headers
        caller = service_access.relayed(replica.state, worker, unquote(user), job, replica.wall(), system=system)
    else:
        raise no_token()
    if caller.role not in _ROLES[route.access]:
        raise Refused(
            "forbidden",
            f"{route.method} {route.path} needs the role {route.access}, and {caller.user} has the role {caller.role}",
        )
    return caller


def _relaying_worker(request: web.Request, replica: Replica) -> str | None:
    peer = peer_of(request)
    if peer is None:
        raise Refused("forbidden", "this port is for the cluster's own nodes")
    if peer.role == "controller":
        return None
    if problem := barred(replica.state, peer.name, peer.key):
        raise Refused("forbidden", problem)
    return peer.name
