"""Finds the jobs that were cancelled because they depended on jobs which a requeue has reached.

No index leads there, but such a job still names the dependency that failed, and has a higher id than the job that it
names. So one pass upwards over a user's cancelled jobs also finds those that depend on the ones found.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from hasched.controller.replication.replica import Replica
from hasched.controller.service.jobs import JobService
from hasched.controller.service.recall import JOBS_A_BATCH, Recaller, Twins
from hasched.model import arrays, idsets
from hasched.model.jobs import ENDED, Dependency, Job, Ranges
from hasched.persistence.history import HistoryFilter, whole
from hasched.state.elements import compact_element, element_id
from hasched.state.endings import NEVER_MET


class _Target(NamedTuple):
    parent: int
    requeued: int
    hopeful: bool


def _target(job: Job) -> _Target:
    return _Target(job.parent, job.requeued, job.state == "done" or job.state not in ENDED)


def _never_met(job: Job) -> bool:
    if job.array is not None:
        return bool(job.array.cancelled) and job.array.cancelled_for.startswith(NEVER_MET)
    return job.state == "cancelled" and job.reason.startswith(NEVER_MET)


class Dependents:
    """For one requeue. A job that it `named` counts also where an earlier requeue has put it back."""

    def __init__(self, replica: Replica, jobs: JobService, recaller: Recaller, order: int, named: Ranges) -> None:
        self._replica, self._jobs, self._recaller = replica, jobs, recaller
        self._order, self._named = order, named
        self._found: set[int] = set()
        self._arrays: set[int] = set()
        """Those of which some element was found."""

    def forget(self) -> None:
        """For when all that were found have been requeued, and so bear the order's mark."""
        self._found, self._arrays = set(), set()

    async def of(self, user: str, after: int) -> AsyncGenerator[tuple[list[Job], Twins], None]:
        """A list for each bounded piece of work, so it may be empty."""
        async for cancelled in self._cancelled(user, after):
            plain: list[Job] = []
            for job in cancelled:
                if job.array is None or not any(each.each for each in job.spec.after):
                    plain.append(job)
                    continue
                yield await self._among(plain, {}), {}
                plain = []
                async for elements, twins in self._following(job):
                    yield await self._among(elements, twins), twins
            yield await self._among(plain, {}), {}

    async def _cancelled(self, user: str, after: int) -> AsyncIterator[list[Job]]:
        state = self._replica.state
        ids = {id_ for _, _, id_ in state.space.ended.get(user, ()) if id_ > after}
        ids.update(id_ for id_ in state.array_ids.irange(after + 1) if state.jobs[id_].user == user)
        left = sorted(filter(_never_met, map(state.jobs.__getitem__, ids)), key=attrgetter("id"), reverse=True)
        # An array that ended failed may have elements that were cancelled together, which only it tells of.
        wanted = HistoryFilter(users=[user], states=["cancelled", "failed"])
        async for page in self._recaller.archived(wanted, after):
            jobs = {job.id: job for job in page if _never_met(job)}
            while page and left and left[-1].id <= page[-1].id:
                job = left.pop()
                jobs.setdefault(job.id, job)
            yield [jobs[id_] for id_ in sorted(jobs)]
        while left:
            yield [left.pop() for _ in range(min(len(left), JOBS_A_BATCH))]

    async def _following(self, job: Job) -> AsyncIterator[tuple[list[Job], Twins]]:
        """The cancelled elements without a record, which no longer name their twins in the arrays that it follows."""
        assert job.array is not None
        followed = [each for each in job.spec.after if each.each]
        upstream = await self._jobs.look_up([each.job for each in followed], whole)

        def twins(element: Job) -> Iterator[Dependency]:
            for dependency, array in zip(followed, upstream, strict=True):
                id_ = array and element_id(array, element.index or 0)
                yield Dependency(id_ or dependency.job, dependency.on)

        ids = (id_ for first, last in idsets.spans(job.array.cancelled) for id_ in range(first, last + 1))
        while elements := [each for id_ in islice(ids, JOBS_A_BATCH) if (each := compact_element(job, id_))]:
            yield elements, {element.id: tuple(twins(element)) for element in elements}

    async def _among(self, jobs: list[Job], twins: Twins) -> list[Job]:
        await asyncio.sleep(0)
        waits = {job.id: [each.job for each in (*job.waits_for, *twins.get(job.id, ()))] for job in jobs}
        ids = sorted({id_ for each in waits.values() for id_ in each})
        targets = dict(zip(ids, await self._jobs.look_up(ids, _target), strict=True))
        found = []
        for job in jobs:
            if any(self._is_back(id_, target) for id_ in waits[job.id] if (target := targets[id_])):
                found.append(job)
                self._found.add(job.id)
                self._arrays.add(job.parent)
        return found

    def _is_back(self, id_: int, target: _Target) -> bool:
        if id_ in self._found or id_ in self._arrays or target.parent in self._found:
            return True
        return target.requeued == self._order or (target.hopeful and arrays.contains(self._named, id_))
