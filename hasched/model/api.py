"""The requests and answers of the HTTP API.

A request refuses fields that it does not know. An answer always carries all its fields, and later releases may add
more. Stored records leave their defaults out, so each one that appears in an answer has a `View` twin that does not.
Units are those of the model: MiB, seconds, and seconds since the epoch.
"""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from hasched.model.cluster import AuditEntry, Gpu, Reservation, Role, Value
from hasched.model.decisions import LimitUse, Reason
from hasched.model.jobs import (
    Dependency,
    Duration,
    Exit,
    GpuUse,
    JobSpec,
    JobState,
    Moment,
    Name,
    Names,
    Note,
    Path,
    Share,
    Suspension,
    TimeWarning,
)

MAX_BODY = 8 * 2**20
MAX_DEPTH = 32
MAX_BATCH = 1000
MAX_PAGE = 1000
MAX_IDS = 10_000
MAX_WAIT = 60.0

JobRef = Annotated[int, Meta(ge=1, le=2**53)] | Annotated[str, Meta(max_length=40)]
"""A job's id, or `ID_INDEX` for an element of an array."""
JobRefs = Annotated[tuple[JobRef, ...], Meta(max_length=MAX_IDS)]
SomeJobRefs = Annotated[JobRefs, Meta(min_length=1)]
SomeName = Annotated[Name, Meta(min_length=1)]
PageSize = Annotated[int, Meta(ge=1)]
"""More than `MAX_PAGE` is taken as `MAX_PAGE`."""
Counts = dict[JobState, int]


class Request(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A JSON body or a query string. In a query string, a list is comma-separated or repeated."""

    filters: ClassVar[tuple[str, ...]] = ()
    """The parameters of a query string that pick jobs, and so are refused where they are empty."""


class Answer(Struct, frozen=True, kw_only=True):
    pass


class Error(Answer, frozen=True):
    code: str
    message: str
    maybe_applied: bool = False
    """With a 503: the write may have taken effect, so retry it only under the same `Idempotency-Key`."""


class Failure(Answer, frozen=True):
    error: Error


class Acknowledged(Answer, frozen=True):
    names: tuple[str, ...]
    """Of the workers, token or reservation acted on."""


# Jobs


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
    """Jobs whose last attempt has a share there."""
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
    pass


class DependencyView(Dependency, frozen=True, omit_defaults=False, forbid_unknown_fields=False):
    pass


class TimeWarningView(TimeWarning, frozen=True, omit_defaults=False, forbid_unknown_fields=False):
    pass


class SpecView(JobSpec, frozen=True, kw_only=True, omit_defaults=False, forbid_unknown_fields=False):
    """`script` and `env` are null here: they have a route of their own."""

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
    command: tuple[str, ...]
    """In a listing, its first kilobyte. Other users see only the first word."""
    cwd: str
    submit_host: str
    comment: str
    array: ArrayView | None
    parent: int | None
    index: int | None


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
    """Everything that happened to it, oldest first, in plain words."""
    has_script: bool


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


class Controlled(Answer, frozen=True):
    ids: tuple[int, ...]
    """The jobs acted on, up to a bound."""
    count: int
    skipped: dict[int, str]
    """Jobs named by id that the action did not apply to, and why."""
    more: bool
    """More jobs matched than one log entry may touch. They were acted on too, but the other fields leave them out."""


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


class Waited(Answer, frozen=True):
    finished: bool
    counts: Counts
    """With the elements of arrays counted singly."""
    jobs: tuple[JobOutcome, ...]


# The cluster


class ControllerView(Answer, frozen=True):
    name: str
    role: str
    """`leader`, `follower`, `candidate`, `rejoining`, `down` (out of service) or `unreachable`."""
    term: int
    applied: int
    url: str
    lag: int | None = None
    """Log entries behind the leader."""
    version: str = ""
    clock_skew: float | None = None
    """Seconds ahead of the leader."""
    cert_expires: float | None = None


WorkerState = Literal["up", "draining", "drained", "silent", "lost"]


class WorkerBrief(Answer, frozen=True):
    name: str
    state: WorkerState


class SchedulerView(Answer, frozen=True):
    pid: int | None = None
    last_round_age: float | None = None
    restarts: int = 0
    recording: str = ""
    """`on`, `off`, or why it has stopped."""


class Status(Answer, frozen=True):
    cluster: str
    leader: str
    controllers: tuple[ControllerView, ...]
    workers: tuple[WorkerBrief, ...]
    jobs: Counts
    scheduler: SchedulerView
    config_version: int
    epoch: int
    time: float
    warnings: tuple[str, ...]


class Health(Answer, frozen=True):
    """One member's own view, which needs no quorum."""

    name: str
    role: str
    term: int
    applied: int
    url: str
    leader: str | None
    version: str
    time: float
    ready: bool
    problem: str
    """Why it is not ready."""


class NoLeader(Failure, frozen=True):
    """The 503 of `GET /v1/status`."""

    leader: None
    controllers: tuple[ControllerView, ...]
    """Only the member that answered."""


class GpuView(Gpu, frozen=True, omit_defaults=False):
    used_percent: int = 0
    used_mem_mb: int = 0
    jobs: tuple[int, ...] = ()


class WorkerView(WorkerBrief, frozen=True):
    drain: str
    """Why it takes no new work."""
    drained_by: str
    since: float
    cpus: int
    used_cpus: int
    mem_mb: int
    used_mem_mb: int
    gpus: tuple[GpuView, ...]
    used_gpus: int
    jobs: int
    queues: tuple[str, ...]
    tags: tuple[str, ...]
    attributes: dict[str, Value]
    resources: dict[str, float]
    used_resources: dict[str, float]
    gauges: dict[str, Value]
    address: str
    isolation: str
    version: str
    clock_skew: float | None
    connected: bool
    cert_expires: float | None


class WorkersQuery(Request, frozen=True):
    search: Name = ""
    """Part of the name, in any case."""
    limit: Annotated[int, Meta(ge=0)] | None = None


class WorkerTotals(Answer, frozen=True):
    """Over every worker that matches, beyond the limit too. A lost worker adds nothing to the capacities."""

    workers: int
    cpus: int
    used_cpus: int
    gpus: int
    used_gpus: int


class Workers(Answer, frozen=True):
    workers: tuple[WorkerView, ...]
    totals: WorkerTotals


class DrainRequest(Request, frozen=True):
    names: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_IDS)]
    """Names, host groups or patterns."""
    reason: Path = ""


