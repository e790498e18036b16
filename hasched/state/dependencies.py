"""Dependencies: judged once at submit, and again whenever an awaited job starts or ends.

A job keeps its unmet dependencies in `waits_for`. One that goes element by element is kept by the array as ranges of
the ids that still wait. Telling the waiters is queued work, done in slices, and judges by the awaited job as it is by
then. No job leaves memory while such work is queued, so an unmet dependency never needs the history.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from hasched.model import arrays
from hasched.model.commands import Submit
from hasched.model.jobs import ENDED, Awaited, Dependency, Job, JobState, Ranges
from hasched.state import lifecycle
from hasched.state.codes import NEVER_MET
from hasched.state.rows import Cascade, Follow
from hasched.state.store import State
from hasched.state.txn import Refused, Txn

MAX_UNLIKE_ELEMENTS = 10_000
"""An array whose indexes differ from those of the array that it follows is matched to it one by one."""
MAX_RANGES = 1000
"""Beyond this, an element that becomes ready gets a record instead of splitting its array's ranges further."""


def _judge_end(on: str, state: JobState) -> bool:
    return on in ("ended", "started") or (state == "done") == (on == "done")


def _judge(on: str, job: Job) -> bool | None:
    """True where met, False where it can never be, None while open."""
    if job.state in ENDED:
        return _judge_end(on, job.state)
    return True if on == "started" and lifecycle.has_started(job) else None


def _never(dependency: Dependency, state: JobState) -> str:
    return f"{NEVER_MET}it needed job {dependency.job} to end {dependency.on}, but it ended {state}"


def _never_each(dependency: Dependency) -> str:
    return f"{NEVER_MET}its element of array {dependency.job} did not end {dependency.on}"


def _missing(state: State, id_: int) -> Refused:
    if id_ >= state.next_id:
        return Refused("not_found", f"there is no job {id_} to depend on; check the id")
    return Refused("stale", f"the outcome of job {id_} is no longer in memory; submit the job again")


def unmet(
    state: State, waits: tuple[Dependency, ...], archived: Mapping[int, JobState]
) -> tuple[tuple[Dependency, ...], str]:
    """Those of `waits` that are not met, and why one never will be, if so."""
    left, never = [], ""
    for dependency in dict.fromkeys(waits):
        if (target := state.job(dependency.job)) is not None:
            outcome, verdict = target.state, _judge(dependency.on, target)
        elif archived.get(dependency.job) in ENDED:
            outcome = archived[dependency.job]
            verdict = _judge_end(dependency.on, outcome)
        else:
            raise _missing(state, dependency.job)
        if not verdict:
            left.append(dependency)
        if verdict is False:
            never = never or _never(dependency, outcome)
    return tuple(left), never


def behind_namesake(state: State, job: Job) -> Job:
    """A singleton waits for one earlier job at a time, and looks for the next when that has ended."""
    whole = state.jobs.get(job.parent, job)
    if job.waits_for or not whole.spec.singleton or (earlier := state.namesake_before(whole)) is None:
        return job
    return replace(job, waits_for=(Dependency(earlier.id, "ended"),))


def tell_waiters(txn: Txn, work: Cascade) -> Cascade | None:
    """Tells one waiter, and returns what is left to do."""
    link = next(txn.state.waiters.irange((work.first, work.told + 1), (work.last + 1,)), None)
    if link is None:
        return None
    target_id, job = link[0], txn.state.jobs[link[1]]
    if txn.state.job(target_id) is None:
        # An array that lives on in other elements still names the dependency that cancelled the rest.
        return Cascade(target_id, work.last, job.id)
    left, never = unmet(txn.state, tuple(each for each in job.waits_for if each.job == target_id), {})
    if never:
        lifecycle.cancel_waiting(txn, job, never)
    else:
        waits = tuple(each for each in job.waits_for if each.job != target_id or each in left)
        if waits != job.waits_for:
            txn.put_job(behind_namesake(txn.state, replace(job, waits_for=waits)))
    return Cascade(target_id, work.last, job.id)


def follow_arrays(txn: Txn, job: Job, command: Submit) -> None:
    """Blocks the elements of a new array that wait for their own element of another."""
    wanted = [each for each in dict.fromkeys(job.spec.after) if each.each]
    if not wanted:
        return
    if job.array is None:
        raise Refused("invalid", "only an array can depend element by element; give the job array indexes")
    own = job.array.ready
    verdicts = [(each, *_verdicts_at_submit(txn.state, job, each, command)) for each in wanted]
    awaits = tuple(Awaited(each, ids) for each, met, _ in verdicts if (ids := arrays.subtract(own, met)))
    blocked = arrays.union(*(each.ids for each in awaits))
    array = replace(job.array, ready=arrays.subtract(own, blocked), blocked=blocked, awaits=awaits)
    txn.put_job(replace(job, array=array))
    for dependency, _, never in verdicts:
        # Without records, which would name the element waited for in an array that may have left memory.
        job = txn.state.jobs[job.id]
        lifecycle.cancel_compact(txn, job, _still_waiting(job, never, dependency), _never_each(dependency))


