"""Turns the state of a backup, or of a surviving controller, into the first state of a new cluster.

Nothing is known of what happened after a backup. So what was running is lost, what was pending is held, since it may
have run, and the next id moves past all that can have been issued meanwhile. Any token may have
been revoked, so none is kept unless the operator asks for it.
"""

from collections.abc import Callable

from msgspec.structs import replace

from hasched.model import levels
from hasched.model.cluster import Token
from hasched.model.commands import CreateToken, Refusal
from hasched.model.errors import Invalid
from hasched.model.levels import LEVEL
from hasched.state import attempts, ids, recovery, revocations, schedules, tokens
from hasched.state.machine import apply_calls
from hasched.state.recovery import hold_job
from hasched.state.rows import Changes, SchedulerClaim
from hasched.state.store import State
from hasched.state.txn import Txn

LOST = "it was running at the backup that this cluster was restored from"
HELD = "it was pending at the backup that this cluster was restored from, and may have run since"


def restore(
    state: State,
    now: float,
    token: Token,
    *,
    same_authority: bool,
    next_id: int = 0,
    keep_tokens: bool = False,
    issued: int = 0,
    least_id: int = 0,
) -> Changes:
    """`token` is the new cluster's first admin token. Without the old authority, every worker has to join again.

    `next_id` is for an operator who knows how far the ids had got. `issued` is how far they had got at least.
    `least_id` is above those of the other clusters that were made from this one.
    """
    if now < state.time - ids.CLOCK_ERROR:
        hours = (state.time - now) / 3600
        raise Invalid(f"the backup is {hours:.1f} hours ahead of this host's clock, so ids could repeat; set the clock")
    if 0 < next_id < state.next_id:
        raise Invalid(f"the backup has job ids up to {state.next_id - 1}, so they cannot go on from {next_id}")
    if not next_id:
        next_id = max(least_id, ids.after_gap(state.header, now - state.time, issued))
        if ids.is_bounded(state.header) and state.next_id < ids.HIGHEST_START < next_id:
            raise Invalid(
                f"job ids could have got as far as {next_id:,} since this backup, and Slurm's tools need them below "
                f"{ids.CEILING:,}; give --next-id with an id above the last that was issued"
            )
    return _rewrite(state, now, 1, _begin_anew, now, token, same_authority, next_id, keep_tokens)


def recover(state: State, now: float, term: int, survivor: str, token: Token) -> Changes:
    """See `recovery.py`. The survivor is the only controller from here on, so its level is the cluster's.

    `token` is a new admin token, since the lost entries may have revoked all the others.
    """
    next_id = ids.after_gap(state.header, now - state.time)
    pause = state.level >= levels.KEPT_REVOCATIONS

    def go_on(txn: Txn) -> None:
        _drop_controllers_tokens(txn)
        recovery.begin(txn, now, term, survivor, next_id)
        revocations.begin_doubt(txn, pause=pause)
        schedules.doubt_those_due(txn)
        # A lock on its user must neither stop the recovery nor be lifted by it.
        locked = state.header.locked
        txn.head(locked=())
        tokens.create(txn, CreateToken(token))
        txn.head(locked=locked)

    return _rewrite(state, now, LEVEL, go_on)


def _drop_controllers_tokens(txn: Txn) -> None:
    """With their controllers gone from the set, they would enroll workers."""
    controllers = txn.state.header.controllers
    for member in controllers.members if controllers else ():
        if member.token in txn.state.tokens:
            txn.put("tokens", member.token, None)


def _rewrite(state: State, now: float, level: int, step: Callable[..., None], *arguments: object) -> Changes:
    # A bulk cancel that was under way must not be mistaken for pending jobs.
    changes = _finish_work(state, state.time, level)
    txn = Txn(state)
    if isinstance(refusal := txn.atomically(step, *arguments), Refusal):
        raise Invalid(f"the state cannot be used: {refusal.message}\n{''.join(txn.changes().faults)}")
    changes.merge(txn.changes())
    changes.merge(_finish_work(state, now, level))
    return changes


def _finish_work(state: State, now: float, level: int) -> Changes:
    changes = apply_calls(state, now, 0.0, [], level)[1]
    while state.work:
        changes.merge(apply_calls(state, now, 0.0, [], level)[1])
    return changes


def _begin_anew(txn: Txn, now: float, token: Token, same_authority: bool, next_id: int, keep_tokens: bool) -> None:
    state, header = txn.state, txn.state.header
    _drop_controllers_tokens(txn)
    txn.head(
        # By the clock, so that a second restore of the same backup is later than the first.
        epoch=max(header.epoch + 1, int(now)),
        next_id=next_id,
        id_debt=0.0,
        claim=SchedulerClaim(header.claim.number + 1),
        sequence=0,
        controllers=None,
        term_starts=(),
        loss=None,
        recovery=None,
        locked=tuple(name for name in header.locked if name != token.user),
    )
    for id_ in sorted(state.live):
        attempts.abandon(txn, state.jobs[id_], LOST)
    txn.now = now
    for id_ in list(state.ids):
        hold_job(txn, state.jobs[id_], HELD)
    schedules.pause_all(txn)
    for name, worker in sorted(state.workers.items()):
        journal = worker.journal * same_authority
        txn.put("workers", name, replace(worker, state="lost", since=now, journal=journal, testimony=""))
    kept = {"members": False, "enrollments": same_authority, "tokens": keep_tokens}
    for table in (name for name in kept if not kept[name]):
        for name in sorted(getattr(state, table)):
            # A pool's host has yet to be stopped.
            if table != "enrollments" or name not in state.pool_hosts:
                txn.put(table, name, None)
    revocations.begin_doubt(txn, pause=False)
    txn.user = token.user
    txn.admin = True
    tokens.create(txn, CreateToken(token))
    txn.audit("restore", f"epoch {header.epoch} became {state.epoch}; job ids go on from {state.next_id}")
