"""Starting and reaping processes, without ever touching a user's path on the keeper's loop.

In general the keeper forks, and the child joins its cgroup and keyring, becomes the user, enters the folder, opens the
files, sets its limits and execs, reporting a failure through a pipe that the exec closes. A process that needs only a
folder, cores and a keyring is started by vfork from a thread instead, at a third of the cost. Either way a hung file
server holds up only the job that uses it.
"""

import asyncio
import contextlib
import errno
import fcntl
import gc
import os
import resource
import signal
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, NoReturn, cast

from hasched.worker.keeper.process import keyring, procfs
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.tracking import ProcessTree, Tracker, send
from hasched.worker.waiting import Threads

MAX_THREADS = 32
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Earlier releases hold the interpreter's lock until a vfork's child has exec'd.
_VFORK_RELEASES_LOCK = sys.version_info >= (3, 11, 5)

Stage = Literal["start", "folder", "stdin", "stdout", "stderr", "command", "interpreter"]
SHORTAGES = {
    errno.EMFILE: "descriptors",
    errno.ENFILE: "descriptors",
    errno.EAGAIN: "processes",
    errno.ENOMEM: "memory",
    errno.ENOSPC: "space",
    errno.EDQUOT: "space",
}
"""What the host is out of, for each error that passes by itself."""


class SpawnError(Exception):
    """The command never started."""

    def __init__(self, stage: Stage, number: int | None) -> None:
        self.stage = stage
        self.errno = number or errno.EINVAL
        super().__init__(os.strerror(self.errno))

    @property
    def host_at_fault(self) -> bool:
        """What goes wrong once the child is the user may be that user's own limit, and must not drain a host."""
        return self.stage == "start" or self.errno == errno.ENFILE


@dataclass(slots=True)
class OutputFile:
    path: bytes
    truncate: bool


@dataclass(slots=True)
class Plan:
    argv: list[bytes]
    env: dict[bytes, bytes]
    folder: bytes
    stdin: int | bytes
    stdout: int | OutputFile
    stderr: int | OutputFile
    account: Account
    programs: list[bytes] = field(default_factory=list)
    """Tried in turn, in place of a search of PATH for the first word."""
    umask: int | None = None
    cores: tuple[int, ...] = ()
    limits: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The resource limits that differ from the keeper's."""
    terminal: bool = False
    """Standard input is a terminal, and becomes the controlling one."""
    note: bytes = b""
    """Written to standard error first."""


@dataclass(slots=True)
class Child:
    pid: int
    ended: Callable[[], None]
    status: int | None = None

    @property
    def signal(self) -> int | None:
        return os.WTERMSIG(self.status) if self.status is not None and os.WIFSIGNALED(self.status) else None

    @property
    def exit_code(self) -> int | None:
        if self.status is None:
            return None
        return 128 + self.signal if self.signal else os.WEXITSTATUS(self.status)


@dataclass(eq=False, slots=True)
class _Vfork:
    tree: ProcessTree
    since: float
    thread: int = 0


