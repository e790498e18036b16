"""Failures of controllers, their disks and their schedulers that users of other schedulers have met."""

import asyncio
import json
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

from hasched.deploy.local import LocalCluster
from hasched.node import pki
from hasched.persistence.disk import DAMAGED, LOG_FILE, SNAPSHOT_FILE
from hasched_soak.clients import Json
from hasched_soak.evidence import Call, Step
from hasched_soak.real import membership
from hasched_soak.real.bugs import MISAPPLIED, POISON
from hasched_soak.real.rig import CLIENT, MISMATCH, Broken, until
from hasched_soak.scenarios.stage import Stage, scenario
from hasched_soak.workload import CAPPED_USER

BURST = 200
HOUR = 3600


async def leader_dies_before_reply(stage: Stage) -> None:
    """The leader dies between commit and reply, and the client retries: one job, the same id."""
    leader, step = await stage.rig.leader(), stage.step("submit", plans=(stage.plan(seconds=0),))
    async with stage.faults.partition(leader, [CLIENT], "out"):
        first_try = asyncio.create_task(stage.clients.call("scenario", step, leader))
        (committed,) = await until("the submit to be committed", stage.listing)
        async with stage.faults.kill(leader):
            stage.rig.network.drop([(CLIENT, leader)])
            stage.expect(not (await first_try).acknowledged, "run", "the first reply was meant to be lost")
            ids = (await stage.do(step)).reply.ids
    stage.expect(ids == (committed["id"],), "P2", f"job {committed['id']} was committed, and the retry got {ids}")


async def leader_dies_after_burst(stage: Stage) -> None:
    """The leader is killed right after a burst of submits: none is missing, and no id is used again."""
    leader = await stage.rig.leader()
    steps = [stage.step("submit", plans=(stage.plan(hold=True, runnable=False),)) for _ in range(BURST + 50)]

    async def send(some: list[Step]) -> list[Call]:
        return await asyncio.gather(*(stage.clients.call("burst", step, leader) for step in some))

    await send(steps[:BURST])
    in_flight = asyncio.create_task(send(steps[BURST:]))
    await asyncio.sleep(0.02)
    async with stage.faults.kill(leader):
        await in_flight
        await stage.serves(stage.site.workers[0])
        for step in steps[BURST:]:
            await stage.do(step)


async def deposed_leader_is_asked(stage: Stage) -> None:
    """A leader that has been cut off or frozen, and replaced, is asked for a job: it gives no stale answer."""
    job = await stage.submit(hold=True, runnable=False)
    read = Step(op="read", job=job.id)
    for value, strike in enumerate((stage.faults.partition, stage.faults.pause), 1):
        old = await stage.rig.leader()
        async with strike(old):
            await stage.other_leader(old)
            await stage.do(stage.step("write", job=job.id, value=value))
            # A frozen leader finds the request waiting when it wakes, still believing that it leads.
            asking = asyncio.create_task(stage.clients.call("scenario", read, old))
            await asyncio.wait([asking], timeout=1)
        await asking
        await stage.rig.rejoined(old)
    await stage.serves(stage.site.workers[0])


async def job_ends_without_controllers(stage: Stage) -> None:
    """A job ends while all controllers are down: its true exit code arrives."""
    job = await stage.submit(code=42)
    await stage.started(job)
    async with stage.faults.kill(*stage.site.controllers):
        stage.finish(job)
        await stage.wrote(job, "end")
    stage.expect((await stage.reaches(job.id, "failed"))["exit_code"] == 42, "P4", "the exit code is not 42")


