"""The outbox: what the configured receivers are to be told.

Notices have rising ids and each receiver a cursor, and the outbox is trimmed behind the last of those. When it is full,
the user who has the most in it gives way. A new notice always finds room, so a receiver that keeps up misses none.
"""

from typing import Literal

from hasched.model import levels
from hasched.model.cluster import Notice, Value, Worker
from hasched.model.commands import Delivered, Done
from hasched.model.config import Config, Receiver
from hasched.model.jobs import Job
from hasched.state.handlers import handler
from hasched.state.txn import Txn

MAX_NOTICES = 100_000
"""Beyond this one is dropped, and counted, even though a receiver lacks it."""

Kind = Literal["job_ended", "job_failed", "host_drained"]


def wants(receiver: Receiver, kind: Kind) -> bool:
    """A failure is also an end."""
    return kind in receiver.events or (kind == "job_failed" and "job_ended" in receiver.events)


def job_ended(txn: Txn, job: Job) -> None:
    """An array is told of once, as a whole."""
    if job.parent or not txn.state.config.notify:
        return
    last = job.attempts[-1] if job.attempts else None
    data: dict[str, Value | int | None] = {
        "job": job.id,
        "name": job.spec.name,
        "user": job.user,
        "queue": job.spec.queue,
        "project": job.spec.project,
        "state": job.state,
        "exit_code": job.exit_code,
        "reason": job.reason,
        "attempt": len(job.attempts),
        "host": last.allocation.shares[0].host if last else None,
        "elements": job.array.size if job.array else None,
        "submitted": job.submitted,
        "started": last.started if last else None,
        "ended": job.ended,
        "mail_user": job.spec.mail_user,
        "mail_type": job.spec.mail_type,
    }
    _post(txn, "job_ended" if job.state in ("done", "cancelled") else "job_failed", data)


def host_drained(txn: Txn, worker: Worker) -> None:
    _post(txn, "host_drained", {"host": worker.name, "reason": worker.drain, "by": worker.drained_by})


def _post(txn: Txn, kind: Kind, data: dict[str, Value | int | None]) -> None:
    state = txn.state
    if not any(wants(receiver, kind) for receiver in state.config.notify.values()):
        return
    number = state.header.next_notice
    txn.put("notices", number, Notice(number, txn.now, kind, data, state.epoch))
    txn.head(next_notice=number + 1)
    if len(state.notices) > MAX_NOTICES:
        shared = state.level >= levels.SHARED_NOTICES
        ids = max(state.notices_of.values(), key=lambda own: (len(own), -own[0])) if shared else state.notice_ids
        txn.put("notices", ids[0], None)
        txn.head(dropped_notices=state.header.dropped_notices + 1)


def set_receivers(txn: Txn, config: Config) -> None:
    """A new receiver hears only of what happens from now on."""
    for name in sorted(txn.state.delivered.keys() ^ config.notify.keys()):
        txn.put("delivered", name, txn.state.header.next_notice - 1 if name in config.notify else None)


@handler()
def delivered(txn: Txn, command: Delivered) -> Done:
    upto = min(command.notice, txn.state.header.next_notice - 1)
    if upto > txn.state.delivered.get(command.receiver, upto):
        txn.put("delivered", command.receiver, upto)
    return Done()
