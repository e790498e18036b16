"""Both ends of the link together, on a virtual clock."""

import asyncio
from unittest.mock import patch

from msgspec.structs import replace

from hasched.controller import hub_hosts, hub_orders
from hasched.model import link
from hasched.model.cluster import Enrollment, Facts, Gpu, Member
from hasched.model.commands import (
    Control,
    Drain,
    Enroll,
    Expire,
    Lose,
    Register,
    RemoveWorker,
    Report,
    SeeMember,
    Selector,
    Update,
)
from hasched.model.events import JobUsage, ResourceValues
from hasched.model.launch import Failure, Output, ReadOutput
from hasched.worker.keeper.protocol import Shortage, Sick
from tests.worker.world import Keeper, now, simulated, until


async def started(world, worker, *hosts, **spec):
    job = world.run(*hosts, **spec)
    await until(lambda: (job, 1) in worker.keeper.running)
    return job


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
    assert [
        welcome.term for end in worker.ends[:dials] for welcome in end.seen if isinstance(welcome, link.Welcome)
    ] == [1, 2]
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
    large = hub_orders.MAX_CACHED_CHARACTERS // 3 + 1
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


@simulated()
async def test_a_sick_host_is_drained_before_it_is_ever_usable(world):
    worker = world.worker()
    worker.keeper.sick = "the health check failed"
    worker.start()
    await until(world.usable)
    assert world.state.workers["w1"].drain == "the health check failed"
    world.commit(Drain(("w1",), ""), "admin")
    world.elect("c2")
    await asyncio.sleep(5)
    assert not world.state.workers["w1"].drain
    worker.keeper.news.put_nowait(Sick("it failed again"))
    await until(lambda: world.state.workers["w1"].drain == "it failed again")


@simulated()
async def test_trouble_with_the_journal_holds_work_off_only_while_it_lasts(world):
    worker = await world.join()
    worker.keeper.news.put_nowait(Shortage("the disk is full"))
    await until(lambda: not world.usable())
    worker.keeper.news.put_nowait(Shortage(""))
    await until(world.usable)
    assert not world.state.workers["w1"].drain


@simulated()
async def test_a_failed_epilog_drains_before_its_exit_frees_the_host(world):
    worker = await world.join()
    job = await started(world, worker)
    worker.keeper.end((job, 1), drain="the epilog failed")
    await until(lambda: world.job(job).state == "done")
    assert [type(each) for each in world.commands(Drain | Report)] == [Drain, Report]


@simulated()
async def test_a_card_that_vanished_over_a_restart_drains(world):
    cards = (Gpu(0, uuid="GPU-a"), Gpu(1, uuid="GPU-b"))
    worker = await world.join(facts=Facts(4, 1024, cards))
    await worker.stop()
    worker.facts = Facts(4, 1024, cards[:1])
    worker.start()
    await until(lambda: len(world.state.workers["w1"].facts.gpus) == 1)
    assert world.state.workers["w1"].drain == "GPU 1 (GPU-b) has vanished"


@simulated()
async def test_a_shortage_or_a_stuck_keeper_pauses_without_the_log(world):
    worker = await world.join()
    await started(world, worker)
    entries = len(world.log)
    worker.agent.pause("host", "no room")
    await until(lambda: not world.usable(), 0.05)
    world.elect("c2")
    await until(lambda: world.hub.view("w1").connected)
    assert (world.usable(), world.hub.view("w1").paused) == (False, "no room")
    worker.agent.pause("host", "")
    await until(world.usable, 0.05)
    worker.keeper.stuck = True
    await until(lambda: "keeper does not answer" in world.hub.view("w1").paused, 15)
    worker.keeper.stuck = False
    await until(world.usable, 5)
    assert len(world.log) == entries


@simulated()
async def test_gauges_usage_and_skew_are_passed_on_only_when_they_change(world):
    worker = world.worker()
    worker.skew = 3600
    worker.start().agent.gauges = {"mem": 5.0, "bad": float("nan"), "site": "x"}
    await until(world.usable)
    job = await started(world, worker)
    await asyncio.sleep(30)
    assert abs(world.hub.view("w1").skew - 3600) < 0.1
    assert world.hub.usage(job)["w1"]["mem"] == 7
    assert [each.values for each in world.leader.events if isinstance(each, JobUsage)] == [{"mem": 7.0}]
    assert [each.values for each in world.leader.events if isinstance(each, ResourceValues)][-1] == {
        "mem": 5.0,
        "site": "x",
    }
    count = len(world.leader.events)
    await asyncio.sleep(30)
    assert len(world.leader.events) == count


