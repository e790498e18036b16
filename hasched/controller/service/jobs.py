"""Finding jobs wherever they are, acting on them, and waiting for them.

A job moves from memory to the history, and seldom back. A look-up tries memory before and after the history.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.service.base import Caller, Refused, commit, first_result
from hasched.controller.service.views import all_counts, known_reason, outcome
from hasched.controller.supervisor import Supervisor
from hasched.model.api import JobRef
from hasched.model.api.jobs import Controlled, ControlRequest, JobOutcome, ReasonView, ScriptView, Waited, WhyView
from hasched.model.commands import Action, Control, Done, RequestKey, Selector
from hasched.model.decisions import Reason, Why
from hasched.model.errors import Invalid
from hasched.model.idsets import contains
from hasched.model.jobs import ENDED, TRANSITIONS, WAITING, Bitmap, Job, JobState
from hasched.model.units import parse_signal
from hasched.node.sharing import Turns
from hasched.persistence.history import History, whole
from hasched.state import Changes
from hasched.state.codes import skip_code
from hasched.state.elements import element_id
from hasched_storage.errors import StorageError

T = TypeVar("T")

# Queries share their threads with the writing of snapshots, which must always find one free.
HISTORY_THREADS = 2
_REFERENCES_A_TURN = 1000
_REFERENCE = re.compile(r"([0-9]{1,16})(?:_([0-9]{1,12}))?")
_BULK_WORK = 0
"""No job has this id, so those who wait for bulk work are filed under it."""


class JobService:
    """Finds jobs in memory or the history, commits actions on them, and lets requests wait for them.

    A waiting request files an event under the ids that it cares about. An applied entry sets the events of the jobs
    that it changed, and a reload or a change of leader sets all. The request then looks at the state again, so a
    needless wake-up is harmless. At most `HISTORY_THREADS` queries of the history run at a time, one for each user.
    """

    def __init__(
        self, replica: Replica, supervisor: Supervisor, explain: Callable[[Reason], Reason] = lambda reason: reason
    ) -> None:
        """`explain` adds to a reason what the host pools are doing about it."""
        self._explain = explain
        self._replica = replica
        self._supervisor = supervisor
        self._threads = Turns(HISTORY_THREADS)
        self._watchers: dict[int, set[asyncio.Event]] = {}
        replica.listen(self)

    def applied(self, index: int, changes: Changes) -> None:
        if self._watchers:
            self._wake(self._watchers.keys() & changes.jobs.keys())
            if changes.work:
                self._wake([_BULK_WORK])

    def reloaded(self) -> None:
        self._wake(self._watchers)

    def leadership(self, leading: bool) -> None:
        self._wake(self._watchers)

    def _wake(self, ids: Iterable[int]) -> None:
        for id_ in ids:
            for event in self._watchers.get(id_, ()):
                event.set()

    async def _change_of(self, *ids: int) -> None:
        if not self._replica.leading:
            raise Unavailable(self._replica.why_not_leading())
        event = asyncio.Event()
        for id_ in ids:
            self._watchers.setdefault(id_, set()).add(event)
        try:
            await event.wait()
        finally:
            for id_ in ids:
                self._watchers[id_].remove(event)
                if not self._watchers[id_]:
                    del self._watchers[id_]

    async def from_history(self, query: Callable[[History], T]) -> T:
        return await self.in_turn(lambda history: asyncio.get_running_loop().run_in_executor(None, query, history))

    async def in_turn(self, start: Callable[[History], Awaitable[T]]) -> T:
        """For a query that takes its thread by itself."""
        try:
            return await self._threads.run(lambda: start(self._replica.history))
        except StorageError as error:
            raise self._replica.cannot_read("its history", error) from None

    async def look_up(self, references: Sequence[JobRef], keep: Callable[[Job], T]) -> list[T | None]:
        """What to `keep` of each, which may be called in a thread. Thousands of whole jobs could take gigabytes."""
        found: list[T | None] = []
        for start in range(0, len(references), _REFERENCES_A_TURN):
            if start:
                await asyncio.sleep(0)
            ids = await self._ids_of([_parse(each) for each in references[start : start + _REFERENCES_A_TURN]])
            found += map((await self._by_id(ids, keep)).get, ids)
        return found

    async def _ids_of(self, wanted: list[tuple[int, int | None]]) -> list[int]:
        """Zero for an element that does not exist."""
        indexes: dict[int, list[int]] = {}
        for id_, index in wanted:
            if index is not None:
                indexes.setdefault(id_, []).append(index)
        arrays = await self._by_id(indexes, lambda job: {each: element_id(job, each) for each in indexes[job.id]})
        return [id_ if index is None else (arrays[id_][index] or 0) if id_ in arrays else 0 for id_, index in wanted]

    async def _by_id(self, ids: Collection[int], keep: Callable[[Job], T]) -> dict[int, T]:
        state = self._replica.state
        found = {id_: keep(job) for id_ in ids if (job := state.job(id_))}
        if gone := [id_ for id_ in ids if id_ not in found and 0 < id_ < state.next_id]:
            found |= await self.from_history(lambda history: history.jobs(gone, keep))
            found |= {id_: keep(job) for id_ in gone if (job := self._replica.state.job(id_))}
        return found

    async def find_all(self, references: Sequence[JobRef], keep: Callable[[Job], T]) -> list[T]:
        jobs = []
        for reference, job in zip(references, await self.look_up(references, keep), strict=True):
            if job is None:
                id_, index = _parse(reference)
                purged = index is None and 0 < id_ < self._replica.state.next_id
                raise Refused("not_found", f"there is no job {reference}" + (" any more" if purged else ""))
            jobs.append(job)
        return jobs

    async def find(self, reference: JobRef) -> Job:
        return (await self.find_all([reference], whole))[0]

    async def reasons(self, jobs: Iterable[Job]) -> dict[int, Why]:
        """What the scheduler says of those that are pending; nothing while it is starting."""
        ids = {job.id: self._known_as(job) for job in jobs if job.state == "pending"}
        if not ids or not self._supervisor.status().synced:
            return {}
        try:
            said = {why.job: why for why in await self._whys(list(dict.fromkeys(ids.values())))}
        except Unavailable:
            return {}
        return {id_: said[known_as] for id_, known_as in ids.items() if known_as in said}

    async def _whys(self, ids: list[int]) -> list[Why]:
        whys = await self._supervisor.why(ids)
        if not self._replica.state.config.pools:
            return whys
        # A page of jobs has few reasons, and each costs a look at every host of the pools.
        reasons = {repr(why.reason): why.reason for why in whys if why.reason}
        told = {text: self._explain(reason) for text, reason in reasons.items()}
        return [msgspec.structs.replace(why, reason=told.get(repr(why.reason))) for why in whys]

    def _known_as(self, job: Job) -> int:
        """The scheduler knows only the next elements of a scattered array, so the array answers for all of them."""
        jobs = self._replica.state.jobs
        array = jobs[job.parent].array if job.parent in jobs and job.id not in jobs else None
        return job.parent if array and isinstance(array.ready, Bitmap) and contains(array.ready, job.id) else job.id

    async def why(self, job: Job) -> WhyView:
        waits = job.state in WAITING or bool(job.array and job.array.counts.get("pending"))
        synced = self._supervisor.status().synced
        ask = (synced or known_reason(job) is None) if waits else synced and job.state == "suspended"
        why = (await self._whys([self._known_as(job)]))[0] if ask else Why(job.id, None)
        # The scheduler does not know whose hold it is.
        reason = (job.halted_by and known_reason(job)) or why.reason or known_reason(job)
        return WhyView(
            job=job.id,
            state=job.state,
            queue=job.spec.queue,
            reason=ReasonView(reason.code, reason.text, reason.details) if reason else None,
            position=why.position,
            estimated_start=why.estimated_start,
            order=why.order,
        )

    async def script(self, job: Job) -> ScriptView:
        blobs = await self._replica.texts([name for name in (job.script, job.env) if name])
        if any(name and name not in blobs for name in (job.script, job.env)):
            raise Refused("not_found", f"job {job.id} is in the history, which no longer has its script or environment")
        env = msgspec.json.decode(blobs[job.env], type=dict[str, str]) if job.env else None
        return ScriptView(command=job.spec.command, script=blobs.get(job.script), env=env)

    async def control(
        self, caller: Caller, action: Action, request: ControlRequest, key: RequestKey | None = None
    ) -> Controlled:
        result = first_result(self._replica, caller.user, key)
        if result is None:
            signal = signal_of(action, request)
            command = Control(action, await self.selector(request), signal, request.to, request.as_done, request.hold)
            result = await commit(self._replica, caller, command, key)
        await self.finish(result)
        return Controlled(
            ids=result.ids,
            count=result.count,
            skipped=result.skipped,
            skipped_codes={id_: skip_code(why) for id_, why in result.skipped.items()},
            more=bool(result.work),
        )

    async def selector(self, request: ControlRequest) -> Selector:
        parsed = [_parse(each) for each in request.ids]
        ids = [id_ for id_, index in parsed if index is None]
        if aliases := [each for each, (_, index) in zip(request.ids, parsed, strict=True) if index is not None]:
            ids += await self.find_all(aliases, lambda job: job.id)
        selector = Selector(
            tuple(ids),
            request.user,
            request.name,
            request.queue,
            tuple(dict.fromkeys(tuple(dict.fromkeys(request.states)))),
        )
        if selector != Selector():
            return selector
        if not request.all:
            raise Invalid("say which jobs: give ids, user, name, queue or states, or set all")
        return Selector(states=tuple(state for state in TRANSITIONS if state not in ENDED))

    async def finish(self, result: Done) -> None:
        """A command over many jobs is acknowledged only once a read would show all that it did."""
        try:
            while result.work in self._replica.state.work:
                await self._change_of(_BULK_WORK)
        except Unavailable as error:
            raise Unavailable(str(error), maybe_applied=True) from None

    async def wait(self, ids: list[int], until: str, seconds: float) -> bool:
        """Takes each job off `ids` once it has got there. False where the time ran out first."""
        try:
            async with asyncio.timeout(seconds):
                while ids:
                    job = self._replica.state.job(ids[-1])
                    if job is None or reached(job, until):
                        ids.pop()
                    else:
                        # An element without a record changes with its array.
                        await self._change_of(*{job.id, job.parent or job.id})
        except TimeoutError:
            return False
        return True


class Progress(NamedTuple):
    """What a wait needs of a job."""

    outcome: JobOutcome
    elements: dict[JobState, int] | None


def progress(job: Job) -> Progress:
    return Progress(outcome(job), job.array.counts if job.array else None)


def reached(job: Job | JobOutcome, until: str) -> bool:
    return job.state in ENDED if until == "ended" else job.state not in WAITING


def waited(jobs: list[Progress], until: str) -> Waited:
    counts = Counter[JobState]()
    for job in jobs:
        counts.update(job.elements or (job.outcome.state,))
    finished = all(reached(job.outcome, until) for job in jobs)
    return Waited(finished=finished, counts=all_counts(counts), jobs=tuple(job.outcome for job in jobs))


def _parse(reference: JobRef) -> tuple[int, int | None]:
    if isinstance(reference, int):
        return reference, None
    if not (match := _REFERENCE.fullmatch(reference)):
        raise Invalid(f"{reference[:40]!r} is not a job id; write a number, or ID_INDEX for an element of an array")
    return int(match[1]), None if match[2] is None else int(match[2])


def signal_of(action: Action, request: ControlRequest) -> str:
    if action != "signal" and request.signal:
        raise Invalid(f"signal: {action} takes none; use /v1/jobs/signal")
    if action != "requeue" and request.hold:
        raise Invalid(f"hold: {action} takes none; it goes with /v1/jobs/requeue")
    if action == "signal" and not request.signal:
        raise Invalid("signal: name one, such as USR1")
    return parse_signal(request.signal) if request.signal else ""
