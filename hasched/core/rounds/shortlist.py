"""Which groups of a long queue a round examines. The others would only be found to lack room once more.

A group that waits only for room is examined in four cases: it is among the first that do not start, it can start, it
may preempt, or it could use hosts that no job blocked before it could, and so may reserve them. Every other group is
examined whenever its turn comes.

Those rules alone decide. The `DemandTable` only saves asking: it rules out at once most of the groups that none of them
applies to, and never one that any does. As a round goes on the room shrinks and more is set aside, so what the table
has ruled out stays so, and it is asked again only when its answer has misled a few times.
"""

import bisect
import heapq
from collections.abc import Generator, Iterator

import numpy as np

from hasched.core.placement.place import fits
from hasched.core.placement.search import Search
from hasched.core.plugins import is_built_in
from hasched.core.room import Mask
from hasched.core.rounds import backfill, pending, preemption
from hasched.core.rounds.backfill import BackfillReservation
from hasched.core.rounds.blocked import SetAside
from hasched.core.shapes.shape import Shape
from hasched.core.world.backlog import Group
from hasched.core.world.world import World
from hasched.model.levels import WHOLE_QUEUE

LONG = 200
"""With more groups awake than this, or than `backfill_depth`, the queue is long."""
FRONT = 16
"""For each queue priority, the picker is followed until this many groups have not started."""
LEADING = 2
"""The first groups that do not start are examined in any case, since the first may be unable to reserve."""
MAX_RESERVERS = 32
"""Groups that a round examines in vain because they could use other hosts than the blocked ones."""
MAX_NEW = 1000
"""New groups that a round examines behind the front. A burst is taken in over several rounds, twice as many in each."""
MAX_RANKED_STARTS = 32
_MISLED = 3
_FEW = 8

_Place = tuple[tuple[float, ...], int]


def is_long(world: World) -> bool:
    long = len(world.backlog.demands) > min(LONG, world.config.scheduler.backfill_depth)
    return long and bool(world.ledger.fleet.levels.max(initial=0) >= WHOLE_QUEUE)


def waits_for_room(group: Group) -> bool:
    return group.said in ("resources", "behind_reservation", "not_examined") and not group.owed


def reserves_any(reserved: tuple[BackfillReservation, ...], shared: set[str]) -> bool:
    return any(not shared.isdisjoint(each.allocation.shared) for each in reserved)


def open_elsewhere(shape: Shape, aside: SetAside, reserved: tuple[BackfillReservation, ...]) -> bool:
    """Whether the shape may take whatever is free on the hosts that these reservations are not on."""
    return shape.fixed and aside.promised is None and not (shape.shared and reserves_any(reserved, shape.shared))


