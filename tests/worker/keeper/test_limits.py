"""What a keeper enforces with no cgroup: memory, cores, processes, suspension, keyrings and the submitter's limits."""

import asyncio
import contextlib
import os
import resource
import shlex
import signal
import sys

import psutil
import pytest

from hasched.model import rlimits
from hasched.model.jobs import Share, Stop
from hasched.model.launch import Wanted
from hasched.worker.keeper.process import syscalls
from hasched.worker.keeper.process.cores import Binding, CoreTable, Marks
from tests.support.cluster import is_alive
from tests.worker.keeper.harness import until

PYTHON = f"{shlex.quote(sys.executable)} -IS -c"
CORES = tuple(sorted(os.sched_getaffinity(0)))[:2]
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
IDLE = "echo $$; exec sleep 600"


def hog(mebibytes):
    return (
        f"{PYTHON} 'import os, time; x = b\"x\" * ({mebibytes} << 20); print(os.getpid(), flush=True); time.sleep(600)'"
    )


def named(mem_mb):
    return Share("w1", 1, 1, mem_mb=mem_mb)


def borrower(assured_mb):
    return Share("w1", 1, 1, assured_mb=assured_mb)


async def test_going_over_memory_ends_the_process_and_not_the_script(keeper):
    job = keeper.shell(f"trap 'echo trapped' EXIT; {hog(90)} >/dev/null; echo $?", share=named(60))
    report = await keeper.exit(job)
    assert (report.outcome, report.exit_code, await keeper.output(job)) == ("memory", 0, b"137\ntrapped\n")
    assert "memory limit of 60" in report.reason and report.peak_mem_mb > 60


async def test_memory_is_summed_over_steps_and_the_smaller_one_goes_on(keeper):
    job = keeper.shell(IDLE, share=named(80))
    await keeper.start_step(job, "small", "sh", "-c", f"exec {hog(20)}")
    small = int((await keeper.step_output(job, "small", upto=b"\n"))[0])
    await keeper.start_step(job, "large", "sh", "-c", f"exec {hog(65)}")
    last = (await keeper.step_output(job, "large"))[2]
    assert (last.signal, last.reason, is_alive(small)) == (9, "it ran out of memory", True)
    os.kill((await keeper.pids(job))[0], signal.SIGTERM)
    assert (await keeper.exit(job)).outcome == "memory"


async def test_pages_shared_after_a_fork_count_once(keeper):
    code = "import os, time; x = b'x' * (40 << 20); os.fork(); os.fork(); os.write(1, b'\\n'); time.sleep(600)"
    job = keeper.shell(f"exec {PYTHON} {shlex.quote(code)}", share=named(100))
    await keeper.lines(job, 4)
    await keeper.exit(keeper.start("sleep", "1.2"))
    [usage] = await keeper.link.usage()
    assert usage.job == job.job and 40 <= usage.mem_mb <= 100
    keeper.steer(job, stop=Stop("cancel"))
    assert b"memory" not in await keeper.output(job, "stderr")


@pytest.mark.slow
async def test_a_borrower_keeps_idle_memory_and_is_ended_when_it_is_needed(keeper):
    await keeper.connect(mem_mb=300)
    within = keeper.shell(hog(100), share=borrower(130))
    beyond = keeper.shell(f"trap 'echo trapped' EXIT; {hog(70)} & {hog(70)}; sleep 600", share=borrower(20))
    pids = await keeper.pids(within) + await keeper.pids(beyond, 2)
    await keeper.exit(keeper.start("sleep", "1.2", share=named(10)))
    assert all(map(is_alive, pids))
    owner = keeper.shell(hog(110), share=named(140))
    report = await keeper.exit(beyond)
    assert report.outcome == "memory" and "borrowed beyond its share of 20M was needed" in report.reason
    assert (await keeper.output(beyond)).endswith(b"trapped\n")
    assert is_alive(pids[0]) and is_alive(*await keeper.pids(owner))


