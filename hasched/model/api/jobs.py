"""Submitting, listing, changing and waiting for jobs."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from hasched.model.api import MAX_BATCH, Answer, Counts, JobRefs, PageSize, Request, SomeJobRefs, SomeName
from hasched.model.api.steps import JobUse, StepHistoryView
from hasched.model.codes import OutcomeCode, SkipCode
from hasched.model.decisions import Reason
from hasched.model.jobs import (
    Dependency,
    Exit,
    GpuUse,
    JobSpec,
    JobState,
    Moment,
    Name,
    Names,
    Note,
    Share,
    Suspension,
    TimeWarning,
)


class SubmitRequest(Request, frozen=True):
    jobs: Annotated[tuple[JobSpec, ...], Meta(min_length=1, max_length=MAX_BATCH)]
    user: Name = ""
    """An admin may submit for another user."""


class SubmitQuery(Request, frozen=True):
    strict: bool = False
    """Refuse a job that no known host could ever fit."""
    dry_run: bool = False


class Submitted(Answer, frozen=True):
    ids: tuple[int, ...]
    warnings: tuple[str, ...]


class JobsQuery(Request, frozen=True):
    # Not `state`: clients may rely on `?state=&limit=&cursor=`.
    filters = ("user", "queue", "name", "project", "ids", "host", "search", "since", "until")

    state: tuple[JobState | Literal["active", "ended"], ...] = ()
    user: Names = ()
    queue: Names = ()
    name: Names = ()
    project: Names = ()
    ids: JobRefs = ()
    host: Name = ""
    """Jobs whose last attempt ran there."""
    search: Name = ""
    """Part of the name, user, queue or project, in any case, or the whole id."""
    since: Moment | None = None
    """Jobs that had not ended by then."""
    until: Moment | None = None
    """Jobs submitted by then."""
    expand: bool = False
    """A row for each element of an array, instead of one for the array."""
    reasons: bool = False
    """Ask the scheduler why each pending job waits."""
    order: Literal["asc", "desc"] = "asc"
    limit: PageSize = 100
    cursor: Name = ""


class GpuUseView(GpuUse, frozen=True, omit_defaults=False):
    pass


class ShareView(Share, frozen=True, omit_defaults=False):
    gpus: tuple[GpuUseView, ...] = ()


class ExitView(Exit, frozen=True, omit_defaults=False):
    steps: StepHistoryView | None = None
    """Without its records, which the job has."""


class DependencyView(Dependency, frozen=True, omit_defaults=False, forbid_unknown_fields=False):
    pass


class TimeWarningView(TimeWarning, frozen=True, omit_defaults=False, forbid_unknown_fields=False):
    pass


class SpecView(JobSpec, frozen=True, kw_only=True, omit_defaults=False, forbid_unknown_fields=False):
    """`script` and `env` are null here: they have a route of their own. `lines` is empty."""

    warning: TimeWarningView | None = None
    after: tuple[DependencyView, ...] = ()


class ArrayView(Answer, frozen=True):
    indexes: str
    """As submitted."""
    size: int
    throttle: int
    counts: Counts


class JobView(Answer, frozen=True):
    id: int
    label: str
    """`ID_INDEX` for an element of an array, else the id."""
    name: str
    user: str
    queue: str
    project: str
    state: JobState
    exit_code: int | None
    signal: int | None
    reason: str
    """Why it ended, is being stopped, or waits."""
    reason_code: str
    """For a waiting job, a stable code; empty where the scheduler was not asked."""
    outcome_code: OutcomeCode
    cancelled_by: str
    """The user who cancelled it; empty where nobody did."""
    attempt: int
    """The number of the last attempt; 0 before the first."""
    allocation: tuple[ShareView, ...]
    """Of the last attempt; empty while the job waits."""
    stopping: bool
    submitted: float
    started: float | None
    ended: float | None
    elapsed: float
    """The run time of the last attempt, less any suspension."""
    time_limit: float | None
    priority: int
    tasks: int
    """This and the next three are totals: as allocated, or as asked for while the job waits."""
    cpus: int
    mem_mb: int
    gpus: int
    hosts: int
    """As allocated, or the fewest that the job asks for."""
    peak_mem_mb: int
    cpu_seconds: float
    step_count: int
    derived_exit_code: int
    derived_signal: int
    """With the two before: how many numbered steps an attempt that has ended had, and the worst end of any."""
    command: tuple[str, ...]
    """In a listing, its first kilobyte. Other users see only the first word."""
    cwd: str
    submit_host: str
    comment: str
    qos: str
    as_given: tuple[str, ...]
    """Some of its Slurm options, as `NAME=VALUE`. Other users do not see `wrap`."""
    held_by_admin: bool
    array: ArrayView | None
    parent: int | None
    index: int | None
    entry: str
    """An element's line of `--each-line`; in a listing, its first kilobyte. Other users see none."""


