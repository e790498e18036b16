"""The built-in keys of `host_policy` and `gpu_policy` chains. Each scores hosts, sets of GPUs, or both; lower wins."""

import itertools
from collections.abc import Callable

import numpy as np

from hasched.core.interfaces import Ask, Card, CardChoice, HostChoice, Mix, PolicyKey
from hasched.core.room import CPUS, IDLE_CARDS, MEM, PERCENT, Floats

MAX_INSPECTED = 128
"""A key that must work out the GPUs and cores on each host does so for this many candidates."""
MAX_CLASSES = 48
"""The commonest kinds of request that `fragmentation` keeps room for."""


def words(chain: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(word for word in "".join(chain.lower().split()).split(",") if word))


def _host_vacancy(choice: HostChoice) -> Floats:
    """The share left after placement, summed over CPUs and, where the job asks for them, memory and GPUs."""
    ask, index, free, totals = choice.ask, choice.index, choice.room.free, choice.totals
    # Arithmetic over whole rows and one gather beat a gather for each row.
    left: Floats = (free[CPUS] - ask.cpus) / totals[CPUS]
    if ask.mem_mb:
        left += (free[MEM] - ask.mem_mb) / totals[MEM]
    left = left.take(index)
    if ask.cards:
        percent = choice.room.cards[PERCENT].take(index, axis=1).clip(0).sum(axis=0)
        left += (percent - ask.cards * ask.percent) / (100 * totals[IDLE_CARDS].take(index))
    return left


def _vacancy_scorer(choice: HostChoice, sign: int) -> Callable[[int], float]:
    """`_host_vacancy` for one host, with the same operations in the same order."""
    ask, gpus = choice.ask, choice.room.cards[PERCENT]
    cpus, mem, all_cpus, all_mem = (rows[row].data for rows in (choice.room.free, choice.totals) for row in (CPUS, MEM))
    asked_cpus, asked_mem, asked_percent = ask.cpus, ask.mem_mb, ask.cards * ask.percent

    def score(column: int) -> float:
        left: float = (cpus[column] - asked_cpus) / all_cpus[column]
        if asked_mem:
            left += (mem[column] - asked_mem) / all_mem[column]
        if ask.cards:
            percent = sum(each for each in gpus[:, column].tolist() if each > 0)
            left += (percent - asked_percent) / (100 * choice.totals.item(IDLE_CARDS, column))
        return sign * left

    return score


def _gpu_vacancy(ask: Ask, chosen: tuple[Card, ...]) -> float:
    if ask.percent == 100:
        return 0.0
    compute = sum(device.free_percent - ask.percent for device in chosen) / 100
    memory = sum((device.free_mem_mb - ask.card_mem_mb) / device.gpu.mem_mb for device in chosen if device.gpu.mem_mb)
    return round(compute + memory, 9)


def _each_host(choice: HostChoice, score: Callable[[int], float]) -> Floats:
    scores = np.full(len(choice.index), np.inf)
    inspected = choice.index[:MAX_INSPECTED].tolist()
    scores[: len(inspected)] = [score(column) for column in inspected]
    return scores


class Binpack(PolicyKey):
    """The highest utilisation after placement."""

    def hosts(self, choice: HostChoice) -> Floats:
        return _host_vacancy(choice)

    def scorer(self, choice: HostChoice) -> Callable[[int], float]:
        return _vacancy_scorer(choice, 1)

    def cards(self, choice: CardChoice, chosen: tuple[Card, ...]) -> float:
        return _gpu_vacancy(choice.ask, chosen)


class Spread(PolicyKey):
    """The lowest utilisation after placement."""

    def hosts(self, choice: HostChoice) -> Floats:
        return -_host_vacancy(choice)

    def scorer(self, choice: HostChoice) -> Callable[[int], float]:
        return _vacancy_scorer(choice, -1)

    def cards(self, choice: CardChoice, chosen: tuple[Card, ...]) -> float:
        return -_gpu_vacancy(choice.ask, chosen)


class Numa(PolicyKey):
    """The fewest NUMA nodes under the job's GPUs and cores."""

    def hosts(self, choice: HostChoice) -> Floats | None:
        def nodes(column: int) -> float:
            _, gpus, cores = choice.devices(column)
            numa = choice.workers[column].facts.numa or (cores,)
            under_cores = {node for node, members in enumerate(numa) if not set(cores).isdisjoint(members)}
            return len(under_cores | {device.gpu.numa for device in gpus})

        return _each_host(choice, nodes) if choice.ask.cards + choice.ask.cores > 1 else None

    def cards(self, choice: CardChoice, chosen: tuple[Card, ...]) -> float:
        return len({device.gpu.numa for device in chosen})


def link(choice: CardChoice, one: Card, other: Card) -> int:
    position = choice.cards.index(other)
    return one.gpu.links[position] if position < len(one.gpu.links) else 0


