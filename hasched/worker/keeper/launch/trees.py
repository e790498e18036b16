"""Removing a tree of files that a user made, possibly as root.

Every step is relative to an open folder and follows no link, so nothing that the user does meanwhile can lead it
elsewhere. A job can nest folders beyond any limit on recursion, descriptors or paths, so each folder is moved to the
top in its turn. A mount point cannot be moved, and so is never entered.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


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
