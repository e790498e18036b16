"""The order of the groups that are awake: by queue priority, then by a picker for each priority.

A picker that raises, or offers a job that it was not given, is reported and replaced by `fcfs` until the config next
changes. The cluster goes on starting jobs meanwhile.
"""

from typing import TYPE_CHECKING

from hasched.core.adaptive import Adaptive
from hasched.core.crowd import Crowd
from hasched.core.interfaces import Picker, PluginFailed, Usage
from hasched.core.pickers import Fcfs
from hasched.core.plugins import Plugins
from hasched.core.shapes.catalog import Problems
from hasched.model.config import Config
from hasched.model.defaults import ADAPTIVE
from hasched.model.errors import Invalid
from hasched.model.events import SlimJob

if TYPE_CHECKING:
    from hasched.core.world.backlog import Group


class Lineup:
    """The pickers have exactly the leads of the groups that were added, so new ones can be made at any moment."""

    def __init__(self, plugins: Plugins, usage: Usage, problems: Problems) -> None:
        self._plugins, self._usage, self._problems = plugins, usage, problems
        self._leads: dict[int, Group] = {}
        self._now: float | None = None
        self.crowd = Crowd(usage)
        """Others keep it up to date, and fill it again after a config has reset it."""
        self.configure(Config())

    def configure(self, config: Config, broken: bool = False) -> None:
        self._config, self.broken = config, broken
        priorities = sorted({queue.priority for queue in config.queues.values()}, reverse=True) or [0]
        self._level = {name: priorities.index(queue.priority) for name, queue in config.queues.items()}
        self.levels = len(priorities)
        name = "fcfs" if broken else config.scheduler.picker
        self.crowd.reset(config, counting=name == ADAPTIVE)
        self._make_pickers(name, len(priorities))

    def rescale(self) -> None:
        """The cluster's size has changed enough to change the order."""
        if self.crowd.counting:
            self._make_pickers(ADAPTIVE, self.levels)

    def _make_pickers(self, name: str, count: int) -> None:
        try:
            self._pickers: list[Picker] = [self._plugins.create("pickers", name, self._usage) for _ in range(count)]
            self._replay()
        except Exception as error:
            self._fail(error)
        self.uses_usage = self._pickers[0].uses_usage

    def _replay(self) -> None:
        for picker in self._pickers:
            if isinstance(picker, Adaptive):
                picker.crowd = self.crowd
            picker.on_config(self._config)
        for name, queue in self._config.queues.items():
            self._pickers[self._level[name]].on_queue(name, queue)
        for job_id in sorted(self._leads):
            job = self._leads[job_id].lead
            self._pickers[self.level(job.queue)].on_job_added(job)
        if self._now is not None:
            for picker in self._pickers:
                picker.begin_round(self._now)

    def _fail(self, error: Exception) -> None:
        if self.broken:
            raise error
        named = error if isinstance(error, Invalid) else PluginFailed("picker", self._config.scheduler.picker, error)
        self._problems.add(f"{named}; jobs are taken in fcfs order until a config is applied")
        self.configure(self._config, broken=True)

    def level(self, queue: str) -> int:
        """From 0, the highest priority. A queue that is gone comes last."""
        return self._level.get(queue, self.levels - 1)

    def add(self, group: "Group") -> None:
        job = group.lead
        self._leads[job.id] = group
        try:
            self._pickers[self._level.get(job.queue, -1)].on_job_added(job)
        except Exception as error:
            self._fail(error)

    def remove(self, group: "Group") -> None:
        job = group.lead
        del self._leads[job.id]
        try:
            self._pickers[self._level.get(job.queue, -1)].on_job_removed(job)
        except Exception as error:
            self._fail(error)

    def begin_round(self, now: float) -> None:
        self._now = now
        try:
            for picker in self._pickers:
                picker.begin_round(now)
        except Exception as error:
            self._fail(error)

    def end_round(self) -> None:
        self._now = None
        try:
            for picker in self._pickers:
                picker.end_round()
        except Exception as error:
            self._fail(error)

    def next(self, level: int) -> "Group | None":
        try:
            job = self._pickers[level].next_job()
            if job is not None and job.id not in self._leads:
                raise LookupError(f"it offered job {job.id}, which it does not hold")
        except Exception as error:
            self._fail(error)
            return self.next(level)
        return None if job is None else self._leads[job.id]

    def tell(self, job: SlimJob, started: bool) -> None:
        picker = self._pickers[self._level.get(job.queue, -1)]
        try:
            picker.on_dispatch(job) if started else picker.on_pend(job)
        except Exception as error:
            self._fail(error)

    def own_order(self, job: SlimJob) -> tuple[float, float, float, int]:
        """Where a built-in picker puts the job among those of its user and project. Only `rescale` changes it."""
        picker = self._pickers[0]
        precedence = (0, 0) if isinstance(picker, Fcfs) else (-job.priority, -job.preference)
        return *precedence, picker.turn(job) if isinstance(picker, Adaptive) else 0.0, job.id

    def rank(self, job: SlimJob, now: float) -> tuple[float, ...]:
        """A question from outside must change nothing, so a picker that fails at it stays."""
        try:
            return tuple(self._pickers[self.level(job.queue)].rank(job, now))
        except Exception:
            return ()
