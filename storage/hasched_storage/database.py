"""SQLite files, opened through SQLAlchemy Core.

A `Format` names a kind of file. Its id and version live in the SQLite header, so both are checked before
anything is written: an older file is migrated in one transaction, and a newer one is refused untouched.
A file is built under another name and renamed, so one that exists is complete, and an empty one is damaged.
Every transaction is on disk when its commit returns.
"""

import errno
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Engine, MetaData, QueuePool, create_engine, event
from sqlalchemy.exc import DBAPIError

from hasched_storage.errors import Corrupt, DiskFull, NewerFormat, StorageError

if TYPE_CHECKING:
    from alembic.operations import Operations

SYNCHRONOUS = "FULL"
LOCK_WAIT_SECONDS = 30.0
WAL_KEEP_BYTES = 16 * 1024 * 1024
SIDE_FILES = ("-wal", "-shm", "-journal", "-seen")

# Plain SQLITE_ERROR is also what a typo in a query gives, so only these texts count as damage.
_DAMAGE_TEXTS = ("no such table", "no such column", "has no column", "unsupported file format", "Could not decode")


@dataclass(frozen=True)
class Format:
    """One kind of database file."""

    name: str
    """For messages, such as "raft log"."""
    application_id: int
    """Four ASCII letters as a number; it tells the kinds apart."""
    version: int
    metadata: MetaData
    """The tables of the current version."""
    migrations: Mapping[int, Callable[["Operations"], None]] = field(default_factory=dict)
    """`migrations[n]` turns version n - 1 into version n."""
    newest: int = 0
    """Versions above `version` and up to this have the same tables, and records that older releases would misread."""


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Turn what SQLite and the system raise about `path` into a StorageError."""
    try:
        yield
    except DBAPIError as error:
        raise _explain(path, error.orig or error) from error
    except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
        raise _explain(path, error) from error


def _explain(path: Path, error: BaseException) -> StorageError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_FULL or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull(f"cannot write {path}: the disk is full; free some space on it")
    if (
        code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        or isinstance(error, UnicodeDecodeError)
        or any(text in str(error) for text in _DAMAGE_TEXTS)
    ):
        return Corrupt(f"{path} is damaged: {error}")
    return StorageError(f"cannot use {path}: {error}")


def create_database(path: Path, kind: Format, fill: Callable[[Connection], object] | None = None) -> None:
    """Make a new file with its tables and what `fill` writes, all or nothing. Only its owner can read it."""
    draft = path.with_name(path.name + ".new")
    with translate_errors(path):
        if path.exists():
            raise StorageError(f"cannot create the {kind.name} {path}: it exists already")
        remove_database(draft)
        draft.touch(mode=0o600)
        engine = _engine(draft, read_only=False)
        try:
            with engine.begin() as connection:
                connection.exec_driver_sql(f"PRAGMA application_id = {kind.application_id:d}")
                connection.exec_driver_sql(f"PRAGMA user_version = {kind.version:d}")
                kind.metadata.create_all(connection)
                if fill is not None:
                    fill(connection)
            engine.dispose()
            # Closing folds the WAL into the file, and gives up silently when it cannot.
            if _side_file(draft, "-wal").exists():
                raise StorageError(f"cannot finish writing {path}; check the free space on its disk")
            # SQLite would replay a WAL left by an earlier file of this name into the new one.
            remove_database(path)
            sync_path(draft)
            draft.rename(path)
            sync_path(path.parent)
        finally:
            engine.dispose()
            remove_database(draft)


def open_database(path: Path, kind: Format, *, read_only: bool = False) -> Engine:
    """Open an existing file, migrating it if it is older. Any thread may use the engine; `dispose` closes it."""
    with translate_errors(path):
        version = stored_version(path, kind)
        if version < kind.version and read_only:
            raise StorageError(f"{path} has the older format {version}; open a writable copy to migrate it")
        engine = _engine(path, read_only=read_only)
        if version < kind.version:
            try:
                _migrate(engine, kind, version)
            except BaseException:
                engine.dispose()
                raise
        return engine


def stored_version(path: Path, kind: Format) -> int:
    """The format version of a file that this release can read. Writes nothing."""
    with translate_errors(path):
        size, has_wal = path.stat().st_size, _side_file(path, "-wal").exists()
        # Without a WAL the header is current, and "immutable" keeps SQLite from making side files.
        with closing(_connect(path, "mode=ro" if has_wal else "immutable=1")) as connection:
            # SQLite would fill up a last page that is cut short with zeros.
            if not has_wal and size % connection.execute("PRAGMA page_size").fetchone()[0]:
                raise Corrupt(f"{path} is damaged or cut short, or is not a {kind.name}")
            application_id = connection.execute("PRAGMA application_id").fetchone()[0]
            version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if application_id != kind.application_id or version < 1:
        raise Corrupt(f"{path} is damaged, or is not a {kind.name}")
    if version > (newest := max(kind.version, kind.newest)):
        raise NewerFormat(
            f"{path} has format {version}, and this release reads up to {newest}; "
            "run the release that wrote it, or a later one"
        )
    return version


def check_structure(connection: Connection, path: Path) -> None:
    """Have SQLite walk every page. This reads the whole file."""
    verdict = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()
    if verdict != "ok":
        raise Corrupt(f"{path} is damaged: {' '.join(str(verdict).split())}")


def database_files(path: Path) -> list[Path]:
    """The files of a database that exist, the main one first."""
    return [file for file in (path, *(_side_file(path, suffix) for suffix in SIDE_FILES)) if file.exists()]


def remove_database(path: Path) -> None:
    for file in database_files(path):
        file.unlink(missing_ok=True)


def set_aside(path: Path, folder: Path) -> None:
    """Move a closed database into `folder`, on the same file system.

    The main file goes first: left without its WAL, it could pass for an intact older self.
    """
    with translate_errors(path):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for file in database_files(path):
            file.rename(folder / file.name)
            sync_path(path.parent)
        sync_path(folder)


def sync_path(path: Path) -> None:
    """Make a file's contents, or a folder's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _side_file(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _connect(path: Path, options: str) -> sqlite3.Connection:
    return sqlite3.connect(
        f"{path.absolute().as_uri()}?{options}",
        uri=True,
        timeout=LOCK_WAIT_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )


def _engine(path: Path, *, read_only: bool) -> Engine:
    def connect() -> sqlite3.Connection:
        connection = _connect(path, "mode=ro" if read_only else "mode=rw")
        try:
            connection.execute("PRAGMA trusted_schema = OFF")
            if not read_only:
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute(f"PRAGMA synchronous = {SYNCHRONOUS}")
                # Some builds would otherwise write zeros over every freed page, and through the WAL.
                connection.execute("PRAGMA secure_delete = FAST")
                connection.execute(f"PRAGMA journal_size_limit = {WAL_KEEP_BYTES}")
        except BaseException:
            connection.close()
            raise
        return connection

    # Parameters hold users' data, which must stay out of error messages.
    engine = create_engine("sqlite://", creator=connect, poolclass=QueuePool, hide_parameters=True)
    event.listen(engine, "begin", _begin)
    return engine


def _begin(connection: Connection) -> None:
    """Left to itself, the driver would run reads and schema changes outside any transaction."""
    connection.connection.cursor().execute("BEGIN")


def _migrate(engine: Engine, kind: Format, version: int) -> None:
    # Alembic is slow to import, and nearly every start can do without it.
    from alembic.migration import MigrationContext
    from alembic.operations import Operations

    with engine.begin() as connection:
        operations = Operations(MigrationContext.configure(connection))
        for target in range(version + 1, kind.version + 1):
            kind.migrations[target](operations)
        connection.exec_driver_sql(f"PRAGMA user_version = {kind.version:d}")
