"""The faults of a simulation, and the storm that deals them. Any may overlap any other, but for harm to two disks.
A change of the controllers counts as such harm.

Each seed leaves some kinds out, so that the rest meet each other more often. A blow may wait for a moment worth
hitting, such as an election or the start of a task. Each records the harm that the promises allow it to do.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, get_args

from hasched.model.jobs import Fault as StartFault
from hasched_soak.clients import ApiRequest, NoAnswer
from hasched_soak.evidence import Fault
from hasched_soak.sim.cluster import CLIENT, SimCluster
from hasched_soak.sim.controller import SimController
from hasched_soak.sim.membership import Operator
from hasched_soak.sim.node import Node
from hasched_soak.sim.referee import Moment
from hasched_soak.sim.worker import SimWorker

FIRST_BLOW = 2.0
MEAN_INTERVAL = 3.5
AIM_SECONDS = 2.0
BRIEF = 1.5
KINDS_KEPT = 0.6
POLL_SECONDS = 0.25
TROUBLES: tuple[StartFault, ...] = ("prolog", "account", "shortage")


class SimFault:
    """One fault. Each public method is a kind: it strikes, lasts for `seconds`, and heals."""

    def __init__(
        self, cluster: SimCluster, disk_lock: asyncio.Lock, operator: Operator, rng: random.Random, seconds: float
    ) -> None:
        self._operator = operator
        self._cluster, self._network, self._disk_lock = cluster, cluster.network, disk_lock
        self._rng, self._seconds = rng, seconds

    @contextmanager
    def _recorded(self, kind: str, target: str, **harm: Any) -> Iterator[None]:
        fault = Fault(kind=kind, target=target, start=self._network.now, end=self._network.now, **harm)
        self._cluster.evidence.faults.append(fault)
        self._cluster.referee.say("fault", f"begin {kind} {target}")
        try:
            yield
        finally:
            fault.end = self._network.now
        self._cluster.referee.say("fault", f"end {kind} {target}")

    async def _hold(self, *effects: Any) -> None:
        with ExitStack() as stack:
            for effect in effects:
                stack.enter_context(effect)
            await asyncio.sleep(self._seconds)

    def _absent(self, kind: str, node: Node, detail: str = "") -> Any:
        harm: dict[str, Any] = {"cuts": (node.name,)} if isinstance(node, SimWorker) else {"control": True}
        return self._recorded(kind, f"{node.name} {detail}".strip(), **harm)

    def _coin(self) -> bool:
        return self._rng.random() < 0.5

    def _peers(self, node: Node) -> list[str]:
        return [each.name for each in self._cluster.nodes if each is not node]

    async def kill(self, node: Node) -> None:
        await self._hold(self._absent("kill", node), node.killed())

    async def pause(self, node: Node) -> None:
        await self._hold(self._absent("pause", node), node.daemon.paused(input_first=self._coin()))

    async def kill_scheduler(self, node: SimController) -> None:
        with self._recorded("kill-scheduler", node.name):
            if node.launcher.child:
                node.launcher.child.crash()

    async def pause_scheduler(self, node: SimController) -> None:
        with self._recorded("pause-scheduler", node.name):
            if child := node.launcher.child:
                child.freeze()
                await self._hold()
                child.freeze(False)

    async def kill_keeper(self, node: SimWorker) -> None:
        """Its jobs run on until an agent starts the next keeper, so the harm lasts until then."""
        with self._recorded("kill-keeper", node.name, destroys=(node.name,), unfences=(node.name,)):
            node.kill_keeper()
            orphans = [task.status for task in node.host.tasks]
            while node.keeper is None or not all(status.done() for status in orphans):
                await asyncio.sleep(POLL_SECONDS)

    async def pause_keeper(self, node: SimWorker) -> None:
        recorded = self._recorded("pause-keeper", node.name, cuts=(node.name,), unfences=(node.name,))
        await self._hold(recorded, *([node.keeper.paused(input_first=self._coin())] if node.keeper else []))

    async def hand_over(self, node: SimController) -> None:
        with self._absent("hand-over", node), suppress(NoAnswer):
            await self._cluster.gateway.send(node.name, ApiRequest("POST", "/v1/leader/transfer", {}))

    async def cut_power(self, *nodes: Node) -> None:
        """Often the disks hang just before, so that much is left unsynced."""
        workers = tuple(node.name for node in nodes if isinstance(node, SimWorker))
        target = nodes[0].name if len(nodes) == 1 else f"several {','.join(node.name for node in nodes)}"
        with self._recorded("power-cut", target, destroys=workers, control=len(workers) < len(nodes)):
            if self._rng.random() < 0.7:
                with ExitStack() as stack:
                    for node in nodes:
                        stack.enter_context(node.slowed(3.0))
                    self._cluster.referee.happened("peril")
                    await asyncio.sleep(self._rng.uniform(0.1, 1.5))
            await self._hold(*(node.without_power() for node in nodes))

    async def black_out(self, _: Node) -> None:
        await self.cut_power(*(self._cluster.nodes if self._coin() else self._cluster.members))

    async def isolate(self, node: Node) -> None:
        """Clients still reach it."""
        await self._cut("partition", node, self._peers(node))

    async def one_way(self, node: Node) -> None:
        out = self._coin()
        await self._cut("one-way", node, self._peers(node), out=out, back=not out)

    async def cut_link(self, node: SimController) -> None:
        cluster = self._cluster
        await self._cut(
            "partition",
            node,
            [self._rng.choice([each.name for each in (*cluster.members, *cluster.workers) if each is not node])],
        )

    async def split(self, node: SimController) -> None:
        """Its workers still reach it."""
        await self._cut(
            "partition", node, [name for name in self._peers(node) if name not in self._cluster.site.workers]
        )

    async def lose_answers(self, node: SimController) -> None:
        ways = node.ways([CLIENT], back=False)
        await self._hold(self._recorded("one-way", f"{node.name} -> {CLIENT}"), self._network.cut(ways))

    async def _cut(self, kind: str, node: Node, others: Sequence[str], *, out: bool = True, back: bool = True) -> None:
        ways, site = node.ways(others, out=out, back=back), self._cluster.site
        target = f"{node.name} {'<' * back}-{'>' * out} {','.join(others)}"
        cuts = (node.name,) if isinstance(node, SimWorker) else tuple(name for name in others if name in site.workers)
        control = isinstance(node, SimController) and any(name not in site.workers for name in others)
        await self._hold(self._recorded(kind, target, cuts=cuts, control=control), self._network.cut(ways))
        if self._coin():
            self._network.reset(ways)

    async def delay(self, node: Node) -> None:
        seconds = self._rng.uniform(0.02, 1.0 if isinstance(node, SimWorker) else 0.5)
        await self._hold(self._absent("delay", node, f"by {seconds:.2f} s"), self._network.delay(node.ways(), seconds))

    async def drop(self, node: Node) -> None:
        until = self._network.now + self._seconds
        with self._absent("drop", node):
            while self._network.now < until:
                self._network.reset(node.ways())
                await asyncio.sleep(self._rng.uniform(0.01, 1.0))

    async def wipe(self, node: SimController) -> None:
        """Or damages the disk. It is over only once the controller has rejoined, and no other is harmed until then."""
        damage = self._rng.random() < 0.3
        if self._disk_lock.locked():
            await self.kill(node)
            return
        async with self._disk_lock:
            with self._absent("corrupt" if damage else "wipe", node):
                with node.killed():
                    node.disk.damaged = damage
                    if not damage:
                        node.disk.wipe()
                    await self._hold()
                while node.disk.rejoining:
                    await asyncio.sleep(POLL_SECONDS)

    async def roll_back(self, node: SimController) -> None:
        """To an old copy of its folder, once the others hold all that it has acknowledged since."""
        if self._disk_lock.locked():
            await self.kill(node)
            return
        async with self._disk_lock:
            with self._absent("roll-back", node):
                put_back = node.copy_folder()
                await self._hold()
                with node.killed():
                    await self._all_hold_a_new_write([each for each in self._cluster.members if each is not node])
                    put_back()
                await self._all_hold_a_new_write(self._cluster.members)
                while node.disk.rejoining:
                    await asyncio.sleep(POLL_SECONDS)

    async def _all_hold_a_new_write(self, nodes: Sequence[SimController]) -> None:
        await self._operator.insist(ApiRequest("DELETE", "/v1/locks/nobody"))
        applied = self._cluster.referee.last_applied
        while not all(each.replica and each.replica.applied >= applied for each in nodes):
            await asyncio.sleep(POLL_SECONDS)

    async def replace(self, node: SimController) -> None:
        """Dead or alive. A dead one comes back once it has been removed, and must stop by itself."""
        if self._disk_lock.locked():
            await self.kill(node)
            return
        async with self._disk_lock:
            with self._absent("replace", node):
                with node.killed() if self._coin() else nullcontext():
                    await self._operator.remove(node)
                await self._hold()
                await self._operator.take_away(node)
                await self._operator.add(node)

    async def grow(self, node: SimController) -> None:
        """By two, and back. Meanwhile a spare may lead, or a controller lose its disk at the worst moment."""
        spares = self._cluster.spares
        if self._disk_lock.locked():
            await self.hand_over(node)
            return
        async with self._disk_lock:
            with self._absent("grow", spares[0]):
                for spare in spares:
                    await self._operator.add(spare)
                if self._coin():
                    await self._wipe_beside_the_deposed()
                else:
                    with suppress(NoAnswer):
                        request = ApiRequest("POST", "/v1/leader/transfer", {"to": spares[0].name})
                        await self._cluster.gateway.send(node.name, request)
                await self._hold()
                for spare in spares:
                    await self._operator.remove(spare)
                    await self._operator.take_away(spare)

    async def _wipe_beside_the_deposed(self) -> None:
        """It comes back to a majority of those in its settings, who have missed an election that it was in."""
        cluster, leader = self._cluster, self._cluster.last_leader()
        *listed, victim = sorted(cluster.controllers, key=lambda each: each is not leader)
        deposed = [each.name for each in listed[: len(cluster.controllers) // 2 + 1]]
        rest = [each for each in cluster.members if each.name not in deposed and each is not victim]
        with self._network.cut(way for each in rest for way in each.ways(deposed)):
            with self._network.cut(victim.ways(deposed)):
                await cluster.referee.wait_for("election", 3.0)
            with self._network.cut(victim.ways([each.name for each in rest])):
                with victim.killed():
                    victim.disk.wipe()
                await asyncio.sleep(6.0)
        while victim.disk.rejoining:
            await asyncio.sleep(POLL_SECONDS)

    async def interrupt_change(self, node: SimController) -> None:
        """The leader is cut off at the instant that it appends a change, which a later leader then overwrites."""
        cluster, spare = self._cluster, self._cluster.spares[0]
        if self._disk_lock.locked():
            await self.split(node)
            return
        async with self._disk_lock:
            leader, request = cluster.last_leader() or node, self._operator.request_to_add(spare)

            async def ask_once() -> None:
                with suppress(NoAnswer):
                    await cluster.gateway.send(leader.name, request)

            asking = asyncio.create_task(ask_once())
            await cluster.referee.wait_for("change", AIM_SECONDS)
            with self._absent("interrupt-change", leader):
                with self._network.cut(leader.ways()):
                    await asyncio.sleep(2 + self._seconds)
                    await asking
                await asyncio.sleep(2)
                await self._operator.insist(request)
                await self._operator.remove(spare)

    async def wipe_worker(self, node: SimWorker) -> None:
        """Or damages its journal. The host does not restart."""
        damage = self._coin()
        with self._recorded("corrupt" if damage else "wipe", node.name, destroys=(node.name,)), node.killed():
            node.kill_keeper()
            node.host.kill_tasks()
            node.host.journal.damage(self._rng) if damage else node.host.journal.replace(b"")
            await self._hold()

    async def shut_down(self, node: SimWorker) -> None:
        with self._recorded("shutdown", node.name, destroys=(node.name,)):
            await node.shut_down()
            await self._hold(node.without_power())

    async def fail_starts(self, node: SimWorker) -> None:
        """Only the first worker's prolog fails, since a job that meets two such hosts is held for good."""
        troubles, first = node.host.troubles, node is self._cluster.workers[0]
        troubles.append(trouble := self._rng.choice(TROUBLES if first else TROUBLES[1:]))
        self._operator.watch_for_drains()
        await self._hold(self._recorded("unhealthy", node.name))
        troubles.remove(trouble)

    async def hold_memory(self, node: SimWorker) -> None:
        node.host.files_in_memory.append(size := self._rng.randrange(1, self._cluster.site.mem_mb // 2))
        await self._hold(self._recorded("files-in-memory", node.name))
        node.host.files_in_memory.remove(size)

    async def fill(self, node: Node) -> None:
        await self._hold(self._recorded("disk-full", node.name, control=isinstance(node, SimController)), node.filled())

    async def slow_disk(self, node: Node) -> None:
        seconds = self._rng.choice((0.1, 0.5, 2.0, 8.0))
        with self._absent("slow-disk", node, f"by {seconds:g} s"):
            await self._hold(node.slowed(seconds))
            await asyncio.sleep(seconds)

    async def skew(self, node: Node) -> None:
        seconds = self._rng.choice((-3600, -30, 30, 3600))
        await self._hold(self._recorded("skew", f"{node.name} by {seconds:+} s"), node.skewed(seconds))


class SimFaultKind(NamedTuple):
    weight: float
    role: type[Node]
    strike: Callable[[SimFault, Any], Awaitable[None]]
    longest: float


KINDS = (
    SimFaultKind(8, SimController, SimFault.kill, 4),
    SimFaultKind(7, SimController, SimFault.pause, 5),
    SimFaultKind(4, SimController, SimFault.cut_power, 4),
    SimFaultKind(4, SimController, SimFault.black_out, 2),
    SimFaultKind(4, SimController, SimFault.kill_scheduler, 0),
    SimFaultKind(2, SimController, SimFault.pause_scheduler, 15),
    SimFaultKind(3, SimController, SimFault.hand_over, 0),
    SimFaultKind(4, SimController, SimFault.isolate, 8),
    SimFaultKind(4, SimController, SimFault.split, 14),
    SimFaultKind(4, SimController, SimFault.cut_link, 12),
    SimFaultKind(4, SimController, SimFault.one_way, 8),
    SimFaultKind(3, SimController, SimFault.lose_answers, 4),
    SimFaultKind(4, SimController, SimFault.delay, 8),
    SimFaultKind(4, SimController, SimFault.drop, 4),
    SimFaultKind(5, SimController, SimFault.wipe, 2),
    SimFaultKind(3, SimController, SimFault.roll_back, 8),
    SimFaultKind(4, SimController, SimFault.replace, 2),
    SimFaultKind(3, SimController, SimFault.grow, 6),
    SimFaultKind(3, SimController, SimFault.interrupt_change, 2),
    SimFaultKind(3, SimController, SimFault.fill, 6),
    SimFaultKind(3, SimController, SimFault.slow_disk, 6),
    SimFaultKind(3, SimController, SimFault.skew, 20),
    SimFaultKind(5, SimWorker, SimFault.kill, 18),
    SimFaultKind(3, SimWorker, SimFault.pause, 20),
    SimFaultKind(4, SimWorker, SimFault.kill_keeper, 0),
    SimFaultKind(2, SimWorker, SimFault.pause_keeper, 16),
    SimFaultKind(3, SimWorker, SimFault.cut_power, 12),
    SimFaultKind(3, SimWorker, SimFault.wipe_worker, 2),
    SimFaultKind(5, SimWorker, SimFault.isolate, 25),
    SimFaultKind(3, SimWorker, SimFault.one_way, 20),
    SimFaultKind(2, SimWorker, SimFault.delay, 8),
    SimFaultKind(3, SimWorker, SimFault.drop, 5),
    SimFaultKind(3, SimWorker, SimFault.shut_down, 8),
    SimFaultKind(4, SimWorker, SimFault.fail_starts, 10),
    SimFaultKind(1, SimWorker, SimFault.hold_memory, 10),
    SimFaultKind(2, SimWorker, SimFault.fill, 5),
    SimFaultKind(2, SimWorker, SimFault.slow_disk, 6),
    SimFaultKind(2, SimWorker, SimFault.skew, 20),
)


class Storm:
    def __init__(self, cluster: SimCluster, rng: random.Random) -> None:
        self._cluster, self._rng = cluster, rng
        self._kinds = rng.sample(KINDS, round(KINDS_KEPT * len(KINDS)))
        self._disk_lock, self._operator = asyncio.Lock(), Operator(cluster)
        self.blows: list[asyncio.Task[None]] = []

    async def rage(self, seconds: float) -> None:
        """Some blows come hard on the heels of the last. A few may still be healing when this returns."""
        rng, loop = self._rng, self._cluster.network
        began, at = loop.now, FIRST_BLOW
        for number in range(1, int(seconds * 10)):
            if at >= seconds:
                break
            await asyncio.sleep(began + at - loop.now)
            self.blows.append(asyncio.create_task(self._deal(random.Random(rng.random()), seconds - at)))
            gap = rng.uniform(0, 1) if rng.random() < 0.4 else rng.uniform(2, 8)
            # However the dice fall, the run gets the faults that it needs.
            at = min(at + gap, FIRST_BLOW + number * MEAN_INTERVAL)
        await asyncio.sleep(began + seconds - loop.now)

    async def _deal(self, rng: random.Random, left: float) -> None:
        cluster = self._cluster
        (kind,) = rng.choices(self._kinds, [kind.weight for kind in self._kinds])
        if rng.random() < 0.5:
            await cluster.referee.wait_for(rng.choice(get_args(Moment)), AIM_SECONDS)
            await asyncio.sleep(rng.choice((0, 0.002, 0.02)) * rng.random())
        node = rng.choice([node for node in (*cluster.members, *cluster.workers) if isinstance(node, kind.role)])
        if kind.role is SimController and rng.random() < 0.4:
            node = cluster.last_leader() or node
        elif kind.role is SimWorker and rng.random() < 0.6:
            node = max(cluster.workers, key=lambda worker: len(worker.host.tasks))
        longest = min(kind.longest, BRIEF) if rng.random() < 0.3 else kind.longest
        await kind.strike(
            SimFault(cluster, self._disk_lock, self._operator, rng, min(rng.uniform(0, longest), left)), node
        )
