"""One seed, from bootstrap to verdict: load and faults for a time, then heal, drain and check."""

import asyncio
import gc
import hashlib
import logging
import random
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import msgspec
from msgspec.structs import replace

from hasched.controller.hostpools.policy import LONGEST_PAUSE
from hasched.sim.reader import Recording
from hasched.sim.replay import Replay
from hasched.state import digest
from hasched_soak.clients import Clients, Json, final_of, needs_attempts
from hasched_soak.evidence import Demands, Evidence, Plan, Promise, ReplicaDigest, Step
from hasched_soak.pools import PoolUser
from hasched_soak.report import Case, judge
from hasched_soak.rules import OrdinaryUsers
from hasched_soak.schedules import ScheduleUser
from hasched_soak.sim import http, pools
from hasched_soak.sim.bugs import BUGS
from hasched_soak.sim.cluster import SimCluster
from hasched_soak.sim.faults import Storm
from hasched_soak.sim.host import command_of
from hasched_soak.sim.loop import Livelock
from hasched_soak.sim.membership import watching_changes
from hasched_soak.sim.variety import Variety
from hasched_soak.sweeps import SweepUser
from hasched_soak.workload import MixedLoad

CLIENTS = 3
IN_FLIGHT, LONGEST_JOB = 12, 16.0
PATIENCE = 60.0
DRAIN_SECONDS = 240.0
POOL_SECONDS = LONGEST_PAUSE + PATIENCE
POLL_SECONDS = 1.0
COLLECT_SECONDS = 300.0
_LOGGERS = ("hasched", "hasched_raft")


class SeedResult(NamedTuple):
    case: Case
    evidence: Evidence
    log: list[str]
    """What every process said and every task did, with the faults and the findings, in order."""


class _Stuck(Exception):
    pass


def demands(seconds: float) -> Demands:
    return Demands(faults=int(seconds / 5), jobs=int(seconds / 10), reads=int(seconds / 4))


def simulate(seed: int, seconds: float, bugs: Sequence[str] = (), *, timeline: bool = False) -> SeedResult:
    began, rng = time.perf_counter(), random.Random(f"sim {seed}")
    variety = Variety.draw(rng)
    evidence = Evidence(site=variety.site, demands=demands(seconds))
    cluster = SimCluster(variety, evidence, rng)
    cluster.referee.say("seed", f"{seed}: {variety}")
    trial = _Trial(cluster, rng)
    with _surroundings(variety, bugs), watching_changes(cluster):
        trial.play(seconds)
        figures = _replay(cluster) | cluster.referee.counts | {"virtual_seconds": round(evidence.end, 1)}
    words = ["hasched soak sim --seed", str(seed), f"--duration {seconds:g}s", *(f"--plant {bug}" for bug in bugs)]
    case = judge(f"seed {seed}", evidence, 0, " ".join(words), timeline=timeline, partial=not trial.complete)
    trace = hashlib.sha256(msgspec.json.encode((evidence, cluster.referee.lines, trial.callbacks))).hexdigest()[:16]
    took = round(time.perf_counter() - began, 2)
    case = replace(case, seconds=took, figures=case.figures | figures, note=f"trace {trace}")
    return SeedResult(case, evidence, cluster.referee.lines)


@contextmanager
def _surroundings(variety: Variety, bugs: Sequence[str]) -> Iterator[None]:
    """The few places in which the product would look past its event loop, and the planted bugs."""
    with ExitStack() as stack:
        stack.enter_context(patch("hasched.controller.api.route.time", SimpleNamespace(thread_time=float)))
        stack.enter_context(patch("hasched.controller.api.access.peer_of", http.peer_of))
        stack.enter_context(patch("hasched.state.store.KEEP_ENDED", variety.keep_ended))
        stack.enter_context(patch("hasched.controller.workers.attendance.GONE_AFTER", variety.site.gone_after))
        stack.enter_context(patch("hasched.controller.api.join._certify", pools.certify))
        for name in bugs:
            stack.enter_context(BUGS[name].plant())
        # Finalizers must not run at times that the seed does not settle.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            stack.enter_context(patch.multiple(logger, handlers=[handler], propagate=False))
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
        yield


