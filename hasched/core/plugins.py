"""The table of plugins, and how it is filled from installed packages.

`discover` and `available` read package metadata, so the core never calls them: its driver hands it a `Plugins`.
Built-in plugins are in the table from the start, and no package can take their names.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from hasched.core import pickers, policies
from hasched.core.adaptive import Adaptive
from hasched.core.diskio import DiskIO
from hasched.core.fleet import BUILT_IN_KINDS
from hasched.core.interfaces import Picker, PluginFailed, PolicyKey, ResourceKind
from hasched.model.config import Config
from hasched.model.errors import Invalid, nearest
from hasched.model.submitrules import SubmitRule

_BASES: dict[str, type] = {
    "pickers": Picker,
    "policies": PolicyKey,
    "resources": ResourceKind,
    "submit_rules": SubmitRule,
}
_NOUNS = {"pickers": "picker", "policies": "policy key", "resources": "resource kind", "submit_rules": "submit rule"}
_BUILT_IN: dict[str, dict[str, type]] = {
    "pickers": {
        "fcfs": pickers.Fcfs,
        "priority": pickers.Priority,
        "fairshare": pickers.Fairshare,
        "adaptive": Adaptive,
    },
    "policies": {
        "balance": policies.Balance,
        "binpack": policies.Binpack,
        "spread": policies.Spread,
        "numa": policies.Numa,
        "topology-aware": policies.TopologyAware,
        "mutex": policies.Mutex,
        "fragmentation": policies.Fragmentation,
        "random": policies.Random,
    },
    "resources": {"diskio": DiskIO},
    "submit_rules": {},
}


def is_built_in(kind: str, name: str) -> bool:
    return name in _BUILT_IN[kind]


def _is_blank(key: type[PolicyKey]) -> bool:
    return key.hosts is PolicyKey.hosts and key.cards is PolicyKey.cards and not key.exclusive


class Plugins:
    """The pickers, policy keys and resource kinds that a core may use, by name."""

    def __init__(self, **extra: Mapping[str, type | EntryPoint]) -> None:
        """Takes `pickers`, `policies` and `resources`. An entry point is imported when it is first used."""
        self._table = {kind: {**extra.get(kind, {}), **built_in} for kind, built_in in _BUILT_IN.items()}

    def names(self) -> dict[str, list[str]]:
        return {kind: sorted(table) for kind, table in self._table.items()}

    def require(self, kind: str, name: str) -> None:
        if name not in self._table[kind]:
            choices = [*self._table[kind], *(BUILT_IN_KINDS if kind == "resources" else ())]
            raise Invalid(f"unknown {_NOUNS[kind]} {name!r}; {nearest(name, choices)}")

    def load(self, kind: str, name: str) -> Callable[..., Any]:
        """The plugin's class. Raises `Invalid` where it is unknown or incomplete, or cannot be imported."""
        self.require(kind, name)
        entry, base = self._table[kind][name], _BASES[kind]
        try:
            found = entry.load() if isinstance(entry, EntryPoint) else entry
        except Exception as error:
            raise PluginFailed(_NOUNS[kind], name, error) from error
        if not (isinstance(found, type) and issubclass(found, base)):
            raise Invalid(f"the {_NOUNS[kind]} {name!r} is not a subclass of {base.__module__}.{base.__name__}")
        if inspect.isabstract(found):
            missing = ", ".join(sorted(found.__abstractmethods__))  # type: ignore[attr-defined]
            raise Invalid(f"the {_NOUNS[kind]} {name!r} is incomplete: it lacks {missing}")
        if issubclass(found, PolicyKey) and _is_blank(found):
            raise Invalid(f"the policy key {name!r} is incomplete: it has neither hosts nor GPUs")
        return found

    def create(self, kind: str, name: str, *arguments: object) -> Any:
        factory = self.load(kind, name)
        try:
            return factory(*arguments)
        except Invalid:
            raise
        except Exception as error:
            raise PluginFailed(_NOUNS[kind], name, error) from error


@cache
def discover() -> Plugins:
    """The built-in plugins and those of the packages that were installed at the first call."""
    found = entry_points()
    return Plugins(**{kind: {each.name: each for each in found.select(group=f"hasched.{kind}")} for kind in _BASES})


def available() -> dict[str, list[str]]:
    """The installed names by kind: `pickers`, `policies`, `resources` and `submit_rules`. It imports no plugin."""
    return discover().names()


def required(config: Config) -> dict[str, list[str]]:
    """The names that a config needs, by kind."""
    owners = [config.scheduler, *config.queues.values()]
    chains = [chain for owner in owners for chain in (owner.host_policy, owner.gpu_policy)]  # type: ignore[attr-defined]
    return {
        "pickers": [config.scheduler.picker],
        "policies": sorted({word for chain in chains for word in policies.words(chain)}),
        "resources": sorted({each.kind for each in config.resources.values()} - set(BUILT_IN_KINDS)),
    } | ({"submit_rules": list(config.submit_rules)} if config.submit_rules else {})
