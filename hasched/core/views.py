"""What the core hands to its driver: a round's outcome, the traces of its dispatches, and read-only views.

All of it is plain data that msgspec can encode.
"""

from msgspec import Struct

from hasched.model.cluster import Value
from hasched.model.decisions import Decision
from hasched.model.events import SlimJob


class Check(Struct, frozen=True):
    """A check that a dispatch passed: `used` + `asked` is within `cap`."""

    kind: str
    """`limit`, `shared` or `host`."""
    subject: str
    """The limit with its instance, the host, or `cluster`."""
    resource: str
    asked: float
    used: float
    cap: float


class Candidate(Struct, frozen=True):
    host: str
    tasks: int
    """How many of the job's tasks it had room for."""
    scores: dict[str, float]
    """By policy key, in the chain's order. Lower is better."""


class Trace(Struct, frozen=True):
    """Why a dispatch went where it did."""

    job: int
    time: float
    checks: tuple[Check, ...]
    turned_away: dict[str, int]
    """How many hosts each check ruled out."""
    eligible: int
    """How many hosts had room."""
    candidates: tuple[Candidate, ...]
    """The best few of them, the winner first."""
    chosen_by: str
    """The key that put the winner ahead of the runner-up; `name` for a tie, `only candidate` without a runner-up."""
    backfilled: int = 0
    """The job whose reservation it started ahead of."""
    alternative: int = 0
    """Which alternative of the request was used, from 0."""


class Round(Struct, frozen=True):
    decisions: tuple[Decision, ...]
    next_due: float | None
    """When to run again even without an event: `now` where the round was cut short, None where nothing is timed."""
    traces: tuple[Trace, ...] = ()
    """One for each dispatch, while tracing is on."""
    problems: tuple[str, ...] = ()
    """Plugins that raised, by name."""


class Summary(Struct, frozen=True):
    config_version: int
    picker: str
    backfill: str
    hosts: int
    pending: int
    """Array elements included, as in the other counts."""
    held: int
    running: int
    suspended: int
    tentative: int
    """Dispatches that the log has not confirmed; they count as running."""
    groups: int
    """Of alike pending jobs."""
    cpus: int
    cpus_used: int
    gpus: int
    gpus_used: float


class QueueView(Struct, frozen=True):
    name: str
    priority: int
    open: bool
    pending: int
    held: int
    running: int
    suspended: int
    cpus_used: int


class HostGpu(Struct, frozen=True):
    index: int
    model: str
    percent_used: int
    mem_mb: int
    mem_used_mb: int
    exclusive: bool


class HostView(Struct, frozen=True):
    name: str
    state: str
    """`up`, `drained`, `silent` or `lost`."""
    cpus: int
    cpus_used: int
    mem_mb: int
    mem_used_mb: int
    """Each job counts at the larger of what it reserved or is assured, and what it uses."""
    gpus: tuple[HostGpu, ...]
    amounts: dict[str, tuple[float, float]]
    """Used and capacity, for counted and plugin resources."""
    values: dict[str, Value]
    """Attributes and gauges."""
    tags: tuple[str, ...]
    jobs: tuple[int, ...]


class ResourceView(Struct, frozen=True):
    name: str
    kind: str
    scope: str
    used: float
    total: float


class JobView(Struct, frozen=True):
    job: SlimJob
    """As the core holds it, a tentative dispatch included."""
    tentative: bool
    min_tasks: int
    max_tasks: int
    fingerprint: str
    """Equal for alike jobs, in any process."""