class Spawner:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._threads = Threads(MAX_THREADS)
        self._oom_score = procfs.oom_score()
        self._children: dict[int, Child] = {}
        self._vforks: set[_Vfork] = set()
        self._early: dict[int, tuple[float, int, resource.struct_rusage]] = {}
        """Children that were reaped while a thread had yet to say which one it started."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)

    async def spawn(self, plan: Plan, tree: ProcessTree | None, ended: Callable[[], None]) -> Child:
        """Returns once the command runs. Raises `SpawnError`."""
        if tree and self._oom_score >= 0 and _is_plain(plan, tree) and (child := await self._vfork(plan, tree, ended)):
            return child
        score = self._score_for(tree)
        try:
            child, report = self.fork(lambda pipe: _become(plan, tree, score, pipe), _descriptors(plan), tree, ended)
        except OSError as error:
            raise SpawnError("start", error.errno) from None
        if failure := await read_to_end(report):
            stage, number = failure.decode().split()
            raise SpawnError(cast(Stage, stage), int(number))
        return child

    def fork(
        self, work: Callable[[int], None], keep: Iterable[int], tree: ProcessTree | None, ended: Callable[[], None]
    ) -> tuple[Child, int]:
        """Runs `work` in a child that has only the descriptors in `keep` and a pipe, whose other end is returned."""
        ours, theirs = os.pipe()
        # Until the child has dropped the keeper's handlers, a signal to it would be passed on to the keeper's loop.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        try:
            if (pid := os.fork()) == 0:
                _run_child(work, theirs, keep)
        except OSError:
            os.close(ours)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(theirs)
        return self._register(pid, tree, ended), ours

    def interrupt(self, tree: ProcessTree) -> None:
        """Kills the tree's children that hang between vfork and exec, whose ids no thread has told."""
        for vfork in self._vforks:
            if vfork.tree is tree and vfork.thread and time.monotonic() - vfork.since > 1.0:
                hung = procfs.children(os.getpid(), vfork.thread)
                send((pid for pid in hung[-1:] if not self._tracker.knows(pid)), signal.SIGKILL)

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.wait4(-1, os.WNOHANG))[0]:
                self._reaped(*found)

    def _reaped(self, pid: int, status: int, usage: resource.struct_rusage) -> None:
        self._tracker.reaped(pid, usage)
        if child := self._children.pop(pid, None):
            child.status = status
            child.ended()
        elif self._vforks:
            self._early[pid] = time.monotonic(), status, usage

    def _score_for(self, tree: ProcessTree | None) -> int | None:
        """None where the keeper's own OOM score will do. No child keeps the keeper's protection."""
        score = tree.oom_score if tree else 0
        return score if score > self._oom_score else None

    def _register(self, pid: int, tree: ProcessTree | None, ended: Callable[[], None]) -> Child:
        child = self._children[pid] = Child(pid, ended)
        self._tracker.own(pid, tree)
        return child

    async def _vfork(self, plan: Plan, tree: ProcessTree, ended: Callable[[], None]) -> Child | None:
        """None where nothing was started: a fork will find out why, or do better."""
        vfork = _Vfork(tree, time.monotonic())
        self._vforks.add(vfork)
        try:
            pid = await self._threads.run(lambda: _popen(plan, vfork, self._score_for(tree)))
            child = self._register(pid, tree, ended)
            if (early := self._early.pop(pid, None)) and early[0] >= vfork.since:
                self._reaped(pid, early[1], early[2])
            return child
        except OSError:
            return None
        finally:
            self._vforks.discard(vfork)
            if not self._vforks:
                self._early.clear()


_HANDLED = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _is_plain(plan: Plan, tree: ProcessTree) -> bool:
    special = plan.limits or plan.terminal or plan.note or plan.programs or tree.cgroup
    return _VFORK_RELEASES_LOCK and not special and plan.account.groups is None and len(_descriptors(plan)) == 3


def _descriptors(plan: Plan) -> list[int]:
    return [each for each in (plan.stdin, plan.stdout, plan.stderr) if isinstance(each, int)]


def _popen(plan: Plan, vfork: _Vfork, oom_score: int | None) -> int:
    """The child inherits this thread's keyring, affinity and signal mask, which are not the keeper's."""
    vfork.thread = threading.get_native_id()
    stdin, stdout, stderr = _descriptors(plan)
    if vfork.tree.keyring:
        vfork.tree.keyring.join()
        keyring.link_user_keys()
    allowed = os.sched_getaffinity(0)
    mask = signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        _bind(plan.cores)
        process = subprocess.Popen(
            plan.argv,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd=plan.folder,
            env=plan.env,
            start_new_session=True,
            umask=-1 if plan.umask is None else plan.umask,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _bind(plan.cores and allowed)
    if oom_score is not None:
        procfs.set_oom_score(process.pid, oom_score)
    # The keeper reaps it, so the object must never wait for it.
    process.returncode = 0
    return process.pid


def _bind(cores: Collection[int]) -> None:
    # The attempt may have been moved to other cores meanwhile, and the process then follows it there.
    with contextlib.suppress(OSError):
        if cores:
            os.sched_setaffinity(0, cores)


async def read_to_end(descriptor: int) -> bytes:
    """Closes the descriptor."""
    loop = asyncio.get_running_loop()
    chunks: list[bytes] = []
    done = loop.create_future()

    def readable() -> None:
        chunks.append(os.read(descriptor, 1 << 16))
        if not chunks[-1] and not done.done():
            done.set_result(None)

    loop.add_reader(descriptor, readable)
    try:
        await done
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)
    return b"".join(chunks)


