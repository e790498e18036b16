"""Shares the time of a round by user, by keeping only so many of each user's costly groups awake.

A group costs a round something in two cases. It is *fresh*: it has yet to be compiled and given a reason. Or it has an
*effort*: it must be tried in each round, since no test of arrays can tell whether it fits. Both are estimated from the
job alone, in looks at a plain job, so a recording replays whatever the machine.

A user whose groups cost no more than `ALLOWANCE` is left alone. Of any other, the first that fit the allowance stay
awake. The rest are parked in two lines, from which a round takes one more allowance each. Fresh groups go in order, and
the next round follows at once. The others go round and round at a slower pace, until each has had a look since the last
change.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from msgspec import Struct
from sortedcontainers import SortedDict

from hasched.core.shapes.shape import Shape
from hasched.core.world.lineup import Lineup
from hasched.model.jobs import Needs

if TYPE_CHECKING:
    from hasched.core.world.backlog import Group

ALLOWANCE = 200.0
RECOMPILED_AT_ONCE = 10
"""Allowances. A user whose groups cost more to compile for a new ledger has them taken in like new ones."""
ROTATE_EVERY = 0.2
NEW, AGAIN = ("new",), ("again",)
"""What the groups of the two lines are parked under."""
_LIGHT_WEIGHT = 64
_WEIGHT_A_LOOK = 15

Place = tuple[int, int, int, int]


def first_effort(needs: Needs, hosts: int) -> float:
    """Of parsing, compiling and explaining it. The terms of a request may be tried for each of its parts."""
    effort = 1 + min(hosts, needs.hosts or needs.tasks or 0) // 50
    if needs.requests:
        text = "".join(needs.requests)
        effort += len(text) * max(1, text.count("{")) // 20 + text.count("*") * hosts // 1000
    if names := "".join(chain(needs.only_hosts, needs.include_hosts, needs.exclude_hosts, needs.gpu_models)):
        effort += len(names) // 300 + min(32, sum(map(names.count, "*?["))) * (1 + hosts // 1000)
    return effort


def too_dear_to_recompile(groups: Iterable["Group"], hosts: int) -> Iterator["Group"]:
    """Groups with the same needs and queue share one shape, so each such kind counts once."""
    by_user: dict[str, list[Group]] = {}
    for group in groups:
        by_user.setdefault(group.lead.user, []).append(group)
    for own in by_user.values():
        kinds = {(group.lead.needs, group.lead.queue) for group in own}
        if sum(first_effort(needs, hosts) for needs, _ in kinds) > RECOMPILED_AT_ONCE * ALLOWANCE:
            yield from own


def standing_effort(needs: Needs, shape: Shape | None, hosts: int) -> float:
    """Of trying it again; none where the table of demands can rule it out. Flags alone need no shape."""
    sifted, weight = not (needs.exclusion_group or needs.include_hosts), len(needs.include_hosts)
    if shape and shape.options:
        part, weight = shape.only_part, weight + shape.weight
        sifted &= part is not None and not part.same and all(each.floor for each in part.conditions)
    if sifted and weight <= _LIGHT_WEIGHT:
        return 0
    return max(1, weight * (1 + hosts // 1000) // _WEIGHT_A_LOOK)


class Rotation(Struct):
    """How far the looks at one user's line have got."""

    last: Place | None = None
    owed: int = 0
    next_at: float = 0.0


class Intake:
    """It has each group that is awake and costly, or in a line. The backlog takes a group out before it changes it."""

    def __init__(self, lineup: Lineup) -> None:
        self._lineup = lineup
        self._awake: dict[str, dict[Group, None]] = {}
        self._lines: dict[object, dict[str, SortedDict[Place, Group]]] = {NEW: {}, AGAIN: {}}
        self._places: dict[Group, Place] = {}
        self.rotations: dict[str, Rotation] = {}

    def _place(self, group: "Group") -> Place:
        job = group.lead
        return self._lineup.level(job.queue), -job.priority, -job.preference, job.id

    def add(self, group: "Group") -> None:
        if group.parked is None:
            if group.fresh or group.effort:
                self._awake.setdefault(group.lead.user, {})[group] = None
        elif (lines := self._lines.get(group.parked)) is not None:
            if (user := group.lead.user) not in lines:
                lines[user] = SortedDict()
            self._places[group] = place = self._place(group)
            lines[user][place] = group

    def remove(self, group: "Group") -> None:
        user = group.lead.user
        if group.parked is None:
            if group.fresh or group.effort:
                del self._awake[user][group]
                if not self._awake[user]:
                    del self._awake[user]
        elif (lines := self._lines.get(group.parked)) is not None:
            del lines[user][self._places.pop(group)]
            if not lines[user]:
                del lines[user]

    def reorder(self) -> None:
        """For when the queues' priorities have changed."""
        for group in list(self._places):
            self.remove(group)
            self.add(group)

    @property
    def in_line(self) -> bool:
        return bool(self._places)

    def due(self, now: float) -> float:
        if self._lines[NEW]:
            return now
        return min((each.next_at for each in self.rotations.values() if each.owed > 0), default=math.inf)

    def choose(
        self, now: float, hosts: int, changed: bool, park: Callable[["Group"], None], wake: Callable[["Group"], None]
    ) -> list["Group"]:
        """Settles what is awake in the round that begins, and returns the fresh groups among that."""

        def cost(group: "Group") -> float:
            return first_effort(group.lead.needs, hosts) if group.fresh else group.effort

        new, again = self._lines[NEW], self._lines[AGAIN]
        for user in sorted({*self._awake, *new, *again}):
            awake = self._awake.get(user, ())
            if user not in new and user not in again and (len(awake) == 1 or sum(map(cost, awake)) <= ALLOWANCE):
                continue
            lined = (lines[user].values() for lines in (new, again) if user in lines)
            front = _allowed(heapq.merge(sorted(awake, key=self._place), *lined, key=self._place), cost)
            for group in [group for group in awake if group not in front]:
                park(group)
            for group in [group for group in front if group.parked]:
                wake(group)
            for group in _allowed(new[user].values(), cost) if user in new else ():
                wake(group)
            for group in self._rotate(user, now, changed, cost) if user in again else ():
                wake(group)
        if self.rotations:
            self.rotations = {user: each for user, each in self.rotations.items() if user in again}
        return [group for groups in self._awake.values() for group in groups if group.fresh]

    def _rotate(self, user: str, now: float, changed: bool, cost: Callable[["Group"], float]) -> dict["Group", None]:
        line = self._lines[AGAIN][user]
        rotation = self.rotations.setdefault(user, Rotation())
        if changed:
            rotation.owed = len(line)
        # A clock that has stepped back must not stop the line.
        if rotation.owed <= 0 or now < rotation.next_at <= now + ROTATE_EVERY:
            return {}
        at = line.bisect_right(rotation.last) if rotation.last else 0
        places: Iterator[Place] = chain(line.islice(at), line.islice(0, at))
        groups = _allowed(map(line.__getitem__, places), cost)
        rotation.last, rotation.next_at = self._places[next(reversed(groups))], now + ROTATE_EVERY
        rotation.owed -= len(groups)
        return groups


def _allowed(groups: Iterable["Group"], cost: Callable[["Group"], float]) -> dict["Group", None]:
    """The first that fit one allowance, and at least one."""
    taken: dict[Group, None] = {}
    left = ALLOWANCE
    for group in groups:
        if (left := left - cost(group)) < 0 and taken:
            break
        taken[group] = None
    return taken
