"""Describes the stored records as `hasched.model.schema` reads them. Run as a module, it writes this level's file."""

import json
import sys
from pathlib import Path

import msgspec
from msgspec import inspect

from hasched.model import schema
from hasched.model.commands import Call, Entry, Result
from hasched.model.levels import LEVEL
from hasched.state.rows import TABLES, Header, Span
from hasched_storage import snapshot_schema

FOLDER = Path(schema.__file__).parent
BOUNDS = ("gt", "ge", "lt", "le", "min_length", "max_length", "pattern")
SCALARS = {
    inspect.NoneType: "none",
    inspect.BoolType: "bool",
    inspect.IntType: "int",
    inspect.FloatType: "float",
    inspect.StrType: "str",
    inspect.AnyType: "any",
    inspect.RawType: "any",
    inspect.CustomType: "any",
}


def described():
    """Every line of the schema that today's classes and tables have, by `at`."""
    lines = {}
    for root in (Entry, Call, Result, Header, Span):
        _describe(inspect.type_info(root), lines)
    for name, pair in TABLES.items():
        lines[f"rows of {name}"] = {"type": {"map": [_describe(inspect.type_info(each), lines) for each in pair]}}
    for name, table in snapshot_schema.metadata.tables.items():
        lines[f"table {name}"] = {"columns": [f"{column.name} {column.type}" for column in table.c]}
    return {at: {"at": at} | lines[at] for at in sorted(lines)}


def _describe(info, lines):
    bounds = {name: getattr(info, name) for name in BOUNDS if getattr(info, name, None) is not None}
    match info:
        case inspect.Metadata():
            return _describe(info.type, lines)
        case inspect.LiteralType():
            return {"enum": sorted(info.values)}
        case inspect.UnionType():
            return {"union": sorted((_describe(each, lines) for each in info.types), key=json.dumps)}
        case inspect.TupleType():
            return {"tuple": [_describe(each, lines) for each in info.item_types]}
        case inspect.DictType():
            return {"map": [_describe(info.key_type, lines), _describe(info.value_type, lines)]}
        case inspect.VarTupleType() | inspect.ListType():
            return {"list": _describe(info.item_type, lines)} | bounds
        case inspect.StructType():
            name = info.cls.__name__
            assert not info.array_like, f"{name} is stored by position, so it could never gain a field"
            lines[name] = {"tag": info.tag} if info.tag else {}
            for field in info.fields:
                lines[f"{name}.{field.encode_name}"] = {"type": _describe(field.type, lines)} | _default(field)
            return name
    return {"is": SCALARS[type(info)]} | bounds if bounds else SCALARS[type(info)]


def _default(field):
    if field.required:
        return {}
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return {"default": json.loads(msgspec.json.encode(value))}


def breaches(old, new):
    """The changes between two schemas after which something stored would read differently, or not at all."""
    for at, line in old.items():
        if at not in new:
            yield f"{at} is gone"
        elif any(line.get(key, ...) != new[at].get(key, ...) for key in ("default", "tag")):
            yield f"the default or tag of {at} has changed; change the rule that fills it in instead"
        elif not _admits(new[at].get("type"), line.get("type")):
            yield f"{at} no longer takes all that it took"
    for at, line in new.items():
        record, dot, _ = at.partition(".")
        if dot and at not in old and record in old and "default" not in line:
            yield f"{at} is new, so it needs a default"


def _admits(new, old):
    if new == old:
        return True
    new, old = ({"is": each} if isinstance(each, str) else each for each in (new, old))
    if "union" in new or "union" in old:
        return all(any(_admits(a, b) for a in new.get("union", [new])) for b in old.get("union", [old]))
    if "enum" in new and "enum" in old:
        return set(old["enum"]) <= set(new["enum"])
    for kind in ("tuple", "map"):
        if kind in new and kind in old:
            return len(new[kind]) == len(old[kind]) and all(map(_admits, new[kind], old[kind]))
    same_kind = (
        _admits(new["list"], old["list"]) if "list" in new and "list" in old else new.get("is") == old.get("is", 0)
    )
    wider = {"pattern": str.__eq__} | dict.fromkeys(("lt", "le", "max_length"), lambda a, b: a >= b)
    return same_kind and all(
        name in old and wider.get(name, lambda a, b: a <= b)(new[name], old[name]) for name in BOUNDS if name in new
    )


def write(level):
    path, below, now = FOLDER / f"{level}.jsonl", schema.lines_at(level - 1), described()
    text = "".join(json.dumps(line) + "\n" for at, line in now.items() if below.get(at) != line)
    if problems := list(breaches(below, now)):
        sys.exit("\n".join(problems))
    if path.exists() and path.read_text() != text:
        sys.exit(f"level {level} has its schema already: raise LEVEL, or delete {path} if no release has that level")
    path.write_text(text)


if __name__ == "__main__":
    write(LEVEL)
