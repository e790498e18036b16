"""Dead keepers, deleted folders, damaged journals and unhealthy hosts."""

import asyncio
import contextlib
import os
import re
import resource
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from hasched.model.jobs import Stop
from hasched.model.launch import Peer, Wanted
from hasched.worker.keeper.journal.records import Accepted, JournalHeader, JournalState, Spawned, encode
from hasched.worker.keeper.process.tracking import kill_leftovers
from hasched.worker.keeper.protocol import Assign, Forget, Prepared, Shortage, Unhealthy, boot_time
from hasched.worker.keeper_link import KeeperGone
from tests.support.cluster import is_alive, wait_until
from tests.worker.keeper.harness import Bench, until

TREE = "echo $$; (setsid sleep 600 & echo $!); (env -i sleep 600 & echo $!); exec env -i sleep 600"


def hook(text):
    return "/bin/sh", "-c", text


async def test_a_dead_keepers_jobs_are_killed_and_lost_and_never_run_again(tmp_path):
    # The folder's path is longer than a socket's may be, and has what PATH and MPI cannot take.
    folder = tmp_path / ("a b:" + "x" * 120)
    async with Bench(folder, epilog=hook(f"echo $HASCHED_JOB_ID >>{tmp_path}/epilogs")) as keeper:
        done, forgotten = keeper.shell("echo kept; exit 3"), keeper.shell(f"echo . >>{tmp_path}/ran")
        await keeper.exit(done), await keeper.exit(forgotten)
        keeper.link.send(Forget((forgotten.key,)))
        running = keeper.shell(TREE)
        pids, journal = await keeper.pids(running, 3), keeper.hello.journal
        await keeper.kill_keeper()
        with pytest.raises(KeeperGone):
            await keeper.link.receive()
        assert all(map(is_alive, pids))

        hello = await keeper.connect()
        assert not any(map(is_alive, pids))
        exits = {held.key: (held.exit.outcome, held.exit.exit_code) for held in hello.held}
        assert (hello.journal, exits) == (journal, {done.key: ("exited", 3), running.key: ("lost", None)})
        assert await keeper.output(done) == b"kept\n"
        assert str(running.job) in (tmp_path / "epilogs").read_text().split()
        del keeper.ended[forgotten.key]
        keeper.link.send(Assign((forgotten,)))
        assert (await keeper.exit(forgotten)).outcome == "lost"
        assert (tmp_path / "ran").read_text() == ".\n"


def test_a_process_that_has_taken_a_recorded_id_is_spared():
    before = boot_time() - 1
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        try:
            for boot, seen, spared in [
                ("this", before, True),
                ("last", boot_time(), True),
                ("this", boot_time(), False),
            ]:
                ledger = JournalState()
                ledger.add(Accepted(1, 1, 1, boot))
                ledger.add(Spawned(1, 1, process.pid, seen))
                assert kill_leftovers(ledger, "this", "no-such-token", None, 30) == []
                assert is_alive(process.pid) == spared
        finally:
            process.kill()


async def test_sigterm_ends_the_jobs_and_journals_them(tmp_path):
    async with Bench(tmp_path) as keeper:
        job = keeper.shell(TREE)
        pids = await keeper.pids(job, 3)
        await keeper.kill_keeper(signal.SIGTERM)
        assert not any(map(is_alive, pids))
        [held] = (await keeper.connect()).held
        assert (held.exit.outcome, held.exit.reason) == ("lost", "the worker was shut down")


@pytest.mark.parametrize("cause", ["the worker was shut down", "the worker's folder was deleted"])
async def test_an_ending_keeper_asks_for_no_more_work_before_it_frees_any_room(tmp_path, cause):
    async with Bench(tmp_path / "w1") as keeper:
        job = keeper.shell(TREE)
        await keeper.pids(job, 3)
        if "deleted" in cause:
            shutil.rmtree(keeper.folder)
        else:
            os.kill(keeper.hello.pid, signal.SIGTERM)
        assert (await keeper.exit(job)).reason == cause
        await until(lambda: not is_alive(keeper.hello.pid))
        assert keeper.news[0] == Shortage(cause)


