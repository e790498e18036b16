"""A job's output and its steps, passed between a client and a keeper and never through the log.

Every request names its place by a byte offset, and a step by an id that the client chose, so the controller keeps
nothing and any request can be repeated, on another leader too. Bytes travel as the body, with their place in headers.
"""

import asyncio
from functools import partial
from typing import Annotated, Literal, TypedDict, TypeVar
from urllib.parse import quote

import msgspec
from aiohttp import web
from msgspec import Meta
from msgspec.structs import replace

from hasched.controller.api.bodies import read_body
from hasched.controller.api.route import REAUTHORIZE_EVERY, Context, Route
from hasched.controller.service.base import Refused
from hasched.controller.workers.assignments import naming
from hasched.controller.workers.steps import keeps_steps
from hasched.model import launch
from hasched.model.api import Answer, Request
from hasched.model.api.jobs import ShareView
from hasched.model.codes import OutcomeCode
from hasched.model.errors import Invalid, nearest
from hasched.model.jobs import ENDED, Attempt, Job, JobState, Launch, Name
from hasched.model.launch import MAX_CHUNK, MAX_WAIT, Extent, Failure, Offset, StepId, StepSpec, Stream
from hasched.model.text import to_bytes
from hasched.model.units import parse_signal
from hasched.state.codes import outcome_code

FIRST_READ = 16 * 1024

R = TypeVar("R", bound=launch.Reply)
Number = Annotated[int, Meta(ge=1, le=2**31)]
Wait = Annotated[float, Meta(ge=0)]
"""Seconds to wait for news. More than a minute is taken as a minute."""


class HostsQuery(Request, frozen=True):
    attempt: Number | None = None
    until: Literal["started", "ended"] = "started"
    wait: Wait = 0.0


class Placement(Answer, frozen=True):
    """All that a client needs in order to read a job's output or to enter it."""

    job: int
    state: JobState
    exit_code: int | None
    signal: int | None
    reason: str
    outcome_code: OutcomeCode
    attempts: int
    """The number of the last attempt; 0 before the first."""
    attempt: int
    """The one described: as asked for, else the last."""
    live: bool
    hosts: tuple[ShareView, ...]
    launch: Launch
    interactive: str
    stdout: str
    """This and `stderr` are the job's file patterns; empty where the worker keeps the output."""
    stderr: str
    flavor: str
    numbers_steps: bool
    """Whether its hosts, and the cluster, are of a release that has numbered steps."""


class Where(Request, frozen=True):
    attempt: Number | None = None
    """By default the last."""
    host: Name = ""
    """By default the attempt's first."""


class LogsQuery(Where, frozen=True):
    stream: Stream = "stdout"
    offset: Annotated[int, Meta(ge=-(2**62), le=2**62)] = 0
    """A negative one counts from the end."""
    limit: Annotated[int, Meta(ge=1)] = MAX_CHUNK
    rank: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    """Whose file, where the job's pattern has `%t`."""
    hold: bool = False
    """Slow the job rather than drop output that this reader has not had. Only for the job's owner."""
    wait: Wait = 0.0


class OutputQuery(Where, frozen=True):
    stdout: Offset = 0
    stderr: Offset = 0
    wait: Wait = 0.0


class InputQuery(Where, frozen=True):
    offset: Offset = 0
    close: bool = False
    peers: bool = False
    """For a numbered step: frames from its other hosts, in place of input."""
    wait: Wait = 0.0


class StepControl(Request, frozen=True):
    rows: Extent = 0
    columns: Extent = 0
    signal: Name = ""
    number: Annotated[int, Meta(ge=0, le=2**53)] = 0
    """Counts the signals to this step from 1, so that a repeated request sends nothing. Zero is always sent."""


class StepView(Answer, frozen=True):
    received: int
    """Bytes of input that the step has taken: the offset of the next write."""
    closed: bool


class _Target(TypedDict):
    job: int
    attempt: int
    user: str
    step: str


async def hosts(ctx: Context) -> Placement:
    query: HostsQuery = ctx.query
    job = await single_job(ctx)
    if query.wait:
        began = _now()
        await ctx.services.jobs.wait([job.id], query.until, min(query.wait, MAX_WAIT))
        await _reauthorize_after(ctx, began)
        job = await single_job(ctx)
    attempt = _attempt(job, query.attempt) if job.attempts or query.attempt else None
    shares = attempt.allocation.shares if attempt else ()
    return Placement(
        job=job.id,
        state=job.state,
        exit_code=job.exit_code,
        signal=job.signal,
        reason=job.reason,
        outcome_code=outcome_code(job),
        attempts=job.attempts[-1].number if job.attempts else 0,
        attempt=attempt.number if attempt else 0,
        live=attempt is not None and attempt.ended is None,
        hosts=msgspec.convert(shares, tuple[ShareView, ...], from_attributes=True),
        launch=job.spec.launch,
        interactive=job.spec.interactive,
        stdout=job.spec.stdout,
        stderr=job.spec.stderr,
        flavor=job.spec.flavor,
        numbers_steps=attempt is not None and keeps_steps(ctx.parts.replica.state, attempt),
    )


