"""A stored job as clients see it: a row of a listing, the whole job with its event log, or just its outcome."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict, astuple

from hasched.controller.service.base import Caller
from hasched.controller.service.steps import recorded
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
from hasched.model.api.steps import JobSteps
from hasched.model.decisions import Reason, Why
from hasched.model.given import for_others
from hasched.model.jobs import ENDED, TRANSITIONS, WAITING, Array, Attempt, Exit, Job, JobSpec, JobState, Note
from hasched.model.units import format_duration, format_signal
from hasched.state.codes import cancelled_by, outcome_code
from hasched.state.orders import hold_reason
from hasched.state.waits import some_waits

ROW_COMMAND_CHARS = 1024
_HOSTS_NAMED = 8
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
        ids = ", ".join(str(each.job) for each in some_waits(job)[:5])
        return Reason("dependency", f"waits for job {ids}{', ...' if len(job.waits_for) > 5 else ''}")
    return None


def row(job: Job, caller: Caller, now: float, why: Why | None = None, entry: str = "") -> JobView:
    command, as_given = _visible(job, caller)
    return _view(job, _shortened(command), as_given, now, why, entry)


def _visible(job: Job, caller: Caller) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of its command and its options as given."""
    spec = job.spec
    if caller.may_read(job.user):
        return spec.command, spec.as_given
    return spec.command[:1], spec.as_given and for_others(spec.as_given)


def detail(
    job: Job,
    caller: Caller,
    now: float,
    steps: JobSteps,
    why: Why | None = None,
    live: Iterable[Mapping[str, float]] = (),
    entry: str = "",
) -> JobDetail:
    """`live` is what each of its hosts last measured."""
    read_rate, write_rate = _throughput(job, now, list(live))
    command, as_given = _visible(job, caller)
    return JobDetail(
        **asdict(_view(job, command, as_given, now, why, entry)),
        spec=_twin(msgspec.structs.replace(job.spec, command=command, as_given=as_given, lines=()), SpecView),
        attempts=tuple(_attempt(attempt, now) for attempt in job.attempts),
        waits_for=_twin(job.waits_for, tuple[DependencyView, ...]),
        story=tuple(sorted(_event_log(job), key=lambda note: note.time)),
        has_script=bool(job.script),
        steps=steps.steps,
        used=steps.used,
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


def _view(
    job: Job, command: tuple[str, ...], as_given: tuple[str, ...], now: float, why: Why | None, entry: str
) -> JobView:
    """The fields go by position, since passing so many by name would be a tenth of all that a long listing costs."""
    spec, array = job.spec, job.array
    last = job.attempts[-1] if job.attempts and job.state not in WAITING else None
    stop = last.stop if last and last.ended is None else None
    reason = ((why and why.reason) or known_reason(job)) if job.state in WAITING else None
    steps = recorded(last)
    tasks, cpus, mem_mb, gpus = _allocated(last) if last else _asked(spec)
    peak_mem_mb, cpu_seconds = 0, 0.0
    for each in last.exits if last else ():
        peak_mem_mb, cpu_seconds = max(peak_mem_mb, each.peak_mem_mb), cpu_seconds + each.cpu_seconds
    return JobView(
        job.id,
        f"{job.parent}_{job.index}" if job.parent else str(job.id),
        spec.name,
        job.user,
        spec.queue,
        spec.project,
        job.state,
        job.exit_code,
        job.signal,
        reason.text if reason else stop.reason if stop else job.reason,
        reason.code if reason else "",
        outcome_code(job),
        cancelled_by(job),
        job.attempts[-1].number if job.attempts else 0,
        _shares(last) if last else (),
        stop is not None,
        job.submitted,
        last.started if last else None,
        job.ended,
        _elapsed(last, now) if last else 0.0,
        spec.time_limit,
        spec.priority,
        tasks,
        cpus,
        mem_mb,
        gpus,
        len(last.allocation.shares) if last else spec.hosts or -(-tasks // (spec.tasks_per_host or tasks)),
        peak_mem_mb,
        cpu_seconds,
        steps.count,
        steps.exit_code,
        steps.signal,
        command,
        spec.chdir or spec.cwd,
        spec.submit_host,
        spec.comment,
        spec.qos,
        as_given,
        job.state == "held" and bool(job.halted_by),
        _array(spec, array) if array else None,
        job.parent or None,
        job.index,
        entry,
    )


def _array(spec: JobSpec, array: Array) -> ArrayView:
    return ArrayView(indexes=spec.array, size=array.size, throttle=array.throttle, counts=all_counts(array.counts))


def _shares(attempt: Attempt) -> tuple[ShareView, ...]:
    """Only a share with GPUs holds other records, and needs the conversion that costs as much as all else of a row."""
    shares = attempt.allocation.shares
    return tuple([_twin(share, ShareView) if share.gpus else ShareView(*astuple(share)) for share in shares])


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
        exits=_twin([_without_records(each) for each in attempt.exits], tuple[ExitView, ...]),
        stop_reason=attempt.stop.reason if attempt.stop else "",
        suspension=attempt.suspension,
    )


def _without_records(exit_: Exit) -> Exit:
    replace = msgspec.structs.replace
    return replace(exit_, steps=replace(exit_.steps, records=())) if exit_.steps else exit_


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
