"""A worker through upgrades, a shutdown, and jobs that it cannot start."""

import asyncio
from unittest.mock import patch

from hasched.model.commands import Drain, Register
from hasched.model.events import WorkerSilence
from hasched.model.levels import LEVEL
from hasched.worker.keeper.protocol import Shortage
from tests.worker.world import now, simulated, started, until


def standing(world, name="w1"):
    """What the scheduler last heard of the worker."""
    return [each for each in world.leader.events if isinstance(each, WorkerSilence) and each.name == name][-1]


async def upgraded_under_a_job(world):
    """A new agent, whose keeper is of the first release and runs a job."""
    worker = await world.join()
    job = await started(world, worker)
    await worker.stop()
    worker.keeper.version, worker.keeper.level = "0.1.0", 1
    worker.start()
    await until(lambda: world.state.workers["w1"].facts.level == 1 and world.usable(), 5)
    return worker, job


@simulated()
async def test_an_old_keeper_is_shown_while_it_has_jobs_and_replaced_when_it_has_none(world):
    worker, job = await upgraded_under_a_job(world)
    second = await started(world, worker)
    worker.keeper.end((job, 1))
    await asyncio.sleep(60)
    [note] = world.hub.view("w1").notes
    assert note.startswith("the keeper stays at release 0.1.0 until no job runs here, and does not enforce ulimits")
    worker.keeper.end((second, 1), 7)
    await until(lambda: world.state.workers["w1"].facts.level == LEVEL and world.usable(), 5)
    assert world.hub.view("w1").notes == ()
    assert [world.job(each).exit_code for each in (job, second)] == [0, 7]


@simulated()
async def test_a_job_that_needs_more_than_the_keeper_knows_is_handed_back(world):
    worker, _ = await upgraded_under_a_job(world)
    with patch("hasched.controller.workers.assignments.worker_level", return_value=2):
        job = world.run()
        await until(lambda: world.job(job).state == "pending")
    assert "needs level 2" in world.job(job).attempts[0].exits[0].reason
    assert (job, 1) not in worker.keeper.launches and not world.state.workers["w1"].drain


@simulated(level=1)
async def test_workers_register_again_when_the_clusters_level_rises(world):
    worker = await world.join()
    world.elect("c2")
    job = await started(world, worker)
    assert (world.state.workers["w1"].facts.level, len(world.commands(Register))) == (1, 1)
    world.level, dials = LEVEL, len(worker.ends)
    world.commit(Drain(("w1",), ""))
    await until(lambda: world.state.workers["w1"].facts.level == LEVEL)
    assert (world.job(job).state, len(worker.ends)) == ("running", dials)


@simulated()
async def test_a_shutdown_tells_the_leader_of_its_jobs_at_once_and_starts_no_other_keeper(world):
    worker = await world.join()
    jobs = [await started(world, worker, on_lost=policy) for policy in ("requeue", "fence", "fail")]

    async def end_keeper():
        worker.keeper.machine.close("the worker was shut down", now())
        worker.keeper.turn()
        await until(lambda: not worker.keeper.running)
        worker.keeper.die()

    await worker.agent.shut_down(end_keeper)
    assert [world.job(job).state for job in jobs] == ["pending", "pending", "lost"]
    await asyncio.sleep(30)
    assert worker.keeper.machine is None and not world.usable()


@simulated()
async def test_the_scheduler_hears_why_a_worker_is_paused(world):
    worker = await world.join()
    worker.keeper.news.put_nowait(Shortage("the disk is full"))
    await until(lambda: standing(world).paused == "the disk is full")
    await worker.stop()
    await until(lambda: standing(world).silent and not standing(world).paused)


@simulated(level=1)
async def test_a_failed_prolog_keeps_the_user_off_the_host_and_drains_it_only_on_proof(world):
    first, second = await world.join(), await world.join("w2")
    job = await started(world, first)
    first.keeper.end((job, 1), None, outcome="host_failed", reason="no scratch", fault="prolog")
    await until(lambda: world.job(job).state == "pending")
    assert (standing(world).refused, world.state.workers["w1"].drain) == ({"ann": "no scratch"}, "")
    assert world.hub.view("w1").notes == ("no job of ann starts for now: no scratch",)
    await until(lambda: not standing(world).refused, 4)
    world.dispatch(job, "w2")
    await until(lambda: (job, 2) in second.keeper.running)
    second.keeper.end((job, 2))
    await until(lambda: world.job(job).state == "done")
    assert world.state.workers["w1"].drain == f"it could not start job {job}, which then ran on w2: no scratch"
