"""The raft log of one member, with its term and vote, in SQLite.

Each write is one synced transaction. Every row has a checksum, and the state row says which entries there must be,
so a changed, missing or surplus row is found on opening.

SQLite takes a damaged WAL for one that a power cut left unfinished, and silently goes back to an earlier
transaction: the member would forget votes and acks without knowing. So writes are numbered, and the last number
is also put in a small "-seen" file after each sync. That file needs no sync of its own, as it can only be behind.
"""

import os
import secrets
import sqlite3
import struct
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, cast

import msgspec
from sqlalchemy import Boolean, Column, Connection, Integer, LargeBinary, MetaData, Table, Text, select

from hasched_raft.protocols import Entry, LogState
from hasched_storage.database import Format, check_structure, create_database, open_database, translate_errors
from hasched_storage.errors import Corrupt, StorageError, WrongCluster

_metadata = MetaData()
_state = Table(
    "state",
    _metadata,
    Column("cluster_id", Text, nullable=False),
    Column("store_id", Integer, nullable=False),
    Column("writes", Integer, nullable=False),
    Column("term", Integer, nullable=False),
    Column("voted_for", Text),
    Column("base_index", Integer, nullable=False),
    Column("base_term", Integer, nullable=False),
    Column("last_index", Integer, nullable=False),
    Column("commit_index", Integer, nullable=False),
    Column("rejoining", Boolean, nullable=False),
    Column("checksum", Integer, nullable=False),
)
_entries = Table(
    "entries",
    _metadata,
    Column("log_index", Integer, primary_key=True, autoincrement=False),
    Column("term", Integer, nullable=False),
    Column("checksum", Integer, nullable=False),
    Column("data", LargeBinary, nullable=False),
)
FORMAT = Format("raft log", int.from_bytes(b"HSlg"), version=1, metadata=_metadata)

# A write is on the path of every request, so it goes straight to the driver: through Core it costs four times as much.
_BEGIN = "BEGIN"
_UPDATE_STATE = f"UPDATE state SET {', '.join(f'{column.name} = :{column.name}' for column in _state.c)}"
_INSERT_ENTRY = "INSERT INTO entries (log_index, term, checksum, data) VALUES (?, ?, ?, ?)"
_DROP_UP_TO = "DELETE FROM entries WHERE log_index <= ?"
_DROP_AFTER = "DELETE FROM entries WHERE log_index > ?"

_PAIR = struct.Struct("!qq")
_CHECKSUM = struct.Struct("!I")


