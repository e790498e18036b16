"""What a replay and a simulation have in common: both move a core forward one step at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from msgspec import Struct

from hasched.core.views import Trace
from hasched.model.config import Config
from hasched.model.decisions import Decision
from hasched.model.events import Event
from hasched.scheduler.ingest import Ingest

Policy = Callable[[Config], Config]
"""Turns each config of the source into the one to try."""


def unchanged(config: Config) -> Config:
    return config


class RunDifference(Struct, frozen=True):
    """The first place in a round where a replay left the recording. None means that the round had no more."""

    time: float
    position: int
    """Among the round's decisions, from 1."""
    recorded: Decision | None
    replayed: Decision | None


class Step(Struct):
    """Events, then perhaps a round, then the events that its decisions caused at once."""

    time: float
    events: Sequence[Event] = ()
    decisions: Sequence[Decision] | None = None
    """None where no round ran."""
    effects: Sequence[Event] = ()
    traces: Sequence[Trace] = ()
    problems: Sequence[str] = ()
    fresh: bool = False
    """The core started over, from a snapshot or a checkpoint. Jobs that `events` do not repeat are gone."""
    difference: RunDifference | None = None


class SimRun(Protocol):
    ingest: Ingest
    start: float
    now: float

    def upcoming(self) -> float | None:
        """The time of the next step, or None at the end."""

    def step(self) -> Step:
        """Only while `upcoming` gives a time."""

    def progress(self) -> float:
        """From 0 to 1."""

    def save(self) -> Any: ...

    def restore(self, saved: Any) -> None:
        """Goes back to what `save` returned, which stays good for another time."""


def steps_of(run: SimRun) -> Iterator[Step]:
    while run.upcoming() is not None:
        yield run.step()
