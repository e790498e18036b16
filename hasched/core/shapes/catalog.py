"""Compiles needs into shapes, and keeps them for as long as the fleet stands."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Final, TypeVar

import msgspec
import numpy as np

from hasched.core import policies
from hasched.core.fleet import BUILT_IN_KINDS, SIZES, Fleet
from hasched.core.interfaces import PluginFailed, PolicyKey, ResourceKind
from hasched.core.plugins import Plugins
from hasched.core.request import MAX_AMOUNT, Piece, Rusage, combine, weight
from hasched.core.room import CPUS, IDLE_CARDS, MEM, Mask, Room, units
from hasched.core.shapes.bounds import within_bounds
from hasched.core.shapes.selection import HostTest, bare_size, bind, unknown
from hasched.core.shapes.shape import (
    Amount,
    Chain,
    Cost,
    GpuNeed,
    Part,
    Shape,
    ShapeOption,
    TaskSpan,
    assured_cost,
    memory_cost,
    simplest,
    spans,
)
from hasched.model.cluster import Worker
from hasched.model.config import Config, Queue, Scheduler, covers
from hasched.model.containers import parse_image
from hasched.model.errors import Invalid, nearest
from hasched.model.events import SlimJob
from hasched.model.hostlists import described
from hasched.model.jobs import Needs
from hasched.model.levels import CORES_FOR_ALL_CPUS
from hasched.model.queuebounds import OverBound, caps_memory

MAX_SHAPES = 8192
MAX_PROBLEMS = 100
MAX_PATTERNS = 32
"""Each is matched against every host."""
_GPU_COUNTS = ("ngpus", "ngpus_physical", "gpus")
_NO_QUEUE, _DEFAULTS = Queue(), Scheduler()
T = TypeVar("T")


class Problems(dict[str, None]):
    """Lines for the driver to report, each once, until they are taken."""

    def add(self, problem: object) -> None:
        if len(self) < MAX_PROBLEMS:
            self[str(problem)] = None

    def take(self) -> tuple[str, ...]:
        lines = tuple(self)
        self.clear()
        return lines


def resource_kinds(config: Config, plugins: Plugins, problems: Problems) -> dict[str, ResourceKind]:
    kinds = {}
    for name, resource in config.resources.items():
        if resource.kind not in BUILT_IN_KINDS:
            try:
                kinds[name] = plugins.create("resources", resource.kind, resource.options)
            except Invalid as error:
                problems.add(f"resources.{name}: {error}")
    return kinds


def _amounts(resource: str, amounts: Mapping[str, float]) -> dict[str, float]:
    """A plugin's answer under the names that the log knows it by."""
    if not all(0 <= amount <= MAX_AMOUNT for amount in amounts.values()):
        raise ValueError(f"amounts must be from 0 to {MAX_AMOUNT:.0f}, not {amounts}")
    return {f"{resource}.{key}" if key else resource: float(amount) for key, amount in sorted(amounts.items())}


def derive(worker: Worker, config: Config, kinds: dict[str, ResourceKind], problems: Problems) -> Worker:
    """The worker with the capacities that resource plugins give it."""
    derived: dict[str, float] = {}
    for name, kind in kinds.items():
        if covers(config.resources[name].hosts, config.groups.hosts, worker.name):
            try:
                derived |= _amounts(name, kind.capacity(described(worker, config).facts))
            except Exception as error:
                problems.add(PluginFailed("resource kind", config.resources[name].kind, error))
    return worker if derived == worker.derived else msgspec.structs.replace(worker, derived=derived)


def _asks_for(needs: Needs, usage: Rusage) -> bool:
    return any(usage in piece.usages for option in combine(needs.requests) for piece in option.pieces)


def _scoped(row: int, amount: Amount, per: str) -> Cost:
    return Cost(row, **{f"per_{per}": amount})


