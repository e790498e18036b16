"""`hasched soak chaos`: overlapping random faults under a mixed load; then heal, drain and check.

The seed settles the schedule: when each fault strikes, its kind, its length and the role that it aims at. Who holds
that role at the time, and all else that depends on timing, differs from run to run.
"""

import argparse
import asyncio
import fnmatch
import random
import signal
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hasched.cli.parsing import duration, names
from hasched.model.errors import Invalid
from hasched.persistence.disk import LOG_FILE, SNAPSHOT_FILE
from hasched_soak.attending import RESUME_SECONDS, to_resume
from hasched_soak.clients import ApiRequest, NoAnswer
from hasched_soak.command import progress, suite_parser
from hasched_soak.evidence import Demands, Site
from hasched_soak.pools import PoolUser
from hasched_soak.real import floods, losses, membership
from hasched_soak.real.bugs import EARLY_ARCHIVE
from hasched_soak.real.heavy import HeavyUser
from hasched_soak.real.pools import Provider, sleeper
from hasched_soak.real.rig import CLIENT, MEM_MB, PATIENCE, Broken, Rig
from hasched_soak.real.suite import add_options, case_of, repeat_command, run_suite
from hasched_soak.real.trial import Trial, verify_recordings
from hasched_soak.report import Case
from hasched_soak.schedules import ScheduleUser
from hasched_soak.sweeps import SweepUser

SHORTEST, LONGEST = 20.0, 24 * 3600.0
MEAN_INTERVAL = 4.5
LEAST_FAULTS_PER_SECOND = 300 / 1800
PROGRESS_SECONDS = 10.0
FLOOD_SCALE, FLOOD_PAUSE = 0.1, 4.0
"""Small enough that the faults, and not a lack of cores, decide what happens to the load."""
CALM_FLOODS = 3

Role = Literal["controller", "controllers", "worker", "first worker", "all"]
"""Only one worker's prolog fails, since a job that meets two such hosts is held for good."""
Strike = Callable[[Trial, str, random.Random], AbstractAsyncContextManager[None]]


class FaultKind(NamedTuple):
    weight: float
    role: Role
    strike: Strike
    needs: tuple[str, ...] = ()
    """What it must have to itself: the node's `process` or `clock`, or the one `disk` or `address` to harm.
    One that needs the `cluster` overlaps no other."""
    longest: float = 8.0


class ScheduledFault(NamedTuple):
    at: float
    kind: str
    seconds: float
    seed: int


@asynccontextmanager
async def _hand_over(trial: Trial, node: str, rng: random.Random) -> AsyncIterator[None]:
    with trial.faults.recorded("hand-over", node, control=True), suppress(NoAnswer):
        await trial.rig.gateway.send(node, ApiRequest("POST", "/v1/leader/transfer", {}))
    yield


def _replace(trial: Trial, node: str, rng: random.Random) -> AbstractAsyncContextManager[None]:
    return membership.replaced(trial, node, dead=rng.random() < 0.5)


def _grow(trial: Trial, node: str, rng: random.Random) -> AbstractAsyncContextManager[None]:
    return membership.grown(trial, leads=rng.random() < 0.5)


def _unreachable(trial: Trial, node: str, rng: random.Random) -> AbstractAsyncContextManager[None]:
    return trial.faults.close_ports(_last_leader(trial) or node)


def _last_leader(trial: Trial) -> str | None:
    leaders = trial.evidence.leaders
    return leaders[-1].leader if leaders and leaders[-1].leader in trial.site.controllers else None


def _peer(trial: Trial, node: str, rng: random.Random) -> list[str]:
    return [rng.choice([name for name in trial.site.controllers if name != node])]


def _one_way(trial: Trial, node: str, rng: random.Random) -> AbstractAsyncContextManager[None]:
    return trial.faults.partition(node, (), "in" if rng.random() < 0.5 else "out")


def _skew(trial: Trial, node: str, rng: random.Random) -> AbstractAsyncContextManager[None]:
    return trial.faults.skew(node, rng.choice((-3600, -30, 30, 3600)))


