"""The index of the work that is queued: its order, each user's lane, and the jobs whose news is yet to be told."""

from dataclasses import dataclass, field

import msgspec
from sortedcontainers import SortedList

from hasched.state.charges import tally
from hasched.state.rows import Cascade, Follow, Sweep, Work

_encode = msgspec.json.Encoder().encode


def sweep_bytes(sweep: Sweep) -> int:
    """Each id that it names is kept twice, as objects."""
    return 2000 + 20 * len(_encode(sweep.command))


@dataclass(slots=True)
class Agenda:
    order: SortedList[int] = field(default_factory=SortedList)
    lanes: dict[str, SortedList[int]] = field(default_factory=dict)
    sweep_bytes: dict[str, int] = field(default_factory=dict)
    tellings: dict[Work, int] = field(default_factory=dict)
    """How often each `Cascade` and `Follow` is queued, as far as it has got."""
    _untold: SortedList[tuple[int, int]] = field(default_factory=SortedList)
    """The job that some work tells of, with that work."""

    def update(self, number: int, old: Work | None, new: Work | None) -> None:
        for work, step in ((old, -1), (new, 1)):
            if work is not None and not isinstance(work, Sweep):
                tally(self.tellings, work, step)
        # The rest that is indexed of a piece of work never changes as it goes on.
        if old is None and new is not None:
            self.order.add(number)
            self.lanes.setdefault(new.user, SortedList()).add(number)
            self._count(number, new, 1)
        elif old is not None and new is None:
            self.order.remove(number)
            self.lanes[old.user].remove(number)
            if not self.lanes[old.user]:
                del self.lanes[old.user]
            self._count(number, old, -1)

    def telling_of(self, first: int, last: int) -> int | None:
        """Some work that still needs one of these jobs."""
        return next((number for _, number in self._untold.irange((first,), (last + 1,))), None)

    def _count(self, number: int, work: Work, sign: int) -> None:
        change = self._untold.add if sign > 0 else self._untold.remove
        match work:
            case Sweep():
                tally(self.sweep_bytes, work.user, sign * sweep_bytes(work))
            case Cascade():
                change((work.last, number))
            case Follow():
                change((work.element or work.array, number))
