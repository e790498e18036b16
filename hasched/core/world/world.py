"""The core's one state: hosts, running and waiting jobs, and what each has been charged.

A dispatch is charged at once as a tentative run, with the waiting job's record kept beside it. The job's next record
either confirms the run or leaves it standing, and a new claim puts every run that is still tentative back.

A change of config or of hosts marks the arrays stale. They are rebuilt, and every run charged again, when next needed.
"""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from sortedcontainers import SortedList

from hasched.core.fleet import Fleet
from hasched.core.placement.limits import Limits
from hasched.core.plugins import Plugins
from hasched.core.room import Mask, Room
from hasched.core.shapes.catalog import Catalog, Problems, derive, resource_kinds
from hasched.core.world.backlog import HOSTS, Backlog, Group
from hasched.core.world.fairshare import FairLedger
from hasched.core.world.lineup import Lineup
from hasched.core.world.reservations import Calendar
from hasched.model.cluster import Value, Worker
from hasched.model.config import Config, covers
from hasched.model.events import SlimJob
from hasched.model.jobs import Allocation, Share

Order = tuple[float, bool, float, int]


Size = tuple[int, int]
"""Percent of cards, then CPUs."""


class Run(Struct, gc=False, omit_defaults=True):
    """A live attempt."""

    id: int
    job: SlimJob
    """For a tentative element, the array's record."""
    attempt: int
    allocation: Allocation
    started: float
    tentative: bool = False
    suspended: bool = False
    leaving: str = ""
    """The mode of a preemption, until the log shows it. `warn` lasts until the suspension is decided."""
    instead: SlimJob | None = None
    """A newer record of the waiting job, to go back to if the dispatch is void."""
    actual: dict[str, dict[str, float]] | None = None
    """By host, what it really uses of gauges."""
    held: tuple[Share, ...] = ()
    """What it is charged on its hosts: the shares, less CPUs while suspended, with gauges at their real use."""

    @property
    def parent(self) -> int:
        return self.job.id if self.job.elements is not None else self.job.parent

    @property
    def stopping(self) -> bool:
        return self.job.stopping or self.leaving == "requeue"

    @property
    def order(self) -> Order:
        """When it should be gone, then what decides among equals, with its id last."""
        job = self.job
        if job.stopping or self.leaving == "requeue":
            return 0.0, False, self.started, self.id
        end = math.inf if job.time_limit is None or self.suspended else self.started + job.time_limit
        return end, self.suspended, self.started, self.id

    @property
    def size(self) -> Size:
        shares = self.allocation.shares
        return sum(use.percent for share in shares for use in share.gpus), sum(share.cpus for share in shares)

    @property
    def end(self) -> float:
        return self.order[0]


class Pace(Struct):
    """What one round leaves for the next."""

    dirty: bool = True
    """Something has happened that could change a decision."""
    due: float | None = None
    cut_short: bool = False
    watches_gauges: bool = False
    stirred: float = 0.0
    """When a round last followed a change. Pickers see this time, so their order never changes unprompted."""
    announced: dict[int, tuple[float | None, tuple[str, ...]]] = {}
    """The last `Reserve` of each job that has one."""
    blocked: tuple[int, ...] = ()
    """The first jobs that the last round found blocked for lack of resources."""


def _prey_of(config: Config, name: str) -> dict[str, int]:
    queue = config.queues[name]
    return {
        other: each.priority
        for other, each in config.queues.items()
        if queue.preempts and each.priority < queue.priority and covers(queue.preempts, config.groups.queues, other)
    }


