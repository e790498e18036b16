"""Whether the replicas hold the same state.

Each replica remembers its state's checksum after each recent entry, and tells the others its latest as a `Mark`. Two
replicas are rarely at the same index, so each keeps the other's last few marks and compares the newest that it has a
checksum for. Two that differ cannot tell which is wrong. One is the odd one out only if those that it differs from
agree with each other and are a majority.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

KEEP_CHECKSUMS = 20_000
"""Several seconds of the busiest log."""
KEEP_MARKS = 8


class Mark(NamedTuple):
    applied: int
    checksum: int


class Agreement:
    def __init__(self) -> None:
        self._own: OrderedDict[int, int] = OrderedDict()
        self._heard: dict[str, deque[Mark]] = {}

    @property
    def mark(self) -> Mark | None:
        return Mark(*next(reversed(self._own.items()))) if self._own else None

    def record(self, applied: int, checksum: int) -> None:
        self._own[applied] = checksum
        if len(self._own) > KEEP_CHECKSUMS:
            self._own.popitem(last=False)

    def start_over(self) -> None:
        """The state was replaced, so what was known of the old one says nothing."""
        self._own.clear()
        self._heard.clear()

    def hear(self, peer: str, mark: Mark | None) -> None:
        """None is from a peer that is out of reach, or has no state to compare."""
        marks = self._heard.setdefault(peer, deque(maxlen=KEEP_MARKS))
        if mark is None:
            marks.clear()
        elif mark not in marks:
            marks.append(mark)

    def keep_only(self, peers: Collection[str]) -> None:
        self._heard = {peer: marks for peer, marks in self._heard.items() if peer in peers}

    def peers_that(self, *, agree: bool) -> tuple[str, ...]:
        return tuple(peer for peer in sorted(self._heard) if self._agrees(peer) is agree)

    def _agrees(self, peer: str) -> bool | None:
        mark = next((each for each in reversed(self._heard[peer]) if each.applied in self._own), None)
        return None if mark is None else self._own[mark.applied] == mark.checksum


def outvoted(differing: Mapping[str, Collection[str]], members: int) -> bool:
    """`differing` has each peer that differs from this replica, with the peers that it says it agrees with."""
    camps = ({peer, *allies} & differing.keys() for peer, allies in differing.items())
    return any(len(camp) > members // 2 for camp in camps)
