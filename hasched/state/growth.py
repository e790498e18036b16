"""`grow`: what a job asks for in the retry after it ran out of memory or time.

It never gets more than its queue allows or than a host of that queue has, where it would wait for good, and what an
admin has set stays.
"""

import math
from typing import Any, NamedTuple

from msgspec.structs import replace

from hasched.model.config import Queue
from hasched.model.given import still_true
from hasched.model.jobs import MAX_DURATION, Exit, Job
from hasched.model.lists import covers
from hasched.model.memlimits import MemoryLimit, read_limit, reserves_memory
from hasched.model.queuebounds import most_per_host, most_per_task, size_by_options
from hasched.model.units import format_duration, format_size
from hasched.state.store import State

_NOUNS = {"mem_mb": "memory", "mem_per_host_mb": "memory on each host", "mem_limit": "memory limit"}


class Growth(NamedTuple):
    changes: dict[str, Any]
    """Of the spec. Empty where it can have no more."""
    note: str


def growth_after(state: State, job: Job, decisive: Exit) -> Growth | None:
    """None where this end is no reason to grow."""
    spec, queue = job.spec, state.config.queues.get(job.spec.queue)
    if not spec.grow or queue is None or job.retried >= spec.retries:
        return None
    if decisive.outcome == "timeout" and spec.time_limit:
        limit = min(float(math.ceil(spec.time_limit * spec.grow)), queue.max_time or math.inf, MAX_DURATION)
        if limit <= spec.time_limit or "time_limit" in job.pinned:
            return Growth({}, "its time limit cannot grow, so it is not tried again")
        return Growth({"time_limit": float(limit)}, f"its time limit grows to {format_duration(limit)}")
    if decisive.outcome != "memory":
        return None
    pinned = not {"mem_mb", "mem_per_host_mb"}.isdisjoint(job.pinned)
    changes = {} if pinned else _more_memory(state, job, queue, decisive, spec.grow)
    said = [f"its {_NOUNS[name]} grows to {_worded(value)}" for name, value in changes.items()]
    return Growth(changes, ", and ".join(said) or "its memory cannot grow")


def grown(job: Job, growth: Growth) -> Job:
    spec = replace(job.spec, **growth.changes, as_given=tuple(still_true(job.spec.as_given, growth.changes)))
    return replace(job, spec=spec, defaults=tuple(name for name in job.defaults if name not in growth.changes))


def _worded(value: int | str) -> str:
    return format_size(value) if isinstance(value, int) else value


def _more_memory(state: State, job: Job, queue: Queue, decisive: Exit, factor: float) -> dict[str, Any]:
    spec, size, shares = job.spec, size_by_options(job.spec), job.attempts[-1].allocation.shares
    on_host, tasks = _largest_host_mb(state, job, queue), max(share.tasks for share in shares)
    per_task = min(most_per_task(size, queue), on_host // tasks)

    def more(had: float, most: float) -> int:
        return int(max(had, min(math.ceil(had * factor), most)))

    wanted: dict[str, Any] = {}
    if spec.mem_mb:
        wanted["mem_mb"] = more(spec.mem_mb, per_task)
    if spec.mem_per_host_mb:
        wanted["mem_per_host_mb"] = more(spec.mem_per_host_mb, min(most_per_host(size, queue), on_host))
    if spec.mem_limit:
        limit = read_limit(spec.mem_limit)
        most = on_host // tasks if limit.per_task else on_host
        wanted["mem_limit"] = str(MemoryLimit(more(limit.size_mb, most), limit.per_task))
    if not wanted and spec.mem_per_host_mb is None and not any(map(reserves_memory, spec.requests)):
        # It named none, and was ended for what it had borrowed.
        used = max(decisive.peak_mem_mb, *(share.assured_mb for share in shares))
        wanted["mem_mb"] = int(min(math.ceil(used * factor / tasks), per_task)) or spec.mem_mb
    return {name: value for name, value in wanted.items() if value != getattr(spec, name)}


def _largest_host_mb(state: State, job: Job, queue: Queue) -> int:
    groups, spec = state.config.groups.hosts, job.spec
    for size, host in sorted(((worker.facts.mem_mb, name) for name, worker in state.workers.items()), reverse=True):
        allowed = all(not names or covers(names, groups, host) for names in (queue.hosts, spec.only_hosts))
        if allowed and not (spec.exclude_hosts and covers(spec.exclude_hosts, groups, host)):
            return size
    return 0
