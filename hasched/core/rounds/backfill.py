"""Backfill reservations: what a blocked job will take when it can start, so that later jobs do not delay it.

Running jobs are released from a copy of the room, in the order in which their time limits end them, until the blocked
job fits. What is left once it is charged there is spare: a later job either ends before then, or must fit in the spare.

Jobs without a time limit are taken to end last, oldest first. A later job with a limit then may start, since the wait
for it is bounded. One without may take only what is spare, so the jobs to wait for never grow in number. And because
the oldest may never end, a job that has waited long reserves further sets of hosts.

Under the `adaptive` picker soft limits stand in for the missing ones (see `world.outlook`), and a later job of the same
queue priority passes if its guess ends in time. A wrong guess delays the blocked job, so the later job's limit counts
instead once the blocked one has waited for twice that limit, or for `TRUST`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hasched.core.placement.place import fits, place
from hasched.core.placement.search import Search
from hasched.core.room import CPUS, Mask, Room
from hasched.core.rounds.pending import search_for, usable_when_idle
from hasched.core.shapes.shape import Shape
from hasched.core.world.backlog import Group
from hasched.core.world.outlook import Ends
from hasched.core.world.runs import Run
from hasched.core.world.world import World
from hasched.model.jobs import Allocation

HORIZON = 2000
"""How many running jobs one plan may release. A job that needs more gone reserves its hosts whole."""
PATIENCE = 600.0
"""A job whose start is unknown reserves one more set of hosts each time its wait, in these seconds, doubles."""
TRUST = 24 * 3600.0
MAX_SETS = 8
MAX_TIES = 64
"""Jobs that end at the very time of the last one needed add to the spare, up to this many."""


@dataclass(slots=True, eq=False)
class BackfillReservation:
    job: int
    until: float
    """A job that ends by then does not delay it."""
    known: bool
    """It can start then."""
    future: Room
    """The room at that time, with the job in it."""
    allocation: Allocation
    expires: float = math.inf
    """When a job that it counts on outruns a soft limit."""
    level: int = 0
    since: float = 0.0
    """With `level`: from when the job has waited, and where its queue stands."""

    def trusts(self, level: int, longest: float, now: float) -> bool:
        """Whether a job of that level, which may run for so long, can pass by its guess."""
        return level == self.level and now - self.since <= min(2 * longest, TRUST)

    def start(self, now: float) -> float | None:
        return max(self.until, now) if self.known else None


class Releases:
    """A room, with the first so many of some runs given back."""

    def __init__(self, room: Room, runs: Iterator[Run], give_back: Callable[[Room, Run, int], None]) -> None:
        self.room, self.seen, self.count = room, list[Run](), 0
        self._runs, self._charge = runs, give_back

    def peek(self) -> Run | None:
        if self.count == len(self.seen):
            if (run := next(self._runs, None)) is None:
                return None
            self.seen.append(run)
        return self.seen[self.count]

    def seek(self, count: int) -> None:
        while self.count < count and (run := self.peek()):
            self._charge(self.room, run, -1)
            self.count += 1
        while self.count > count:
            self.count -= 1
            self._charge(self.room, self.seen[self.count], 1)

    def until_fits(self, shape: Shape, search: Search) -> bool:
        """Stops at the fewest releases with which the shape fits, by doubling and then halving."""
        while self.room.cpus < shape.cpus and self.peek():
            self.seek(self.count + 1)
        too_few, step = self.count - 1, 1
        while not fits(shape, search):
            if not self.peek():
                return False
            too_few = self.count
            self.seek(self.count + step)
            step *= 2
        enough = self.count
        while enough - too_few > 1:
            self.seek((enough + too_few) // 2)
            if fits(shape, search):
                enough = self.count
            else:
                too_few = self.count
        self.seek(enough)
        return True


def charge_run(room: Room, run: Run, sign: int) -> None:
    room.charge(run.charged, run.allocation.shared, run.job.needs, sign)


def usable_hosts(world: World, shape: Shape, allowed: Mask) -> Mask:
    """The hosts on which some task of the shape could run if they were idle."""
    catalog = world.ledger.catalog
    usable = usable_when_idle(shape, catalog)
    return usable if allowed is catalog.fleet.everywhere else usable & allowed


def runs_in_the_way(world: World, runs: Iterator[Run], shape: Shape, hosts: Mask) -> Iterator[Run]:
    """Those of the runs that are on these hosts, or use a shared resource that the shape needs."""
    if hosts is world.ledger.fleet.everywhere:
        yield from runs
        return
    # A host that the fleet no longer has reads the last byte.
    wanted, column, shared = hosts.tobytes() + b"\0", world.ledger.fleet.layout.column.get, shape.shared
    for run in runs:
        for share in run.charged:
            if wanted[column(share.host, -1)]:
                yield run
                break
        else:
            if shared and not shared.isdisjoint(run.allocation.shared):
                yield run


def sets_after(waited: float) -> tuple[int, float]:
    """How many sets of hosts a job reserves after this wait, and the wait at which it reserves one more."""
    sets = min(1 + int(math.log2(1 + waited / PATIENCE) + 1e-9), MAX_SETS)
    return sets, PATIENCE * (2**sets - 1) if sets < MAX_SETS else math.inf


def plan(
    world: World, group: Group, now: float, within: Mask | None = None, ends: Ends | None = None
) -> list[BackfillReservation]:
    """Empty where the job cannot start before a reservation of its hosts, or does not fit `within` them."""
    search = search_for(world, group, now)
    search.least, search.avoid = True, world.ledger.room.free[CPUS]
    sets = sets_after(search.waited)[0]
    if within is not None:
        search.allowed = search.allowed & within
    ends = ends or partial(world.outlook.latest_ends, now)
    first = _plan_once(world, group, search, ends)
    if first and first.known and world.calendar.reservations:
        then = world.allowed(group.lead, max(first.until, now))
        if not all(then[world.ledger.fleet.layout.column[share.host]] for share in first.allocation.shares):
            search.allowed = search.allowed & then
            first = _plan_once(world, group, search, ends)
    planned = [first] if first else []
    while planned and len(planned) < sets and planned[0].until == math.inf:
        search.allowed = search.allowed & ~hosts_of(world, planned[-1].allocation)
        if not search.allowed.any() or (further := _plan_once(world, group, search, ends)) is None:
            break
        planned.append(further)
    for each in planned:
        each.level = world.lineup.level(group.lead.queue)
        each.since = max(group.lead.submitted, group.lead.begin or 0.0)
    return planned


def hosts_of(world: World, allocation: Allocation) -> Mask:
    mask = np.zeros(world.ledger.fleet.size, dtype=bool)
    mask[[world.ledger.fleet.layout.column[share.host] for share in allocation.shares]] = True
    return mask


def _plan_once(world: World, group: Group, search: Search, ends: Ends) -> BackfillReservation | None:
    job, shape, end_of = group.lead, group.shape, dict[int, float]()

    def in_order() -> Iterator[Run]:
        for end, run in ends():
            end_of[run.id] = end
            yield run

    runs = runs_in_the_way(world, in_order(), shape, usable_hosts(world, shape, search.allowed))
    releases = Releases(world.ledger.room.copy(), itertools.islice(runs, HORIZON), charge_run)
    search.room = releases.room
    fitted = releases.until_fits(shape, search)
    until = end_of[releases.seen[releases.count - 1].id] if releases.count else 0.0
    expires = min((end_of[run.id] for run in releases.seen if run.soft_end), default=math.inf)
    if not fitted:
        return _reserve_whole_hosts(world, group, search, until, expires) if releases.count == HORIZON else None
    least = releases.count
    while (
        until < math.inf and releases.count < least + MAX_TIES and (run := releases.peek()) and end_of[run.id] == until
    ):
        expires = min(expires, until) if run.soft_end else expires
        releases.seek(releases.count + 1)
    if (placed := place(shape, search)) is None:
        releases.seek(least)
        placed = place(shape, search)
    assert placed, "it fitted with this many released"
    releases.room.charge(placed[0].shares, placed[0].shared, job.needs, 1)
    return BackfillReservation(job.id, until, until < math.inf, releases.room, placed[0], expires)


def _reserve_whole_hosts(
    world: World, group: Group, search: Search, until: float, expires: float
) -> BackfillReservation | None:
    """The choice is made on the idle cluster, so that it stays the same while those hosts empty."""
    future = world.ledger.fleet.empty.copy()
    if (placed := place(group.shape, replace(search, room=future, avoid=None))) is None:
        return None
    future.free[CPUS, hosts_of(world, placed[0])] = 0
    future.shared |= dict.fromkeys(placed[0].shared, 0)
    return BackfillReservation(group.lead.id, until, False, future, placed[0], expires)
