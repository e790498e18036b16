"""`Submit`: admits a batch of jobs, all or none, and gives them their ids."""

from collections.abc import Sequence

from msgspec.structs import replace

from hasched.model import levels
from hasched.model.arrays import parse_array
from hasched.model.commands import Done, Submission, Submit
from hasched.model.errors import Invalid, nearest
from hasched.model.jobs import Array, Job, JobSpec, JobState, Tally
from hasched.state import dependencies, followers, learning, lifecycle, room, uploads, waits
from hasched.state.admission import admit, admitted_alike, defaults_in, is_listed
from hasched.state.elements import last_id
from hasched.state.handlers import handler
from hasched.state.ids import issue
from hasched.state.memberships import unix_groups
from hasched.state.sizes import spec_bytes
from hasched.state.store import State
from hasched.state.txn import BYTES_A_JOB, Admitted, Refused, Txn

MAX_DEPENDENCIES = 25_000
MAX_FOLLOWED = 50
MAX_INDEX_TEXT = 2**20
MAX_SPEC_BYTES = 16 << 20
"""These four are for all the jobs of a request, which is applied in one piece."""
_FIRST_BOUNDS = 20_000, 200_000
"""Of dependencies and indexes, below `SHARED_WORK`."""


@handler(for_anybody=True)
def submit(txn: Txn, command: Submit) -> Done:
    state = txn.state
    if not command.jobs:
        raise Refused("invalid", "there are no jobs in the request; send at least one")
    room.require_places(state, txn.user, len(command.jobs))
    check_effort([each.spec for each in command.jobs], state.level)
    first = next_id = state.next_id
    ids, began, total = [], txn.effort, 0
    with room.kept(txn, txn.user):
        for number, each in enumerate(command.jobs, 1):
            try:
                if size := _size(each.spec):
                    check_size(total := total + txn.recorded_size(size))
                job = _add(txn, next_id, each, size, command, began)
            except Refused as refused:
                where = f"job {number} of {len(command.jobs)}: " if len(command.jobs) > 1 else ""
                raise Refused(refused.code, where + refused.message) from None
            ids.append(job.id)
            next_id = last_id(job) + 1
    if pages := [name for each in command.jobs for name in each.spec.lines]:
        uploads.hand_over(txn, pages)
    txn.spend_more(total // BYTES_A_JOB)
    issue(txn, next_id - first)
    return Done(ids=tuple(ids), count=len(ids))


def check_effort(specs: Sequence[JobSpec], level: int) -> None:
    """A batch is applied in one piece, on the loop that carries the heartbeats."""
    most_after, most_text = (MAX_DEPENDENCIES, MAX_INDEX_TEXT) if level >= levels.SHARED_WORK else _FIRST_BOUNDS
    after = followed = text = 0
    for spec in specs:
        text += len(spec.array)
        if spec.after:
            after += len(spec.after)
            followed += sum(each.each for each in spec.after)
    if after > most_after or followed > MAX_FOLLOWED or text > most_text:
        most = f"{most_after:,} dependencies, {MAX_FOLLOWED} of them element by element"
        raise Refused("invalid", f"one request takes {most}, and {most_text:,} characters of indexes; split it")


def check_size(total: int) -> None:
    if total > MAX_SPEC_BYTES:
        what = "the arguments, lists and overlapping array ranges of one request"
        raise Refused("invalid", f"{what} may take {MAX_SPEC_BYTES >> 20} MiB of memory; split it")


def _size(spec: JobSpec) -> int:
    try:
        return spec_bytes(spec)
    except Invalid as error:
        raise Refused("invalid", str(error)) from None


def _admitted(txn: Txn, asked: JobSpec, size: int) -> tuple[JobSpec, tuple[str, ...]]:
    """The spec as it is stored, and the fields that its queue filled in."""
    state, last = txn.state, txn.admitted
    if last and last.user == txn.user and last.config is state.config and admitted_alike(asked, last.asked):
        spec, defaults = state.pool.with_command(last.stored, asked.command, size), last.defaults
    elif asked.env is not None or asked.script is not None:
        raise Refused("invalid", "a job's environment and script must come as blobs")
    else:
        spec = state.pool.spec(admit(asked, txn.user, state.config, state.level, unix_groups(state, txn.user)), size)
        defaults = state.pool.share(defaults_in(spec, asked)) if state.level >= levels.QUEUE_DEFAULTS else ()
        txn.admitted = Admitted(txn.user, state.config, asked, spec, defaults)
    check_reservation(state, spec, txn.user)
    return spec, defaults


def _granted(txn: Txn, asked: JobSpec) -> int | None:
    if txn.privileged or txn.state.level < levels.GRANTED_PRIORITY:
        return None
    return txn.state.config.qos[asked.qos].priority if asked.qos else 0


def _add(txn: Txn, id_: int, submission: Submission, size: int, command: Submit, began: float) -> Job:
    state, (spec, defaults) = txn.state, _admitted(txn, submission.spec, size)
    if spec.lines and not all(map(state.blobs.__contains__, spec.lines)):
        raise Refused("invalid", "a page of its lines was never uploaded, or too long ago; send them again")
    waiting: JobState = "held" if spec.hold else "pending"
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
        array=_new_array(id_, spec, waiting, state.level) if spec.array else None,
        granted=_granted(txn, submission.spec) if submission.spec.priority else None,
        defaults=defaults,
        spec_bytes=size and txn.recorded_size(size),
    )
    never = ""
    if spec.after:
        left, never = dependencies.unmet(state, job, tuple(each for each in spec.after if not each.each), command)
        job = replace(job, waits_for=left)
    job = waits.behind_namesake(state, job)
    txn.put("jobs", id_, job)
    if spec.after:
        followers.follow_arrays(txn, job, command, began)
        if never:
            lifecycle.cancel_waiting(txn, state.jobs[id_], never)
            # A long list takes a job in the history for met. This one may have failed it, and a requeue must know.
            txn.put("jobs", id_, replace(state.jobs[id_], waits_for=job.waits_for))
    return job


def _new_array(id_: int, spec: JobSpec, waiting: JobState, level: int) -> Array:
    indexes = parse_array(spec.array)
    ready = ((id_ + 1, id_ + indexes.size),)
    counts, tally = {waiting: indexes.size}, Tally() if level >= levels.TALLIES else None
    return Array(indexes.size, indexes.throttle, ready=ready, counts=counts, held=spec.hold, tally=tally)


def _keep_blob(txn: Txn, name: str, command: Submit) -> str:
    if name not in txn.state.blobs:
        if name not in command.blobs:
            raise Refused("stale", "the job's environment or script is no longer stored; send it again")
        txn.put_blob(name, command.blobs[name])
    return txn.state.pool.share(name)


def check_reservation(state: State, spec: JobSpec, user: str) -> None:
    if not (name := spec.reservation):
        return
    if (reservation := state.reservations.get(name)) is None:
        raise Refused("invalid", f"there is no reservation {name!r}; {nearest(name, state.reservations)}")
    what, unix = f"reservation {name!r}", unix_groups(state, user)
    if not reservation.users or not is_listed(reservation.users, user, what, state.config, unix):
        raise Refused("forbidden", f"{user} may not use reservation {name!r}; ask an admin for one that names you")
