"""Which attempt has written which files in memory, for a host where no cgroup tells.

A file is an attempt's once one of its processes is seen to have it open for writing. One that was opened only to write
counts in full. Any other may be older than the attempt, and counts by what it has grown since. A file that two attempts
write counts for neither. Whatever is missed is taken for stranded, and so is still promised to nobody.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hasched.worker.keeper.process import procfs

MAX_FILES = 4096
"""Of one attempt."""

Inode = tuple[int, int]


class _File(NamedTuple):
    path: str
    before: int
    """Bytes that are not the attempt's."""


@dataclass(slots=True)
class Written:
    files: dict[Inode, _File] = field(default_factory=dict)

    def look_for_more(self, pids: Iterable[int], mounts: Collection[int]) -> None:
        for each in (each for pid in pids for each in procfs.open_files(pid)):
            if each.mount in mounts and each.flags & os.O_ACCMODE and len(self.files) < MAX_FILES:
                with contextlib.suppress(OSError):
                    status, fresh = os.stat(each.link), each.flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY
                    found = _File(os.readlink(each.link), 0 if fresh else status.st_blocks * 512)
                    self.files.setdefault((status.st_dev, status.st_ino), found)

    def sizes(self) -> dict[Inode, int]:
        """Forgets the files that are gone."""
        sizes = {}
        for inode, file in self.files.items():
            with contextlib.suppress(OSError):
                if ((status := os.lstat(file.path)).st_dev, status.st_ino) == inode:
                    sizes[inode] = max(0, status.st_blocks * 512 - file.before)
        self.files = {inode: self.files[inode] for inode in sizes}
        return sizes


def measure(attempts: Iterable[tuple[Written, Iterable[int]]]) -> list[int]:
    """The bytes of each attempt, which comes with its processes. Blocks."""
    mounts, found = procfs.mounts_of("tmpfs"), []
    for written, pids in attempts:
        written.look_for_more(pids, mounts)
        found.append(written.sizes())
    writers = Counter(inode for sizes in found for inode in sizes)
    return [sum(size for inode, size in sizes.items() if writers[inode] == 1) for sizes in found]
