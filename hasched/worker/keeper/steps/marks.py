"""Which task a process comes from, once its parent is gone.

Each task starts with a limit on file locks that no other has, and far above any real number. Linux does not enforce
that limit, and every descendant inherits it, even one that leaves its session and clears its environment.
"""

import itertools
import re
import resource

from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.process.tracking import ProcessTree

RLIMIT_LOCKS = 10

_LINE = re.compile(rb"^Max file locks +([0-9]+)", re.MULTILINE)


class TaskMarks:
    """Of one attempt. A task is known by its session as well, in case the host allows no such limit."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._unused = itertools.count(1 << 40)
        self._roots: dict[int, tuple[int, int]] = {}
        """The mark and the session of each root, as first seen."""

    def new(self, limits: dict[int, tuple[int, int]]) -> int:
        """Adds it to a task's limits."""
        mark = next(self._unused)
        if resource.getrlimit(RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY:
            limits[RLIMIT_LOCKS] = mark, mark
        return mark

    def orphans(self, tasks: dict[int, int]) -> dict[int, int]:
        """`tasks` has each task's process id by its mark. Gives the other roots that come from one of them."""
        by_session = {pid: mark for mark, pid in tasks.items()}
        self._roots = {pid: self._roots.get(pid) or _read(pid) for pid in self._tree.roots}
        marks = {
            pid: mark if mark in tasks else by_session.get(session) for pid, (mark, session) in self._roots.items()
        }
        return {pid: mark for pid, mark in marks.items() if mark and tasks[mark] != pid}


def _read(pid: int) -> tuple[int, int]:
    line, stat = _LINE.search(procfs.read(f"/proc/{pid}/limits")), procfs.stat(pid)
    return int(line[1]) if line else 0, stat.session if stat else 0
