"""The hosts that a Slurm cluster's history is run on.

A config that `hasched config import` wrote has their sizes, in the attributes `slurm_cpus`, `slurm_mem` and
`slurm_gpus`. Without those, each host is as large as the most that jobs had of it at one time.
"""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import accumulate

from hasched.model.cluster import Facts, Gpu, Value, Worker
from hasched.model.config import Config
from hasched.model.errors import Invalid
from hasched.model.hostlists import described, hosts_of_heading
from hasched.model.hostnames import host_list
from hasched.model.levels import LEVEL
from hasched.model.lists import is_pattern
from hasched.sim.sacct import PastRun

MACHINE = "machine"
MAX_HOSTS = 100_000
PLENTY = 2**40
"""MiB, for a host whose memory is not known."""
_GPU_MEM = 16384


def _worker(name: str, cpus: int, mem_mb: int, models: list[str]) -> Worker:
    if not (1 <= cpus <= 1_000_000 and 0 <= mem_mb <= PLENTY and len(models) <= 1024):
        raise Invalid(f"the host {name} must have from 1 to 1,000,000 CPUs, and at most 2^40 MiB and 1,024 GPUs")
    gpus = tuple(Gpu(index, model, _GPU_MEM) for index, model in enumerate(models))
    return Worker(name, Facts(cpus=cpus, mem_mb=mem_mb or PLENTY, gpus=gpus, level=LEVEL))


def _whole(value: Value, name: str) -> int:
    if isinstance(value, str) or not 0 <= value <= PLENTY:
        raise Invalid(f"the host {name} needs plain numbers as slurm_cpus and slurm_mem, not {value!r:.40}")
    return int(value)


def configured_hosts(config: Config) -> list[Worker]:
    workers = []
    for name in dict.fromkeys(word for heading in config.hosts for word in hosts_of_heading(heading)):
        if is_pattern(name) or name.startswith("~") or name in config.groups.hosts:
            continue
        said = described(Worker(name, Facts(0, 0)), config).facts.attributes
        if "slurm_cpus" in said and not said.get("slurm_down"):
            kinds = re.findall(r"(?:([^,:]+):)?([0-9]{1,4})(?:\.0)?(?:,|$)", str(said.get("slurm_gpus", "")))
            models = [model for model, count in kinds for _ in range(int(count))]
            workers.append(
                _worker(name, _whole(said["slurm_cpus"], name), _whole(said.get("slurm_mem", 0), name), models)
            )
    return workers


@lru_cache(maxsize=4096)
def hosts_of(node_list: str) -> list[str]:
    return host_list(node_list, MAX_HOSTS)


def guessed_hosts(runs: list[PastRun], cpus: int | None) -> list[Worker]:
    """One machine, if its `cpus` are given or some run names no host."""
    as_one = bool(cpus) or not all(run.hosts for run in runs)
    changes: defaultdict[str, list[tuple[float, int, int, int]]] = defaultdict(list)
    for run in runs:
        hosts, size = [MACHINE] if as_one else hosts_of(run.hosts), run.size
        part = [-(-total // len(hosts)) for total in (size.cpus, size.mem_mb * size.mem_counted, size.gpus)]
        for host in hosts:
            changes[host].append((run.started, part[0], part[1], part[2]))
            changes[host].append((run.started + run.seconds, -part[0], -part[1], -part[2]))
        if len(changes) > MAX_HOSTS:
            raise Invalid(f"the jobs name over {MAX_HOSTS:,} hosts, which is the most that is simulated")
    workers = []
    for host, steps in changes.items():
        steps.sort()
        most = [max(accumulate(step[column] for step in steps)) for column in (1, 2, 3)]
        workers.append(_worker(host, cpus or int(most[0]), 0 if cpus else int(most[1]), [""] * int(most[2])))
    return workers