async def test_what_a_job_uses_beyond_its_reservation_is_taken_back(keeper):
    await keeper.connect(mem_mb=130)
    beyond = keeper.shell(f"exec {hog(70)}", share=named(20), mem_limit_mb=0)
    await keeper.lines(beyond)
    within = keeper.shell(hog(70), share=named(100), mem_limit_mb=0)
    assert "borrowed beyond the 20M that it reserved" in (await keeper.exit(beyond)).reason
    assert is_alive(*await keeper.pids(within))


async def test_a_suspended_borrower_keeps_what_it_has_and_says_how_much_that_is(keeper):
    await keeper.connect(mem_mb=120)
    suspended = keeper.shell(f"exec {hog(50)}", share=borrower(120))
    [pid] = await keeper.pids(suspended)
    while not any(each.mem_mb >= 50 for each in await keeper.link.usage()):
        await asyncio.sleep(0.05)
    keeper.steer(suspended, suspended=True)
    await until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    refused = await keeper.exit(keeper.start("true", share=named(120)))
    assert (refused.outcome, refused.fault) == ("host_failed", "shortage") and "suspended jobs" in refused.reason
    assert (await keeper.exit(keeper.start("true", share=borrower(120)))).outcome == "host_failed"
    [usage] = await keeper.link.usage()
    assert 30 <= usage.parked_mb < 60
    assert (await keeper.exit(keeper.start("true", share=borrower(120 - usage.parked_mb)))).exit_code == 0
    assert is_alive(pid)


@two_cores
async def test_jobs_get_cores_of_their_own_and_make_way_for_named_ones(keeper):
    await keeper.connect(cpus=2, cores=CORES)
    for cpus in (1, 2):
        assert int(await keeper.output(keeper.start("nproc", share=Share("w1", 1, cpus)))) == cpus
    [first] = await keeper.pids(keeper.shell(IDLE))
    [core] = os.sched_getaffinity(first)
    [second] = await keeper.pids(keeper.shell(IDLE, share=Share("w1", 1, 1, cores=(CORES.index(core),))))
    assert (os.sched_getaffinity(first), os.sched_getaffinity(second)) == ({*CORES} - {core}, {core})
    os.sched_setaffinity(second, CORES)
    await until(lambda: os.sched_getaffinity(second) == {core})


@two_cores
async def test_a_suspended_job_gives_up_its_core_and_resumes_on_a_free_one(keeper):
    await keeper.connect(cpus=2, cores=CORES)
    victim, other = keeper.shell(IDLE), keeper.shell(IDLE)
    [pid], _ = await keeper.pids(victim), await keeper.pids(other)
    had = os.sched_getaffinity(pid)
    keeper.steer(victim, suspended=True)
    assert os.sched_getaffinity(*await keeper.pids(keeper.shell(IDLE))) == had
    keeper.steer(other, stop=Stop("cancel"))
    await keeper.exit(other)
    keeper.steer(victim, suspended=False)
    await until(lambda: os.sched_getaffinity(pid) == {*CORES} - had)


@two_cores
async def test_tasks_and_steps_get_their_part_of_the_cores(keeper):
    await keeper.connect(cpus=2, cores=CORES)
    job = keeper.shell(IDLE, tasks=2, launch="each")
    assert sorted(tuple(os.sched_getaffinity(pid)) for pid in await keeper.pids(job, 2)) == [CORES[:1], CORES[1:]]
    found = {}
    for name, extra in {"a": {"SLURM_CPUS_PER_TASK": "1"}, "b": {"SLURM_CPUS_PER_TASK": "1"}, "all": {}}.items():
        await keeper.start_step(job, name, "sh", "-c", IDLE, rank=0, size=1, extra_env=extra)
        found[name] = os.sched_getaffinity(int((await keeper.step_output(job, name, upto=b"\n"))[0]))
    assert found == {"a": {CORES[0]}, "b": {CORES[1]}, "all": {*CORES}}


async def test_a_worker_that_offers_more_cpus_than_it_has_binds_nothing_and_says_so(keeper):
    hello = await keeper.connect(cpus=3, cores=CORES)
    assert hello.unenforced == (
        f"CPU binding (the worker offers 3 CPUs and has {len(CORES)})",
        'diskio; only polled: memory, processes, suspension (the worker has cgroup = "off")',
    )
    assert os.sched_getaffinity(*await keeper.pids(keeper.shell(IDLE))) == os.sched_getaffinity(0)


