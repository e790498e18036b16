"""Seeded runs under random faults. The referee checks safety all along, and recovery once the faults stop.

HASCHED_RAFT_SEEDS=N makes the slow test try N seeds for each size.
"""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

import pytest

from hasched_raft import Limits, RaftError, Timing
from hasched_raft.following import Following
from hasched_raft.leading import Leadership
from tests.raft.cluster import Violation, require, simulate

FAULT_SECONDS = 20
QUICK_SEEDS = 8
SLOW_SEEDS = int(os.environ.get("HASCHED_RAFT_SEEDS", "100"))
# Small, so that batching, windows, compaction and transfers all happen in a short run.
LIMITS = Limits(
    batch_entries=4, window_messages=3, tail_entries=3, catch_up_entries=40, chunk_bytes=1500, apply_entries=5
)


class Storm:
    def __init__(self, cluster):
        self.cluster = cluster
        self.rng = cluster.rng
        self.tasks = []
        self.over = False

    def victim(self):
        """Half of the time a leader, since that is where faults matter most."""
        nodes = self.cluster.nodes
        leaders = [name for name in nodes if nodes[name].role == "leader"]
        return self.rng.choice(leaders if leaders and self.rng.random() < 0.5 else self.cluster.names)

    async def partition(self):
        self.cluster.hub.heal()
        self.cluster.isolate(self.victim(), *self.rng.sample(self.cluster.names, len(self.cluster.names) // 5))

    async def block_one_way(self):
        self.cluster.hub.blocked.add((self.victim(), self.victim()))

    async def heal(self):
        self.cluster.hub.heal()

    async def change_weather(self):
        hub, rng = self.cluster.hub, self.rng
        hub.delay = (0.0002, rng.choice([0.001, 0.001, 0.02, 0.3]))
        hub.loss, hub.repeats = rng.choice([0, 0, 0.05, 0.2]), rng.choice([0, 0.2])
        hub.in_order = rng.random() < 0.5
        slowest = rng.choice([0.001, 0.01, 0.15])
        asyncio.get_running_loop().work_delay = lambda: rng.uniform(0, slowest)

    async def crash(self):
        if (name := self.victim()) in self.cluster.nodes:
            self.cluster.crash(name, silently=self.rng.random() < 0.5)
            if self.rng.random() < 0.4:
                await self.cluster.start(name)

    async def cut_all_power(self):
        self.cluster.crash(*self.cluster.nodes, silently=True)
        await self.restart()

    async def restart(self):
        cluster = self.cluster
        cluster.crash(*[name for name in cluster.nodes if cluster.disks[name].log.error])
        await cluster.start(*[name for name in cluster.names if name not in cluster.nodes])

    async def wipe(self):
        cluster, name = self.cluster, self.victim()
        lost = {other for other, disk in cluster.disks.items() if disk.log.state.rejoining} | {name}
        if 2 * len(lost) < len(cluster.names):
            cluster.wipe(name)
            await cluster.start(name)

    async def fill_disk(self):
        if (name := self.victim()) in self.cluster.nodes:
            log = self.cluster.disks[name].log
            log.error = log.error or OSError("disk full")

    async def hand_over(self):
        async def transfer(node):
            with suppress(RaftError):
                await node.transfer()

        if (name := self.victim()) in self.cluster.nodes:
            self.tasks.append(asyncio.create_task(transfer(self.cluster[name])))

    async def use(self):
        cluster, rng = self.cluster, self.rng
        while not self.over:
            await asyncio.sleep(rng.uniform(0, 0.12))
            for name, node in cluster.nodes.items():
                if node.role == "leader" or rng.random() < 0.05:
                    self.tasks += [cluster.propose(name) for _ in range(rng.choice([0, 1, 1, 6]))]
                    self.tasks.append(asyncio.create_task(self.read(name)))
                if rng.random() < 0.05:
                    cluster.compact(name)
                elif rng.random() < 0.05:
                    cluster.machines[name].save()

    async def read(self, name):
        if name in self.cluster.nodes:
            await self.cluster.read(name)

    async def blow(self):
        cluster = self.cluster
        cluster.strict_copies = False
        weights = {
            self.partition: 3,
            self.block_one_way: 2,
            self.heal: 5,
            self.change_weather: 3,
            self.crash: 3,
            self.cut_all_power: 0.5,
            self.restart: 6,
            self.wipe: 2,
            self.fill_disk: 0.5,
            self.hand_over: 2,
        }
        user = asyncio.create_task(self.use())
        while cluster.now < FAULT_SECONDS:
            await asyncio.sleep(self.rng.choice([0.005, 0.1, 0.5, 1.5]) * self.rng.random())
            await self.rng.choices(list(weights), list(weights.values()))[0]()
        self.over = True
        await user

    async def calm(self):
        cluster, hub = self.cluster, self.cluster.hub
        hub.delay, hub.loss, hub.repeats = (0.0002, 0.001), 0, 0
        asyncio.get_running_loop().work_delay = lambda: 0.001
        cluster.heal()
        await self.restart()
        await cluster.until(lambda: all(task.done() for task in self.tasks), "every caller to get an answer")
        await asyncio.sleep(2)
        await cluster.settle()
        leader = await cluster.leader()
        await cluster.commit(leader)
        require(await cluster.read(leader), "no progress: the leader cannot serve a read")
        await cluster.settle()


async def storm(cluster):
    weather = Storm(cluster)
    await weather.blow()
    await weather.calm()


def run(size, seed):
    return simulate(storm, "abcde"[:size], seed, limits=LIMITS, timing=Timing(linger=0.05 * (seed % 2)))


@pytest.mark.parametrize("size", [1, 3, 5])
def test_a_few_seeds(size):
    clusters = [run(size, seed) for seed in range(QUICK_SEEDS)]
    # The runs must have had something to get wrong.
    assert sum(len(cluster.referee.acknowledged) for cluster in clusters) > 50 * QUICK_SEEDS
    assert sum(len(cluster.referee.leaders) for cluster in clusters) > 2 * QUICK_SEEDS
    assert size == 1 or any(machine.installs for cluster in clusters for machine in cluster.every_machine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "patch",
    [(Following, "_safe_commit", lambda self, commit: commit), (Leadership, "confirmed_round", 10**9)],
    ids=["unverified commits", "unconfirmed reads"],
)
def test_the_schedules_find_a_planted_fault(patch, monkeypatch):
    monkeypatch.setattr(*patch)
    with pytest.raises(Violation):
        for seed in range(100):
            run(3, seed)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 5])
@pytest.mark.parametrize("seed", range(QUICK_SEEDS, QUICK_SEEDS + SLOW_SEEDS))
def test_many_seeds(size, seed):
    assert run(size, seed).referee.acknowledged


def test_a_seed_gives_the_same_run_whatever_the_hash_order(pytestconfig):
    program = f"from {__name__} import run; cluster = run(5, 1); print(cluster.referee.chosen, cluster.rng.random())"
    outputs = {
        subprocess.run(
            [sys.executable, "-c", program],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            cwd=pytestconfig.rootpath,
            capture_output=True,
            check=True,
        ).stdout
        for hash_seed in ("1", "2")
    }
    assert len(outputs) == 1
    assert b"entry" in outputs.pop()
