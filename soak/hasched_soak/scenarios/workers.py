"""Failures of workers, and of launches, that users of other schedulers have met."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext

from hasched.model.jobs import OnLost
from hasched.worker.keeper.journal.file import JOURNAL_FILE
from hasched_soak.real import image
from hasched_soak.real.rig import until
from hasched_soak.scenarios.stage import SITE, PlannedJob, Stage, scenario

WORKER, *OTHERS = SITE.workers


async def _start_on_worker(stage: Stage, policies: list[OnLost]) -> list[PlannedJob]:
    """A job for each policy. Their further attempts may go anywhere."""
    await stage.drain(*OTHERS)
    started = await stage.submit_all([stage.plan(on_lost=policy) for policy in policies])
    await stage.started(*started)
    await stage.resume(*OTHERS)
    return started


async def purged_job_resent(stage: Stage) -> None:
    """A finished job is purged, and its worker resends old state: it does not run again."""
    await stage.configure("retention = 1")
    journal = stage.rig.home(WORKER) / JOURNAL_FILE
    job = await stage.submit_unchecked(only_hosts=(WORKER,), on_lost="requeue")
    await stage.started(job)
    while_it_ran = journal.read_bytes()
    stage.finish(job)

    async def is_purged() -> bool:
        return (await stage.answer("GET", f"/v1/jobs/{job.id}")).status == 404

    # Retention is applied once a minute.
    await until("the job to be purged", is_purged, seconds=150)
    await stage.configure("")
    async with stage.faults.crash_host(WORKER):
        journal.write_bytes(while_it_ran)
    await stage.serves(WORKER)
    stage.expect(len(stage.marks(job, "start")) == 1, "P3", "the purged job ran again")
    stage.expect(await is_purged(), "P3", "the worker's report brought the purged job back")


async def worker_dies_with_fifty_jobs(stage: Stage) -> None:
    """A worker with 50 requeueable jobs dies: each is requeued once, and attempt counts survive a failover."""
    jobs = await _start_on_worker(stage, ["requeue"] * 50)
    async with stage.faults.crash_host(WORKER):
        await stage.started(*jobs, attempt=2)
        await stage.fail_over()
    await stage.serves(WORKER)
    attempts = sorted({row["attempt"] for row in await stage.listing(state="running")})
    stage.expect(attempts == [2], "P3", f"the jobs are in the attempts {attempts}")
    stage.finish(*jobs)


async def worker_cut_off_and_back(stage: Stage) -> None:
    """A worker is cut off past `lost_after`, and returns: each `on_lost` policy does what it says."""
    fail, requeue, fence = await _start_on_worker(stage, ["fail", "requeue", "fence"])
    async with stage.faults.partition(WORKER):
        cut = stage.rig.now()
        await stage.reaches(fail.id, "lost")
        early = stage.rig.now() - cut < SITE.lost_after - SITE.silent_after
        stage.expect(not early, "P4", "the job was declared lost before lost_after")
        await stage.started(requeue, fence, attempt=2)
        await asyncio.sleep(1)
        stage.expect(fail.plan.name in stage.rig.jobs.alive(), "P4", "a job without a lease was killed meanwhile")
    await stage.rig.worker_is(WORKER, "up")
    await stage.gone(fail)
    await stage.serves(WORKER)
    back = stage.rig.now()
    await asyncio.sleep(1)
    stage.expect(stage.marks(requeue, "alive", 1)[-1].time < back, "P5", "the old attempt outlived its worker's return")
    stage.finish(requeue, fence)


async def forking_job_cancelled(stage: Stage) -> None:
    """The agent restarts, and a job with a detached descendant is cancelled: no descendant lives."""
    job = await stage.submit(only_hosts=(WORKER,), forks=True)

    async def has_forked() -> bool:
        return stage.rig.jobs.alive().count(job.plan.name) >= 2

    await until("the job to fork", has_forked)
    await stage.restart_agent(WORKER)
    await stage.cancel(job)
    await stage.reaches(job.id, "cancelled")
    stage.expect(job.plan.name not in stage.rig.jobs.alive(), "P5", "a descendant outlived its cancelled job")
    await stage.serves(WORKER)


async def containers_end_with_their_jobs(stage: Stage) -> None:
    """Jobs in containers outlive an agent and a leader. None outlives a cancel, or the death of its keeper."""
    path = str(image.make_archive(stage.rig.home(WORKER).parent / "image.tar"))
    plans = [stage.plan(only_hosts=(WORKER,), forks=True, container=path, code=5) for _ in range(3)]
    ending, cancelled, lost = await stage.submit_all(plans)
    await stage.started(ending, cancelled, lost)
    await stage.restart_agent(WORKER)
    await stage.fail_over()
    stage.finish(ending)
    await stage.cancel(cancelled)
    for job, state in ((ending, "failed"), (cancelled, "cancelled")):
        await stage.reaches(job.id, state)
        stage.expect(job.plan.name not in stage.rig.jobs.alive(), "P5", f"a container outlived the {state} job")
    async with stage.faults.kill_keeper(WORKER):
        await stage.reaches(lost.id, "lost")
    await stage.gone(lost)
    await stage.serves(WORKER)


async def worker_folder_deleted(stage: Stage) -> None:
    """A worker's folder is deleted under running jobs: no attempt starts twice."""
    fail, *again = await _start_on_worker(stage, ["fail", "requeue", "fence"])
    async with stage.faults.wipe_worker(WORKER):
        pass
    await stage.reaches(fail.id, "lost")
    await stage.gone(fail)
    await stage.started(*again, attempt=2)
    stage.finish(*again)


