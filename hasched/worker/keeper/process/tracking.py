"""Which processes belong to which attempt, so that none outlives it.

The keeper is a subreaper: a process whose parent ends becomes the keeper's child, however it has detached itself. An
attempt's processes are therefore some of the keeper's children, its roots, and all that descend from them; when it has
no root, it has no process. An orphan is placed by its cgroup, by having been seen before, by the marker in its
environment, or by its session. One that hides all four is killed once every attempt that could have made it is ending.
"""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from hasched.model.launch import Key
from hasched.worker.keeper.journal.records import JournalState
from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.process.cgroups import Cgroup, Hierarchy
from hasched.worker.keeper.process.cores import Cores, translate
from hasched.worker.keeper.process.keyring import Keyring
from hasched.worker.waiting import Condition

HOOK_MARKER = "hook"
"""In the environment of prologs and the like, whose daemons are left alone."""
MAX_SESSIONS = 4096
SECOND_LOOK_SECONDS = 5.0
"""A process that is in the middle of an exec shows no environment, so a new stray is looked at again for so long."""


@dataclass(eq=False)
class ProcessTree:
    """The processes of one attempt: what each new one is confined to, and what they have used."""

    key: Key
    marker: str
    uid: int
    born: float
    condition: Condition
    cgroup: Cgroup | None = None
    cores: Cores = ()
    """Empty where it is not bound."""
    keyring: Keyring | None = None
    oom_score: int = 0
    roots: set[int] = field(default_factory=set)
    sessions: dict[int, None] = field(default_factory=dict)
    seen: dict[int, float] = field(default_factory=dict)
    """The start time of each member at the last look."""
    reaped_cpu: float = 0.0
    cpu_seconds: float = 0.0
    reaped_read: int = 0
    reaped_written: int = 0
    read: int = 0
    written: int = 0
    """Bytes that came from disks, and went to them."""
    memory: int = 0
    peak_memory: int = 0
    mapped: int = 0
    in_files: int = 0
    """Where memory is polled: the shared memory that it has mapped, and what it has in a tmpfs beyond that."""
    gpus_filtered: bool = False
    """It cannot open the device files of GPUs that are not its own."""
    has_containers: bool = False

    def members(self) -> list[int]:
        """Parents before their children."""
        return with_descendants([*self.roots, *(self.cgroup.members() if self.cgroup else ())])

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL and self.cgroup:
            self.cgroup.kill()
        reached: set[int] = set()
        # KILL and STOP end a process's forking, so a few passes reach every child that was on its way.
        for _ in range(8 if number in (signal.SIGKILL, signal.SIGSTOP) else 1):
            if not (fresh := [pid for pid in self.members() if pid not in reached]):
                break
            reached.update(fresh)
            send(fresh, number)
        if number == signal.SIGKILL:
            # A process that keeps forking and exiting can outrun the passes, but not a signal to its group.
            send((-group for root in self.roots if (group := _own_group(root))), number)

    def look(self) -> list[procfs.Stat]:
        """Takes a sample of CPU time and disk traffic, and returns the members."""
        members = [found for pid in self.members() if (found := procfs.stat(pid))]
        self.seen = {member.pid: member.started for member in members}
        self.count(members)
        return members

    def count(self, members: Sequence[procfs.Stat] = ()) -> None:
        counted = self.cgroup.cpu_seconds() if self.cgroup else 0.0
        self.cpu_seconds = max(self.cpu_seconds, counted, self.reaped_cpu + sum(each.cpu_seconds for each in members))
        if self.cgroup and "io" in self.cgroup.controllers:
            traffic = self.cgroup.disk_bytes()
        else:
            traffic = [(self.reaped_read, self.reaped_written), *(procfs.disk_bytes(each.pid) for each in members)]
        self.read = max(self.read, sum(read for read, _ in traffic))
        self.written = max(self.written, sum(written for _, written in traffic))

    def move(self, cores: Cores, old: Cores) -> None:
        """Binds it to other cores. A child that is born meanwhile is caught by the next `keep_bound`."""
        self.cores = cores
        # Read first, since a new cpuset resets them.
        threads = _affinities(self.members())
        if self.cgroup:
            with contextlib.suppress(OSError):
                self.cgroup.bind(cores)
        _set_affinities({thread: translate(allowed, old, cores) for thread, allowed in threads.items()})

    def keep_bound(self, pids: Iterable[int]) -> None:
        """Brings back the threads that have left its cores, which only a cpuset can prevent."""
        if self.cores and not (self.cgroup and "cpuset" in self.cgroup.controllers):
            cores = set(self.cores)
            strayed = {thread: allowed for thread, allowed in _affinities(pids).items() if allowed - cores}
            _set_affinities({thread: allowed & cores or cores for thread, allowed in strayed.items()})

    def note_memory(self, used: int) -> None:
        self.memory, self.peak_memory = used, max(self.peak_memory, used)


