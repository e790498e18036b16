"""A controller's own backups: on a disk that has little room, and when job ids go fast."""

import asyncio
from types import SimpleNamespace

import pytest

from hasched.controller.backups import Backups
from hasched.persistence import backups
from hasched.persistence.backups import SPARE_BYTES, BackupFolder
from tests.controller.replication.group import in_group, until


@pytest.mark.parametrize("tight", ["kept", "c1"])
@in_group
async def test_no_copy_is_begun_that_could_fill_the_disk_of_the_backups_or_of_the_log(group, monkeypatch, tight):
    leader = await group.bootstrap(names=("c1",))
    disk, kept, reports, copies = leader.disk, BackupFolder(group.folder / "kept", "c1", 2), [], []
    export, free = disk.export, {tight: SPARE_BYTES + 4096}
    monkeypatch.setattr(disk, "export", lambda: copies.append(copy := export()) or copy)
    monkeypatch.setattr(backups.shutil, "disk_usage", lambda path: SimpleNamespace(free=free.get(path.name, 2**40)))
    task = asyncio.create_task(Backups(leader, disk, kept, 5, lambda *report: reports.append(report)).run())
    await until(lambda: reports)
    assert f"{group.folder / tight} has 64 MiB free, too little" in reports[0][1]
    assert not copies
    free.clear()
    await until(lambda: reports[-1][0])
    task.cancel()
    assert [file.stat().st_size for file in kept.path.iterdir()] == [copies[0].size]
    assert copies[0].size <= disk.snapshots.file.used_bytes()
