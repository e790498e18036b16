"""What a job still waits for.

A job keeps its unmet dependencies in `waits_for`, and a short list is exact. Writing a long one again for each job that
ends would cost its square. So a long list may keep dependencies that are met, and is written again only when one can
never be met, or when the one in its middle, which it *watches*, is met. That is about log n times. `open_waits` gives
the exact list.

A dependency that was kept must still read as met later. Its job may have left memory, which none does before it has
cancelled those whom it failed. Or it may have been requeued, and then it remembers how it had ended.
"""

from msgspec.structs import replace

from hasched.model import levels
from hasched.model.jobs import ENDED, WAITING, Dependency, Job
from hasched.state.endings import ending, meets
from hasched.state.store import State

LONG = 32


def has_started(job: Job) -> bool:
    """An end counts as a start. An array has started when none of its elements waits."""
    if job.array is not None:
        return not job.array.counts.keys() & WAITING
    return bool(job.attempts) or job.state in ENDED


def judge(state: State, waiter: Job, dependency: Dependency, job: Job) -> bool | None:
    """True where met, False where it can never be, None while open."""
    if job.state in ENDED:
        return meets(state, waiter, dependency, ending(state, job))
    return True if dependency.on == "started" and has_started(job) else None


def still_waits(job: Job) -> bool:
    """Of an array: whether any element without a record does."""
    return bool(job.array.ready or job.array.blocked) if job.array else job.ended is None


def is_long(state: State, job: Job) -> bool:
    """Whether its list may have dependencies that are met. It is made exact when the job stops waiting."""
    if len(job.waits_for) <= LONG or state.level < levels.LONG_WAITS:
        return False
    return still_waits(job if job.id in state.jobs else state.jobs.get(job.parent, job))


def watched(job: Job) -> Dependency:
    return job.waits_for[len(job.waits_for) // 2]


def some_waits(job: Job) -> tuple[Dependency, ...]:
    """Dependencies that are open, found at no cost."""
    return (watched(job),) if len(job.waits_for) > LONG else job.waits_for


def may_keep(job: Job, dependency: Dependency, target: Job) -> bool:
    """Whether a long list may keep this dependency, which is met. An array that has started may wait again."""
    lasting = target.ended is not None or target.array is None
    return lasting and not dependency.group and dependency.job != watched(job).job


def open_waits(state: State, job: Job) -> tuple[Dependency, ...]:
    if not is_long(state, job):
        return job.waits_for
    return tuple(each for each in job.waits_for if each.group or not _was_met(state, job, each))


def _was_met(state: State, waiter: Job, dependency: Dependency) -> bool:
    if state.is_compact_waiting(dependency.job):
        return False
    if (target := state.job(dependency.job)) is None:
        return True
    return judge(state, waiter, dependency, target) is True or any(
        waiter.id < before and meets(state, waiter, dependency, end) for end, before in target.ended_before
    )


def remembering_end(state: State, job: Job, ended: Job) -> Job:
    """`job` is what becomes of one that had ended."""
    if state.level < levels.LONG_WAITS or not state.waiters.users_awaiting(job.id, job.id):
        return job
    ends = dict(ended.ended_before) | {ending(state, ended): state.next_id}
    return replace(job, ended_before=tuple(sorted(ends.items())))


def behind_namesake(state: State, job: Job) -> Job:
    """A singleton waits for one earlier job at a time, and looks for the next when that has ended."""
    whole = state.jobs.get(job.parent, job)
    if job.waits_for or not whole.spec.singleton or (earlier := state.namesake_before(whole)) is None:
        return job
    return replace(job, waits_for=(Dependency(earlier.id, "ended"),))
