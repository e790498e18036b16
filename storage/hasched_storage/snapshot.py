"""The snapshot database: checksummed rows of JSON, updated in place, one transaction at a time.

It knows the tables but not what their records mean. It runs in threads beside a busy event loop, where each SQLite
step gives up the GIL and may wait milliseconds to get it back. So no statement takes a step for each row: writes carry
hundreds of rows, and reads come back as one aggregated row.
"""

import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, Engine, LargeBinary, Select, Subquery, Table, cast, func, select
from sqlalchemy.exc import DataError

from hasched_storage import database
from hasched_storage.errors import Corrupt, StorageError
from hasched_storage.snapshot_schema import FORMAT, meta, metadata

ROWS_AT_ONCE = 500
BYTES_AT_ONCE = 2**20
MAX_SCAN_BYTES = 16 * 2**20
"""Of one step of a scan, unless it is a single row."""
_FIRST_ROWS = 20

Row = tuple[Any, ...]
"""The key, the table's further columns in order, and the record as bytes."""


class Meta(msgspec.Struct):
    cluster_id: str
    index: int = 0
    term: int = 0
    header: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"{}"))
    """The application's own single row."""
    tallies: dict[str, tuple[int, int]] = {}
    """For each table, how many rows it has and the sum of their checksums."""


class _TooLong(Exception):
    pass


class Chunk(NamedTuple):
    keys: list[Any]
    records: list[bytes]
    checksum: int
    """The sum over its rows."""


def _checksums(keys: list[Any], records: list[bytes]) -> list[int]:
    """The CRC of each record, started from its key."""
    starts = [key & 0xFFFFFFFF if type(key) is int else zlib.crc32(str(key).encode()) for key in keys]
    return list(map(zlib.crc32, records, starts))


def among(column: ColumnElement[Any], values: Sequence[object]) -> ColumnElement[bool]:
    """`IN`, for any number of values."""
    if len(values) == 1:
        return column == values[0]
    return column.in_(select(func.json_each(msgspec.json.encode(values).decode()).table_valued("value")))


def _query(rows: Select[Any]) -> tuple[Subquery, Select[Any]]:
    """The rows, and their keys, checksums and records as one row."""
    c = (each := rows.subquery()).c
    joined = cast(func.group_concat(c.record, "\n"), LargeBinary)
    return each, select(func.json_group_array(c.key), func.json_group_array(c.checksum), joined)


_META = _query(select(meta.c.key, meta.c.checksum, meta.c.record))
"""Every reader begins with it, and building it takes several times as long as running it."""


