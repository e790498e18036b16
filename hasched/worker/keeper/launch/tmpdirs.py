"""Each attempt's `TMPDIR`.

It lies directly in the host's temporary folder, as `hasched-JOB.ATTEMPT`. That is short, since MPI and Python make Unix
sockets in it and their paths end at 107 bytes. It is also the same on all the job's hosts, so that
`srun cp data $TMPDIR` works. Where the name is taken, a random ending is added: a folder that exists is never used.

For each one the keeper has a link in its own folder, named after the inode and the owner. Whatever has a link and no
attempt is removed, also after a crash or a reboot, but only while the path still leads to that very folder.
"""

import asyncio
import contextlib
import os
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hasched.model.launch import Assignment
from hasched.worker.keeper.launch.trees import remove_tree
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.waiting import Threads

MAX_REMOVERS = 16
PATIENCE = 5.0
"""An attempt's exit waits this long for the removal, which then goes on without it."""


class TmpDir(NamedTuple):
    path: str
    inode: int
    uid: int

    @property
    def link_name(self) -> str:
        return f"{self.inode}.{self.uid}.{os.path.basename(self.path)}"


class TmpDirs:
    def __init__(self, links: Path) -> None:
        links.mkdir(mode=0o700, exist_ok=True)
        self._links = links
        self._threads = Threads(MAX_REMOVERS)
        self._abandoned = set(self._recorded())

    def make(self, parent: str, job: Assignment, account: Account) -> TmpDir:
        """Raises `OSError`."""
        path = f"{parent.rstrip('/')}/hasched-{job.job}.{job.attempt}"
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            os.mkdir(path := f"{path}-{secrets.token_hex(4)}", 0o700)
        try:
            if account.groups is not None:
                os.chown(path, account.uid, account.gid, follow_symlinks=False)
            status = os.lstat(path)
            made = TmpDir(path, status.st_ino, status.st_uid)
            self._abandoned.discard(made)
            with contextlib.suppress(FileExistsError):
                os.symlink(path, f"{self._links}/{made.link_name}")
        except OSError:
            os.rmdir(path)
            raise
        return made

    async def remove(self, folder: TmpDir) -> None:
        """For when the attempt's processes are gone. Most jobs leave it empty, which needs no thread."""
        try:
            if _is_there(folder):
                os.rmdir(folder.path)
            self._forget(folder)
        except OSError:
            await self._remove_in_thread([folder])

    async def sweep(self) -> None:
        """Removes what an earlier keeper left, and what could not be removed before."""
        if folders := list(self._abandoned):
            self._abandoned.clear()
            await self._remove_in_thread(folders)

    async def _remove_in_thread(self, folders: list[TmpDir]) -> None:
        try:
            removal = self._threads.run(lambda: [folder for folder in folders if not self._remove_now(folder)])
        except OSError:
            self._abandoned.update(folders)
            return
        removal.add_done_callback(lambda _: self._abandoned.update(removal.result()))
        await asyncio.wait([removal], timeout=PATIENCE)

    def _remove_now(self, folder: TmpDir) -> bool:
        with contextlib.suppress(OSError):
            if _is_there(folder):
                remove_tree(Path(folder.path), folder.inode)
            if not _is_there(folder):
                self._forget(folder)
                return True
        return False

    def _forget(self, folder: TmpDir) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._links}/{folder.link_name}")

    def _recorded(self) -> Iterable[TmpDir]:
        for link in self._links.iterdir():
            with contextlib.suppress(OSError, ValueError):
                inode, uid, _ = link.name.split(".", 2)
                yield TmpDir(os.readlink(link), int(inode), int(uid))


def _is_there(folder: TmpDir) -> bool:
    """A link or a file in its place may have been given the same inode."""
    try:
        status = os.lstat(folder.path)
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(status.st_mode) and (status.st_ino, status.st_uid) == (folder.inode, folder.uid)
