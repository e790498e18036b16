"""What is free, as arrays with one column for each host.

The live cluster is one `Room`. Questions such as "what if these jobs ended?" are asked of a copy, with the same
placement code. Every number is a whole one (fractional resources count in millionths), so sums are exact and do not
depend on the order of charges and releases.
"""

import copy

import numpy as np
from numpy.typing import NDArray

from hasched.model.jobs import Needs, Share

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indexes = NDArray[np.intp]

UNIT = 1_000_000
CPUS, MEM, IDLE_CARDS = range(3)
"""The first rows of `Room.free`. One for each amount follows."""
PERCENT, CARD_MEM, VACANCY = range(3)
"""The layers of `Room.cards`. `VACANCY` is 0 on an unused GPU, and falls by one for each job on it."""
_CLOSED = 1000
"""Taken from the percent of a GPU that is held exclusively, so that not even a share of no compute fits."""

_MAX_CHANGES = 10_000

Member = tuple[str, tuple[int, ...]]
"""A job of an exclusion group on a host: its scope and its GPUs."""


def units(amount: float) -> int:
    return round(amount * UNIT)


class Layout:
    """Where hosts, amounts and GPUs sit in the arrays."""

    def __init__(self, hosts: list[str], amounts: list[str], cards: list[list[int]]) -> None:
        self.column = {name: column for column, name in enumerate(hosts)}
        self.row = {name: row for row, name in enumerate(amounts, IDLE_CARDS + 1)}
        self.slot = [{index: slot for slot, index in enumerate(indexes)} for indexes in cards]
        self.missed: set[str] = set()
        """The hosts that something was charged to, and that have no column."""

    def with_host(self, hosts: list[str], column: int, gpus: list[int]) -> "Layout":
        """`hosts` has the new one in that column."""
        wider = copy.copy(self)
        wider.column = dict(zip(hosts, range(len(hosts)), strict=True))
        wider.slot = [*self.slot[:column], {index: slot for slot, index in enumerate(gpus)}, *self.slot[column:]]
        return wider


