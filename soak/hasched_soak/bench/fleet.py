"""Many workers: real agents on real TLS connections, all in this process, with keepers that start nothing."""

import asyncio
import logging
import resource
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from unittest.mock import patch

import uvloop

from hasched.deploy.local import CONTROLLERS, HOST
from hasched.model.cluster import Facts
from hasched.model.launch import AttemptUsage, Key, Reply, Request
from hasched.model.levels import LEVEL
from hasched.model.link import AgentEnd
from hasched.node.ca import Authority
from hasched.node.pki import Identity
from hasched.version import __version__
from hasched.worker.agent import Agent
from hasched.worker.dial import Dialler
from hasched.worker.finder import Finder
from hasched.worker.keeper.protocol import Assign, Disown, KeeperHello, News, Obey, Order
from hasched_soak.bench.cluster import PATIENCE, BenchCluster, CpuMeter, local_cluster
from hasched_soak.bench.figures import Figure, require
from hasched_soak.real.processes import send

JOBS_EACH = 10
JOINS_A_SECOND = 200
DIALS_AT_ONCE = 32
"""One process does the handshakes of all the hosts, so they take turns, and the wait for a turn must not time out."""
STEADY_SECONDS = 8
"""Longer than `silent_after`."""


class _Keeper:
    def __init__(self, name: str) -> None:
        self.held: set[Key] = set()
        self.disowned = self.term = 0
        self._name = name

    async def connect(self) -> KeeperHello:
        return KeeperHello(self._name, "boot", version=__version__, level=LEVEL)

    def send(self, order: Order) -> None:
        match order:
            case Assign():
                self.held.update(each.key for each in order.assignments)
            case Disown():
                self.disowned += len(order.keys)
            case Obey():
                self.term = order.term

    async def receive(self) -> News:
        return await asyncio.Future[News]()

    async def call(self, request: Request) -> Reply:
        raise NotImplementedError("the benchmark asks for no output")

    async def usage(self, gpus: object = ()) -> tuple[AttemptUsage, ...]:
        return ()

    def close(self) -> None:
        pass


Fleet = list[tuple[Agent, _Keeper]]


def workers(count: int) -> list[Figure]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    require(most > 4 * count, f"{count:,} workers need {4 * count:,} open files; raise `ulimit -Hn` from {most:,}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Every agent would report the failover, and the loop each handshake that a kill cuts short.
    for name in ("hasched", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    patient = patch.multiple("hasched.worker.finder", DIAL_SECONDS=PATIENCE, MAX_DIAL_SECONDS=PATIENCE)
    with patient, local_cluster() as cluster:
        return uvloop.run(_measure(cluster, count))


async def _measure(cluster: BenchCluster, count: int) -> list[Figure]:
    async with _fleet(cluster, count) as fleet:
        await _until(lambda: all(agent.in_step for agent, _ in fleet), "every worker to join")
        job = {"command": ["true"], "exclude_hosts": ["w1"]}
        await asyncio.to_thread(cluster.submit_batches, JOBS_EACH * count, lambda _: job)
        await _until(lambda: all(len(keeper.held) == JOBS_EACH for _, keeper in fleet), "every job to be assigned")
        await asyncio.sleep(3)
        meter = CpuMeter(cluster)
        doubted = await _doubted(cluster)
        cpu_ms = meter.cpu_ms(count * meter.seconds)
        cluster.leader = (await asyncio.to_thread(cluster.call, "GET", "/v1/status"))["leader"]
        term, began = max(keeper.term for _, keeper in fleet), time.perf_counter()
        send([cluster.pid(cluster.leader)], signal.SIGKILL)
        resync = await _resync(fleet, term, began)
        cluster.leader = cluster.followers[0]
        doubted |= await _doubted(cluster)
        restart = await _restart_all(cluster, fleet)
        doubted |= await _doubted(cluster)
        await asyncio.to_thread(cluster.expect, running=JOBS_EACH * count)
        require(not any(keeper.disowned for _, keeper in fleet), "a running attempt was given up")
        return [
            Figure("workers taken for silent or lost", len(doubted), "", at_most=0, cpu_ms=cpu_ms),
            Figure("crash to all resynced", resync, "s", at_most=5),
            Figure("restart of all controllers to all resynced", restart, "s"),
        ]


async def _restart_all(cluster: BenchCluster, fleet: Fleet) -> float:
    """Every worker then dials every controller at once."""
    for name in CONTROLLERS:
        await asyncio.to_thread(cluster.kill, name)
    term, began = max(keeper.term for _, keeper in fleet), time.perf_counter()
    for name in CONTROLLERS:
        await asyncio.to_thread(cluster.start, name)
    return await _resync(fleet, term, began)


async def _resync(fleet: Fleet, old_term: int, began: float) -> float:
    await _until(lambda: all(agent.in_step and keeper.term > old_term for agent, keeper in fleet), "the resync")
    return time.perf_counter() - began


@asynccontextmanager
async def _fleet(cluster: BenchCluster, count: int) -> AsyncIterator[Fleet]:
    authority, turns = Authority.load(cluster.folder / "ca"), asyncio.Semaphore(DIALS_AT_ONCE)
    links = [f"{HOST}:{link}" for _, _, link in cluster.local.layout.ports.values()]
    fleet, diallers, tasks = Fleet(), list[Dialler](), list[asyncio.Task[None]]()
    try:
        for name in (f"s{number}" for number in range(count)):
            folder = cluster.folder / "stand-ins" / name
            folder.mkdir(parents=True)
            authority.equip(folder, Identity("worker", name))
            diallers.append(Dialler(folder))
            keeper = _Keeper(name)
            agent = Agent(keeper, Facts(JOBS_EACH, 1024 * JOBS_EACH))
            finder = Finder(links, partial(_dial_in_turn, diallers[-1], turns), agent.serve)
            tasks += map(asyncio.create_task, (agent.run(), finder.run()))
            fleet.append((agent, keeper))
            await asyncio.sleep(1 / JOINS_A_SECOND)
        yield fleet
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(each.http.close() for each in diallers))


@asynccontextmanager
async def _dial_in_turn(dialler: Dialler, turns: asyncio.Semaphore, address: str) -> AsyncIterator[AgentEnd]:
    async with AsyncExitStack() as stack:
        async with turns:
            channel = await stack.enter_async_context(dialler.dial(address))
        yield channel


async def _doubted(cluster: BenchCluster) -> set[str]:
    """The workers that the leader shows as anything but up, at any of some looks."""
    names: set[str] = set()
    for _ in range(STEADY_SECONDS):
        await asyncio.sleep(1)
        status = await asyncio.to_thread(cluster.call, "GET", "/v1/status")
        names.update(worker["name"] for worker in status["workers"] if worker["state"] != "up")
    return names


async def _until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        require(time.monotonic() < deadline, f"waited {PATIENCE:.0f} s in vain for {what}")
        await asyncio.sleep(0.02)