async def only_the_keeper_dies(stage: Stage) -> None:
    """Only the keeper dies: no orphan, and never an exit code of 0."""
    job = await stage.submit(only_hosts=(WORKER,), forks=True)
    await stage.wrote(job, "alive")
    async with stage.faults.kill_keeper(WORKER):
        lost = await stage.reaches(job.id, "lost")
    stage.expect(job.plan.name not in stage.rig.jobs.alive(), "P5", "the job is lost, and its processes live")
    stage.expect(lost["exit_code"] != 0, "P4", "a job that was lost has exit code 0")
    await stage.serves(WORKER)


async def gpu_pair_after_failover(stage: Stage) -> None:
    """After a failover one of four 2-GPU jobs is replaced: the new job gets exactly the freed pair."""
    jobs = await stage.submit_all([stage.plan(only_hosts=(WORKER,), gpus=2) for _ in range(4)])
    freed = (await stage.started(*jobs))[2].gpus
    await stage.fail_over()
    new = await stage.submit(only_hosts=(WORKER,), gpus=2)
    stage.finish(jobs[2])
    (mark,) = await stage.started(new)
    stage.expect(sorted(mark.gpus) == sorted(freed), "P5", f"GPUs {freed} were freed, and it got {mark.gpus}")
    stage.finish(new, *jobs)


async def cancel_at_each_stage(stage: Stage) -> None:
    """An 8-GPU job is cancelled at each stage of its launch: the next one starts."""
    wait, reached = stage.rig.folder / "prolog-waits", stage.rig.folder / "prolog-runs"
    script = 'while [ -e "$1" ]; do touch "$2"; sleep 0.1; done'
    await stage.restart_agent(WORKER, prolog=["sh", "-c", script, "prolog", str(wait), str(reached)])

    async def in_prolog() -> bool:
        return reached.exists()

    for when in ("submitted", "dispatched", "delivered", "in its prolog", "running"):
        delaying: AbstractAsyncContextManager[None] = nullcontext()
        if when == "dispatched":
            delaying = stage.faults.partition(WORKER, direction="in")
        elif when == "delivered":
            delaying = stage.faults.pause_keeper(WORKER)
        elif when == "in its prolog":
            wait.touch()
        async with delaying:
            job = await stage.submit(only_hosts=(WORKER,), gpus=8)
            # A worker that stays out of touch gets no job, and then the stage cannot be reached.
            await stage.rig.ask(
                "POST", "/v1/jobs/wait", {"ids": [job.id], "until": "started", "timeout": 2 * (when != "submitted")}
            )
            if when == "in its prolog":
                await until("the prolog to run", in_prolog)
            elif when == "running":
                await stage.started(job)
            await stage.cancel(job)
        await stage.reaches(job.id, "cancelled")
        wait.unlink(missing_ok=True)
        await stage.reaches((await stage.submit(only_hosts=(WORKER,), gpus=8, seconds=0)).id, "done")
    await stage.restart_agent(WORKER)


SCENARIOS = [
    scenario(containers_end_with_their_jobs)._replace(why_unavailable=image.why_unavailable),
    *map(scenario, (purged_job_resent, worker_dies_with_fifty_jobs, worker_cut_off_and_back, forking_job_cancelled)),
    *map(scenario, (worker_folder_deleted, only_the_keeper_dies, gpu_pair_after_failover, cancel_at_each_stage)),
]