async def scheduler_dies_at_the_cap(stage: Stage) -> None:
    """The scheduler dies with decisions in flight, at a limit's cap: the limit holds."""
    leader, cpus = await stage.rig.leader(), stage.site.user_cpus // 4
    plans = [stage.plan(user=CAPPED_USER, cpus=cpus, hold=True) for _ in range(12)]
    jobs = await stage.submit_all(plans)
    for wave in (jobs[:6], jobs[6:]):
        await stage.faults.scheduler_pid(leader)
        await stage.rig.ask("GET", "/v1/limits")
        # A commit now takes 0.3 s, so the decisions that follow the release are still on their way at the kill.
        async with stage.faults.delay(leader, 0.15):
            await asyncio.gather(*(stage.do(stage.step("release", job=job.id)) for job in wave))
            await asyncio.sleep(0.1)
            async with stage.faults.kill_scheduler(leader):
                await stage.serves(stage.site.workers[0])
        running = {row["id"] for row in await stage.listing(state="running")}
        stage.expect(len(running) == 4, "P5", f"{len(running)} jobs run under a limit that admits 4")
        stage.finish(*wave)
        for job in wave:
            await stage.reaches(job.id, "done")


async def restart_without_workers(stage: Stage) -> None:
    """Controllers restart while workers are down: allocations equal the sum over live jobs."""
    plans = [stage.plan(cpus=3, gpus=1, licences=1), stage.plan(cpus=5, tasks=3, hosts=3), stage.plan(cpus=7, gpus=2)]
    jobs = await stage.submit_all(plans)
    await stage.started(*jobs)
    async with stage.faults.kill(*stage.site.workers):
        async with stage.faults.kill(*stage.site.controllers):
            pass
        shares = [share for row in await stage.listing(state="running") for share in row["allocation"]]
        for view in (await stage.rig.ask("GET", "/v1/workers"))["workers"]:
            own = [share for share in shares if share["host"] == view["name"]]
            live = (sum(share["cpus"] for share in own), sum(len(share["gpus"]) for share in own))
            used = (view["used_cpus"], view["used_gpus"])
            stage.expect(used == live, "P5", f"{view['name']} is charged {used} for jobs that hold {live}")
        stage.expect(sum(share["cpus"] for share in shares) == 25, "P4", f"the running jobs hold {shares}")
    stage.finish(*jobs)


async def restart_in_every_state(stage: Stage) -> None:
    """A restart with jobs in every state and a record that cannot apply: only that job fails, on all replicas alike."""
    rig, first, second = stage.rig, *stage.site.workers[:2]
    running, suspended, cancelled = await stage.submit_all([stage.plan(only_hosts=(first,)) for _ in range(3)])
    lost = await stage.submit(only_hosts=(second,))
    await stage.started(running, suspended, cancelled, lost)
    await stage.do(stage.step("suspend", job=suspended.id))
    await stage.cancel(cancelled)
    async with stage.faults.kill_keeper(second):
        await stage.reaches(lost.id, "lost")
    jobs = {"running": running, "suspended": suspended, "cancelled": cancelled, "lost": lost}
    jobs["pending"] = await stage.submit(seconds=0, after=running.id)
    jobs["held"] = await stage.submit(hold=True, runnable=False)
    jobs["done"], jobs["failed"] = await stage.submit(seconds=0), await stage.submit(seconds=0, code=3)
    jobs["timeout"] = await stage.submit(time_limit=1.0)
    before = {state: await stage.reaches(job.id, state) for state, job in jobs.items()}
    poisoned = await stage.submit_spec({"command": ["true"], "name": POISON, "hold": True})
    rig.expected_errors.append(POISON)
    async with stage.faults.kill(*stage.site.controllers):
        for name in stage.site.controllers:
            rig.bugs[name].append("poison")
    await rig.ask("POST", "/v1/jobs/release", {"ids": [poisoned]})
    await stage.reaches(poisoned, "failed")
    async with stage.faults.kill(*stage.site.controllers):
        pass
    for state, job in jobs.items():
        now = await stage.show(job.id)
        same = all(now[field] == before[state][field] for field in ("state", "exit_code", "attempt", "allocation"))
        stage.expect(same, "P1", f"job {job.id} was {state} before the restarts, and is {now['state']}")
    await stage.do(stage.step("resume", job=suspended.id))
    stage.finish(running, suspended)


