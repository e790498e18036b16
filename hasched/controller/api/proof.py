"""The route by which a client makes sure of a controller before it sends its token. See `hasched.model.proof`."""

import asyncio
from contextlib import suppress
from typing import Annotated

from msgspec import Meta

from hasched.controller.api.link import peer_of
from hasched.controller.api.route import Context, Route
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service.base import Refused
from hasched.controller.settings import url_address
from hasched.model import proof
from hasched.model.api import Answer, Request

CATCH_UP_SECONDS = 0.5
"""How long a follower waits for a token that may have just been made."""
_LOOK_EVERY = 0.02

Word = Annotated[str, Meta(max_length=64)]


class ProofQuery(Request, frozen=True):
    token_id: Word
    nonce: Word
    host: Word
    """With `port`, the address that the client's connection goes to."""
    port: int


class Proof(Answer, frozen=True):
    proof: str
    salt: str
    """With which the dashboard seals its token for this process."""


async def prove(ctx: Context) -> Proof:
    query, replica = ctx.query, ctx.parts.replica
    if _is_passed_on(ctx, query):
        raise Refused("forbidden", f"port {query.port} is a controller's, but another process has passed this on")
    with suppress(TimeoutError):
        async with asyncio.timeout(CATCH_UP_SECONDS):
            while query.token_id not in replica.state.tokens and not replica.leading:
                await asyncio.sleep(_LOOK_EVERY)
    if token := replica.state.tokens.get(query.token_id):
        return Proof(proof=proof.server_proof(token.hash, query.nonce, query.host, query.port), salt=ctx.services.salt)
    if not replica.leading and (replica.role != "follower" or replica.leader is None):
        raise Unavailable(replica.why_not_leading())
    raise Refused("unauthorized", "the token is unknown, has expired or was revoked; ask an admin for a new one")


def _is_passed_on(ctx: Context, query: ProofQuery) -> bool:
    """Whether the client has dialled a controller's port, and yet its request has not come straight from there.

    Any other port is a tunnel that its user has set up. So is this member's advertised one, if it listens elsewhere.
    """
    host, port = ctx.request.get_extra_info("sockname", ("", 0))[:2]
    if query.port == port:
        return bool(query.host != host)
    if query.port == url_address(ctx.parts.settings.advertised.url)[1]:
        return peer_of(ctx.request) is not None
    return any(query.port == url_address(view.addresses.url)[1] for view in ctx.parts.members.views())


ROUTES = [
    Route(
        "GET", proof.PATH, "public", prove, "Show that this member knows a token", None, ProofQuery, Proof, local=True
    )
]
