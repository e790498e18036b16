"""Dependencies that go element by element: an array follows another.

The follower keeps, for each such dependency, the set of its ids that still wait. Where both arrays have the same
indexes, one set is the other shifted, whatever their size. Otherwise they are matched one by one.
"""

from msgspec.structs import replace

from hasched.model import arrays, idsets, levels
from hasched.model.commands import Submit
from hasched.model.jobs import Awaited, Dependency, IdSet, Job
from hasched.state import lifecycle
from hasched.state.dependencies import missing
from hasched.state.endings import NEVER_MET, meets
from hasched.state.rows import Follow
from hasched.state.store import State
from hasched.state.txn import Refused, Txn
from hasched.state.waits import judge

MAX_UNLIKE_ELEMENTS = 10_000
MAX_FOLLOWERS = 100
"""Of one array, for each user. Each of them is told of every element."""
MAX_RANGES = 1000
"""Before bitmaps, an element that becomes ready gets a record instead of splitting its array's ranges beyond this."""
RECORD_COST, MATCH_COST = 0.04, 0.1
MAX_EFFORT = 4000
"""Of one submit, which is applied in one piece."""


def _never_each(dependency: Dependency) -> str:
    return f"{NEVER_MET}its element of array {dependency.job} did not end {dependency.on}"


def follow_arrays(txn: Txn, job: Job, command: Submit, began: float) -> None:
    """Blocks the elements of a new array that wait for their own. `began` is the effort before the submit."""
    wanted = [each for each in dict.fromkeys(job.spec.after) if each.each]
    if not wanted:
        return
    if job.array is None:
        raise Refused("invalid", "only an array can depend element by element; give the job array indexes")
    if any(each.group for each in wanted):
        raise Refused("invalid", "a dependency that goes element by element cannot be one of several alternatives")
    for each in wanted if txn.state.level >= levels.SHARED_WORK else ():
        if txn.state.followers.count(job.user, each.job) >= MAX_FOLLOWERS:
            advice = "wait for the whole of it, or for single elements"
            raise Refused("too_many", f"{MAX_FOLLOWERS} of your arrays follow array {each.job} already; {advice}")
    own = job.array.ready
    verdicts = [(each, *_verdicts_at_submit(txn, job, each, command, began)) for each in wanted]
    awaits = tuple(Awaited(each, ids) for each, met, _ in verdicts if (ids := idsets.subtract(own, met)))
    blocked = idsets.union(*(each.ids for each in awaits))
    array = replace(job.array, ready=idsets.subtract(own, blocked), blocked=blocked, awaits=awaits)
    txn.put_job(replace(job, array=lifecycle.packed(txn, array)))
    for dependency, _, never in verdicts:
        # Without records, which would name the element waited for in an array that may have left memory.
        job = txn.state.jobs[job.id]
        lifecycle.cancel_compact(txn, job, _still_waiting(job, never, dependency), _never_each(dependency))


