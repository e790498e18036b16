"""The routes of jobs."""

import asyncio
from functools import partial

import msgspec
from msgspec.structs import asdict

from hasched.controller.api.route import REAUTHORIZE_EVERY, Context, Route
from hasched.controller.api.wording import complaint
from hasched.controller.service import jobs as service_jobs
from hasched.controller.service import views as service_views
from hasched.controller.service.base import check_values
from hasched.model.api import MAX_WAIT
from hasched.model.api.jobs import (
    Controlled,
    ControlRequest,
    JobDetail,
    JobPage,
    JobsQuery,
    ScriptView,
    SubmitQuery,
    SubmitRequest,
    Submitted,
    UpdatedJob,
    UpdateRequest,
    Waited,
    WaitRequest,
    WhyView,
)
from hasched.model.commands import Action
from hasched.model.errors import Invalid
from hasched.model.jobs import ENDED, JobSpec
from hasched.state.admission import WAITING_FIELDS

_ACTIONS: dict[Action, str] = {
    "cancel": "Cancel jobs",
    "hold": "Keep waiting jobs from starting",
    "release": "Let held jobs start",
    "requeue": "Give jobs a further attempt",
    "suspend": "Pause running jobs",
    "resume": "Let suspended jobs go on",
    "signal": "Send a signal to running jobs",
}


async def submit(ctx: Context) -> Submitted:
    return await ctx.services.submitter.submit(ctx.caller, ctx.body, ctx.query, ctx.key)


async def list_jobs(ctx: Context) -> JobPage:
    return await ctx.services.listing.page(ctx.caller, ctx.query)


async def history(ctx: Context) -> JobPage:
    return await ctx.services.listing.page(ctx.caller, ctx.query, ENDED)


async def show(ctx: Context) -> JobDetail:
    job = await ctx.job()
    reasons = await ctx.services.jobs.reasons([job])
    live = ctx.parts.hub.usage(job.id).values()
    return service_views.detail(job, ctx.caller, ctx.parts.replica.wall(), reasons.get(job.id), live)


async def update(ctx: Context) -> UpdatedJob:
    job = await ctx.job(own=True)
    _check_types(ctx.body.changes)
    result = await ctx.services.submitter.update(ctx.caller, job, ctx.body.changes, ctx.key)
    await ctx.services.jobs.finish(result)
    warnings = ctx.services.submitter.warnings_after(await ctx.job(), ctx.body.changes)
    return UpdatedJob(**asdict(await show(ctx)), warnings=warnings)


def _check_types(changes: dict[str, object]) -> None:
    """The state machine checks them too, but cannot word its refusal as the API does."""
    check_values(changes, "changes")
    fields = {name: changes[name] for name in JobSpec.__struct_fields__ if name in changes and name in WAITING_FIELDS}
    try:
        msgspec.convert({"command": ["true"], **fields}, JobSpec)
    except msgspec.ValidationError as error:
        raise Invalid(f"changes.{complaint(error, JobSpec)}") from None


async def why(ctx: Context) -> WhyView:
    return await ctx.services.jobs.why(await ctx.job())


async def script(ctx: Context) -> ScriptView:
    return ctx.services.jobs.script(await ctx.job(own=True))


async def control(action: Action, ctx: Context) -> Controlled:
    return await ctx.services.jobs.control(ctx.caller, action, ctx.body, ctx.key)


async def wait(ctx: Context) -> Waited:
    request: WaitRequest = ctx.body
    service, loop = ctx.services.jobs, asyncio.get_running_loop()
    deadline = loop.time() + min(request.timeout, MAX_WAIT)
    jobs = await service.find_all(request.ids)
    if left := [job.id for job in jobs if request.timeout and not service_jobs.reached(job, request.until)]:
        while not await service.wait(left, request.until, min(REAUTHORIZE_EVERY, deadline - loop.time())):
            await ctx.reauthorize()
            if loop.time() >= deadline:
                break
        latest = await service.look_up([job.id for job in jobs])
        jobs = [new or old for new, old in zip(latest, jobs, strict=True)]
    return service_jobs.waited(jobs, request.until)


ROUTES = [
    Route(
        "POST",
        "/v1/jobs",
        "user",
        submit,
        "Submit jobs, all or none",
        SubmitRequest,
        SubmitQuery,
        Submitted,
    ),
    Route("GET", "/v1/jobs", "viewer", list_jobs, "List jobs", query=JobsQuery, answer=JobPage),
    Route("GET", "/v1/history", "viewer", history, "List ended jobs", query=JobsQuery, answer=JobPage),
    *(
        Route(
            "POST",
            f"/v1/jobs/{action}",
            "user",
            partial(control, action),
            summary,
            ControlRequest,
            answer=Controlled,
        )
        for action, summary in _ACTIONS.items()
    ),
    Route(
        "POST",
        "/v1/jobs/wait",
        "viewer",
        wait,
        "Wait for jobs to end or to start",
        WaitRequest,
        answer=Waited,
        reads=True,
        slow=True,
    ),
    Route("GET", "/v1/jobs/{id}", "viewer", show, "Show a job and its event log", answer=JobDetail),
    Route("PATCH", "/v1/jobs/{id}", "user", update, "Change a job", UpdateRequest, answer=UpdatedJob),
    Route("GET", "/v1/jobs/{id}/why", "viewer", why, "Say why a job waits", answer=WhyView),
    Route("GET", "/v1/jobs/{id}/script", "user", script, "Show a job's script and environment", answer=ScriptView),
]
