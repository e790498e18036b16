"""The end of an attempt: collecting its hosts' exits, and what then becomes of the job.

One exit is *decisive*: the first to arrive that is a failure, or that comes from the host that runs the command of a
`once` or `mpi` job. It settles the outcome, and the other hosts are told to stop. The job moves on only when every host
has reported or is lost, since until then its processes may still hold the allocation. After an outage the reports come
in any order, so a command that turns out to have ended by itself can still have the last word.
"""

from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import asdict, replace

from hasched.model import levels
from hasched.model.cluster import Worker
from hasched.model.jobs import MAX_STEP_RECORDS, Attempt, Exit, Job, JobState, Stop
from hasched.state import growth, learning, lifecycle, notices, orders, usage
from hasched.state.awaiting import AWAITING
from hasched.state.lifecycle import event_time, noted, with_attempt
from hasched.state.store import State
from hasched.state.txn import Txn, clip

MAX_RUN_SECONDS = 20 * 365 * 86400.0
PROLOG_TRIES = 10
LONE_PROLOG_TRIES = 3
"""On one host in a row, before the job is held: where there are other hosts to wait for, and where there are none."""


class _Verdict(NamedTuple):
    state: JobState
    reason: str = ""
    again: bool = False
    """A policy asks for another attempt; `state` holds if there may be none."""
    retry: bool = False


def open_share(state: State, id_: int, number: int, host: str) -> tuple[Job, str] | None:
    """The job and the journal that may run it there, if that attempt is live and the host has yet to report."""
    if id_ not in state.on_worker[host] or (attempt := state.jobs[id_].attempts[-1]).number != number:
        return None
    at = next(at for at, share in enumerate(attempt.allocation.shares) if share.host == host)
    return state.jobs[id_], attempt.journals[at]


def record_exit(txn: Txn, job: Job, exit_: Exit) -> None:
    attempt = job.attempts[-1]
    exit_ = replace(exit_, reason=clip(exit_.reason))
    if exit_.steps:
        exit_ = replace(exit_, steps=replace(exit_.steps, records=exit_.steps.records[:MAX_STEP_RECORDS]))
        job = replace(job, attempts=tuple(map(_without_step_records, job.attempts)))
    job = with_attempt(job, exits=(*attempt.exits, exit_))
    if exit_.outcome == "host_failed" and not exit_.passing:
        _drain_unhealthy(txn, exit_)
    if len(attempt.exits) + 1 == len(attempt.allocation.shares):
        decisive = last_word(job)
        _settle(txn, job, decisive, _verdict(job, attempt.stop, decisive, txn.state.level))
        return
    if attempt.stop is None and _is_decisive(job, exit_):
        lost = exit_.outcome in ("lost", "fenced", "stopped")
        reason = f"its part on {exit_.host} {'was lost' if lost else 'has ended'}"
        job = with_attempt(job, stop=Stop("lost" if lost else "finish", reason, txn.state.config.cluster.kill_grace))
    lifecycle.save(txn, job)


def _without_step_records(attempt: Attempt) -> Attempt:
    """A job may have a thousand attempts, and only the last one's steps are shown."""
    if not any(each.steps and each.steps.records for each in attempt.exits):
        return attempt
    exits = (replace(each, steps=each.steps and replace(each.steps, records=())) for each in attempt.exits)
    return replace(attempt, exits=tuple(exits))


def abandon(txn: Txn, job: Job, reason: str, *, again: bool = False) -> None:
    """Ends a live job as lost, or with `again` puts it back in the queue, whatever its policy."""
    attempt = job.attempts[-1]
    silent = [share.host for share in attempt.allocation.shares if job.id in txn.state.on_worker[share.host]]
    exits = [Exit(job.id, attempt.number, host, "lost", reason=reason) for host in silent]
    job = with_attempt(job, exits=(*attempt.exits, *exits), stop=None)
    _settle(txn, job, exits[0], _Verdict("lost", reason, again))


