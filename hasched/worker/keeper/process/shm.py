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
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hasched.worker.keeper.process import procfs
from hasched.worker.waiting import Threads

log = logging.getLogger(__name__)

MAX_FILES = 4096
"""The folder is listed before and after each attempt, if it has changed. With more in it, nothing new is noted."""
SETTLED_NS = 2_000_000_000
"""A change within the same tick of the file system's clock leaves the folder's time as it was."""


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
        self._listed: tuple[int, set[str] | None] | None = None
        """The folder's time of change, and its names then."""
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
            if before is not None and (after := self._names()) is not None and after is not before:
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

    async def removable(self) -> int:
        """The bytes that `reclaim` could free now."""
        async with self._turn:
            left = list(self._left.values())
            with contextlib.suppress(OSError):
                return await self._threads.run(lambda: self._measure(left)) if left else 0
        return 0

    def _names(self) -> set[str] | None:
        try:
            now, changed = time.time_ns(), os.stat(self._folder).st_ctime_ns
            if self._listed and self._listed[0] == changed:
                return self._listed[1]
            with os.scandir(self._folder) as entries:
                found = {entry.name for entry in islice(entries, MAX_FILES + 1)}
        except OSError:
            return None
        names = found if len(found) <= MAX_FILES else None
        self._listed = (changed, names) if now - changed > SETTLED_NS else None
        return names

    def _note(self, names: Collection[str], uid: int) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                status = (self._folder / name).lstat()
                if stat.S_ISREG(status.st_mode) and status.st_uid == uid and status.st_blocks:
                    self._left[name] = _Leftover(status.st_blocks * 512, name, status.st_ino, uid)

    def _remove_some(self, left: list[_Leftover], amount: int) -> list[str]:
        removed = []
        for each in self._of_absent_users(left):
            if amount > 0 and not self._attempts[each.uid]:
                with contextlib.suppress(OSError), self._alone_with(each) as size:
                    if size:
                        (path := self._folder / each.name).unlink()
                        log.warning(
                            "removed %r, which a job of user %d had left: its memory is needed", str(path), each.uid
                        )
                    amount -= size
                    removed.append(each.name)
        return removed

    def _measure(self, left: list[_Leftover]) -> int:
        total = 0
        for each in self._of_absent_users(left):
            with contextlib.suppress(OSError), self._alone_with(each) as size:
                total += size
        return total

    def _of_absent_users(self, left: list[_Leftover]) -> list[_Leftover]:
        present = {procfs.real_uid(int(name)) for name in os.listdir("/proc") if name.isdigit()}
        return [each for each in left if each.uid not in present and not self._attempts[each.uid]]

    @contextlib.contextmanager
    def _alone_with(self, leftover: _Leftover) -> Iterator[int]:
        """Gives its bytes, or none if the name is another file's now. Raises `OSError`, as when it is in use."""
        descriptor = os.open(self._folder / leftover.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if same := (status.st_ino, status.st_uid) == (leftover.inode, leftover.uid):
                # Only a file's sole user gets a write lease. Whoever opens it then has us signalled; SIGIO would kill.
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            yield same * status.st_blocks * 512
        finally:
            os.close(descriptor)
