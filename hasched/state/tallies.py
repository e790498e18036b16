"""What an array keeps of its elements' ends, so that summing up a million of them reads one record.

An element is counted in when it ends, and out again when it is requeued. Amounts fall into bins, eight to each
doubling. A bin keeps its highest amount, so every figure was measured, and is at most an eighth above the true one.
"""

from typing import TypeVar

from hasched.model.jobs import Bins, Cause, Job, Tally

EXAMPLES = 3
_BIN_BITS = 4
_BY_OUTCOME = {"memory": "out_of_memory", "launch_failed": "launch_failed", "host_failed": "host_failed"}

K = TypeVar("K", int, str)
V = TypeVar("V")


def cause_of(job: Job) -> str:
    """An outcome code, and after a space the exit code or signal where that tells causes apart."""
    outcomes = [each.outcome for each in job.attempts[-1].exits]
    if job.state != "failed":
        return "time_limit" if job.state == "timeout" else "lease_expired" if "fenced" in outcomes else "host_lost"
    if code := next((code for outcome, code in _BY_OUTCOME.items() if outcome in outcomes), ""):
        return code
    if set(outcomes) == {"stopped"}:
        return "preempted"
    if job.signal:
        return f"signal {job.signal}"
    return "no_status" if job.exit_code is None else f"exit_code {job.exit_code}"


def counted(tally: Tally, job: Job, step: int) -> Tally:
    """With an element that has ended counted in (1) or out (-1). A cancelled one says nothing of what is needed."""
    if job.state == "cancelled" or not job.attempts or (attempt := job.attempts[-1]).ended is None:
        return tally
    milliseconds = max(0, round(1000 * (attempt.ended - attempt.started - attempt.suspended_for)))
    peak = max((each.peak_mem_mb for each in attempt.exits), default=0)
    shares, causes, starved, cut_off = attempt.allocation.shares, tally.causes, tally.starved_mb, tally.cut_off_ms
    if job.state != "done":
        causes = _with_cause(causes, cause := cause_of(job), job.id, step)
        if cause == "out_of_memory":
            starved = _binned(starved, max(peak, *(share.mem_mb for share in shares)), step)
        elif cause == "time_limit":
            cut_off = _binned(cut_off, milliseconds, step)
    return Tally(
        causes=causes,
        run_ms=_binned(tally.run_ms, milliseconds, step) if job.state == "done" else tally.run_ms,
        peak_mb=_binned(tally.peak_mb, peak, step) if peak else tally.peak_mb,
        starved_mb=starved,
        cut_off_ms=cut_off,
        tasks=min(tally.tasks or 2**31, max(share.tasks for share in shares)),
    )


def _with_cause(causes: dict[str, Cause], name: str, id_: int, step: int) -> dict[str, Cause]:
    old = causes.get(name, Cause(0))
    examples = (*old.examples, id_)[:EXAMPLES] if step > 0 else tuple(each for each in old.examples if each != id_)
    return _set(causes, name, Cause(old.count + step, examples) if old.count + step > 0 else None)


def _binned(bins: Bins, amount: int, step: int) -> Bins:
    dropped = max(amount.bit_length() - _BIN_BITS, 0)
    lowest = amount >> dropped << dropped
    count, highest = bins.get(lowest, (0, 0))
    return _set(bins, lowest, (count + step, max(highest, amount)) if count + step > 0 else None)


def _set(old: dict[K, V], key: K, value: V | None) -> dict[K, V]:
    if value is None:
        return {other: kept for other, kept in old.items() if other != key}
    return old | {key: value}
