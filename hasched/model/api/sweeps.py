"""The lines of a sweep, its summary, and running jobs again."""

from typing import Any, Literal

from hasched.model.api import Answer, Counts, Request
from hasched.model.api.jobs import Controlled, ControlRequest
from hasched.model.codes import OutcomeCode

MAX_CHANGED = 100
"""So many jobs or whole arrays may one requeue with changes name."""


class LinesRequest(Request, frozen=True):
    text: str
    """Lines with a line feed between each two, none of them empty."""


class LinesPage(Answer, frozen=True):
    page: str
    """For the `lines` of a job that is submitted within an hour."""


class RequeueRequest(ControlRequest, frozen=True):
    changes: dict[str, Any] = {}
    """As in an update, for the jobs that are requeued. It needs `ids`."""
    dependents: Literal["", "list", "requeue"] = ""
    """What to do about the same user's jobs that were cancelled because they depended on these."""


class Requeued(Controlled, frozen=True):
    dependents: tuple[int, ...]
    """Up to a bound, with arrays in place of their elements."""
    dependent_count: int
    """With elements counted singly. They are not in `count`."""
    warnings: tuple[str, ...]


class FailedElement(Answer, frozen=True):
    id: int
    label: str
    entry: str


class FailureGroup(Answer, frozen=True):
    code: OutcomeCode
    exit_code: int | None
    signal: int | None
    text: str
    count: int
    examples: tuple[FailedElement, ...]


class Spread(Answer, frozen=True):
    """Each figure was measured, and is at most an eighth above the true one."""

    count: int
    least: float
    median: float
    high: float
    """19 in 20 were no higher."""
    most: float


class SweepSummary(Answer, frozen=True):
    """Of the last attempts of an array's elements that have ended."""

    job: int
    size: int
    counts: Counts
    failures: tuple[FailureGroup, ...]
    """The commonest first."""
    run_time: Spread | None
    """Of the elements that ended done."""
    time_limit: float | None
    peak_mem_mb: Spread | None
    asked_mem_mb: int | None
    """With the peak, on one host."""
    advice: dict[str, float]
    """Fields of the spec, with the values that would have been right."""
    advice_options: str
    """The same as options of `hasched submit`."""
    advice_is_guess: bool
    """Some elements ran out, so what they need is not known, and it doubles what they had."""