async def test_a_job_that_meets_a_deleted_folder_drains_nothing(tmp_path):
    async with Bench(tmp_path / "w1") as keeper:
        await keeper.exit(keeper.start("true"))
        shutil.rmtree(keeper.folder)
        job = keeper.start("true")
        await until(lambda: not is_alive(keeper.hello.pid))
        assert not (job.key in keeper.ended and keeper.ended[job.key].drain)


async def test_a_keeper_whose_folder_is_deleted_kills_its_jobs_and_leaves_its_successor_alone(tmp_path):
    async with Bench(tmp_path / "w1") as old:
        pids = await old.pids(old.shell(TREE), 3)
        shutil.rmtree(old.folder)
        async with Bench(tmp_path / "w1") as new:
            assert new.hello.journal != old.hello.journal and new.hello.held == ()
            await until(lambda: not any(map(is_alive, [old.hello.pid, *pids])))
            await new.exit(job := new.start("s", script="echo fine"))
            assert await new.output(job) == b"fine\n"
            assert (await new.connect()).held[0].exit.exit_code == 0


async def test_a_journal_from_a_later_release_is_refused_untouched(tmp_path):
    (tmp_path / "journal").write_bytes(data := encode([JournalHeader(99, "abc")]))
    with pytest.raises(KeeperGone, match="format 99"):
        await Bench(tmp_path).connect()
    assert (tmp_path / "journal").read_bytes() == data


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
async def test_the_journal_is_synced_before_the_spawn_and_before_the_report(keeper, tmp_path):
    calls = "trace=write,fdatasync,execve,sendto"
    command = ["strace", "-f", "-s", "200", "-e", calls, "-o", tmp_path / "trace"]
    traced = [keeper.hello.pid, *(each.pid for each in keeper.starters())]
    command += [f"--attach={pid}" for pid in traced]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        try:
            for _ in traced:
                if "attached" not in (said := strace.stderr.readline()):
                    pytest.skip(f"strace cannot attach: {said}")
            await keeper.exit(keeper.start("/bin/true"))
            await keeper.link.usage()
        finally:
            strace.terminate()
    trace = (tmp_path / "trace").read_text()
    synced = r"fdatasync(\(\d+\)| resumed>\)) += 0"
    order = ['write[^\n]*"accepted', synced, 'execve\\("/bin/true', 'write[^\n]*"exited', synced, "sendto[^\n]*ended"]
    assert re.search(".*".join(order), trace, re.DOTALL), trace


async def test_hooks_frame_the_job_and_get_none_of_its_variables(keeper, tmp_path):
    say = f"$HASCHED_JOB_USER $HASCHED_EXIT_CODE $OF_JOB >>{tmp_path}/order"
    await keeper.connect(prolog=hook(f"echo prolog {say}"), epilog=hook(f"echo epilog {say}"))
    job = keeper.shell(f"echo job >>{tmp_path}/order; exit 2", env={"OF_JOB": "leaked"})
    assert ((await keeper.exit(job)).exit_code, keeper.ended[job.key].drain) == (2, "")
    assert (tmp_path / "order").read_text() == "prolog ada\njob\nepilog ada 2\n"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"prolog": hook("echo; echo no scratch >&2; exit 3")}, "exited with code 3: no scratch"),
        ({"prolog": hook("sleep 600"), "script_timeout": 0.2}, "took more than 0.2 s"),
        ({"prolog": ("/no/such",)}, "cannot run the prolog /no/such"),
    ],
)
async def test_a_prolog_that_fails_hands_the_job_back_and_leaves_the_blame_open(keeper, tmp_path, settings, reason):
    await keeper.connect(**settings)
    job = keeper.start("touch", str(tmp_path / "ran"))
    report = await keeper.exit(job)
    assert (report.outcome, report.fault, keeper.ended[job.key].drain) == ("host_failed", "prolog", "")
    assert reason in report.reason and not (tmp_path / "ran").exists()


