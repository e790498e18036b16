"""Jobs: what was asked for, what was allocated, and what became of it.

Memory is in MiB, durations in seconds, and points in time in seconds since the epoch. A job has at most one live
attempt, the last. That attempt stays live, and its whole allocation charged, until every one of its hosts has reported
its processes gone or has been declared lost.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from hasched.model.arrays import Ranges as Ranges
from hasched.model.lines import MAX_PAGES, NAME_PATTERN

JobState = Literal["pending", "held", "running", "suspended", "done", "failed", "timeout", "cancelled", "lost"]
Unrun = Literal["unrun", "unmet"]
"""A job was cancelled before it ever ran: by a person, or for a dependency that can never be met."""
Ending = JobState | Unrun
OnLost = Literal["fail", "requeue", "fence"]
Launch = Literal["once", "each", "mpi"]

TRANSITIONS: dict[JobState, frozenset[JobState]] = {
    "pending": frozenset({"held", "running", "cancelled", "failed"}),
    "held": frozenset({"pending", "cancelled", "failed"}),
    "running": frozenset({"suspended", "pending", "held", "done", "failed", "timeout", "cancelled", "lost"}),
    "suspended": frozenset({"running", "pending", "held", "done", "failed", "timeout", "cancelled", "lost"}),
    # An ended job moves again only when a person requeues it.
    "done": frozenset({"pending"}),
    "failed": frozenset({"pending"}),
    "timeout": frozenset({"pending"}),
    "cancelled": frozenset({"pending"}),
    "lost": frozenset({"pending"}),
}
WAITING: frozenset[JobState] = frozenset({"pending", "held"})
LIVE: frozenset[JobState] = frozenset({"running", "suspended"})
ENDED: frozenset[JobState] = frozenset({"done", "failed", "timeout", "cancelled", "lost"})

MAX_RETRIES = 100
MAX_DURATION = 10 * 365 * 86400

Name = Annotated[str, Meta(max_length=256)]
Path = Annotated[str, Meta(max_length=4096)]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Amount = Annotated[int, Meta(ge=0, le=2**40)]
Duration = Annotated[float, Meta(gt=0, le=MAX_DURATION)]
Moment = Annotated[float, Meta(ge=0, le=2**35)]
Names = Annotated[tuple[Name, ...], Meta(max_length=10_000)]
Pages = Annotated[tuple[Annotated[str, Meta(pattern=NAME_PATTERN)], ...], Meta(max_length=MAX_PAGES)]
Mounts = Annotated[tuple[Path, ...], Meta(max_length=64)]


class Record(Struct, frozen=True, gc=False, omit_defaults=True):
    """The base of stored records. A default is left out when stored, so a released default never changes."""


class Needs(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Everything that bears on where a job fits. Hashable, so alike jobs can share one verdict."""

    tasks: Count | None = None
    """The least number of tasks. Without it: one, or what `hosts`, `tasks_per_host` or a compound request imply."""
    max_tasks: Count | None = None
    cpus: Count | None = None
    """For each task. Without it: one, or the queue's CPUs per GPU."""
    mem_mb: Amount | None = None
    """For each task."""
    gpus: Amount = 0
    """GPUs for each task."""
    hosts: Count | None = None
    tasks_per_host: Count | None = None
    mem_per_host_mb: Amount | None = None
    """Zero asks for all of each host's memory."""
    gpus_per_host: Amount = 0
    gpu_percent: Annotated[int, Meta(ge=1, le=100)] | None = None
    """With this or `gpu_mem_mb` the job takes a share of each GPU, not the whole."""
    gpu_mem_mb: Amount | None = None
    gpu_models: Names = ()
    """Any of these, matched without case against whole words of the GPU's model name."""
    exclusive: bool = False
    """Whole hosts."""
    all_gpus: bool = False
    """With `exclusive`: all their GPUs too, however many it names."""
    only_hosts: Names = ()
    include_hosts: Names = ()
    """Hosts that must be part of the allocation."""
    exclude_hosts: Names = ()
    requests: Annotated[tuple[Path, ...], Meta(max_length=16)] = ()
    """Strings in the `-R` language; all must hold."""
    host_policy: Name = ""
    gpu_policy: Name = ""
    exclusion_group: Name = ""
    exclusion_scope: Literal["gpu", "host"] = "host"
    reservation: Name = ""
    container: Path = ""
    """The image to run in. Only a host with a runtime for it can. See `hasched.model.containers`."""


