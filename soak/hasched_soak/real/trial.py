"""One case on a rig: its clients, its faults and its evidence, from the first request to the final listing.

Trials may follow each other on one cluster. Each marks its jobs with a prefix of its own, and leaves none active.
"""

import asyncio
import json
import random
import sqlite3
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from hasched.model.levels import LEVEL
from hasched.persistence.disk import SNAPSHOT_FILE
from hasched.persistence.snapshots import Snapshots
from hasched.state import digest as digest_of
from hasched_soak.clients import ApiAnswer, ApiRequest, Clients, Json, NoAnswer, final_of, needs_attempts
from hasched_soak.evidence import Demands, Evidence, LeaderSighting, Promise, ReplicaDigest, Violation
from hasched_soak.real.faults import Faults
from hasched_soak.real.rig import PATIENCE, Broken, Rig, until
from hasched_soak.rules import OrdinaryUsers
from hasched_soak.workload import MixedLoad, config_text

WATCH_SECONDS = 0.3
DIGEST_SECONDS = 5.0
DRAIN_SECONDS = 120.0
STRAGGLER_SECONDS = 15.0


class Trial:
    """Gathers a case's evidence: it watches leaders and digests meanwhile, then drains the cluster and lists its jobs.

    A failure on the way becomes a finding and not an exception, so that the evidence up to it is still judged.
    """

    def __init__(self, rig: Rig, prefix: str, rng: random.Random, demands: Demands) -> None:
        self.rig, self.site, self.prefix, self.rng = rig, rig.site, prefix, rng
        self.evidence = Evidence(site=rig.site, demands=demands, start=rig.now())
        self.clients = Clients(self, self.evidence, random.Random(rng.random()), rig.now, rig.jobs.command)
        self.faults = Faults(rig, self.evidence.faults, random.Random(rng.random()))
        self.ordinary_users = OrdinaryUsers(self, self.evidence, random.Random(f"users {prefix}"), rig.now, prefix)
        self.flood_scale = 1.0
        self.level = LEVEL
        """The lowest that the cluster may be at."""
        self._loads = count(1)
        self.complete = False
        """It came to its final listing, without which only its findings count."""

    async def send(self, controller: str, request: ApiRequest) -> ApiAnswer:
        return await self.rig.gateway.send(controller, request)

    def find(self, promise: Promise, rule: str, detail: str) -> None:
        self.evidence.findings.append(Violation(promise, rule, detail, self.rig.now()))

    async def carry_out(self, body: Callable[[], Awaitable[object]]) -> None:
        """Runs the body, drains the cluster and completes the evidence."""
        watcher = asyncio.create_task(self._watch())
        try:
            await body()
            await self._conclude()
            if watcher.done():
                watcher.result()
        except* Exception as errors:
            for error in _leaves(errors):
                self._note_failure(error)
        finally:
            watcher.cancel()
            self.evidence.end = self.rig.now()
        self.evidence.marks += self.rig.jobs.new_marks()
        self.evidence.findings += self.rig.take_findings()

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, Broken):
            self.find(error.promise, error.rule, str(error))
        else:
            # Such as an answer of a shape that nobody expected. In the log it is a finding, and the suite goes on.
            self.rig.note("".join(traceback.format_exception(error)))

    @asynccontextmanager
    async def load(self, clients: int, pause: float, in_flight: int, longest: float) -> AsyncIterator[None]:
        """The mixed load runs meanwhile. Faults must have healed by the end."""
        prefix = f"{self.prefix}{next(self._loads)}-"
        workload = MixedLoad(self.site, random.Random(self.rng.random()), prefix, in_flight, longest, self.level)
        stop = asyncio.Event()
        task = asyncio.create_task(self.clients.run(workload, stop, clients, pause))
        try:
            yield
            stop.set()
            if not (await asyncio.wait([task], timeout=PATIENCE))[0]:
                raise Broken("P8", "unavailable", f"writes still fail {PATIENCE:g} s after the last fault")
            task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def listing(self, **query: str) -> list[Json]:
        rows: list[Json] = []
        query = {"search": self.prefix, "limit": "1000"} | query
        while True:
            page = await self.rig.ask("GET", "/v1/jobs", **query)
            rows += page["jobs"]
            if not page["next"]:
                return rows
            query["cursor"] = page["next"]

    async def _watch(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch_leaders())
            while True:
                # Wiping a disk can cure a replica that went astray, so the end is too late for the only look.
                await asyncio.sleep(DIGEST_SECONDS)
                began = self.rig.now()
                await self._take_digests(DIGEST_SECONDS)
                # A large state takes long to hash, and the harness must not become the load.
                await asyncio.sleep(4 * (self.rig.now() - began))

    async def _watch_leaders(self) -> None:
        evidence = self.evidence
        while True:
            leader, term = await self.rig.leadership()
            if not evidence.leaders or (evidence.leaders[-1].leader, evidence.leaders[-1].term) != (leader, term):
                evidence.leaders.append(LeaderSighting(self.rig.now(), leader, term))
            await asyncio.sleep(WATCH_SECONDS)

    async def compare_replicas(self) -> None:
        await until("the replicas to reach one index", lambda: self._take_digests(PATIENCE), "P6")

    async def compare_snapshots(self) -> None:
        """Of a cluster at rest. The harness hashes what each controller has stored, so any releases can be compared."""

        async def probe() -> bool:
            rig = self.rig
            digests = [await asyncio.to_thread(_stored_digest, name, rig.home(name)) for name in self.site.controllers]
            self.evidence.digests += digests
            return len({digest.applied for digest in digests}) == 1

        await until("the snapshots to reach one index", probe, "P6")

    async def _take_digests(self, seconds: float) -> bool:
        """Whether every controller answered for the same index. The last release hashes in a way of its own."""
        comparable = set(self.site.controllers) - self.rig.runs_release

        async def ask(name: str) -> ReplicaDigest | None:
            with suppress(NoAnswer, TimeoutError):
                async with asyncio.timeout(seconds):
                    status, body = await self.rig.observer.send(name, ApiRequest("GET", "/v1/digest"))
                    return ReplicaDigest(name, body["applied"], body["digest"]) if status == 200 else None
            return None

        digests = [digest for digest in await asyncio.gather(*map(ask, self.site.controllers)) if digest]
        self.evidence.digests += [digest for digest in digests if digest.controller in comparable]
        return len(digests) == len(self.site.controllers) and len({digest.applied for digest in digests}) == 1

    async def _conclude(self) -> None:
        rig, evidence = self.rig, self.evidence
        await rig.settled()
        await self.run_dry()
        rows = {row["id"]: row for expand in "01" for row in await self.listing(expand=expand)}
        for row in rows.values():
            final = final_of(row)
            detailed = needs_attempts(final)
            evidence.finals.append(final_of(await rig.ask("GET", f"/v1/jobs/{final.id}")) if detailed else final)
        evidence.config_version = (await rig.ask("GET", "/v1/status"))["config_version"]
        evidence.listed = rig.now()
        await self.compare_replicas()
        self.complete = True
        await self._tidy_up()

    async def run_dry(self) -> None:
        """What is left after a deadline is for the checker to name."""
        calls = self.evidence.calls
        idle = {plan.name for call in calls for plan in call.step.plans if not plan.runnable}

        async def no_jobs() -> bool:
            return all(row["name"] in idle for row in await self.listing(state="active"))

        async def no_processes() -> bool:
            return not self.rig.jobs.alive()

        try:
            await until("the drain", no_jobs, seconds=DRAIN_SECONDS)
        except Broken as error:
            self.find(error.promise, "undrained", str(error))
            return
        try:
            await until("the last processes", no_processes, seconds=STRAGGLER_SECONDS)
        except Broken:
            self.find("P5", "orphan", f"every job has ended, and processes of {self.rig.jobs.alive()} live on")
        for view in (await self.rig.ask("GET", "/v1/workers"))["workers"]:
            if view["used_cpus"] or view["used_gpus"] or view["jobs"]:
                self.find("P8", "leak", f"every job has ended, and {view['name']} still has resources in use")

    async def _tidy_up(self) -> None:
        if active := [row["id"] for row in await self.listing(state="active")]:
            await self.rig.ask("POST", "/v1/jobs/cancel", {"ids": active})
        await self.rig.ask("PUT", "/v1/config", {"text": config_text(self.site)})


