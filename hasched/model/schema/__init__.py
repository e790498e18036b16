"""The checked-in schema of the log and the snapshot, and the types that it describes.

`N.jsonl` lists what level N adds to the levels below it. A line is about a record, with its tag, or about one field:

    {"at": "Submit", "tag": "submit"}
    {"at": "JobSpec.name", "type": {"is": "str", "max_length": 256}, "default": ""}

A later line for the same field replaces the earlier one, as when it gains an enum value or a wider bound. `types_at`
builds records from those lines alone, so they read JSON as a release of that level would, whatever today's classes
hold. `python -m tests.state.schema` writes the lines from the classes.
"""

import operator
from functools import cache, reduce
from importlib.resources import files
from typing import Annotated, Any, Literal

import msgspec

Line = dict[str, Any]
Reading = Literal["exact", "unbounded", "lenient"]
"""`unbounded` checks names but not values' bounds. `lenient` drops the fields that the level lacks."""

_SCALARS: dict[str, Any] = {"none": None, "bool": bool, "int": int, "float": float, "str": str, "any": Any}


@cache
def lines_at(level: int) -> dict[str, Line]:
    """The whole schema of a level, by `at`."""
    if level == 0:
        return {}
    added = msgspec.json.Decoder(Line).decode_lines((files(__name__) / f"{level}.jsonl").read_bytes())
    return lines_at(level - 1) | {line["at"]: line for line in added}


class Types:
    """The records of one level. A field that the JSON leaves out stays unset, and is left out again when encoded."""

    def __init__(self, lines: dict[str, Line], reading: Reading) -> None:
        self._lines = lines
        self._reading = reading
        self._records: dict[str, Any] = {}

    def record(self, name: str) -> Any:
        if name not in self._records:
            fields = [
                (
                    at.partition(".")[2],
                    self._type(line["type"]),
                    msgspec.UNSET if "default" in line else msgspec.NODEFAULT,
                )
                for at, line in self._lines.items()
                if at.startswith(f"{name}.")
            ]
            self._records[name] = msgspec.defstruct(
                name,
                fields,
                tag=self._lines[name].get("tag"),
                kw_only=True,
                gc=False,
                forbid_unknown_fields=self._reading != "lenient",
            )
        return self._records[name]

    def _type(self, described: Any) -> Any:
        if isinstance(described, str):
            described = {"is": described}
        match described:
            case {"enum": values}:
                return Literal[tuple(values)]
            case {"union": members}:
                return reduce(operator.or_, map(self._type, members))
            case {"tuple": items}:
                return tuple.__class_getitem__(tuple(map(self._type, items)))
            case {"map": pair}:
                return dict.__class_getitem__(tuple(map(self._type, pair)))
            case {"list": item, **bounds}:
                return self._bounded(list.__class_getitem__(self._type(item)), bounds)
            case {"is": "float"} if self._reading == "unbounded":
                return float | None  # JSON has null for infinity.
            case {"is": name, **bounds}:
                return self._bounded(_SCALARS[name], bounds) if name in _SCALARS else self.record(name)
        raise ValueError(f"the schema has a type that cannot be read: {described}")

    def _bounded(self, type_: Any, bounds: dict[Any, Any]) -> Any:
        return Annotated[type_, msgspec.Meta(**bounds)] if bounds and self._reading != "unbounded" else type_


@cache
def types_at(level: int, reading: Reading = "exact") -> Types:
    return Types(lines_at(level), reading)
