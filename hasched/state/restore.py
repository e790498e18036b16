"""Turns the state of a backup into the first state of a new cluster.

Nothing is known of what happened after the backup. So what was running is lost, what was pending is held, since it may
have run, and the next id moves past every id that can have been issued meanwhile.
"""

import math

from msgspec.structs import replace

from hasched.model.cluster import Token
from hasched.model.commands import Control, CreateToken, Refusal, Selector
from hasched.model.errors import Invalid
from hasched.model.jobs import WAITING
from hasched.state import admin, attempts
from hasched.state.actions import ACTIONS
from hasched.state.machine import apply_calls
from hasched.state.rows import Changes, SchedulerClaim
from hasched.state.store import State
from hasched.state.submit import ID_BURST, ID_RATE
from hasched.state.txn import Txn

CLOCK_MARGIN = 2 * 3600.0
"""How far the clocks of the old cluster and of the restoring host may be apart."""
LOST = "it was running at the backup that this cluster was restored from"
HELD = "it was pending at the backup that this cluster was restored from, and may have run since"


def restore(state: State, now: float, token: Token, *, same_authority: bool) -> Changes:
    """`token` is the new cluster's first admin token. Without the old authority, every worker has to join again."""
    if now < state.time - CLOCK_MARGIN / 2:
        hours = (state.time - now) / 3600
        raise Invalid(f"the backup is {hours:.1f} hours ahead of this host's clock, so ids could repeat; set the clock")
    # A bulk cancel that was under way must not be mistaken for pending jobs.
    changes = _finish_work(state, state.time)
    txn = Txn(state)
    if isinstance(refusal := txn.atomically(_begin_anew, now, token, same_authority), Refusal):
        raise Invalid(f"the backup cannot be restored: {refusal.message}\n{''.join(txn.changes().faults)}")
    changes.merge(txn.changes())
    changes.merge(_finish_work(state, now))
    return changes


def _finish_work(state: State, now: float) -> Changes:
    changes = apply_calls(state, now, 0.0, [])[1]
    while state.work:
        changes.merge(apply_calls(state, now, 0.0, [])[1])
    return changes


def _begin_anew(txn: Txn, now: float, token: Token, same_authority: bool) -> None:
    state, header = txn.state, txn.state.header
    txn.head(
        # By the clock, so that a second restore of the same backup is later than the first.
        epoch=max(header.epoch + 1, int(now)),
        next_id=header.next_id + ID_BURST + math.ceil(ID_RATE * (now - header.time + CLOCK_MARGIN)),
        # With no burst to spend, this cluster stays below the ids of a later restore of the same backup.
        id_debt=float(ID_BURST),
        claim=SchedulerClaim(header.claim.number + 1),
        sequence=0,
        controllers=None,
    )
    for id_ in sorted(state.live):
        attempts.abandon(txn, state.jobs[id_], LOST)
    txn.now = now
    _hold_pending(txn)
    for name, worker in sorted(state.workers.items()):
        txn.put("workers", name, replace(worker, state="lost", since=now, journal=worker.journal * same_authority))
    for table in ("members",) if same_authority else ("members", "enrollments"):
        for name in sorted(getattr(state, table)):
            txn.put(table, name, None)
    txn.user = token.user
    txn.admin = True
    admin.create_token(txn, CreateToken(token))
    txn.audit("restore", f"epoch {header.epoch} became {state.epoch}; job ids go on from {state.next_id}")


def _hold_pending(txn: Txn) -> None:
    hold = Control("hold", Selector())
    for id_ in list(txn.state.ids):
        job = txn.state.jobs[id_]
        if job.array is not None or job.state == "pending":
            ACTIONS["hold"](txn, job, hold)
            if (held := txn.state.jobs[id_]) is not job and held.state in WAITING:
                txn.put_job(replace(held, reason=HELD))
