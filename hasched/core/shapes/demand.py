"""The least that a shape needs, as plain numbers, so that thousands of shapes can be tested against a room at once.

A demand is a necessary condition and no more: a shape whose demand is not met does not fit, and any other may. Its
numbers hold in every fleet with the same vocabulary, so they outlive a host's coming and going.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from hasched.core.fleet import Fleet
from hasched.core.room import CARD_MEM, CPUS, IDLE_CARDS, MEM, Floats, Room
from hasched.core.shapes.catalog import Catalog
from hasched.core.shapes.shape import Part, Shape, at
from hasched.model.events import SlimJob


class Measure(NamedTuple):
    """Something that a room has so much of."""

    scope: Literal["host", "select", "roomiest", "all", "shared"]
    """On each of the job's hosts, by its resources or by its `select`; on one of them; on them all; or in a pool."""
    name: str
    sign: int = 1


class Footprint(NamedTuple):
    """What rules a host out. Few of these serve many shapes."""

    filters: object = None
    """Equal where the filters are, and None for any host."""
    cpus: float = 0
    whole_gpus: float = 0
    gpu_percent: float = -math.inf


class Demand(NamedTuple):
    footprint: Footprint
    amounts: dict[Measure, float]


def demand_of(job: SlimJob, shape: Shape, catalog: Catalog) -> Demand:
    """A request with alternatives or several parts demands nothing, and so is tried wherever a CPU is free."""
    if (part := shape.only_part) is None:
        return Demand(Footprint(), {})
    option, needs = shape.options[0], job.needs
    span, gpus = part.span, part.gpus
    together = span.one_host and not needs.include_hosts
    tasks = span.least if together else 1
    costs = {name: cost for name, cost in part.amounts if not catalog.plugin_resource(name)}
    costs |= {"mem": part.memory} if part.memory else {}
    amounts = {Measure("host", name): cost.on(0, tasks, together) for name, cost in costs.items() if cost.uniform}
    amounts[Measure("host", "assured cpus")] = part.cpus * tasks if part.assured else 0
    amounts[Measure("host", "no job")] = needs.exclusive
    amounts[Measure("host", "gpu memory")] = gpus.mem_mb if gpus else 0
    amounts |= {Measure("shared", name): option.floor[name] for name in option.shared}
    if not together:
        amounts |= _over_several_hosts(part)
    amounts = {measure: amount for measure, amount in amounts.items() if amount}
    for name, sign, least in (condition.floor for condition in part.conditions if condition.floor):
        measure = Measure("select", name, sign)
        amounts[measure] = max(least, amounts.get(measure, least))
    whole_gpus = gpus.count.on(0, tasks) if gpus and gpus.exclusive else 0
    percent = gpus.percent if gpus and not gpus.exclusive else -math.inf
    return Demand(Footprint(_filters(job, part, catalog), part.cpus * tasks, whole_gpus, percent), amounts)


def _over_several_hosts(part: Part) -> dict[Measure, float]:
    span, gpus = part.span, part.gpus.count if part.gpus and part.gpus.exclusive else None
    on_one = 1 if part.needs.include_hosts else span.least_on_host
    return {
        Measure("roomiest", "cpus"): part.cpus * on_one,
        Measure("roomiest", "gpus"): gpus.on(0, on_one) if gpus else 0,
        Measure("all", "hosts"): span.hosts,
        Measure("all", "cpus"): part.cpus * span.least,
        Measure("all", "gpus"): at(gpus.per_task, 0) * span.least if gpus else 0,
        Measure("all", "mem"): at(part.memory.per_task, 0) * span.least if part.memory and part.memory.uniform else 0,
    }


def _filters(job: SlimJob, part: Part, catalog: Catalog) -> object:
    """None also where a host passes or not by the other hosts, or by what a plugin makes of the amounts."""
    needs, labels = job.needs, tuple(label for label, _ in part.filters)
    if not labels or needs.include_hosts or any(label.startswith("rusage[") for label in labels):
        return None
    return job.queue, catalog.user_of(job), job.level, needs.only_hosts, needs.exclude_hosts, needs.gpu_models, labels


def holds_when_idle(measure: Measure, fleet: Fleet) -> bool:
    """Whether a host that lacks it with no job on it takes no task, as long as the gauges stay as they are."""
    return measure.scope == "select" or (measure.scope == "host" and measure.name not in fleet.measured)


def supply(measure: Measure, fleet: Fleet, room: Room) -> Floats:
    """How much each host has of a measure that is no pool's."""
    name, free = measure.name, room.free
    if measure.scope == "select":
        return np.fmax(measure.sign * fleet.numbers(name, room), -np.inf)
    match name:
        case "assured cpus":
            per_cpu = fleet.assured_per_cpu
            return np.where(per_cpu > 0, free[MEM] / np.maximum(per_cpu, 1), np.inf)
        case "no job":
            return np.asarray(free[CPUS] >= fleet.empty.free[CPUS], dtype=np.float64)
        case "gpu memory":
            return np.asarray(room.cards[CARD_MEM].max(axis=0, initial=-1))
        case "hosts" if measure.scope == "all":
            return np.ones(fleet.size)
    rows = {"mem": MEM} | (room.layout.row if measure.scope == "host" else {"cpus": CPUS, "gpus": IDLE_CARDS})
    return np.asarray(free[rows[name]])
