"""The API's answers, as far as the client reads them.

Each is the JSON as it came, so `--json` prints what the controller said, with fields of later releases too. A test
holds every field here to the type of the same name in `hasched.model.api`, which says what it means. A field that an
earlier release's controller does not send is `NotRequired`, since clients are upgraded before and after controllers.
"""

from typing import Any, Literal, NotRequired, TypedDict

from hasched.model.codes import OutcomeCode, SkipCode

JobState = Literal["pending", "held", "running", "suspended", "done", "failed", "timeout", "cancelled", "lost"]
Counts = dict[str, int]
"""By state."""


class Acknowledged(TypedDict):
    names: list[str]


class Submitted(TypedDict):
    ids: list[int]
    warnings: list[str]


class GpuUseView(TypedDict):
    index: int
    percent: int


class ShareView(TypedDict):
    host: str
    tasks: int
    cpus: int
    mem_mb: int
    gpus: list[GpuUseView]
    cores: list[int]
    amounts: dict[str, float]
    assured_mb: NotRequired[int]


class DependencyView(TypedDict):
    job: int
    on: str
    each: bool
    group: NotRequired[int]


class SpecView(TypedDict):
    """A new job option needs a line here only if a command reads it by name."""

    cpus: int | None
    tasks: int | None
    tasks_per_host: int | None
    exclusive: bool
    requests: list[str]
    flavor: str
    estimate: NotRequired[float | None]
    mail_user: str
    mail_type: str
    include_hosts: list[str]
    exclude_hosts: list[str]
    reservation: str
    qos: str
    begin: float | None
    on_lost: str
    stdin: str
    stdout: str
    stderr: str
    interactive: str
    after: list[DependencyView]
    mem_limit: NotRequired[str]


class ArrayView(TypedDict):
    indexes: str
    throttle: int
    counts: Counts


class Ending(TypedDict):
    """How a job ended, in every answer that tells."""

    state: JobState
    exit_code: int | None
    signal: int | None
    reason: str
    outcome_code: NotRequired[OutcomeCode]


class JobOutcome(Ending):
    id: int


class JobView(JobOutcome):
    label: str
    name: str
    user: str
    queue: str
    project: str
    reason_code: str
    cancelled_by: NotRequired[str]
    attempt: int
    allocation: list[ShareView]
    stopping: bool
    submitted: float
    started: float | None
    ended: float | None
    elapsed: float
    time_limit: float | None
    priority: int
    tasks: int
    cpus: int
    mem_mb: int
    gpus: int
    hosts: int
    peak_mem_mb: int
    cpu_seconds: float
    step_count: NotRequired[int]
    derived_exit_code: NotRequired[int]
    derived_signal: NotRequired[int]
    command: list[str]
    cwd: str
    submit_host: str
    comment: str
    qos: NotRequired[str]
    as_given: NotRequired[list[str]]
    held_by_admin: NotRequired[bool]
    array: ArrayView | None
    parent: int | None
    index: int | None
    entry: NotRequired[str]


class Note(TypedDict):
    time: float
    text: str


class ExitView(TypedDict):
    host: str
    cpu_seconds: float
    read_mb: NotRequired[int]
    written_mb: NotRequired[int]


class AttemptView(TypedDict):
    started: float
    ended: float | None
    elapsed: float
    allocation: list[ShareView]
    exits: list[ExitView]


class StepUsage(TypedDict):
    cpu_seconds: float
    least_cpu_seconds: float
    least_cpu_rank: int
    least_cpu_host: str
    peak_kb: int
    peak_rank: int
    peak_host: str
    summed_peaks_kb: int
    read_bytes: int
    written_bytes: int
    most_read_bytes: int
    most_written_bytes: int
    gpu_percent: float | None
    gpu_mem_mb: int


class StepRecord(TypedDict):
    number: int
    name: str
    state: str
    started: float
    ended: float | None
    time_limit: float | None
    hosts: str
    host_count: int
    tasks: int
    cpus: int
    mem_mb: int
    gpus: int
    exit_code: int
    signal: int
    used: StepUsage | None


class StepHistory(TypedDict):
    count: int
    exit_code: int
    signal: int
    cpu_seconds: float
    records: list[StepRecord]


class JobUse(TypedDict):
    cpu_seconds: float
    mem_mb: int
    peak_mem_mb: int
    summed_peaks_mb: int
    gpu_percent: float | None
    gpu_mem_mb: int


