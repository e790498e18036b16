"""The cluster around a simulated core: it admits jobs, carries out decisions, and ends jobs when their time is up.

It stands in for the state machine and the workers, on slim jobs, which is all that a recording holds. A job starts the
moment it is dispatched. A preempted job uses its whole grace period, and a job on a lost worker is requeued; both then
run again from their beginning.
"""

import copy
import heapq
from bisect import bisect_left
from collections.abc import Iterable
from typing import Literal, Self

from msgspec.structs import replace

from hasched.model import arrays, guesses
from hasched.model.budgets import spent_after
from hasched.model.cluster import FairUsage, Worker
from hasched.model.config import Config
from hasched.model.decisions import Binding, Capacity, Dispatch, Preempt, Resume
from hasched.model.errors import Invalid
from hasched.model.events import (
    ConfigChanged,
    Event,
    FairUsageChanged,
    JobChanged,
    JobEnded,
    SlimJob,
    WorkerChanged,
    WorkerRemoved,
)
from hasched.model.jobs import JobState, Warned
from hasched.sim.gate import Gate, unix_groups_for
from hasched.sim.runs import Policy
from hasched.sim.workload import Amendment, Arrival, Cancellation, Happening, Workload
from hasched.state import Refused
from hasched.state.events import MAX_WAITS
from hasched.state.usage import decay

DEFAULT_RUN_TIME = 3600.0
_BLIND_PICKERS = ("fcfs", "priority")

_Fate = tuple[float, JobState | Literal["requeue"]]


