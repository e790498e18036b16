"""A leader that goes on from a survivor which lacked the last entries, with real agents that say what they ran."""

import asyncio

from msgspec.structs import replace

from hasched.model import commands as c
from hasched.model import link
from hasched.model.cluster import Enrollment, Facts, Gpu, Token
from hasched.model.decisions import Dispatch
from hasched.model.jobs import Allocation, Dependency, GpuUse, JobSpec, Share
from hasched.state import State, apply_calls, validate_state
from hasched.state.awaiting import AWAITING
from hasched.state.recovery import IN_DOUBT, may_testify
from hasched.state.restore import recover
from tests.worker.world import simulated, started, until

TERM = 1_000_000


def submit(world, **spec):
    return world.commit(c.Submit((c.Submission(JobSpec(command=("true",), **spec)),)), "ann").ids[0]


async def run(world, worker, job, *hosts):
    world.dispatch(job, *hosts)
    key = (job, len(world.state.job(job).attempts))
    await until(lambda: key in worker.keeper.running)
    return key


async def run_with(world, worker, job, allocation):
    claim = world.commit(c.Claim("test")).version
    world.commit(c.Decide(claim, 0, world.state.config_version, (Dispatch(job, 1, allocation),)))
    await until(lambda: (job, 1) in worker.keeper.running)


async def finish(world, worker, key, code=0):
    worker.keeper.end(key, code)
    await until(lambda: key in worker.keeper.ledger.forgotten)


def lose_entries(world, kept, recover=recover):
    """Every controller stops. They come back with the first `kept` entries, recovered, and `world.elect` starts one."""
    del world.log[kept:]
    world.term = TERM
    for each in world.controllers.values():
        each.lead(False)
        each.state, each.applied = State(), kept
        for time, level, call in world.log:
            apply_calls(each.state, time, 0.0, [call], level)
        recover(each.state, world.leader.wall(), TERM, "c1", Token("new", "hash of new", "root", "admin"))
        validate_state(each.state)


async def go_on(world, *names):
    world.leader.silent.clear()
    world.elect("c1")
    await until(lambda: all(map(world.usable, names or ("w1",))), 5)
    await asyncio.sleep(3)
    validate_state(world.state)


def outcome(world, job):
    job = world.state.job(job)
    return job.state, job.exit_code


@simulated()
async def test_running_jobs_go_on_and_their_true_exits_arrive_whatever_the_survivor_knew_of_them(world):
    w1 = await world.join()
    known, waiting = await started(world, w1), submit(world)
    kept = len(world.log)
    await run(world, w1, waiting)
    unknown = await started(world, w1, name="late", time_limit=900)
    lose_entries(world, kept)
    await go_on(world)
    jobs = (known, waiting, unknown)
    assert [world.job(job).state for job in jobs] == ["running"] * 3
    late = world.job(unknown)
    assert (late.user, late.spec.name, late.spec.time_limit, world.state.used["w1"].cpus) == ("ann", "late", 900, 3)
    for code, job in enumerate(jobs):
        await finish(world, w1, (job, 1), code)
    assert [outcome(world, job) for job in jobs] == [("done", 0), ("failed", 1), ("failed", 2)]
    assert w1.keeper.launches == [(job, 1) for job in jobs]
    assert submit(world) > unknown + 10**6


@simulated()
async def test_jobs_that_ended_in_the_lost_entries_do_not_run_again_and_those_that_never_ran_are_released(world):
    w1 = await world.join()
    running, ran, never, kept_back = await started(world, w1), submit(world), submit(world), submit(world, hold=True)
    array, after = submit(world, array="1-3"), submit(world, after=(Dependency(ran),))
    kept = len(world.log)
    await finish(world, w1, (running, 1), 3)
    await finish(world, w1, await run(world, w1, ran))
    world.commit(c.Control("hold", c.Selector((array + 1,))), "ann")
    world.commit(c.Control("release", c.Selector((array + 1,))), "ann")
    await finish(world, w1, await run(world, w1, array + 1), 4)
    lose_entries(world, kept)
    assert {world.job(job).reason for job in (ran, never, array, after)} == {AWAITING}
    await go_on(world)
    assert [outcome(world, job) for job in (running, ran, array + 1)] == [("failed", 3), ("done", 0), ("failed", 4)]
    states = [world.state.job(job).state for job in (never, array + 2, after, kept_back)]
    assert (states, world.job(after).waits_for) == (["pending", "pending", "pending", "held"], ())
    assert (len(w1.keeper.launches), list(world.hub.recovery_warnings())) == (3, [])


