"""A running checksum of the replicated rows, cheap enough to have after every entry.

It is the sum of one CRC for each row, so it does not depend on the order of the rows or on how they came about: a
replica that loaded a snapshot has the same sum as one that applied the log. A change subtracts the old row and adds the
new one. Rows are summed as they are stored, with defaults left out, so a release that adds a field sums alike.

Of a very large job, the size of its lists stands for their contents, which no rule makes. Starting or ending many such
jobs in one entry would otherwise hold up the loop.
"""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import msgspec
from msgspec.structs import replace

from hasched.model.jobs import Job
from hasched.state.blobs import Blob
from hasched.state.rows import TABLES, Header

LARGE_SPEC_BYTES = 16 * 1024
_NO_LISTS = dict.fromkeys(("command", "only_hosts", "include_hosts", "exclude_hosts", "gpu_models", "after"), ())

_encode = msgspec.json.Encoder().encode
_SEEDS = {table: crc32(table.encode()) for table in TABLES}


def row_sum(table: str, key: Any, row: Any) -> int:
    if type(row) is Blob:
        return row.crc
    if type(row) is Job and row.spec_bytes > LARGE_SPEC_BYTES:
        row = replace(row, spec=replace(row.spec, array="", **_NO_LISTS))
    return crc32(_encode((key, row)), _SEEDS[table])


class Checksum:
    def __init__(self, tables: Mapping[str, Mapping[Any, Any]]) -> None:
        self._tables = tables
        self._sums = dict.fromkeys(TABLES, 0)
        self._replaced: dict[tuple[str, Any], Any] = {}
        """The rows that are still in the sums, though they have changed. An entry may change one row many times."""

    def replacing(self, table: str, key: Any, old: Any) -> None:
        self._replaced.setdefault((table, key), old)

    def recount(self, table: str) -> None:
        self._replaced = {place: old for place, old in self._replaced.items() if place[0] != table}
        # A generator, so that a thread that counts a million rows lets the event loop run.
        self._sums[table] = sum(row_sum(table, key, row) for key, row in self._tables[table].items())

    def settle(self) -> None:
        for (table, key), old in self._replaced.items():
            if old is not None:
                self._sums[table] -= row_sum(table, key, old)
            if (new := self._tables[table].get(key)) is not None:
                self._sums[table] += row_sum(table, key, new)
        self._replaced.clear()

    def value(self, header: Header) -> int:
        self.settle()
        return sum(self._sums.values()) + crc32(_encode(header))
