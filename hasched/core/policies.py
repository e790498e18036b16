"""The built-in keys of `host_policy` and `gpu_policy` chains. Each scores hosts, sets of GPUs, or both; lower wins."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from hasched.core.interfaces import Ask, Card, CardChoice, HostChoice, Mix, PolicyKey
from hasched.core.room import CARD_MEM, CPUS, IDLE_CARDS, MEM, PERCENT, Floats

MAX_INSPECTED = 128
"""A key that must work out the GPUs and cores on each host does so for this many candidates."""
MAX_CLASSES = 48
"""The commonest kinds of request that `fragmentation` keeps room for."""
SHORTAGE, IN_THE_WAY, NEW_GPU, IDLE_HOST = 256, 64, 32, 4
"""What `balance` adds to a host's `binpack` score, which is at most 3: for a GPU left with no CPU or no memory, for a
job without GPUs that leaves any short, for a share on an unused GPU, and for each GPU left over on an idle host."""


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

    def scorer(self, choice: HostChoice) -> Callable[[int], float] | None:
        return _vacancy_scorer(choice, 1)

    def cards(self, choice: CardChoice, chosen: tuple[Card, ...]) -> float:
        return _gpu_vacancy(choice.ask, chosen)


class Balance(Binpack):
    """`binpack`, where that leaves GPUs usable. On hosts without GPUs the two are the same.

    GPUs are lost in three ways, and each adds to the score. A host runs out of CPUs or memory before its GPUs are
    taken; so a job goes where it leaves the free GPUs least short of what the cluster's median GPU has. Shares leave
    parts of GPUs that nothing fits; so a share goes where it leaves the least. Small jobs start on every host, and a
    job of many GPUs finds none whole; so idle hosts come last.

    A shortage only ever repels, and repels a job without GPUs from all hosts alike. So jobs that take less than a
    GPU's part of a host, and jobs without GPUs among equal hosts, are packed as tightly as by `binpack`.

    The score reads nothing but the host, so only the hosts that changed are scored again.
    """

    def hosts(self, choice: HostChoice) -> Floats:
        scores, ask, room = _host_vacancy(choice), choice.ask, choice.room
        if not room.cards.size:
            return scores
        with_gpus = choice.empty.free[IDLE_CARDS].take(choice.index).nonzero()[0]
        columns = choice.index.take(with_gpus)
        percents = room.cards[PERCENT].take(columns, axis=1)
        cpus, mem, _ = room.free[: IDLE_CARDS + 1].take(columns, axis=1)
        all_cpus, _, all_gpus = choice.totals.take(columns, axis=1)
        free_percent = np.maximum(percents, 0).sum(axis=0)
        loss = _gpu_loss(choice, free_percent, cpus, mem, all_gpus * (cpus == all_cpus), np.maximum)
        if ask.cards and ask.percent < 100:
            large_enough = (percents >= ask.percent) & (room.cards[CARD_MEM].take(columns, axis=1) >= ask.card_mem_mb)
            tightest = np.where(large_enough, percents, 100).min(axis=0)
            loss += NEW_GPU * np.where(tightest < 100, (tightest - ask.percent) / 100, 1)
        scores[with_gpus] += loss
        return scores

    def scorer(self, choice: HostChoice) -> Callable[[int], float] | None:
        vacancy, percents = _vacancy_scorer(choice, 1), choice.room.cards[PERCENT]
        if not percents.size:
            return vacancy
        if choice.ask.percent < 100:
            return None
        cpus, mem = choice.room.free[CPUS].data, choice.room.free[MEM].data
        all_cpus, all_gpus = choice.totals[CPUS].data, choice.empty.free[IDLE_CARDS].data

        def score(column: int) -> float:
            if not all_gpus[column]:
                return vacancy(column)
            free_percent = sum([each for each in percents[:, column].tolist() if each > 0])
            on_idle_host = all_gpus[column] * (cpus[column] == all_cpus[column])
            return vacancy(column) + float(
                _gpu_loss(choice, free_percent, cpus[column], mem[column], on_idle_host, max)
            )

        return score


def _gpu_loss(
    choice: HostChoice, percent: Any, cpus: Any, mem: Any, on_idle_host: Any, larger: Callable[[Any, Any], Any]
) -> Any:
    """From what is free, as arrays or as one host's numbers. Both take the same operations, so they agree exactly."""
    ask, (gpu_cpus, gpu_mem) = choice.ask, choice.per_gpu
    taken = ask.cards * ask.percent

    def short(gpus: Any, cpus: Any, mem: Any) -> Any:
        """How many of the free GPUs lack their CPUs or, for a job that names some, their memory."""
        lacking = larger(gpus - cpus / gpu_cpus, 0)
        return larger(lacking, gpus - mem / gpu_mem) if ask.mem_mb else lacking

    gpus, then_gpus = percent / 100, (percent - taken) / 100
    then = short(then_gpus, cpus - ask.cpus, mem - ask.mem_mb)
    if not ask.cards:
        return IN_THE_WAY * (then > 0) + IDLE_HOST * on_idle_host
    now = short(gpus, cpus, mem)
    shortage = larger(then * then / larger(then_gpus, 0.01) - now * now / larger(gpus, 0.01), 0)
    return SHORTAGE * shortage + IDLE_HOST * larger(on_idle_host - taken // 100, 0)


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
