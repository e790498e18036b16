"""What every entry does after its calls, within a budget: queued work, archiving, and dropping what has expired.

All of it is a function of the log. Whatever is left over shows in `State.has_work`, and the leader commits `Continue`.
The users who have work queued get equal parts of the budget, and each user's work is done in order.
"""

from collections import Counter

from hasched.model import levels
from hasched.model.commands import Continue, Done, Purge, Refusal
from hasched.model.jobs import TRANSITIONS, JobState
from hasched.state import dependencies, followers, sweeps, uploads
from hasched.state.blobs import blobs_of
from hasched.state.elements import compact_counts, last_id
from hasched.state.handlers import handler
from hasched.state.leaving import next_to_leave
from hasched.state.rows import Cascade, Follow, Retention, Sweep, Work
from hasched.state.sizes import bulk
from hasched.state.txn import BYTES_A_JOB, ENTRY_BUDGET, Txn

PURGE_EVERY = 60.0
MAX_EXPIRED_PAGES = 100
MAX_SPENT_NOTICES = 5000
SLICES = 4
"""Upkeep gets only this part of a budget, since a new job waits for it in each of the entries that it needs."""
LEAST_TURN = 2
"""Taking up a piece of work costs 1."""


@handler()
def purge(txn: Txn, command: Purge) -> Done:
    header, cluster = txn.state.header, txn.state.config.cluster
    since = max(0.0, min(command.before, min(txn.now, header.steady_time) - cluster.retention))
    text_bytes = cluster.script_space << 20 if header.level >= levels.RECALLS else 0
    txn.head(retention=Retention(since, cluster.max_history, header.clock, text_bytes))
    uploads.expire(txn)
    return Done()


def expire_keys(txn: Txn) -> None:
    for _ in range(MAX_EXPIRED_PAGES):
        if (page := txn.state.keys.expired_page(txn.state.header.clock)) is None:
            return
        txn.put("key_pages", page, None)


@handler(for_anybody=True)
def go_on(txn: Txn, command: Continue) -> Done:
    """The entry's own upkeep does the work."""
    return Done()


def keep_up(txn: Txn) -> None:
    state = txn.state
    txn.budget = ENTRY_BUDGET
    if state.header.clock >= state.header.retention.set_at + PURGE_EVERY:
        purge(txn, Purge(txn.now))
    if state.level >= levels.SHARED_WORK:
        _take_turns(txn)
        _archive(txn)
    else:
        while state.work and txn.budget > 0:
            _do(txn, state.agenda.order[0])
        if not state.work:
            _archive(txn)
    for _ in range(MAX_SPENT_NOTICES):
        if (notice := state.spent_notice()) is None:
            break
        txn.put("notices", notice, None)


def _take_turns(txn: Txn) -> None:
    """One step may cost more than the whole budget, so another user goes first in each entry."""
    lanes, goal = txn.state.agenda.lanes, txn.effort + ENTRY_BUDGET / SLICES
    while lanes and txn.effort < goal:
        users = sorted(lanes)
        first, part = txn.state.header.entries % len(users), max((goal - txn.effort) / len(users), LEAST_TURN)
        for user in users[first:] + users[:first]:
            txn.budget = part if txn.effort < goal else 0
            while txn.budget > 0 and user in lanes:
                _do(txn, lanes[user][0])


def _do(txn: Txn, number: int) -> None:
    txn.spend(1)
    rest = txn.atomically(_step, txn.state.work[number])
    # Work that raises is dropped: it would raise again in every entry, and hold up all behind it.
    txn.put("work", number, None if isinstance(rest, Refusal) else rest)


def _step(txn: Txn, work: Work) -> Work | None:
    match work:
        case Sweep():
            return sweeps.go_on(txn, work)
        case Cascade():
            return dependencies.tell_waiters(txn, work)
        case Follow():
            return followers.tell_followers(txn, work)


def _archive(txn: Txn) -> None:
    state = txn.state
    left: Counter[JobState] = Counter()
    txn.budget = ENTRY_BUDGET / (SLICES if state.level >= levels.SHARED_WORK else 1)
    while txn.budget > 0 and (job := next_to_leave(state)):
        # The news of it goes ahead of its turn, or one user's long queue would keep every ended job in memory.
        if state.work and (number := state.agenda.telling_of(job.id, last_id(job))):
            _do(txn, number)
            continue
        txn.spend(1)
        txn.spend_more(bulk(job) // BYTES_A_JOB)
        txn.put("jobs", job.id, None)
        left.update(dict(compact_counts(job.array)) if job.array else (job.state,))
        uploads.drop_unused(txn, blobs_of(job))
    if left:
        left.update(state.header.archived)
        txn.head(archived={each: left[each] for each in TRANSITIONS if left[each]})
