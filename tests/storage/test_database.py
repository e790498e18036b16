import errno
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from sqlalchemy import Column, Integer, LargeBinary, MetaData, Table, select

from hasched_storage.database import (
    Format,
    create_database,
    database_files,
    open_database,
    set_aside,
    stored_version,
    translate_errors,
)
from hasched_storage.errors import Corrupt, DiskFull, NewerFormat, StorageError

metadata = MetaData()
things = Table("things", metadata, Column("number", Integer), Column("data", LargeBinary))
FIRST = Format("list of things", int.from_bytes(b"TEST"), 1, metadata)
THIRD = replace(
    FIRST,
    version=3,
    migrations={
        2: lambda op: op.add_column("things", Column("twice", Integer)),
        3: lambda op: op.execute("UPDATE things SET twice = 2 * number"),
    },
)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "odd ?#%20 näme.db"
    create_database(path, FIRST, lambda connection: connection.execute(things.insert(), {"number": 21}))
    return path


def query(path, kind, sql, **options):
    engine = open_database(path, kind, **options)
    try:
        with translate_errors(path), engine.begin() as connection:
            return connection.exec_driver_sql(sql).all()
    finally:
        engine.dispose()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.endswith("-shm")}


def test_a_new_file_is_private_complete_and_synced_on_commit(path):
    assert list(path.parent.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert query(path, FIRST, "SELECT number FROM things", read_only=True) == [(21,)]
    assert query(path, FIRST, "SELECT * FROM pragma_journal_mode, pragma_synchronous") == [("wal", 2)]


def test_creating_replaces_nothing_and_leaves_nothing_half_made(path):
    with pytest.raises(StorageError, match="exists already"):
        create_database(path, FIRST)
    other = path.with_name("other.db")
    with pytest.raises(ZeroDivisionError):
        create_database(other, FIRST, lambda connection: 1 / 0)
    assert list(path.parent.iterdir()) == [path]


def test_opening_makes_no_file(tmp_path):
    with pytest.raises(StorageError, match="No such file") as caught:
        open_database(tmp_path / "missing.db", FIRST)
    assert not isinstance(caught.value, Corrupt)
    assert contents(tmp_path) == {}


def test_an_older_file_is_migrated_step_by_step(path):
    with pytest.raises(StorageError, match="older format 1"):
        open_database(path, THIRD, read_only=True)
    assert query(path, THIRD, "SELECT twice FROM things") == [(42,)]
    assert stored_version(path, THIRD) == 3


def test_a_migration_that_fails_changes_nothing(path):
    with pytest.raises(ZeroDivisionError):
        open_database(path, replace(THIRD, migrations={**THIRD.migrations, 3: lambda op: 1 / 0}))
    assert query(path, FIRST, "SELECT * FROM things") == [(21, None)]


@pytest.mark.parametrize("after_a_crash", [False, True])
def test_a_newer_file_is_refused_untouched(path, after_a_crash):
    with closing(sqlite3.connect(path)) as later_release:
        later_release.execute("PRAGMA user_version = 2")
        with_wal = contents(path.parent)
    if after_a_crash:
        for name, data in with_wal.items():
            path.with_name(name).write_bytes(data)
    before = contents(path.parent)
    with pytest.raises(NewerFormat, match="has format 2, and this release reads up to 1"):
        open_database(path, FIRST)
    assert contents(path.parent) == before


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:5000], lambda data: b"text\n" * 2000])
def test_a_damaged_file_is_called_corrupt(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Corrupt, match="damaged"):
        query(path, FIRST, "SELECT * FROM things")


def test_another_kind_of_file_is_refused(path):
    with pytest.raises(Corrupt, match="not a shopping list"):
        open_database(path, replace(FIRST, name="shopping list", application_id=1))


def test_a_full_disk_is_named_and_loses_nothing(path):
    engine = open_database(path, FIRST)
    with pytest.raises(DiskFull, match="free some space"), translate_errors(path), engine.begin() as connection:
        connection.exec_driver_sql("PRAGMA max_page_count = 4")
        connection.execute(things.insert(), {"data": bytes(100_000)})
    with engine.begin() as connection:
        assert connection.execute(select(things.c.number)).all() == [(21,)]
    engine.dispose()
    with pytest.raises(DiskFull), translate_errors(path):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_setting_aside_takes_the_side_files_too(path):
    path.with_name(path.name + "-wal").write_bytes(b"tail")
    before = contents(path.parent)
    set_aside(path, path.parent / "damaged" / "1")
    assert database_files(path) == []
    assert contents(path.parent / "damaged" / "1") == before


def test_alembic_is_not_loaded_without_a_migration(tmp_path):
    program = (
        "import pathlib, sys; from hasched_storage.log import SqliteLog;"
        "SqliteLog.open(pathlib.Path(sys.argv[1]), 'c').close(); print('alembic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "log.db"], text=True) == "False\n"
