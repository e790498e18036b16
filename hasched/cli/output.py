"""What commands print: tables, JSON, CSV and warnings. Users' text stays text in all of them.

A table is plain aligned text, the same on a terminal and in a pipe: one line for each row, no borders, nothing cut
off, and `-` in an empty cell so that columns can be counted.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice

from hasched.model.text import printable, to_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    Row = TypeVar("Row", bound=Mapping[str, object])

_MEASURED_ROWS = 2000
"""Column widths come from this many rows, so that a long listing starts at once and takes no memory."""
_WIDEST_PADDING = 48
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def note(message: str) -> None:
    """A remark for the person at the terminal, kept out of what a pipe reads."""
    print(printable(message), file=sys.stderr)


def cell(value: object) -> str:
    if value is None or value == "":
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2f}".rstrip("0").rstrip(".")
    if isinstance(value, list | tuple):
        return ",".join(map(cell, value)) or "-"
    return printable(str(value))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, header: bool = True) -> None:
    lines = ([cell(value) for value in row] for row in rows)
    first = [[title.upper() for title in headers]] if header else []
    first += islice(lines, _MEASURED_ROWS)
    widths = [min(max(map(_width, column)), _WIDEST_PADDING) for column in zip(*first, strict=True)]
    for line in chain(first, lines):
        padded = (text + " " * (width - _width(text)) for text, width in zip(line, widths, strict=True))
        sys.stdout.write("  ".join(padded).rstrip() + "\n")


def print_listing(
    answer: object,
    rows: Iterable[Row],
    headers: Sequence[str],
    worded: Callable[[Row], Mapping[str, object]],
    as_json: bool,
) -> None:
    """The answer as JSON, or its rows. A column shows the field of its name, from `worded` or else from the row."""
    if as_json:
        print_json(answer)
    else:
        shown = ({**row, **worded(row)} for row in rows)
        print_table(headers, ([row[header] for header in headers] for row in shown))


def print_outcome(answer: object, line: str, as_json: bool) -> int:
    """Ends a command that has changed something."""
    if as_json:
        print_json(answer)
    else:
        print(printable(line))
    return 0


def print_text(text: str) -> None:
    """A file's text: made safe on a terminal, and byte for byte anywhere else."""
    if sys.stdout.isatty():
        print("\n".join(printable(line.expandtabs()) for line in text.removesuffix("\n").split("\n")))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(to_bytes(text))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """A record as `label  value` lines, without the empty ones."""
    shown = [(label, value) for label, value in fields if value not in (None, "", [], ())]
    print_table(("", ""), shown, header=False)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe. Numbers stay numbers."""
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(headers)
    writer.writerows([_inert(value) if isinstance(value, str) else value for value in row] for row in rows)


def _inert(text: str) -> str:
    text = printable(text)
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
