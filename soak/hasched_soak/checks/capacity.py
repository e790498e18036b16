"""What ran at the same time, by the jobs' own marks: P5.

A task counts only from its first mark to its last, so what is found here has surely happened. An attempt that was
declared lost still counts on its host and its cards, but not against shared resources and limits. One that may be
suspended counts against everything but its host's CPUs.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from hasched.model.jobs import ENDED
from hasched_soak.checks.story import CLOCK_STEP, Span, Story, Task
from hasched_soak.evidence import Violation
from hasched_soak.workload import CAPPED_USER


class _Pool(NamedTuple):
    rule: str
    name: str
    capacity: int | None
    """None for the limit, whose cap changes."""


def _charges(story: Story, task: Task) -> Iterator[tuple[_Pool, int]]:
    site, plan, mark = story.site, task.plan, task.first
    yield _Pool("host_overused", f"CPUs of {mark.host}", site.cpus), plan.cpus
    for card in mark.gpus:
        yield _Pool("gpu_overused", f"percent of GPU {card} of {mark.host}", 100), plan.gpu_percent or 100
    if story.declared_lost(mark.job, mark.attempt):
        return
    if plan.licences:
        yield _Pool("shared_overused", "licences", site.licences), plan.licences
    if plan.user == CAPPED_USER:
        yield _Pool("limit_exceeded", f"CPUs of the user {CAPPED_USER}", None), plan.cpus
    if plan.throttle:
        yield _Pool("throttle_exceeded", f"tasks of the array {plan.name}", plan.throttle * plan.tasks), 1


def _caps(story: Story) -> list[tuple[float, float, int]]:
    """Each cap of the limit, with the longest time for which it may have been in force."""
    calls = [call for call in story.calls("configure") if call.reply.outcome != "refused"]
    done = {call.step.key: call for call in reversed(calls) if call.acknowledged}
    begun = {call.step.key: call.begun for call in reversed(calls)}

    def replaced(after: float) -> float:
        return min((call.ended for key, call in done.items() if begun[key] > after), default=math.inf)

    caps = [(-math.inf, replaced(-math.inf), story.site.user_cpus)]
    for call in calls:
        settled = done[call.step.key].ended if call.step.key in done else math.inf
        caps.append((call.begun, replaced(settled), call.step.value))
    return caps


def _claims(story: Story, clock: list[float], pauses: dict[Task, list[Span]]) -> list[tuple[int, Task]]:
    """The positions among the marks at which a task started, or had its CPUs back."""
    claims = [(task.first_at, task) for task in story.tasks]
    for task, spans in pauses.items():
        resumed = {bisect_right(clock, end) for _, end in spans}
        claims += [(at, task) for at in sorted(resumed) if task.first_at < at < task.last_at]
    return sorted(claims, key=lambda claim: claim[0])


def within_capacity(story: Story) -> Iterator[Violation]:
    caps = _caps(story)
    # A process may be held up between reading the time and writing it.
    clock = list(accumulate((mark.time for mark in story.evidence.marks), max))
    pauses = {task: story.maybe_suspended(task.first.job, task.first.attempt) for task in story.tasks}
    holders: dict[_Pool, list[tuple[Task, int]]] = defaultdict(list)

    def is_paused(task: Task, time: float) -> bool:
        return any(start - CLOCK_STEP <= time <= end for start, end in pauses[task])

    for at, task in _claims(story, clock, pauses):
        for pool, amount in _charges(story, task):
            if at > task.first_at and pool.rule != "host_overused":
                continue
            held = holders[pool] = [each for each in holders[pool] if each[0].last_at > at and each[0] is not task]
            held.append((task, amount))
            if pool.rule == "host_overused":
                held = [each for each in held if not is_paused(each[0], clock[at])]
            capacity = pool.capacity
            if capacity is None:
                # Lowering a cap stops nothing, so any cap since the first of them was submitted may have let them in.
                since = min(story.submitted(holder.plan.name) for holder, _ in held)
                now = task.first.time + CLOCK_STEP
                capacity = max(cap for start, end, cap in caps if start <= now and end >= since)
            if (used := sum(amount for _, amount in held)) > capacity:
                who = "; ".join(str(holder) for holder, _ in held[-8:])
                detail = f"{used} {pool.name} were in use, of {capacity}: {who}"
                yield Violation("P5", pool.rule, detail, clock[at])


def cards_as_asked(story: Story) -> Iterator[Violation]:
    for task in story.tasks:
        cards = set(task.first.gpus)
        if len(cards) != task.plan.gpus or not cards <= set(range(story.site.gpus)):
            detail = f"{task} asked for {task.plan.gpus} GPUs and was given {list(task.first.gpus)}"
            yield Violation("P5", "wrong_gpus", detail, task.first.time)


def no_orphans(story: Story) -> Iterator[Violation]:
    """A task must be gone before its attempt is said to be over, and a lost one by the time of the final listing."""
    listed = story.evidence.listed
    for task in story.tasks:
        job, number = task.first.job, task.first.attempt
        ended = job in story.finals and story.finals[job].state in ENDED
        over = [listed] if ended and listed is not None else []
        if task.first.host not in story.declared_lost(job, number):
            seen = ((call.ended, call.reply.seen) for call in story.reads(job))
            over += [time for time, what in seen if what and what.state in ENDED and what.attempt >= number]
        if over and task.last.time > min(over) + CLOCK_STEP:
            detail = f"{task} was alive {task.last.time - min(over):.2f} s after the job was said to have ended"
            yield Violation("P5", "orphan", detail, task.last.time)


RULES = (within_capacity, cards_as_asked, no_orphans)
