"""What comes out of the scheduler core: decisions, and its answers to questions."""

from typing import Literal

from msgspec import Struct

from hasched.model.jobs import Allocation, Record

ReasonCode = Literal[
    "held",
    "dependency",
    "begin_time",
    "array_throttle",
    "queue_closed",
    "limit",
    "budget",
    "never_fits",
    "worker_level",
    "resources",
    "fragmented",
    "behind_reservation",
    "reserved_hosts",
    "preempting",
    "not_examined",
    "set_aside",
    "host_starting",
]


class Reason(Record, frozen=True):
    code: ReasonCode
    text: str
    """In plain words, with the numbers."""
    details: dict[str, float | int | str] = {}


class _Decision(Record, frozen=True, tag_field="type"):
    pass


class Dispatch(_Decision, frozen=True, tag="dispatch"):
    job: int
    """For an array, the element's id."""
    attempt: int
    allocation: Allocation
    revision: int = 0
    """Of the job, as the scheduler knew it."""


class Preempt(_Decision, frozen=True, tag="preempt"):
    job: int
    attempt: int
    by: int
    mode: Literal["requeue", "suspend", "warn", "cancel"]
    """`warn` sends the signal, and a `suspend` follows after the grace period. That one uses neither."""
    signal: str = "TERM"
    grace: float = 0.0


class Resume(_Decision, frozen=True, tag="resume"):
    """Gives a suspended job its CPUs back."""

    job: int
    attempt: int


class Capacity(_Decision, frozen=True, tag="capacity"):
    """Replicates what resource plugins say a host holds, so that the state machine can check it without them."""

    host: str
    amounts: dict[str, float]


class Pend(_Decision, frozen=True, tag="pend"):
    """Covers the group of alike jobs that `job` leads, and comes only when the reason changes."""

    job: int
    count: int
    reason: Reason


class Reserve(_Decision, frozen=True, tag="reserve"):
    job: int
    start: float | None
    """None where it waits on jobs without a time limit."""
    hosts: tuple[str, ...]


Binding = Dispatch | Preempt | Resume | Capacity
"""The decisions that go through the log."""
Decision = Binding | Pend | Reserve


class Why(Struct, frozen=True):
    job: int
    reason: Reason | None
    """None where the job is not waiting."""
    position: int | None = None
    """Its place among the pending jobs of its queue, from 1."""
    estimated_start: float | None = None
    order: str = ""
    """What its place rests on, in plain words."""


class LimitUse(Struct, frozen=True):
    """One counter of a limit against its cap."""

    limit: str
    instance: dict[str, str]
    resource: str
    used: float
    cap: float
    percent: float | None = None