class TopologyAware(PolicyKey):
    """For several GPUs, the best-linked set. For one, the worst-linked GPU, which leaves the good links whole."""

    def hosts(self, choice: HostChoice) -> Floats | None:
        if not choice.ask.cards:
            return None
        return _each_host(choice, lambda column: self.cards(*choice.devices(column)[:2]))

    def cards(self, choice: CardChoice, chosen: tuple[Card, ...]) -> float:
        if len(chosen) == 1:
            return sum(link(choice, chosen[0], other) for other in choice.cards if other != chosen[0])
        return -sum(link(choice, one, other) for one, other in itertools.combinations(chosen, 2))


class Mutex(PolicyKey):
    """Only GPUs that no other job uses, kept so for the job's life."""

    exclusive = True


class Random(PolicyKey):
    """An even choice that follows from the seed, the job and the candidate."""

    steady = False

    def hosts(self, choice: HostChoice) -> Floats:
        return _scramble(choice.salt, choice.index.astype(np.uint64))

    def cards(self, choice: CardChoice, chosen: tuple[Card, ...]) -> float:
        return float(
            _scramble(~choice.salt, np.array([device.gpu.index for device in chosen], dtype=np.uint64)).sum() % 1
        )


def _scramble(salt: int, numbers: "np.ndarray[tuple[int, ...], np.dtype[np.uint64]]") -> Floats:
    mixed = numbers + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
    for _ in range(3):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(11)) / 2.0**53


class Fragmentation(PolicyKey):
    """The placement that strands the least GPU capacity for the kinds of job that the cluster runs.

    After Weng et al., "Beware of Fragmentation", USENIX ATC 2023. A kind of request can use the free part of a GPU
    only if that part is large enough and the host has the CPUs and GPUs for it. The score is how much of that usable
    capacity a placement destroys, averaged over the running jobs' kinds. Unlike in the paper, capacity counts double
    as far as the host's CPUs could keep it all busy, so a host is steered away from well before its CPUs run out.
    """

    steady = False

    def hosts(self, choice: HostChoice) -> Floats | None:
        if not choice.room.cards.size:
            return None
        gpus = np.maximum(choice.room.cards[PERCENT].take(choice.index, axis=1), 0)
        states = np.vstack([choice.room.free[CPUS].take(choice.index), np.sort(gpus, axis=0)]).T.copy()
        # Most hosts are in the same state as many others, so each state is scored once.
        rows = states.view(np.dtype((np.void, states.shape[1] * states.itemsize))).ravel()
        _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
        return _least_loss(states[first, 0], states[first, 1:], choice.ask, choice.mix).take(inverse)

    def cards(self, choice: CardChoice, chosen: tuple[Card, ...]) -> float | None:
        if choice.ask.percent == 100:
            return None
        left = [max(device.free_percent - choice.ask.percent * (device in chosen), 0) for device in choice.cards]
        cpus = np.array([choice.free_cpus - choice.ask.cpus])
        return -float(_usable(cpus, np.array([left]), _classes(choice.ask, choice.mix))[0])


def _classes(ask: Ask, mix: Mix) -> Floats:
    """Columns of CPUs, GPUs, percent and weight."""
    common = sorted(mix.items(), key=lambda item: (-item[1], item[0]))[:MAX_CLASSES]
    common = common or [((ask.cpus, max(ask.cards, 1), ask.percent), 1)]
    return np.array([(*kind, count) for kind, count in common], dtype=np.float64).T


def _usable(cpus: Floats, gpus: Floats, classes: Floats) -> Floats:
    """For each host (a row of `gpus`), the percent of a GPU that each class could use, summed by weight."""
    class_cpus, class_gpus, class_percent, weight = classes
    large_enough = gpus[:, :, None] >= class_percent
    able = (cpus[:, None] >= class_cpus) & (large_enough.sum(axis=1) >= class_gpus)
    usable = (gpus[:, :, None] * large_enough).sum(axis=1) * able
    fed = np.minimum(usable, np.floor(cpus[:, None] * (class_gpus * class_percent) / class_cpus))
    return np.asarray(((usable + fed) * weight).sum(axis=1))


def _least_loss(cpus: Floats, gpus: Floats, ask: Ask, mix: Mix) -> Floats:
    """`gpus` is sorted along each row, so the GPUs taken are a run that starts at some slot."""
    classes = _classes(ask, mix)
    before, best = _usable(cpus, gpus, classes), np.full(len(cpus), -np.inf)
    if not ask.cards:
        return before - _usable(cpus - ask.cpus, gpus, classes)
    for slot in range(gpus.shape[1] - ask.cards + 1):
        new = gpus[:, slot] != gpus[:, slot - 1] if slot else True
        rows = np.flatnonzero((gpus[:, slot] >= ask.percent) & new)
        after = gpus[rows]
        after[:, slot : slot + ask.cards] -= ask.percent
        best[rows] = np.maximum(best[rows], _usable(cpus[rows] - ask.cpus, after, classes))
    return np.asarray(before - best)