async def test_an_epilog_that_fails_drains_the_host(keeper):
    await keeper.connect(epilog=hook("exit 1"))
    job = keeper.start("true")
    assert (await keeper.exit(job)).exit_code == 0
    assert "the epilog /bin/sh exited with code 1" in keeper.ended[job.key].drain


def threads_that_take_term(pid):
    statuses = {int(each.name): (each / "status").read_text() for each in Path(f"/proc/{pid}/task").iterdir()}
    blocked = {thread: int(re.search(r"SigBlk:\s*(\w+)", text)[1], 16) for thread, text in statuses.items()}
    return [thread for thread, mask in blocked.items() if not mask >> (signal.SIGTERM - 1) & 1]


@pytest.mark.parametrize("trap", ["trap 'exit 0' TERM", ":"])
async def test_jobs_that_get_term_together_with_the_keeper_are_lost(tmp_path, trap):
    async with Bench(tmp_path) as keeper:
        jobs = [keeper.shell(f"{trap}; echo $$; while :; do sleep 0.05; done") for _ in range(4)]
        pids, first = [(await keeper.pids(job))[0] for job in jobs], keeper.hello.pid
        await until(lambda: threads_that_take_term(first) == [first])
        # As at the end of a shutdown, with the keeper the last to run again.
        os.kill(first, signal.SIGSTOP)
        for pid in (first, *pids):
            os.kill(pid, signal.SIGTERM)
        await until(lambda: not any(map(is_alive, pids)))
        os.kill(first, signal.SIGCONT)
        await until(lambda: not is_alive(first))
        journalled = (await keeper.connect()).held
        assert [(each.exit.outcome, each.exit.exit_code) for each in journalled] == [("lost", None)] * 4


async def test_a_stop_during_the_prolog_starts_nothing_and_drains_nothing(keeper, tmp_path):
    await keeper.connect(prolog=hook(f"touch {tmp_path}/prolog; sleep 600"))
    job = keeper.start("touch", str(tmp_path / "ran"))
    await until((tmp_path / "prolog").exists)
    keeper.steer(job, stop=Stop("cancel"))
    assert ((await keeper.exit(job)).outcome, keeper.ended[job.key].drain) == ("stopped", "")
    assert not (tmp_path / "ran").exists()


async def test_an_unhealthy_host_hands_jobs_back_until_it_is_well(keeper, tmp_path):
    await keeper.connect(health_check=hook(f"test -e {tmp_path}/well || {{ echo disk gone; exit 1; }}"))
    unhealthy = await until(lambda: next((news for news in keeper.news if isinstance(news, Unhealthy)), None))
    assert "health check" in unhealthy.reason and "disk gone" in unhealthy.reason
    assert (await keeper.exit(keeper.start("true"))).outcome == "host_failed"
    (tmp_path / "well").touch()
    assert (await keeper.exit(keeper.start("true"))).exit_code == 0


async def test_nothing_starts_before_the_first_health_check_has_answered(tmp_path):
    check = hook(f"touch {tmp_path}/asked; until [ -e {tmp_path}/go ]; do sleep 0.02; done; exit 1")
    async with Bench(tmp_path, health_check=check) as keeper:
        job = keeper.start("touch", str(tmp_path / "ran"))
        await until((tmp_path / "asked").exists)
        while not (await keeper.link.usage() or keeper.ended):
            pass
        (tmp_path / "go").touch()
        assert ((await keeper.exit(job)).outcome, (tmp_path / "ran").exists()) == ("host_failed", False)


async def test_a_commands_folder_that_a_cleaner_removed_is_back_before_it_is_put_on_a_path(keeper):
    shutil.rmtree(keeper.folder / "work" / "bin")
    assert (await keeper.exit(keeper.shell("command -v hasched", env={"PATH": "/usr/bin:/bin"}))).exit_code == 0


