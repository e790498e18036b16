"""Repeating the revocations that were in lost entries. `hasched.model.revocations` says how the workers keep them."""

from msgspec.structs import replace

from hasched.model import arrays, commands, levels
from hasched.model.commands import Done
from hasched.model.hostpools import KEY_PREFIX
from hasched.model.revocations import AccessDoubt, AccessList
from hasched.state import tokens
from hasched.state.handlers import handler
from hasched.state.store import State
from hasched.state.txn import Txn

STAMP_GAP = 86_400_000
"""A day, for the clocks of the lost leaders."""
PAUSED = (
    "older tokens and vouching are paused since the recovery, until half of the workers have said what was revoked. "
    "Bring them back; or, with the token that `hasched recover` wrote to admin.token, repeat the last revocations and "
    "run `hasched recover --accept-loss`"
)


def begin_doubt(txn: Txn, *, pause: bool) -> None:
    """Offline, at a recovery or a restore. Every token that is made after this has a later stamp than any lost one."""
    state, header = txn.state, txn.state.header
    if state.level < levels.KEPT_REVOCATIONS:
        return
    stamp = max(header.stamp, int(txn.now * 1000)) + STAMP_GAP
    earlier = header.access_doubt or AccessDoubt(())
    doubt = AccessDoubt(arrays.union(earlier.stamps, ((header.revoked_at + 1, stamp - 1),)))
    if pause:
        up = (name for name, worker in state.workers.items() if worker.state == "up")
        doubt = replace(doubt, paused_below=stamp, witnesses=tuple(sorted({*earlier.witnesses, *up})))
    txn.head(stamp=stamp, access_doubt=doubt)


def paused_below(state: State) -> int:
    return state.header.access_doubt.paused_below if state.header.access_doubt else 0


def is_in_doubt(state: State, stamp: int) -> bool:
    return state.header.access_doubt is not None and arrays.contains(state.header.access_doubt.stamps, stamp)


def missed(state: State, kept: AccessList) -> commands.RevokeAgain:
    """What a list from lost entries has revoked, and this state has not."""
    left, known = set(kept.tokens), state.enrollments
    # A lock has no stamp of its own. One in a list that was repeated, or overtaken, may have been lifted since.
    locked = kept.locked if kept.stamp > state.header.repeated_at or is_in_doubt(state, kept.stamp) else ()
    return commands.RevokeAgain(
        kept.stamp,
        tuple(sorted(id_ for id_, token in state.tokens.items() if token.stamp < kept.stamp and id_ not in left)),
        tuple(user for user in locked if not state.is_locked(user)),
        tuple(host for host in kept.hosts if host.name not in known or known[host.name].stamp < host.stamp),
    )


@handler()
def revoke_again(txn: Txn, command: commands.RevokeAgain) -> Done:
    """It may take the last admin token, since `recover` makes a new one that no list can take."""
    state, hosts = txn.state, {host.name for host in command.hosts if host.revoked}
    for host in command.hosts:
        own = state.enrollments.get(host.name)
        # A pool's host that has been stopped needs no record to be kept out, and its name may be another's by now.
        if not (host.key.startswith(KEY_PREFIX) or (own and own.pooled)):
            txn.put("enrollments", host.name, host)
        elif own and own.key == host.key:
            txn.put("enrollments", host.name, replace(host, pooled=own.pooled))
    txn.head(locked=tuple(sorted({*state.header.locked, *command.locked})))
    txn.head(repeated_at=max(state.header.repeated_at, command.stamp))
    ids, users = set(command.tokens), set(command.locked)
    roots = (
        each
        for each in state.tokens.values()
        if each.id in ids or each.host in hosts or (each.user in users and each.role != "admin")
    )
    for id_ in (doomed := sorted(tokens.with_descendants(state, roots))):
        txn.put("tokens", id_, None)
    if doubt := state.header.access_doubt:
        known = tuple((first, command.stamp) for first, last in doubt.stamps if first <= command.stamp <= last)
        txn.head(access_doubt=replace(doubt, stamps=arrays.subtract(doubt.stamps, known)))
    tokens.note_revocation(txn)
    locked, changed = ", ".join(command.locked) or "none", ", ".join(host.name for host in command.hosts) or "none"
    txn.audit("revoke_again", f"as in lost log entries: {len(doomed)} tokens; users: {locked}; hosts: {changed}")
    return Done(count=len(doomed))


@handler()
def resume_access(txn: Txn, command: commands.ResumeAccess) -> Done:
    if (doubt := txn.state.header.access_doubt) and doubt.paused_below:
        txn.head(access_doubt=AccessDoubt(doubt.stamps))
        tokens.note_revocation(txn)
        txn.audit("resume_access", "the tokens from before the recovery work again")
    return Done()
