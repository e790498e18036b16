"""One attempt's folders and files on this host, from its start to the last line of its error output."""

import errno
import os
import signal
from typing import NamedTuple

from hasched.model.launch import Assignment
from hasched.model.text import to_bytes, to_wire
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.launch.patterns import expand, is_of_whole_array
from hasched.worker.keeper.launch.tmpdirs import TmpDir
from hasched.worker.keeper.launch.trees import DiskRoom
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.become import become_user
from hasched.worker.keeper.process.plan import OutputFile
from hasched.worker.keeper.process.tracking import send
from hasched.worker.keeper.streams import files
from hasched.worker.waiting import Condition

LINE_PATIENCE = 5.0
"""For a file server to take the last line. The attempt's exit waits for no longer."""
NOT_HERE = (errno.ENOENT, errno.ENOTDIR, errno.EACCES)
"""How entering a folder fails on a host that does not share it. Any other error is a fault, such as a stale mount."""


class Place(NamedTuple):
    """A folder that the keeper has made for an attempt to write in."""

    path: str
    device: int
    free_at_start: DiskRoom

    @classmethod
    def at(cls, path: str) -> "Place":
        return cls(path, os.lstat(path).st_dev, DiskRoom.free_on(os.statvfs(path)))


def working_folder(job: Assignment, account: Account) -> str:
    return os.path.join(job.cwd or to_wire(account.home), job.chdir) if job.chdir else job.cwd or to_wire(account.home)


def needs_its_folder(job: Assignment) -> bool:
    """Whoever uses `sbatch` or `bsub` looks for the results where the job was submitted. `srun` brings them along."""
    return bool(job.chdir or (job.cwd and (job.flavor == "lsf" or (job.flavor == "slurm" and not job.interactive))))


class JobFiles:
    """Knows what was made for the attempt, so that it can be removed, and which output files it has opened."""

    def __init__(self, host: KeeperHost, job: Assignment) -> None:
        self._host = host
        self._job = job
        self._tmpdirs: list[TmpDir] = []
        self.places: list[Place] = []
        self._scratch = ""
        self._used_workspace = False
        self._opened: set[bytes] = set()

    def folder(self, account: Account) -> str:
        return self._scratch or working_folder(self._job, account)

    @property
    def may_move(self) -> bool:
        return not needs_its_folder(self._job)

    def may_be_result(self, name: str, account: Account) -> bool:
        """Whether a file of this name in /dev/shm may be an output file, or lies in the folder where the job works."""
        is_output = any(os.path.basename(path) == os.fsencode(name) for path in self._opened)
        return is_output or os.path.normpath(self.folder(account)) == "/dev/shm"

    def move_to_scratch(self, account: Account) -> str:
        self._used_workspace = True
        if not self._scratch:
            self.places.append(Place.at(str(self._host.workspace.make_scratch(self._job, account))))
            self._scratch = to_wire(self.places[-1].path)
        return self._scratch

    def make_tmpdir(self, account: Account, parent: str = "") -> str:
        """Each call makes another."""
        parent = parent or self._host.settings.tmp_dir
        try:
            self._tmpdirs.append(made := self._host.tmpdirs.make(parent, self._job, account))
            self.places.append(Place.at(made.path))
        except OSError as error:
            raise OSError(error.errno, f"no TMPDIR can be made in {parent}: {error.strerror}") from None
        return to_wire(made.path)

    def put(self, account: Account, texts: dict[str, bytes]) -> None:
        self._used_workspace = True
        self._host.workspace.put(self._job, account, texts)

    def output(self, pattern: str, rank: int) -> OutputFile:
        """Of the tasks that share a file, only the first empties it. Rank 0 starts before all others, on any host."""
        job = self._job
        path = expand(pattern, job, rank)
        first = to_bytes(path) not in self._opened and (rank == 0 or path != expand(pattern, job, 0, host_rank=0))
        fresh = first and not job.append and job.attempt == 1 and not is_of_whole_array(pattern, job)
        return OutputFile(to_bytes(path), truncate=fresh)

    def note_opened(self, *targets: int | OutputFile) -> None:
        self._opened.update(target.path for target in targets if isinstance(target, OutputFile))

    async def add_line(self, line: str, account: Account, may_break: bool = True) -> bool:
        """To the job's error file, as its user. False if it has none, or that cannot be written in time.

        Unless it `may_break` a line of the job's, it is also false where the file ends in the middle of one.
        """
        job = self._job
        if not (pattern := job.stderr or job.stdout):
            return False
        file, ended = self.output(pattern, job.first_rank), Condition()
        folder = to_bytes(self.folder(account))

        def write(_: int) -> None:
            become_user(account)
            if job.umask is not None:
                os.umask(job.umask)
            if not os.path.isabs(file.path):
                os.chdir(folder)
            os._exit(0 if files.append_line(file, to_bytes(line), may_break) else 1)

        try:
            child, pipe = self._host.spawner.fork(write, (), None, ended.notify)
        except OSError:
            return False
        os.close(pipe)
        if not await ended.within(LINE_PATIENCE, lambda: child.status is not None):
            send([child.pid], signal.SIGKILL)
        return child.status == 0

    async def clear(self) -> None:
        """For when the attempt's processes are gone."""
        if self._used_workspace:
            self._host.workspace.clear(self._job)
        for folder in self._tmpdirs:
            await self._host.tmpdirs.remove(folder)
