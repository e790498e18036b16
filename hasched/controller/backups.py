"""The backups that each controller takes of its own snapshot, so that any one disk that is left has some."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.persistence.backups import BackupFolder
from hasched.persistence.disk import FolderDisk
from hasched_storage.errors import Corrupt, StorageError

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
RETRY_SECONDS = 60.0


class Backups:
    """Only a member that knows a leader takes any: a stale state must not push out good backups, or look fresh."""

    def __init__(
        self,
        replica: Replica,
        disk: FolderDisk,
        folder: BackupFolder,
        interval: float,
        report: Callable[[float | None, str], None],
    ) -> None:
        """`report` is told when the last backup was taken, and why the last try failed, if it did."""
        self._replica, self._folder, self._interval, self._report = replica, folder, interval, report
        self._disk = disk
        self._taken: float | None = None

    async def run(self) -> None:
        problem = ""
        while True:
            try:
                await self._take_if_due()
                problem = ""
            except (StorageError, Unavailable, ValueError) as error:
                if str(error) != problem:
                    log.warning("cannot take a backup: %s", problem := str(error))
            self._report(self._taken, problem)
            await asyncio.sleep(min(RETRY_SECONDS, self._interval) if problem else CHECK_SECONDS)

    async def _take_if_due(self) -> None:
        replica = self._replica
        if self._is_due():
            self._taken = await asyncio.to_thread(self._folder.newest, replica.wall())
        if not (self._is_due() and replica.leader and replica.role in ("leader", "follower")):
            return
        now = replica.wall()
        try:
            await replica.save()
            size = await asyncio.to_thread(self._disk.snapshots.file.used_bytes)
            await asyncio.to_thread(self._folder.make_room, size, self._disk.folder, now)
            copy = await asyncio.to_thread(self._disk.export)
        except Corrupt as error:
            raise replica.cannot_read("its snapshot into a copy", error) from None
        with closing(copy):
            await asyncio.to_thread(self._folder.add, copy, now)
        self._taken = now

    def _is_due(self) -> bool:
        return self._taken is None or not 0 <= self._replica.wall() - self._taken < self._interval
