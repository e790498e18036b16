"""The hosts as arrays: what each has when idle, and the values that requests can name.

A `Fleet` is built for one config and one set of worker facts, with the hosts in name order, and is replaced when
either changes; for a host that joins, by a copy with one more column. Only gauges and whether a host takes work
change in place.
"""

import bisect
import copy
import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hasched.core import gpu_models
from hasched.core.room import (
    CARD_MEM,
    CPUS,
    IDLE_CARDS,
    MEM,
    PERCENT,
    VACANCY,
    Floats,
    Indexes,
    Layout,
    Mask,
    Room,
    units,
)
from hasched.model.cluster import Facts, Gpu, Value, Worker
from hasched.model.config import Config, HostTraits, covers
from hasched.model.hostlists import described, host_capacities
from hasched.model.levels import assured_per_cpu

BUILT_IN_KINDS = ("static", "gauge", "counted")
STATIC = ("hname", "ncpus", "maxmem", "ngpus", "gpu_model", "gpu_mem")
FROM_ROOM = {"slots": CPUS, "mem": MEM, "free_gpus": IDLE_CARDS}
GAUGES = ("ut", "r15s", "r1m", "r15m", "swp", "tmp")
SIZES = ("mem", "maxmem", "gpu_mem", "swp", "tmp")
_MAX_MASKS = 4096
_MAX_CARRIED = 64
"""The masks that a fleet passes on when a host joins. The others are worked out again on their next use."""
_MAX_LISTED = 10


