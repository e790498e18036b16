"""Moves a run forward and back, stops at breakpoints, and remembers how each job was placed.

Going back loads the last checkpoint before the goal and steps forward again, which gives the same decisions since the
core is deterministic. Checkpoints thin out as the run grows, so their number is bounded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from hasched.core.views import Trace
from hasched.model import arrays
from hasched.model.decisions import Decision, Dispatch, Preempt
from hasched.model.events import Event, JobChanged, JobEnded, JobUsage
from hasched.sim.runs import SimRun, Step

MAX_CHECKPOINTS = 32
CHECKPOINT_EVERY = 500
MAX_EVENT_LOGS = 200_000
"""Jobs whose past is remembered. The oldest are forgotten first."""


def tag_of(item: Any) -> str:
    return str(item.__struct_config__.tag)


EVENT_TYPES = [tag_of(kind) for kind in get_args(Event)]
DECISION_TYPES = [tag_of(kind) for kind in get_args(Decision)]


@dataclass(frozen=True)
class Breakpoint:
    kind: Literal["job", "event", "decision", "time"]
    value: float | str

    def hit_by(self, step: Step) -> bool:
        events, decisions = [*step.events, *step.effects], step.decisions or ()
        if self.kind == "job":
            return any(_concerns(item, int(self.value)) for item in (*events, *decisions))
        items = {"event": events, "decision": decisions}.get(self.kind, ())
        return any(self.value in ("any", tag_of(item)) for item in items)


def _concerns(item: Event | Decision, job: int) -> bool:
    if isinstance(item, JobChanged):
        arrives = not item.job.attempt and item.time == item.job.submitted
        return job in (item.job.id, item.job.parent) or (arrives and arrays.contains(item.job.elements or (), job))
    if isinstance(item, JobEnded):
        return item.id == job
    if isinstance(item, Preempt):
        return job in (item.job, item.by)
    return not isinstance(item, JobUsage) and getattr(item, "job", None) == job


class Moment(NamedTuple):
    """Something in a job's past."""

    step: int
    time: float
    what: Dispatch | Preempt | JobEnded | Trace


class Saved(NamedTuple):
    step: int
    time: float
    run: object


class Debugger:
    """Stands at one step of a run. The first checkpoint is never dropped, so every earlier step can be reached."""

    def __init__(self, run: SimRun) -> None:
        self.run = run
        self.steps = 0
        self.now = run.now
        self.breakpoints: dict[int, Breakpoint] = {}
        self.checkpoints: list[Saved] = []
        self.interrupted = False
        self._furthest = 0
        self._interval = CHECKPOINT_EVERY
        self._event_logs: dict[int, list[Moment]] = {}
        # The first step only loads the cluster, and there is nothing to look at before it.
        if run.upcoming() is not None:
            self._step()
        self.checkpoints.append(Saved(self.steps, self.now, run.save()))

    def event_log(self, job: int) -> list[Moment]:
        return [moment for moment in self._event_logs.get(job, ()) if moment.step <= self.steps]

    def forward(
        self, show: Callable[[Step, bool], None], *, steps: int | None = None, until: float | None = None
    ) -> str:
        """Returns why it stopped short, if it did. `show` gets each step, and whether that ends the movement."""
        self.interrupted = False
        goal = None if steps is None else self.steps + steps
        alarms = {n: float(b.value) for n, b in self.breakpoints.items() if b.kind == "time"}
        alarm = min((n for n in alarms if self.now < alarms[n]), key=alarms.__getitem__, default=None)
        while self.steps != goal:
            if (upcoming := self.run.upcoming()) is None:
                return "the end"
            if alarm is not None and upcoming > alarms[alarm] and (until is None or alarms[alarm] <= until):
                self.now = alarms[alarm]
                return f"breakpoint {alarm}"
            if until is not None and upcoming > until:
                self.now = until
                break
            step = self._step()
            cause = self._cause_to_stop(step)
            show(step, bool(cause))
            if cause:
                return cause
        return ""

    def _cause_to_stop(self, step: Step) -> str:
        if hits := [str(number) for number, point in self.breakpoints.items() if point.hit_by(step)]:
            return f"breakpoint {', '.join(hits)}"
        return "a difference" if step.difference else "interrupted" if self.interrupted else ""

    def back(self, steps: int) -> None:
        goal = max(self.steps - steps, self.checkpoints[0].step)
        self._restore([saved for saved in self.checkpoints if saved.step <= goal])
        while self.steps < goal:
            self._step()

    def back_to(self, time: float) -> None:
        self._restore([saved for saved in self.checkpoints if saved.time <= time] or self.checkpoints[:1])
        while (upcoming := self.run.upcoming()) is not None and upcoming <= time:
            self._step()
        self.now = max(self.now, time)

    def _restore(self, earlier: list[Saved]) -> None:
        self.steps, self.now, saved = earlier[-1]
        self.run.restore(saved)

    def _step(self) -> Step:
        step = self.run.step()
        self.steps, self.now = self.steps + 1, step.time
        if self.steps > self._furthest:
            self._furthest = self.steps
            self._remember(step)
            if self.steps % self._interval == 0:
                self._checkpoint()
        return step

    def _checkpoint(self) -> None:
        self.checkpoints.append(Saved(self.steps, self.now, self.run.save()))
        if len(self.checkpoints) > MAX_CHECKPOINTS:
            self._interval *= 2
            self.checkpoints[1:] = [saved for saved in self.checkpoints[1:] if saved.step % self._interval == 0]

    def _remember(self, step: Step) -> None:
        for item in (*step.events, *(step.decisions or ()), *step.traces, *step.effects):
            if isinstance(item, Dispatch | Preempt | JobEnded | Trace):
                job = item.id if isinstance(item, JobEnded) else item.job
                self._event_logs.setdefault(job, []).append(Moment(self.steps, step.time, item))
        if len(self._event_logs) > MAX_EVENT_LOGS:
            self._event_logs = dict(list(self._event_logs.items())[MAX_EVENT_LOGS // 10 :])
