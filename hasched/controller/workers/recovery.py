"""The leader's part in a recovery: it puts each worker's testimony in the log, and releases the jobs that are cleared.

`hasched.state.recovery` says how it goes.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice

import msgspec
from msgspec.structs import replace

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.workers.liveness import MAX_REASON
from hasched.model.commands import Adopt, Call, Clear, FoundAttempt, Refusal
from hasched.model.config import covers
from hasched.model.hostpools import possible_workers
from hasched.model.jobs import Job, JobSpec, Share
from hasched.model.launch import SPEC_FIELDS, Assignment
from hasched.model.link import Hello, Recalled, Testimony
from hasched.state import Changes, State, codes
from hasched.state.awaiting import is_awaiting
from hasched.state.recovery import IN_DOUBT, is_news, may_testify, was_skipped
from hasched.state.revocations import paused_below
from hasched.state.waits import open_waits

BATCH_ATTEMPTS = 250
BATCH_BYTES = 1 << 20
JOBS_A_TURN = 1000
FIRST_PAUSE_SECONDS = 2.0
"""Nobody waits for a worker that joined in the lost entries, so it gets the time that it needs to dial."""
PAUSE_SECONDS = 0.1
RECOUNT_SECONDS = 5.0
MAX_NAMED = 5


async def hear_testimony(replica: Replica, name: str, hello: Hello) -> str:
    """Returns once the log has all of it, or with why it was refused. The worker must not be welcomed before."""
    state = replica.state
    same_epoch = hello.epoch == state.epoch
    if not may_testify(state, name, hello.term if same_epoch else 0):
        return ""
    # An agent of 0.1.0 gives none, and knows only the keys of what it holds.
    testimony = hello.testimony or Testimony(tuple(Recalled(each.job, each.attempt) for each in hello.holdings))
    batches = list(_batches(_news(state, name, testimony) if same_epoch else []))
    # A journal that has obeyed no leader yet has run nothing.
    whole = testimony.whole or hello.epoch == 0
    for number, batch in enumerate(batches, 1):
        result = await replica.propose(
            Call(Adopt(name, hello.journal, hello.boot, batch, last=number == len(batches), whole=whole))
        )
        if isinstance(result, Refusal):
            return result.message
    return ""


def _news(state: State, host: str, testimony: Testimony) -> list[FoundAttempt]:
    """Those that have ended come first, since they make room for the others."""
    news = [
        _found(each, known=state.job(each.job) is not None)
        for each in testimony.attempts
        if _counts(state, host, each.job, each.attempt) and not _is_another_job(state, each.assignment)
    ]
    news += (
        FoundAttempt(id_, number, forgotten=True)
        for id_, number in testimony.forgotten
        if state.job(id_) and _counts(state, host, id_, number)
    )
    return sorted(news, key=lambda each: (not (each.exit or each.forgotten), each.job, each.attempt))


def _counts(state: State, host: str, id_: int, number: int) -> bool:
    """A worker may be heard long after the recovery, and its word overrules nothing that was done since."""
    recovery, job = state.header.recovery, state.job(id_)
    assert recovery
    if id_ > recovery.skipped[-1][1]:
        return False
    if job and number > len(job.attempts) and _cancelled_after(job, recovery.as_of):
        return False
    return is_news(state, host, id_, number)


def _cancelled_after(job: Job, time: float) -> bool:
    """By a person, in this cluster's own log. A cancel that a worker has told of leaves no note."""
    if job.state != "cancelled" and not job.live_attempt:
        return False
    stop = job.attempts[-1].stop if job.attempts else None
    if stop and stop.then == "cancel" and any(note.time > time and note.text == stop.reason for note in job.notes):
        return True
    waited = not job.attempts or job.ended != job.attempts[-1].ended
    return waited and (job.ended or 0.0) > time and job.reason.startswith(codes.CANCELLED)


def _is_another_job(state: State, given: Assignment | None) -> bool:
    """A majority that had gone back in time may have issued an id that the survivor had issued too."""
    if given is None or (job := state.job(given.job)) is None or was_skipped(state, job.id):
        return False
    alike = job.spec.command[0].startswith(given.command[0])
    return not alike or (job.user, job.env, job.script) != (given.user, given.env, given.script)


