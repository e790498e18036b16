"""What is kept of jobs' output, and whose goes when there is too much."""

import errno
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from hasched.worker.keeper.protocol import KeeperSettings
from hasched.worker.keeper.streams import spool
from hasched.worker.keeper.streams.kept import KeptStream
from hasched.worker.keeper.streams.spool import Spool, Spooled

MIB = 1 << 20
TEXT = random.Random(1).randbytes(30 * MIB)


def make(folder, **settings):
    return Spool(folder, KeeperSettings(name="w1", **settings))


def write(kept, name, size, user="ada", ended=True):
    stream = Spooled(kept, name, user)
    for start in range(0, size, 60_000):
        stream.write(TEXT[start : min(start + 60_000, size)])
    if ended:
        stream.close()
    return stream


def pieces(kept, name):
    """The ranges that a reader gets, each checked against what was written."""
    found, offset = [], 0
    while (part := kept.read(name, offset, 300_000)).data:
        assert part.data == TEXT[part.offset : part.offset + len(part.data)]
        first = found.pop()[0] if found and part.offset == offset else part.offset
        found.append((first, offset := part.offset + len(part.data)))
    assert part.offset == part.size
    return found


def used(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A disk of 40 MiB, of which `disk.other` bytes are not the spool's."""
    disk = SimpleNamespace(other=0, inodes=10_000)
    disk.free = lambda: 40 * MIB - disk.other - used(tmp_path)

    def statvfs(_):
        inodes = disk.inodes - sum(1 for _ in tmp_path.rglob("*"))
        return SimpleNamespace(f_blocks=1, f_frsize=1, f_bavail=disk.free(), f_files=1, f_favail=inodes)

    monkeypatch.setattr(os, "statvfs", statvfs)
    return disk


def test_a_long_stream_keeps_its_start_and_its_end(tmp_path):
    write(kept := make(tmp_path, output_mb=1), "a", size := 3 * MIB + 5)
    assert used(tmp_path) <= MIB
    for each in (kept, make(tmp_path, output_mb=1)):
        head, (start, end) = pieces(each, "a")
        assert head == (0, MIB // 8) and end == size and end - start >= MIB * 3 // 4
        assert each.read("a", -size, MIB).data == TEXT[start:end]


def test_the_total_bound_drops_the_oldest_and_still_tells_how_much_there_was(tmp_path):
    kept = make(tmp_path, output_mb=1, total_output_mb=2)
    for name in "abcde":
        write(kept, name, 700_000)
    assert used(tmp_path) <= 2 * MIB
    for each in (kept, make(tmp_path)):
        assert (pieces(each, "a"), each.size("a"), pieces(each, "e")) == ([], 700_000, [(0, 700_000)])


def test_one_users_output_does_not_evict_anothers_even_under_the_next_keeper(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_STREAMS", 5)
    write(make(tmp_path), "small", MIB, user="bob")
    kept = make(tmp_path, output_mb=2, total_output_mb=4)
    for number in range(10):
        write(kept, f"flood{number}", 3 * MIB)
        kept.expire()
    assert pieces(kept, "small") == [(0, MIB)] and used(tmp_path) <= 4 * MIB
    assert [bool(kept.size(f"flood{number}")) for number in range(10)] == [False] * 6 + [True] * 4


def test_live_streams_lose_their_middles_before_any_loses_all(tmp_path):
    kept = make(tmp_path, output_mb=2, total_output_mb=4)
    for name in "abcd":
        write(kept, name, 2 * MIB, ended=False)
    assert all((found := pieces(kept, name))[0][0] == 0 and found[-1][1] == 2 * MIB for name in "abcd")


def test_output_expires_by_age(tmp_path):
    stream = write(kept := make(tmp_path, output_retention=0), "a", 1, ended=False)
    kept.expire()
    assert not list(tmp_path.iterdir())
    stream.write(TEXT[1:9])
    assert pieces(kept, "a") == [(1, 9)]


def test_output_never_takes_the_disk_under_the_least_free_space(tmp_path, disk):
    write(kept := make(tmp_path, output_mb=16, min_free_mb=16), "small", 1000, user="bob")
    for name in "abc":
        write(kept, name, 15 * MIB)
        assert disk.free() >= 16 * MIB
    assert pieces(kept, "small") == [(0, 1000)] and pieces(kept, "c")[-1][1] == 15 * MIB


def test_a_keeper_that_starts_on_a_disk_full_of_output_evicts(tmp_path, disk):
    write(make(tmp_path, output_mb=32), "a", 30 * MIB)
    (kept := make(tmp_path, min_free_mb=16)).expire()
    assert disk.free() >= 16 * MIB and len(pieces(kept, "a")) == 2


def test_output_stays_where_something_else_has_filled_the_disk(tmp_path, disk):
    write(kept := make(tmp_path, min_free_mb=16), "a", 3 * MIB)
    disk.other = 30 * MIB
    kept.expire()
    assert pieces(kept, "a") == [(0, 3 * MIB)]
    write(kept, "b", 20 * MIB)
    assert used(tmp_path) <= 5 * MIB


def test_output_leaves_the_disk_some_inodes(tmp_path, disk):
    kept, disk.inodes = make(tmp_path), 300
    for number in range(290):
        write(kept, str(number), 1)
    kept.expire()
    assert os.statvfs(tmp_path).f_favail == spool.SPARE_INODES and kept.size("289")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
def test_a_full_disk_leaves_a_gap(tmp_path, monkeypatch, code):
    def no_space(*_, **__):
        raise OSError(code, "")

    stream = write(kept := make(tmp_path), "a", 10, ended=False)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", no_space)
        stream.write(TEXT[10:20])
        stream.write(TEXT[20:30])
    assert make(tmp_path).size("a") == 30
    stream.write(TEXT[30:40])
    assert (pieces(kept, "a"), kept.trouble) == ([(0, 10), (30, 40)], "")


def test_old_output_makes_room_for_new_on_a_full_disk(tmp_path, monkeypatch):
    def append(self, offset, data, segment_size):
        room = max(3 * MIB - used(tmp_path), 0)
        real(self, offset, data[: room or 1], segment_size)
        if room < len(data):
            raise OSError(errno.ENOSPC, "")

    write(kept := make(tmp_path), "old", 5 * MIB // 2)
    real = KeptStream.append
    monkeypatch.setattr(KeptStream, "append", append)
    write(kept, "new", MIB)
    assert (pieces(kept, "old"), pieces(kept, "new")) == ([], [(0, MIB)])


def test_output_kept_by_release_0_1_0_is_read(tmp_path):
    for name, text in {"1.5.1.stdout.16": TEXT[16:32], "1.5.1.stdout.32": TEXT[32:40], "1.6.1.stderr.99": b""}.items():
        (tmp_path / name).write_bytes(text)
    kept = make(tmp_path)
    assert (pieces(kept, "1.5.1.stdout"), pieces(kept, "1.6.1.stderr")) == ([(16, 40)], [])
    assert kept.size("1.6.1.stderr") == 99
