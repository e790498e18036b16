"""Drives the core through a workload on a virtual clock.

A step takes in all that happens at one instant, runs a round, and confirms its decisions at once. The first step has no
round, so that the cluster can be looked at as it was given.
"""

import math

from hasched.core.engine import Core
from hasched.core.plugins import Plugins
from hasched.model.decisions import Dispatch, Pend, Reserve
from hasched.scheduler.ingest import Checkpoint, Ingest
from hasched.sim.runs import Policy, Step, unchanged
from hasched.sim.workload import Workload
from hasched.sim.world import DEFAULT_RUN_TIME, SimulatedCluster

MAX_IDLE_ROUNDS = 10_000
"""Rounds in a row with nothing new and nothing decided, before the core's own timers are ignored."""

_Saved = tuple[SimulatedCluster, Checkpoint, float | None, int, bool]


class Simulation:
    def __init__(
        self,
        workload: Workload,
        plugins: Plugins | None = None,
        policy: Policy = unchanged,
        *,
        seed: int = 0,
        run_time: float = DEFAULT_RUN_TIME,
        tracing: bool = False,
    ) -> None:
        self.world = SimulatedCluster(workload, policy, run_time)
        self.ingest = Ingest(Core(seed, plugins, tracing=tracing))
        self.start = self.now = self.world.upcoming() or 0.0
        self._plugins = plugins
        self._tracing = tracing
        self._due: float | None = None
        self._idle = 0
        self._loaded = False

    def upcoming(self) -> float | None:
        next_event = self.world.upcoming()
        if self._due is None or self._idle >= MAX_IDLE_ROUNDS:
            return next_event
        return min(max(self._due, self.now), math.inf if next_event is None else next_event)

    def step(self) -> Step:
        now = self.upcoming()
        assert now is not None
        self.now = now
        events = self.world.advance(now)
        problems = self.ingest.take(events) if events else []
        if not self._loaded:
            self._loaded, self._due = True, now
            return Step(now, events, problems=problems, fresh=True)
        outcome = self.ingest.core.run_round(now)
        binding = [decision for decision in outcome.decisions if not isinstance(decision, Pend | Reserve)]
        effects, stirred = self.world.confirm(binding) if binding else ([], False)
        if effects:
            problems += self.ingest.take(effects)
        # A confirmed dispatch tells the core nothing new, and a round for it would double the work.
        self._due = now if stirred or any(type(each) is not Dispatch for each in binding) else outcome.next_due
        self._idle = 0 if events or binding else self._idle + 1
        return Step(now, events, outcome.decisions, effects, outcome.traces, [*problems, *outcome.problems])

    def progress(self) -> float:
        return self.world.progress()

    def save(self) -> _Saved:
        return self.world.copy(), self.ingest.checkpoint(self.now), self._due, self._idle, self._loaded

    def restore(self, saved: _Saved) -> None:
        world, checkpoint, self._due, self._idle, self._loaded = saved
        self.world, self.now = world.copy(), checkpoint.time
        self.ingest = Ingest.restore(checkpoint, self._plugins, tracing=self._tracing)
