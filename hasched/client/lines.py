"""`--each-line`: from a file to the uploaded pages that a job names."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from hasched.client import routes
from hasched.client.transport import Transport
from hasched.model import lines
from hasched.model.arrays import MAX_ELEMENTS
from hasched.model.errors import Invalid
from hasched.model.text import decode_file, to_wire
from hasched.options.scripts import read_input


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """Those that are not blank, from standard input for `-`."""
    name, data = read_input(os.fspath(path), lines.MAX_BYTES, "the lines of ")
    if len(data) > lines.MAX_BYTES:
        raise _too_large(name)
    return checked(decode_file(data, name).split("\n"), name)


def checked(given: Iterable[str], name: str) -> list[str]:
    kept, size = list[str](), 0
    for number, line in enumerate(map(to_wire, given), 1):
        if not line.strip():
            continue
        if problem := lines.problem_with(line):
            raise Invalid(f"line {number} of {name} {problem}")
        if len(kept) == MAX_ELEMENTS:
            raise Invalid(f"{name} has more than the {MAX_ELEMENTS:,} lines that one array may have; split it")
        kept.append(line)
        size += len(line.encode())
    if size + len(kept) > lines.MAX_BYTES:
        raise _too_large(name)
    if not kept:
        raise Invalid(f"{name} has no line that is not blank, so there is nothing to run")
    return kept


def _too_large(name: str) -> Invalid:
    return Invalid(f"{name} is larger than the {lines.MAX_BYTES >> 20} MiB that an array's lines may be; split it")


def take_lines(fields: dict[str, Any], scripted: str = "") -> list[str]:
    """Turns `each_line` and `throttle` into `array`, and returns the lines. `scripted` is a script's own array."""
    given, throttle, entries = fields.pop("each_line", None), fields.pop("throttle", None), list[str]()
    array = fields.get("array") or scripted
    if given is not None:
        entries = read_lines(given) if isinstance(given, str | os.PathLike) else checked(map(str, given), "each_line")
        fields["array"] = array = array or f"1-{len(entries)}"
    if throttle is not None:
        if not array:
            raise Invalid("only an array has a throttle; give its indexes or its lines too")
        fields["array"] = array.partition("%")[0] + (f"%{throttle}" if throttle else "")
    return entries


def upload(transport: Transport, entries: list[str]) -> dict[str, list[str]]:
    """Returns the field of the job that names them."""
    pages = [routes.LINES.call(transport, {"text": page})["page"] for page in lines.paged(entries)]
    return {"lines": pages} if pages else {}
