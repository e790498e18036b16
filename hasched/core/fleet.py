"""The hosts as arrays: what each has when idle, and the values that requests can name.

A `Fleet` is built for one config and one set of worker facts, with the hosts in name order, and is replaced when
either changes. Only gauges and whether a host takes work change in place.
"""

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
from hasched.model.config import Config, covers, host_capacities
from hasched.model.levels import assured_per_cpu

BUILT_IN_KINDS = ("static", "gauge", "counted")
STATIC = ("hname", "ncpus", "maxmem", "ngpus", "gpu_model", "gpu_mem")
FROM_ROOM = {"slots": CPUS, "mem": MEM, "free_gpus": IDLE_CARDS}
GAUGES = ("ut", "r15s", "r1m", "r15m", "swp", "tmp")
SIZES = ("mem", "maxmem", "gpu_mem", "swp", "tmp")
_MAX_MASKS = 4096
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
        self.workers = sorted(workers, key=lambda worker: natural(worker.name))
        self.names = [worker.name for worker in self.workers]
        self.size = len(self.names)
        self.values = values
        facts = [worker.facts for worker in self.workers]
        self.gpus: list[list[Gpu]] = [sorted(each.gpus, key=lambda gpu: gpu.index) for each in facts]
        self.tags = {tag for each in facts for tag in each.tags}
        self.levels: Floats = np.array([each.level for each in facts], dtype=np.float64)
        self.assured_per_cpu: Floats = np.array([assured_per_cpu(each) for each in facts], dtype=np.float64)
        self.only_users = {each.only_user for each in facts}
        capacities = [host_capacities(worker, config) for worker in self.workers]
        self.counted = {name for each in capacities for name in each} | set(self._defined("counted", "host"))
        self.static = {name for each in facts for name in each.attributes} | {*STATIC, *self._defined("static")}
        self.gauges = {*GAUGES, *gauges, *self._defined("gauge")} - self.counted - self.static - set(FROM_ROOM)
        self.measured = {name for name in self.gauges if self._total(name) is None}
        """Gauges whose room is what workers report, not a configured total."""
        amounts = sorted(self.counted | self.gauges)
        self.layout = Layout(self.names, amounts, [[gpu.index for gpu in gpus] for gpus in self.gpus])
        self.measured_rows = {self.layout.row[name] for name in self.measured}
        self.empty = self._empty_room(capacities)
        self.totals: Floats = np.maximum(self.empty.free[: IDLE_CARDS + 1], 1)
        self.everywhere: Mask = np.ones(self.size, dtype=bool)
        self.open: Mask = self.everywhere
        """The hosts that take new work. `set_open` replaces it, so its identity dates what is made from it."""
        self._numbers: dict[str, Floats] = {}
        self._texts: dict[str, NDArray[Any] | None] = {}
        self._masks: dict[object, Mask] = {}
        self._kinds: tuple[Indexes, list[Facts]] | None = None

    def _defined(self, kind: str, scope: str = "") -> list[str]:
        resources = self.config.resources.items()
        return [name for name, each in resources if each.kind == kind and scope in ("", each.scope)]

    def _total(self, name: str) -> float | None:
        resource = self.config.resources.get(name)
        return resource.total if resource else None

    def _empty_room(self, capacities: list[dict[str, float]]) -> Room:
        free = np.zeros((IDLE_CARDS + 1 + len(self.layout.row), self.size))
        free[CPUS] = [worker.facts.cpus for worker in self.workers]
        free[MEM] = [worker.facts.mem_mb for worker in self.workers]
        free[IDLE_CARDS] = [len(gpus) for gpus in self.gpus]
        gpus = np.full((3, max(map(len, self.gpus), default=0), self.size), -1.0)
        totals = {name: self.config.resources[name] for name in self.gauges - self.measured}
        for column, name in enumerate(self.names):
            for slot, gpu in enumerate(self.gpus[column]):
                gpus[PERCENT, slot, column], gpus[VACANCY, slot, column] = 100, 0
                gpus[CARD_MEM, slot, column] = gpu.mem_mb
            for amount, capacity in capacities[column].items():
                free[self.layout.row[amount], column] = units(capacity)
            for gauge, resource in totals.items():
                if covers(resource.hosts, self.config.groups.hosts, name):
                    free[self.layout.row[gauge], column] = units(resource.total or 0)
            for gauge in self.measured.intersection(self.values.get(name, ())):
                free[self.layout.row[gauge], column] = self._reported_room(name, gauge)
        resources = self.config.resources.items()
        shared = {name: units(each.total or 0) for name, each in resources if each.scope == "shared"}
        return Room(self.layout, free, gpus, shared, float(free[CPUS].sum()))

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

    def _column(self, name: str) -> list[Value | None]:
        if self.varies(name):
            return [self.values.get(host, {}).get(name) for host in self.names]
        column = [_static_value(worker, name) for worker in self.workers]
        if (total := self._total(name)) is not None:
            covered = self.hosts(self.config.resources[name].hosts)
            return [total if value is None and has else value for value, has in zip(column, covered, strict=True)]
        return column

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
        if patterns := tuple(filter(self.is_pattern, words)):
            mask |= np.array([covers(patterns, self.config.groups.hosts, name) for name in self.names], dtype=bool)
        return mask

    def for_user(self, user: str) -> Mask:
        """The hosts that can run this user's jobs. An empty name stands for a user that no host knows of."""
        if (mask := self._masks.get(user)) is not None:
            return mask
        facts = (worker.facts for worker in self.workers)
        able = [each.only_user in ("", user) and not (each.refuses_root and user == "root") for each in facts]
        return self.remember(user, np.array(able, dtype=bool))

    def models(self, wanted: tuple[str, ...]) -> Mask:
        """[slot, host]: the GPUs of any of these models."""
        if (mask := self._masks.get((wanted,))) is not None:
            return mask
        mask = np.zeros(self.empty.cards.shape[1:], dtype=bool)
        for column, gpus in enumerate(self.gpus):
            level = self.workers[column].facts.level
            for slot, gpu in enumerate(gpus):
                mask[slot, column] = any(gpu_models.matches(name, gpu.model, level) for name in wanted)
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
