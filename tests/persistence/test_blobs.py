"""Scripts and environments are kept on disk, and only their sizes and sums in memory."""

import asyncio
import tracemalloc
from contextlib import closing
from hashlib import blake2b
from zlib import crc32

import msgspec
import pytest

from hasched.controller.replication import fsm
from hasched.model import commands as c
from hasched.persistence.disk import FolderDisk
from hasched.persistence.snapshots import Snapshots
from hasched.state import Changes, digest
from hasched.state.blobs import blob_of
from hasched_storage import snapshot, snapshot_schema
from hasched_storage.errors import Corrupt
from tests.state.harness import START, entry, spec
from tests.state.stored import Stored

BLOBS = snapshot_schema.metadata.tables["blobs"]


def with_script(name, text):
    return c.Submit((c.Submission(spec(), script=name),), {name: text})


def test_the_sums_are_those_of_a_replica_that_keeps_the_text():
    text = 'é\n"\U0001f600'
    blob, encode = blob_of("n", text), msgspec.json.encode
    assert blob.crc == crc32(encode(("n", text)), crc32(b"blobs"))
    assert blob.digest == int.from_bytes(blake2b(encode(("blobs", "n", text)), digest_size=16).digest())


def test_neither_applying_nor_loading_keeps_a_text(tmp_path):
    with closing(Stored(tmp_path / "s.db", check=False)) as m:
        m.save()
        tracemalloc.start()
        try:
            for number in range(40):
                m.ok(with_script(str(number), f"{number:05}" * 100_000), "ann")
                m.save()
                m.log[-1], m.changes = b"", Changes()
            with Snapshots(m.path) as other:
                loaded = other.load()[0]
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert held < 4e6
        assert (loaded.checksum, digest(loaded)) == (m.state.checksum, digest(m.state))
        assert m.snapshots.texts(["7", "none"]) == {"7": "00007" * 100_000}


def test_a_scan_takes_large_rows_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_SCAN_BYTES", 50_000)
    with closing(Stored(tmp_path / "s.db", check=False)) as m:
        for number in range(60):
            m.ok(with_script(f"{number:02}", "x" * (1 if number < 30 else 60_000 if number == 45 else 20_000)), "ann")
        m.save()
        with m.snapshots.file.reading() as reader:
            chunks = list(reader.scan(BLOBS))
    assert sum(len(chunk.keys) for chunk in chunks) == 60
    assert max(sum(map(len, chunk.records)) for chunk in chunks if len(chunk.keys) > 1) <= 50_000


@pytest.fixture
def disk(tmp_path):
    with closing(FolderDisk(tmp_path, "cluster")) as disk:
        yield disk


def machine_on(disk):
    _, state, position = disk.open()
    return fsm.StateMachine(disk, state, position, lambda *_: None, lambda *_: None, lambda _: None)


async def test_a_text_can_be_read_before_while_and_after_it_is_written(disk):
    machine = machine_on(disk)
    machine.apply(1, 1, entry(START, 0.0, c.Call(with_script("a", "ls"), "ann")))
    saving = asyncio.create_task(machine.save())
    while not saving.done():
        assert await machine.texts(["a"]) == {"a": "ls"}
        await asyncio.sleep(0)
    assert (machine.unsaved_texts(["a"]), await machine.texts(["a", "b"])) == ({}, {"a": "ls"})
    with disk.snapshots.file.writing() as writer:
        writer.delete(BLOBS, ["a"])
    with pytest.raises(Corrupt, match="has lost"):
        await machine.texts(["a"])


async def test_much_log_is_saved_before_the_interval_is_over(disk, monkeypatch):
    monkeypatch.setattr(fsm, "EARLY_SAVE_BYTES", 10_000)
    machine, compacted = machine_on(disk), asyncio.Queue()
    saving = asyncio.create_task(machine.keep_saving(3600, compacted.put_nowait))
    machine.apply(1, 1, entry(START, 0.0, c.Call(with_script("a", "x" * 10_000), "ann")))
    assert await asyncio.wait_for(compacted.get(), 30) == 1
    saving.cancel()


def test_dropping_a_text_does_not_write_it_again(tmp_path):
    with closing(Stored(tmp_path / "s.db", check=False)) as m:
        m.ok(with_script("a", "x" * 2_000_000), "ann")
        m.save()
        m.snapshots.file.open()
        with m.snapshots.file.writing() as writer:
            writer.delete(BLOBS, ["a"])
        assert 0 < (tmp_path / "s.db-wal").stat().st_size < 200_000
