"""Certificates for hosts: joining with a token, and renewing.

A joining host has only an address and a token. It first fetches the CA's certificate over a connection that it cannot
verify, with a proof that only a holder of the token's hash can make. The token itself then goes over a verified one.
"""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from msgspec import Meta
from msgspec.structs import replace

from hasched.controller.api.link import peer_of
from hasched.controller.api.route import Context, Route
from hasched.controller.service.base import Refused, done
from hasched.controller.service.controllers import awaited_with
from hasched.controller.workers.hub import barred
from hasched.model.api import Answer, Request
from hasched.model.cluster import Enrollment, Token
from hasched.model.commands import AdmitHost, Enroll
from hasched.model.errors import Invalid
from hasched.model.hostpools import KEY_PREFIX, TOKEN_USER
from hasched.model.proof import BLINDED
from hasched.node import pki
from hasched.node.ca import Authority, check_node_name

PublicKey = Annotated[str, Meta(max_length=4096)]


class TrustQuery(Request, frozen=True):
    token_id: Annotated[str, Meta(max_length=64)]


class Trust(Answer, frozen=True):
    ca: str
    proof: str
    controller: str = ""
    """The one that the token is for. Empty where it enrolls workers."""
    host: str = ""
    """The one that the token is for, where a pool has made it."""


class JoinRequest(Request, frozen=True):
    name: str
    public_key: PublicKey


class RenewRequest(Request, frozen=True):
    public_key: PublicKey


class Certified(Answer, frozen=True):
    certificate: str
    controllers: tuple[str, ...]
    """Their link addresses."""
    endpoints: tuple[str, ...]
    settings: dict[str, Any] = {}
    """For the worker of a pool's host: what the pool says that it offers."""


async def trust(context: Context) -> Trust:
    token = context.parts.replica.state.tokens.get(context.query.token_id)
    if token is None or token.role not in ("join", "admin"):
        raise Refused("unauthorized", "this is no join token of this cluster; make one with `hasched token create`")
    if token.hash.startswith(BLINDED):
        raise Refused("unauthorized", "this token is from before the restore; make one with `hasched token create`")
    ca = await asyncio.to_thread((context.parts.folder / pki.CA_FILE).read_text)
    member = awaited_with(context.parts.replica.state, token.id)
    host = token.note if token.user == TOKEN_USER else ""
    return Trust(ca=ca, proof=pki.trust_proof(token.hash, ca), controller=member.name if member else "", host=host)


async def join(context: Context) -> Certified:
    name, key, state = context.body.name, _public_key(context.body.public_key), context.parts.replica.state
    check_node_name(name)
    if context.caller.token and (member := awaited_with(state, context.caller.token.id)):
        raise Invalid(f"this token is for the controller {member.name}, whose host needs hasched 0.2.0 or later")
    if context.caller.token and context.caller.token.user == TOKEN_USER:
        return await _join_pool(context, context.caller.token, key)
    # A restore under a new authority clears the journal, which frees the name.
    if name in state.workers and state.workers[name].journal and name not in state.enrollments:
        raise Refused("conflict", f"a worker is named {name} already; choose another name, or revoke that one first")
    answer = await _certify(context, name, key)
    vouch = bool(context.caller.token and context.caller.token.vouch)
    await context.commit(Enroll(Enrollment(name, pki.public_key_id(key), vouch), joining=True))
    return answer


async def _join_pool(context: Context, token: Token, key: ec.EllipticCurvePublicKey) -> Certified:
    name, replica = context.body.name, context.parts.replica
    if name != token.note:
        raise Refused("forbidden", f"this token is for the host {token.note} alone; leave out --name")
    answer = await _certify(context, name, key, pooled=True)
    host = replica.state.pool_hosts.get(name)
    done(await replica.commit(AdmitHost(name, token.id, pki.public_key_id(key))))
    assert host
    offer = {"cpus": host.promised.cpus, "mem": host.promised.mem_mb, "tags": host.promised.tags}
    return replace(answer, settings=dict(offer))


async def renew(context: Context) -> Certified:
    """The key stays the same, so a renewal frees no worker from a revocation, whichever member signs it."""
    peer, key = peer_of(context.request), _public_key(context.body.public_key)
    if peer is None or peer.role != "worker" or peer.key.removeprefix(KEY_PREFIX) != pki.public_key_id(key):
        raise Refused("forbidden", "only a worker can renew, on the link port, and only for its own key")
    if problem := barred(context.parts.replica.state, peer.name, peer.key):
        raise Refused("forbidden", problem)
    return await _certify(context, peer.name, key, pooled=peer.key.startswith(KEY_PREFIX))


async def _certify(context: Context, name: str, key: ec.EllipticCurvePublicKey, *, pooled: bool = False) -> Certified:
    certificate = await asyncio.to_thread(_sign, context.parts.folder, name, key, pooled)
    places = [view.addresses for view in context.parts.members.views()]
    return Certified(
        certificate=certificate,
        controllers=tuple(place.link for place in places),
        endpoints=tuple(place.url for place in places),
    )


def _sign(folder: Path, name: str, key: ec.EllipticCurvePublicKey, pooled: bool) -> str:
    return Authority.load(folder).sign(pki.Identity("worker", name), key, pooled=pooled).decode()


def _public_key(pem: str) -> ec.EllipticCurvePublicKey:
    try:
        key = load_pem_public_key(pem.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise Invalid("public_key must be a P-256 public key in PEM")
    return key


ROUTES = [
    Route(
        "GET", "/v1/join", "public", trust, "The CA's certificate, for a joining host", query=TrustQuery, answer=Trust
    ),
    Route("POST", "/v1/join", "join", join, "Enroll a host and sign its key", body=JoinRequest, answer=Certified),
    Route(
        "POST",
        "/v1/renew",
        "public",
        renew,
        "Renew the calling worker's certificate",
        body=RenewRequest,
        answer=Certified,
        local=True,
    ),
]
