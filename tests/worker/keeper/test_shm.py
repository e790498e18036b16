"""Files that ended jobs have left in memory. What needs a real memory controller is in tests/vm."""

import mmap
import os
import subprocess
import tempfile
import time

import pytest

from hasched.model.jobs import Share
from hasched.worker.keeper.process.shm import SharedMemory
from hasched.worker.keeper.process.tmpfs import Written, measure
from hasched.worker.keeper.protocol import Shortage
from tests.worker.keeper.harness import Bench, until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
UID = 3_000_000 + os.getpid()
"""Of a user with no process."""


def write(path, size=4096, uid=UID):
    path.write_bytes(b"x" * size)
    os.chown(path, uid, -1)


async def left_after(shared, folder, lacking=1 << 30):
    await shared.reclaim(lambda: lacking)
    return sorted(os.listdir(folder))


@needs_root
async def test_only_what_the_jobs_user_made_during_it_goes_and_only_as_needed(tmp_path):
    shared = SharedMemory(tmp_path)
    write(tmp_path / "before")
    with shared.watching(UID, lambda name: name == "output"):
        (tmp_path / "folder").mkdir()
        for name in ("small", "output", "folder/inner", "swapped"):
            write(tmp_path / name)
        write(tmp_path / "large", 65536)
        write(tmp_path / "of-another", uid=UID + 1)
    write(tmp_path / "after")
    (tmp_path / "swapped").unlink()
    (tmp_path / "swapped").symlink_to("folder/inner")
    spared = ["after", "before", "folder", "of-another", "output", "swapped"]
    assert await left_after(shared, tmp_path, 0) == sorted([*spared, "large", "small"])
    assert await left_after(shared, tmp_path, 1) == sorted([*spared, "small"])
    assert await left_after(shared, tmp_path) == spared and (tmp_path / "folder/inner").exists()


@needs_root
async def test_a_file_stays_while_its_owner_is_on_the_host_or_anybody_uses_it(tmp_path):
    shared = SharedMemory(tmp_path)
    with shared.watching(UID, lambda _: False):
        write(tmp_path / "data")
    with shared.watching(UID, lambda _: False):
        assert await left_after(shared, tmp_path) == ["data"]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=UID):
        assert await left_after(shared, tmp_path) == ["data"]
    with (tmp_path / "data").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with mapped:
        assert await left_after(shared, tmp_path) == ["data"]
    assert await left_after(shared, tmp_path) == []


@needs_root
async def test_what_could_be_removed_is_known_beforehand(tmp_path):
    shared = SharedMemory(tmp_path)
    with shared.watching(UID, lambda _: False):
        write(tmp_path / "data")
    with (tmp_path / "data").open("rb"):
        assert await shared.removable() == 0
    assert await shared.removable() == 4096 and os.listdir(tmp_path) == ["data"]


def hold_in_files(stat, mebibytes):
    stat.with_suffix(".new").write_text(f"anon 0\nshmem {mebibytes << 20}\n")
    stat.with_suffix(".new").replace(stat)


async def test_files_older_than_a_keeper_without_cgroups_come_off_its_offer(tmp_path):
    hold_in_files(stat := tmp_path / "memory.stat", 1256)
    async with Bench(tmp_path / "w", mem_mb=6400, memory_stat=str(stat)) as keeper:
        assert keeper.hello.withheld_mb == 1000 and "1000M of its memory" in keeper.hello.note
        large, small = (keeper.start("true", share=Share("w1", 1, 1, size)) for size in (5500, 100))
        assert "100M short of memory" in (await keeper.exit(large)).reason
        assert (await keeper.exit(small)).exit_code == 0
        hold_in_files(stat, 0)
        await until(lambda: Shortage("") in keeper.news)


@pytest.mark.parametrize("share", [Share("w1", 1, 1, 30), Share("w1", 1, 1, assured_mb=30)], ids=["named", "borrower"])
async def test_without_cgroups_the_files_that_a_job_writes_count_as_its_memory(keeper, share):
    await keeper.connect(mem_mb=1000, spare_mb=1 << 30, memory_stat="/proc/meminfo")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write = "exec > {}; head -c {}M /dev/zero; exec sleep 600"
        within, beyond = (keeper.shell(write.format(f"{folder}/{size}", size), share=share) for size in (15, 40))
        assert (await keeper.exit(beyond)).outcome == "memory" and within.key not in keeper.ended


def test_a_file_that_is_older_than_a_job_or_that_two_write_is_not_held_against_it():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, open(f"{folder}/log", "ab", buffering=0) as log:
        log.write(bytes(65536))
        first, second = Written(), Written()
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log, stderr=subprocess.DEVNULL) as job:
            assert measure([(first, [job.pid])]) == [0]
            log.write(bytes(8192))
            assert measure([(first, [job.pid])]) == [8192]
            assert measure([(first, [job.pid]), (second, [job.pid])]) == [0, 0]


@needs_root
async def test_a_listing_that_is_kept_hides_no_later_file(tmp_path, monkeypatch):
    monkeypatch.setattr("hasched.worker.keeper.process.shm.SETTLED_NS", 50_000_000)
    shared = SharedMemory(tmp_path)
    for name in ("first", "second"):
        await until(lambda: time.time() - tmp_path.stat().st_ctime > 0.06)
        with shared.watching(UID, lambda _: False):
            pass
        write(tmp_path / f"before-{name}")
        with shared.watching(UID, lambda _: False):
            write(tmp_path / name)
    assert await left_after(shared, tmp_path) == ["before-first", "before-second"]
