"""Tokens, the users that hosts vouch for, those who are locked out, and the audit trail."""

import base64
import hmac

import msgspec
from msgspec.structs import replace

from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller, Refused, check_user_name, commit, first_result
from hasched.controller.service.listing import parse_cursor
from hasched.model import levels
from hasched.model.api import MAX_PAGE
from hasched.model.api.access import (
    AuditPage,
    AuditQuery,
    AuditView,
    Locked,
    NewToken,
    Revoked,
    TokenRequest,
    Tokens,
    TokenView,
)
from hasched.model.cluster import Token
from hasched.model.commands import CreateToken, Done, LockUser, RequestKey, RevokeToken
from hasched.model.errors import Invalid
from hasched.node import pki
from hasched.node.accounts import is_system_account
from hasched.state import State
from hasched.state.revocations import PAUSED, paused_below
from hasched.state.tokens import with_descendants

OWN_TOKEN_SECONDS = 86_400.0
"""Bounds what somebody can keep after their account on a vouching host is closed."""
JOIN_TOKEN_SECONDS = 86_400.0
MAX_OWN_TOKENS = 100


def bearer(state: State, secret: str, now: float) -> Caller:
    token = state.token_of(pki.token_hash(secret))
    if token is None:
        raise Refused("unauthorized", "the token is unknown or was revoked; ask an admin for a new one")
    if not _valid(token, now):
        raise Refused("unauthorized", "the token has expired; get a new one")
    if token.stamp < paused_below(state):
        raise Refused("unavailable", PAUSED)
    return Caller(token.user, token.role, token)


def _valid(token: Token, now: float) -> bool:
    return token.expires is None or now < token.expires


def relayed(state: State, host: str, user: str, steps_of: str | None, now: float, *, system: bool = False) -> Caller:
    """A local user whom a worker names. `steps_of` is the job, where the request is about a job's steps.

    `system` is the host's word that this is one of its system accounts. A host that runs a user's job can act as that
    user anyway, inside the job, so every host is believed about the owners of its jobs. Nobody is an admin this way.
    """
    if state.is_locked(user):
        raise Refused("forbidden", f"{user} is locked out of this cluster; ask an admin")
    here = state.on_worker[host]
    if steps_of and steps_of.isascii() and steps_of.isdigit() and len(steps_of) <= 16:
        id_ = int(steps_of)
        if id_ in here and state.jobs[id_].user == user:
            return Caller(user, "user", host=host, by_job=True)
    if paused_below(state):
        raise Refused("unavailable", PAUSED)
    vouches = (enrollment := state.enrollments.get(host)) is not None and enrollment.vouch
    if vouches and not (system or is_system_account(user)):
        return Caller(check_user_name(user), "user", host=host)
    if any(state.jobs[id_].user == user for id_ in here):
        return Caller(user, "user", host=host, by_job=True)
    if user == "root":
        return Caller(user, "viewer", host=host)
    if vouches:
        raise Refused("forbidden", f"a host cannot vouch for a system account; {user} must use a token")
    raise Refused(
        "forbidden", f"{user} has no job running on {host}, which is not enrolled to vouch for its users; use a token"
    )


def _view(token: Token) -> TokenView:
    return msgspec.convert(token, TokenView, from_attributes=True)


def tokens(state: State, caller: Caller, now: float) -> Tokens:
    mine = (each for each in state.tokens.values() if _manages(caller, each) and _valid(each, now))
    return Tokens(tokens=tuple(map(_view, sorted(mine, key=lambda token: (token.created, token.id)))))


def _manages(caller: Caller, token: Token) -> bool:
    """A user's name may also stand on a stronger token, which the weaker one must not reach."""
    return caller.admin or (token.user == caller.user and token.role in (caller.role, "viewer"))


async def create_token(
    replica: Replica, caller: Caller, request: TokenRequest, own_secret: str, key: RequestKey | None
) -> NewToken:
    now = replica.wall()
    user = check_user_name(request.user or caller.user)
    role = request.role
    if request.vouch and role != "join":
        raise Invalid("vouch: only a token of the role join can let a host vouch for its users")
    lifetime = request.lifetime or (JOIN_TOKEN_SECONDS if role == "join" else None)
    expires = None if lifetime is None else now + lifetime
    token, secret = pki.new_token(user, role, created=now, expires=expires, note=request.note, vouch=request.vouch)
    token, secret = repeatable(child_of(replica.state, caller, token), secret, own_secret, key)
    result = first_result(replica, caller.user, key)
    if result is None:
        token = token if caller.admin else _own_token(replica.state, caller, token, now)
        result = await commit(replica, caller, CreateToken(token), key)
    token, secret = as_stored(replica.state, result, secret, own_secret, key)
    return NewToken(**msgspec.structs.asdict(_view(token)), secret=secret)