class Tracker:
    def __init__(self, note: Callable[[Key, int], None]) -> None:
        """`note` hears of each new root, so that a later keeper can find it."""
        self._note = note
        self.is_starting: Callable[[procfs.Stat], bool] = lambda _: False
        """Whether an unknown child is one that the spawner is starting, and so no orphan."""
        self._pid = os.getpid()
        self._peak_floor = 0.0
        self._trees: dict[str, ProcessTree] = {}
        self._owners: dict[int, ProcessTree | None] = {}
        self._strays: dict[int, set[ProcessTree]] = {}
        self._new_strays: dict[int, float] = {}

    def add(self, tree: ProcessTree) -> None:
        self._trees[tree.marker] = tree

    def remove(self, tree: ProcessTree) -> None:
        del self._trees[tree.marker]

    def own(self, pid: int, tree: ProcessTree | None) -> None:
        """A child of the keeper. With no tree it is the keeper's own business, and is left alone."""
        self._strays.pop(pid, None)
        if (earlier := self._owners.get(pid)) and earlier is not tree:
            earlier.roots.discard(pid)
            earlier.condition.notify()
        self._owners[pid] = tree
        if tree:
            tree.roots.add(pid)
            tree.sessions[pid] = None
            if len(tree.sessions) > MAX_SESSIONS:
                del tree.sessions[next(iter(tree.sessions))]
            self._note(tree.key, pid)

    def knows(self, pid: int) -> bool:
        return pid in self._owners

    def reaped(self, pid: int, usage: resource.struct_rusage) -> None:
        self._strays.pop(pid, None)
        if tree := self._owners.pop(pid, None):
            tree.roots.discard(pid)
            tree.reaped_cpu += usage.ru_utime + usage.ru_stime
            tree.cpu_seconds = max(tree.cpu_seconds, tree.reaped_cpu)
            tree.reaped_read += usage.ru_inblock * 512
            tree.reaped_written += usage.ru_oublock * 512
            # A child's peak starts at the size of the keeper that it was forked from.
            if usage.ru_maxrss > self._peak_floor:
                self._peak_floor = 1.25 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            if usage.ru_maxrss > self._peak_floor:
                tree.peak_memory = max(tree.peak_memory, usage.ru_maxrss << 10)
            tree.condition.notify()

    def adopt(self) -> None:
        """Places the orphans that have come since the last call. The kernel gives them to the main thread."""
        self._look_again()
        for pid in procfs.children(self._pid, self._pid):
            known = pid in self._owners or pid in self._strays
            if not known and (found := procfs.stat(pid)) and not self.is_starting(found):
                self._place(found)

    def release(self, tree: ProcessTree) -> None:
        """The tree is being killed: it takes along each stray that no other attempt could have made."""
        for pid, suspects in list(self._strays.items()):
            if suspects == {tree}:
                self.own(pid, tree)
            else:
                suspects.discard(tree)

    def _look_again(self) -> None:
        for pid, until in list(self._new_strays.items()):
            if suspects := self._strays.get(pid):
                marker = procfs.marker(pid)
                if tree := next((each for each in suspects if each.marker == marker), None):
                    self.own(pid, tree)
                elif _is_hook(marker, procfs.real_uid(pid)):
                    self.own(pid, None)
            if pid not in self._strays or time.monotonic() > until:
                del self._new_strays[pid]

    def _place(self, process: procfs.Stat) -> None:
        uid, marker = procfs.real_uid(process.pid), procfs.marker(process.pid)
        older = [each for each in self._trees.values() if each.born <= process.started + 2 / procfs.TICKS]
        # A marker is believed only of the job's own user.
        suspects = [each for each in older if each.uid == uid] or older
        place = procfs.cgroup(process.pid).split("/")
        clues: tuple[Iterable[ProcessTree], ...] = (
            (each for each in older if each.cgroup and each.cgroup.path.name in place),
            (each for each in older if each.seen.get(process.pid) == process.started),
            (each for each in suspects if each.marker == marker),
            (each for each in older if process.session in each.sessions),
        )
        if tree := next((each for clue in clues for each in clue), None):
            self.own(process.pid, tree)
        elif _is_hook(marker, uid):
            self.own(process.pid, None)
        elif len(suspects) == 1:
            self.own(process.pid, suspects[0])
        elif suspects:
            self._strays[process.pid] = set(suspects)
            self._new_strays[process.pid] = time.monotonic() + SECOND_LOOK_SECONDS
        else:
            send(with_descendants([process.pid]), signal.SIGKILL)