class Reader:
    """One consistent view of the file. Every record that it returns has been checked."""

    def __init__(self, connection: Connection, path: Path) -> None:
        self.connection = connection
        self.path = path
        self._bounded = False
        records = self._checked(*_META, meta.name).records
        if len(records) != 1:
            raise self.damaged("its meta row is missing")
        self.meta = msgspec.json.decode(records[0], type=Meta)

    def damaged(self, how: str) -> Corrupt:
        return Corrupt(f"{self.path} is damaged: {how}")

    def may_lack(self, table: Table) -> bool:
        return "late" in table.info and table.name not in self.meta.tallies

    def fetch(
        self, table: Table, *where: ColumnElement[bool], limit: int | None = None, descending: bool = False
    ) -> Chunk:
        """Rows in the order of their keys."""
        key = table.c.key
        rows = select(key, table.c.checksum, table.c.record).where(*where).order_by(key.desc() if descending else key)
        return self._checked(*_query(rows.limit(limit)), table.name, descending)

    def _checked(self, rows: Subquery, query: Select[Any], table: str, descending: bool = False) -> Chunk:
        keys, sums, records = self._columns(rows, query, table)
        if len(records) != len(keys) or _checksums(keys, records) != sums:
            raise self.damaged(f"a row of {table} from {keys[0]!r} on does not match its checksum")
        # SQLite does not promise that an aggregate keeps the order of its rows.
        if keys != sorted(keys, reverse=descending):
            keys, records = map(list, zip(*sorted(zip(keys, records, strict=True), reverse=descending), strict=True))
        return Chunk(keys, records, sum(sums))

    def _columns(self, rows: Subquery, query: Select[Any], table: str) -> tuple[list[Any], list[int], list[bytes]]:
        c = rows.c
        try:
            keys_json, sums_json, lines = self.connection.execute(query).one()
            return msgspec.json.decode(keys_json), msgspec.json.decode(sums_json), lines.split(b"\n") if lines else []
        except msgspec.DecodeError:
            raise self.damaged(f"the keys of {table} cannot be read") from None
        except DataError:
            if self._bounded:
                raise _TooLong from None
            # Together the records are longer than any value of SQLite may be. Ones so large can afford a step each.
            each = self.connection.execute(select(c.key, c.checksum, cast(c.record, LargeBinary))).all()
            return [row[0] for row in each], [row[1] for row in each], [row[2] or b"" for row in each]

    def scan(self, table: Table) -> Iterator[Chunk]:
        """The whole table. Raises Corrupt, at the end, if rows are missing."""
        if self.may_lack(table):
            return
        count = checksum = 0
        after: list[ColumnElement[bool]] = []
        limit = _FIRST_ROWS
        while (chunk := self.fetch_some(table, after, limit)).keys:
            # Building a query costs as much as reading a few hundred small rows.
            fitting = len(chunk.keys) * BYTES_AT_ONCE // (sum(map(len, chunk.records)) + 1)
            limit = max(1, min(fitting, 4 * limit, 4 * ROWS_AT_ONCE))
            count, checksum = count + len(chunk.keys), checksum + chunk.checksum
            after = [table.c.key > chunk.keys[-1]]
            yield chunk
        if (count, checksum) != (expected := self.meta.tallies.get(table.name, (0, 0))):
            raise self.damaged(
                f"{table.name} should hold {expected[0]} rows, and the {count} that it has are not those"
            )

    def fetch_some(self, table: Table, where: list[ColumnElement[bool]], limit: int, descending: bool = False) -> Chunk:
        """Fewer where they are large. That shows only in reading them, so SQLite is told to give up then."""
        driver: sqlite3.Connection = self.connection.connection.driver_connection  # type: ignore[assignment]
        while limit > 1:
            usual, self._bounded = driver.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_SCAN_BYTES), True
            try:
                return self.fetch(table, *where, limit=limit, descending=descending)
            except _TooLong:
                limit //= 8
            finally:
                driver.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, usual)
                self._bounded = False
        return self.fetch(table, *where, limit=1, descending=descending)

    def values(self, query: Select[Any]) -> list[list[Any]]:
        """The rows of a query over text and whole numbers, in no set order."""
        rows = func.json_group_array(func.json_array(*query.subquery().c))
        values: list[list[Any]] = msgspec.json.decode(self.connection.execute(select(rows)).scalar_one())
        return values

    def verify(self, skip: Iterable[str] = ()) -> None:
        """Reads every page, and every row but for the tables that the caller scans itself."""
        database.check_structure(self.connection, self.path)
        for name in sorted(metadata.tables.keys() - {meta.name, *skip}):
            for _ in self.scan(metadata.tables[name]):
                pass


class Writer(Reader):
    """Changes rows and keeps the tallies. What is set in `meta` is saved with them."""

    def put(self, table: Table, rows: Iterable[Row]) -> None:
        """Adds or replaces. No key may come twice."""
        for batch in _batches(rows):
            self._untally(table, among(table.c.key, [row[0] for row in batch]))
            self._tally(table, len(batch), _insert(self.connection, table, batch))

    def raise_version(self, version: int) -> None:
        """From now on a release that reads only older versions refuses the file."""
        if self.connection.exec_driver_sql("PRAGMA user_version").scalar_one() < version:
            self.connection.exec_driver_sql(f"PRAGMA user_version = {version:d}")

    def delete(self, table: Table, keys: Sequence[object]) -> None:
        for start in range(0, len(keys), 10 * ROWS_AT_ONCE):
            self._delete(table, among(table.c.key, keys[start : start + 10 * ROWS_AT_ONCE]))

    def delete_first(self, table: Table, order: ColumnElement[Any], most: int, *where: ColumnElement[bool]) -> None:
        first = select(table.c.key).where(*where).order_by(order, table.c.key).limit(most).correlate(None)
        self._delete(table, table.c.key.in_(first))

    def _delete(self, table: Table, which: ColumnElement[bool]) -> None:
        if self._untally(table, which):
            self.connection.execute(table.delete().where(which))

    def _untally(self, table: Table, which: ColumnElement[bool]) -> int:
        if self.may_lack(table):
            table.create(self.connection, checkfirst=True)
        query = select(func.count(), func.coalesce(func.sum(table.c.checksum), 0)).where(which)
        count, checksum = self.connection.execute(query).one()
        self._tally(table, -count, -checksum)
        return int(count)

    def _tally(self, table: Table, count: int, checksum: int) -> None:
        had = self.meta.tallies.get(table.name, (0, 0))
        self.meta.tallies[table.name] = (had[0] + count, had[1] + checksum)


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    rows = iter(rows)
    while True:
        batch, size = [], 0
        for row in islice(rows, ROWS_AT_ONCE):
            batch.append(row)
            if (size := size + len(row[-1])) >= BYTES_AT_ONCE:
                break
        if not batch:
            return
        yield batch


