import itertools
import random
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from hasched_raft import LogState
from hasched_raft.memory import MemoryLog
from hasched_storage import database
from hasched_storage import log as log_module
from hasched_storage.errors import Corrupt, DiskFull, StorageError, WrongCluster
from hasched_storage.log import SqliteLog

ENTRIES = [(b"entry %d" % index, index, 1) for index in range(1, 11)]
STATE = LogState(term=2, voted_for="b", last_index=10, commit=7)
_copies = itertools.count()


@pytest.fixture
def path(tmp_path):
    """A closed log with ten entries."""
    path = tmp_path / "live" / "log.db"
    path.parent.mkdir()
    SqliteLog.found(path, "one")
    with closing(SqliteLog.open(path, "one")) as log:
        log.write(STATE, ENTRIES)
    return path


def load(path):
    with closing(SqliteLog.open(path, "one")) as log:
        return log.load()


def as_after_a_kill(path):
    """A copy of the files as they are at this moment."""
    folder = path.parent.with_name(f"copy-{next(_copies)}")
    return shutil.copytree(path.parent, folder, ignore=shutil.ignore_patterns("*-shm")) / path.name


def change(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)


def test_bootstrap_is_explicit_and_happens_once(tmp_path, path):
    with pytest.raises(StorageError, match="exists already"):
        SqliteLog.found(path, "one")
    assert load(path) == (STATE, ENTRIES)
    SqliteLog.found(tmp_path / "restored.db", "one", index=40, term=7)
    assert load(tmp_path / "restored.db") == (LogState(term=7, base=(40, 7), last_index=40, commit=40), [])


def test_a_missing_store_is_rejoining_until_a_write_says_otherwise(path):
    with closing(SqliteLog.open(path, "one")) as log:
        log.write(replace(STATE, term=3), [])
        leftovers = as_after_a_kill(path)
    leftovers.unlink()
    assert load(leftovers) == load(leftovers) == (LogState(rejoining=True), [])
    with closing(SqliteLog.open(leftovers, "one")) as log:
        log.write(STATE, ENTRIES)
    assert load(leftovers) == (STATE, ENTRIES)


def test_another_clusters_store_is_refused(path):
    with pytest.raises(WrongCluster, match="belongs to cluster one, not to two"):
        SqliteLog.open(path, "two")
    assert load(path) == (STATE, ENTRIES)


def test_it_holds_what_the_log_in_memory_holds_after_any_writes(path):
    rng, model = random.Random(1), MemoryLog(STATE, ENTRIES)
    with closing(SqliteLog.open(path, "one")) as log:
        for term in range(3, 120):
            old = model.state
            base = rng.choice([old.base[0], rng.randint(old.base[0], old.last_index + 3)])
            kept = rng.randint(base, max(base, old.last_index))
            entries = [(rng.randbytes(rng.choice([0, 5, 9000])), kept + 1 + n, term) for n in range(rng.randrange(5))]
            state = LogState(term, rng.choice([None, "é"]), (base, 1), kept + len(entries), base)
            for store in (log, model):
                store.write(state, entries)
            assert log.load() == model.load()
    assert load(path) == model.load()


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("UPDATE entries SET data = x'00' WHERE log_index = 4", "checksum of entry 4"),
        ("UPDATE entries SET term = 2 WHERE log_index = 4", "checksum of entry 4"),
        ("UPDATE entries SET data = 'text' WHERE log_index = 4", "wrong type"),
        ("DELETE FROM entries WHERE log_index = 1", "entry 1 is missing"),
        ("DELETE FROM entries WHERE log_index = 5", "entry 5 is missing"),
        ("DELETE FROM entries WHERE log_index = 10", "entry 10 is missing"),
        ("INSERT INTO entries VALUES (11, 1, 0, x'')", "entry 11 is missing or out of place"),
        ("UPDATE state SET voted_for = NULL", "term and vote"),
        ("UPDATE state SET term = 1", "term and vote"),
        ("UPDATE state SET cluster_id = 'onf'", "term and vote"),
        ("UPDATE state SET rejoining = 1", "term and vote"),
        ("DELETE FROM state", "term and vote"),
        ("DROP TABLE entries", "no such table"),
    ],
)
def test_damage_is_found_on_opening(path, sql, reason):
    change(path, sql)
    with pytest.raises(Corrupt, match=reason):
        load(path)


