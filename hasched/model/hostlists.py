"""The lists of hosts in a config, and what `[hosts]` says of a worker.

A file's ranges, commas and `ALL` are written out as it is parsed, so a stored list holds only names, groups and
patterns. One that an earlier release stored therefore keeps the meaning that it had, until it is applied again.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

from msgspec.structs import replace

from hasched.model.cluster import Worker
from hasched.model.config import Config, HostTraits
from hasched.model.errors import Invalid
from hasched.model.hostnames import written_out
from hasched.model.lists import covers
from hasched.model.tomlfile import Key, refuse

MAX_LISTED = 200_000
"""Names that the ranges of one config may stand for."""

Words = tuple[str, ...]


def _mapped(config: Config, change: Callable[[Key, Words], Words]) -> Config:
    tables = {
        kind: {
            name: replace(each, hosts=change((kind, name, "hosts"), each.hosts)) if each.hosts else each
            for name, each in getattr(config, kind).items()
        }
        for kind in ("queues", "limits", "resources")
    }
    groups = {name: change(("groups", "hosts", name), words) for name, words in config.groups.hosts.items()}
    return replace(config, groups=replace(config.groups, hosts=groups), **tables)


def host_lists(config: Config) -> list[tuple[Key, Words]]:
    """Each that is not empty, with its key. Those that head a `[hosts]` table are left out."""
    found: dict[Key, Words] = {}
    _mapped(config, found.setdefault)
    return [(key, words) for key, words in found.items() if words]


def with_hosts_written_out(config: Config) -> Config:
    left = MAX_LISTED

    def change(key: Key, words: Words) -> Words:
        nonlocal left
        try:
            names = written_out(words, config.groups.hosts, MAX_LISTED)
        except Invalid as error:
            raise refuse(key, str(error)) from None
        if (left := left - max(len(names) - len(words), 0)) < 0:
            raise refuse(key, f"the config's ranges stand for over {MAX_LISTED:,} names; use groups or patterns")
        return names

    for heading in config.hosts:
        change(("hosts", heading), (heading,))
    return _mapped(config, change)


@lru_cache(maxsize=16384)
def hosts_of_heading(heading: str) -> Words:
    return written_out((heading,), most=MAX_LISTED)


class _Tables:
    """The `[hosts]` tables of the last config, by the hosts that they name. A site may have one for each host."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._tables = list(config.hosts.items())
        self._named: dict[str, list[int]] = {}
        self._general: list[int] = []
        for number, heading in enumerate(config.hosts):
            words = hosts_of_heading(heading)
            if any(word in config.groups.hosts or not set(word).isdisjoint("*?[~") for word in words):
                self._general.append(number)
                continue
            for word in words:
                self._named.setdefault(word, []).append(number)

    def of(self, host: str) -> Iterator[HostTraits]:
        tables, groups = self._tables, self.config.groups.hosts
        general = (number for number in self._general if covers(hosts_of_heading(tables[number][0]), groups, host))
        return (tables[number][1] for number in sorted([*self._named.get(host, ()), *general]))


_last = [_Tables(Config())]


def described(worker: Worker, config: Config) -> Worker:
    """With what the config says of it. A later table overrides an earlier one, and its own settings override all."""
    if not config.hosts:
        return worker
    if (tables := _last[0]).config is not config:
        tables = _last[0] = _Tables(config)
    facts = worker.facts
    for traits in reversed(list(tables.of(worker.name))):
        facts = replace(
            facts,
            tags=tuple(dict.fromkeys((*facts.tags, *traits.tags))),
            attributes=traits.attributes | facts.attributes,
            resources=traits.resources | facts.resources,
        )
    return worker if facts is worker.facts else replace(worker, facts=facts)


def host_capacities(worker: Worker, config: Config) -> dict[str, float]:
    """The amounts, besides CPUs, memory and GPUs, that a host can never give out more of."""
    configured = {
        name: resource.total
        for name, resource in config.resources.items()
        if resource.kind == "counted"
        and resource.scope == "host"
        and resource.total is not None
        and covers(resource.hosts, config.groups.hosts, worker.name)
    }
    return configured | described(worker, config).facts.resources | worker.derived
