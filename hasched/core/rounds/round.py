"""One round: take the groups in order, and start, park or pass over each.

A round that follows no change is skipped. Any other is bounded by counts alone, and says so through `next_due` when it
stops early. Verdicts are remembered on shapes with what they were true of, and never change a decision.
"""

import heapq
import itertools
import math
from functools import partial

from hasched.core.placement.place import fits, place
from hasched.core.placement.search import Search
from hasched.core.room import CPUS, Mask, Room
from hasched.core.rounds import obstacles, preemption, traces
from hasched.core.rounds.backfill import Hold
from hasched.core.rounds.blocked import Barrier, Claims
from hasched.core.rounds.obstacles import Obstacle
from hasched.core.shapes.shape import Option
from hasched.core.views import Round, Trace
from hasched.core.world.backlog import ANYTHING, Group
from hasched.core.world.world import Run, World
from hasched.model.decisions import Capacity, Decision, Dispatch, Pend, Preempt, Reason, Reserve, Resume
from hasched.model.jobs import Allocation
from hasched.model.units import format_duration

MAX_BINDINGS = 1000
MAX_SHARES = 4000
"""With `MAX_BINDINGS`, so that a round's decisions fit one log entry. The decision that passes it is the last."""
MAX_PARKED = 5000
MAX_HUNTS = 64
MAX_CONSIDERED = 20_000
"""Jobs that a round preempts for, and possible victims that it looks at before it starts no further search."""
MAX_DUE = 20_000
MAX_REMEMBERED_BLOCKED = 8


def run_round(world: World, now: float, tracing: bool) -> Round:
    pace = world.pace
    prompted = pace.dirty or (pace.due is not None and now >= pace.due)
    if not prompted and world.caching:
        return Round((), pace.due, (), world.problems.take())
    world.refresh()
    if prompted:
        pace.stirred = now
    return _Round(world, now, tracing).run()


def behind(job_id: int, start: float | None, now: float) -> Reason:
    details: dict[str, float | int | str] = {"job": job_id}
    when = "as soon as there is room for it"
    if start is not None:
        details["until"] = start
        when = f"within {format_duration(start - now)}" if start > now else "at any moment"
    return Reason("behind_reservation", f"it fits now, but could delay job {job_id}, which starts {when}", details)


def preempting() -> Reason:
    return Reason("preempting", "waiting for the jobs that are making room for it to stop")


def _gist(reason: Reason) -> str:
    """Whether room is short or only scattered changes with every job that starts, and is not worth a `Pend`."""
    return "resources" if reason.code == "fragmented" else reason.code


def _holds_any(holds: tuple[Hold, ...], shared: set[str]) -> bool:
    return any(not shared.isdisjoint(hold.allocation.shared) for hold in holds)