class SimulatedCluster:
    """Its tables hold only values that never change, so copying the tables copies the world."""

    def __init__(self, workload: Workload, policy: Policy, run_time: float) -> None:
        self.refused: dict[str, int] = {}
        """Jobs that the config did not admit, by cause."""
        self._timeline = _under_policy(workload.timeline, policy)
        self._plans = _Plans(self._timeline)
        self._default_run_time = run_time
        configs = [each.config for each in self._timeline if isinstance(each, ConfigChanged)]
        self._keeps_usage = any(config.scheduler.picker not in _BLIND_PICKERS or config.budgets for config in configs)
        self._unix_groups = unix_groups_for(workload, self._timeline)
        self._gate = Gate(Config())
        self._config_version = self._position = self._ended = 0
        self._now = 0.0
        self._stirred = False
        self._out: list[Event] = []
        self._jobs: dict[int, SlimJob] = {}
        self._workers: dict[str, Worker] = {}
        self._usage: dict[tuple[str, str], FairUsage] = {}
        self._fates: dict[int, _Fate] = {}
        self._calendar: list[tuple[float, int]] = []
        self._suspended_at: dict[int, float] = {}
        self._unfinished: dict[int, int] = {}
        """For each array, its elements that have not ended."""
        self._spoiled: set[int] = set()
        self._started: set[int] = set()
        self._outcomes: dict[int, JobState] = {}
        self._met: dict[int, int] = {}
        """For each job, how many of its first dependencies are met."""
        self._news: list[int] = []
        """Jobs whose dependents are yet to be told."""

    def copy(self) -> Self:
        twin = copy.copy(self)
        for name, table in vars(self).items():
            if isinstance(table, dict | list | set):
                setattr(twin, name, table.copy())
        return twin

    def progress(self) -> float:
        return (self._position + self._ended) / max(1, len(self._timeline) + self._plans.total)

    def upcoming(self) -> float | None:
        calendar = self._calendar
        while calendar and self._fates.get(calendar[0][1], (None,))[0] != calendar[0][0]:
            heapq.heappop(calendar)
        if self._position == len(self._timeline):
            return calendar[0][0] if calendar else None
        planned = self._timeline[self._position].time
        return min(planned, calendar[0][0]) if calendar else planned

    def advance(self, now: float) -> list[Event]:
        """Lets all happen that is due by `now`."""
        self._now = now
        while self._calendar and self._calendar[0][0] <= now:
            time, job_id = heapq.heappop(self._calendar)
            if (fate := self._fates.get(job_id)) and fate[0] == time:
                self._end_attempt(self._jobs[job_id], fate[1])
        while self._position < len(self._timeline) and self._timeline[self._position].time <= now:
            self._happen(self._timeline[self._position])
            self._position += 1
        return self._events()

    def confirm(self, decisions: Iterable[Binding]) -> tuple[list[Event], bool]:
        """Carries out decisions. Returns the events, and whether some job was freed or ended by another's start."""
        self._stirred = False
        touched_arrays: dict[int, None] = {}
        for decision in decisions:
            if isinstance(decision, Dispatch):
                if array := self._dispatch(decision):
                    touched_arrays[array] = None
            elif isinstance(decision, Preempt):
                self._preempt(self._jobs[decision.job], decision)
            elif isinstance(decision, Resume):
                self._resume(self._jobs[decision.job])
            elif isinstance(decision, Capacity):
                worker = self._workers[decision.host] = replace(self._workers[decision.host], derived=decision.amounts)
                self._out.append(WorkerChanged(self._now, worker))
        for array in touched_arrays:
            self._put(self._jobs[array])
        return self._events(), self._stirred

    def _events(self) -> list[Event]:
        while self._news:
            self._tell_dependents(self._news.pop())
        events, self._out = self._out, []
        return events

    def _put(self, job: SlimJob) -> None:
        self._jobs[job.id] = job
        self._out.append(JobChanged(self._now, job))

    def _happen(self, happening: Happening) -> None:
        if isinstance(happening, Arrival):
            self._arrive(happening)
        elif isinstance(happening, Amendment):
            self._amend(happening.job)
        elif isinstance(happening, Cancellation):
            self._cancel(happening.job)
        else:
            self._out.append(self._note(happening))

    def _note(self, event: Event) -> Event:
        if isinstance(event, ConfigChanged):
            self._gate = Gate(event.config)
            self._config_version = event.version or self._config_version + 1
            return replace(event, version=self._config_version)
        if isinstance(event, FairUsageChanged):
            if not event.usage.project and event.usage.user in self._unix_groups:
                event = replace(event, usage=replace(event.usage, unix_groups=self._unix_groups[event.usage.user]))
            self._usage[event.usage.project, event.usage.user] = event.usage
        elif isinstance(event, WorkerRemoved):
            self._workers.pop(event.name, None)
            self._requeue_jobs_on(event.name)
        elif isinstance(event, WorkerChanged):
            self._workers[event.worker.name] = event.worker
            if event.worker.state == "lost":
                self._requeue_jobs_on(event.worker.name)
        return event

    def _requeue_jobs_on(self, host: str) -> None:
        for job in list(self._jobs.values()):
            if job.allocation and any(share.host == host for share in job.allocation.shares):
                self._end_attempt(job, "requeue")

    def _arrive(self, arrival: Arrival) -> None:
        user = arrival.job.user
        if user in self._unix_groups and ("", user) not in self._usage:
            self._out.append(self._note(FairUsageChanged(self._now, FairUsage("", user, 0.0, self._now))))
        try:
            job = self._gate.admit(arrival.job, self._unix_groups.get(user), new=arrival.job.submitted >= arrival.time)
        except Refused as refusal:
            self.refused[refusal.message] = self.refused.get(refusal.message, 0) + 1
            self._conclude(arrival.job.id, "cancelled")
            return
        if arrival.job.submitted >= arrival.time:
            row = self._usage.get(("", job.user))
            guess, soft_limit = guesses.recall(row.runs if row else (), job.kind)
            job = replace(job, guess=guess, soft_limit=soft_limit)
        if job.elements is not None:
            self._unfinished[job.id] = arrays.count(job.elements)
        elif job.parent in self._unfinished:
            self._unfinished[job.parent] += 1
        if job.allocation is not None:
            self._adopt(job)
        elif arrival.after or job.waits_for:
            self._put(job := replace(job, waits_for=self._unmet(job.id)))
            if any(self._verdict(each.job, each.on) is False for each in arrival.after):
                self._cancel(job.id)
        else:
            self._put(job)

    def _adopt(self, job: SlimJob) -> None:
        """A job that was running before the simulation began."""
        self._put(job)
        self._started.add(job.id)
        if job.stopping:
            self._expect(job.id, (self._now, "cancelled"))
        elif job.state == "suspended":
            self._suspended_at[job.id] = self._now
        else:
            self._expect(job.id, self._natural_end(job))

    def _amend(self, wanted: SlimJob) -> None:
        if (job := self._jobs.get(wanted.id)) and job.allocation is None:
            try:
                wanted = self._gate.admit(wanted, self._unix_groups.get(job.user), new=True)
            except Refused:
                wanted = replace(job, state=wanted.state)
            wanted = replace(wanted, guess=job.guess, soft_limit=job.soft_limit)
            self._put(replace(wanted, waits_for=job.waits_for, attempt=job.attempt, elements=job.elements))

    def _cancel(self, job_id: int) -> None:
        if (job := self._jobs.get(job_id)) is None:
            return
        if job.elements is not None:
            del self._unfinished[job_id]
            for element in [each for each in self._jobs.values() if each.parent == job_id]:
                self._cancel(element.id)
        self._end_attempt(job, "cancelled")

    def _dispatch(self, decision: Dispatch) -> int:
        """Returns the id of the array that gave up an element for it, if one did."""
        array = 0 if decision.job in self._jobs else self._plans.array_of(decision.job)
        job = self._jobs[array or decision.job]
        if array:
            self._jobs[array] = replace(job, elements=arrays.without(job.elements or (), decision.job))
            job = replace(job, id=decision.job, parent=array, elements=None, throttle=0)
        job = replace(job, state="running", attempt=decision.attempt, allocation=decision.allocation, started=self._now)
        self._put(job)
        self._expect(job.id, self._natural_end(job))
        for job_id in (job.id, job.parent):
            if job_id in self._plans.dependents and job_id not in self._started:
                self._started.add(job_id)
                self._news.append(job_id)
        return array

    def _natural_end(self, job: SlimJob) -> _Fate:
        assert job.started is not None
        plan = self._plans.by_id.get(job.id) or self._plans.by_id[job.parent]
        run_time = plan.element_times.get(job.id, plan.run_time)
        if run_time is None:
            before = max(plan.at_least, plan.time - job.started)
            run_time = job.time_limit or before + self._default_run_time
        if job.time_limit is not None and run_time > job.time_limit:
            return max(self._now, job.started + job.time_limit), "timeout"
        return max(self._now, job.started + run_time), "failed" if plan.fails else "done"

    def _expect(self, job_id: int, fate: _Fate) -> None:
        self._fates[job_id] = fate
        heapq.heappush(self._calendar, (fate[0], job_id))

    def _preempt(self, job: SlimJob, decision: Preempt) -> None:
        if decision.mode == "warn":
            self._put(replace(job, warned=Warned(decision.by, self._now + decision.grace)))
            return
        job = replace(job, warned=None)
        if decision.mode == "suspend":
            self._fates.pop(job.id, None)
            self._suspended_at[job.id] = self._now
            self._put(replace(job, state="suspended", suspension="preempted"))
            return
        self._put(replace(job, stopping=True))
        if job.id not in self._fates or self._fates[job.id][0] > self._now + decision.grace:
            self._expect(job.id, (self._now + decision.grace, "cancelled" if decision.mode == "cancel" else "requeue"))

    def _resume(self, job: SlimJob) -> None:
        assert job.started is not None
        started = job.started + self._now - self._suspended_at.pop(job.id)
        self._put(job := replace(job, state="running", suspension="", started=started))
        self._expect(job.id, self._natural_end(job))

    def _end_attempt(self, job: SlimJob, fate: JobState | Literal["requeue"]) -> None:
        self._fates.pop(job.id, None)
        stopped = self._suspended_at.pop(job.id, self._now)
        if self._keeps_usage:
            self._charge(job, stopped)
            if job.started is not None and fate not in ("requeue", "cancelled"):
                self._learn(job, stopped - job.started)
        if fate == "requeue":
            waiting = replace(job, state="pending", allocation=None, started=None)
            self._put(replace(waiting, stopping=False, suspension="", warned=None))
            return
        del self._jobs[job.id]
        self._out.append(JobEnded(self._now, job.id, fate))
        self._ended += job.elements is None
        self._conclude(job.id, fate)
        if job.parent in self._unfinished:
            self._element_ended(job.parent, fate)

    def _element_ended(self, array: int, state: JobState) -> None:
        self._unfinished[array] -= 1
        if state != "done":
            self._spoiled.add(array)
        if not self._unfinished[array]:
            del self._unfinished[array]
            self._end_attempt(self._jobs[array], "failed" if array in self._spoiled else "done")

    def _charge(self, job: SlimJob, until: float) -> None:
        if job.allocation is None or job.started is None:
            return
        scheduler, shares = self._gate.config.scheduler, job.allocation.shares
        used = {
            "cpus": sum(share.cpus for share in shares),
            "gpus": sum(use.percent for share in shares for use in share.gpus) / 100,
            "mem": sum(share.mem_mb + share.assured_mb for share in shares) / 1024,
        }
        cost = max(0.0, until - job.started) * sum(used[name] * weight for name, weight in scheduler.weights.items())
        project = self._gate.projects.of(job)
        old = self._usage.get((project, job.user)) or FairUsage(project, job.user, 0.0, self._now)
        value = old.value * decay(self._now - old.time, scheduler.half_life) + cost
        if self._gate.config.budgets:
            span = job.started, self._now
            old = replace(
                old,
                spent=spent_after(old.spent, self._gate.config, job.queue, job.allocation, span, until - job.started),
            )
        self._out.append(self._note(FairUsageChanged(self._now, replace(old, value=value, time=self._now))))

    def _learn(self, job: SlimJob, seconds: float) -> None:
        old = self._usage.get(("", job.user)) or FairUsage("", job.user, 0.0, self._now)
        runs = guesses.remember(old.runs, job.kind, seconds)
        self._out.append(self._note(FairUsageChanged(self._now, replace(old, runs=runs))))

    def _conclude(self, job_id: int, state: JobState) -> None:
        if job_id in self._plans.dependents:
            self._outcomes[job_id] = state
            self._news.append(job_id)

    def _verdict(self, other: int, on: str) -> bool | None:
        """True where a dependency is met, False where it never will be. One on a job that is not known is met."""
        if (outcome := self._outcomes.get(other)) is not None:
            return on in ("ended", "started") or (outcome == "done") == (on == "done")
        known = other in self._plans.by_id or self._plans.array_of(other)
        return True if not known or (on == "started" and other in self._started) else None

    def _unmet(self, job_id: int) -> tuple[int, ...]:
        after, met = self._plans.by_id[job_id].after, self._met.get(job_id, 0)
        while met < len(after) and self._verdict(after[met].job, after[met].on):
            met += 1
        self._met[job_id] = met
        return tuple(each.job for each in after[met : met + MAX_WAITS] if not self._verdict(each.job, each.on))

    def _tell_dependents(self, other: int) -> None:
        for job_id, on in self._plans.dependents[other]:
            if (job := self._jobs.get(job_id)) is None or job.allocation is not None:
                continue
            if self._verdict(other, on) is False:
                self._cancel(job_id)
                self._stirred = True
            elif (waits_for := self._unmet(job_id)) != job.waits_for:
                self._put(replace(job, waits_for=waits_for))
                self._stirred = True