_PROCESS, _DISK = ("process",), ("disk", "process")
KINDS: dict[str, FaultKind] = {
    "kill controller": FaultKind(8, "controller", lambda t, node, _: t.faults.kill(node), _PROCESS, 5),
    "stop controller": FaultKind(2, "controller", lambda t, n, _: t.faults.kill(n, number=signal.SIGTERM), _PROCESS, 3),
    "pause controller": FaultKind(7, "controller", lambda t, node, _: t.faults.pause(node), _PROCESS),
    "kill scheduler": FaultKind(4, "controller", lambda t, node, _: t.faults.kill_scheduler(node), _PROCESS, 1),
    "pause scheduler": FaultKind(2, "controller", lambda t, node, _: t.faults.pause_scheduler(node), _PROCESS),
    "hand over": FaultKind(2, "controller", _hand_over, (), 1),
    "isolate controller": FaultKind(6, "controller", lambda t, node, _: t.faults.partition(node)),
    "cut one link": FaultKind(4, "controller", lambda t, node, rng: t.faults.partition(node, _peer(t, node, rng))),
    "one-way controller": FaultKind(6, "controller", _one_way),
    "lose answers": FaultKind(3, "controller", lambda t, node, _: t.faults.partition(node, [CLIENT], "out"), (), 5),
    "delay controller": FaultKind(4, "controller", lambda t, node, rng: t.faults.delay(node, rng.uniform(0.02, 0.4))),
    "drop controller": FaultKind(4, "controller", lambda t, node, _: t.faults.drop(node), (), 5),
    "wipe controller": FaultKind(3, "controller", lambda t, node, _: t.faults.wipe_controller(node), _DISK, 3),
    "corrupt log": FaultKind(1.5, "controller", lambda t, node, _: t.faults.corrupt(node, LOG_FILE), _DISK, 2),
    "corrupt snapshot": FaultKind(
        1.5, "controller", lambda t, node, _: t.faults.corrupt(node, SNAPSHOT_FILE), _DISK, 2
    ),
    "fill controller": FaultKind(3, "controller", lambda t, node, _: t.faults.fill_disk(node), _PROCESS),
    "skew controller": FaultKind(3, "controller", _skew, ("clock",), 20),
    "replace controller": FaultKind(3, "controller", _replace, _DISK, 3),
    "add and remove controller": FaultKind(3, "controller", _grow, ("disk",), 12),
    "change cut short": FaultKind(1.5, "controllers", lambda t, *_: membership.change_cut_short(t), _DISK, 2),
    "change at new leader": FaultKind(1.5, "controllers", lambda t, *_: membership.change_at_new_leader(t), _DISK, 1),
    "rejoin after change": FaultKind(1.5, "controller", lambda t, n, _: membership.rejoin_after_change(t, n), _DISK, 2),
    "roll back controller": FaultKind(2, "controller", lambda t, node, _: losses.rolled_back(t, node), _DISK),
    "recover": FaultKind(1, "all", lambda t, *_: losses.recovered(t), ("cluster",), 3),
    "unreachable leader": FaultKind(3, "controller", _unreachable, ("address",), 5),
    "kill agent": FaultKind(5, "worker", lambda t, node, _: t.faults.kill(node), _PROCESS),
    "pause agent": FaultKind(3, "worker", lambda t, node, _: t.faults.pause(node), _PROCESS, 24),
    "kill keeper": FaultKind(2, "worker", lambda t, node, _: t.faults.kill_keeper(node), _PROCESS, 1),
    "pause keeper": FaultKind(2, "worker", lambda t, node, _: t.faults.pause_keeper(node), _PROCESS),
    "crash host": FaultKind(2, "worker", lambda t, node, _: t.faults.crash_host(node), _PROCESS, 20),
    "shut down host": FaultKind(2, "worker", lambda t, node, _: t.faults.shut_down(node), _PROCESS),
    "fail prolog": FaultKind(1.5, "first worker", lambda t, node, _: t.faults.fail_starts(node, "prolog"), _PROCESS),
    "fail starts": FaultKind(1.5, "worker", lambda t, node, _: t.faults.fail_starts(node, "tmp_dir"), _PROCESS),
    "corrupt journal": FaultKind(1, "worker", lambda t, n, _: t.faults.crash_host(n, damage_journal=True), _PROCESS, 2),
    "wipe worker": FaultKind(1.5, "worker", lambda t, node, _: t.faults.wipe_worker(node), _PROCESS, 2),
    "fill worker": FaultKind(2, "worker", lambda t, node, _: t.faults.fill_worker_disk(node), _PROCESS),
    "isolate worker": FaultKind(5, "worker", lambda t, node, _: t.faults.partition(node), (), 28),
    "one-way worker": FaultKind(3, "worker", _one_way, (), 24),
    "delay worker": FaultKind(2, "worker", lambda t, node, rng: t.faults.delay(node, rng.uniform(0.05, 1.0))),
    "drop worker": FaultKind(3, "worker", lambda t, node, _: t.faults.drop(node), (), 5),
    "skew worker": FaultKind(2, "worker", _skew, ("clock",), 20),
    "kill everything": FaultKind(1.5, "all", lambda t, _, __: t.faults.kill(*t.rig.nodes), _PROCESS, 4),
}