@simulated()
async def test_a_restarted_agent_still_knows_what_runs_and_what_has_run(world):
    w1 = await world.join(facts=Facts(5000, 1024, gpus=(Gpu(0), Gpu(1))))
    ran, on_gpu, never = submit(world, on_lost="requeue"), submit(world, gpus=1), submit(world)
    kept = len(world.log)
    await finish(world, w1, await run(world, w1, ran))
    allocation = Allocation((Share("w1", 1, 1, gpus=(GpuUse(1, 100, 0, True),)),))
    await run_with(world, w1, on_gpu, allocation)
    await w1.stop()
    lose_entries(world, kept)
    w1.start()
    await go_on(world)
    assert world.job(on_gpu).live_attempt.allocation == allocation
    assert [world.job(job).state for job in (ran, never)] == ["held", "pending"]
    assert world.job(ran).reason == IN_DOUBT
    assert "outcome is lost: 1;" in next(world.hub.recovery_warnings())
    world.commit(c.Control("release", c.Selector((ran,))), "ann")
    assert await run(world, w1, ran) == (ran, 2)


@simulated()
async def test_only_what_an_absent_worker_could_have_run_stays_held_until_it_is_back(world):
    w1, w2 = await world.join(), await world.join("w2")
    there, anywhere, here = submit(world), submit(world), submit(world, only_hosts=("w1",))
    blocked = submit(world, after=(Dependency(await started(world, w1)),))
    kept = len(world.log)
    await run(world, w2, there, "w2")
    w2.cut()
    lose_entries(world, kept)
    await go_on(world)
    jobs = (there, anywhere, here, blocked)
    assert [world.job(job).state for job in jobs] == ["held", "held", "pending", "pending"]
    assert "as w2 may have run them and has not said: 2;" in next(world.hub.recovery_warnings())
    w2.heal()
    await until(lambda: world.job(anywhere).state == "pending", 30)
    assert (world.job(there).state, w2.keeper.launches) == ("running", [(there, 1)])


@simulated()
async def test_removing_an_absent_worker_clears_nothing(world):
    await world.join()
    w2, job = await world.join("w2"), submit(world)
    await w2.stop()
    lose_entries(world, len(world.log))
    await go_on(world)
    assert isinstance(world.commit(c.RemoveWorker("w2")), c.Done)
    await asyncio.sleep(10)
    assert world.job(job).state == "held"


@simulated()
async def test_a_job_on_two_hosts_is_put_together_again_even_if_one_joined_in_the_lost_entries(world):
    w1 = await world.join()
    kept = len(world.log)
    w2 = await world.join("w2")
    job = await started(world, w1, "w1", "w2", launch="each")
    await until(lambda: (job, 1) in w2.keeper.running)
    w2.cut()
    lose_entries(world, kept)
    await go_on(world)
    assert world.job(job).live_attempt.unconfirmed == ("w2",)
    w2.heal()
    await until(lambda: world.usable("w2"), 30)
    await finish(world, w1, (job, 1))
    await finish(world, w2, (job, 1), 9)
    assert (outcome(world, job), w2.keeper.launches) == (("failed", 9), [(job, 1)])


@simulated()
async def test_a_later_attempt_on_another_host_takes_the_place_of_the_one_that_the_survivor_knew(world):
    w1, w2 = await world.join(), await world.join("w2")
    job = await started(world, w1, retries=5)
    kept = len(world.log)
    await finish(world, w1, (job, 1), 1)
    await finish(world, w1, await run(world, w1, job), 1)
    await run(world, w2, job, "w2")
    w1.cut()
    lose_entries(world, kept)
    await go_on(world, "w2")
    w1.heal()
    await until(lambda: world.usable("w1"), 30)
    await finish(world, w2, (job, 3))
    assert (outcome(world, job), len(w1.keeper.launches + w2.keeper.launches)) == (("done", 0), 3)


@simulated()
async def test_a_lost_cancel_and_a_lost_extension_of_the_time_limit_stand(world):
    w1 = await world.join()
    cancelled, extended = await started(world, w1), await started(world, w1, time_limit=60)
    kept = len(world.log)
    world.commit(c.Control("cancel", c.Selector((cancelled,))), "ann")
    world.commit(c.Update(extended, {"time_limit": 600}), "root")
    await until(lambda: world.job(cancelled).state == "cancelled")
    lose_entries(world, kept)
    await go_on(world)
    await asyncio.sleep(100)
    assert [world.job(job).state for job in (cancelled, extended)] == ["cancelled", "running"]


