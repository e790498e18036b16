"""The mail that waits to be sent.

A letter is written by the very entry that changes its job, and stays until the leader says that the server has it, so
no failover loses one. Letters are apart from the notices and have no common order: each user has a bounded part of the
table, and so cannot delay or push out another's. Without `ARRAY_TASKS`, an array gives each kind of letter once.
"""

from msgspec.structs import replace

from hasched.model.commands import Done, Mailed, Remind
from hasched.model.config import Config
from hasched.model.hostnames import short_hosts
from hasched.model.jobs import ENDED, WAITING, Array, Job
from hasched.model.letters import Letter, asked_types, recipients
from hasched.model.mailtypes import TIME_MARKS
from hasched.state.endings import NEVER_MET
from hasched.state.handlers import handler
from hasched.state.store import State
from hasched.state.txn import Txn, clip

MAX_OF_A_USER = 1000
MAX_LETTERS = 100_000
ALWAYS_OF_A_USER = 10
"""So many of each user's have room even beyond `MAX_LETTERS`."""
_FAILED = ("failed", "timeout", "lost")


def job_moved(txn: Txn, old: Job, job: Job) -> None:
    """For a plain job or an element whose state has changed, or an array that has ended."""
    types = asked_types(job.spec) if txn.state.config.mail.server else set()
    is_subject = ("ARRAY_TASKS" in types) == bool(job.parent) or not (job.parent or job.array)
    if is_subject and (kind := _kind(old, job, types)):
        _post(txn, job, kind)


def element_moved(txn: Txn, parent: Job, array: Array, old: Job, element: Job) -> Array:
    """Returns the array with what it must remember of that."""
    types = asked_types(parent.spec) if txn.state.config.mail.server else set()
    if not types or "ARRAY_TASKS" in types:
        return array
    if element.state in ENDED:
        return replace(array, last_failure=(element.id, len(element.attempts))) if element.state in _FAILED else array
    return _once(txn, parent, array, element, _kind(old, element, types))


def _once(txn: Txn, parent: Job, array: Array, element: Job, kind: str) -> Array:
    if not kind or kind in array.mailed:
        return array
    _post(txn, replace(element, id=parent.id, parent=0, spec=parent.spec, array=array), kind)
    return replace(array, mailed=(*array.mailed, kind))


def _kind(old: Job, job: Job, types: set[str]) -> str:
    """One event gives one letter, of the most telling kind that was asked for."""
    if job.state in ENDED:
        fitting = {
            "INVALID_DEPEND": job.state == "cancelled" and job.reason.startswith(NEVER_MET),
            "TIME_LIMIT": "timeout" in (job.array.counts if job.array else (job.state,)),
            "FAIL": job.state in _FAILED,
            "END": True,
        }
    else:
        waited, waits = old.state in WAITING, job.state in WAITING
        fitting = {"BEGIN": waited and not waits, "REQUEUE": waits and not waited}
    return next((kind for kind, fits in fitting.items() if fits and kind in types), "")


def ran_for(job: Job, now: float) -> float:
    """Its last attempt, as its time limit counts."""
    last = job.attempts[-1]
    return max(0.0, (last.ended or last.suspended_at or now) - last.started - last.suspended_for)


def marks_left(state: State, job: Job) -> list[int]:
    """The percentages of its time limit that a running job has yet to be told of, in order."""
    if job.state != "running" or job.array or not job.spec.time_limit:
        return []
    array = _array_that_speaks_for(state, job)
    types = asked_types(job.spec).difference(array.mailed if array else ())
    return [mark for kind, mark in TIME_MARKS.items() if kind in types and mark > job.attempts[-1].reminded]


def _array_that_speaks_for(state: State, job: Job) -> Array | None:
    return state.jobs[job.parent].array if job.parent and "ARRAY_TASKS" not in asked_types(job.spec) else None


@handler()
def remind(txn: Txn, command: Remind) -> Done:
    """Of several marks that passed during a failover, only the last is told."""
    state = txn.state
    for id_, attempt, mark in command.marks if state.config.mail.server else ():
        job = state.jobs.get(id_)
        if job is None or len(job.attempts) != attempt or mark not in marks_left(state, job):
            continue
        txn.put_job(replace(job, attempts=(*job.attempts[:-1], replace(job.attempts[-1], reminded=mark))))
        if array := _array_that_speaks_for(state, job):
            parent = state.jobs[job.parent]
            txn.put_job(replace(parent, array=_once(txn, parent, array, job, f"TIME_LIMIT_{mark}")))
        else:
            _post(txn, job, f"TIME_LIMIT_{mark}")
    return Done()


def _post(txn: Txn, job: Job, kind: str) -> None:
    state = txn.state
    for address in recipients(job.spec, job.user, state.config.mail):
        txn.spend(1)
        own = state.letters_of.get(job.user, ())
        if len(own) >= (MAX_OF_A_USER if len(state.letters) < MAX_LETTERS else ALWAYS_OF_A_USER):
            last = state.letters[own[-1]]
            txn.put("letters", last.id, replace(last, dropped=last.dropped + 1))
        else:
            txn.put("letters", number := state.header.next_letter, _letter(number, txn.now, job, kind, address))
            txn.head(next_letter=number + 1)


def _letter(number: int, now: float, job: Job, kind: str, address: str) -> Letter:
    last = job.attempts[-1] if job.attempts else None
    failure = job.array.last_failure if job.array else (job.id, last.number) if last else None
    return Letter(
        id=number,
        time=now,
        user=job.user,
        to=address,
        kind=kind,
        label=f"{job.parent}_{job.index}" if job.parent else str(job.id),
        state=job.state,
        name=job.spec.name,
        queue=job.spec.queue,
        reason=clip(job.notes[-1].text if kind == "REQUEUE" and job.notes else job.reason, 300),
        exit_code=job.exit_code,
        hosts=clip(short_hosts(share.host for share in last.allocation.shares), 200) if last else "",
        submitted=job.submitted,
        started=last.started if last else None,
        ran_for=ran_for(job, now) if last and kind != "BEGIN" else None,
        time_limit=job.spec.time_limit,
        counts=job.array.counts if job.array else {},
        output_of=failure if job.state in _FAILED else None,
    )


@handler()
def mailed(txn: Txn, command: Mailed) -> Done:
    if command.letter in txn.state.letters:
        txn.put("letters", command.letter, None)
    return Done()


def set_server(txn: Txn, config: Config) -> None:
    """Without one, what waits is discarded."""
    for number in () if config.mail.server else sorted(txn.state.letters):
        txn.put("letters", number, None)
