"""A cluster that the last release made and runs is upgraded to this tree, node by node and under load.

The order is the hardest that a site could choose. One worker goes first, so a new agent serves old controllers, and two
go last, so old agents serve a cluster at the new level. In between the lead passes both ways, and each release rebuilds
a controller of the other from its snapshot. Jobs run, wait and stay suspended from before the first step to after the
last. The load rests between the phases, for the snapshots of old and new controllers to be compared.
"""

import signal

from hasched.model.levels import LEVEL
from hasched.version import __version__
from hasched_soak.clients import Json
from hasched_soak.real import release
from hasched_soak.real.rig import until
from hasched_soak.scenarios.stage import SITE, Stage, scenario

FIRST, SECOND, LAST = SITE.controllers
EARLY_WORKER, *LATE_WORKERS = SITE.workers
CODE = 23


async def rolling_upgrade(stage: Stage) -> None:
    """The last release is upgraded node by node under load: no job is lost, and the level rises only at the end."""
    stage.level = release.LEVEL
    await _runs(stage, dict.fromkeys(stage.rig.nodes, release.VERSION))
    plans = [stage.plan(only_hosts=(worker,), code=CODE, gpus=1, on_lost="fence") for worker in SITE.workers]
    running = await stage.submit_all([*plans, stage.plan(tasks=3, hosts=3, code=CODE)])
    suspended = await stage.submit(code=CODE)
    await stage.started(*running, suspended)
    await stage.do(stage.step("suspend", job=suspended.id))
    waiting = await stage.submit(seconds=0, code=CODE, after=running[0].id)
    submit = stage.step("submit", plans=(stage.plan(seconds=0, hold=True),))
    (held,) = (await stage.do(submit)).reply.ids
    keepers = {worker: stage.rig.keeper_pid(worker) for worker in SITE.workers}

    for phase in (_first_controller, _second_controller, _last_controller, _late_workers):
        async with stage.light_load():
            await phase(stage)
        await stage.compare_snapshots()

    kept = {worker: stage.rig.keeper_pid(worker) for worker in SITE.workers}
    stage.expect(kept == keepers, "P4", f"the keepers were {keepers}, and are {kept} though their jobs still run")
    again = (await stage.do(submit)).reply.ids
    stage.expect(again == (held,), "P2", f"a submit got job {held} before the upgrade, and its retry {again} after")
    await stage.do(stage.step("release", job=held))
    await stage.do(stage.step("resume", job=suspended.id))
    stage.finish(*running, suspended)
    for job in (*running, suspended, waiting):
        view = await stage.reaches(job.id, "failed")
        ending = view["attempt"], view["exit_code"]
        stage.expect(ending == (1, CODE), "P4", f"job {job.id} ended with attempt and exit code {ending}")
    await stage.reaches(held, "done")

    async def keepers_are_new() -> bool:
        return all(stage.rig.keeper_pid(worker) not in (None, pid) for worker, pid in keepers.items())

    await until("the idle keepers of the release to be replaced", keepers_are_new)
    await stage.serves(*SITE.workers)


async def _first_controller(stage: Stage) -> None:
    await _upgrade(stage, EARLY_WORKER)
    await _leads(stage, SECOND)
    await _upgrade(stage, FIRST)
    for name in (FIRST, SECOND, FIRST):
        await _leads(stage, name)


async def _second_controller(stage: Stage) -> None:
    await _rebuild(stage, LAST)
    await _leads(stage, SECOND)
    await _rebuild(stage, FIRST)
    # Between the install and the restart, an old controller that loses its scheduler starts the new one.
    stage.rig.install_checkout(SECOND)
    async with stage.faults.kill_scheduler(SECOND):
        await stage.serves(*SITE.workers)
    await _upgrade(stage, SECOND)
    for name in (SECOND, LAST, FIRST):
        await _leads(stage, name)
    async with stage.faults.kill(FIRST):
        await stage.other_leader(FIRST)
    await _leads(stage, FIRST)


async def _last_controller(stage: Stage) -> None:
    await _leads(stage, FIRST)
    async with stage.faults.kill(LAST, number=signal.SIGTERM):
        # A member that is down could still come back as it was.
        await stage.serves(*SITE.workers)
        await _is_held_back(stage)
        stage.rig.install_checkout(LAST)
    await _runs(stage, dict.fromkeys(SITE.controllers, __version__))

    async def has_risen() -> bool:
        return bool((await _status(stage))["level"] == LEVEL)

    await until(f"the cluster to reach level {LEVEL}", has_risen, "P6")
    await stage.make_leader(LAST)


async def _late_workers(stage: Stage) -> None:
    for worker in LATE_WORKERS:
        await stage.serves(*SITE.workers)
        await _upgrade(stage, worker)
    await stage.serves(*SITE.workers)


async def _upgrade(stage: Stage, node: str) -> None:
    """As the runbook has it: install, restart, and wait until the node takes part."""
    stage.rig.install_checkout(node)
    async with stage.faults.kill(node, number=signal.SIGTERM):
        pass
    await stage.rig.settled()
    await _runs(stage, {node: __version__})


async def _rebuild(stage: Stage, follower: str) -> None:
    async with stage.faults.wipe_controller(follower):
        pass


async def _leads(stage: Stage, name: str) -> None:
    """While an old controller remains."""
    await stage.make_leader(name)
    await stage.serves(*SITE.workers)
    await _is_held_back(stage)


async def _is_held_back(stage: Stage) -> None:
    status = await _status(stage)
    # A leader of the release knows of no level.
    if any(view["name"] == status["leader"] and view["version"] == __version__ for view in status["controllers"]):
        level = status["level"]
        stage.expect(level == release.LEVEL, "P6", f"the cluster is at level {level}, and {LAST} is not upgraded")


async def _runs(stage: Stage, versions: dict[str, str]) -> None:
    async def probe() -> bool:
        views = (await _status(stage))["controllers"] + (await stage.rig.ask("GET", "/v1/workers"))["workers"]
        return versions.items() <= {view["name"]: view["version"] for view in views}.items()

    await until(f"the nodes to report the versions {versions}", probe, "run")


async def _status(stage: Stage) -> Json:
    return await stage.rig.ask("GET", "/v1/status")


SCENARIOS = [scenario(rolling_upgrade, alone=True, from_release=True)._replace(why_unavailable=release.why_unavailable)]
