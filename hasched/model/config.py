"""The replicated cluster config, after parsing: durations in seconds and sizes in MiB.

`hasched.model.lists` says what a list of names means.
"""

from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from hasched.model.cluster import Value
from hasched.model.jobs import OnLost, Record
from hasched.model.lists import covers as covers

Seconds = Annotated[float, Meta(ge=0, extra={"unit": "duration"})]
Mebibytes = Annotated[int, Meta(ge=0, extra={"unit": "size"})]
SomeMebibytes = Annotated[int, Meta(ge=1, le=2**40, extra={"unit": "size"})]
Quantity = Annotated[float, Meta(ge=0, le=1e12)]
SignalName = Annotated[str, Meta(extra={"unit": "signal"})]
Positive = Annotated[int, Meta(ge=1)]
Dimension = Literal["user", "queue", "project", "host"]


class Section(Record, frozen=True, forbid_unknown_fields=True):
    pass


class Scheduler(Section, frozen=True):
    picker: str = "fcfs"
    backfill: Literal["none", "easy", "sjbf"] = "easy"
    backfill_depth: Positive = 1000
    """How many jobs behind the reservation one round tries."""
    host_policy: str = "binpack"
    gpu_policy: str = "numa,spread"
    size_unit: Literal["KB", "MB", "GB", "TB"] = "MB"
    """Of a bare size in a request or a memory limit."""
    mem_per: Literal["host", "task"] = "host"
    """What `rusage[mem]` and a memory limit count for, where they do not say."""
    half_life: Seconds = 7 * 86400.0
    weights: dict[str, float] = field(default_factory=lambda: {"cpus": 1.0, "gpus": 8.0})
    """Fair-share usage for one second of a CPU (`cpus`), a GPU (`gpus`) or a GiB (`mem`)."""
    options: dict[str, Value] = {}
    """For a plugin picker."""


class Cluster(Section, frozen=True):
    name: str = "hasched"
    silent_after: Seconds = 5.0
    lost_after: Seconds = 300.0
    lease: Seconds = 120.0
    kill_grace: Seconds = 10.0
    max_pending: Positive = 2_000_000
    """Separate waiting jobs; an array counts as one."""
    spec_space: Annotated[int, Meta(ge=1, extra={"unit": "size"})] = 256
    """Memory for what waiting and running jobs take beyond the usual: long commands, lists and dependencies."""
    script_space: Annotated[int, Meta(ge=1, extra={"unit": "size"})] = 8192
    """Disk for their scripts and environments."""
    max_attempts: Positive = 200
    """No policy gives a job more."""
    retention: Seconds = 90 * 86400.0
    max_history: Positive = 5_000_000
    max_array: Positive | None = None
    """Elements of one array, in any queue."""


class Queue(Section, frozen=True):
    default: bool = False
    description: str = ""
    priority: int = 0
    open: bool = True
    """A closed queue takes jobs and starts none."""
    users: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    default_time: Seconds | None = None
    max_time: Seconds | None = None
    min_tasks: Positive = 1
    max_tasks: Positive | None = None
    default_mem: Mebibytes | None = None
    """For each task."""
    cpus_per_gpu: Positive | None = None
    request: str = ""
    host_policy: str = ""
    gpu_policy: str = ""
    preempts: tuple[str, ...] = ()
    """The queues, of lower priority, whose jobs this one may preempt."""
    preempt_mode: Literal["requeue", "suspend", "cancel"] = "requeue"
    preempt_signal: SignalName | None = None
    preempt_grace: Seconds | None = None
    """With neither, `suspend` gives no warning."""
    projects: tuple[str, ...] = ()
    max_hosts: Positive | None = None
    max_array: Positive | None = None
    default_on_lost: OnLost | None = None
    default_mem_per_cpu: SomeMebibytes | None = None
    default_mem_per_gpu: SomeMebibytes | None = None
    default_mem_per_host: SomeMebibytes | None = None
    max_mem_per_cpu: SomeMebibytes | None = None
    max_mem_per_gpu: SomeMebibytes | None = None
    max_mem_per_host: SomeMebibytes | None = None


class HostTraits(Section, frozen=True):
    """What the hosts of a list offer beyond what their own settings say."""

    tags: tuple[str, ...] = ()
    attributes: dict[str, Value] = {}
    resources: dict[str, Quantity] = {}


class Groups(Section, frozen=True):
    users: dict[str, tuple[str, ...]] = {}
    projects: dict[str, tuple[str, ...]] = {}
    queues: dict[str, tuple[str, ...]] = {}
    hosts: dict[str, tuple[str, ...]] = {}


class User(Section, frozen=True):
    shares: Positive = 1
    project: str = ""
    """For jobs that name none."""


