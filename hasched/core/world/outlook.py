"""How long jobs are taken to run: by their time limits alone, or under the `adaptive` picker by guesses too.

A waiting job is guessed afresh from its user's runs, so the rest of a sweep gains from its first jobs. A running job
with no time limit is taken to end at the soft limit from its submission, which doubles each time that it passes. So
what is expected changes only with events and at known moments.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from itertools import chain
from operator import itemgetter

import numpy as np

from hasched.core.room import Floats
from hasched.core.world.fairshare import FairLedger
from hasched.core.world.lineup import Lineup
from hasched.core.world.runs import Run, Runs
from hasched.model import guesses
from hasched.model.cluster import PastRuns
from hasched.model.events import SlimJob

Ends = Callable[[], Iterator[tuple[float, Run]]]
"""Gives the runs with the times by which they should be gone, in that order."""
MAX_REMEMBERED = 20_000


def doubled(started: float, seconds: float, now: float) -> float:
    """The first of `seconds`, twice that, and so on from the start that is still to come."""
    while started + seconds <= now:
        seconds *= 2
    return started + seconds


class Outlook:
    def __init__(self, lineup: Lineup, usage: FairLedger, runs: Runs) -> None:
        self._lineup, self._usage, self._runs = lineup, usage, runs
        self._recalled: dict[tuple[str, int], tuple[PastRuns, tuple[int, int]]] = {}

    @property
    def guessing(self) -> bool:
        return self._lineup.crowd.counting

    def recall(self, job: SlimJob) -> tuple[int, int]:
        if (row := self._usage.ended.get("", {}).get(job.user)) is None:
            return job.guess, job.soft_limit
        known = self._recalled.get((job.user, job.kind))
        if known is None or known[0] is not row.runs:
            if len(self._recalled) >= MAX_REMEMBERED:
                self._recalled.clear()
            known = self._recalled[job.user, job.kind] = row.runs, guesses.recall(row.runs, job.kind)
        return known[1]

    def likely(self, job: SlimJob) -> float:
        return guesses.likely(job, *self.recall(job))

    def span(self, job: SlimJob) -> float | None:
        """The least time that backfill takes a waiting job to run. None is for ever."""
        return self.likely(job) if self.guessing else job.time_limit

    def longest(self, job: SlimJob) -> float | None:
        """The most."""
        return guesses.at_most(job, self.recall(job)[1]) if self.guessing else job.time_limit

    def history(self, job: SlimJob) -> object:
        """Equal for jobs of which `recall` says the same, now and later."""
        return (
            (job.user, job.kind)
            if job.user in self._usage.ended.get("", {})
            else (job.user, job.kind, *self.recall(job))
        )

    def spans(self, limits: Floats, estimates: Floats, recalled: Floats) -> tuple[Floats, Floats]:
        """`span` and `longest` of many jobs, while guessing. No limit is infinity, and no estimate is 0."""
        guess, soft_limit = recalled
        soft = np.maximum(np.where(soft_limit > 0, soft_limit, guesses.UNKNOWN), estimates)
        most = np.where((limits > 0) & (limits < np.inf), limits, soft)
        return np.minimum(np.where(estimates > 0, estimates, np.where(guess > 0, guess, most)), most), most

    def latest_ends(self, now: float) -> Iterator[tuple[float, Run]]:
        """What backfill reservations go by."""
        if not self.guessing:
            return ((run.end, run) for run in self._runs.by_end())
        by_id, overdue, ahead = self._runs.by_id, [], self._runs.soft_ends()
        for end, job_id, started, seconds in ahead:
            if end > now:
                ahead = chain([(end, job_id, started, seconds)], ahead)
                break
            overdue.append((doubled(started, seconds, now), job_id, started, seconds))
        soft = ((entry[0], by_id[entry[1]]) for entry in heapq.merge(sorted(overdue), ahead))
        return heapq.merge(self._certain(), soft, self._suspended(), key=itemgetter(0))

    def _certain(self) -> Iterator[tuple[float, Run]]:
        for run in self._runs.by_end():
            if (end := run.end) == math.inf:
                return
            yield end, run

    def _suspended(self) -> Iterator[tuple[float, Run]]:
        runs = [run for run in self._runs.interrupted.values() if run.suspended and not run.stopping]
        return ((math.inf, run) for run in sorted(runs, key=lambda run: run.order))

    def likely_end(self, run: Run, latest: float, now: float) -> float:
        """For estimates. A job that has outrun its guess is taken to be halfway through."""
        if run.stopping:
            return now
        end = run.started + self.likely(run.job)
        if end <= now or run.suspended:
            end = now + max(now - run.started, guesses.SHORTEST)
        return max(min(end, latest), now) if run.job.time_limit else end
