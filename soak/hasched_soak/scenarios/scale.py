"""Loads that have stalled other schedulers. The bounds tell a stall from a slow machine, and are no benchmark."""

import asyncio
from contextlib import suppress

from hasched_soak.clients import ApiRequest, NoAnswer
from hasched_soak.real.rig import until
from hasched_soak.scenarios.stage import SITE, Stage, scenario

QUICK_SECONDS = 5.0
POLLERS, POLLED_JOBS, BATCH = 100, 100_000, 1000


async def whole_cluster_job(stage: Stage) -> None:
    """A whole-cluster job meets an endless stream of small ones: it starts, and an impossible job blocks nothing."""
    await stage.submit(cpus=SITE.cpus + 1, runnable=False)
    hosts = len(SITE.workers)

    async def top_up() -> None:
        if len(await stage.listing(state="pending")) < 8:
            lengths = [round(stage.rng.uniform(0.5, 2), 1) for _ in range(8)]
            await stage.submit_all([stage.plan(seconds=each, cpus=SITE.cpus // 4, time_limit=10.0) for each in lengths])

    for _ in range(3):
        await top_up()
    whole = await stage.submit(seconds=0, tasks=hosts, hosts=hosts, cpus=SITE.cpus, time_limit=10.0)

    async def has_started() -> bool:
        await top_up()
        return bool(stage.marks(whole, "start"))

    await until("the whole-cluster job to start", has_started)


async def million_array(stage: Stage) -> None:
    """An array of a million is submitted and cancelled: both are quick, and there is no election."""
    rig = stage.rig
    await rig.leader()
    leadership, began = await rig.leadership(), rig.now()
    array = await stage.submit_spec({"command": ["sleep", "600"], "array": "1-1000000", "cpus": SITE.cpus // 4})
    submitting = rig.now() - began
    await stage.reaches(array, "running")
    began = rig.now()
    await rig.ask("POST", "/v1/jobs/cancel", {"ids": [array]})
    cancelling = rig.now() - began
    counts = (await stage.reaches(array, "cancelled"))["array"]["counts"]
    stage.expect(counts["cancelled"] == sum(counts.values()) == 1_000_000, "P1", f"its elements are {counts}")
    took = f"the submit took {submitting:.1f} s and the cancel {cancelling:.1f} s"
    stage.expect(max(submitting, cancelling) < QUICK_SECONDS, "P8", took)
    stage.expect(await rig.leadership() == leadership, "P8", "the array cost an election")
    await stage.serves(*SITE.workers)


async def hundred_pollers(stage: Stage) -> None:
    """100 clients poll 100,000 jobs: the latency of a submit stays bounded."""
    rig, pages = stage.rig, [0]
    for _ in range(POLLED_JOBS // BATCH):
        await rig.ask("POST", "/v1/jobs", {"jobs": [{"command": ["true"], "hold": True}] * BATCH})

    async def poll(controller: str) -> None:
        cursor = ""
        while True:
            with suppress(NoAnswer):
                query = {"state": "held", "limit": "1000", "cursor": cursor}
                status, page = await rig.observer.send(controller, ApiRequest("GET", "/v1/jobs", query=query))
                pages[0] += status == 200
                cursor = page.get("next") or ""
            await asyncio.sleep(0.1)

    async def all_are_polling() -> bool:
        return pages[0] >= 10

    async with asyncio.TaskGroup() as group:
        pollers = [group.create_task(poll(SITE.controllers[n % len(SITE.controllers)])) for n in range(POLLERS)]
        await until("the pollers to be served", all_are_polling)
        slowest = 0.0
        for _ in range(20):
            began = rig.now()
            await stage.submit(seconds=0)
            slowest = max(slowest, rig.now() - began)
            await asyncio.sleep(0.2)
        for poller in pollers:
            poller.cancel()
    stage.expect(slowest < QUICK_SECONDS, "P8", f"a submit took {slowest:.1f} s")


SCENARIOS = [scenario(whole_cluster_job), scenario(million_array), scenario(hundred_pollers, alone=True)]
