"""`scontrol update`: each key of a job is read as the option of `sbatch` that it stands for."""

import re

from hasched.client import routes
from hasched.client.answers import JobDetail
from hasched.client.jobs import LIVE, WAITING, control, matching
from hasched.client.submission import wire
from hasched.client.transport import Transport
from hasched.compat.columns import span
from hasched.compat.line import UsageError, job_refs, own_name, warn
from hasched.compat.slurm.node_updates import update_hosts
from hasched.model import given
from hasched.model.errors import Invalid, nearest
from hasched.options.slurm import SLURM
from hasched.options.table import GIVEN, Layer, Settings, amount, count, one_of

OPTIONS = {
    "Account": "--account",
    "Comment": "--comment",
    "CPUsPerTask": "--cpus-per-task",
    "Dependency": "--dependency",
    "EligibleTime": "--begin",
    "ExcNodeList": "--exclude",
    "Features": "--constraint",
    "Gres": "--gres",
    "JobName": "--job-name",
    "Licenses": "--licenses",
    "MailType": "--mail-type",
    "MailUser": "--mail-user",
    "MinMemoryCPU": "--mem-per-cpu",
    "MinMemoryNode": "--mem",
    "MinTmpDiskNode": "--tmp",
    "Name": "--job-name",
    "Nice": "--nice",
    "NumNodes": "--nodes",
    "NumTasks": "--ntasks",
    "Partition": "--partition",
    "Priority": "--priority",
    "ReqNodeList": "--nodelist",
    "ReqNodes": "--nodes",
    "ReqProcs": "--ntasks",
    "ReservationName": "--reservation",
    "StartTime": "--begin",
    "StdErr": "--error",
    "StdIn": "--input",
    "StdOut": "--output",
    "TasksPerNode": "--ntasks-per-node",
    "TimeLimit": "--time",
    "TimeMin": "--time-min",
    "WorkDir": "--chdir",
}
KEYS = (*OPTIONS, "ArrayTaskThrottle", "NumCPUs", "QOS", "Requeue")
_REQUESTS = ("constraint", "gres", "licenses", "tmp")
"""These share the job's list of requests, and each is an option and a setting of that name."""


def update(transport: Transport, words: list[str]) -> int:
    if words and words[0].lower() in ("job", "jobid", "node", "nodename") and words[1:]:
        words = [f"{words[0]}={words[1]}", *words[2:]]
    if bare := [word for word in words if "=" not in word and word.lower() != "nice"]:
        raise UsageError(f"{bare[0]!r} has no value; write KEY=VALUE")
    pairs = {key.lower(): value for key, _, value in (word.partition("=") for word in words)}
    if hosts := pairs.pop("nodename", "") or pairs.pop("node", ""):
        return update_hosts(transport, hosts, pairs)
    ids = job_refs(pairs.pop("jobid", "") or pairs.pop("job", ""))
    if not ids and "jobname" in pairs and len(pairs) > 1:
        ids = named(transport, pairs.pop("jobname"))
    if not ids or not pairs:
        raise UsageError(
            "name a job or a host, as in 'scontrol update JobId=42 TimeLimit=60'; see also 'hasched config'"
        )
    asked = {_key(key): value for key, value in pairs.items()}
    holds = asked.get("Priority") == "0" and asked.pop("Priority")
    for id_ in ids:
        job = routes.JOB.at(id_).call(transport)
        if changes := _changes(job, dict(asked)):
            warn("scontrol", routes.UPDATE.at(id_).call(transport, {"changes": wire(changes)})["warnings"])
    if holds or "Priority" in asked:
        # To Slurm a hold is a priority of 0.
        control(transport, "hold" if holds else "release", ids)
    return 0


def named(transport: Transport, name: str) -> list[int | str]:
    """The caller's jobs of that name that have not ended."""
    found = matching(transport, {"name": [wire(name)], "user": [own_name(transport)], "state": (*WAITING, *LIVE)})
    if not (ids := [row["id"] for row in found] if name else []):
        raise Invalid(f"you have no job named {name!r} that waits or runs")
    return [*ids]


def _key(word: str) -> str:
    """A key may be cut short, as in `time=60`."""
    fitting = sorted((key for key in KEYS if len(word) > 2 and key.lower().startswith(word)), key=len)
    if word == "time" or fitting:
        return "TimeLimit" if word == "time" else fitting[0]
    raise UsageError(f"{word!r} cannot be updated here; {nearest(word, KEYS)}, or use 'hasched update'")


