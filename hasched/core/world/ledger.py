"""The cluster as arrays and counters, with every live attempt charged to them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Final

import numpy as np
from msgspec.structs import replace
from sortedcontainers import SortedList

from hasched.core.interfaces import Mix
from hasched.core.placement.limits import Limits
from hasched.core.shapes.catalog import Catalog
from hasched.core.world.backlog import Group
from hasched.core.world.budgets import Budgets
from hasched.core.world.fairshare import FairLedger
from hasched.core.world.lineup import Lineup
from hasched.core.world.runs import Run, Size
from hasched.core.world.verdicts import Verdicts
from hasched.model.config import Config, covers
from hasched.model.jobs import Allocation, Share
from hasched.model.levels import MEMORY_LIMITS

Rank = tuple[int, Size] | tuple[int] | tuple[()]
"""A place among the preemptable jobs: their queue's priority, then their size."""


def _preemptable_by(config: Config, name: str) -> dict[str, int]:
    queue = config.queues[name]
    return {
        other: each.priority
        for other, each in config.queues.items()
        if queue.preempts and each.priority < queue.priority and covers(queue.preempts, config.groups.queues, other)
    }


class Preemptable:
    """The runs that some queue may preempt: the lowest queue first, then the smallest, then the newest."""

    def __init__(self, config: Config) -> None:
        self.queues: Final[Mapping[str, Mapping[str, int]]] = {
            name: queues for name in config.queues if (queues := _preemptable_by(config, name))
        }
        """For each queue that may preempt, the queues that it may, with their priorities."""
        self._priorities = dict(itertools.chain.from_iterable(each.items() for each in self.queues.values()))
        self._entries: SortedList[tuple[int, Size, float, int]] = SortedList()

    def charge(self, run: Run, sign: int) -> None:
        if (priority := self._priorities.get(run.job.queue)) is not None:
            entry = priority, run.size, -run.started, -run.id
            self._entries.add(entry) if sign > 0 else self._entries.remove(entry)

    def any_as_low_as(self, priority: int) -> bool:
        return bool(self._entries) and self._entries[0][0] <= priority

    def ids(self, first: Rank, beyond: Rank) -> Iterator[int]:
        return (-entry[-1] for entry in self._entries.irange(first, beyond))


