"""The replicated cluster config, after parsing: durations in seconds and sizes in MiB.

A list of names may hold names, groups of that kind and shell-style patterns; a leading `~` excludes.
"""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, field

from hasched.model.cluster import Value, Worker
from hasched.model.jobs import Record

Seconds = Annotated[float, Meta(ge=0, extra={"unit": "duration"})]
Mebibytes = Annotated[int, Meta(ge=0, extra={"unit": "size"})]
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
    """Of a bare size in a request."""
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
    max_attempts: Positive = 200
    """No policy gives a job more."""
    retention: Seconds = 90 * 86400.0
    max_history: Positive = 5_000_000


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
    preempt_mode: Literal["requeue", "suspend"] = "requeue"
    preempt_signal: SignalName | None = None
    preempt_grace: Seconds | None = None
    """With neither, `suspend` gives no warning."""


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
    """Who may charge jobs to it; empty means anybody."""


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


class ConfigVersion(Record, frozen=True):
    version: int
    config: Config
    text: str = ""
    """As the operator wrote it, comments included."""
    time: float = 0.0
    user: str = ""
    note: str = ""


def covers(names: tuple[str, ...], groups: dict[str, tuple[str, ...]], name: str) -> bool:
    """Whether a list of names takes in `name`. A list with nothing but exclusions takes in all the rest.

    Parsing refuses groups that contain themselves, which bounds the recursion.
    """

    def hit(word: str) -> bool:
        if word in groups:
            return bool(groups[word]) and covers(groups[word], groups, name)
        return word == name or fnmatchcase(name, word)

    if any(hit(word[1:]) for word in names if word.startswith("~")):
        return False
    wanted = [word for word in names if not word.startswith("~")]
    return not wanted or any(hit(word) for word in wanted)


def host_capacities(worker: Worker, config: Config) -> dict[str, float]:
    """The amounts, besides CPUs, memory and GPUs, that a host can never give out more of."""
    configured = {
        name: resource.total
        for name, resource in config.resources.items()
        if resource.kind == "counted"
        and resource.scope == "host"
        and resource.total is not None
        and covers(resource.hosts, config.groups.hosts, worker.name)
    }
    return configured | worker.facts.resources | worker.derived
