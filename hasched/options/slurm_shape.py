"""What Slurm makes of its counts of hosts, tasks and CPUs when they are given together.

It runs on the merged settings of a job in Slurm's dialect, before GPUs and memory are worked out from the counts.
"""

from hasched.model.given import MAX_LENGTH
from hasched.options.table import GIVEN, Settings

MAX_SIZES = 16
"""Of a range of hosts, since a request has no more alternatives."""
_NUMBERS = {
    "mem-per-cpu": "mem_per_cpu",
    "mem-per-gpu": "mem_per_gpu",
    "cpus-per-gpu": "cpus_per_gpu",
    "ntasks-per-gpu": "tasks_per_gpu",
    "ntasks-per-node": "tasks_per_host",
    "mincpus": "min_cpus",
}
_DISPLACEABLE = {"gpus": "total_gpus", "gpus-per-node": "gpus_per_host", "gpus-per-task": "gpus"}


def settle(fields: Settings, warnings: list[str]) -> None:
    given = {name: text for name, text in fields.pop(GIVEN, {}).items() if _DISPLACEABLE.get(name, "flavor") in fields}
    given |= {name: fields[key] for name, key in _NUMBERS.items() if key in fields}
    if fields.pop("overcommit", False):
        given |= _overcommitted(fields)
    _named_hosts(fields, warnings)
    _by_sockets(fields)
    fixed = _least_cpus(fields)
    if sizes := _host_range(fields, fixed):
        given["nodes"] = f"{sizes[-1]}-{sizes[0]}"
    if fields.get("exclusive") and "mem_per_cpu" in fields:
        # It counts for every CPU of the host, and no other job could use the rest.
        fields["mem_per_cpu"] = 0
    kept = (f"{name}={value}" for name, value in sorted(given.items()) if value != "")
    fields["as_given"] = [item for item in kept if len(item) <= MAX_LENGTH]
    if "on_lost" not in fields:
        fields["on_lost"] = fields["on_lost_fallback"] = "requeue"
    fields.setdefault("stdout", "slurm-%A_%a.out" if fields.get("array") else "slurm-%j.out")


def _overcommitted(fields: Settings) -> Settings:
    """The allocation is that of one task on each host."""
    tasks, each = fields.pop("tasks", None), fields.pop("tasks_per_host", 0)
    if tasks and each:
        fields.setdefault("hosts", -(-tasks // each))
    tasks = tasks or each * fields.get("hosts", 1)
    return {"overcommit": 1} | ({"ntasks": tasks} if tasks else {})


def _named_hosts(fields: Settings, warnings: list[str]) -> None:
    """The number of tasks goes before that of hosts, and makes `--ntasks-per-node` a mere maximum."""
    tasks, hosts, named = fields.get("tasks"), fields.get("hosts"), fields.get("include_hosts", [])
    if tasks and hosts and hosts > tasks:
        warnings.append(f"{tasks} tasks cannot use {hosts} hosts; the job gets {tasks}")
        hosts = fields["hosts"] = tasks
    if hosts and (most := fields.get("max_hosts")):
        needed = -(-tasks // fields["tasks_per_host"]) if tasks and "tasks_per_host" in fields else 0
        hosts = fields["hosts"] = min(max(hosts, needed, min(len(named), tasks or most)), most)
        if needed:
            del fields["max_hosts"]
    if tasks and hosts and tasks < hosts * fields.get("tasks_per_host", 0):
        del fields["tasks_per_host"]
    if len(named) > (hosts or tasks or len(named)):
        fields["only_hosts"] = fields.pop("include_hosts")
    elif len(named) > 1 and not hosts and not tasks:
        fields["hosts"] = len(named)


def _by_sockets(fields: Settings) -> None:
    """With `-N` and no count of tasks, there is a task for each core that is named."""
    sockets, cores = fields.pop("sockets", 0), fields.pop("cores", 0)
    if (sockets or cores) and "hosts" in fields and fields.keys().isdisjoint(("tasks", "tasks_per_host")):
        fields["tasks_per_host"] = (sockets or 1) * (cores or 1)


def _least_cpus(fields: Settings) -> bool:
    """For `--mincpus`. True where that has settled the number of hosts."""
    least, tasks, cpus = fields.pop("min_cpus", 0), fields.get("tasks"), fields.get("cpus", 1)
    if least <= cpus or "cpus_per_gpu" in fields:
        return False
    if tasks and "tasks_per_host" not in fields:
        fields.setdefault("hosts", max(tasks // -(-least // cpus), 1))
    fewest = fields.get("tasks_per_host") or (tasks // fields["hosts"] if tasks else 1)
    if fewest * cpus < least:
        fields["cpus"] = -(-least // fewest)
    return bool(tasks)


def _host_range(fields: Settings, fixed: bool) -> list[int]:
    """A range becomes alternatives, of which the first that fits is used: so the most hosts come first."""
    most, spread, fewest = (fields.pop(key, None) for key in ("max_hosts", "spread", "fewest_hosts"))
    tasks, least = fields.get("tasks"), fields.get("hosts", 1)
    if spread and tasks and fields.keys().isdisjoint(("hosts", "tasks_per_host")):
        most = tasks
    most = min(most or least, tasks or most or least)
    # These are divided among the hosts here, and only one request may have alternatives.
    divided = not fields.keys().isdisjoint(("total_gpus", "tasks_per_gpu")) or (tasks and "cpus_per_gpu" in fields)
    if most <= least or fixed or divided or any("{" in request for request in fields["requests"]):
        return []
    count = min(most - least + 1, MAX_SIZES)
    sizes = [most - (most - least) * step // (count - 1) for step in range(count)]
    fields.pop("hosts", None)
    fields["requests"].append(" || ".join(f"{{span[hosts={size}]}}" for size in (sizes[::-1] if fewest else sizes)))
    return sizes
