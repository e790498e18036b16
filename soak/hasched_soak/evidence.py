"""What a run leaves for the checker: plain records, with no I/O, shared by every suite.

All times are seconds on the observer's one monotonic clock, which no fault touches. Marks come from the jobs, calls
from the clients, and faults from whoever injects them. Only `Final` and `ReplicaDigest` are the product's word about
itself, and the checker holds them against the rest.
"""

from typing import Literal

from msgspec import Struct

from hasched.model.jobs import JobState, OnLost, Outcome

Promise = Literal["P1", "P2", "P3", "P4", "P5", "P6", "P7", "P8", "P9", "P10", "run"]

PROMISES: dict[Promise, str] = {
    "P1": "An acknowledged write survives",
    "P2": "A retried request takes effect once, and no id is issued twice",
    "P3": "An attempt starts at most once, and only where one was asked for",
    "P4": "Running jobs outlive restarts, and their true exit codes arrive",
    "P5": "Nothing is handed out beyond its capacity",
    "P6": "Replicas at one log index hold one state",
    "P7": "A successful read is never stale",
    "P8": "Once faults stop, every runnable job runs",
    "P9": "A recording replays to the same decisions",
    "P10": "No user can stall the cluster",
    "run": "The run had enough load and faults, and no daemon failed by itself",
}


class Violation(Struct, frozen=True):
    promise: Promise
    rule: str
    """A stable name for the kind of violation."""
    detail: str
    time: float | None = None


class Site(Struct, frozen=True, kw_only=True):
    """The cluster under test, as the harness set it up."""

    controllers: tuple[str, ...] = ("c1", "c2", "c3")
    workers: tuple[str, ...] = ("w1", "w2", "w3")
    cpus: int = 8
    """On each worker, as are `gpus`."""
    gpus: int = 4
    mem_mb: int = 0
    """Set where every worker offers this much, and assures it by CPU. Only then does the load name memory."""
    licences: int = 3
    """The total of the shared resource `licence`."""
    user_cpus: int = 10
    """The cap on the CPUs of the user `capped`, until a client changes it."""
    budgeted: bool = False
    """The config has a budget that no load can spend, so that replicas must agree on what was used of it."""
    pool: str = ""
    """Where the config has a host pool, the program that starts and stops its hosts."""
    silent_after: float = 3.0
    lost_after: float = 15.0
    lease: float = 10.0
    kill_grace: float = 2.0
    gone_after: float = 42.0
    """The silence of its client after which an attached job is cancelled."""
    slack: float = 5.0
    """How long the effects of a fault may outlast it: an election, a reconnect, the start of a process."""
    blur: float = 5.0
    """How much longer a task that is killed may have lived than its marks show."""


