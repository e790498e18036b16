"""The built-in pickers: `fcfs`, `priority` and `fairshare`.

Each keeps its jobs in a `Line`, which a round walks from the start. A line is sorted only as far as rounds have read
it, so a change costs a heap operation, and reading the same front again costs next to nothing.

A job's `preference` orders its user's own line. Between users only the jobs at the heads of their lines are compared,
by priority and id, so no preference takes a job past one that another user submitted earlier.
"""

import bisect
import heapq
from abc import abstractmethod

from hasched.core.interfaces import Picker, Usage
from hasched.model.config import Config, Project, User
from hasched.model.events import SlimJob
from hasched.model.projects import NamedProjects, lineage

Rank = tuple[float, ...]
_Entry = tuple[Rank, int, int, SlimJob]


class Line:
    """Jobs in order of rank, then id. A removed job's entry is dropped when it is next met."""

    def __init__(self) -> None:
        self._live: dict[int, _Entry] = {}
        self._heap: list[_Entry] = []
        self._front: list[_Entry] = []
        self._cursor = 0
        self._serial = 0

    def __len__(self) -> int:
        return len(self._live)

    def add(self, rank: Rank, job: SlimJob) -> None:
        self._serial += 1
        entry = self._live[job.id] = (rank, job.id, self._serial, job)
        heapq.heappush(self._heap, entry)

    def remove(self, job: SlimJob) -> None:
        entry = self._live.pop(job.id)
        if self._cursor and self._front[self._cursor - 1] is entry:
            self._cursor -= 1
            del self._front[self._cursor]
        elif len(self._heap) + len(self._front) > 2 * len(self._live) + 64:
            self._sweep()

    def _sweep(self) -> None:
        def alive(entries: list[_Entry]) -> list[_Entry]:
            return [entry for entry in entries if self._live.get(entry[1]) is entry]

        read = alive(self._front[: self._cursor])
        self._front, self._cursor = read + alive(self._front[self._cursor :]), len(read)
        self._heap = alive(self._heap)
        heapq.heapify(self._heap)

    def rewind(self) -> None:
        self._cursor = 0

    def peek(self) -> _Entry | None:
        """The next entry to be read."""
        front, heap, live, cursor = self._front, self._heap, self._live, self._cursor
        while cursor < len(front) and live.get(front[cursor][1]) is not front[cursor]:
            del front[cursor]
        while heap and live.get(heap[0][1]) is not heap[0]:
            heapq.heappop(heap)
        if cursor < len(front) and not (heap and heap[0] < front[cursor]):
            return front[cursor]
        return heap[0] if heap else None

    def next(self) -> SlimJob | None:
        entry = self.peek()
        if entry is None:
            return None
        if self._heap and entry is self._heap[0]:
            heapq.heappop(self._heap)
            # A job added during a round can belong before some that the round has read.
            cursor = self._cursor
            late = cursor and entry < self._front[cursor - 1]
            self._front.insert(bisect.bisect(self._front, entry, 0, cursor) if late else cursor, entry)
        self._cursor += 1
        return entry[3]


class KeyedPicker(Picker):
    """A picker for any order that follows from a job alone: implement `key`."""

    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        self._line = Line()

    @abstractmethod
    def key(self, job: SlimJob) -> Rank:
        """Lower goes first, and the lower id among equals."""

    def on_job_added(self, job: SlimJob) -> None:
        self._line.add(self.key(job), job)

    def on_job_removed(self, job: SlimJob) -> None:
        self._line.remove(job)

    def begin_round(self, now: float) -> None:
        self._line.rewind()

    def next_job(self) -> SlimJob | None:
        return self._line.next()

    def rank(self, job: SlimJob, now: float) -> Rank:
        return self.key(job)


class Fcfs(KeyedPicker):
    """In order of submission."""

    def key(self, job: SlimJob) -> Rank:
        return ()


class _Turns:
    """Names in order of a key that changes. A name without a key has no turn."""

    def __init__(self) -> None:
        self._keys: dict[str, Rank] = {}
        self._heap: list[tuple[Rank, str]] = []

    def set(self, name: str, key: Rank | None) -> None:
        if key is None:
            self._keys.pop(name, None)
        elif self._keys.get(name) != key:
            self._keys[name] = key
            heapq.heappush(self._heap, (key, name))
            if len(self._heap) > 2 * len(self._keys) + 64:
                self._heap = sorted((each, other) for other, each in self._keys.items())

    def first(self) -> tuple[Rank, str] | None:
        while self._heap and self._keys.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None


class _Preferences:
    """Those of the jobs that a picker holds, for telling places."""

    def __init__(self) -> None:
        self._sorted: dict[tuple[str, int], list[int]] = {}

    def add(self, job: SlimJob) -> None:
        if job.preference:
            bisect.insort(self._sorted.setdefault((job.user, job.priority), []), job.preference)

    def remove(self, job: SlimJob) -> None:
        if job.preference:
            own = self._sorted[job.user, job.priority]
            del own[bisect.bisect(own, job.preference) - 1]
            if not own:
                del self._sorted[job.user, job.priority]

    def above(self, job: SlimJob) -> int:
        own = self._sorted.get((job.user, job.priority), ())
        return len(own) - bisect.bisect(own, job.preference)


