"""The folder of a controller's own backups."""

from types import SimpleNamespace

import pytest

from hasched.persistence import backups
from hasched.persistence.backups import BackupFolder
from hasched_raft.memory import MemorySource
from hasched_storage.errors import DiskFull

NOW = 1_900_000_000


def add(folder, now):
    folder.make_room(10, folder.path, now)
    folder.add(MemorySource(str(now).encode(), (1, 1)), now)


def kept(path):
    return sorted(int(file.read_text()) - NOW for file in path.glob("c1-2*Z.db"))


def test_the_newest_are_kept_and_nobody_elses_files_are_touched(tmp_path):
    folder, other = BackupFolder(tmp_path, "c1", 2), BackupFolder(tmp_path, "c1-b", 1)
    add(other, NOW), (tmp_path / "c1-mine.db").touch()
    for seconds in (10**8, 1, 2, 3):
        add(folder, NOW + seconds)
    assert (kept(tmp_path), folder.newest(NOW + 9), other.newest(NOW + 9)) == ([2, 3], NOW + 3, NOW)
    assert len(list(tmp_path.iterdir())) == 4
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("*Z.db")} == {0o600}


def test_on_a_disk_that_is_nearly_full_all_but_the_last_give_way_and_none_is_added(tmp_path, monkeypatch):
    folder = BackupFolder(tmp_path, "c1", 5)
    for seconds in (1, 2, 3):
        add(folder, NOW + seconds)
    monkeypatch.setattr(backups.shutil, "disk_usage", lambda _: SimpleNamespace(free=backups.SPARE_BYTES))
    with pytest.raises(DiskFull, match="too little"):
        add(folder, NOW + 4)
    assert (kept(tmp_path), len(list(tmp_path.iterdir()))) == ([3], 1)
