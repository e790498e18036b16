"""Controllers whose logs lack acknowledged entries: a survivor that was behind, and an old copy of a folder."""

import shutil
import signal

from hasched_soak.real import losses, membership
from hasched_soak.real.rig import Broken, until
from hasched_soak.scenarios.stage import Stage, scenario


async def survivor_is_recovered(stage: Stage) -> None:
    """Two controllers are lost, and the third was behind: it is recovered and grown to three, and no job notices."""
    rig, (*lost, survivor) = stage.rig, stage.site.controllers
    ports = rig.cluster.layout.ports
    await stage.make_leader(lost[0])
    running, ended = await stage.submit(code=3), await stage.submit(code=4)
    started, waiting = await stage.submit(code=5, after=ended.id), await stage.submit(seconds=0, after=running.id)
    await stage.started(running, ended)
    leaked = (await rig.ask("POST", "/v1/tokens", {"user": "leaked"}))["id"]
    await stage.compare_replicas()
    with stage.faults.recorded("recover", survivor, control=True):
        await rig.stop(survivor)
        await rig.ask("DELETE", f"/v1/tokens/{leaked}")
        stage.finish(ended)
        unknown = await stage.submit(code=6)
        await stage.started(started, unknown)
        for name in lost:
            await rig.stop(name)
            rig.wipe(name)
        stage.finish(started)
        await stage.wrote(started, "end")
        await losses.recover(rig, survivor)
        for name in stage.site.workers:
            await rig.worker_is(name, "up")
        tokens = [each["id"] for each in (await rig.ask("GET", "/v1/tokens"))["tokens"]]
        stage.expect(leaked not in tokens, "P1", "a revoked token has come back")
        new = await stage.submit(seconds=0)
        stage.expect(new.id > unknown.id, "P2", f"a new job has id {new.id}, and {unknown.id} had been issued")
        for name in lost:
            await membership.add(rig, name, ports[name])
    async with stage.faults.kill(survivor):
        await stage.other_leader(survivor)
        stage.finish(running, unknown)
        await stage.reaches(waiting.id, "done")
    for job in (running, ended, started, unknown):
        view = await stage.reaches(job.id, "failed")
        outcome = view["attempt"], view["exit_code"]
        stage.expect(outcome == (1, job.plan.code), "P4", f"job {job.id} has the attempt and exit code {outcome}")


async def old_copy_meets_laggard(stage: Stage) -> None:
    """A controller starts from an old copy, beside one that lagged: they wait for the third, and no job is lost."""
    rig, (intact, copied, lagging) = stage.rig, stage.site.controllers
    old = rig.folder / "old-copy"
    await stage.make_leader(intact)
    async with stage.faults.kill(copied, number=signal.SIGTERM):
        shutil.copytree(rig.home(copied), old)
    await rig.rejoined(copied)

    async def found_out() -> bool:
        if leader := (await rig.leadership())[0]:
            raise Broken("P1", "scenario", f"{leader} leads without the acknowledged jobs")
        return all("has gone back in time" in rig.log_of(name) for name in (copied, lagging))

    with stage.faults.recorded("old-copy", copied, control=True):
        await rig.stop(lagging, signal.SIGTERM)
        held, running = await stage.submit(seconds=0, hold=True), await stage.submit(code=7)
        await stage.started(running)
        await rig.stop(intact)
        await rig.stop(copied)
        rig.wipe(copied)
        old.rename(rig.home(copied))
        await rig.start(copied)
        await rig.start(lagging)
        await until("the old copy to be found out", found_out, "P1")
        step = stage.step("submit", plans=(stage.plan(seconds=0),))
        early = await stage.clients.call("scenario", step, copied)
        stage.expect(not early.acknowledged, "P2", f"{copied} issued the ids {early.reply.ids} without {intact}")
        await rig.start(intact)
        await rig.settled()
    await stage.do(step)
    await stage.do(stage.step("release", job=held.id))
    stage.finish(running)
    stage.expect((await stage.reaches(running.id, "failed"))["attempt"] == 1, "P4", "the job was started again")
    warnings = str((await rig.ask("GET", "/v1/status"))["warnings"])
    stage.expect("ENTRIES ARE LOST" not in warnings, "P1", f"the status says {warnings}")


SCENARIOS = [scenario(survivor_is_recovered, alone=True), scenario(old_copy_meets_laggard, alone=True)]
