"""Checks of jobs and configs before they enter the log.

A job is compiled and tried on an idle cluster by the same code that will place it, but with no plugin running. So a
plugin resource is checked by name only, and the scheduler has the last word on whether it fits.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import msgspec

from hasched.core import policies
from hasched.core.fleet import BUILT_IN_KINDS, FROM_ROOM, STATIC, Fleet
from hasched.core.interfaces import PluginFailed
from hasched.core.placement.limits import Limits
from hasched.core.placement.search import Search
from hasched.core.plugins import Plugins, discover
from hasched.core.request import combine, parse
from hasched.core.rounds.pending import always_over_limit, never_fits
from hasched.core.shapes.catalog import Catalog, Problems
from hasched.core.shapes.shape import task_bounds
from hasched.core.world.backlog import Group, key_of
from hasched.core.world.fairshare import FairLedger
from hasched.model.budgets import drawn_on
from hasched.model.cluster import Worker
from hasched.model.config import Config, Queue, Resource, Scheduler
from hasched.model.errors import Invalid
from hasched.model.events import SlimJob
from hasched.model.hostpools import possible_workers
from hasched.model.jobs import JobSpec, Needs, needs_of
from hasched.model.levels import worker_level
from hasched.model.lists import UnixGroups
from hasched.model.projects import NamedProjects
from hasched.model.units import format_duration

_MAX_REMEMBERED = 4096


class Admission:
    """Make a new one when the config or the workers change; making one costs nothing until the first check."""

    def __init__(
        self,
        config: Config,
        workers: Mapping[str, Worker] | Iterable[Worker],
        gauges: Iterable[str] = (),
        plugins: Plugins | None = None,
    ) -> None:
        """`gauges` are names that workers' sensors report and the config need not declare."""
        self._config, self._workers, self._gauges, self._plugins = config, workers, gauges, plugins
        self._warnings: dict[tuple[Needs, str, str, int], str | None] = {}
        self._over_limits: dict[tuple[Needs, str, str, str, str], str | None] = {}

    @cached_property
    def _catalog(self) -> Catalog:
        workers = list(self._workers.values() if isinstance(self._workers, Mapping) else self._workers)
        workers += possible_workers(self._config, {worker.name for worker in workers})
        return Catalog(Fleet(self._config, workers, {}, self._gauges), self._plugins or discover(), None, Problems())

    def _queue(self, name: str) -> str:
        """A list of queues is settled when the job is stored. Until then, its first stands for it."""
        default = next((each for each, queue in self._config.queues.items() if queue.default), "")
        return name.split(",")[0].strip() or default

    def check(self, spec: JobSpec, user: str = "") -> str | None:
        """Raises `Invalid` for a job that must be refused; returns a warning for one that no known host fits."""
        key = needs_of(spec), spec.queue, user, worker_level(spec)
        if key not in self._warnings:
            if len(self._warnings) >= _MAX_REMEMBERED:
                self._warnings.clear()
            self._warnings[key] = self._examine(key[0], self._queue(spec.queue), user, key[-1])
        return self._warnings[key]

    def _examine(self, needs: Needs, queue_name: str, user: str, level: int) -> str | None:
        shape = self._catalog.compile(needs, queue_name, user or None, level)
        if queue := self._config.queues.get(queue_name):
            least, most = self.tasks(needs, queue_name)
            if least < queue.min_tasks or (queue.max_tasks and least > queue.max_tasks):
                bound = f"at least {queue.min_tasks}" if least < queue.min_tasks else f"at most {queue.max_tasks}"
                raise Invalid(f"the queue {queue_name} takes jobs of {bound} tasks, and this one has {least}")
            if queue.max_tasks and most > queue.max_tasks and needs.max_tasks is None:
                raise Invalid(f"the queue {queue_name} takes jobs of at most {queue.max_tasks} tasks, not {most}")
        reason = never_fits(shape, self._catalog)
        return reason.text if reason else None

    def cautions(self, spec: JobSpec, user: str, unix: UnixGroups = None) -> list[str]:
        """For a job that has passed `check`: what the present config will do to it that its user may not expect."""
        cautions = []
        if spec.priority and self._config.scheduler.picker == "fcfs":
            cautions.append(
                'the priority has no effect while scheduler.picker is "fcfs"; an admin can set it to "priority"'
            )
        if spec.no_time_limit and (most := self._config.queues.get(spec.queue, Queue()).max_time):
            cautions.append(f"the queue {spec.queue} allows no job more than {format_duration(most)}")
        if self._config.limits and not self.check(spec, user):
            key = needs_of(spec), spec.queue, user, spec.project, repr(unix)
            if key not in self._over_limits:
                if len(self._over_limits) >= _MAX_REMEMBERED:
                    self._over_limits.clear()
                self._over_limits[key] = self._over_limit(*key[:-1], unix)
            if text := self._over_limits[key]:
                cautions.append(f"it cannot start until a limit is raised: {text}")
        if self._config.budgets and spec.time_limit and not self.check(spec, user):
            cautions += self._over_budgets(spec, spec.time_limit / 3600, user, unix)
        return cautions

    def _over_budgets(self, spec: JobSpec, hours: float, user: str, unix: UnixGroups) -> Iterator[str]:
        floor = self._catalog.shape_of(SlimJob(1, user, spec.queue, 0.0, needs_of(spec))).floor
        asked = {"CPU": floor.get("cpus", 0) * hours, "GPU": floor.get("gpus", 0) / 100 * hours}
        for name, _ in drawn_on(self._config, user, spec.queue, self._named.charged(spec.project, user), unix):
            budget = self._config.budgets[name]
            for unit, cap in (("CPU", budget.cpu_hours), ("GPU", budget.gpu_hours)):
                if cap is not None and asked[unit] > cap:
                    needs = f"its time limit takes {asked[unit]:.6g} {unit}-hours"
                    yield f"it cannot start until a budget is raised: {needs}, and budget {name} has {cap:g} in all"

    @cached_property
    def _named(self) -> NamedProjects:
        return NamedProjects(self._config)

    def _over_limit(self, needs: Needs, queue: str, user: str, project: str, unix: UnixGroups) -> str | None:
        catalog, job = (
            self._catalog,
            SlimJob(1, user, self._queue(queue), 0.0, needs, project=project, loose_project=True),
        )
        group = Group(key_of(job), job)
        group.counters = Limits(catalog.fleet, lambda _: unix).counters(job)
        if not group.counters:
            return None
        group.shape = catalog.shape_of(job)
        idle = Search(catalog, catalog.fleet.empty, catalog.fleet.everywhere, {}, least=True, ever=True)
        reason = always_over_limit(group, idle)
        return reason.text if reason else None

    def tasks(self, needs: Needs, queue: str = "") -> tuple[int, int]:
        """The least and the most tasks, with what `hosts`, `tasks_per_host` or a compound request imply."""
        own = self._config.queues.get(self._queue(queue), Queue())
        return task_bounds(needs, combine((own.request, *needs.requests) if own.request else needs.requests))


