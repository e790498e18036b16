"""The tables of Slurm's accounting commands: fields chosen like `State%20`, under a rule of dashes or apart by bars."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from hasched.compat.columns import Column, Field, fit, print_lines
from hasched.compat.line import UsageError
from hasched.model.errors import nearest
from hasched.model.text import kept_apart, printable
from hasched.options.table import Option, Settings, fixed

Row = TypeVar("Row")
Fields = dict[str, tuple[int, Callable[[Row], object]]]
"""By title. Each has its usual width, which is negative where it is set to the left."""

_FREE_TEXT = {"JobName", "Account", "User", "Partition", "QOS", "WorkDir", "Comment", "Constraints", "SubmitLine"}

OPTIONS = [
    Option("-n --noheader", "no header", fixed(header=False)),
    Option("-p --parsable", "a bar after each value", fixed(closed=True)),
    Option("-P --parsable2", "a bar between values", fixed(closed=False)),
]


def columns(words: Iterable[str], fields: Fields[Row]) -> list[Column[Row]]:
    """A name may be cut short, as in `start,end,ncpu`."""
    found = []
    for word in words:
        name, percent, width = word.partition("%")
        if percent and not re.fullmatch(r"-?[0-9]{1,4}", width):
            raise UsageError(f"{word!r} is not FIELD or FIELD%WIDTH")
        fitting = [title for title in fields if name and _plain(title).startswith(_plain(name))]
        fitting.sort(key=lambda title: _plain(title) != _plain(name))
        if not fitting and name.lower() != "all":
            raise UsageError(f"{name!r} is not a field; {nearest(name, fields)}")
        for title in fields if name.lower() == "all" else fitting[:1]:
            signed = int(width or 0) or fields[title][0]
            found.append(Column(Field("", title, fields[title][1]), abs(signed), signed > 0))
    return found


def _plain(title: str) -> str:
    return title.replace(" ", "").lower()


def print_report(chosen: Sequence[Column[Row]], rows: Iterable[Row], settings: Settings) -> None:
    cells = [[printable(str(column.field.value(row))) for column in chosen] for row in rows]
    titles = [[column.field.title for column in chosen]] if settings.get("header", True) else []
    if "closed" in settings:
        bar = settings.get("delimiter", "|")
        barred = [bar * (column.field.title in _FREE_TEXT) for column in chosen]
        cells = [list(map(kept_apart, row, barred)) for row in cells]
        print_lines(bar.join(row) + bar * settings["closed"] for row in titles + cells)
    else:
        headings = [[title[: column.width] for title, column in zip(row, chosen, strict=True)] for row in titles]
        rules = [["-" * column.width for column in chosen] for _ in titles]
        print_lines("".join(map(_cell, chosen, row)) for row in headings + rules + cells)


def _cell(column: Column[Row], text: str) -> str:
    return fit(text if len(text) <= column.width else f"{text[: column.width - 1]}+", column.width, column.right) + " "
