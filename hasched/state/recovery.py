"""Going on from one controller's state, which may lack the last entries of the log, with the jobs left running.

`begin` runs offline, on the survivor. It skips the ids that may have been issued, and holds every pending job, since it
may have been started. Each worker then testifies, once, to what it has run, and `adopt` brings the state up to that:
attempts that the state never saw are added, and exits that it never heard are recorded. The leader releases a held job
once every worker that could have run it has been heard. Nothing is ever started on a worker's word.

A job that was running may have had a further attempt in the lost entries. So its attempt is marked as *inherited*, and
if that ends while a worker is unheard, the job is held like the others instead of going back to the queue.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from hasched.model import arrays, commands, levels
from hasched.model.cluster import Facts, Recovery, Worker
from hasched.model.commands import Control, Done, FoundAttempt, Selector
from hasched.model.jobs import Allocation, Attempt, Exit, Job, JobSpec, Share
from hasched.state import attempts, codes, ids, lifecycle
from hasched.state.actions import ACTIONS
from hasched.state.awaiting import AWAITING, is_awaiting
from hasched.state.handlers import handler
from hasched.state.lifecycle import event_time, noted, with_attempt
from hasched.state.lineage import next_generation
from hasched.state.rows import SchedulerClaim
from hasched.state.store import State
from hasched.state.txn import Refused, Txn

IN_DOUBT = "it has run, and its outcome was in log entries that were lost; release it to run it again"
UNKNOWN = "unknown"
"""Stands for a user or a host that nobody can name any more."""
NOTICE_GAP = 10**9

_LOST_SCRIPT_NAME = "lost"
_LOST_SCRIPT = "#!/bin/sh\necho 'this job was rebuilt from what its worker knew; submit it again' >&2\nexit 1\n"


def hold_job(txn: Txn, job: Job, reason: str) -> None:
    """Holds a job that is pending or held by a recovery, and of an array such elements that have no record."""
    free = job.array is not None or job.state == "pending" or is_awaiting(job)
    if free and ACTIONS["hold"](txn, job, Control("hold", Selector())):
        txn.put_job(replace(txn.state.jobs[job.id], reason=reason))


def begin(txn: Txn, now: float, term: int, survivor: str, next_id: int) -> None:
    """`term` is above any that the old cluster can have reached. `txn.now` is the time of the survivor's last entry."""
    state, header = txn.state, txn.state.header
    for id_ in list(state.ids):
        if (state.jobs[id_].spec.begin or 0.0) <= now:
            hold_job(txn, state.jobs[id_], AWAITING)
    for id_ in sorted(state.live):
        txn.put_job(with_attempt(state.jobs[id_], inherited=True))
    for name, worker in sorted(state.workers.items()):
        txn.put("workers", name, replace(worker, testimony="awaited" if worker.state == "up" else "allowed"))
    earlier = header.recovery or Recovery(0, 0.0)
    until = header.clock + state.config.cluster.lost_after
    txn.head(
        recovery=replace(earlier, term=term, as_of=header.time, open_until=until, newcomers=()),
        controllers=None,
        term_starts=(),
        claim=SchedulerClaim(header.claim.number + 1),
        sequence=0,
    )
    txn.now = now
    _skip_to(txn, next_id)
    txn.head(id_debt=0.0)
    _renumber_notices(txn)
    next_generation(txn)
    for name in sorted(state.members.keys() - {survivor}):
        txn.put("members", name, None)
    txn.audit("recover", f"{survivor} goes on alone; job ids go on from {state.next_id}")


def _renumber_notices(txn: Txn) -> None:
    """A receiver may have had other notices under the next ids, and would drop the new ones as repeats."""
    state = txn.state
    for id_, notice in sorted(state.notices.items()):
        txn.put("notices", id_, None)
        txn.put("notices", id_ + NOTICE_GAP, replace(notice, id=id_ + NOTICE_GAP))
    for receiver, last in sorted(state.delivered.items()):
        txn.put("delivered", receiver, last + NOTICE_GAP)
    txn.head(next_notice=state.header.next_notice + NOTICE_GAP)


@handler()
def skip_ids(txn: Txn, command: commands.SkipIds) -> Done:
    if command.issued > txn.state.next_id:
        _skip_to(txn, ids.after_gap(txn.state.header, 0.0, command.issued))
        txn.audit("skip_ids", f"ids up to {command.issued - 1} had been issued, so they go on from {txn.state.next_id}")
    return Done()


def _skip_to(txn: Txn, next_id: int) -> None:
    if recovery := txn.state.header.recovery:
        skipped = arrays.union(recovery.skipped, ((txn.state.next_id, next_id - 1),))
        txn.head(recovery=replace(recovery, skipped=skipped))
    txn.head(next_id=next_id)


def may_testify(state: State, name: str, term: int) -> bool:
    """`term` is the latest that the worker has obeyed. One that joined in the lost entries has no record."""
    recovery, worker = state.header.recovery, state.workers.get(name)
    return recovery is not None and _is_believed(state, name) and (worker is not None or 0 < term < recovery.term)


