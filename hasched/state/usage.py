"""What attempts cost: spans for the usage report, the decaying sums of fair share, and what budgets count."""

import math

import msgspec

from hasched.model import levels
from hasched.model.budgets import spent_after
from hasched.model.cluster import FairUsage
from hasched.model.config import Scheduler
from hasched.model.jobs import Attempt, Job
from hasched.state.rows import Span
from hasched.state.txn import Txn

_LN2 = 0.6931471805599453
_MOST = 1e200


def decay(age: float, half_life: float) -> float:
    """2 to the power of -age / half_life.

    `pow` and `exp` may differ in the last bit between C libraries, and replicas must not. This uses only the operations
    that IEEE 754 defines exactly.
    """
    if age <= 0 or half_life <= 0:
        return 1.0
    halvings = min(age / half_life, 2000.0)
    whole = math.floor(halvings)
    exponent, power = (whole - halvings) * _LN2, 1.0
    for term in range(18, 0, -1):
        power = 1.0 + power * exponent / term
    return math.ldexp(power, -whole)


def _span(job: Job, start: float, end: float, cpus: int, gpu_percent: int) -> Span:
    return Span(start, end, job.user, job.spec.project, job.spec.queue, cpus, gpu_percent)


def _cpus(attempt: Attempt) -> int:
    return sum(share.cpus for share in attempt.allocation.shares)


def suspension_span(job: Job, until: float) -> list[Span]:
    """What takes back the CPUs for the suspension that the last attempt is in, if any."""
    attempt = job.attempts[-1]
    since = attempt.suspended_at
    return [] if since is None or until <= since else [_span(job, since, until, -_cpus(attempt), 0)]


def spans_until(job: Job, until: float) -> list[Span]:
    """What the last attempt adds to the spans already recorded, if it ends then."""
    attempt = job.attempts[-1]
    percent = sum(use.percent for share in attempt.allocation.shares for use in share.gpus)
    whole = _span(job, attempt.started, max(until, attempt.started), _cpus(attempt), percent)
    return [whole, *suspension_span(job, until)]


def _running(attempt: Attempt, until: float) -> float:
    return max((attempt.suspended_at or until) - attempt.started - attempt.suspended_for, 0.0)


def weighted_cost(attempt: Attempt, scheduler: Scheduler, until: float) -> float:
    """What it counts for in fair share, if it ends then."""
    held, running, shares = until - attempt.started, _running(attempt, until), attempt.allocation.shares
    percent = sum(use.percent for share in shares for use in share.gpus)
    memory_gb = sum(share.mem_mb for share in shares) / 1024
    assured_gb = sum(share.assured_mb for share in shares) / 1024
    return (
        scheduler.weights.get("cpus", 0.0) * _cpus(attempt) * running
        + scheduler.weights.get("gpus", 0.0) * percent / 100 * held
        + scheduler.weights.get("mem", 0.0) * memory_gb * held
        + scheduler.weights.get("mem", 0.0) * assured_gb * running
    )


def charge_attempt(txn: Txn, job: Job, ended: float) -> None:
    """`job` is as it was just before its attempt ended."""
    attempt, scheduler = job.attempts[-1], txn.state.config.scheduler
    txn.spans += spans_until(job, ended)
    cost = weighted_cost(attempt, scheduler, ended)
    if not (cost > 0 or txn.state.config.budgets):
        return
    project = job.spec.project
    if txn.state.level >= levels.NAMED_PROJECTS:
        project = txn.state.projects.charged(project, job.user)
    key = msgspec.json.encode((project, job.user)).decode()
    old = txn.state.fair_usage.get(key) or FairUsage(project, job.user, 0.0, txn.now)
    value = old.value * decay(txn.now - old.time, scheduler.half_life) + cost
    if txn.state.config.budgets:
        spent = spent_after(
            old.spent,
            txn.state.config,
            job.spec.queue,
            attempt.allocation,
            (attempt.started, ended),
            _running(attempt, ended),
        )
        old = msgspec.structs.replace(old, spent=spent)
    txn.put("fair_usage", key, msgspec.structs.replace(old, value=min(value, _MOST), time=max(txn.now, old.time)))
