"""The waiting jobs, in groups of alike ones.

A round looks only at the first job of each group. A group that cannot start until some particular thing happens (a
limit's counter falls, a host changes) is parked under that thing's key, out of the picker's sight, and costs nothing
until it is woken. Held, dependent and not yet due jobs are in no group at all. The `intake` parks groups too, where one
user has more than a round can afford.
"""

import bisect
import heapq
import math
import sys
from array import array
from collections.abc import Iterable

from msgspec.structs import replace

from hasched.core.placement.limits import Counter
from hasched.core.shapes.shape import Shape
from hasched.core.world.budgets import BudgetCounter
from hasched.core.world.demands import DemandTable
from hasched.core.world.intake import AGAIN, NEW, Intake, too_dear_to_recompile
from hasched.core.world.lineup import Lineup
from hasched.model import arrays
from hasched.model.events import Culprit, SlimJob
from hasched.model.jobs import Needs, Ranges

Wake = tuple[str, ...]
HOSTS: Wake = ("hosts",)
"""A host, a reservation or the config changed."""
ANYTHING: Wake = ("anything",)
"""Woken by every round that follows a change."""
SET_ASIDE: Wake = ("set aside",)
MANY_WOKEN = 1000
"""More groups than this are not all looked at in the round after their wake."""

Key = tuple[Needs, str, str, str, int, int, float | None, float | None, int, int]
_MAX_INTERNED = 10_000
_UNBOUND = Shape([])


def key_of(job: SlimJob) -> Key:
    """The fingerprint. An array is a group of its own, and its elements with records are grouped apart from others."""
    array_id = -job.id if job.elements is not None else job.parent
    return (
        job.needs,
        job.user,
        job.queue,
        job.project,
        job.priority,
        job.preference,
        job.time_limit,
        job.estimate,
        job.level,
        array_id,
    )


class Group:
    """Alike waiting jobs in order of id, never empty. `lead` is the first, and stands for them all."""

    __slots__ = (
        "_first", "_ids", "behind", "budgets", "by_place", "closed", "counters", "effort", "epoch", "fresh", "key",
        "lead", "owed", "parked", "said", "shape", "steady",
    )  # fmt: skip

    def __init__(self, key: Key, lead: SlimJob) -> None:
        self.key, self.lead = key, lead
        self._ids, self._first = array("q", (lead.id,)), 0
        self.parked: Wake | None = None
        self.said = ""
        """The code of the last `Pend`."""
        self.behind: tuple[int, float | None] | None = None
        """The job that it last had to let go first, and when that one should start."""
        self.owed = 0
        """How many of its jobs have had victims preempted. No later backfill reservation takes that room from them."""
        self.fresh, self.effort = True, 0.0
        """What it costs a round: see `intake`."""
        self.epoch = -1
        """That of the ledger which filled in the rest, when the group was last examined."""
        self.shape = _UNBOUND
        self.counters: tuple[Counter, ...] = ()
        self.budgets: tuple[BudgetCounter, ...] = ()
        self.by_place = False
        self.closed = False
        self.steady = False
        """Whether it fits follows from its shape, its hosts and the room alone, so verdicts on it are kept."""

    @property
    def size(self) -> int:
        return len(self._ids) - self._first

    def unbind(self) -> None:
        self.epoch, self.shape = -1, _UNBOUND

    def ids(self, most: int | None = None) -> "array[int]":
        return self._ids[self._first : most and self._first + most]

    def add(self, job_id: int) -> None:
        if job_id > self._ids[-1]:
            self._ids.append(job_id)
        else:
            bisect.insort(self._ids, job_id, self._first)

    def remove(self, job_id: int) -> int | None:
        """Returns the id that now leads."""
        ids = self._ids
        if ids[self._first] != job_id:
            del ids[bisect.bisect_left(ids, job_id, self._first)]
            return ids[self._first]
        self._first += 1
        if self._first == len(ids):
            return None
        if self._first > 64 and self._first * 2 > len(ids):
            del ids[: self._first]
            self._first = 0
        return ids[self._first]