def _is_believed(state: State, name: str) -> bool:
    """A host with no record has only its own word for having run anything, so it gets no more than `lost_after`."""
    if (recovery := state.header.recovery) is None:
        return False
    if worker := state.workers.get(name):
        return bool(worker.testimony)
    return state.header.clock <= recovery.open_until and name not in recovery.newcomers


def note_newcomer(txn: Txn, name: str) -> None:
    """A host that joins after a recovery has run nothing before it."""
    if (recovery := txn.state.header.recovery) and name not in txn.state.workers and _is_believed(txn.state, name):
        txn.head(recovery=replace(recovery, newcomers=(*recovery.newcomers, name)))


def was_skipped(state: State, id_: int) -> bool:
    return state.header.recovery is not None and arrays.contains(state.header.recovery.skipped, id_)


def is_news(state: State, host: str, id_: int, number: int) -> bool:
    """Whether the state could learn anything from what this host knows of that attempt."""
    if (job := state.job(id_)) is None:
        return was_skipped(state, id_)
    return job.array is None and (number > len(job.attempts) or bool(attempts.open_share(state, id_, number, host)))


@handler()
def adopt(txn: Txn, command: commands.Adopt) -> Done:
    state, host = txn.state, command.host
    known = state.workers.get(host)
    if not _is_believed(state, host):
        raise Refused("stale", f"{host} has said already what it ran, or comes too late to")
    # It may have been restarted in the lost entries, and what it runs now must not be lost for that.
    txn.put("workers", host, replace(_worker(txn, host), boot=command.boot))
    for each in command.attempts:
        if each.attempt <= codes.MAX_ATTEMPTS and is_news(state, host, each.job, each.attempt):
            _adopt(txn, host, command.journal, each)
    if command.last:
        _conclude(txn, command, whole=command.whole and (known is None or known.journal in ("", command.journal)))
    return Done()


def give_up_on(txn: Txn, worker: Worker) -> None:
    """It will never say all that it ran, so the jobs that it could have run stay held."""
    if (recovery := txn.state.header.recovery) and worker.testimony == "awaited":
        txn.head(recovery=replace(recovery, unheard=tuple(sorted({*recovery.unheard, worker.name}))))


def _conclude(txn: Txn, command: commands.Adopt, *, whole: bool) -> None:
    state, host = txn.state, command.host
    for id_ in sorted(state.on_worker[host]):
        if host in state.jobs[id_].attempts[-1].unconfirmed:
            _never_arrived(txn, id_, host)
    if not whole:
        give_up_on(txn, state.workers[host])
    txn.put("workers", host, replace(state.workers[host], testimony=""))


def _worker(txn: Txn, name: str) -> Worker:
    """One that joined in the lost entries offers nothing until it registers."""
    if name not in txn.state.workers:
        txn.put("workers", name, Worker(name, Facts(0, 0), since=txn.now, testimony="awaited"))
    return txn.state.workers[name]


def _adopt(txn: Txn, host: str, journal: str, told: FoundAttempt) -> None:
    state = txn.state
    with _dated_back(txn):
        job = lifecycle.own_record(txn, told.job) if state.job(told.job) else _recreate(txn, told)
        if told.attempt > len(job.attempts):
            if job.parent and job.parent not in state.jobs:
                return
            held = _is_held_since(state, job)
            _start(txn, _made_pending(txn, job), told, host)
            if held:
                txn.put_job(with_attempt(replace(state.jobs[job.id], halted_by=job.halted_by), held=True))
    _confirm(txn, state.jobs[told.job], host, journal, told)
    if (found := attempts.open_share(state, told.job, told.attempt, host)) and found[1] == journal:
        _catch_up(txn, found[0], host, told)
    for other in state.jobs[told.job].attempts[-1].unconfirmed:
        if told.job in state.on_worker[other] and not state.workers[other].testimony:
            _never_arrived(txn, told.job, other)
    if state.jobs[told.job].state == "pending":
        hold_job(txn, state.jobs[told.job], AWAITING)


def _is_held_since(state: State, job: Job) -> bool:
    """By a person, after the recovery. An earlier hold must have been released in the lost entries."""
    assert state.header.recovery
    if state.level < levels.KEPT_HOLDS or is_awaiting(job):
        return False
    if job.attempts and job.attempts[-1].held and job.state in ("held", "running"):
        return True
    if job.state != "held":
        return False
    notes = (*job.notes, *(state.jobs[job.parent].notes if job.parent else ()))
    return any(note.time > state.header.recovery.as_of and note.text.startswith("held by ") for note in notes)


@contextmanager
def _dated_back(txn: Txn) -> Iterator[None]:
    """Nobody knows when a lost entry was written, only that it came after the survivor's last."""
    assert txn.state.header.recovery
    now, txn.now = txn.now, min(txn.now, txn.state.header.recovery.as_of)
    try:
        yield
    finally:
        txn.now = now


