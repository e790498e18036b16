"""Jobs as the status commands list them: an array's elements one by one, and those that wait folded into one row.

Tools take a job that is missing from a listing as finished. So jobs are fetched in one pass in order of id, which sees
each whatever state it moves to meanwhile, and nothing is printed until all have been fetched.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from hasched.client import routes
from hasched.client.jobs import ENDED, STATES, WAITING, by_id, matching
from hasched.client.transport import Transport
from hasched.compat.line import cluster_name
from hasched.model.given import options
from hasched.options.table import Settings

if TYPE_CHECKING:
    from hasched.client.answers import ArrayView, JobDetail, JobSteps, JobView, SpecView, StepRecord, WhyView
    from hasched.client.requests import JobsQuery

_FILTERS = ("user", "queue", "name", "project", "states", "hosts", "qos", "licenses", "reservation", "groups")
_FETCHED_WAITING = 2000
"""Of an array with more waiting elements, only the first is fetched, and stands for all from there on."""


class ListedJob:
    """A row of a listing. What only the whole job tells is fetched when a column asks for it."""

    def __init__(self, transport: Transport, row: JobView, array: ArrayView | None = None) -> None:
        self._transport = transport
        self.row = row
        self.array = array
        """For an element that was listed with its array: that array's `indexes`, `throttle` and `counts`."""
        self.folded = ""
        """The indexes that this row stands for, if they are several."""
        self.step = ""
        """The step that it stands for: a number, or `batch` for the job's script."""
        self.record: StepRecord | None = None
        """Of that step, if it has a number."""
        self.history: JobSteps | None = None
        """The job's steps, once they have been fetched."""
        self.requeued = False
        """It stands for an earlier attempt."""
        self.units = ""
        """How its sizes are shown. See `columns.size`."""

    @cached_property
    def detail(self) -> JobDetail:
        return routes.JOB.at(self.row["id"]).call(self._transport)

    @property
    def spec(self) -> SpecView:
        return self.detail["spec"]

    @cached_property
    def given(self) -> dict[str, str]:
        """Its Slurm options as they were given, by their long names."""
        return options(self.row.get("as_given", ()))

    @property
    def cluster(self) -> str:
        return cluster_name(self._transport)

    @cached_property
    def why(self) -> WhyView:
        return routes.WHY.at(self.row["id"]).call(self._transport)

    @cached_property
    def start(self) -> float | None:
        """When it started, or when the scheduler expects it to."""
        if self.row["state"] == "pending":
            return self.why["estimated_start"]
        return self.row["started"]

    @property
    def index(self) -> int:
        """In its array; 0 for a plain job."""
        return self.row["index"] or 0

    @property
    def hosts(self) -> list[str]:
        return [share["host"] for share in self.row["allocation"]]


def filters(settings: Settings) -> JobsQuery:
    return {
        "user": settings.get("user"),
        "queue": settings.get("queue"),
        "name": settings.get("name"),
        "project": settings.get("project"),
    }


def picks_nothing(settings: Settings) -> bool:
    """Whether a filter is an empty list, as from an unset shell variable. In a query it would be no condition."""
    return any(settings.get(key) == [] for key in _FILTERS)


def fetch(
    transport: Transport, query: JobsQuery, ids: Sequence[int | str] | None = None, *, fold: bool = True
) -> list[ListedJob]:
    """With `ids`, only those jobs; an empty list names none."""
    wanted = [state for state in STATES if state in _states(query)]
    # An array is not listed under the states in which its elements ended, so these are sorted out here.
    outer = query | {"state": None if set(wanted) & set(ENDED) else wanted}
    rows = matching(transport, outer) if ids is None else by_id(transport, outer, ids)
    found = {row["id"]: row for row in rows} if wanted else {}
    arrays = {id_: row["array"] for id_, row in found.items() if row["array"]}
    jobs = [ListedJob(transport, row) for row in found.values() if not row["array"] and row["parent"] not in arrays]
    long = {id_ for id_, array in arrays.items() if fold and _is_long(array)}
    inner = query | {"expand": True, "state": wanted}
    short = [id_ for id_ in arrays if id_ not in long]
    elements = [ListedJob(transport, row, arrays[row["parent"] or 0]) for row in by_id(transport, inner, short)]
    jobs += _folded(elements) if fold else elements
    for id_ in long:
        jobs += _of_long_array(transport, inner, id_, arrays[id_])
    return sorted((job for job in jobs if job.row["state"] in wanted), key=lambda job: job.row["id"])


def _states(query: JobsQuery) -> Sequence[str]:
    """An empty list names none, as with ids."""
    return STATES if (states := query.get("state")) is None else states


def _is_long(array: ArrayView) -> bool:
    counts = array["counts"]
    return max(counts["pending"], counts["held"]) > _FETCHED_WAITING and not counts["cancelled"]


def _of_long_array(transport: Transport, query: JobsQuery, id_: int, array: ArrayView) -> list[ListedJob]:
    from hasched.model.arrays import parse_array

    def elements(states: Iterable[str], limit: int | None = None) -> list[ListedJob]:
        chosen = [state for state in states if state in _states(query)]
        rows = matching(transport, query | {"ids": [id_], "state": chosen}, limit) if chosen else ()
        return [ListedJob(transport, row, array) for row in rows]

    bulk = max(WAITING, key=lambda state: array["counts"][state])
    apart = [state for state in STATES if state != bulk]
    first, others = elements([bulk], 1), elements(apart)
    for job in first:
        rest = {each for each in parse_array(array["indexes"]).values() if each >= job.index}
        rest -= {other.index for other in others}
        if len(rest) > array["counts"][bulk]:
            # Some have overtaken the first, and the query leaves them out. Any that starts meanwhile must be listed.
            ahead = matching(transport, {"ids": [id_], "expand": True, "state": apart})
            rest -= {row["index"] or 0 for row in ahead}
            others = elements(apart)
            rest -= {other.index for other in others}
        job.folded = ranges(sorted(rest))
    return first + others


def _folded(elements: list[ListedJob]) -> Iterator[ListedJob]:
    alike: dict[tuple[int | None, str], list[ListedJob]] = {}
    for job in elements:
        if job.row["state"] in WAITING and not job.row["attempt"]:
            alike.setdefault((job.row["parent"], job.row["state"]), []).append(job)
        else:
            yield job
    for first, *rest in alike.values():
        first.folded = ranges([job.index for job in (first, *rest)]) if rest else ""
        yield first


def ranges(indexes: Sequence[int]) -> str:
    runs = ([index for _, index in run] for _, run in groupby(enumerate(indexes), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
