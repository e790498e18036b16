"""One round: take the groups in order, and start, park or pass over each.

A round that follows no change is skipped. Any other is bounded by counts alone, and says so through `next_due` when it
stops early. The verdicts that it leaves with the ledger save later rounds work, and never change a decision.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from hasched.core.placement.place import fits, place
from hasched.core.placement.search import Search
from hasched.core.room import CPUS, MEM, Mask, Room
from hasched.core.rounds import borrowing, pending, preemption, traces
from hasched.core.rounds.backfill import BackfillReservation
from hasched.core.rounds.blocked import Barrier, SetAside
from hasched.core.rounds.pending import Wait
from hasched.core.rounds.shortlist import FRONT, Shortlist, is_long, open_elsewhere, reserves_any, waits_for_room
from hasched.core.shapes.shape import ShapeOption
from hasched.core.views import Round, Trace
from hasched.core.world.backlog import ANYTHING, Group
from hasched.core.world.intake import standing_effort
from hasched.core.world.runs import Run
from hasched.core.world.world import World
from hasched.model.decisions import Capacity, Decision, Dispatch, Pend, Preempt, Reason, Reserve, Resume
from hasched.model.jobs import Allocation
from hasched.model.units import format_duration

MAX_BINDINGS = 1000
MAX_SHARES = 4000
"""With `MAX_BINDINGS`, so that a round's decisions fit one log entry. The decision that passes it is the last."""
_SHARES_A_LOOK = 10
"""The start of a job that is costly to place counts as so many shares for each look of its effort."""
MAX_PARKED = 5000
MAX_REASONS = 2000
"""In a long queue, the groups that one round finds a new lack for."""
MAX_VICTIM_SEARCHES = 64
MAX_CONSIDERED = 20_000
"""Jobs that a round preempts for, and possible victims that it looks at before it starts no further search."""
MAX_DUE = 20_000
MAX_REMEMBERED_BLOCKED = 8


def run_round(world: World, now: float, tracing: bool) -> Round:
    if not (prompted := world.begin_round(now)) and world.caching:
        return Round((), world.pace.due, (), world.problems.take())
    return _Round(world, now, tracing).run(prompted)


def behind(job_id: int, start: float | None, now: float) -> Reason:
    details: dict[str, float | int | str] = {"job": job_id}
    when = "as soon as there is room for it"
    if start is not None:
        details["until"] = start
        when = f"within {format_duration(start - now)}" if start > now else "at any moment"
    return Reason("behind_reservation", f"it fits now, but could delay job {job_id}, which starts {when}", details)


def preempting() -> Reason:
    return Reason("preempting", "waiting for the jobs that are making room for it to stop")


def _after(start: float, delay: float) -> float:
    """The moment from which `now - start >= delay`, which their rounded sum can fall short of."""
    moment = start + delay
    return moment if moment - start >= delay else math.nextafter(moment, math.inf)


def _gist(reason: Reason) -> str:
    """Whether room is short or only scattered changes with every job that starts, and is not worth a `Pend`."""
    return "resources" if reason.code == "fragmented" else reason.code


