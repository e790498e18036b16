"""What this host has to offer: CPUs, memory and NUMA nodes, detected unless the settings declare them.

Offered cores are numbered from 0 in the order of `core_order`, whatever the kernel calls them.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from hasched.model.cluster import Facts, Gpu
from hasched.version import __version__
from hasched.worker.container import memory_limit

NODES = Path("/sys/devices/system/node")
MADE_UP = "made-up"
RESERVE_PERCENT = 5
MIN_RESERVE_MB, MAX_RESERVE_MB = 512, 8192


def detect(
    cpus: int | None = None,
    mem_mb: int | None = None,
    gpus: tuple[Gpu, ...] = (),
    numa: int | None = None,
    jobs_cgroup: Path | None = None,
) -> Facts:
    """What is given replaces what is detected. `numa` is a number of equal nodes."""
    cpus = cpus or len(core_order())
    return Facts(
        cpus=cpus,
        mem_mb=mem_mb or offerable_memory(jobs_cgroup)[0],
        gpus=gpus,
        numa=_even_nodes(cpus, numa) if numa else _real_nodes(cpus),
        version=__version__,
    )


def host_type() -> str:
    """The kind of processor, as `select[type==X86_64]` names it."""
    machine = os.uname().machine
    return {"aarch64": "LINUX_ARM64", "ppc64le": "LINUXPPC64LE"}.get(machine, machine.upper())


def offerable_memory(jobs_cgroup: Path | None) -> tuple[int, str]:
    """In MiB, and the file that says how much of it is in use."""
    total, limit = psutil.virtual_memory().total, memory_limit(jobs_cgroup)
    total, stat = (limit[0], f"{limit[1]}/memory.stat") if limit and limit[0] < total else (total, "/proc/meminfo")
    return less_reserve(total >> 20), stat


def less_reserve(total_mb: int) -> int:
    """The kernel, the system's daemons and the worker need memory too. A small host gives up at most a quarter."""
    return total_mb - min(max(total_mb * RESERVE_PERCENT // 100, MIN_RESERVE_MB), MAX_RESERVE_MB, total_mb // 4)


def numa_place(node: int) -> int:
    """Which of the offered nodes the kernel's is. Raises `ValueError` for one with no core of this worker's."""
    return list(_cores_by_node()).index(node)


def core_order() -> tuple[int, ...]:
    """The kernel's numbers of the cores that this process may use, node by node."""
    return tuple(core for cores in _cores_by_node().values() for core in cores)


def made_up_gpus(count: int, model: str = MADE_UP, mem_mb: int = 16_384, numa_nodes: int = 1) -> tuple[Gpu, ...]:
    """GPUs for trying out placement, spread evenly over the nodes. Having no UUID, they never vanish."""
    return tuple(Gpu(index, model, mem_mb, index * max(numa_nodes, 1) // count) for index in range(count))


def _cores_by_node() -> dict[int, list[int]]:
    allowed = os.sched_getaffinity(0)
    nodes = {
        int(path.parent.name[4:]): sorted(allowed.intersection(_cpu_list(path.read_text())))
        for path in NODES.glob("node[0-9]*/cpulist")
    }
    nodes = {node: cores for node, cores in sorted(nodes.items()) if cores}
    return nodes if sum(map(len, nodes.values())) == len(allowed) else {0: sorted(allowed)}


def _cpu_list(text: str) -> Iterator[int]:
    for part in filter(None, text.strip().split(",")):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


def _real_nodes(cpus: int) -> tuple[tuple[int, ...], ...]:
    """Offered cores beyond the real ones wrap around, as the keeper binds them."""
    node_of = [place for place, cores in enumerate(_cores_by_node().values()) for _ in cores]
    nodes: dict[int, list[int]] = {}
    for core in range(cpus):
        nodes.setdefault(node_of[core % len(node_of)], []).append(core)
    return tuple(map(tuple, nodes.values())) if len(nodes) > 1 else ()


def _even_nodes(cpus: int, count: int) -> tuple[tuple[int, ...], ...]:
    count = min(count, cpus)
    nodes = tuple(tuple(range(node * cpus // count, (node + 1) * cpus // count)) for node in range(count))
    return nodes if count > 1 else ()
