"""The account of one dispatch, made just before it is charged. It only reads, so it changes no decision."""

import numpy as np

from hasched.core.placement import explain, ranking
from hasched.core.placement.limits import plain
from hasched.core.placement.search import Search, budgets_of, slots
from hasched.core.room import CPUS, IDLE_CARDS, MEM, UNIT, Floats, Indexes
from hasched.core.rounds.backfill import hosts_of
from hasched.core.shapes.shape import Part, ShapeOption
from hasched.core.views import Candidate, Check, Trace
from hasched.core.world.backlog import Group
from hasched.core.world.world import World
from hasched.model.jobs import Allocation

MAX_CANDIDATES = 5
MAX_HOSTS = 16
"""Checks are listed for this many of an allocation's hosts."""


def trace(
    world: World, group: Group, search: Search, allocation: Allocation, option: ShapeOption, now: float, passed: int
) -> Trace:
    job, part = group.lead, option.parts[0]
    winner = world.ledger.fleet.layout.column[allocation.shares[0].host]
    tasks = min(allocation.shares[0].tasks, part.span.most)
    least = min(tasks, *(share.tasks for share in allocation.shares)) if len(option.parts) == 1 else tasks
    sieve = explain.sift(option, part, search, least, ~hosts_of(world, allocation))
    room_for = slots(part, search, budgets_of(option, search))
    index = np.union1d(np.flatnonzero(room_for >= least), [winner])
    takes = np.clip(room_for.take(index), 1, tasks)
    scores = _scores(part, search, index, takes)
    if len(allocation.shares) > 1 and not part.span.hosts:
        scores.insert(0, ("fewest hosts", -takes))
    order = np.lexsort([index, *(found for _, found in reversed(scores)), index != winner])[:MAX_CANDIDATES].tolist()
    candidates = tuple(
        Candidate(
            world.ledger.fleet.names[index[at]],
            int(room_for[index[at]]),
            {name: float(np.nan_to_num(found[at])) for name, found in scores},
        )
        for at in order
    )
    return Trace(
        job.id if job.elements is None else world.backlog.ready[job.id][0][0],
        now,
        _checks(world, group, allocation),
        sieve.turned_away,
        sieve.left + len(allocation.shares),
        candidates,
        "required host" if winner in part.anchors else _deciding_key(candidates),
        passed,
        option.number,
    )


def _scores(part: Part, search: Search, index: Indexes, takes: Floats) -> list[tuple[str, Floats]]:
    """Each host is scored for the tasks that it takes. A key cannot choose GPUs or cores for more."""
    scores: dict[str, Floats] = {}
    for tasks in np.unique(takes)[::-1].tolist():
        alike = takes == tasks
        for name, found in ranking.scores(part, search, index[alike], int(tasks)):
            scores.setdefault(name, np.zeros(len(index)))[alike] = found
    return list(scores.items())


def _deciding_key(candidates: tuple[Candidate, ...]) -> str:
    if len(candidates) == 1:
        return "only candidate"
    winner, second = candidates[0].scores, candidates[1].scores
    key = next((name for name in winner if winner[name] != second[name]), None)
    return "name" if key is None else key if winner[key] < second[key] else "the shape of the request"


def _checks(world: World, group: Group, allocation: Allocation) -> tuple[Check, ...]:
    room, empty = world.ledger.room, world.ledger.fleet.empty
    shown = Allocation(allocation.shares[:MAX_HOSTS], allocation.shared)
    checks = [
        Check("limit", label, resource, *(plain(resource, amount) for amount in amounts))
        for counter in group.counters
        for label, resource, *amounts in world.ledger.limits.checks(
            (counter,), shown if counter.per_host else allocation
        )
    ]
    for name, asked in allocation.shared.items():
        total: float = empty.shared[name]
        checks.append(Check("shared", "cluster", name, asked, (total - room.shared[name]) / UNIT, total / UNIT))
    for share in shown.shares:
        column = room.layout.column[share.host]
        whole_gpus = sum(use.exclusive for use in share.gpus)
        rows: list[tuple[str, int, float, int]] = [
            ("cpus", CPUS, share.cpus, 1),
            ("mem", MEM, share.mem_mb + share.assured_mb, 1),
            ("gpus", IDLE_CARDS, whole_gpus, 1),
        ]
        for name, row, asked, scale in (*rows, *((n, room.layout.row[n], a, UNIT) for n, a in share.amounts.items())):
            total, free = empty.free.item(row, column), room.free.item(row, column)
            if asked:
                checks.append(Check("host", share.host, name, asked, (total - free) / scale, total / scale))
        for use in share.gpus:
            if not use.exclusive:
                percent, mem, _ = room.cards[:, room.layout.slot[column][use.index], column].tolist()
                size = world.ledger.fleet.gpus[column][room.layout.slot[column][use.index]].mem_mb
                checks.append(Check("host", share.host, f"gpu{use.index}.percent", use.percent, 100 - percent, 100))
                checks.append(Check("host", share.host, f"gpu{use.index}.mem", use.mem_mb, size - mem, size))
    return tuple(checks)
