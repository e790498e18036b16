"""Each attempt has a TMPDIR of its own, for as long as it runs."""

import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from hasched.model.jobs import Stop
from hasched.model.launch import Peer, Wanted
from hasched.worker.keeper.launch.tmpdirs import TmpDirs
from hasched.worker.keeper.launch.trees import DiskRoom, remove_tree
from hasched.worker.keeper.overflow import Holding, blame
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.protocol import Prepared
from tests.worker.keeper.harness import Bench, assignment, until

LITTER = "mkdir -p $TMPDIR/a/b; touch $TMPDIR/a/b/c; chmod -R a-w $TMPDIR; echo $TMPDIR"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


async def test_it_replaces_the_submitters_and_is_gone_with_the_exit(keeper):
    jobs = [keeper.shell(text, env={"TMPDIR": "/of/the/login/host"}) for text in (LITTER, "echo $TMPDIR")]
    folders = {(await keeper.lines(job))[0] for job in jobs}
    assert [(await keeper.exit(job)).exit_code for job in jobs] == [0, 0]
    assert len(folders) == 2 and not any(map(os.path.exists, folders))
    assert not os.listdir(keeper.folder / "tmpdirs")


async def test_a_step_has_this_hosts_unless_the_job_chose_another(keeper):
    job = keeper.shell("echo $TMPDIR; sleep 600")
    [own] = await keeper.lines(job)
    inside = {"HASCHED_JOB_ID": str(job.job), "HASCHED_TMPDIR": "/of/another/host"}
    cases = [(None, own), ({"TMPDIR": "/of/the/login/host"}, own), (inside | {"TMPDIR": "/of/another/host"}, own)]
    for step, (env, expected) in enumerate([*cases, (inside | {"TMPDIR": "/chosen"}, "/chosen")]):
        await keeper.start_step(job, str(step), "printenv", "TMPDIR", env=env)
        assert (await keeper.step_output(job, str(step)))[0].decode() == expected + "\n"


async def test_it_leaves_room_for_unix_sockets(keeper):
    code = "import multiprocessing.connection as c, os; print(c.Listener().address.startswith(os.environ['TMPDIR']))"
    assert await keeper.output(keeper.start(sys.executable, "-c", code, job=2**53)) == b"True\n"


async def test_the_next_keeper_removes_what_a_dead_one_left(tmp_path, public):
    async with Bench(tmp_path, tmp_dir=str(public)) as keeper:
        await keeper.lines(keeper.shell(f"{LITTER}; exec sleep 600"))
        await keeper.kill_keeper()
        assert os.listdir(public)
        await keeper.connect()
        await until(lambda: not os.listdir(public) and not os.listdir(tmp_path / "tmpdirs"))


async def test_a_host_without_a_place_for_it_hands_the_job_back(keeper):
    await keeper.connect(tmp_dir="/no/such")
    report = await keeper.exit(keeper.start("true"))
    assert report.outcome == "host_failed" and "no TMPDIR can be made in /no/such" in report.reason


async def test_it_is_made_before_the_host_says_that_it_is_ready_and_the_command_waits(keeper, public):
    gathering = {"peers": (Peer("w1", 1, 1), Peer("w2", 1, 1)), "wanted": Wanted(gathering=True)}
    await keeper.connect(tmp_dir=str(public / "tmp"))
    assert (await keeper.exit(keeper.start("true", **gathering))).outcome == "host_failed"
    assert not any(isinstance(news, Prepared) for news in keeper.news)
    (public / "tmp").mkdir()
    job = keeper.start("touch", str(public / "ran"), **gathering)
    await until(lambda: Prepared(*job.key) in keeper.news)
    keeper.steer(job, stop=Stop("finish"))
    assert (await keeper.exit(job)).ran_for is None
    assert list(public.rglob("*")) == [public / "tmp"]


async def test_a_folder_of_that_name_that_is_not_ours_is_neither_used_nor_removed(tmp_path, public):
    job, account = assignment(job=7), Account("ada", 0, 0)
    first = Path(TmpDirs(tmp_path).make(str(public), job, account).path)
    first.rename(public / "moved")
    (first / "of-another").mkdir(parents=True)
    later = TmpDirs(tmp_path)
    await later.sweep()
    assert os.listdir(first) == ["of-another"] and not os.listdir(tmp_path)
    assert later.make(str(public), job, account).path.startswith(f"{first}-")


