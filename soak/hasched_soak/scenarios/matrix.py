"""Every role meets every fault that applies to it, under a light mixed load.

Each case has the same plot. Two jobs are running on the first worker when the fault strikes. One ends during the fault
and one after it. Where the rest of the cluster should carry on, a new job must run while the fault still holds.
"""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import NamedTuple

from hasched.persistence.disk import LOG_FILE, SNAPSHOT_FILE
from hasched_soak.real.faults import Faults
from hasched_soak.scenarios.stage import SITE, Scenario, Stage

WORKER, *OTHER_WORKERS = SITE.workers
LEAST_SECONDS = 1.5


class MatrixFault(NamedTuple):
    words: str
    strike: Callable[[Faults, str], AbstractAsyncContextManager[None]]
    carries_on: bool = True


_COMMON = {
    "kill": MatrixFault("is killed", Faults.kill),
    "stop": MatrixFault("is stopped with SIGTERM", partial(Faults.kill, number=signal.SIGTERM)),
    "pause": MatrixFault("is frozen", Faults.pause),
    "partition": MatrixFault("is cut off", Faults.partition),
    "deaf": MatrixFault("can send but not receive", partial(Faults.partition, direction="in")),
    "mute": MatrixFault("can receive but not send", partial(Faults.partition, direction="out")),
    "delay": MatrixFault("has its messages delayed", partial(Faults.delay, seconds=0.15)),
    "drop": MatrixFault("keeps losing its connections", Faults.drop),
    "skew": MatrixFault("has its clock an hour behind for a while", partial(Faults.skew, seconds=-3600)),
}
_CONTROLLER = _COMMON | {
    "wipe": MatrixFault("loses its disk", Faults.wipe_controller),
    "corrupt-log": MatrixFault("has its log damaged", partial(Faults.corrupt, file=LOG_FILE)),
    "corrupt-snapshot": MatrixFault("has its snapshot damaged", partial(Faults.corrupt, file=SNAPSHOT_FILE)),
    "disk-full": MatrixFault("can write no file", Faults.fill_disk),
}
_ROLES = {
    "leader": ("The leader", _CONTROLLER),
    "follower": ("A follower", _CONTROLLER),
    "scheduler": (
        "The leader's scheduler",
        {
            "kill": MatrixFault("is killed", Faults.kill_scheduler),
            "pause": MatrixFault("is frozen", Faults.pause_scheduler),
        },
    ),
    "agent": ("A worker's agent", _COMMON),
    "keeper": (
        "A worker's keeper",
        {
            "kill": MatrixFault("is killed", Faults.kill_keeper),
            "pause": MatrixFault("is frozen", Faults.pause_keeper),
            "crash": MatrixFault("dies with its agent and its jobs", Faults.crash_host),
            "wipe": MatrixFault("loses its folder", Faults.wipe_worker),
            "corrupt": MatrixFault("has its journal damaged", partial(Faults.crash_host, damage_journal=True)),
            "disk-full": MatrixFault("can write no file", Faults.fill_worker_disk),
        },
    ),
    "everything": (
        "Every controller and agent",
        {"kill": MatrixFault("is killed", lambda faults, _: faults.kill(*SITE.controllers, *SITE.workers), False)},
    ),
}


async def _meet(role: str, blow: MatrixFault, stage: Stage) -> None:
    plans = [stage.plan(only_hosts=(WORKER,), code=code, gpus=1) for code in (17, 0)]
    during, after = await stage.submit_all(plans)
    await stage.started(during, after)
    async with stage.light_load():
        await asyncio.sleep(0.5)
        if role in ("agent", "keeper"):
            node = WORKER
        else:
            node = (await stage.followers())[0] if role == "follower" else await stage.rig.leader()
        async with blow.strike(stage.faults, node):
            stage.finish(during)
            await asyncio.sleep(LEAST_SECONDS)
            if blow.carries_on:
                await stage.serves(OTHER_WORKERS[0])
        await stage.rig.settled()
        stage.finish(after)
        await stage.serves(*SITE.workers)


SCENARIOS = [
    Scenario(f"{role}-{name}", f"{subject} {blow.words}.", partial(_meet, role, blow))
    for role, (subject, blows) in _ROLES.items()
    for name, blow in blows.items()
]
