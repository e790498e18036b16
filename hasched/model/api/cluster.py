"""The state of controllers, workers, queues, resources and reservations."""

from typing import Annotated, Literal

from msgspec import Meta

from hasched.model.api import MAX_IDS, Answer, Counts, Failure, Request
from hasched.model.cluster import Gpu, Reservation, Value
from hasched.model.decisions import LimitUse
from hasched.model.jobs import Duration, Moment, Name, Names, Path


class ControllerView(Answer, frozen=True):
    name: str
    role: str
    """`leader`, `follower`, `candidate`, `rejoining`, `joining` (new), `down` (out of service) or `unreachable`."""
    term: int
    applied: int
    url: str
    lag: int | None = None
    """Log entries behind the leader."""
    version: str = ""
    clock_skew: float | None = None
    """Seconds ahead of the leader."""
    cert_expires: float | None = None
    level: int = 1
    """The highest that it supports."""
    raft: str = ""
    link: str = ""
    added: int = 0
    """The version of the set of controllers that added it. 0 for one that the cluster was bootstrapped with."""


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
    level: int = 1
    """What the log may hold. It rises once every controller supports a higher one."""
    last_backup: float | None = None
    """When the newest of the backups that the controllers take by themselves was taken."""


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
    mismatch: str = ""
    """Set while replicas' states differ, and for a day after one has had to resync for that."""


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
    unenforced: tuple[str, ...]
    """What the kernel does not enforce on this host, in words: one item for each cause."""
    containers: tuple[str, ...]
    """The container runtimes that it can use."""
    version: str
    notes: tuple[str, ...]
    """What else an operator should know, in words: an outdated keeper, or users whose jobs do not start there."""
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