def kept_task_count(old: JobSpec, changes: Mapping[str, object]) -> dict[str, object]:
    """What to add to an update that replaces the request that alone gave the job its task count."""
    if old.tasks or "requests" not in changes:
        return {}
    changed = {name: value for name, value in changes.items() if name in Needs.__struct_fields__}
    try:
        new = msgspec.convert(msgspec.to_builtins(needs_of(old)) | changed, Needs)
        before, after = (task_bounds(needs, combine(needs.requests))[0] for needs in (needs_of(old), new))
        given = task_bounds(Needs(), combine(old.requests))[0]
    except (Invalid, msgspec.ValidationError):
        return {}  # The update's own checks name the fault.
    return {"tasks": before} if after == 1 < given else {}


def check_config(config: Config, plugins: Plugins | None = None) -> None:
    """Raises `Invalid` for a bad queue request or policy chain, or an unknown or incomplete plugin."""
    plugins = plugins or discover()
    with _under("scheduler.picker"):
        _check_picker(config, plugins)
    owners: dict[str, Scheduler | Queue] = {f"queues.{name}": queue for name, queue in config.queues.items()}
    for path, owner in (owners | {"scheduler": config.scheduler}).items():
        for setting in ("host_policy", "gpu_policy"):
            with _under(f"{path}.{setting}"):
                for word in policies.words(getattr(owner, setting)):
                    plugins.create("policies", word)
    for name, queue in config.queues.items():
        with _under(f"queues.{name}.request"):
            if queue.request:
                parse(queue.request)
    for name, resource in config.resources.items():
        with _under(f"resources.{name}"):
            _check_resource(name, resource, plugins)


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise Invalid(f"{key}: {error}") from error


def _check_picker(config: Config, plugins: Plugins) -> None:
    picker = plugins.create("pickers", config.scheduler.picker, FairLedger())
    try:
        picker.on_config(config)
    except Invalid:
        raise
    except Exception as error:
        raise PluginFailed("picker", config.scheduler.picker, error) from error


def _check_resource(name: str, resource: Resource, plugins: Plugins) -> None:
    if name in (*STATIC, *FROM_ROOM, "cpus", "gpus", "jobs", "tasks"):
        raise Invalid(f"{name!r} is built in; choose another name")
    if resource.kind not in BUILT_IN_KINDS:
        plugins.create("resources", resource.kind, resource.options)
    if resource.scope == "shared" and resource.kind != "counted":
        raise Invalid(f"only a counted resource can be shared, and this one is of kind {resource.kind!r}")
