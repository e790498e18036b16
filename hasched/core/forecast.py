"""Estimated starts: the waiting jobs are laid, in order, into what the running ones are likely to leave free.

A forecast is for one set of hosts, and counts their CPUs, memory and GPUs and the shared resources as one pool. It
knows nothing of jobs yet to come, nor of limits. It is worked out only as far as it is asked, and past `MAX_LAID` jobs
it goes on at the pace at which the pool gets through the waiting work.
"""

import heapq
import itertools
from collections.abc import Iterator

import numpy as np

from hasched.core.room import CPUS, IDLE_CARDS, MEM, UNIT, Floats, Mask
from hasched.core.rounds.backfill import usable_hosts
from hasched.core.shapes.shape import Shape
from hasched.core.world.backlog import Group
from hasched.core.world.runs import Run
from hasched.core.world.world import World
from hasched.model.events import SlimJob

MAX_LAID = 300
MAX_RUNS = 2000
"""The runs that end later than these are taken to end with the last of them."""
MAX_POOLS = 8
"""Jobs for further sets of hosts get the forecast of the whole cluster."""
_SLACK = 1e-6


def likely_ends(world: World, now: float) -> list[tuple[float, Run]]:
    first = itertools.islice(world.outlook.latest_ends(now), MAX_RUNS)
    ends = [(world.outlook.likely_end(run, latest, now), run) for latest, run in first]
    return sorted(ends, key=lambda pair: (pair[0], pair[1].id))


