"""The demands of the groups that wait for room, as arrays with a row for each group.

One test of all rows against a room takes two steps. For each footprint it finds the hosts that are not ruled out, and
the most that those have of each measure. Then each row is compared with its footprint's numbers. So the cost is that of
footprints times hosts, plus rows, and not of rows times hosts.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, Final, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from hasched.core.room import CPUS, IDLE_CARDS, PERCENT, Floats, Indexes, Mask, Room
from hasched.core.shapes.catalog import Catalog
from hasched.core.shapes.demand import Footprint, Measure, demand_of, holds_when_idle, supply
from hasched.core.shapes.shape import Shape
from hasched.core.world.outlook import Outlook
from hasched.model.events import SlimJob

MAX_CELLS = 1_000_000
"""Footprints times hosts, tested in one piece."""
_SPARE = 256
_COLUMNS: dict[str, type] = {
    "footprint": np.intp, "queue": np.intp, "history": np.intp, "limit": float, "estimate": float, "volatile": bool,
    "used": bool, "account": np.intp, "priority": float, "preference": float, "turn": float, "id": np.int64,
}  # fmt: skip

G = TypeVar("G")


class DemandTable(Generic[G]):
    """Each group that was added either has a row or is `unlisted`. Rows can be dropped and made again at any time."""

    def __init__(self) -> None:
        self._rows: dict[G, int] = {}
        self._unlisted: dict[G, None] = {}
        self.rows: Final[Mapping[G, int]] = self._rows
        self.unlisted: Final[Mapping[G, None]] = self._unlisted
        self._catalog: Catalog | None = None
        self._ordering: object = None
        self._clear()

    def _clear(self) -> None:
        self._unlisted.update(dict.fromkeys(self._rows))
        self._rows.clear()
        self._groups: list[G] = []
        self._vacant: list[int] = []
        self._columns: dict[str, NDArray[Any]] = {name: np.zeros(0, kind) for name, kind in _COLUMNS.items()}
        self._amounts: dict[Measure, Floats] = {}
        self._queues: dict[str, int] = {}
        self._histories: dict[object, tuple[int, SlimJob]] = {}
        """Each with its number, and a job that has it."""
        self._accounts: dict[tuple[str, str], int] = {}
        self._footprints: dict[Footprint, int] = {}
        self._examples: dict[object, SlimJob] = {}
        """A job for each set of filters, which gives its hosts in any fleet."""
        self._hosts: dict[object, Mask] = {}
        self._stacked: tuple[Floats, Indexes, Mask] | None = None

    def __len__(self) -> int:
        return len(self._rows) + len(self._unlisted)

    def add(self, group: G) -> None:
        self._unlisted[group] = None

    def remove(self, group: G) -> None:
        self.unlist(group)
        del self._unlisted[group]

    def unlist(self, group: G) -> None:
        if (row := self._rows.pop(group, None)) is None:
            return
        self._unlisted[group] = None
        self._vacant.append(row)
        self._columns["used"][row] = self._columns["volatile"][row] = False

    def forget_order(self, group: G) -> None:
        """Another job leads it. An id of 0 marks a row whose place has yet to be asked for."""
        if (row := self._rows.get(group)) is not None:
            self._columns["id"][row] = 0

    def follow(self, catalog: Catalog) -> None:
        """Comes before any row is made or tested in a round. It keeps the rows where they hold in this fleet too."""
        before, self._catalog = self._catalog, catalog
        if before is not catalog:
            self._hosts, self._stacked = {}, None
            if before and before.fleet.vocabulary != catalog.fleet.vocabulary:
                self._clear()
        rows = len(self._rows)
        if (
            max(len(self._footprints), len(self._histories), len(self._accounts)) > 2 * rows + _SPARE
            or len(self._vacant) > 8 * rows + 1024
        ):
            self._clear()

    def enlist(self, group: G, job: SlimJob, shape: Shape, outlook: Outlook) -> None:
        assert self._catalog
        footprint, amounts = demand_of(job, shape, self._catalog)
        del self._unlisted[group]
        row = self._rows[group] = self._new_row(group)
        if footprint not in self._footprints:
            self._footprints[footprint], self._stacked = len(self._footprints), None
            self._examples.setdefault(footprint.filters, job)
        queue = self._queues.setdefault(job.queue, len(self._queues))
        history = self._histories.setdefault(outlook.history(job), (len(self._histories), job))[0]
        limit = np.inf if job.time_limit is None else job.time_limit
        values = self._footprints[footprint], queue, history, limit, job.estimate or 0, shape.volatile, True
        account = self._accounts.setdefault((job.project, job.user), len(self._accounts))
        for column, value in zip(self._columns.values(), (*values, account, 0, 0, 0, 0), strict=True):
            column[row] = value
        for measure in amounts.keys() - self._amounts.keys():
            self._amounts[measure] = np.full(len(self.used), -np.inf)
        for measure, column in self._amounts.items():
            column[row] = amounts.get(measure, -np.inf)

    def _new_row(self, group: G) -> int:
        if self._vacant:
            self._groups[self._vacant[-1]] = group
            return self._vacant.pop()
        if len(self._groups) == len(self.used):
            more = 0, len(self._groups) // 4 + 64
            self._columns = {name: np.pad(column, more) for name, column in self._columns.items()}
            self._amounts = {measure: np.pad(column, more) for measure, column in self._amounts.items()}
        self._groups.append(group)
        return len(self._groups) - 1

    @property
    def used(self) -> Mask:
        return self._columns["used"]

    def spans(self, outlook: Outlook) -> tuple[Floats, Floats]:
        """The least and the most time that backfill takes each row's job to run."""
        limits = self._columns["limit"]
        if not outlook.guessing:
            return limits, limits
        recalled = np.array([outlook.recall(job) for _, job in self._histories.values()], dtype=np.float64)
        return outlook.spans(limits, self._columns["estimate"], recalled.T.take(self._columns["history"], axis=1))

    @property
    def volatile(self) -> bool:
        return bool(self._columns["volatile"].any())

    def lines(
        self, rows: Mask, order: Callable[[G], tuple[float, float, float, int]], ordering: object
    ) -> list[list[G]]:
        """The groups of each account, in order. A row's place is remembered for as long as `ordering` is equal."""
        keys = [self._columns[name] for name in ("id", "turn", "preference", "priority", "account")]
        ids, turns, preferences, priorities, accounts = keys
        if ordering != self._ordering:
            self._ordering, ids[:] = ordering, 0
        index = np.flatnonzero(rows & self.used)
        for row in index[ids.take(index) == 0].tolist():
            priorities[row], preferences[row], turns[row], ids[row] = order(self._groups[row])
        index = index.take(np.lexsort([each.take(index) for each in keys]))
        groups = list(map(self._groups.__getitem__, index.tolist()))
        starts = np.flatnonzero(np.diff(accounts.take(index), prepend=-1)).tolist()
        return [groups[start:end] for start, end in pairwise([*starts, len(groups)])]

    @property
    def queues(self) -> Iterable[str]:
        return self._queues

    def groups(self, rows: Mask) -> Iterator[G]:
        return map(self._groups.__getitem__, np.flatnonzero(rows & self.used).tolist())

    def of_queues(self, names: Iterable[str]) -> Mask:
        wanted = np.zeros(len(self._queues) + 1, dtype=bool)
        wanted[[self._queues[name] for name in names if name in self._queues]] = True
        return wanted.take(self._columns["queue"])

    def drawing_on_pools(self, but: set[str]) -> Mask:
        pools = [
            column > 0 for each, column in self._amounts.items() if each.scope == "shared" and each.name not in but
        ]
        return np.asarray(np.logical_or.reduce([np.zeros_like(self.used), *pools]))

    def met(self, room: Room, hosts: Mask, idle: bool = False) -> Mask:
        """The rows that may fit on these hosts. With `idle`, those of which they might take a task when idle."""
        assert self._catalog
        fleet, columns = self._catalog.fleet, np.flatnonzero(hosts & (room.free[CPUS] > 0))
        if not (len(columns) and self._rows):
            return np.zeros_like(self.used)
        measures = [each for each in self._amounts if not idle or holds_when_idle(each, fleet)]
        supplies = {each: supply(each, fleet, room).take(columns) for each in measures if each.scope != "shared"}
        any_host, most = self._most(room, columns, supplies)
        footprint = self._columns["footprint"]
        met: Mask = self.used & any_host.take(footprint)
        for each in measures if any_host.any() else ():
            met &= self._amounts[each] <= (most[each].take(footprint) if each in most else room.shared[each.name])
        return met

    def _most(
        self, room: Room, columns: Indexes, supplies: dict[Measure, Floats]
    ) -> tuple[Mask, dict[Measure, Floats]]:
        """For each footprint, whether any of these hosts is left to it, and what those that are have."""
        needs, filters, masks = self._stacked = self._stacked or self._stack()
        percent = room.cards[PERCENT].take(columns, axis=1).max(axis=0, initial=-1)
        has = room.free[CPUS].take(columns), room.free[IDLE_CARDS].take(columns), percent
        any_host = np.zeros(len(needs), dtype=bool)
        most = {each: np.full(len(needs), -np.inf) for each in supplies}
        hopeful = np.flatnonzero((needs <= [each.max() for each in has]).all(axis=1))
        masks, step = masks.take(columns, axis=1), MAX_CELLS // len(columns) + 1
        for start in range(0, len(hopeful), step):
            piece = hopeful[start : start + step]
            able = masks[filters[piece]]
            for need, amounts in zip(needs[piece].T, has, strict=True):
                if need.max() > amounts.min():
                    able &= need[:, None] <= amounts
            any_host[piece] = able.any(axis=1)
            for each, amounts in supplies.items():
                if each.scope != "all":
                    most[each][piece] = np.where(able, amounts, -np.inf).max(axis=1)
                elif each.name == "cpus":
                    cpus = np.maximum(needs[piece, :1], 1)
                    most[each][piece] = (able * np.floor(amounts / cpus) * cpus).sum(axis=1)
                else:
                    most[each][piece] = (able * np.maximum(amounts, 0)).sum(axis=1)
        return any_host, most

    def _stack(self) -> tuple[Floats, Indexes, Mask]:
        """Each footprint's numbers and the number of its filters, and the hosts that each of those lets through."""
        assert self._catalog
        for filters in self._examples.keys() - self._hosts.keys():
            options = [] if filters is None else self._catalog.shape_of(self._examples[filters]).options
            self._hosts[filters] = options[0].parts[0].mask if options else self._catalog.fleet.everywhere
        numbers = {filters: number for number, filters in enumerate(self._hosts)}
        return (
            np.array([each[1:] for each in self._footprints], dtype=np.float64),
            np.array([numbers[each.filters] for each in self._footprints], dtype=np.intp),
            np.array(list(self._hosts.values())),
        )
