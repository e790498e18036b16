"""One user against the others, and against the rules."""

import asyncio
from collections.abc import Awaitable
from functools import partial

from hasched_soak.evidence import SCHEDULE_PERIOD
from hasched_soak.real import floods
from hasched_soak.real.heavy import HeavyUser
from hasched_soak.real.rig import PATIENCE, Broken
from hasched_soak.scenarios.stage import Scenario, Stage, scenario
from hasched_soak.schedules import ScheduleUser

_FLOODS: dict[str, tuple[str, list[floods.Body]]] = {
    "jobs": ("wide requests, thousands of kinds of job, and updates", floods.OF_THE_SCHEDULER),
    "state": ("large scripts, stepped arrays, a barrier, submits, sweeps and schedules", floods.OF_THE_STATE),
    "requests": ("large bodies, and cheap and costly reads", floods.OF_THE_API),
    "room": ("requeue loops, steps, and more jobs than there is room for", floods.OF_THE_WORKERS + floods.OF_THE_ROOM),
    "streams": ("thousands of requests for streams", [floods.open_streams]),
}


async def _flood(bodies: list[floods.Body], stage: Stage) -> None:
    await (user := HeavyUser(stage, stage.flood_scale)).sign_in()
    if not set(bodies).isdisjoint(floods.OF_THE_ROOM):
        await stage.configure(floods.SMALL_ROOM)
    for body in bodies:
        await user.flood(body)
    await stage.serves(*stage.site.workers)


async def rules_outlive_failover(stage: Stage) -> None:
    """Users meet an admin's hold, a revocation and a lock, before and after a failover: each holds."""
    for _ in range(2):
        for locked in (False, True):
            await stage.ordinary_users.one_user(locked=locked)
        await stage.fail_over()
    await stage.serves(*stage.site.workers)


async def schedules_outlive_failover(stage: Stage) -> None:
    """The leader is killed, and then all controllers for several due times: one job for each, and no burst."""
    user = ScheduleUser(stage, stage.evidence, stage.rng, stage.prefix)

    async def within_patience(work: Awaitable[None]) -> None:
        try:
            await asyncio.wait_for(work, PATIENCE)
        except TimeoutError:
            raise Broken("P8", "schedule_stalled", f"a schedule gave no job for {PATIENCE:g} s") from None

    await within_patience(user.begin())
    await within_patience(user.see_a_run())
    await stage.fail_over()
    await within_patience(user.see_a_run())
    async with stage.faults.kill(*stage.site.controllers):
        await asyncio.sleep(3 * SCHEDULE_PERIOD)
    await within_patience(user.see_a_run())
    await within_patience(user.end())
    await stage.serves(*stage.site.workers)


async def sweep_outlives_failover(stage: Stage) -> None:
    """The leader is killed amid a sweep over lines: each element gets its own, and the summary counts each once."""
    size, ask = 60, stage.rig.ask
    page = await ask("POST", "/v1/lines", {"text": "\n".join(f"line {index}" for index in range(1, size + 1))})
    script = 'sleep 0.1; test "$HASCHED_ENTRY" = "line $HASCHED_ARRAY_INDEX" && exit $((HASCHED_ARRAY_INDEX % 2 * 3))'
    array = await stage.submit_spec({"command": ["sh", "-c", script], "array": f"1-{size}%4", "lines": [page["page"]]})
    await stage.reaches(array + 1, "failed")
    await stage.fail_over()
    await stage.reaches(array, "failed")
    summary = await ask("GET", f"/v1/jobs/{array}/summary")
    seen = summary["run_time"]["count"], [(each["exit_code"], each["count"]) for each in summary["failures"]]
    stage.expect(seen == (size // 2, [(3, size // 2)]), "P4", f"the sweep {array} is summed up as {seen}")
    await stage.serves(*stage.site.workers)


SCENARIOS = [
    scenario(sweep_outlives_failover),
    scenario(schedules_outlive_failover),
    scenario(rules_outlive_failover),
    *(
        Scenario(f"heavy-{name}", f"One user sends {what}: another's jobs run.", partial(_flood, bodies), alone=True)
        for name, (what, bodies) in _FLOODS.items()
    ),
]