async def test_a_job_with_too_many_processes_is_ended(keeper):
    await keeper.connect(max_processes=10)
    report = await keeper.exit(keeper.shell("for i in {1..12}; do sleep 600 & done; wait"))
    assert (report.outcome, report.signal) == ("exited", 9) and "more than 10 processes" in report.reason


async def test_waking_a_suspended_job_does_not_let_it_outrun_its_limit(keeper):
    job = keeper.shell("echo $$; while :; do sleep 0.01; done", wanted=Wanted(time_limit=1.5))
    [pid] = await keeper.pids(job)
    keeper.steer(job, suspended=True)

    def wake():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGCONT)
        return job.key in keeper.ended

    await until(wake)
    assert (await keeper.exit(job)).outcome == "timeout"


async def test_a_job_that_is_woken_once_is_stopped_again(keeper):
    job = keeper.shell(IDLE)
    process = psutil.Process(*await keeper.pids(job))
    keeper.steer(job, suspended=True)
    await until(lambda: process.status() == psutil.STATUS_STOPPED)
    process.resume()
    await until(lambda: process.status() == psutil.STATUS_STOPPED)


@pytest.mark.parametrize("way", [{}, {"stdin": os.devnull}], ids=["vfork", "fork"])
async def test_each_job_has_a_session_keyring_that_its_steps_share(keeper, way):
    try:
        syscalls.call("keyctl", 0, -3, 0)
    except OSError as error:
        pytest.skip(f"needs kernel keyrings: {error.strerror}")
    code = "from hasched.worker.keeper.process.syscalls import call; print(call('keyctl', 0, -3, 0))"
    ask = f"{shlex.quote(sys.executable)} -c {shlex.quote(code)}"
    first, second = (keeper.shell(f"{ask}; exec sleep 600", **way) for _ in range(2))
    await keeper.start_step(first, "s", "sh", "-c", ask)
    of_step = int((await keeper.step_output(first, "s"))[0])
    assert await keeper.pids(first) == [of_step] != await keeper.pids(second)


async def test_soft_limits_reach_jobs_and_steps_up_to_the_hard_ones(keeper):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    show = f"ulimit -Sn; ulimit -Hn; ulimit -Ss; echo ${{{rlimits.VARIABLE}-gone}}"
    job = keeper.shell(f"{show}; sleep 600", env={rlimits.VARIABLE: "NOFILE=777,STACK=4194304,NEW=1,CORE=x"})
    assert await keeper.lines(job, 4) == ["777", str(hard), "4096", "gone"]
    for step, env, soft in [("a", None, 777), ("b", {}, 777), ("c", {rlimits.VARIABLE: "NOFILE=-1"}, hard)]:
        await keeper.start_step(job, step, "bash", "-c", "ulimit -Sn", env=env)
        assert int((await keeper.step_output(job, step))[0]) == soft


async def test_a_job_that_wants_no_environment_gets_the_login_one_and_its_limits(keeper):
    job = keeper.shell("ulimit -Sn; echo $HOME", env={rlimits.VARIABLE: "NOFILE=99", rlimits.LOGIN: "1", "HOME": "/x"})
    assert await keeper.lines(job, 2) == ["99", *await keeper.lines(keeper.shell("echo $HOME"))]


def test_two_workers_of_one_host_keep_off_each_others_cores(tmp_path):
    """With marks in a folder of its own, since those in /dev include the keepers of other tests."""
    taken = []
    for marks in (Marks(str(tmp_path)), Marks(str(tmp_path))):
        CoreTable(dict.fromkeys(range(4), 0), marks.busy).add("job", binding := Binding(2))
        marks.show(set(binding.cores))
        taken.append(binding.cores)
    assert taken == [(2, 3), (0, 1)]


@two_cores
async def test_a_keeper_marks_the_cores_of_its_jobs(keeper):
    await keeper.connect(cpus=2, cores=CORES)
    [pid] = await keeper.pids(keeper.shell(IDLE))
    cores = os.sched_getaffinity(pid)
    assert Marks().busy(cores) == cores
