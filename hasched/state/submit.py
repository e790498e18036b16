"""`Submit`: admits a batch of jobs, all or none, and gives them their ids.

Ids are issued no faster than `ID_RATE`, after a burst. No real use comes near that, but a runaway loop of arrays does.
"""

from hasched.model import levels
from hasched.model.arrays import parse_array
from hasched.model.commands import Done, Submission, Submit
from hasched.model.config import covers
from hasched.model.errors import nearest
from hasched.model.jobs import Array, Job, JobSpec, JobState
from hasched.state import dependencies, learning, lifecycle
from hasched.state.admission import admit, admitted_alike, defaults_in
from hasched.state.elements import last_id
from hasched.state.handlers import handler
from hasched.state.ids import counted
from hasched.state.store import State
from hasched.state.txn import Admitted, Refused, Txn

ID_RATE = 100_000
"""For each second."""
ID_BURST = 100_000_000
MAX_DEPENDENCIES = 20_000
MAX_FOLLOWED = 50
MAX_INDEX_TEXT = 200_000


@handler(for_anybody=True)
def submit(txn: Txn, command: Submit) -> Done:
    state = txn.state
    if not command.jobs:
        raise Refused("invalid", "there are no jobs in the request; send at least one")
    if state.waiting + len(command.jobs) > (most := state.config.cluster.max_pending):
        raise Refused("too_many", f"the cluster takes {most:,} waiting jobs (max_pending); wait, or submit an array")
    if any(each.spec.after or each.spec.array for each in command.jobs):
        _check_effort(command)
    first = next_id = state.next_id
    ids = []
    for number, each in enumerate(command.jobs, 1):
        try:
            job = _add(txn, next_id, each, command)
        except Refused as refused:
            where = f"job {number} of {len(command.jobs)}: " if len(command.jobs) > 1 else ""
            raise Refused(refused.code, where + refused.message) from None
        ids.append(job.id)
        next_id = last_id(job) + 1
    debt = state.header.id_debt + (next_id - first)
    if debt > ID_BURST:
        wait = (debt - ID_BURST) / ID_RATE
        raise Refused("too_many", f"job ids are being used up too fast; try again in {wait + 1:.0f} seconds")
    txn.head(next_id=next_id, id_debt=debt)
    if state.level >= levels.COUNTED_IDS:
        txn.head(ids_by_day=counted(state.header, next_id - first))
    return Done(ids=tuple(ids), count=len(ids))


def _check_effort(command: Submit) -> None:
    """A batch is applied in one piece, on the loop that carries the heartbeats."""
    after = [each for job in command.jobs for each in job.spec.after]
    if (
        len(after) > MAX_DEPENDENCIES
        or sum(each.each for each in after) > MAX_FOLLOWED
        or sum(len(job.spec.array) for job in command.jobs) > MAX_INDEX_TEXT
    ):
        most = f"{MAX_DEPENDENCIES:,} dependencies, {MAX_FOLLOWED} of them element by element"
        raise Refused("invalid", f"one request takes {most}, and {MAX_INDEX_TEXT:,} characters of indexes; split it")


def _admitted(txn: Txn, asked: JobSpec) -> tuple[JobSpec, tuple[str, ...]]:
    """The spec as it is stored, and the fields that its queue filled in."""
    state, last = txn.state, txn.admitted
    if last and last.user == txn.user and last.config is state.config and admitted_alike(asked, last.asked):
        spec, defaults = state.pool.with_command(last.stored, asked.command), last.defaults
    elif asked.env is not None or asked.script is not None:
        raise Refused("invalid", "a job's environment and script must come as blobs")
    else:
        spec = state.pool.spec(admit(asked, txn.user, state.config, state.level))
        defaults = state.pool.share(defaults_in(spec, asked)) if state.level >= levels.QUEUE_DEFAULTS else ()
        txn.admitted = Admitted(txn.user, state.config, asked, spec, defaults)
    check_reservation(state, spec, txn.user)
    return spec, defaults


def _granted(txn: Txn, asked: JobSpec) -> int | None:
    if not asked.priority or txn.privileged or txn.state.level < levels.GRANTED_PRIORITY:
        return None
    return txn.state.config.qos[asked.qos].priority if asked.qos else 0


def _add(txn: Txn, id_: int, submission: Submission, command: Submit) -> Job:
    state, (spec, defaults) = txn.state, _admitted(txn, submission.spec)
    waiting: JobState = "held" if spec.hold else "pending"
    waits, never = (
        dependencies.unmet(state, tuple(each for each in spec.after if not each.each), command.archived)
        if spec.after
        else ((), "")
    )
    guess, soft_limit = learning.guess_for(state, txn.user, spec)
    job = Job(
        id=id_,
        guess=guess,
        soft_limit=soft_limit,
        user=state.pool.share(txn.user),
        spec=spec,
        state=waiting,
        submitted=txn.now,
        env=submission.env and _keep_blob(txn, submission.env, command),
        script=submission.script and _keep_blob(txn, submission.script, command),
        waits_for=waits,
        array=_new_array(id_, spec, waiting) if spec.array else None,
        granted=_granted(txn, submission.spec),
        defaults=defaults,
    )
    job = dependencies.behind_namesake(state, job)
    txn.put("jobs", id_, job)
    if spec.after:
        dependencies.follow_arrays(txn, job, command)
        if never:
            lifecycle.cancel_waiting(txn, state.jobs[id_], never)
    return job


def _new_array(id_: int, spec: JobSpec, waiting: JobState) -> Array:
    indexes = parse_array(spec.array)
    ready = ((id_ + 1, id_ + indexes.size),)
    return Array(indexes.size, indexes.throttle, ready=ready, counts={waiting: indexes.size}, held=spec.hold)


def _keep_blob(txn: Txn, name: str, command: Submit) -> str:
    if name not in txn.state.blobs:
        if name not in command.blobs:
            raise Refused("stale", "the job's environment or script is no longer stored; send it again")
        txn.put("blobs", name, command.blobs[name])
    return txn.state.pool.share(name)


def check_reservation(state: State, spec: JobSpec, user: str) -> None:
    if not (name := spec.reservation):
        return
    if (reservation := state.reservations.get(name)) is None:
        raise Refused("invalid", f"there is no reservation {name!r}; {nearest(name, state.reservations)}")
    if not reservation.users or not covers(reservation.users, state.config.groups.users, user):
        raise Refused("forbidden", f"{user} may not use reservation {name!r}; ask an admin for one that names you")
