"""The rows that only the state machine has, the list of its tables, and `Changes`.

The replicated state is one `Header` and the tables in `TABLES`, and nothing else: every index can be built again from
them. Rows are frozen, so a reference to one is a snapshot of it.
"""

from dataclasses import dataclass, field
from typing import Any

from hasched.model.cluster import (
    AuditEntry,
    ControllerSet,
    Enrollment,
    FairUsage,
    Member,
    Notice,
    Recovery,
    Reservation,
    Token,
    Worker,
)
from hasched.model.commands import Control, Update
from hasched.model.config import ConfigVersion
from hasched.model.jobs import Job, JobState, Ranges, Record
from hasched.model.letters import Letter
from hasched.model.revocations import AccessDoubt
from hasched.model.schedules import Schedule
from hasched.model.watermarks import Loss, TermStart
from hasched.state.blobs import Blob


class SchedulerClaim(Record, frozen=True):
    number: int = 0
    owner: str = ""
    refusal: str = ""
    """What voided the claim before it, where the owner did not ask for a new one."""


class Retention(Record, frozen=True):
    """What the history keeps. Each replica drops the rest as it writes its snapshot."""

    since: float = 0.0
    most: int | None = None
    set_at: float = 0.0
    """On the log's summed clock."""
    text_bytes: int = 0
    """For the scripts, environments and lines of its jobs."""


class Header(Record, frozen=True):
    epoch: int = 1
    entries: int = 0
    """How many have been applied."""
    time: float = 0.0
    """The wall clock of the last entry's leader. It may step back."""
    clock: float = 0.0
    """Monotonic seconds, summed through the log."""
    steady_time: float = 0.0
    """Follows `time`, but never back and only so fast, so that a leader far in the future purges nothing."""
    retention: Retention = Retention()
    next_id: int = 1
    id_debt: float = 0.0
    """Ids issued ahead of their rate: see `ids.py`."""
    id_takers: tuple[tuple[str, int], ...] = ()
    """While ids are short, how many each user has taken."""
    ids_by_day: tuple[tuple[int, int], ...] = ()
    """The last days of `clock` on which ids were issued, each with how many."""
    config_version: int = 0
    claim: SchedulerClaim = SchedulerClaim()
    sequence: int = 0
    """Of the next batch of decisions under the claim."""
    next_work: int = 1
    next_key_page: int = 1
    next_audit: int = 1
    next_notice: int = 1
    dropped_notices: int = 0
    next_letter: int = 1
    archived: dict[JobState, int] = {}
    """How many jobs and elements have left memory, ever."""
    recalls: int = 0
    """How often some were fetched back: see `recall.py`."""
    level: int = 1
    """The highest that any entry was written at."""
    controllers: ControllerSet | None = None
    """None until the set that the cluster was bootstrapped with is first changed."""
    term_starts: tuple[TermStart, ...] = ()
    generation: int = 0
    """With `term_starts`: see `hasched.model.watermarks`."""
    loss: Loss | None = None
    """Until an operator has accepted it."""
    recovery: Recovery | None = None
    locked: tuple[str, ...] = ()
    """The users who are locked out, sorted."""
    stamp: int = 0
    revoked_at: int = 0
    """The last stamp, and that of the last revocation: see `hasched.model.revocations`."""
    repeated_at: int = 0
    """The stamp of the latest list whose revocations were repeated."""
    access_doubt: AccessDoubt | None = None


class Sweep(Record, frozen=True, tag="sweep"):
    """A command over many jobs, with the ids that it has yet to look at."""

    command: Control | Update
    ids: Ranges
    user: str = ""
    admin: bool = False


class Cascade(Record, frozen=True, tag="cascade"):
    """The jobs from `first` to `last` started or ended. Those that wait for them are told in order of id."""

    first: int
    last: int
    told: int = 0
    """The last waiter of `first` that has been told."""
    user: str = ""
    """Whose waiters are told; without one, everybody's."""


class Follow(Record, frozen=True, tag="follow"):
    """An element of `array` started or ended, or with 0 many were cancelled. Arrays that follow it are told."""

    array: int
    element: int
    told: int = 0
    user: str = ""