class Shortlist:
    """For one round. It gives a row of the table to each group that waits for room, so any without one is wanted."""

    def __init__(self, world: World, now: float, aside: SetAside) -> None:
        self._world, self._now, self._aside, self._ledger = world, now, aside, world.ledger
        self._table = table = world.backlog.demands
        settings = world.config.scheduler
        self._can_rank = is_built_in("pickers", settings.picker)
        """A plugin's `rank` need not give its order, so every group must come from the picker itself."""
        self._barring = settings.backfill == "none"
        table.follow(self._ledger.catalog)
        for group in [group for group in table.unlisted if group.said and waits_for_room(group)]:
            shape = self._shape(group)
            if not any(option.delay for option in shape.options):
                table.enlist(group, group.lead, shape, world.outlook)
        world.attention.turn_to(0)
        self._passed: set[Group] = set()
        self._hopeful: set[str] = set()
        """The queues that have something to preempt."""
        self._unclaimed = self._ledger.fleet.open
        """The hosts that no blocked job could use."""
        self._claimed_pools: set[str] = set()
        self._reaches: dict[tuple[Shape, int], tuple[Mask, bool]] = {}
        self._reservers = self._lacking = 0
        self._reserver: Group | None = None
        self._starting: Mask | None = None
        self._reaching: Mask | None = None
        self._misled, self._asked_at, self._answers = 0, self._progress(), 0
        """`_answers` counts the times that the list has become shorter."""
        self._barren, self._may_preempt = False, True

    def _shape(self, group: Group) -> Shape:
        self._world.attention.turn_to(group.lead.id)
        if group.epoch != self._ledger.epoch:
            self._ledger.bind(group)
        return group.shape

    def begin_level(self, level: int) -> None:
        queues = (name for name in self._ledger.preemptable.queues if self._world.lineup.level(name) >= level)
        self._hopeful = {name for name in queues if preemption.any_hope(self._world, name)}

    def passed(self, group: Group) -> None:
        """The group has had its turn, and did not start."""
        self._passed.add(group)
        self._lacking += waits_for_room(group)
        if group is self._reserver and not (group.parked or self._barring):
            self._reservers += 1
            self._answers += self._reservers == MAX_RESERVERS

    def blocked(self, group: Group, allowed: Mask) -> None:
        usable = backfill.usable_hosts(self._world, group.shape, allowed)
        if (usable & self._unclaimed).any():
            self._unclaimed, self._reaches = self._unclaimed & ~usable, {}
        self._claimed_pools |= group.shape.shared
        if self._aside.reserved:
            # Else the next group that fits would plan, and that may be one which the table rules out.
            self._aside.in_the_way(None)

    def wants(self, group: Group, may_preempt: bool, in_front: bool) -> bool:
        if may_preempt != self._may_preempt:
            self._may_preempt, self._answers = may_preempt, self._answers + 1
        self._reserver, row = None, self._table.rows.get(group)
        leading = in_front and self._lacking < LEADING
        if row is None or leading or (may_preempt and group.lead.queue in self._hopeful):
            return True
        asked = False
        if self._reservers < MAX_RESERVERS and (asked := bool(self._may_reach()[row])) and self._reaches_on(group):
            self._reserver = group
            return True
        if not self._barring and self._may_start()[row]:
            if self._can_start(group):
                return True
            asked = True
        if asked:
            self._misled += 1
            if self._misled >= _MISLED and self._asked_at != (progress := self._progress()):
                self._starting = self._reaching = None
                self._misled, self._asked_at, self._answers = 0, progress, self._answers + 1
        return False

    def _progress(self) -> tuple[int, int, int]:
        return len(self._world.runs.by_id), len(self._aside.reserved), int(np.count_nonzero(self._unclaimed))

    def _reaches_on(self, group: Group) -> bool:
        """Whether it could use a host, or without backfill a pool, that no blocked job could."""
        shape, allowed = self._shape(group), self._world.allowed(group.lead, self._now)
        if (known := self._reaches.get((shape, id(allowed)))) is None:
            usable = backfill.usable_hosts(self._world, shape, allowed)
            for condition in part.conditions if (part := shape.only_part) else ():
                if condition.floor and not condition.best_when_idle:
                    usable = usable & condition.test(self._ledger.fleet.empty)
            known = self._reaches[shape, id(allowed)] = allowed, bool((usable & self._unclaimed).any())
        return known[1] or (self._barring and not shape.shared <= self._claimed_pools)

    def _fitting(self, group: Group) -> Search | None:
        """Its search, where it fits now. Limits are left to the examination, which parks the group for them."""
        shape, no_room = self._shape(group), self._ledger.verdicts.no_room
        allowed = self._world.allowed(group.lead, self._now)
        if self._ledger.room.cpus < shape.cpus or no_room.known(group, allowed):
            return None
        search = pending.search_for(self._world, group, self._now, allowed)
        search.budgets = ()
        if fits(shape, search):
            return search
        no_room.note(group, allowed)
        return None

    def _can_start(self, group: Group) -> bool:
        if (search := self._fitting(group)) is None:
            return False
        aside, shape, allowed = self._aside, group.shape, search.allowed
        reserved = aside.in_the_way(group.lead)
        if reserved and open_elsewhere(shape, aside, reserved):
            search.allowed = aside.hosts_beside(reserved, allowed)
            if fits(shape, search):
                return True
        search.allowed, search.room = allowed, aside.room_beside(reserved)
        return search.room is self._ledger.room or fits(shape, search)

    def _may_reach(self) -> Mask:
        if self._reaching is None:
            table = self._table
            self._reaching = table.met(self._ledger.fleet.empty, self._unclaimed, idle=True)
            if self._barring:
                self._reaching |= table.drawing_on_pools(self._claimed_pools)
            if not self._world.caching:
                self._reaching = table.used.copy()
        return self._reaching

    def _may_start(self) -> Mask:
        if self._starting is None:
            self._starting = self._beside_reservations() if self._world.caching else self._table.used.copy()
        return self._starting

    def _beside_reservations(self) -> Mask:
        """Each reservation in turn, the soonest first, narrows the room of the groups that would outlast it."""
        table, room, hosts = self._table, self._ledger.room, self._ledger.fleet.open
        rows, spare = table.met(room, hosts), room
        if not self._aside.reserved or np.count_nonzero(rows) < _FEW:
            return rows
        (span, longest), outlasting, level_of = table.spans(self._world.outlook), rows.copy(), self._world.lineup.level
        for each in sorted(self._aside.reserved, key=lambda each: each.until):
            peers = (name for name in table.queues if level_of(name) == each.level)
            trusted = table.of_queues(peers) & (self._now - each.since <= np.minimum(2 * longest, backfill.TRUST))
            outlasting &= rows & (self._now + np.where(trusted, span, longest) > each.until)
            if np.count_nonzero(outlasting) < _FEW:
                break
            spare, hosts = spare.within(each.future), hosts & ~backfill.hosts_of(self._world, each.allocation)
            rows &= ~outlasting | table.met(spare, self._ledger.fleet.open) | table.met(room, hosts)
        return rows

    def take_in_new(self) -> bool:
        """Returns whether few enough groups are new for the round to go on. Those beyond get a row, and no reason."""
        new = [group for group in self._table.unlisted if not group.said]
        if len(new) <= MAX_NEW or not self._can_rank:
            return True
        for group in heapq.nsmallest(2 * MAX_NEW, new, key=lambda group: group.lead.id):
            group.said = "not_examined"
        return False

    def _anything_can_happen(self) -> bool:
        """Reservations matter only to a job that fits. Where none does, nobody need be put in order for them."""
        if not (self._barren or self._hopeful or self._table.unlisted.keys() - self._passed):
            candidates = (group for group in self._table.groups(self._may_start()) if group not in self._passed)
            self._barren = not any(map(self._can_start if self._aside.reserved else self._fitting, candidates))
            self._world.attention.turn_to(0)
        return not self._barren

    def _listed_rows(self, level: int) -> Mask:
        table, level_of = self._table, self._world.lineup.level
        rows = table.of_queues(self._hopeful if self._may_preempt else ())
        if self._reservers < MAX_RESERVERS:
            rows |= self._may_reach()
        if not self._barring:
            rows |= self._may_start()
        rows[[table.rows[group] for group in self._passed if group in table.rows]] = False
        return rows & table.of_queues(name for name in table.queues if level_of(name) == level)

    def _unlisted(self, level: int) -> list[Group]:
        level_of, passed = self._world.lineup.level, self._passed
        return [group for group in self._table.unlisted if level_of(group.lead.queue) == level and group not in passed]

    def _listed(self, level: int) -> set[Group]:
        return {*self._unlisted(level), *self._table.groups(self._listed_rows(level))}

    def rest(self, level: int, offers: Iterator[Group]) -> Iterator[Group]:
        """The groups of this priority that may be wanted and have not had their turn, in the picker's order.

        Ranking a few groups is far cheaper than following the picker past all the others. But each start calls for
        ranking again, so once many have started, the picker's own `offers` take over.
        """
        if not self._can_rank:
            yield from (group for group in offers if group not in self._passed)
        elif self._anything_can_happen() and (yield from self._ranked(level)):
            answers, left = self._answers, self._listed(level)
            while left and (group := next(offers, None)):
                if group in left:
                    yield group
                    if not self._comes_again(group):
                        left.remove(group)
                if answers != self._answers:
                    answers, left = self._answers, self._listed(level)

    def _comes_again(self, group: Group) -> bool:
        return group not in self._passed and self._world.backlog.groups.get(group.key) is group

    def _ranked(self, level: int) -> Generator[Group, None, bool]:
        """Returns whether it stopped early. A start moves all of an account's jobs alike, so their own order stands."""
        lineup, moment = self._world.lineup, self._world.pace.stirred

        def place(group: Group) -> _Place:
            return lineup.rank(group.lead, moment), group.lead.id

        def own_order(group: Group) -> tuple[float, float, float, int]:
            return lineup.own_order(group.lead)

        lines = self._table.lines(self._listed_rows(level), own_order, (lineup.broken, lineup.crowd.scale))
        accounts = {(line[0].lead.project, line[0].lead.user): line for line in lines}
        for group in self._unlisted(level):
            bisect.insort(accounts.setdefault((group.lead.project, group.lead.user), []), group, key=own_order)
        lines, starts = list(accounts.values()), 0
        while starts < MAX_RANKED_STARTS:
            answers, heap = self._answers, sorted((place(line[0]), line) for line in lines if line)
            while heap and answers == self._answers:
                line = heapq.heappop(heap)[1]
                yield (group := line.pop(0))
                if group not in self._passed:
                    starts += 1
                    if self._comes_again(group):
                        bisect.insort(line, group, key=own_order)
                    break
                if line:
                    heapq.heappush(heap, (place(line[0]), line))
            if answers != self._answers:
                listed = self._listed(level)
                lines = [list(filter(listed.__contains__, line)) for line in lines]
            if not any(lines):
                return False
        return True