async def test_a_keeper_of_another_release_is_replaced_only_when_idle(tmp_path, monkeypatch):
    async with Bench(tmp_path) as keeper:
        first, job = keeper.hello, keeper.shell("trap 'exit 5' USR1; echo $$; sleep 600 & wait")
        [pid] = await keeper.pids(job)
        monkeypatch.setattr("hasched.worker.keeper_link.__version__", "999")
        assert (await keeper.connect()).pid == first.pid and is_alive(pid)
        os.kill(pid, signal.SIGUSR1)
        await keeper.exit(job)
        second = await keeper.connect()
        assert second.pid != first.pid and second.journal == first.journal
        assert [held.exit.exit_code for held in second.held] == [5]


async def test_a_setting_that_is_read_at_the_start_gets_a_new_keeper_when_idle(tmp_path, caplog):
    async with Bench(tmp_path / "w1") as keeper:
        first, job = keeper.hello.pid, keeper.shell("echo $$; sleep 600")
        await keeper.pids(job)
        assert (await keeper.connect(run_as="submitter", scratch_dir=str(tmp_path))).pid == first
        assert "run_as, scratch_dir" in caplog.text
        keeper.steer(job, stop=Stop("cancel"))
        await keeper.exit(job)
        second = await keeper.connect()
        assert second.pid != first and (second.refuses_root or second.only_user)
        assert (await keeper.connect()).pid == second.pid


@pytest.fixture
def pids_cgroup():
    mounts = psutil.disk_partitions(all=True)
    roots = [each.mountpoint for each in mounts if each.fstype == "cgroup2" or "pids" in each.opts.split(",")]
    for root in roots:
        with contextlib.suppress(OSError):
            path = Path(tempfile.mkdtemp(prefix="hasched-test-", dir=root))
            if (path / "pids.max").exists():
                break
            path.rmdir()
    else:
        pytest.skip("needs a writable cgroup with the pids controller")
    yield path
    wait_until(lambda: (path / "pids.current").read_text() == "0\n", "the cgroup to empty")
    path.rmdir()


async def test_out_of_processes_hands_jobs_back_and_can_still_kill(tmp_path, pids_cgroup):
    async with Bench(tmp_path) as keeper:
        (pids_cgroup / "cgroup.procs").write_text(str(keeper.hello.pid))
        running = keeper.shell(TREE)
        pids = await keeper.pids(running, 3)
        (pids_cgroup / "pids.max").write_text("0")
        for job in [keeper.start("mkdir", str(tmp_path / "ran")) for _ in range(3)]:
            report = await keeper.exit(job)
            assert (report.outcome, report.fault, keeper.ended[job.key].drain) == ("host_failed", "shortage", "")
            assert "out of processes" in report.reason
        keeper.steer(running, stop=Stop("cancel"))
        await keeper.exit(running)
        assert not any(map(is_alive, pids))
        (pids_cgroup / "pids.max").write_text("max")
        assert (await keeper.exit(keeper.start("mkdir", str(tmp_path / "ran")))).exit_code == 0


async def test_a_failed_fork_is_tried_again_once_the_job_may_run_on_another_host(tmp_path, pids_cgroup):
    async def start_short_of_processes(keeper, rank, refusals):
        (pids_cgroup / "pids.max").write_text("max")
        peers, waiting = (Peer(f"w{1 + rank}", 1, 1), Peer(f"w{2 - rank}", 1, 1)), Wanted(gathering=True)
        job = keeper.shell("echo ran", launch="each", peers=peers, wanted=waiting)
        await until(lambda: Prepared(*job.key) in keeper.news)
        (pids_cgroup / "pids.max").write_text("0")
        before = refused()
        keeper.steer(job, gathering=False, port=20_000)
        await until(lambda: refused() >= before + refusals)
        return job

    def refused():
        return int((pids_cgroup / "pids.events").read_text().split()[1])

    async with Bench(tmp_path) as keeper:
        (pids_cgroup / "cgroup.procs").write_text(str(keeper.hello.pid))
        first = await keeper.exit(await start_short_of_processes(keeper, 0, 1))
        assert (first.outcome, first.fault) == ("host_failed", "shortage")
        second = await start_short_of_processes(keeper, 1, 3)
        (pids_cgroup / "pids.max").write_text("max")
        assert ((await keeper.exit(second)).exit_code, await keeper.output(second)) == (0, b"ran\n")
        cancelled = await start_short_of_processes(keeper, 1, 2)
        keeper.steer(cancelled, stop=Stop("cancel"))
        assert (await keeper.exit(cancelled)).outcome == "stopped"
        await keeper.connect(script_timeout=0.2)
        assert "out of processes" in (await keeper.exit(await start_short_of_processes(keeper, 1, 1))).reason


