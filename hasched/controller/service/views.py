"""A stored job as clients see it: a row of a listing, the whole job with its event log, or just its outcome."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from hasched.controller.service.base import Caller
from hasched.model.api import Counts
from hasched.model.api.jobs import (
    ArrayView,
    AttemptView,
    DependencyView,
    ExitView,
    JobDetail,
    JobOutcome,
    JobView,
    ShareView,
    SpecView,
)
from hasched.model.decisions import Reason, Why
from hasched.model.jobs import ENDED, TRANSITIONS, WAITING, Attempt, Exit, Job, JobSpec, JobState, Note
from hasched.model.units import format_duration, format_signal
from hasched.state.codes import cancelled_by, outcome_code
from hasched.state.orders import hold_reason

ROW_COMMAND_CHARS = 1024
_HOSTS_NAMED = 8
_SHARES = tuple[ShareView, ...]
_NO_JOBS: Counts = dict.fromkeys(TRANSITIONS, 0)
_OUTCOMES = {
    "exited": "exited",
    "timeout": "reached its time limit",
    "memory": "ran out of memory",
    "launch_failed": "could not start",
    "host_failed": "was failed by the host before it started",
    "stopped": "was stopped",
    "fenced": "was killed when its lease ran out",
    "lost": "was lost",
}


def all_counts(counts: Mapping[JobState, int]) -> Counts:
    return {**_NO_JOBS, **counts}


def outcome(job: Job) -> JobOutcome:
    return JobOutcome(
        id=job.id,
        state=job.state,
        exit_code=job.exit_code,
        signal=job.signal,
        reason=job.reason,
        outcome_code=outcome_code(job),
    )


def known_reason(job: Job) -> Reason | None:
    """Why a job waits, as far as its record tells."""
    if job.state == "held":
        return Reason("held", job.reason or hold_reason(job) or "held until it is released")
    if job.state == "pending" and job.waits_for:
        ids = ", ".join(str(each.job) for each in job.waits_for[:5])
        return Reason("dependency", f"waits for job {ids}{', ...' if len(job.waits_for) > 5 else ''}")
    return None


def row(job: Job, caller: Caller, now: float, why: Why | None = None) -> JobView:
    command = _shortened(job.spec.command) if caller.may_read(job.user) else job.spec.command[:1]
    return JobView(**_fields(job, now, why), command=command)


def detail(
    job: Job, caller: Caller, now: float, why: Why | None = None, live: Iterable[Mapping[str, float]] = ()
) -> JobDetail:
    """`live` is what each of its hosts last measured."""
    read_rate, write_rate = _throughput(job, now, list(live))
    command = job.spec.command if caller.may_read(job.user) else job.spec.command[:1]
    return JobDetail(
        **_fields(job, now, why),
        command=command,
        spec=_twin(msgspec.structs.replace(job.spec, command=command), SpecView),
        attempts=tuple(_attempt(attempt, now) for attempt in job.attempts),
        waits_for=_twin(job.waits_for, tuple[DependencyView, ...]),
        story=tuple(sorted(_event_log(job), key=lambda note: note.time)),
        has_script=bool(job.script),
        read_rate=round(read_rate, 1),
        write_rate=round(write_rate, 1),
    )


def _throughput(job: Job, now: float, live: list[Mapping[str, float]]) -> tuple[float, float]:
    if job.live_attempt or not job.attempts:
        return sum(each["read_rate"] for each in live), sum(each["write_rate"] for each in live)
    exits, seconds = job.attempts[-1].exits, _elapsed(job.attempts[-1], now) or math.inf
    return sum(each.read_mb for each in exits) / seconds, sum(each.written_mb for each in exits) / seconds


def _twin(value: object, kind: Any) -> Any:
    return msgspec.convert(value, kind, from_attributes=True)


def _shortened(command: tuple[str, ...]) -> tuple[str, ...]:
    room = ROW_COMMAND_CHARS
    for count, word in enumerate(command):
        if len(word) >= room:
            return (*command[:count], word[:room] + "...")
        room -= len(word) + 1
    return command


def _fields(job: Job, now: float, why: Why | None) -> dict[str, Any]:
    spec, array = job.spec, job.array
    last = job.attempts[-1] if job.attempts and job.state not in WAITING else None
    stop = last.stop if last and last.ended is None else None
    reason = ((why and why.reason) or known_reason(job)) if job.state in WAITING else None
    tasks, cpus, mem_mb, gpus = _allocated(last) if last else _asked(spec)
    return {
        "id": job.id,
        "label": f"{job.parent}_{job.index}" if job.parent else str(job.id),
        "name": spec.name,
        "user": job.user,
        "queue": spec.queue,
        "project": spec.project,
        "state": job.state,
        "exit_code": job.exit_code,
        "signal": job.signal,
        "reason": reason.text if reason else stop.reason if stop else job.reason,
        "reason_code": reason.code if reason else "",
        "outcome_code": outcome_code(job),
        "cancelled_by": cancelled_by(job),
        "attempt": job.attempts[-1].number if job.attempts else 0,
        "allocation": _shares(last) if last else (),
        "stopping": stop is not None,
        "submitted": job.submitted,
        "started": last.started if last else None,
        "ended": job.ended,
        "elapsed": _elapsed(last, now) if last else 0.0,
        "time_limit": spec.time_limit,
        "priority": spec.priority,
        "tasks": tasks,
        "cpus": cpus,
        "mem_mb": mem_mb,
        "gpus": gpus,
        "hosts": len(last.allocation.shares) if last else spec.hosts or -(-tasks // (spec.tasks_per_host or tasks)),
        "peak_mem_mb": max((each.peak_mem_mb for each in last.exits), default=0) if last else 0,
        "cpu_seconds": sum((each.cpu_seconds for each in last.exits), 0.0) if last else 0.0,
        "cwd": spec.chdir or spec.cwd,
        "submit_host": spec.submit_host,
        "comment": spec.comment,
        "array": array
        and ArrayView(indexes=spec.array, size=array.size, throttle=array.throttle, counts=all_counts(array.counts)),
        "parent": job.parent or None,
        "index": job.index,
    }


def _shares(attempt: Attempt) -> tuple[ShareView, ...]:
    shares: tuple[ShareView, ...] = _twin(attempt.allocation.shares, _SHARES)
    return shares


def _allocated(attempt: Attempt) -> tuple[int, int, int, int]:
    tasks = cpus = mem_mb = gpus = 0
    for share in attempt.allocation.shares:
        tasks, cpus, mem_mb, gpus = (
            tasks + share.tasks,
            cpus + share.cpus,
            mem_mb + share.mem_mb,
            gpus + len(share.gpus),
        )
    return tasks, cpus, mem_mb, gpus


def _asked(spec: JobSpec) -> tuple[int, int, int, int]:
    hosts = spec.hosts or 1
    tasks = spec.tasks or hosts * (spec.tasks_per_host or 1)
    mem_mb = tasks * (spec.mem_mb or 0) + hosts * (spec.mem_per_host_mb or 0)
    return tasks, tasks * (spec.cpus or 1), mem_mb, tasks * spec.gpus + hosts * spec.gpus_per_host


def _elapsed(attempt: Attempt, now: float) -> float:
    """Never negative, though the leaders who stamped its start and its end may disagree about the time."""
    end = attempt.ended or attempt.suspended_at or now
    return round(max(0.0, end - attempt.started - attempt.suspended_for), 6)


def _attempt(attempt: Attempt, now: float) -> AttemptView:
    return AttemptView(
        number=attempt.number,
        started=attempt.started,
        ended=attempt.ended,
        elapsed=_elapsed(attempt, now),
        allocation=_shares(attempt),
        shared=attempt.allocation.shared,
        exits=_twin(attempt.exits, tuple[ExitView, ...]),
        stop_reason=attempt.stop.reason if attempt.stop else "",
        suspension=attempt.suspension,
    )


def _event_log(job: Job) -> Iterator[Note]:
    """In the order that holds among lines of the same moment."""
    yield Note(job.submitted, f"submitted by {job.user} to the queue {job.spec.queue}")
    for attempt in job.attempts:
        hosts = [share.host for share in attempt.allocation.shares]
        more = f" and {len(hosts) - _HOSTS_NAMED} more" if len(hosts) > _HOSTS_NAMED else ""
        yield Note(attempt.started, f"attempt {attempt.number} started on {', '.join(hosts[:_HOSTS_NAMED])}{more}")
        if attempt.ended is not None:
            yield Note(attempt.ended, _ending(attempt))
    yield from job.notes
    if job.state in ENDED and job.ended is not None:
        last = max((job.ended, *(attempt.ended or 0 for attempt in job.attempts[-1:])))
        yield Note(last, f"ended as {job.state}" + (f": {job.reason}" if job.reason else ""))


def _ending(attempt: Attempt) -> str:
    after = f"after {format_duration(_elapsed(attempt, attempt.started))}"
    if not attempt.exits:
        return f"attempt {attempt.number} ended {after}"
    cause = next((each for each in attempt.exits if each.outcome != "stopped"), attempt.exits[0])
    where = f" on {cause.host}" if len(attempt.allocation.shares) > 1 else ""
    reason = cause.reason or (attempt.stop.reason if attempt.stop and cause.outcome == "stopped" else "")
    text = f"attempt {attempt.number} {_OUTCOMES[cause.outcome]}{where} {after}{_status(cause)}"
    return f"{text}: {reason}" if reason else text


def _status(exit_: Exit) -> str:
    if exit_.signal:
        return f", by signal {format_signal(exit_.signal)}"
    return "" if exit_.exit_code is None else f", with code {exit_.exit_code}"