def drain(txn: Txn, worker: Worker, reason: str, by: str) -> None:
    drained = replace(worker, drain=clip(reason), drained_by=by)
    txn.put("workers", worker.name, drained)
    if not worker.drain:
        notices.host_drained(txn, drained)


def _drain_unhealthy(txn: Txn, exit_: Exit) -> None:
    worker = txn.state.workers.get(exit_.host)
    if worker and not worker.drain:
        drain(txn, worker, f"job {exit_.job} could not start: {exit_.reason or 'the host failed'}", "")


def _succeeded(exit_: Exit) -> bool:
    return exit_.outcome == "exited" and exit_.exit_code == 0


def _is_decisive(job: Job, exit_: Exit) -> bool:
    if job.spec.launch == "each":
        return not _succeeded(exit_)
    if exit_.host == job.attempts[-1].allocation.shares[0].host:
        return True
    return exit_.outcome != "exited" or bool(exit_.exit_code)


def last_word(job: Job) -> Exit:
    """The exit that decides the last attempt, once all its hosts have reported."""
    attempt = job.attempts[-1]
    first = next((each for each in attempt.exits if _is_decisive(job, each)), attempt.exits[0])
    own = next(each for each in attempt.exits if each.host == attempt.allocation.shares[0].host)
    if job.spec.launch == "each" or own.outcome != "exited" or first.outcome == "memory":
        return first
    # The loss of another host may be why the command failed. A time limit would have caught the command too.
    return own if _succeeded(own) or first.outcome == "timeout" else first


def _may_have_started(job: Job) -> bool:
    """Whether the command may have run on any host, now that all have reported."""
    attempt = job.attempts[-1]
    return any(
        each.outcome != "host_failed" and (each.ran_for is not None or each.outcome == "lost")
        for each in attempt.exits
        if job.spec.launch == "each" or each.host == attempt.allocation.shares[0].host
    )


def _settle(txn: Txn, job: Job, decisive: Exit, verdict: _Verdict) -> None:
    attempt = job.attempts[-1]
    ended = event_time(job, _end_time(attempt, txn.now))
    usage.charge_attempt(txn, job, ended)
    suspended_for = attempt.suspended_for + ended - attempt.suspended_at if attempt.suspended_at else None
    job = with_attempt(job, ended=ended)
    if suspended_for is not None:
        job = with_attempt(job, suspension="", suspended_at=None, suspended_for=suspended_for)
    learning.learn(txn, job, decisive)
    by_person = attempt.stop is not None and attempt.stop.then == "requeue"
    if upcoming := job.upcoming:
        job = replace(job, upcoming=None, **(asdict(upcoming) if by_person else {}))
    more = growth.growth_after(txn.state, job, decisive) if verdict.state in ("failed", "timeout") else None
    if more and attempt.number < txn.state.config.cluster.max_attempts:
        job = noted(growth.grown(job, more), ended, more.note)
        verdict = verdict._replace(again=True, retry=True) if more.changes else verdict
    reason = verdict.reason
    if verdict.again and txn.state.level >= levels.HOLD_UNSTARTABLE and (why := _unstartable(txn.state, job, decisive)):
        held = clip(f"{why}; `hasched release` tries again. {reason}")
        lifecycle.save(txn, noted(job, ended, f"held: {held}", state="held", reason=held))
        return
    if by_person or (verdict.again and attempt.number < txn.state.config.cluster.max_attempts):
        retried = 0 if by_person else job.retried + verdict.retry
        job = noted(job, ended, f"back in the queue: {reason}", state="pending", retried=retried)
        if attempt.held and not by_person:
            job = replace(job, state="held", reason=orders.hold_reason(job))
        elif job.halted_by:
            job = replace(job, state="held", reason=orders.STILL_SUSPENDED)
        elif attempt.stop and attempt.stop.hold:
            job = replace(job, state="held")
        elif attempt.inherited and not by_person and _has_unheard_workers(txn.state):
            job = replace(job, state="held", reason=AWAITING)
        lifecycle.save(txn, job)
        return
    if verdict.again:
        reason += f"; it has had {attempt.number} attempts, the most that max_attempts allows"
    if verdict.state == "done" and attempt.stop and attempt.stop.as_done:
        decisive = replace(decisive, exit_code=0, signal=None)
    final = replace(job, state=verdict.state, exit_code=decisive.exit_code, signal=decisive.signal, ended=ended)
    lifecycle.save(txn, replace(final, reason=clip(reason)))


