"""What earlier jobs of a round keep from later ones.

A blocked job keeps room in one of three ways: a backfill reservation (see `backfill`), a promise of room that
preemption or a resumption is waiting for, or, without backfill, a barrier on every host that it could use.
"""

import math

import numpy as np

from hasched.core.room import Mask, Room
from hasched.core.rounds import backfill, preemption
from hasched.core.rounds.backfill import BackfillReservation
from hasched.core.world.backlog import Group
from hasched.core.world.world import World
from hasched.model import guesses
from hasched.model.events import SlimJob
from hasched.model.jobs import Allocation

MAX_RESERVING = 8
"""After the first, a job gets a reservation only on hosts that no earlier job with one could use."""
MAX_PLANS = 16


class SetAside:
    """The backfill reservations and the promised room of one round.

    Reservations are worked out only when a later job does fit, since on a full cluster none does. Every job that starts
    afterwards is charged to the rooms that it takes from, so that what they show as spare still is.
    """

    def __init__(self, world: World, now: float) -> None:
        self._world, self._now = world, now
        self.blocked: list[tuple[Group, Mask]] = []
        """In order, with the hosts that each is allowed."""
        self.reserved: list[BackfillReservation] = []
        self.promised: Room | None = None
        """The room once the jobs on their way out have gone, less what is promised."""
        self.promised_to = 0
        self.due = math.inf
        self._planned = self._plans = self._reserving = 0
        self._free_hosts: Mask | None = None
        """Those that no job with a reservation could use; None before the first."""
        self._unreserved: dict[tuple[tuple[BackfillReservation, ...], int], tuple[Mask, Mask]] = {}
        self._spare: dict[tuple[BackfillReservation, ...], Room] = {}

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

    def in_the_way(self, job: SlimJob | None) -> tuple[BackfillReservation, ...]:
        """The reservations that the job is taken to outlast; all without one."""
        while self._planned < len(self.blocked):
            attention, (group, allowed) = self._world.attention, self.blocked[self._planned]
            before = attention.job
            attention.turn_to(group.lead.id)
            self._plan(group, allowed)
            attention.turn_to(before)
            self._planned += 1
        world, now = self._world, self._now
        if job is None or not self.reserved or (span := world.outlook.span(job)) is None:
            return tuple(self.reserved)
        longest, level = world.outlook.longest(job) or span, world.lineup.level(job.queue)
        return tuple(
            [
                each
                for each in self.reserved
                if now + (span if each.trusts(level, longest, now) else longest) > each.until
            ]
        )

    def _plan(self, group: Group, allowed: Mask) -> None:
        if self._reserving >= MAX_RESERVING or self._plans >= MAX_PLANS:
            return
        world, within = self._world, self._free_hosts
        usable = backfill.usable_hosts(world, group.shape, allowed)
        if within is not None and not (usable & within).any():
            return
        self._plans += 1
        if not (reserved := self._remembered_plan(group, within)):
            return
        self.reserved += reserved
        self.due = min(self.due, *(each.expires for each in reserved))
        self._free_hosts = (world.ledger.fleet.open if within is None else within) & ~usable
        self._reserving = self._reserving + 1 if self._free_hosts.any() else MAX_RESERVING
        if reserved[0].until == math.inf:
            submitted = group.lead.submitted
            self.due = min(self.due, submitted + backfill.sets_after(max(self._now - submitted, 0))[1])

    def _remembered_plan(self, group: Group, within: Mask | None) -> list[BackfillReservation]:
        world, job = self._world, group.lead
        if not world.caching or group.shape.volatile or world.calendar.reservations:
            return backfill.plan(world, group, self._now, within)
        sets = backfill.sets_after(max(self._now - job.submitted, 0))[0]
        first = job.id if job.elements is None else world.backlog.ready[job.id][0][0]
        key = job.id, first, group.key, sets, None if within is None else within.tobytes()
        plans = world.ledger.verdicts.plans
        if key not in plans or any(each.expires <= self._now for each in plans[key]):
            if len(plans) > 4 * MAX_PLANS:
                plans.clear()
            plans[key] = backfill.plan(world, group, self._now, within)
        reserved: list[BackfillReservation] = plans[key]
        return reserved

    def room_beside(self, reserved: tuple[BackfillReservation, ...]) -> Room:
        """What is free now and in none of these reservations, nor promised."""
        if reserved not in self._spare:
            room = self._world.ledger.room
            for other in (self.promised, *(each.future for each in reserved)):
                room = room if other is None else room.within(other)
            self._spare[reserved] = room
        return self._spare[reserved]

    def hosts_beside(self, reserved: tuple[BackfillReservation, ...], allowed: Mask) -> Mask:
        """The allowed hosts that none of these reservations is on."""
        key = reserved, id(allowed)
        if key not in self._unreserved:
            taken = np.logical_or.reduce([backfill.hosts_of(self._world, each.allocation) for each in reserved])
            self._unreserved[key] = allowed, self._world.ledger.fleet.shared_copy(allowed & ~taken)
        return self._unreserved[key][1]

    def started(self, job: SlimJob, allocation: Allocation, reserved: tuple[BackfillReservation, ...]) -> None:
        """`reserved` are those whose room the job has taken from."""
        if self.promised is not None:
            self.promised.charge(allocation.shares, allocation.shared, job.needs, 1)
        if self._world.outlook.guessing and len(reserved) < len(self.reserved):
            end = self._now + guesses.at_most(job, job.soft_limit)
            if any(end > each.until for each in self.reserved if each not in reserved):
                # It passed by its guess. Its limit may put the reservation later, which lets more jobs pass.
                self.due = self._now
        for each in reserved:
            each.future.charge(allocation.shares, allocation.shared, job.needs, 1)
        self._spare = {}

    def changed(self) -> None:
        self._spare = {}


class Barrier:
    """Without backfill: nothing passes a blocked job on any host, or for any shared resource, that it could use."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.hosts: Mask = world.ledger.fleet.open
        """Those still open to later jobs."""
        self.shared: set[str] = set()
        self.first = 0

    def add(self, group: Group, allowed: Mask) -> bool:
        """Returns whether any host is left."""
        self.first = self.first or group.lead.id
        usable = backfill.usable_hosts(self._world, group.shape, allowed)
        if usable is self._world.ledger.fleet.everywhere:
            return False
        self.hosts = self.hosts & ~usable
        self.shared |= group.shape.shared
        return bool(np.count_nonzero(self.hosts))
