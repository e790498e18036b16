"""The scheduler's decisions: the claim protocol, and the recheck of each decision against the facts.

The scheduler decides on a view that is always a little old. A batch is taken only under the current claim, in sequence
and for the current config. A decision whose own job has changed meanwhile is declined alone: it takes nothing, so those
behind it still hold, and no user can stop the others' jobs by changing their own. Any other that no longer holds starts
a new claim, which voids every batch still in flight and makes the scheduler drop all that it had charged tentatively.
"""

import math
from collections import Counter

from msgspec.structs import replace

from hasched.model import levels
from hasched.model.cluster import Worker
from hasched.model.commands import Claim, Decide, Done, Refusal, Result
from hasched.model.decisions import Binding, Capacity, Dispatch, Preempt, Resume
from hasched.model.hostlists import host_capacities
from hasched.model.jobs import Allocation, Attempt, Job, Share, Stop, Warned
from hasched.model.units import format_duration
from hasched.state import codes, lifecycle, usage
from hasched.state.actions import signalled
from hasched.state.charges import MILLIONTHS, Used, millionths
from hasched.state.handlers import handler
from hasched.state.lifecycle import event_time, noted, with_attempt
from hasched.state.store import State
from hasched.state.txn import Refused, Txn


@handler()
def claim(txn: Txn, command: Claim) -> Done:
    return Done(version=txn.new_claim(command.owner))


@handler()
def decide(txn: Txn, command: Decide) -> Result:
    header = txn.state.header
    if command.claim != header.claim.number or not header.claim.number or command.sequence < header.sequence:
        raise Refused("stale", f"batch {command.sequence} of claim {command.claim} is no longer current")
    if command.sequence > header.sequence:
        return _void(txn, f"batch {header.sequence} never arrived")
    if command.config_version != header.config_version:
        return _void(txn, f"the config is now version {header.config_version}")
    txn.head(sequence=header.sequence + 1)
    declined: dict[int, str] = {}
    for decision in command.decisions:
        if refusal := txn.atomically(_apply, decision):
            if refusal.code == "conflict" and txn.state.level >= levels.DECLINED_DECISIONS:
                assert not isinstance(decision, Capacity)
                declined[decision.job] = refusal.message
                continue
            if refusal.code == "internal" and isinstance(decision, Dispatch):
                txn.atomically(_give_up, decision.job)
            return _void(txn, refusal.message)
    return Done(count=len(command.decisions) - len(declined), skipped=declined)


def _void(txn: Txn, why: str) -> Refusal:
    txn.new_claim(txn.state.claim.owner, why)
    return Refusal("stale", why)


def _give_up(txn: Txn, id_: int) -> None:
    """The same decision would come again at once, and hold up every job behind it."""
    lifecycle.end(txn, lifecycle.own_record(txn, id_), "failed", "its dispatch failed; see the controller's log")


def _apply(txn: Txn, decision: Binding) -> None:
    match decision:
        case Dispatch():
            _dispatch(txn, decision)
        case Preempt():
            _preempt(txn, decision)
        case Resume():
            _resume(txn, decision)
        case Capacity():
            worker = txn.state.workers.get(decision.host)
            if worker and worker.derived != decision.amounts:
                txn.put("workers", worker.name, replace(worker, derived=decision.amounts))


def _stale(id_: int, why: str) -> Refused:
    return Refused("stale", f"job {id_}: {why}")


def _changed(id_: int, why: str) -> Refused:
    return Refused("conflict", f"job {id_}: {why}")


def _dispatch(txn: Txn, decision: Dispatch) -> None:
    state, allocation = txn.state, decision.allocation
    job = state.job(decision.job)
    if job is None or job.array is not None or job.state != "pending":
        raise _changed(decision.job, "it is not pending")
    if decision.attempt != len(job.attempts) + 1:
        raise _stale(job.id, f"attempt {decision.attempt} is not its next")
    if why := _why_not_ready(state, job, decision.revision):
        raise _changed(job.id, why)
    if why := _why_not_fit(state, job, allocation):
        raise _stale(job.id, why)
    attempt = Attempt(
        number=decision.attempt,
        started=event_time(job, txn.now),
        allocation=allocation,
        journals=tuple(state.workers[share.host].journal for share in allocation.shares),
        lease=state.config.cluster.lease if job.spec.on_lost == "fence" else None,
    )
    job = lifecycle.own_record(txn, job.id)
    lifecycle.save(txn, replace(job, state="running", attempts=(*job.attempts, attempt)))


def _why_not_ready(state: State, job: Job, revision: int) -> str | None:
    if revision != job.revision:
        return "it has been updated or requeued"
    if job.waits_for:
        return f"it waits for job {job.waits_for[0].job}"
    array = state.jobs[job.parent].array if job.parent else None
    if array and 0 < array.throttle <= array.counts.get("running", 0) + array.counts.get("suspended", 0):
        return f"its array already runs {array.throttle} elements"
    return None