def become_user(account: Account) -> None:
    if account.groups is not None:
        os.setgroups(account.groups)
        os.setresgid(account.gid, account.gid, account.gid)
        os.setresuid(account.uid, account.uid, account.uid)


def _run_child(work: Callable[[int], None], pipe: int, keep: Iterable[int]) -> NoReturn:
    try:
        gc.disable()
        # First of all: a child that hangs must not hold other jobs' pipes or the keeper's socket open.
        low = 3
        for descriptor in sorted({pipe, *keep}):
            os.closerange(low, descriptor)
            low = max(low, descriptor + 1)
        os.closerange(low, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        # A user's path can name a descriptor, as /dev/stderr does, and this one is the keeper's log.
        os.dup2(1, 2)
        os.setsid()
        for number in (*_HANDLED, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        work(pipe)
    finally:
        os._exit(127)


def _become(plan: Plan, tree: ProcessTree | None, oom_score: int | None, report: int) -> None:
    stage: Stage = "start"
    try:
        if tree and tree.cgroup:
            tree.cgroup.enter()
        _bind(plan.cores)
        if oom_score is not None:
            procfs.set_oom_score("self", oom_score)
        if tree and tree.keyring:
            tree.keyring.join()
        become_user(plan.account)
        if tree and tree.keyring:
            keyring.link_user_keys()
        if plan.umask is not None:
            os.umask(plan.umask)
        stage = "folder"
        os.chdir(plan.folder)
        stage = "stdout"
        os.dup2(open_output(plan.stdout), 1)
        stage = "stderr"
        os.dup2(1 if plan.stderr == plan.stdout else open_output(plan.stderr), 2)
        stage = "stdin"
        os.dup2(plan.stdin if isinstance(plan.stdin, int) else os.open(plan.stdin, os.O_RDONLY | os.O_NOCTTY), 0)
        if plan.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if plan.note:
            with contextlib.suppress(OSError):
                os.write(2, plan.note)
        stage = "command"
        # Last of all, since the keeper's image may not fit within them.
        for kind, limits in plan.limits.items():
            resource.setrlimit(kind, limits)
        _exec(plan)
    except Exception as error:
        stage = error.stage if isinstance(error, SpawnError) else stage
        os.write(report, f"{stage} {getattr(error, 'errno', None) or errno.EINVAL}".encode())


def open_output(target: int | OutputFile, flags: int = 0) -> int:
    """Makes the file's missing folders."""
    if isinstance(target, int):
        return target
    # Always appending, since tasks may share the file.
    flags |= os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | (os.O_TRUNC if target.truncate else 0)
    try:
        return os.open(target.path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(target.path), exist_ok=True)
        return os.open(target.path, flags, 0o666)


def on_path(name: bytes, env: dict[bytes, bytes]) -> list[bytes]:
    if b"/" in name:
        return [name]
    return [os.path.join(folder, name) for folder in env.get(b"PATH", DEFAULT_PATH.encode()).split(b":")]


def _exec(plan: Plan) -> NoReturn:
    failure: Exception = OSError(errno.ENOENT, "")
    for program in plan.programs or on_path(plan.argv[0], plan.env):
        try:
            os.execve(program, plan.argv, plan.env)
        except OSError as error:
            if error.errno == errno.ENOEXEC and _is_text(program):
                os.execve("/bin/sh", [b"sh", program, *plan.argv[1:]], plan.env)
            # A folder on PATH that the user may not search says nothing about the command.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR) and (b"/" in plan.argv[0] or os.path.isfile(program)):
                failure = error
            elif os.path.isfile(program):
                failure = SpawnError("interpreter", error.errno)
    raise failure


def _is_text(path: bytes) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(256)
