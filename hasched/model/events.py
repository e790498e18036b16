"""What flows into the scheduler core. It holds no commands, environments or secrets, so it can be recorded.

Events about replicated facts carry the whole new value. A snapshot is therefore a run of the same events: config,
workers, reservations, fair-share usage, then jobs.
"""

from hasched.model.cluster import FairUsage, Reservation, Value, Worker
from hasched.model.config import Config
from hasched.model.decisions import Dispatch, Preempt, Resume
from hasched.model.jobs import Allocation, JobState, Needs, Ranges, Record, Suspension, Warned


class SlimJob(Record, frozen=True):
    """A job that has not ended, as the core sees it. Queue defaults are already in `needs` and `time_limit`."""

    id: int
    user: str
    queue: str
    submitted: float
    needs: Needs = Needs()
    state: JobState = "pending"
    project: str = ""
    priority: int = 0
    """What counts against other users' jobs: that which an admin or a QoS gave, or less."""
    time_limit: float | None = None
    begin: float | None = None
    waits_for: tuple[int, ...] = ()
    """Some of the jobs that it still depends on."""
    attempt: int = 0
    """The number of the last attempt. A dispatch names the next."""
    allocation: Allocation | None = None
    started: float | None = None
    """Moved later by the time spent suspended, so that the time limit counts from it."""
    stopping: bool = False
    suspension: Suspension = ""
    parent: int = 0
    elements: Ranges | None = None
    """Set on an array, which is only ever pending or held here: the ids that may be dispatched in its name."""
    throttle: int = 0
    warned: Warned | None = None
    estimate: float | None = None
    guess: int = 0
    soft_limit: int = 0
    kind: int = 0
    """A hash of its name and size, by which its user's runs are matched."""
    level: int = 1
    """The lowest level of a worker that obeys all that it asks for."""
    preference: int = 0
    """The priority that its user has added. It orders only that user's jobs."""
    loose_project: bool = False
    """`project` may be made up, and counts only where the config names it."""
    revision: int = 0


class _Event(Record, frozen=True, tag_field="type"):
    time: float


class ConfigChanged(_Event, frozen=True, tag="config"):
    """Covers queues, limits and resource definitions."""

    version: int
    config: Config


class JobChanged(_Event, frozen=True, tag="job"):
    job: SlimJob


class JobEnded(_Event, frozen=True, tag="job_ended"):
    id: int
    state: JobState


class WorkerChanged(_Event, frozen=True, tag="worker"):
    worker: Worker


class WorkerRemoved(_Event, frozen=True, tag="worker_removed"):
    name: str


class ReservationChanged(_Event, frozen=True, tag="reservation"):
    reservation: Reservation


class ReservationRemoved(_Event, frozen=True, tag="reservation_removed"):
    name: str


class FairUsageChanged(_Event, frozen=True, tag="fair_usage"):
    usage: FairUsage


class Claimed(_Event, frozen=True, tag="claimed"):
    """A new fencing token. It voids every decision that is still tentative, and only `owner` may decide under it."""

    claim: int
    owner: str
    refusal: str = ""
    """Why a decision was refused, where that caused the new claim."""


class Declined(_Event, frozen=True, tag="declined"):
    """The log has passed over these decisions, since their jobs had changed. All others stand."""

    decisions: tuple[Dispatch | Preempt | Resume, ...]


class Culprit(Record, frozen=True):
    user: str
    needs: Needs | None
    """None stands for all of the user's jobs."""
    reason: str


class JobsSetAside(_Event, frozen=True, tag="set_aside"):
    """Soft state: the waiting jobs that no round may touch, since one like them has broken a scheduler."""

    culprits: tuple[Culprit, ...]


class WorkerSilence(_Event, frozen=True, tag="silence"):
    """Soft state. A worker counts as reachable until this says otherwise."""

    name: str
    silent: bool
    paused: str = ""
    """With `silent`: it is in reach, and this is its own reason for taking no work."""
    refused: dict[str, str] = {}
    """The users whose jobs it does not start for now, and why."""


class ResourceValues(_Event, frozen=True, tag="values"):
    """Soft state: gauges of a host. `mem` is the MiB available and `ut` the CPU utilisation from 0 to 1."""

    host: str
    values: dict[str, Value]
    full: bool = False


PARKED = "mem.parked"
"""In a `JobUsage`: the MiB of its assured memory that suspension does not free."""


class JobUsage(_Event, frozen=True, tag="job_usage"):
    """Soft state: what a job really uses on one host, such as `mem` in MiB."""

    job: int
    host: str
    values: dict[str, float]


Event = (
    ConfigChanged
    | JobChanged
    | JobEnded
    | WorkerChanged
    | WorkerRemoved
    | ReservationChanged
    | ReservationRemoved
    | FairUsageChanged
    | Claimed
    | Declined
    | JobsSetAside
    | WorkerSilence
    | ResourceValues
    | JobUsage
)