class QueueView(Answer, frozen=True):
    name: str
    default: bool
    description: str
    priority: int
    open: bool
    users: tuple[str, ...]
    hosts: tuple[str, ...]
    """As configured; empty means all."""
    default_time: float | None
    max_time: float | None
    min_tasks: int
    max_tasks: int | None
    request: str
    preempts: tuple[str, ...]
    jobs: Counts
    """Those that have not ended."""


class Queues(Answer, frozen=True):
    queues: tuple[QueueView, ...]


class Limits(Answer, frozen=True):
    limits: tuple[LimitUse, ...]


class ResourceView(Answer, frozen=True):
    name: str
    kind: str
    scope: str
    description: str
    total: float | None
    used: float


class Resources(Answer, frozen=True):
    resources: tuple[ResourceView, ...]


class ReservationRequest(Request, frozen=True):
    duration: Duration
    hosts: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_IDS)]
    """Names, host groups or patterns."""
    name: Name = ""
    """Made up where empty."""
    start: Moment | None = None
    """Now, where null."""
    users: Names = ()


class ReservationView(Reservation, frozen=True, omit_defaults=False):
    pass


class Reservations(Answer, frozen=True):
    reservations: tuple[ReservationView, ...]


class TransferRequest(Request, frozen=True):
    to: Name = ""
    """The controller that is furthest ahead, where empty."""


class Transferred(Answer, frozen=True):
    leader: str


class Digest(Answer, frozen=True):
    name: str
    applied: int
    digest: str


class Throughput(Answer, frozen=True):
    """Jobs and array elements in each of a run of equal periods, as far back as the leader has seen."""

    start: float
    step: float
    submitted: tuple[int, ...]
    ended: tuple[int, ...]


EventKind = Literal["job", "worker", "config", "tick"]


class EventsQuery(Request, frozen=True):
    filters = ("user",)

    kinds: tuple[EventKind, ...] = ("job", "worker", "config")
    """A `tick` says only that something changed, at most once a second."""
    user: Name = ""
    """Only this user's jobs."""


class JobEvent(JobOutcome, frozen=True):
    name: str
    user: str
    queue: str
    attempt: int
    parent: int | None
    index: int | None
    counts: Counts | None
    """Of an array's elements."""


class WorkerEvent(Answer, frozen=True):
    name: str
    state: Literal["up", "lost", "removed"]
    drain: str


class ConfigEvent(Answer, frozen=True):
    version: int


# Config


class ConfigQuery(Request, frozen=True):
    version: int | None = None


class ConfigRequest(Request, frozen=True):
    text: Annotated[str, Meta(max_length=2**20)]
    """TOML."""
    note: Path = ""
    expected: int | None = None
    """The version that must still be current."""


class RollbackRequest(Request, frozen=True):
    version: int | None = None
    """The one before the current, where null."""
    note: Path = ""


class ConfigBrief(Answer, frozen=True):
    version: int
    time: float
    user: str
    note: str


class ConfigView(ConfigBrief, frozen=True):
    text: str
    """TOML. Only an admin sees the receivers of notifications, which may hold secrets."""
    config: dict[str, Any]
    """As parsed, defaults included."""


class ConfigHistory(Answer, frozen=True):
    versions: tuple[ConfigBrief, ...]


class ConfigResult(Answer, frozen=True):
    version: int
    """The one now current."""
    changed: bool
    diff: tuple[str, ...]
    """Lines for a person to read."""
    warnings: tuple[str, ...]


# Access


class WhoAmI(Answer, frozen=True):
    user: str
    role: Role
    token: str | None
    """Its id."""
    expires: float | None
    host: str | None
    """The worker that vouched for the caller."""


class TokenRequest(Request, frozen=True):
    """Any user may make a token for themselves, of no higher role, that lasts a day at most."""

    user: Name = ""
    """The caller, where empty."""
    role: Role = "user"
    lifetime: Duration | None = None
    note: Name = ""
    vouch: bool = False


class TokenView(Answer, frozen=True):
    id: str
    user: str
    role: Role
    created: float
    expires: float | None
    note: str
    vouch: bool


class NewToken(TokenView, frozen=True):
    secret: str
    """Shown only here."""


class Tokens(Answer, frozen=True):
    tokens: tuple[TokenView, ...]


class AuditQuery(Request, frozen=True):
    limit: PageSize = 100
    cursor: Name = ""


class AuditView(AuditEntry, frozen=True, omit_defaults=False):
    pass


class AuditPage(Answer, frozen=True):
    entries: tuple[AuditView, ...]
    """Newest first."""
    next: str | None