class Ledger:
    """What follows from one config, one set of worker facts and the runs. It is replaced, never repaired.

    The room, the counters of limits and budgets, the GPU mix, the running part of fair-share usage and the
    preemptable jobs are each the sum of the same runs, since `charge` moves them all together. Every method that
    moves any of them also drops the verdicts that it could make untrue, so whatever `verdicts` has is true now.
    """

    def __init__(
        self,
        catalog: Catalog,
        usage: FairLedger,
        lineup: Lineup,
        epoch: int,
        joined: "tuple[Ledger, int] | None" = None,
    ) -> None:
        """With `joined`, it takes over the charges of a ledger whose fleet lacked only the host in that column."""
        before = joined[0] if joined else None
        self.catalog: Final = catalog
        self.fleet: Final = catalog.fleet
        self.room: Final = catalog.live_room
        limits = joined[0].limits.with_host(self.fleet, joined[1]) if joined else Limits(self.fleet, usage.unix_groups)
        self.limits: Final[Limits] = limits
        self.budgets: Final[Budgets] = before.budgets if before else Budgets(self.fleet.config, usage)
        self.preemptable: Final[Preemptable] = before.preemptable if before else Preemptable(self.fleet.config)
        self.verdicts: Final = Verdicts()
        self._mix: dict[tuple[int, int, int], int] = before._mix if before else {}
        self.mix: Final[Mix] = self._mix
        self._borrowed: dict[str, int] = before._borrowed if before else {}
        self.borrowed: Final[Mapping[str, int]] = self._borrowed
        """By host, the MiB that jobs use beyond what they are assured. The room shows it as free."""
        self.epoch: Final = epoch
        """Tells this ledger from the world's earlier ones."""
        self._usage, self._lineup = usage, lineup
        self._always_dates = bool(self.preemptable.queues or self.fleet.config.budgets)
        if before is None:
            usage.reset(self.fleet.config)

    def bind(self, group: Group) -> None:
        """Compiles the group's job for this ledger."""
        job, queue = group.lead, self.fleet.config.queues.get(group.lead.queue)
        group.epoch = self.epoch
        group.shape = shape = self.catalog.shape_of(job)
        group.counters = counters = self.limits.counters(job)
        group.by_place = any(
            counter.by_place or not shape.fixed or (shape.assured and "mem" in counter.caps) for counter in counters
        )
        if self.fleet.config.budgets or group.budgets:
            group.budgets = self.budgets.counters(job)
            group.by_place |= bool(group.budgets) and not shape.fixed
        group.closed = queue is None or not queue.open
        group.steady = self.catalog.caching and not (shape.volatile or group.by_place)

    def set_open(self, states: Mapping[str, bool]) -> None:
        """Says of these hosts whether they take new work."""
        hosts, column = self.fleet.open.copy(), self.fleet.layout.column
        hosts[[column[name] for name in states]] = np.array(list(states.values()), dtype=bool)
        self.fleet.set_open(hosts)
        self.verdicts.room_changed(True)

    def read_gauges(self, host: str, names: Iterable[str]) -> None:
        """A shape that reads a gauge is volatile, so none that has a verdict can newly fit."""
        self.fleet.refresh(host, names, self.room)
        self.verdicts.room_changed(False)

    def charge(self, run: Run, sign: int, group: Group | None = None) -> None:
        """Adds a run, or with a `sign` of -1 takes it out. Its group saves working out again what it counts for."""
        job, allocation = run.job, run.allocation
        if sign > 0:
            run.charged = self._charged(run) if run.suspended or run.actual else allocation.shares
        self.room.charge(run.charged, allocation.shared, job.needs, sign)
        if counters := group.counters if group else self.limits.counters(job):
            self.limits.charge(counters, allocation, sign, group.shape.floor if group and not group.by_place else None)
        if self._always_dates or self._lineup.uses_usage:
            self._date(run, sign)
        for share in allocation.shares:
            if (run.actual or run.suspended) and self._may_borrow(share):
                self._borrow(run, share, sign)
            if share.gpus:
                kind = share.cpus, len(share.gpus), 100 if share.gpus[0].exclusive else share.gpus[0].percent
                if count := self._mix.pop(kind, 0) + sign:
                    self._mix[kind] = count
        self.verdicts.room_changed(sign < 0)

    def confirm(self, tentative: Run, run: Run) -> None:
        """Passes the charges on to a run that differs only in when it started."""
        run.charged, run.allocation = tentative.charged, tentative.allocation
        if self._always_dates or self._lineup.uses_usage:
            self._date(tentative, -1)
            self._date(run, 1)
        self.verdicts.room_changed(False)

    def count_ahead(self, group: Group, allocation: Allocation, now: float, sign: int) -> None:
        """Counts against the group's limits a job that has yet to start. The round that does so takes it back."""
        self.limits.charge(group.counters, allocation, sign)
        self.budgets.charge(group.lead, allocation, now, sign)
        self.verdicts.room_changed(False)

    def _date(self, run: Run, sign: int) -> None:
        """Enters a run in, or takes it out of, what depends on when it started."""
        if self._lineup.uses_usage and not run.suspended:
            self._usage.charge(run.job, run.allocation, run.started, sign)
        self.preemptable.charge(run, sign)
        if self.fleet.config.budgets:
            self.budgets.charge(run.job, run.allocation, run.started, sign)

    def _may_borrow(self, share: Share) -> bool:
        """Whether its worker takes back what it uses beyond its allocation, when others need that."""
        column = self.fleet.layout.column.get(share.host)
        return bool(share.assured_mb or (column is not None and self.fleet.levels[column] >= MEMORY_LIMITS))

    def _borrow(self, run: Run, share: Share, sign: int) -> None:
        """Use within the assured memory is not reported, so a suspended job is taken to use it all."""
        own = share.mem_mb + share.assured_mb
        used = max(math.ceil((run.actual or {}).get(share.host, {}).get("mem", 0)), own)
        step = sign * (used - (share.mem_mb + run.parked_mb(share) if run.suspended else own))
        if total := self._borrowed.pop(share.host, 0) + step:
            self._borrowed[share.host] = total

    def _charged(self, run: Run) -> tuple[Share, ...]:
        shares = []
        for share in run.allocation.shares:
            if actual := (run.actual or {}).get(share.host):
                share = self._at_real_use(share, actual)
            if run.suspended:
                share = replace(share, cpus=0, cores=(), assured_mb=run.parked_mb(share))
            shares.append(share)
        return tuple(shares)

    def _at_real_use(self, share: Share, actual: dict[str, float]) -> Share:
        """A reported gauge already shows what the job uses, so there only the unused reservation is charged."""
        amounts = dict(share.amounts)
        for name in sorted(self.fleet.gauges.intersection(actual)):
            reserved = amounts.get(name, 0)
            measured = name in self.fleet.measured
            amounts[name] = max(reserved - actual[name], 0) if measured else max(reserved, actual[name])
        mem_mb = share.mem_mb if self._may_borrow(share) else max(share.mem_mb, math.ceil(actual.get("mem", 0)))
        return replace(share, mem_mb=mem_mb, amounts={name: amount for name, amount in amounts.items() if amount})