def natural(name: str) -> tuple[list[tuple[str, int]], str]:
    """Sorts w2 before w10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)([0-9]{0,18})", name)], name


def _static_value(worker: Worker, name: str) -> Value | None:
    facts = worker.facts
    match name:
        case "hname":
            return worker.name
        case "ncpus":
            return facts.cpus
        case "maxmem":
            return facts.mem_mb
        case "ngpus":
            return len(facts.gpus)
        case "gpu_model":
            return facts.gpus[0].model if facts.gpus else None
        case "gpu_mem":
            return min((gpu.mem_mb for gpu in facts.gpus), default=None)
    return facts.attributes.get(name, True if name in facts.tags else None)


def _number(value: Value | None) -> float:
    return np.nan if value is None or isinstance(value, str) else float(value)


def _text(value: Value | None) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    return value if value is None or isinstance(value, str) else f"{value:.15g}"


def _textual(facts: Iterable[Facts]) -> set[str]:
    return {name for each in facts for name, value in each.attributes.items() if isinstance(value, str)}


def _per_gpu(totals: Floats, gpus: Floats) -> tuple[float, float]:
    """The CPUs and the memory that the median GPU has of its host."""

    def median(row: int) -> float:
        amounts = totals[row] / totals[IDLE_CARDS]
        order = amounts.argsort()
        counted = gpus.take(order).cumsum()
        return float(amounts[order[counted.searchsorted(counted[-1] / 2)]])

    return (median(CPUS), median(MEM)) if gpus.any() else (1.0, 1.0)


class Fleet:
    """Every array has a column for each host, in the order of `names`. A mask that it hands out is never changed."""

    def __init__(
        self,
        config: Config,
        workers: Iterable[Worker],
        values: Mapping[str, Mapping[str, Value]],
        gauges: Iterable[str] = (),
    ) -> None:
        """`values` is the caller's own table of each host's gauges; `refresh` must follow each change to it."""
        self.config = config
        self.workers = sorted((described(each, config) for each in workers), key=lambda worker: natural(worker.name))
        self.names = [worker.name for worker in self.workers]
        self.size = len(self.names)
        self.values = values
        facts = [worker.facts for worker in self.workers]
        self.gpus: list[list[Gpu]] = [sorted(each.gpus, key=lambda gpu: gpu.index) for each in facts]
        offers: list[Facts | HostTraits] = [*facts, *config.hosts.values()]
        self.tags = {tag for each in offers for tag in each.tags}
        self.levels: Floats = np.array([each.level for each in facts], dtype=np.float64)
        self.assured_per_cpu: Floats = np.array([assured_per_cpu(each) for each in facts], dtype=np.float64)
        self.only_users = {each.only_user for each in facts}
        capacities = [host_capacities(worker, config) for worker in self.workers]
        self.counted = {name for each in capacities for name in each} | set(self._defined("counted", "host"))
        self.counted |= {name for each in config.hosts.values() for name in each.resources}
        self.static = {name for each in offers for name in each.attributes} | {*STATIC, *self._defined("static")}
        self.textual = _textual(facts)
        self.gauges = {*GAUGES, *gauges, *self._defined("gauge")} - self.counted - self.static - set(FROM_ROOM)
        self.measured = {name for name in self.gauges if self._total(name) is None}
        """Gauges whose room is what workers report, not a configured total."""
        amounts = sorted(self.counted | self.gauges)
        self.layout = Layout(self.names, amounts, [[gpu.index for gpu in gpus] for gpus in self.gpus])
        self.measured_rows = {self.layout.row[name] for name in self.measured}
        self.empty = self._empty_room(capacities)
        self._start()

    def _start(self) -> None:
        """Sets what follows from the empty room, with every host open and nothing remembered."""
        self.totals: Floats = np.maximum(self.empty.free[: IDLE_CARDS + 1], 1)
        self.per_gpu = _per_gpu(self.totals, self.empty.free[IDLE_CARDS])
        self.everywhere: Mask = np.ones(self.size, dtype=bool)
        self.open: Mask = self.everywhere
        """The hosts that take new work. `set_open` replaces it, so its identity dates what is made from it."""
        self._numbers: dict[str, Floats] = {}
        self._texts: dict[str, NDArray[Any] | None] = {}
        self._masks: dict[object, Mask] = {}
        self._kinds: tuple[Indexes, list[Facts]] | None = None

    @property
    def vocabulary(self) -> object:
        """Where this is equal, a request means the same on each host that two fleets both have."""
        return self.config, self.static, self.textual, self.tags, self.gauges, self.counted, self.only_users

    def with_host(self, worker: Worker) -> "Fleet | None":
        """The fleet that would be built with this host too. None where the arrays would need other rows."""
        worker = described(worker, self.config)
        facts, capacities = worker.facts, host_capacities(worker, self.config)
        rows, (layers, depth, _) = len(self.empty.free), self.empty.cards.shape
        if capacities.keys() - self.counted or self.gauges & facts.attributes.keys() or len(facts.gpus) > depth:
            return None
        column, wider = bisect.bisect(self.names, natural(worker.name), key=natural), copy.copy(self)
        gpus = sorted(facts.gpus, key=lambda gpu: gpu.index)
        wider.workers = [*self.workers[:column], worker, *self.workers[column:]]
        wider.names = [*self.names[:column], worker.name, *self.names[column:]]
        wider.gpus = [*self.gpus[:column], gpus, *self.gpus[column:]]
        wider.size += 1
        wider.tags, wider.only_users = {*self.tags, *facts.tags}, {*self.only_users, facts.only_user}
        wider.static, wider.textual = {*self.static, *facts.attributes}, self.textual | _textual([facts])
        wider.levels = np.insert(self.levels, column, facts.level)
        wider.assured_per_cpu = np.insert(self.assured_per_cpu, column, assured_per_cpu(facts))
        wider.layout = self.layout.with_host(wider.names, column, [gpu.index for gpu in gpus])
        free, slots = np.zeros(rows), np.full((layers, depth), -1.0)
        wider._fill(column, capacities, free, slots)
        wider.empty = self.empty.with_host(wider.layout, column, free, slots)
        wider._start()
        wider.set_open(np.insert(self.open, column, True))
        wider._carry_on(self, column)
        return wider

    def _carry_on(self, before: "Fleet", column: int) -> None:
        """Adds the new host to what `before` had worked out, which would else cost a look at every host."""
        worker = self.workers[column]
        alone = Fleet(self.config, [worker], self.values)
        for name in before._numbers.keys() - self.counted:
            self._numbers[name] = np.insert(before._numbers[name], column, _number(self._value(worker, name)))
        for name in before._texts.keys() - self.counted:
            value, texts = self._value(worker, name), before._texts[name]
            if texts is not None:
                self._texts[name] = np.insert(texts, column, np.array([_text(value)], dtype=object))
            elif not isinstance(value, str):
                self._texts[name] = None
        for key in [key for key in before._masks if not isinstance(key, bytes)][-_MAX_CARRIED:]:
            mask = self._masks[key] = np.insert(before._masks[key], column, False, axis=-1)
            match key:
                case str(user):
                    mask[column] = alone.for_user(user)[0]
                case (tuple(wanted),):
                    mask[: len(worker.facts.gpus), column] = alone.models(wanted)[:, 0]
                case tuple(names):
                    mask[column] = alone.hosts(names)[0]
        if before._kinds:
            (kind_of, kinds), own = before._kinds, _anonymous(worker.facts)
            kinds = kinds if own in kinds else [*kinds, own]
            self._kinds = np.insert(kind_of, column, kinds.index(own)), kinds

    def _defined(self, kind: str, scope: str = "") -> list[str]:
        resources = self.config.resources.items()
        return [name for name, each in resources if each.kind == kind and scope in ("", each.scope)]

    def _total(self, name: str) -> float | None:
        resource = self.config.resources.get(name)
        return resource.total if resource else None

    def _empty_room(self, capacities: list[dict[str, float]]) -> Room:
        free = np.zeros((IDLE_CARDS + 1 + len(self.layout.row), self.size))
        gpus = np.full((3, max(map(len, self.gpus), default=0), self.size), -1.0)
        for column in range(self.size):
            self._fill(column, capacities[column], free[:, column], gpus[:, :, column])
        resources = self.config.resources.items()
        shared = {name: units(each.total or 0) for name, each in resources if each.scope == "shared"}
        return Room(self.layout, free, gpus, shared, float(free[CPUS].sum()))

    def _fill(self, column: int, capacities: dict[str, float], free: Floats, gpus: Floats) -> None:
        """Writes what one idle host has into `free[row]` and `gpus[layer, slot]`."""
        name, facts = self.names[column], self.workers[column].facts
        free[CPUS], free[MEM], free[IDLE_CARDS] = facts.cpus, facts.mem_mb, len(facts.gpus)
        for slot, gpu in enumerate(self.gpus[column]):
            gpus[PERCENT, slot], gpus[VACANCY, slot], gpus[CARD_MEM, slot] = 100, 0, gpu.mem_mb
        for amount, capacity in capacities.items():
            free[self.layout.row[amount]] = units(capacity)
        for gauge in self.gauges - self.measured:
            resource = self.config.resources[gauge]
            if covers(resource.hosts, self.config.groups.hosts, name):
                free[self.layout.row[gauge]] = units(resource.total or 0)
        for gauge in self.measured.intersection(self.values.get(name, ())):
            free[self.layout.row[gauge]] = self._reported_room(name, gauge)

    def _reported_room(self, host: str, gauge: str) -> int:
        value = _number(self.values.get(host, {}).get(gauge))
        if not np.isfinite(value):
            return 0
        return units(min(max(1 - value if gauge == "ut" else value, 0), 1e9))

    def refresh(self, host: str, names: Iterable[str], room: Room) -> None:
        """Takes in new values of these gauges, and moves `room` by as much as they moved."""
        column = self.layout.column[host]
        for name in names:
            if name in self.static:
                continue
            self._texts.pop(name, None)
            if name in self._numbers:
                self._numbers[name][column] = _number(self.values[host].get(name))
            if name in self.measured:
                row, now = self.layout.row[name], self._reported_room(host, name)
                room.free[row, column] += now - self.empty.free[row, column]
                self.empty.free[row, column] = now

    def set_open(self, hosts: Mask) -> None:
        self.open = self.everywhere if hosts.all() else hosts

    def knows(self, name: str) -> bool:
        return name in self.static or name in self.tags or self.varies(name)

    def varies(self, name: str) -> bool:
        return name in FROM_ROOM or name in self.layout.row or name in self.empty.shared

    def known(self) -> set[str]:
        return {*self.static, *self.tags, *FROM_ROOM, *self.layout.row, *self.empty.shared}

    def _value(self, worker: Worker, name: str) -> Value | None:
        if self.varies(name):
            return self.values.get(worker.name, {}).get(name)
        value = _static_value(worker, name)
        if value is None and (total := self._total(name)) is not None:
            return total if covers(self.config.resources[name].hosts, self.config.groups.hosts, worker.name) else None
        return value

    def _column(self, name: str) -> list[Value | None]:
        return [self._value(worker, name) for worker in self.workers]

    def _reported(self, name: str) -> Floats:
        if name not in self._numbers:
            self._numbers[name] = np.array([_number(value) for value in self._column(name)], dtype=np.float64)
        return self._numbers[name]

    def numbers(self, name: str, room: Room) -> Floats:
        """A value for each host, NaN where it has none. What can be reserved reads as what is left of it."""
        if name in FROM_ROOM:
            free: Floats = room.free[FROM_ROOM[name]]
            return np.fmin(free, self._reported(name)) if name == "mem" and room.live else free
        if name in room.shared:
            return np.full(self.size, room.shared[name] / units(1))
        if name not in self.layout.row:
            return self._reported(name)
        row = self.layout.row[name]
        left: Floats = room.free[row] / units(1)
        if name not in self.measured:
            return np.where(self.empty.free[row] > 0, left, np.nan)
        reserved: Floats = self.empty.free[row] / units(1) - left
        return self._reported(name) + (reserved if name == "ut" else -reserved)

    def texts(self, name: str) -> NDArray[Any] | None:
        """The values as strings, None where a host has none; or None where no host's value is a string."""
        if name not in self._texts:
            column = self._column(name)
            textual = name in ("hname", "gpu_model") or any(isinstance(value, str) for value in column)
            self._texts[name] = np.array([_text(value) for value in column], dtype=object) if textual else None
        return self._texts[name]

    def remember(self, key: object, mask: Mask) -> Mask:
        if len(self._masks) >= _MAX_MASKS:
            self._masks.clear()
        return self._masks.setdefault(key, mask)

    def shared_copy(self, mask: Mask) -> Mask:
        """One array for equal masks, so that many shapes cost little memory."""
        return self.remember(mask.tobytes(), mask)

    def hosts(self, names: tuple[str, ...]) -> Mask:
        """The hosts that a list of names, groups and patterns takes in."""
        if not names:
            return self.everywhere
        if (mask := self._masks.get(names)) is not None:
            return mask
        wanted = [name for name in names if not name.startswith("~")]
        unwanted = [name[1:] for name in names if name.startswith("~")]
        return self.remember(names, (self._any_of(wanted) if wanted else self.everywhere) & ~self._any_of(unwanted))

    def listed(self, hosts: Mask) -> str:
        names = [self.names[column] for column in np.flatnonzero(hosts).tolist()]
        more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
        return ", ".join(names[:_MAX_LISTED]) + more

    def is_pattern(self, word: str) -> bool:
        return word in self.config.groups.hosts or not set(word).isdisjoint("*?[")

    def _any_of(self, words: list[str]) -> Mask:
        """As `covers` would say, but a plain name costs one look-up and not one for each host."""
        mask, column = np.zeros(self.size, dtype=bool), self.layout.column
        mask[[column[word] for word in words if word in column and not self.is_pattern(word)]] = True
        groups = self.config.groups.hosts
        for word in filter(self.is_pattern, words):
            if word in groups or word.startswith("~"):
                mask |= np.array([covers((word,), groups, name) for name in self.names], dtype=bool)
            else:
                mask[[column[name] for name in (*fnmatch.filter(self.names, word), word) if name in column]] = True
        return mask

    def for_user(self, user: str) -> Mask:
        """The hosts that can run this user's jobs. An empty name stands for a user that no host knows of."""
        if (mask := self._masks.get(user)) is not None:
            return mask
        facts = (worker.facts for worker in self.workers)
        able = [each.only_user in ("", user) and not (each.refuses_root and user == "root") for each in facts]
        return self.remember(user, np.array(able, dtype=bool))

    def with_runtime(self, runtimes: tuple[str, ...]) -> Mask:
        """The hosts that have any of these container runtimes."""
        kind_of, kinds = self.kinds()
        able = [not set(runtimes).isdisjoint(each.containers) for each in kinds]
        return self.shared_copy(np.array(able, dtype=bool)[kind_of])

    def models(self, wanted: tuple[str, ...]) -> Mask:
        """[slot, host]: the GPUs of any of these models."""
        if (mask := self._masks.get((wanted,))) is not None:
            return mask
        mask, matching = np.zeros(self.empty.cards.shape[1:], dtype=bool), dict[tuple[str, int], bool]()
        for column, gpus in enumerate(self.gpus):
            level = self.workers[column].facts.level
            for slot, gpu in enumerate(gpus):
                if (kind := (gpu.model, level)) not in matching:
                    matching[kind] = any(gpu_models.matches(name, *kind) for name in wanted)
                mask[slot, column] = matching[kind]
        return self.remember((wanted,), mask)

    def kinds(self) -> tuple[Indexes, list[Facts]]:
        """Each host's kind, and the facts of each kind. Hosts of a kind differ only in address and GPU serials."""
        if self._kinds is None:
            facts = [_anonymous(worker.facts) for worker in self.workers]
            encoded = [msgspec.json.encode(each, order="sorted") for each in facts]
            distinct = dict(zip(encoded, facts, strict=True))
            number = {key: kind for kind, key in enumerate(distinct)}
            self._kinds = np.array([number[key] for key in encoded], dtype=np.intp), list(distinct.values())
        return self._kinds


def _anonymous(facts: Facts) -> Facts:
    gpus = tuple(msgspec.structs.replace(gpu, uuid="") for gpu in facts.gpus)
    return msgspec.structs.replace(facts, address="", gpus=gpus)