async def logs(ctx: Context) -> web.Response:
    query: LogsQuery = ctx.query
    job = await single_job(ctx)
    if not job.attempts and query.attempt is None:
        await ctx.services.jobs.wait([job.id], "started", min(query.wait, MAX_WAIT))
        job = await single_job(ctx)
        return _bytes(b"", Attempt=0, Offset=0, Size=0, Ended=job.state in ENDED and not job.attempts)
    attempt, host = place_of(job, query)
    # A keeper cannot tell an attempt that is yet to come from one that it never had or has long forgotten.
    over = not is_live(ctx, host, job.id, attempt.number)
    request = launch.ReadOutput(
        job=job.id,
        attempt=attempt.number,
        stream=query.stream,
        offset=query.offset,
        limit=min(query.limit, MAX_CHUNK),
        wait=0.0 if over else min(query.wait, MAX_WAIT),
        hold=query.hold and ctx.caller.user == job.user,
        named=naming(ctx.parts.replica.state, job, host, attempt.number),
        rank=query.rank,
    )
    output = await _read_output(ctx, host, request)
    return _bytes(
        output.data,
        Attempt=attempt.number,
        Host=host,
        Offset=output.offset,
        Size=output.size,
        Ended=output.ended or (over and output.offset + len(output.data) >= output.size),
        Path=output.path,
    )


async def _read_output(ctx: Context, host: str, request: launch.ReadOutput) -> launch.Output:
    """Any number of readers may be answered at once, so each asks for little. Those with more to get take turns."""
    first = await ask_keeper(ctx, host, replace(request, limit=min(request.limit, FIRST_READ)), launch.Output)
    if len(first.data) < FIRST_READ or request.limit <= FIRST_READ:
        return first
    whole = replace(request, offset=first.offset, wait=0.0)
    return await ctx.services.large_reads[host].run(partial(ask_keeper, ctx, host, whole, launch.Output))


async def start_step(ctx: Context) -> StepView:
    host, target = await step_target(ctx)
    if not is_live(ctx, host, target["job"], target["attempt"]):
        raise Refused("conflict", f"job {target['job']} is over on {host}; a step needs a running job")
    request = launch.StartStep(**target, spec=ctx.body)
    return await _step_view(ctx, host, request)


async def read_step(ctx: Context) -> web.Response:
    query: OutputQuery = ctx.query
    host, target = await step_target(ctx)
    request = launch.ReadStep(**target, stdout=query.stdout, stderr=query.stderr, wait=min(query.wait, MAX_WAIT))
    output = await ask_keeper(ctx, host, request, launch.StepOutput)
    return _bytes(
        output.stdout + output.stderr,
        Stdout_Length=len(output.stdout),
        Stdout_Offset=output.stdout_offset,
        Stderr_Offset=output.stderr_offset,
        Ended=output.ended,
        Exit_Code=output.exit_code,
        Signal=output.signal,
        Reason=output.reason,
    )


async def write_step(ctx: Context) -> StepView:
    query: InputQuery = ctx.query
    host, target = await step_target(ctx)
    began = _now()
    if len(data := await read_body(ctx.request)) > MAX_CHUNK:
        raise Refused("too_large", f"one write to a step is at most {MAX_CHUNK >> 20} MiB; send it in parts")
    await _reauthorize_after(ctx, began)
    request = launch.WriteStep(
        **target, offset=query.offset, data=data, close=query.close, peers=query.peers, wait=min(query.wait, MAX_WAIT)
    )
    return await _step_view(ctx, host, request)


async def control_step(ctx: Context) -> StepView:
    body: StepControl = ctx.body
    host, target = await step_target(ctx)
    request = launch.ControlStep(
        **target,
        rows=body.rows,
        columns=body.columns,
        signal=body.signal and parse_signal(body.signal),
        number=body.number,
    )
    return await _step_view(ctx, host, request)


async def single_job(ctx: Context, *, own: bool = True) -> Job:
    job = await ctx.job(own=own)
    if job.array:
        raise Invalid(f"job {job.id} is an array; name one of its elements, as in {job.id}_INDEX")
    return job


def _attempt(job: Job, number: int | None) -> Attempt:
    if not job.attempts:
        raise Refused("conflict", f"job {job.id} is {job.state} and has not started")
    for attempt in reversed(job.attempts):
        if number in (None, attempt.number):
            return attempt
    raise Refused("not_found", f"job {job.id} has no attempt {number}; its last is {job.attempts[-1].number}")