class SqliteLog:
    """A LogStore. Every method blocks; call one at a time, from any thread. One process may have it open."""

    _state: LogState
    _store_id: int
    _writes: int

    @staticmethod
    def found(path: Path, cluster_id: str, *, index: int = 0, term: int = 0) -> None:
        """Write the store of a bootstrap member, on top of a snapshot at this position if there is one.

        Do this for every member before any of them starts, and never again: a bootstrap store in place of a lost
        one would vote as if it had promised nothing.
        """
        _create(path, cluster_id, LogState(term=term, base=(index, term), last_index=index, commit=index))

    @classmethod
    def open(cls, path: Path, cluster_id: str) -> Self:
        """Open and verify the store. If there is none, make one that is marked as rejoining.

        Raises Corrupt, NewerFormat, WrongCluster or another StorageError.
        """
        with translate_errors(path):
            if not path.exists():
                _create(path, cluster_id, LogState(rejoining=True))
            return cls(path, cluster_id)

    def __init__(self, path: Path, cluster_id: str) -> None:
        self.path = path
        self._cluster_id = cluster_id
        self._broken = False
        with ExitStack() as resources:
            engine = open_database(path, FORMAT)
            resources.callback(engine.dispose)
            self._connection = resources.enter_context(engine.connect())
            self._driver = cast(sqlite3.Connection, self._connection.connection.driver_connection)
            self._seen = os.open(path.with_name(path.name + "-seen"), os.O_RDWR | os.O_CREAT, 0o600)
            resources.callback(os.close, self._seen)
            self._loaded: list[Entry] | None = self._read()
            self._check_nothing_forgotten()
            self._mark_seen()
            self._resources = resources.pop_all()

    @property
    def rejoining(self) -> bool:
        return self._state.rejoining

    def close(self) -> None:
        with translate_errors(self.path):
            self._resources.close()

    def load(self) -> tuple[LogState, list[Entry]]:
        entries, self._loaded = self._loaded, None
        if entries is None:
            with translate_errors(self.path):
                entries = self._read()
        return self._state, entries

    def write(self, state: LogState, entries: Sequence[Entry]) -> None:
        if self._broken:
            raise StorageError(f"an earlier write to {self.path} failed; close it and open it again")
        # After a failed sync, nobody knows what the file holds.
        self._broken, self._loaded = True, None
        connection, kept = self._driver, state.last_index - len(entries)
        with translate_errors(self.path):
            with connection:
                connection.execute(_BEGIN)
                if state.base != self._state.base:
                    connection.execute(_DROP_UP_TO, (state.base[0],))
                if kept < self._state.last_index:
                    connection.execute(_DROP_AFTER, (kept,))
                connection.executemany(_INSERT_ENTRY, [_entry_row(*entry) for entry in entries])
                connection.execute(_UPDATE_STATE, _state_row(self._cluster_id, self._store_id, self._writes + 1, state))
            self._state, self._writes = state, self._writes + 1
            self._mark_seen()
        self._broken = False

    def _read(self) -> list[Entry]:
        with self._connection.begin():
            check_structure(self._connection, self.path)
            try:
                self._read_state()
                return self._read_entries()
            except (TypeError, struct.error) as error:
                raise Corrupt(f"{self.path} is damaged: a value has the wrong type") from error

    def _read_state(self) -> None:
        rows = self._connection.execute(select(_state).limit(2)).all()
        if len(rows) != 1:
            raise Corrupt(f"{self.path} is damaged: it must hold one term and vote")
        row = rows[0]
        state = LogState(
            row.term, row.voted_for, (row.base_index, row.base_term), row.last_index, row.commit_index, row.rejoining
        )
        if _state_row(row.cluster_id, row.store_id, row.writes, state)["checksum"] != row.checksum:
            raise Corrupt(f"{self.path} is damaged: the checksum of its term and vote is wrong")
        if row.cluster_id != self._cluster_id:
            raise WrongCluster(
                f"{self.path} belongs to cluster {row.cluster_id}, not to {self._cluster_id}; "
                "use that cluster's settings, or move the file away"
            )
        self._state, self._store_id, self._writes = state, row.store_id, row.writes

    def _read_entries(self) -> list[Entry]:
        entries: list[Entry] = []
        expected = self._state.base[0] + 1
        with self._connection.execute(select(_entries).order_by(_entries.c.log_index)) as rows:
            for index, term, checksum, data in rows:
                if index != expected or index > self._state.last_index:
                    raise Corrupt(f"{self.path} is damaged: entry {min(index, expected)} is missing or out of place")
                if checksum != _entry_checksum(data, index, term):
                    raise Corrupt(f"{self.path} is damaged: the checksum of entry {index} is wrong")
                entries.append((data, index, term))
                expected += 1
        if expected <= self._state.last_index:
            raise Corrupt(f"{self.path} is damaged: entry {expected} is missing")
        return entries

    def _mark_seen(self) -> None:
        mark = _PAIR.pack(self._store_id, self._writes)
        os.pwrite(self._seen, mark + _CHECKSUM.pack(zlib.crc32(mark)), 0)

    def _check_nothing_forgotten(self) -> None:
        content = os.pread(self._seen, _PAIR.size + _CHECKSUM.size, 0)
        mark, checksum = content[: _PAIR.size], content[_PAIR.size :]
        # A power cut may leave anything in a file that is never synced.
        if checksum != _CHECKSUM.pack(zlib.crc32(mark)):
            return
        store_id, writes = _PAIR.unpack(mark)
        if store_id == self._store_id and writes > self._writes:
            raise Corrupt(f"{self.path} is damaged: its last {writes - self._writes} writes are gone")


def _create(path: Path, cluster_id: str, state: LogState) -> None:
    def fill(connection: Connection) -> None:
        connection.execute(_state.insert(), _state_row(cluster_id, secrets.randbits(62), 0, state))

    create_database(path, FORMAT, fill)


def _state_row(cluster_id: str, store_id: int, writes: int, state: LogState) -> dict[str, Any]:
    row = {
        "cluster_id": cluster_id,
        "store_id": store_id,
        "writes": writes,
        "term": state.term,
        "voted_for": state.voted_for,
        "base_index": state.base[0],
        "base_term": state.base[1],
        "last_index": state.last_index,
        "commit_index": state.commit,
        "rejoining": state.rejoining,
    }
    return row | {"checksum": zlib.crc32(msgspec.msgpack.encode(list(row.values())))}


def _entry_checksum(data: bytes, index: int, term: int) -> int:
    return zlib.crc32(data, zlib.crc32(_PAIR.pack(index, term)))


def _entry_row(data: bytes, index: int, term: int) -> tuple[int, int, int, bytes]:
    return index, term, _entry_checksum(data, index, term), data