class Project(Section, frozen=True):
    shares: Positive = 1
    users: tuple[str, ...] = ()
    """Who may charge jobs to it. Empty means those who may use its parent, or anybody."""
    parent: str = ""


class Cap(Record, frozen=True):
    value: float
    percent: bool = False


class Limit(Section, frozen=True):
    """In the file, caps are plain keys of the limit's table: `cpus = 64`, `mem = "50%"`, `matlab = 2`."""

    caps: dict[str, Cap]
    per: tuple[Dimension, ...] = ()
    users: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()
    projects: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()


class UsageBudget(Section, frozen=True):
    cpu_hours: Quantity | None = None
    gpu_hours: Quantity | None = None
    period: str = "month"
    start: str = ""
    """With `period`: see `hasched.model.periods`."""
    per: tuple[Literal["user", "queue", "project"], ...] = ()
    users: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()
    projects: tuple[str, ...] = ()


class SubmitRuleSettings(Section, frozen=True):
    timeout: Seconds = 2.0
    """For each job."""
    options: dict[str, object] = {}


class Resource(Section, frozen=True):
    kind: str = "counted"
    """`static`, `gauge`, `counted`, or a plugin's name."""
    scope: Literal["host", "shared"] = "host"
    total: Annotated[float, Meta(ge=0)] | None = None
    """For the cluster, or for each of `hosts` that declares no capacity of its own."""
    hosts: tuple[str, ...] = ()
    description: str = ""
    options: dict[str, object] = {}
    """For a plugin."""


class Qos(Section, frozen=True):
    """What `--qos NAME` stands for."""

    queue: str = ""
    priority: int = 0
    users: tuple[str, ...] = ()
    """Who may name it; empty means anybody who may use its queue."""


class Receiver(Section, frozen=True):
    command: tuple[str, ...] = ()
    url: str = ""
    events: tuple[Literal["job_ended", "job_failed", "host_drained"], ...] = ("job_ended", "job_failed", "host_drained")
    timeout: Seconds = 10.0


class Mail(Section, frozen=True):
    server: str = ""
    """Of SMTP. Without one no mail is sent."""
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    security: Literal["auto", "starttls", "tls", "none"] = "auto"
    ca: str = ""
    user: str = ""
    password: str = ""
    password_file: str = ""
    sender: str = ""
    domain: str = ""
    """For addresses that have none."""
    only_domains: tuple[str, ...] = ()
    max_per_hour: Positive = 500
    """Of each user."""
    output_lines: Annotated[int, Meta(ge=0, le=1000)] = 40
    timeout: Seconds = 60.0


class HostPool(Section, frozen=True):
    """A kind of host, and how to get one. See `hasched.model.hostpools`."""

    cpus: Annotated[int, Meta(ge=1, le=1_000_000)]
    max: Annotated[int, Meta(ge=0)]
    mem: SomeMebibytes | None = None
    gpus: Annotated[int, Meta(ge=0, le=64)] = 0
    gpu_model: str = ""
    gpu_mem: Mebibytes = 0
    tags: tuple[str, ...] = ()
    containers: tuple[Literal["apptainer", "podman"], ...] = ()
    start: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    idle_after: Seconds = 600.0
    join_timeout: Seconds = 600.0
    stop_timeout: Seconds = 120.0


class Config(Section, frozen=True):
    cluster: Cluster = Cluster()
    scheduler: Scheduler = Scheduler()
    queues: dict[str, Queue] = field(default_factory=lambda: {"normal": Queue(default=True)})
    groups: Groups = Groups()
    users: dict[str, User] = {}
    projects: dict[str, Project] = {}
    limits: dict[str, Limit] = {}
    resources: dict[str, Resource] = {}
    qos: dict[str, Qos] = {}
    notify: dict[str, Receiver] = {}
    mail: Mail = Mail()
    pools: dict[str, HostPool] = {}
    hosts: dict[str, HostTraits] = {}
    """By a list of hosts, as it was written."""
    budgets: dict[str, UsageBudget] = {}
    submit_rules: dict[str, SubmitRuleSettings] = {}
    """By the plugin's name, in the order in which they run."""


def without_secrets(config: Config) -> Config:
    """Receivers' addresses and commands and pools' commands may hold some, and the mail server's login is one."""
    pools = {name: replace(pool, start=(), stop=()) for name, pool in config.pools.items()}
    return replace(config, pools=pools, notify={}, mail=Mail())


class ConfigVersion(Record, frozen=True):
    version: int
    config: Config
    text: str = ""
    """As the operator wrote it, comments included."""
    time: float = 0.0
    user: str = ""
    note: str = ""
