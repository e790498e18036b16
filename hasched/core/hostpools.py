"""Which hosts of the pools the waiting jobs need, and which waiting jobs a pool's host could run.

Both are questions, and change nothing. They are put to a *sketch*: a second world, which has the same workers and
runs, and also the hosts that could be started. Jobs are laid into it in order, by the checks and the placement of a
round, so whatever would keep a job from starting there also starts no host. A job takes hosts that exist or are coming
where those can hold it. A cluster with no pool never makes a sketch.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace as replaced

import numpy as np
from msgspec.structs import replace

from hasched.core.fleet import natural
from hasched.core.placement.place import place
from hasched.core.placement.search import Search
from hasched.core.plugins import Plugins
from hasched.core.room import Mask
from hasched.core.rounds import pending
from hasched.core.world.backlog import SET_ASIDE, Group
from hasched.core.world.intake import first_effort
from hasched.core.world.runs import Run
from hasched.core.world.world import World
from hasched.model import hostpools
from hasched.model.cluster import Worker
from hasched.model.decisions import Reason, Why
from hasched.model.hostpools import HostPlan, HostQuestion
from hasched.model.jobs import Allocation

MAX_EFFORT = 5000
"""For the jobs that one plan lays, and again for the groups that it looks at, in looks at a plain job."""
LEAST_EFFORT_A_USER = 100
_FOR_HOSTS = ("never_fits", "resources", "fragmented", "behind_reservation")
"""The reasons that one more host could remove."""


class Sketch:
    def __init__(self, real: World, plugins: Plugins, added: Iterable[Worker], absent: Iterable[str] = ()) -> None:
        self._real = real
        self.world = world = World(real.seed, plugins, real.caching)
        scheduler = replace(real.config.scheduler, picker="fcfs")
        world.configure(replace(real.config, scheduler=scheduler), real.config_version)
        self.added = [worker for worker in added if worker.name not in real.hosts.workers]
        for worker in (*real.hosts.workers.values(), *self.added):
            world.put_worker(worker)
        world.hosts.add_gauges(real.hosts.gauges, "a worker")
        for host, values in real.hosts.values.items():
            world.set_values(host, values)
        away = set(absent)
        for host in sorted({*away, *real.hosts.refused}):
            # A pool's host that refuses a user says nothing better of the next one.
            refused = {} if hostpools.pool_of(real.config, host) else real.hosts.refused.get(host, {})
            world.set_silent(host, host in away, "", refused)
        for reservation in real.calendar.reservations.values():
            world.put_reservation(reservation)
        for users in real.usage.ended.values():
            for row in users.values():
                world.usage.record(row)
        self._charged = False

    def mask(self, hosts: Iterable[str]) -> Mask:
        fleet = self.world.ledger.fleet
        mask, column = np.zeros(fleet.size, dtype=bool), fleet.layout.column
        mask[[column[host] for host in hosts if host in column]] = True
        return mask

    def usable(self, group: Group) -> Mask:
        """The hosts on which some task of the group's jobs could run."""
        catalog = self.world.ledger.catalog
        shape = catalog.shape_of(group.lead)
        return pending.usable_when_idle(shape, catalog) if shape.options else ~catalog.fleet.everywhere

    def take(self, group: Group) -> Group:
        """The like of a real group. The first one brings the runs along, which are most of a sketch's cost."""
        backlog, real, job = self.world.backlog, self._real, group.lead
        if not self._charged:
            self._charged = True
            for run in real.runs.by_id.values():
                self.world.add_run(replace(run))
        for each in (real.backlog.jobs.get(job.parent), job):
            if each and each.id not in backlog.jobs:
                backlog.add(each, real.backlog.ready.get(each.id), due=True)
        own = backlog.group_of(job)
        assert own
        self.world.ledger.bind(own)
        return own


def plan(real: World, plugins: Plugins, question: HostQuestion, now: float) -> HostPlan:
    real.build()
    return _Planner(real, plugins, question, now).run() if real.backlog.groups else HostPlan()


def _expected(real: World, question: HostQuestion) -> Iterator[Worker]:
    facts = {name: hostpools.expected(pool) for name, pool in real.config.pools.items()}
    facts |= {name: each.facts for name, host in question.samples.items() if (each := real.hosts.workers.get(host))}
    for host in (*question.coming, *question.startable):
        if hostpools.pool_of(real.config, host):
            yield Worker(host, facts[hostpools.pool_name(host)])