class _Round:
    def __init__(self, world: World, now: float, tracing: bool) -> None:
        self._world, self._now = world, now
        self._backlog, self._lineup, self._settings = world.backlog, world.lineup, world.config.scheduler
        self._claims = Claims(world, now)
        self._barrier: Barrier | None = None
        self._decisions: list[Decision] = []
        self._traces: list[Trace] | None = [] if tracing else None
        self._bindings = self._shares = self._parked = self._tried = self._hunts = self._considered = 0
        self._over = self._cut_short = self._watches = self._flowing = False
        self._due = math.inf
        self._blocked: list[int] = []
        self._counted_ahead: list[tuple[Group, Allocation]] = []

    def run(self) -> Round:
        world, backlog, pace, now = self._world, self._backlog, self._world.pace, self._now
        if backlog.deferred:
            backlog.admit_due(now, MAX_DUE)
        if not pace.cut_short and backlog.parked:
            backlog.wake([ANYTHING])
        if world.capacities_due:
            self._send_capacities()
        if world.special:
            self._suspend_warned()
        if not self._over and (backlog.groups or world.special):
            self._lineup.begin_round(pace.stirred)
            self._examine_all()
            self._lineup.end_round()
        for group, allocation in self._counted_ahead:
            world.limits.charge(group.counters, allocation, -1)
            backlog.wake(counter.key for counter in group.counters)
        if self._claims.holds or pace.announced:
            self._announce()
        due = min(self._due, self._claims.due, backlog.next_begin())
        if world.calendar.reservations and backlog.groups:
            due = min(due, world.calendar.next_change(now))
        pace.due = now if self._cut_short else None if due == math.inf else max(due, now)
        pace.watches_gauges = self._watches or (pace.cut_short and pace.watches_gauges)
        pace.dirty, pace.cut_short, pace.blocked = bool(self._bindings), self._cut_short, tuple(self._blocked)
        return Round(tuple(self._decisions), pace.due, tuple(self._traces or ()), world.problems.take())

    def _bind(self, decision: Decision, shares: int = 1) -> None:
        self._decisions.append(decision)
        self._bindings += 1
        self._shares += shares
        if self._bindings >= MAX_BINDINGS or self._shares >= MAX_SHARES:
            self._over = self._cut_short = True

    def _send_capacities(self) -> None:
        world = self._world
        for host in sorted(world.capacities_due)[:MAX_BINDINGS]:
            world.capacities_sent[host] = amounts = world.capacities_due.pop(host)
            self._bind(Capacity(host, amounts))

    def _examine_all(self) -> None:
        following, shortest_first = self._lineup.next, self._settings.backfill == "sjbf"
        for level in range(self._lineup.levels):
            if self._world.special:
                self._resume(level)
            while not (self._over or (shortest_first and self._claims.blocked)) and (group := following(level)):
                self._examine(group)
            if shortest_first and self._claims.blocked and not self._over:
                rest = iter(partial(following, level), None)
                self._examine_shortest_first(list(itertools.islice(rest, self._settings.backfill_depth)))

    def _examine_shortest_first(self, groups: list[Group]) -> None:
        def entry(group: Group) -> tuple[float, int, Group]:
            return group.lead.time_limit or math.inf, group.lead.id, group

        heap, parked = sorted(map(entry, {id(group): group for group in groups}.values())), self._parked
        while heap and not self._over:
            group = heapq.heappop(heap)[2]
            if self._examine(group) and self._backlog.groups.get(group.key) is group:
                heapq.heappush(heap, entry(group))
        # Groups that were parked took the places of others that might start.
        self._cut_short |= len(groups) == self._settings.backfill_depth and self._parked > parked

    def _examine(self, group: Group) -> bool:
        """Returns whether the group's first job started."""
        world, now = self._world, self._now
        if group.epoch != world.epoch:
            world.bind(group)
        if obstacle := obstacles.by_rule(world, group, now, group.said):
            self._park(group, obstacle)
            return False
        job, shape = group.lead, group.shape
        allowed = world.calendar.allowed(job, now, world.fleet)
        if shape.volatile or world.calendar.reservations:
            self._watch(group)
        steady = world.caching and not (shape.volatile or group.by_place)
        known = shape.memo.get("fails") if steady else None
        if world.room.cpus < shape.cpus or (known and known[0] == world.freed and known[1] is allowed):
            self._cannot_fit(group, allowed, steady)
            return False
        claims = self._claims
        if claims.blocked or claims.promised or self._barrier:
            return self._examine_behind(group, allowed, steady)
        search = obstacles.search_for(world, group, now, allowed)
        if placed := place(shape, search):
            self._dispatch(group, search, *placed)
            return True
        self._cannot_fit(group, allowed, steady)
        return False

    def _watch(self, group: Group) -> None:
        """Sees to it that a round follows whatever could change the group's verdict without an event."""
        job = group.lead
        self._watches |= group.shape.volatile
        moments = (job.submitted + option.delay + 1e-3 for option in group.shape.options if option.delay)
        self._due = min(self._due, self._world.calendar.next_change(self._now, job.time_limit))
        self._due = min(self._due, min((moment for moment in moments if moment > self._now), default=math.inf))

    def _examine_behind(self, group: Group, allowed: Mask, steady: bool) -> bool:
        """For a job that comes after one that is blocked."""
        world, claims, shape = self._world, self._claims, group.shape
        search = obstacles.search_for(world, group, self._now, allowed)
        if self._flowing and steady and claims.planned and not group.owed:
            # Where the last job started this one likely will, and then the first question need not be asked.
            if self._start_beside(group, search, claims.in_the_way(group.lead.time_limit)):
                return True
            search.room, search.allowed, self._flowing = world.room, allowed, False
        known = shape.memo.get("fits") if steady else None
        if not (known and known[0] == world.version and known[1] is allowed):
            if not fits(shape, search):
                self._cannot_fit(group, allowed, steady)
                return False
            shape.memo["fits"] = world.version, allowed
        holds = () if group.owed else claims.in_the_way(group.lead.time_limit)
        steady = steady and claims.promised is None and self._barrier is None
        known = shape.memo.get("behind") if steady else None
        if not (known and known[0] == world.version and known[1] is allowed and known[2] == holds):
            if self._start_beside(group, search, holds):
                self._flowing = True
                return True
            if steady:
                shape.memo["behind"] = world.version, allowed, holds
        self._pass_over(group, allowed, holds)
        return False

    def _start_beside(self, group: Group, search: Search, holds: tuple[Hold, ...]) -> bool:
        """On hosts that nobody holds where that is as good, else in what the holds leave spare."""
        claims, shape, allowed = self._claims, group.shape, search.allowed
        if self._barrier and not group.owed:
            allowed = allowed & self._barrier.hosts & self._barrier.shared.isdisjoint(shape.shared)
        if holds and shape.fixed and claims.promised is None and not (shape.shared and _holds_any(holds, shape.shared)):
            search.allowed = claims.hosts_beside(holds, allowed)
            if placed := place(shape, search):
                self._dispatch(group, search, *placed)
                return True
        search.allowed, search.room = allowed, claims.room_beside(holds)
        if placed := place(shape, search):
            self._dispatch(group, search, *placed, holds)
        return placed is not None

    def _dispatch(
        self, group: Group, search: Search, allocation: Allocation, option: Option, holds: tuple[Hold, ...] = ()
    ) -> None:
        world, claims, job = self._world, self._claims, group.lead
        if self._traces is not None:
            passed = claims.holds[0].job if claims.holds else 0
            self._traces.append(traces.trace(world, group, search, allocation, option, self._now, passed))
        job_id = job.id if job.elements is None else self._backlog.ready[job.id][0][0]
        attempt = job.attempt + 1 if job.elements is None else 1
        world.add_run(Run(job_id, job, attempt, allocation, self._now, True), group)
        self._lineup.tell(job, True)
        self._backlog.take(group)
        if group.owed:
            group.owed -= 1
            holds = tuple(claims.holds)
        if claims.blocked or claims.promised:
            claims.started(job, allocation, holds)
        self._bind(Dispatch(job_id, attempt, allocation), len(allocation.shares))

    def _pend(self, group: Group, reason: Reason) -> None:
        group.said = _gist(reason)
        self._decisions.append(Pend(group.lead.id, self._backlog.waiting(group), reason))

    def _park(self, group: Group, obstacle: Obstacle) -> None:
        if group.said != _gist(obstacle.reason):
            self._pend(group, obstacle.reason)
        self._lineup.tell(group.lead, False)
        self._backlog.park(group, obstacle.wake)
        self._parked += 1
        if self._parked >= MAX_PARKED:
            self._over = self._cut_short = True

    def _cannot_fit(self, group: Group, allowed: Mask, steady: bool) -> None:
        world, memo = self._world, group.shape.memo
        if steady:
            memo["fails"] = world.freed, allowed
        if not (steady and (known := memo.get("hopeful")) and known[0] is allowed):
            search = obstacles.search_for(world, group, self._now)
            if obstacle := obstacles.by_prospect(world, group, search, self._now):
                self._park(group, obstacle)
                return
        if not self._make_room(group, allowed):
            if group.said != "resources":
                self._pend(group, obstacles.lack(world, group, obstacles.search_for(world, group, self._now)))
            self._block(group, allowed)
        self._tried_one(group)

    def _block(self, group: Group, allowed: Mask) -> None:
        if len(self._blocked) < MAX_REMEMBERED_BLOCKED:
            self._blocked.append(group.lead.id)
        if self._settings.backfill != "none":
            self._claims.blocked.append((group, allowed))
            return
        self._barrier = self._barrier or Barrier(self._world)
        self._over |= not self._barrier.add(group, allowed)

    def _pass_over(self, group: Group, allowed: Mask, holds: tuple[Hold, ...]) -> None:
        if not self._make_room(group, allowed):
            if holds:
                group.behind = holds[0].job, holds[0].start(self._now)
            else:
                group.behind = self._barrier.first if self._barrier else self._claims.promised_to, None
            if group.said != "behind_reservation":
                self._pend(group, behind(*group.behind, self._now))
            if self._barrier:
                self._block(group, allowed)
        self._tried_one(group)

    def _tried_one(self, group: Group) -> None:
        self._lineup.tell(group.lead, False)
        self._tried += 1
        self._over |= self._tried > self._settings.backfill_depth

    def _make_room(self, group: Group, allowed: Mask) -> bool:
        """Preempts for as many of the group's jobs as it can, and returns whether the first is provided for."""
        world, provided = self._world, 0
        if not (world.prey and preemption.any_hope(world, group.lead.queue)):
            group.owed = 0
            return False
        while provided < min(self._backlog.waiting(group), obstacles.throttle_room(world, group.lead)):
            if self._over or self._hunts >= MAX_HUNTS or self._considered >= MAX_CONSIDERED:
                break
            if not self._preempt(
                group, allowed if provided < group.owed else self._unclaimed(group, allowed), provided
            ):
                group.owed = min(group.owed, provided)
                break
            provided += 1
        if provided and group.said != "preempting":
            self._pend(group, preempting())
        return provided > 0

    def _unclaimed(self, group: Group, allowed: Mask) -> Mask:
        """Room made on an earlier job's hosts, or in its shared resources, would be that job's."""
        if holds := self._claims.in_the_way(group.lead.time_limit):
            allowed = self._claims.hosts_beside(holds, allowed) & (not _holds_any(holds, group.shape.shared))
        if self._barrier:
            allowed = allowed & self._barrier.hosts & self._barrier.shared.isdisjoint(group.shape.shared)
        return allowed

    def _preempt(self, group: Group, allowed: Mask, member: int) -> bool:
        world, job, queue = self._world, group.lead, self._world.config.queues[group.lead.queue]
        if member and obstacles.by_rule(world, group, self._now):
            return False
        search = obstacles.search_for(world, group, self._now, allowed)
        search.room, search.least = self._claims.promised or preemption.room_soon(world), True
        hunt = preemption.Hunt(world, job.queue, group.shape, search)
        eviction = hunt.evict()
        self._hunts, self._considered = self._hunts + 1, self._considered + hunt.considered
        if eviction is None:
            return False
        by = job.id if job.elements is not None else group.ids(member + 1)[member]
        soon = self._claims.soon(by)
        # Victims beyond the round's bound are found again by the next, which follows at once.
        for run in itertools.takewhile(lambda _: not self._over, eviction.victims):
            group.owed = max(group.owed, member + 1)
            hunt.charge(soon, run, -1)
            self._evict(run, preemption.order_for(run, by, queue))
        soon.charge(eviction.allocation.shares, eviction.allocation.shared, job.needs, 1)
        if group.counters:
            # Until the round ends, so that nothing is preempted for a job that a limit would then hold back.
            world.limits.charge(group.counters, eviction.allocation, 1)
            self._counted_ahead.append((group, eviction.allocation))
            world.version += 1
        return True

    def _evict(self, run: Run, order: Preempt) -> None:
        self._world.amend_run(run, leaving=order.mode)
        self._bind(order)

    def _suspend_warned(self) -> None:
        warned = {run.id: run.job.warned for run in self._world.special.values() if run.leaving == "warn"}
        for job_id in sorted(warned):
            if self._over or (warning := warned[job_id]) is None:
                continue
            if warning.until > self._now:
                self._due = min(self._due, warning.until)
            else:
                run = self._world.runs[job_id]
                self._evict(run, Preempt(job_id, run.attempt, warning.by, "suspend"))

    def _resume(self, level: int) -> None:
        """Suspended jobs come before the pending ones of their priority, and keep CPUs from them while they wait.

        They ignore holds, whose jobs may be waiting for the memory that only their ending can free.
        """
        world = self._world
        waiting = [
            run
            for run in world.special.values()
            if run.suspended and run.job.suspension != "user" and not run.stopping
            if self._lineup.level(run.job.queue) == level
        ]
        for run in sorted(waiting, key=lambda run: run.id):
            if self._over or not all(self._answers(share.host) for share in run.allocation.shares):
                continue
            can = self._has_cpus(run, world.room) and self._has_cpus(run, self._claims.promised or world.room)
            if not can or self._claims.promised:
                preemption.charge_cpus(self._claims.soon(run.id), run, 1)
            if can:
                self._claims.in_the_way(None)
                for hold in self._claims.holds:
                    preemption.charge_cpus(hold.future, run, 1)
                world.amend_run(run, suspended=False)
                self._claims.changed()
                self._bind(Resume(run.id, run.attempt))

    def _answers(self, host: str) -> bool:
        return host in self._world.workers and self._world.state_of(host) in ("up", "drained")

    def _has_cpus(self, run: Run, room: Room) -> bool:
        for share in run.allocation.shares:
            column = room.layout.column[share.host]
            bound = room.cores.get(column, 0)
            if room.free[CPUS, column] < share.cpus or any(bound >> core & 1 for core in share.cores):
                return False
        return True

    def _announce(self) -> None:
        pace, holds = self._world.pace, self._claims.holds
        announced = {job: pace.announced[job] for job in self._blocked if job in pace.announced}
        for job, own in itertools.groupby(holds, key=lambda hold: hold.job):
            sets = list(own)
            hosts = tuple(share.host for hold in sets for share in hold.allocation.shares)
            announced[job] = sets[0].until if sets[0].known else None, hosts
            if announced[job] != pace.announced.get(job):
                self._decisions.append(Reserve(job, sets[0].start(self._now), hosts))
        pace.announced = announced