class Dependency(Record, frozen=True, forbid_unknown_fields=True):
    job: Annotated[int, Meta(ge=1, le=2**53)]
    on: Literal["done", "failed", "ended", "started"] = "done"
    """`failed` is any end but `done`. See `hasched.state.endings` for jobs that end without starting."""
    each: bool = False
    """Between arrays: each element waits only for the element with its own index."""
    group: Annotated[int, Meta(ge=0, le=1000)] = 0
    """Of those that share a number above zero, any one is enough."""


class TimeWarning(Record, frozen=True, forbid_unknown_fields=True):
    signal: Name
    """A name without `SIG`."""
    before: Duration = 60.0
    to: Literal["all", "main", "steps"] = "all"


class JobSpec(Needs, frozen=True, kw_only=True):
    """A job as a client submits it."""

    command: Annotated[tuple[str, ...], Meta(min_length=1, max_length=100_000)]
    """With `script`, the first word is only the script's name, and the rest are its arguments."""
    script: str | None = None
    env: dict[str, str] | None = None
    """Without it the job gets a minimal login environment. In a stored job, this and `script` are None: see `Job`."""
    cwd: Path = ""
    """The folder of the submission; a host that lacks it uses a scratch folder."""
    chdir: Path = ""
    """A folder that must exist."""
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    name: Name = ""
    comment: Path = ""
    queue: Name = ""
    """A comma-separated list means the first that admits the job. A stored job names one."""
    project: Name = ""
    qos: Name = ""
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    time_limit: Duration | None = None
    no_time_limit: bool = False
    """Without a `time_limit`, it gets the most that its queue allows, and not the default."""
    estimate: Duration | None = None
    """The user's own guess at the run time. It never ends the job."""
    mem_limit: Name = ""
    """The most that it may use, where that is not what it reserves: `4G`, or `4G/task`. See `memlimits`."""
    warning: TimeWarning | None = None
    begin: Moment | None = None
    hold: bool = False
    array: Annotated[str, Meta(max_length=2**20)] = ""
    """Indexes, as in `1-100:2,200%10`."""
    lines: Pages = ()
    """Uploaded pages of lines. The element of index N gets line N as `HASCHED_ENTRY`. See `hasched.model.lines`."""
    after: Annotated[tuple[Dependency, ...], Meta(max_length=25_000)] = ()
    singleton: bool = False
    """Waits for the user's earlier jobs of the same name."""
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] = 0
    """Further attempts after one that failed."""
    grow: Annotated[float, Meta(gt=1, le=100)] | None = None
    """A retry gets so many times the memory or the time that ran out. A timeout is retried only so."""
    on_lost: OnLost = "fail"
    on_lost_fallback: Literal["", "fail", "requeue"] = ""
    """Set where the user chose no `on_lost`: it is then the queue's default, or else this."""
    launch: Launch = "once"
    container_mounts: Mounts = ()
    """Each is `SOURCE[:TARGET[:ro]]`."""
    container_workdir: Path = ""
    container_env: Names = ()
    """The variables that keep their value where the image sets another."""
    container_steps_only: bool = False
    """Its own command runs on the host, as that of `srun` and `salloc` does."""
    stdin: Path = ""
    stdout: Path = ""
    """A file pattern. Without one the worker keeps the output."""
    stderr: Path = ""
    """Without one it follows `stdout` into its file, or is kept apart by the worker."""
    append: bool = False
    interactive: Literal["", "pipe", "pty"] = ""
    """The command takes its input from a client, as the step `main`."""
    flavor: Literal["", "slurm", "lsf"] = ""
    """Also sets that scheduler's variables in the job's environment."""
    submit_host: Name = ""
    mail_user: Name = ""
    mail_type: Name = ""
    unmet_is_cancel: bool = False
    """Where a dependency can never be met, those that wait for this job take that for a person's cancel."""
    as_given: Annotated[tuple[Path, ...], Meta(max_length=64)] = ()
    """The Slurm options that a job's variables and listings repeat, as `NAME=VALUE`. They decide nothing."""


