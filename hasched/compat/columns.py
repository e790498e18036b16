"""Slurm's ways to ask for columns, `%.8j` and `Name:.8`, and its ways to write times and sizes."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from hasched.compat.line import UsageError
from hasched.model.errors import nearest
from hasched.model.text import kept_apart, printable

Row = TypeVar("Row")

_LONG_WIDTH = 20
_SEPARATORS = "|,;"
"""Where a format has one of these between its fields, a program is going to split the line at it."""
_FREE_TEXT = {"NAME", "ACCOUNT", "COMMENT", "WORK_DIR", "COMMAND"}


class Field(NamedTuple, Generic[Row]):
    letter: str
    """After `%`; empty where it has only a name."""
    title: str
    value: Callable[[Row], object]


class Column(NamedTuple, Generic[Row]):
    field: Field[Row]
    width: int = 0
    """Zero is as wide as each value."""
    right: bool = False
    after: str = ""

    def cell(self, value: object) -> str:
        return fit(printable(str(value)), self.width, self.right) + self.after


def fit(text: str, width: int, right: bool = False) -> str:
    text = text[: width or None]
    return text.rjust(width) if right else text.ljust(width)


def by_letters(text: str, fields: Mapping[str, Field[Row]]) -> list[Column[Row]]:
    """From a format like `%.18i %j`."""
    letters = {field.letter: field for field in fields.values() if field.letter}
    if text == "%all":
        text = "|".join(f"%{letter}" for letter in letters)
    before, *parts = re.split(r"%(\.?)-?([0-9]{0,4})([A-Za-z%])", text)
    columns: list[Column[Row]] = [Column(Field("", "", lambda _: ""), after=before)] if before else []
    for dot, width, letter, after in zip(*[iter(parts)] * 4, strict=True):
        if letter != "%" and letter not in letters:
            raise UsageError(
                f"%{letter} is not a field; choose from {' '.join(f'%{each}' for each in sorted(letters))}"
            )
        columns.append(Column(letters.get(letter, Field("", "%", lambda _: "%")), int(width or 0), bool(dot), after))
    return columns


def by_names(text: str, fields: Mapping[str, Field[Row]]) -> list[Column[Row]]:
    """From a format like `JobID,Name:.30|`. With no width given, a value is never cut or run into the next."""
    columns: list[Column[Row]] = []
    for word in filter(None, text.split(",")):
        name, colon, rest = word.partition(":")
        _, dot, width, after = re.split(r"^(\.?)([0-9]{0,4})", rest, maxsplit=1)
        field = named(name, fields)
        columns.append(Column(field, int(width or 0), bool(dot), after) if colon else _Roomy(field))
    return columns


class _Roomy(Column[Row]):
    def cell(self, value: object) -> str:
        return f"{printable(str(value))} ".ljust(_LONG_WIDTH)


def named(name: str, fields: Mapping[str, Field[Row]]) -> Field[Row]:
    for known, field in fields.items():
        if known.lower() == name.strip().lower():
            return field
    raise UsageError(f"{name!r} is not a field; {nearest(name, fields)}")


def chosen(settings: Mapping[str, Any], fields: Mapping[str, Field[Row]], default: str) -> list[Column[Row]]:
    if "by_names" in settings:
        return by_names(settings["by_names"], fields)
    return by_letters(settings.get("by_letters") or default, fields)


def print_columns(columns: Sequence[Column[Row]], rows: Iterable[Row], header: bool) -> None:
    lines = ["".join(column.cell(column.field.title) for column in columns)] if header else []
    between = {char for column in columns for char in column.after}
    bars = "".join(between & set(_SEPARATORS))
    barred = [(column, bars if column.field.title in _FREE_TEXT else "") for column in columns]
    lines += ("".join(each.cell(kept_apart(str(each.field.value(row)), bar)) for each, bar in barred) for row in rows)
    print_lines(lines)


def print_lines(lines: Iterable[str]) -> None:
    """All or none, since working out a line may need a request that fails."""
    sys.stdout.write("".join([f"{line}\n" for line in lines]))


def span(seconds: float | None, *, short: bool = False, endless: str = "UNLIMITED") -> str:
    """`1-02:03:04` or `02:03:04`; with `short`, without leading zeroes, down to `3:04`."""
    if seconds is None:
        return endless
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days or not short:
        return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def moment(seconds: float | None, unknown: str = "Unknown") -> str:
    return unknown if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(seconds))


def size(mebibytes: int) -> str:
    if mebibytes and mebibytes % 1024 == 0:
        return f"{mebibytes // 1024}G"
    return f"{mebibytes}M" if mebibytes else "0"