async def block_zeroed(stage: Stage) -> None:
    """A block of one replica's log, and then of its snapshot, is zeroed: it is rebuilt from its peers and can lead."""
    await stage.submit_all([stage.plan(hold=True, runnable=False) for _ in range(BURST)])
    victim = (await stage.followers())[0]
    for file in (LOG_FILE, SNAPSHOT_FILE):
        async with stage.faults.corrupt(victim, file):
            await stage.serves(stage.site.workers[0])
    await stage.make_leader(victim)


async def wipe_while_another_lags(stage: Stage) -> None:
    """A controller's disk is wiped while another lags: those two elect nobody, and nothing is lost."""
    rig, leader = stage.rig, await stage.rig.leader()
    lagging, wiped = await stage.followers()
    async with stage.faults.kill(lagging):
        job = await stage.submit(hold=True, runnable=False)
        await rig.stop(leader)
    with stage.faults.recorded("wipe", wiped, control=True), stage.faults.recorded("kill", leader, control=True):
        await rig.stop(wiped)
        rig.wipe(wiped)
        await rig.start(wiped)
        for name in (lagging, wiped):
            call = await stage.clients.call("scenario", Step(op="read", job=job.id), name)
            stage.expect(not call.acknowledged, "P7", f"{name} answered a read without the only copy of the job")
        stage.expect(not (await rig.leadership())[0], "P1", "a leader was elected that lacks an acknowledged job")
        await rig.start(leader)
        await rig.rejoined(wiped)
    await stage.serves(stage.site.workers[0])


async def leader_disk_fills(stage: Stage) -> None:
    """The leader's disk fills: it acknowledges nothing unsaved, steps down, says why, and can rejoin."""
    rig, leader = stage.rig, await stage.rig.leader()
    steps = [stage.step("submit", plans=(stage.plan(seconds=0),)) for _ in range(5)]

    async def complaint() -> str:
        view = await rig.health(leader)
        return (
            str(view["problem"]) if view and view["role"] == "down" and str(rig.home(leader)) in view["problem"] else ""
        )

    async with stage.faults.fill_disk(leader):
        await asyncio.gather(*(stage.clients.call("scenario", step, leader) for step in steps))
        await until(f"{leader} to name the file that it cannot write", complaint)
        await stage.other_leader(leader)
        await stage.serves(stage.site.workers[0])
    await stage.make_leader(leader)
    for step in steps:
        await stage.do(step)


async def newer_snapshot_format(stage: Stage) -> None:
    """A snapshot of a newer format is refused untouched. (tests/storage/test_database.py migrates older ones.)"""
    rig, victim = stage.rig, (await stage.followers())[0]
    path = rig.home(victim) / SNAPSHOT_FILE
    async with stage.faults.kill(victim, number=signal.SIGTERM):
        _shift_version(path, 1)
        before = path.read_bytes()
        ended = await rig.launch(victim)
        rig.let_end(victim)
        await asyncio.wait([ended], timeout=60)
        if not ended.done():
            raise Broken("P6", "scenario", f"{victim} runs on a snapshot of a newer format")
        await stage.serves(stage.site.workers[0])
        stage.expect(ended.result() and "has format" in rig.log_of(victim)[-500:], "P6", "the refusal names no cause")
        stage.expect(path.read_bytes() == before, "P1", "the newer snapshot was changed")
        _shift_version(path, -1)