@simulated()
async def test_nothing_starts_on_a_workers_word_and_it_is_heard_only_once(world):
    w1, w2 = await world.join(), await world.join("w2")
    await w1.stop()
    lose_entries(world, len(world.log))
    await go_on(world, "w2")
    shares = (Share("w1", 1, 1), Share("w2", 1, 1))
    made_up = c.FoundAttempt(77, 1, shares=shares, user="bob", spec=JobSpec(command=("rm",), queue="normal"))
    testimony = c.Adopt("w1", w1.keeper.ledger.id, w1.keeper.boot, (made_up, replace(made_up, job=2**40)))
    assert isinstance(world.commit(testimony), c.Done)
    assert world.commit(testimony).code == "stale"
    await asyncio.sleep(1)
    assert (w2.keeper.launches, sorted(world.state.jobs)) == ([], [77])
    assert "submit it again" in world.leader.stored[world.job(77).script]


@simulated()
async def test_the_jobs_of_an_agent_of_the_last_release_go_on_and_what_it_cannot_vouch_for_stays_held(world):
    w1 = await world.join()
    known, never = submit(world), submit(world)
    kept = len(world.log)
    await run(world, w1, known)
    unknown = await started(world, w1)
    hello = w1.agent._hello
    w1.agent._hello = lambda *arguments: replace(hello(*arguments), testimony=None, watermark=None)
    lose_entries(world, kept)
    await go_on(world)
    for job in (known, unknown):
        await finish(world, w1, (job, 1), 5)
    assert [outcome(world, job) for job in (known, unknown, never)] == [("failed", 5), ("failed", 5), ("held", None)]


@simulated()
async def test_an_attempt_of_another_job_under_the_same_id_is_not_taken_for_it(world):
    w1 = await world.join()
    kept = len(world.log)
    job = await started(world, w1)
    world.log[kept:] = [(*world.log[-1][:2], c.Call(c.Submit((c.Submission(JobSpec(command=("other",))),)), "bob"))]
    lose_entries(world, kept + 1)
    await go_on(world)
    assert (world.job(job).user, world.job(job).state, w1.keeper.running) == ("bob", "pending", {})


@simulated()
async def test_a_job_that_was_cancelled_since_the_recovery_does_not_come_back_with_a_late_worker(world):
    w1, w2 = await world.join(), await world.join("w2")
    held, moved, requeued = submit(world), await started(world, w1, retries=1), await started(world, w2, "w2")
    kept = len(world.log)
    await finish(world, w1, (moved, 1), 1)
    world.commit(c.Control("cancel", c.Selector((requeued,))), "ann")
    await until(lambda: world.job(requeued).state == "cancelled")
    world.commit(c.Control("requeue", c.Selector((requeued,))), "ann")
    for job in (held, moved, requeued):
        await run(world, w2, job, "w2")
    w1.cut(), w2.cut()
    lose_entries(world, kept)
    world.leader.silent.clear()
    world.elect("c1")
    await asyncio.sleep(1)
    world.commit(c.Control("cancel", c.Selector((held, moved))), "ann")
    for worker in (w2, w1):
        worker.heal()
        await asyncio.sleep(15)
    assert [world.job(job).state for job in (held, moved, requeued)] == ["cancelled", "cancelled", "running"]
    assert list(w2.keeper.running) == [(requeued, 2)]


@simulated()
async def test_no_worker_has_a_say_in_a_job_that_was_submitted_since_the_recovery(world):
    w1, w2 = await world.join(), await world.join("w2")
    w2.cut()
    lose_entries(world, len(world.log))
    await go_on(world)
    job = await started(world, w1)
    w2.agent.recollection.testimony = lambda held: link.Testimony((link.Recalled(job, 2),), ((job, 3),), True)
    w2.heal()
    await until(lambda: world.usable("w2"), 30)
    assert (world.job(job).state, len(world.job(job).attempts), list(w1.keeper.running)) == ("running", 1, [(job, 1)])


@simulated(lost_after=20)
async def test_an_attempt_number_is_not_given_again_while_the_worker_that_may_have_had_it_is_away(world):
    w1, w2, _ = await world.join(), await world.join("w2"), await world.join("w3")
    job = await started(world, w1, on_lost="requeue")
    kept = len(world.log)
    w1.cut()
    await until(lambda: world.job(job).state == "pending", 30)
    await run(world, w2, job, "w2")
    w2.cut()
    lose_entries(world, kept)
    await go_on(world, "w3")
    await asyncio.sleep(40)
    assert (world.state.workers["w1"].state, world.job(job).state) == ("lost", "held")
    assert "as w1, w2 may have run them" in " ".join(world.hub.recovery_warnings())
    w2.heal()
    await until(lambda: world.usable("w2"), 30)
    await finish(world, w2, (job, 2), 6)
    assert (outcome(world, job), w2.keeper.launches) == (("failed", 6), [(job, 2)])


