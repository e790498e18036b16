"""Stopping, suspending and limiting real processes, and leaving none behind."""

import shlex
import sys

import psutil

from hasched.model.jobs import Signal, Stop, TimeWarning
from hasched.model.launch import Peer, Wanted
from hasched.worker.keeper.protocol import Renew, boot_time
from tests.support.cluster import is_alive
from tests.worker.keeper.harness import until

PYTHON = f"{shlex.quote(sys.executable)} -IS -c"
EACH = {"launch": "each", "tasks": 3}
ESCAPES = """
sleep 600 & echo $!
(setsid sleep 600 & echo $!)
(env -i sleep 600 & echo $!)
(setsid env -i sh -c 'echo $$; exec sleep 600' &) | head -n 1
"""
"""A child, and orphans that have shed their session, their environment, or both."""


async def test_no_descendant_outlives_a_job_that_ends(keeper):
    job = keeper.shell(ESCAPES)
    pids = await keeper.pids(job, 4)
    assert (await keeper.exit(job)).exit_code == 0
    assert not any(map(is_alive, pids))


async def test_ending_one_job_leaves_the_orphans_of_another_alone(keeper):
    stays = keeper.shell(ESCAPES + "wait")
    staying = await keeper.pids(stays, 4)
    goes = keeper.shell(ESCAPES + "wait")
    going = await keeper.pids(goes, 4)
    keeper.steer(goes, stop=Stop("cancel"))
    await keeper.exit(goes)
    assert all(map(is_alive, staying)) and not any(map(is_alive, going[:3]))
    keeper.steer(stays, stop=Stop("cancel"))
    await keeper.exit(stays)
    assert not any(map(is_alive, staying + going))


async def test_a_process_that_keeps_forking_is_killed(keeper):
    hop = "import os\nprint(flush=True)\nfor _ in range(20000):\n if os.fork(): os._exit(0)"
    earlier = keeper.starters()
    job = keeper.shell(f"{PYTHON} {shlex.quote(hop)}")
    await keeper.exit(job)
    assert set(psutil.Process(keeper.hello.pid).children()) <= {*earlier, *keeper.starters()}


async def test_the_grace_is_for_the_program_under_a_script_too(keeper):
    job = keeper.shell("bash -c 'trap \"sleep 0.3; echo saved; exit\" TERM; echo up; sleep 600 & wait'; true")
    await keeper.lines(job)
    keeper.steer(job, stop=Stop("cancel", "cancelled by ada", grace=50))
    report = await keeper.exit(job)
    assert (report.outcome, report.signal, report.reason) == ("stopped", 15, "cancelled by ada")
    assert await keeper.output(job) == b"up\nsaved\n"


async def test_a_time_limit_warns_then_terminates_then_kills_with_no_agent(keeper):
    script = "trap 'echo USR1' USR1; trap 'echo TERM' TERM; echo $$; while :; do sleep 600 & wait; done"
    job = keeper.shell(script, wanted=Wanted(time_limit=1.5), warning=TimeWarning("USR1", 0.5, "main"), grace=0.5)
    [pid] = await keeper.pids(job)
    keeper.disconnect()
    await until(lambda: not is_alive(pid))
    await keeper.connect()
    report = await keeper.exit(job)
    assert (report.outcome, report.signal) == ("timeout", 9)
    assert report.ran_for >= 2.0
    assert (await keeper.output(job)).split()[1:] == [b"USR1", b"TERM"]


async def test_suspend_resume_and_stop_reach_every_process(keeper):
    job = keeper.shell("echo $$; (setsid sleep 600 & echo $!); sleep 600")
    processes = [psutil.Process(pid) for pid in await keeper.pids(job, 2)]
    for suspended in (True, False, True):
        keeper.steer(job, suspended=suspended)
        await until(lambda s=suspended: all((each.status() == psutil.STATUS_STOPPED) == s for each in processes))
    keeper.steer(job, suspended=True, stop=Stop("cancel", grace=50))
    assert (await keeper.exit(job)).signal == 15


async def test_signals_go_once_each_to_their_target(keeper):
    def listener(name):
        return f"trap 'echo {name}' USR1; trap 'exit 0' USR2; echo up; while :; do sleep 0.02; done"

    job = keeper.shell(listener("main"))
    await keeper.lines(job)
    await keeper.start_step(job, "s", "bash", "-c", listener("step"))
    await keeper.step_output(job, "s", upto=b"up")
    signals = (Signal(1, "USR1", "main"), Signal(2, "USR2", "steps"), Signal(3, "USR2", "main"))
    keeper.steer(job, signals=signals[:1])
    assert await keeper.lines(job, 2) == ["up", "main"]
    keeper.steer(job, signals=signals[:2])
    stdout, _, last = await keeper.step_output(job, "s")
    assert (b"step" in stdout, last.exit_code, job.key in keeper.ended) == (False, 0, False)
    keeper.steer(job, signals=signals)
    assert await keeper.output(job) == b"up\nmain\n"


async def test_a_lease_that_runs_out_kills(keeper):
    job = keeper.shell("echo $$; exec sleep 600", lease=1.0)
    keeper.link.send(Renew(((job.key, boot_time() + 1.5),)))
    [pid] = await keeper.pids(job)
    assert (await keeper.exit(job)).outcome == "fenced"
    assert not is_alive(pid)


async def test_a_host_with_no_command_holds_its_share_until_stopped(keeper):
    job = keeper.start("false", peers=(Peer("w0", 1, 1), Peer("w1", 1, 1)))
    await keeper.start_step(job, "s", "printenv", "HASCHED_HOST", "HASCHED_RANK")
    assert (await keeper.step_output(job, "s"))[0] == b"w1\n1\n"
    assert job.key not in keeper.ended
    keeper.steer(job, stop=Stop("finish"))
    report = await keeper.exit(job)
    assert (report.outcome, report.exit_code) == ("stopped", None)


async def test_peak_memory_and_cpu_time_of_short_jobs(keeper):
    code = "import time; x = b'x' * (90 << 20)\nwhile time.process_time() < 0.2: pass"
    report = await keeper.exit(keeper.shell(f"{PYTHON} {shlex.quote(code)}; true"))
    assert 90 <= report.peak_mem_mb < 130
    assert report.cpu_seconds >= 0.2
    assert (await keeper.exit(keeper.start("true"))).peak_mem_mb < 5


async def test_a_task_that_fails_stops_the_others_on_its_host_and_gives_the_code(keeper):
    job = keeper.shell("[ $RANK = 1 ] && exit 9; [ $RANK = 2 ] && trap '' TERM; sleep 600", **EACH, grace=0.2)
    report = await keeper.exit(job)
    assert (report.outcome, report.exit_code) == ("exited", 9)


async def test_tasks_that_fail_together_all_have_their_say(keeper):
    job = keeper.shell("[ $RANK = 2 ] || sleep 0.1; echo $RANK; exit $((RANK + 4))", **EACH)
    assert (sorted((await keeper.output(job)).split()), (await keeper.exit(job)).exit_code) == ([b"0", b"1", b"2"], 4)
