"""Checks on a whole state: its invariants, and a digest that is equal on equal replicas."""

from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b
from itertools import pairwise

import msgspec

from hasched.model import arrays, idsets
from hasched.model.guesses import MAX_RUNS
from hasched.model.jobs import ENDED, LIVE, Job
from hasched.state import waits
from hasched.state.elements import compact_counts, last_id
from hasched.state.rows import TABLES, Changes
from hasched.state.store import State

_encode = msgspec.json.Encoder().encode
_INDEXES = (
    *("ids", "array_ids", "counts", "queue_counts", "space", "live", "on_worker", "used", "shared", "finished"),
    *(
        "waiters",
        "followers",
        "agenda",
        "blob_users",
        "token_by_hash",
        "letters_of",
        "notices_of",
        "notice_ids",
        "namesakes",
        "pool_hosts",
        "schedule_keys",
    ),
)


def digest(state: State | Changes) -> str:
    """Takes seconds for a million jobs. On an event loop, give it `state.capture()` and run it in a thread."""
    rows = state.capture() if isinstance(state, State) else state
    total = sum(blob.digest for blob in rows.blobs.values() if blob)
    for table in TABLES.keys() - {"blobs"}:
        # Summed, so that the order of rows does not matter. As stored, so that a release with more fields agrees.
        for key, row in getattr(rows, table).items():
            total += int.from_bytes(blake2b(_encode((table, key, row)), digest_size=16).digest())
    return blake2b(_encode((rows.header, str(total))), digest_size=16).hexdigest()


def validate_state(state: State) -> None:
    """Raises AssertionError naming what is wrong. It walks everything, so it is for tests and simulations."""
    problems = [*_index_problems(state), *_cluster_problems(state)]
    for job in state.jobs.values():
        problems += (f"job {job.id}: {problem}" for problem in _job_problems(state, job))
    if problems:
        raise AssertionError("; ".join(problems[:10]))


def _index_problems(state: State) -> Iterator[str]:
    fresh = State(state.header)
    for table in TABLES:
        getattr(fresh, table).update(getattr(state, table))
    fresh.rebuild_indexes()
    for name in _INDEXES:
        if getattr(state, name) != getattr(fresh, name):
            yield f"the index {name} does not match the rows"
    if state.keys.contents() != fresh.keys.contents():
        yield "the index of request keys does not match the rows"


def _cluster_problems(state: State) -> Iterator[str]:
    for row in state.fair_usage.values():
        if row.runs and (row.project or len(row.runs) > MAX_RUNS or min(seconds for _, seconds in row.runs) < 1):
            yield f"the runs that are kept for {row.user} are out of bounds"
    if state.blobs.keys() != state.blob_users.keys():
        yield "the stored blobs are not those that jobs and schedules use"
    latest = range(state.header.next_notice - len(state.notices), state.header.next_notice)
    if not state.header.dropped_notices and set(state.notices) != set(latest):
        yield "the outbox has a gap"
    if state.delivered.keys() != state.config.notify.keys():
        yield "the receivers are not those of the config"
    if state.letters and not state.config.mail.server:
        yield "letters wait, and there is no mail server"
    for token in state.tokens.values():
        locked = state.is_locked(token.user) and token.role != "admin"
        if locked or (token.parent and token.parent not in state.tokens and not token.expires):
            yield f"token {token.id} has outlasted its user's lock or its parent"
    for host, used in state.used.items():
        if host not in state.workers:
            yield f"{host} is in use but is no worker"
        if any(used.gpu_percent.get(gpu, 0) > 100 for gpu in used.gpu_users):
            yield f"a GPU of {host} is given out beyond its whole"


def _job_problems(state: State, job: Job) -> Iterator[str]:
    if last_id(job) >= state.next_id:
        yield "its id has not been issued"
    if (job.state in ENDED) != (job.ended is not None):
        yield f"it is {job.state}, with the end time {job.ended}"
    # An array keeps a dependency that failed, for the day that its cancelled elements are requeued.
    if job.waits_for and waits.still_waits(job) and not state.work:
        if waits.watched(job) not in (still := waits.open_waits(state, job)):
            yield "it watches a dependency that is met"
        for dependency in still:
            if (target := state.job(dependency.job)) is None or target.ended is not None:
                yield f"it still waits for job {dependency.job}, which has ended"
    if job.halted_by and job.state == "pending" and not job.array:
        yield "it is pending, though an admin has stopped it"
    if job.parent and job.ended is None and job.parent not in state.jobs:
        yield "its array has left memory"
    yield from _array_problems(state, job) if job.array else _attempt_problems(job)


def _attempt_problems(job: Job) -> Iterator[str]:
    attempt = job.live_attempt
    if (job.state in LIVE) != (attempt is not None) or any(each.ended is None for each in job.attempts[:-1]):
        yield f"it is {job.state}, which does not match its attempts"
    if [each.number for each in job.attempts] != list(range(1, len(job.attempts) + 1)):
        yield "its attempts are not numbered in order"
    if attempt and not (job.state == "suspended") == bool(attempt.suspension) == (attempt.suspended_at is not None):
        yield f"it is {job.state}, which does not match its suspension"
    for each in job.attempts:
        if (each.ended is not None) != (len(each.exits) == len(each.allocation.shares)):
            yield f"attempt {each.number} has {len(each.exits)} exits, which does not match its end"
    times = [job.submitted, *(time for each in job.attempts for time in (each.started, each.ended)), job.ended]
    for moments in ([time for time in times if time is not None], [job.submitted, *(note.time for note in job.notes)]):
        if any(earlier > later for earlier, later in pairwise(moments)):
            yield "its event log runs backwards"


def _array_problems(state: State, job: Job) -> Iterator[str]:
    array = job.array
    assert array is not None
    records = list(state.jobs_between(job.id + 1, last_id(job)))
    parts = (array.ready, array.blocked, array.cancelled, arrays.from_ids(each.id for each in records))
    everything = idsets.intersect(idsets.union(*parts), ((job.id + 1, last_id(job)),))
    if idsets.count(everything) != sum(map(idsets.count, parts)):
        yield "an element is in two places, or is not its own"
    if idsets.ranges(array.blocked) != idsets.ranges(idsets.union(*(each.ids for each in array.awaits))):
        yield "its blocked elements are not those that wait"
    seen = Counter(each.state for each in records) + Counter(dict(compact_counts(array)))
    archived = Counter(array.counts) - seen
    if sum(array.counts.values()) != array.size or seen - Counter(array.counts) or archived.keys() - ENDED:
        yield f"its counts {array.counts} do not match its elements {dict(seen)}"
    if (job.state in ENDED) != (array.counts.keys() <= ENDED):
        yield f"it is {job.state}, with the elements {array.counts}"
