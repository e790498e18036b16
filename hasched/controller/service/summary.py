"""An array's tally as a summary, with the request that would have been right. No I/O."""

import math
from collections.abc import Iterator, Mapping
from typing import cast

from hasched.controller.service.views import all_counts
from hasched.model.api.sweeps import FailedElement, FailureGroup, Spread, SweepSummary
from hasched.model.codes import OutcomeCode
from hasched.model.config import Queue
from hasched.model.jobs import Bins, Cause, Job, JobSpec, Tally
from hasched.model.queuebounds import most_per_host, most_per_task, size_by_options
from hasched.model.units import format_duration, format_signal, format_size

MEMORY_MARGIN, TIME_MARGIN, AFTER_RUNNING_OUT = 1.2, 1.5, 2
_SIZE_STEPS = ((512, 64), (4096, 256), (math.inf, 1024))
_TIME_STEPS = ((600, 60), (3600, 300), (6 * 3600, 1800), (math.inf, 3600))
"""Up to each amount, the step to which advice is rounded up."""
_OPTIONS = {"mem_mb": "--mem", "mem_per_host_mb": "--mem-per-host", "time_limit": "--time"}
_CAUSES = {
    "out_of_memory": "ran out of memory",
    "time_limit": "reached the time limit",
    "launch_failed": "could not start",
    "host_failed": "a host could not start it",
    "preempted": "preempted",
    "no_status": "ended with no known status",
    "host_lost": "lost with its host",
    "lease_expired": "its lease ran out",
}


def summary(job: Job, tally: Tally, queue: Queue, examples: Mapping[int, FailedElement]) -> SweepSummary:
    assert job.array is not None
    spec, advice = job.spec, dict(_advice(job.spec, tally, queue))
    causes = sorted(tally.causes.items(), key=lambda pair: (-pair[1].count, pair[0]))
    options = (
        f"{_OPTIONS[name]} {format_duration(value, exact=True) if name == 'time_limit' else format_size(value, True)}"
        for name, value in advice.items()
    )
    return SweepSummary(
        job=job.id,
        size=job.array.size,
        counts=all_counts(job.array.counts),
        failures=tuple(_group(name, cause, examples) for name, cause in causes),
        run_time=_spread(tally.run_ms, 1000),
        time_limit=spec.time_limit,
        peak_mem_mb=_spread(tally.peak_mb, 1),
        asked_mem_mb=max((spec.mem_mb or 0) * (tally.tasks or 1), spec.mem_per_host_mb or 0) or None,
        advice=advice,
        advice_options=" ".join(options),
        advice_is_guess=bool(tally.starved_mb or tally.cut_off_ms),
    )


def _group(name: str, cause: Cause, examples: Mapping[int, FailedElement]) -> FailureGroup:
    code, _, number = name.partition(" ")
    signal = int(number) if code == "signal" else None
    return FailureGroup(
        code=cast(OutcomeCode, code),
        exit_code=int(number) if code == "exit_code" else None,
        signal=signal,
        text=_CAUSES.get(code) or (f"killed by signal {format_signal(signal)}" if signal else f"exit code {number}"),
        count=cause.count,
        examples=tuple(examples[id_] for id_ in cause.examples if id_ in examples),
    )


def _spread(bins: Bins, unit: int) -> Spread | None:
    if not (total := sum(count for count, _ in bins.values())):
        return None

    def at(part: float) -> float:
        left, ordered = max(math.ceil(part * total), 1), iter(sorted(bins.items()))
        while left > 0:
            count, highest = next(ordered)[1]
            left -= count
        return highest / unit

    return Spread(count=total, least=at(0), median=at(0.5), high=at(0.95), most=at(1))


def _highest(bins: Bins) -> int:
    return bins[max(bins)][1] if bins else 0


def _rounded(amount: float, steps: tuple[tuple[float, int], ...]) -> int:
    step = next(step for most, step in steps if amount <= most)
    return max(math.ceil(amount / step), 1) * step


def _advice(spec: JobSpec, tally: Tally, queue: Queue) -> Iterator[tuple[str, float]]:
    """Elements that all failed by themselves may have done so before they needed much, and so give none."""
    if not (tally.run_ms or tally.starved_mb or tally.cut_off_ms):
        return
    size = size_by_options(spec)
    if memory := max(MEMORY_MARGIN * _highest(tally.peak_mb), AFTER_RUNNING_OUT * _highest(tally.starved_mb)):
        if spec.mem_per_host_mb is not None:
            yield "mem_per_host_mb", int(min(_rounded(memory, _SIZE_STEPS), most_per_host(size, queue)))
        else:
            yield "mem_mb", int(min(_rounded(memory / tally.tasks, _SIZE_STEPS), most_per_task(size, queue)))
    if tally.run_ms or tally.cut_off_ms:
        # One that is cut off takes a moment to end, which must not round the advice up by a whole step.
        seconds = max(
            TIME_MARGIN * _highest(tally.run_ms) / 1000, AFTER_RUNNING_OUT * (_highest(tally.cut_off_ms) // 1000)
        )
        yield "time_limit", min(_rounded(seconds, _TIME_STEPS), queue.max_time or math.inf)