class _Plans:
    """The workload's jobs, indexed."""

    def __init__(self, timeline: Iterable[Happening]) -> None:
        self.by_id = {each.job.id: each for each in timeline if isinstance(each, Arrival)}
        self.dependents: dict[int, list[tuple[int, str]]] = {}
        for job_id, arrival in self.by_id.items():
            for dependency in arrival.after:
                self.dependents.setdefault(dependency.job, []).append((job_id, dependency.on))
        self._arrays = sorted((job_id, plan.job.elements) for job_id, plan in self.by_id.items() if plan.job.elements)
        self.total = len(self.by_id) + sum(arrays.count(elements) - 1 for _, elements in self._arrays)

    def array_of(self, element: int) -> int:
        at = bisect_left(self._arrays, (element,)) - 1
        return self._arrays[at][0] if at >= 0 and arrays.contains(self._arrays[at][1], element) else 0


def _under_policy(timeline: list[Happening], policy: Policy) -> tuple[Happening, ...]:
    """A config stays as it is where the policy does not fit it, such as one from before a queue was added."""
    changed = list(timeline)
    configs = [(place, each) for place, each in enumerate(timeline) if isinstance(each, ConfigChanged)]
    errors = []
    for place, event in configs:
        try:
            changed[place] = replace(event, config=policy(event.config))
        except Invalid as error:
            errors.append(error)
    if errors and len(errors) == len(configs):
        raise errors[-1]
    return tuple(changed)
