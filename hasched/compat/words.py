"""A job in Slurm's words: its id, state, reason and exit code. No state is `UNKNOWN`, which tools take as success."""

from __future__ import annotations

import grp
import os
import pwd
import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Literal

from hasched.client.jobs import ENDED, LIVE, STATES
from hasched.compat.columns import size
from hasched.compat.line import names
from hasched.compat.listing import ListedJob
from hasched.compat.listing import ranges as ranges
from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import is_among
from hasched.model.hostnames import short_hosts as short_hosts
from hasched.model.units import parse_size
from hasched.options.table import Settings

if TYPE_CHECKING:
    from hasched.client.answers import ShareView

NULL = "(null)"
MIN_JOB_AGE = 300
"""Seconds for which `squeue` and `scontrol` still know a job that has ended."""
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
    "PREEMPTED": ("PR", ("failed",)),
    "BOOT_FAIL": ("BF", ()),
    "DEADLINE": ("DL", ()),
    "REQUEUED": ("RQ", ()),
    "RESIZING": ("RS", ()),
    "REVOKED": ("RV", ()),
    "SPECIAL_EXIT": ("SE", ()),
    "STOPPED": ("ST", ()),
    "RESV_DEL_HOLD": ("RD", ()),
    "REQUEUE_FED": ("RF", ()),
    "REQUEUE_HOLD": ("RH", ()),
    "SIGNALING": ("SI", ()),
    "STAGE_OUT": ("SO", ()),
}
"""Each with its short form, and the states of ours that it may stand for. Those with none can still be asked for."""
_USUAL = {ours: name for name, (_, states) in reversed(SLURM_STATES.items()) for ours in states}
_FAILURES = {"out_of_memory": "OUT_OF_MEMORY", "preempted": "PREEMPTED"}
_WAITING_REASONS = {
    "held": "JobHeldUser",
    "dependency": "Dependency",
    "begin_time": "BeginTime",
    "array_throttle": "JobArrayTaskLimit",
    "queue_closed": "PartitionDown",
    "limit": "AssociationResourceLimit",
    "budget": "AssocGrpCPUMinutesLimit",
    "never_fits": "BadConstraints",
    "resources": "Resources",
    "fragmented": "Resources",
    "preempting": "Resources",
    "host_starting": "Resources",
    "behind_reservation": "Priority",
    "not_examined": "Priority",
    "set_aside": "BadConstraints",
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
    if job.requeued:
        return "REQUEUED"
    return _FAILURES.get(job.row.get("outcome_code", "")) or _USUAL[job.row["state"]]


def state(job: ListedJob) -> str:
    return "COMPLETING" if job.row["stopping"] else recorded_state(job)


def reason(job: ListedJob) -> str:
    row = job.row
    if row.get("outcome_code") == "dependency_failed":
        return "DependencyNeverSatisfied"
    if row.get("held_by_admin"):
        return "JobHeldAdmin"
    if row["reason_code"] == "resources" and "licenses" in job.given:
        why = job.why["reason"]
        if why and "resource" in why["details"]:
            return "Licenses"
    if row["state"] == "failed" and (row["signal"] or row["exit_code"] is None):
        return "JobLaunchFailure"
    return _ENDED_REASONS.get(row["state"]) or _WAITING_REASONS.get(row["reason_code"], "None")


def exit_code(job: ListedJob) -> str:
    """`CODE:SIGNAL`. The signal that stopped a job shows only in its steps."""
    row = job.row
    if row["state"] not in ENDED or (row["state"] in ("cancelled", "timeout") and not job.step):
        return "0:0"
    if row["signal"]:
        return f"0:{row['signal']}"
    return f"{row['exit_code'] or int(row['state'] in ('failed', 'lost'))}:0"


def derived_exit_code(job: ListedJob) -> str:
    """The highest of its steps."""
    row = job.row
    steps = job.history["steps"] if job.history else job.detail.get("steps") if row["state"] in LIVE else None
    if steps:
        return f"{steps['exit_code']}:{steps['signal']}"
    return f"{row.get('derived_exit_code', 0)}:{row.get('derived_signal', 0)}"


def as_wait_status(pair: str) -> int:
    code, signal = map(int, pair.split(":"))
    return signal or code << 8


def wait_status(job: ListedJob) -> int:
    return as_wait_status(exit_code(job))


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


def _given_number(job: ListedJob, option: str, otherwise: int) -> int:
    """The number that the option starts with. Any client may have written it, so it may have none."""
    found = re.match(r"-?[0-9]{1,15}", job.given.get(option, ""))
    return int(found[0]) if found else otherwise


def node_count(job: ListedJob) -> int:
    return job.row["hosts"] if job.hosts else max(_given_number(job, "nodes", 1), job.row["hosts"])


def _scaled(job: ListedJob, amount: int) -> int:
    """The row of a job that waits for a range of hosts, and names no number of tasks, is that of one host."""
    by_host = not job.hosts and "nodes" in job.given and job.spec["tasks"] is None
    return amount * node_count(job) if by_host else amount


def tasks(job: ListedJob) -> int:
    return _given_number(job, "ntasks", _scaled(job, job.row["tasks"]))


def cpus(job: ListedJob) -> int:
    return _scaled(job, job.row["cpus"])


def least_cpus(job: ListedJob) -> int:
    each = job.row["cpus"] // max(job.row["tasks"], 1) * _given_number(job, "ntasks-per-node", 1)
    return max(_given_number(job, "mincpus", 1), each)


def memory(job: ListedJob) -> str:
    """On each host, or for each CPU where it was asked for so."""
    return size(_given_number(job, "mem-per-cpu", job.row["mem_mb"] // job.row["hosts"]), job.units)


def tmp_disk(job: ListedJob) -> str:
    try:
        return size(parse_size(job.given.get("tmp", "0")), job.units)
    except Invalid:
        return "0"


def gres(job: ListedJob) -> str:
    """On each host. A job that asked for GPUs in another way is shown with its mean."""
    if "gres" in job.given:
        return ",".join(f"gres:{re.sub('^gres[:/]', '', item)}" for item in job.given["gres"].split(","))
    each = job.given.get("gpus-per-node") or job.row["gpus"] // job.row["hosts"]
    return f"gres:gpu:{each}" if each else "N/A"


def gpu_detail(share: ShareView) -> str:
    indexes = sorted({gpu["index"] for gpu in share["gpus"]})
    return f"gpu:{len(indexes)}(IDX:{ranges(indexes)})" if indexes else ""


def resources(job: ListedJob) -> str:
    row = job.row
    amounts = {"cpu": cpus(job), "mem": row["mem_mb"] and size(row["mem_mb"], job.units), "node": node_count(job)}
    return ",".join(f"{key}={value}" for key, value in (amounts | {"gres/gpu": row["gpus"]}).items() if value)


def qos(job: ListedJob) -> str:
    return (job.row["qos"] if "qos" in job.row else job.spec["qos"]) or "normal"


def priority(job: ListedJob) -> int:
    """To Slurm's tools, 0 means held."""
    return 0 if job.row["state"] == "held" else max(job.row["priority"], 1)


def nice(job: ListedJob) -> int:
    return _given_number(job, "nice", max(-job.row["priority"], 0))


def minutes(job: ListedJob) -> int | None:
    """Of its time limit."""
    return -int(-limit // 60) if (limit := job.row["time_limit"]) else None


def may_requeue(job: ListedJob) -> int:
    return int(job.spec["on_lost"] != "fail")


def restarts(job: ListedJob) -> int:
    return max(job.row["attempt"] - bool(job.hosts), 0)


def oversubscribe(job: ListedJob) -> str:
    return "NO" if job.spec["exclusive"] else "OK"


def command(job: ListedJob) -> str:
    return NULL if job.row["command"] in (["wrap"], ["sbatch"]) else " ".join(job.row["command"])


def file(job: ListedJob, stream: Literal["stdin", "stdout", "stderr"]) -> str:
    """What only the start settles, such as the host of a waiting job, stays as it is written."""
    row, spec = job.row, job.spec
    pattern = spec[stream] or {"stdin": "/dev/null", "stderr": spec["stdout"]}.get(stream, "")
    values: dict[str, int | str | None] = {"A": row["parent"] or row["id"], "t": 0, "n": 0, "s": "batch", "%": "%"}
    values |= {} if job.folded else {"j": row["id"], "J": row["id"], "a": row["index"]}
    values |= {"x": name(job).replace("/", "_"), "u": row["user"], "N": next(iter(job.hosts), None)}

    def fill(found: re.Match[str]) -> str:
        value = values.get(found[2])
        return found[0] if value is None else str(value).zfill(min(int(found[1] or 0), 10) * isinstance(value, int))

    path = re.sub(r"\\(.?)", r"\1", pattern) if "\\" in pattern else re.sub(r"%([0-9]{0,2})(.)", fill, pattern)
    return path and os.path.join(row["cwd"], path)


def dependency(job: ListedJob) -> str:
    waits = job.detail["waits_for"] if job.row["reason_code"] in ("dependency", "held") else ()
    kinds = (("aftercorr" if each["each"] else _CONDITIONS[each["on"]], each["job"]) for each in waits)
    between = "?" if any(each.get("group") for each in waits) else ","
    return between.join(f"{kind}:{other}(unfulfilled)" for kind, other in kinds) or NULL


def eligible(job: ListedJob) -> float | None:
    """A hold or a dependency that is over has left no time, so for such a job this is too early."""
    row = job.row
    if row["state"] == "held" or row["reason_code"] == "dependency":
        return None
    return max(row["submitted"], job.spec["begin"] or 0) if row["state"] == "pending" else row["submitted"]


def is_picked(job: ListedJob, settings: Settings) -> bool:
    """By the filters that the cluster's listing does not have."""

    def named(option: str) -> set[str]:
        return set(re.split(r"[][,&|()]|[:*][0-9]+(?=,|$)", job.given.get(option, "")))

    tests: dict[str, Callable[[list[str]], object]] = {
        "hosts": lambda hosts: any(is_among(host, hosts) for host in job.hosts),
        "qos": lambda names: qos(job) in names,
        "licenses": lambda names: named("licenses") & set(names),
        "constraints": lambda names: named("constraint") >= set(names),
        "groups": lambda names: set(map(str, group(job.row["user"]))) & set(names),
        "reservation": lambda names: job.spec["reservation"] in names,
    }
    return all(test(settings[key]) for key, test in tests.items() if key in settings)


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


@cache
def group(user: str) -> tuple[str, int]:
    """The name and the id of the user's primary group, as this host knows them."""
    gid = 65534
    try:
        gid = pwd.getpwnam(user).pw_gid
        return grp.getgrgid(gid).gr_name, gid
    except (KeyError, ValueError):
        return str(gid), gid


def users(text: str) -> list[str]:
    """Names, from names or uids."""
    found = []
    for word in names(text):
        try:
            found.append(pwd.getpwuid(int(word)).pw_name if word.isdecimal() else word)
        except (KeyError, OverflowError):
            found.append(word)
    return found