def schedule(seed: int, seconds: float, kinds: Sequence[str] = tuple(KINDS)) -> list[ScheduledFault]:
    """Some blows come hard on the heels of the last, to strike while the cluster recovers."""
    rng, blows, at = random.Random(f"chaos {seed}"), [], 2.0
    while at < seconds:
        (name,) = rng.choices(kinds, [KINDS[each].weight for each in kinds])
        blows.append(ScheduledFault(at, name, rng.uniform(0.3, KINDS[name].longest), rng.getrandbits(32)))
        gap = rng.uniform(0, 1) if rng.random() < 0.3 else rng.uniform(3, 9)
        # However the dice fall, the run gets the faults that it needs.
        at = min(at + gap, (len(blows) + 1) * MEAN_INTERVAL)
    return blows


class _Chaos:
    def __init__(self, trial: Trial, seed: int, seconds: float, kinds: Sequence[str]) -> None:
        self._trial, self._seed, self._seconds, self._kinds = trial, seed, seconds, kinds
        self._gate, self._under_way = asyncio.Lock(), set[asyncio.Future[None]]()
        self._locks: dict[str, asyncio.Lock] = {}

    async def run(self) -> None:
        trial, rig = self._trial, self._trial.rig
        reporter, stop = asyncio.create_task(self._report()), asyncio.Event()
        await (heavy := HeavyUser(trial, FLOOD_SCALE)).sign_in()
        bodies = cycle(random.Random(self._seed).sample(floods.ALL, len(floods.ALL)))
        burster = PoolUser(trial, trial.site, random.Random(self._seed), sleeper)
        timed = ScheduleUser(trial, trial.evidence, random.Random(self._seed))
        sweeper = SweepUser(trial, trial.evidence, random.Random(self._seed), rig.now)
        others = trial.ordinary_users, burster, timed, sweeper
        users = asyncio.gather(*(each.run(stop) for each in others), _keep_flooding(heavy, bodies, stop))
        try:
            async with trial.load(clients=4, pause=0.25, in_flight=20, longest=25), asyncio.TaskGroup() as group:
                began = rig.now()
                for blow in schedule(self._seed, self._seconds, self._kinds):
                    await asyncio.sleep(began + blow.at - rig.now())
                    group.create_task(self._deal(blow))
                await asyncio.sleep(began + self._seconds - rig.now())
            stop.set()
            if not (await asyncio.wait([users], timeout=2 * PATIENCE))[0]:
                raise Broken("P8", "unavailable", "ordinary users still get no answer, long after the last fault")
            users.result()
        finally:
            reporter.cancel()
            users.cancel()
        progress("healed; draining")
        # A job's wait counts against the heavy user only on a cluster that is whole, and has a CPU for it.
        await rig.settled()
        await trial.run_dry()
        await Provider(rig.folder).close_books(trial)
        await asyncio.sleep(max(each.end for each in trial.evidence.faults) + trial.site.slack - rig.now())
        for body in islice(bodies, CALM_FLOODS):
            await heavy.flood(body)

    async def _deal(self, blow: ScheduledFault) -> None:
        async with self._gate:
            if "cluster" in KINDS[blow.kind].needs:
                await asyncio.gather(*self._under_way)
                await self._strike(blow)
                return
            self._under_way.add(task := asyncio.create_task(self._strike(blow)))
            task.add_done_callback(self._under_way.discard)
        await task

    async def _strike(self, blow: ScheduledFault) -> None:
        kind, rng = KINDS[blow.kind], random.Random(blow.seed)
        nodes = await self._targets(kind.role, rng)
        # One order for all, so that no two blows wait for each other.
        locks = sorted(
            {need if need in ("disk", "address") else f"{need} {node}" for need in kind.needs for node in nodes}
        )
        async with AsyncExitStack() as stack:
            for name in locks:
                await stack.enter_async_context(self._locks.setdefault(name, asyncio.Lock()))
            async with kind.strike(self._trial, nodes[0], rng):
                await asyncio.sleep(blow.seconds)

    async def _targets(self, role: Role, rng: random.Random) -> tuple[str, ...]:
        site = self._trial.site
        if role == "first worker":
            return site.workers[:1]
        if role == "controllers":
            return site.controllers
        if role != "controller":
            return self._trial.rig.nodes if role == "all" else (rng.choice(site.workers),)
        anyone, aims_at_leader = rng.choice(site.controllers), rng.random() < 0.35
        return ((_last_leader(self._trial) if aims_at_leader else None) or anyone,)

    async def _report(self) -> None:
        evidence, rig = self._trial.evidence, self._trial.rig
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            evidence.marks += rig.jobs.new_marks()
            ended = sum(mark.kind == "end" for mark in evidence.marks)
            good = sum(call.acknowledged for call in evidence.calls)
            leader = evidence.leaders[-1].leader if evidence.leaders else None
            progress(
                f"{rig.now() - evidence.start:5.0f} of {self._seconds:.0f} s: {len(evidence.faults)} faults, "
                f"{ended} tasks ended, {good} of {len(evidence.calls)} calls acknowledged, leader {leader or 'none'}"
            )