class World:
    fleet: Fleet
    catalog: Catalog
    limits: Limits
    room: Room

    def __init__(self, seed: int, plugins: Plugins, caching: bool) -> None:
        self.seed, self.plugins, self.caching = seed, plugins, caching
        self.config, self.config_version = Config(), 0
        self.workers: dict[str, Worker] = {}
        self.silent: set[str] = set()
        self.values: dict[str, dict[str, Value]] = {}
        self.gauges: set[str] = set()
        """Every name that a worker has reported."""
        self.calendar = Calendar()
        self.usage = FairLedger()
        self.problems = Problems()
        self.lineup = Lineup(plugins, self.usage, self.problems)
        self.backlog = Backlog(self.lineup)
        self.runs: dict[int, Run] = {}
        self.by_end: SortedList[Order] = SortedList()
        self.prey: dict[str, dict[str, int]] = {}
        """For each queue that may preempt, the queues that it may, with their priorities."""
        self._preyed_on: dict[str, int] = {}
        self.victims: SortedList[tuple[int, Size, float, int]] = SortedList()
        """Runs of those queues: the lowest queue first, then the smallest, then the newest. Ids are negated."""
        self.unconfirmed: dict[int, Run] = {}
        """Runs with a decision about them that the log has not shown yet, or that has yet to take effect."""
        self.special: dict[int, Run] = {}
        """Runs that are suspended or on their way out."""
        self.siblings: dict[int, int] = {}
        """Live elements by array."""
        self.mix: dict[tuple[int, int, int], int] = {}
        self.capacities_sent: dict[str, dict[str, float]] = {}
        self.capacities_due: dict[str, dict[str, float]] = {}
        self.pace = Pace()
        self.version = 0
        """Counts every change to the room."""
        self.freed = 0
        """Counts the changes that could let a job fit that did not."""
        self.epoch = 0
        """Counts rebuilds."""
        self.stale = True
        self.plans: tuple[int, dict[object, Any]] = (-1, {})
        """Reservations worked out at that version."""

    def touch(self, freed: bool = True) -> None:
        self.version += 1
        self.freed += freed
        self.pace.dirty = True

    def invalidate(self) -> None:
        self.stale = True
        self.touch()
        self.backlog.wake(list(self.backlog.parked))

    def refresh(self) -> None:
        """Rebuilds what is stale. No decision depends on when this happens."""
        if not self.stale:
            return
        kinds = resource_kinds(self.config, self.plugins, self.problems)
        workers = [derive(worker, self.config, kinds, self.problems) for worker in self.workers.values()]
        self.fleet = Fleet(self.config, workers, self.values, self.gauges)
        self.catalog = Catalog(self.fleet, self.plugins, kinds, self.problems)
        self.catalog.caching = self.caching
        self.limits = Limits(self.fleet)
        self.room = self.fleet.empty.copy()
        self.room.live = True
        self.catalog.live_room = self.room if self.caching else None
        self.usage.reset(self.config.scheduler)
        self.stale, self.mix, self.capacities_due = False, {}, {}
        self.epoch += 1
        self.prey = {name: prey for name in self.config.queues if (prey := _prey_of(self.config, name))}
        self._preyed_on = {name: priority for prey in self.prey.values() for name, priority in prey.items()}
        self.victims.clear()
        self.fleet.open = self._mask(np.array([self.state_of(name) == "up" for name in self.fleet.names], dtype=bool))
        self.calendar.forget()
        for name in self.fleet.names:
            self.review_capacity(name)
        for run in self.runs.values():
            self._charge(run, 1)

    def _mask(self, hosts: Mask) -> Mask:
        return self.fleet.everywhere if hosts.all() else hosts

    def state_of(self, host: str) -> str:
        worker = self.workers[host]
        if worker.state != "up":
            return worker.state
        return "silent" if host in self.silent else "drained" if worker.drain else "up"

    def review_host(self, host: str) -> None:
        """After its state changed, and not its facts."""
        self.hosts_changed()
        if not self.stale:
            hosts = self.fleet.open.copy()
            hosts[self.fleet.layout.column[host]] = self.state_of(host) == "up"
            self.fleet.open = self._mask(hosts)
            self.review_capacity(host)

    def hosts_changed(self) -> None:
        self.touch()
        self.calendar.forget()
        self.backlog.wake([HOSTS])

    def review_capacity(self, host: str) -> None:
        wanted = self.fleet.workers[self.fleet.layout.column[host]].derived
        if wanted == self.capacities_sent.get(host, self.workers[host].derived):
            self.capacities_due.pop(host, None)
        else:
            self.capacities_due[host] = wanted

    def bind(self, group: Group) -> None:
        job, queue = group.lead, self.config.queues.get(group.lead.queue)
        group.epoch = self.epoch
        group.shape = shape = self.catalog.shape(job.needs, job.queue, job.user)
        group.counters = counters = self.limits.counters(job)
        group.by_place = bool(counters) and (not shape.fixed or any(counter.by_place for counter in counters))
        group.closed = queue is None or not queue.open

    def add_run(self, run: Run, group: Group | None = None) -> None:
        """The group that it comes from saves working out again what it counts for."""
        self.runs[run.id] = run
        self.by_end.add(run.order)
        job = run.job
        if job.parent or job.elements is not None:
            self.siblings[run.parent] = self.siblings.get(run.parent, 0) + 1
        if run.tentative or run.leaving or run.suspended != bool(job.suspension):
            self.unconfirmed[run.id] = run
        if run.suspended or run.leaving or job.stopping:
            self.special[run.id] = run
        self.version += 1
        self.pace.dirty = True
        if not self.stale:
            self._charge(run, 1, group)

    def drop_run(self, run: Run, wake: bool = True) -> None:
        """Without `wake` it is about to be added again, and counts the same against limits and its array."""
        del self.runs[run.id]
        self.by_end.remove(run.order)
        self.unconfirmed.pop(run.id, None)
        self.special.pop(run.id, None)
        if parent := run.parent:
            self.siblings[parent] -= 1
            if not self.siblings[parent]:
                del self.siblings[parent]
        self.touch()
        if not self.stale:
            self._charge(run, -1)
        if wake and self.backlog.parked:
            # Nothing is parked while the world is stale.
            counters = self.limits.counters(run.job)
            self.backlog.wake([("array", str(parent)), *(counter.key for counter in counters)])

    def confirm_run(self, tentative: Run, run: Run) -> None:
        """For the usual record, which changes no charge but the time from which usage counts."""
        run.held, run.allocation = tentative.held, tentative.allocation
        self.runs[run.id] = run
        del self.unconfirmed[run.id]
        if (before := tentative.order) != (after := run.order):
            self.by_end.remove(before)
            self.by_end.add(after)
        self.touch(freed=False)
        if not self.stale:
            self._date(tentative, -1)
            self._date(run, 1)

    def amend_run(self, run: Run, **changes: object) -> None:
        self.drop_run(run, wake=False)
        self.add_run(replace(run, **changes))

    def _charge(self, run: Run, sign: int, group: Group | None = None) -> None:
        job, allocation = run.job, run.allocation
        if sign > 0:
            run.held = self.held(run) if run.suspended or run.actual else allocation.shares
        self.room.charge(run.held, allocation.shared, job.needs, sign)
        if counters := group.counters if group else self.limits.counters(job):
            self.limits.charge(counters, allocation, sign, group.shape.floor if group and group.shape.fixed else None)
        if self._preyed_on or self.lineup.uses_usage:
            self._date(run, sign)
        for share in allocation.shares:
            if share.gpus:
                kind = share.cpus, len(share.gpus), 100 if share.gpus[0].exclusive else share.gpus[0].percent
                if count := self.mix.pop(kind, 0) + sign:
                    self.mix[kind] = count

    def _date(self, run: Run, sign: int) -> None:
        """Enters a run in, or takes it out of, what depends on when it started."""
        if self.lineup.uses_usage and not run.suspended:
            self.usage.charge(run.job, run.allocation, run.started, sign)
        if (priority := self._preyed_on.get(run.job.queue)) is not None:
            entry = priority, run.size, -run.started, -run.id
            self.victims.add(entry) if sign > 0 else self.victims.remove(entry)

    def held(self, run: Run) -> tuple[Share, ...]:
        shares = []
        for share in run.allocation.shares:
            if run.suspended:
                share = replace(share, cpus=0, cores=())
            if actual := (run.actual or {}).get(share.host):
                share = self._at_real_use(share, actual)
            shares.append(share)
        return tuple(shares)

    def _at_real_use(self, share: Share, actual: dict[str, float]) -> Share:
        """A reported gauge already shows what the job uses, so there only the unused reservation is charged."""
        amounts = dict(share.amounts)
        for name in sorted(self.fleet.gauges.intersection(actual)):
            reserved = amounts.get(name, 0)
            measured = name in self.fleet.measured
            amounts[name] = max(reserved - actual[name], 0) if measured else max(reserved, actual[name])
        mem_mb = max(share.mem_mb, math.ceil(actual.get("mem", 0)))
        return replace(share, mem_mb=mem_mb, amounts={name: amount for name, amount in amounts.items() if amount})
