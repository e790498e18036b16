"""Starters: what one start can and cannot do to another, and to the keeper."""

import contextlib
import os
import pwd
import random
import signal
import subprocess
import time

import psutil
import pytest

from hasched.model.jobs import Stop
from hasched.worker.keeper.process.spawn import AT_ONCE
from hasched.worker.keeper.process.tracking import send
from tests.support.cluster import is_alive
from tests.worker.keeper.harness import Bench, until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


async def hang(keeper, folder, **fields):
    """A job that waits in the opening of its output file, and its process."""
    os.mkfifo(folder / "never")
    (folder / "never").chmod(0o666)
    job = keeper.start("sh", "-c", "exit 5", cwd=str(folder), stdout="never", **fields)

    def is_there(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.cwd() == str(folder)

    [process] = await until(lambda: list(filter(is_there, keeper.starters())))
    return job, process


async def test_a_job_is_the_keepers_child_and_one_starter_serves_job_after_job(tmp_path):
    async with Bench(tmp_path) as keeper:
        for _ in range(3):
            assert int(await keeper.output(keeper.shell("echo $PPID"))) == keeper.hello.pid
            await keeper.exit(keeper.start("no-such-command"))
        [starter] = keeper.starters()
        await keeper.exit(keeper.start("true"))
        assert keeper.starters() == [starter]


async def test_a_job_takes_nothing_over_from_the_one_before(keeper, tmp_path):
    look = "umask; pwd; ulimit -n; echo $LEFT; ls /proc/$$/fd; :"
    first = await keeper.output(keeper.shell(look))
    env = {"HASCHED_RLIMITS": "NOFILE=77", "LEFT": "over"}
    other = await keeper.output(keeper.shell(look, umask=0o057, cwd=str(tmp_path), env=env))
    assert other.decode().split()[:4] == ["0057", str(tmp_path), "77", "over"]
    assert await keeper.output(keeper.shell(look)) == first


async def test_limits_below_the_keepers_own_size_bind_the_job_alone(keeper):
    env = {"HASCHED_RLIMITS": f"AS={16 << 20},DATA={4 << 20},STACK={1 << 17},NOFILE=5", "PATH": "/no/such:/bin"}
    assert await keeper.output(keeper.start("sh", "-c", "ulimit -v", env=env)) == b"16384\n"
    assert (await keeper.exit(keeper.start("no-such-command", env=env))).exit_code == 127
    assert await keeper.output(keeper.shell("ulimit -v")) != b"16384\n"


async def test_a_large_environment_arrives_whole_and_one_too_large_is_refused(keeper):
    env = {f"V{number}": "x" * 100_000 for number in range(10)}
    assert await keeper.output(keeper.shell("echo ${#V0} ${#V9}", env=env)) == b"100000 100000\n"
    report = await keeper.exit(keeper.start("true", *["x" * 100_000] * 90))
    assert (report.exit_code, report.reason) == (126, "cannot run true: Argument list too long")


async def test_more_hung_starts_than_turns_hold_up_no_other_and_all_can_be_cancelled(keeper, tmp_path):
    os.mkfifo(tmp_path / "never")
    stuck = [keeper.start("true", stdout=str(tmp_path / "never")) for _ in range(2 * AT_ONCE + 1)]
    assert (await keeper.exit(keeper.start("true"))).exit_code == 0
    late = [keeper.start("true", stdout=str(tmp_path / "never")) for _ in range(2 * AT_ONCE + 1)]
    await until(lambda: len(keeper.starters()) > 2 * len(stuck) + 1)
    for job in stuck + late:
        keeper.steer(job, stop=Stop("cancel", grace=600))
    assert {(await keeper.exit(job)).outcome for job in stuck + late} == {"stopped"}


async def test_a_process_that_is_killed_before_its_exec_is_reported_so(keeper, tmp_path):
    job, process = await hang(keeper, tmp_path)
    process.kill()
    assert (await keeper.exit(job)).signal == signal.SIGKILL
    assert (await keeper.exit(keeper.start("true"))).exit_code == 0


async def test_starters_that_are_killed_lose_no_job_and_no_exit(keeper, tmp_path):
    job, process = await hang(keeper, tmp_path)
    await keeper.exit(keeper.start("true"))
    send([each.pid for each in keeper.starters() if each != process], signal.SIGKILL)
    assert (await keeper.exit(keeper.start("true"))).exit_code == 0
    with open(tmp_path / "never"):
        assert (await keeper.exit(job)).exit_code == 5


async def test_kills_at_any_moment_of_a_start_run_nothing_twice_and_leave_nothing_waiting(keeper, tmp_path):
    chance, parent = random.Random(1), keeper.hello.pid
    jobs = [keeper.start("sh", "-c", f"echo {number}", stdout=f"{tmp_path}/out", append=True) for number in range(60)]
    await keeper.link.usage()
    for _ in range(40):
        time.sleep(chance.random() / 200)
        with open(f"/proc/{parent}/task/{parent}/children") as file:
            children = file.read().split()
        send(map(int, chance.sample(children[-3:], min(1, len(children)))), signal.SIGKILL)
    reports = [await keeper.exit(job) for job in jobs]
    ran = (tmp_path / "out").read_text().split()
    assert len(ran) == len(set(ran))
    for number, report in enumerate(reports):
        assert report.signal == signal.SIGKILL or (report.exit_code == 0 and str(number) in ran), report


async def test_starters_and_hung_starts_die_with_the_keeper(tmp_path):
    async with Bench(tmp_path / "w1") as keeper:
        await hang(keeper, tmp_path)
        await keeper.exit(keeper.start("true"))
        pids = [each.pid for each in keeper.starters()]
        assert len(pids) == 3
        await keeper.kill_keeper()
        await until(lambda: not any(map(is_alive, pids)))


@needs_root
async def test_a_user_can_neither_signal_a_starter_nor_read_its_memory_through_a_child(tmp_path, public):
    user = pwd.getpwnam("nobody")

    def may(command):
        ids = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        return subprocess.run(["sh", "-c", command], capture_output=True, check=False, **ids).returncode == 0

    async with Bench(tmp_path, run_as="submitter", scratch_dir=str(public)) as keeper:
        _, process = await hang(keeper, public, user="nobody")
        [starter] = set(keeper.starters()) - {process}
        assert process.uids() == (user.pw_uid,) * 3 and starter.uids() == (0,) * 3
        assert may(f"kill -0 {process.pid}") and not may(f"kill -0 {starter.pid}")
        assert not any(may(f"true </proc/{each.pid}/mem") for each in (process, starter))
        assert await keeper.output(keeper.shell("true </proc/$$/mem && echo own", user="nobody")) == b"own\n"
