"""The operators' commands: config, tokens, enrollments and reservations. Each leaves an audit entry."""

from msgspec.structs import replace

from hasched.model import commands
from hasched.model.cluster import Token
from hasched.model.commands import Done
from hasched.model.config import ConfigVersion
from hasched.model.errors import nearest
from hasched.state import notices
from hasched.state.txn import Refused, Txn, clip

MAX_CONFIGS = 50
MAX_TOKENS = 100_000
MAX_ENROLLMENTS = 100_000
MAX_RESERVATIONS = 1000


def apply_config(txn: Txn, command: commands.ApplyConfig) -> Done:
    current = txn.state.config_version
    if command.expected not in (None, current):
        raise Refused("conflict", f"the config is at version {current}, not {command.expected}; look at it again")
    if not command.config.queues:
        raise Refused("invalid", "the config has no queue; add one, such as [queues.normal]")
    if current and (command.config, command.text) == (txn.state.config, txn.state.configs[current].text):
        return Done(version=current)
    version = current + 1
    row = ConfigVersion(version, command.config, command.text, txn.now, txn.user, clip(command.note))
    txn.put("configs", version, row)
    txn.head(config_version=version)
    if version - MAX_CONFIGS in txn.state.configs:
        txn.put("configs", version - MAX_CONFIGS, None)
    notices.set_receivers(txn, command.config)
    txn.audit("apply_config", f"version {version}" + (f": {command.note}" if command.note else ""))
    return Done(version=version)


def create_token(txn: Txn, command: commands.CreateToken) -> Done:
    state, token = txn.state, command.token
    _check_own(txn, token)
    # By the steady time, so that a leader far in the future drops no token that is still good.
    now = min(txn.now, state.header.steady_time)
    for id_ in sorted(id_ for id_, each in state.tokens.items() if each.expires is not None and each.expires <= now):
        txn.put("tokens", id_, None)
    if token.id in state.tokens or token.hash in state.token_by_hash:
        raise Refused("conflict", f"there is a token {token.id} already; try again")
    if len(state.tokens) >= MAX_TOKENS:
        raise Refused("too_many", f"the cluster holds {MAX_TOKENS:,} tokens, the most that it can; revoke some")
    txn.put("tokens", token.id, replace(token, created=token.created or txn.now))
    _audit_token(txn, "create_token", token)
    return Done(name=token.id)


def revoke_token(txn: Txn, command: commands.RevokeToken) -> Done:
    if (token := txn.state.tokens.get(command.id)) is None:
        raise Refused("not_found", f"there is no token {clip(command.id, 80)!r}; see `hasched token list`")
    _check_own(txn, token)
    if token.role == "admin" and not any(_outlasts(other, token, txn.now) for other in txn.state.tokens.values()):
        raise Refused("conflict", "this is the last admin token, or the last that never expires; create another first")
    txn.put("tokens", token.id, None)
    _audit_token(txn, "revoke_token", token)
    return Done(name=token.id)


def _check_own(txn: Txn, token: Token) -> None:
    if not txn.privileged and (token.user != txn.user or token.role not in ("user", "viewer") or token.vouch):
        raise Refused("forbidden", "only an admin may manage tokens other than their own user and viewer tokens")


def _outlasts(other: Token, token: Token, now: float) -> bool:
    """Whether `other` keeps the cluster open to its admins without `token`."""
    if other.role != "admin" or other.id == token.id:
        return False
    return other.expires is None or (token.expires is not None and other.expires > now)


def _audit_token(txn: Txn, action: str, token: Token) -> None:
    """The trail is bounded, so it leaves out what users may do at will: that could push out all that admins did."""
    if txn.privileged:
        txn.audit(action, f"{token.id} for {token.user}, role {token.role}")


def enroll(txn: Txn, command: commands.Enroll) -> Done:
    state, new = txn.state, command.enrollment
    old = state.enrollments.get(new.name)
    # A restore under a new authority clears the journal, which frees the name.
    known = new.name in state.workers and bool(state.workers[new.name].journal)
    taken = (not old.revoked and old.key != new.key) if old else known
    if command.joining and taken:
        raise Refused("conflict", f"the name {new.name} is taken; choose another, or revoke that worker first")
    if command.joining and old and old.revoked and old.key == new.key:
        raise Refused("forbidden", f"this key of {new.name} has been revoked; join from an empty folder")
    if old is None and len(state.enrollments) >= MAX_ENROLLMENTS:
        raise Refused("too_many", f"the cluster knows {MAX_ENROLLMENTS:,} host names, the most that it can; reuse one")
    txn.put("enrollments", new.name, new)
    txn.audit("revoke_worker" if new.revoked else "enroll", new.name + (", vouches for its users" if new.vouch else ""))
    return Done(name=new.name)


def create_reservation(txn: Txn, command: commands.CreateReservation) -> Done:
    state, new = txn.state, command.reservation
    if not new.hosts or new.end <= max(new.start, txn.now):
        raise Refused("invalid", "a reservation needs hosts, and an end that is after its start and still to come")
    for name in sorted(name for name, each in state.reservations.items() if each.end <= txn.now):
        txn.put("reservations", name, None)
    if new.name in state.reservations:
        raise Refused("conflict", f"there is a reservation {new.name!r} already; delete it or choose another name")
    if len(state.reservations) >= MAX_RESERVATIONS:
        raise Refused("too_many", f"the cluster holds {MAX_RESERVATIONS:,} reservations; delete some")
    name = new.name or f"res{state.header.next_audit}"
    txn.put("reservations", name, replace(new, name=name, created_by=new.created_by or txn.user))
    txn.void_decisions()
    txn.audit("create_reservation", f"{name} on {', '.join(new.hosts)}")
    return Done(name=name)


def delete_reservation(txn: Txn, command: commands.DeleteReservation) -> Done:
    if command.name not in txn.state.reservations:
        hint = nearest(command.name, txn.state.reservations)
        raise Refused("not_found", f"there is no reservation {clip(command.name, 80)!r}; {hint}")
    txn.put("reservations", command.name, None)
    txn.audit("delete_reservation", command.name)
    return Done(name=command.name)


def audit(txn: Txn, command: commands.Audit) -> Done:
    txn.audit(command.action, command.detail)
    return Done()