class _Planner:
    def __init__(self, real: World, plugins: Plugins, question: HostQuestion, now: float) -> None:
        self._real, self._now = real, now
        self._sketch = sketch = Sketch(real, plugins, _expected(real, question), question.absent)
        self._world, fleet = sketch.world, sketch.world.ledger.fleet
        self._pooled = sketch.mask(host for host in fleet.names if hostpools.pool_of(real.config, host))
        self._unborn = sketch.mask(worker.name for worker in sketch.added)
        self._unwanted = self._unborn & sketch.mask(question.startable)
        """The hosts that no job has asked to have started so far."""
        self._dislike = self._unborn.astype(np.float64)
        smallest_first = sorted(
            (worker for worker in sketch.added if self._unwanted[fleet.layout.column[worker.name]]),
            key=lambda each: (len(each.facts.gpus), each.facts.cpus, each.facts.mem_mb, natural(each.name)),
        )
        for rank, worker in enumerate(smallest_first, 2):
            self._dislike[fleet.layout.column[worker.name]] = rank
        self._start: list[str] = []
        self._keep: set[str] = set()
        self._ids = itertools.count(-1, -1)
        self._effort = 0.0

    def run(self) -> HostPlan:
        attention, size = self._real.attention, self._world.ledger.fleet.size
        groups = sorted(
            (each for each in self._real.backlog.groups.values() if each.parked != SET_ASIDE), key=self._turn
        )
        allowance = max(MAX_EFFORT / (len({group.lead.user for group in groups}) or 1), LEAST_EFFORT_A_USER)
        spent = Counter[str]()
        try:
            for group in groups:
                if spent[group.lead.user] < allowance and self._effort < MAX_EFFORT:
                    spent[group.lead.user] += int(effort := first_effort(group.lead.needs, size))
                    if (self._sketch.usable(group) & self._pooled).any():
                        self._lay(group, effort)
        finally:
            attention.turn_to(0)
        return HostPlan(tuple(self._start), tuple(sorted(self._keep)))

    def _turn(self, group: Group) -> tuple[float, ...]:
        real, job = self._real, group.lead
        return real.lineup.level(job.queue), *real.lineup.rank(job, real.pace.stirred), job.id

    def _lay(self, real_group: Group, effort: float) -> None:
        world, group = self._world, self._sketch.take(real_group)
        for laid in range(self._real.backlog.waiting(real_group) - real_group.owed):
            self._real.attention.turn_to(group.lead.id)
            if self._effort >= MAX_EFFORT or pending.by_rule(world, group, self._now):
                return
            search = pending.search_for(world, group, self._now)
            # Nothing is known yet of the gauges of a host that does not exist.
            search.least, search.ever, search.avoid = True, group.shape.volatile, self._dislike
            if (allocation := self._find(group, search, ~self._unwanted)) is None:
                if not laid:
                    self._gather(group, search)
                return
            self._effort += effort
            world.add_run(Run(next(self._ids), group.lead, 1, allocation, self._now, True), group)
            hosts = [share.host for share in allocation.shares]
            if len(hosts) > 1 and (self._sketch.mask(hosts) & self._unborn).any():
                self._keep.update(hosts)
            self._want(hosts)

    def _gather(self, group: Group, search: Search) -> None:
        """A job for several hosts that finds some of them busy gets the others meanwhile.

        Rounds set no room aside for a job until all its hosts exist, so smaller ones could keep it waiting for good.
        """
        if (part := group.shape.only_part) and part.span.one_host:
            return
        idle = self._world.ledger.fleet.empty.copy()
        idle.shared = search.room.shared
        if allocation := self._find(group, replaced(search, room=idle), ~self._pooled, ~self._unwanted):
            hosts = [share.host for share in allocation.shares]
            self._keep.update(host for host in hosts if hostpools.pool_of(self._real.config, host))
            self._want(hosts)

    def _find(self, group: Group, search: Search, *preferred: Mask) -> Allocation | None:
        for hosts in (*preferred, search.allowed):
            if placed := place(group.shape, replaced(search, allowed=search.allowed & hosts)):
                return placed[0]
        return None

    def _want(self, hosts: list[str]) -> None:
        for host in hosts:
            if self._unwanted[column := self._world.ledger.fleet.layout.column[host]]:
                self._unwanted[column], self._dislike[column] = False, 1
                self._start.append(host)


class Prospects:
    """Amends answers to `why`, for one unchanging view of the world."""

    def __init__(self, real: World, plugins: Plugins) -> None:
        self._real = real
        config, workers = real.config, real.hosts.workers
        startable = tuple(each.name for each in hostpools.possible_workers(config, workers))
        samples = {
            hostpools.pool_name(host): host
            for host in sorted(workers)
            if (pool := hostpools.pool_of(config, host)) and not hostpools.shortfall(pool, workers[host].facts)
        }
        self._sketch = Sketch(real, plugins, _expected(real, HostQuestion(startable=startable, samples=samples)))
        self._unborn = self._sketch.mask(worker.name for worker in self._sketch.added)
        self._reasons: dict[Group, Reason] = {}

    def amend(self, why: Why, group: Group, now: float) -> Why:
        """A job that one more host could help has the detail `pools`. What they are doing, only the leader knows."""
        if why.reason is None or why.reason.code not in _FOR_HOSTS:
            return why
        if group not in self._reasons:
            self._real.attention.turn_to(group.lead.id)
            try:
                self._reasons[group] = self._reason(why.reason, group, now)
            finally:
                self._real.attention.turn_to(0)
        return replace(why, reason=self._reasons[group])

    def _reason(self, plain: Reason, real_group: Group, now: float) -> Reason:
        sketch, world = self._sketch, self._sketch.world
        names = world.ledger.fleet.names
        usable = np.flatnonzero(sketch.usable(real_group) & self._unborn).tolist()
        pools = ",".join(sorted({hostpools.pool_name(names[column]) for column in usable}))
        if plain.code != "never_fits":
            return replace(plain, details=plain.details | {"pools": pools}) if pools else plain
        group = sketch.take(real_group)
        search = replaced(pending.search_for(world, group, now), ever=True)
        if wait := pending.by_rule(world, group, now) or pending.by_prospect(world, group, search, now):
            return wait.reason
        if place(group.shape, search) is None:
            return replace(lack := pending.lack(world, group, search), details=lack.details | {"pools": pools})
        return Reason(
            "host_starting", f"it waits for a host of the pool {pools.replace(',', ' or ')} to start", {"pools": pools}
        )
