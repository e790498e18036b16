"""What live attempts hold of each host.

Fractional amounts are summed as whole millionths. Floats would drift with the order of charges and releases, and a
replica that was loaded from a snapshot would then judge a dispatch unlike one that lived through them.
"""

from dataclasses import dataclass, field
from typing import TypeVar

from hasched.model.jobs import Job, Share

K = TypeVar("K")
MILLIONTHS = 1_000_000


def millionths(amount: float) -> int:
    return round(amount * MILLIONTHS)


def tally(counter: dict[K, int], key: K, step: int) -> None:
    """Adds to a count, and keeps no zeros."""
    if total := counter.get(key, 0) + step:
        counter[key] = total
    else:
        counter.pop(key, None)


@dataclass(slots=True)
class Used:
    """The sums over one host. GPUs and cores go by index, and what is not used is absent."""

    attempts: int = 0
    cpus: int = 0
    mem_mb: int = 0
    gpu_users: dict[int, int] = field(default_factory=dict)
    gpu_exclusive: dict[int, int] = field(default_factory=dict)
    gpu_percent: dict[int, int] = field(default_factory=dict)
    gpu_mem_mb: dict[int, int] = field(default_factory=dict)
    cores: dict[int, int] = field(default_factory=dict)
    millionths: dict[str, int] = field(default_factory=dict)
    groups: dict[tuple[str, str | int], int] = field(default_factory=dict)
    """Members of an exclusion group, counted under their scope and under each of their GPUs."""

    @property
    def amounts(self) -> dict[str, float]:
        return {name: amount / MILLIONTHS for name, amount in self.millionths.items()}

    def charge(self, job: Job, share: Share, sign: int) -> None:
        self.attempts += sign
        self.mem_mb += sign * share.mem_mb
        if job.state != "suspended":
            self.cpus += sign * share.cpus
            self.mem_mb += sign * share.assured_mb
            for core in share.cores:
                tally(self.cores, core, sign)
        for use in share.gpus:
            tally(self.gpu_users, use.index, sign)
            tally(self.gpu_exclusive, use.index, sign * use.exclusive)
            tally(self.gpu_percent, use.index, sign * use.percent)
            tally(self.gpu_mem_mb, use.index, sign * use.mem_mb)
        for name, amount in share.amounts.items():
            tally(self.millionths, name, sign * millionths(amount))
        if group := job.spec.exclusion_group:
            tally(self.groups, (group, job.spec.exclusion_scope), sign)
            for use in share.gpus:
                tally(self.groups, (group, use.index), sign)


class UsedByHost(dict[str, Used]):
    """An idle host is absent, and reads as empty."""

    def __missing__(self, host: str) -> Used:
        return Used()


class IdsByHost(dict[str, set[int]]):
    """An idle host is absent, and reads as empty."""

    def __missing__(self, host: str) -> set[int]:
        return set()
