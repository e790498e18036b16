"""The core's public face."""

from collections.abc import Iterable

from hasched.core.plugins import Plugins
from hasched.core.views import HostView, JobView, QueueView, ResourceView, Round, Summary
from hasched.model.config import Config
from hasched.model.decisions import LimitUse, Why
from hasched.model.events import Event


class Busy(RuntimeError):
    """A push, a save or a second round was asked for during a round. Nothing changed."""


class Core:
    config: Config

    def __init__(self, seed: int = 0, plugins: Plugins | None = None, *, tracing: bool = False) -> None:
        """Without `plugins` only the built-in ones are known; pass `hasched.core.plugins.discover()` for all."""
        self.tracing = tracing
        self.config = Config()

    def push(self, events: Iterable[Event]) -> list[str]:
        """Takes in events, and returns a line for each that was bad."""
        raise NotImplementedError

    def run_round(self, now: float) -> Round:
        raise NotImplementedError

    def why(self, job_id: int, now: float) -> Why:
        raise NotImplementedError

    def limits(self) -> list[LimitUse]:
        raise NotImplementedError

    def summary(self) -> Summary:
        raise NotImplementedError

    def queues(self) -> list[QueueView]:
        raise NotImplementedError

    def hosts(self) -> list[HostView]:
        raise NotImplementedError

    def resources(self) -> list[ResourceView]:
        raise NotImplementedError

    def job(self, job_id: int) -> JobView | None:
        raise NotImplementedError

    def job_ids(self) -> list[int]:
        raise NotImplementedError

    def save(self) -> bytes:
        """Versioned JSON with everything that bears on later decisions, tentative and soft state included."""
        raise NotImplementedError

    @classmethod
    def load(cls, data: bytes, plugins: Plugins | None = None, *, tracing: bool = False) -> "Core":
        raise NotImplementedError
