"""Choosing the least that must go for a job of a preempting queue to fit.

The question is asked of the room as it will be once the jobs already on their way out have gone, and less what has
been promised to other such jobs. So a need that is being met preempts nothing more.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec

from hasched.core.placement.place import fits, place
from hasched.core.placement.search import Search
from hasched.core.room import Room
from hasched.core.rounds.backfill import Releases, charge_run, runs_in_the_way, usable_hosts
from hasched.core.shapes.shape import Shape
from hasched.core.world.ledger import Rank
from hasched.core.world.runs import Run
from hasched.core.world.world import World
from hasched.model.config import Queue
from hasched.model.decisions import Preempt
from hasched.model.jobs import Allocation, Needs, Share

MAX_SINGLES = 32
"""How many victims are tried alone, against a set of smaller ones."""
MAX_REPRIEVES = 256
"""How many victims on the job's hosts are tried for whether it fits without them."""
DEFAULT_GRACE = 30.0
_NO_NEEDS = Needs()


class Eviction(NamedTuple):
    victims: list[Run]
    allocation: Allocation


def order_for(run: Run, by: int, queue: Queue) -> Preempt:
    """A job that is only to be paused must survive its warning, so there the signal is by default a harmless one."""
    grace = DEFAULT_GRACE if queue.preempt_grace is None else queue.preempt_grace
    if queue.preempt_mode == "suspend" and (queue.preempt_signal or queue.preempt_grace):
        return Preempt(run.id, run.attempt, by, "warn", queue.preempt_signal or "CONT", grace)
    return Preempt(run.id, run.attempt, by, queue.preempt_mode, queue.preempt_signal or "TERM", grace)


def cpus_of(run: Run) -> tuple[Share, ...]:
    """What suspension frees, and resumption takes back: CPUs, their cores, and the assured memory not in use."""
    return tuple(
        msgspec.structs.replace(each, mem_mb=0, gpus=(), amounts={}, assured_mb=each.assured_mb - run.parked_mb(each))
        for each in run.allocation.shares
    )


def charge_cpus(room: Room, run: Run, sign: int) -> None:
    room.charge(cpus_of(run), {}, _NO_NEEDS, sign)


def charge_assured(room: Room, run: Run) -> None:
    shares = tuple(Share(share.host, 0, 0, assured_mb=share.assured_mb) for share in cpus_of(run))
    room.charge(shares, {}, _NO_NEEDS, 1)


def parked_by_host(world: World) -> Counter[str]:
    parked = Counter[str]()
    for run in world.runs.interrupted.values():
        for share in run.allocation.shares if run.suspended and run.actual else ():
            parked[share.host] += run.parked_mb(share)
    return parked


def waits_for_suspended(world: World, run: Run, parked: Counter[str]) -> bool:
    """Whether another suspended job must end before this one has its memory, and so must be free to resume first."""
    workers = world.hosts.workers
    return any(each.assured_mb + parked[each.host] > workers[each.host].facts.mem_mb for each in cpus_of(run))


def room_soon(world: World) -> Room:
    room = world.ledger.room.copy()
    for run in world.runs.interrupted.values():
        if run.stopping:
            charge_run(room, run, -1)
        elif run.leaving and not run.suspended:
            charge_cpus(room, run, -1)
    return room


def any_hope(world: World, queue: str) -> bool:
    """Whether some job is on its way out, or of a queue as low as one that this queue may preempt."""
    preemptable = world.ledger.preemptable
    if (queues := preemptable.queues.get(queue)) is None:
        return False
    return bool(world.runs.interrupted) or preemptable.any_as_low_as(max(queues.values()))


class VictimSearch:
    """One job's search for victims, in the room of `search`, which is left as it was."""

    def __init__(self, world: World, queue: str, shape: Shape, search: Search) -> None:
        self._world, self._shape, self._search = world, shape, search
        self._queues = world.ledger.preemptable.queues[queue]
        self._suspend = world.config.queues[queue].preempt_mode == "suspend"
        self._hosts = usable_hosts(world, shape, search.allowed)
        self.charge = charge_cpus if self._suspend else charge_run
        self.considered = 0

    def evict(self) -> Eviction | None:
        """There are no victims where the job fits already."""
        if placed := place(self._shape, self._search):
            return Eviction([], placed[0])
        if (victims := self._fewest()) is None:
            return None
        victims = self._single(victims) or victims
        search = self._scratch()
        for run in victims:
            self.charge(search.room, run, -1)
        placed = place(self._shape, search)
        return placed and Eviction(victims, placed[0])

    def _scratch(self) -> Search:
        return replace(self._search, room=self._search.room.copy())

    def _candidates(self, first: Rank, beyond: Rank) -> Iterator[Run]:
        world = self._world
        runs = map(world.runs.by_id.__getitem__, world.ledger.preemptable.ids(first, beyond))
        for run in runs_in_the_way(world, runs, self._shape, self._hosts):
            busy = run.id in world.runs.unconfirmed or run.stopping or (self._suspend and run.suspended)
            if run.job.queue in self._queues and not busy:
                self.considered += 1
                yield run

    def _fewest(self) -> list[Run] | None:
        """Releases in order until the job fits, then spares every victim that it fits without, the dearest first."""
        shape, search = self._shape, self._scratch()
        releases = Releases(search.room, self._candidates((), (max(self._queues.values()) + 1,)), self.charge)
        if not releases.until_fits(shape, search) or (placed := place(shape, search)) is None:
            return None
        hosts, shared = {share.host for share in placed[0].shares}, placed[0].shared
        suspects = []
        for run in reversed(releases.seen[: releases.count]):
            if any(share.host in hosts for share in run.charged) or not shared.keys().isdisjoint(run.allocation.shared):
                suspects.append(run)
            else:
                self.charge(search.room, run, 1)
        victims = []
        for run in suspects[:MAX_REPRIEVES]:
            self.charge(search.room, run, 1)
            if not fits(shape, search):
                self.charge(search.room, run, -1)
                victims.append(run)
        return victims + suspects[MAX_REPRIEVES:]

    def _single(self, victims: list[Run]) -> list[Run] | None:
        """One victim that does as well as several, is no larger than they are together, and is of no higher a queue."""
        if len(victims) < 2:
            return None
        sizes, highest = [run.size for run in victims], max(self._queues[run.job.queue] for run in victims)
        above = max(sizes)[0], max(sizes)[1] + 1
        beyond = sum(size[0] for size in sizes), sum(size[1] for size in sizes) + 1
        priorities = sorted({priority for priority in self._queues.values() if priority <= highest})
        worth = itertools.chain.from_iterable(self._candidates((each, above), (each, beyond)) for each in priorities)
        search = self._scratch()
        for run in itertools.islice(worth, MAX_SINGLES):
            self.charge(search.room, run, -1)
            if fits(self._shape, search):
                return [run]
            self.charge(search.room, run, 1)
        return None