def _why_not_fit(state: State, job: Job, allocation: Allocation) -> str | None:
    shares = allocation.shares
    if not shares or len({share.host for share in shares}) < len(shares):
        return "an allocation needs one share for each of its hosts"
    for share in shares:
        worker = state.workers.get(share.host)
        if worker is None or worker.state != "up" or worker.drain:
            return f"{share.host} takes no work"
        if state.level >= levels.WORKER_LEVELS and worker.facts.level < levels.worker_level(job.spec):
            return f"{share.host} runs a release that would ignore part of it"
        if lacking := _lacks(worker, state.used[share.host], job, share, state):
            return f"{share.host} has no room for its {lacking}"
    for name, amount in allocation.shared.items():
        resource = state.config.resources.get(name)
        total = resource.total if resource and resource.kind != "gauge" else None
        if not _fits(state.shared.get(name, 0), amount, total):
            return f"there is not enough {name}"
    return None


def _fits(used: int, amount: float, capacity: float | None) -> bool:
    room = math.inf if capacity is None else capacity * MILLIONTHS + 0.5
    return amount == 0 or (amount > 0 and used + millionths(amount) <= room)


def _lacks(worker: Worker, used: Used, job: Job, share: Share, state: State) -> str | None:
    facts, config = worker.facts, state.config
    if share.tasks < 1 or not 0 <= share.cpus <= facts.cpus - used.cpus:
        return "CPUs"
    if (mem_mb := share.mem_mb or share.assured_mb) and not 0 < mem_mb <= facts.mem_mb - used.mem_mb:
        return "memory"
    if share.assured_mb != (0 if share.mem_mb else levels.assured_per_cpu(facts) * share.cpus):
        return "CPUs' part of the memory"
    if len(set(share.cores)) < len(share.cores) or any(core in used.cores or core < 0 for core in share.cores):
        return "cores"
    if share.gpus and not _gpus_fit(worker, used, share):
        return "GPUs" if state.level >= levels.GPU_WORDING else "cards"
    if (group := job.spec.exclusion_group) and (
        (group, "host") in used.groups
        or (job.spec.exclusion_scope == "host" and (group, "gpu") in used.groups)
        or any((group, use.index) in used.groups for use in share.gpus)
    ):
        return f"exclusion group {group}"
    capacities = host_capacities(worker, config) if share.amounts else {}
    for name, amount in share.amounts.items():
        kind = config.resources[name].kind if name in config.resources else ""
        capacity = None if kind == "gauge" else capacities.get(name, 0.0 if kind == "counted" else None)
        if not _fits(used.millionths.get(name, 0), amount, capacity):
            return name
    return None


def _gpus_fit(worker: Worker, used: Used, share: Share) -> bool:
    gpus = {gpu.index: gpu for gpu in worker.facts.gpus}
    percent, mem_mb = Counter(used.gpu_percent), Counter(used.gpu_mem_mb)
    for use in share.gpus:
        gpu = gpus.get(use.index)
        percent[use.index] += use.percent
        mem_mb[use.index] += use.mem_mb
        if (
            gpu is None
            or min(use.percent, use.mem_mb) < 0
            or use.index in (used.gpu_users if use.exclusive else used.gpu_exclusive)
            or percent[use.index] > 100
            or 0 < gpu.mem_mb < mem_mb[use.index]
        ):
            return False
    return True


def _unstopped(state: State, id_: int, number: int) -> Job:
    job = state.jobs.get(id_)
    attempt = job.live_attempt if job else None
    if job is None or attempt is None or attempt.number != number or attempt.stop is not None:
        raise _changed(id_, f"attempt {number} has ended or is being stopped")
    return job


def _preempt(txn: Txn, decision: Preempt) -> None:
    job = _unstopped(txn.state, decision.job, decision.attempt)
    reason = f"{codes.PREEMPTED} by job {decision.by}"
    if decision.mode in ("requeue", "cancel"):
        order = Stop("preempt", reason, decision.grace, decision.signal, final=decision.mode == "cancel")
        job = with_attempt(job, stop=order)
        lifecycle.save(txn, noted(job, txn.now, reason))
    elif job.state != "running":
        raise _changed(job.id, "it is suspended already")
    elif decision.mode == "warn":
        job = with_attempt(signalled(job, decision.signal), warned=Warned(decision.by, txn.now + decision.grace))
        text = f"{reason}: signal {decision.signal} sent, to be suspended in {format_duration(decision.grace)}"
        lifecycle.save(txn, noted(job, txn.now, text))
    else:
        job = with_attempt(job, suspension="preempted", suspended_at=event_time(job, txn.now), warned=None)
        lifecycle.save(txn, noted(job, txn.now, f"suspended: {reason}", state="suspended"))


def _resume(txn: Txn, decision: Resume) -> None:
    job = _unstopped(txn.state, decision.job, decision.attempt)
    attempt = job.attempts[-1]
    if attempt.suspension not in ("preempted", "resuming") or attempt.suspended_at is None:
        raise _changed(job.id, "it does not wait to be resumed")
    for share in attempt.allocation.shares:
        used, facts = txn.state.used[share.host], txn.state.workers[share.host].facts
        if used.cpus + share.cpus > facts.cpus:
            raise _stale(job.id, f"{share.host} has no room for its CPUs")
        if share.assured_mb and used.mem_mb + share.assured_mb > facts.mem_mb:
            raise _stale(job.id, f"{share.host} has no room for its memory")
    now = event_time(job, txn.now)
    txn.spans += usage.suspension_span(job, now)
    paused = attempt.suspended_for + now - attempt.suspended_at
    job = with_attempt(job, suspension="", suspended_at=None, suspended_for=paused)
    lifecycle.save(txn, noted(job, now, "resumed", state="running"))
