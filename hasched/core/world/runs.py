"""The live attempts, and the indexes by which a round finds them."""

import math
from collections.abc import Iterator, Mapping
from typing import Final

from msgspec import Struct
from sortedcontainers import SortedList

from hasched.model import guesses
from hasched.model.events import PARKED, SlimJob
from hasched.model.jobs import Allocation, Share

Order = tuple[float, bool, float, int]
SoftEnd = tuple[float, int, float, float]
"""When a run with no time limit reaches its soft limit, then its id, its start and that limit."""
Size = tuple[int, int]
"""Percent of GPUs, then CPUs."""


class Run(Struct, gc=False, omit_defaults=True):
    """A live attempt. A change makes a new one, so that what is filed under its values can be found again."""

    id: int
    job: SlimJob
    """For a tentative element, the array's record."""
    attempt: int
    allocation: Allocation
    started: float
    tentative: bool = False
    suspended: bool = False
    leaving: str = ""
    """The mode of a preemption, until the log shows it. `warn` lasts until the suspension is decided.

    `requeue` stands for `cancel` too, which frees the same.
    """
    instead: SlimJob | None = None
    """A newer record of the waiting job, to go back to if the dispatch is void."""
    actual: dict[str, dict[str, float]] | None = None
    """By host, what it really uses of gauges."""
    charged: tuple[Share, ...] = ()
    """Set by the ledger: its allocation on each host, less CPUs while suspended, with gauges at their real use."""

    def parked_mb(self, share: Share) -> int:
        """Of its assured memory on that host, what it keeps while it is suspended."""
        return min(share.assured_mb, int(self.actual.get(share.host, {}).get(PARKED, 0))) if self.actual else 0

    @property
    def parent(self) -> int:
        return self.job.id if self.job.elements is not None else self.job.parent

    @property
    def stopping(self) -> bool:
        return self.job.stopping or self.leaving == "requeue"

    @property
    def order(self) -> Order:
        """When it should be gone, then what decides among equals, with its id last."""
        job = self.job
        if job.stopping or self.leaving == "requeue":
            return 0.0, False, self.started, self.id
        end = math.inf if job.time_limit is None or self.suspended else self.started + job.time_limit
        return end, self.suspended, self.started, self.id

    @property
    def size(self) -> Size:
        shares = self.allocation.shares
        return sum(use.percent for share in shares for use in share.gpus), sum(share.cpus for share in shares)

    @property
    def end(self) -> float:
        return self.order[0]

    @property
    def soft_end(self) -> SoftEnd | None:
        if self.job.time_limit is not None or self.suspended or self.stopping:
            return None
        seconds = guesses.at_most(self.job, self.job.soft_limit)
        return self.started + seconds, self.id, self.started, seconds


class Runs:
    """Every live attempt by id, with indexes that are always those of exactly these runs.

    Each index follows from the values of a run alone, and only `add`, `remove` and `confirm` write any of them.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, Run] = {}
        self._unconfirmed: dict[int, Run] = {}
        self._interrupted: dict[int, Run] = {}
        self._elements: dict[int, int] = {}
        self._by_end: SortedList[Order] = SortedList()
        self._by_soft_end: SortedList[SoftEnd] | None = None
        """Kept from when it is first asked for."""
        self.by_id: Final[Mapping[int, Run]] = self._by_id
        self.unconfirmed: Final[Mapping[int, Run]] = self._unconfirmed
        """Those with a decision about them that the log has not shown yet, or that has yet to take effect."""
        self.interrupted: Final[Mapping[int, Run]] = self._interrupted
        """Those that are suspended or on their way out."""
        self.elements: Final[Mapping[int, int]] = self._elements
        """How many each array has, where it has any."""

    def by_end(self) -> Iterator[Run]:
        """In the order in which they should be gone."""
        by_id = self._by_id
        return (by_id[order[-1]] for order in self._by_end)

    def soft_ends(self) -> Iterator[SoftEnd]:
        if self._by_soft_end is None:
            self._by_soft_end = SortedList(end for run in self._by_id.values() if (end := run.soft_end))
        ends: Iterator[SoftEnd] = iter(self._by_soft_end)
        return ends

    def _file_soft_end(self, old: Run | None, new: Run | None) -> None:
        if (index := self._by_soft_end) is not None:
            if old and (end := old.soft_end):
                index.remove(end)
            if new and (end := new.soft_end):
                index.add(end)

    def add(self, run: Run) -> None:
        self._by_id[run.id] = run
        self._file_soft_end(None, run)
        self._by_end.add(run.order)
        job = run.job
        if job.parent or job.elements is not None:
            self._elements[run.parent] = self._elements.get(run.parent, 0) + 1
        if run.tentative or run.leaving or run.suspended != bool(job.suspension):
            self._unconfirmed[run.id] = run
        if run.suspended or run.leaving or job.stopping:
            self._interrupted[run.id] = run

    def remove(self, run: Run) -> None:
        del self._by_id[run.id]
        self._file_soft_end(run, None)
        self._by_end.remove(run.order)
        self._unconfirmed.pop(run.id, None)
        self._interrupted.pop(run.id, None)
        if parent := run.parent:
            self._elements[parent] -= 1
            if not self._elements[parent]:
                del self._elements[parent]

    def confirm(self, tentative: Run, run: Run) -> None:
        """`remove` and `add` in one, for a run that the log shows just as it was dispatched."""
        self._by_id[run.id] = run
        del self._unconfirmed[run.id]
        self._file_soft_end(tentative, run)
        if (before := tentative.order) != (after := run.order):
            self._by_end.remove(before)
            self._by_end.add(after)
