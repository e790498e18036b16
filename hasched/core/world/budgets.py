"""Budgets: one counter for each budget and each combination of its `per` dimensions.

A job is never stopped for a budget, so it must be paid for before it starts. What is left is the budget, less what
ended attempts have used in this period, less all of the running jobs' time limits. A job starts only if its own limit
fits in that. One with no limit starts while anything is left, and counts for its time so far plus `AHEAD`,
so that a flood of them cannot start on the last hour.

Within a period, what is left grows only when a run ends or is shortened. So a waiting job is woken by that, or by the
period's end. Amounts are whole milliseconds of a CPU or of a hundredth of a GPU, so their order is immaterial.
"""

import math
from collections import Counter
from collections.abc import Iterator

from hasched.core.placement.search import Budget
from hasched.core.world.fairshare import FairLedger
from hasched.model.budgets import drawn_on, rates
from hasched.model.cluster import FairUsage
from hasched.model.config import Config, UsageBudget
from hasched.model.events import SlimJob
from hasched.model.jobs import Allocation
from hasched.model.periods import NEVER, period_at
from hasched.model.projects import NamedProjects

AHEAD = 3600
KEY = "budget"
"""The first word of a counter's key."""
AN_HOUR = {"cpus": 3_600_000, "gpus": 360_000_000}
_MAX_ACCOUNTS = 100_000

_Draw = tuple[int, int, int, int | None]
"""A run's CPUs, its hundredths of GPUs, its start and its time limit."""


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def next_period(config: Config, now: float) -> float:
    """When any budget next begins afresh."""
    soonest = min((period_at(each.period, each.start, now)[1] for each in config.budgets.values()), default=NEVER)
    return soonest if soonest < NEVER else math.inf


class BudgetCounter:
    """`_promised` and `_unlimited` are the sums of `_draws` for `period`, and are made again when time leaves that."""

    def __init__(self, name: str, budget: UsageBudget, instance: dict[str, str]) -> None:
        self.name, self.key, self._budget = name, (KEY, name, *instance.values()), budget
        whose = ", ".join(f"{dimension} {value}" for dimension, value in instance.items() if value)
        self.label = f"budget {name}" + (f" for {whose}" if whose else "")
        hours = {"cpus": budget.cpu_hours, "gpus": budget.gpu_hours}
        self.caps = {resource: round(cap * AN_HOUR[resource]) for resource, cap in hours.items() if cap is not None}
        self.period = (0.0, 0.0)
        self.ended = Counter[tuple[float, float, str]]()
        self._draws = Counter[_Draw]()
        self._promised, self._unlimited = Counter[str](), Counter[str]()

    def charge(self, draw: _Draw, sign: int) -> None:
        self._draws[draw] += sign
        if not self._draws[draw]:
            del self._draws[draw]
        self._add(draw, sign)

    def _add(self, draw: _Draw, count: int) -> None:
        cpus, gpus, started, limit = draw
        begin = max(started, milliseconds(self.period[0]))
        length = milliseconds(AHEAD) - begin if limit is None else max(started + limit - begin, 0)
        for resource, rate in (("cpus", cpus), ("gpus", gpus)):
            self._promised[resource] += count * rate * length
            self._unlimited[resource] += count * rate * (limit is None)

    def use(self, resource: str, now: float) -> tuple[int, int]:
        """What ended attempts have used in the period of `now`, and what is kept for running ones."""
        if not self.period[0] <= now < self.period[1]:
            self.period = period_at(self._budget.period, self._budget.start, now)
            self._promised, self._unlimited = Counter(), Counter()
            for draw, count in self._draws.items():
                self._add(draw, count)
        running = self._promised[resource] + self._unlimited[resource] * milliseconds(now)
        return self.ended[(*self.period, resource)], running

    def left(self, resource: str, now: float) -> int:
        return self.caps[resource] - sum(self.use(resource, now))


class Budgets:
    """For one config and one set of Unix groups."""

    def __init__(self, config: Config, usage: FairLedger) -> None:
        self._config, self._usage, self._named = config, usage, NamedProjects(config)
        self._counters: dict[tuple[str, ...], BudgetCounter] = {}
        self._accounts: dict[tuple[str, str, str], tuple[BudgetCounter, ...]] = {}
        for users in usage.ended.values() if config.budgets else ():
            for row in users.values():
                self.record(row, 1)

    def counters(self, job: SlimJob) -> tuple[BudgetCounter, ...]:
        return self._of(job.user, job.queue, self._named.of(job)) if self._config.budgets else ()

    def _of(self, user: str, queue: str, project: str) -> tuple[BudgetCounter, ...]:
        if (counters := self._accounts.get((user, queue, project))) is None:
            if len(self._accounts) >= _MAX_ACCOUNTS:
                self._accounts.clear()
            found = drawn_on(self._config, user, queue, project, self._usage.unix_groups(user))
            counters = self._accounts[user, queue, project] = tuple(self._counter(*each) for each in found)
        return counters

    def _counter(self, name: str, instance: dict[str, str]) -> BudgetCounter:
        if (key := (name, *instance.values())) not in self._counters:
            self._counters[key] = BudgetCounter(name, self._config.budgets[name], instance)
        return self._counters[key]

    def record(self, row: FairUsage, sign: int) -> None:
        for spent in row.spent:
            for counter in self._of(row.user, spent.queue, row.project):
                counter.ended[spent.since, spent.until, "cpus"] += sign * milliseconds(spent.cpu_seconds)
                counter.ended[spent.since, spent.until, "gpus"] += sign * milliseconds(100 * spent.gpu_seconds)

    def charge(self, job: SlimJob, allocation: Allocation, started: float, sign: int) -> None:
        for counter in self.counters(job):
            limit = None if job.time_limit is None else milliseconds(job.time_limit)
            counter.charge((*rates(allocation), milliseconds(started), limit), sign)


def cost(job: SlimJob, amount: float) -> float:
    """Of so many CPUs or hundredths of GPUs. Without a time limit it is the least that there is."""
    return min(amount, 1) if job.time_limit is None else amount * max(milliseconds(job.time_limit), 1)


def affordable(counters: tuple[BudgetCounter, ...], job: SlimJob, now: float | None) -> Iterator[Budget]:
    """How much placement may give the job now, or with None at the best of times."""
    for counter in counters:
        for resource, cap in counter.caps.items():
            left = cap if now is None else max(counter.left(resource, now), 0)
            if job.time_limit is not None or not left:
                yield Budget(counter.label, resource, float(left // cost(job, 1)))
