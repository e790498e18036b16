"""Host pools: the names and the facts of their hosts, and what the leader and its scheduler tell each other of them.

The hosts of the pool `burst` are named `burst-1` to `burst-MAX`. Every such host is thus known before it exists, so
the checks of a submit and the plan of what to start can treat it as a worker like any other.
"""

import re
from collections.abc import Container, Iterator

from msgspec import Struct
from msgspec.structs import replace

from hasched.model.cluster import Facts, Gpu, Worker
from hasched.model.config import Config, HostPool
from hasched.model.levels import LEVEL
from hasched.model.tomlfile import refuse

MAX_HOSTS = 5000
"""In all pools together."""
LONGEST_TIMEOUT = 7 * 86400.0
ASSUMED_MB_PER_CPU = 4096
KEY_PREFIX = "pool:"
"""Before the id of a pool host's key. A certificate with such a key is good only while an enrollment names it."""
TOKEN_USER = "pool:join"
"""Whom the join tokens of pools' hosts belong to. No user's name has a colon."""

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,57}")
_TAG = re.compile(r"[^\s,]{1,256}")


class HostQuestion(Struct, frozen=True):
    """What the scheduler needs to know, besides its own world, to say which hosts the waiting jobs need."""

    coming: tuple[str, ...] = ()
    """Started, and not yet workers."""
    startable: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    """Workers not to count on. Any other that is silent is taken to be reconnecting."""
    samples: dict[str, str] = {}
    """For a pool, one of its workers, which shows better than the config what the next will be like."""


class HostPlan(Struct, frozen=True):
    start: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    """Pools' hosts that may look idle, and that a job needs once its other hosts are there."""


def host_names(name: str, pool: HostPool) -> list[str]:
    return [f"{name}-{number}" for number in range(1, pool.max + 1)]


def pool_name(host: str) -> str:
    return host.rpartition("-")[0]


def pool_of(config: Config, host: str) -> HostPool | None:
    """The pool that may have a host of this name."""
    name, _, number = host.rpartition("-")
    pool = config.pools.get(name)
    return pool if pool and re.fullmatch("[1-9][0-9]{0,5}", number) and int(number) <= pool.max else None


def promised(pool: HostPool) -> Facts:
    gpus = tuple(Gpu(index, pool.gpu_model, pool.gpu_mem) for index in range(pool.gpus))
    return Facts(pool.cpus, pool.mem or 0, gpus, tags=pool.tags, containers=pool.containers)


def expected(pool: HostPool) -> Facts:
    """With a guess for what the pool leaves open."""
    return replace(promised(pool), mem_mb=pool.mem or pool.cpus * ASSUMED_MB_PER_CPU, level=LEVEL)


def possible_workers(config: Config, present: Container[str]) -> Iterator[Worker]:
    """Each host that a pool could add to those that are present."""
    for name, pool in sorted(config.pools.items()):
        facts = expected(pool)
        yield from (Worker(host, facts) for host in host_names(name, pool) if host not in present)


def shortfall(pool: HostPool, facts: Facts) -> str:
    """What a host lacks of what its pool promises, if anything."""
    amounts = (
        ("CPUs", facts.cpus, pool.cpus),
        ("MiB", facts.mem_mb, pool.mem or 0),
        ("GPUs", len(facts.gpus), pool.gpus),
    )
    lacks = [f"{has} {unit}, not {wanted}" for unit, has, wanted in amounts if has < wanted]
    lacks += [f"no {name}" for name in pool.containers if name not in facts.containers]
    return "; ".join(lacks + [f"no tag {tag}" for tag in pool.tags if tag not in facts.tags])


def check_pools(config: Config) -> None:
    hosts = 0
    for name, pool in config.pools.items():
        key = ("pools", name)
        if not _NAME.fullmatch(name):
            raise refuse(key, "hosts are named after it, so use up to 58 letters, digits, dots, dashes and underscores")
        for field, command in (("start", pool.start), ("stop", pool.stop)):
            if not (command and command[0]):
                raise refuse(key, f'needs a command, as in {field} = ["/opt/site/{field}-host"]')
        for field, seconds in (("join_timeout", pool.join_timeout), ("stop_timeout", pool.stop_timeout)):
            if not 1 <= seconds <= LONGEST_TIMEOUT:
                raise refuse((*key, field), "must be from 1s to 7d")
        if not all(_TAG.fullmatch(tag) and tag.isprintable() for tag in pool.tags):
            raise refuse((*key, "tags"), "a tag has 1 to 256 characters, and no blank or comma")
        if (pool.gpu_model or pool.gpu_mem) and not pool.gpus:
            raise refuse(key, "describes GPUs, and has none; add gpus")
        if (hosts := hosts + pool.max) > MAX_HOSTS:
            raise refuse((*key, "max"), f"the pools can have {MAX_HOSTS:,} hosts in all; lower it")
