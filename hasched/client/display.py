"""How results print: as a table in a terminal, and as HTML in a notebook.

A notebook stores what it shows, so both forms are bounded however large the result is. Every cell passes through
`_cell`, and in HTML is escaped too, so that users' text stays text.
"""

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from hasched.model.text import printable
from hasched.model.units import format_duration, format_moment, format_size

T = TypeVar("T")
Cells = Mapping[str, object]

EDGE_ROWS = 15
"""So many are shown from each end of a long table."""
MAX_CELL = 100
MAX_FIELD = 300
MAX_FIELDS = 60
MAX_OUTPUT = 4000
_MOMENTS = {"submitted", "started", "ended", "from", "to", "start", "end", "created", "expires", "until", "time"}
_MOMENTS |= {"estimated_start", "last_backup", "due", "last_due"}
_DURATIONS = {"elapsed", "time_limit", "default_time", "max_time", "cpu_seconds"}
_LEFT = ' style="text-align:left"'


def _own_cells(item: object) -> Cells:
    return item if isinstance(item, Mapping) else {"value": item}


class Table(list[T]):
    """A list that prints as a table. `cells` gives an item's columns, of which those that stay empty are left out."""

    def __init__(self, items: Iterable[T] = (), cells: Callable[[T], Cells] = _own_cells) -> None:
        super().__init__(items)
        self._cells = cells

    @overload
    def __getitem__(self, key: SupportsIndex, /) -> T: ...

    @overload
    def __getitem__(self, key: slice, /) -> "Table[T]": ...

    def __getitem__(self, key: SupportsIndex | slice, /) -> "T | Table[T]":
        return Table(super().__getitem__(key), self._cells) if isinstance(key, slice) else super().__getitem__(key)

    def _grid(self) -> tuple[list[list[str]], str]:
        """The heading and the rows, and a line about those that are left out."""
        long = len(self) > 2 * EDGE_ROWS
        items = [*self[:EDGE_ROWS], *self[-EDGE_ROWS:]] if long else self
        rows = [{name: _cell(name, value, MAX_CELL) for name, value in self._cells(item).items()} for item in items]
        names = [name for name in rows[0] if any(row.get(name) for row in rows)]
        grid = [[row.get(name, "") for name in names] for row in rows]
        if long:
            grid.insert(EDGE_ROWS, ["..."] * len(names))
        return [list(map(_title, names)), *grid], f"{len(self):,} rows, of which {len(rows)} are shown" if long else ""

    def __repr__(self) -> str:
        if not self:
            return "[]"
        grid, remark = self._grid()
        return "\n".join([*_aligned(grid), remark]).rstrip()

    def _repr_html_(self) -> str:
        if not self:
            return "<p>None.</p>"
        (names, *rows), remark = self._grid()
        body = "".join(_html_row("td", row) for row in rows)
        table = f"<table><thead>{_html_row('th', names)}</thead><tbody>{body}</tbody></table>"
        return _html_block(table + (remark and f"<p>{remark}</p>"))


class Fields(dict[str, Any]):
    """A mapping that a notebook shows as a table of names and values."""

    def _repr_html_(self) -> str:
        return fields_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(fields_text(self))


class Shown:
    """A record that a notebook shows as a table of what `_fields` gives."""

    def _fields(self) -> Cells:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return fields_html(self._fields())


class Columns:
    """The `cells` of a table of mappings. A class, so that the table can be pickled."""

    def __init__(self, names: str) -> None:
        self._names = names.split()

    def __call__(self, row: Mapping[str, object]) -> Cells:
        return {name: row.get(name) for name in self._names}


def fields_html(fields: Cells) -> str:
    pairs = (map(html.escape, pair) for pair in _pairs(fields))
    rows = (f"<tr><th{_LEFT}>{name}</th><td{_LEFT}>{text}</td></tr>" for name, text in pairs)
    return _html_block(f"<table>{''.join(rows)}</table>")


def fields_text(fields: Cells) -> str:
    return "\n".join(_aligned(_pairs(fields)))


def output_tail(text: str) -> str:
    """Its last lines, safe on a terminal."""
    kept = "\n".join(map(printable, text[-MAX_OUTPUT:].expandtabs().splitlines()))
    return f"[{len(text) - MAX_OUTPUT:,} characters are not shown]\n{kept}" if len(text) > MAX_OUTPUT else kept


def output_html(text: str) -> str:
    return text and _html_block(f"<pre>{html.escape(output_tail(text))}</pre>")


def _pairs(fields: Cells) -> list[list[str]]:
    pairs = ([_title(name), _cell(name, value, MAX_FIELD)] for name, value in list(fields.items())[:MAX_FIELDS])
    return [pair for pair in pairs if pair[1]]


def _title(name: str) -> str:
    return printable(name.removesuffix("_mb").replace("_", " "))


def _cell(name: str, value: object, most: int) -> str:
    text = printable(_worded(name, value, most)[: most + 1])
    return text if len(text) <= most else text[: most - 3] + "..."


def _worded(name: str, value: object, most: int) -> str:
    """The name of a number tells its unit."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int() | float() if name in _MOMENTS:
            return format_moment(value)
        case int() | float() if name in _DURATIONS or name.endswith("_mb"):
            return (format_duration if name in _DURATIONS else format_size)(value) if value else ""
        case float():
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        case Mapping() if "name" in value:
            return " ".join(str(value[key]) for key in ("name", "role", "state") if key in value)
        case Mapping():
            pairs = list(value.items())[:most]
            return ", ".join(f"{key}: {_worded(str(key), item, most)}" for key, item in pairs if item)
        case list() | tuple():
            return ", ".join(_worded("", item, most) for item in value[:most])
    return str(value)


def _aligned(grid: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in grid]


def _html_row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}{_LEFT}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _html_block(markup: str) -> str:
    """The classes keep MathJax 2 and 3 from taking `$HOME and $USER` for a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
