"""A worker in Slurm's words. Its sockets are not known, so it has one for each CPU, as a Slurm node that names none."""

import re
from collections import Counter
from collections.abc import Iterable

from hasched.client.answers import GpuView, WorkerView
from hasched.compat.words import NULL

_SHORT = {"allocated": "alloc", "mixed": "mix", "draining": "drng", "drained": "drain"}
_NO_MODELS = ("", "made-up")


def _use(worker: WorkerView) -> str:
    return "idle" if not worker["used_cpus"] else "mixed" if worker["used_cpus"] < worker["cpus"] else "allocated"


def state(worker: WorkerView) -> str:
    """A star marks a host that does not answer."""
    if worker["state"] in ("draining", "drained", "lost"):
        return "down*" if worker["state"] == "lost" else worker["state"]
    return _use(worker) + ("*" if worker["state"] == "silent" else "")


def short_state(worker: WorkerView) -> str:
    word = state(worker)
    return _SHORT.get(word.rstrip("*"), word.rstrip("*")) + "*" * word.endswith("*")


def full_state(worker: WorkerView) -> list[str]:
    """The state, and then its flags."""
    flags = ["DRAIN"] * bool(worker["drain"]) + ["NOT_RESPONDING"] * (worker["state"] in ("silent", "lost"))
    return ["DOWN" if worker["state"] == "lost" else _use(worker).upper(), *flags]


def _kind(gpu: GpuView) -> str:
    """Spelled as Slurm spells a model that it detects, which `--gres` takes here too."""
    return "gpu" if gpu["model"] in _NO_MODELS else "gpu:" + re.sub(r"[^\w.-]+", "_", gpu["model"].lower())


def _listed(counts: Iterable[tuple[str, float]]) -> str:
    return ",".join(f"{name}:{count:.15g}" for name, count in counts)


def gres(worker: WorkerView) -> str:
    return _listed([*Counter(map(_kind, worker["gpus"])).items(), *worker["resources"].items()]) or NULL


def gres_used(worker: WorkerView) -> str:
    gpus = dict.fromkeys(map(_kind, worker["gpus"]), 0) | Counter(_kind(gpu) for gpu in worker["gpus"] if gpu["jobs"])
    others = ((name, worker["used_resources"].get(name, 0)) for name in worker["resources"])
    return _listed([*(gpus or {"gpu": 0}).items(), *others])


def _gauge(worker: WorkerView, name: str, otherwise: float = 0) -> float:
    value = worker["gauges"].get(name)
    return value if isinstance(value, float | int) else otherwise


def load(worker: WorkerView) -> float:
    return _gauge(worker, "ut") * worker["cpus"]


def free_memory(worker: WorkerView) -> int:
    return int(_gauge(worker, "mem", worker["mem_mb"] - worker["used_mem_mb"]))


def tmp_disk(worker: WorkerView) -> int:
    return int(_gauge(worker, "tmp"))


def _amounts(cpus: int, mem_mb: int, gpus: int) -> str:
    amounts = {"cpu": cpus, "mem": mem_mb and f"{mem_mb}M", "gres/gpu": gpus}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def resources(*workers: WorkerView) -> str:
    cpus, mem_mb = sum(each["cpus"] for each in workers), sum(each["mem_mb"] for each in workers)
    return _amounts(cpus, mem_mb, sum(len(each["gpus"]) for each in workers))


def resources_used(worker: WorkerView) -> str:
    return _amounts(worker["used_cpus"], worker["used_mem_mb"], worker["used_gpus"])
