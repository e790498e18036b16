"""What a lab relies on, across a failover: streams, orders, unhealthy hosts, reservations, usage and notices."""

import asyncio
import json
from contextlib import closing

from hasched_soak.evidence import Step
from hasched_soak.real.mailbox import Mailbox
from hasched_soak.real.rig import until
from hasched_soak.scenarios.stage import SITE, Stage, scenario

WORKER, *OTHERS = SITE.workers


async def terminal_outlives_failover(stage: Stage) -> None:
    """A job on a terminal goes on through a failover, and its output arrives whole and once."""
    began, go = stage.rig.folder / "terminal-began", stage.rig.folder / "terminal-go"
    script = 'test -t 1 && seq 500; touch "$1"; until [ -e "$2" ]; do sleep 0.1; done; seq 501 1000; exit 4'
    run = asyncio.create_task(stage.rig.command("run", "--pty", "--", "sh", "-c", script, "sh", str(began), str(go)))

    async def has_begun() -> bool:
        return began.exists() or run.done()

    async def has_ended() -> bool:
        return run.done()

    await until("the terminal's job to start", has_begun)
    await stage.fail_over()
    go.touch()
    await until("`hasched run` to end", has_ended)
    code, output, errors = run.result()
    whole = [word for word in output.split() if word.isdigit()] == [str(number) for number in range(1, 1001)]
    stage.expect(code == 4 and whole, "P4", f"run exited with {code} after {len(output.split())} lines: {errors}")
    await stage.serves(WORKER)


async def orders_outlive_failover(stage: Stage) -> None:
    """A hold and a suspension stand through a failover and an agent's restart, and a signal arrives once."""
    paused, signalled = await stage.submit_all([stage.plan(only_hosts=(WORKER,)) for _ in range(2)])
    await stage.wrote(paused, "alive")
    await stage.wrote(signalled, "alive")
    first = await stage.submit()
    held = await stage.submit(seconds=0, after=first.id)
    await stage.do(stage.step("hold", job=held.id))
    await stage.do(stage.step("suspend", job=paused.id))
    await stage.do(stage.step("signal", job=signalled.id))
    await stage.wrote(signalled, "signal")
    await stage.fail_over()
    await stage.restart_agent(WORKER)
    stage.finish(first)
    # The checker holds a task to its orders only once the cluster has been calm for a while.
    calm = stage.rig.now() + SITE.slack + 1

    async def has_been_calm() -> bool:
        return stage.marks(signalled, "alive")[-1].time > calm

    await until("the signalled job to go on", has_been_calm)
    for job in (held, paused):
        await stage.do(Step(op="read", job=job.id))
    await stage.do(stage.step("release", job=held.id))
    await stage.do(stage.step("resume", job=paused.id))
    stage.finish(paused, signalled)


async def unhealthy_host_stays_drained(stage: Stage) -> None:
    """A job whose prolog fails runs elsewhere, which drains the first host, and the next leader keeps it drained."""
    await stage.restart_agent(WORKER, prolog=["sh", "-c", "echo a fan is dead; exit 1"])
    await stage.drain(*OTHERS)

    async def refused() -> bool:
        return bool((await stage.rig.worker_is(WORKER, "up"))["notes"])

    with stage.faults.recorded("unhealthy", WORKER):
        job = await stage.submit(seconds=0)
        await until("the host to refuse the job's user", refused)
        await stage.resume(*OTHERS)
        await stage.reaches(job.id, "done")
        await stage.rig.worker_is(WORKER, "drained")
    await stage.fail_over()
    view = await stage.rig.worker_is(WORKER, "drained")
    stage.expect("a fan is dead" in view["drain"], "P1", f"the reason for the drain is now {view['drain']!r}")
    stage.expect(stage.marks(job, "start")[0].host != WORKER, "P5", "the job ran on the unhealthy host")
    async with stage.faults.kill(WORKER):
        stage.rig.settings[WORKER] = {}
    await stage.rig.worker_is(WORKER, "drained")
    await stage.resume(WORKER)


async def unstartable_job_is_held(stage: Stage) -> None:
    """A job whose prolog fails everywhere is held and drains no host. Once released under a new leader, it runs."""
    broken = stage.rig.folder / "prolog-fails"
    broken.touch()
    hosts = (WORKER, OTHERS[0])
    for name in hosts:
        await stage.restart_agent(name, prolog=["test", "!", "-e", str(broken)])
    with stage.faults.recorded("unhealthy", hosts[0]), stage.faults.recorded("unhealthy", hosts[1]):
        job = await stage.submit(seconds=0, only_hosts=hosts)
        await stage.reaches(job.id, "held")
    broken.unlink()
    await stage.fail_over()
    await stage.do(stage.step("release", job=job.id))
    await stage.reaches(job.id, "done")
    for name in hosts:
        await stage.restart_agent(name)
        await stage.rig.worker_is(name, "up")


