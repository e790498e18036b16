"""Measuring and removing a tree of files that a user made, possibly as root.

Each step of a removal is relative to an open folder and follows no link, so nothing that the user does meanwhile can
lead it elsewhere. A job can nest folders beyond any limit on recursion, descriptors or paths, so each folder is moved
to the top in its turn. A mount point cannot be moved, and so is never entered.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

MAX_ENTRIES = 1_000_000
"""Counted in one tree."""


class DiskRoom(NamedTuple):
    size: int
    """In bytes."""
    files: int

    @classmethod
    def free_on(cls, disk: os.statvfs_result) -> "DiskRoom":
        return cls(disk.f_bavail * disk.f_frsize, disk.f_favail)

    @classmethod
    def whole_of(cls, disk: os.statvfs_result) -> "DiskRoom":
        """Zero for what the file system does not bound."""
        return cls(disk.f_blocks * disk.f_frsize, disk.f_files)

    @classmethod
    def total(cls, parts: Iterable["DiskRoom"]) -> "DiskRoom":
        return cls(*map(sum, zip((0, 0), *parts, strict=True)))


def held_in(top: Path) -> DiskRoom:
    """At least this much. A user who swaps a folder for a link meanwhile can only have more counted against them."""
    device, folders, size, files = top.lstat().st_dev, [str(top)], 0, 0
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    status, is_folder = entry.stat(follow_symlinks=False), entry.is_dir(follow_symlinks=False)
                    if status.st_dev == device or not is_folder:
                        size += status.st_blocks * 512 // (1 if is_folder else status.st_nlink or 1)
                        files += 1
                        folders += [entry.path] * is_folder
                if files >= MAX_ENTRIES:
                    return DiskRoom(size, files)
    return DiskRoom(size, files)


def remove_tree(path: Path, inode: int | None = None) -> None:
    """Removes what it can. With `inode`, only if the path still leads to that folder."""
    with contextlib.suppress(OSError):
        _unlock(path)
        with _opened(path) as top:
            if inode not in (None, os.fstat(top).st_ino):
                return
            folders = _flatten(top, top)
            while folders:
                name = folders.pop()
                with contextlib.suppress(OSError), _opened(name, top) as folder:
                    folders += _flatten(folder, top)
                    os.rmdir(name, dir_fd=top)
        path.rmdir()


def _flatten(folder: int, top: int) -> list[str]:
    """Removes the files in a folder. Returns the names that its folders now have in `top`."""
    moved = []
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                _unlock(entry.name, folder)
                os.rename(entry.name, name := secrets.token_hex(8), src_dir_fd=folder, dst_dir_fd=top)
                moved.append(name)
            else:
                os.unlink(entry.name, dir_fd=folder)
    return moved


def _unlock(path: Path | str, within: int | None = None) -> None:
    """A job may leave read-only folders. They do not stop root, who must not change a mode through a user's path."""
    if os.geteuid() and not os.access(path, os.R_OK | os.W_OK | os.X_OK, dir_fd=within, follow_symlinks=False):
        os.chmod(path, 0o700, dir_fd=within)


@contextlib.contextmanager
def _opened(path: Path | str, within: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=within)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
