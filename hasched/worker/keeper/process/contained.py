"""Signals for a process that runs in a container, among those of its runtime.

A signal is meant for the user's processes. A runtime that got it too would pass it on, so that it came twice, or would
end and take the image away. So its processes get only the signals that nobody can catch, or the one that stops a job
whose command is not running. The lasting ones are known by their names: a user's process that takes such a name misses
only its own signals. Whatever they start outside the container is the runtime's too, such as the engine.
"""

import asyncio
import contextlib
import os
import signal
from collections import defaultdict
from collections.abc import Callable

from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.process.tracking import ProcessTree, send

LOOK_EVERY = 0.1
_PARENTS = {b"starter", b"starter-suid", b"podman-init"}
"""They end the container when its command ends."""
_FILE_SYSTEMS = {b"squashfuse", b"squashfuse_ll", b"fuse-overlayfs", b"fuse2fs", b"gocryptfs"}
_OF_A_RUNTIME = {*_PARENTS, *_FILE_SYSTEMS, b"apptainer", b"podman", b"conmon", b"catatonit"}
FOR_ALL = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)


def receivers(pids: list[int], number: int) -> list[int]:
    return pids if number in FOR_ALL else _of_the_user(pids) or pids


class Signals:
    """Holds a signal back while only the runtime is there: Podman would end with 0, whatever the command did."""

    def __init__(self, members: Callable[[], list[int]]) -> None:
        """`members` gives the runtime first, and nothing once it has ended."""
        self._members = members
        self._waiting: set[tuple[int, bool]] = set()

    def send(self, number: int, command_only: bool = False) -> None:
        if (number, command_only) not in self._waiting:
            self._deliver(number, command_only)

    def _deliver(self, number: int, command_only: bool) -> None:
        self._waiting.discard((number, command_only))
        pids = self._members()
        users = _of_the_user(pids)
        if number in FOR_ALL:
            send((users or pids)[:1] if command_only else pids, number)
        elif users:
            send(users[:1] if command_only else users, number)
        elif pids:
            self._waiting.add((number, command_only))
            asyncio.get_running_loop().call_later(LOOK_EVERY, self._deliver, number, command_only)


def hold_open(tree: ProcessTree) -> list[int]:
    """Keeps the containers in being once their commands end, as a script does at once on TERM.

    What the script started needs the grace to save its work. Returns the processes that are stopped for that.
    """
    parents = [pid for pid in tree.members() if _name(pid) in _PARENTS]
    send(parents, signal.SIGSTOP)
    return parents


async def close_when_empty(tree: ProcessTree, adopt: Callable[[], None]) -> None:
    """Undoes `hold_open`."""
    outside = _mounts(os.getpid())
    while True:
        adopt()
        members = tree.members()
        if all(_mounts(pid) in ("", outside) for pid in _of_the_user(members)):
            break
        await asyncio.sleep(LOOK_EVERY)
    send((pid for pid in members if _name(pid) in _PARENTS), signal.SIGCONT)


def _of_the_user(pids: list[int]) -> list[int]:
    """Those in a container, and those that no runtime has started. Parents come before their children."""
    parents = {pid: found.parent for pid in pids if (found := procfs.stat(pid))}
    children = defaultdict(list)
    for pid, parent in parents.items():
        children[parent].append(pid)
    walk = [(pid, False, False) for pid, parent in parents.items() if parent not in parents]
    users = []
    for pid, under_runtime, inside in walk:
        name = _name(pid)
        if name not in _OF_A_RUNTIME and (inside or not under_runtime):
            users.append(pid)
        walk += [(child, under_runtime or name in _OF_A_RUNTIME, inside or name in _PARENTS) for child in children[pid]]
    return users


def _name(pid: int) -> bytes:
    name = procfs.read(f"/proc/{pid}/comm").strip()
    # A user's program may well be called so.
    return b"" if name == b"starter" and not procfs.read(f"/proc/{pid}/cmdline").startswith(b"Apptainer") else name


def _mounts(pid: int) -> str:
    """Its mount namespace. Empty once it has ended."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/mnt")
    return ""
