"""Puts candidate hosts in order: by `order[]`, then the policy chain, then name."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from hasched.core.fleet import Fleet
from hasched.core.interfaces import Card, CardChoice, HostChoice, PluginFailed
from hasched.core.placement.devices import choose_cores, choose_gpus
from hasched.core.placement.search import Search
from hasched.core.room import Floats, Indexes, Room
from hasched.core.shapes.shape import Part

_LOADS = ("ut", "r15s", "r1m", "r15m")
"""For these, less is better. For every other index, more."""


def value_codes(name: str, fleet: Fleet, room: Room) -> Floats:
    """A number for each host that orders and compares like its value; NaN where it has none."""
    if (texts := fleet.texts(name)) is None:
        return fleet.numbers(name, room)
    codes = {text: float(code) for code, text in enumerate(sorted(set(texts) - {None}))}
    return np.array([codes.get(text, np.nan) for text in texts])


def _order_scores(name: str, reverse: bool, search: Search, index: Indexes) -> Floats:
    fleet = search.catalog.fleet
    ascending = (name in _LOADS or fleet.texts(name) is not None) != reverse
    values = value_codes(name, fleet, search.room).take(index)
    return np.where(np.isnan(values), np.inf, values if ascending else -values)


def _devices(
    part: Part, search: Search, tasks: int, column: int
) -> tuple[CardChoice, tuple[Card, ...], tuple[int, ...]]:
    choice, gpus = choose_gpus(part, search, column, tasks)
    return choice, gpus, choose_cores(part, search, column, tasks, {device.gpu.numa for device in gpus})


def host_choice(part: Part, search: Search, index: Indexes, tasks: int) -> HostChoice:
    fleet, devices = search.catalog.fleet, partial(_devices, part, search, tasks)
    return HostChoice(
        part.ask(tasks), index, search.room, fleet.totals, fleet.workers, devices, search.mix, search.salt,
        fleet.empty, fleet.per_gpu,
    )  # fmt: skip


def policy_scores(part: Part, search: Search, index: Indexes, tasks: int, position: int) -> Floats | None:
    name, key = part.keys[position]
    choice = host_choice(part, search, index, tasks)
    try:
        scores = key.hosts(choice)
        return None if scores is None else np.asarray(scores, dtype=np.float64).reshape(index.shape)
    except Exception as error:
        search.catalog.problems.add(PluginFailed("policy key", name, error))
        return None


def scores(part: Part, search: Search, index: Indexes, tasks: int) -> Iterator[tuple[str, Floats]]:
    """Each key that has a preference, with its score for each candidate."""
    if search.avoid is not None:
        yield "busy now", search.avoid.take(index)
    for name, reverse in part.order:
        yield f"order[{'-' * reverse}{name}]", _order_scores(name, reverse, search, index)
    for position, (name, _) in enumerate(part.keys):
        if (found := policy_scores(part, search, index, tasks, position)) is not None:
            yield name, found


def best(part: Part, search: Search, index: Indexes, tasks: int) -> int:
    if len(index) == 1:
        return index.item(0)
    if len(part.keys) == 1 and not part.order and search.avoid is None:
        found = policy_scores(part, search, index, tasks, 0)
        return index.item(0 if found is None else found.argmin())
    tied = np.ones(len(index), dtype=bool)
    for _, found in scores(part, search, index, tasks):
        tied &= ~(found > np.min(found, where=tied, initial=np.inf))
        if np.count_nonzero(tied) == 1:
            break
    return index.item(tied.argmax())


def ordered(part: Part, search: Search, index: Indexes, tasks: int, count: int) -> list[int]:
    """The best `count` of the candidates, best first."""
    if count == 1:
        return [best(part, search, index, tasks)]
    keys = [found for _, found in scores(part, search, index, tasks)]
    if keys and len(index) > 8 * count:
        near = np.flatnonzero(~(keys[0] > np.partition(keys[0], count - 1)[count - 1]))
        index, keys = index.take(near), [found.take(near) for found in keys]
    return (index.take(np.lexsort(keys[::-1])) if keys else index)[:count].tolist()  # type: ignore[no-any-return]
