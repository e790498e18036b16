"""The recent past, for event streams and the throughput chart.

Every member keeps it as it applies the log, and an event is named by its place in the log. So a client can go on from
its last event with whichever member leads next. Only references to frozen rows are kept; events are made on demand.
"""

import asyncio
from bisect import bisect_left
from collections import deque
from itertools import islice, pairwise
from typing import NamedTuple

from msgspec.structs import asdict

from hasched.controller.replication.replica import Replica
from hasched.controller.service.views import all_counts, outcome
from hasched.model.api import Answer
from hasched.model.api.cluster import Throughput
from hasched.model.api.events import ConfigEvent, EventKind, JobEvent, WorkerEvent
from hasched.model.cluster import Worker
from hasched.model.errors import Invalid
from hasched.model.jobs import ENDED, Job
from hasched.state import Changes

KEPT_EVENTS = 20_000
STEP_SECONDS = 5
KEPT_STEPS = 180
_LEAST_STEPS = 24
_WHOLE_ENTRY = 2**31


class EventPosition(NamedTuple):
    """Just after event number `item` of the log entry `entry`."""

    epoch: int
    entry: int
    item: int

    def __str__(self) -> str:
        return "-".join(map(str, self))


def parse_position(text: str) -> EventPosition:
    words = text.strip().split("-")
    if len(words) != 3 or not all(word.isascii() and word.isdigit() and len(word) < 20 for word in words):
        raise Invalid("Last-Event-ID: give the id of an event, as it came")
    return EventPosition(*map(int, words))


Row = Job | tuple[str, Worker | None] | int
"""A job, a worker by name, or the version of a config."""


class EventFeed:
    """The last `KEPT_EVENTS` changes, in the order of the log, and running totals of jobs.

    Every member numbers the rows of an entry alike, so a position means the same on all. The feed has every event
    between its floor and its end. Old events raise the floor as they drop out, and a reload of the state raises it to
    the end. A client whose position it does not `cover` has missed some, and must read the state afresh.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._events: deque[tuple[int, int, Row]] = deque()
        self._floor = (0, 0)
        """Every event after this one is kept."""
        self._totals: deque[tuple[int, int, int]] = deque(maxlen=KEPT_STEPS + 1)
        """How many jobs had been submitted and had ended by the close of each step in which any changed."""
        self._moved = asyncio.Event()
        self.reloaded()
        replica.listen(self)

    def applied(self, index: int, changes: Changes) -> None:
        # Replicas agree on what an entry changed, but not on the order in which they list it.
        rows: list[Row] = [changes.jobs[id_] for id_ in sorted(changes.jobs)]
        if changes.workers or changes.configs:
            rows += [(name, changes.workers[name]) for name in sorted(changes.workers)]
            rows += [version for version in sorted(changes.configs) if changes.configs[version]]
        self._events.extend((index, item, row) for item, row in enumerate(rows))
        while len(self._events) > KEPT_EVENTS:
            self._floor = self._events.popleft()[:2]
        if changes.jobs:
            self._count(int(self._replica.wall()) // STEP_SECONDS)
        self._moved.set()

    def reloaded(self) -> None:
        self._events.clear()
        self._floor = (self._replica.applied, _WHOLE_ENTRY)
        self._totals.clear()
        self._count(int(self._replica.wall()) // STEP_SECONDS - 1)
        self._moved.set()

    def leadership(self, leading: bool) -> None:
        self._moved.set()

    def _count(self, step: int) -> None:
        counts = self._replica.state.counts
        while self._totals and self._totals[-1][0] >= step:
            self._totals.pop()
        self._totals.append((step, sum(counts.values()), sum(counts[state] for state in ENDED)))

    async def moved(self) -> None:
        self._moved.clear()
        await self._moved.wait()

    @property
    def end(self) -> EventPosition:
        return EventPosition(self._replica.state.epoch, self._replica.applied, _WHOLE_ENTRY)

    def covers(self, position: EventPosition) -> bool:
        return position.epoch == self._replica.state.epoch and self._floor <= position[1:] <= self.end[1:]

    def after(self, position: EventPosition, most: int) -> list[tuple[EventPosition, Row]]:
        first = bisect_left(self._events, (position.entry, position.item + 1), key=lambda event: event[:2])
        events = islice(self._events, first, first + most)
        return [(EventPosition(position.epoch, entry, item), row) for entry, item, row in events]

    def throughput(self) -> Throughput:
        """The step that is still open is left out, since it would read as a drop."""
        now = int(self._replica.wall()) // STEP_SECONDS
        first = max(now - KEPT_STEPS, min(now - _LEAST_STEPS, self._totals[0][0]))
        submitted, ended = [0] * (now - first), [0] * (now - first)
        for before, (step, all_, over) in pairwise(self._totals):
            if first <= step < now:
                submitted[step - first], ended[step - first] = max(0, all_ - before[1]), max(0, over - before[2])
        return Throughput(start=first * STEP_SECONDS, step=STEP_SECONDS, submitted=tuple(submitted), ended=tuple(ended))


def event_of(row: Row) -> tuple[EventKind, Answer]:
    if isinstance(row, int):
        return "config", ConfigEvent(version=row)
    if isinstance(row, tuple):
        name, worker = row
        if worker is None:
            return "worker", WorkerEvent(name=name, state="removed", drain="")
        return "worker", WorkerEvent(name=name, state=worker.state, drain=worker.drain)
    return "job", JobEvent(
        **asdict(outcome(row)),
        name=row.spec.name,
        user=row.user,
        queue=row.spec.queue,
        attempt=row.attempts[-1].number if row.attempts else 0,
        parent=row.parent or None,
        index=row.index,
        counts=all_counts(row.array.counts) if row.array else None,
    )
