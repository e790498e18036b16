"""Warnings about the cluster's capacity as a whole: workers that take no work, and jobs that wait in vain."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from hasched.model.api.cluster import WorkerState
from hasched.state import State

PILE_JOBS = 1000
PILE_SECONDS = 60.0
MAX_NAMED = 5
MAX_SCANNED = 20_000


def capacity_warnings(state: State, workers: Mapping[str, WorkerState], now: float) -> Iterator[str]:
    pending, tally = state.counts["pending"], Counter(workers.values())
    waiting = f"; {pending:,} {'job is' if pending == 1 else 'jobs are'} pending" if pending else ""
    can_grow = any(pool.max for pool in state.config.pools.values())
    if not (workers or can_grow):
        yield f"no worker has joined, so no job can start{waiting}"
    elif workers and not (tally["up"] or can_grow):
        states = ", ".join(f"{number:,} {name}" for name, number in tally.most_common())
        yield f"no worker is up ({states}), so no job can start{waiting}"
    elif pending >= PILE_JOBS and _stands_still(state, now):
        yield f"{pending:,} jobs are pending and none runs; `hasched why ID` says what one waits for"
    if drained := sorted(name for name, worker in state.workers.items() if worker.drain):
        named = ", ".join(drained[:MAX_NAMED]) + (", ..." if len(drained) > MAX_NAMED else "")
        verb = "is" if len(drained) == 1 else "are"
        yield f"{len(drained):,} of {len(workers):,} workers {verb} drained ({named}); `hasched workers` says why"


def _stands_still(state: State, now: float) -> bool:
    """A long queue on a busy cluster is no trouble, and neither is the moment between two waves of short jobs."""
    if state.live or (state.finished and now - state.finished[-1][0] < PILE_SECONDS):
        return False
    jobs = islice(state.jobs_between(), MAX_SCANNED)
    oldest = next((job for job in jobs if job.state == "pending"), None)
    return oldest is None or now - oldest.submitted >= PILE_SECONDS