class JobSteps(TypedDict):
    job: int
    steps: StepHistory
    used: JobUse
    interactive: bool
    answered: bool


class StepsOfJobs(TypedDict):
    jobs: list[JobSteps]


class SampleView(TypedDict):
    seconds: float
    cpus: float
    mem_mb: int


class Samples(TypedDict):
    samples: list[SampleView]


class StepShare(TypedDict):
    host: str
    tasks: int
    cpus: list[int]
    mem_mb: int
    gpus: list[int]


class Granted(TypedDict):
    number: int
    shares: list[StepShare]


class JobDetail(JobView):
    steps: NotRequired[StepHistory]
    used: NotRequired[JobUse]
    attempts: list[AttemptView]
    spec: SpecView
    waits_for: list[DependencyView]
    story: list[Note]
    read_rate: NotRequired[float]
    write_rate: NotRequired[float]


class UpdatedJob(JobDetail):
    warnings: list[str]


class JobPage(TypedDict):
    jobs: list[JobView]
    next: str | None


class ReasonView(TypedDict):
    code: str
    text: str
    details: dict[str, float | str]


class WhyView(TypedDict):
    job: int
    state: JobState
    queue: str
    reason: ReasonView | None
    position: int | None
    estimated_start: float | None
    order: str


class ScriptView(TypedDict):
    script: str | None
    env: dict[str, str] | None


class Controlled(TypedDict):
    ids: list[int]
    count: int
    skipped: dict[str, str]
    """By the job's id, which JSON makes text."""
    skipped_codes: NotRequired[dict[str, SkipCode]]
    more: bool


class Requeued(Controlled):
    dependents: list[int]
    dependent_count: int
    warnings: list[str]


class LinesPage(TypedDict):
    page: str


class FailedElement(TypedDict):
    id: int
    label: str
    entry: str


class FailureGroup(TypedDict):
    code: str
    exit_code: int | None
    signal: int | None
    text: str
    count: int
    examples: list[FailedElement]


class Spread(TypedDict):
    count: int
    least: float
    median: float
    high: float
    most: float


class SweepSummary(TypedDict):
    job: int
    size: int
    counts: dict[str, int]
    failures: list[FailureGroup]
    run_time: Spread | None
    time_limit: float | None
    peak_mem_mb: Spread | None
    asked_mem_mb: int | None
    advice: dict[str, float]
    advice_options: str
    advice_is_guess: bool


class Waited(TypedDict):
    finished: bool
    counts: Counts
    jobs: list[JobOutcome]


class Placement(Ending):
    job: int
    attempts: int
    attempt: int
    live: bool
    hosts: list[ShareView]
    launch: str
    interactive: str
    stdout: str
    stderr: str
    flavor: NotRequired[str]
    numbers_steps: NotRequired[bool]


class StepView(TypedDict):
    received: int
    closed: bool


class JobEvent(JobOutcome):
    name: str
    user: str
    parent: int | None
    index: int | None
    counts: Counts | None


class WorkerEvent(TypedDict):
    name: str
    state: str
    drain: str


class ConfigEvent(TypedDict):
    version: int


class ControllerView(TypedDict):
    name: str
    role: str
    term: int
    applied: int
    url: str
    lag: int | None
    version: str
    clock_skew: float | None
    raft: NotRequired[str]
    link: NotRequired[str]
    added: NotRequired[int]


class Controllers(TypedDict):
    controllers: list[ControllerView]


class AddedController(TypedDict):
    name: str
    added: int
    secret: str
    expires: float


class JoinedController(TypedDict):
    name: str
    cluster_id: str
    members: dict[str, dict[str, str]]
    added: dict[str, int]
    election_timeout: float
    aliases: list[str]
    ca_key: str


class WorkerBrief(TypedDict):
    name: str
    state: str


class SchedulerView(TypedDict):
    last_round_age: float | None
    restarts: int


class Status(TypedDict):
    cluster: str
    leader: str
    controllers: list[ControllerView]
    workers: list[WorkerBrief]
    jobs: Counts
    scheduler: SchedulerView
    config_version: int
    epoch: int
    warnings: list[str]
    level: NotRequired[int]
    time: float
    last_backup: NotRequired[float | None]


class Health(TypedDict):
    name: str
    role: str
    problem: str
    version: str
    time: float


class Transferred(TypedDict):
    leader: str


