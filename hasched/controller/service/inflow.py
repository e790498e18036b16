"""Paces the bytes that each user puts into the log by the disk that has to take them.

Until the snapshot has an entry, the entry and its texts are in memory. So after each `BURST_BYTES` a user waits for a
write of the snapshot, and goes on only while the disk has room. Other users wait for neither.
"""

import asyncio

from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Refused
from hasched_storage.errors import StorageError

SMALL_BYTES = 2048
BURST_BYTES = 32 << 20
SPARE_DISK_BYTES = 1 << 30


class Inflow:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._sent: dict[str, int] = {}

    async def admit(self, user: str, size: int) -> None:
        if size < SMALL_BYTES:
            return
        if self._sent.get(user, 0) >= BURST_BYTES:
            try:
                await self._replica.save()
                free = await asyncio.get_running_loop().run_in_executor(None, self._replica.disk.free_bytes)
            except StorageError as error:
                raise self._replica.cannot_read("its snapshot", error) from None
            if free < SPARE_DISK_BYTES:
                disk = f"the disk of {self._replica.name} has only {free >> 20:,} MiB free"
                raise Refused("too_many", f"{disk}, so it takes no more large jobs of {user}; tell an admin")
            self._sent[user] = 0
        self._sent[user] = self._sent.get(user, 0) + size
