"""How each event changes the world. An event is checked before anything is changed, so a bad one leaves no trace."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from hasched.core.world.runs import Run
from hasched.core.world.world import World
from hasched.model import arrays, events
from hasched.model.cluster import Value
from hasched.model.decisions import Dispatch
from hasched.model.errors import Invalid
from hasched.model.events import Event, SlimJob
from hasched.model.jobs import LIVE, WAITING


def ingest(world: World, event: Event) -> None:
    if (handler := _HANDLERS.get(type(event))) is None:
        raise Invalid("it is not an event that the core knows")
    handler(world, event)


def _job(world: World, event: events.JobChanged) -> None:
    job = event.job
    if job.state in LIVE and (job.allocation is None or not job.allocation.shares or job.elements is not None):
        raise Invalid(f"job {job.id} is {job.state} without an allocation of its own")
    if job.state not in LIVE and job.state not in WAITING:
        raise Invalid(f"job {job.id} is {job.state}, which only a job_ended event can say")
    if not 0 < job.id < 2**63:
        raise Invalid(f"{job.id} is not a job id")
    world.pace.prompt()
    if job.parent:
        world.backlog.withdraw(job.parent, job.id)
    if job.state in LIVE:
        _running(world, job, event.time)
    else:
        _waiting(world, job)


def _same_account(one: SlimJob, other: SlimJob) -> bool:
    return one.user == other.user and one.queue == other.queue and one.project == other.project


def _same_charge(old: Run, new: Run) -> bool:
    plain = not (new.suspended or new.stopping or new.leaving) and old.parent == new.parent
    return plain and _same_account(old.job, new.job) and old.job.needs == new.job.needs


def _logged_leaving(job: SlimJob) -> str:
    return "warn" if job.warned else ""


def _running(world: World, job: SlimJob, time: float) -> None:
    allocation = job.allocation
    assert allocation is not None
    suspended = job.state == "suspended" or bool(job.suspension)
    if suspended and not job.suspension:
        job = replace(job, suspension="user")
    run = Run(job.id, job, job.attempt, allocation, time if job.started is None else job.started, False, suspended)
    run.leaving = _logged_leaving(job)
    if (old := world.runs.by_id.get(job.id)) is None:
        world.backlog.remove(job.id)
    else:
        same = old.attempt == job.attempt and old.allocation == job.allocation
        if same:
            run.actual = old.actual
            done = job.stopping or (suspended and old.leaving != "requeue")
            run.leaving = "" if done else old.leaving or run.leaving
            # A tentative resumption stands for as long as the job is one that the scheduler may resume.
            if old.job.suspension and not old.suspended and job.suspension in ("preempted", "resuming"):
                run.suspended = False
        if same and old.tentative and _same_charge(old, run):
            world.confirm_run(old, run)
            return
        shortened = bool(world.config.budgets) and old.job.time_limit != job.time_limit
        world.drop_run(old, wake=shortened or not (same and _same_account(old.job, job)))
    world.add_run(run)


def _waiting(world: World, job: SlimJob) -> None:
    run = world.runs.by_id.get(job.id)
    if run and run.tentative and job.attempt < run.attempt:
        # The change came before the dispatch, which the log has yet to accept or refuse.
        world.amend_run(run, instead=job)
        return
    if run:
        world.drop_run(run)
    ready = job.elements
    if ready and job.id in world.runs.elements:
        tentative = (run.id for run in world.runs.unconfirmed.values() if run.tentative)
        ready = arrays.subtract(ready, arrays.from_ids(tentative))
    world.backlog.change(job, ready)
    if job.elements is not None:
        world.backlog.wake([("array", str(job.id))])


def _job_ended(world: World, event: events.JobEnded) -> None:
    world.pace.prompt()
    if run := world.runs.by_id.get(event.id):
        world.drop_run(run)
    else:
        world.backlog.remove(event.id)
        world.backlog.wake([("array", str(event.id))])


def _claimed(world: World, event: events.Claimed) -> None:
    _take_back(world, list(world.runs.unconfirmed.values()))
    world.capacities.void()


def _declined(world: World, event: events.Declined) -> None:
    """A job may have ended, come back and been dispatched again by now, and that dispatch stands."""
    runs = {}
    for decision in event.decisions:
        if (run := world.runs.unconfirmed.get(decision.job)) and run.attempt == decision.attempt:
            dispatched = isinstance(decision, Dispatch) and run.job.revision == decision.revision
            if dispatched if run.tentative else not isinstance(decision, Dispatch):
                runs[run.id] = run
    _take_back(world, list(runs.values()))


def _take_back(world: World, runs: list[Run]) -> None:
    returned: dict[int, list[int]] = {}
    for run in runs:
        if not run.tentative:
            world.amend_run(run, leaving=_logged_leaving(run.job), suspended=bool(run.job.suspension))
            continue
        world.drop_run(run)
        job = run.instead or run.job
        if job.elements is None:
            world.backlog.add(job)
        else:
            returned.setdefault(job.id, []).append(run.id)
    for array_id, ids in returned.items():
        if (array := world.backlog.jobs.get(array_id)) and array.elements:
            back = arrays.intersect(arrays.from_ids(ids), array.elements)
            world.backlog.change(array, arrays.union(world.backlog.ready[array_id], back))
    world.pace.prompt()


def _set_aside(world: World, event: events.JobsSetAside) -> None:
    world.backlog.set_aside(event.culprits)
    world.pace.prompt()


def _worker(world: World, event: events.WorkerChanged) -> None:
    worker = event.worker
    if worker.facts.cpus < 0 or worker.facts.mem_mb < 0:
        raise Invalid(f"worker {worker.name} offers a negative amount")
    world.put_worker(worker)


def _finite(values: Mapping[str, Value]) -> None:
    for name, value in values.items():
        if not isinstance(value, str) and not math.isfinite(value):
            raise Invalid(f"the value of {name!r} is {value}")


def _values(world: World, event: events.ResourceValues) -> None:
    _finite(event.values)
    kept = {} if event.full else world.hosts.values.get(event.host, {})
    world.set_values(event.host, kept | event.values)


def _job_usage(world: World, event: events.JobUsage) -> None:
    _finite(event.values)
    if (run := world.runs.by_id.get(event.job)) is None:
        return
    share = next((share for share in run.allocation.shares if share.host == event.host), None)
    if share is None:
        return
    # Memory within the allocation changes no charge, and most reports are of that kind.
    covered = share.mem_mb + share.assured_mb
    values = {name: min(max(value, 0), 1e9) for name, value in event.values.items()}
    values = {name: value for name, value in values.items() if name != "mem" or value > covered}
    actual = run.actual or {}
    if values != actual.get(event.host, {}):
        world.amend_run(run, actual=actual | {event.host: values})


_HANDLERS: dict[type, Callable[[World, Any], None]] = {
    events.ConfigChanged: lambda world, event: world.configure(event.config, event.version),
    events.JobChanged: _job,
    events.JobEnded: _job_ended,
    events.Claimed: _claimed,
    events.Declined: _declined,
    events.JobsSetAside: _set_aside,
    events.WorkerChanged: _worker,
    events.WorkerRemoved: lambda world, event: world.remove_worker(event.name),
    events.WorkerSilence: lambda world, event: world.set_silent(event.name, event.silent, event.paused, event.refused),
    events.ResourceValues: _values,
    events.JobUsage: _job_usage,
    events.ReservationChanged: lambda world, event: world.put_reservation(event.reservation),
    events.ReservationRemoved: lambda world, event: world.remove_reservation(event.name),
    events.FairUsageChanged: lambda world, event: world.record_usage(event.usage),
}
