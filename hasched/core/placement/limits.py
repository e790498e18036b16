"""Limits: one counter for each limit and each combination of its `per` dimensions.

A counter that looks at no host is checked before placement, with a few comparisons. One that does, or a job whose size
is not known beforehand, becomes a `Budget` that placement keeps within.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from hasched.core.fleet import Fleet
from hasched.core.placement.search import Budget
from hasched.core.room import CPUS, IDLE_CARDS, MEM, UNIT, Floats, Mask, units
from hasched.core.shapes.shape import Amount, at, gpu_weight
from hasched.model.config import Cap, Limit, covers
from hasched.model.decisions import LimitUse
from hasched.model.events import SlimJob
from hasched.model.jobs import Allocation, Share
from hasched.model.lists import UnixGroups, takes_in
from hasched.model.projects import NamedProjects, takes_in_project

_SCALES = {"jobs": 1, "tasks": 1, "cpus": 1, "mem": 1, "gpus": 100}
_ROWS = {"jobs": CPUS, "tasks": CPUS, "cpus": CPUS, "mem": MEM, "gpus": IDLE_CARDS}
_MAX_ACCOUNTS = 100_000


def plain(resource: str, amount: float) -> float:
    """From the whole numbers that counters hold to the units that people use."""
    return amount / _SCALES.get(resource, UNIT)


def measure(shares: tuple[Share, ...], shared: dict[str, float]) -> dict[str, float]:
    """What shares count for."""
    totals: dict[str, float] = {"jobs": 1, "tasks": 0, "cpus": 0, "mem": 0, "gpus": 0}
    for share in shares:
        totals["tasks"] += share.tasks
        totals["cpus"] += share.cpus
        totals["mem"] += share.mem_mb + share.assured_mb
        for use in share.gpus:
            totals["gpus"] += gpu_weight(use.percent, use.exclusive)
        for name, amount in share.amounts.items():
            totals[name] = totals.get(name, 0) + units(amount)
    for name, amount in shared.items():
        totals[name] = units(amount)
    return totals


@dataclass(slots=True, eq=False)
class Counter:
    name: str
    instance: dict[str, str]
    key: tuple[str, ...]
    caps: dict[str, Amount]
    used: dict[str, Amount]
    """Arrays, like the caps, where the limit is per host."""
    hosts: Mask | None
    per_host: bool
    by_place: bool
    """What a job adds to it depends on the job's hosts."""

    @property
    def label(self) -> str:
        instance = ", ".join(f"{dimension} {value}" for dimension, value in self.instance.items() if value)
        return f"limit {self.name}" + (f" for {instance}" if instance else "")