def needs_of(spec: Needs) -> Needs:
    return msgspec.convert(spec, Needs, from_attributes=True) if type(spec) is not Needs else spec


class GpuUse(Record, frozen=True):
    index: int
    percent: int
    mem_mb: int
    exclusive: bool = False
    """No other job may use the GPU: a whole GPU, or a share under `mutex`."""


class Share(Record, frozen=True):
    """One host's part of an allocation. Amounts are totals for that host."""

    host: str
    tasks: int
    cpus: int
    mem_mb: int = 0
    gpus: tuple[GpuUse, ...] = ()
    """In task order, where GPUs were asked for by task."""
    cores: tuple[int, ...] = ()
    """Bound cores in task order; empty where the job asked for no affinity."""
    amounts: dict[str, float] = {}
    """Counted resources, gauge reservations and plugin costs."""
    assured_mb: int = 0
    """Where the job names no memory: its CPUs' part of the host's. It may borrow more, and is ended to give that back.

    It goes with the CPUs. What a suspended job has in use is looked after by its keeper.
    """


class Allocation(Record, frozen=True):
    shares: tuple[Share, ...]
    """The first is the host that runs the command."""
    shared: dict[str, float] = {}
    """Cluster-wide resources."""


Outcome = Literal["exited", "timeout", "memory", "launch_failed", "host_failed", "stopped", "fenced", "lost"]
"""How a host's part of an attempt ended.

`launch_failed` is the job's fault (no such command); `host_failed` is the host's, before the command ever started
(a prolog, no descriptors), and requeues the job; `stopped` follows a stop order; `fenced` follows the end of a lease.
"""

Fault = Literal["", "prolog", "account", "shortage"]
"""The prolog failed; the user could not be looked up; the host was out of descriptors, processes, memory or space."""


MAX_STEP_RECORDS = 200
StepOutcome = Literal["running", "done", "failed", "cancelled", "timeout", "memory"]
"""`cancelled` is any end by a signal."""
_Tally = Annotated[int, Meta(ge=0, le=2**62)]
_Seconds = Annotated[float, Meta(ge=0, le=1e18)]


class StepUsage(Record, frozen=True):
    """What a step's tasks have used, each with its descendants."""

    cpu_seconds: _Seconds = 0.0
    least_cpu_seconds: _Seconds = 0.0
    least_cpu_rank: _Tally = 0
    least_cpu_host: Name = ""
    peak_kb: _Tally = 0
    """The largest resident set of any task, in KiB."""
    peak_rank: _Tally = 0
    peak_host: Name = ""
    summed_peaks_kb: _Tally = 0
    read_bytes: _Tally = 0
    written_bytes: _Tally = 0
    most_read_bytes: _Tally = 0
    most_written_bytes: _Tally = 0
    gpu_percent: Annotated[float, Meta(ge=0, le=100)] | None = None
    gpu_mem_mb: _Tally = 0
    """With `gpu_percent`, as in `Exit`."""


class StepRecord(Record, frozen=True, kw_only=True):
    """One `srun` within an attempt. Amounts are totals, and times are seconds since the attempt began."""

    number: int
    name: str = ""
    state: StepOutcome = "running"
    started: float = 0.0
    ended: float | None = None
    time_limit: float | None = None
    hosts: str = ""
    """In Slurm's short form, cut off where that is long."""
    host_count: int = 1
    tasks: int = 1
    cpus: int = 1
    mem_mb: int = 0
    gpus: int = 0
    exit_code: int = 0
    signal: int = 0
    used: StepUsage | None = None