class Catalog:
    """The shapes for one fleet, and what placement remembers about them. All of it goes when the fleet does."""

    def __init__(
        self,
        fleet: Fleet,
        plugins: Plugins,
        kinds: dict[str, ResourceKind] | None,
        problems: Problems,
        caching: bool = True,
        live_room: Room | None = None,
    ) -> None:
        """Without `kinds` no plugin runs: shapes then have no policy keys and no plugin costs."""
        self.fleet: Final = fleet
        self.problems: Final = problems
        self.caching: Final = caching
        self.live_room: Final = live_room or fleet.empty.copy(live=True)
        """The room that the ledger charges, and that `boards` follow."""
        self.boards: dict[tuple[Part, int], Any] = {}
        self.chosen_gpus: dict[object, Any] = {}
        self.compiled = 0
        """The weight of the shapes that it has made, which their memory goes by."""
        self._plugins, self._kinds = plugins, kinds
        self._shapes: dict[tuple[Needs, str, str, int], Shape] = {}
        self._keys: dict[str, PolicyKey] = {}

    def with_host(self, worker: Worker) -> "Catalog | None":
        """For a host that joins, with the live room as it stands. None where all must be built anew."""
        if worker.name in self.fleet.layout.missed:
            return None
        fleet = self.fleet.with_host(derive(worker, self.fleet.config, self._kinds or {}, self.problems))
        if fleet is None:
            return None
        column = fleet.layout.column[worker.name]
        room = self.live_room.with_host(
            fleet.layout, column, fleet.empty.free[:, column], fleet.empty.cards[:, :, column]
        )
        return Catalog(fleet, self._plugins, self._kinds, self.problems, self.caching, room)

    def forget_shapes(self) -> None:
        self.compiled = 0
        for table in (self._shapes, self.boards, self.chosen_gpus):
            table.clear()

    def user_of(self, job: SlimJob) -> str:
        """Empty for a user whom no host treats apart."""
        return job.user if job.user == "root" or job.user in self.fleet.only_users else ""

    def shape_of(self, job: SlimJob) -> Shape:
        key = job.needs, job.queue, self.user_of(job), job.level
        if (shape := self._shapes.get(key)) is None:
            try:
                shape = self.compile(*key)
            except Invalid as error:
                shape = Shape([], str(error))
                if isinstance(error, PluginFailed):
                    self.problems.add(error)
            if len(self._shapes) >= MAX_SHAPES:
                self._shapes.clear()
            self._shapes[key] = shape
        return shape

    def compile(self, needs: Needs, queue_name: str, user: str | None, level: int) -> Shape:
        """Raises `Invalid`. Without a user, hosts that take only some users' jobs count like any other."""
        queue = self.fleet.config.queues.get(queue_name, _NO_QUEUE)
        filters = self._filters(needs, queue, user)
        request, options = combine((queue.request, *needs.requests) if queue.request else needs.requests), []
        self.compiled += (heft := weight(request)) + len(needs.include_hosts) // 10
        refusals, most = [], (queue.max_hosts or np.inf, queue.max_mem_per_host or np.inf)
        for number, alternative in enumerate(request):
            pairs = zip(alternative.pieces, spans(needs, alternative.pieces), strict=True)
            binds = any(piece.cores for piece in alternative.pieces)
            parts = [self._part(needs, queue, piece, span, list(filters), level, binds) for piece, span in pairs]
            try:
                if queue.max_hosts or caps_memory(queue):
                    parts = [within_bounds(part, queue_name, queue, self.fleet) for part in parts]
                options.append(ShapeOption(number, parts, alternative.delay, *most))
            except OverBound as refusal:
                refusals.append(refusal)
        if refusals and not options:
            raise refusals[-1]
        if_upgraded = self.compile(needs, queue_name, user, 0) if (self.fleet.levels < level).any() else None
        return Shape(options, "", any(self._volatile(option) for option in options), if_upgraded, heft)

    def _volatile(self, option: ShapeOption) -> bool:
        part, fleet = option.parts[0], self.fleet
        if option.delay or len(option.parts) > 1 or part.conditions or part.first_host:
            return True
        read = [*part.same, *(name for name, _ in part.order)]
        return any(map(fleet.varies, read)) or not fleet.measured.isdisjoint(part.costs)

    def _filters(self, needs: Needs, queue: Queue, user: str | None) -> list[tuple[str, Mask]]:
        fleet, filters = self.fleet, []
        named = (*needs.only_hosts, *needs.include_hosts, *needs.exclude_hosts)
        if sum(map(fleet.is_pattern, named)) + len(needs.gpu_models) > MAX_PATTERNS:
            raise Invalid(f"a job may name at most {MAX_PATTERNS} host patterns, host groups and GPU models in all")
        if queue.hosts:
            filters.append(("the queue's hosts", fleet.hosts(queue.hosts)))
        if user is not None and (user == "root" or fleet.only_users != {""}):
            filters.append(("the users that the worker runs jobs for", fleet.for_user(user)))
        if needs.only_hosts:
            filters.append(("the job's list of hosts", fleet.hosts(needs.only_hosts)))
        if needs.exclude_hosts:
            filters.append(("the job's excluded hosts", ~fleet.hosts(needs.exclude_hosts)))
        if needs.container:
            image = parse_image(needs.container)
            filters.append((f"--container (it needs {image.needs})", fleet.with_runtime(image.runtimes)))
        if needs.gpu_models:
            filters.append(
                (f"GPU model {'|'.join(needs.gpu_models)}", np.asarray(fleet.models(needs.gpu_models).any(axis=0)))
            )
        for name in needs.include_hosts:
            if not (name in fleet.layout.column or (fleet.is_pattern(name) and fleet.hosts((name,)).any())):
                return [*filters, (f"the required host {name}", ~fleet.everywhere)]
        return filters

    def _part(
        self,
        needs: Needs,
        queue: Queue,
        piece: Piece,
        span: TaskSpan,
        filters: list[tuple[str, Mask]],
        level: int,
        binds: bool,
    ) -> Part:
        """With `binds`, some part of the job asks for affinity."""
        fleet = self.fleet
        conditions: list[HostTest] = []
        for expr in piece.selects:
            condition = bind(expr, fleet)
            if condition.varies:
                conditions.append(condition)
            else:
                filters.append((condition.label, fleet.shared_copy(condition.test(fleet.empty))))
        for name in (*piece.same, *(name for name, _ in piece.order)):
            if not fleet.knows(name):
                raise unknown(name, fleet)
        cpus = max(needs.cpus or 1, piece.cores)
        costs = {"cpus": Cost(CPUS, cpus, fleet.empty.free[CPUS] if needs.exclusive else 0)}
        shared: dict[str, Cost] = {}
        memory = self._memory(needs, queue, piece)
        # Memory that is named for the job as a whole is on its first host, and leaves the others with none.
        named_everywhere = memory and (span.one_host or np.any(memory.per_task) or np.any(memory.per_host))
        assured = None if named_everywhere else assured_cost(needs, cpus, fleet)
        if mem := replace(assured, per_job=memory.per_job) if assured and memory else assured or memory:
            costs["mem"] = mem
        self._reserve(piece, costs, shared, filters)
        self._require_level(level, filters)
        mask = np.logical_and.reduce([each for _, each in filters]) if filters else fleet.everywhere
        mask = fleet.everywhere if not filters or mask.all() else fleet.shared_copy(mask)
        anchors = np.flatnonzero(fleet.hosts(needs.include_hosts)).tolist() if needs.include_hosts else ()
        keys = self.chain(
            needs.host_policy, queue.host_policy, fleet.config.scheduler.host_policy, _DEFAULTS.host_policy
        )
        gpus = self._gpus(needs, queue, piece, keys)
        counts = fleet.empty.free[IDLE_CARDS]
        takes_all = needs.exclusive and needs.all_gpus and counts.any()
        all_gpus = Cost(IDLE_CARDS, per_host=simplest(counts)) if takes_all else None
        return Part(
            needs, span, cpus, self._cores(piece, cpus) if binds else None, costs, memory, assured, shared, gpus,
            filters, mask, conditions, tuple(anchors), piece.order, piece.same, keys, all_gpus,
        )  # fmt: skip

    def _require_level(self, level: int, filters: list[tuple[str, Mask]]) -> None:
        """It comes last, so that it names only the hosts that nothing else rules out."""
        current = self.fleet.levels >= level
        if not current.all():
            outdated = np.logical_and.reduce([~current, *(mask for _, mask in filters)])
            filters.append((f"an old release (upgrade {self.fleet.listed(outdated)})", current))

    def _cores(self, piece: Piece, cpus: int) -> Amount:
        return simplest(np.where(self.fleet.levels >= CORES_FOR_ALL_CPUS, float(cpus), float(piece.cores)))

    def _value(self, usage: Rusage) -> float:
        bare = usage.name in SIZES and not usage.amount.sized
        return min(usage.amount.value * (bare_size(self.fleet) if bare else 1), MAX_AMOUNT)

    def _memory(self, needs: Needs, queue: Queue, piece: Piece) -> Cost | None:
        """The job's own word overrides the queue's, whether a flag or `rusage` carries it. Two of its own both hold."""
        cost = memory_cost(needs, self.fleet.empty.free[MEM])
        usage = next((usage for usage in piece.usages if usage.name == "mem"), None)
        flagged = needs.mem_per_host_mb is not None or needs.mem_mb not in (None, queue.default_mem)
        if usage and (not flagged or _asks_for(needs, usage)):
            scope = f"per_{usage.per or self.fleet.config.scheduler.mem_per}"
            larger = np.maximum(getattr(cost, scope), np.ceil(self._value(usage)))
            setattr(cost, scope, larger if larger.ndim else float(larger))
        return cost if not cost.uniform or cost.on(0, 1, True) else None

    def _reserve(
        self, piece: Piece, costs: dict[str, Cost], shared: dict[str, Cost], filters: list[tuple[str, Mask]]
    ) -> None:
        fleet = self.fleet
        for_plugins: dict[str, list[Rusage]] = {}
        for usage in piece.usages:
            name, amount = usage.name, units(self._value(usage))
            if owner := self.plugin_resource(name):
                for_plugins.setdefault(owner, []).append(usage)
            elif name in fleet.empty.shared:
                shared |= {name: _scoped(-1, amount, usage.per or "job")} if amount else {}
            elif name in fleet.layout.row:
                costs |= {name: _scoped(fleet.layout.row[name], amount, usage.per or "host")} if amount else {}
            elif name != "mem" and name not in _GPU_COUNTS:
                if not fleet.knows(name):
                    raise unknown(name, fleet)
                raise Invalid(f"{name!r} cannot be reserved with rusage[]; use select[] for it, or -n and -c for CPUs")
        for name, usages in for_plugins.items():
            self._plugin_costs(name, usages, costs, filters)

    def plugin_resource(self, name: str) -> str:
        resources = self.fleet.config.resources
        owners = (each for each in (name, name.rpartition(".")[0]) if each in resources)
        owner = next(owners, "")
        return owner if owner and resources[owner].kind not in BUILT_IN_KINDS else ""

    def _plugin_costs(
        self, name: str, usages: list[Rusage], costs: dict[str, Cost], filters: list[tuple[str, Mask]]
    ) -> None:
        fleet, resource = self.fleet, self.fleet.config.resources[name]
        request = {usage.name[len(name) + 1 :]: usage.amount.value for usage in usages}
        fields = self._plugins.load("resources", resource.kind).fields or ("",)  # type: ignore[attr-defined]
        for field in request:
            if field not in fields:
                valid = [f"{name}.{each}" if each else name for each in fields]
                raise Invalid(f"rusage[] cannot set {f'{name}.{field}'.rstrip('.')!r}; {nearest(field, valid)}")
        filters.append((f"rusage[{name}]", fleet.hosts(resource.hosts)))
        if self._kinds is None:
            return
        if name not in self._kinds:
            raise Invalid(f"the resource {name!r} is out of use, because its plugin {resource.kind!r} did not load")
        plugin, (kind_of, kinds) = self._kinds[name], fleet.kinds()
        try:
            able = [bool(plugin.capacity(host) and plugin.fits(host, request)) for host in kinds]
            prices = [
                _amounts(name, plugin.cost(host, request)) if ok else {} for host, ok in zip(kinds, able, strict=True)
            ]
        except Exception as error:
            raise PluginFailed("resource kind", resource.kind, error) from error
        able = [ok and all(key in fleet.layout.row for key in price) for ok, price in zip(able, prices, strict=True)]
        filters.append((f"rusage[{name}]", np.array(able, dtype=bool)[kind_of]))
        per = next((usage.per for usage in usages if usage.per), "host")
        for key in sorted({key for price in prices for key in price if price[key] and key in fleet.layout.row}):
            by_kind = [float(units(price.get(key, 0))) for price in prices]
            amount = by_kind[0] if len(set(by_kind)) == 1 else np.array(by_kind)[kind_of]
            costs[key] = _scoped(fleet.layout.row[key], amount, per)

    def _gpus(self, needs: Needs, queue: Queue, piece: Piece, host_keys: Chain) -> GpuNeed | None:
        scheduler = self.fleet.config.scheduler
        keys = self.chain(needs.gpu_policy, queue.gpu_policy, scheduler.gpu_policy, _DEFAULTS.gpu_policy)
        whole = needs.gpu_percent is None and needs.gpu_mem_mb is None
        per_task, per_host = needs.gpus, needs.gpus_per_host
        for usage in piece.usages:
            if usage.name in _GPU_COUNTS and usage.name not in self.fleet.layout.row:
                if usage.per == "job" or usage.amount.sized or not usage.amount.value.is_integer():
                    raise Invalid(f"rusage[{usage.name}] takes a whole number of GPUs, for each /host or /task")
                count = int(usage.amount.value)
                per_task, per_host = (count, per_host) if usage.per == "task" else (per_task, count)
        if whole and not (per_task or per_host):
            return None
        return GpuNeed(
            Cost(IDLE_CARDS, per_task or int(not per_host), per_host),
            100 if whole else needs.gpu_percent or 0,
            needs.gpu_mem_mb or 0,
            whole,
            whole or any(key.exclusive for _, key in (*keys, *host_keys)),
            self.fleet.models(needs.gpu_models) if needs.gpu_models else None,
            keys,
        )

    def chain(self, *settings: str) -> Chain:
        """The first of the settings that is not empty."""
        words = next((words for setting in settings if setting and (words := policies.words(setting))), ())
        if self._kinds is None:
            for word in words:
                self._plugins.require("policies", word)
            return ()
        for word in words:
            if word not in self._keys:
                self._keys[word] = self._plugins.create("policies", word)
        return tuple((word, self._keys[word]) for word in words)


def once_per_shape(question: Callable[[Shape, Catalog], T]) -> Callable[[Shape, Catalog], T]:
    """For a question about the idle fleet. A shape lives no longer than its fleet, so the answer never goes stale."""

    @functools.wraps(question)
    def ask(shape: Shape, catalog: Catalog) -> T:
        if question not in shape.answers or not catalog.caching:
            shape.answers[question] = question(shape, catalog)
        answer: T = shape.answers[question]
        return answer

    return ask
