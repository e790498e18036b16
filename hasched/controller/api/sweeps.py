"""The routes of sweeps: their lines, their summary, and running jobs again."""

from hasched.controller.api.jobs import MAX_UPDATE, check_types
from hasched.controller.api.route import Context, Route
from hasched.controller.service.entries import entries_of
from hasched.controller.service.summary import summary
from hasched.model import lines
from hasched.model.api.sweeps import FailedElement, LinesPage, LinesRequest, Requeued, RequeueRequest, SweepSummary
from hasched.model.config import Queue
from hasched.model.errors import Invalid
from hasched.model.jobs import Tally
from hasched.persistence.history import whole

_CAUSES_WITH_EXAMPLES = 20


async def upload_lines(ctx: Context) -> LinesPage:
    """The same text has the same name, so a repeat needs no request key."""
    name = lines.name_of(ctx.body.text)
    await ctx.services.submitter.upload(ctx.caller, {name: ctx.body.text})
    return LinesPage(page=name)


async def requeue(ctx: Context) -> Requeued:
    check_types(ctx.body.changes)
    if not ctx.caller.admin:
        await ctx.services.submitter.directory.refresh(ctx.caller.user)
    return await ctx.services.requeuer.requeue(ctx.caller, ctx.body, ctx.key)


async def sum_up(ctx: Context) -> SweepSummary:
    job, replica = await ctx.job(), ctx.parts.replica
    if job.array is None:
        raise Invalid(f"job {job.id} is not an array, so there is nothing to sum up")
    tally = job.array.tally or Tally()
    commonest = sorted(tally.causes.values(), key=lambda cause: -cause.count)[:_CAUSES_WITH_EXAMPLES]
    found = await ctx.services.jobs.look_up([id_ for cause in commonest for id_ in cause.examples], whole)
    entries = await entries_of(replica, ctx.caller, elements := [each for each in found if each])
    examples = {
        each.id: FailedElement(id=each.id, label=f"{job.id}_{each.index}", entry=entries.get(each.id, ""))
        for each in elements
    }
    return summary(job, tally, replica.state.config.queues.get(job.spec.queue) or Queue(), examples)


ROUTES = [
    Route(
        "POST", "/v1/lines", "user", upload_lines, "Upload a page of a sweep's lines", LinesRequest, answer=LinesPage
    ),
    Route(
        "POST",
        "/v1/jobs/requeue",
        "user",
        requeue,
        "Give jobs a further attempt",
        RequeueRequest,
        answer=Requeued,
        max_body=MAX_UPDATE,
    ),
    Route("GET", "/v1/jobs/{id}/summary", "viewer", sum_up, "Sum up an array's elements", answer=SweepSummary),
]