class _Trial:
    def __init__(self, cluster: SimCluster, rng: random.Random) -> None:
        self.complete = False
        self.callbacks = 0
        self._cluster, self._evidence, self._referee = cluster, cluster.evidence, cluster.referee
        self._loop, self._rng = cluster.network, rng
        self._probes: list[asyncio.Task[None]] = []

    def play(self, seconds: float) -> None:
        try:
            with _logging_to(self._referee), suppress(_Stuck):
                self._loop.play(self._run(seconds))
        except Livelock as error:
            self._referee.find("P8", "livelock", str(error))
        finally:
            self._evidence.end, self.callbacks = self._loop.now, self._loop.callbacks
            self._collect()
            with _logging_to(logging.NullHandler()), self._referee.looking_away():
                self._loop.wind_up()

    def _collect(self) -> None:
        """With the collector off, all that the run has made since the last time is in its youngest generation."""
        self._loop.drop_finished()
        gc.collect(0)

    async def _keep_collecting(self) -> None:
        while True:
            await asyncio.sleep(COLLECT_SECONDS)
            self._collect()

    @asynccontextmanager
    async def _within(self, seconds: float, promise: Promise, rule: str, what: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            self._referee.find(promise, rule, f"{what} after {seconds:g} s without a new fault")
            raise _Stuck from None

    async def _run(self, seconds: float) -> None:
        cluster, rng = self._cluster, self._rng
        for node in cluster.nodes:
            node.start()
        self._loop.create_task(self._keep_collecting())
        clients = Clients(cluster.gateway, self._evidence, random.Random(rng.random()), self._loop.time, command_of)
        workload = MixedLoad(cluster.site, random.Random(rng.random()), "", IN_FLIGHT, LONGEST_JOB)
        storm, stop = Storm(cluster, random.Random(rng.random())), asyncio.Event()
        load = asyncio.create_task(clients.run(workload, stop, CLIENTS, cluster.variety.pause))
        users = OrdinaryUsers(cluster.gateway, self._evidence, random.Random(rng.random()), self._loop.time)
        guests = asyncio.create_task(users.run(stop))
        burster = PoolUser(cluster.gateway, cluster.site, random.Random(rng.random()), command_of)
        bursts = asyncio.create_task(burster.run(stop))
        timed = asyncio.create_task(
            ScheduleUser(cluster.gateway, self._evidence, random.Random(rng.random())).run(stop)
        )
        sweeper = SweepUser(cluster.gateway, self._evidence, random.Random(rng.random()), self._loop.time)
        sweeps = asyncio.create_task(sweeper.run(stop))
        probing = asyncio.create_task(self._keep_probing(clients))
        await storm.rage(seconds)
        stop.set()
        probing.cancel()
        async with self._within(PATIENCE, "P8", "unrecovered", "the cluster has not recovered"):
            await asyncio.gather(*storm.blows)
        healed = self._loop.now
        async with self._within(PATIENCE, "P8", "unavailable", "writes still fail"):
            await asyncio.gather(load, guests, sweeps, *self._probes)
        async with self._within(PATIENCE, "P8", "schedule_stalled", "a schedule still gives no job"):
            await timed
        async with self._within(POOL_SECONDS, "P8", "pool_stalled", "jobs still wait for the pool's hosts"):
            cluster.provider.reliable = True
            await bursts
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                while cluster.provider.hosts or any(
                    each.replica and each.replica.state.pool_hosts for each in cluster.members
                ):
                    await asyncio.sleep(POLL_SECONDS)
        await self._drain()
        async with self._within(PATIENCE, "P8", "unavailable", "reads still fail"):
            await self._list()
        self.complete = True
        self._referee.counts["longest_drain_seconds"] = round(self._loop.now - healed)
        await self._compare_replicas()

    async def _keep_probing(self, clients: Clients) -> None:
        while True:
            await self._referee.wait_for("peril")
            self._probes.append(asyncio.create_task(self._probe(clients, f"probe{len(self._probes) + 1}")))

    async def _probe(self, clients: Clients, name: str) -> None:
        """Writes at the latest leader and at once reads everywhere else, which the load would seldom do just then."""
        leader = self._cluster.last_leader() or self._cluster.controllers[0]
        write = Step(op="submit", key=name, plans=(Plan(name=name, hold=True, runnable=False),))
        call = await clients.call(name, write, leader.name)
        for id_ in (call if call.reply.settled else await clients.settle(name, write)).reply.ids:
            # For the checker, a read comes after a write only if some time lies between them.
            await asyncio.sleep(0.001)
            read, others = Step(op="read", job=id_, name=name), set(self._cluster.site.controllers) - {leader.name}
            await asyncio.gather(*(clients.call(name, read, other) for other in sorted(others)))

    async def _listing(self, **query: str) -> list[Json]:
        rows: list[Json] = []
        cursor: str | None = ""
        while cursor is not None:
            page = await self._cluster.get("/v1/jobs", limit="1000", cursor=cursor, **query)
            rows, cursor = rows + page["jobs"], page["next"]
        return rows

    async def _drain(self) -> None:
        """Jobs that are left after the deadline are for the checker to name."""
        idle = {plan.name for call in self._evidence.calls for plan in call.step.plans if not plan.runnable}
        try:
            async with asyncio.timeout(DRAIN_SECONDS):
                while any(row["name"] not in idle for row in await self._listing(state="active")):
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            self._referee.find("P8", "undrained", f"jobs are still active after {DRAIN_SECONDS:g} s without a fault")
            return
        async with self._within(PATIENCE, "P8", "worker_unusable", "a worker is not up and empty"):
            while not await self._workers_are_free():
                await asyncio.sleep(POLL_SECONDS)

    async def _workers_are_free(self) -> bool:
        views = (await self._cluster.get("/v1/workers"))["workers"]
        used = any(view["used_cpus"] or view["used_gpus"] or view["jobs"] for view in views)
        return not used and [view["state"] for view in views] == ["up"] * len(self._cluster.workers)

    async def _list(self) -> None:
        cluster, evidence = self._cluster, self._evidence
        rows = {row["id"]: row for expand in "01" for row in await self._listing(expand=expand)}
        for row in rows.values():
            final = final_of(row)
            detailed = needs_attempts(final)
            evidence.finals.append(final_of(await cluster.get(f"/v1/jobs/{final.id}")) if detailed else final)
        evidence.config_version = (await cluster.get("/v1/config"))["version"]
        evidence.listed = self._loop.now
        await asyncio.sleep(0.1)
        for task in [task for worker in cluster.workers for task in worker.host.tasks]:
            task.mark("alive")

    async def _compare_replicas(self) -> None:
        controllers = self._cluster.controllers
        async with self._within(PATIENCE, "P6", "never_compared", "the replicas are not at one index"):
            while len({each.replica.applied if each.replica else each.name for each in controllers}) > 1:
                await asyncio.sleep(POLL_SECONDS / 10)
        for replica in filter(None, (each.replica for each in controllers)):
            self._referee.validate(replica.name, replica.state)
            if left := pools.records_left(replica.state):
                self._referee.find("P5", "host_remembered", f"the pool is idle, and {replica.name} still has {left}")
            self._evidence.digests.append(ReplicaDigest(replica.name, replica.applied, digest(replica.state)))


def _replay(cluster: SimCluster) -> dict[str, float]:
    """P9, for the seeds that record."""
    recordings = {each.name: each.recording.data for each in cluster.controllers if each.recording}
    decisions = 0
    for name, data in recordings.items():
        with tempfile.NamedTemporaryFile(prefix="hasched-soak-") as file:
            file.write(data)
            file.flush()
            replay = Replay(Recording([Path(file.name)], lambda why: cluster.referee.find("P9", "torn", why)))
            while replay.upcoming() is not None:
                step = replay.step()
                decisions += len(step.decisions or ())
                if step.difference:
                    cluster.referee.find("P9", "replay_differs", f"in the recording of {name}: {step.difference}")
                    break
    if recordings and cluster.evidence.marks and not decisions:
        cluster.referee.find("P9", "nothing_recorded", "jobs ran, and no recording holds a decision")
    return {"recordings_verified": len(recordings), "decisions_replayed": decisions} if recordings else {}