class AttemptView(Answer, frozen=True):
    number: int
    started: float
    ended: float | None
    elapsed: float
    allocation: tuple[ShareView, ...]
    shared: dict[str, float]
    exits: tuple[ExitView, ...]
    stop_reason: str
    suspension: Suspension


class JobDetail(JobView, frozen=True):
    spec: SpecView
    attempts: tuple[AttemptView, ...]
    waits_for: tuple[DependencyView, ...]
    story: tuple[Note, ...]
    """Its event log: everything that happened to it, oldest first, in plain words."""
    has_script: bool
    steps: StepHistoryView
    used: JobUse
    read_rate: float
    write_rate: float
    """Its real disk throughput in MB/s, over all its hosts: of late while it runs, and on average once it has ended."""


class UpdatedJob(JobDetail, frozen=True):
    warnings: tuple[str, ...]


class JobPage(Answer, frozen=True):
    """The rows scanned for a page are bounded, so it may be short, even empty, and still have a `next`."""

    jobs: tuple[JobView, ...]
    next: str | None


class ReasonView(Reason, frozen=True, omit_defaults=False):
    pass


class WhyView(Answer, frozen=True):
    job: int
    state: JobState
    queue: str
    reason: ReasonView | None
    """Null where the job is not waiting."""
    position: int | None
    estimated_start: float | None
    order: str
    """What its place rests on, in plain words; empty where it has no place."""


class ScriptView(Answer, frozen=True):
    command: tuple[str, ...]
    script: str | None
    env: dict[str, str] | None


class UpdateRequest(Request, frozen=True):
    changes: dict[str, Any]
    """Fields of the job's spec, with their new values."""


class ControlRequest(Request, frozen=True):
    """Acts on the jobs that meet every condition given. An array's id stands for all its elements.

    A condition may be left out but not be empty, so that an unset variable never widens the selection.
    """

    # Factories keep these defaults, which no request may send, out of the API's description.
    ids: SomeJobRefs = field(default_factory=lambda: ())
    user: SomeName = field(default_factory=str)
    name: SomeName = field(default_factory=str)
    queue: SomeName = field(default_factory=str)
    states: Annotated[tuple[JobState, ...], Meta(min_length=1)] = field(default_factory=lambda: ())
    all: bool = False
    """Must be set where there is no condition."""
    signal: Name = ""
    to: Literal["all", "main", "steps"] = "all"
    hold: bool = False
    """With `requeue`: the job is held before it can start again."""
    as_done: bool = False
    """For `cancel`: a job that has started ends `done`, with exit code 0."""


class Controlled(Answer, frozen=True):
    ids: tuple[int, ...]
    """The jobs acted on, up to a bound."""
    count: int
    skipped: dict[int, str]
    """Jobs named by id that the action did not apply to, and why."""
    skipped_codes: dict[int, SkipCode]
    """The same jobs, each with a code."""
    more: bool
    """The other fields may leave out jobs that were acted on: beyond one log entry, or by a requeue's earlier try."""


class WaitRequest(Request, frozen=True):
    ids: SomeJobRefs
    until: Literal["ended", "started"] = "ended"
    timeout: Annotated[float, Meta(ge=0)] = 20.0
    """More than `MAX_WAIT` is taken as `MAX_WAIT`."""


class JobOutcome(Answer, frozen=True):
    id: int
    state: JobState
    exit_code: int | None
    signal: int | None
    reason: str
    outcome_code: OutcomeCode


class Waited(Answer, frozen=True):
    finished: bool
    counts: Counts
    """With the elements of arrays counted singly."""
    jobs: tuple[JobOutcome, ...]
