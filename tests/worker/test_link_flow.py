"""Large orders are paced by the link, and hold up nobody else's."""

import asyncio

from hasched.controller.workers import lanes
from hasched.model import link
from hasched.model.commands import Control, Selector
from tests.worker.world import simulated, started, until

LARGE = 2 << 20


def unsent(*workers):
    return sum(end.peer.queued for worker in workers for end in worker.ends)


@simulated()
async def test_a_burst_leaves_one_order_at_a_time_and_another_user_passes_it(world):
    worker = await world.join()
    worker.cut()
    heavy = [world.run(env=f"{number:02}" * (LARGE // 2)) for number in range(12)]
    await asyncio.sleep(0.5)
    light = world.run(env="{}", user="bob")
    await asyncio.sleep(0.1)
    assert LARGE < unsent(worker) < 1.1 * LARGE
    worker.heal()
    await until(lambda: len(worker.keeper.running) == 13)
    assert worker.keeper.launches.index((light, 1)) <= 2
    assert [worker.keeper.running[job, 1].env[:2] for job in heavy] == [f"{number:02}" for number in range(12)]
    assert len(worker.seen(link.Welcome)) == 1


@simulated()
async def test_one_user_has_few_orders_under_way_to_all_workers_together(world):
    workers = [await world.join(f"w{number}") for number in range(2 * lanes.BATCHES_A_USER)]
    for worker in workers:
        worker.cut()
    job = world.run(*(worker.name for worker in workers), env="x" * LARGE, launch="each")
    await asyncio.sleep(0.5)
    assert unsent(*workers) // LARGE == lanes.BATCHES_A_USER
    for worker in workers:
        worker.heal()
    await until(lambda: all((job, 1) in worker.keeper.running for worker in workers))


@simulated()
async def test_a_text_is_read_from_the_disk_once_it_has_left_memory(world):
    worker = await world.join()
    world.leader.saved.add("hash-2-{}")
    job = await started(world, worker, env="{}")
    assert worker.keeper.running[job, 1].env == "{}"


@simulated()
async def test_a_job_that_is_cancelled_while_its_order_waits_ends(world):
    worker = await world.join()
    job = world.run(env="x" * LARGE)
    world.commit(Control("cancel", Selector((job,))), "ann")
    await until(lambda: world.job(job).state == "cancelled")
    assert not worker.keeper.running


@simulated()
async def test_orders_that_wait_are_sent_by_the_next_leader(world):
    worker = await world.join()
    jobs = [world.run(env=letter * LARGE) for letter in "abc"]
    world.elect("c2")
    await until(lambda: len(worker.keeper.running) == 3)
    assert sorted(worker.keeper.launches) == [(job, 1) for job in jobs]