def _shift_version(path: Path, change: int) -> None:
    with closing(sqlite3.connect(path)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        database.execute(f"PRAGMA user_version = {version + change:d}")


async def an_hour_off(stage: Stage) -> None:
    """A worker and the next leader are an hour off: no early kill, no negative wait, and `status` names the skew."""
    worker, successor = stage.site.workers[0], (await stage.followers())[0]
    limited = await stage.submit(only_hosts=(worker,), time_limit=900.0)
    waiting = await stage.submit(seconds=0, after=limited.id)
    await stage.started(limited)

    async def skew_is_named() -> bool:
        warnings = (await stage.rig.ask("GET", "/v1/status"))["warnings"]
        return any("skew" in warning and worker in warning for warning in warnings)

    async with stage.faults.skew(worker, HOUR), stage.faults.skew(successor, -HOUR):
        await stage.make_leader(successor)
        await until(f"status to name the skew of {worker}", skew_is_named)
        await stage.serves(worker)
        stage.finish(limited)
        for job in (limited, waiting):
            view = await stage.reaches(job.id, "done")
            in_order = view["submitted"] <= view["started"] <= view["ended"] and 0 <= view["elapsed"] < HOUR / 2
            stage.expect(in_order, "P4", f"job {job.id} has times that cannot be: {_times(view)}")
    await stage.serves(worker)


def _times(view: Json) -> Json:
    return {name: view[name] for name in ("submitted", "started", "ended", "elapsed")}


async def rolling_restart(stage: Stage) -> None:
    """Each controller in turn is stopped and started under load: nothing is lost, not even under a lease."""
    job = await stage.submit(on_lost="fence")
    await stage.started(job)
    async with stage.light_load():
        for name in stage.site.controllers:
            async with stage.faults.kill(name, number=signal.SIGTERM):
                pass
            await stage.rig.rejoined(name)
    stage.finish(job)
    stage.expect((await stage.reaches(job.id, "done"))["attempt"] == 1, "P4", "the restarts cost the job its lease")


async def mixed_versions(stage: Stage) -> None:
    """Mixed versions, the new one leading: a new command waits until every member knows it."""
    rig, (new, *old) = stage.rig, stage.site.controllers
    request = {"name": "later", "duration": 60, "start": 2**34, "hosts": [stage.site.workers[-1]]}
    async with stage.faults.kill(new, *old):
        for name in stage.site.controllers:
            rig.bugs[name].append("new-release" if name == new else "old-release")
    for name in old:
        await stage.make_leader(new)
        status, answer = await stage.answer("POST", "/v1/reservations", request, key=f"before-{name}")
        refused = status == 409 and name in answer["error"]["message"]
        stage.expect(refused, "P6", f"{name} does not know the command, which got {status}: {answer}")
        await stage.compare_replicas()
        async with stage.faults.kill(name, number=signal.SIGTERM):
            rig.bugs[name][-1] = "new-release"

    async def is_taken() -> bool:
        return (await stage.answer("POST", "/v1/reservations", request)).status < 300

    await until("the new command to be taken after the upgrade", is_taken)
    await stage.serves(stage.site.workers[0])


async def replica_diverges(stage: Stage) -> None:
    """The leader applies one entry differently: that is reported, and it hands over and resyncs from the others."""
    rig, odd = stage.rig, stage.site.controllers[0]
    rig.expected_errors.append(MISMATCH)
    async with stage.faults.kill(odd, number=signal.SIGTERM):
        rig.bugs[odd].append("misapply")
    await stage.make_leader(odd)

    async def resynced() -> bool:
        return (rig.home(odd) / DAMAGED).exists()

    with stage.faults.recorded("corrupt", odd, control=True):
        job = await stage.submit_spec({"command": ["true"], "name": MISAPPLIED, "hold": True})
        await until(f"{odd} to set its files aside", resynced, "P6")
        await rig.rejoined(odd)
    healed = (await rig.ask("GET", "/healthz"))["applied"]
    await stage.make_leader(odd)
    stage.expect(not (await stage.show(job))["spec"]["comment"], "P6", f"{odd} kept the job that it misapplied")
    said = f"the state of {odd} differed"
    stage.expect(said in str((await rig.ask("GET", "/v1/status"))["warnings"]), "P6", "the status is silent")
    stage.expect(said in (await rig.ask("GET", "/healthz"))["mismatch"], "P6", "/healthz is silent")
    await rig.ask("POST", "/v1/jobs/cancel", {"ids": [job]})
    await stage.serves(stage.site.workers[0])
    # Until it had resynced, its digests were meant to differ.
    digests = stage.evidence.digests
    digests[:] = [each for each in digests if each.controller != odd or each.applied > healed]


async def controllers_change(stage: Stage) -> None:
    """A controller is added, leads and is removed, and a dead one is replaced: a running job notices nothing."""
    job = await stage.submit(code=9)
    await stage.started(job)
    async with stage.light_load():
        async with membership.grown(stage, leads=True):
            await stage.serves(*stage.site.workers)
        async with membership.replaced(stage, await stage.rig.leader(), dead=True):
            await stage.serves(stage.site.workers[0])
    stage.finish(job)
    stage.expect((await stage.reaches(job.id, "failed"))["attempt"] == 1, "P4", "the job was started again")


async def leader_is_unreachable(stage: Stage) -> None:
    """Nobody can dial the leader, while raft goes on: it hands over, is not ready, and the status says why."""
    old = await stage.rig.leader()
    async with stage.faults.close_ports(old):
        await stage.serves(*stage.site.workers)
        view, warnings = await stage.rig.health(old), (await stage.rig.ask("GET", "/v1/status"))["warnings"]
        stage.expect(not (view and view["ready"]), "P8", f"{old} says that it is ready")
        stage.expect(f"cannot reach {old}" in str(warnings), "P8", "the status is silent")


async def old_backup_restored(stage: Stage) -> None:
    """An old backup is restored: new ids are new, and old workers' reports attach to nothing."""
    rig, worker, backup = stage.rig, stage.site.workers[0], stage.rig.folder / "backup.db"
    running = await stage.submit_unchecked(only_hosts=(worker,))
    pending = await stage.submit_unchecked(only_hosts=(worker,), after=running.id, code=5)
    await stage.started(running)
    await _succeed(stage, "backup", str(backup))
    stage.finish(running)
    later = await stage.submit_unchecked(only_hosts=(worker,))
    await stage.started(pending, later)
    async with stage.faults.kill(*rig.nodes):
        # Its exit waits in the journal, under the id and attempt number that the restored cluster will give out again.
        stage.finish(pending)
        await stage.wrote(pending, "end")
        await _restore_in_place(stage, backup)
    await rig.settled()
    await stage.gone(later)
    states = [(await stage.show(job.id))["state"] for job in (running, pending)]
    stage.expect(states == ["lost", "held"], "P3", f"the running and the pending job came back as {states}")
    stage.expect((await stage.answer("GET", f"/v1/jobs/{later.id}")).status == 404, "P2", "an unknown job is back")
    new = await stage.submit(seconds=0, only_hosts=(worker,))
    stage.expect(new.id > later.id, "P2", f"the new job has id {new.id}, and the old cluster had issued {later.id}")
    await rig.ask("POST", "/v1/jobs/cancel", {"ids": [pending.id]})


async def _succeed(stage: Stage, *words: str) -> Json:
    code, output, errors = await stage.rig.command(*words, "--json")
    if code:
        raise Broken("run", "scenario", f"hasched {words[0]} failed: {errors}")
    return dict(json.loads(output))


async def _restore_in_place(stage: Stage, backup: Path) -> None:
    """The workers get certificates of the new cluster, and keep their journals, keepers and jobs."""
    rig, restored = stage.rig, stage.rig.folder / "restored"
    await _succeed(stage, "restore", str(backup), "--dir", str(restored))
    for name in stage.site.controllers:
        rig.wipe(name)
    shutil.rmtree(rig.cluster.folder / "ca")
    for entry in restored.iterdir():
        entry.replace(rig.cluster.folder / entry.name)
    for name in stage.site.workers:
        (rig.home(name) / pki.CERT_FILE).unlink()
    cluster = LocalCluster.open(rig.cluster.folder)
    assert cluster is not None
    await rig.adopt(cluster)


SCENARIOS = [
    *map(scenario, (leader_dies_before_reply, leader_dies_after_burst, job_ends_without_controllers)),
    *map(scenario, (scheduler_dies_at_the_cap, restart_without_workers, restart_in_every_state, block_zeroed)),
    *map(scenario, (wipe_while_another_lags, leader_disk_fills, newer_snapshot_format, an_hour_off, rolling_restart)),
    scenario(deposed_leader_is_asked),
    scenario(leader_is_unreachable),
    scenario(controllers_change, alone=True),
    scenario(mixed_versions, alone=True),
    scenario(replica_diverges, alone=True),
    scenario(old_backup_restored, alone=True),
]