class Limits:
    """A counter's `used` is the sum of the allocations charged to it, in whole numbers, so releases are exact."""

    def __init__(self, fleet: Fleet, unix_groups: Callable[[str], UnixGroups] = lambda user: None) -> None:
        self._fleet, self._unix_groups = fleet, unix_groups
        self._limits = fleet.config.limits
        self._caps = {
            name: {resource: self._cap(limit, resource, cap) for resource, cap in limit.caps.items()}
            for name, limit in self._limits.items()
        }
        self._counters: dict[tuple[str, ...], Counter] = {}
        self._named = NamedProjects(fleet.config)
        self._accounts: dict[tuple[str, str, str], tuple[Counter, ...]] = {}

    def with_host(self, fleet: Fleet, column: int) -> "Limits":
        """The same use, in a fleet that has one more host, an idle one."""
        wider = Limits(fleet, self._unix_groups)
        for key, counter in self._counters.items():
            used = {
                resource: np.insert(amount, column, 0) if isinstance(amount, np.ndarray) else amount
                for resource, amount in counter.used.items()
            }
            hosts = None if counter.hosts is None else fleet.hosts(self._limits[counter.name].hosts)
            wider._counters[key] = replace(counter, caps=wider._caps[counter.name], used=used, hosts=hosts)
        return wider

    def _cap(self, limit: Limit, resource: str, cap: Cap) -> Amount:
        empty, per_host, scale = self._fleet.empty, "host" in limit.per, _SCALES.get(resource, UNIT)
        if not cap.percent:
            value = float(np.floor(cap.value * scale + 1e-6))
            return np.full(self._fleet.size, value) if per_host else value
        row = _ROWS.get(resource, self._fleet.layout.row.get(resource))
        whole: Floats = np.zeros(self._fleet.size) if row is None else empty.free[row] * _SCALES.get(resource, 1)
        total = empty.shared.get(resource, whole if per_host else whole.sum())
        share = np.floor(total * cap.value / 100 + 1e-6)
        return np.broadcast_to(share, self._fleet.size) if per_host else float(share)

    def counters(self, job: SlimJob) -> tuple[Counter, ...]:
        if not self._limits:
            return ()
        account = job.user, job.queue, job.project
        if (counters := self._accounts.get(account)) is None:
            if len(self._accounts) >= _MAX_ACCOUNTS:
                self._accounts.clear()
            covering = [name for name, limit in self._limits.items() if self._covers(limit, job)]
            counters = self._accounts[account] = tuple(self._counter(name, job) for name in covering)
        return counters

    def _covers(self, limit: Limit, job: SlimJob) -> bool:
        """A user whose Unix groups are not known is covered, so that a failed lookup lifts no limit."""
        config, groups = self._fleet.config, self._fleet.config.groups
        return (
            takes_in(limit.users, groups.users, (job.user,), self._unix_groups(job.user)) is not False
            and covers(limit.queues, groups.queues, job.queue)
            and any(takes_in_project(limit.projects, config, name) for name in (job.project, self._named.of(job)))
        )

    def _counter(self, name: str, job: SlimJob) -> Counter:
        limit, fleet = self._limits[name], self._fleet
        account = {"user": job.user, "queue": job.queue, "project": self._named.of(job)}
        instance: dict[str, str] = {each: account[each] for each in limit.per if each != "host"}
        key = ("limit", name, *instance.values())
        if key not in self._counters:
            per_host, hosts = "host" in limit.per, fleet.hosts(limit.hosts) if limit.hosts else None
            used: dict[str, Amount] = {resource: np.zeros(fleet.size) if per_host else 0 for resource in limit.caps}
            by_place = per_host or hosts is not None
            self._counters[key] = Counter(name, instance, key, self._caps[name], used, hosts, per_host, by_place)
        return self._counters[key]

    def demands(self, counter: Counter, allocation: Allocation) -> Iterator[tuple[int, dict[str, float]]]:
        """What an allocation adds to a counter: for each host's column where it is per host, else once."""
        columns = self._fleet.layout.column
        shares = allocation.shares
        if counter.by_place:
            known = (share for share in shares if share.host in columns)
            shares = tuple(each for each in known if counter.hosts is None or counter.hosts[columns[each.host]])
        if counter.per_host:
            yield from ((columns[share.host], measure((share,), allocation.shared)) for share in shares)
        elif shares:
            yield 0, measure(shares, allocation.shared)

    def charge(
        self, counters: tuple[Counter, ...], allocation: Allocation, sign: int, totals: dict[str, float] | None = None
    ) -> None:
        """`totals` is the allocation's `measure`, where the caller has it."""
        totals = totals or measure(allocation.shares, allocation.shared)
        for counter in counters:
            used = counter.used
            if not counter.by_place:
                for resource in used:
                    used[resource] += sign * totals.get(resource, 0)
                continue
            for column, demand in self.demands(counter, allocation):
                for resource, amount in used.items():
                    if isinstance(amount, np.ndarray):
                        amount[column] += sign * demand.get(resource, 0)
                    else:
                        used[resource] = amount + sign * demand.get(resource, 0)

    def checks(
        self, counters: tuple[Counter, ...], allocation: Allocation
    ) -> Iterator[tuple[str, str, float, float, float]]:
        """For each cap that an allocation draws on: its label, the resource, and what is asked, used and allowed."""
        for counter in counters:
            for column, demand in self.demands(counter, allocation):
                label = counter.label + (f" on {self._fleet.names[column]}" if counter.per_host else "")
                for resource, cap in counter.caps.items():
                    if asked := demand.get(resource):
                        yield label, resource, asked, at(counter.used[resource], column), at(cap, column)

    def view(self) -> list[LimitUse]:
        """Every counter in use, and one row for each cap of a limit that nothing uses."""
        rows: dict[str, list[LimitUse]] = {name: [] for name in self._limits}
        for key in sorted(self._counters):
            rows[key[1]] += self._rows(self._counters[key])
        return [row for name in rows for row in rows[name] or self._idle_rows(name)]

    def _rows(self, counter: Counter) -> Iterator[LimitUse]:
        for column in np.flatnonzero(sum(counter.used.values())).tolist():
            instance = counter.instance | ({"host": self._fleet.names[column]} if counter.per_host else {})
            for resource, cap in counter.caps.items():
                yield self._row(counter.name, instance, resource, at(counter.used[resource], column), at(cap, column))

    def _idle_rows(self, name: str) -> Iterator[LimitUse]:
        for resource, cap in self._caps[name].items():
            stated = self._limits[name].caps[resource]
            largest = float(np.max(cap, initial=0)) if stated.percent else stated.value * _SCALES.get(resource, UNIT)
            yield self._row(name, {}, resource, 0, largest)

    def _row(self, name: str, instance: dict[str, str], resource: str, used: float, cap: float) -> LimitUse:
        stated = self._limits[name].caps[resource]
        percent = stated.value if stated.percent else None
        return LimitUse(name, instance, resource, plain(resource, used), plain(resource, cap), percent)


def exceeded(counters: tuple[Counter, ...], floor: dict[str, float]) -> tuple[Counter, str] | None:
    """The first cap that even the least a job could take would pass, wherever it went."""
    for counter in counters:
        if not counter.by_place:
            for resource, cap in counter.caps.items():
                if (asked := floor.get(resource)) and counter.used[resource] + asked > cap:
                    return counter, resource
    return None


def budgets(counters: tuple[Counter, ...]) -> tuple[Budget, ...]:
    return tuple(
        Budget(counter.label, resource, cap - counter.used[resource], counter.hosts)
        for counter in counters
        for resource, cap in counter.caps.items()
    )
