"""Workers that fall silent, restart, or are not who they claim to be."""

import asyncio
from unittest.mock import patch

from hasched.controller.workers import liveness as hub_hosts
from hasched.model import link
from hasched.model.cluster import Enrollment
from hasched.model.commands import Enroll, Expire, Lose, Register, Report
from tests.worker.world import Keeper, now, simulated, started, until


@simulated(lost_after=60)
async def test_silence_then_loss_and_each_policy(world):
    worker = await world.join()
    failing, requeued = await started(world, worker), await started(world, worker, on_lost="requeue")
    worker.cut()
    assert await until(lambda: not world.usable(), 7) > 4
    assert world.hub.view("w1").silent
    assert world.job(failing).state == "running"
    assert await until(lambda: world.commands(Lose), 58) > 50
    assert (world.job(failing).state, world.job(requeued).state) == ("lost", "pending")
    assert len(worker.keeper.running) == 2

    worker.keeper.kill_delay = 20
    worker.heal()
    await until(lambda: world.hub.view("w1").paused, 10)
    assert (world.state.workers["w1"].state, world.usable()) == ("lost", False)
    await until(world.usable, 21)
    assert not worker.keeper.running
    assert not world.commands(Report)
    world.dispatch(requeued)
    await until(lambda: (requeued, 2) in worker.keeper.running)


@simulated(lost_after=60)
async def test_each_leader_counts_afresh_also_for_a_worker_it_never_saw(world):
    worker = await world.join()
    await worker.stop()
    await asyncio.sleep(50)
    world.elect("c2")
    assert world.leader.silent == {"w1": True}
    assert await until(lambda: world.commands(Lose), 62) >= 60
    await asyncio.sleep(100)
    assert len(world.commands(Lose)) == 1


@simulated(lost_after=10)
async def test_many_silent_workers_are_lost_a_few_at_a_time(world):
    workers = [await world.join(name) for name in ("w1", "w2", "w3")]
    for worker in workers:
        await started(world, worker, worker.name)
        worker.cut()
    with patch.object(hub_hosts, "ATTEMPTS_A_TURN", 2):
        world.elect("c2")
        await until(lambda: world.commands(Lose), 12)
        await asyncio.sleep(0.1)
        assert len(world.commands(Lose)) == 2
        await until(lambda: world.state.counts["lost"] == 3, 2)


@simulated(lost_after=10)
async def test_a_worker_that_returns_while_its_loss_is_in_flight_kills_first(world):
    worker = await world.join()
    job = await started(world, worker, on_lost="requeue")
    await worker.stop()
    world.commit_delay, worker.keeper.kill_delay = 0.5, 3
    await until(lambda: world.proposed, 12)
    worker.start()
    await until(world.usable, 10)
    assert (job, 1) not in worker.keeper.running


@simulated(lost_after=10, lease=30)
async def test_a_fenced_attempt_is_dead_before_it_is_requeued(world):
    worker = await world.join()
    job = await started(world, worker, on_lost="fence")
    await asyncio.sleep(100)
    assert (job, 1) in worker.keeper.running
    worker.cut()
    cut = now()
    await until(lambda: (job, 1) not in worker.keeper.running, 31)
    assert now() - cut > 28
    assert (world.state.workers["w1"].state, world.job(job).state) == ("lost", "running")
    assert await until(lambda: world.job(job).state == "pending", 5) > 1
    assert world.commands(Expire) == [Expire("w1", ((job, 1),))]


@simulated(lost_after=10, lease=30)
async def test_a_new_leader_waits_a_whole_lease(world):
    worker = await world.join()
    job = await started(world, worker, on_lost="fence")
    worker.cut()
    await asyncio.sleep(25)
    world.elect("c2")
    assert await until(lambda: world.job(job).state == "pending", 40) > 32


@simulated(lost_after=10, lease=30)
async def test_a_lost_worker_that_returns_within_the_lease_keeps_the_attempt(world):
    worker = await world.join()
    job = await started(world, worker, on_lost="fence")
    worker.cut()
    await until(lambda: world.commands(Lose), 12)
    worker.heal()
    await asyncio.sleep(100)
    assert (job, 1) in worker.keeper.running
    assert not world.commands(Expire)


