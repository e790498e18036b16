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
from hasched_raft.membership import MembershipLog, name_of
from hasched_raft.messages import Append
from tests.raft.cluster import Violation, require, simulate
from tests.raft.test_hazards_membership import forget_the_snapshots_members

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
        members = [name for name in self.cluster.names if name in self.cluster.membership.members]
        others = members if self.rng.random() < 0.9 else self.cluster.names
        return self.rng.choice(leaders if leaders and self.rng.random() < 0.5 else others)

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
        # Those that were removed come back too.
        cluster.crash(*filter(cluster.is_told, list(cluster.nodes)))
        cluster.equip()
        await cluster.start(*[name for name in cluster.names if name not in cluster.nodes])

    async def wipe(self):
        cluster, name = self.cluster, self.victim()
        lost = {other for other, disk in cluster.disks.items() if disk.log.state.rejoining} | {name}
        current = cluster.membership
        possible = [current, *(each for _, each in cluster.proposed if each.version > current.version)]
        if all(2 * len(lost & {*each.voters}) < len(each.voters) for each in possible):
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

    async def change_members(self):
        """Asks every leader. It is for them to refuse what is not safe."""

        async def change(name, **what):
            with suppress(RaftError):
                if name in cluster.nodes:
                    await cluster.change(name, **what)
                    await cluster.start(*cluster.equip())

        cluster, rng = self.cluster, self.rng
        for name in [name for name, node in cluster.nodes.items() if node.role == "leader"]:
            held = cluster[name].membership
            if held.learners and rng.random() < 0.8:
                what = {"promote": rng.choice(held.learners)}
            elif len(held.members) < 6 and rng.random() < 0.5:
                what = {"add": rng.choice(sorted(set("abcdef") - set(map(name_of, held.members))))}
            else:
                what = {"remove": rng.choice(held.members)}
            self.tasks.append(asyncio.create_task(change(name, **what)))
            if rng.random() < 0.25:
                await self._strike_at_the_change(name, held)

    async def _strike_at_the_change(self, leader, held):
        """Its entry reaches nobody, or only some."""
        cluster = self.cluster
        deaf = self.rng.sample(held.members, self.rng.randint(len(held.members) // 2, len(held.members)))
        for name in deaf:
            cluster.watch(Append, sender=leader, to=name, drop=True)
        await asyncio.sleep(0.1)
        cluster.rules.clear()
        cluster.isolate(leader)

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
            self.change_members: self.rng.choice([0, 6, 20]),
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
        await self.restart()
        await cluster.settle()
        leader = await cluster.leader()
        await cluster.commit(leader)
        require(await cluster.read(leader), "no progress: the leader cannot serve a read")
        await self.restart()
        await cluster.settle()
        removed = [name for name in cluster.nodes if name not in cluster.membership.members]
        await cluster.until(lambda: all(map(cluster.is_told, removed)), "the removed members to stop")


async def storm(cluster):
    weather = Storm(cluster)
    await weather.blow()
    await weather.calm()


def run(size, seed):
    return simulate(storm, "abcde"[:size], seed, limits=LIMITS, timing=Timing(linger=0.05 * (seed % 2)))


@pytest.mark.parametrize("size", [1, 3, pytest.param(5, marks=pytest.mark.slow)])
def test_a_few_seeds(size):
    clusters = [run(size, seed) for seed in range(QUICK_SEEDS)]
    # The runs must have had something to get wrong.
    assert sum(len(cluster.referee.acknowledged) for cluster in clusters) > 50 * QUICK_SEEDS
    assert sum(len(cluster.referee.leaders) for cluster in clusters) > 2 * QUICK_SEEDS
    assert sum(cluster.membership.version for cluster in clusters) > QUICK_SEEDS // 2
    assert size == 1 or any(machine.installs for cluster in clusters for machine in cluster.every_machine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "patch",
    [
        (Following, "_safe_commit", lambda self, commit: commit),
        (Leadership, "confirmed_round", 10**9),
        (MembershipLog, "truncated", lambda self, index: None),
        (MembershipLog, "loaded", forget_the_snapshots_members),
    ],
    ids=["unverified commits", "unconfirmed reads", "truncated change", "change in a snapshot"],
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
