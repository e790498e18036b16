"""From the state to the events that the scheduler follows."""

from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter

from msgspec.structs import replace

from hasched.model import events, idsets
from hasched.model.events import Event, JobChanged, JobEnded, SlimJob
from hasched.model.jobs import Job, Needs
from hasched.model.levels import worker_level
from hasched.state.elements import waiting_state
from hasched.state.learning import kind_of
from hasched.state.pool import MAX_SPEC_BYTES
from hasched.state.rows import Changes
from hasched.state.store import State
from hasched.state.waits import some_waits

MAX_WAITS = 8
MAX_READY_RANGES = 500
"""The scheduler hears of a scattered array's next elements, and of more as it starts those."""

_NEEDS_OF = attrgetter(*Needs.__struct_fields__)


@lru_cache(maxsize=4096)
def _needs(values: tuple[object, ...]) -> Needs:
    return Needs(**dict(zip(Needs.__struct_fields__, values, strict=True)))  # type: ignore[arg-type]


def slim(job: Job, jobs: dict[int, Job]) -> SlimJob:
    """For a job that has not ended."""
    spec = job.spec
    priority = spec.priority if job.granted is None else min(spec.priority, job.granted)
    needs = (_needs if job.spec_bytes <= MAX_SPEC_BYTES else _needs.__wrapped__)(_NEEDS_OF(spec))
    waits = tuple(each.job for each in some_waits(job)[:MAX_WAITS]) if job.waits_for else ()
    # The first go by position, since Python builds a dict for a call with more names than these.
    lean = SlimJob(
        job.id,
        job.user,
        spec.queue,
        job.submitted,
        needs,
        job.state,
        spec.project,
        priority,
        spec.time_limit,
        spec.begin,
        waits,
        len(job.attempts),
        loose_project=bool(spec.project),
        preference=spec.priority - priority,
        level=worker_level(spec),
        estimate=spec.estimate,
        guess=job.guess,
        soft_limit=job.soft_limit,
        kind=kind_of(spec),
        revision=job.revision,
    )
    if job.parent:
        parent = jobs.get(job.parent)
        lean = replace(lean, parent=job.parent, throttle=parent.array.throttle if parent and parent.array else 0)
    if array := job.array:
        followed = () if array.ready else tuple(each.dependency.job for each in array.awaits[:MAX_WAITS])
        waits = lean.waits_for or followed
        ready = idsets.ranges(array.ready, MAX_READY_RANGES)
        return replace(lean, state=waiting_state(array), elements=ready, throttle=array.throttle, waits_for=waits)
    if attempt := job.live_attempt:
        return replace(
            lean,
            allocation=attempt.allocation,
            started=attempt.started + attempt.suspended_for,
            stopping=attempt.stop is not None,
            suspension=attempt.suspension,
            warned=None if attempt.stop else attempt.warned,
        )
    return lean


def events_of(state: State, changes: Changes) -> list[Event]:
    """What tells a scheduler that knew the state before `changes` of the state after them."""
    time, before = state.time, changes.before
    told = list(_cluster_events(changes, time))
    for id_, job in changes.jobs.items():
        if job.ended is None:
            told.append(JobChanged(time, slim(job, state.jobs)))
        elif id_ not in before or before[id_].ended is None:
            told.append(JobEnded(time, id_, job.state))
    told += (events.WorkerRemoved(time, name) for name, worker in changes.workers.items() if worker is None)
    return [*told, *_claim_event(changes, time)]


def snapshot_events(state: State) -> Iterator[Event]:
    """The whole state as events. It is captured by this call, so they may be consumed while the state moves on."""
    rows, ids, time = state.capture(), list(state.ids), state.time
    first = [] if rows.configs else [events.ConfigChanged(time, 0, state.config)]

    def consume() -> Iterator[Event]:
        yield from first
        yield from _cluster_events(rows, time)
        for id_ in ids:
            if (job := rows.jobs[id_]).ended is None:
                yield JobChanged(time, slim(job, rows.jobs))
        yield from _claim_event(rows, time)

    return consume()


def _cluster_events(changes: Changes, time: float) -> Iterator[Event]:
    if changes.configs and (latest := changes.configs[max(changes.configs)]):
        yield events.ConfigChanged(time, latest.version, latest.config)
    for _, worker in sorted(changes.workers.items()):
        if worker:
            yield events.WorkerChanged(time, worker)
    for name, reservation in sorted(changes.reservations.items()):
        yield events.ReservationChanged(time, reservation) if reservation else events.ReservationRemoved(time, name)
    for _, usage in sorted(changes.fair_usage.items()):
        if usage:
            yield events.FairUsageChanged(time, usage)


def _claim_event(changes: Changes, time: float) -> Iterator[Event]:
    if changes.claimed and changes.header and (claim := changes.header.claim).number:
        yield events.Claimed(time, claim.number, claim.owner, claim.refusal)
