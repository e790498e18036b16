"""Replicated facts other than jobs and config: workers, reservations, credentials and members."""

from typing import Literal

from hasched.model.jobs import Ranges, Record

Role = Literal["admin", "user", "viewer", "join", "backup"]
Value = float | str | bool

MAX_CONTROLLERS = 9


class Gpu(Record, frozen=True):
    index: int
    model: str = ""
    mem_mb: int = 0
    numa: int = 0
    uuid: str = ""
    links: tuple[int, ...] = ()
    """The quality of the link to each GPU of the host, in index order; higher is better."""


class Facts(Record, frozen=True):
    """What a worker offers, as detected or declared in its settings."""

    cpus: int
    mem_mb: int
    gpus: tuple[Gpu, ...] = ()
    numa: tuple[tuple[int, ...], ...] = ()
    """The cores of each NUMA node, numbered from 0 to `cpus` - 1. Empty means one node."""
    tags: tuple[str, ...] = ()
    attributes: dict[str, Value] = {}
    """Static values, for `select`, `same`, `order` and resource plugins."""
    resources: dict[str, float] = {}
    """Capacities of counted resources, which override the config's."""
    address: str = ""
    """Where tasks on other hosts reach this one."""
    isolation: str = ""
    version: str = ""
    only_user: str = ""
    """Set where the worker can run no other user's jobs."""
    refuses_root: bool = False
    prolog: bool = False
    """It runs a prolog. A leader below level 3 has the other hosts of an attempt wait only for such a host."""
    level: int = 1
    """The lower of its agent's and its keeper's, and never above the cluster's. It gets no job that needs more."""
    unenforced: tuple[str, ...] = ()
    """What the kernel does not enforce here, and why."""
    containers: tuple[str, ...] = ()
    """The runtimes that can run an image here."""


class Worker(Record, frozen=True):
    name: str
    facts: Facts
    journal: str = ""
    boot: str = ""
    state: Literal["up", "lost"] = "up"
    """Silence short of `lost_after` is soft state, and not recorded here."""
    drain: str = ""
    """Why it takes no new work; empty when it does."""
    drained_by: str = ""
    derived: dict[str, float] = {}
    """Capacities that resource plugins worked out."""
    since: float = 0.0
    testimony: Literal["", "awaited", "allowed"] = ""
    """Set from a recovery until it has said what it ran. Nobody waits for one that had been lost before."""


class Recovery(Record, frozen=True):
    """What is left to know of the times that the cluster went on from one controller."""

    term: int
    """Leaders from before the last such time had lower terms."""
    as_of: float
    """The time of the last entry that the survivor had."""
    skipped: Ranges = ()
    """The job ids that may have been issued in lost entries."""
    unheard: tuple[str, ...] = ()
    """The workers that will never say all that they ran."""
    open_until: float = 0.0
    """On the log's summed clock: until when a host with no record may say what it ran."""
    newcomers: tuple[str, ...] = ()
    """The hosts that joined in that time, and so may not."""


class Reservation(Record, frozen=True):
    name: str
    start: float
    end: float
    hosts: tuple[str, ...]
    users: tuple[str, ...] = ()
    """Who may run jobs in it. Nobody, where it is for maintenance."""
    created_by: str = ""


PastRuns = tuple[tuple[int, int], ...]
"""The kind and the seconds of each, newest first. See `hasched.model.guesses`."""


class Spent(Record, frozen=True):
    """What attempts that have ended used in one queue and one period. See `hasched.model.budgets`."""

    since: float
    until: float
    queue: str
    cpu_seconds: float
    gpu_seconds: float


class FairUsage(Record, frozen=True):
    """The weighted, decaying usage of ended attempts, as it stood at `time`."""

    project: str
    user: str
    value: float
    time: float
    runs: PastRuns = ()
    """In the row for no project: the user's last runs, whatever their project."""
    unix_groups: dict[str, bool] | None = None
    """In that row too: whether the user is in each Unix group that is named and could be looked up."""
    spent: tuple[Spent, ...] = ()


class Token(Record, frozen=True):
    id: str
    hash: str
    user: str
    role: Role
    created: float = 0.0
    expires: float | None = None
    note: str = ""
    vouch: bool = False
    """Hosts that join with this token may vouch for their users."""
    parent: str = ""
    """The id of the token that it was made with, and is revoked with."""
    host: str = ""
    """The host that vouched for its maker. It is revoked with that host."""
    stamp: int = 0
    """See `hasched.model.revocations`."""


class PoolHost(Record, frozen=True):
    """A host that a pool has started, or is about to. See `hasched.state.hostpools`."""

    token: str
    """The id of its join token."""
    promised: Facts
    """What its pool said then that it would offer."""
    started: float
    """On the log's summed clock."""
    join_timeout: float
    stop: tuple[str, ...]
    stop_timeout: float
    state: Literal["starting", "up", "stopping"] = "starting"


class Enrollment(Record, frozen=True):
    """A host's standing. A host with a valid certificate and no enrollment is a plain worker."""

    name: str
    key: str = ""
    """The SHA-256 of the only public key accepted under this name; empty accepts any that the CA signed."""
    vouch: bool = False
    revoked: bool = False
    stamp: int = 0
    """Of its last change, if the name has ever been revoked."""
    pooled: PoolHost | None = None


class Member(Record, frozen=True):
    """A controller, as the leader last saw it."""

    name: str
    url: str = ""
    raft: str = ""
    link: str = ""
    version: str = ""
    level: int = 1
    """The highest level that it supports."""


class ControllerRecord(Record, frozen=True):
    """A controller's place in the set, with the addresses that it had when it got it."""

    name: str
    url: str
    raft: str
    link: str
    added: int = 0
    """The version of the set that added it. This tells it from any earlier controller of the same name."""
    voter: bool = True
    token: str = ""
    """The id of the token that its host joins with, until it votes."""
    key: str = ""
    """The SHA-256 of the public key of the one host that has done so."""


class ControllerSet(Record, frozen=True):
    version: int
    """0 for the set that the cluster was bootstrapped with, which only the settings hold."""
    members: tuple[ControllerRecord, ...]

    def get(self, name: str) -> ControllerRecord | None:
        return next((each for each in self.members if each.name == name), None)


class AuditEntry(Record, frozen=True):
    id: int
    time: float
    user: str
    action: str
    detail: str = ""


class Notice(Record, frozen=True):
    """Something that the configured receivers are told, at least once."""

    id: int
    time: float
    kind: Literal["job_ended", "job_failed", "host_drained"]
    data: dict[str, Value | int | None] = {}
    epoch: int = 1
    """With `id` it names the event for good, since ids are issued again after a restore."""