def _verdicts_at_submit(state: State, job: Job, dependency: Dependency, command: Submit) -> tuple[Ranges, Ranges]:
    """The ids of the job's elements for which the dependency is met, and of those for which it never will be."""
    upstream = state.job(dependency.job)
    if upstream is None and dependency.job not in command.archived:
        raise _missing(state, dependency.job)
    indexes = upstream.spec.array if upstream else command.archived_arrays.get(dependency.job, "")
    if not indexes:
        raise Refused("invalid", f"job {dependency.job} is not an array, so nothing can follow it element by element")
    first, last = dependency.job + 1, dependency.job + arrays.parse_array(indexes).size
    records = list(state.jobs_between(first, last))
    stamped = arrays.intersect(arrays.union(command.archived_done.get(dependency.job, ())), ((first, last),))
    done = arrays.union(
        arrays.subtract(stamped, arrays.from_ids(each.id for each in records)),
        arrays.from_ids(each.id for each in records if each.state == "done"),
    )
    undecided = arrays.from_ids(each.id for each in records if _judge(dependency.on, each) is None)
    if upstream and upstream.array:
        undecided = arrays.union(undecided, upstream.array.ready, upstream.array.blocked)
        if dependency.on in ("done", "failed") and arrays.count(done) != upstream.array.counts.get("done", 0):
            raise Refused("stale", f"the outcomes of some elements of array {upstream.id} are no longer in memory")
    decided = arrays.subtract(((first, last),), undecided)
    met = {"done": done, "failed": arrays.subtract(decided, done)}.get(dependency.on, decided)
    _check_matching(job, dependency.job, indexes)
    never = arrays.subtract(decided, met)
    return _own_ids(job, dependency.job, indexes, met), _own_ids(job, dependency.job, indexes, never)


def _check_matching(job: Job, upstream: int, indexes: str) -> None:
    ours, theirs = arrays.parse_array(job.spec.array), arrays.parse_array(indexes)
    if ours.runs == theirs.runs:
        return
    if ours.size > MAX_UNLIKE_ELEMENTS:
        raise Refused("invalid", f"above {MAX_UNLIKE_ELEMENTS:,} elements, give the same indexes as array {upstream}")
    for index in ours.values():
        if theirs.position_of(index) is None:
            raise Refused("invalid", f"array {upstream} has no element {index} to depend on; give indexes that it has")


def _own_ids(job: Job, upstream: int, indexes: str, ids: Ranges) -> Ranges:
    """The ids of the job's elements that have the same index as these elements of the other array."""
    ours, theirs = arrays.parse_array(job.spec.array), arrays.parse_array(indexes)
    if ours.runs == theirs.runs:
        return arrays.shift(ids, job.id - upstream)
    if arrays.count(ids) <= ours.size:
        found = (ours.position_of(theirs.index_at(id_ - upstream - 1)) for id_ in arrays.ids_in(ids))
        return arrays.from_ids(job.id + 1 + position for position in found if position is not None)
    return arrays.from_ids(
        id_
        for id_, index in enumerate(ours.values(), job.id + 1)
        if arrays.contains(ids, upstream + 1 + (theirs.position_of(index) or 0))
    )


def tell_followers(txn: Txn, work: Follow) -> Follow | None:
    """Tells one array that follows, and returns what is left to do."""
    state = txn.state
    link = next(state.followers.irange((work.array, work.told + 1), (work.array + 1,)), None)
    if link is None:
        return None
    upstream, follower = state.jobs[work.array], state.jobs[link[1]]
    assert upstream.array is not None and follower.array is not None
    theirs = ((work.element, work.element),) if work.element else upstream.array.cancelled
    ids = _own_ids(follower, upstream.id, upstream.spec.array, theirs)
    for dependency in (each.dependency for each in follower.array.awaits if each.dependency.job == upstream.id):
        on = dependency.on
        verdict = _judge(on, state.jobs[work.element]) if work.element else _judge_end(on, "cancelled")
        if verdict:
            _unblock(txn, follower.id, ids, dependency)
        elif verdict is False:
            _cancel_blocked(txn, follower.id, ids, dependency)
    return replace(work, told=follower.id)


def _still_waiting(job: Job, ids: Ranges, dependency: Dependency) -> Ranges:
    assert job.array is not None
    return next((arrays.intersect(ids, each.ids) for each in job.array.awaits if each.dependency == dependency), ())


def _cancel_blocked(txn: Txn, id_: int, ids: Ranges, dependency: Dependency) -> None:
    job = txn.state.jobs[id_]
    ids = _still_waiting(job, ids, dependency)
    if arrays.count(ids) == 1:
        lifecycle.end(txn, lifecycle.own_record(txn, ids[0][0]), "cancelled", _never_each(dependency))
    else:
        lifecycle.cancel_compact(txn, job, ids, _never_each(dependency))


def _unblock(txn: Txn, id_: int, ids: Ranges, dependency: Dependency) -> None:
    job = txn.state.jobs[id_]
    assert job.array is not None
    if not (ids := _still_waiting(job, ids, dependency)):
        return
    shrunk = (
        Awaited(dependency, arrays.subtract(each.ids, ids)) if each.dependency == dependency else each
        for each in job.array.awaits
    )
    awaits = tuple(each for each in shrunk if each.ids)
    blocked = arrays.union(*(each.ids for each in awaits))
    freed = arrays.subtract(ids, blocked)
    array = replace(job.array, awaits=awaits, blocked=blocked, ready=arrays.union(job.array.ready, freed))
    lifecycle.save_array(txn, job, array)
    if len(array.ready) > MAX_RANGES and arrays.count(freed) == 1:
        lifecycle.own_record(txn, freed[0][0])
