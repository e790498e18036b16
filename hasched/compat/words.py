"""A job in Slurm's words: its id, state, reason and exit code. No state is `UNKNOWN`, which tools take as success."""

import pwd
from functools import cache

from hasched.client.jobs import ENDED, LIVE, STATES
from hasched.compat.columns import size
from hasched.compat.line import names
from hasched.compat.listing import ListedJob
from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import short_hosts

NULL = "(null)"
SLURM_STATES: dict[str, tuple[str, tuple[str, ...]]] = {
    "PENDING": ("PD", ("pending", "held")),
    "RUNNING": ("R", ("running",)),
    "SUSPENDED": ("S", ("suspended",)),
    "COMPLETING": ("CG", LIVE),
    "COMPLETED": ("CD", ("done",)),
    "CANCELLED": ("CA", ("cancelled",)),
    "FAILED": ("F", ("failed",)),
    "TIMEOUT": ("TO", ("timeout",)),
    "NODE_FAIL": ("NF", ("lost",)),
    "OUT_OF_MEMORY": ("OOM", ("failed",)),
    "CONFIGURING": ("CF", ()),
    "PREEMPTED": ("PR", ()),
    "BOOT_FAIL": ("BF", ()),
    "DEADLINE": ("DL", ()),
    "REQUEUED": ("RQ", ()),
    "RESIZING": ("RS", ()),
    "REVOKED": ("RV", ()),
    "SPECIAL_EXIT": ("SE", ()),
    "STOPPED": ("ST", ()),
}
"""Each with its short form, and the states of ours that it may stand for. Those with none can still be asked for."""
_USUAL = {ours: name for name, (_, states) in reversed(SLURM_STATES.items()) for ours in states}
_WAITING_REASONS = {
    "held": "JobHeldUser",
    "dependency": "Dependency",
    "begin_time": "BeginTime",
    "array_throttle": "JobArrayTaskLimit",
    "queue_closed": "PartitionDown",
    "limit": "AssociationResourceLimit",
    "never_fits": "BadConstraints",
    "resources": "Resources",
    "fragmented": "Resources",
    "preempting": "Resources",
    "behind_reservation": "Priority",
    "not_examined": "Priority",
    "worker_level": "ReqNodeNotAvail",
    "reserved_hosts": "ReqNodeNotAvail",
}
# PSI/J stops at a failed job whose reason it does not know, and it does not know OutOfMemory.
_ENDED_REASONS = {"failed": "NonZeroExitCode", "timeout": "TimeLimit", "lost": "NodeDown"}
_CONDITIONS = {"done": "afterok", "failed": "afternotok", "ended": "afterany", "started": "after"}


def parse_states(text: str) -> list[str]:
    """The long names, from long or short ones in any case, or from `all`."""
    known = {word: name for name, (short, _) in SLURM_STATES.items() for word in (name, short)}
    words = names(text.upper())
    if unknown := [word for word in words if word not in known and word != "ALL"]:
        raise Invalid(f"{unknown[0]!r} is not a state; {nearest(unknown[0], known)}")
    return list(SLURM_STATES) if "ALL" in words else [known[word] for word in words]


def our_states(slurm_states: list[str]) -> list[str]:
    return [ours for ours in STATES if any(ours in SLURM_STATES[name][1] for name in slurm_states)]


def recorded_state(job: ListedJob) -> str:
    """As the accounting has it, which knows no COMPLETING."""
    if job.row.get("outcome_code") == "out_of_memory":
        return "OUT_OF_MEMORY"
    return _USUAL[job.row["state"]]


def state(job: ListedJob) -> str:
    return "COMPLETING" if job.row["stopping"] else recorded_state(job)


def reason(job: ListedJob) -> str:
    row = job.row
    if row.get("outcome_code") == "dependency_failed":
        return "DependencyNeverSatisfied"
    if row["state"] == "failed" and (row["signal"] or row["exit_code"] is None):
        return "JobLaunchFailure"
    return _ENDED_REASONS.get(row["state"]) or _WAITING_REASONS.get(row["reason_code"], "None")


def exit_code(job: ListedJob) -> str:
    """`CODE:SIGNAL`. The signal that stopped a job shows only in its batch step."""
    row = job.row
    if row["state"] not in ENDED or (row["state"] in ("cancelled", "timeout") and not job.batch):
        return "0:0"
    if row["signal"]:
        return f"0:{row['signal']}"
    return f"{row['exit_code'] or int(row['state'] in ('failed', 'lost'))}:0"


def label(job: ListedJob) -> str:
    return f"{job.row['parent']}_[{indexes(job)}]" if job.folded else job.row["label"]


def indexes(job: ListedJob) -> str:
    if job.folded and job.array:
        return job.folded + (f"%{job.array['throttle']}" if job.array["throttle"] else "")
    return "N/A" if job.row["index"] is None else str(job.row["index"])


def raw_id(job: ListedJob) -> int:
    return (job.folded and job.row["parent"]) or job.row["id"]


def name(job: ListedJob) -> str:
    return job.row["name"] or job.row["command"][0].rpartition("/")[2]


def node_list(job: ListedJob) -> str:
    return short_hosts(job.hosts)


def node_count(job: ListedJob) -> int:
    return job.row["hosts"]


def memory(job: ListedJob) -> str:
    """On each host."""
    return size(job.row["mem_mb"] // node_count(job))


def gres(job: ListedJob) -> str:
    return f"gres:gpu:{job.row['gpus'] // node_count(job)}" if job.row["gpus"] else "N/A"


def resources(job: ListedJob) -> str:
    row = job.row
    amounts = {"cpu": row["cpus"], "mem": row["mem_mb"] and size(row["mem_mb"]), "node": node_count(job)}
    return ",".join(f"{key}={value}" for key, value in (amounts | {"gres/gpu": row["gpus"]}).items() if value)


def dependency(job: ListedJob) -> str:
    waits = job.detail["waits_for"] if job.row["reason_code"] in ("dependency", "held") else ()
    kinds = (("aftercorr" if each["each"] else _CONDITIONS[each["on"]], each["job"]) for each in waits)
    return ",".join(f"{kind}:{other}(unfulfilled)" for kind, other in kinds) or NULL


def end(job: ListedJob) -> float | None:
    """When it ended, or will at the latest."""
    row = job.row
    planned = row["started"] + row["time_limit"] if row["started"] and row["time_limit"] else None
    return row["ended"] or planned


@cache
def uid(user: str) -> int:
    """That of `nobody` where this host does not know the user."""
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return 65534


def users(text: str) -> list[str]:
    """Names, from names or uids."""
    found = []
    for word in names(text):
        try:
            found.append(pwd.getpwuid(int(word)).pw_name if word.isdecimal() else word)
        except (KeyError, OverflowError):
            found.append(word)
    return found
