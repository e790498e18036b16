"""Workers: registering, reporting exits, being lost, and being drained or removed.

An attempt under a lease may be given up only once its processes are certainly gone. That is so when its own journal
comes back from a reboot. In every other case (silence, or another journal, which may even be another machine) it waits
for `Expire`.
"""

from msgspec.structs import replace

from hasched.model.cluster import Worker
from hasched.model.commands import Done, Drain, Expire, Lose, Register, RemoveWorker, Report
from hasched.model.errors import nearest
from hasched.model.jobs import Exit, Job
from hasched.state import attempts, hostpools
from hasched.state.handlers import handler
from hasched.state.recovery import give_up_on
from hasched.state.store import State
from hasched.state.txn import Refused, Txn

MAX_CPUS = 1_000_000
MAX_MEM_MB = 2**40


@handler()
def register(txn: Txn, command: Register) -> Done:
    state, name, facts = txn.state, command.name, command.facts
    if name in state.enrollments and state.enrollments[name].revoked:
        raise Refused("forbidden", f"worker {name} has been revoked; join it again with a new token")
    if not (0 <= facts.cpus <= MAX_CPUS and 0 <= facts.mem_mb <= MAX_MEM_MB):
        raise Refused("invalid", f"worker {name} offers {facts.cpus} CPUs and {facts.mem_mb} MB; check its settings")
    hostpools.registering(txn, name)
    old = state.workers.get(name)
    worker = replace(old or Worker(name, facts), facts=facts, journal=command.journal, boot=command.boot, state="up")
    if old is None or (old.state, old.journal, old.boot) != ("up", command.journal, command.boot):
        worker = replace(worker, since=txn.now)
    if worker != old:
        txn.put("workers", name, worker)
    rebooted = old is not None and old.boot != command.boot
    for job, journal in _shares_on(state, name):
        own = journal == command.journal
        if rebooted if own else job.attempts[-1].lease is None:
            _lose(txn, job, name, f"{name} was restarted" if rebooted else f"{name} came back without its journal")
    return Done()


@handler()
def report(txn: Txn, command: Report) -> Done:
    """An exit that is stale, repeated or from another journal attaches to nothing."""
    attached = 0
    for exit_ in command.exits:
        found = attempts.open_share(txn.state, exit_.job, exit_.attempt, exit_.host)
        if found and found[1] == command.journal:
            attempts.record_exit(txn, found[0], exit_)
            attached += 1
    return Done(count=attached)


@handler()
def lose(txn: Txn, command: Lose) -> Done:
    worker = _find(txn.state, command.name)
    if worker.state != "lost":
        txn.put("workers", worker.name, replace(worker, state="lost", since=txn.now))
    unleased = [job for job, _ in _shares_on(txn.state, worker.name) if job.attempts[-1].lease is None]
    for job in unleased:
        _lose(txn, job, worker.name, f"{worker.name} stayed silent and was declared lost")
    return Done(count=len(unleased))


@handler()
def expire(txn: Txn, command: Expire) -> Done:
    expired = 0
    for id_, number in command.attempts:
        found = attempts.open_share(txn.state, id_, number, command.host)
        if found and found[0].attempts[-1].lease is not None:
            _lose(txn, found[0], command.host, f"its lease on {command.host} ran out")
            expired += 1
    return Done(count=expired)


@handler()
def drain(txn: Txn, command: Drain) -> Done:
    """The cluster's own drains and resumes, which come from health checks, never override a person's drain."""
    changed = []
    for worker in [_find(txn.state, name) for name in dict.fromkeys(command.names)]:
        if (worker.drained_by and not txn.user) or (worker.drain, worker.drained_by) == (command.reason, txn.user):
            continue
        if command.reason:
            attempts.drain(txn, worker, command.reason, txn.user)
        elif worker.drain:
            txn.put("workers", worker.name, replace(worker, drain="", drained_by=""))
        else:
            continue
        changed.append(worker.name)
    if changed:
        detail = ", ".join(changed) + (f": {command.reason}" if command.reason else "")
        txn.audit("drain" if command.reason else "resume", detail)
    return Done(count=len(changed))


@handler()
def remove(txn: Txn, command: RemoveWorker) -> Done:
    if (host := txn.state.pool_hosts.get(command.name)) and host.state == "stopping":
        txn.put("enrollments", command.name, None)
        txn.audit("remove_worker", f"{command.name}, without waiting for its pool's stop command")
        return Done(count=1)
    name = _find(txn.state, command.name).name
    if jobs := txn.state.used[name].attempts:
        raise Refused("conflict", f"{name} still has {jobs} jobs; drain it and wait until they end or are lost")
    give_up_on(txn, txn.state.workers[name])
    txn.put("workers", name, None)
    txn.audit("remove_worker", name)
    return Done(count=1)


def _find(state: State, name: str) -> Worker:
    if name not in state.workers:
        raise Refused("not_found", f"there is no worker {name!r}; {nearest(name, state.workers)}")
    return state.workers[name]


def _shares_on(state: State, host: str) -> list[tuple[Job, str]]:
    jobs = (state.jobs[id_] for id_ in sorted(state.on_worker[host]))
    return [found for job in jobs if (found := attempts.open_share(state, job.id, job.attempts[-1].number, host))]


def _lose(txn: Txn, job: Job, host: str, reason: str) -> None:
    attempts.record_exit(txn, job, Exit(job.id, job.attempts[-1].number, host, "lost", reason=reason))
