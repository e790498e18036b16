"""Tells the log when a job has used the part of its time limit that it wants mail about. The state has no clock."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.model.commands import Remind
from hasched.model.jobs import Job
from hasched.state import Changes
from hasched.state.letters import marks_left, ran_for

TICK_SECONDS = 0.25
MAX_MARKS = 100
"""In one command."""


class Reminders:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._due: dict[int, float] = {}
        """When each job reaches its next mark, if it keeps running."""
        self._some = asyncio.Event()
        self._watch(map(replica.state.jobs.__getitem__, replica.state.live))

    def applied(self, changes: Changes) -> None:
        self._watch(changes.jobs.values())

    def _watch(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.spec.mail_type and (marks := self._marks(job)):
                self._due[job.id] = min(marks.values())
                self._some.set()
            else:
                self._due.pop(job.id, None)

    def _marks(self, job: Job) -> dict[int, float]:
        """With when it reaches each."""
        now, limit = self._replica.wall(), job.spec.time_limit or 0.0
        return {mark: now + limit * mark / 100 - ran_for(job, now) for mark in marks_left(self._replica.state, job)}

    async def run(self) -> None:
        while await self._some.wait():
            await asyncio.sleep(TICK_SECONDS)
            now = self._replica.wall()
            due = [id_ for id_, time in self._due.items() if time <= now]
            for start in range(0, len(due), MAX_MARKS):
                await self._remind(due[start : start + MAX_MARKS])
            if not self._due:
                self._some.clear()

    async def _remind(self, ids: list[int]) -> None:
        jobs = [job for id_ in ids if (job := self._replica.state.jobs.get(id_))]
        passed = [
            (job.id, len(job.attempts), max(marks))
            for job in jobs
            if (marks := [mark for mark, time in self._marks(job).items() if time <= self._replica.wall()])
        ]
        # An element's array may have been told meanwhile, which changes nothing of the element.
        self._watch(jobs)
        if passed:
            with suppress(Unavailable):
                await self._replica.commit(Remind(tuple(passed)))
