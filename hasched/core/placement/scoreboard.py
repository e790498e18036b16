"""The short way to place a job on one host.

A `Scoreboard` holds, for one part, every host's score under its policy, or infinity where the part does not fit. The
live room logs which hosts change, so between two placements only those few are scored again, and choosing is one
`argmin`. It needs a policy of one key that can score a host alone; the answer is always that of the long way.
"""

import math
from collections.abc import Callable

import numpy as np

from hasched.core.interfaces import PluginFailed
from hasched.core.placement.ranking import host_choice, policy_scores
from hasched.core.placement.search import Search
from hasched.core.room import Indexes, Mask
from hasched.core.shapes.shape import Part

MAX_BOARDS = 4096
MAX_CELLS = 4_000_000
"""Scores kept over all boards."""
MAX_CHANGES = 64
"""With more changes than this to catch up on, scoring every host at once is quicker."""


def hosts_for_all(part: Part, search: Search) -> Indexes:
    """The hosts that can take all the tasks of a part that has `quick` checks."""
    free, everywhere, (first, *others) = search.room.free, search.catalog.fleet.everywhere, part.quick
    fits: Mask = free[first[0]] >= first[1]
    for row, amount in others:
        fits &= free[row] >= amount
    if part.mask is not everywhere:
        fits &= part.mask
    if search.allowed is not everywhere:
        fits &= search.allowed
    return fits.nonzero()[0]


class Scoreboard:
    __slots__ = ("_allowed", "_checks", "_eligible", "_score", "_scores", "_seen")

    def __init__(self, part: Part, search: Search, score: Callable[[int], float]) -> None:
        self._score, self._seen = score, -1
        self._scores = np.empty(search.catalog.fleet.size)
        size = search.catalog.fleet.size
        self._checks = [(search.room.free[row].data, np.broadcast_to(amount, size).data) for row, amount in part.quick]
        self._allowed = search.allowed
        """Kept so that its identity, under which the board is filed, stays its own."""
        self._eligible = (part.mask & search.allowed).tobytes()

    def best(self, part: Part, search: Search) -> int | None:
        """A column, or -1 where no host fits, or None where the policy failed."""
        room, scores = search.room, self._scores
        since, logged = self._seen - room.forgotten, len(room.changed)
        if since < 0 or logged - since > MAX_CHANGES:
            if not self._score_all(part, search):
                return None
        elif since < logged:
            eligible, score = self._eligible, self._score
            for column in set(room.changed[since:]):
                if eligible[column]:
                    for free, amount in self._checks:
                        if free[column] < amount[column]:
                            scores[column] = math.inf
                            break
                    else:
                        scores[column] = score(column)
        self._seen = room.forgotten + logged
        column = int(scores.argmin())
        return column if scores.item(column) < math.inf else -1

    def _score_all(self, part: Part, search: Search) -> bool:
        index = hosts_for_all(part, search)
        found = policy_scores(part, search, index, part.span.most, 0) if len(index) else np.empty(0)
        if found is None:
            return False
        self._scores.fill(np.inf)
        self._scores[index] = found
        return True


def best_host(part: Part, search: Search) -> int | None:
    """A column, or -1 where no host can take all the tasks, or None where the long way must tell."""
    catalog = search.catalog
    if search.room is not catalog.live_room or search.avoid is not None or not catalog.caching:
        return None
    boards, key = catalog.boards, (part, id(search.allowed))
    try:
        if board := boards.get(key):
            return board.best(part, search)  # type: ignore[no-any-return]
        if len(boards) * catalog.fleet.size > MAX_CELLS or len(boards) > MAX_BOARDS:
            boards.clear()
        # A board pays only from its second use, and many shapes are placed just once.
        boards[key] = _new_board(part, search) if key in boards else None
    except Exception as error:
        boards[key] = None
        catalog.problems.add(PluginFailed("policy key", part.keys[0][0], error))
    return None


def _new_board(part: Part, search: Search) -> Scoreboard | None:
    fleet = search.catalog.fleet
    steady = all(row not in fleet.measured_rows for row, _ in part.quick)
    if len(part.keys) != 1 or part.order or not steady or not fleet.size:
        return None
    score = part.keys[0][1].scorer(host_choice(part, search, np.arange(0), part.span.most))
    return score and Scoreboard(part, search, score)
