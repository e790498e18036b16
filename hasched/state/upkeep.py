"""What every entry does after its calls, within a budget: queued work, archiving, and dropping what has expired.

All of it is a function of the log. Whatever is left over shows in `State.has_work`, and the leader commits `Continue`.
"""

from collections import Counter

from hasched.model.commands import Continue, Done, Purge, Refusal
from hasched.model.jobs import TRANSITIONS, JobState
from hasched.state import dependencies, sweeps
from hasched.state.elements import compact_counts
from hasched.state.handlers import handler
from hasched.state.rows import Cascade, Follow, Retention, Sweep, Work
from hasched.state.txn import ENTRY_BUDGET, Txn

PURGE_EVERY = 60.0
MAX_EXPIRED_PAGES = 100
MAX_SPENT_NOTICES = 5000


@handler()
def purge(txn: Txn, command: Purge) -> Done:
    header, cluster = txn.state.header, txn.state.config.cluster
    since = max(0.0, min(command.before, min(txn.now, header.steady_time) - cluster.retention))
    txn.head(retention=Retention(since, cluster.max_history, header.clock))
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
    while state.work and txn.budget > 0:
        number = state.work_order[0]
        txn.budget -= 1
        rest = txn.atomically(_step, state.work[number])
        # Work that raises is dropped: it would raise again in every entry, and hold up all behind it.
        txn.put("work", number, None if isinstance(rest, Refusal) else rest)
    if not state.work:
        _archive(txn)
    for _ in range(MAX_SPENT_NOTICES):
        if (notice := state.spent_notice()) is None:
            break
        txn.put("notices", notice, None)


def _step(txn: Txn, work: Work) -> Work | None:
    match work:
        case Sweep():
            return sweeps.go_on(txn, work)
        case Cascade():
            return dependencies.tell_waiters(txn, work)
        case Follow():
            return dependencies.tell_followers(txn, work)


def _archive(txn: Txn) -> None:
    state = txn.state
    left: Counter[JobState] = Counter()
    for _ in range(ENTRY_BUDGET):
        if (job := state.overdue_job()) is None:
            break
        txn.put("jobs", job.id, None)
        left.update(dict(compact_counts(job.array)) if job.array else (job.state,))
        for blob in (job.env, job.script):
            if blob in state.blobs and blob not in state.blob_users:
                txn.put("blobs", blob, None)
    if left:
        left.update(state.header.archived)
        txn.head(archived={each: left[each] for each in TRANSITIONS if left[each]})
