"""What earlier jobs of a round keep from later ones.

A blocked job claims room in one of three ways: a hold (see `backfill`), a promise of room that preemption or a
resumption is waiting for, or, without backfill, every host that it could use. Holds are worked out only when a later
job does fit, since on a full cluster none does.
"""

import math

import numpy as np

from hasched.core.room import Mask, Room
from hasched.core.rounds import backfill, preemption
from hasched.core.rounds.backfill import Hold
from hasched.core.world.backlog import Group
from hasched.core.world.world import World
from hasched.model.events import SlimJob
from hasched.model.jobs import Allocation

MAX_HOLDERS = 8
"""After the first, a job gets a hold only on hosts that no earlier holder could use."""
MAX_PLANS = 16


class Claims:
    def __init__(self, world: World, now: float) -> None:
        self._world, self._now = world, now
        self.blocked: list[tuple[Group, Mask]] = []
        """In order, with the hosts that each is allowed."""
        self.holds: list[Hold] = []
        self.promised: Room | None = None
        """The room once the jobs on their way out have gone, less what is promised."""
        self.promised_to = 0
        self.due = math.inf
        self._planned = self._plans = self._holders = 0
        self._free_hosts: Mask | None = None
        """Those that no holder could use; None before the first."""
        self._unheld: dict[tuple[tuple[Hold, ...], int], tuple[Mask, Mask]] = {}
        self._spare: dict[tuple[Hold, ...], Room] = {}

    @property
    def planned(self) -> bool:
        return self._planned == len(self.blocked)

    def soon(self, job_id: int) -> Room:
        """The promised room, for a caller that may change it on this job's behalf."""
        if self.promised is None:
            self.promised = preemption.room_soon(self._world)
        self.promised_to = self.promised_to or job_id
        self._spare = {}
        return self.promised

    def in_the_way(self, time_limit: float | None) -> tuple[Hold, ...]:
        """The holds that a job with this limit might outlast."""
        while self._planned < len(self.blocked):
            self._plan(*self.blocked[self._planned])
            self._planned += 1
        if time_limit is None:
            return tuple(self.holds)
        end = self._now + time_limit
        return tuple([hold for hold in self.holds if end > hold.until])

    def _plan(self, group: Group, allowed: Mask) -> None:
        if self._holders >= MAX_HOLDERS or self._plans >= MAX_PLANS:
            return
        world, within = self._world, self._free_hosts
        usable = backfill.usable_hosts(world, group.shape, allowed)
        if within is not None and not (usable & within).any():
            return
        self._plans += 1
        if not (holds := self._remembered_plan(group, within)):
            return
        self.holds += holds
        self._free_hosts = (world.fleet.open if within is None else within) & ~usable
        self._holders = self._holders + 1 if self._free_hosts.any() else MAX_HOLDERS
        if holds[0].until == math.inf:
            submitted = group.lead.submitted
            self.due = min(self.due, submitted + backfill.sets_after(max(self._now - submitted, 0))[1])

    def _remembered_plan(self, group: Group, within: Mask | None) -> list[Hold]:
        world, job = self._world, group.lead
        if not world.caching or group.shape.volatile or world.calendar.reservations:
            return backfill.plan(world, group, self._now, within)
        if world.plans[0] != world.version:
            world.plans = world.version, {}
        sets = backfill.sets_after(max(self._now - job.submitted, 0))[0]
        first = job.id if job.elements is None else world.backlog.ready[job.id][0][0]
        key = job.id, first, group.key, sets, None if within is None else within.tobytes()
        if key not in world.plans[1]:
            if len(world.plans[1]) > 4 * MAX_PLANS:
                world.plans[1].clear()
            world.plans[1][key] = backfill.plan(world, group, self._now, within)
        holds: list[Hold] = world.plans[1][key]
        return holds

    def room_beside(self, holds: tuple[Hold, ...]) -> Room:
        """What is free now and claimed by none of these holds, nor promised."""
        if holds not in self._spare:
            room = self._world.room
            for other in (self.promised, *(hold.future for hold in holds)):
                room = room if other is None else room.within(other)
            self._spare[holds] = room
        return self._spare[holds]

    def hosts_beside(self, holds: tuple[Hold, ...], allowed: Mask) -> Mask:
        """The allowed hosts that none of these holds is on."""
        key = holds, id(allowed)
        if key not in self._unheld:
            held = np.logical_or.reduce([backfill.hosts_of(self._world, hold.allocation) for hold in holds])
            self._unheld[key] = allowed, self._world.fleet.shared_copy(allowed & ~held)
        return self._unheld[key][1]

    def started(self, job: SlimJob, allocation: Allocation, holds: tuple[Hold, ...]) -> None:
        """`holds` are those whose room the job has taken from."""
        if self.promised is not None:
            self.promised.charge(allocation.shares, allocation.shared, job.needs, 1)
        for hold in holds:
            hold.future.charge(allocation.shares, allocation.shared, job.needs, 1)
        self._spare = {}

    def changed(self) -> None:
        self._spare = {}


class Barrier:
    """Without backfill: nothing passes a blocked job on any host, or for any shared resource, that it could use."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.hosts: Mask = world.fleet.open
        """Those still open to later jobs."""
        self.shared: set[str] = set()
        self.first = 0

    def add(self, group: Group, allowed: Mask) -> bool:
        """Returns whether any host is left."""
        self.first = self.first or group.lead.id
        usable = backfill.usable_hosts(self._world, group.shape, allowed)
        if usable is self._world.fleet.everywhere:
            return False
        self.hosts = self.hosts & ~usable
        self.shared |= group.shape.shared
        return bool(np.count_nonzero(self.hosts))