@simulated()
async def test_a_retry_waits_only_for_an_absent_worker_that_could_have_run_it(world):
    w1, w2 = await world.join(), await world.join("w2")
    here, anywhere = await started(world, w1, retries=1, only_hosts=("w1",)), await started(world, w1, retries=1)
    w2.cut()
    lose_entries(world, len(world.log))
    await go_on(world)
    new = await started(world, w1, retries=1)
    for job in (here, anywhere, new):
        await finish(world, w1, (job, 1), 1)
    await asyncio.sleep(1)
    assert [world.job(job).state for job in (here, anywhere, new)] == ["pending", "held", "pending"]
    w2.heal()
    await until(lambda: world.job(anywhere).state == "pending", 30)


@simulated()
async def test_a_users_hold_outlasts_that_of_the_recovery(world):
    await world.join()
    plain, whole, part = submit(world), submit(world, array="1-3"), submit(world, array="1-3")
    lose_entries(world, len(world.log))
    done = world.commit(c.Control("hold", c.Selector((plain, whole, part + 1))), "ann")
    assert (done.count, done.skipped) == (5, {})
    assert isinstance(world.commit(c.Update(part + 2, {"name": "changed"}), "ann"), c.Done)
    await go_on(world)
    states = [world.state.job(job).state for job in (plain, whole + 1, part + 1, part + 2, part + 3)]
    assert states == ["held", "held", "held", "pending", "pending"]
    assert world.commit(c.Control("release", c.Selector((plain, whole, part))), "ann").count == 5


@simulated()
async def test_a_host_with_no_record_is_not_heard_if_it_joined_since_or_comes_after_lost_after(world):
    await world.join()
    lose_entries(world, len(world.log))
    await go_on(world)
    world.commit(c.Enroll(Enrollment("new", "key"), joining=True), "root")
    assert [may_testify(world.state, name, 1) for name in ("new", "late")] == [False, True]
    assert world.commit(c.Adopt("new", "journal", "boot", (c.FoundAttempt(77, 1),))).code == "stale"
    testimony = c.Call(c.Adopt("late", "journal", "boot", (c.FoundAttempt(77, 1),)))
    lost_after = world.state.config.cluster.lost_after
    (result,), _ = apply_calls(world.state, world.leader.wall(), lost_after + 1, [testimony], world.level)
    assert (result.code, may_testify(world.state, "late", 1), world.state.jobs) == ("stale", False, {})


@simulated()
async def test_an_adopted_attempt_holds_its_licences_until_it_ends(world):
    w1 = await world.join()
    job, kept = submit(world), len(world.log)
    allocation = Allocation((Share("w1", 1, 1),), {"licence": 2})
    await run_with(world, w1, job, allocation)
    await w1.stop()
    lose_entries(world, kept)
    w1.start()
    await go_on(world)
    assert (world.job(job).live_attempt.allocation, list(world.state.shared)) == (allocation, ["licence"])
    await finish(world, w1, (job, 1))
    assert not world.state.shared


@simulated()
async def test_a_hold_outlasts_the_attempts_that_a_late_worker_tells_of_unless_it_was_released_before(world):
    w1 = await world.join()
    failed, running, array = (submit(world, retries=3, **more) for more in ({}, {}, {"array": "1-2"}))
    released, by_admin = submit(world, retries=3, hold=True), submit(world, retries=3)
    kept = len(world.log)
    for action in ("hold", "release"):
        world.commit(c.Control(action, c.Selector((array + 1, released))), "ann")
    for job in (failed, failed, array + 1, released, by_admin):
        await finish(world, w1, await run(world, w1, job), 1)
    await run(world, w1, running)
    w1.cut()
    lose_entries(world, kept)
    world.elect("c1")
    await asyncio.sleep(1)
    world.commit(c.Control("hold", c.Selector((failed, running, array))), "ann")
    world.commit(c.Control("hold", c.Selector((by_admin,))), "root")
    w1.heal()
    await until(lambda: world.usable("w1"), 30)
    await finish(world, w1, (running, 1), 1)
    await asyncio.sleep(10)
    jobs = [world.job(job) for job in (failed, running, array + 1, by_admin, released)]
    assert [job.state for job in jobs] == ["held"] * 4 + ["pending"]
    assert ([len(job.attempts) for job in jobs], jobs[3].halted_by) == ([2, 1, 1, 1, 1], "root")
    world.commit(c.Control("release", c.Selector((failed,))), "ann")
    await finish(world, w1, await run(world, w1, failed), 1)
    assert world.job(failed).state == "pending"
