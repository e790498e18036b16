"""Controllers that go back in time or are lost for good, as faults that may harm no job and lose no write.

Each is cut so that every promise still holds. The scenarios in `scenarios/recovery.py` go further, and lose entries.
"""

import asyncio
import shutil
from contextlib import asynccontextmanager, closing

from hasched.deploy.local import LocalCluster
from hasched.persistence.disk import LOG_FILE
from hasched_soak.real import membership
from hasched_soak.real.faults import Lasting
from hasched_soak.real.rig import Broken, Rig, until
from hasched_soak.real.trial import Trial
from hasched_storage.log import SqliteLog


@asynccontextmanager
async def rolled_back(trial: Trial, name: str) -> Lasting:
    """To a copy of its folder from the fault's start, once the others hold all that it has acknowledged since."""
    rig, old = trial.rig, trial.rig.folder / "old-copy"
    with trial.faults.recorded("roll-back", name, control=True):
        await rig.stop(name)
        shutil.copytree(rig.home(name), old, ignore=shutil.ignore_patterns("recordings"))
        await rig.start(name)
        yield
        await rig.stop(name)
        await _all_hold_a_new_write(rig, [other for other in rig.site.controllers if other != name])
        rig.wipe(name)
        old.rename(rig.home(name))
        await rig.start(name)
        await _all_hold_a_new_write(rig, list(rig.site.controllers))
        await rig.rejoined(name)


async def _all_hold_a_new_write(rig: Rig, names: list[str]) -> None:
    await rig.ask("DELETE", "/v1/locks/nobody")
    applied = max(each["applied"] for each in (await rig.ask("GET", "/v1/controllers"))["controllers"])

    async def probe() -> bool:
        return all(view and view["applied"] >= applied for view in await asyncio.gather(*map(rig.health, names)))

    await until(f"{', '.join(names)} to apply entry {applied}", probe)


@asynccontextmanager
async def recovered(trial: Trial) -> Lasting:
    """All are killed, and only the one with the longest log is kept. It needs the whole cluster to itself."""
    rig, names = trial.rig, trial.site.controllers
    await rig.settled()
    with trial.faults.recorded("recover", f"several {','.join(names)}", control=True):
        await asyncio.gather(*map(rig.stop, names))
        *lost, survivor = sorted(names, key=lambda name: _log_end(rig, name))
        ports = rig.cluster.layout.ports
        for name in lost:
            rig.wipe(name)
        await recover(rig, survivor)
        yield
        for name in lost:
            await membership.add(rig, name, ports[name])
        rig.settings[survivor] = {}
        await rig.settled()


def _log_end(rig: Rig, name: str) -> tuple[int, int]:
    with closing(SqliteLog.open(rig.home(name) / LOG_FILE, rig.cluster.layout.cluster_id)) as log:
        state, entries = log.load()
    return entries[-1][2] if entries else state.base[1], state.last_index


async def recover(rig: Rig, survivor: str) -> None:
    """Runs `hasched recover` on a stopped controller, and starts it."""
    code, _, errors = await rig.command("recover", "--dir", str(rig.home(survivor)))
    if code:
        raise Broken("run", "scenario", f"hasched recover failed: {errors}")
    cluster = LocalCluster.open(rig.cluster.folder)
    assert cluster is not None
    rig.cluster = cluster
    rig.settings[survivor] = {"members": {survivor: cluster.addresses(cluster.layout.ports[survivor])}}
    await rig.start(survivor)