def _is_hook(marker: str, uid: int | None) -> bool:
    return marker == HOOK_MARKER and uid == os.getuid()


def send(pids: Iterable[int], number: int) -> None:
    """A negative id names a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _affinities(pids: Iterable[int]) -> dict[int, set[int]]:
    found = {}
    for thread in (int(name) for pid in pids for name in procfs.threads(pid)):
        with contextlib.suppress(OSError):
            found[thread] = os.sched_getaffinity(thread)
    return found


def _set_affinities(threads: dict[int, set[int]]) -> None:
    for thread, allowed in threads.items():
        with contextlib.suppress(OSError):
            os.sched_setaffinity(thread, allowed)


def _own_group(pid: int) -> int:
    """Zero for a child that has not yet left the keeper's process group."""
    try:
        group = os.getpgid(pid)
    except OSError:
        return 0
    return 0 if group == os.getpgrp() else group


def with_descendants(pids: list[int]) -> list[int]:
    found = list(dict.fromkeys(pids))
    known = set(found)
    for pid in found:
        fresh = [child for child in procfs.children(pid) if child not in known]
        known.update(fresh)
        found.extend(fresh)
    return found


def kill_leftovers(
    ledger: JournalState, boot: str, token: str, hierarchy: Hierarchy | None, patience: float
) -> list[int]:
    """Kills what an earlier keeper of this folder left running. Blocks, and returns the processes that will not die."""
    recorded = {
        line.pid: line.seen
        for key, accepted in ledger.accepted.items()
        if accepted.boot == boot
        for line in ledger.spawned.get(key, {}).values()
    }
    groups = hierarchy.existing() if hierarchy else []
    deadline = time.monotonic() + patience
    while (found := _leftovers(recorded, token, groups)) and time.monotonic() < deadline:
        # Stopped first, or a child whose parent dies could slip away before it has been listed.
        send(found, signal.SIGSTOP)
        for group in groups:
            group.kill()
        send(with_descendants(found), signal.SIGKILL)
        time.sleep(0.02)
    for group in groups:
        group.remove()
    return found


def _leftovers(recorded: dict[int, float], token: str, groups: list[Cgroup]) -> list[int]:
    processes = {each.pid: each for each in procfs.everything()}
    # An id that has been given out again belongs to a process that started after the recorded one was seen.
    leaders = {pid for pid, seen in recorded.items() if pid not in processes or processes[pid].started <= seen}
    grouped = {pid for group in groups for pid in group.members()}
    return [
        pid
        for pid, each in processes.items()
        if pid != os.getpid()
        and (each.state != "Z" or len(procfs.threads(pid)) > 1)
        and (pid in leaders or each.session in leaders or pid in grouped or procfs.marker(pid).endswith(f".{token}"))
    ]