class Priority(Picker):
    """The highest job priority first."""

    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        self._lines: dict[str, Line] = {}
        self._preferences = _Preferences()
        self._turns = _Turns()
        self._moved: set[str] = set()
        """The users whose turn is out of date."""
        self._read: set[str] = set()
        """Those whose line must be rewound. A round that reaches few users costs nothing for the rest."""

    def on_job_added(self, job: SlimJob) -> None:
        if job.user not in self._lines:
            self._lines[job.user] = Line()
        self._lines[job.user].add((-job.priority, -job.preference), job)
        self._preferences.add(job)
        self._moved.add(job.user)

    def on_job_removed(self, job: SlimJob) -> None:
        self._lines[job.user].remove(job)
        self._preferences.remove(job)
        if not self._lines[job.user]:
            del self._lines[job.user]
        self._moved.add(job.user)

    def begin_round(self, now: float) -> None:
        for user in self._read & self._lines.keys():
            self._lines[user].rewind()
        self._moved |= self._read
        self._read = set()

    def next_job(self) -> SlimJob | None:
        for user in self._moved:
            entry = self._lines[user].peek() if user in self._lines else None
            self._turns.set(user, entry and (entry[0][0], entry[1]))
        self._moved = set()
        if (first := self._turns.first()) is None:
            return None
        self._moved.add(first[1])
        self._read.add(first[1])
        return self._lines[first[1]].next()

    def rank(self, job: SlimJob, now: float) -> Rank:
        return -job.priority, self._preferences.above(job)


class Fairshare(Picker):
    """The project with the least usage for its shares, then the same among its users, then job priority.

    A project below another takes its turn among that one's users, under its name with `_BELOW` in front.
    """

    uses_usage = True

    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        self._lines: dict[tuple[str, str], Line] = {}
        self._preferences = _Preferences()
        self._now: float | None = None
        """Set during a round, like everything below."""
        self._projects = _Turns()
        self._users: dict[str, _Turns] = {}
        self._project_usage: dict[str, float] = {}
        self._user_usage: dict[tuple[str, str], float] = {}
        self._moved: set[tuple[str, str]] = set()

    def on_config(self, config: Config) -> None:
        super().on_config(config)
        self._named = NamedProjects(config)
        self._lineages = {name: lineage(name, config) for name, each in config.projects.items() if each.parent}
        self._depth = max(map(len, self._lineages.values()), default=1)

    def on_job_added(self, job: SlimJob) -> None:
        account = self._named.of(job), job.user
        if account not in self._lines:
            self._lines[account] = Line()
        self._lines[account].add((-job.priority, -job.preference), job)
        self._preferences.add(job)
        if self._now is not None:
            self._moved.add(account)

    def on_job_removed(self, job: SlimJob) -> None:
        account = self._named.of(job), job.user
        self._lines[account].remove(job)
        self._preferences.remove(job)
        if not self._lines[account]:
            del self._lines[account]
        if self._now is not None:
            self._moved.add(account)

    def begin_round(self, now: float) -> None:
        self._now = now
        self._moved = set(self._lines)
        for line in self._lines.values():
            line.rewind()

    def end_round(self) -> None:
        self._now = None
        self._projects, self._users, self._project_usage, self._user_usage = _Turns(), {}, {}, {}

    def on_dispatch(self, job: SlimJob) -> None:
        account = self._named.of(job), job.user
        if self._now is not None and account in self._user_usage:
            usage = self.usage.of_user(*account, self._now)
            for name in self._lineages[account[0]] if account[0] in self._lineages else account[:1]:
                self._project_usage[name] += usage - self._user_usage[account]
            self._user_usage[account] = usage

    def next_job(self) -> SlimJob | None:
        for account in self._moved:
            self._take_turn(account, self._now or 0.0)
        self._moved = set()
        if (first := self._projects.first()) is None:
            return None
        project = first[1]
        while (first := self._users[project].first()) and first[1][:1] == _BELOW:
            project = first[1][1:]
        if first is None:
            return None
        self._moved.add((project, first[1]))
        return self._lines[project, first[1]].next()

    def _take_turn(self, account: tuple[str, str], now: float) -> None:
        project, member = account
        if account not in self._user_usage:
            self._user_usage[account] = self.usage.of_user(project, member, now)
        entry = self._lines[account].peek() if account in self._lines else None
        of_user = self._user_usage[account] / self.config.users.get(member, _USER).shares
        key: Rank | None = entry and (of_user, entry[0][0], entry[1])
        for name in self._lineages[project] if project in self._lineages else account[:1]:
            if name not in self._users:
                self._users[name], self._project_usage[name] = _Turns(), self.usage.of_project(name, now)
            self._users[name].set(member, key)
            first = self._users[name].first()
            score = self._project_usage[name] / self.config.projects.get(name, _PROJECT).shares
            member, key = _BELOW + name, first and (score, *first[0][-2:])
        self._projects.set(name, first and (score, *first[0]))

    def rank(self, job: SlimJob, now: float) -> Rank:
        project, projects = self._named.of(job), self.config.projects
        path = reversed(lineage(project, self.config))
        scores = [self.usage.of_project(name, now) / projects.get(name, _PROJECT).shares for name in path]
        of_user = self.usage.of_user(project, job.user, now) / self.config.users.get(job.user, _USER).shares
        scores += [of_user] * (self._depth + 1 - len(scores))
        return (*scores, -job.priority, self._preferences.above(job))


_PROJECT, _USER = Project(), User()
_BELOW = "/"
"""No user's name has one."""
