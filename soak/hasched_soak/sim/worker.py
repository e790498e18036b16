"""A simulated worker: the product's agent, finder and link to the keeper, and a keeper that outlives them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

import msgspec

from hasched.model.cluster import Facts, Gpu
from hasched.model.link import AgentEnd, Down
from hasched.node.channel import Channel
from hasched.node.settings import split_address
from hasched.worker.agent import Agent
from hasched.worker.finder import Finder
from hasched.worker.keeper.protocol import Configure, KeeperHello, KeeperSettings, frame, read_frame
from hasched.worker.keeper_link import SocketLink
from hasched_soak.sim.controller import addresses
from hasched_soak.sim.host import SimHost
from hasched_soak.sim.keeper import KEEPER_PORT, SimKeeper
from hasched_soak.sim.loop import Process
from hasched_soak.sim.network import Messages
from hasched_soak.sim.node import Node
from hasched_soak.sim.variety import Variety

GPU_MEM_MB = 16_384
REDIAL_SECONDS = 0.05
STOP_SECONDS = 8.0

_DOWN: msgspec.msgpack.Decoder[Down] = msgspec.msgpack.Decoder(Down)


class _Link(SocketLink):
    def __init__(self, name: str, start_keeper: Callable[[], None]) -> None:
        super().__init__(Path("/", name), KeeperSettings(name=name))
        self._start_keeper = start_keeper

    async def _handshake(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, KeeperHello]:
        while True:
            self._start_keeper()
            with contextlib.suppress(ConnectionError):
                reader, writer = await asyncio.open_connection(self._settings.name, KEEPER_PORT)
                writer.write(frame(Configure(self._settings)))
                return reader, writer, msgspec.msgpack.decode(await read_frame(reader), type=KeeperHello)
            await asyncio.sleep(REDIAL_SECONDS)


@contextlib.asynccontextmanager
async def _dial(address: str) -> AsyncIterator[AgentEnd]:
    connection: Any = await Messages.dial(*split_address(address))
    async with Channel(connection, _DOWN) as channel:
        yield channel


async def _patiently(process: Process, work: Coroutine[None, None, None]) -> None:
    """The process may be paused or killed meanwhile."""
    task = process.spawn(work)
    for _ in range(round(STOP_SECONDS / REDIAL_SECONDS)):
        if task.done():
            task.result()
            return
        await asyncio.sleep(REDIAL_SECONDS)


class SimWorker(Node):
    def __init__(self, variety: Variety, *node: Any) -> None:
        super().__init__(*node)
        self.host = SimHost(self.name, self.network, self.rng, self.referee)
        self.keeper: Process | None = None
        self._site = variety.site
        self._agent: Agent | None = None
        self._keeping: SimKeeper | None = None
        self._prolog = variety.prolog_seconds if self.rng.random() < 0.8 else 0.0

    async def _assemble(self) -> Sequence[Coroutine[None, None, object]]:
        site = self._site
        gpus = tuple(Gpu(index, "simulated", GPU_MEM_MB) for index in range(site.gpus))
        facts = Facts(site.cpus, site.mem_mb, gpus, address=self.name)
        link = _Link(self.name, self._start_keeper)
        agent = self._agent = Agent(link, facts, wall=self.wall, clock=self.host.clock, rng=self.new_rng())
        links = [addresses(name).link for name in site.controllers]
        finder = Finder(
            links,
            _dial,
            agent.serve,
            remember=lambda _: None,
            watermark=lambda: agent.recollection.watermark,
            rng=self.new_rng(),
        )
        return [agent.run(), finder.run()]

    def _start_keeper(self) -> None:
        if self.keeper is None:
            self.keeper = Process(self.network, self.name, "keeper", self.disk_time)
            self._keeping = SimKeeper(self.host, self._prolog)
            self.keeper.spawn(self._keeping.run())

    async def shut_down(self) -> None:
        """As systemd does it: first the agent, if that runs, and then the keeper. Neither is waited for for good."""
        if self._agent and self.daemon.alive:
            await _patiently(self.daemon, self._agent.shut_down(self._end_keeper))
        await self._end_keeper()

    async def _end_keeper(self) -> None:
        if self.keeper and self._keeping:
            await _patiently(self.keeper, self._keeping.end())

    def kill_keeper(self) -> None:
        """Its jobs run on until the next keeper finds them."""
        if self.keeper:
            self.network.kill(self.keeper)
            self.keeper = None

    def _lose_power(self) -> None:
        self.kill_keeper()
        self.host.lose_power()

    def _set_full(self, full: bool) -> None:
        self.host.journal.full = full
