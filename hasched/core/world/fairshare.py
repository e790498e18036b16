"""Fair-share usage: the replicated, decaying usage of ended attempts, plus what running jobs have used so far."""

import math

from hasched.model.cluster import FairUsage
from hasched.model.config import Config, Scheduler
from hasched.model.events import SlimJob
from hasched.model.jobs import Allocation
from hasched.model.lists import UnixGroups
from hasched.model.projects import NamedProjects, lineage

HEAD_START = 60
"""Seconds that a job counts for as it starts, so that users take turns within one round."""
_RATE_UNIT = 1000


class _ProjectUsage:
    """The users' usage at one moment, and its sum. The sum is kept exactly, so the order of changes is immaterial."""

    def __init__(self, now: float, moved: set[str]) -> None:
        self.now, self.moved, self.total = now, moved, 0.0
        self._users: dict[str, float] = {}
        self._parts: list[float] = []
        """They add up to the sum with no rounding."""

    def update(self, users: dict[str, float]) -> None:
        terms = [*self._parts, *users.values(), *(-self._users[user] for user in users if user in self._users)]
        self._users |= users
        self.total, self._parts, self.moved = math.fsum(terms), [], set()
        while (rest := math.fsum(terms)) and math.isfinite(rest):
            self._parts.append(rest)
            terms.append(-rest)


class FairLedger:
    def __init__(self) -> None:
        self.settings = Scheduler()
        self._named = NamedProjects(Config())
        self.ended: dict[str, dict[str, FairUsage]] = {}
        self._running: dict[str, dict[str, tuple[int, int]]] = {}
        """The sum of rates, and of each rate times its start. Whole numbers, so the order of charges is immaterial."""
        self._projects: dict[str, _ProjectUsage] = {}
        """As last asked for. A project's sum is asked for each of its users' jobs, and would cost a look at all."""
        self._below: dict[str, list[str]] = {}
        self._subtrees: dict[str, tuple[float, float]] = {}
        """For a project with others below it: a time, and the usage then of them all."""

    def reset(self, config: Config) -> None:
        self.settings, self._named, self._running, self._projects = config.scheduler, NamedProjects(config), {}, {}
        self._below, self._subtrees = {}, {}
        for name, project in config.projects.items():
            if project.parent:
                self._below.setdefault(project.parent, []).append(name)

    def unix_groups(self, user: str) -> UnixGroups:
        row = self.ended.get("", {}).get(user)
        return row.unix_groups if row else None

    def record(self, usage: FairUsage) -> None:
        self.ended.setdefault(usage.project, {})[usage.user] = usage
        self._moved(usage.project, usage.user)

    def charge(self, job: SlimJob, allocation: Allocation, started: float, sign: int) -> None:
        weights, weighted = self.settings.weights, 0.0
        for share in allocation.shares:
            gpus = sum(100 if use.exclusive else use.percent for use in share.gpus) / 100
            weighted += share.cpus * weights.get("cpus", 0) + gpus * weights.get("gpus", 0)
            weighted += (share.mem_mb + share.assured_mb) / 1024 * weights.get("mem", 0)
        rate = sign * round(weighted * _RATE_UNIT)
        users = self._running.setdefault(project := self._named.of(job), {})
        rates, moments = users.pop(job.user, (0, 0))
        if rates + rate:
            users[job.user] = rates + rate, moments + rate * int(started)
        self._moved(project, job.user)

    def _moved(self, project: str, user: str) -> None:
        if known := self._projects.get(project):
            known.moved.add(user)
        for name in lineage(project, self._named.config) if self._subtrees else ():
            self._subtrees.pop(name, None)

    def of_user(self, project: str, user: str, now: float) -> float:
        rates, moments = self._running.get(project, {}).get(user, (0, 0))
        usage = (max(rates * int(now) - moments, 0) + rates * HEAD_START) / _RATE_UNIT
        if (ended := self.ended.get(project, {}).get(user)) is None:
            return usage
        half_life = self.settings.half_life
        return usage + ended.value * (math.exp2(-max(now - ended.time, 0) / half_life) if half_life else 1)

    def of_project(self, project: str, now: float) -> float:
        """With that of the projects below it."""
        if project not in self._below:
            return self._of_own_users(project, now)
        if (known := self._subtrees.get(project)) is None or known[0] != now:
            below = [self.of_project(name, now) for name in self._below[project]]
            known = self._subtrees[project] = now, math.fsum([self._of_own_users(project, now), *below])
        return known[1]

    def _of_own_users(self, project: str, now: float) -> float:
        known = self._projects.get(project)
        if known is None or known.now != now:
            if not (users := self.ended.get(project, {}).keys() | self._running.get(project, {}).keys()):
                return 0.0
            known = self._projects[project] = _ProjectUsage(now, users)
        if known.moved:
            known.update({user: self.of_user(project, user, now) for user in known.moved})
        return known.total
