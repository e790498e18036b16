"""The operators' commands: config, enrollments and reservations. Each leaves an audit entry."""

from msgspec.structs import replace

from hasched.model import commands
from hasched.model.commands import Done
from hasched.model.config import ConfigVersion
from hasched.model.errors import nearest
from hasched.state import hostpools, letters, notices, tokens
from hasched.state.handlers import handler
from hasched.state.recovery import note_newcomer
from hasched.state.txn import Refused, Txn, clip

MAX_CONFIGS = 50
MAX_ENROLLMENTS = 100_000
MAX_RESERVATIONS = 1000


@handler()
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
    letters.set_server(txn, command.config)
    hostpools.follow_config(txn, command.config)
    txn.audit("apply_config", f"version {version}" + (f": {command.note}" if command.note else ""))
    return Done(version=version)


@handler()
def enroll(txn: Txn, command: commands.Enroll) -> Done:
    state, new = txn.state, command.enrollment
    old = state.enrollments.get(new.name)
    # A restore under a new authority clears the journal, which frees the name.
    known = new.name in state.workers and bool(state.workers[new.name].journal)
    taken = (not old.revoked and old.key != new.key) if old else known
    if old and old.pooled and not new.revoked:
        raise Refused("conflict", f"the name {new.name} is taken by a host of a pool; choose another")
    if old and old.pooled:
        new = replace(old, revoked=True)
    elif new.pooled:
        raise Refused("not_found", f"{new.name} has been stopped")
    if command.joining and taken:
        raise Refused("conflict", f"the name {new.name} is taken; choose another, or revoke that worker first")
    if command.joining and old and old.revoked and old.key == new.key:
        raise Refused("forbidden", f"this key of {new.name} has been revoked; join from an empty folder")
    if old is None and len(state.enrollments) >= MAX_ENROLLMENTS:
        raise Refused("too_many", f"the cluster knows {MAX_ENROLLMENTS:,} host names, the most that it can; reuse one")
    stamp = tokens.note_revocation(txn) if new.revoked or (old and (old.revoked or old.stamp)) else 0
    txn.put("enrollments", new.name, replace(new, stamp=stamp))
    if command.joining and old is None:
        note_newcomer(txn, new.name)
    if new.revoked:
        tokens.revoke_vouched(txn, new.name)
    txn.audit("revoke_worker" if new.revoked else "enroll", new.name + (", vouches for its users" if new.vouch else ""))
    return Done(name=new.name)


@handler()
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


@handler()
def delete_reservation(txn: Txn, command: commands.DeleteReservation) -> Done:
    if command.name not in txn.state.reservations:
        hint = nearest(command.name, txn.state.reservations)
        raise Refused("not_found", f"there is no reservation {clip(command.name, 80)!r}; {hint}")
    txn.put("reservations", command.name, None)
    txn.audit("delete_reservation", command.name)
    return Done(name=command.name)


@handler(for_anybody=True)
def audit(txn: Txn, command: commands.Audit) -> Done:
    txn.audit(command.action, command.detail)
    return Done()
