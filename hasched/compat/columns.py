"""Slurm's ways to ask for columns, `%.8j` and `Name:.8`, and its ways to write times and sizes."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from hasched.compat.line import UsageError
from hasched.model.errors import nearest
from hasched.model.text import kept_apart, printable
from hasched.options.table import Option, count, field

Row = TypeVar("Row")

_LONG_WIDTH = 20
_SEPARATORS = "|,;"
"""Where a format has one of these between its fields, a program is going to split the line at it."""
_FREE_TEXT = {"NAME", "ACCOUNT", "COMMENT", "WORK_DIR", "COMMAND", "STDIN", "STDOUT", "STDERR"}
_NEAR_DAYS = {-1: "Ystday %H:%M", 0: "%H:%M:%S", 1: "Tomorr %H:%M"} | dict.fromkeys(range(2, 7), "%a %H:%M")

ITERATE = Option("-i --iterate SECONDS", "again and again", field("iterate", count))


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
    letters = {each.letter: each for each in fields.values() if each.letter}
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
    if text.lower() == "all":
        return by_letters("%all", fields)
    columns: list[Column[Row]] = []
    for word in filter(None, text.split(",")):
        name, colon, rest = word.partition(":")
        _, dot, width, after = re.split(r"^(\.?)([0-9]{0,4})", rest, maxsplit=1)
        found = named(name, fields)
        columns.append(Column(found, int(width or 0), bool(dot), after) if colon else _Roomy(found))
    return columns


class _Roomy(Column[Row]):
    def cell(self, value: object) -> str:
        return f"{printable(str(value))} ".ljust(_LONG_WIDTH)


def named(name: str, fields: Mapping[str, Field[Row]]) -> Field[Row]:
    for known, found in fields.items():
        if known.lower() == name.strip().lower():
            return found
    raise UsageError(f"{name!r} is not a field; {nearest(name, fields)}")


def chosen(settings: Mapping[str, Any], fields: Mapping[str, Field[Row]], default: str) -> list[Column[Row]]:
    if "by_names" in settings:
        return by_names(settings["by_names"], fields)
    return by_letters(settings.get("by_letters") or default, fields)


def print_columns(columns: Sequence[Column[Row]], rows: Iterable[Row], header: bool, above: Sequence[str] = ()) -> None:
    """`above` goes with the header."""
    lines = [*above, "".join(column.cell(column.field.title) for column in columns)] if header else []
    between = {char for column in columns for char in column.after}
    bars = "".join(between & set(_SEPARATORS))
    barred = [(column, bars if column.field.title in _FREE_TEXT else "") for column in columns]
    lines += ("".join(each.cell(kept_apart(str(each.field.value(row)), bar)) for each, bar in barred) for row in rows)
    print_lines(lines)


def with_sort_attached(argv: Sequence[str]) -> list[str]:
    """An order like `-t` would be taken for the next option."""
    at = next((at for at, word in enumerate(argv[:-1]) if word in ("-S", "--sort")), None)
    return [*argv] if at is None else [*argv[:at], f"--sort={argv[at + 1]}", *argv[at + 2 :]]


def in_order(
    rows: Iterable[Row], order: str, fields: Mapping[str, Field[Row]], keys: Mapping[str, Callable[[Row], Any]]
) -> list[Row]:
    """By an order like `P,-i`. `keys` is for the letters whose text does not sort as their value does."""
    ordered = list(rows)
    for sign, letter in reversed(re.findall(r"([+-]?)([A-Za-z])", order.replace("cluster", ""))):
        value = keys.get(letter) or by_letters(f"%{letter}", fields)[0].field.value
        ordered.sort(key=partial(_numbers_first, value), reverse=sign == "-")
    return ordered


def _numbers_first(value: Callable[[Row], Any], row: Row) -> tuple[bool, Any]:
    return isinstance(found := value(row), str), found


def repeatedly(show: Callable[[], int], settings: Mapping[str, Any]) -> int:
    """Once, or with `ITERATE` until it fails or is interrupted."""
    while not (code := show()) and "iterate" in settings:
        print(flush=True)
        time.sleep(settings["iterate"])
    return code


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
    if seconds is None:
        return unknown
    form, when = os.environ.get("SLURM_TIME_FORMAT", ""), time.localtime(seconds)
    if form == "relative":
        today = time.localtime()
        days = round(
            (time.mktime((*when[:3], 0, 0, 0, 0, 0, -1)) - time.mktime((*today[:3], 0, 0, 0, 0, 0, -1))) / 86400
        )
        form = _NEAR_DAYS.get(days, "%-d %b %H:%M" if abs(days) < 365 else "%-d %b %Y")
    return time.strftime(form if "%" in form else "%Y-%m-%dT%H:%M:%S", when)


def size(mebibytes: float, unit: str = "") -> str:
    """In `unit`, one of `KMGTP`. Without one, in `G` where that is whole; with `-`, in `M`."""
    if not mebibytes:
        return "0"
    unit = unit.replace("-", "M") or ("M" if mebibytes % 1024 else "G")
    number = mebibytes / 1024.0 ** ("KMGTP".index(unit) - 1)
    return f"{number:.0f}{unit}" if number.is_integer() or unit == "K" else f"{number:.2f}{unit}"