def _recreate(txn: Txn, told: FoundAttempt) -> Job:
    """Its script and environment are lost, so it must never run again, whoever requeues it."""
    if _LOST_SCRIPT_NAME not in txn.state.blobs:
        txn.put_blob(_LOST_SCRIPT_NAME, _LOST_SCRIPT)
    queue = next(name for name, each in sorted(txn.state.config.queues.items(), key=lambda item: not item[1].default))
    spec = told.spec or JobSpec(command=(UNKNOWN,), queue=queue)
    txn.put("jobs", told.job, Job(told.job, told.user or UNKNOWN, spec, "pending", txn.now, script=_LOST_SCRIPT_NAME))
    return txn.state.jobs[told.job]


def _made_pending(txn: Txn, job: Job) -> Job:
    if job.live_attempt:
        attempts.abandon(txn, job, "its outcome was in log entries that were lost", again=True)
    job = txn.state.jobs[job.id]
    fresh = replace(job, state="pending", waits_for=(), reason="", exit_code=None, signal=None, ended=None)
    lifecycle.save(txn, replace(fresh, halted_by=""))
    return txn.state.jobs[job.id]


def _start(txn: Txn, job: Job, told: FoundAttempt, host: str) -> None:
    began = event_time(job, txn.now)
    nowhere = Allocation((Share(UNKNOWN, 1, 0),))
    unseen = (
        Attempt(number, began, nowhere, ("",), exits=(Exit(job.id, number, UNKNOWN, "lost"),), ended=began)
        for number in range(len(job.attempts) + 1, told.attempt)
    )
    shares = told.shares or (Share(host, 1, job.spec.cpus or 1, job.spec.mem_mb or 0),)
    hosts = tuple(share.host for share in shares)
    if host not in hosts or len(set(hosts)) < len(hosts):
        raise Refused("invalid", f"job {job.id} cannot have run on the hosts that {host} names")
    journals = tuple(_worker(txn, name).journal for name in hosts)
    attempt = Attempt(told.attempt, began, Allocation(shares), journals, told.lease, unconfirmed=hosts, inherited=True)
    job = replace(job, state="running", attempts=(*job.attempts, *unseen, attempt))
    lifecycle.save(txn, noted(job, began, f"attempt {told.attempt} was found on {host} after a recovery"))


def _confirm(txn: Txn, job: Job, host: str, journal: str, told: FoundAttempt) -> None:
    """Each host knows its own share in full, and of the others' only the tasks and CPUs."""
    attempt = job.live_attempt
    if attempt is None or host not in attempt.unconfirmed:
        return
    shares, journals = list(attempt.allocation.shares), list(attempt.journals)
    at = next(at for at, share in enumerate(shares) if share.host == host)
    shares[at], journals[at] = next((share for share in told.shares if share.host == host), shares[at]), journal
    rest = tuple(name for name in attempt.unconfirmed if name != host)
    shared = attempt.allocation.shared or {name: amount for name, amount in told.shared.items() if amount > 0}
    allocation = Allocation(tuple(shares), shared)
    lifecycle.save(txn, with_attempt(job, allocation=allocation, journals=tuple(journals), unconfirmed=rest))


def _catch_up(txn: Txn, job: Job, host: str, told: FoundAttempt) -> None:
    """Orders that the worker has had stand, and of two time limits the longer."""
    attempt = job.attempts[-1]
    if told.shares:
        signals = max(attempt.signals, told.signals, key=lambda each: each[-1].number if each else 0)
        limits = (job.spec.time_limit, told.time_limit)
        limit = None if None in limits else max(filter(None, limits))
        job = with_attempt(job, stop=attempt.stop or told.stop, signals=signals)
        job = replace(job, spec=replace(job.spec, time_limit=limit))
        if job != txn.state.jobs[job.id]:
            lifecycle.save(txn, job)
    if told.exit:
        attempts.record_exit(txn, job, replace(told.exit, job=job.id, attempt=attempt.number, host=host))
    elif told.forgotten and (attempt.stop or len(attempt.allocation.shares) > 1):
        _lose(txn, job, host, f"its outcome on {host} was in log entries that were lost")
    elif told.forgotten:
        attempts.abandon(txn, job, f"it ended on {host}, in log entries that were lost", again=True)
        hold_job(txn, txn.state.jobs[job.id], IN_DOUBT)


def _never_arrived(txn: Txn, id_: int, host: str) -> None:
    _lose(txn, txn.state.jobs[id_], host, f"its part never reached {host} before the controllers were lost")


def _lose(txn: Txn, job: Job, host: str, reason: str) -> None:
    attempts.record_exit(txn, job, Exit(job.id, job.attempts[-1].number, host, "lost", reason=reason))


@handler()
def clear(txn: Txn, command: commands.Clear) -> Done:
    release = Control("release", Selector())
    cleared = [id_ for id_ in command.jobs if id_ in txn.state.jobs and is_awaiting(txn.state.jobs[id_])]
    for id_ in cleared:
        ACTIONS["release"](txn, txn.state.jobs[id_], release)
        txn.put_job(replace(txn.state.jobs[id_], reason=""))
    return Done(count=len(cleared))
