"""The folder that jobs may reach, unlike the node's own: commands, each attempt's files, and scratch folders.

Everything in it but a scratch folder's content is made by the keeper, in folders that only the keeper can write to.
"""

import contextlib
import errno
import os
import re
import secrets
import shlex
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from hasched.model.launch import Assignment
from hasched.node.datadir import write_file
from hasched.worker.keeper.launch import mpi
from hasched.worker.keeper.process.accounts import Account

SHARED_TEMP = Path("/var/tmp")


def choose_root(node: Path, scratch_dir: str, journal: str, switches_user: bool) -> Path:
    # MPI splits the agent's path at blanks and colons, and PATH splits at colons.
    if not scratch_dir and not switches_user and re.fullmatch(r"[\w./+-]+", str(node), re.ASCII):
        return node / "work"
    return Path(scratch_dir or SHARED_TEMP).absolute() / f"hasched-{journal}"


class Workspace:
    def __init__(self, root: Path) -> None:
        """Raises `OSError`."""
        self.root = root
        self.commands = root / "bin"
        self.agent = self.commands / "hasched-rsh"
        self._parts = [str(part) for part in (self.agent, self.commands / "hasched", root / "jobs", root / "scratch")]
        self._build()
        remove_tree(root / "jobs")
        self._folder(root / "jobs")

    def mend(self) -> None:
        """Cleaners of temporary folders remove what has not changed for some weeks."""
        whole = all(os.access(part, os.F_OK) for part in self._parts)
        if not (whole and stat.S_ISDIR((root := os.lstat(self.root)).st_mode) and root.st_uid == os.geteuid()):
            self._build()

    def job_folder(self, job: Assignment) -> Path:
        return self.root / "jobs" / _name(job)

    def scratch_folder(self, job: Assignment) -> Path:
        return self.root / "scratch" / _name(job)

    def put(self, job: Assignment, account: Account, files: dict[str, bytes]) -> None:
        """Makes files that only the job's user can read."""
        self.mend()
        folder = self.job_folder(job)
        self._folder(folder)
        for name, data in files.items():
            with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
                file.write(data)
                if account.groups is not None:
                    os.fchown(file.fileno(), account.uid, account.gid)

    def make_scratch(self, job: Assignment, account: Account) -> Path:
        self.mend()
        folder = self.scratch_folder(job)
        folder.mkdir(mode=0o700, exist_ok=True)
        if account.groups is not None:
            os.chown(folder, account.uid, account.gid, follow_symlinks=False)
        return folder

    def clear(self, job: Assignment) -> None:
        """A scratch folder with anything in it stays, since that may be the job's only result."""
        remove_tree(self.job_folder(job))
        with contextlib.suppress(OSError):
            os.rmdir(self.scratch_folder(job))
        with contextlib.suppress(OSError):
            os.utime(self.scratch_folder(job))

    def expire(self, retention: float, live: list[Assignment]) -> None:
        """Removes old scratch folders. Blocks."""
        in_use, listed = {_name(job) for job in live}, time.time()
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(self.root / "scratch")):
                # Unlike the time of the last write, the time of the last change cannot be set by the folder's owner.
                if entry.name not in in_use and entry.stat().st_ctime < listed - max(retention, 1.0):
                    remove_tree(Path(entry.path))

    def remove_if_unused(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.root / "scratch")
            remove_tree(self.root)

    def _build(self) -> None:
        for folder in (self.root, self.commands, self.root / "jobs", self.root / "scratch"):
            self._folder(folder)
        for path, text in ((self.commands / "hasched", _command_script()), (self.agent, mpi.AGENT_SCRIPT)):
            if not path.exists() or path.read_bytes() != os.fsencode(text):
                write_file(path, os.fsencode(text))
            path.chmod(0o755)

    def _folder(self, path: Path) -> None:
        path.mkdir(mode=0o700, exist_ok=True)
        if path.is_symlink() or path.stat().st_uid != os.geteuid():
            raise OSError(errno.EPERM, f"{path} belongs to another user; remove it")
        path.chmod(0o755 if path == self.commands else 0o711)


def remove_tree(path: Path) -> None:
    """Removes what it can, and follows no link.

    A job can nest folders beyond any limit on recursion, descriptors or paths, so each is moved to the top in its turn.
    """
    with contextlib.suppress(OSError):
        with _opened(path) as top:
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
                os.rename(entry.name, name := secrets.token_hex(8), src_dir_fd=folder, dst_dir_fd=top)
                moved.append(name)
            else:
                os.unlink(entry.name, dir_fd=folder)
    return moved


@contextlib.contextmanager
def _opened(path: Path | str, within: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=within)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _name(job: Assignment) -> str:
    return f"{job.epoch}.{job.job}.{job.attempt}"


def _command_script() -> str:
    """Runs this installation of hasched, whatever Python the job's environment is set up for."""
    code = f"import sys; sys.path[:] = {sys.path!a}; from hasched.cli.main import main; sys.exit(main())"
    return f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-c", code])} "$@"\n'
