"""The folder that jobs may reach, unlike the node's own: commands, each attempt's files, and scratch folders.

Everything in it but a scratch folder's content is made by the keeper, in folders that only the keeper can write to.
A scratch folder stands in for a working folder that the host lacks. What a job leaves in one may be its only result,
so nothing here ever deletes it.
"""

import contextlib
import errno
import fcntl
import os
import re
import shlex
import stat
import sys
import time
from pathlib import Path

from hasched.model.launch import Assignment
from hasched.node.datadir import write_file
from hasched.worker.keeper.launch import mpi, scratch
from hasched.worker.keeper.launch.trees import remove_tree
from hasched.worker.keeper.process.accounts import Account

SHARED_TEMP = Path("/var/tmp")
EMPTY_FOR = 30.0
"""A younger folder may belong to an attempt that has only just come."""


def choose_root(node: Path, scratch_dir: str, journal: str, switches_user: bool) -> Path:
    # MPI splits the agent's path at blanks and colons, and PATH splits at colons.
    if not scratch_dir and not switches_user and re.fullmatch(r"[\w./+-]+", str(node), re.ASCII):
        return node / "work"
    return Path(scratch_dir or SHARED_TEMP).absolute() / f"hasched-{journal}"


class Workspace:
    """Others may list only its commands and scratch folders. It is repaired before each use."""

    def __init__(self, root: Path) -> None:
        """Raises `OSError`."""
        self.root = root
        self.commands = root / "bin"
        self.agent = self.commands / "hasched-rsh"
        self._parts = [str(part) for part in (self.agent, self.commands / "hasched", root / "jobs", root / "scratch")]
        self._lock = -1
        self.leftovers = scratch.Leftovers()
        self._build()
        remove_tree(root / "jobs")
        self._folder(root / "jobs")

    def repair(self) -> None:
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
        self.repair()
        folder = self.job_folder(job)
        self._folder(folder)
        for name, data in files.items():
            with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
                file.write(data)
                if account.groups is not None:
                    os.fchown(file.fileno(), account.uid, account.gid)

    def make_scratch(self, job: Assignment, account: Account) -> Path:
        """Raises `OSError`."""
        if refusal := self.leftovers.refusals.get(account.uid):
            raise OSError(errno.EDQUOT, refusal)
        self.repair()
        folder = self.scratch_folder(job)
        folder.mkdir(mode=0o700, exist_ok=True)
        if account.groups is not None:
            os.chown(folder, account.uid, account.gid, follow_symlinks=False)
        return folder

    def clear(self, job: Assignment) -> None:
        remove_tree(self.job_folder(job))
        with contextlib.suppress(OSError):
            os.rmdir(self.scratch_folder(job))

    def survey_scratch(self, live: list[Assignment]) -> None:
        """Blocks."""
        in_use = {_name(job) for job in live}
        self._drop_empty_scratch(in_use)
        self.leftovers = scratch.survey(self.root / "scratch", in_use)

    def _drop_empty_scratch(self, in_use: set[str]) -> None:
        """Removes the scratch folders that their owners have emptied, but cannot remove."""
        before = time.time() - EMPTY_FOR
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(self.root / "scratch")):
                with contextlib.suppress(OSError):
                    if entry.name not in in_use and entry.stat().st_ctime < before:
                        os.rmdir(entry.path)

    def dismantle(self) -> None:
        """Removes the workspace, unless it has results."""
        self._drop_empty_scratch(set())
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
        # systemd-tmpfiles, which ages /var/tmp, passes over a folder that is locked.
        earlier, self._lock = self._lock, os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if earlier >= 0:
            os.close(earlier)

    def _folder(self, path: Path) -> None:
        path.mkdir(mode=0o700, exist_ok=True)
        if path.is_symlink() or path.stat().st_uid != os.geteuid():
            raise OSError(errno.EPERM, f"{path} belongs to another user; remove it")
        path.chmod(0o755 if path in (self.commands, self.root / "scratch") else 0o711)


def _name(job: Assignment) -> str:
    return f"{job.epoch}.{job.job}.{job.attempt}"


def _command_script() -> str:
    """Runs this installation of hasched, whatever Python the job's environment is set up for."""
    code = f"import sys; sys.path[:] = {sys.path!a}; from hasched.cli.main import main; sys.exit(main())"
    return f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-c", code])} "$@"\n'
