"""The one way into the core, shared by the live driver, the replay of a recording and the simulator."""

from collections.abc import Sequence

from msgspec import Raw

from hasched.core.engine import Core
from hasched.core.plugins import Plugins
from hasched.model.events import (
    Claimed,
    ConfigChanged,
    Event,
    FairUsageChanged,
    JobChanged,
    JobEnded,
    ReservationChanged,
    ReservationRemoved,
    WorkerChanged,
    WorkerRemoved,
)
from hasched.scheduler.protocol import Message


class Checkpoint(Message, frozen=True, tag="checkpoint"):
    time: float
    facts: list[Event]
    """The cluster without its jobs, as events, so that another policy can be tried from here."""
    core: Raw


class Ingest:
    """A core, and the last event about each fact that is not a job."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.config_version = 0
        self.claimed: Claimed | None = None
        self._facts: dict[tuple[str, ...], Event] = {}

    def take(self, events: Sequence[Event]) -> list[str]:
        """Returns a line for each bad event."""
        for event in events:
            if type(event) is not JobChanged and type(event) is not JobEnded:
                self._note(event)
        return self.core.push(events)

    def _note(self, event: Event) -> None:
        match event:
            case ConfigChanged():
                self.config_version = event.version
                self._facts["config",] = event
            case Claimed():
                self.claimed = event
            case WorkerChanged():
                self._facts["worker", event.worker.name] = event
            case WorkerRemoved():
                self._facts.pop(("worker", event.name), None)
            case ReservationChanged():
                self._facts["reservation", event.reservation.name] = event
            case ReservationRemoved():
                self._facts.pop(("reservation", event.name), None)
            case FairUsageChanged():
                self._facts["usage", event.usage.project, event.usage.user] = event

    @property
    def facts(self) -> list[Event]:
        return list(self._facts.values())

    def checkpoint(self, now: float) -> Checkpoint:
        return Checkpoint(now, self.facts, Raw(self.core.save()))

    @classmethod
    def restore(cls, checkpoint: Checkpoint, plugins: Plugins | None, *, tracing: bool = False) -> "Ingest":
        ingest = cls(Core.load(bytes(checkpoint.core), plugins, tracing=tracing))
        for event in checkpoint.facts:
            ingest._note(event)
        return ingest