def _changes(job: JobDetail, asked: dict[str, str]) -> Settings:
    if shift := re.match(r"\+(?=[0-9])|-(?=[0-9])(?!1$)", asked.get("TimeLimit", "")):
        asked["TimeLimit"] = asked["TimeLimit"][1:]
    layer = Layer()
    SLURM.scan([f"{OPTIONS[key]}={value}" for key, value in asked.items() if key in OPTIONS], layer)
    changes = layer.settings | _without_option(job, asked)
    texts = changes.pop(GIVEN, {})
    if changes.pop("max_hosts", None):
        raise Invalid("NumNodes: a range cannot be set afterwards; name one number")
    if changes.pop("singleton", False) or changes.get("after"):
        raise Invalid("dependencies can only be cleared, with Dependency=; submit a new job to add some")
    if "time_limit" in changes:
        changes["no_time_limit"] = bool(changes["no_time_limit"])
        changes |= _shifted(job, changes["time_limit"] or 0, shift[0]) if shift else {}
    _memory(job, changes, texts)
    _requests(job, changes, texts)
    if "as_given" not in job:
        return {name: value for name, value in changes.items() if name not in given.SOFT_FIELDS}
    kept = given.options(given.still_true(job["as_given"], changes)) | texts
    as_given = [f"{name}={value}" for name, value in sorted(kept.items()) if value != ""]
    return changes | ({"as_given": as_given} if as_given != job["as_given"] else {})


def _without_option(job: JobDetail, asked: dict[str, str]) -> Settings:
    changes: Settings = {}
    if "ArrayTaskThrottle" in asked:
        changes["throttle"] = amount(asked["ArrayTaskThrottle"])
    if "Requeue" in asked:
        changes["on_lost"] = "requeue" if one_of("0", "1")(asked["Requeue"]) == "1" else "fail"
    if "NumCPUs" in asked and "CPUsPerTask" not in asked:
        changes["cpus"] = -(
            -count(asked["NumCPUs"]) // (count(asked["NumTasks"]) if "NumTasks" in asked else job["tasks"])
        )
    if "QOS" in asked and (asked["QOS"] or "normal") != (job["spec"]["qos"] or "normal"):
        raise Invalid("a QoS only chooses the queue and the priority at submission; update Partition or Priority")
    return changes


def _shifted(job: JobDetail, seconds: float, sign: str) -> Settings:
    if not (limit := job["time_limit"]):
        raise Invalid(f"job {job['label']} has no time limit to add to or take from; give a whole one")
    if sign == "-" and seconds >= limit:
        raise Invalid(f"job {job['label']} has a time limit of {span(limit)}, so that would leave it no time")
    return {"time_limit": limit + (seconds if sign == "+" else -seconds), "no_time_limit": False}


def _memory(job: JobDetail, changes: Settings, texts: Settings) -> None:
    """Memory for each CPU is stored for each task, so it follows a change of the CPUs."""
    before = given.options(job.get("as_given", ())).get("mem-per-cpu", "")
    if "mem_per_host_mb" in changes:
        changes["mem_mb"] = None
    elif "cpus" in changes and before.isdecimal():
        changes.setdefault("mem_per_cpu", int(before))
    if (each := changes.pop("mem_per_cpu", None)) is not None:
        cpus = changes.get("cpus") or job["spec"]["cpus"] or 1
        changes |= {"mem_mb": each * cpus, "mem_per_host_mb": None} if each else {"mem_mb": None, "mem_per_host_mb": 0}
        texts["mem-per-cpu"] = each


def _requests(job: JobDetail, changes: Settings, texts: Settings) -> None:
    if changes.keys().isdisjoint(_REQUESTS):
        return
    before, requests = given.options(job.get("as_given", ())), job["spec"]["requests"]
    for name in _REQUESTS:
        if name not in changes:
            texts |= {name: before[name]} if name in before else {}
            continue
        old = Layer()
        SLURM.scan([f"--{name}={before[name]}"] if name in before else [], old)
        requests = [each for each in requests if each not in old.settings.get(name, ())] + changes.pop(name)
        if name == "gres" and "gpus_per_host" in old.settings:
            changes.setdefault("gpus_per_host", 0)
            changes.setdefault("gpu_models", [])
    changes["requests"] = requests
