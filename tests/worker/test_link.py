"""Both ends of the link together, on a virtual clock: work and results over failovers."""

import asyncio

from msgspec.structs import replace

from hasched.controller.workers import mirror
from hasched.model import link
from hasched.model.cluster import Member
from hasched.model.commands import Control, Lose, Report, SeeMember, Selector, Update
from hasched.worker.agent import GATHER_SECONDS
from tests.worker.world import simulated, started, until


@simulated()
async def test_a_result_is_committed_and_then_forgotten(world):
    worker = await world.join()
    job = await started(world, worker, env='{"A":"1"}')
    assert worker.keeper.running[job, 1].env == '{"A":"1"}'
    worker.keeper.end((job, 1), 3)
    await until(lambda: (job, 1) in worker.keeper.ledger.forgotten)
    assert (world.job(job).state, world.job(job).exit_code) == ("failed", 3)


@simulated()
async def test_a_failover_costs_no_log_entry_no_dial_and_no_resent_work(world):
    worker = await world.join()
    await started(world, worker)
    entries, dials, work = len(world.log), len(worker.ends), len(worker.seen(link.Work))
    world.elect("c2")
    assert not world.usable()
    assert await until(world.usable, 0.05) < 0.02
    welcomes = [each for end in worker.ends[:dials] for each in end.seen if isinstance(each, link.Welcome)]
    assert sorted(each.term for each in welcomes) == [1, 2]
    await asyncio.sleep(60)
    assert (len(world.log), len(worker.seen(link.Work))) == (entries, work)
    assert (worker.keeper.ledger.epoch, worker.keeper.ledger.term) == (1, 2)


@simulated()
async def test_a_result_that_one_leader_failed_to_commit_goes_to_the_next(world):
    worker = await world.join()
    job = await started(world, worker)
    world.leader.quorum = False
    worker.keeper.end((job, 1), 7)
    await asyncio.sleep(30)
    assert (job, 1) in worker.keeper.ledger.exited
    world.elect("c3")
    await until(lambda: world.job(job).exit_code == 7, 2)


@simulated()
async def test_results_that_come_close_together_share_a_report(world):
    worker = await world.join()
    *jobs, last = [await started(world, worker) for _ in range(4)]
    for job in jobs:
        worker.keeper.end((job, 1))
        await asyncio.sleep(GATHER_SECONDS / 4)
    await until(lambda: world.state.counts["done"] == len(jobs))
    worker.keeper.end((last, 1))
    await until(lambda: world.proposed, GATHER_SECONDS / 2)
    await until(lambda: world.job(last).state == "done")
    assert [len(report.exits) for report in world.commands(Report)] == [3, 1]


@simulated()
async def test_a_result_that_waits_for_company_outlives_a_failover(world):
    worker = await world.join()
    job, _ = await started(world, worker), await started(world, worker)
    worker.keeper.end((job, 1), 7)
    world.elect("c2")
    await until(lambda: world.job(job).exit_code == 7)
    await asyncio.sleep(1)
    assert len(world.commands(Report)) == 1


@simulated()
async def test_many_results_go_in_bounded_batches(world):
    worker = await world.join()
    jobs = [world.run() for _ in range(link.MAX_EXITS + 20)]
    await until(lambda: len(worker.keeper.running) == len(jobs))
    await worker.stop()
    for job in jobs:
        worker.keeper.end((job, 1))
    worker.start()
    await until(lambda: world.state.counts["done"] == len(jobs))
    assert [len(report.exits) for report in world.commands(Report)] == [link.MAX_EXITS, 20]


@simulated()
async def test_orders_given_while_the_agent_was_away_arrive(world):
    worker = await world.join()
    cancelled, limited = await started(world, worker), await started(world, worker)
    await worker.stop()
    await until(lambda: not world.usable(), 0.05)
    world.commit(Control("cancel", Selector((cancelled,))), "ann")
    world.commit(Update(limited, {"time_limit": 20}), "ann")
    late = world.run()
    worker.start()
    await until(lambda: world.job(cancelled).state == "cancelled")
    await until(lambda: world.job(limited).state == "timeout", 21)
    assert worker.keeper.launches == [(cancelled, 1), (limited, 1), (late, 1)]


