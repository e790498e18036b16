"""Turns a recording back into the workload behind it, so that another policy can be tried on it.

What users and hosts did is kept, at its recorded time. What the scheduler did is dropped, but for how long each job
ran. A job runs once, for as long as its last attempt did.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from hasched.model import arrays
from hasched.model.events import (
    Claimed,
    Declined,
    Event,
    FairUsageChanged,
    JobChanged,
    JobEnded,
    JobsSetAside,
    JobUsage,
    SlimJob,
)
from hasched.model.jobs import Dependency
from hasched.sim.runs import Step
from hasched.sim.workload import Amendment, Arrival, Cancellation, Happening, Workload

_UNREPEATED = Claimed | Declined | JobsSetAside | JobUsage
"""What followed from the recorded decisions, and would not from others."""


class _SeenJob(Struct):
    arrived: float
    first: SlimJob
    last: SlimJob
    original: bool
    """It was there when the recording began."""
    waited_for: set[int]
    released: float | None = None
    """When its dependencies were met."""
    started: float | None = None
    ended: float | None = None
    failed: bool = False

    @property
    def run_time(self) -> float | None:
        return None if self.started is None or self.ended is None else max(0.0, self.ended - self.started)


class _Reading:
    def __init__(self) -> None:
        self.timeline: list[Happening] = []
        self.seen_jobs: dict[int, _SeenJob] = {}
        self.unix_groups: dict[str, dict[str, bool]] = {}
        self.start: float | None = None
        self.now = 0.0

    def observe(self, step: Step) -> None:
        original = self.start is None
        self.now = max(self.now, step.time)
        if original and step.events:
            self.start = self.now
        if step.fresh:
            kept = {event.job.id for event in step.events if isinstance(event, JobChanged)}
            for job_id in self.seen_jobs.keys() - kept:
                if self.seen_jobs[job_id].ended is None:
                    self._job_ended(JobEnded(self.now, job_id, "done"), self.now)
        for event in step.events:
            self._take(event, self.now if step.fresh else max(min(event.time, self.now), self.start or 0.0), original)

    def _take(self, event: Event, time: float, original: bool) -> None:
        if isinstance(event, FairUsageChanged) and event.usage.unix_groups:
            self.unix_groups[event.usage.user] = event.usage.unix_groups
        if isinstance(event, JobChanged):
            self._job_changed(event.job, time, original)
        elif isinstance(event, JobEnded):
            self._job_ended(event, time)
        elif not isinstance(event, _UNREPEATED) and (original or not isinstance(event, FairUsageChanged)):
            self.timeline.append(replace(event, time=time))

    def _job_changed(self, job: SlimJob, time: float, original: bool) -> None:
        seen = self.seen_jobs.setdefault(job.id, _SeenJob(time, job, job, original, set()))
        if (
            job.allocation is None
            and seen.started is None
            and (_choices(job), job.estimate) != (_choices(seen.last), seen.last.estimate)
        ):
            self.timeline.append(Amendment(time, job))
        seen.waited_for.update(job.waits_for)
        if seen.last.waits_for and not job.waits_for:
            seen.released = time
        seen.last, seen.ended = job, None
        seen.started = job.started if job.started is not None else seen.started

    def _job_ended(self, event: JobEnded, time: float) -> None:
        if seen := self.seen_jobs.get(event.id):
            seen.ended, seen.failed = time, event.state != "done"
            if seen.started is None and seen.first.elements is None:
                self.timeline.append(Cancellation(time, event.id))

    def arrivals(self) -> Iterator[Arrival | Cancellation]:
        children: dict[int, dict[int, _SeenJob]] = {}
        for job_id, seen in self.seen_jobs.items():
            if seen.first.parent in self.seen_jobs and not seen.original:
                children.setdefault(seen.first.parent, {})[job_id] = seen
        for job_id, seen in sorted(self.seen_jobs.items()):
            if seen.first.elements is not None:
                yield (array := self._array(seen, children.get(job_id, {})))
                if seen.ended is not None and not array.job.elements:
                    yield Cancellation(seen.ended, job_id)
            elif job_id not in children.get(seen.first.parent, ()):
                job = seen.first if seen.original else _unstarted(seen.first)
                elapsed = 0.0 if seen.started is None else self.now - seen.started
                yield Arrival(seen.arrived, job, seen.run_time, {}, self._after(seen), seen.failed, elapsed)

    def _array(self, seen: _SeenJob, children: dict[int, _SeenJob]) -> Arrival:
        """Its elements are those that ran or still wait. Those that were cancelled first are left out."""
        left = (seen.last.elements or ()) if seen.ended is None else ()
        taken = [job_id for job_id, child in children.items() if child.started is not None or child.ended is None]
        times = {job_id: time for job_id in taken if (time := children[job_id].run_time) is not None}
        job = replace(seen.first, elements=arrays.union(left, arrays.from_ids(taken)))
        typical = sum(times.values()) / len(times) if times else None
        return Arrival(seen.arrived, job, typical, times, self._after(seen))

    def _after(self, seen: _SeenJob) -> tuple[Dependency, ...]:
        """A recording does not say what a job waited for, only for whom. One freed early waited for a start."""

        def early(other: int) -> bool:
            ended = self.seen_jobs[other].ended if other in self.seen_jobs else 0.0
            return seen.released is not None and (ended is None or ended > seen.released)

        return tuple(Dependency(other, "started" if early(other) else "ended") for other in sorted(seen.waited_for))


def _choices(job: SlimJob) -> tuple[object, ...]:
    return (
        job.state,
        job.queue,
        job.needs,
        job.priority,
        job.preference,
        job.time_limit,
        job.begin,
        job.throttle,
        job.project,
    )


def _unstarted(job: SlimJob) -> SlimJob:
    if job.allocation is None:
        return job
    waiting = replace(job, state="pending", attempt=job.attempt - 1, allocation=None, started=None)
    return replace(waiting, suspension="", stopping=False, warned=None)


def workload_of(steps: Iterable[Step]) -> Workload:
    reading = _Reading()
    for step in steps:
        reading.observe(step)
    facts = [each for each in reading.timeline if not isinstance(each, Amendment | Cancellation)]
    changes = [each for each in reading.timeline if isinstance(each, Amendment | Cancellation)]
    return Workload([*facts, *reading.arrivals(), *changes], unix_groups=reading.unix_groups)