class StepHistory(Record, frozen=True):
    """All but `records` covers every step of the attempt."""

    count: int = 0
    exit_code: int = 0
    signal: int = 0
    """With `exit_code`, the worst of any step: Slurm's `DerivedExitCode`."""
    cpu_seconds: float = 0.0
    records: tuple[StepRecord, ...] = ()
    """Once the attempt has ended, at most `MAX_STEP_RECORDS`. The next attempt that has steps drops them."""


class Exit(Record, frozen=True):
    """A worker's word that its part of an attempt is over and its processes are gone."""

    job: int
    attempt: int
    host: str
    outcome: Outcome
    exit_code: int | None = None
    """As a shell reports it: 128 + N after signal N. None where no process's status is known."""
    signal: int | None = None
    reason: str = ""
    ran_for: float | None = None
    """By the worker's monotonic clock, so that a late report or a wrong clock does not stretch the job."""
    peak_mem_mb: int = 0
    cpu_seconds: float = 0.0
    passing: bool = False
    """With `host_failed`: the worker takes no work until the trouble has passed, so it needs no drain."""
    fault: Fault = ""
    """With `host_failed`: what went wrong, where the job or its user may be the cause as well as the host."""
    read_mb: int = 0
    written_mb: int = 0
    """From and to the host's disks, in MB of a million bytes."""
    gpu_percent: float | None = None
    """How much of the time its GPUs were busy, on average. None where the driver did not say."""
    gpu_mem_mb: int = 0
    """The most that it had on any one GPU."""
    steps: StepHistory | None = None
    """From the attempt's first host."""


class Stop(Record, frozen=True):
    """An order to end a live attempt, and what becomes of the job when its hosts have obeyed."""

    then: Literal["cancel", "requeue", "preempt", "finish", "lost"]
    """`finish` stops the other hosts once the outcome is settled by one of them."""
    reason: str = ""
    grace: float = 10.0
    """From the first signal to KILL."""
    signal: str = "TERM"
    as_done: bool = False
    """With `cancel`: the job is recorded as done."""
    hold: bool = False
    """With `requeue`: the job is then held."""
    final: bool = False
    """With `preempt`: the job is then cancelled."""


class Signal(Record, frozen=True):
    number: int
    """Counts up within the attempt, so that a worker delivers each once."""
    name: str
    to: Literal["all", "main", "steps"] = "all"


Suspension = Literal["", "user", "preempted", "resuming"]
"""`preempted` and `resuming` jobs run again when the scheduler finds their CPUs free."""


class Warned(Record, frozen=True):
    """A running attempt has had its warning, and keeps its CPUs until the scheduler suspends it."""

    by: int
    until: float


class Attempt(Record, frozen=True):
    number: int
    started: float
    allocation: Allocation
    journals: tuple[str, ...] = ()
    """For each share, the worker journal that alone may start it."""
    lease: float | None = None
    exits: tuple[Exit, ...] = ()
    stop: Stop | None = None
    suspension: Suspension = ""
    suspended_at: float | None = None
    suspended_for: float = 0.0
    signals: tuple[Signal, ...] = ()
    """The last few."""
    ended: float | None = None
    warned: Warned | None = None
    unconfirmed: tuple[str, ...] = ()
    """For an attempt that was found on a worker after a recovery: its hosts that have yet to say that they have it."""
    inherited: bool = False
    """It began before a recovery, so the lost entries may have given the job a later one."""
    held: bool = False
    """A person held the job before its worker had told of this attempt, so a further one waits for a release."""
    reminded: int = 0
    """The highest percentage of its time limit that mail has told of."""


class Note(Record, frozen=True):
    """A line of a job's event log that its attempts do not tell."""

    time: float
    text: str


class Bitmap(Record, frozen=True):
    """Ids that would take many ranges. See `hasched.model.idsets`."""

    count: int
    pages: dict[int, str]
    """In order. Each is a hexadecimal number with a bit for each id, and none is 0."""


IdSet = Ranges | Bitmap


class Awaited(Record, frozen=True):
    """A dependency element by element, with the ids of the elements that still wait on it."""

    dependency: Dependency
    ids: IdSet


