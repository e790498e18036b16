"""Where users and projects stand: their shares against their usage, and what is left of budgets."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import product
from typing import Literal, TypeVar

from hasched.core.world.budgets import AHEAD
from hasched.model.api.shares import BudgetView, FairShareView, Shares
from hasched.model.budgets import drawn_on, seconds_used
from hasched.model.config import Config, Project, User
from hasched.model.jobs import Job
from hasched.model.lists import UnixGroups, covers, takes_in
from hasched.model.periods import NEVER, period_at
from hasched.model.projects import default_project, lineage, takes_in_project, users_of
from hasched.state import State
from hasched.state.memberships import unix_groups
from hasched.state.usage import decay, weighted_cost

_A_TURN = 200
_UNITS: tuple[Literal["cpu_hours", "gpu_hours"], ...] = ("cpu_hours", "gpu_hours")
T = TypeVar("T")
_Account = tuple[str, str]
_Counter = tuple[str, ...]
"""A budget's name, and the values of its `per`."""


async def _in_turns(items: Sequence[T], config: Config) -> AsyncIterator[T]:
    each = max(_A_TURN // (1 + len(config.budgets) // 10), 1)
    for position, item in enumerate(items):
        if position % each == 0:
            await asyncio.sleep(0)
        yield item


class _Tally:
    def __init__(self, state: State, now: float) -> None:
        self._state, self.config, self._named, self.now = state, state.config, state.projects, now
        self.periods = {name: period_at(each.period, each.start, now) for name, each in self.config.budgets.items()}
        self.usage = defaultdict[_Account, float](float)
        self.seconds = defaultdict[_Counter, list[float]](lambda: [0.0] * 4)
        """Used of CPUs and of GPUs, then kept of each."""

    async def count(self) -> None:
        rows, live = list(self._state.fair_usage.values()), [self._state.jobs[id_] for id_ in self._state.live]
        async for row in _in_turns(rows, self.config):
            if row.value:
                half_life = self.config.scheduler.half_life
                self.usage[row.project, row.user] += row.value * decay(self.now - row.time, half_life)
            for spent in row.spent:
                for counter in self._counters(row.user, spent.queue, row.project):
                    if self.periods[counter[0]] == (spent.since, spent.until):
                        self._add(counter, spent.cpu_seconds, spent.gpu_seconds)
        async for job in _in_turns(live, self.config):
            self._running(job)

    def _running(self, job: Job) -> None:
        attempt, project = job.attempts[-1], self._named.charged(job.spec.project, job.user)
        ran = (attempt.suspended_at or self.now) - attempt.started - attempt.suspended_for
        self.usage[project, job.user] += weighted_cost(attempt, self.config.scheduler, max(self.now, attempt.started))
        rest = AHEAD if job.spec.time_limit is None else job.spec.time_limit - ran
        for counter in self._counters(job.user, job.spec.queue, project):
            held = self.now - max(attempt.started, self.periods[counter[0]][0])
            self._add(
                counter, *seconds_used(attempt.allocation, held, ran), *seconds_used(attempt.allocation, rest, rest)
            )

    def _counters(self, user: str, queue: str, project: str) -> Iterator[_Counter]:
        for name, instance in drawn_on(self.config, user, queue, project, unix_groups(self._state, user)):
            yield name, *instance.values()

    def _add(self, counter: _Counter, *seconds: float) -> None:
        for position, amount in enumerate(seconds):
            self.seconds[counter][position] += amount

    def budget_rows(self, counter: _Counter) -> Iterator[BudgetView]:
        budget, (since, until) = self.config.budgets[counter[0]], self.periods[counter[0]]
        hours = [amount / 3600 for amount in self.seconds[counter]]
        instance: dict[str, str] = dict(zip(dict.fromkeys(budget.per), counter[1:], strict=False))
        for unit, used, kept in zip(_UNITS, hours[:2], hours[2:], strict=True):
            if (cap := getattr(budget, unit)) is not None:
                amounts = {"cap": cap, "used": used, "kept": kept, "left": max(cap - used - kept, 0)}
                ends = until if until < NEVER else None
                yield BudgetView(budget=counter[0], instance=instance, unit=unit, since=since, until=ends, **amounts)


def _tree(config: Config, usage: dict[_Account, float]) -> list[FairShareView]:
    """In `below`, a project is the account with no user, and None is the root."""
    totals, below = defaultdict[_Account, float](float), defaultdict[str | None, set[_Account]](set)
    for (project, user), amount in (dict.fromkeys(((name, "") for name in config.projects), 0.0) | usage).items():
        names = lineage(project, config)
        for account, parent in zip([(project, user), *((name, "") for name in names)], (*names, None), strict=True):
            if account != (parent, ""):
                totals[account] += amount
                below[parent].add(account)
    whole = sum(usage.values()) or 1

    def shares(account: _Account) -> int:
        return (
            config.users.get(account[1], User()) if account[1] else config.projects.get(account[0], Project())
        ).shares

    def rows(parent: str | None, part: float, depth: int) -> Iterator[FairShareView]:
        together = sum(map(shares, below[parent]))
        for project, user in sorted(below[parent], key=lambda account: (not account[1], account)):
            own, used = shares((project, user)), totals[project, user]
            share = part * own / together
            yield FairShareView(
                project=project, user=user, depth=depth, shares=own, share=share, usage=used, usage_part=used / whole
            )
            yield from () if user else rows(project, share, depth + 1)

    return list(rows(None, 1.0, 0))


def _open_to(user: str, config: Config, unix: UnixGroups) -> set[str]:
    usable = (name for name in config.projects if takes_in(users_of(name, config), config.groups.users, (user,), unix))
    return set(usable) or {default_project(user, config)}


async def _counters_of(user: str, projects: set[str], config: Config, unix: UnixGroups) -> AsyncIterator[_Counter]:
    for name, budget in config.budgets.items():
        await asyncio.sleep(0)
        values = {
            "user": [user] * (takes_in(budget.users, config.groups.users, (user,), unix) is not False),
            "queue": [each for each in config.queues if covers(budget.queues, config.groups.queues, each)],
            "project": [each for each in sorted(projects) if takes_in_project(budget.projects, config, each)],
        }
        for instance in product(*(values[each] for each in dict.fromkeys(budget.per))) if all(values.values()) else ():
            yield name, *instance


async def shares(state: State, user: str, now: float) -> Shares:
    tally = _Tally(state, now)
    await tally.count()
    config, usage = tally.config, dict(tally.usage)
    known = {row.user: row.unix_groups for row in state.fair_usage.values() if row.unix_groups is not None}
    if user:
        unix = known.get(user)
        projects = _open_to(user, config, unix) | {project for project, name in usage if name == user}
        shown = {name for project in projects for name in lineage(project, config)}
        tree = _tree(config, {(project, user): 0.0 for project in projects} | usage)
        rows = [row for row in tree if row.project in shown and row.user in ("", user)]
        counters = [each async for each in _counters_of(user, projects | {default_project(user, config)}, config, unix)]
        known = {user: unix} if unix is not None else {}
    else:
        rows, in_use = _tree(config, usage), {counter[0] for counter in tally.seconds}
        counters = sorted([*tally.seconds, *((name,) for name in config.budgets if name not in in_use)])
    budgets = [row async for counter in _in_turns(counters, config) for row in tally.budget_rows(counter)]
    return Shares(shares=tuple(rows), budgets=tuple(budgets), unix_groups=known)