def _found(recalled: Recalled, *, known: bool) -> FoundAttempt:
    exit_ = recalled.exit and replace(recalled.exit, reason=recalled.exit.reason[:MAX_REASON])
    if (given := recalled.assignment) is None:
        return FoundAttempt(recalled.job, recalled.attempt, exit_)
    own, wanted = given.share, given.wanted
    shares = tuple(own if each.host == own.host else Share(each.host, each.tasks, each.cpus) for each in given.peers)
    orders = (given.lease, wanted.stop, wanted.signals, wanted.time_limit)
    found = FoundAttempt(recalled.job, recalled.attempt, exit_, False, shares, *orders, shared=given.shared)
    if known:
        return found
    options = {name: getattr(given, name) for name in SPEC_FIELDS}
    spec = JobSpec(tasks=given.tasks, cpus=given.cpus_per_task or None, time_limit=wanted.time_limit, **options)
    return replace(found, user=given.user, spec=spec)


def _batches(news: list[FoundAttempt]) -> Iterator[tuple[FoundAttempt, ...]]:
    """At least one, even with no news."""
    batch: list[FoundAttempt] = []
    size = 0
    for each in news:
        if len(batch) >= BATCH_ATTEMPTS or size >= BATCH_BYTES:
            yield tuple(batch)
            batch, size = [], 0
        batch.append(each)
        size += len(msgspec.json.encode(each))
    yield tuple(batch)


class Doubts:
    """Lasts for one term of leadership. When a worker is heard or a job is held, it goes through the held jobs."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._awaiting = self._in_doubt = 0
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        self._task.cancel()

    def reconsider(self, changes: Changes) -> None:
        resumed = self._awaiting and changes.audit
        if changes.workers or resumed or any(map(is_awaiting, changes.jobs.values())):
            self._changed.set()

    def warnings(self) -> Iterator[str]:
        if self._awaiting and (names := _unheard(self._replica.state)):
            named = ", ".join(names[:MAX_NAMED]) + (", ..." if len(names) > MAX_NAMED else "")
            yield (
                f"jobs held since the recovery, as {named} may have run them and has not said: {self._awaiting:,}; "
                "bring it back, or look through `hasched jobs --state held` and release those that did not run"
            )
        if self._in_doubt:
            yield (
                f"jobs held since the recovery, as they have run and their outcome is lost: {self._in_doubt:,}; "
                "look through `hasched jobs --state held`, and release or cancel them"
            )

    async def _run(self) -> None:
        await asyncio.sleep(FIRST_PAUSE_SECONDS)
        while True:
            self._changed.clear()
            with suppress(Unavailable):
                await self._go_through()
            with suppress(TimeoutError):
                async with asyncio.timeout(RECOUNT_SECONDS if self._awaiting or self._in_doubt else None):
                    await self._changed.wait()
            await asyncio.sleep(PAUSE_SECONDS)

    async def _go_through(self) -> None:
        replica, recovery = self._replica, self._replica.state.header.recovery
        assert recovery
        unheard, config = _unheard(replica.state), replica.state.config

        @cache
        def within_reach(queue: str, only_hosts: tuple[str, ...]) -> bool:
            lists = (only_hosts, config.queues[queue].hosts if queue in config.queues else ())
            return any(all(covers(names, config.groups.hosts, host) for names in lists) for host in unheard)

        first, awaiting, in_doubt = 0, 0, 0
        while jobs := list(islice(replica.state.jobs_between(first, recovery.skipped[-1][1]), JOBS_A_TURN)):
            held = list(filter(is_awaiting, jobs))
            cleared = tuple(
                job.id
                for job in held
                if not within_reach(job.spec.queue, job.spec.only_hosts) or _still_blocked(replica.state, job)
                # A host that was revoked in the lost entries must not get one.
                if not paused_below(replica.state)
            )
            first, awaiting = jobs[-1].id + 1, awaiting + len(held) - len(cleared)
            in_doubt += sum(job.state == "held" and job.reason == IN_DOUBT for job in jobs)
            # Until a whole pass has ended, it is tried again.
            self._awaiting = max(self._awaiting, len(held))
            await (replica.propose(Call(Clear(cleared))) if cleared else asyncio.sleep(0))
        self._awaiting, self._in_doubt = awaiting, in_doubt


def _unheard(state: State) -> list[str]:
    awaited = (name for name, worker in state.workers.items() if worker.testimony == "awaited")
    # A pool may have started any of these in the lost entries, and none of them can come back to say so.
    unrecorded = (worker.name for worker in possible_workers(state.config, ()))
    return sorted({*awaited, *unrecorded, *(state.header.recovery.unheard if state.header.recovery else ())})


def _still_blocked(state: State, job: Job) -> bool:
    """Whether it waits for the end of a job that its workers have said still runs."""
    targets = (state.jobs.get(each.job) for each in open_waits(state, job) if each.on != "started" and not each.group)
    return any(
        attempt is not None and not any(state.workers[share.host].testimony for share in attempt.allocation.shares)
        for attempt in (target.live_attempt for target in targets if target)
    )
