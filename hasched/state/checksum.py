"""A running checksum of the replicated rows, cheap enough to have after every entry.

It is the sum of one CRC for each row, so it does not depend on the order of the rows or on how they came about: a
replica that loaded a snapshot has the same sum as one that applied the log. A change subtracts the old row and adds the
new one. Rows are summed as they are stored, with defaults left out, so a release that adds a field sums alike.
"""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import msgspec

from hasched.state.rows import TABLES, Header

_encode = msgspec.json.Encoder().encode
_SEEDS = {table: crc32(table.encode()) for table in TABLES}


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
        seed = _SEEDS[table]
        # A generator, so that a thread that counts a million rows lets the event loop run.
        self._sums[table] = sum(crc32(_encode(pair), seed) for pair in self._tables[table].items())

    def settle(self) -> None:
        for (table, key), old in self._replaced.items():
            if old is not None:
                self._sums[table] -= crc32(_encode((key, old)), _SEEDS[table])
            if (new := self._tables[table].get(key)) is not None:
                self._sums[table] += crc32(_encode((key, new)), _SEEDS[table])
        self._replaced.clear()

    def value(self, header: Header) -> int:
        self.settle()
        return sum(self._sums.values()) + crc32(_encode(header))
