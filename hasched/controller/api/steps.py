"""Numbered steps, passed between a client and the keepers as other steps are, and the word that a client is there.

None of it enters the log, but for the one mark that a job is attached. `hasched.model.steps` has the protocol.
"""

import asyncio

from msgspec.structs import replace

from hasched.controller.api.route import Context, Route
from hasched.controller.api.streams import StepView, Wait, Where, ask_keeper, is_live, step_target
from hasched.controller.service import steps as service
from hasched.controller.service.base import Refused, commit
from hasched.controller.workers.steps import end_step, keeps_steps, signal_step
from hasched.model import launch, levels
from hasched.model.api import Acknowledged
from hasched.model.api.steps import Granted, Presence, StepEnd, StepSignal, StepsOfJobs, StepsQuery
from hasched.model.commands import Attach
from hasched.model.errors import Invalid
from hasched.model.jobs import Job, JobSpec
from hasched.model.launch import MAX_WAIT, Failure
from hasched.model.steps import PartSpec, StepAsk
from hasched.model.units import parse_signal


class OpenQuery(Where, frozen=True):
    wait: Wait = 0.0


async def list_steps(ctx: Context) -> StepsOfJobs:
    query: StepsQuery = ctx.query
    if query.usage and len(query.ids) > 1:
        raise Invalid("usage: name one job at a time")
    jobs = [job for job in await ctx.services.jobs.look_up(query.ids, _with_last_attempt) if job]
    lists = await asyncio.gather(*(service.ask_hosts(ctx.parts, job, every=query.usage) for job in jobs))
    found = []
    for job, said in zip(jobs, lists, strict=True):
        # A job may have thousands of steps, and other requests get their turn in between.
        await asyncio.sleep(0)
        found.append(service.steps_of(ctx.parts, ctx.parts.replica.state.jobs.get(job.id, job), said))
    return StepsOfJobs(jobs=tuple(found))


def _with_last_attempt(job: Job) -> Job:
    """And nothing else that can be large."""
    spec = JobSpec(command=("-",), interactive=job.spec.interactive)
    return replace(job, spec=spec, attempts=job.attempts[-1:], notes=(), waits_for=(), array=None)


async def open_step(ctx: Context) -> Granted:
    _, target = await step_target(ctx)
    shares = (await _running(ctx, target["attempt"])).attempts[-1].allocation.shares
    request = launch.OpenStep(**target, ask=ctx.body, shares=shares, wait=min(ctx.query.wait, MAX_WAIT))
    grant = await ask_keeper(ctx, shares[0].host, request, launch.StepGrant)
    return Granted(number=grant.number, shares=grant.shares)


async def start_tasks(ctx: Context) -> StepView:
    host, target = await step_target(ctx)
    await _running(ctx, target["attempt"], host)
    state = await ask_keeper(ctx, host, launch.StartTasks(**target, spec=ctx.body), launch.StepState)
    return StepView(received=state.received, closed=state.closed)


async def end(ctx: Context) -> Acknowledged:
    _, target = await step_target(ctx)
    job = await _running(ctx, target["attempt"])
    if ctx.body.ending is None:
        _raise(await end_step(ctx.parts.hub.call, job, target["step"]))
    else:
        first = job.attempts[-1].allocation.shares[0].host
        await ask_keeper(ctx, first, launch.CloseStep(**target, ending=ctx.body.ending), launch.StepState)
    return Acknowledged(names=(target["step"],))


async def send_signal(ctx: Context) -> Acknowledged:
    job, step = await _running(ctx, None), ctx.param("step")
    if not (step.isascii() and step.isdecimal() and len(step) <= 10):
        raise Invalid(f"{step[:40]!r} is not the number of a step")
    _raise(await signal_step(ctx.parts.hub.call, job, str(int(step)), parse_signal(ctx.body.signal)))
    return Acknowledged(names=(step,))


async def attend(ctx: Context) -> Acknowledged:
    body: Presence = ctx.body
    job, replica = await ctx.job(own=True), ctx.parts.replica
    if body.job and not job.attached and job.ended is None and replica.state.level >= levels.ATTACHED_JOBS:
        await commit(replica, ctx.caller, Attach(job.id))
    if body.job:
        ctx.parts.hub.heard_client(job.id, "")
    if body.step:
        ctx.parts.hub.heard_client(job.id, body.step)
    return Acknowledged(names=(str(job.id),) if job.id in replica.state.attached else ())


async def _running(ctx: Context, number: int | None, host: str = "") -> Job:
    """The job, if that attempt is live on the host, by default its first, and has numbered steps."""
    job = await ctx.job(own=True)
    attempt = job.live_attempt
    if not (attempt and is_live(ctx, host or attempt.allocation.shares[0].host, job.id, number or attempt.number)):
        raise Refused("conflict", f"job {job.id} is not running; a step needs a running job")
    if not keeps_steps(ctx.parts.replica.state, attempt):
        raise Refused("invalid", f"job {job.id} runs under an older release, which does not number steps")
    return job


def _raise(failure: Failure | None) -> None:
    if failure:
        raise Refused(failure.code, failure.message)


_STEP = "/v1/jobs/{id}/steps/{step}"
ROUTES = [
    Route(
        "GET",
        "/v1/steps",
        "viewer",
        list_steps,
        "The numbered steps of jobs, and what they and the jobs have used",
        query=StepsQuery,
        answer=StepsOfJobs,
        slow=True,
    ),
    Route(
        "PUT",
        _STEP + "/allocation",
        "user",
        open_step,
        "Open a numbered step, which takes CPUs, memory and GPUs within the job. Repeating its id takes no more",
        body=StepAsk,
        query=OpenQuery,
        answer=Granted,
        reads=True,
        slow=True,
        steps=True,
    ),
    Route(
        "PUT",
        _STEP + "/tasks",
        "user",
        start_tasks,
        "Start a numbered step's tasks on one host. Repeating its id starts nothing",
        body=PartSpec,
        query=Where,
        answer=StepView,
        reads=True,
        slow=True,
        steps=True,
    ),
    Route(
        "POST",
        _STEP + "/end",
        "user",
        end,
        "End a numbered step, and free what it holds",
        body=StepEnd,
        query=Where,
        answer=Acknowledged,
        reads=True,
        slow=True,
        steps=True,
    ),
    Route(
        "POST",
        _STEP + "/signal",
        "user",
        send_signal,
        "Signal the tasks of a step, named by its number, on all its hosts",
        body=StepSignal,
        answer=Acknowledged,
        reads=True,
        slow=True,
        steps=True,
    ),
    Route(
        "POST",
        "/v1/jobs/{id}/attendance",
        "user",
        attend,
        "Say that the client of a job or a step is there; after 42 s without, that is ended. Names an attached job",
        body=Presence,
        answer=Acknowledged,
        steps=True,
    ),
]