class _Pool:
    """`_free[n]` is what is free from `_times[n]` on. The last row is the whole pool."""

    def __init__(self, world: World, hosts: Mask, ends: list[tuple[float, Run]], now: float) -> None:
        self._world, self._hosts, self._now = world, hosts, now
        empty = world.ledger.fleet.empty
        self._shared = sorted(empty.shared)
        own = empty.free[[CPUS, MEM, IDLE_CARDS]][:, hosts].sum(axis=1)
        self._total: Floats = np.array([*own, *(empty.shared[name] / UNIT for name in self._shared)])
        held = [(end, amounts) for end, run in ends if any(amounts := self._held(run))]
        self._times: Floats = np.array([now, *(end for end, _ in held)])
        freed = np.cumsum([[0.0] * len(self._total), *(amounts for _, amounts in held)], axis=0)
        self._free: Floats = self._total - freed[-1] + freed
        if len(ends) < len(world.runs.by_id):
            unseen = self._free[0, CPUS] - world.ledger.room.free[CPUS][hosts].sum()
            self._free[:-1, CPUS] -= unseen
        self.next_end = float(self._times[1]) if held else now
        self._groups = [group for group in world.backlog.groups.values() if not group.parked]
        self._queue = self._in_order()
        self._starts: dict[int, float] = {}
        self._last = now
        self._pace: float | None = None

    def _held(self, run: Run) -> list[float]:
        column = self._world.ledger.fleet.layout.column
        here = [share for share in run.charged if share.host in column and self._hosts[column[share.host]]]
        return [
            sum(share.cpus for share in here),
            sum(share.mem_mb for share in here),
            sum(use.percent for share in here for use in share.gpus) / 100,
            *(run.allocation.shared.get(name, 0) for name in self._shared),
        ]

    def _asked(self, group: Group) -> Floats | None:
        """None for a job that takes none of these hosts."""
        world = self._world
        shape: Shape = world.ledger.catalog.shape_of(group.lead)
        if not shape.options:
            return None
        usable = usable_hosts(world, shape, world.ledger.fleet.open)
        if not (common := np.count_nonzero(usable & self._hosts)):
            return None
        asked = np.array([shape.floor.get(name, 0) for name in ("cpus", "mem", "gpus", *self._shared)], dtype=float)
        if (needs := group.lead.needs).exclusive:
            asked[CPUS] = max(asked[CPUS], (needs.hosts or 1) * self._total[CPUS] / np.count_nonzero(self._hosts))
        asked[: IDLE_CARDS + 1] *= common / np.count_nonzero(usable)
        np.minimum(asked, self._total, out=asked)
        return asked

    def _place(self, job: SlimJob) -> tuple[float, ...]:
        lineup = self._world.lineup
        return lineup.level(job.queue), *lineup.rank(job, self._world.pace.stirred)

    def _in_order(self) -> Iterator[tuple[int, Group]]:
        firsts = [(self._place(group.lead), group.lead.id, group) for group in self._groups]
        members = [self._members(group, place) for place, _, group in heapq.nsmallest(4 * MAX_LAID, firsts)]
        return ((job_id, group) for _, job_id, group in heapq.merge(*members))

    def _members(self, group: Group, place: tuple[float, ...]) -> Iterator[tuple[tuple[float, ...], int, Group]]:
        backlog = self._world.backlog
        if group.lead.elements is not None:
            for first, last in backlog.ready[group.lead.id]:
                yield from ((place, job_id, group) for job_id in range(first, last + 1))
            return
        for job_id in group.ids(MAX_LAID):
            place = max(place, self._place(backlog.jobs[job_id]))
            yield place, job_id, group

    def _lay(self, asked: Floats, seconds: float) -> float:
        """At the first time from which it fits for its whole run."""
        times, steps = self._times, np.arange(len(self._times))
        short = (self._free < asked - _SLACK).any(axis=1)
        next_short = np.minimum.accumulate(np.where(short, times, np.inf)[::-1])[::-1]
        first = int(steps[(next_short >= times + seconds) | (steps == steps[-1])][0])
        start = float(times[first])
        beyond = int(times.searchsorted(start + seconds))
        self._times = np.insert(times, beyond, start + seconds)
        self._free = np.insert(self._free, beyond, self._free[beyond - 1], axis=0)
        self._free[first:beyond] -= asked
        return start

    def start(self, job_id: int, position: int) -> float:
        while job_id not in self._starts and len(self._starts) < MAX_LAID and (entry := next(self._queue, None)):
            if (asked := self._asked(entry[1])) is not None:
                job = self._world.backlog.jobs.get(entry[0], entry[1].lead)
                start = self._starts[entry[0]] = self._lay(asked, self._world.outlook.likely(job))
                self._last = max(self._last, start)
        if job_id in self._starts:
            return self._starts[job_id]
        return self._last + max(position - len(self._starts), 0) * self._seconds_each()

    def _seconds_each(self) -> float:
        """For how long the mean waiting job takes the whole pool, by a sample of the groups."""
        if self._pace is None:
            world, work, jobs = self._world, np.zeros(len(self._total)), 0
            groups = sorted(self._groups, key=lambda group: group.lead.id)
            for group in groups[:: 1 + len(groups) // MAX_LAID]:
                jobs += (waiting := world.backlog.waiting(group))
                if (asked := self._asked(group)) is not None:
                    work += waiting * world.outlook.likely(group.lead) * asked
            self._pace = float((work / np.maximum(self._total, 1)).max()) / max(jobs, 1)
        return self._pace


class Forecast:
    """It serves for one moment, and changes nothing."""

    def __init__(self, world: World, now: float) -> None:
        self._world, self._now = world, now
        self.ends = likely_ends(world, now)
        self._pools: dict[bytes, _Pool] = {}

    def start(self, group: Group, job_id: int, position: int, *, blocked: bool) -> float | None:
        """A `blocked` job cannot start before some run ends, however much the pool has free."""
        world = self._world
        hosts = usable_hosts(world, group.shape, world.ledger.fleet.open)
        if not hosts.any():
            return None
        if hosts.tobytes() not in self._pools and len(self._pools) >= MAX_POOLS:
            hosts = world.ledger.fleet.open
        if (key := hosts.tobytes()) not in self._pools:
            self._pools[key] = _Pool(world, hosts, self.ends, self._now)
        pool = self._pools[key]
        return max(pool.start(job_id, position), pool.next_end if blocked else self._now)