@needs_root
async def test_it_is_private_and_root_follows_no_link_to_remove_it(tmp_path, public):
    (public / "roots" / "inner").mkdir(parents=True)
    async with Bench(tmp_path, run_as="submitter", scratch_dir=str(public), tmp_dir=str(public)) as keeper:
        job = keeper.shell(f"ln -s {public}/roots $TMPDIR/link; {LITTER}; sleep 600", user="nobody", cwd="/")
        folder = Path((await keeper.lines(job))[0])
        assert folder.stat().st_uid == pwd.getpwnam("nobody").pw_uid
        assert (await keeper.exit(keeper.start("ls", str(folder), user="daemon", cwd="/"))).exit_code == 2
        keeper.steer(job, stop=Stop("cancel"))
        await keeper.exit(job)
        swap = keeper.shell(f"rmdir $TMPDIR && ln -s {public}/roots $TMPDIR", user="nobody", cwd="/")
        assert (await keeper.exit(swap)).exit_code == 0
        assert not folder.exists() and os.listdir(public / "roots") == ["inner"]


def test_a_worker_that_is_not_root_removes_read_only_folders(public):
    if (pid := os.fork()) == 0:
        try:
            if os.geteuid() == 0:
                os.setuid(pwd.getpwnam("nobody").pw_uid)
            (public / "a/b/c").mkdir(parents=True)
            for name in ("a/b/c", "a/b", "a"):
                (public / name).chmod(0)
            remove_tree(public / "a")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0 and not os.listdir(public)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_the_job_that_fills_its_disk_is_ended_and_no_other(small_disk, keeper):
    await keeper.connect(tmp_dir=str(small_disk))
    modest = keeper.shell("head -c 4M /dev/zero > $TMPDIR/data; echo $TMPDIR; sleep 600")
    [kept] = await keeper.lines(modest)
    report = await keeper.exit(keeper.shell("mkdir $TMPDIR/a; head -c 20M /dev/zero > $TMPDIR/a/data; sleep 600"))
    assert report.signal == 9 and report.reason.startswith("it filled the disk of its TMPDIR or scratch folder, with 1")
    assert list(small_disk.iterdir()) == [Path(kept)] and modest.key not in keeper.ended


async def test_of_jobs_that_fill_a_disk_together_one_is_ended_before_a_write_fails(small_disk, keeper):
    await keeper.connect(tmp_dir=str(small_disk))
    write = "exec 3> $TMPDIR/data; {} head -c {}k /dev/zero >&3 && echo written; exec sleep 600"
    largest = keeper.shell(write.format("rm $TMPDIR/data;", 5500))
    await keeper.lines(largest)
    others = [keeper.shell(write.format("", 5000)) for _ in range(2)]
    assert "with 5M" in (await keeper.exit(largest)).reason
    assert b"filled the disk" in await keeper.output(largest, "stderr")
    assert [await keeper.lines(job) for job in others] == [["written"]] * 2
    assert (await keeper.exit(keeper.shell("head -c 3M /dev/zero > $TMPDIR/data"))).exit_code == 0
    assert not any(job.key in keeper.ended for job in others)


@pytest.mark.parametrize(
    ("jobs", "free", "blamed"),
    [
        ({"a": (9000, 1)}, 300, "a"),
        ({"a": (3000, 1), "b": (3000, 1), "c": (3000, 1)}, 300, "a"),
        pytest.param({"wide": (6000, 8), "narrow": (3000, 1)}, 300, "narrow", id="by CPUs"),
        pytest.param({"a": (9000, 1)}, 400, None, id="room is left"),
        pytest.param({"a": (4000, 1)}, 0, None, id="something else took more"),
    ],
)
def test_who_is_to_blame_for_a_full_disk(jobs, free, blamed):
    holdings = {name: Holding(room(size), room(10_000), cpus) for name, (size, cpus) in jobs.items()}
    assert (blame(holdings, 0, room(free), room(1_000_000), room(356)) or [None])[0] == blamed


def test_no_job_is_blamed_for_a_disk_that_was_nearly_full_and_inodes_count():
    assert not blame({"a": Holding(room(20), room(20), 1)}, 0, room(0), room(1_000_000), room(356))
    many = {"a": Holding(room(1, 800), room(400, 900), 1)}
    assert blame(many, 0, room(399, 0), room(1000, 1000), room(356, 100))[1].endswith("with 800 files")


async def test_results_in_scratch_folders_are_noted_and_bounded_and_never_deleted(small_disk, tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    async with Bench(folder, scratch_dir=str(small_disk)) as keeper:
        assert (await keeper.exit(keeper.shell("head -c 9M /dev/zero > result", cwd="/no/such"))).exit_code == 0
    async with Bench(folder, scratch_dir=str(small_disk)) as keeper:
        await until(lambda: "results wait to be fetched" in f"{keeper.hello}{keeper.news}")
        report = await keeper.exit(keeper.start("true", cwd="/no/such"))
        assert (report.outcome, report.fault) == ("host_failed", "shortage") and "take 9M in 1 file" in report.reason
        assert (await keeper.exit(keeper.start("true", cwd="/"))).exit_code == 0
    assert [path.stat().st_size for path in small_disk.glob("*/scratch/*/result")] == [9 << 20]


def room(mebibytes, files=0):
    return DiskRoom(mebibytes << 20, files)