@simulated()
async def test_the_first_hosts_port_reaches_the_others_across_a_failover(world):
    first, second = await world.join("w1"), await world.join("w2")
    await second.stop()
    job = await started(world, first, "w1", "w2", launch="each")
    world.elect("c2")
    second.start()
    await until(lambda: (job, 1) in second.keeper.running)
    assert second.keeper.machine.wanted((job, 1)).port == 20_000 + job


@simulated()
async def test_a_removed_worker_that_still_runs_registers_again(world):
    await world.join()
    world.commit(RemoveWorker("w1"), "admin")
    await until(lambda: "w1" in world.state.workers and world.usable())


@simulated()
async def test_a_request_is_answered_or_fails_as_worth_repeating(world):
    worker = await world.join()
    assert await world.hub.call("w1", ReadOutput(job=1, attempt=1)) == Output(b"w1")
    waiting = asyncio.create_task(world.hub.call("w1", ReadOutput(job=1, attempt=1, wait=30)))
    await asyncio.sleep(1)
    await worker.stop()
    await until(waiting.done, 0.1)
    for reply in (waiting.result(), await world.hub.call("w9", ReadOutput(job=1, attempt=1))):
        assert isinstance(reply, Failure)
        assert reply.code == "unavailable"


@simulated()
async def test_a_keeper_is_not_asked_about_an_attempt_that_has_yet_to_reach_it(world):
    worker = await world.join()
    job = await started(world, worker)
    await worker.stop()
    world.commit(Lose("w1"))
    world.commit(Register("w1", worker.facts, worker.keeper.ledger.id, worker.keeper.boot))
    late, worker.keeper.kill_delay = world.run(), 10
    worker.start()
    await asyncio.sleep(1)
    # The keeper would say that there is no such attempt, and a reader would take its output as ended.
    assert list(worker.keeper.running) == [(job, 1)]
    assert (await world.hub.call("w1", ReadOutput(job=late, attempt=1))).code == "unavailable"
    await until(lambda: (late, 1) in worker.keeper.running, 20)
    assert await world.hub.call("w1", ReadOutput(job=late, attempt=1)) == Output(b"w1")


@simulated()
async def test_work_that_crosses_a_drain_on_its_way_is_handed_back(world):
    worker = await world.join()
    job = world.run()
    worker.agent.condemn("GPU 1 has vanished")
    await until(lambda: world.job(job).state == "pending")
    assert (worker.keeper.launches, world.state.workers["w1"].drain) == ([], "GPU 1 has vanished")


async def with_prologs(world, *seconds):
    workers = [world.worker(f"w{number}") for number in range(1, len(seconds) + 1)]
    for worker, length in zip(workers, seconds, strict=True):
        worker.keeper.prolog = length
        worker.start()
    await until(lambda: all(world.usable(worker.name) for worker in workers))
    return workers


@simulated()
async def test_a_command_waits_for_every_prolog_over_failovers_and_restarts(world):
    workers = await with_prologs(world, 0, 1, 100)
    job = world.run("w1", "w2", "w3", launch="each", time_limit=50)
    await asyncio.sleep(10)
    await workers[1].stop()
    world.elect("c2")
    workers[1].start()
    await asyncio.sleep(89)
    assert not any(worker.keeper.launches for worker in workers)
    await until(lambda: all(worker.keeper.launches for worker in workers), 2)
    assert [worker.keeper.machine.wanted((job, 1)).port for worker in workers[1:]] == [20_000 + job] * 2


@simulated()
async def test_a_prolog_that_fails_requeues_a_job_that_has_started_nowhere(world):
    first, second = await with_prologs(world, 1, 100)
    job = world.run("w1", "w2")
    await asyncio.sleep(10)
    second.keeper.end((job, 1), None, outcome="host_failed")
    await until(lambda: world.job(job).state == "pending")
    assert not first.keeper.launches


@simulated()
async def test_a_new_leader_awaits_no_host_that_has_finished_or_that_was_never_asked(world):
    first, second, third = await with_prologs(world, 1, 0, 0)
    await third.stop()
    job = world.run("w1", "w2", "w3", launch="each")
    await until(lambda: second.keeper.running, 5)
    await second.stop()
    second.keeper.prolog = 1
    second.start()
    first.keeper.end((job, 1))
    await until(lambda: world.state.workers["w2"].facts.prolog and world.job(job).attempts[0].exits)
    world.elect("c2")
    third.start()
    await until(lambda: third.keeper.running)
