"""The replicated state on disk: from `Changes` to rows of the snapshot database, and from those rows to a `State`.

A write covers the changed rows, the jobs that left memory, usage, retention and the log position in one transaction,
so its cost follows what changed. Every method blocks, and reports trouble as a `StorageError`. The file's version is
the cluster's level, so that a release which would misread its records refuses it.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from hasched.model import levels
from hasched.model.jobs import Job
from hasched.state import Changes, State
from hasched.state.rows import TABLES, Header
from hasched_storage import database, usage
from hasched_storage import snapshot_schema as schema
from hasched_storage.errors import Corrupt, StorageError, WrongCluster
from hasched_storage.snapshot import Reader, Row, SnapshotFile, Writer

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


def _stored_rows(reader: Reader, table: str) -> Iterator[tuple[Any, Any]]:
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
                state.load(name, _stored_rows(reader, name))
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
                _write_rows(writer, changes)
                _apply_retention(writer, changes.header, len(changes.archived) + MAX_PURGED)
                usage.record(writer, changes.spans, changes.header.steady_time)
        if changes.header is not None:
            self.written = changes.header.entries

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
        if name != "jobs" and (rows := getattr(changes, name)):
            table = schema.metadata.tables[name]
            writer.put(table, ((key, _encode(row)) for key, row in rows.items() if row is not None))
            writer.delete(table, [key for key, row in rows.items() if row is None])
    writer.put(schema.jobs, _job_rows(job for job in changes.jobs.values() if job.id not in changes.archived))
    writer.delete(schema.jobs, list(changes.archived))
    writer.put(schema.history, _job_rows(changes.archived.values()))


def _job_rows(jobs: Iterable[Job]) -> Iterator[Row]:
    for job in jobs:
        spec, elements = job.spec, job.array.size if job.array else 0
        columns = (job.state, job.user, spec.queue, spec.project, spec.name, job.parent, elements)
        yield (job.id, *columns, job.submitted, job.ended, _encode(job))


def _apply_retention(writer: Writer, header: Header, most: int) -> None:
    history, retention = schema.history, header.retention
    writer.delete_first(history, history.c.ended, most, history.c.ended < retention.since)
    if retention.most is not None and (excess := writer.meta.tallies[history.name][0] - retention.most) > 0:
        writer.delete_first(history, history.c.ended, min(excess, most))
