"""TOML that a person wrote, read into typed records with errors that name the key and the mend.

The record types drive the reading: a field annotated with the unit `duration` or `size` also takes text such as "5m"
or "4G", and a lone name stands for a list of one. `to_document` goes the other way.
"""

import math
import re
import tomllib
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Struct, inspect

from hasched.model.errors import Invalid, nearest
from hasched.model.text import decode_file, to_bytes
from hasched.model.units import format_duration, format_size, parse_duration, parse_signal, parse_size

Document = dict[str, Any]
Key = tuple[str | int, ...]
T = TypeVar("T", bound=Struct)

MAX_NUMBER = 2**53
MAX_DEPTH = 16
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_UNITS: dict[str, Callable[[str], object]] = {"duration": parse_duration, "size": parse_size, "signal": parse_signal}
_EXAMPLES = {"duration": 'a duration such as "90m"', "size": 'a size such as "4G"', "signal": "a signal's name"}


def load_document(text: str | bytes, name: str) -> Document:
    clean = decode_file(text if isinstance(text, bytes) else to_bytes(text), name)
    try:
        return tomllib.loads(clean)
    except RecursionError:
        raise Invalid(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise Invalid(f"{name} is not valid TOML: {error}{_quote_line(clean, str(error))}") from None


def _quote_line(text: str, message: str) -> str:
    if not (found := re.search(r"at line (\d+)", message)):
        return ""
    line = text.split("\n")[int(found[1]) - 1].strip()
    if any(char.isspace() and not char.isascii() for char in line):
        return f": {line[:80]!r}; it has a special blank, as pasted text may, where TOML wants a plain one"
    unquoted = re.fullmatch(r"[\w.-]+\s*=\s*[^\"'\[{\s].*", line)
    return f": {line[:80]!r}" + ('; text goes in straight quotes, as in "5m"' if unquoted else "")


def spell(key: Key) -> str:
    """A key as it would be written in the file. Positions in a list count from 1."""
    words = (f"[{part + 1}]" if isinstance(part, int) else "." + _spell_word(part) for part in key)
    return "".join(words).removeprefix(".")


def _spell_word(word: str) -> str:
    return word if _BARE_KEY.fullmatch(word) else msgspec.json.encode(word).decode()


def refuse(key: Key, problem: str) -> Invalid:
    return Invalid(f"{spell(key)}: {problem}" if key else problem)


_type_info = cache(inspect.type_info)


def from_document(document: object, kind: type[T], key: Key = ()) -> T:
    return cast(T, _read(document, _type_info(kind), key))


def _read(value: object, kind: inspect.Type, key: Key) -> Any:
    if isinstance(kind, inspect.Metadata):
        return _read(_with_unit(value, (kind.extra or {}).get("unit", ""), key), kind.type, key)
    if isinstance(kind, inspect.UnionType):
        choices = [choice for choice in kind.types if not isinstance(choice, inspect.NoneType)]
        return _read(value, choices[0], key) if len(choices) == 1 else _read_scalar(value, key)
    if isinstance(kind, inspect.StructType):
        return _read_record(value, kind, key)
    if isinstance(kind, inspect.DictType):
        return {name: _read(item, kind.value_type, (*key, name)) for name, item in table(value, key).items()}
    if isinstance(kind, inspect.VarTupleType):
        return _read_list(value, kind, key)
    if isinstance(kind, inspect.LiteralType):
        return _read_word(value, [str(word) for word in kind.values], key)
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        return _read_number(value, kind, key)
    if isinstance(kind, inspect.BoolType):
        return _expect(value, bool, "true or false", key)
    if isinstance(kind, inspect.StrType):
        return _expect(value, str, "text in quotes", key)
    return _read_any(value, key)


def _expect(value: object, kind: type, wanted: str, key: Key) -> Any:
    if type(value) is not kind:
        raise refuse(key, f"expected {wanted}, not {_describe(value)}")
    return value


def _describe(value: object) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return str(value).lower() if isinstance(value, bool) else repr(value)[:80] if isinstance(value, str) else str(value)


def table(value: object, key: Key) -> Document:
    return cast(Document, _expect(value, dict, "a table", key))


def _with_unit(value: object, unit: str, key: Key) -> object:
    if unit not in _UNITS or type(value) in (int, float):
        return value
    text = _expect(value, str, _EXAMPLES[unit], key)
    try:
        return _UNITS[unit](text)
    except Invalid as error:
        raise refuse(key, str(error)) from None


def _read_record(value: object, kind: inspect.StructType, key: Key) -> Struct:
    given = table(value, key)
    fields = {field.encode_name: field for field in kind.fields}
    for name in given:
        if name not in fields:
            raise refuse((*key, name), f"unknown key; {_elsewhere(name, kind, key) or nearest(name.lower(), fields)}")
    for name, field in fields.items():
        if field.required and name not in given:
            raise refuse(key, f"needs the key {name!r}")
    values = {fields[name].name: _read(item, fields[name].type, (*key, name)) for name, item in given.items()}
    return kind.cls(**values)


def _elsewhere(name: str, kind: inspect.StructType, key: Key) -> str:
    """The hint for a key that was written above the heading of its table."""
    for field in kind.fields:
        if isinstance(field.type, inspect.StructType) and any(inner.name == name for inner in field.type.fields):
            return f"it belongs under [{spell((*key, field.encode_name))}]"
    return ""


def _read_list(value: object, kind: inspect.VarTupleType, key: Key) -> tuple[object, ...]:
    if isinstance(value, str) and isinstance(kind.item_type, inspect.StrType | inspect.LiteralType):
        if re.search(r"[,\s]", value):
            raise refuse(key, f'expected a list such as ["a", "b"], not {_describe(value)}')
        return (_read(value, kind.item_type, key),)
    wanted = f"a list of tables, each headed [[{spell(key)}]]" if isinstance(value, dict) else "a list"
    items = _expect(value, list, wanted, key)
    return tuple(_read(item, kind.item_type, (*key, position)) for position, item in enumerate(items))


def _read_word(value: object, words: list[str], key: Key) -> str:
    text = _expect(value, str, "one of " + ", ".join(words), key)
    for word in words:
        if word.lower() == text.strip().lower():
            return word
    raise refuse(key, f"unknown value {_describe(text)}; {nearest(text, words)}")


def _read_number(value: object, kind: inspect.IntType | inspect.FloatType, key: Key) -> float:
    whole = isinstance(kind, inspect.IntType)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise refuse(key, f"expected a {'whole ' if whole else ''}number, not {_describe(value)}")
    if not abs(value) <= MAX_NUMBER:
        raise refuse(key, "expected a finite number, no larger than 2^53")
    if whole and value != math.floor(value):
        raise refuse(key, f"expected a whole number, not {value}")
    if kind.ge is not None and value < kind.ge:
        raise refuse(key, f"must be at least {kind.ge}, not {value}")
    if kind.gt is not None and value <= kind.gt:
        raise refuse(key, f"must be above {kind.gt}, not {value}")
    if kind.le is not None and value > kind.le:
        raise refuse(key, f"must be at most {kind.le}, not {value}")
    return int(value) if whole else float(value)


def _read_scalar(value: object, key: Key) -> object:
    if isinstance(value, str | bool):
        return value
    if not isinstance(value, int | float):
        raise refuse(key, f"expected text, a number, true or false, not {_describe(value)}")
    return _read_number(value, inspect.FloatType(), key)


def _read_any(value: object, key: Key) -> object:
    """Free-form options, kept to what JSON can carry unchanged."""
    if len(key) > MAX_DEPTH:
        raise refuse(key, "nested too deeply")
    if isinstance(value, dict):
        return {name: _read_any(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_read_any(item, (*key, position)) for position, item in enumerate(value)]
    _read_scalar(value, key)
    return value


def to_document(record: Struct, *, defaults: bool = False) -> Document:
    """What `from_document` reads back as `record`. Values at their default are left out unless asked for."""
    return cast(Document, _write(record, _type_info(type(record)), defaults))


def _write(value: Any, kind: inspect.Type, defaults: bool) -> object:
    if isinstance(kind, inspect.Metadata):
        unit = (kind.extra or {}).get("unit")
        if unit in ("duration", "size"):
            return write_duration(value) if unit == "duration" else write_size(value)
        return _write(value, kind.type, defaults)
    if isinstance(kind, inspect.UnionType):
        return _write(value, kind.types[0], defaults)
    if isinstance(kind, inspect.StructType):
        return {
            field.encode_name: _write(item, field.type, defaults)
            for field in kind.fields
            if (item := getattr(value, field.name)) is not None and (defaults or item != _default(field))
        }
    if isinstance(kind, inspect.DictType):
        return {name: _write(item, kind.value_type, defaults) for name, item in value.items()}
    if isinstance(kind, inspect.VarTupleType):
        return [_write(item, kind.item_type, defaults) for item in value]
    return tidy(value) if isinstance(kind, inspect.FloatType) else value


def _default(field: inspect.Field) -> object:
    return field.default_factory() if callable(field.default_factory) else field.default


def tidy(number: float) -> float:
    """A whole number without its `.0`."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def write_duration(seconds: float) -> str | float:
    """As text where text reads back to the same number."""
    text = format_duration(seconds, exact=True)
    return text if parse_duration(text) == seconds else tidy(seconds)


def write_size(mebibytes: float) -> str | float:
    return format_size(mebibytes, exact=True) if mebibytes % 1 == 0 and mebibytes < 10**15 else tidy(mebibytes)
