"""The replicated state on disk: from `Changes` to rows of the snapshot database, and from those rows to a `State`.

A write covers the changed rows, the jobs that left memory, usage, retention and the log position in one transaction,
so its cost follows what changed. Every method blocks, and reports trouble as a `StorageError`. The file's version is
the cluster's level, so that a release which would misread its records refuses it.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from hasched.model import levels
from hasched.model.jobs import Job
from hasched.persistence.abridging import LARGE_BYTES, abridged
from hasched.persistence.retention import Purger
from hasched.persistence.texts import HistoryTexts
from hasched.state import Changes, State
from hasched.state.rows import TABLES, Header
from hasched_storage import database, usage
from hasched_storage import snapshot_schema as schema
from hasched_storage.errors import Corrupt, StorageError, WrongCluster
from hasched_storage.snapshot import Reader, Row, SnapshotFile, Writer, among

FORMAT = replace(schema.FORMAT, newest=levels.LEVEL)
MAX_PURGED = 50_000
"""How many more jobs one write may drop from the history than it adds."""

_encode = msgspec.json.Encoder().encode
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {name: msgspec.json.Decoder(row) for name, (_, row) in TABLES.items()}


def decode_rows(reader: Reader, table: str, records: list[bytes]) -> list[Any]:
    try:
        return _DECODERS[table].decode_lines(b"\n".join(records))
    except msgspec.DecodeError as error:
        raise reader.damaged(f"a record of {table} cannot be read: {error}") from None


def stored_rows(reader: Reader, table: str) -> Iterator[tuple[Any, Any]]:
    for chunk in reader.scan(schema.metadata.tables[table]):
        yield from zip(chunk.keys, decode_rows(reader, table, chunk.records), strict=True)


def header_of(reader: Reader) -> Header:
    return msgspec.json.decode(reader.meta.header, type=Header)


def verify_file(path: Path) -> tuple[int, int]:
    """Checks every page and row of a closed snapshot, and returns its index and term."""
    with closing(SnapshotFile(path, FORMAT, read_only=True)) as file:
        file.open()
        with file.reading() as reader:
            reader.verify()
            return reader.meta.index, reader.meta.term


class Snapshots:
    def __init__(self, path: Path, cluster_id: str | None = None, *, read_only: bool = False) -> None:
        """Opens nothing until `load`. Without a cluster id, any cluster's file is accepted."""
        self.path = path
        self.cluster_id = cluster_id
        self.file = SnapshotFile(path, FORMAT, read_only=read_only)
        self._purger = Purger()
        self._texts = HistoryTexts()
        self.written = 0
        """The `entries` of the header on disk."""

    def __enter__(self) -> "Snapshots":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def bootstrap(path: Path, cluster_id: str, origin: State | Path, index: int, term: int) -> None:
        """Writes a new file, from a state or from a closed snapshot. `State()` at (0, 0) makes an empty member."""
        draft = path.with_name(path.name + ".draft")
        with database.translate_errors(path):
            if path.exists():
                raise StorageError(f"cannot create the snapshot {path}: it exists already")
            database.remove_database(draft)
            if isinstance(origin, State):
                SnapshotFile.create(draft, cluster_id)
            else:
                draft.touch(mode=0o600)
                shutil.copyfile(origin, draft)
            with Snapshots(draft) as snapshots:
                snapshots.file.open()
                rows = origin.capture() if isinstance(origin, State) else Changes()
                snapshots.write(rows, index, term, cluster_id=cluster_id)
        with Snapshots(path) as snapshots:
            snapshots.file.replace_with(draft)

    def load(self) -> tuple[State, int, int]:
        """Opens the file and verifies all of it. Returns the state with its index and term.

        Raises Corrupt, NewerFormat or WrongCluster, and leaves such a file as it is.
        """
        self.file.open()
        with self.file.reading() as reader:
            if self.cluster_id not in (None, reader.meta.cluster_id):
                raise WrongCluster(f"{self.path} belongs to cluster {reader.meta.cluster_id}, not {self.cluster_id}")
            reader.verify(skip=TABLES)
            state = State(header_of(reader))
            for name in TABLES:
                state.load(name, stored_rows(reader, name))
            self.written = state.header.entries
            return state, reader.meta.index, reader.meta.term

    def close(self) -> None:
        self.file.close()

    def write(self, changes: Changes, index: int, term: int, *, cluster_id: str | None = None) -> None:
        """`changes` must be all since the last write. A `cluster_id` gives the file to that cluster."""
        with self.file.writing() as writer:
            writer.meta.index, writer.meta.term = index, term
            writer.meta.cluster_id = cluster_id or writer.meta.cluster_id
            if changes.header is not None:
                writer.meta.header = msgspec.Raw(_encode(changes.header))
                writer.raise_version(changes.header.level)
                self._texts.keep(writer, changes, changes.header)
                _write_rows(writer, changes)
                self._purger.purge(writer, changes.header.retention, len(changes.archived) + MAX_PURGED)
                usage.record(writer, changes.spans, changes.header.steady_time)
        if changes.header is not None:
            self.written = changes.header.entries

    def texts(self, names: Sequence[str]) -> dict[str, str]:
        """Those of these scripts and environments that the file has, for the state or for the history."""
        found: dict[str, str] = {}
        with self.file.reading() as reader:
            for table in (schema.metadata.tables["blobs"], schema.history_texts):
                if (left := [name for name in names if name not in found]) and not reader.may_lack(table):
                    chunk = reader.fetch(table, among(table.c.key, left))
                    found.update(zip(chunk.keys, decode_rows(reader, "blobs", chunk.records), strict=True))
        return found

    def copy_to(self, path: Path) -> tuple[int, int]:
        """Returns the index and term of the copy. It is verified, so that damage here is found here."""
        self.file.copy_to(path)
        try:
            return verify_file(path)
        except BaseException:
            database.remove_database(path)
            raise

    def install(self, path: Path, position: tuple[int, int] | None = None) -> tuple[State, int, int]:
        """Verifies and loads a copy on the same file system, and only then moves it into place."""
        with Snapshots(path, self.cluster_id) as incoming:
            state, index, term = incoming.load()
            if position is not None and tuple(position) != (index, term):
                raise Corrupt(f"{path} is at index {index} of term {term}, not at {tuple(position)} as announced")
        self.file.replace_with(path)
        self.written = state.header.entries
        return state, index, term


def _write_rows(writer: Writer, changes: Changes) -> None:
    for name in TABLES:
        if name != "jobs" and (rows := changes.stored_rows(name)):
            table = schema.metadata.tables[name]
            writer.put(table, ((key, _encode(row)) for key, row in rows.items() if row is not None))
            writer.delete(table, [key for key, row in rows.items() if row is None])
    writer.put(schema.jobs, _job_rows(job for job in changes.jobs.values() if job.id not in changes.archived))
    writer.delete(schema.jobs, list(changes.archived))
    writer.put(schema.history, _job_rows(changes.archived.values(), abridge=True))


def _job_rows(jobs: Iterable[Job], *, abridge: bool = False) -> Iterator[Row]:
    for job in jobs:
        spec, elements = job.spec, job.array.size if job.array else 0
        columns = (job.state, job.user, spec.queue, spec.project, spec.name, job.parent, elements)
        if len(record := _encode(job)) > LARGE_BYTES and abridge:
            record = _encode(abridged(job))
        yield (job.id, *columns, job.submitted, job.ended, record)