class Room:
    """In every array, more is freer. A slot without a GPU is negative throughout."""

    __slots__ = (
        "_cell", "_gpu_cell", "cards", "changed", "cores", "cpus", "forgotten", "free", "layout", "live", "members",
        "shared", "wanted_cores",
    )  # fmt: skip

    def __init__(self, layout: Layout, free: Floats, cards: Floats, shared: dict[str, int], cpus: float) -> None:
        self.layout = layout
        self.free = free
        """[row, host]"""
        self.cards = cards
        """[layer, slot, host]"""
        self.shared = shared
        self.cpus = cpus
        """Free over all hosts, to turn a job away without looking at any."""
        self.cores: dict[int, int] = {}
        """The bound cores of each host, as bits."""
        self.wanted_cores: dict[int, int] = {}
        """Those that are bound in the rooms that this one is `within`."""
        self.members: dict[str, dict[int, tuple[Member, ...]]] = {}
        self.live = False
        """It stands for the present, so the memory that workers report applies to it."""
        self.changed: list[int] = []
        """The columns charged lately, in order, after the `forgotten` ones."""
        self.forgotten = 0
        # One number is read or written several times faster through these than through numpy.
        self._cell: memoryview[float] = free.reshape(-1).data  # type: ignore[assignment]
        self._gpu_cell: memoryview[float] = cards.reshape(-1).data  # type: ignore[assignment]

    def copy(self, live: bool = False) -> "Room":
        twin = Room(self.layout, self.free.copy(), self.cards.copy(), dict(self.shared), self.cpus)
        twin.live, twin.cores = live, dict(self.cores)
        twin.wanted_cores = dict(self.wanted_cores)
        twin.members = {group: dict(hosts) for group, hosts in self.members.items()}
        return twin

    def with_host(self, layout: Layout, column: int, free: Floats, gpus: Floats) -> "Room":
        """A copy with one more host, an idle one that has this much."""
        arrays = np.insert(self.free, column, free, axis=1), np.insert(self.cards, column, gpus, axis=2)
        wider = Room(layout, *arrays, dict(self.shared), self.cpus + free.item(CPUS))
        wider.live = self.live
        wider.cores = {at + (at >= column): bits for at, bits in self.cores.items()}
        for group, hosts in self.members.items():
            wider.members[group] = {at + (at >= column): members for at, members in hosts.items()}
        return wider

    def within(self, other: "Room") -> "Room":
        """What is free both here and in `other`."""
        both = self.copy(self.live)
        np.minimum(both.free, other.free, out=both.free)
        if both.cards.size:
            np.minimum(both.cards, other.cards, out=both.cards)
            both.free[IDLE_CARDS] = (both.cards[VACANCY] == 0).sum(axis=0)
        both.cpus = float(np.maximum(both.free[CPUS], 0).sum())
        both.shared = {name: min(left, other.shared[name]) for name, left in self.shared.items()}
        for column, bits in other.cores.items():
            both.wanted_cores[column] = both.wanted_cores.get(column, 0) | bits
        for group, hosts in other.members.items():
            mine = both.members.setdefault(group, {})
            for column, members in hosts.items():
                mine[column] = mine.get(column, ()) + members
        return both

    def charge(self, shares: tuple[Share, ...], shared: dict[str, float], needs: Needs, sign: int) -> None:
        """Takes an allocation out of the room, or with a `sign` of -1 gives it back. What is unknown is skipped."""
        layout, cell = self.layout, self._cell
        width = len(layout.column)
        if len(self.changed) > _MAX_CHANGES:
            self.forgotten += len(self.changed)
            self.changed = []
        for share in shares:
            column = layout.column.get(share.host)
            if column is None:
                layout.missed.add(share.host)
                continue
            self.changed.append(column)
            before = cell[column]
            after = cell[column] = before - sign * share.cpus
            self.cpus += after - before if before >= 0 and after >= 0 else max(after, 0) - max(before, 0)
            if mem_mb := share.mem_mb or share.assured_mb:
                cell[MEM * width + column] -= sign * mem_mb
            if share.amounts:
                for name, amount in share.amounts.items():
                    if row := layout.row.get(name):
                        cell[row * width + column] -= sign * units(amount)
            if share.gpus:
                self._charge_gpus(share, column, sign)
            if share.cores:
                bits, bound = sum(1 << core for core in set(share.cores)), self.cores.get(column, 0)
                self.cores[column] = bound | bits if sign > 0 else bound & ~bits
            if needs.exclusion_group:
                self._charge_group(share, column, needs, sign)
        if shared:
            for name, amount in shared.items():
                if name in self.shared:
                    self.shared[name] -= sign * units(amount)

    def _charge_gpus(self, share: Share, column: int, sign: int) -> None:
        cell, slots = self._gpu_cell, self.layout.slot[column]
        _, depth, width = self.cards.shape
        layer, idle = depth * width, 0
        for use in share.gpus:
            if (slot := slots.get(use.index)) is None:
                continue
            at = slot * width + column
            cell[at] -= sign * (use.percent + _CLOSED * use.exclusive)
            cell[CARD_MEM * layer + at] -= sign * use.mem_mb
            before = cell[VACANCY * layer + at]
            cell[VACANCY * layer + at] = before - sign
            idle += (before == sign) - (before == 0)
        self._cell[IDLE_CARDS * width + column] += idle

    def _charge_group(self, share: Share, column: int, needs: Needs, sign: int) -> None:
        hosts = self.members.setdefault(needs.exclusion_group, {})
        members = list(hosts.pop(column, ()))
        member = (needs.exclusion_scope, tuple(use.index for use in share.gpus))
        if sign > 0:
            members.append(member)
        elif member in members:
            members.remove(member)
        if members:
            hosts[column] = tuple(members)
        elif not hosts:
            del self.members[needs.exclusion_group]


def percent_used(free: float) -> int:
    """Of a GPU, from its cell in the `PERCENT` layer."""
    return int(100 - free) % _CLOSED
