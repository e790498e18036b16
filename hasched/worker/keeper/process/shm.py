"""The POSIX shared memory that ended attempts have left, which is removed when other jobs need the memory.

A *leftover* is a plain file directly in `/dev/shm` that appeared while an attempt ran, and belongs to its user. A later
job may be meant to read it, so it stays for as long as there is room. It is never removed while its owner has an
attempt or any other process on the host, nor while anybody has it open or mapped. Folders are never entered.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hasched.worker.keeper.process import procfs
from hasched.worker.waiting import Threads

log = logging.getLogger(__name__)

MAX_FILES = 4096
"""Each attempt lists the folder twice. With more in it than this, nothing new is noted."""


class _Leftover(NamedTuple):
    size: int
    name: str
    inode: int
    uid: int


class SharedMemory:
    def __init__(self, folder: Path = Path("/dev/shm")) -> None:
        self._folder = folder
        self._left: dict[str, _Leftover] = {}
        self._attempts: Counter[int] = Counter()
        """How many each user has that have started."""
        self._threads = Threads(1)
        self._turn = asyncio.Lock()

    @contextlib.contextmanager
    def watching(self, uid: int, is_result: Callable[[str], bool]) -> Iterator[None]:
        """Around the life of an attempt's processes. `is_result` is asked about each new name at the end."""
        before = self._names()
        self._attempts[uid] += 1
        try:
            yield
        finally:
            self._attempts[uid] -= 1
            if before is not None and (after := self._names()) is not None:
                self._left = {name: each for name, each in self._left.items() if name in after}
                self._note([name for name in after - before if not is_result(name)], uid)

    async def reclaim(self, lacking: Callable[[], int]) -> None:
        """Removes leftovers, the largest first, until they add up to the bytes that are lacking."""
        if not (self._left and lacking()):
            return
        async with self._turn:
            left, amount = sorted(self._left.values(), reverse=True), lacking()
            with contextlib.suppress(OSError):
                for name in await self._threads.run(lambda: self._remove_some(left, amount)):
                    self._left.pop(name, None)

    def _names(self) -> set[str] | None:
        with contextlib.suppress(OSError), os.scandir(self._folder) as entries:
            names = {entry.name for entry in islice(entries, MAX_FILES + 1)}
            return names if len(names) <= MAX_FILES else None
        return None

    def _note(self, names: Collection[str], uid: int) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                status = (self._folder / name).lstat()
                if stat.S_ISREG(status.st_mode) and status.st_uid == uid and status.st_blocks:
                    self._left[name] = _Leftover(status.st_blocks * 512, name, status.st_ino, uid)

    def _remove_some(self, left: list[_Leftover], amount: int) -> list[str]:
        present = {procfs.real_uid(int(name)) for name in os.listdir("/proc") if name.isdigit()}
        removed = []
        for each in left:
            if amount > 0 and each.uid not in present and not self._attempts[each.uid]:
                with contextlib.suppress(OSError):
                    amount -= self._remove(each)
                    removed.append(each.name)
        return removed

    def _remove(self, leftover: _Leftover) -> int:
        """Returns the bytes that it had. Raises `OSError`, as when it is in use."""
        path = self._folder / leftover.name
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if (status.st_ino, status.st_uid) != (leftover.inode, leftover.uid):
                return 0
            # Only a file's sole user gets a write lease. Whoever opens it then has us signalled, and SIGIO would kill.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            path.unlink()
        finally:
            os.close(descriptor)
        log.warning("removed %r, which a job of user %d had left: its memory is needed", str(path), leftover.uid)
        return status.st_blocks * 512