def place_of(job: Job, where: Where) -> tuple[Attempt, str]:
    attempt = _attempt(job, where.attempt)
    names = [share.host for share in attempt.allocation.shares]
    if where.host and where.host not in names:
        raise Refused("not_found", f"job {job.id} does not run on {where.host!r}; {nearest(where.host, names)}")
    return attempt, where.host or names[0]


async def step_target(ctx: Context) -> tuple[str, _Target]:
    """A step runs as the job's owner, so not even an admin may start one or type into it."""
    job = await single_job(ctx)
    if ctx.caller.user != job.user:
        raise Refused("forbidden", f"job {job.id} belongs to {job.user}; only they may enter it")
    try:
        step = msgspec.convert(ctx.param("step"), StepId)
    except msgspec.ValidationError:
        raise Invalid("a step's id is 1 to 64 letters, digits, dots, dashes and underscores") from None
    attempt, host = place_of(job, ctx.query)
    return host, _Target(job=job.id, attempt=attempt.number, user=job.user, step=step)


async def _step_view(ctx: Context, host: str, request: launch.Request) -> StepView:
    state = await ask_keeper(ctx, host, request, launch.StepState)
    return StepView(received=state.received, closed=state.closed)


async def ask_keeper(ctx: Context, host: str, request: launch.Request, kind: type[R]) -> R:
    began = _now()
    reply = await ctx.parts.hub.call(host, request)
    await _reauthorize_after(ctx, began)
    if isinstance(reply, kind):
        return reply
    if not isinstance(reply, Failure):
        raise Refused("internal", f"{host} gave the wrong kind of answer")
    if reply.code == "unavailable" and not is_live(ctx, host, request.job, request.attempt):
        # A client waits for a silent host only as long as the cluster does.
        worker, view = ctx.parts.replica.state.workers.get(host), ctx.parts.hub.view(host)
        attempt = f"attempt {request.attempt} of job {request.job}"
        if not view.connected and (view.silent or worker is None or worker.state == "lost"):
            raise Refused("not_found", f"{attempt} ran on {host}, which is away")
        if view.connected and not isinstance(request, launch.ReadOutput | launch.ReadSamples):
            raise Refused("not_found", f"{attempt} has ended on {host}")
    raise Refused(reply.code, reply.message)


def is_live(ctx: Context, host: str, job: int, attempt: int) -> bool:
    state = ctx.parts.replica.state
    return job in state.on_worker[host] and state.jobs[job].attempts[-1].number == attempt


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _reauthorize_after(ctx: Context, began: float) -> None:
    """Nothing has been passed on during the wait, so one check at its end is enough."""
    if _now() - began > REAUTHORIZE_EVERY:
        await ctx.reauthorize()


def _bytes(data: bytes, **facts: str | int | None) -> web.Response:
    """Each fact that has a value becomes a header: text percent-encoded, and a truth as `true` or `false`."""
    headers = {"Cache-Control": "no-store"}
    for name, value in facts.items():
        if value is not None and value != "":
            text = quote(to_bytes(value[:2000]), safe="/ ") if isinstance(value, str) else str(value).lower()
            headers["X-Hasched-" + name.replace("_", "-")] = text
    return web.Response(body=data, headers=headers, content_type="application/octet-stream")


_STEP = "/v1/jobs/{id}/steps/{step}"
ROUTES = [
    Route(
        "GET",
        "/v1/jobs/{id}/logs",
        "user",
        logs,
        "Output from an offset. The headers X-Hasched-Attempt, -Host, -Offset, -Size, -Ended and -Path place it",
        query=LogsQuery,
        slow=True,
    ),
    Route(
        "GET",
        "/v1/jobs/{id}/hosts",
        "user",
        hosts,
        "Where an attempt runs and where its output goes; can wait for the job's start or end",
        query=HostsQuery,
        answer=Placement,
        slow=True,
        steps=True,
    ),
    Route(
        "PUT",
        _STEP,
        "user",
        start_step,
        "Start a command inside a running job. Repeating a step's id starts nothing",
        body=StepSpec,
        query=Where,
        answer=StepView,
        reads=True,
        slow=True,
        steps=True,
    ),
    Route(
        "GET",
        _STEP + "/output",
        "user",
        read_step,
        "A step's output: X-Hasched-Stdout-Length bytes of stdout, then stderr. Earlier bytes are dropped",
        query=OutputQuery,
        slow=True,
        steps=True,
    ),
    Route(
        "POST",
        _STEP + "/input",
        "user",
        write_step,
        "Give the body to a step as its input from an offset",
        query=InputQuery,
        answer=StepView,
        reads=True,
        slow=True,
        steps=True,
    ),
    Route(
        "POST",
        _STEP + "/control",
        "user",
        control_step,
        "Signal a step, or resize its terminal",
        body=StepControl,
        query=Where,
        answer=StepView,
        reads=True,
        slow=True,
        steps=True,
    ),
]
