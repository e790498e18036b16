"""Disk bandwidth as a resource: `rusage[diskio.read=20:diskio.write=30:diskio.block=4k]`.

Small blocks cost a disk more than their bandwidth, so a profile gives a coefficient for each direction and block
size, and budgets for weighted reads, weighted writes and their sum. The scheduler charges the weighted amounts; the
worker holds the job to the plain rates, which `reserved_rates` finds.
"""

import math
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from hasched.core.interfaces import ResourceKind
from hasched.core.request import Rusage, combine, quantity
from hasched.model.cluster import Facts
from hasched.model.config import Config
from hasched.model.errors import Invalid
from hasched.model.jobs import JobSpec, Share

_Positive = Annotated[float, Meta(gt=0, le=1e9)]


class _Coefficients(Struct, forbid_unknown_fields=True):
    read: _Positive
    write: _Positive


class _Profile(Struct, forbid_unknown_fields=True):
    read: _Positive | None = None
    write: _Positive | None = None
    total: _Positive | None = None
    blocks: dict[str, _Coefficients] = {}

    def budgets(self) -> dict[str, float]:
        named = {"read": self.read, "write": self.write, "total": self.total}
        return {name: budget for name, budget in named.items() if budget is not None}


class _Options(_Profile):
    """Its own keys are the profile of hosts whose `attribute` names none of `profiles`."""

    profiles: dict[str, _Profile] = {}
    attribute: str = "disk"


def _block_size(text: str) -> float:
    size = quantity(text)
    if size is None or not size.sized:
        raise Invalid(f"the block size {text!r} needs a unit, as in '4k' or '1M'")
    return size.value


class DiskIO(ResourceKind):
    fields = ("read", "write", "block")

    def __init__(self, options: Mapping[str, object]) -> None:
        try:
            self._options = msgspec.convert(options, _Options)
        except msgspec.ValidationError as error:
            raise Invalid(f"{error}; the options are read, write, total, blocks, profiles and attribute") from None
        profiles = [self._options, *self._options.profiles.values()]
        if not any(profile.budgets() for profile in profiles):
            raise Invalid("it has no budget; set read, write or total in its options")
        for profile in profiles:
            for text in profile.blocks:
                _block_size(text)

    def _profile(self, host: Facts) -> _Profile:
        return self._options.profiles.get(str(host.attributes.get(self._options.attribute)), self._options)

    def capacity(self, host: Facts) -> dict[str, float]:
        return self._profile(host).budgets()

    def cost(self, host: Facts, request: Mapping[str, float]) -> dict[str, float]:
        profile = self._profile(host)
        entries = sorted(profile.blocks, key=_block_size)
        # A block below every entry, or none stated, gets the smallest entry, which is the dearest.
        usable = [text for text in entries if _block_size(text) <= request.get("block", 0)] or entries[:1]
        rate = profile.blocks[usable[-1]] if usable else _Coefficients(1, 1)
        read, write = request.get("read", 0) * rate.read, request.get("write", 0) * rate.write
        costs = {"read": read, "write": write, "total": read + write}
        return {name: costs[name] for name in profile.budgets()}


def reserved_rates(config: Config, spec: JobSpec, host: Facts, share: Share) -> tuple[float, float]:
    """The MB/s of reads and of writes that the job was given on this host. Zero where it reserved none."""
    read = write = 0.0
    for name, resource in config.resources.items():
        charged = {key: share.amounts.get(f"{name}.{key}", 0.0) for key in ("read", "write", "total")}
        if resource.kind == "diskio" and any(charged.values()):
            queue = config.queues.get(spec.queue)
            texts = (queue.request, *spec.requests) if queue and queue.request else spec.requests
            pieces = [piece for alternative in combine(texts) for piece in alternative.pieces]
            asked = [[each for each in piece.usages if each.name.rpartition(".")[0] == name] for piece in pieces]
            rates = _plain_rates(DiskIO(resource.options), host, asked, charged, share.tasks)
            read, write = read + rates.get("read", 0), write + rates.get("write", 0)
    return read, write


def _plain_rates(
    kind: DiskIO, host: Facts, asked: list[list[Rusage]], charged: dict[str, float], tasks: int
) -> dict[str, float]:
    """An allocation does not say which alternative or part it stands for, so this goes by the cost that matches."""
    best, least = {}, math.inf
    for usages in asked:
        request = {each.name.rpartition(".")[2]: each.amount.value for each in usages}
        cost = kind.cost(host, request)
        times = tasks if any(each.per == "task" for each in usages) else 1
        error = sum(abs(times * amount - charged[key]) for key, amount in cost.items())
        if any(cost.values()) and error < least:
            scale = sum(charged.values()) / sum(cost.values())
            best, least = {key: round(scale * amount, 6) for key, amount in request.items()}, error
    return best
