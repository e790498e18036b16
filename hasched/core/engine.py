"""The core's public face: push events, run rounds, ask questions, save and load.

The work is elsewhere: `world` takes in the events, `rounds` decides, and `why` and `inspection` read.
"""

from collections.abc import Iterable

from hasched.core import hostpools, inspection
from hasched.core.plugins import Plugins
from hasched.core.rounds.round import run_round
from hasched.core.views import HostView, JobView, QueueView, ResourceView, Round, Summary
from hasched.core.why import Oracle
from hasched.core.world import snapshot
from hasched.core.world.attention import Attention
from hasched.core.world.ingest import ingest
from hasched.core.world.world import World
from hasched.model.config import Config
from hasched.model.decisions import LimitUse, Why
from hasched.model.errors import Invalid
from hasched.model.events import Event
from hasched.model.hostpools import HostPlan, HostQuestion


class Busy(RuntimeError):
    """A push, a save or a second round was asked for during a round. Nothing changed."""


class Core:
    """Events go in between rounds, and decisions come out of a round. The same calls always give the same decisions.

    A decision counts at once, and stays tentative until an event confirms it or a new claim voids it. Questions,
    traces, caches, and saving and loading change no decision.
    """

    def __init__(
        self, seed: int = 0, plugins: Plugins | None = None, *, tracing: bool = False, caching: bool = True
    ) -> None:
        """Without `plugins` only the built-in ones are known; pass `hasched.core.plugins.discover()` for all.

        Without `caching` every verdict is worked out afresh, which changes no decision.
        """
        self.tracing = tracing
        self._plugins = plugins or Plugins()
        self._world = World(seed, self._plugins, caching)
        self._oracle: Oracle | None = None
        self._in_round = False

    @property
    def config(self) -> Config:
        return self._world.config

    def show_attention(self, attention: Attention) -> None:
        """From now on it keeps there which job it is working on."""
        self._world.attention = attention

    def _refuse_during_round(self, action: str) -> None:
        if self._in_round:
            raise Busy(f"the core cannot {action} during a round")

    def push(self, events: Iterable[Event]) -> list[str]:
        """Takes in events, and returns a line for each that was bad."""
        self._refuse_during_round("take events")
        self._oracle, problems = None, []
        for event in events:
            try:
                ingest(self._world, event)
            except Invalid as error:
                problems.append(f"ignored {type(event).__name__}: {error}")
        return problems

    def warm(self) -> None:
        """Does now the rebuilding that the next round would start with, for a driver that runs no rounds yet."""
        self._refuse_during_round("rebuild")
        self._world.build()

    def run_round(self, now: float) -> Round:
        self._refuse_during_round("run another round")
        self._world.shed_shapes()
        self._oracle, self._in_round = None, True
        try:
            return run_round(self._world, now, self.tracing)
        finally:
            self._in_round = False

    def why(self, job_id: int, now: float, *, brief: bool = False) -> Why:
        if not self._in_round:
            self._world.shed_shapes()
        self._oracle = self._oracle or Oracle(self._world, self._plugins)
        return self._oracle.why(job_id, now, brief)

    def plan_hosts(self, question: HostQuestion, now: float) -> HostPlan:
        return hostpools.plan(self._world, self._plugins, question, now)

    def limits(self) -> list[LimitUse]:
        return self._world.ledger.limits.view()

    def summary(self) -> Summary:
        return inspection.summary(self._world)

    def queues(self) -> list[QueueView]:
        return inspection.queues(self._world)

    def hosts(self) -> list[HostView]:
        return inspection.hosts(self._world)

    def resources(self) -> list[ResourceView]:
        return inspection.resources(self._world)

    def job(self, job_id: int) -> JobView | None:
        return inspection.job(self._world, job_id)

    def job_ids(self) -> list[int]:
        return sorted([*self._world.runs.by_id, *self._world.backlog.jobs])

    def save(self) -> bytes:
        """Versioned JSON with everything that bears on later decisions, tentative and soft state included."""
        self._refuse_during_round("be saved")
        return snapshot.save(self._world)

    @classmethod
    def load(
        cls, data: bytes, plugins: Plugins | None = None, *, tracing: bool = False, caching: bool = True
    ) -> "Core":
        core = cls(plugins=plugins, tracing=tracing)
        core._world = snapshot.load(data, plugins or Plugins(), caching)
        return core
