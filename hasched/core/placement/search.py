"""One question put to placement, and the checks that answer it host by host.

`checks` is the one list of what can turn a host away. Placement takes the least of its answers, and the reasons that
users read count who failed which, so the two cannot disagree.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hasched.core.interfaces import Mix
from hasched.core.room import CARD_MEM, IDLE_CARDS, PERCENT, VACANCY, Floats, Mask, Room
from hasched.core.shapes.catalog import Catalog
from hasched.core.shapes.shape import Amount, Cost, GpuNeed, Part, ShapeOption

UNAVAILABLE = "unavailable"
_NOTHING = Cost()


@dataclass(slots=True)
class Budget:
    """What is left of a shared resource, or under a limit whose outcome depends on where the job goes."""

    label: str
    resource: str
    left: Amount
    """One pool, or one for each host."""
    hosts: Mask | None = None


@dataclass(slots=True)
class Search:
    catalog: Catalog
    room: Room
    allowed: Mask
    mix: Mix
    budgets: tuple[Budget, ...] = ()
    salt: int = 0
    waited: float = np.inf
    least: bool = False
    """Take the least number of tasks, as a plan for later does."""
    ever: bool = False
    """Assume the best of gauges: the question is whether the job could ever fit."""
    avoid: Floats | None = None
    """Before any policy, prefer the hosts where this is low."""


def budgets_of(option: ShapeOption, search: Search) -> list[Budget]:
    """The budgets that bear on an option, less what it takes once."""
    pools = [Budget(name, name, search.room.shared[name]) for name in option.shared]
    return [
        Budget(each.label, each.resource, each.left - option.once.get(each.resource, 0), each.hosts)
        for each in (*pools, *search.budgets)
        if each.resource in option.floor
    ]


def price(part: Part, budget: Budget) -> Cost:
    return part.price(budget.resource) or _NOTHING


def usable_gpus(part: Part, gpus: GpuNeed, room: Room, columns: slice = slice(None)) -> Mask:
    """[slot, host]"""
    layers = room.cards[:, :, columns]
    usable: Mask = layers[VACANCY] == 0 if gpus.exclusive else layers[PERCENT] >= gpus.percent
    if gpus.mem_mb:
        usable &= layers[CARD_MEM] >= gpus.mem_mb
    if gpus.models is not None:
        usable &= gpus.models[:, columns]
    first = columns.start or 0
    for column, members in room.members.get(part.needs.exclusion_group, {}).items():
        if 0 <= column - first < usable.shape[1]:
            slots = room.layout.slot[column]
            usable[[slots[index] for _, held in members for index in held if index in slots], column - first] = False
    return usable


def _outside_group(part: Part, room: Room) -> Mask:
    outside = np.ones(len(room.layout.column), dtype=bool)
    for column, members in room.members.get(part.needs.exclusion_group, {}).items():
        outside[column] = part.needs.exclusion_scope == "gpu" and all(scope == "gpu" for scope, _ in members)
    return outside


def checks(part: Part, search: Search, budgets: list[Budget]) -> Iterator[tuple[str, Floats | Mask]]:
    """Each check after the part's filters, with the hosts that pass it or the tasks that it lets each host take."""
    room, fleet = search.room, search.catalog.fleet
    if search.allowed is not fleet.everywhere:
        yield UNAVAILABLE, search.allowed
    for condition in part.conditions:
        if condition.best_when_idle or not search.ever:
            yield condition.label, condition.test(room)
    if part.needs.exclusion_group in room.members:
        yield f"exclusion group {part.needs.exclusion_group}", _outside_group(part, room)
    if gpus := part.gpus:
        by_count = gpus.exclusive and gpus.models is None and not gpus.mem_mb
        usable = room.free[IDLE_CARDS] if by_count else usable_gpus(part, gpus, room).sum(axis=0, dtype=np.float64)
        yield "gpus", gpus.count.tasks_within(usable)
    if part.all_gpus:
        yield "gpus", part.all_gpus.tasks_within(room.free[IDLE_CARDS])
    for name, cost in part.costs.items():
        if not (search.ever and name in fleet.measured):
            yield name, cost.tasks_within(room.free[cost.row])
    for budget in budgets:
        tasks = price(part, budget).tasks_within(budget.left)
        yield budget.label, tasks if budget.hosts is None else np.where(budget.hosts, tasks, np.inf)


def slots(part: Part, search: Search, budgets: list[Budget]) -> Floats:
    """How many of the part's tasks each host can take."""
    span = part.span
    tasks: Floats = np.where(
        part.mask, float(min(span.tile or span.most, span.most_on_host or span.most, span.most)), 0.0
    )
    for _, passed in checks(part, search, budgets):
        if passed.dtype == bool:
            tasks *= passed
        else:
            np.minimum(tasks, passed, out=tasks)
    np.maximum(tasks, 0, out=tasks)
    return tasks