class Backlog:
    """Each waiting job is in exactly one group, or counted in `held` or `aside`; an array is counted in neither.

    Each group is either awake, and then in the lineup under its lead's id and in `demands`, or parked under one key.
    """

    def __init__(self, lineup: Lineup) -> None:
        self.lineup = lineup
        self.jobs: dict[int, SlimJob] = {}
        """Pending and held jobs, and arrays. A job leaves when it is dispatched."""
        self.ready: dict[int, Ranges] = {}
        """For each array, the elements that are not dispatched."""
        self.groups: dict[Key, Group] = {}
        self.deferred: dict[int, float] = {}
        """Jobs whose begin time no round has seen pass."""
        self.held: dict[str, int] = {}
        self.aside: dict[str, int] = {}
        """By queue, the pending jobs that are in no group."""
        self.parked: dict[Wake, dict[Group, None]] = {}
        self.demands: DemandTable[Group] = DemandTable()
        self.intake = Intake(lineup)
        self.culprits: tuple[Culprit, ...] = ()
        self.uncompiled = False
        """Whether the ledger, and with it every shape, has been replaced since the last round."""
        self._begins: list[tuple[float, int]] = []
        self._needs: dict[Needs, Needs] = {}

    def waiting(self, group: Group) -> int:
        return group.size if group.lead.elements is None else arrays.count(self.ready[group.lead.id])

    def _size(self, job: SlimJob) -> int:
        return 1 if job.elements is None else arrays.count(self.ready[job.id])

    def group_of(self, job: SlimJob) -> Group | None:
        return self.groups[key_of(job)] if self._grouped(job) else None

    def _grouped(self, job: SlimJob) -> bool:
        if job.state != "pending" or job.waits_for or job.id in self.deferred:
            return False
        return job.elements is None or bool(self.ready[job.id])

    def add(self, job: SlimJob, ready: Ranges | None = None, due: bool = False) -> Group | None:
        group = self.groups.get(key_of(job))
        job = self.jobs[job.id] = self._sharing(job, group)
        if job.elements is not None:
            self.ready[job.id] = job.elements if ready is None else ready
        if job.begin and not due:
            self._defer(job.id, job.begin)
        if not self._grouped(job):
            self._count(job, 1)
            return None
        self.lineup.crowd.wait(job, self._size(job))
        if group is None:
            key = key_of(job)
            group = self.groups[key] = Group(key, job)
            self._enter(group, SET_ASIDE if self.culprits and self.culprit_for(job) else None)
        else:
            group.add(job.id)
            if job.id < group.lead.id:
                self._lead(group, job)
        return group

    def _sharing(self, job: SlimJob, alike: Group | None) -> SlimJob:
        """Decoded jobs each bring their own copies of what most of them have in common."""
        if alike:
            lead = alike.lead
            return replace(job, needs=lead.needs, user=lead.user, queue=lead.queue, project=lead.project)
        if len(self._needs) >= _MAX_INTERNED:
            self._needs.clear()
        needs, intern = self._needs.setdefault(job.needs, job.needs), sys.intern
        return replace(job, needs=needs, user=intern(job.user), queue=intern(job.queue), project=intern(job.project))

    def remove(self, job_id: int) -> Group | None:
        """Returns the group that it was in."""
        if (job := self.jobs.get(job_id)) is None:
            return None
        if group := self.group_of(job):
            self.lineup.crowd.wait(job, -self._size(job))
            self._leave(group, job_id)
        else:
            self._count(job, -1)
        del self.jobs[job_id]
        self.ready.pop(job_id, None)
        self.deferred.pop(job_id, None)
        return group

    def change(self, job: SlimJob, ready: Ranges | None = None) -> None:
        """Adds the job, or replaces it without its group saying the same reason over again."""
        old = self.remove(job.id)
        new = self.add(job, ready)
        if old and new and old.key == new.key:
            new.said, new.behind, new.owed = old.said, old.behind, old.owed

    def take(self, group: Group) -> int:
        """Removes the group's first job, or its array's first element, and returns the id."""
        lead = group.lead
        if lead.elements is None:
            self.lineup.crowd.wait(lead, -1)
            self._leave(group, lead.id)
            del self.jobs[lead.id]
            return lead.id
        element = self.ready[lead.id][0][0]
        self.withdraw(lead.id, element)
        return element

    def withdraw(self, array_id: int, element: int) -> None:
        if array_id not in self.ready or not arrays.contains(self.ready[array_id], element):
            return
        group = self.group_of(self.jobs[array_id])
        self.ready[array_id] = arrays.without(self.ready[array_id], element)
        if group:
            self.lineup.crowd.wait(group.lead, -1)
        if group and self.ready[array_id]:
            self._lead(group, group.lead)
        elif group:
            self._leave(group, array_id)

    def _count(self, job: SlimJob, step: int) -> None:
        if job.elements is None:
            counts = self.held if job.state == "held" else self.aside
            counts[job.queue] = counts.get(job.queue, 0) + step

    def _lead(self, group: Group, job: SlimJob) -> None:
        if group.parked:
            self.intake.remove(group)
            group.lead = job
            self.intake.add(group)
        else:
            self.lineup.remove(group)
            if job.kind != group.lead.kind or job.guess != group.lead.guess or job.soft_limit != group.lead.soft_limit:
                self.demands.unlist(group)
            self.demands.forget_order(group)
            group.lead = job
            self.lineup.add(group)

    def _leave(self, group: Group, job_id: int) -> None:
        lead = group.remove(job_id)
        if lead is None:
            del self.groups[group.key]
            self._exit(group)
        elif lead != group.lead.id:
            self._lead(group, self.jobs[lead])

    def _enter(self, group: Group, parked: Wake | None) -> None:
        group.parked = parked
        if parked:
            self.parked.setdefault(parked, {})[group] = None
        else:
            self.lineup.add(group)
            self.demands.add(group)
        self.intake.add(group)

    def _exit(self, group: Group) -> None:
        self.intake.remove(group)
        if group.parked:
            del self.parked[group.parked][group]
            if not self.parked[group.parked]:
                del self.parked[group.parked]
        else:
            self.lineup.remove(group)
            self.demands.remove(group)

    def park(self, group: Group, until: Wake | None) -> None:
        """With None it is woken."""
        self._exit(group)
        self._enter(group, until)

    def wake(self, keys: Iterable[Wake]) -> None:
        for key in keys:
            if key in self.parked and key not in (NEW, AGAIN, SET_ASIDE):
                groups = self.parked.pop(key)
                for group in groups:
                    group.fresh |= key == HOSTS
                    group.effort = group.effort or float(key == ANYTHING or len(groups) > MANY_WOKEN)
                    self._enter(group, None)

    def recompile(self) -> None:
        """For a new ledger, under which any group may start."""
        self.uncompiled = True
        self.wake(list(self.parked))

    def take_in(self, now: float, hosts: int, changed: bool) -> list[Group]:
        """Begins a round. Each group that it returns must be given its effort."""
        if self.uncompiled:
            self.uncompiled = False
            for group in too_dear_to_recompile(self.groups.values(), hosts):
                self.set_effort(group, group.effort, fresh=True)
        return self.intake.choose(
            now,
            hosts,
            changed,
            lambda group: self.park(group, NEW if group.fresh else AGAIN),
            lambda group: self.park(group, None),
        )

    def set_effort(self, group: Group, effort: float, fresh: bool = False) -> None:
        self.intake.remove(group)
        group.fresh, group.effort = fresh, effort
        self.intake.add(group)

    def culprit_for(self, job: SlimJob) -> Culprit | None:
        return next((each for each in self.culprits if each.user == job.user and each.needs in (None, job.needs)), None)

    def set_aside(self, culprits: tuple[Culprit, ...]) -> None:
        self.culprits = culprits
        for group in self.groups.values():
            if (aside := bool(self.culprit_for(group.lead))) != (group.parked == SET_ASIDE):
                self.park(group, SET_ASIDE if aside else None)

    def _defer(self, job_id: int, begin: float) -> None:
        self.deferred[job_id] = begin
        heapq.heappush(self._begins, (begin, job_id))
        if len(self._begins) > 2 * len(self.deferred) + 64:
            self._begins = sorted((begin, job_id) for job_id, begin in self.deferred.items())

    def next_begin(self) -> float:
        while self._begins and self.deferred.get(self._begins[0][1]) != self._begins[0][0]:
            heapq.heappop(self._begins)
        return self._begins[0][0] if self._begins else math.inf

    def admit_due(self, now: float, most: int) -> None:
        for _ in range(most):
            if self.next_begin() > now:
                return
            job_id = self._begins[0][1]
            job, ready = self.jobs[job_id], self.ready.get(job_id)
            self.remove(job_id)
            self.add(job, ready, due=True)
