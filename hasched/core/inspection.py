"""Read-only views of the world."""

import hashlib
from collections import Counter, defaultdict

import msgspec
from msgspec.structs import replace

from hasched.core.fleet import BUILT_IN_KINDS
from hasched.core.request import combine
from hasched.core.room import CARD_MEM, CPUS, MEM, PERCENT, UNIT, percent_used
from hasched.core.shapes.shape import task_bounds
from hasched.core.views import HostGpu, HostView, JobView, QueueView, ResourceView, Summary
from hasched.core.world.backlog import key_of
from hasched.core.world.world import World
from hasched.model import arrays
from hasched.model.errors import Invalid


def queues(world: World) -> list[QueueView]:
    """The configured queues, highest first, then any that is gone but still has jobs."""
    world.build()  # What a run is charged is the ledger's to say.
    backlog = world.backlog
    pending, held = Counter(backlog.aside), Counter(backlog.held)
    running, suspended, cpus = Counter[str](), Counter[str](), Counter[str]()
    for group in backlog.groups.values():
        pending[group.lead.queue] += group.size if group.lead.elements is None else 0
    for array_id, ready in backlog.ready.items():
        array = backlog.jobs[array_id]
        (held if array.state == "held" else pending)[array.queue] += arrays.count(ready)
    for run in world.runs.by_id.values():
        (suspended if run.suspended else running)[run.job.queue] += 1
        cpus[run.job.queue] += sum(share.cpus for share in run.charged)
    configured = world.config.queues
    gone = sorted((pending + held + running + suspended).keys() - configured.keys())
    rows = [(name, queue.priority, queue.open) for name, queue in configured.items()]
    return [
        QueueView(name, priority, is_open, pending[name], held[name], running[name], suspended[name], cpus[name])
        for name, priority, is_open in (*sorted(rows, key=lambda row: -row[1]), *((name, 0, False) for name in gone))
    ]


def summary(world: World) -> Summary:
    rows, empty, gpus = queues(world), world.ledger.fleet.empty, world.ledger.room.cards[PERCENT]
    present = empty.cards[PERCENT] > 0
    return Summary(
        world.config_version,
        "fcfs" if world.lineup.broken else world.config.scheduler.picker,
        world.config.scheduler.backfill,
        world.ledger.fleet.size,
        pending=sum(row.pending for row in rows),
        held=sum(row.held for row in rows),
        running=sum(row.running for row in rows),
        suspended=sum(row.suspended for row in rows),
        tentative=sum(run.tentative for run in world.runs.unconfirmed.values()),
        groups=len(world.backlog.groups),
        cpus=int(empty.cpus),
        cpus_used=sum(row.cpus_used for row in rows),
        gpus=int(present.sum()),
        gpus_used=float((100 - gpus[present].clip(0)).sum() / 100),
    )


def hosts(world: World) -> list[HostView]:
    fleet, jobs = world.ledger.fleet, defaultdict[str, list[int]](list)
    for job_id in sorted(world.runs.by_id):
        for share in world.runs.by_id[job_id].charged:
            jobs[share.host].append(job_id)
    return [_host(world, column, tuple(jobs[name])) for column, name in enumerate(fleet.names)]


def _host(world: World, column: int, jobs: tuple[int, ...]) -> HostView:
    fleet, worker = world.ledger.fleet, world.ledger.fleet.workers[column]
    total, free = fleet.empty.free[:, column].tolist(), world.ledger.room.free[:, column].tolist()
    layers = world.ledger.room.cards[:, :, column].tolist()
    gpus = tuple(
        HostGpu(gpu.index, gpu.model, percent_used(percent), gpu.mem_mb, gpu.mem_mb - int(mem), percent < 0)
        for gpu, percent, mem in zip(fleet.gpus[column], layers[PERCENT], layers[CARD_MEM], strict=False)
    )
    amounts = {
        name: ((total[row] - free[row]) / UNIT, total[row] / UNIT)
        for name, row in fleet.layout.row.items()
        if name not in fleet.measured and (total[row] or free[row])
    }
    return HostView(
        worker.name,
        world.hosts.state_of(worker.name),
        worker.facts.cpus,
        int(total[CPUS] - free[CPUS]),
        worker.facts.mem_mb,
        int(total[MEM] - free[MEM] + world.ledger.borrowed.get(worker.name, 0)),
        gpus,
        amounts,
        worker.facts.attributes | world.hosts.values.get(worker.name, {}),
        worker.facts.tags,
        jobs,
    )


def resources(world: World) -> list[ResourceView]:
    """Everything that can be reserved by name, summed over the hosts."""
    fleet, configured, rows = world.ledger.fleet, world.config.resources, []
    for name, total in fleet.empty.shared.items():
        rows.append(
            ResourceView(
                name, configured[name].kind, "shared", (total - world.ledger.room.shared[name]) / UNIT, total / UNIT
            )
        )
    for name, row in fleet.layout.row.items():
        owner = configured.get(name) or configured.get(name.rpartition(".")[0])
        if name not in fleet.empty.shared and (owner or name in fleet.counted):
            capacity, free = float(fleet.empty.free[row].sum()), float(world.ledger.room.free[row].sum())
            rows.append(
                ResourceView(
                    name, owner.kind if owner else "counted", "host", (capacity - free) / UNIT, capacity / UNIT
                )
            )
    listed = {row.name for row in rows}
    for name, resource in configured.items():
        if name not in listed and (
            resource.kind in BUILT_IN_KINDS or not any(each.startswith(f"{name}.") for each in listed)
        ):
            rows.append(ResourceView(name, resource.kind, resource.scope, 0, 0))
    return sorted(rows, key=lambda row: row.name)


def job(world: World, job_id: int) -> JobView | None:
    run = world.runs.by_id.get(job_id)
    if (record := run.job if run else world.backlog.jobs.get(job_id)) is None:
        return None
    if run and run.tentative:
        record = replace(record, id=job_id, parent=run.parent, elements=None, state="running", attempt=run.attempt)
        record = replace(record, allocation=run.allocation, started=run.started)
    queue = world.config.queues.get(record.queue)
    try:
        least, most = task_bounds(record.needs, combine((queue.request if queue else "", *record.needs.requests)))
    except Invalid:
        least, most = record.needs.tasks or 1, record.needs.max_tasks or record.needs.tasks or 1
    *alike, time_limit, level, array_id = key_of(record)
    encoded = msgspec.json.encode([*alike, time_limit and float(time_limit), level, abs(array_id)])
    return JobView(record, bool(run and run.tentative), least, most, hashlib.sha256(encoded).hexdigest()[:16])