Work = Sweep | Cascade | Follow


class KeyPage(Record, frozen=True):
    """Request keys that expire together. `keys.py` describes the lines."""

    opened: float
    lasting: bool = False
    lines: str = ""
    user: str = ""
    """Without one, they are anybody's."""


class Uploaded(Record, frozen=True):
    since: dict[str, float]
    """When each blob came, on the log's summed clock."""


class Span(Record, frozen=True):
    """CPUs and GPUs that were allocated for a time. A suspension takes its CPUs back with a negative span."""

    start: float
    end: float
    user: str
    project: str
    queue: str
    cpus: int
    gpu_percent: int
    """100 for each whole GPU."""


TABLES: dict[str, tuple[type, Any]] = {
    "configs": (int, ConfigVersion),
    "workers": (str, Worker),
    "reservations": (str, Reservation),
    "tokens": (str, Token),
    "enrollments": (str, Enrollment),
    "members": (str, Member),
    "fair_usage": (str, FairUsage),
    "blobs": (str, str),
    "uploads": (str, Uploaded),
    "audit": (int, AuditEntry),
    "notices": (int, Notice),
    "delivered": (str, int),
    "letters": (int, Letter),
    "schedules": (str, Schedule),
    "crontabs": (str, str),
    "work": (int, Work),
    "key_pages": (int, KeyPage),
    "jobs": (int, Job),
}
"""The type of each table's keys and stored rows. `State` and `Changes` have an attribute of each name, which for a
text holds only its `Blob`."""


@dataclass(slots=True)
class Changes:
    """The rows that some entries changed, with their new values. None is a row that was removed."""

    header: Header | None = None
    jobs: dict[int, Job] = field(default_factory=dict)
    before: dict[int, Job] = field(default_factory=dict)
    """What each of `jobs` was, unless it is new."""
    archived: dict[int, Job] = field(default_factory=dict)
    """Jobs that left memory for the history. One may be in `jobs` too."""
    configs: dict[int, ConfigVersion | None] = field(default_factory=dict)
    workers: dict[str, Worker | None] = field(default_factory=dict)
    reservations: dict[str, Reservation | None] = field(default_factory=dict)
    tokens: dict[str, Token | None] = field(default_factory=dict)
    enrollments: dict[str, Enrollment | None] = field(default_factory=dict)
    members: dict[str, Member | None] = field(default_factory=dict)
    fair_usage: dict[str, FairUsage | None] = field(default_factory=dict)
    blobs: dict[str, Blob | None] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    """Of the blobs that were added."""
    uploads: dict[str, Uploaded | None] = field(default_factory=dict)
    audit: dict[int, AuditEntry | None] = field(default_factory=dict)
    notices: dict[int, Notice | None] = field(default_factory=dict)
    delivered: dict[str, int | None] = field(default_factory=dict)
    letters: dict[int, Letter | None] = field(default_factory=dict)
    schedules: dict[str, Schedule | None] = field(default_factory=dict)
    crontabs: dict[str, str | None] = field(default_factory=dict)
    work: dict[int, Work | None] = field(default_factory=dict)
    key_pages: dict[int, KeyPage | None] = field(default_factory=dict)
    claimed: bool = False
    spans: list[Span] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """Tracebacks of what raised and was undone, for the controller's log."""

    def __bool__(self) -> bool:
        return self.header is not None

    def stored_rows(self, table: str) -> dict[Any, Any]:
        """As the snapshot has them."""
        if table == "blobs":
            return {name: blob and self.texts[name] for name, blob in self.blobs.items()}
        rows: dict[Any, Any] = getattr(self, table)
        return rows

    def merge(self, later: "Changes") -> None:
        """Adds what came after, so that this covers both. `later` is left as it is."""
        self.header = later.header or self.header
        self.before.update((id_, job) for id_, job in later.before.items() if id_ not in self.jobs)
        for id_ in self.archived.keys() & later.jobs.keys():
            del self.archived[id_]  # It was recalled.
        for name in (*TABLES, "archived", "texts"):
            if rows := getattr(later, name):
                getattr(self, name).update(rows)
        self.claimed |= later.claimed
        self.spans += later.spans
        self.faults += later.faults
