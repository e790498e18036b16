"""`GET /v1/jobs/{id}/samples`: CPU and memory over time. The job's host keeps them, and none enters the log."""

from hasched.controller.api.route import Context, Route
from hasched.controller.api.streams import Where, ask_keeper, place_of, single_job
from hasched.controller.service.base import Refused
from hasched.model import launch, levels
from hasched.model.api import Answer
from hasched.model.samples import MAX_POINTS, with_busy_cpus


class SampleView(Answer, frozen=True):
    seconds: float
    """Since the attempt began. A sample stands for the time since the one before."""
    cpus: float
    """Busy on average in that time."""
    mem_mb: int
    """The most in that time."""


class SamplesView(Answer, frozen=True):
    job: int
    attempt: int
    host: str
    cpus: int
    mem_mb: int
    """With `cpus`, the job's allocation on this host. Zero where it asked for no memory."""
    samples: tuple[SampleView, ...]
    """None for an attempt of a few seconds, or once the host has dropped its output."""


async def samples(ctx: Context) -> SamplesView:
    job = await single_job(ctx, own=False)
    attempt, host = place_of(job, ctx.query)
    worker = ctx.parts.replica.state.workers.get(host)
    if worker and worker.facts.level < levels.USE_SAMPLES:
        raise Refused("not_found", f"{host} runs an older release, which keeps no samples")
    reply = await ask_keeper(ctx, host, launch.ReadSamples(job=job.id, attempt=attempt.number), launch.Samples)
    share = next(each for each in attempt.allocation.shares if each.host == host)
    found = tuple(
        SampleView(seconds=round(point.seconds, 1), cpus=round(cpus, 2), mem_mb=point.mem_mb)
        for point, cpus in with_busy_cpus(reply.points[-MAX_POINTS:])
    )
    return SamplesView(
        job=job.id, attempt=attempt.number, host=host, cpus=share.cpus, mem_mb=share.mem_mb, samples=found
    )


ROUTES = [
    Route(
        "GET",
        "/v1/jobs/{id}/samples",
        "viewer",
        samples,
        f"An attempt's CPU and memory on one host over time, in up to {MAX_POINTS} samples",
        query=Where,
        answer=SamplesView,
        slow=True,
    )
]
