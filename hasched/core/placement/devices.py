"""Which GPUs and cores a job gets on a host that has room for it."""

import itertools
import math
from collections.abc import Iterable

from hasched.core.interfaces import Card, CardChoice, PluginFailed
from hasched.core.placement.search import Search, usable_gpus
from hasched.core.policies import link
from hasched.core.room import CARD_MEM, PERCENT
from hasched.core.shapes.shape import GpuNeed, Part, at
from hasched.model.jobs import GpuUse
from hasched.model.levels import CORES_FOR_ALL_CPUS

MAX_SETS = 128
"""Up to this many sets of GPUs are all compared. Beyond it, only the promising ones."""
_MAX_REMEMBERED = 20_000


def choose_gpus(part: Part, search: Search, column: int, tasks: int) -> tuple[CardChoice, tuple[Card, ...]]:
    room = search.room
    layers = room.cards[:, :, column].tolist()
    offered = list(map(Card, search.catalog.fleet.gpus[column], layers[PERCENT], layers[CARD_MEM]))
    choice = CardChoice(part.ask(tasks), offered, room.free.item(0, column), search.mix, search.salt)
    if (gpus := part.gpus) is None:
        return choice, ()
    usable = usable_gpus(part, gpus, room, slice(column, column + 1))[:, 0].tolist()
    sets = _sets(choice, list(itertools.compress(offered, usable)))
    return choice, _best(gpus, search, choice, sets)


def _best(gpus: GpuNeed, search: Search, choice: CardChoice, sets: list[tuple[Card, ...]]) -> tuple[Card, ...]:
    for name, key in gpus.keys:
        if len(sets) == 1:
            break
        try:
            scores = [float(key.cards(choice, each) or 0) for each in sets]
        except Exception as error:
            search.catalog.problems.add(PluginFailed("policy key", name, error))
            continue
        lowest = min(scores)
        sets = [each for each, score in zip(sets, scores, strict=True) if score == lowest] or sets
    return sets[0]


def _sets(choice: CardChoice, usable: list[Card]) -> list[tuple[Card, ...]]:
    """Candidate sets, lowest indexes first."""
    count = choice.ask.cards
    if count == 1 or math.comb(len(usable), count) <= MAX_SETS:
        return list(itertools.combinations(usable, count))
    orders: list[Iterable[Card]] = []
    for sign in (1, -1):
        by_use = sorted(usable, key=lambda device: (sign * device.free_percent, sign * device.free_mem_mb))
        per_node = {device.gpu.numa: sum(other.gpu.numa == device.gpu.numa for other in usable) for device in usable}
        orders.append(by_use)
        for node in per_node:
            orders.append(sorted(by_use, key=lambda c: (c.gpu.numa != node, -per_node[c.gpu.numa], c.gpu.numa)))
    for seed in usable:
        orders.append(sorted(usable, key=lambda device: (device != seed, -link(choice, seed, device))))
    sets = {tuple(sorted(itertools.islice(order, count), key=lambda device: device.gpu.index)) for order in orders}
    return sorted(sets, key=lambda each: [device.gpu.index for device in each])


def gpu_uses(part: Part, gpus: GpuNeed, search: Search, column: int, tasks: int) -> tuple[GpuUse, ...]:
    catalog, key = search.catalog, None
    if not part.needs.exclusion_group and all(each.steady for _, each in gpus.keys):
        kind, state = catalog.fleet.kinds()[0].item(column), search.room.cards[:, :, column].tobytes()
        key = kind, state, part.ask(tasks), gpus.keys, gpus.whole, gpus.exclusive, part.needs.gpu_models
        if (known := catalog.chosen_gpus.get(key)) is not None:
            return known  # type: ignore[no-any-return]
    uses = tuple(
        GpuUse(device.gpu.index, gpus.percent, device.gpu.mem_mb if gpus.whole else gpus.mem_mb, gpus.exclusive)
        for device in choose_gpus(part, search, column, tasks)[1]
    )
    if key and catalog.caching:
        if len(catalog.chosen_gpus) >= _MAX_REMEMBERED:
            catalog.chosen_gpus.clear()
        catalog.chosen_gpus[key] = uses
    return uses


def choose_cores(part: Part, search: Search, column: int, tasks: int, gpu_nodes: set[int]) -> tuple[int, ...]:
    """Each task on one NUMA node where it can be: under the job's GPUs first, then where the rest of the job fits."""
    facts, room = search.catalog.fleet.workers[column].facts, search.room
    each = 0 if part.cores is None else int(at(part.cores, column))
    wanted, bound = each * tasks, room.cores.get(column, 0) | room.wanted_cores.get(column, 0)
    if each and facts.level >= CORES_FOR_ALL_CPUS:
        if part.needs.exclusive:
            each, wanted = facts.cpus // tasks, facts.cpus
        if facts.cpus - bound.bit_count() < wanted:
            # Room that is set aside is a number of CPUs, and its job will be given whichever cores are free then.
            bound = room.cores.get(column, 0)
    listed = {core for node in facts.numa for core in node}
    nodes = [*facts.numa, [core for core in range(facts.cpus) if core not in listed]]
    free = [[core for core in node if not bound >> core & 1] for node in nodes]
    chosen: list[int] = []
    used: set[int] = set()
    while len(chosen) < wanted and any(free):
        rest = wanted - len(chosen)
        for_task = min(each - len(chosen) % each, rest)
        ranks = [
            (
                len(cores) < for_task,
                node not in gpu_nodes,
                node not in used,
                len(cores) < rest,
                abs(len(cores) - rest),
                node,
            )
            for node, cores in enumerate(free)
            if cores
        ]
        node = min(ranks)[-1]
        used.add(node)
        chosen += free[node][:for_task]
        del free[node][:for_task]
    return tuple(chosen)
