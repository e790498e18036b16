"""What a host tells the leader of itself, and jobs that span several."""

import asyncio

from hasched.model.cluster import Facts, Gpu
from hasched.model.commands import Drain, Lose, Register, RemoveWorker, Report
from hasched.model.events import JobUsage, ResourceValues
from hasched.model.launch import Failure, Output, ReadOutput
from hasched.worker.keeper.protocol import Shortage, Unhealthy
from tests.worker.world import simulated, started, until


@simulated()
async def test_an_unhealthy_host_is_drained_before_it_is_ever_usable(world):
    worker = world.worker()
    worker.keeper.sick = "the health check failed"
    worker.start()
    await until(world.usable)
    assert world.state.workers["w1"].drain == "the health check failed"
    world.commit(Drain(("w1",), ""), "admin")
    world.elect("c2")
    await asyncio.sleep(5)
    assert not world.state.workers["w1"].drain
    worker.keeper.news.put_nowait(Unhealthy("it failed again"))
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
async def test_memory_that_files_hold_is_not_offered_while_they_do(world):
    worker = await world.join()
    job, offer = await started(world, worker), worker.facts.mem_mb
    for withheld, note in ((300, "files hold it"), (0, "")):
        worker.keeper.news.put_nowait(Shortage("", withheld, note))
        await until(lambda: world.state.workers["w1"].facts.mem_mb == max(0, offer - withheld))  # noqa: B023
        assert "".join(world.hub.view("w1").notes) == note and world.usable() and world.job(job).state == "running"


@simulated()
async def test_a_failed_epilog_drains_before_its_exit_frees_the_host(world):
    worker = await world.join()
    job = await started(world, worker)
    worker.keeper.end((job, 1), drain="the epilog failed")
    await until(lambda: world.job(job).state == "done")
    assert [type(each) for each in world.commands(Drain | Report)] == [Drain, Report]


@simulated()
async def test_a_gpu_that_vanished_over_a_restart_drains(world):
    gpus = (Gpu(0, uuid="GPU-a"), Gpu(1, uuid="GPU-b"))
    worker = await world.join(facts=Facts(4, 1024, gpus))
    await worker.stop()
    worker.facts = Facts(4, 1024, gpus[:1])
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
    job = world.run("w1", "w2", launch="each")
    await until(lambda: first.keeper.preparing)
    world.elect("c2")
    await asyncio.sleep(60)
    assert not first.keeper.launches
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
async def test_a_host_with_no_prolog_is_waited_for_too(world):
    first, second = await with_prologs(world, 0, 0)
    second.keeper.prolog = 100  # As a slow look-up of the user, of which its facts say nothing.
    job = world.run("w1", "w2")
    await asyncio.sleep(10)
    second.keeper.end((job, 1), None, outcome="host_failed", fault="account")
    await until(lambda: world.job(job).state == "pending")
    assert not first.keeper.launches


@simulated()
async def test_a_new_leader_does_not_gather_the_hosts_of_a_running_job_again(world):
    first, second = await with_prologs(world, 0, 0)
    job = world.run("w1", "w2", launch="each")
    await until(lambda: second.keeper.running)
    await second.stop()
    world.elect("c2")
    await asyncio.sleep(4)
    assert not first.keeper.machine.wanted((job, 1)).gathering
