"""LSF's tables: a command's usual columns, and those that `-o` asks for."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from hasched.compat.columns import fit
from hasched.compat.line import UsageError
from hasched.model.errors import nearest
from hasched.model.text import kept_apart, printable
from hasched.options.table import Option, Settings, field, fixed

Row = TypeVar("Row")

WIDE = Option("-w", "cuts nothing off", fixed(wide=True))
LAYOUT = [
    WIDE,
    Option("-o FORMAT", "columns, like `name stat:6 delimiter=','`", field("format")),
    Option("-json", "with `-o`, prints JSON", fixed(as_json=True)),
    Option("-noheader", "no header", fixed(header=False)),
]


class Table(Generic[Row]):
    """`usual` has the width of each usual column: negative where it is set to the right, and 0 for any."""

    def __init__(
        self,
        command: str,
        fields: Mapping[str, Callable[[Row], object]],
        usual: Mapping[str, int],
        aliases: Mapping[str, str] | None = None,
        free_text: Sequence[str] = (),
    ) -> None:
        self._command, self._fields, self._usual = command, fields, usual
        self._aliases, self._free_text = aliases or {}, free_text

    def lines(self, rows: Sequence[Row], settings: Settings) -> list[str]:
        if "format" in settings:
            return self._formatted(rows, settings)
        if settings.get("as_json"):
            raise UsageError("-json needs -o, with the fields to print")
        wide = settings.get("wide", False)
        cells = [[name.upper() for name in self._usual]] if settings.get("header", True) else []
        blank = {"exec_host": "-" * wide}
        cells += ([self._text(name, row) or blank.get(name, "-") for name in self._usual] for row in rows)
        return [
            " ".join(self._cell(name, text, wide) for name, text in zip(self._usual, each, strict=True)).rstrip()
            for each in cells
        ]

    def _text(self, name: str, row: Row) -> str:
        return printable(str(self._fields[name](row)))

    def _cell(self, name: str, text: str, wide: bool) -> str:
        """A number or an id is never cut."""
        if (width := self._usual[name]) < 0:
            return text.rjust(-width)
        if wide or name == "jobid" or text.isdigit() or not 0 < width < len(text):
            return text.ljust(width)
        return f"*{text[1 - width :]}" if name == "job_name" else text[:width]

    def _formatted(self, rows: Sequence[Row], settings: Settings) -> list[str]:
        text, _, delimiter = settings["format"].partition("delimiter=")
        columns = []
        for word in text.lower().split():
            found = re.fullmatch(r"([\w/]+)(?::(-?)([0-9]{0,4}))?", word)
            if not found or (name := self._aliases.get(found[1], found[1])) not in self._fields:
                raise UsageError(f"{word!r} is not a field; {nearest(word, self._fields)}")
            columns.append((name, int(found[3] or 0), bool(found[2])))
        if settings.get("as_json"):
            records = [{name.upper(): str(self._fields[name](row)) for name, _, _ in columns} for row in rows]
            counted = self._command.removeprefix("b").upper()
            return [json.dumps({"COMMAND": self._command, counted: len(records), "RECORDS": records}, indent=2)]
        cells = [[name.upper() for name, _, _ in columns]] if settings.get("header", True) else []
        between = delimiter.strip().strip("'\"") or " "
        barred = [(name, between.strip() * (name in self._free_text)) for name, _, _ in columns]
        cells += ([kept_apart(self._text(name, row), bar) or "-" for name, bar in barred] for row in rows)
        return [
            between.join(fit(value, width, right) for value, (_, width, right) in zip(each, columns, strict=True))
            for each in cells
        ]
