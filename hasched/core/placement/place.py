"""Finds an allocation for a shape in a room. It changes nothing: the caller charges what it gets.

The usual job fits one host, and takes a path of a few array comparisons. Any other goes through `slots`, the number of
tasks that each host can take, and is then dealt out to the fewest hosts that its span allows.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import msgspec
import numpy as np

from hasched.core.placement.devices import choose_cores, gpu_uses
from hasched.core.placement.ranking import best, ordered, value_codes
from hasched.core.placement.scoreboard import best_host, hosts_for_all
from hasched.core.placement.search import Budget, Search, budgets_of, price, slots
from hasched.core.room import CPUS, UNIT, Floats, Mask
from hasched.core.shapes.shape import Part, Shape, ShapeOption, at
from hasched.model.jobs import Allocation, GpuUse, Needs, Share

MAX_SAME_VALUES = 256
"""How many values of a `same[]` clause are tried, among those whose hosts have room for the tasks."""

Deal = list[tuple[int, int]]
"""Each host's column, with its tasks."""
T = TypeVar("T")
_NO_NEEDS = Needs()


def place(shape: Shape, search: Search) -> tuple[Allocation, ShapeOption] | None:
    for option in shape.options:
        worth_trying = option.delay <= search.waited and option.floor["cpus"] <= search.room.cpus
        if worth_trying and (allocation := place_option(option, search)):
            return allocation, option
    return None


def fits(shape: Shape, search: Search) -> bool:
    """`place`, without choosing among the hosts where that makes no difference."""
    if len(shape.options) == 1 and not search.budgets and not search.ever:
        option = shape.options[0]
        part = option.parts[0]
        if part.quick and option.fixed and len(option.parts) == 1 and not (option.shared or option.delay):
            column = best_host(part, search)
            if len(hosts_for_all(part, search)) if column is None else column >= 0:
                return True
            if part.span.one_host:
                return False
    return place(shape, search) is not None


def place_option(option: ShapeOption, search: Search) -> Allocation | None:
    if len(option.parts) > 1:
        return _place_compound(option, search)
    part = option.parts[0]
    budgets: list[Budget] = []
    if search.budgets or (option.shared and not option.fixed):
        budgets = budgets_of(option, search)
    elif option.shared and any(option.floor[name] > search.room.shared[name] for name in option.shared):
        return None
    if not (deal := _deal(part, search, budgets)):
        return None
    return Allocation(_shares(part, search, deal), _shared(option, [(part, deal)]) if option.shared else {})


def _shared(option: ShapeOption, deals: list[tuple[Part, Deal]]) -> dict[str, float]:
    totals = {name: option.once[name] for name in option.shared}
    for part, deal in deals:
        for name, cost in part.shared.items():
            totals[name] += sum(cost.on(*each) for each in deal)
    return {name: total / UNIT for name, total in totals.items()}


def _shares(part: Part, search: Search, deal: Deal) -> tuple[Share, ...]:
    fleet = search.catalog.fleet
    if part.whole and deal[0][1] == part.span.most:
        return (Share(fleet.names[deal[0][0]], *part.whole),)
    shares: list[Share] = []
    for column, tasks in deal:
        cpus = fleet.workers[column].facts.cpus if part.needs.exclusive else part.cpus * tasks
        gpus = gpu_uses(part, part.gpus, search, column, tasks) if part.gpus else ()
        if part.all_gpus:
            whole = {gpu.index: GpuUse(gpu.index, 100, gpu.mem_mb, True) for gpu in fleet.gpus[column]}
            gpus = tuple(whole[index] for index in dict.fromkeys([*(use.index for use in gpus), *whole]))
        cores: tuple[int, ...] = ()
        if part.cores is not None:
            taken = {use.index for use in gpus}
            nodes = {gpu.numa for gpu in fleet.gpus[column] if gpu.index in taken}
            cores = choose_cores(part, search, column, tasks, nodes)
        here = column, tasks, not shares
        mem, amounts, assured = part.mem_on(*here), part.amounts_on(*here), part.assured_on(*here)
        shares.append(Share(fleet.names[column], tasks, cpus, mem, gpus, cores, amounts, assured))
    return tuple(shares)