def test_without_checksums_a_flipped_bit_would_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "_entry_checksum", lambda *entry: 0)
    path = tmp_path / "log.db"
    with closing(SqliteLog.open(path, "one")) as log:
        log.write(STATE, ENTRIES)
    path.write_bytes(path.read_bytes().replace(b"entry 4", b"entry 5"))
    assert load(path)[1][3] == (b"entry 5", 4, 1)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_flipped_byte_anywhere_is_harmless_or_found(path, stride):
    intact, found = path.read_bytes(), 0
    in_use = [offset for offset, byte in enumerate(intact) if byte or offset % 4096 < 110]
    # A higher format version is no damage as far as anyone can tell.
    for offset in [offset for offset in in_use if offset not in range(60, 64)][::stride]:
        database.remove_database(path)
        path.write_bytes(intact[:offset] + bytes([intact[offset] ^ 0x55]) + intact[offset + 1 :])
        try:
            assert load(path) == (STATE, ENTRIES), f"byte {offset}"
        except Corrupt:
            found += 1
    assert found > len(in_use) / stride / 3


@pytest.mark.parametrize("remedy", ["in place", "removed"])
@pytest.mark.parametrize("damage", [lambda wal: b"", lambda wal: wal[:-9] + b"x" + wal[-8:]], ids=["lost", "flipped"])
def test_a_damaged_wal_does_not_quietly_take_back_a_vote(path, monkeypatch, damage, remedy):
    with closing(SqliteLog.open(path, "one")) as log:
        log.write(replace(STATE, term=3, voted_for="c"), [])
        killed = as_after_a_kill(path)
    wal = killed.with_name("log.db-wal")
    wal.write_bytes(damage(wal.read_bytes()))
    if remedy == "removed":
        monkeypatch.setattr(SqliteLog, "_check_nothing_forgotten", lambda self: None)
        assert load(killed)[0].voted_for == "b"
    else:
        with pytest.raises(Corrupt, match="last 1 writes are gone"):
            load(killed)


@pytest.mark.parametrize("content", [b"", bytes(20), b"\xff" * 7])
def test_whatever_a_power_cut_leaves_of_the_unsynced_mark_is_harmless(path, content):
    path.with_name("log.db-seen").write_bytes(content)
    assert load(path) == (STATE, ENTRIES)


@pytest.mark.parametrize("remedy", ["in place", "removed"])
def test_a_kill_during_compaction_leaves_the_old_log_or_the_new(path, monkeypatch, remedy):
    if remedy == "removed":
        monkeypatch.setattr(log_module, "_BEGIN", "SELECT 1")
    state, entries = replace(STATE, base=(6, 1), last_index=9), [(b"new", 9, 2)]
    kills = []
    with closing(SqliteLog.open(path, "one")) as log:
        log._driver.set_trace_callback(lambda statement: kills.append(as_after_a_kill(path)))
        log.write(state, entries)
        assert load(as_after_a_kill(path)) == (state, ENTRIES[6:8] + entries)
    if remedy == "removed":
        with pytest.raises(Corrupt):
            load(kills[2])
    else:
        assert [load(kill) for kill in kills] == [(STATE, ENTRIES)] * 6


def test_after_a_full_disk_it_takes_no_write_until_reopened_and_is_intact(path):
    with closing(SqliteLog.open(path, "one")) as log:
        log._driver.execute("PRAGMA max_page_count = 5")
        with pytest.raises(DiskFull):
            log.write(replace(STATE, last_index=11), [(bytes(100_000), 11, 2)])
        with pytest.raises(StorageError, match="open it again"):
            log.write(STATE, [])
    assert load(path) == (STATE, ENTRIES)


def test_format_1_stays_readable(tmp_path):
    change(
        tmp_path / "log.db",
        """
        PRAGMA application_id = 1213426791; PRAGMA user_version = 1;
        CREATE TABLE state (cluster_id, store_id, writes, term, voted_for, base_index, base_term, last_index,
                            commit_index, rejoining, checksum);
        CREATE TABLE entries (log_index INTEGER PRIMARY KEY, term, checksum, data);
        INSERT INTO state VALUES ('one', 9, 3, 2, 'b', 4, 1, 5, 4, 0, 947923660);
        INSERT INTO entries VALUES (5, 2, 2357366578, x'6869');
        """,
    )
    assert load(tmp_path / "log.db") == (LogState(2, "b", (4, 1), 5, 4), [(b"hi", 5, 2)])


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize(("synchronous", "syncs"), [(database.SYNCHRONOUS, True), ("OFF", False)])
def test_each_write_is_synced_before_it_returns(path, synchronous, syncs):
    program = f"""
import os, pathlib, sys
from hasched_raft import LogState
from hasched_storage import database, log
database.SYNCHRONOUS = {synchronous!r}
store = log.SqliteLog.open(pathlib.Path(sys.argv[1]), "one")
for term in range(3, 8):
    store.write(LogState(term, last_index=10), [])
    os.write(1, b"returned")
"""
    command = ["strace", "-y", "-e", "trace=fsync,fdatasync,write", sys.executable, "-c", program, path]
    trace = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    if "ptrace" in trace.lower():
        pytest.skip("tracing is not permitted here")
    before_each = trace.split('"returned"')[:-1]
    assert [bool(re.search(r"sync\(\d+<.*-wal>\)", calls)) for calls in before_each] == [syncs] * 5