class Plan(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A job that a client means to submit. Each of its tasks writes marks, runs for `seconds` and exits."""

    name: str
    """Unique in the run."""
    seconds: float = 0.0
    code: int = 0
    fails: int = 0
    """So many first attempts exit with 1 instead of `code`."""
    user: str = "plain"
    queue: str = "normal"
    tasks: int = 1
    hosts: int | None = None
    only_hosts: tuple[str, ...] = ()
    cpus: int = 1
    """For each task, as are `gpus` and `mem_mb`."""
    mem_mb: int = 0
    gpus: int = 0
    gpu_percent: int | None = None
    licences: int = 0
    """Only for a job of one task."""
    array: int = 0
    throttle: int = 0
    on_lost: OnLost = "fail"
    retries: int = 0
    time_limit: float | None = None
    after: int | None = None
    """The id of a job that must end first."""
    or_after: int | None = None
    """Another, whose end will do as well."""
    hold: bool = False
    mail_type: str = ""
    forks: bool = False
    """It leaves a detached descendant, which writes marks too."""
    steps: bool = False
    """Its one task also runs a numbered step, and writes a mark with that step's exit code."""
    container: str = ""
    attached: bool = False
    """It is held, and clients say for a while that they are there."""
    runnable: bool = True
    """False for a job that is meant to wait for ever."""

    @property
    def awaited(self) -> list[int]:
        return [job for job in (self.after, self.or_after) if job]

    def exit_code(self, attempt: int) -> int:
        return 1 if attempt <= self.fails else self.code


MarkKind = Literal["start", "alive", "signal", "step", "end"]
STEP_CODE = 7
"""Of a step that a keeper has numbered. Under an older one it is another."""
MOST_STEPS = 2
SIGNAL = "URG"
"""The one that clients send, and for which a task writes a mark. It is harmless before the handler is set."""


class Mark(Struct, frozen=True, array_like=True):
    """A line written by a task. Marks are kept in the order of writing, which settles ties in time.

    A task that is killed writes no end, so it is only known to have lived until its last mark. One that is
    suspended writes nothing.
    """

    kind: MarkKind
    time: float
    name: str
    job: int
    attempt: int
    host: str
    rank: int = 0
    index: int | None = None
    """In an array."""
    gpus: tuple[int, ...] = ()
    code: int | None = None
    """With `end` and `step`."""


Op = Literal[
    "submit",
    "cancel",
    "hold",
    "release",
    "requeue",
    "suspend",
    "resume",
    "signal",
    "attend",
    "configure",
    "write",
    "read",
    "list",
]
CallOutcome = Literal["acknowledged", "refused", "unknown"]


class Step(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One request, the same on each try.

    `write` sets the priority of a held job, which serves as a register that only grows. `read` asks for a job by its
    id, and `list` looks for it in a listing by name.
    """

    op: Op
    key: str = ""
    plans: tuple[Plan, ...] = ()
    job: int = 0
    name: str = ""
    value: int = 0
    """The priority for `write`; the cap on the user `capped` for `configure`."""


class Seen(Struct, frozen=True):
    state: JobState
    attempt: int
    priority: int


class Reply(Struct, frozen=True, omit_defaults=True):
    outcome: CallOutcome
    """`refused` is the cluster's word that nothing changed, or a request that was never sent."""
    status: int = 0
    """The HTTP status; 0 without an answer."""
    ids: tuple[int, ...] = ()
    """The jobs made or acted on."""
    seen: Seen | None = None
    """An acknowledged read without it says that there is no such job."""
    version: int = 0
    """Of the config, after `configure`."""
    error: str = ""

    @property
    def settled(self) -> bool:
        """Trying again would change nothing."""
        return self.outcome == "acknowledged" or (400 <= self.status < 500 and self.status not in (408, 429))


class Call(Struct, frozen=True):
    """One try of a step."""

    client: str
    controller: str
    begun: float
    ended: float
    step: Step
    reply: Reply

    @property
    def acknowledged(self) -> bool:
        return self.reply.outcome == "acknowledged"


class Fault(Struct, kw_only=True, omit_defaults=True):
    """Something done to the cluster, with the harm that the promises allow it to do."""

    kind: str
    target: str
    start: float
    end: float
    control: bool = False
    """It may leave the cluster without a leader, so that leases run out."""
    cuts: tuple[str, ...] = ()
    """Workers that the leader may not hear meanwhile. They are lost only if that lasts `lost_after`."""
    destroys: tuple[str, ...] = ()
    """Workers whose attempts may be lost at once: a dead keeper, a reboot, a lost journal."""
    unfences: tuple[str, ...] = ()
    """Workers whose jobs run on while their keeper does not, which `fence` does not cover."""


class FinalAttempt(Struct, frozen=True):
    number: int
    outcomes: dict[str, Outcome]
    """By host."""
    hosts: tuple[str, ...]
    stop_reason: str = ""


class Final(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A job or an array element in the listing after the drain."""

    id: int
    name: str
    state: JobState
    exit_code: int | None = None
    reason: str = ""
    priority: int = 0
    parent: int | None = None
    index: int | None = None
    is_array: bool = False
    step_count: int = 0
    derived_exit_code: int = 0
    attempt: int = 0
    attempts: tuple[FinalAttempt, ...] = ()
    """May be left out where `attempt` is at most 1 and the job is not lost."""


class ReplicaDigest(Struct, frozen=True):
    controller: str
    applied: int
    digest: str


class LeaderSighting(Struct, frozen=True):
    """From `time` on. It is the product's word, so a check may only use it to refuse an excuse."""

    time: float
    leader: str | None
    term: int = 0


class Probe(Struct, frozen=True):
    """A light user's `true` job, from its submit to the news of its end."""

    begun: float
    ended: float
    slowdown: float
    """The time that the daemons ran or waited for a core meanwhile, over the time that they ran."""
    problem: str = ""


class Flood(Struct, frozen=True):
    """One deed of the heavy user."""

    name: str
    start: float
    end: float
    terms: tuple[int, int]
    """Raft's, before and after."""
    peak_mb: int
    """The most memory that a controller or a scheduler has had so far."""
    probes: tuple[Probe, ...] = ()
    refusal: str = ""
    """Of a request that should have been accepted."""
    slowdown: float = 1.0
    """As for a probe, over its whole time."""


class HostEvent(Struct, frozen=True):
    """What the provider of a pool's hosts has done, by its own books."""

    kind: Literal["start", "stop"]
    host: str


SCHEDULE_PERIOD = 3
"""Seconds between the due times of the load's schedules."""


class ScheduledJob(Struct, frozen=True):
    """A job that a schedule gave. Its times are by the leaders' wall clocks."""

    id: int
    overlap: bool
    due: float
    submitted: float


class Demands(Struct, frozen=True, kw_only=True):
    """A run with less than this has shown nothing, and fails."""

    faults: int = 0
    jobs: int = 1
    """That wrote an end."""
    reads: int = 0


class Evidence(Struct, kw_only=True):
    site: Site = Site()
    demands: Demands = Demands()
    start: float = 0.0
    end: float = 0.0
    marks: list[Mark] = []
    calls: list[Call] = []
    faults: list[Fault] = []
    floods: list[Flood] = []
    users_shut_out: int = 0
    host_events: list[HostEvent] = []
    """In order, up to when the pool should have no host left."""
    scheduled: list[ScheduledJob] = []
    leaders: list[LeaderSighting] = []
    digests: list[ReplicaDigest] = []
    finals: list[Final] = []
    """Every job of the run, every array, and every element that has a record."""
    listed: float | None = None
    """When `finals` was complete, if the run got so far. A task that writes a mark later has outlived its job."""
    config_version: int = 0
    """At that time."""
    findings: list[Violation] = []
    """What the suite saw for itself: a crash, a stray process, a recording that does not verify."""


def leaders_clock_jumped(evidence: Evidence) -> bool:
    """Whether it may have: any controller may have led."""
    skewed = (fault.target.split()[0] for fault in evidence.faults if fault.kind == "skew")
    return any(node not in evidence.site.workers for node in skewed)
