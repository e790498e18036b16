"""A queue's bounds on a job's hosts and memory, as arithmetic on plain numbers.

Admission applies it to a job's options, to refuse early and to choose among queues. The core applies it again to each
part of the compiled request, which is the only place where `rusage[mem]` and `span[]` are known.

Where a job leaves its layout open, a cap becomes a bound on placement. Memory for each host that is within the cap for
each CPU only while the tasks stay together limits the hosts. Memory for each task limits the tasks on one host.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hasched.model.config import Queue
from hasched.model.errors import Invalid
from hasched.model.jobs import Needs
from hasched.model.units import format_size

_NOUNS = {"cpu": "CPU", "gpu": "GPU", "host": "host"}


class OverBound(Invalid):
    """The job is well formed, and its queue takes none like it."""


class JobSize(NamedTuple):
    tasks: int
    hosts: int
    """The least, like `tasks`."""
    on_host: int
    """The tasks that some host is sure to get."""
    cpus: int
    gpus: int
    """With `cpus`, for each task."""
    gpus_per_host: int
    exclusive: bool


class Spread(NamedTuple):
    most_hosts: float
    most_on_host: float


class _Cap(NamedTuple):
    unit: str
    size_mb: int
    units: int
    """How many of the unit go with each task, or with each host."""
    by_task: bool


def job_size(needs: Needs, tasks: int, hosts: int, tile: int, cpus: int, gpus: int, gpus_per_host: int) -> JobSize:
    """`hosts` and `tile` are 0 where the job leaves them open."""
    on_host = -(-tasks // hosts) if hosts else min(tile or 1, tasks)
    least = hosts or max(-(-tasks // (tile or tasks)), min(len(needs.include_hosts), tasks))
    return JobSize(tasks, least, on_host, cpus, gpus, gpus_per_host, needs.exclusive)


def size_by_options(needs: Needs) -> JobSize:
    hosts, tile = needs.hosts or 0, needs.tasks_per_host or 0
    tasks = needs.tasks or (hosts or len(needs.include_hosts) or 1) * (tile or 1)
    return job_size(needs, tasks, hosts, tile, needs.cpus or 1, needs.gpus, needs.gpus_per_host)


def caps_memory(queue: Queue) -> bool:
    return bool(queue.max_mem_per_cpu or queue.max_mem_per_gpu or queue.max_mem_per_host)


def _caps(size: JobSize, queue: Queue) -> Iterator[_Cap]:
    if queue.max_mem_per_cpu and not size.exclusive:
        yield _Cap("cpu", queue.max_mem_per_cpu, size.cpus, True)
    if queue.max_mem_per_gpu and not size.exclusive and (size.gpus or size.gpus_per_host):
        by_task = size.gpus * size.on_host >= size.gpus_per_host
        yield _Cap("gpu", queue.max_mem_per_gpu, size.gpus if by_task else size.gpus_per_host, by_task)
    if queue.max_mem_per_host:
        yield _Cap("host", queue.max_mem_per_host, 1, False)


def most_per_task(size: JobSize, queue: Queue) -> float:
    allowed = (cap.size_mb * cap.units // (1 if cap.by_task else size.on_host) for cap in _caps(size, queue))
    return max(min(allowed, default=math.inf), 1)


def most_per_host(size: JobSize, queue: Queue) -> float:
    together = max(size.tasks // size.hosts, 1)
    allowed = (cap.size_mb * cap.units * (together if cap.by_task else 1) for cap in _caps(size, queue))
    return min(allowed, default=math.inf)


def allowed_spread(size: JobSize, name: str, queue: Queue, per_task: float, per_host: float, once: float = 0) -> Spread:
    """For a job with this much memory, of which `once` is on its first host alone. Raises `OverBound`."""
    most_hosts, most_on_host = queue.max_hosts or math.inf, math.inf
    if size.hosts > most_hosts:
        most = f"{most_hosts} host{'s' * (most_hosts != 1)}"
        raise OverBound(f"queue {name!r} allows a job at most {most} (max_hosts), not {size.hosts}; ask for fewer")
    for cap in _caps(size, queue):
        if cap.by_task:
            units, asked = cap.units * size.tasks, max(per_task * size.tasks, per_host * size.hosts, once)
            most_hosts = min(most_hosts, cap.size_mb * units // per_host) if per_host else most_hosts
        else:
            units, asked = cap.units, max(per_task * size.on_host, per_host, once)
            most_on_host = min(most_on_host, cap.size_mb * units // per_task) if per_task else most_on_host
        if asked > cap.size_mb * units:
            noun = _NOUNS[cap.unit]
            rule = (
                f"queue {name!r} allows {format_size(cap.size_mb)} of memory for each {noun} (max_mem_per_{cap.unit})"
            )
            more = f", or for {math.ceil(asked / cap.size_mb)} {noun}s" if cap.unit != "host" else ""
            has = f"{format_size(asked)} for {units} {noun}{'s' * (units != 1)}"
            raise OverBound(f"{rule}, and the job asks for {has}; ask for less memory{more}")
    return Spread(most_hosts, most_on_host)
