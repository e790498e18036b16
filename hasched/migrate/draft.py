"""The config while it is being put together, and its text."""

import re
from typing import Any

import tomli_w

from hasched.core.fleet import FROM_ROOM, GAUGES, STATIC
from hasched.migrate.notes import Fate, Ledger, Setting
from hasched.model.configcheck import BUILT_IN_CAPS, LIMIT_KEYS
from hasched.model.text import printable
from hasched.model.tomlfile import spell

Table = dict[str, Any]

BUILT_IN = frozenset({*STATIC, *FROM_ROOM, *GAUGES})
"""Names that a request gives a meaning of its own."""
_SECTIONS = "cluster scheduler queues groups hosts resources projects users qos limits budgets pools mail"


class Draft:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._tables: dict[tuple[str, ...], Table] = {}
        self._origins: dict[tuple[str, ...], Setting] = {}
        self.resources: dict[str, str] = {}
        """Our name for each of Slurm's `gres/NAME` and `license/NAME`, in lower case."""

    def table(self, *key: str, origin: Setting | None = None) -> Table:
        if origin:
            self._origins.setdefault(key, origin)
        return self._tables.setdefault(key, {})

    def new_table(self, section: str, name: str, origin: Setting) -> Table:
        """Under that name, or with a number where it is taken."""
        wanted, count = name[:240], 1
        while (section, name := wanted + f"-{count}" * (count > 1)) in self._tables:
            count += 1
        return self.table(section, name, origin=origin)

    def section(self, section: str) -> dict[str, Table]:
        return {key[1]: table for key, table in self._tables.items() if key[0] == section}

    def resource(self, kind: str, name: str, setting: Setting) -> str:
        key = f"{kind}/{name.lower()}"
        if key not in self.resources:
            ours = re.sub(r"^(?=[0-9]|$)|\W", "_", name[:48], flags=re.ASCII)
            while ours in (*BUILT_IN, *BUILT_IN_CAPS, *LIMIT_KEYS, "caps", *self.resources.values()):
                ours += "_"
            self.resources[key] = ours
        if (ours := self.resources[key]) != name:
            self._ledger.note(Fate.CHANGED, f"{name} cannot be its name here; jobs must ask for {ours}", setting)
        return ours

    def text(self, source: str) -> str:
        lines = [f"# Imported from {printable(source)}. In a list, ~* is nobody, and ?* is any project at all."]
        for key in sorted(self._tables, key=lambda key: _SECTIONS.split().index(key[0])):
            if self._tables[key] or key in self._origins:
                comment = f"  # {printable(self._origins[key].place)}" if key in self._origins else ""
                lines += ["", f"[{spell(key)}]{comment}", *map(_pair, self._tables[key].items())]
        return "\n".join([*lines, ""])


def _pair(item: tuple[str, object]) -> str:
    """On one line where it fits, since people will edit the file."""
    key, value = item
    if isinstance(value, dict):
        return f"{spell((key,))} = {{ {', '.join(map(_pair, value.items()))} }}"
    spread = tomli_w.dumps({key: value}).strip()
    joined = spread.replace("[\n    ", "[").replace(",\n    ", ", ").replace(",\n]", "]")
    return joined if len(joined) <= 120 else spread