async def reservation_outlives_failover(stage: Stage) -> None:
    """A reservation keeps a job off its host under the next leader too, and `why` names it."""
    await stage.rig.ask("POST", "/v1/reservations", {"name": "repairs", "duration": 3600, "hosts": [WORKER]})
    job = await stage.submit(seconds=0, only_hosts=(WORKER,))
    await stage.fail_over()
    await stage.serves(*OTHERS)
    why = await stage.rig.ask("GET", f"/v1/jobs/{job.id}/why")
    stage.expect(not stage.marks(job, "start"), "P5", "the job ran on a host that is reserved")
    stage.expect("repairs" in json.dumps(why), "P9", f"why does not name the reservation: {why}")
    await stage.rig.ask("DELETE", "/v1/reservations/repairs")


async def usage_outlives_failover(stage: Stage) -> None:
    """A job's usage is counted once, and a controller that was rebuilt from its peers reports the same."""
    user = f"{stage.prefix}payer"
    job = await stage.submit(user=user, cpus=40, gpus=4)
    await stage.started(job)
    await stage.fail_over()
    stage.finish(job)
    hours = (await stage.reaches(job.id, "done"))["elapsed"] / 3600

    async def reported() -> tuple[float, float]:
        usage = await stage.rig.ask("GET", "/v1/usage", None, user=user, to=str(2**34), **{"from": "0"})
        return usage["cpu_hours"], usage["gpu_hours"]

    before, rebuilt = await reported(), (await stage.followers())[0]
    right = abs(before[0] / 40 - hours) < 1 / 3600 and abs(before[1] / 4 - hours) < 1 / 3600
    stage.expect(right, "P1", f"40 CPUs and 4 GPUs for {hours:.5f} hours are reported as {before}")
    async with stage.faults.wipe_controller(rebuilt):
        pass
    await stage.make_leader(rebuilt)
    after = await reported()
    stage.expect(abs(after[0] - before[0]) + abs(after[1] - before[1]) < 1e-6, "P6", f"usage was {before}, is {after}")


async def notices_outlive_failover(stage: Stage) -> None:
    """Notices and mails that were not taken when the leader died are delivered by the next, each under one id."""
    mailbox = Mailbox()
    with closing(await asyncio.start_server(mailbox.serve, "127.0.0.1", 0)) as server:
        await _notices_outlive_failover(stage, mailbox, server.sockets[0].getsockname()[1])


async def _notices_outlive_failover(stage: Stage, mailbox: Mailbox, port: int) -> None:
    inbox, ready = stage.rig.folder / "notices", stage.rig.folder / "receiver-ready"
    inbox.touch()
    command = ["sh", "-c", 'test -e "$1" && cat >>"$2"', "receiver", str(ready), str(inbox)]
    await stage.configure(
        f"[notify.soak]\ncommand = {json.dumps(command)}\n[mail]\nserver = '127.0.0.1'\nport = {port}"
    )
    jobs = await stage.submit_all([stage.plan(seconds=0, code=code, mail_type="END") for code in (0, 0, 1, 2, 0)])
    for job in jobs:
        await stage.reaches(job.id, "done", "failed")
    await stage.fail_over()
    ready.touch()
    mailbox.ready = True

    async def delivered() -> set[tuple[int, str]] | None:
        events = [json.loads(line) for line in inbox.read_text().split("\n")[:-1]]
        found = {(event["job"], event["id"]) for event in events}
        return found if {job for job, _ in found} >= {job.id for job in jobs} else None

    found = await until("a notice of each job", delivered, "P1")
    stage.expect(len(found) == len({id_ for _, id_ in found}) == len(jobs), "P2", f"jobs and event ids: {found}")

    async def mailed() -> bool:
        return {mail["X-Hasched-Job"] for mail in mailbox.mails} >= {str(job.id) for job in jobs}

    await until("a mail about each job", mailed, "P1")
    ids = {mail["Message-ID"] for mail in mailbox.mails}
    stage.expect(len(ids) == len(jobs), "P2", f"the ids of the mails about {len(jobs)} jobs: {ids}")


SCENARIOS = [
    *map(
        scenario,
        (
            terminal_outlives_failover,
            unhealthy_host_stays_drained,
            unstartable_job_is_held,
            reservation_outlives_failover,
        ),
    ),
    *map(scenario, (usage_outlives_failover, notices_outlive_failover, orders_outlive_failover)),
]
