"""A job's needs, compiled for one fleet.

A `Shape` has one option for each alternative, and an option one `Part` for each part of a compound request. Flags, the
`-R` text and the queue's settings all end up in the same few numbers, so placement has one case to handle. Alike jobs
have the same shape, which never changes, so what is found out about one job is true of them all.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hasched.core.fleet import Fleet
from hasched.core.interfaces import Ask, PolicyKey
from hasched.core.request import Piece, Request
from hasched.core.room import CPUS, IDLE_CARDS, MEM, UNIT, Floats, Mask
from hasched.core.shapes.selection import HostTest
from hasched.model.errors import Invalid
from hasched.model.jobs import Needs

Amount = float | Floats
"""The same on every host, or one for each."""
Chain = tuple[tuple[str, PolicyKey], ...]


def at(amount: Amount, column: int) -> float:
    return amount.item(column) if isinstance(amount, np.ndarray) else amount


@dataclass(slots=True)
class Cost:
    """What a part takes of one resource. On a host it is the largest of the three, not their sum."""

    row: int = -1
    """In `Room.free`; -1 for what no host holds."""
    per_task: Amount = 0
    per_host: Amount = 0
    per_job: Amount = 0
    """Charged on the first host, or once for a shared resource."""

    def on(self, column: int, tasks: int, first: bool = False) -> float:
        amount = max(at(self.per_task, column) * tasks, at(self.per_host, column))
        return max(amount, at(self.per_job, column)) if first else amount

    def tasks_within(self, left: Amount) -> Floats:
        """How many tasks a host can take with this much left."""
        each = self.per_task
        if isinstance(each, np.ndarray):
            tasks = np.where(each > 0, np.floor(left / np.maximum(each, 1)), np.inf)
        else:
            tasks = np.floor(np.divide(left, each)) if each else np.asarray(np.inf)
        if isinstance(self.per_host, np.ndarray) or self.per_host or not np.ndim(tasks):
            return np.where(np.greater_equal(left, self.per_host), tasks, 0)
        return np.asarray(tasks)

    @property
    def uniform(self) -> bool:
        return not any(isinstance(each, np.ndarray) for each in (self.per_task, self.per_host, self.per_job))


@dataclass(slots=True)
class GpuNeed:
    count: Cost
    percent: int
    mem_mb: int
    whole: bool
    exclusive: bool
    models: Mask | None
    keys: Chain


@dataclass(slots=True)
class TaskSpan:
    least: int
    most: int
    hosts: int = 0
    """Exactly this many, where it is not 0."""
    tile: int = 0
    label: str = ""
    most_hosts: int = 0
    most_on_host: int = 0
    """With `most_hosts`, what the queue's bounds leave of an open layout. 0 is no bound."""

    @property
    def one_host(self) -> bool:
        return self.most == 1 or self.hosts == 1 or (self.most <= self.tile and not self.hosts)

    @property
    def least_on_host(self) -> int:
        """A host with room for fewer tasks than this could at best take a remainder."""
        return self.least if self.one_host else min(self.tile or 1, self.least // (self.hosts or 1))


@dataclass(slots=True, eq=False)
class Part:
    needs: Needs
    span: TaskSpan
    cpus: int
    cores: Amount | None
    """Bound for each task; None without affinity."""
    costs: dict[str, Cost]
    """Of what hosts have: `cpus`, `mem` and amounts by name."""
    memory: Cost | None
    """What the job names."""
    assured: Cost | None
    """Its CPUs' part of the memory, on hosts where it names none. `costs` covers both."""
    shared: dict[str, Cost]
    gpus: GpuNeed | None
    filters: list[tuple[str, Mask]]
    """The checks that never change, each with the words that name it."""
    mask: Mask
    conditions: list[HostTest]
    anchors: tuple[int, ...]
    """Hosts that must be in the allocation."""
    order: tuple[tuple[str, bool], ...]
    same: tuple[str, ...]
    keys: Chain
    all_gpus: Cost | None = None
    """Where it takes every GPU of its hosts, beyond those of `gpus`."""
    quick: list[tuple[int, Amount]] = field(init=False)
    """Where comparing rows alone tells whether a host can take all the tasks: each row, and the amount."""
    whole: tuple[int, int, int, tuple[()], tuple[()], dict[str, float], int] | None = field(init=False)
    """Where it is the same on any host: the allocation of all the tasks, without the host's name."""
    amounts: list[tuple[str, Cost]] = field(init=False)
    first_host: list[Cost] = field(init=False)
    _asks: dict[int, Ask] = field(init=False)

    def __post_init__(self) -> None:
        self.amounts = [(name, cost) for name, cost in self.costs.items() if cost.row > IDLE_CARDS]
        self.first_host = [cost for cost in self.costs.values() if np.any(cost.per_job)]
        self._asks = {}
        span, gpus = self.span, self.gpus
        special = self.conditions or self.anchors or self.same or self.needs.exclusion_group or self.all_gpus
        by_gpu = gpus and not (gpus.exclusive and gpus.models is None and not gpus.mem_mb)
        self.quick = []
        if not (special or by_gpu or span.most_on_host or span.hosts > 1 or 0 < span.tile < span.most):
            costs = [*self.costs.values(), *([gpus.count] if gpus else [])]
            self.quick = [(cost.row, self._needed(cost)) for cost in costs]

        self.whole = None
        if not (gpus or self.all_gpus) and self.cores is None and all(cost.uniform for cost in self.costs.values()):
            self.whole = (
                span.most,
                self.cpus * span.most,
                self.mem_on(0, span.most),
                (),
                (),
                self.amounts_on(0, span.most),
                self.assured_on(0, span.most),
            )

    def _needed(self, cost: Cost) -> Amount:
        """A host that assures no memory needs none free, even where its jobs use more than it has."""
        amount = _largest(cost, self.span.most)
        by_task = cost is self.assured and not cost.uniform and not self.needs.exclusive
        return np.where(np.greater(amount, 0), amount, -np.inf) if by_task else amount

    def mem_on(self, column: int, tasks: int, first: bool = True) -> int:
        return int(self.memory.on(column, tasks, first)) if self.memory else 0

    def assured_on(self, column: int, tasks: int, first: bool = True) -> int:
        return int(self.assured.on(column, tasks)) if self.assured and not self.mem_on(column, tasks, first) else 0

    def amounts_on(self, column: int, tasks: int, first: bool = True) -> dict[str, float]:
        return {name: amount / UNIT for name, cost in self.amounts if (amount := cost.on(column, tasks, first))}

    def price(self, resource: str) -> Cost | None:
        """In the units that limits count in."""
        if resource == "tasks":
            return Cost(per_task=1)
        if resource == "gpus" and self.all_gpus:
            return Cost(per_host=self.all_gpus.per_host * gpu_weight(100, True))
        if resource == "gpus" and self.gpus:
            weight = gpu_weight(self.gpus.percent, self.gpus.exclusive)
            return Cost(-1, self.gpus.count.per_task * weight, self.gpus.count.per_host * weight)
        return self.costs.get(resource) or self.shared.get(resource)

    def ask(self, tasks: int) -> Ask:
        """What policy keys are told. An amount that differs from host to host is left out."""
        if (ask := self._asks.get(tasks)) is None:
            mem, gpus = self.memory, self.gpus
            mem_mb = mem.on(0, tasks, True) if mem and mem.uniform else 0
            on_gpus = (int(gpus.count.on(0, tasks)), gpus.percent, gpus.mem_mb) if gpus else (0, 100, 0)
            cores = 0 if self.cores is None else int(np.max(self.cores))
            ask = self._asks[tasks] = Ask(self.cpus * tasks, mem_mb, *on_gpus, cores * tasks)
        return ask


def _largest(cost: Cost, tasks: int) -> Amount:
    if cost.uniform:
        return float(cost.on(0, tasks, True))
    return np.asarray(np.maximum(np.maximum(cost.per_task * tasks, cost.per_host), cost.per_job))


def simplest(amounts: Floats) -> Amount:
    """One number where every host has the same, which placement is quicker with."""
    return amounts.item(0) if len(amounts) and (amounts == amounts[0]).all() else amounts


def gpu_weight(percent: int, exclusive: bool) -> int:
    """What a GPU counts for in limits, in hundredths. A share that states no compute counts as a whole GPU."""
    return 100 if exclusive or not percent else percent


@dataclass(slots=True)
class ShapeOption:
    number: int
    parts: list[Part]
    delay: float
    most_hosts: float = np.inf
    most_mem_on_host: float = np.inf
    """With `most_hosts`, the queue's bounds on all its parts together."""
    once: dict[str, float] = field(init=False)
    """What the job takes whatever its size: one of `jobs`, and shared resources reserved per job."""
    shared: tuple[str, ...] = field(init=False)
    floor: dict[str, float] = field(init=False)
    """The least that it takes of each resource, as limits count."""
    fixed: bool = field(init=False)
    """It takes exactly `floor` wherever it goes, but for assured memory, which `floor` leaves out."""

    def __post_init__(self) -> None:
        self.once = {"jobs": 1}
        for part in self.parts:
            for name, cost in part.shared.items():
                self.once[name] = max(self.once.get(name, 0), at(cost.per_job, 0))
        self.shared = tuple(self.once)[1:]
        self.floor, self.fixed = dict(self.once), True
        for part in self.parts:
            self._add_floor(part)

    def _add_floor(self, part: Part) -> None:
        span = part.span
        hosts = span.hosts or (-(-span.least // span.tile) if span.tile else 1)
        self.fixed &= span.least == span.most
        for name in ("tasks", "gpus", *part.costs, *part.shared):
            if (cost := part.price(name)) is None:
                continue
            if name == "mem" and part.assured:
                least = at(part.memory.per_job, 0) if part.memory else 0
                self.fixed &= part.memory is None
            elif cost.uniform:
                on_first = 0 if name in part.shared else at(cost.per_job, 0)
                least = max(at(cost.per_task, 0) * span.least, at(cost.per_host, 0) * hosts, on_first)
                self.fixed &= span.one_host or not (cost.per_host or on_first)
            else:
                least = part.cpus * span.least if cost.row == CPUS else 0
                self.fixed = False
            self.floor[name] = self.floor.get(name, 0) + least


@dataclass(slots=True, eq=False)
class Shape:
    options: list[ShapeOption]
    error: str = ""
    """Why it cannot be compiled for this fleet, in which case it has no options."""
    volatile: bool = False
    """Its fit can change with gauges or time, or improve when room shrinks, so no verdict on it is remembered."""
    if_upgraded: "Shape | None" = None
    """Where hosts are too old for the job: its shape if they were not."""
    weight: int = 0
    """Of its requests."""
    floor: dict[str, float] = field(init=False)
    fixed: bool = field(init=False)
    assured: bool = field(init=False)
    cpus: float = field(init=False)
    shared: set[str] = field(init=False)
    answers: dict[object, Any] = field(default_factory=dict)
    """For `once_per_shape`."""

    def __post_init__(self) -> None:
        floors = [option.floor for option in self.options]
        names = {name: None for floor in floors for name in floor}
        self.floor = {name: min(floor.get(name, 0) for floor in floors) for name in names}
        self.fixed = len(floors) == 1 and self.options[0].fixed
        self.assured = any(part.assured for option in self.options for part in option.parts)
        self.cpus = self.floor.get("cpus", 0)
        self.shared = {name for option in self.options for name in option.shared}

    @property
    def only_part(self) -> Part | None:
        return self.options[0].parts[0] if len(self.options) == 1 == len(self.options[0].parts) else None


def assured_cost(needs: Needs, cpus: int, fleet: Fleet) -> Cost | None:
    if not (per_cpu := fleet.assured_per_cpu).any():
        return None
    return Cost(MEM, simplest(per_cpu * cpus), simplest(per_cpu * fleet.empty.free[CPUS]) if needs.exclusive else 0)


def memory_cost(needs: Needs, totals: Floats) -> Cost:
    return Cost(MEM, needs.mem_mb or 0, totals if needs.mem_per_host_mb == 0 else needs.mem_per_host_mb or 0)


def spans(needs: Needs, pieces: tuple[Piece, ...]) -> list[TaskSpan]:
    """The task counts of an alternative's parts. Every job's count is derived here, and only here."""
    if needs.max_tasks and needs.tasks and needs.tasks > needs.max_tasks:
        raise Invalid(f"the least task count, {needs.tasks}, is above the most, {needs.max_tasks}; write -n MIN,MAX")
    if pieces[0].tasks is None:
        return [_span(needs, pieces[0], needs.tasks, needs.max_tasks)]
    if needs.hosts or needs.include_hosts:
        raise Invalid("a compound request cannot also name a host count or hosts to include; use span[] in its parts")
    counted = sum(piece.tasks or 0 for piece in pieces)
    least, most = needs.tasks or counted, needs.max_tasks or needs.tasks or counted
    if pieces[-1].tasks is None and least <= counted:
        raise Invalid(f"the last part of the request takes the remaining tasks, so -n must be above {counted}")
    if pieces[-1].tasks is not None and not least <= counted <= most:
        raise Invalid(f"the parts of the request add up to {counted} tasks, not {least}; leave -n out")
    return [_span(needs, each, each.tasks or least - counted, each.tasks or most - counted) for each in pieces]


def _span(needs: Needs, piece: Piece, least: int | None, most: int | None) -> TaskSpan:
    if piece.hosts and needs.hosts and piece.hosts != needs.hosts:
        raise Invalid(f"span[hosts={piece.hosts}] contradicts the host count of {needs.hosts}")
    hosts, tile = needs.hosts or piece.hosts or 0, needs.tasks_per_host or piece.tile or 0
    least = least or (hosts or len(needs.include_hosts) or 1) * (needs.tasks_per_host or (hosts and tile) or 1)
    if most and least > most:
        raise Invalid(f"the job needs at least {least} tasks, which is above its most, {most}")
    if least < hosts or (most or least) < len(needs.include_hosts):
        raise Invalid(f"{least} tasks cannot cover {max(hosts, len(needs.include_hosts))} hosts; ask for more tasks")
    if hosts and tile and least > hosts * tile:
        raise Invalid(f"{least} tasks do not fit {hosts} hosts at {tile} a host")
    labels = [
        f"span[hosts={hosts}]" if piece.hosts else f"-N {hosts}" if hosts else "",
        f"--tasks-per-host {tile}" if needs.tasks_per_host else f"span[ptile={tile}]" if tile else "",
    ]
    return TaskSpan(least, most or least, hosts, tile, " ".join(filter(None, labels)))


def task_bounds(needs: Needs, request: Request) -> tuple[int, int]:
    """The least and the most tasks, over all alternatives."""
    options = [spans(needs, alternative.pieces) for alternative in request]
    return (
        min(sum(span.least for span in option) for option in options),
        max(sum(span.most for span in option) for option in options),
    )