def child_of(state: State, caller: Caller, token: Token) -> Token:
    """A new token ends with whatever its maker came in by."""
    parent = caller.token
    if parent and parent.expires is not None:
        token = replace(token, expires=min(parent.expires, token.expires or parent.expires))
    if state.level < levels.TOKEN_PARENTS:
        return token
    return replace(token, parent=parent.id if parent else "", host=caller.host or "")


def repeatable(token: Token, secret: str, own_secret: str, key: RequestKey | None) -> tuple[Token, str]:
    """No secret is stored, yet a retry must show the same one. So it follows from the caller's own, and the key.

    It also follows from the time of making, so a request that has been forgotten cannot make a revoked token again.
    """
    if not (key and own_secret):
        return token, secret
    made = f"{key.key}\0{key.digest}\0{float(token.created)!r}"
    digest = hmac.digest(own_secret.encode(errors="replace"), made.encode(), "sha256")
    secret = "hs_" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
    hashed = pki.token_hash(secret)
    return replace(token, id=pki.token_id(hashed), hash=hashed), secret


def as_stored(state: State, result: Done, secret: str, own_secret: str, key: RequestKey | None) -> tuple[Token, str]:
    """The token that this try or an earlier one has made, with its secret."""
    if stored := state.tokens.get(result.name):
        secret = repeatable(stored, secret, own_secret, key)[1]
    if stored is None or pki.token_hash(secret) != stored.hash:
        raise Refused("conflict", f"an earlier try made the token {result.name}, whose secret is gone; make another")
    return stored, secret


def _own_token(state: State, caller: Caller, token: Token, now: float) -> Token:
    if not _manages(caller, token):
        raise Refused("forbidden", f"only an admin may make a token of the role {token.role} for {token.user}")
    if sum(each.user == caller.user and _valid(each, now) for each in state.tokens.values()) >= MAX_OWN_TOKENS:
        raise Refused("too_many", f"{caller.user} has {MAX_OWN_TOKENS} tokens already; revoke some")
    longest = now + OWN_TOKEN_SECONDS
    return replace(token, expires=min(longest, token.expires or longest))


async def revoke_token(replica: Replica, caller: Caller, command: RevokeToken, key: RequestKey | None) -> Revoked:
    result = first_result(replica, caller.user, key)
    if result is None:
        id_, token = command.id, replica.state.tokens.get(command.id)
        if token is None or not _manages(caller, token):
            raise Refused("not_found", f"you have no token with the id {id_[:12]!r}; `hasched token list` shows them")
        if caller.token and caller.token.id != id_ and caller.token.id in with_descendants(replica.state, [token]):
            raise Refused("forbidden", f"your token comes from {id_}, so it cannot revoke it; use {id_} itself")
        result = await commit(replica, caller, command, key)
    return Revoked(names=(result.name,), children=result.count)


async def lock_user(replica: Replica, caller: Caller, command: LockUser, key: RequestKey | None) -> Locked:
    result = first_result(replica, caller.user, key)
    if result is None:
        state, user = replica.state, check_user_name(command.user)
        doomed = with_descendants(state, (each for each in state.tokens.values() if each.user == user))
        if command.locked and caller.token and caller.token.id in doomed:
            raise Refused("forbidden", f"your token is {user}'s, or comes from one of theirs, so it cannot lock them")
        result = await commit(replica, caller, command, key)
    return Locked(user=result.name, locked=command.locked, revoked=result.count)


def audit(state: State, query: AuditQuery) -> AuditPage:
    newest = state.header.next_audit - 1
    cursor = parse_cursor(query.cursor)
    first = newest if cursor is None else min(newest, cursor - 1)
    ids = [id_ for id_ in range(first, first - min(query.limit, MAX_PAGE), -1) if id_ in state.audit]
    entries = tuple(msgspec.convert(state.audit[id_], AuditView, from_attributes=True) for id_ in ids)
    return AuditPage(entries=entries, next=str(ids[-1]) if ids and ids[-1] - 1 in state.audit else None)
