"""A TOML document read into typed records, and written from them.

The record types drive the reading: a field annotated with the unit `duration` or `size` also takes text such as "5m"
or "4G", a lone name stands for a list of one, and a number or a truth value may be in quotes, as flags and templates
give them. `to_document` goes the other way.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Struct, inspect

from hasched.model.errors import Invalid, nearest
from hasched.model.tomlfile import Document, Key, array, check_keys, describe, expect, refuse, spell, string, table
from hasched.model.units import format_duration, format_size, parse_duration, parse_signal, parse_size

T = TypeVar("T", bound=Struct)

MAX_NUMBER = 2**53
MAX_DEPTH = 16
_UNITS: dict[str, Callable[[str], object]] = {"duration": parse_duration, "size": parse_size, "signal": parse_signal}
_EXAMPLES = {"duration": 'a duration such as "90m"', "size": 'a size such as "4G"', "signal": "a signal's name"}
_FORMS: dict[type[inspect.Type], tuple[tuple[type, ...], str]] = {
    inspect.StrType: ((str,), "text in quotes"),
    inspect.LiteralType: ((str,), "text in quotes"),
    inspect.BoolType: ((bool,), "true or false"),
    inspect.IntType: ((int, float), "a whole number"),
    inspect.FloatType: ((int, float), "a number"),
    inspect.VarTupleType: ((list,), "a list"),
    inspect.DictType: ((dict,), "a table"),
    inspect.StructType: ((dict,), "a table"),
}
"""What TOML gives for each type that may be one of several choices, and what people call that."""

_type_info = cache(inspect.type_info)


def from_document(document: object, kind: type[T], key: Key = ()) -> T:
    return cast(T, read_value(document, _type_info(kind), key))


def read_value(value: object, kind: inspect.Type, key: Key) -> Any:
    if isinstance(kind, inspect.Metadata):
        return read_value(_with_unit(value, (kind.extra or {}).get("unit", ""), key), kind.type, key)
    if isinstance(kind, inspect.UnionType):
        return read_value(value, _choose(value, kind, key), key)
    if isinstance(kind, inspect.StructType):
        return _read_record(value, kind, key)
    if isinstance(kind, inspect.DictType):
        return {name: read_value(item, kind.value_type, (*key, name)) for name, item in table(value, key).items()}
    if isinstance(kind, inspect.VarTupleType | inspect.TupleType):
        return _read_list(value, kind, key)
    if isinstance(kind, inspect.LiteralType):
        return _read_word(value, [str(word) for word in kind.values], key)
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        return _read_number(unquoted(value, float), kind, key)
    if isinstance(kind, inspect.BoolType):
        return expect(unquoted(value, bool), bool, "true or false", key)
    if isinstance(kind, inspect.StrType):
        return string(value, key)
    return _read_any(value, key)


def _choose(value: object, kind: inspect.UnionType, key: Key) -> inspect.Type:
    choices = [choice for choice in kind.types if not isinstance(choice, inspect.NoneType)]
    if len(choices) == 1:
        return choices[0]
    forms = [_FORMS[type(choice.type if isinstance(choice, inspect.Metadata) else choice)] for choice in choices]
    for reading in (value, unquoted(value, float)):
        for choice, (types, _) in zip(choices, forms, strict=True):
            if type(reading) in types:
                return choice
    raise refuse(key, f"expected {' or '.join(words for _, words in forms)}, not {describe(value)}")


def unquoted(value: object, kind: type) -> object:
    """The number or truth value that the value stands for, else the value."""
    if isinstance(value, str) or kind is bool:
        with suppress(msgspec.ValidationError):
            return tidy(msgspec.convert(value, kind, strict=False))
    return value


def _with_unit(value: object, unit: str, key: Key) -> object:
    if unit not in _UNITS or type(value) in (int, float):
        return value
    text = expect(value, str, _EXAMPLES[unit], key)
    try:
        return _UNITS[unit](text)
    except Invalid as error:
        raise refuse(key, str(error)) from None


def _read_record(value: object, kind: inspect.StructType, key: Key) -> Struct:
    given = table(value, key)
    fields = {field.encode_name: field for field in kind.fields}
    for name in given:
        if name not in fields and (hint := _elsewhere(name, kind, key)):
            raise refuse((*key, name), f"unknown key; {hint}")
    check_keys(given, fields, key)
    for name, field in fields.items():
        if field.required and name not in given:
            raise refuse(key, f"needs the key {name!r}")
    values = {fields[name].name: read_value(item, fields[name].type, (*key, name)) for name, item in given.items()}
    return kind.cls(**values)


def _elsewhere(name: str, kind: inspect.StructType, key: Key) -> str:
    """The hint for a key that was written above the heading of its table."""
    for field in kind.fields:
        if isinstance(field.type, inspect.StructType) and any(inner.name == name for inner in field.type.fields):
            return f"it belongs under [{spell((*key, field.encode_name))}]"
    return ""


def _read_list(value: object, kind: inspect.VarTupleType | inspect.TupleType, key: Key) -> tuple[object, ...]:
    if isinstance(kind, inspect.TupleType):
        items, kinds = array(value, key), kind.item_types
        if len(items) != len(kinds):
            raise refuse(key, f"expected a list of {len(kinds)}, not of {len(items)}")
    elif isinstance(value, str) and (str(key[-1]).endswith("hosts") or key[:2] == ("groups", "hosts")):
        # A list of hosts has commas of its own.
        items, kinds = [value], (kind.item_type,)
    else:
        items = array(value, key, of_words=isinstance(kind.item_type, inspect.StrType | inspect.LiteralType))
        kinds = (kind.item_type,) * len(items)
        if len(items) < (kind.min_length or 0):
            raise refuse(key, f"must list at least {kind.min_length}")
    return tuple(read_value(item, kinds[position], (*key, position)) for position, item in enumerate(items))


def _read_word(value: object, words: list[str], key: Key) -> str:
    text = expect(value, str, "one of " + ", ".join(words), key)
    for word in words:
        if word.lower() == text.strip().lower():
            return word
    raise refuse(key, f"unknown value {describe(text)}; {nearest(text, words)}")


def _read_number(value: object, kind: inspect.IntType | inspect.FloatType, key: Key) -> float:
    whole = isinstance(kind, inspect.IntType)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise refuse(key, f"expected a {'whole ' if whole else ''}number, not {describe(value)}")
    if not abs(value) <= MAX_NUMBER:
        raise refuse(key, "expected a finite number, no larger than 2^53")
    if whole and value != math.floor(value):
        raise refuse(key, f"expected a whole number, not {value}")
    if kind.ge is not None and value < kind.ge:
        raise refuse(key, f"must be at least {kind.ge}, not {value}")
    if kind.gt is not None and value <= kind.gt:
        raise refuse(key, f"must be above {kind.gt}, not {value}")
    if kind.lt is not None and value >= kind.lt:
        raise refuse(key, f"must be below {kind.lt}, not {value}")
    if kind.le is not None and value > kind.le:
        raise refuse(key, f"must be at most {kind.le}, not {value}")
    return int(value) if whole else float(value)


def _read_any(value: object, key: Key) -> object:
    """Free-form options, kept to what JSON can carry unchanged."""
    if len(key) > MAX_DEPTH:
        raise refuse(key, "nested too deeply")
    if isinstance(value, dict):
        return {name: _read_any(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_read_any(item, (*key, position)) for position, item in enumerate(value)]
    if not isinstance(value, str | int | float):
        raise refuse(key, f"expected text, a number, true or false, not {describe(value)}")
    if type(value) in (int, float):
        _read_number(value, inspect.FloatType(), key)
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