def _verdicts_at_submit(
    txn: Txn, job: Job, dependency: Dependency, command: Submit, began: float
) -> tuple[IdSet, IdSet]:
    """The ids of the job's elements for which the dependency is met, and of those for which it never will be."""
    state = txn.state
    upstream = state.job(dependency.job)
    if upstream is None and dependency.job not in command.archived:
        raise missing(state, dependency.job)
    indexes = upstream.spec.array if upstream else command.archived_arrays.get(dependency.job, "")
    if not indexes:
        raise Refused("invalid", f"job {dependency.job} is not an array, so nothing can follow it element by element")
    first, last = dependency.job + 1, dependency.job + arrays.parse_array(indexes).size
    recorded = state.ids.bisect_right(last) - state.ids.bisect_left(first)
    txn.spend_more(RECORD_COST * recorded + _matching_cost(job, indexes) + (last - first) // idsets.PAGE // 2)
    if txn.effort - began > MAX_EFFORT and state.level >= levels.SHARED_WORK:
        advice = "split the request, or wait until fewer of its elements are running or were changed singly"
        raise Refused("invalid", f"following array {dependency.job} is too much work for one request; {advice}")
    records = list(state.jobs_between(first, last))
    verdicts = {each.id: judge(state, job, dependency, each) for each in records}
    stamped = idsets.intersect(idsets.union(command.archived_done.get(dependency.job, ())), ((first, last),))
    done = idsets.union(
        idsets.subtract(stamped, arrays.from_ids(verdicts)),
        arrays.from_ids(each.id for each in records if each.state == "done"),
    )
    undecided: IdSet = arrays.from_ids(id_ for id_, verdict in verdicts.items() if verdict is None)
    if upstream and upstream.array:
        undecided = idsets.union(undecided, upstream.array.ready, upstream.array.blocked)
        if dependency.on in ("done", "failed") and idsets.count(done) != upstream.array.counts.get("done", 0):
            raise Refused("stale", f"the outcomes of some elements of array {upstream.id} are no longer in memory")
    decided = idsets.subtract(((first, last),), undecided)
    met = {"done": done, "failed": idsets.subtract(decided, done)}.get(dependency.on, decided)
    barred: list[IdSet] = [arrays.from_ids(id_ for id_, verdict in verdicts.items() if verdict is False)]
    if upstream and upstream.array and _judge_compact(state, job, dependency, upstream) is False:
        barred.append(upstream.array.cancelled)
    for end, ids in command.unrun_elements.items():
        if not meets(state, job, dependency, end):
            barred.append(idsets.subtract(idsets.intersect(((first, last),), ids), arrays.from_ids(verdicts)))
    met = idsets.subtract(met, idsets.union(*barred))
    _check_matching(job, dependency.job, indexes)
    never = idsets.subtract(decided, met)
    return _own_ids(job, dependency.job, indexes, met), _own_ids(job, dependency.job, indexes, never)


def _judge_compact(state: State, waiter: Job, dependency: Dependency, upstream: Job) -> bool | None:
    """For the cancelled elements that have no record, which all ended alike."""
    assert upstream.array is not None
    first = state.job(idsets.lowest(upstream.array.cancelled)) if upstream.array.cancelled else None
    return judge(state, waiter, dependency, first) if first else None


def _matching_cost(job: Job, indexes: str) -> float:
    ours = arrays.parse_array(job.spec.array)
    return 0 if ours.key == arrays.parse_array(indexes).key else MATCH_COST * min(ours.size, arrays.MAX_INTERLEAVED)


def _check_matching(job: Job, upstream: int, indexes: str) -> None:
    ours, theirs = arrays.parse_array(job.spec.array), arrays.parse_array(indexes)
    if ours.key == theirs.key or (ours.size == theirs.size <= arrays.MAX_INTERLEAVED and ours.runs() == theirs.runs()):
        return
    if ours.size > MAX_UNLIKE_ELEMENTS:
        raise Refused("invalid", f"above {MAX_UNLIKE_ELEMENTS:,} elements, give the same indexes as array {upstream}")
    for index in ours.values():
        if theirs.position_of(index) is None:
            raise Refused("invalid", f"array {upstream} has no element {index} to depend on; give indexes that it has")


def _own_ids(job: Job, upstream: int, indexes: str, ids: IdSet) -> IdSet:
    """The ids of the job's elements that have the same index as these elements of the other array."""
    ours, theirs = arrays.parse_array(job.spec.array), arrays.parse_array(indexes)
    if ours.key == theirs.key:
        return idsets.shift(ids, job.id - upstream)
    if idsets.count(ids) <= 1 + ours.size // 30:
        found = (ours.position_of(theirs.index_at(id_ - upstream - 1)) for id_ in arrays.ids_in(idsets.ranges(ids)))
        return arrays.from_ids(job.id + 1 + position for position in found if position is not None)
    return arrays.from_ids(
        id_
        for id_, index in enumerate(ours.values(), job.id + 1)
        if idsets.contains(ids, upstream + 1 + (theirs.position_of(index) or 0))
    )


def tell_followers(txn: Txn, work: Follow) -> Follow | None:
    """Tells one array that follows, and returns what is left to do."""
    state = txn.state
    link = next(state.followers.after(work.user, work.array, work.told, work.array), None)
    if link is None:
        return None
    upstream, follower = state.jobs[work.array], state.jobs[link[1]]
    assert upstream.array is not None and follower.array is not None
    theirs = ((work.element, work.element),) if work.element else upstream.array.cancelled
    if not work.element:
        txn.spend_more(_matching_cost(follower, upstream.spec.array) + idsets.pieces(theirs) // 5)
    ids = _own_ids(follower, upstream.id, upstream.spec.array, theirs)
    for dependency in (each.dependency for each in follower.array.awaits if each.dependency.job == upstream.id):
        if work.element:
            verdict = judge(state, follower, dependency, state.jobs[work.element])
        else:
            verdict = _judge_compact(state, follower, dependency, upstream)
        if verdict:
            _unblock(txn, follower.id, ids, dependency)
        elif verdict is False:
            _cancel_blocked(txn, follower.id, ids, dependency)
    return replace(work, told=follower.id)


def _still_waiting(job: Job, ids: IdSet, dependency: Dependency) -> IdSet:
    assert job.array is not None
    return next((idsets.intersect(ids, each.ids) for each in job.array.awaits if each.dependency == dependency), ())


def _cancel_blocked(txn: Txn, id_: int, ids: IdSet, dependency: Dependency) -> None:
    job = txn.state.jobs[id_]
    ids = _still_waiting(job, ids, dependency)
    if idsets.count(ids) == 1:
        lifecycle.end(txn, lifecycle.own_record(txn, idsets.lowest(ids)), "cancelled", _never_each(dependency))
    else:
        lifecycle.cancel_compact(txn, job, ids, _never_each(dependency))


def _unblock(txn: Txn, id_: int, ids: IdSet, dependency: Dependency) -> None:
    job = txn.state.jobs[id_]
    assert job.array is not None
    if not (ids := _still_waiting(job, ids, dependency)):
        return
    shrunk = (
        Awaited(dependency, idsets.subtract(each.ids, ids)) if each.dependency == dependency else each
        for each in job.array.awaits
    )
    awaits = tuple(each for each in shrunk if each.ids)
    freed = ids
    for each in awaits:
        freed = idsets.subtract(freed, each.ids)
    blocked = idsets.subtract(job.array.blocked, freed)
    txn.spend_more(idsets.pieces(ids) * len(awaits) // 20)
    array = replace(job.array, awaits=awaits, blocked=blocked, ready=idsets.union(job.array.ready, freed))
    lifecycle.save_array(txn, job, array)
    if txn.state.level < levels.BITMAPS and idsets.pieces(array.ready) > MAX_RANGES and idsets.count(freed) == 1:
        lifecycle.own_record(txn, idsets.lowest(freed))