class _Round:
    """Goes through the queue priorities from the top. Within one, suspended jobs resume, then groups are examined.

    An examined group has one of four fates. It is parked, where a rule or the hosts keep it from starting however much
    is free. It starts its first job. It is blocked, for lack of room, and then preempts or sets room aside. Or it is
    passed over, where it fits but only in room that is set aside. So no job delays one that was blocked before it.
    """

    def __init__(self, world: World, now: float, tracing: bool) -> None:
        self._world, self._now, self._ledger = world, now, world.ledger
        self._verdicts = self._ledger.verdicts
        self._backlog, self._lineup, self._settings = world.backlog, world.lineup, world.config.scheduler
        self._aside = SetAside(world, now)
        self._barrier: Barrier | None = None
        self._shortlist: Shortlist | None = None
        self._decisions: list[Decision] = []
        self._traces: list[Trace] | None = [] if tracing else None
        self._bindings = self._shares = self._parked = self._tried = self._searches = self._considered = (
            self._reasons
        ) = 0
        self._over = self._cut_short = self._watches = self._flowing = self._learned = False
        self._due = math.inf
        self._blocked: list[int] = []
        self._counted_ahead: list[tuple[Group, Allocation]] = []

    def run(self, prompted: bool) -> Round:
        world, backlog, pace, now = self._world, self._backlog, self._world.pace, self._now
        changed = pace.has_changed(now)
        if backlog.deferred:
            backlog.admit_due(now, MAX_DUE)
        if not pace.cut_short and backlog.parked:
            backlog.wake([ANYTHING])
        if prompted:
            self._take_in(changed)
        if world.capacities.due:
            self._send_capacities()
        if world.runs.interrupted:
            self._suspend_warned()
        if not self._over and (backlog.groups or world.runs.interrupted):
            self._lineup.begin_round(pace.stirred)
            self._examine_all()
            self._lineup.end_round()
        for group, allocation in self._counted_ahead:
            self._ledger.count_ahead(group, allocation, now, -1)
            backlog.wake([*(each.key for each in group.counters), *(each.key for each in group.budgets)])
        if self._aside.reserved or pace.announced:
            self._announce()
        self._watches |= backlog.intake.in_line
        due = min(self._due, self._aside.due, backlog.next_begin())
        if world.config.budgets:
            due = min(due, world.budgets_due(now))
        if world.calendar.reservations and backlog.groups:
            due = min(due, world.calendar.next_change(now))
        # Which groups of a long queue are examined follows from what they last said, and from how many are awake.
        blocked, decided = tuple(self._blocked), bool(self._bindings or (self._shortlist and self._learned))
        pace.end_round(now, due, blocked, decided=decided, cut_short=self._cut_short, watches=self._watches)
        pace.call_by(max(now, backlog.intake.due(now)))
        return Round(tuple(self._decisions), pace.due, tuple(self._traces or ()), world.problems.take())

    def _take_in(self, changed: bool) -> None:
        catalog, attention = self._ledger.catalog, self._world.attention
        for group in self._backlog.take_in(self._now, catalog.fleet.size, changed):
            attention.turn_to((job := group.lead).id)
            shape = catalog.shape_of(job) if job.needs.requests else None
            self._backlog.set_effort(group, standing_effort(job.needs, shape, catalog.fleet.size))
        attention.turn_to(0)

    def _bind(self, decision: Decision, shares: int = 1) -> None:
        self._decisions.append(decision)
        self._bindings += 1
        self._shares += shares
        if self._bindings >= MAX_BINDINGS or self._shares >= MAX_SHARES:
            self._over = self._cut_short = True

    def _send_capacities(self) -> None:
        for host, amounts in self._world.capacities.send(MAX_BINDINGS).items():
            self._bind(Capacity(host, amounts))

    def _examine_all(self) -> None:
        following, shortest_first = self._lineup.next, self._settings.backfill == "sjbf"
        if is_long(self._world):
            self._shortlist = Shortlist(self._world, self._now, self._aside)
            self._watches |= self._backlog.demands.volatile
        for level in range(self._lineup.levels):
            if self._world.runs.interrupted:
                self._resume(level)
            if self._shortlist:
                self._examine_long_queue(level, self._shortlist)
                continue
            while not (self._over or (shortest_first and self._aside.blocked)) and (group := following(level)):
                self._examine(group)
            if shortest_first and self._aside.blocked and not self._over:
                self._examine_shortest_first(iter(partial(following, level), None), self._examine)

    def _examine_long_queue(self, level: int, shortlist: Shortlist) -> None:
        """The front comes from the picker. Of the rest, only what is on the shortlist is put in order."""

        def visit(group: Group, in_front: bool = True) -> bool:
            may_preempt = self._searches < MAX_VICTIM_SEARCHES and self._considered < MAX_CONSIDERED
            wanted = shortlist.wants(group, may_preempt, in_front)
            self._world.attention.turn_to(0)
            if wanted:
                if self._examine(group):
                    return True
            else:
                self._lineup.tell(group.lead, False)
            shortlist.passed(group)
            return False

        shortest_first, passed = self._settings.backfill == "sjbf", 0
        offers = iter(partial(self._lineup.next, level), None)
        shortlist.begin_level(level)
        while not (self._over or (shortest_first and self._aside.blocked) or passed >= FRONT):
            if (group := next(offers, None)) is None:
                return
            passed += not visit(group) and not group.parked
        if shortest_first and self._aside.blocked and not self._over:
            self._examine_shortest_first(offers, visit)
        if self._over:
            return
        if not shortlist.take_in_new():
            self._over = self._cut_short = True
            return
        for group in shortlist.rest(level, offers):
            visit(group, False)
            if self._over:
                return

    def _examine_shortest_first(self, offers: Iterator[Group], examine: Callable[[Group], bool]) -> None:
        def entry(group: Group) -> tuple[float, int, Group]:
            return group.lead.time_limit or math.inf, group.lead.id, group

        groups = list(itertools.islice(offers, self._settings.backfill_depth))
        heap, parked = sorted(map(entry, {id(group): group for group in groups}.values())), self._parked
        while heap and not self._over:
            group = heapq.heappop(heap)[2]
            if examine(group) and self._backlog.groups.get(group.key) is group:
                heapq.heappush(heap, entry(group))
        # Groups that were parked took the places of others that might start.
        self._cut_short |= len(groups) == self._settings.backfill_depth and self._parked > parked

    def _examine(self, group: Group) -> bool:
        """Returns whether the group's first job started."""
        self._world.attention.turn_to(group.lead.id)
        started = self._try_to_start(group)
        self._world.attention.turn_to(0)
        return started

    def _try_to_start(self, group: Group) -> bool:
        world, ledger, now = self._world, self._ledger, self._now
        if group.epoch != ledger.epoch:
            ledger.bind(group)
        if wait := pending.by_rule(world, group, now, group.said):
            self._park(group, wait)
            return False
        job, shape = group.lead, group.shape
        allowed = world.allowed(job, now)
        if shape.volatile or world.calendar.reservations:
            self._watch(group)
        if ledger.room.cpus < shape.cpus or self._verdicts.no_room.known(group, allowed):
            self._cannot_fit(group, allowed)
            return False
        aside = self._aside
        if aside.blocked or aside.promised or self._barrier:
            return self._examine_behind(group, allowed)
        search = pending.search_for(world, group, now, allowed)
        if placed := place(shape, search):
            self._dispatch(group, search, *placed)
            return True
        self._verdicts.no_room.note(group, allowed)
        self._cannot_fit(group, allowed)
        return False

    def _watch(self, group: Group) -> None:
        """Sees to it that a round follows whatever could change the group's verdict without an event."""
        job = group.lead
        self._watches |= group.shape.volatile
        moments = (_after(job.submitted, option.delay) for option in group.shape.options if option.delay)
        self._due = min(self._due, self._world.calendar.next_change(self._now, job.time_limit))
        self._due = min(self._due, min((moment for moment in moments if moment > self._now), default=math.inf))

    def _examine_behind(self, group: Group, allowed: Mask) -> bool:
        """For a job that comes after one that is blocked."""
        world, aside, verdicts, shape = self._world, self._aside, self._verdicts, group.shape
        search = pending.search_for(world, group, self._now, allowed)
        if self._flowing and group.steady and aside.planned and not group.owed:
            # Where the last job started this one likely will, and then the first question need not be asked.
            if self._start_beside(group, search, aside.in_the_way(group.lead)):
                return True
            search.room, search.allowed, self._flowing = self._ledger.room, allowed, False
        if not verdicts.fits.known(group, allowed):
            if not fits(shape, search):
                verdicts.no_room.note(group, allowed)
                self._cannot_fit(group, allowed)
                return False
            verdicts.fits.note(group, allowed)
        reserved = () if group.owed else aside.in_the_way(group.lead)
        nothing_else_kept = aside.promised is None and self._barrier is None
        if not (nothing_else_kept and verdicts.behind.known(group, allowed, reserved)):
            if self._start_beside(group, search, reserved):
                self._flowing = True
                return True
            if nothing_else_kept:
                verdicts.behind.note(group, allowed, reserved)
        self._pass_over(group, allowed, reserved)
        return False

    def _start_beside(self, group: Group, search: Search, reserved: tuple[BackfillReservation, ...]) -> bool:
        """On hosts that no job has reserved where that is as good, else in what the reservations leave spare."""
        aside, shape, allowed = self._aside, group.shape, search.allowed
        if self._barrier and not group.owed:
            allowed = allowed & self._barrier.hosts & self._barrier.shared.isdisjoint(shape.shared)
        if reserved and open_elsewhere(shape, aside, reserved):
            search.allowed = aside.hosts_beside(reserved, allowed)
            if placed := place(shape, search):
                self._dispatch(group, search, *placed)
                return True
        search.allowed, search.room = allowed, aside.room_beside(reserved)
        if placed := place(shape, search):
            self._dispatch(group, search, *placed, reserved)
        return placed is not None

    def _dispatch(
        self,
        group: Group,
        search: Search,
        allocation: Allocation,
        option: ShapeOption,
        reserved: tuple[BackfillReservation, ...] = (),
    ) -> None:
        world, aside, job = self._world, self._aside, group.lead
        if self._ledger.borrowed:
            search, allocation = borrowing.spared(self._ledger.borrowed, search, allocation, option)
        if self._traces is not None:
            passed = aside.reserved[0].job if aside.reserved else 0
            self._traces.append(traces.trace(world, group, search, allocation, option, self._now, passed))
        job_id = job.id if job.elements is None else self._backlog.ready[job.id][0][0]
        attempt = job.attempt + 1 if job.elements is None else 1
        world.add_run(Run(job_id, job, attempt, allocation, self._now, True), group)
        self._lineup.tell(job, True)
        self._backlog.take(group)
        if group.owed:
            group.owed -= 1
            reserved = tuple(aside.reserved)
        if aside.blocked or aside.promised:
            aside.started(job, allocation, reserved)
        dearness = _SHARES_A_LOOK * int(max(group.effort - 1, 0))
        self._bind(Dispatch(job_id, attempt, allocation, job.revision), len(allocation.shares) + dearness)

    def _pend(self, group: Group, reason: Reason) -> None:
        group.said, self._learned = _gist(reason), True
        if not waits_for_room(group):
            self._backlog.demands.unlist(group)
        self._decisions.append(Pend(group.lead.id, self._backlog.waiting(group), reason))

    def _park(self, group: Group, wait: Wait) -> None:
        if group.said != _gist(wait.reason):
            self._pend(group, wait.reason)
        self._lineup.tell(group.lead, False)
        self._backlog.park(group, wait.wake)
        self._parked += 1
        self._learned |= wait.wake != ANYTHING
        if self._parked >= MAX_PARKED:
            self._over = self._cut_short = True

    def _cannot_fit(self, group: Group, allowed: Mask) -> None:
        world = self._world
        if not self._verdicts.fits_idle.known(group, allowed):
            search = pending.search_for(world, group, self._now)
            if wait := pending.by_prospect(world, group, search, self._now):
                self._park(group, wait)
                return
        if not self._make_room(group, allowed):
            if group.said != "resources":
                self._pend(group, pending.lack(world, group, pending.search_for(world, group, self._now)))
                self._reasons += 1
            self._block(group, allowed)
        self._tried_one(group)

    def _block(self, group: Group, allowed: Mask) -> None:
        if len(self._blocked) < MAX_REMEMBERED_BLOCKED:
            self._blocked.append(group.lead.id)
        if self._settings.backfill != "none":
            self._aside.blocked.append((group, allowed))
        else:
            self._barrier = self._barrier or Barrier(self._world)
            self._over |= not self._barrier.add(group, allowed)
        if self._shortlist:
            self._shortlist.blocked(group, allowed)

    def _pass_over(self, group: Group, allowed: Mask, reserved: tuple[BackfillReservation, ...]) -> None:
        if not self._make_room(group, allowed):
            if reserved:
                group.behind = reserved[0].job, reserved[0].start(self._now)
            else:
                group.behind = self._barrier.first if self._barrier else self._aside.promised_to, None
            if group.said != "behind_reservation":
                self._pend(group, behind(*group.behind, self._now))
            if self._barrier:
                self._block(group, allowed)
        self._tried_one(group)

    def _tried_one(self, group: Group) -> None:
        self._lineup.tell(group.lead, False)
        self._tried += 1
        if self._shortlist is None:
            self._over |= self._tried > self._settings.backfill_depth
        elif self._reasons >= MAX_REASONS:
            self._over = self._cut_short = True

    def _make_room(self, group: Group, allowed: Mask) -> bool:
        """Preempts for as many of the group's jobs as it can, and returns whether the first is provided for."""
        world, provided = self._world, 0
        if not (self._ledger.preemptable.queues and preemption.any_hope(world, group.lead.queue)):
            group.owed = 0
            return False
        while provided < min(self._backlog.waiting(group), pending.throttle_room(world, group.lead)):
            if self._over or self._searches >= MAX_VICTIM_SEARCHES or self._considered >= MAX_CONSIDERED:
                break
            if not self._preempt(
                group, allowed if provided < group.owed else self._unreserved(group, allowed), provided
            ):
                group.owed = min(group.owed, provided)
                break
            provided += 1
        if provided and group.said != "preempting":
            self._pend(group, preempting())
        return provided > 0

    def _unreserved(self, group: Group, allowed: Mask) -> Mask:
        """Room made on an earlier job's hosts, or in its shared resources, would be that job's."""
        if reserved := self._aside.in_the_way(group.lead):
            allowed = self._aside.hosts_beside(reserved, allowed) & (not reserves_any(reserved, group.shape.shared))
        if self._barrier:
            allowed = allowed & self._barrier.hosts & self._barrier.shared.isdisjoint(group.shape.shared)
        return allowed

    def _preempt(self, group: Group, allowed: Mask, member: int) -> bool:
        world, job, queue = self._world, group.lead, self._world.config.queues[group.lead.queue]
        if member and pending.by_rule(world, group, self._now):
            return False
        search = pending.search_for(world, group, self._now, allowed)
        search.room, search.least = self._aside.promised or preemption.room_soon(world), True
        finder = preemption.VictimSearch(world, job.queue, group.shape, search)
        eviction = finder.evict()
        self._searches += 1 + int(group.effort) // 4
        self._considered += finder.considered
        if eviction is None:
            return False
        by = job.id if job.elements is not None else group.ids(member + 1)[member]
        soon = self._aside.soon(by)
        # Victims beyond the round's bound are found again by the next, which follows at once.
        for run in itertools.takewhile(lambda _: not self._over, eviction.victims):
            group.owed = max(group.owed, member + 1)
            finder.charge(soon, run, -1)
            self._evict(run, preemption.order_for(run, by, queue))
        soon.charge(eviction.allocation.shares, eviction.allocation.shared, job.needs, 1)
        if group.counters or group.budgets:
            # Until the round ends, so that nothing is preempted for a job that a limit would then keep waiting.
            self._ledger.count_ahead(group, eviction.allocation, self._now, 1)
            self._counted_ahead.append((group, eviction.allocation))
        return True

    def _evict(self, run: Run, order: Preempt) -> None:
        self._world.amend_run(run, leaving="requeue" if order.mode == "cancel" else order.mode)
        self._bind(order)

    def _suspend_warned(self) -> None:
        warned = {run.id: run.job.warned for run in self._world.runs.interrupted.values() if run.leaving == "warn"}
        for job_id in sorted(warned):
            if self._over or (warning := warned[job_id]) is None:
                continue
            if warning.until > self._now:
                self._due = min(self._due, warning.until)
            else:
                run = self._world.runs.by_id[job_id]
                self._evict(run, Preempt(job_id, run.attempt, warning.by, "suspend"))

    def _resume(self, level: int) -> None:
        """Suspended jobs come before the pending ones of their priority, and keep CPUs from them while they wait.

        They ignore backfill reservations, whose jobs may be waiting for the memory that only their ending can free.
        """
        world, room = self._world, self._ledger.room
        waiting = [
            run
            for run in world.runs.interrupted.values()
            if run.suspended and run.job.suspension != "user" and not run.stopping
            if self._lineup.level(run.job.queue) == level
        ]
        parked = preemption.parked_by_host(world) if waiting else Counter[str]()
        for run in sorted(waiting, key=lambda run: run.id):
            if self._over or not all(self._answers(share.host) for share in run.allocation.shares):
                continue
            soon = self._aside.promised or room
            if not self._has_memory(run, soon):
                # A suspended job may be what has that memory, and must not be kept from the CPUs that it needs to end.
                if not preemption.waits_for_suspended(world, run, parked):
                    preemption.charge_assured(self._aside.soon(run.id), run)
                continue
            can = self._has_cpus(run, room) and self._has_cpus(run, soon) and self._has_memory(run, room)
            if not can or self._aside.promised:
                preemption.charge_cpus(self._aside.soon(run.id), run, 1)
            if can:
                self._aside.in_the_way(None)
                for each in self._aside.reserved:
                    preemption.charge_cpus(each.future, run, 1)
                world.amend_run(run, suspended=False)
                self._aside.changed()
                self._bind(Resume(run.id, run.attempt))

    def _answers(self, host: str) -> bool:
        return host in self._world.hosts.workers and self._world.hosts.state_of(host) in ("up", "drained")

    def _has_cpus(self, run: Run, room: Room) -> bool:
        for share in run.allocation.shares:
            column = room.layout.column[share.host]
            bound = room.cores.get(column, 0)
            if room.free[CPUS, column] < share.cpus or any(bound >> core & 1 for core in share.cores):
                return False
        return True

    def _has_memory(self, run: Run, room: Room) -> bool:
        assured = (share for share in preemption.cpus_of(run) if share.assured_mb)
        return all(room.free[MEM, room.layout.column[share.host]] >= share.assured_mb for share in assured)

    def _announce(self) -> None:
        pace, reserved = self._world.pace, self._aside.reserved
        announced = {job: pace.announced[job] for job in self._blocked if job in pace.announced}
        for job, own in itertools.groupby(reserved, key=lambda each: each.job):
            sets = list(own)
            hosts = tuple(share.host for each in sets for share in each.allocation.shares)
            announced[job] = sets[0].until if sets[0].known else None, hosts
            if announced[job] != pace.announced.get(job):
                self._decisions.append(Reserve(job, sets[0].start(self._now), hosts))
        pace.announce(announced)
