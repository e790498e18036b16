"""A controller's files in memory: the raft log, and the snapshot as the same JSON rows that SQLite would hold.

As with the real stores, a write is all or nothing and is durable once it has happened. One that is still under way when
its process dies never happens.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, TypeVar

import msgspec

from hasched.model.jobs import Job, Ranges
from hasched.persistence.history import History, HistoryFilter
from hasched.state import Changes, State
from hasched.state.elements import compact_element, last_id
from hasched.state.rows import TABLES, Header
from hasched_raft import LogState, LogStore, Position, SnapshotSink
from hasched_raft.memory import MemoryLog, MemorySink, MemorySource
from hasched_storage.errors import Corrupt, DiskFull

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {name: msgspec.json.Decoder(row) for name, (_, row) in TABLES.items()}


class _Snapshot(msgspec.Struct):
    position: tuple[int, int] = (0, 0)
    header: bytes = b"{}"
    tables: dict[str, dict[Any, bytes]] = msgspec.field(default_factory=lambda: {name: {} for name in TABLES})
    history: dict[int, bytes] = {}
    texts: dict[str, bytes] = {}
    """Every blob that was ever written, as the history keeps them."""

    def load(self) -> State:
        state = State(msgspec.json.decode(self.header, type=Header))
        for name, rows in self.tables.items():
            state.load(name, [(key, _DECODERS[name].decode(rows[key])) for key in sorted(rows)])
        return state


class MemoryDisk:
    def __init__(self, first: State, position: Position) -> None:
        self.damaged = False
        self.written = 0
        """The `entries` of the header on disk."""
        self.snapshot = _Snapshot()
        self.history = _History(self)
        self._full = False
        self._log = MemoryLog(LogState(position.term, None, position, position.index, position.index))
        self.write(first.capture(), position)

    @property
    def rejoining(self) -> bool:
        return self.damaged or self._log.state.rejoining

    def fill(self, full: bool) -> None:
        self._full = full
        self._log.error = DiskFull("the disk is full") if full else None

    def wipe(self) -> None:
        self.damaged, self.snapshot, self._log = False, _Snapshot(), MemoryLog(LogState(rejoining=True))
        self.fill(self._full)

    def copy(self) -> tuple[_Snapshot, MemoryLog]:
        return deepcopy(self.snapshot), deepcopy(self._log)

    def put_back(self, copy: tuple[_Snapshot, MemoryLog]) -> None:
        self.snapshot, self._log = copy
        self.fill(self._full)

    def open(self) -> tuple[LogStore, State, Position]:
        if self.damaged:
            raise Corrupt("a row does not match its checksum")
        state = self.snapshot.load()
        self.written = state.header.entries
        self.history.forget()
        return self._log, state, Position(*self.snapshot.position)

    def close(self) -> None:
        pass

    def set_aside(self) -> None:
        self.wipe()

    def note(self, changes: Changes) -> None:
        self.history.note(changes)

    def write(self, changes: Changes, position: Position) -> None:
        self._need_room()
        snapshot = self.snapshot
        snapshot.position = position
        if changes.header is None:
            return
        snapshot.header, self.written = _encode(changes.header), changes.header.entries
        snapshot.texts.update((name, _encode(text)) for name, text in changes.texts.items())
        for name, stored in snapshot.tables.items():
            for key, row in changes.stored_rows(name).items():
                if row is None:
                    stored.pop(key, None)
                else:
                    stored[key] = _encode(row)
        for id_, job in changes.archived.items():
            snapshot.tables["jobs"].pop(id_, None)
            snapshot.history[id_] = _encode(job)

    def texts(self, names: Sequence[str]) -> dict[str, str]:
        stored = self.snapshot.texts
        return {name: _DECODERS["blobs"].decode(stored[name]) for name in names if name in stored}

    def free_bytes(self) -> int:
        return 0 if self._full else 2**40

    def export(self) -> MemorySource:
        self._need_room()
        return MemorySource(msgspec.msgpack.encode(self.snapshot), self.snapshot.position)

    def receive(self) -> MemorySink:
        self._need_room()
        return MemorySink()

    def install(self, received: SnapshotSink, position: Position) -> State:
        assert isinstance(received, MemorySink) and received.finished
        self._need_room()
        snapshot = msgspec.msgpack.decode(bytes(received.data), type=_Snapshot)
        assert snapshot.position == position
        state = snapshot.load()
        self.snapshot, self.written = snapshot, state.header.entries
        return state

    def _need_room(self) -> None:
        if self._full:
            raise DiskFull("the disk is full")


class _History(History):
    """The product's account of what is not yet written, with a dictionary in place of its queries."""

    def __init__(self, disk: MemoryDisk) -> None:
        super().__init__(disk)  # type: ignore[arg-type]
        self._disk = disk

    def _all(self) -> dict[int, Job]:
        return {id_: _DECODERS["jobs"].decode(row) for id_, row in self._disk.snapshot.history.items()} | self._recent()

    def _find(self, id_: int) -> Job | None:
        if job := self._recent().get(id_):
            return job
        if row := self._disk.snapshot.history.get(id_):
            return _DECODERS["jobs"].decode(row)  # type: ignore[no-any-return]
        return next((compact_element(job, id_) for job in self._all().values() if job.id < id_ <= last_id(job)), None)

    def jobs(self, ids: Sequence[int], keep: Callable[[Job], T]) -> dict[int, T]:
        return {id_: keep(job) for id_ in ids if (job := self._find(id_))}

    def page(
        self, wanted: HistoryFilter, after: int | None = None, limit: int = 100, descending: bool = False
    ) -> list[Job]:
        assert not descending, "no client of the load lists backwards"
        return [job for id_, job in sorted(self._all().items()) if id_ > (after or 0) and wanted.matches(job)][:limit]

    def _outcomes(
        self, ids: list[int], keep: Callable[[Job], T], done: dict[int, Ranges]
    ) -> tuple[dict[int, T], dict[int, Ranges]]:
        assert not done, "no job of the load follows an array element by element"
        return self.jobs(ids, keep), done
