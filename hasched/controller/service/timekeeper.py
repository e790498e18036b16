"""Submits the jobs of schedules, while this controller leads.

It remembers nothing, so a new leader goes on from the state alone. The next due time is always counted from now, which
is why an outage is followed by one run. A user's schedules are served one at a time, in that user's turns on the loop.
"""

import asyncio
import logging
import math
from datetime import UTC, datetime
from functools import partial

import msgspec
from msgspec.structs import replace

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.service.base import Refused
from hasched.controller.service.cron import next_due
from hasched.controller.service.submit import Submitter
from hasched.model.commands import PassSchedule, RunSchedule
from hasched.model.errors import Invalid
from hasched.model.jobs import JobSpec
from hasched.model.schedules import Schedule
from hasched.node.sharing import LoopShares
from hasched.state import Changes

log = logging.getLogger(__name__)

SHORTEST_TICK, LONGEST_TICK = 0.1, 1.0
RETRY_SECONDS = (5.0, 15.0, 40.0)
"""A refusal may pass: a new leader has not heard of the workers' sensors yet, or a submit rule was slow."""
FAULT_SECONDS = 5.0
DOUBTED = "its job may have been submitted in log entries that were lost, so it was not submitted again"


class Timekeeper:
    def __init__(self, replica: Replica, submitter: Submitter, shares: LoopShares) -> None:
        self._replica, self._submitter, self._shares = replica, submitter, shares
        self._watching: asyncio.Task[None] | None = None
        replica.listen(self)

    def applied(self, index: int, changes: Changes) -> None:
        if changes.schedules and self._watching is None:
            self.reloaded()

    def reloaded(self) -> None:
        self.leadership(self._replica.leading)

    def leadership(self, leading: bool) -> None:
        if self._watching:
            self._watching.cancel()
        self._watching = asyncio.create_task(self._watch()) if leading and self._replica.state.schedules else None

    async def _watch(self) -> None:
        serving: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                serving = {user: task for user, task in serving.items() if not task.done()}
                now, wait, ready = self._replica.wall(), LONGEST_TICK, dict[str, list[str]]()
                for schedule in self._replica.state.schedules.values():
                    wait = min(wait, left := _seconds_left(schedule, now))
                    if left <= 0 and schedule.user not in serving:
                        ready.setdefault(schedule.user, []).append(schedule.key)
                for user, keys in ready.items():
                    serving[user] = tasks.create_task(self._serve(user, keys))
                await asyncio.sleep(max(wait, SHORTEST_TICK))

    async def _serve(self, user: str, keys: list[str]) -> None:
        for key in keys:
            try:
                await self._shares.run((user, "write"), self._tend(key))
            except Unavailable:
                return
            except Exception:
                log.exception("the schedule %s failed, and will be tried again", key)
                await asyncio.sleep(FAULT_SECONDS)

    async def _tend(self, key: str) -> None:
        schedule, now = self._replica.state.schedules.get(key), self._replica.wall()
        if schedule is None or _seconds_left(schedule, now) > 0:
            return None
        passing, following = partial(PassSchedule, schedule.user, schedule.name, schedule.revision), None
        try:
            following = next_due(schedule.cron, schedule.zone, now)
            if schedule.is_from_wrong_clock(now):
                command = passing(following)
            elif schedule.doubted:
                command = passing(following, DOUBTED)
            else:
                return await self._run(schedule, following)
        except (Invalid, Refused, msgspec.DecodeError) as error:
            again = schedule.tries < len(RETRY_SECONDS) and now + RETRY_SECONDS[schedule.tries] < (following or 0)
            command = passing(None if again else following, str(error))
        # It is refused where the schedule has changed meanwhile, and the next tick then looks at it afresh.
        await self._replica.commit(command)
        return None

    async def _run(self, schedule: Schedule, following: float) -> None:
        if self._replica.state.is_locked(schedule.user):
            raise Refused("forbidden", f"{schedule.user} is locked out of this cluster")
        if (text := (await self._replica.texts([schedule.job])).get(schedule.job)) is None:
            return  # The schedule has been deleted or replaced.
        job = msgspec.json.decode(text, type=JobSpec)
        due = datetime.fromtimestamp(schedule.due, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        job = replace(job, comment=job.comment or f"schedule {schedule.name}, due {due}")
        as_run = partial(RunSchedule, schedule.name, schedule.revision, following)
        await self._submitter.submit_within(as_run, schedule.user, job)


def _seconds_left(schedule: Schedule, now: float) -> float:
    if schedule.paused_by:
        return math.inf
    if schedule.is_from_wrong_clock(now):
        return 0.0
    if schedule.tries:
        return max(schedule.due, schedule.changed + RETRY_SECONDS[min(schedule.tries, len(RETRY_SECONDS)) - 1]) - now
    return schedule.due - now