async def verify_recordings(rig: Rig) -> tuple[list[Violation], dict[str, float]]:
    """P9, by `hasched sim --verify` on what every controller recorded, before each wipe of its disk too."""
    for name in rig.site.controllers:
        await rig.stop(name)
        rig.save_recording(name)
    violations, decisions = [], 0
    files = sorted((rig.folder / "recordings").glob("*.rec"))
    for file in files:
        code, output, errors = await rig.command("sim", str(file), "--verify", "--json")
        answer = json.loads(output) if output.startswith("{") else {}
        decisions += answer.get("decisions", 0)
        if code or not answer.get("verified"):
            detail = f"recordings/{file.name}: {answer.get('difference') or errors}"
            violations.append(Violation("P9", "replay_differs", detail[:1000]))
    if not decisions and not violations:
        violations.append(Violation("P9", "nothing_recorded", "no recording holds a decision"))
    return violations, {"recordings_verified": len(files), "decisions_replayed": decisions}


def _stored_digest(controller: str, home: Path) -> ReplicaDigest:
    with TemporaryDirectory() as folder:
        copy = Path(folder, SNAPSHOT_FILE)
        with closing(sqlite3.connect(home / SNAPSHOT_FILE)) as live, closing(sqlite3.connect(copy)) as target:
            live.backup(target)
        with Snapshots(copy) as snapshots:
            state, index, _ = snapshots.load()
    return ReplicaDigest(controller, index, digest_of(state))


def _leaves(errors: ExceptionGroup[Exception]) -> list[Exception]:
    groups = [_leaves(each) if isinstance(each, ExceptionGroup) else [each] for each in errors.exceptions]
    return [error for group in groups for error in group]
