"""What ran at the same time, by the jobs' own marks: P5.

A task counts only from its first mark to its last, so what is found here has surely happened. An attempt that was
declared lost still counts on its host and its GPUs, but not against shared resources and limits. One that may be
suspended counts against everything but its host's CPUs and memory.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from hasched.model.jobs import ENDED
from hasched_soak.checks.dossier import CLOCK_STEP, Dossier, SeenTask, Span
from hasched_soak.evidence import Violation
from hasched_soak.workload import CAPPED_USER


class _Pool(NamedTuple):
    rule: str
    name: str
    capacity: int | None
    """None for the limit, whose cap changes."""


def _charges(dossier: Dossier, task: SeenTask) -> Iterator[tuple[_Pool, int]]:
    site, plan, mark = dossier.site, task.plan, task.first
    yield _Pool("host_overused", f"CPUs of {mark.host}", site.cpus), plan.cpus
    if site.mem_mb:
        mem_mb = plan.mem_mb or site.mem_mb // site.cpus * plan.cpus
        yield _Pool("host_overused", f"MiB of {mark.host}", site.mem_mb), mem_mb
    for gpu in mark.gpus:
        yield _Pool("gpu_overused", f"percent of GPU {gpu} of {mark.host}", 100), plan.gpu_percent or 100
    if dossier.declared_lost(mark.job, mark.attempt):
        return
    if plan.licences:
        yield _Pool("shared_overused", "licences", site.licences), plan.licences
    if plan.user == CAPPED_USER:
        yield _Pool("limit_exceeded", f"CPUs of the user {CAPPED_USER}", None), plan.cpus
    if plan.throttle:
        yield _Pool("throttle_exceeded", f"tasks of the array {plan.name}", plan.throttle * plan.tasks), 1


def _caps(dossier: Dossier) -> list[tuple[float, float, int]]:
    """Each cap of the limit, with the longest time for which it may have been in force."""
    calls = [call for call in dossier.calls("configure") if call.reply.outcome != "refused"]
    done = {call.step.key: call for call in reversed(calls) if call.acknowledged}
    begun = {call.step.key: call.begun for call in reversed(calls)}

    def replaced(after: float) -> float:
        return min((call.ended for key, call in done.items() if begun[key] > after), default=math.inf)

    caps = [(-math.inf, replaced(-math.inf), dossier.site.user_cpus)]
    for call in calls:
        settled = done[call.step.key].ended if call.step.key in done else math.inf
        caps.append((call.begun, replaced(settled), call.step.value))
    return caps


def _takings(dossier: Dossier, clock: list[float], pauses: dict[SeenTask, list[Span]]) -> list[tuple[int, SeenTask]]:
    """The positions among the marks at which a task started, or had its CPUs back."""
    takings = [(task.first_at, task) for task in dossier.tasks]
    for task, spans in pauses.items():
        resumed = {bisect_right(clock, end) for _, end in spans}
        takings += [(at, task) for at in sorted(resumed) if task.first_at < at < task.last_at]
    return sorted(takings, key=lambda taking: taking[0])


def within_capacity(dossier: Dossier) -> Iterator[Violation]:
    caps = _caps(dossier)
    # A process may be held up between reading the time and writing it.
    clock = list(accumulate((mark.time for mark in dossier.evidence.marks), max))
    pauses = {task: dossier.maybe_suspended(task.first.job, task.first.attempt) for task in dossier.tasks}
    users: dict[_Pool, list[tuple[SeenTask, int]]] = defaultdict(list)

    def is_paused(task: SeenTask, time: float) -> bool:
        return any(start - CLOCK_STEP <= time <= end for start, end in pauses[task])

    for at, task in _takings(dossier, clock, pauses):
        for pool, amount in _charges(dossier, task):
            if at > task.first_at and pool.rule != "host_overused":
                continue
            using = users[pool] = [each for each in users[pool] if each[0].last_at > at and each[0] is not task]
            using.append((task, amount))
            if pool.rule == "host_overused":
                using = [each for each in using if not is_paused(each[0], clock[at])]
            capacity = pool.capacity
            if capacity is None:
                # Lowering a cap stops nothing, so any cap since the first of them was submitted may have let them in.
                since = min(dossier.submitted(user.plan.name) for user, _ in using)
                now = task.first.time + CLOCK_STEP
                capacity = max(cap for start, end, cap in caps if start <= now and end >= since)
            if (used := sum(amount for _, amount in using)) > capacity:
                who = "; ".join(str(user) for user, _ in using[-8:])
                detail = f"{used} {pool.name} were in use, of {capacity}: {who}"
                yield Violation("P5", pool.rule, detail, clock[at])


def gpus_as_asked(dossier: Dossier) -> Iterator[Violation]:
    for task in dossier.tasks:
        gpus = set(task.first.gpus)
        if len(gpus) != task.plan.gpus or not gpus <= set(range(dossier.site.gpus)):
            detail = f"{task} asked for {task.plan.gpus} GPUs and was given {list(task.first.gpus)}"
            yield Violation("P5", "wrong_gpus", detail, task.first.time)


def no_orphans(dossier: Dossier) -> Iterator[Violation]:
    """A task must be gone before its attempt is said to be over, and a lost one by the time of the final listing."""
    listed = dossier.evidence.listed
    for task in dossier.tasks:
        job, number = task.first.job, task.first.attempt
        ended = job in dossier.finals and dossier.finals[job].state in ENDED
        over = [listed] if ended and listed is not None else []
        if task.first.host not in dossier.declared_lost(job, number):
            seen = ((call.ended, call.reply.seen) for call in dossier.reads(job))
            over += [time for time, what in seen if what and what.state in ENDED and what.attempt >= number]
        if over and task.last.time > min(over) + CLOCK_STEP:
            detail = f"{task} was alive {task.last.time - min(over):.2f} s after the job was said to have ended"
            yield Violation("P5", "orphan", detail, task.last.time)


RULES = (within_capacity, gpus_as_asked, no_orphans)
