"""A job's steps and its use of resources, as clients see them.

Those of an ended attempt are in its exits. Those of a live one are asked of its hosts, which may not answer in time.
"""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from hasched.controller.parts import Parts
from hasched.controller.workers.steps import ask_all, keeps_steps
from hasched.model.api.steps import JobSteps, JobUse, StepHistoryView
from hasched.model.jobs import WAITING, Attempt, Exit, Job, StepHistory, StepRecord
from hasched.model.launch import AttemptUsage, Failure, ListSteps, Reply, Request, StepList
from hasched.model.steps import total

PATIENCE = 3.0
_NONE = StepHistory()


def recorded(attempt: Attempt | None) -> StepHistory:
    for each in attempt.exits if attempt else ():
        if each.steps:
            return each.steps
    return _NONE


def use_of(parts: Sequence[Exit | AttemptUsage]) -> JobUse:
    """From a word of each host."""
    busy = [each.gpu_percent for each in parts if each.gpu_percent is not None]
    return JobUse(
        cpu_seconds=round(sum((each.cpu_seconds for each in parts), 0.0), 3),
        mem_mb=sum(each.mem_mb for each in parts if isinstance(each, AttemptUsage)),
        peak_mem_mb=max((each.peak_mem_mb for each in parts), default=0),
        summed_peaks_mb=sum(each.peak_mem_mb for each in parts),
        gpu_percent=round(sum(busy) / len(busy), 1) if busy else None,
        gpu_mem_mb=max((each.gpu_mem_mb for each in parts), default=0),
    )


async def ask_hosts(parts: Parts, job: Job, *, every: bool) -> dict[str, StepList]:
    """The first host, or with `every` all. Those that are older, away or slow are left out."""
    attempt = job.live_attempt
    if attempt is None or not keeps_steps(parts.replica.state, attempt):
        return {}

    async def call(host: str, request: Request) -> Reply:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                return await parts.hub.call(host, request)
        return Failure("unavailable", f"{host} does not answer")

    deadline, exited = asyncio.get_running_loop().time() + PATIENCE, {each.host for each in attempt.exits}
    hosts = [share.host for share in attempt.allocation.shares[: None if every else 1] if share.host not in exited]
    replies = await ask_all(call, hosts, ListSteps(job=job.id, attempt=attempt.number))
    return {host: reply for host, reply in zip(hosts, replies, strict=True) if isinstance(reply, StepList)}


def steps_of(parts: Parts, job: Job, lists: dict[str, StepList]) -> JobSteps:
    """`lists` is what its hosts have just said."""
    if not job.attempts or job.state in WAITING:
        return JobSteps(job=job.id, steps=StepHistoryView(), used=use_of([]), interactive=False, answered=True)
    attempt = job.attempts[-1]
    first = attempt.allocation.shares[0].host
    lists = {host: each for host, each in lists.items() if each.usage and each.usage.attempt == attempt.number}
    words: dict[str, Exit | AttemptUsage] = {**parts.hub.last_usage(job)}
    words |= {host: each.usage for host, each in lists.items() if each.usage}
    words |= {each.host: each for each in attempt.exits}
    is_over = isinstance(words.get(first), Exit)
    history = lists[first].history if first in lists and not is_over else recorded(attempt)
    records = tuple(_as_shown(record, attempt, lists) for record in history.records)
    return JobSteps(
        job=job.id,
        steps=msgspec.convert(replace(history, records=records), StepHistoryView, from_attributes=True),
        used=use_of(list(words.values())),
        interactive=bool(job.spec.interactive),
        answered=is_over or first in lists or not keeps_steps(parts.replica.state, attempt),
    )


def _as_shown(record: StepRecord, attempt: Attempt, lists: dict[str, StepList]) -> StepRecord:
    if record.used is None:
        parts = [each.parts[record.number] for each in lists.values() if record.number in each.parts]
        record = replace(record, used=total(parts) if len(parts) == record.host_count else None)
    ended = None if record.ended is None else attempt.started + record.ended
    return replace(record, started=attempt.started + record.started, ended=ended)