def _deal(part: Part, search: Search, budgets: list[Budget]) -> Deal | None:
    span = part.span
    most = span.least if search.least else span.most
    if part.quick and not budgets and most == span.most and not search.ever:
        column = best_host(part, search)
        if column is None:
            index = hosts_for_all(part, search)
            column = best(part, search, index, most) if len(index) else -1
        if column >= 0:
            return [(column, most)]
        if span.one_host and span.least == most:
            return None
    room_for = slots(part, search, budgets)
    deal = _deal_alike(part, search, budgets, room_for, most)
    if deal is None and budgets and most > span.least:
        # Pools are shared out greedily, which can fail for many tasks where it would not for few.
        return _deal_alike(part, search, budgets, room_for, span.least)
    return deal


def _deal_alike(part: Part, search: Search, budgets: list[Budget], room_for: Floats, most: int) -> Deal | None:
    if not part.same:
        return _deal_within(part, search, budgets, room_for, most)
    masks = _same_value(part.same, part, search, room_for, part.span.least)
    deals = (_deal_within(part, search, budgets, room_for * mask, most) for mask in masks)
    return _largest(deals, lambda deal: sum(tasks for _, tasks in deal), most)


def _largest(attempts: Iterable[T | None], size: Callable[[T], int], enough: int) -> T | None:
    """The first that reaches `enough`, else the largest."""
    largest: T | None = None
    for attempt in attempts:
        if attempt and (largest is None or size(attempt) > size(largest)):
            largest = attempt
            if size(attempt) >= enough:
                break
    return largest


def _same_value(names: tuple[str, ...], part: Part, search: Search, room_for: Floats, least: int) -> Iterator[Mask]:
    """The hosts of each value that has room for `least` tasks, in the order of its best host."""
    values = np.array([value_codes(name, search.catalog.fleet, search.room) for name in names])
    defined = ~np.isnan(values).any(axis=0)
    codes = np.unique(np.nan_to_num(values), axis=1, return_inverse=True)[1].reshape(-1)
    totals = np.bincount(codes, room_for * defined)
    index = np.flatnonzero(defined & (room_for > 0) & (totals.take(codes) >= least))
    if len(index):
        ranked = codes.take(ordered(part, search, index, 1, len(index))).tolist()
        for code in list(dict.fromkeys(ranked))[:MAX_SAME_VALUES]:
            yield defined & (codes == code)