@simulated()
async def test_a_signal_is_delivered_once_over_restarts_and_failovers(world):
    worker = await world.join()
    job = await started(world, worker)
    world.commit(Control("signal", Selector((job,)), "USR1"), "ann")
    await until(lambda: world.signals)
    await worker.stop()
    worker.start()
    world.elect("c2")
    await asyncio.sleep(5)
    assert [each.signal for each in world.signals] == ["USR1"]


@simulated()
async def test_blobs_are_sent_once_and_again_after_eviction(world):
    worker = await world.join()
    large = mirror.MAX_CACHED_BYTES // 3 + 1
    envs = ["a" * large, "a" * large, "b" * large, "c" * large, "a" * large, "c" * large]
    for env in envs:
        job = await started(world, worker, env=env)
        assert worker.keeper.running[job, 1].env == env
    assert [text[0] for work in worker.seen(link.Work) for text in work.blobs.values()] == list("abca")


@simulated()
async def test_a_deposed_leader_makes_the_agent_kill_nothing(world):
    worker = await world.join()
    world.leader.quorum = False
    world.elect("c2")
    job = await started(world, worker)
    # As if the worker had not had the new term, so that only the barrier protects the job.
    await worker.stop()
    worker.keeper.ledger.term = 1
    worker.cut("c2", "c3")
    worker.start()
    await asyncio.sleep(60)
    assert worker.finder.leader in ("c1:1", None)
    assert (job, 1) in worker.keeper.running


@simulated()
async def test_a_lower_term_is_not_obeyed_after_a_restart(world):
    worker = await world.join()
    world.elect("c2")
    await until(world.usable)
    await worker.stop()
    world.term = 0
    world.elect("c1")
    worker.start()
    await asyncio.sleep(10)
    assert not world.usable()
    assert "has obeyed epoch 1, term 2" in worker.finder.why_no_leader()


@simulated()
async def test_a_later_epoch_disowns_everything_and_hears_no_report(world):
    worker = await world.join()
    running, ended = await started(world, worker), await started(world, worker)
    await worker.stop()
    worker.keeper.end((ended, 1), 5)
    world.commit(Lose("w1"))
    for controller in world.controllers.values():
        controller.state.header = replace(controller.state.header, epoch=2)
    world.term = 0
    world.elect("c2")
    worker.start()
    await until(world.usable)
    assert (running, 1) not in worker.keeper.running
    assert not worker.keeper.ledger.exited
    assert not world.commands(Report)


@simulated()
async def test_a_frozen_leader_is_left_as_soon_as_another_is_elected(world):
    worker = await world.join()
    worker.cut("c1")
    world.leader.quorum = False
    world.elect("c2")
    assert await until(world.usable, 0.1) < 0.02


@simulated()
async def test_a_silent_leader_is_noticed_in_about_two_seconds(world):
    worker = await world.join()
    await asyncio.sleep(5.1)
    worker.cut("c1")
    assert 1.5 < await until(lambda: worker.finder.leader is None, 5) < 3.1
    worker.heal()
    await until(lambda: worker.agent.in_step and world.usable(), 3)


@simulated()
async def test_addresses_are_learned_from_a_follower_and_remembered(world):
    for name in world.controllers:
        world.commit(SeeMember(Member(name, link=f"{name}:2")))
    worker = await world.join(addresses=["c3:1"])
    assert worker.remembered == ("c1:2", "c2:2", "c3:2")
    await asyncio.sleep(30)
    assert len([end for end in worker.ends if not end.closed]) == 3
    await worker.stop()
    worker.cut("c3")
    world.elect("c2")
    worker.start()
    await until(world.usable)
