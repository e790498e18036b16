"""What a new process does to itself until it is the command.

It joins its cgroup and keyring, becomes the user, enters the folder, opens the files, sets its limits and execs. So a
user's path is only ever touched with that user's rights, and by a process that nothing else waits for.
"""

import contextlib
import errno
import fcntl
import os
import resource
import termios
from collections.abc import Mapping
from typing import NoReturn

from msgspec import Struct

from hasched.worker.keeper.process import cgroups, keyring, procfs, syscalls
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.plan import OutputFile, Plan, SpawnError, Stage, on_path
from hasched.worker.keeper.process.vfork import Vfork, strings


class Confinement(Struct, array_like=True):
    """What a process takes on from its attempt."""

    cgroup: bytes = b""
    keys: keyring.Keyring | None = None
    oom_score: int | None = None
    """None where the keeper's own will do."""


def become(plan: Plan, confinement: Confinement, own: Mapping[int, int], keeper: int, vfork: Vfork) -> NoReturn:
    """`own` has this process's number for each of the plan's descriptors. Raises `SpawnError`, or as `vfork` does."""
    stage: Stage = "start"
    try:
        os.setsid()
        _confine(plan, confinement)
        # It has no marker yet, by which the next keeper could find it where it hangs.
        syscalls.end_with(keeper)
        if plan.umask is not None:
            os.umask(plan.umask)
        stage = "folder"
        os.chdir(plan.folder)
        for stage, path in plan.needed:
            os.close(os.open(path, os.O_PATH if stage == "mount" else os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
        stage = "stdout"
        os.dup2(own[plan.stdout] if isinstance(plan.stdout, int) else open_output(plan.stdout), 1)
        stage = "stderr"
        if plan.stderr == plan.stdout:
            os.dup2(1, 2)
        else:
            os.dup2(own[plan.stderr] if isinstance(plan.stderr, int) else open_output(plan.stderr), 2)
        stage = "stdin"
        os.dup2(own[plan.stdin] if isinstance(plan.stdin, int) else os.open(plan.stdin, os.O_RDONLY | os.O_NOCTTY), 0)
        if plan.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if plan.note:
            with contextlib.suppress(OSError):
                os.write(2, plan.note)
        if plan.first_output:
            with contextlib.suppress(OSError):
                os.write(1, plan.first_output)
        stage = "command"
        # Out of the way first, since any of them may be where another belongs.
        moved = [fcntl.fcntl(own[each], fcntl.F_DUPFD_CLOEXEC, 3 + len(plan.inherit)) for each in plan.inherit]
        for place, descriptor in enumerate(moved, 3):
            os.dup2(descriptor, place)
        if plan.tmpdir:
            with contextlib.suppress(OSError):
                os.makedirs(plan.tmpdir, 0o700, exist_ok=True)
            if os.path.isdir(plan.tmpdir) and os.access(plan.tmpdir, os.W_OK | os.X_OK):
                plan.env[b"TMPDIR"] = plan.tmpdir
        if plan.pid_variable:
            plan.env[plan.pid_variable] = b"%d" % os.getpid()
        _exec(plan, vfork)
    except SpawnError:
        raise
    except Exception as error:
        raise SpawnError(stage, getattr(error, "errno", None)) from None


def _confine(plan: Plan, confinement: Confinement) -> None:
    if confinement.cgroup:
        cgroups.enter(os.fsdecode(confinement.cgroup))
    if plan.cores:
        # The attempt may have been moved to other cores meanwhile, and the process then follows it there.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, plan.cores)
    if confinement.oom_score is not None:
        procfs.set_oom_score("self", confinement.oom_score)
    if confinement.keys:
        confinement.keys.join()
    become_user(plan.account)
    if confinement.keys:
        keyring.link_user_keys()


def become_user(account: Account) -> None:
    """The user may signal the process from here on, but cannot trace it or read its memory until it execs."""
    if account.groups is not None:
        os.setgroups(account.groups)
        os.setresgid(account.gid, account.gid, account.gid)
        # A new effective id resets the flag to `fs.suid_dumpable`. Root's saved id keeps tracers out until it is off.
        os.setresuid(account.uid, account.uid, -1)
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
        os.setresuid(account.uid, account.uid, account.uid)


def open_output(target: OutputFile, flags: int = 0) -> int:
    """Makes the file's missing folders."""
    # Always appending, since tasks may share the file.
    flags |= os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | (os.O_TRUNC if target.truncate else 0)
    try:
        return os.open(target.path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(target.path), exist_ok=True)
        return os.open(target.path, flags, 0o666)


def _exec(plan: Plan, vfork: Vfork) -> NoReturn:
    programs = plan.programs or on_path(plan.argv[0], plan.env)
    argv, env = strings(plan.argv), strings(list(map(b"=".join, plan.env.items())))
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, 0)
    # Last of all, since the keeper's image may not fit within them.
    for kind, limits in plan.limits.items():
        resource.setrlimit(kind, limits)
    failure: Exception = OSError(errno.ENOENT, "")
    for program in programs:
        # A folder on PATH that the user may not search says nothing about the command.
        if b"/" not in plan.argv[0] and not os.access(program, os.F_OK):
            continue
        try:
            vfork.execve(program, argv, env)
        except OSError as error:
            if error.errno == errno.ENOEXEC and _is_text(program):
                vfork.execve(b"/bin/sh", strings([b"sh", program, *plan.argv[1:]]), env)
            if error.errno not in (errno.ENOENT, errno.ENOTDIR) and (b"/" in plan.argv[0] or os.path.isfile(program)):
                failure = error
            elif os.path.isfile(program):
                failure = SpawnError("interpreter", error.errno)
    raise failure


def _is_text(path: bytes) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(256)