async def _keep_flooding(heavy: HeavyUser, bodies: Iterator[floods.Body], stop: asyncio.Event) -> None:
    while not stop.is_set():
        # Overlapping faults may leave no leader for longer than the harness otherwise waits.
        with suppress(Broken):
            await heavy.flood(next(bodies), probing=False)
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), FLOOD_PAUSE)


async def _resume_drained(trial: Trial) -> None:
    while True:
        await asyncio.sleep(RESUME_SECONDS)
        with suppress(Broken):
            if names := to_resume((await trial.rig.ask("GET", "/v1/workers"))["workers"], trial.evidence.faults):
                await trial.rig.ask("POST", "/v1/workers/resume", {"names": names})


def chosen(patterns: list[str]) -> list[str]:
    dashed = {kind.replace(" ", "-"): kind for kind in KINDS}
    for pattern in patterns:
        if not fnmatch.filter(dashed, pattern):
            raise Invalid(f"no fault is called {pattern!r}; there are {', '.join(dashed)}")
    return [kind for name, kind in dashed.items() if any(fnmatch.fnmatchcase(name, each) for each in patterns or ["*"])]


def demands(seconds: float) -> Demands:
    return Demands(faults=int(seconds * LEAST_FAULTS_PER_SECOND), jobs=int(seconds / 2), reads=int(seconds))


async def _run(options: argparse.Namespace, folder: Path, cases: list[Case]) -> None:
    seconds = options.duration
    progress(f"chaos with seed {options.seed} for {seconds:g} s, in {folder}")
    async with Rig.running(
        folder,
        Site(mem_mb=MEM_MB, pool=Provider(folder).install()),
        options.plant + ["archive-early"] * options.archive_early,
    ) as rig:
        trial = Trial(rig, "x-", random.Random(options.seed), demands(seconds))
        resuming = asyncio.create_task(_resume_drained(trial))
        try:
            await trial.carry_out(_Chaos(trial, options.seed, seconds, chosen(options.only)).run)
        finally:
            resuming.cancel()
        progress("replaying the recordings")
        violations, figures = await verify_recordings(rig)
    trial.evidence.findings += violations
    words = ["--duration", f"{seconds:g}s", *["--archive-early"] * options.archive_early]
    words += ["--only", ",".join(options.only)] * bool(options.only)
    case = case_of(trial, "chaos", repeat_command("chaos", options, *words))
    cases.append(replace(case, figures=case.figures | figures))


def main(argv: list[str]) -> int:
    parser = suite_parser(
        "chaos",
        "Starts a cluster on loopback, puts a mixed load on it, and deals it overlapping random faults.\n"
        "Then it heals, drains and checks every promise. It needs no root, and touches no other cluster.",
        "hasched soak chaos --seed 1 --duration 30m --out results",
    )
    parser.add_argument("--duration", type=duration, default=60.0, metavar="T", help="of the faults; default: 60s")
    parser.add_argument(
        "--archive-early",
        action="store_true",
        help=f"keep only {EARLY_ARCHIVE} ended jobs in memory, so that even a short run works the history",
    )
    parser.add_argument(
        "--only", action="extend", type=names, default=[], metavar="FAULT", help="names or patterns, with commas"
    )
    add_options(parser)
    options = parser.parse_args(argv)
    chosen(options.only)
    if not SHORTEST <= options.duration <= LONGEST:
        raise Invalid(f"--duration must be from {SHORTEST:g}s to 24h; a shorter run would show nothing")
    return run_suite("chaos", options, partial(_run, options))
