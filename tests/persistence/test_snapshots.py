import random
import sqlite3
import threading
from contextlib import closing

import pytest

from hasched.persistence import snapshots
from hasched.persistence.disk import LOG_FILE, SNAPSHOT_FILE, FolderDisk
from hasched.persistence.history import HistoryFilter
from hasched.persistence.snapshots import Snapshots
from hasched.state import digest
from hasched_raft import Position
from hasched_storage import database
from hasched_storage.errors import Corrupt, NewerFormat, WrongCluster
from tests.state.harness import spec, submission
from tests.state.stored import Stored


@pytest.fixture
def m(tmp_path, monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 1)
    with closing(Stored(tmp_path / "source.db")) as m:
        m.ok(submission(*(spec(name=f"\u00e9\n{n}", comment="x" * (n % 5 * 1000)) for n in range(60))), "ann")
        for id_ in range(1, 6):
            m.run(id_)
        m.save()
        yield m


def load(path, cluster_id="cluster"):
    with Snapshots(path, cluster_id) as loading:
        return loading.load()


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_the_tables_are_readable(m):
    query = "SELECT key, state, user, json_extract(record, '$.exit_code') FROM history LIMIT 1"
    assert sql(m.path, query) == [(1, "done", "ann", 0)]
    assert sql(m.path, "SELECT key FROM workers") == [("w1",), ("w2",), ("w3",)]


def test_rows_that_together_pass_sqlites_longest_value_still_load(m, monkeypatch):
    """That is 1 GB, which a few hundred jobs with long commands reach."""
    connect = database._connect

    def with_low_limit(*arguments):
        connection = connect(*arguments)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 20_000)
        return connection

    monkeypatch.setattr(database, "_connect", with_low_limit)
    m.close()
    assert digest(load(m.path)[0].capture()) == digest(m.state.capture())
    sql(m.path, "UPDATE jobs SET record = replace(record, 'ann', 'bob') WHERE key = 30")
    with pytest.raises(Corrupt, match="is damaged"):
        load(m.path)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM jobs WHERE key = 30",
        "DELETE FROM history WHERE key = 2",
        "DELETE FROM workers",
        "DELETE FROM meta",
        "DELETE FROM usage_by_quarter",
        "UPDATE jobs SET record = replace(record, 'ann', 'bob') WHERE key = 30",
        "UPDATE history SET record = '' WHERE key = 2",
        "UPDATE workers SET key = 'w9' WHERE key = 'w1'",
        "UPDATE meta SET record = replace(record, '\"term\":1', '\"term\":2')",
        "DROP TABLE tokens",
    ],
)
def test_a_changed_or_lost_row_is_found(m, damage):
    m.close()
    sql(m.path, damage)
    with pytest.raises(Corrupt, match="is damaged"):
        load(m.path)


def test_a_row_that_missed_a_write_is_found(m):
    ((checksum, record),) = sql(m.path, "SELECT checksum, record FROM jobs WHERE key = 6")
    m.start(6)
    m.save()
    with closing(sqlite3.connect(m.path)) as connection, connection:
        connection.execute("UPDATE jobs SET checksum = ?, record = ? WHERE key = 6", (checksum, record))
    with pytest.raises(Corrupt, match="jobs should hold"):
        load(m.path)


def test_zeroed_blocks_never_load_as_another_state(m, tmp_path):
    m.snapshots.copy_to(copy := tmp_path / "copy.db")
    good, found, rng = copy.read_bytes(), 0, random.Random(1)
    for number in range(40):
        size = rng.choice((512, 4096))
        at = rng.randrange(len(good) // size) * size
        (path := tmp_path / f"{number}.db").write_bytes(good[:at] + bytes(size) + good[at + size :])
        try:
            assert digest(load(path)[0]) == digest(m.state)
        except Corrupt:
            found += 1
    assert found > 20


def test_another_clusters_file_and_a_newer_one_are_refused_untouched(m):
    m.close()
    with pytest.raises(WrongCluster):
        load(m.path, "another")
    sql(m.path, "PRAGMA user_version = 99")
    before = m.path.read_bytes()
    with pytest.raises(NewerFormat):
        load(m.path)
    assert m.path.read_bytes() == before


def test_a_write_that_fails_leaves_the_last_one(m, monkeypatch):
    before = (digest(m.state), len(m.log))
    m.run(6)
    monkeypatch.setattr(snapshots.usage, "record", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        m.save()
    state, index, _ = load(m.path)
    assert (digest(state), index) == before


def test_a_copy_taken_during_writes_is_one_moment(m, tmp_path):
    digests, copies = {len(m.log): digest(m.state)}, [tmp_path / f"copy{n}.db" for n in range(3)]
    copier = threading.Thread(target=lambda: list(map(m.snapshots.copy_to, copies)))
    copier.start()
    for id_ in range(6, 16):
        m.run(id_)
        m.save()
        digests[len(m.log)] = digest(m.state)
    copier.join()
    for state, index, _ in map(load, copies):
        assert digest(state) == digests[index]
    assert copies[0].stat().st_mode & 0o777 == 0o600


class TestFolder:
    @pytest.fixture
    def disk(self, tmp_path):
        (tmp_path / "c1").mkdir()
        with closing(FolderDisk(tmp_path / "c1", "cluster")) as disk:
            store, state, position = disk.open()
            assert (store.load()[0].rejoining, state.jobs, position) == (True, {}, (0, 0))
            yield disk

    def send(self, disk, data, position):
        with closing(disk.receive()) as sink:
            sink.write(data)
            sink.finish()
            return disk.install(sink, Position(*position))

    def test_an_empty_member_takes_a_snapshot_with_its_history_and_can_pass_it_on(self, m, disk, tmp_path):
        position = m.snapshots.copy_to(tmp_path / "copy.db")
        assert digest(self.send(disk, (tmp_path / "copy.db").read_bytes(), position)) == digest(m.state)
        assert [job.id for job in disk.history.page(HistoryFilter())] == [1, 2, 3, 4]
        with closing(disk.export()) as source:
            assert not any((disk.folder / "transfers").iterdir())
            assert digest(self.send(disk, source.read(0, source.size), source.position)) == digest(m.state)

    def test_a_bad_transfer_changes_nothing(self, m, disk, tmp_path):
        position = m.snapshots.copy_to(tmp_path / "copy.db")
        good = (tmp_path / "copy.db").read_bytes()
        for data, announced in ((good[:-5000], position), (b"", position), (good, (99, 1))):
            with pytest.raises(Corrupt):
                self.send(disk, data, announced)
        assert (disk.history.job(1), list((disk.folder / "transfers").iterdir())) == (None, [])

    def test_one_store_without_the_other_is_set_aside(self, disk):
        for name in (LOG_FILE, SNAPSHOT_FILE, LOG_FILE):
            disk.close()
            (disk.folder / name).unlink()
            with pytest.raises(Corrupt, match="is missing"):
                disk.open()
            disk.close()
            disk.set_aside()
            assert disk.open()[2] == (0, 0)
        assert len(list((disk.folder / "damaged").iterdir())) == 2
