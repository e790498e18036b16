"""Requests about schedules. A schedule is accepted only if its job would be, were its owner to submit it now."""

import asyncio
import hashlib
import re
import shlex
from collections.abc import Sequence
from itertools import islice

import msgspec
from msgspec.structs import asdict, replace

from hasched import state as machine
from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller, Refused, check_user_name, commit, first_result
from hasched.controller.service.cron import next_due
from hasched.controller.service.jobs import JobService
from hasched.controller.service.submit import MAX_WARNINGS, Submitter
from hasched.model.api import MAX_PAGE
from hasched.model.api.jobs import SubmitQuery, SubmitRequest
from hasched.model.api.schedules import (
    CreatedSchedule,
    Crontab,
    CrontabRequest,
    ScheduleEntry,
    SchedulePage,
    ScheduleRequest,
    SchedulesQuery,
    ScheduleView,
)
from hasched.model.commands import ChangeSchedule, CreateSchedule, RequestKey, SetCrontab
from hasched.model.errors import Invalid
from hasched.model.jobs import JobState
from hasched.model.schedules import Schedule
from hasched.state.schedules import find, schedules_of
from hasched.state.txn import clip

MAX_JOB_BYTES = 2 << 20
_COMMAND_SHOWN = 200
_NAME = r"\w[\w.-]{0,63}"
_FOR_ONE_JOB = {"begin": "a begin time", "after": "dependencies", "interactive": "a terminal", "lines": "lines"}


def owner(caller: Caller, named: str) -> str:
    if named not in ("", caller.user) and not caller.admin:
        raise Refused("forbidden", f"only an admin may see or change another user's schedules; you are {caller.user}")
    return check_user_name(named) if named else caller.user


class ScheduleService:
    def __init__(self, replica: Replica, submitter: Submitter, jobs: JobService) -> None:
        self._replica, self._submitter, self._jobs = replica, submitter, jobs

    async def create(
        self, caller: Caller, request: ScheduleRequest, query: SubmitQuery, key: RequestKey | None
    ) -> CreatedSchedule:
        user, warnings = owner(caller, request.user), tuple[str, ...]()
        if query.dry_run or first_result(self._replica, caller.user, key) is None:
            schedule, text, warnings = await self._prepared(user, request, query.strict)
            if query.dry_run:
                return CreatedSchedule(**asdict(_view(schedule, None)), warnings=warnings)
            await self._submitter.inflow.admit(caller.user, len(text))
            await commit(self._replica, caller, CreateSchedule(schedule, text, request.replace), key)
        return CreatedSchedule(**asdict(await self.show(user, request.name)), warnings=warnings)

    async def set_crontab(self, caller: Caller, user: str, request: CrontabRequest, key: RequestKey | None) -> Crontab:
        if first_result(self._replica, caller.user, key):
            return Crontab(text=request.text)
        schedules, texts, warnings = list[Schedule](), dict[str, str](), list[str]()
        for number, entry in enumerate(request.entries):
            await asyncio.sleep(0)
            try:
                schedule, text, told = await self._prepared(user, entry, strict=True)
            except (Invalid, Refused) as error:
                raise Refused(getattr(error, "code", "invalid"), f"entries[{number}]: {error}") from None
            schedules.append(schedule)
            texts[schedule.job] = text
            warnings += (f"entries[{number}]: {warning}" for warning in told)
        await self._submitter.inflow.admit(caller.user, len(request.text) + sum(map(len, texts.values())))
        await commit(self._replica, caller, SetCrontab(user, request.text, tuple(schedules), texts), key)
        return Crontab(text=request.text, warnings=tuple(warnings[:MAX_WARNINGS]))

    async def change(self, caller: Caller, command: ChangeSchedule, key: RequestKey | None) -> None:
        if first_result(self._replica, caller.user, key):
            return
        if command.action == "resume":
            schedule = self._find(command.user, command.name)
            command = replace(command, due=next_due(schedule.cron, schedule.zone, self._replica.wall()))
        await commit(self._replica, caller, command, key)

    async def show(self, user: str, name: str) -> ScheduleView:
        return (await self._views([self._find(user, name)]))[0]

    async def page(self, caller: Caller, query: SchedulesQuery) -> SchedulePage:
        state, limit = self._replica.state, min(query.limit, MAX_PAGE)
        if query.all and not caller.admin:
            raise Refused("forbidden", f"only an admin may list everybody's schedules; you are {caller.user}")
        if query.all and not query.user:
            keys = state.schedule_keys.irange(query.cursor, inclusive=(False, True))
            found = [state.schedules[key] for key in islice(keys, limit + 1)]
        else:
            found = [each for each in schedules_of(state, owner(caller, query.user)) if each.key > query.cursor]
        cursor = found[limit - 1].key if len(found) > limit else None
        return SchedulePage(schedules=await self._views(found[:limit]), next=cursor)

    def _find(self, user: str, name: str) -> Schedule:
        try:
            return find(self._replica.state, user, name)
        except machine.Refused as refusal:
            raise Refused(refusal.code, refusal.message) from None

    async def _views(self, schedules: Sequence[Schedule]) -> tuple[ScheduleView, ...]:
        ids = [each.last_job for each in schedules if each.last_job]
        states = dict(zip(ids, await self._jobs.look_up(ids, lambda job: job.state), strict=True))
        return tuple(_view(each, states.get(each.last_job)) for each in schedules)

    async def _prepared(self, user: str, entry: ScheduleEntry, strict: bool) -> tuple[Schedule, str, tuple[str, ...]]:
        """The schedule, the text of its job, and the warnings."""
        if not re.fullmatch(_NAME, entry.name):
            raise Invalid(f"{entry.name!r} cannot name a schedule; use up to 64 letters, digits, '_', '.' and '-'")
        for field, what in _FOR_ONE_JOB.items():
            if getattr(entry.job, field):
                raise Invalid(f"the jobs of a schedule cannot have {what}; leave that out")
        job, cron = replace(entry.job, name=entry.job.name or entry.name), " ".join(entry.cron.split())
        if len(data := msgspec.json.encode(job)) > MAX_JOB_BYTES:
            raise Invalid(f"a schedule's job may take {MAX_JOB_BYTES >> 20} MiB with its script and environment")
        schedule = Schedule(
            user=user,
            name=entry.name,
            cron=cron,
            zone=entry.zone,
            job=hashlib.sha256(data).hexdigest(),
            command=clip(shlex.join(job.command[:_COMMAND_SHOWN]), _COMMAND_SHOWN),
            due=next_due(cron, entry.zone, self._replica.wall()),
            overlap=entry.overlap,
        )
        rehearsal = SubmitQuery(strict=strict, dry_run=True)
        answer = await self._submitter.submit(Caller(user, "user"), SubmitRequest(jobs=(job,)), rehearsal)
        return schedule, data.decode(), answer.warnings


def _view(schedule: Schedule, last_state: JobState | None) -> ScheduleView:
    same = ("name", "user", "cron", "zone", "command", "overlap", "in_crontab", "last_due", "outcome", "problem")
    return ScheduleView(
        **{name: getattr(schedule, name) for name in same},
        paused=bool(schedule.paused_by),
        due=None if schedule.paused_by else schedule.due,
        last_job=schedule.last_job or None,
        last_state=last_state,
    )