Bins = dict[int, tuple[int, int]]
"""By the lowest amount of each bin: how many fell into it, and the highest of them."""


class Cause(Record, frozen=True):
    count: int
    examples: tuple[int, ...] = ()


class Tally(Record, frozen=True):
    """Of the last attempts of an array's elements that have ended. See `hasched.state.tallies`."""

    causes: dict[str, Cause] = {}
    run_ms: Bins = {}
    """Of those that ended done."""
    peak_mb: Bins = {}
    starved_mb: Bins = {}
    """What those that were killed for memory had. Like the peak, it is of one host."""
    cut_off_ms: Bins = {}
    """How long those that timed out ran."""
    tasks: int = 0
    """The fewest that shared such a host's memory."""


class Array(Record, frozen=True):
    """The elements of an array take the ids that follow its own, in index order.

    An element gets a `Job` of its own when it starts or is changed alone. Until then it is in one of these sets.
    """

    size: int
    throttle: int = 0
    ready: IdSet = ()
    blocked: IdSet = ()
    """Waiting for their own element of another array."""
    cancelled: IdSet = ()
    counts: dict[JobState, int] = {}
    """All its elements by state. The array's own state sums them up: `running` while any is live."""
    held: bool = False
    """The state of the elements in `ready` and `blocked` is `held`, not `pending`."""
    awaits: tuple[Awaited, ...] = ()
    """What `blocked` waits for."""
    cancelled_at: float | None = None
    cancelled_for: str = ""
    exit_code: int | None = None
    """The highest of its elements."""
    mailed: tuple[str, ...] = ()
    """The kinds of mail that an element has caused for all."""
    last_failure: tuple[int, int] | None = None
    """Where it asks for mail: the element and the attempt whose output that shows."""
    tally: Tally | None = None
    """None where it was submitted below level 3."""


class Amendment(Record, frozen=True):
    """The fields of a job that an update sets."""

    spec: JobSpec
    pinned: tuple[str, ...] = ()
    granted: int | None = None
    defaults: tuple[str, ...] = ()
    spec_bytes: int = 0


class Job(Record, frozen=True):
    id: int
    user: str
    spec: JobSpec
    state: JobState
    submitted: float
    env: str = ""
    """The content hash under which the environment is stored."""
    script: str = ""
    """The content hash under which the script is stored."""
    attempts: tuple[Attempt, ...] = ()
    waits_for: tuple[Dependency, ...] = ()
    """The dependencies not yet met. A long list may have more: see `hasched.state.waits`."""
    array: Array | None = None
    parent: int = 0
    index: int | None = None
    line: int = 0
    """The place of an element's line in the one page that its spec names."""
    exit_code: int | None = None
    signal: int | None = None
    reason: str = ""
    ended: float | None = None
    notes: tuple[Note, ...] = ()
    retried: int = 0
    """How many of its `retries` are spent."""
    halted_by: str = ""
    """The admin who held, suspended or cancelled it. Of an array, it covers the elements that have no record."""
    pinned: tuple[str, ...] = ()
    """The fields that an admin has updated."""
    granted: int | None = None
    """The most of its priority that counts against other users' jobs. None where all of it does."""
    defaults: tuple[str, ...] = ()
    """The fields of its spec that its queue filled in."""
    guess: int = 0
    soft_limit: int = 0
    """With `guess`, the seconds that its user's runs suggested at its submission. See `hasched.model.guesses`."""
    spec_bytes: int = 0
    """The memory that its spec takes, where that is more than usual."""
    ended_before: tuple[tuple[Ending, int], ...] = ()
    """How it had ended when it was requeued, for the jobs that waited for it then, whose ids are below the number."""
    requeued: int = 0
    """The `order` of the last requeue that reached it or, of an array, one of its elements."""
    upcoming: Amendment | None = None
    """The changes that came with a requeue, until the live attempt has been stopped."""
    revision: int = 0
    """Counts the changes after which an earlier decision to start it must not stand, though it is pending."""
    attached: bool = False
    """A client shows it, and it is cancelled if that client is gone."""

    @property
    def live_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].ended is None else None
