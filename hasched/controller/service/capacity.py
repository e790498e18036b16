"""Views of the queues and the resources, with what is in use."""

from collections import Counter, defaultdict

import msgspec

from hasched.controller.service.views import all_counts
from hasched.model.api.cluster import (
    Queues,
    QueueView,
    Resources,
    ResourceView,
)
from hasched.model.config import Queue, Resource
from hasched.model.hostlists import host_capacities
from hasched.state import State
from hasched.state.charges import MILLIONTHS


def queues(state: State) -> Queues:
    """A queue that has left the config is listed, closed, for as long as it has jobs."""
    removed = Queue(open=False, description="no longer in the config")
    known = state.config.queues | dict.fromkeys(sorted(state.queue_counts.keys() - state.config.queues), removed)
    rows = [
        {**msgspec.structs.asdict(queue), "name": name, "jobs": all_counts(state.queue_counts.get(name, {}))}
        for name, queue in known.items()
    ]
    return Queues(queues=msgspec.convert(rows, tuple[QueueView, ...]))


def resources(state: State) -> Resources:
    totals, used = defaultdict[str, float](float), Counter(state.shared)
    for name, worker in state.workers.items():
        used.update(state.used[name].millionths)
        for resource, amount in host_capacities(worker, state.config).items():
            totals[resource] += amount
    known = state.config.resources | {name: Resource() for name in sorted(totals.keys() - state.config.resources)}
    rows = (
        ResourceView(
            name=name,
            kind=resource.kind,
            scope=resource.scope,
            description=resource.description,
            total=resource.total if resource.scope == "shared" else totals.get(name),
            used=used[name] / MILLIONTHS,
        )
        for name, resource in known.items()
    )
    return Resources(resources=tuple(rows))
