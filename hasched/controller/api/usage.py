"""`GET /v1/usage`: allocated CPU-hours and GPU-hours over all attempts, running ones too, cut at the period's edges."""

import math
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, field

from hasched.controller.api.route import Context, Route
from hasched.controller.replication.replica import Unavailable
from hasched.model.api import Answer, Request
from hasched.model.errors import Invalid
from hasched.model.jobs import Moment, Names
from hasched.persistence.history import UsageTotals

DEFAULT_SECONDS = 30 * 86400
MAX_PERIODS = 400
MAX_ROWS = 20_000
TRIES = 5

Dimension = Literal["user", "project", "queue"]


class UsageQuery(Request, frozen=True):
    filters = ("user", "project", "queue")

    start: Moment | None = field(default=None, name="from")
    """By default 30 days before `to`."""
    end: Moment | None = field(default=None, name="to")
    """By default now. The second that it names is not included."""
    by: tuple[Dimension | Literal["none"], ...] = ("user",)
    user: Names = ()
    project: Names = ()
    queue: Names = ()
    step: Annotated[float, Meta(ge=1, le=2**35)] | None = None
    """Also cuts the time into periods of so many seconds."""
    cuts: Annotated[tuple[Moment, ...], Meta(max_length=MAX_PERIODS)] = ()
    """Also cuts it at these times, such as local midnights."""


class UsageRow(Answer, frozen=True, kw_only=True):
    """One group in one period. What the report is not grouped by is null."""

    start: int = field(name="from")
    end: int = field(name="to")
    user: str | None = None
    project: str | None = None
    queue: str | None = None
    cpu_hours: float
    gpu_hours: float


class UsageReport(Answer, frozen=True):
    start: int = field(name="from")
    end: int = field(name="to")
    by: tuple[Dimension, ...]
    edges: list[int]
    """Of the periods. An edge more than 35 days back moves to the quarter hour before it."""
    rows: list[UsageRow]
    """By period, then by group. A group that used nothing in a period has no row."""
    cpu_hours: float
    gpu_hours: float


async def usage(ctx: Context) -> UsageReport:
    query: UsageQuery = ctx.query
    replica = ctx.parts.replica
    by = tuple(name for name in dict.fromkeys(query.by) if name != "none")
    filters = {name: wanted for name in query.filters if (wanted := getattr(query, name))}
    edges = _edges(query, replica.wall())
    for _ in range(TRIES):
        found = await ctx.services.jobs.in_turn(
            lambda history: history.usage(replica.state, replica.wall(), edges, by, filters)
        )
        if found:
            return _report(found, by)
    raise Unavailable(f"{replica.name} is too busy to add up the usage; try again")


def _edges(query: UsageQuery, now: float) -> list[float]:
    end = math.floor(now) + 1 if query.end is None else query.end
    start = max(0, end - DEFAULT_SECONDS) if query.start is None else query.start
    if start >= end:
        raise Invalid("the period is empty: `from` must be before `to`, which is now unless given")
    steps = math.ceil((end - start) / query.step) if query.step else 1
    if steps + len(query.cuts) > MAX_PERIODS:
        raise Invalid(f"a report has at most {MAX_PERIODS} periods; make them longer, or the time shorter")
    cuts = {*query.cuts, *(start + number * (query.step or 0) for number in range(steps))}
    return [start, *sorted(cut for cut in cuts if start < cut < end), end]


def _report(found: UsageTotals, by: tuple[Dimension, ...]) -> UsageReport:
    rows = []
    for at, (start, end) in enumerate(pairwise(found.edges)):
        for group, periods in found.groups.items():
            cpu, gpu = periods[at]
            if cpu or gpu:
                names = dict(zip(by, group, strict=True))
                rows.append(UsageRow(start=start, end=end, cpu_hours=cpu / 3600, gpu_hours=gpu / 3600, **names))
        if len(rows) > MAX_ROWS:
            raise Invalid(f"the report would have more than {MAX_ROWS:,} rows; use fewer periods or groups")
    return UsageReport(
        start=found.edges[0],
        end=found.edges[-1],
        by=by,
        edges=found.edges,
        rows=rows,
        cpu_hours=math.fsum(row.cpu_hours for row in rows),
        gpu_hours=math.fsum(row.gpu_hours for row in rows),
    )


ROUTES = [
    Route(
        "GET", "/v1/usage", "viewer", usage, "Allocated CPU-hours and GPU-hours", query=UsageQuery, answer=UsageReport
    )
]