class GpuView(TypedDict):
    index: int
    model: str
    jobs: list[int]


class WorkerView(WorkerBrief):
    drain: str
    drained_by: str
    since: float
    cpus: int
    used_cpus: int
    mem_mb: int
    used_mem_mb: int
    gpus: list[GpuView]
    used_gpus: int
    jobs: int
    queues: list[str]
    tags: list[str]
    resources: dict[str, float]
    used_resources: dict[str, float]
    gauges: dict[str, float | str | bool]
    address: str
    isolation: str
    unenforced: NotRequired[list[str]]
    containers: NotRequired[list[str]]
    notes: NotRequired[list[str]]
    version: str
    clock_skew: float | None
    connected: bool


class Workers(TypedDict):
    workers: list[WorkerView]


class QueueView(TypedDict):
    name: str
    default: bool
    description: str
    priority: int
    open: bool
    users: list[str]
    hosts: list[str]
    default_time: float | None
    max_time: float | None
    min_tasks: int
    max_tasks: int | None
    preempts: list[str]
    jobs: Counts


class Queues(TypedDict):
    queues: list[QueueView]


class LimitUse(TypedDict):
    limit: str
    instance: dict[str, str]
    resource: str
    used: float
    cap: float
    percent: float | None


class Limits(TypedDict):
    limits: list[LimitUse]


class FairShareView(TypedDict):
    project: str
    user: str
    depth: int
    shares: int
    share: float
    usage: float
    usage_part: float


class BudgetView(TypedDict):
    budget: str
    instance: dict[str, str]
    unit: str
    cap: float
    used: float
    kept: float
    left: float
    until: float | None


class Shares(TypedDict):
    shares: list[FairShareView]
    budgets: list[BudgetView]
    unix_groups: dict[str, dict[str, bool]]


class ResourceView(TypedDict):
    name: str
    kind: str
    scope: str
    description: str
    total: float | None
    used: float


class Resources(TypedDict):
    resources: list[ResourceView]


class ReservationView(TypedDict):
    name: str
    start: float
    end: float
    hosts: list[str]
    users: list[str]
    created_by: str


class Reservations(TypedDict):
    reservations: list[ReservationView]


class ConfigBrief(TypedDict):
    version: int
    time: float
    user: str
    note: str


class ConfigView(ConfigBrief):
    text: str
    config: dict[str, Any]


class ConfigHistory(TypedDict):
    versions: list[ConfigBrief]


class ConfigResult(TypedDict):
    version: int
    changed: bool
    diff: list[str]
    warnings: list[str]


class WhoAmI(TypedDict):
    user: str
    role: str
    token: str | None
    expires: float | None
    host: str | None


class TokenView(TypedDict):
    id: str
    user: str
    role: str
    created: float
    expires: float | None
    note: str
    vouch: bool
    parent: str


class NewToken(TokenView):
    secret: str


class Tokens(TypedDict):
    tokens: list[TokenView]


class Revoked(TypedDict):
    names: list[str]
    children: int


class Locked(TypedDict):
    user: str
    locked: bool
    revoked: int


class Locks(TypedDict):
    users: list[str]


class AuditView(TypedDict):
    time: float
    user: str
    action: str
    detail: str


class AuditPage(TypedDict):
    entries: list[AuditView]
    next: str | None


class Trust(TypedDict):
    ca: str
    proof: str
    controller: NotRequired[str]
    host: NotRequired[str]


class Certified(TypedDict):
    certificate: str
    settings: NotRequired[dict[str, Any]]
    controllers: list[str]


Period = TypedDict("Period", {"from": int, "to": int})


class ScheduleView(TypedDict):
    name: str
    user: str
    cron: str
    zone: str
    command: str
    overlap: bool
    in_crontab: bool
    paused: bool
    due: float | None
    last_due: float | None
    outcome: str
    problem: str
    last_job: int | None
    last_state: JobState | None


class CreatedSchedule(ScheduleView):
    warnings: list[str]


class SchedulePage(TypedDict):
    schedules: list[ScheduleView]
    next: str | None


class Crontab(TypedDict):
    text: str
    warnings: list[str]


class UsageRow(Period):
    user: str | None
    project: str | None
    queue: str | None
    cpu_hours: float
    gpu_hours: float


class UsageReport(Period):
    by: list[Literal["user", "project", "queue"]]
    rows: list[UsageRow]
    cpu_hours: float
    gpu_hours: float
