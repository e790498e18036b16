"""The routes of schedules and crontabs."""

from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from hasched.controller.api.jobs import LossChoice
from hasched.controller.api.route import Context, Route
from hasched.controller.service.schedules import owner
from hasched.model.api import Acknowledged
from hasched.model.api.jobs import SubmitQuery
from hasched.model.api.schedules import (
    CreatedSchedule,
    Crontab,
    CrontabRequest,
    OwnerQuery,
    SchedulePage,
    ScheduleRequest,
    SchedulesQuery,
)
from hasched.model.commands import ChangeSchedule
from hasched.model.text import decode


class _Chosen(msgspec.Struct):
    job: LossChoice


async def create(ctx: Context) -> CreatedSchedule:
    choice = msgspec.json.decode(decode(await ctx.request.read(), "the body"), type=_Chosen).job
    request: ScheduleRequest = replace(ctx.body, job=choice.marked(ctx.body.job))
    return await ctx.services.schedules.create(ctx.caller, request, ctx.query, ctx.key)


async def list_schedules(ctx: Context) -> SchedulePage:
    return await ctx.services.schedules.page(ctx.caller, ctx.query)


async def change(action: Literal["pause", "resume", "delete"], ctx: Context) -> Acknowledged:
    command = ChangeSchedule(action, owner(ctx.caller, ctx.query.user), ctx.param("name"))
    await ctx.services.schedules.change(ctx.caller, command, ctx.key)
    return Acknowledged(names=(command.name,))


async def crontab(ctx: Context) -> Crontab:
    return Crontab(text=ctx.parts.replica.state.crontabs.get(owner(ctx.caller, ctx.query.user), ""))


async def set_crontab(ctx: Context) -> Crontab:
    return await ctx.services.schedules.set_crontab(ctx.caller, owner(ctx.caller, ctx.query.user), ctx.body, ctx.key)


_ALL, _ONE = "/v1/schedules", "/v1/schedules/{name}"
_Changing = partial(Route, query=OwnerQuery, answer=Acknowledged)
ROUTES = [
    Route("POST", _ALL, "user", create, "Make a schedule", ScheduleRequest, SubmitQuery, CreatedSchedule),
    Route("GET", _ALL, "user", list_schedules, "List schedules", None, SchedulesQuery, SchedulePage),
    _Changing("POST", f"{_ONE}/pause", "user", partial(change, "pause"), "Stop a schedule for now"),
    _Changing("POST", f"{_ONE}/resume", "user", partial(change, "resume"), "Go on from the next due time"),
    _Changing("DELETE", _ONE, "user", partial(change, "delete"), "Delete a schedule, and leave its jobs"),
    Route("GET", "/v1/crontab", "user", crontab, "Show the file that scrontab keeps", None, OwnerQuery, Crontab),
    Route("PUT", "/v1/crontab", "user", set_crontab, "Replace it and its entries", CrontabRequest, OwnerQuery, Crontab),
]