def _deal_within(part: Part, search: Search, budgets: list[Budget], room_for: Floats, most: int) -> Deal | None:
    """Each host alone keeps within the pools already. Where several together do not, fewer are offered."""
    pools = [budget for budget in budgets if not isinstance(budget.left, np.ndarray)]
    for pool in pools:
        each = price(part, pool).per_task
        if pool.hosts is None and not isinstance(each, np.ndarray) and each:
            most = min(most, int(pool.left // each))
    for _ in range(len(pools) + 1):
        if (deal := _deal_out(part, search, room_for.copy(), most)) is None:
            return None
        if (
            over := next((pool for pool in pools if _spent(part, pool, deal) > max(at(pool.left, 0), 0)), None)
        ) is None:
            return deal
        room_for = _trimmed(part, over, room_for)
    return None


def _spent(part: Part, pool: Budget, deal: Deal) -> float:
    cost, hosts = price(part, pool), pool.hosts
    on_host = pool.resource in part.costs
    covered = (each for each in deal if hosts is None or hosts[each[0]])
    return sum(cost.on(*each, on_host and each is deal[0]) for each in covered)


def _trimmed(part: Part, pool: Budget, room_for: Floats) -> Floats:
    """Of the hosts that draw on the pool, only the roomiest that it can pay for together."""
    cost, left, trimmed = price(part, pool), at(pool.left, 0), room_for.copy()
    drawing = np.flatnonzero(room_for if pool.hosts is None else room_for * pool.hosts)
    trimmed[drawing] = 0
    for column in sorted(drawing.tolist(), key=lambda column: (column not in part.anchors, -room_for[column])):
        each = at(cost.per_task, column)
        tasks = int(min(room_for[column], left // each if each else np.inf))
        if tasks > 0 and cost.on(column, tasks) <= left:
            trimmed[column] = tasks
            left -= cost.on(column, tasks)
    return trimmed


def _deal_out(part: Part, search: Search, room_for: Floats, most: int) -> Deal | None:
    """Uses up `room_for`."""
    span = part.span
    room = min(span.most, room_for.sum())
    if min(most, room) < span.least or (anchors := _anchors(part, search, room_for)) is None or len(anchors) > room:
        return None
    # Each host that must be used takes a task, even where the least would do.
    tasks = int(min(max(most, len(anchors)), room))
    dealt = _evenly if span.hosts else _on_fewest
    deal = dealt(part, search, room_for, tasks, anchors)
    if span.most_hosts:
        deal = deal[: span.most_hosts] if len(anchors) <= span.most_hosts else []
    if not (part.first_host or part.order or anchors):
        # As in Slurm, the hosts are listed by name, and not by how the policy happened to rank them.
        deal.sort(key=lambda each: (-each[1], each[0]))
    return deal if sum(count for _, count in deal) >= span.least else None


def _anchors(part: Part, search: Search, room_for: Floats) -> list[int] | None:
    """The hosts that must be used, led by one that can bear what the first host is charged."""
    anchors = list(part.anchors)
    if not all(room_for[column] for column in anchors):
        return None
    if not part.first_host:
        return anchors
    able = room_for.copy()
    for cost in part.first_host:
        if not (search.ever and cost.row in search.catalog.fleet.measured_rows):
            able *= search.room.free[cost.row] >= cost.per_job
    if not able.any():
        return None
    first = next((column for column in anchors if able[column]), None)
    if first is None:
        first = best(part, search, np.flatnonzero(able == able.max()), int(able.max()))
    return [first, *(column for column in anchors if column != first)]


def _on_fewest(part: Part, search: Search, room_for: Floats, tasks: int, anchors: list[int]) -> Deal:
    """The roomiest hosts first. The policy chooses among equals, and among all that can take the remainder."""
    deal: Deal = []
    for later, column in enumerate(anchors, 1 - len(anchors)):
        deal.append((column, int(min(room_for[column], tasks + later))))
        tasks -= deal[-1][1]
        room_for[column] = 0
    while tasks and (each := int(min(room_for.max(), tasks))):
        index = (room_for >= each).nonzero()[0]
        remainder = each < part.span.tile
        chosen = ordered(part, search, index, each, 1 if remainder else min(tasks // each, len(index)))
        deal += [(column, each) for column in chosen]
        tasks -= each * len(chosen)
        room_for[chosen] = 0
        if remainder:
            break
    return deal


def _evenly(part: Part, search: Search, room_for: Floats, tasks: int, anchors: list[int]) -> Deal:
    """Exactly the span's number of hosts, with counts as close to each other as their room allows."""
    wanted = part.span.hosts
    if len(anchors) > wanted or np.count_nonzero(room_for) < wanted:
        return []
    even = np.minimum(room_for, -(-tasks // wanted))
    hosts = _roomiest(part, search, even, wanted, anchors)
    if room_for.take(hosts).sum() < tasks:
        hosts = _roomiest(part, search, room_for.copy(), wanted, anchors)
    counts = {}
    for done, column in enumerate(sorted(sorted(hosts), key=room_for.item)):
        counts[column] = int(min(room_for[column], -(-tasks // (wanted - done))))
        tasks -= counts[column]
    return [(column, counts[column]) for column in hosts]


def _roomiest(part: Part, search: Search, room_for: Floats, wanted: int, anchors: list[int]) -> list[int]:
    hosts = list(anchors)
    while len(hosts) < wanted:
        room_for[hosts] = 0
        each = room_for.max()
        index = (room_for == each).nonzero()[0]
        hosts += ordered(part, search, index, int(each), min(wanted - len(hosts), len(index)))
    return hosts


def _place_compound(option: ShapeOption, search: Search) -> Allocation | None:
    """A `same[]` that every part has holds across the parts."""
    first = option.parts[0]
    common = tuple(name for name in first.same if all(name in part.same for part in option.parts))
    if not common:
        return _place_parts(option, search)
    rooms = [slots(part, search, []) for part in option.parts]
    masks = (
        mask
        for mask in _same_value(common, first, search, rooms[0], first.span.least)
        # Each try costs as much as all the parts, so none is made that plain sums rule out.
        if np.maximum(search.room.free[CPUS], 0) @ mask >= option.floor["cpus"]
        and all(room_for @ mask >= part.span.least for part, room_for in zip(option.parts, rooms, strict=True))
    )
    attempts = (_place_parts(option, replace(search, allowed=search.allowed & mask)) for mask in masks)
    return next(filter(None, attempts), None)


def _place_parts(option: ShapeOption, search: Search) -> Allocation | None:
    """The part with the fewest hosts to choose from goes first, so that an easy part does not take what it needs."""
    budgets = budgets_of(option, search)
    room = search.room.copy(search.room.live)
    search = replace(search, room=room)
    choices = [np.count_nonzero(slots(part, search, budgets) >= part.span.least_on_host) for part in option.parts]
    shares: dict[int, tuple[Share, ...]] = {}
    deals = []
    for number in sorted(range(len(choices)), key=choices.__getitem__):
        part = option.parts[number]
        if not (deal := _deal(part, search, budgets)):
            return None
        shares[number] = _shares(part, search, deal)
        deals.append((part, deal))
        # A job does not exclude itself, but it does take each GPU only once.
        room.charge(tuple(map(_with_gpus_closed, shares[number])), {}, _NO_NEEDS, 1)
        for budget in budgets:
            _spend(part, budget, deal)
    merged = _merged(share for number in sorted(shares) for share in shares[number])
    if len(merged) > option.most_hosts or any(share.mem_mb > option.most_mem_on_host for share in merged):
        return None
    return Allocation(merged, _shared(option, deals))


def _with_gpus_closed(share: Share) -> Share:
    return msgspec.structs.replace(
        share, gpus=tuple(msgspec.structs.replace(use, exclusive=True) for use in share.gpus)
    )


def _spend(part: Part, budget: Budget, deal: Deal) -> None:
    if not isinstance(budget.left, np.ndarray):
        budget.left -= _spent(part, budget, deal)
        return
    for column, tasks in deal:
        budget.left[column] -= price(part, budget).on(column, tasks)


def _merged(shares: Iterable[Share]) -> tuple[Share, ...]:
    by_host: dict[str, Share] = {}
    for share in shares:
        if one := by_host.get(share.host):
            names = one.amounts | share.amounts
            amounts = {name: round(one.amounts.get(name, 0) + share.amounts.get(name, 0), 6) for name in names}
            mem, assured = one.mem_mb + share.mem_mb, one.assured_mb + share.assured_mb
            # The host has one limit for the job, which must leave room for a part that names no memory.
            mem, assured = (mem + assured, 0) if mem else (0, assured)
            sums = one.tasks + share.tasks, one.cpus + share.cpus, mem
            share = Share(share.host, *sums, one.gpus + share.gpus, one.cores + share.cores, amounts, assured)
        by_host[share.host] = share
    return tuple(by_host.values())