async def test_out_of_descriptors_hands_jobs_back_and_can_still_kill(tmp_path):
    async with Bench(tmp_path) as keeper:
        running = keeper.shell(TREE)
        pids, process = await keeper.pids(running, 3), psutil.Process(keeper.hello.pid)
        used = {int(name) for name in os.listdir(f"/proc/{process.pid}/fd")}
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (min(set(range(1000)) - used), limits[1]))
        job = keeper.start("true")
        report = await keeper.exit(job)
        assert (report.outcome, report.fault, keeper.ended[job.key].drain) == ("host_failed", "shortage", "")
        assert "out of descriptors" in report.reason and report.passing
        keeper.steer(running, stop=Stop("cancel"))
        await keeper.exit(running)
        assert not any(map(is_alive, pids))
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        assert (await keeper.exit(keeper.start("true"))).exit_code == 0


async def test_an_epilog_waits_out_a_shortage_of_descriptors(tmp_path):
    async with Bench(tmp_path / "w1", epilog=hook(f"touch {tmp_path}/epilog")) as keeper:
        running = keeper.shell("echo $$; exec sleep 600", stdout=str(tmp_path / "out"))
        await until(lambda: (tmp_path / "out").exists() and (tmp_path / "out").read_text())
        process = psutil.Process(keeper.hello.pid)
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        os.kill(int((tmp_path / "out").read_text()), signal.SIGTERM)
        await until(lambda: "the epilog /bin/sh waits" in (keeper.folder / "keeper.log").read_text())
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        assert ((await keeper.exit(running)).signal, keeper.ended[running.key].drain) == (signal.SIGTERM, "")
        assert (tmp_path / "epilog").exists()


async def test_a_journal_that_cannot_be_written_starts_nothing_and_loses_no_exit(tmp_path):
    async with Bench(tmp_path / "w1") as keeper:
        running = keeper.shell("trap 'exit 5' USR1; echo $$; sleep 600 & wait")
        [pid], process = await keeper.pids(running), psutil.Process(keeper.hello.pid)
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        os.kill(pid, signal.SIGUSR1)
        await until(lambda: any(isinstance(news, Shortage) for news in keeper.news))
        job = keeper.start("mkdir", str(tmp_path / "ran"))
        refusal = await keeper.exit(job)
        assert (refusal.outcome, refusal.passing, keeper.ended[job.key].drain) == ("host_failed", True, "")
        assert "cannot write its journal" in refusal.reason
        assert running.key not in keeper.ended and not (tmp_path / "ran").exists()
        process.rlimit(resource.RLIMIT_FSIZE, limits)
        assert (await keeper.exit(running)).exit_code == 5
        await until(lambda: Shortage("") in keeper.news)
        assert not any(isinstance(news, Unhealthy) for news in keeper.news)
        assert (await keeper.exit(keeper.start("true"))).exit_code == 0


async def test_everyone_who_waits_for_news_hears_that_the_keeper_is_gone(tmp_path):
    async with Bench(tmp_path) as keeper:
        waiting = asyncio.gather(keeper.link.receive(), keeper.link.receive(), return_exceptions=True)
        await asyncio.sleep(0)
        await keeper.kill_keeper()
        assert [type(outcome) for outcome in await asyncio.wait_for(waiting, 60)] == [KeeperGone, KeeperGone]
