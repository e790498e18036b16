"""What controllers' and workers' machines have in common: power, a wall clock, a disk's speed, and a daemon.

Faults are context managers that count, so that any of them can overlap any other: a daemon starts again once nothing
holds it down.
"""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager

from hasched_soak.sim.loop import Process
from hasched_soak.sim.network import SimNetwork, Way
from hasched_soak.sim.referee import Referee

FIRST_WALL = 1_800_000_000.0
START_SECONDS = (0.1, 0.6)


class Node(ABC):
    """A machine that counts the faults that are upon it. Its daemon runs whenever none keeps it down."""

    daemon: Process

    def __init__(
        self, name: str, others: Sequence[str], network: SimNetwork, referee: Referee, rng: random.Random, sync: float
    ) -> None:
        """`sync` is the longest usual time of a write to its disk."""
        self.name, self.network, self.referee, self.rng = name, network, referee, rng
        self._others = [other for other in others if other != name]
        self._skews = [rng.uniform(-0.05, 0.05)]
        self._syncs = [sync]
        self._downs = self._fills = 0

    def wall(self) -> float:
        return FIRST_WALL + self.network.now + self._skews[-1]

    def disk_time(self) -> float:
        return max(self._syncs) * (0.2 + 0.8 * self.rng.random())

    def new_rng(self) -> random.Random:
        return random.Random(self.rng.getrandbits(64))

    def ways(self, others: Sequence[str] = (), *, out: bool = True, back: bool = True) -> list[Way]:
        others = others or self._others
        return [(self.name, other) for other in others if out] + [(other, self.name) for other in others if back]

    def start(self) -> None:
        self.daemon = Process(self.network, self.name, disk_time=self.disk_time)
        self.daemon.spawn(self._live())

    async def _live(self) -> None:
        await asyncio.sleep(self.rng.uniform(*START_SECONDS))
        works = await self._assemble()
        tasks = list(map(asyncio.create_task, works))
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        error = next(task.exception() for task in tasks if task.done())
        self.referee.crashed(f"the daemon of {self.name} ended", error)

    @abstractmethod
    async def _assemble(self) -> Sequence[Coroutine[None, None, object]]:
        """Wires the product's parts as its daemon does, and returns what must run for as long as that lives."""

    @abstractmethod
    def _lose_power(self) -> None:
        """Ends all but the daemon."""

    @abstractmethod
    def _set_full(self, full: bool) -> None: ...

    @contextmanager
    def killed(self, *, power: bool = False) -> Iterator[None]:
        self._downs += 1
        self.network.kill(self.daemon, power=power)
        yield
        self._downs -= 1
        if not self._downs:
            self.start()

    @contextmanager
    def without_power(self) -> Iterator[None]:
        with self.killed(power=True), self.network.cut(self.ways()):
            self._lose_power()
            yield

    @contextmanager
    def skewed(self, seconds: float) -> Iterator[None]:
        self._skews.append(seconds)
        yield
        self._skews.remove(seconds)

    @contextmanager
    def slowed(self, seconds: float) -> Iterator[None]:
        self._syncs.append(seconds)
        yield
        self._syncs.remove(seconds)

    @contextmanager
    def filled(self) -> Iterator[None]:
        self._fills += 1
        self._set_full(True)
        yield
        self._fills -= 1
        self._set_full(self._fills > 0)
