"""Fair-share usage: the replicated, decaying usage of ended attempts, plus what running jobs have used so far."""

import math

from hasched.model.cluster import FairUsage
from hasched.model.config import Config, Scheduler
from hasched.model.events import SlimJob
from hasched.model.jobs import Allocation
from hasched.model.projects import NamedProjects

HEAD_START = 60
"""Seconds that a job counts for as it starts, so that users take turns within one round."""
_RATE_UNIT = 1000


class FairLedger:
    def __init__(self) -> None:
        self.settings = Scheduler()
        self._named = NamedProjects(Config())
        self.ended: dict[str, dict[str, FairUsage]] = {}
        self._running: dict[str, dict[str, tuple[int, int]]] = {}
        """The sum of rates, and of each rate times its start. Whole numbers, so the order of charges is immaterial."""

    def reset(self, config: Config) -> None:
        self.settings, self._named, self._running = config.scheduler, NamedProjects(config), {}

    def record(self, usage: FairUsage) -> None:
        self.ended.setdefault(usage.project, {})[usage.user] = usage

    def charge(self, job: SlimJob, allocation: Allocation, started: float, sign: int) -> None:
        weights, weighted = self.settings.weights, 0.0
        for share in allocation.shares:
            gpus = sum(100 if use.exclusive else use.percent for use in share.gpus) / 100
            weighted += share.cpus * weights.get("cpus", 0) + gpus * weights.get("gpus", 0)
            weighted += (share.mem_mb + share.assured_mb) / 1024 * weights.get("mem", 0)
        rate = sign * round(weighted * _RATE_UNIT)
        users = self._running.setdefault(self._named.of(job), {})
        rates, moments = users.pop(job.user, (0, 0))
        if rates + rate:
            users[job.user] = rates + rate, moments + rate * int(started)

    def of_user(self, project: str, user: str, now: float) -> float:
        rates, moments = self._running.get(project, {}).get(user, (0, 0))
        usage = (max(rates * int(now) - moments, 0) + rates * HEAD_START) / _RATE_UNIT
        if (ended := self.ended.get(project, {}).get(user)) is None:
            return usage
        half_life = self.settings.half_life
        return usage + ended.value * (math.exp2(-max(now - ended.time, 0) / half_life) if half_life else 1)

    def of_project(self, project: str, now: float) -> float:
        users = self.ended.get(project, {}).keys() | self._running.get(project, {}).keys()
        return math.fsum(self.of_user(project, user, now) for user in users)