def _has_unheard_workers(state: State) -> bool:
    if (recovery := state.header.recovery) is None:
        return False
    return bool(recovery.unheard) or any(worker.testimony == "awaited" for worker in state.workers.values())


def _unstartable(state: State, job: Job, decisive: Exit) -> str:
    """Why a job that a host could not start should wait for a person, if it should."""
    number, most = job.attempts[-1].number, state.config.cluster.max_attempts
    if decisive.outcome != "host_failed" or number > most or (job.spec.on_lost == "fail" and _may_have_started(job)):
        return ""
    failed = ([each.host for each in attempt.exits if each.fault == "prolog"] for attempt in reversed(job.attempts))
    tries = list(takewhile(bool, failed))
    if len(hosts := {host for each in tries for host in each}) > 1:
        return f"its prolog failed on {len(hosts)} hosts"
    if len(tries) >= (PROLOG_TRIES if len(state.workers) > 1 else LONE_PROLOG_TRIES):
        return f"its prolog failed {len(tries)} times"
    return f"it has had {number} attempts, the most that max_attempts allows" if number == most else ""


def _end_time(attempt: Attempt, now: float) -> float:
    """By the workers' own measure where all have one, so that a late report or a wrong clock stretches nothing."""
    lengths = [each.ran_for for each in attempt.exits if each.ran_for is not None]
    if len(lengths) < len(attempt.exits):
        return now
    return attempt.started + min(max(lengths), MAX_RUN_SECONDS)


def _verdict(job: Job, stop: Stop | None, exit_: Exit, level: int) -> _Verdict:
    if stop and stop.then in ("cancel", "requeue"):
        return _Verdict("done" if stop.as_done else "cancelled", stop.reason)
    # A victim that ended by itself before the order reached it keeps its own outcome.
    if stop and stop.then == "preempt" and exit_.outcome == "stopped":
        once = level >= levels.NO_REQUEUE and job.spec.flavor == "slurm" and job.spec.on_lost == "fail"
        return _Verdict("cancelled", stop.reason) if stop.final else _Verdict("failed", stop.reason, again=not once)
    if _succeeded(exit_):
        return _Verdict("done")
    where = f" on {exit_.host}" if len(job.attempts[-1].allocation.shares) > 1 else ""
    retry = job.retried < job.spec.retries
    match exit_.outcome:
        case "timeout":
            return _Verdict("timeout", exit_.reason or "it reached its time limit")
        case "host_failed":
            reason = f"{exit_.host} could not start it: {exit_.reason or 'no reason given'}"
            if job.spec.on_lost != "fail" or not _may_have_started(job):
                return _Verdict("failed", reason, again=True)
            state: JobState = "lost" if level >= levels.HOSTS_TROUBLE else "failed"
            return _Verdict(state, f"{reason}; it had started on another host", again=retry, retry=retry)
        case "fenced":
            return _Verdict("lost", exit_.reason or f"its lease ran out on {exit_.host}", again=True)
        case "lost" | "stopped":
            reason = exit_.reason or f"its processes on {exit_.host} were lost"
            unstarted = level >= levels.HOSTS_TROUBLE and exit_.outcome == "lost" and not _may_have_started(job)
            return _Verdict("lost", reason, again=unstarted or job.spec.on_lost != "fail")
    return _Verdict("failed", (exit_.reason or _failure(exit_)) + where, again=retry, retry=retry)


def _failure(exit_: Exit) -> str:
    if exit_.outcome != "exited":
        return "it went over its memory" if exit_.outcome == "memory" else "it could not be launched"
    if exit_.signal:
        return f"killed by signal {exit_.signal}"
    return "it ended with no known status" if exit_.exit_code is None else f"exit code {exit_.exit_code}"
