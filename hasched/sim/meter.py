"""Measures a run from its events alone, so that a replay and a simulation are judged alike.

A job's wait lasts from its submission, or its begin time, to its first start. Its bounded slowdown is the time from
then to its end over its last run time, which counts as at least 10 s, and is never below 1.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean, median

from msgspec import Struct

from hasched.model import arrays
from hasched.model.decisions import Preempt
from hasched.model.events import Event, JobChanged, JobEnded, SlimJob, WorkerChanged, WorkerRemoved
from hasched.sim.runs import Step

SHORTEST_RUN = 10.0
CLOSE_ENOUGH = 600.0


class GroupFigures(Struct):
    started: int
    mean_wait: float
    max_wait: float


class StartFigures(Struct):
    """How the estimated starts, taken as jobs arrived, compare with the real ones."""

    jobs: int
    median_error: float
    median_wait: float
    within_factor_two: float
    """The share whose estimated wait was from half to twice the real one, or off by under ten minutes."""
    early: float
    """The share that started before the estimate."""


class Figures(Struct):
    """Times are in seconds, and utilisations from 0 to 1."""

    jobs: int
    started: int
    ended: int
    waiting: int
    mean_wait: float
    median_wait: float
    p95_wait: float
    p99_wait: float
    max_wait: float
    widest_mean_wait: float
    """Of the 1% of jobs with the most CPUs, and all others as wide as the last of those."""
    mean_bounded_slowdown: float
    utilization: float
    gpu_utilization: float
    makespan: float
    rounds: int
    decisions: int
    preemptions: int
    queues: dict[str, GroupFigures]
    users: dict[str, GroupFigures]
    estimated_starts: StartFigures | None = None


class _Seen(Struct, gc=False):
    pending: int = 0
    waiting: int = 0
    cpus: int = 0
    gpus: float = 0.0
    is_array: bool = False
    eligible: float = 0.0
    started: float | None = None


class Meter:
    """Takes a run's events in the order of their times, and keeps only what `figures` needs."""

    def __init__(self) -> None:
        self.times = array("d")
        self.utilizations = array("d")
        self.queue_lengths = array("d")
        """With `utilizations`, the value from each of `times` until the next."""
        self.waits = array("d")
        self.rounds = self.decisions = 0
        self._live: dict[int, _Seen] = {}
        self._hosts: dict[str, tuple[int, int]] = {}
        self._capacity = (0, 0)
        self._cpus = self._pending = self._ended = self._vanished = self._preemptions = 0
        self._gpus = 0.0
        self._areas: Counter[str] = Counter()
        self._slowdowns = array("d")
        self._widths = array("q")
        self._promised: dict[int, tuple[float, float]] = {}
        self._estimates: list[tuple[float, float]] = []
        """The estimated and the real wait."""
        self._by_queue: defaultdict[str, list[float]] = defaultdict(list)
        self._by_user: defaultdict[str, list[float]] = defaultdict(list)

    def observe(self, step: Step) -> None:
        if step.decisions is not None:
            self.rounds += 1
            self.decisions += len(step.decisions)
            self._preemptions += sum(type(each) is Preempt and each.mode != "warn" for each in step.decisions)
        before = self._cpus, self._gpus, self._capacity
        if step.fresh:
            self._forget_all_but(step.events)
        jobs_changed = self._take(step.events) | self._take(step.effects)
        if jobs_changed or (self.times and before[2] != self._capacity):
            self._sample(step.time, *before)

    def expect(self, job_id: int, now: float, start: float) -> None:
        self._promised[job_id] = now, start

    def _sample(self, time: float, cpus: int, gpus: float, capacity: tuple[int, int]) -> None:
        if self.times:
            time = max(time, self.times[-1])
            span, areas = time - self.times[-1], self._areas
            areas["cpus"] += round(cpus * span * 1000)
            areas["all cpus"] += round(max(cpus, capacity[0]) * span * 1000)
            if capacity[1]:
                areas["gpus"] += round(gpus * span * 1000)
                areas["all gpus"] += round(max(gpus, capacity[1]) * span * 1000)
        self.times.append(time)
        self.utilizations.append(self._cpus / max(1, self._cpus, self._capacity[0]))
        self.queue_lengths.append(self._pending)

    def _forget_all_but(self, events: Iterable[Event]) -> None:
        """What ended in a gap of the recording has no known end."""
        kept = {event.job.id for event in events if isinstance(event, JobChanged)}
        for job_id in self._live.keys() - kept:
            seen = self._live.pop(job_id)
            self._charge(seen, -1)
            self._vanished += not seen.is_array
        self._hosts.clear()
        self._capacity = (0, 0)

    def _take(self, events: Iterable[Event]) -> bool:
        jobs_changed = False
        for event in events:
            if type(event) is JobChanged:
                self._job_changed(event.job)
                jobs_changed = True
            elif type(event) is JobEnded:
                self._job_ended(event)
                jobs_changed = True
            elif type(event) is WorkerChanged:
                worker = event.worker
                size = (worker.facts.cpus, len(worker.facts.gpus)) if worker.state == "up" else (0, 0)
                self._resize(worker.name, size)
            elif type(event) is WorkerRemoved:
                self._resize(event.name, (0, 0))
        return jobs_changed

    def _resize(self, host: str, size: tuple[int, int]) -> None:
        old, self._hosts[host] = self._hosts.get(host, (0, 0)), size
        self._capacity = (self._capacity[0] + size[0] - old[0], self._capacity[1] + size[1] - old[1])

    def _charge(self, seen: _Seen, sign: int) -> None:
        self._pending += sign * seen.pending
        self._cpus += sign * seen.cpus
        self._gpus += sign * seen.gpus

    def _job_changed(self, job: SlimJob) -> None:
        if (seen := self._live.get(job.id)) is None:
            seen = self._live[job.id] = _Seen(is_array=job.elements is not None)
        self._charge(seen, -1)
        seen.waiting = seen.cpus = 0
        seen.gpus = 0.0
        if job.allocation is None or job.started is None:
            seen.waiting = 1 if job.elements is None else arrays.count(job.elements)
        else:
            for share in job.allocation.shares:
                seen.cpus += share.cpus if job.state == "running" else 0
                seen.gpus += sum(use.percent for use in share.gpus) / 100 if share.gpus else 0
            if seen.started is None:
                self._first_start(job, seen, job.started)
            seen.started = job.started
        seen.pending = seen.waiting if job.state == "pending" else 0
        self._charge(seen, 1)

    def _first_start(self, job: SlimJob, seen: _Seen, started: float) -> None:
        seen.eligible = min(started, max(job.submitted, job.begin or 0.0))
        wait = started - seen.eligible
        self.waits.append(wait)
        self._widths.append(seen.cpus)
        if promised := self._promised.pop(job.id, None):
            self._estimates.append((promised[1] - promised[0], started - promised[0]))
        self._by_queue[job.queue].append(wait)
        self._by_user[job.user].append(wait)

    def _job_ended(self, event: JobEnded) -> None:
        if (seen := self._live.pop(event.id, None)) is None:
            return
        self._charge(seen, -1)
        self._ended += not seen.is_array
        if seen.started is not None:
            self._slowdowns.append(
                max(1.0, (event.time - seen.eligible) / max(event.time - seen.started, SHORTEST_RUN))
            )

    def figures(self) -> Figures:
        waits = sorted(self.waits) or [0.0]
        waiting = sum(seen.waiting for seen in self._live.values())
        running = sum(not seen.waiting and not seen.is_array for seen in self._live.values())
        least = sorted(self._widths)[99 * len(self._widths) // 100] if self._widths else 0
        widest = [wait for wait, width in zip(self.waits, self._widths, strict=True) if width >= least]
        return Figures(
            jobs=self._ended + self._vanished + running + waiting,
            started=len(self.waits),
            ended=self._ended,
            waiting=waiting,
            mean_wait=fmean(waits),
            median_wait=waits[(len(waits) - 1) // 2],
            p95_wait=waits[-(-95 * len(waits) // 100) - 1],
            p99_wait=waits[-(-99 * len(waits) // 100) - 1],
            max_wait=waits[-1],
            widest_mean_wait=fmean(widest or [0.0]),
            mean_bounded_slowdown=fmean(self._slowdowns or [1.0]),
            utilization=self._areas["cpus"] / max(1, self._areas["all cpus"]),
            gpu_utilization=self._areas["gpus"] / max(1, self._areas["all gpus"]),
            makespan=self.times[-1] - self.times[0] if self.times else 0.0,
            rounds=self.rounds,
            decisions=self.decisions,
            preemptions=self._preemptions,
            queues=_grouped(self._by_queue),
            users=_grouped(self._by_user),
            estimated_starts=_judged(self._estimates) if self._estimates else None,
        )


def _judged(waits: list[tuple[float, float]]) -> StartFigures:
    return StartFigures(
        jobs=len(waits),
        median_error=median(abs(told - real) for told, real in waits),
        median_wait=median(real for _, real in waits),
        within_factor_two=fmean(
            real / 2 <= told <= 2 * real or abs(told - real) < CLOSE_ENOUGH for told, real in waits
        ),
        early=fmean(real < told for told, real in waits),
    )


def _grouped(waits: dict[str, list[float]]) -> dict[str, GroupFigures]:
    return {name: GroupFigures(len(each), fmean(each), max(each)) for name, each in sorted(waits.items())}
