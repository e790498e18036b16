"""The routes of jobs."""

import asyncio
from functools import partial

import msgspec
from msgspec.structs import asdict, replace

from hasched.controller.api.route import REAUTHORIZE_EVERY, Context, Route
from hasched.controller.api.wording import complaint
from hasched.controller.service import jobs as service_jobs
from hasched.controller.service import steps as service_steps
from hasched.controller.service import views as service_views
from hasched.controller.service.base import check_values
from hasched.controller.service.entries import entries_of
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
from hasched.model.text import decode
from hasched.state.admission import WAITING_FIELDS
from hasched.state.waits import open_waits

MAX_UPDATE = 2**20
"""Its body is free-form, and so costs far more to decode and to check than others do."""
_BYTES_A_WAIT = 200
_ACTIONS: dict[Action, str] = {
    "cancel": "Cancel jobs",
    "hold": "Keep waiting jobs from starting",
    "release": "Let held jobs start",
    "suspend": "Pause running jobs",
    "resume": "Let suspended jobs go on",
    "signal": "Send a signal to running jobs",
}


class LossChoice(msgspec.Struct):
    """A decoded spec does not tell a job that says `fail` from one that leaves it to its queue."""

    on_lost: str = ""

    def marked(self, job: JobSpec) -> JobSpec:
        return job if self.on_lost else replace(job, on_lost_fallback="fail")


class _Choices(msgspec.Struct):
    jobs: list[LossChoice]


async def submit(ctx: Context) -> Submitted:
    request: SubmitRequest = ctx.body
    if any(queue.default_on_lost for queue in ctx.parts.replica.state.config.queues.values()):
        choices = msgspec.json.decode(decode(await ctx.request.read(), "the body"), type=_Choices).jobs
        jobs = tuple(choice.marked(job) for job, choice in zip(request.jobs, choices, strict=True))
        request = replace(request, jobs=jobs)
    return await ctx.services.submitter.submit(ctx.caller, request, ctx.query, ctx.key)


async def list_jobs(ctx: Context) -> JobPage:
    return await ctx.services.listing.page(ctx.caller, ctx.query)


async def history(ctx: Context) -> JobPage:
    return await ctx.services.listing.page(ctx.caller, ctx.query, ENDED)


async def show(ctx: Context) -> JobDetail:
    job = await ctx.job()
    lists = {}
    # Most jobs have no steps, and showing one of those should cost its worker nothing.
    if job.live_attempt and (
        job.spec.flavor == "slurm" or any(e.step_count for e in ctx.parts.hub.last_usage(job).values())
    ):
        lists, job = await service_steps.ask_hosts(ctx.parts, job, every=False), await ctx.job()
    steps = service_steps.steps_of(ctx.parts, job, lists)
    reasons = await ctx.services.jobs.reasons([job])
    entry = (await entries_of(ctx.parts.replica, ctx.caller, [job], whole=True)).get(job.id, "")
    live = ctx.parts.hub.usage(job.id).values()
    job = replace(job, waits_for=open_waits(ctx.parts.replica.state, job))
    return service_views.detail(job, ctx.caller, ctx.parts.replica.wall(), steps, reasons.get(job.id), live, entry)


async def update(ctx: Context) -> UpdatedJob:
    job = await ctx.job(own=True)
    check_types(ctx.body.changes)
    result, told = await ctx.services.submitter.update(ctx.caller, job, ctx.body.changes, ctx.key)
    await ctx.services.jobs.finish(result)
    warnings = ctx.services.submitter.warnings_after(await ctx.job(), ctx.body.changes)
    return UpdatedJob(**asdict(await show(ctx)), warnings=(*told, *warnings))


def check_types(changes: dict[str, object]) -> None:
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
    return await ctx.services.jobs.script(await ctx.job(own=True))


async def control(action: Action, ctx: Context) -> Controlled:
    return await ctx.services.jobs.control(ctx.caller, action, ctx.body, ctx.key)


async def wait(ctx: Context) -> Waited:
    places, count = ctx.services.places, len(ctx.body.ids)
    with places.holding(places.waiting, _BYTES_A_WAIT * count):
        return await _wait(ctx)


async def _wait(ctx: Context) -> Waited:
    request: WaitRequest = ctx.body
    service, loop = ctx.services.jobs, asyncio.get_running_loop()
    deadline = loop.time() + min(request.timeout, MAX_WAIT)
    jobs = await service.find_all(request.ids, service_jobs.progress)
    if left := [job.id for job, _ in jobs if request.timeout and not service_jobs.reached(job, request.until)]:
        while not await service.wait(left, request.until, min(REAUTHORIZE_EVERY, deadline - loop.time())):
            await ctx.reauthorize()
            if loop.time() >= deadline:
                break
        latest = await service.look_up([job.id for job, _ in jobs], service_jobs.progress)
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
    Route(
        "PATCH", "/v1/jobs/{id}", "user", update, "Change a job", UpdateRequest, answer=UpdatedJob, max_body=MAX_UPDATE
    ),
    Route("GET", "/v1/jobs/{id}/why", "viewer", why, "Say why a job waits", answer=WhyView),
    Route("GET", "/v1/jobs/{id}/script", "user", script, "Show a job's script and environment", answer=ScriptView),
]
