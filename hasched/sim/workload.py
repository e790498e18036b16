"""A workload: all that happens to a cluster whatever its scheduler decides. Every source is read into one."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

from hasched.model.events import Event, SlimJob
from hasched.model.jobs import Dependency


class Arrival(Struct, frozen=True, gc=False):
    """A job enters. One from a snapshot may be running already."""

    time: float
    job: SlimJob
    run_time: float | None = None
    """In all, from the start of an attempt. Where it is not known the simulation assumes one."""
    element_times: dict[int, float] = {}
    """The run times of an array's elements by id, where they differ."""
    after: tuple[Dependency, ...] = ()
    fails: bool = False
    at_least: float = 0.0
    """How long a job of unknown run time is known to have run."""


class Amendment(Struct, frozen=True, gc=False):
    """A user holds, releases or updates a job. It counts only if the job still waits."""

    time: float
    job: SlimJob


class Cancellation(Struct, frozen=True, gc=False):
    time: float
    job: int


Happening = Event | Arrival | Amendment | Cancellation


@dataclass
class Workload:
    timeline: list[Happening]
    """In order of time, starting with a config."""
    names: dict[int, str] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    """The records of the source that are left out, by cause."""
    warnings: list[str] = field(default_factory=list)
    unix_groups: dict[str, dict[str, bool]] = field(default_factory=dict)
    """For each user, whether they are in each Unix group that the source tells of."""

    def __post_init__(self) -> None:
        self.timeline.sort(key=lambda happening: happening.time)
