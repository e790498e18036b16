"""Tokens, and locking users out.

Tokens form trees: each names the token that it was made with. Revoking one takes its whole tree, so nothing that was
made with a leaked token outlasts it. No revocation may leave the cluster without an admin. A locked user has no token
and gets none, but for the admin token of a recovery or a restore, which is the operator's whatever name it bears.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from hasched.model import commands, levels
from hasched.model.cluster import Token
from hasched.model.commands import Done
from hasched.state.handlers import handler
from hasched.state.store import State
from hasched.state.txn import Refused, Txn, clip

MAX_TOKENS = 100_000
MAX_LOCKED = 5000
"""They are in the header, which every entry sums."""


@handler(for_anybody=True)
def create(txn: Txn, command: commands.CreateToken) -> Done:
    _check_own(txn, command.token)
    add(txn, command.token)
    _audit(txn, "create_token", command.token)
    return Done(name=command.token.id)


def add(txn: Txn, token: Token) -> None:
    state = txn.state
    # By the steady time, so that a leader far in the future drops no token that is still good.
    now = min(txn.now, state.header.steady_time)
    for id_ in sorted(id_ for id_, each in state.tokens.items() if each.expires is not None and each.expires <= now):
        txn.put("tokens", id_, None)
    _check_maker(state, token)
    if token.id in state.tokens or token.hash in state.token_by_hash:
        raise Refused("conflict", f"there is a token {token.id} already; try again")
    if len(state.tokens) >= MAX_TOKENS:
        raise Refused("too_many", f"the cluster holds {MAX_TOKENS:,} tokens, the most that it can; revoke some")
    txn.put("tokens", token.id, replace(token, created=token.created or txn.now, stamp=_new_stamp(txn)))


def _new_stamp(txn: Txn) -> int:
    if txn.state.level >= levels.KEPT_REVOCATIONS:
        txn.head(stamp=max(txn.state.header.stamp + 1, int(txn.now * 1000)))
    return txn.state.header.stamp


def note_revocation(txn: Txn) -> int:
    """Has the workers get a new access list. Returns its stamp."""
    txn.head(revoked_at=_new_stamp(txn))
    return txn.state.header.revoked_at


def _check_maker(state: State, token: Token) -> None:
    """The request may have been on its way while its maker lost access."""
    if state.is_locked(token.user):
        raise Refused("forbidden", f"{token.user} is locked out; `hasched user unlock` lets them in again")
    host = state.enrollments.get(token.host)
    if (token.parent and token.parent not in state.tokens) or (host and host.revoked):
        raise Refused("forbidden", "the token or host that asked for this token has been revoked")


@handler(for_anybody=True)
def revoke(txn: Txn, command: commands.RevokeToken) -> Done:
    state = txn.state
    if (token := state.tokens.get(command.id)) is None:
        raise Refused("not_found", f"there is no token {clip(command.id, 80)!r}; see `hasched token list`")
    _check_own(txn, token)
    if command.keep_children:
        if not txn.privileged:
            raise Refused("forbidden", "only an admin may keep the tokens that were made with a revoked one")
        for id_ in sorted(id_ for id_, each in state.tokens.items() if each.parent == token.id):
            txn.put("tokens", id_, replace(state.tokens[id_], parent=token.parent, host=token.host))
    others = _remove(txn, [token]) - 1
    more = ", keeping its children" if command.keep_children else f", and {others} made with it" if others else ""
    _audit(txn, "revoke_token", token, more)
    return Done(name=token.id, count=others)


def revoke_vouched(txn: Txn, host: str) -> None:
    _remove(txn, [each for each in txn.state.tokens.values() if each.host == host])


@handler()
def lock(txn: Txn, command: commands.LockUser) -> Done:
    state, user = txn.state, command.user
    if state.is_locked(user) == command.locked:
        return Done(name=user)
    if command.locked and len(state.header.locked) >= MAX_LOCKED:
        raise Refused("too_many", f"{MAX_LOCKED:,} users are locked out, the most that can be; unlock some who left")
    txn.head(locked=tuple(sorted({*state.header.locked} ^ {user})))
    revoked = _remove(txn, [each for each in state.tokens.values() if each.user == user and command.locked])
    txn.audit("lock_user" if command.locked else "unlock_user", user + f", revoking {revoked} tokens" * bool(revoked))
    return Done(name=user, count=revoked)


def with_descendants(state: State, roots: Iterable[Token]) -> dict[str, Token]:
    """By id, in no useful order."""
    children = defaultdict[str, list[Token]](list)
    for token in state.tokens.values():
        children[token.parent].append(token)
    found, left = {}, list(roots)
    while left:
        token = left.pop()
        found[token.id] = token
        left += children.pop(token.id, ())
    return found


def _remove(txn: Txn, roots: list[Token]) -> int:
    doomed = with_descendants(txn.state, roots)
    if admins := [each for each in doomed.values() if each.role == "admin"]:
        forever = any(each.expires is None for each in admins)
        others = (each for each in txn.state.tokens.values() if each.role == "admin" and each.id not in doomed)
        if not any(each.expires is None or (not forever and each.expires > txn.now) for each in others):
            raise Refused("conflict", _NO_ADMIN_LEFT if len(admins) > 1 else _LAST_ADMIN)
    for id_ in sorted(doomed):
        txn.put("tokens", id_, None)
    note_revocation(txn)
    return len(doomed)


_LAST_ADMIN = "this is the last admin token, or the last that never expires; create another first"
_NO_ADMIN_LEFT = (
    "that would revoke the last admin token, or the last that never expires; "
    "to replace a token by one that was made with it, use `hasched token revoke --keep-children`"
)


def _check_own(txn: Txn, token: Token) -> None:
    if not txn.privileged and (token.user != txn.user or token.role not in ("user", "viewer") or token.vouch):
        raise Refused("forbidden", "only an admin may manage tokens other than their own user and viewer tokens")


def _audit(txn: Txn, action: str, token: Token, more: str = "") -> None:
    """The trail is bounded, so it leaves out what users may do at will: that could push out all that admins did."""
    if txn.privileged:
        txn.audit(action, f"{token.id} for {token.user}, role {token.role}{more}")
