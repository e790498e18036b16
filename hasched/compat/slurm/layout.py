"""From the settings of `srun` to what its step asks of the job, and from what it is granted to each task's place.

The job's first host decides how many tasks go where. Which ranks those are, and which of the step's GPUs each one sees,
is decided here. No I/O.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hasched.model.errors import Invalid
from hasched.options.table import Settings

if TYPE_CHECKING:
    from hasched.client.answers import ShareView, StepShare
    from hasched.client.requests import StepAsk

_MEMORY = {"mem_per_cpu": "mem_per_cpu_mb", "mem_per_gpu": "mem_per_gpu_mb", "mem_per_host_mb": "mem_mb"}
_GPUS = ("gpus", "gpus_per_host", "total_gpus")


def ask_of(shares: Sequence[ShareView], given: Settings, inherited: Settings, *, as_the_job: bool) -> StepAsk:
    """What is `given` goes before what is `inherited`, which gives way where it would not fit.

    With `as_the_job`, a step that names no number of tasks has as many as the job.
    """
    named, avoided = given.get("include_hosts", []), given.get("exclude_hosts", [])
    allowed = [share for share in shares[given.get("relative", 0) :] if share["host"] not in avoided]
    hosts = given.get("hosts", 0)
    if named and hosts <= len(named):
        allowed = [share for share in allowed if share["host"] in named]
    if outside := [host for host in named if host not in {share["host"] for share in allowed}]:
        raise Invalid(f"Requested node configuration is not available: {outside[0]} is not among the job's hosts")
    if not allowed:
        raise Invalid("Requested node configuration is not available: none of the job's hosts is left")
    hosts = max(hosts, min(given.get("max_hosts") or 0, len(allowed)))
    if not (hosts or named or "tasks" in given) and inherited.get("hosts", len(allowed)) < len(allowed):
        hosts = inherited["hosts"]
    gpus = given if given.keys() & {*_GPUS} else {key: inherited[key] for key in _GPUS[:2] if key in inherited}
    tasks = _tasks(allowed[: hosts or None], len(shares), given, inherited, gpus, as_the_job)
    hosts = min(hosts, tasks)
    ask: StepAsk = {"tasks": tasks, "hosts": hosts, "tasks_per_host": given.get("tasks_per_host", 0)}
    if len(allowed) < len(shares):
        ask["only_hosts"] = [share["host"] for share in allowed]
    if len(named) <= (hosts or tasks):
        ask["include_hosts"] = named
    if given.get("dealing") == "arbitrary":
        counts = Counter(host_order(given, tasks))
        ask |= {"only_hosts": list(counts), "counts": list(counts.values())}
    ask |= _gpus(gpus, tasks, hosts or min(tasks, len(allowed)))
    ask["cpus"] = _cpus(allowed, ask, given, inherited)
    ask["exact"] = given.get("exact", bool(given.keys() & {"cpus", "cpus_per_gpu"} or given.get("exclusive")))
    memory = given if given.keys() & _MEMORY.keys() else inherited
    if key := next((key for key in _MEMORY if key in memory), ""):
        least = min(share["mem_mb"] or memory[key] for share in allowed)
        ask[_MEMORY[key]] = memory[key] if memory is given else min(memory[key], least)  # type: ignore[literal-required]
    return ask | {"pack": given.get("pack", False), "overlap": given.get("overlap", False)}


def host_order(given: Settings, tasks: int) -> list[str]:
    order: list[str] = given.get("host_order", [])
    if len(order) < tasks:
        raise Invalid(f"--distribution=arbitrary needs a host for each of {tasks} tasks, from -w or $SLURM_HOSTFILE")
    return order[:tasks]


def _tasks(
    used: Sequence[ShareView], of_job: int, given: Settings, inherited: Settings, gpus: Settings, as_the_job: bool
) -> int:
    if "tasks" in given:
        return int(given["tasks"])
    if given.get("dealing") == "arbitrary":
        return len(given.get("host_order", [])) or 1
    if "tasks_per_host" in given:
        return int(given["tasks_per_host"]) * len(used)
    on_hosts = gpus.get("gpus_per_host", 0) * len(used) or sum(len(share["gpus"]) for share in used)
    if "tasks_per_gpu" in given:
        return int(given["tasks_per_gpu"] * (gpus.get("total_gpus") or on_hosts or 1))
    if gpus.get("total_gpus") and gpus.get("gpus"):
        return max(int(gpus["total_gpus"] // gpus["gpus"]), 1)
    if (tasks := inherited.get("tasks")) and (len(used) == of_job or tasks <= sum(share["cpus"] for share in used)):
        return int(tasks)
    if tasks or as_the_job or inherited.keys() & {"tasks_per_gpu", "gpus"}:
        return sum(share["tasks"] for share in used)
    return int(inherited.get("tasks_per_host", 1)) * len(used)


def _gpus(gpus: Settings, tasks: int, hosts: int) -> StepAsk:
    if gpus.get("gpus"):
        return {"gpus_per_task": gpus["gpus"]}
    if "gpus_per_host" in gpus:
        return {"gpus_per_host": gpus["gpus_per_host"]}
    if "total_gpus" in gpus:
        return {"gpus_per_host": -(-gpus["total_gpus"] // hosts), "hosts": hosts}
    return {"gpus_per_host": 0} if "gpus" in gpus else {}


def _cpus(allowed: Sequence[ShareView], ask: StepAsk, given: Settings, inherited: Settings) -> int:
    if given.get("overcommit"):
        return 0
    if "cpus" in given:
        return int(given["cpus"])
    hosts = ask["hosts"] or min(ask["tasks"], len(allowed))
    on_host = ask.get("gpus_per_host")
    gpus = ask.get("gpus_per_task") or (len(allowed[0]["gpus"]) if on_host is None else on_host) * hosts / ask["tasks"]
    if "cpus_per_gpu" in given:
        return max(int(given["cpus_per_gpu"] * gpus), 1)
    usual = inherited.get("cpus") or max(int(inherited.get("cpus_per_gpu", 0) * gpus), 1)
    # A step may cut the job's CPUs into more tasks than the job has.
    room = sorted((share["cpus"] // usual for share in allowed), reverse=True)[:hosts]
    return usual if sum(room) >= ask["tasks"] and all(room) else 1


def ranks_of(shares: Sequence[StepShare], settings: Settings) -> list[list[int]]:
    """For each host."""
    size, how = sum(share["tasks"] for share in shares), settings.get("dealing", "block")
    ranks: dict[str, list[int]] = {share["host"]: [] for share in shares}
    if how == "arbitrary":
        for rank, host in enumerate(host_order(settings, size)):
            ranks[host].append(rank)
        return list(ranks.values())
    dealt, at_once, open_ = 0, size if how == "block" else settings["plane"], list(shares)
    while open_ := [share for share in open_ if len(ranks[share["host"]]) < share["tasks"]]:
        for share in open_:
            own = ranks[share["host"]]
            own += range(dealt, dealt := dealt + min(at_once, share["tasks"] - len(own)))
    return list(ranks.values())


def gpus_of_task(gpus: Sequence[int], local_rank: int, ask: StepAsk, settings: Settings) -> list[int]:
    """Of the step's on its host. A map or a mask counts among those from 0."""
    how, value = settings.get("gpu_bind", ("", None))
    if not how and (per_gpu := settings.get("tasks_per_gpu")):
        how, value = "single", per_gpu
    elif not how and ask.get("gpus_per_task"):
        how, value = "per_task", ask["gpus_per_task"]
    if not gpus or ask["tasks"] == 1 or value is None:
        return list(gpus)
    if how == "single":
        return [gpus[local_rank // value % len(gpus)]]
    if how == "per_task":
        return [gpus[(local_rank * value + at) % len(gpus)] for at in range(min(value, len(gpus)))]
    places = value[local_rank % len(value)]
    if max(places) >= len(gpus):
        raise Invalid(f"--gpu-bind names GPU {max(places)}, and the step has {len(gpus)} on that host, counted from 0")
    return [gpus[place] for place in places]


def cpu_binding(share: StepShare, ask: StepAsk, settings: Settings) -> str:
    """As Slurm does unasked: tasks are bound where they use up the step's CPUs. A shell is not."""
    if asked := settings.get("cpu_bind"):
        return str(asked)
    return "cores" if share["tasks"] * ask["cpus"] == len(share["cpus"]) > 0 and not settings.get("pty") else "none"
