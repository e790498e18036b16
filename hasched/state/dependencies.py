"""Dependencies: judged once at submit, and again whenever an awaited job starts or ends.

Telling the waiters is queued work, done in slices, and judges by the awaited job as it is by then. No job leaves memory
while such work is queued for it, so an unmet dependency never needs the history. `waits.py` says what a job keeps of
its dependencies, and `followers.py` has those that go element by element.

Dependencies of one `group` are alternatives. One that is met takes the whole group away, and one that never will be
takes only itself, unless it is the last.
"""

from collections.abc import Iterable
from itertools import groupby, islice
from operator import itemgetter

from msgspec.structs import replace

from hasched.model import levels
from hasched.model.commands import Submit
from hasched.model.jobs import ENDED, Dependency, Ending, Job
from hasched.state import lifecycle
from hasched.state.endings import ending, meets, why_never
from hasched.state.rows import Cascade
from hasched.state.store import State
from hasched.state.txn import Refused, Txn
from hasched.state.waits import behind_namesake, is_long, judge, may_keep

LOOK_COST = 0.1
_LOOKS_A_STEP = 200


def missing(state: State, id_: int) -> Refused:
    if id_ >= state.next_id:
        return Refused("not_found", f"there is no job {id_} to depend on; check the id")
    return Refused("stale", f"the outcome of job {id_} is no longer in memory; submit the job again")


def unmet(
    state: State, waiter: Job, waits: tuple[Dependency, ...], stamps: Submit | None = None
) -> tuple[tuple[Dependency, ...], str]:
    """Those of `waits` that are not met, and why one never will be, if so."""
    distinct = tuple(dict.fromkeys(waits))
    return _left(distinct, _decided(state, waiter, distinct, stamps))


def _decided(state: State, waiter: Job, waits: Iterable[Dependency], stamps: Submit | None) -> dict[Dependency, str]:
    """Those that are no longer open: each with the reason why it can never be met, or with none where it is."""
    decided = {}
    for dependency in waits:
        outcome: Ending
        if state.is_compact_waiting(dependency.job):
            continue
        if (target := state.job(dependency.job)) is not None:
            outcome, verdict = ending(state, target), judge(state, waiter, dependency, target)
        elif stamps and stamps.archived.get(dependency.job) in ENDED:
            outcome = stamps.archived_unrun.get(dependency.job) or stamps.archived[dependency.job]
            verdict = meets(state, waiter, dependency, outcome)
        else:
            raise missing(state, dependency.job)
        if verdict is not None:
            decided[dependency] = "" if verdict else why_never(dependency, outcome)
    return decided


def _left(waits: tuple[Dependency, ...], decided: dict[Dependency, str]) -> tuple[tuple[Dependency, ...], str]:
    if any(each.group for each in decided):
        met = {each.group for each, never in decided.items() if not never} - {0}
        hopeful = {each.group for each in waits if each not in decided} - {0}
        waits = tuple(each for each in waits if not (each.group in met or (each.group in hopeful and each in decided)))
    left = tuple(each for each in waits if decided.get(each) != "")
    return left, next((decided[each] for each in left if each in decided), "")


def tell_waiters(txn: Txn, work: Cascade) -> Cascade | None:
    """Tells waiters until one has changed, and returns what is left to do."""
    state, rest = txn.state, None
    links = groupby(state.waiters.after(work.user, work.first, work.told, work.last), itemgetter(0, 1))
    most = _LOOKS_A_STEP if state.level >= levels.LONG_WAITS else 1
    for (target, waiter), alike in islice(links, most):
        rest = Cascade(target, work.last, waiter, work.user)
        txn.spend_more(LOOK_COST)
        if _tell(txn, state.jobs[waiter], [Dependency(target, on, group=group) for _, _, on, group in alike]):
            break
    return rest


def _tell(txn: Txn, job: Job, told: list[Dependency]) -> bool:
    """`told` are its dependencies on one job. False where nothing was written."""
    state, id_ = txn.state, told[0].job
    # An array that lives on in other elements still names the dependency that cancelled the rest.
    if state.is_compact_waiting(id_) or state.job(id_) is None or not (decided := _decided(state, job, told, None)):
        return False
    waits = job.waits_for
    if is_long(state, job):
        # An element without a record cannot remember an end.
        target = state.jobs.get(id_)
        if target and all(not never and may_keep(job, each, target) for each, never in decided.items()):
            return False
        waits = lifecycle.open_waits(txn, job)
        decided = _decided(state, job, waits, None)
    txn.spend_more(len(waits) // 20)
    waits, never = _left(waits, decided)
    if never:
        lifecycle.cancel_waiting(txn, job, never)
    elif waits != job.waits_for:
        txn.put_job(behind_namesake(state, replace(job, waits_for=waits)))
    return True
