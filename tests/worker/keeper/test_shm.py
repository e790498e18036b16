"""Files that ended jobs have left in memory. What needs a real memory controller is in tests/vm."""

import mmap
import os
import subprocess

import pytest

from hasched.model.jobs import Share
from hasched.worker.keeper.process import isolation
from hasched.worker.keeper.process.cgroups import Hierarchy
from hasched.worker.keeper.process.shm import SharedMemory
from hasched.worker.keeper.protocol import KeeperSettings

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


@pytest.mark.parametrize(
    ("stranded", "share", "lacking"),
    [
        (256, Share("w1", 1, 1, 8000), 0),
        (1256, Share("w1", 1, 1, 7000), 0),
        (1256, Share("w1", 1, 1, 7500), 500),
        (1256, Share("w1", 1, 1, assured_mb=8000), 1000),
        (0, Share("w1", 1, 1, 9000), 0),
    ],
)
def test_what_is_left_beyond_half_the_reserve_is_promised_to_no_job(tmp_path, monkeypatch, stranded, share, lacking):
    (tmp_path / "cgroup.controllers").write_text("memory\n")
    (tmp_path / "cgroup.procs").write_text("")
    (tmp_path / "t-jobs").mkdir()
    (tmp_path / "t-jobs/memory.stat").write_text(f"shmem {stranded << 20}\n")
    monkeypatch.setattr(isolation, "open_hierarchy", lambda _, token: Hierarchy(tmp_path, token))
    assert isolation.Isolation(KeeperSettings(name="w1", mem_mb=8000), "t").memory_lacking(share) == lacking << 20
