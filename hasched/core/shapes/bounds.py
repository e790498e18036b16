"""Holds a compiled part to its queue's `max_hosts` and memory caps. `hasched.model.queuebounds` has the arithmetic."""

from dataclasses import replace

import numpy as np

from hasched.core.fleet import Fleet
from hasched.core.room import CPUS, MEM
from hasched.core.shapes.shape import Cost, Part, at
from hasched.model.config import Queue
from hasched.model.queuebounds import JobSize, allowed_spread, job_size, most_per_host, most_per_task


def within_bounds(part: Part, name: str, queue: Queue, fleet: Fleet) -> Part:
    """Raises `OverBound` for memory that the job has named. What it has left to the host is cut down instead."""
    span, memory = part.span, part.memory or Cost(MEM)
    gpus = (int(at(part.gpus.count.per_task, 0)), int(at(part.gpus.count.per_host, 0))) if part.gpus else (0, 0)
    size = job_size(part.needs, span.least, span.hosts, span.tile, part.cpus, *gpus)
    if isinstance(memory.per_host, np.ndarray):
        memory = replace(memory, per_host=np.minimum(memory.per_host, most_per_host(size, queue)))
    largest = (float(np.max(each, initial=0)) for each in (memory.per_task, memory.per_host, memory.per_job))
    hosts, on_host = allowed_spread(size, name, queue, *largest)
    hosts, on_host = (
        int(hosts) if hosts < span.most and not span.hosts else 0,
        int(on_host) if on_host < span.most else 0,
    )
    labels = [span.label, f"at most {hosts} host{'s' * (hosts > 1)} in this queue" * bool(hosts)]
    labels.append(f"at most {on_host} of its tasks on a host under the memory caps" * bool(on_host))
    part = replace(
        part, span=replace(span, most_hosts=hosts, most_on_host=on_host, label=" ".join(filter(None, labels)))
    )
    if part.assured and (capped := _capped(part, part.assured, size, queue, fleet)):
        memory = replace(capped, per_job=memory.per_job)
    elif part.assured or part.memory is None:
        return part
    return replace(part, memory=memory, assured=None, costs=part.costs | {"mem": memory})


def _capped(part: Part, assured: Cost, size: JobSize, queue: Queue, fleet: Fleet) -> Cost | None:
    """Where its CPUs' part of some host's memory is above a cap: as much of that part as the caps allow."""
    if size.exclusive:
        most = most_per_host(size, queue)
        whole = fleet.assured_per_cpu * fleet.empty.free[CPUS]
        return Cost(MEM, per_host=np.minimum(whole, most)) if (whole > most)[part.mask].any() else None
    together = np.clip(fleet.empty.free[CPUS] // part.cpus, 1, part.span.tile or part.span.most).astype(int)
    by_count = {count: most_per_task(size._replace(on_host=count), queue) for count in set(together.tolist())}
    allowed = np.array([by_count[count] for count in together.tolist()], dtype=np.float64)
    over = np.greater(assured.per_task, allowed)[part.mask].any()
    return Cost(MEM, np.minimum(assured.per_task, allowed)) if over else None
