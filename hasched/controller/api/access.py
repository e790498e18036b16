"""Who is calling, and whether that is enough for a route.

A certificate is never a user. On the link port, a controller's only lets a forwarded token through, and a worker's lets
it name a local user within the bounds of `service_access.relayed`.
"""

from urllib.parse import unquote

from aiohttp import web

from hasched.controller.api import seals
from hasched.controller.api.link import peer_of
from hasched.controller.api.route import Route
from hasched.controller.replication.replica import Replica
from hasched.controller.service import access as service_access
from hasched.controller.service.base import Caller, Refused
from hasched.controller.workers.hub import barred
from hasched.model import proof
from hasched.model.link import SYSTEM_HEADER, USER_HEADER
from hasched.state import State

ANYBODY = Caller("", "viewer")
_UNSEALED = web.RequestKey("unsealed", str)
_ROLES = {
    "join": {"join", "admin"},
    "backup": {"backup", "admin"},
    "viewer": {"viewer", "user", "admin"},
    "user": {"user", "admin"},
    "admin": {"admin"},
}


def _credentials(request: web.Request, scheme: str) -> str:
    given, _, credentials = request.headers.get("Authorization", "").partition(" ")
    return credentials.strip() if given.lower() == scheme else ""


def unseal(request: web.Request, salt: str, state: State) -> None:
    """After this, a token that came sealed for this process counts as the request's bearer token."""
    if sealed := _credentials(request, "sealed"):
        request[_UNSEALED] = seals.opened(sealed, salt, state.tokens)


def bearer(request: web.Request) -> str:
    return _credentials(request, "bearer") or request.get(_UNSEALED, "")


def no_token(request: web.Request) -> Refused:
    if _UNSEALED in request:
        # The token itself may be good, so the page must not sign out.
        return Refused("unavailable", "the token was not sealed for this controller as it runs now; try again")
    return Refused("unauthorized", "this needs a token; send the header `Authorization: Bearer TOKEN`")


def likely_user(request: web.Request, state: State, *, link: bool) -> str:
    """Whom the request's work counts against; empty for a stranger. It grants nothing, so a follower may lag."""
    if secret := bearer(request):
        token = state.token_of(proof.token_hash(secret))
        return token.user if token else ""
    # No user's name has a colon.
    return unquote(request.headers.get(USER_HEADER, ":node")) if link else ""


def user_to_prove(request: web.Request, state: State) -> str:
    """Over plain HTTP a client asks for a proof before it sends its token, and must not wait among strangers."""
    token = state.tokens.get(request.query.get("token_id", ""))
    return token.user if token else ""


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
        raise no_token(request)
    if caller.role not in _ROLES[route.access]:
        needs = f"{route.method} {route.path} needs the role {route.access}"
        how = f" on the socket of {caller.host}; use a token" if caller.host else ""
        raise Refused("forbidden", f"{needs}, and {caller.user} has the role {caller.role}{how}")
    if caller.by_job and route.path.startswith("/v1/tokens"):
        # What a job may do ends with its attempt, which a token or a revocation would outlast.
        raise Refused("forbidden", f"{caller.host} speaks for {caller.user} only as a job's owner; tokens need a token")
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
