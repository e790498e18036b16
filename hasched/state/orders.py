"""What an admin has ordered for another user's job, which only an admin undoes.

A hold, a suspension or a cancellation *halts* the job. The mark stays on it whatever its owner does, and whatever
becomes of its attempt, until an admin releases, resumes or requeues it. An update *pins* the fields that say where and
when the job runs. Both are marks in the job's record, so an element that gets a record takes them from its array.
"""

from msgspec.structs import replace

from hasched.model import levels
from hasched.model.jobs import Job, JobSpec, Needs
from hasched.state.txn import Refused, Txn

PINNABLE = frozenset({"queue", "project", "priority", "time_limit", "begin", "throttle"})
HALTED = "an admin has stopped it, so only an admin may let it run"
"""Part of the stored format, like the sentences of `codes.py`."""
STILL_SUSPENDED = "its attempt ended while an admin had suspended it; it goes on once an admin resumes or releases it"
"""The reason of a held job, and as much a part of the stored format."""


def overrules(txn: Txn, job: Job) -> bool:
    """Whether the call is an admin's, on the job of somebody else."""
    return txn.admin and txn.user not in ("", job.user) and txn.state.level >= levels.ADMINS_ORDERS


def halted(txn: Txn, job: Job) -> Job:
    return replace(job, halted_by=txn.user) if overrules(txn, job) else job


def would_halt(txn: Txn, job: Job) -> bool:
    """An admin's order takes over the owner's own, which the owner could lift at any time."""
    return overrules(txn, job) and not job.halted_by


def require_unhalted(txn: Txn, job: Job) -> None:
    if job.halted_by and not txn.privileged:
        raise Refused("forbidden", HALTED)


def hold_reason(job: Job) -> str:
    return f"held by the admin {job.halted_by}; only an admin may release it" if job.halted_by else ""


def pinned_after(txn: Txn, job: Job, changes: dict[str, object], spec: JobSpec) -> tuple[str, ...]:
    """`spec` has the changes. The owner may still ask for less time or priority than an admin gave."""
    if overrules(txn, job):
        pinnable = PINNABLE.union(Needs.__struct_fields__ if txn.state.level >= levels.PINNED_NEEDS else ())
        return tuple(sorted({*job.pinned, *(changes.keys() & pinnable)}))
    old = job.spec
    modest = {
        **{name: getattr(spec, name) == getattr(old, name) for name in Needs.__struct_fields__},
        "priority": spec.priority <= old.priority,
        "time_limit": spec.time_limit is not None and (old.time_limit is None or spec.time_limit <= old.time_limit),
    }
    if not txn.privileged and (undone := [name for name in job.pinned if name in changes and not modest.get(name)]):
        raise Refused("forbidden", f"an admin has set its {', '.join(undone)}, so only an admin may change that")
    return job.pinned