def _insert(connection: Connection, table: Table, rows: list[Row]) -> int:
    """Returns the sum of the checksums. Core would take longer to compile this statement than SQLite to run it."""
    sums = _checksums([row[0] for row in rows], [row[-1] for row in rows])
    marks = ",".join([f"({'?,' * (len(table.c) - 1)}CAST(? AS TEXT))"] * len(rows))
    values = chain.from_iterable((row[0], checksum, *row[1:]) for row, checksum in zip(rows, sums, strict=True))
    connection.exec_driver_sql(f'INSERT OR REPLACE INTO "{table.name}" VALUES {marks}', tuple(values))
    return sum(sums)


def _save_meta(connection: Connection, row: Meta) -> None:
    _insert(connection, meta, [(1, msgspec.json.encode(row))])


class SnapshotFile:
    """Any number of threads may read, and one may write. Every failure is a StorageError."""

    def __init__(self, path: Path, kind: database.Format, *, read_only: bool = False) -> None:
        self.path = path
        self._format = kind
        self._read_only = read_only
        self._engine: Engine | None = None
        self._users = 0
        self._closing = False
        self._idle = threading.Condition()

    @staticmethod
    def create(path: Path, cluster_id: str) -> None:
        """An empty snapshot, at the start of the log."""
        database.create_database(path, FORMAT, lambda connection: _save_meta(connection, Meta(cluster_id)))

    def open(self) -> None:
        with self._alone():
            self._engine = database.open_database(self.path, self._format, read_only=self._read_only)

    def close(self) -> None:
        """Waits for those who are using it."""
        with self._alone():
            pass

    def replace_with(self, source: Path) -> None:
        """Takes over a closed file on the same file system. Readers wait, and then see the new one."""
        with self._alone(), database.translate_errors(self.path):
            database.sync_path(source)
            if len(database.database_files(self.path)) > 1:
                # SQLite would replay the old file's WAL into the new one.
                database.remove_database(self.path)
            source.replace(self.path)
            database.sync_path(self.path.parent)
            self._engine = database.open_database(self.path, self._format)

    @contextmanager
    def reading(self) -> Iterator[Reader]:
        with self._in_use() as engine, engine.connect() as connection, connection.begin():
            yield Reader(connection, self.path)

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """All or nothing, and on disk when the block ends."""
        with self._in_use() as engine, engine.begin() as connection:
            writer = Writer(connection, self.path)
            yield writer
            _save_meta(connection, writer.meta)

    def used_bytes(self) -> int:
        """About the most that a copy takes. The file itself is larger by its free pages."""
        with self._in_use() as engine, engine.connect() as connection:
            size, pages, free = (
                connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
                for name in ("page_size", "page_count", "freelist_count")
            )
        return int(size * (pages - free))

    def copy_to(self, target: Path) -> None:
        """Writes a compact, consistent copy while writes go on. Only its owner can read it."""
        with self._in_use() as engine, closing(engine.raw_connection()) as pooled:
            connection: sqlite3.Connection = pooled.driver_connection  # type: ignore[assignment]
            with database.translate_errors(target):
                database.remove_database(target)
                target.touch(mode=0o600)
            try:
                connection.execute("VACUUM INTO ?", (str(target.absolute()),))
            except BaseException:
                database.remove_database(target)
                raise

    @contextmanager
    def _in_use(self) -> Iterator[Engine]:
        with self._idle:
            self._idle.wait_for(lambda: not self._closing)
            if (engine := self._engine) is None:
                raise StorageError(f"{self.path} is not open; try again")
            self._users += 1
        try:
            with database.translate_errors(self.path):
                yield engine
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify_all()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Closes the file, and keeps everybody else out for the length of the block."""
        with self._idle:
            self._idle.wait_for(lambda: not self._closing)
            self._closing = True
            try:
                self._idle.wait_for(lambda: not self._users)
                if self._engine is not None:
                    self._engine.dispose()
                    self._engine = None
                yield
            finally:
                self._closing = False
                self._idle.notify_all()
