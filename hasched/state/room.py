"""Refuses what would take a user beyond their part of the controllers' `Space`.

A change is made first and judged afterwards, so that the rule needs no forecast of what it adds. Whatever does not add
to a user's holding is never refused, so nobody is kept from making room.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from hasched.model import levels
from hasched.model.units import format_size
from hasched.state.store import State
from hasched.state.txn import Refused, Txn

SLACK = 8
"""Changes to jobs may take an eighth more than submits, so that a user at the bound can still hold or update them."""

_WAIT = "wait for some to end, or cancel some"


def require_places(state: State, user: str, number: int) -> None:
    """Among the waiting jobs."""
    most, waiting = state.config.cluster.max_pending, state.space.waiting
    if state.level < levels.SHARED_ROOM:
        if waiting.total + number > most:
            raise Refused(
                "too_many", f"the cluster takes {most:,} waiting jobs (max_pending); wait, or submit an array"
            )
    elif not waiting.allows(user, most, number):
        raise _no_places(state, user, waiting.of(user) + number)


@contextmanager
def kept(txn: Txn, user: str, *, slack: bool = False) -> Iterator[None]:
    """Raises `Refused` after a block that took more for the user than they may have."""
    state = txn.state
    space, cluster = state.space, state.config.cluster
    before = space.waiting.of(user), space.specs.of(user), space.scripts.of(user)
    yield
    if state.level < levels.SHARED_ROOM:
        return
    pools = (space.waiting, cluster.max_pending), (space.specs, cluster.spec_space << 20)
    for (pool, most), had in zip((*pools, (space.scripts, cluster.script_space << 20)), before, strict=True):
        if (held := pool.of(user)) <= had or pool.allows(user, most + slack * most // SLACK):
            continue
        if pool is space.waiting:
            raise _no_places(state, user, held)
        what, key, advice = (
            ("arguments, host lists, indexes and dependencies", "spec_space", f"put long lists in the script, {_WAIT}")
            if pool is space.specs
            else ("scripts and environments", "script_space", _WAIT)
        )
        raise Refused(
            "too_many",
            f"the {what} of {user}'s jobs would take {format_size(-(-held >> 20))}, more than one user's part of "
            f"the {format_size(most >> 20)} that the cluster has for them ({key}); {advice}",
        )


def _no_places(state: State, user: str, held: int) -> Refused:
    return Refused(
        "too_many",
        f"{user} would have {held:,} waiting jobs, more than one user's part of the "
        f"{state.config.cluster.max_pending:,} that the cluster takes (max_pending); wait, or submit an array",
    )
