"""Which cores each running attempt is bound to. Cores have the kernel's numbers here.

The scheduler counts CPUs, and names cores only for a job that asks for affinity. It takes the lowest free numbers and
cannot see what is chosen here. So named cores always win: `CoreTable` gives every other attempt the highest cores that
are free, and moves it when they are named later. A suspended attempt has none, since its CPUs are given away meanwhile.

The running attempts never have more CPUs than the worker offers, but for a moment while one job takes over from
another. Then cores are shared, until the next one comes free.
"""

import fcntl
import os
import struct
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
Cores = tuple[int, ...]

CPUS = Path("/sys/devices/system/cpu")
_FLOCK = struct.Struct("hhqqi4x")


@dataclass(slots=True)
class Binding:
    count: int
    cores: Cores = ()
    named: bool = False
    near: frozenset[int] = frozenset()
    """The NUMA nodes of its GPUs."""


class CoreTable(Generic[K]):
    def __init__(self, node_of: Mapping[int, int], busy: Callable[[Iterable[int]], set[int]] = lambda _: set()) -> None:
        """`busy` picks out the cores to which another worker on this host has bound a job."""
        self.node_of = node_of
        self.load: Counter[int] = Counter()
        self._busy = busy
        self._bindings: dict[K, Binding] = {}

    def add(self, key: K, binding: Binding) -> list[K]:
        """Fills in `binding.cores`, keeping those that it has where it can. Returns the others that have moved."""
        self._bindings[key] = binding
        if not binding.named:
            binding.cores = self._choose(binding)
        self.load.update(binding.cores)
        return self._settle()

    def remove(self, key: K) -> list[K]:
        """Returns those that have moved."""
        if binding := self._bindings.pop(key, None):
            self.load.subtract(binding.cores)
        return self._settle()

    def spare(self, binding: Binding) -> dict[int, bool]:
        """The cores that no job is known to have, each with whether it is on a NUMA node that the binding is on."""
        home, busy = {self.node_of.get(core) for core in binding.cores}, self._busy(self.node_of)
        return {core: node in home for core, node in self.node_of.items() if not self.load[core] and core not in busy}

    def rebind(self, binding: Binding, cores: Cores) -> None:
        self.load.subtract(binding.cores)
        self.load.update(cores)
        binding.cores = cores

    def _settle(self) -> list[K]:
        if max(self.load.values(), default=0) < 2:
            return []
        moved = []
        for key, binding in self._bindings.items():
            if not binding.named and any(self.load[core] > 1 for core in binding.cores):
                self.load.subtract(before := binding.cores)
                binding.cores = self._choose(binding)
                self.load.update(binding.cores)
                moved += [key] if binding.cores != before else []
        return moved

    def _choose(self, binding: Binding) -> Cores:
        """Within one node if one has room: its own, else its GPUs', else the fullest. Otherwise from the emptiest."""
        load, node_of, had = self.load, self.node_of, set(binding.cores)
        busy = self._busy(node_of)
        free = Counter(node for core, node in node_of.items() if not load[core] and core not in busy)
        home = {node_of[core] for core in had if core in node_of}

        def rank(core: int) -> tuple[int, ...]:
            node = node_of[core]
            room = (0, free[node]) if free[node] >= binding.count else (1, -free[node])
            return load[core], core not in had, core in busy, node not in home, node not in binding.near, *room, -node

        return tuple(sorted(sorted(sorted(node_of, reverse=True), key=rank)[: binding.count]))


class Marks:
    """Lets the workers of one host keep off each other's cores, with a read lock on one byte of /dev for each core.

    Nobody can want a write lock on a folder, and the kernel drops the locks when a keeper dies. They are only advice: a
    marked core is used when no other is free.
    """

    def __init__(self, folder: str = "/dev") -> None:
        self._folder = os.open(folder, os.O_RDONLY)
        self._shown: set[int] = set()

    def busy(self, cores: Iterable[int]) -> set[int]:
        return {core for core in cores if self._is_marked(core, 1)} if self._is_marked(0, 0) else set()

    def show(self, cores: set[int]) -> None:
        for core in cores ^ self._shown:
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK if core in cores else fcntl.F_UNLCK, core, 1)
        self._shown = cores

    def _is_marked(self, first: int, count: int) -> bool:
        """By another keeper. A count of zero reaches to the last core."""
        return self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, first, count) != fcntl.F_UNLCK

    def _lock(self, command: int, kind: int, first: int, count: int) -> int:
        request = _FLOCK.pack(kind, os.SEEK_SET, first, count, 0)
        try:
            return int(_FLOCK.unpack(fcntl.fcntl(self._folder, command, request))[0])
        except OSError:
            return fcntl.F_UNLCK


def nodes_of(cores: Iterable[int]) -> dict[int, int]:
    """The NUMA node of each core, counted from 0 over the nodes that have any of them."""
    real = {core: min((int(path.name[4:]) for path in CPUS.glob(f"cpu{core}/node[0-9]*")), default=0) for core in cores}
    order = sorted(set(real.values()))
    return {core: order.index(node) for core, node in real.items()}


def slice_of(cores: Cores, place: int, parts: int) -> Cores:
    """One task's part, or all where there are too few to go round."""
    place %= parts
    return cores[place * len(cores) // parts : (place + 1) * len(cores) // parts] if len(cores) >= parts else cores


def least_used(places: int, taken: Iterable[Iterable[int]], count: int) -> list[int]:
    """Places among a job's cores for one more task, off those of the others where there is room."""
    load = Counter(place for each in taken for place in each)
    return sorted(range(places), key=load.__getitem__)[:count]


def translate(allowed: Iterable[int], old: Cores, new: Cores) -> set[int]:
    """Where a thread belongs once its attempt has moved, so that tasks with a part of the cores keep a like part."""
    instead = dict(zip(sorted({*old} - {*new}), sorted({*new} - {*old}), strict=False))
    return {instead.get(core, core) for core in allowed} & {*new} or {*new}
