"""A requeue from end to end: its changes, the jobs in memory, those in the history, and their dependents.

First comes one `Control`, under the request's key, which sees to all that `apply` can judge alone. Its entry's number
is the requeue's `order`, and each job that is requeued is marked with it. The rest follows in `Recall`s, which pass
over marked jobs. So a request that is repeated after a failover goes on where it stopped, and requeues nothing twice.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.service.base import Caller, Refused, commit, first_result
from hasched.controller.service.dependents import Dependents
from hasched.controller.service.jobs import JobService, signal_of
from hasched.controller.service.recall import Recaller, batches
from hasched.controller.service.submit import Submitter
from hasched.model import arrays, idsets, levels
from hasched.model.api.sweeps import MAX_CHANGED, Requeued, RequeueRequest
from hasched.model.commands import Control, Done, RequestKey, Selector, Update
from hasched.model.errors import Invalid
from hasched.model.jobs import ENDED, Job
from hasched.persistence.history import HistoryFilter, whole
from hasched.state import codes
from hasched.state.admission import fingerprint
from hasched.state.elements import last_id
from hasched.state.sweeps import MAX_REPORTED, selects

MAX_LISTING_STEPS = 200
"""Merely listing dependents looks at some 20,000 jobs, or 100,000 rows of the history."""
_JOBS_A_TURN = 500


class _Named(NamedTuple):
    id: int
    last: int
    parent: int
    user: str


def _named(job: Job) -> _Named:
    return _Named(job.id, last_id(job), job.parent, job.user)


@dataclass(slots=True)
class _Progress:
    """What one request has come to."""

    caller: Caller
    changes: dict[str, object]
    ids: list[int] = field(default_factory=list)
    count: int = 0
    more: bool = False
    skipped: dict[int, str] = field(default_factory=dict)
    dependents: dict[int, None] = field(default_factory=dict)
    dependent_count: int = 0
    warnings: dict[str, None] = field(default_factory=dict)
    updates: dict[object, Update] = field(default_factory=dict)
    """By what they were worked out from, which most elements of an array share."""

    def note(self, jobs: Sequence[Job], result: Done) -> list[Job]:
        """Returns those that were requeued."""
        requeued = [job for job in jobs if job.id in result.ids]
        for job in requeued:
            self.skipped.pop(job.id, None)
            self.skipped.pop(job.parent, None)
        for id_, why in result.skipped.items():
            if id_ in self.skipped or len(self.skipped) < MAX_REPORTED:
                self.skipped[id_] = why
        return requeued

    def note_dependents(self, jobs: Sequence[Job], count: int) -> None:
        self.dependent_count += count
        if len(self.dependents) < MAX_REPORTED:
            self.dependents |= dict.fromkeys(job.parent or job.id for job in jobs)


class Requeuer:
    def __init__(self, replica: Replica, jobs: JobService, submitter: Submitter) -> None:
        self._replica, self._jobs, self._submitter = replica, jobs, submitter
        self._recaller = Recaller(replica, jobs, submitter)

    async def requeue(self, caller: Caller, request: RequeueRequest, key: RequestKey | None) -> Requeued:
        replica, progress, began = self._replica, _Progress(caller, request.changes), self._replica.wall()
        signal_of("requeue", request)
        selector = await self._jobs.selector(request)
        named = [each for each in await self._jobs.look_up(selector.ids, _named) if each]
        if foreign := next((each for each in named if not caller.may_read(each.user)), None):
            raise Refused(
                "forbidden", f"job {foreign.id} belongs to {foreign.user}; only they or an admin may change it"
            )
        ordered = replica.state.level >= levels.RECALLS or request.dependents == "requeue"
        control = Control("requeue", selector, hold=request.hold, order=int(ordered))
        earlier = first_result(replica, caller.user, key)
        first = earlier or await commit(
            replica, caller, replace(control, updates=await self._updates(progress, selector)), key
        )
        await self._jobs.finish(first)
        progress.ids, progress.count, progress.skipped = list(first.ids), first.count, dict(first.skipped)
        progress.more = bool(first.work)
        try:
            if first.version:
                control = replace(control, order=first.version)
                if earlier and replica.state.header.recalls:
                    await self._add_earlier_tries(progress, first, named, request.dependents == "requeue")
                await self._requeue_the_rest(progress, control, named, began)
                if request.dependents:
                    await self._see_to_dependents(progress, control, named, request.dependents == "requeue")
        except Unavailable as error:
            raise Unavailable(str(error), maybe_applied=True) from None
        return Requeued(
            ids=tuple(progress.ids[:MAX_REPORTED]),
            count=progress.count,
            skipped=progress.skipped,
            skipped_codes={id_: codes.skip_code(why) for id_, why in progress.skipped.items()},
            more=progress.more,
            dependents=tuple(progress.dependents)[:MAX_REPORTED],
            dependent_count=progress.dependent_count,
            warnings=tuple(progress.warnings),
        )

    async def _updates(self, progress: _Progress, selector: Selector) -> tuple[Update, ...]:
        """For the named jobs. Changes that one of them cannot take refuse the whole request."""
        if not progress.changes:
            return ()
        if not 0 < len(selector.ids) <= MAX_CHANGED:
            raise Invalid(f"changes: name the jobs by their ids, at most {MAX_CHANGED} jobs or arrays at a time")
        return tuple([await self._update(progress, job) for job in await self._jobs.find_all(selector.ids, whole)])

    async def _update(self, progress: _Progress, job: Job) -> Update:
        alike = job.user, fingerprint(job.spec), job.defaults, job.parent or job.id
        if alike not in progress.updates:
            waiting = replace(job, state="pending", attempts=())
            update, told = await self._submitter.judged_update(progress.caller, waiting, progress.changes)
            progress.updates[alike] = update
            progress.warnings |= dict.fromkeys((*told, *self._submitter.warnings_of(waiting, update.changes)))
        return replace(progress.updates[alike], job=job.id)

    async def _requeue_the_rest(self, progress: _Progress, control: Control, named: list[_Named], began: float) -> None:
        caller, selector = progress.caller, control.jobs
        for each in named:
            if progress.skipped.get(each.id) == codes.IN_HISTORY:
                del progress.skipped[each.id]
        async for found in self._ended(caller, selector, named):
            now = self._replica.wall()
            # One that has ended since the request began was not what it meant.
            due = [job for job in found if job.requeued < control.order and not began < (job.ended or 0) <= now]
            for batch in batches([job for job in due if _is_meant(caller, control, job)]):
                batch, updates = await self._with_updates(progress, batch)
                result = await self._recaller.requeue(caller, replace(control, updates=updates), batch, {})
                progress.ids += [job.id for job in progress.note(batch, result)][: MAX_REPORTED - len(progress.ids)]
                progress.count += result.count

    async def _add_earlier_tries(self, progress: _Progress, first: Done, named: list[_Named], dependents: bool) -> None:
        """The key recalls only the first entry's result. What `Recall`s did after it shows in the named jobs' marks."""
        ids = list(first.skipped)
        for id_, mark in zip(ids, await self._jobs.look_up(ids, lambda job: job.requeued), strict=True):
            if mark == first.version:
                progress.skipped.pop(id_, None)
                progress.ids.append(id_)
                progress.count += 1
        progress.more |= dependents or not named or any(each.last > each.id for each in named)

    async def _with_updates(self, progress: _Progress, jobs: list[Job]) -> tuple[list[Job], tuple[Update, ...]]:
        """Those that can take the changes, each as it is by now. An element's own update must precede its array's."""
        if not progress.changes:
            return jobs, ()
        able, updates, refused = [], [], {}
        for job in jobs:
            try:
                updates.append(await self._update(progress, job))
                able.append(job)
            except (Invalid, Refused) as error:
                refused[job.id] = codes.NOT_ADMITTED + str(error)
        progress.note((), Done(skipped=refused))
        return able, tuple(reversed(updates))

    async def _ended(self, caller: Caller, selector: Selector, named: list[_Named]) -> AsyncIterator[list[Job]]:
        """Jobs that it may mean: from memory and then from the history, so that one which moves is not missed."""
        states = [state for state in selector.states or ENDED if state in ENDED]
        if not states or not (selector.ids or selector.states):
            return
        state, whole_arrays = self._replica.state, {each.id for each in named if each.last > each.id}
        ids = [each.id for each in named]
        for first in range(0, len(ids), _JOBS_A_TURN):
            yield [job for job in await self._jobs.look_up(ids[first : first + _JOBS_A_TURN], whole) if job]
        if selector.ids and not whole_arrays:
            return
        user = selector.user or ("" if caller.admin else caller.user)
        ended = (state.jobs[id_] for _, _, id_ in (state.space.ended.get(user, ()) if user else state.finished))
        jobs = sorted((job for job in ended if not ids or job.parent in whole_arrays), key=lambda job: job.id)
        for first in range(0, len(jobs), _JOBS_A_TURN):
            await asyncio.sleep(0)
            yield jobs[first : first + _JOBS_A_TURN]
        users, names, queues = ([value] if value else [] for value in (user, selector.name, selector.queue))
        for parent in sorted(whole_arrays) if ids else (None,):
            wanted = HistoryFilter(states=sorted(states), users=users, names=names, queues=queues, parent=parent)
            async for page in self._recaller.archived(wanted, parent or 0):
                yield page

    async def _see_to_dependents(self, progress: _Progress, control: Control, named: list[_Named], act: bool) -> None:
        roots = named or [each for each in await self._jobs.look_up(progress.ids, _named) if each]
        ranges = arrays.union((each.id, each.last) for each in named)
        finder = Dependents(self._replica, self._jobs, self._recaller, control.order, ranges)
        control, steps = replace(control, jobs=Selector(states=("cancelled",))), 0
        for user in sorted({each.user for each in roots}):
            after = min(each.parent or each.id for each in roots if each.user == user) if named else 0
            async with aclosing(finder.of(user, after)) as pieces:
                async for found, twins in pieces:
                    if not act:
                        sizes = (idsets.count(job.array.cancelled) if job.array else 1 for job in found)
                        progress.note_dependents(found, sum(sizes))
                        if (steps := steps + 1) >= MAX_LISTING_STEPS:
                            return
                        continue
                    for batch in batches(found):
                        result = await self._recaller.requeue(progress.caller, control, batch, twins)
                        progress.note_dependents(progress.note(batch, result), result.count)
                    finder.forget()
        if act and progress.dependent_count:
            # They were named only for their dependents' sake.
            moot = (codes.no_element("requeue"), codes.wrong_state("pending"), codes.wrong_state("held"))
            progress.skipped = {id_: why for id_, why in progress.skipped.items() if why not in moot}


def _is_meant(caller: Caller, control: Control, job: Job) -> bool:
    ended = bool(job.array.cancelled) if job.array else job.state in ENDED
    return ended and caller.may_read(job.user) and selects(control, job)