@simulated(lease=30)
async def test_a_leader_without_a_quorum_grants_and_renews_no_lease(world):
    worker = await world.join()
    running = await started(world, worker, on_lost="fence")
    fresh = world.run(on_lost="fence")
    world.leader.quorum = False
    await until(lambda: (running, 1) not in worker.keeper.running, 31)
    assert (fresh, 1) not in worker.keeper.launches
    world.elect("c2")
    await until(lambda: (fresh, 1) in worker.keeper.running and world.job(running).state == "pending", 3)


@simulated()
async def test_after_a_reboot_journalled_exits_count_and_the_rest_is_lost(world):
    worker = await world.join()
    ended, running = await started(world, worker), await started(world, worker)
    await worker.stop()
    worker.keeper.end((ended, 1))
    undelivered = world.run()
    worker.keeper.die()
    worker.keeper.boot = "boot-2"
    worker.start()
    await until(lambda: world.state.workers["w1"].boot == "boot-2" and world.usable())
    assert [world.job(job).state for job in (ended, running, undelivered)] == ["done", "lost", "lost"]
    assert (undelivered, 1) not in worker.keeper.launches


@simulated(lease=30)
async def test_a_new_journal_starts_nothing_twice_and_waits_out_leases(world):
    worker = await world.join()
    plain, fenced = await started(world, worker), await started(world, worker, on_lost="fence")
    await worker.stop()
    old, worker.keeper = worker.keeper, Keeper(world, "w1")
    worker.start()
    await until(lambda: world.job(plain).state == "lost", 4)
    assert world.job(fenced).state == "running"
    await until(lambda: world.job(fenced).state == "pending", 35)
    assert (fenced, 1) not in old.running
    assert not worker.keeper.launches


@simulated()
async def test_a_dead_keeper_is_replaced_and_its_attempts_are_lost(world):
    worker = await world.join()
    job = await started(world, worker)
    worker.keeper.die()
    await until(lambda: world.job(job).state == "lost")
    assert "keeper died" in world.job(job).reason
    await until(world.usable)
    await started(world, worker)
    assert len(world.commands(Register)) == 1


@simulated()
async def test_a_second_agent_under_one_name_is_refused_and_reported(world):
    worker = await world.join()
    job = await started(world, worker)
    rival = world.worker().start()
    await until(lambda: world.hub.view("w1").rival, 6)
    assert "second agent" in rival.finder.why_no_leader()
    for name in ("c2", "c3", "c1"):
        # Even where the rival reaches the new leader first.
        worker.cut()
        world.elect(name)
        await asyncio.sleep(1)
        worker.heal()
        await asyncio.sleep(25)
    assert world.job(job).state == "running"
    assert len(world.commands(Register)) == 1
    await rival.stop()
    await until(lambda: not world.hub.view("w1").rival, 31)


@simulated()
async def test_a_connection_left_by_a_power_cut_is_no_rival(world):
    worker = await world.join()
    worker.cut()
    await worker.stop()
    world.worker().start()
    await until(lambda: len(world.commands(Register)) == 2, 8)
    assert not world.hub.view("w1").rival


@simulated()
async def test_revocation_and_a_foreign_key_end_a_live_session(world):
    for name, enrollment, words in [
        ("w1", Enrollment("w1", revoked=True), "revoked"),
        ("w2", Enrollment("w2", key="other"), "another key"),
    ]:
        worker = await world.join(name)
        world.commit(Enroll(enrollment), "admin")
        assert not world.usable(name)
        await asyncio.sleep(30)
        assert not world.usable(name)
        assert words in worker.finder.why_no_leader()


@simulated()
async def test_a_worker_cannot_report_for_another(world):
    first, second = await world.join("w1"), await world.join("w2")
    job = await started(world, first)
    first.cut()
    first.keeper.end((job, 1))
    forged = link.Results((first.keeper.ledger.exited[job, 1].exit,))
    for end in second.ends:
        end.send(forged)
    await asyncio.sleep(1)
    assert world.job(job).state == "running"
