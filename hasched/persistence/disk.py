"""A controller's folder: the raft log, the snapshot, and copies of the snapshot on their way in or out.

The two stores only make sense together. Where one is missing the other is set aside, and the member rejoins empty.
"""

import itertools
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from hasched.persistence.blinding import copy_blinded
from hasched.persistence.history import History
from hasched.persistence.snapshots import Snapshots
from hasched.state import Changes, State
from hasched_raft.protocols import LogStore, Position, SnapshotSink
from hasched_storage import database
from hasched_storage.database import translate_errors
from hasched_storage.errors import Corrupt
from hasched_storage.log import SqliteLog

LOG_FILE = "raft.db"
SNAPSHOT_FILE = "snapshot.db"
TRANSFERS = "transfers"
DAMAGED = "damaged"
KEEP_DAMAGED = 2
DIVERGED = "diverged"


def dated_folder(parent: Path) -> Path:
    now = time.time_ns()
    return parent / f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(now // 10**9))}.{now % 10**9:09d}"


class Outgoing:
    """A copy of the snapshot. It has no name any more, so its room is freed however this process ends."""

    def __init__(self, path: Path, position: tuple[int, int]) -> None:
        self.position = position
        self._path = path
        with translate_errors(path):
            self._file = path.open("rb")
            self.size = path.stat().st_size
            database.remove_database(path)

    def read(self, offset: int, size: int) -> bytes:
        with translate_errors(self._path):
            return os.pread(self._file.fileno(), size, offset)

    def close(self) -> None:
        self._file.close()


class Incoming:
    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_errors(path):
            path.touch(mode=0o600)
            self._file = path.open("wb")

    def write(self, data: bytes) -> None:
        with translate_errors(self.path):
            self._file.write(data)

    def finish(self) -> None:
        with translate_errors(self.path):
            self._file.close()
            database.sync_path(self.path)

    def close(self) -> None:
        with translate_errors(self.path):
            try:
                self._file.close()
            finally:
                database.remove_database(self.path)


class FolderDisk:
    def __init__(self, folder: Path, cluster_id: str) -> None:
        self.folder = folder
        self.cluster_id = cluster_id
        self.snapshots = Snapshots(folder / SNAPSHOT_FILE, cluster_id)
        self.history = History(self.snapshots)
        self._log: SqliteLog | None = None
        self._transfers = itertools.count(1)
        self._aside = DAMAGED

    def open(self) -> tuple[LogStore, State, Position]:
        log, snapshot = self.folder / LOG_FILE, self.folder / SNAPSHOT_FILE
        with translate_errors(self.folder):
            if log.exists() != snapshot.exists():
                raise Corrupt(f"{snapshot if log.exists() else log} is missing")
            shutil.rmtree(self.folder / TRANSFERS, ignore_errors=True)
            if not snapshot.exists():
                Snapshots.bootstrap(snapshot, self.cluster_id, State(), 0, 0)
        state, index, term = self.snapshots.load()
        self.history.forget()
        self._log = SqliteLog.open(log, self.cluster_id)
        return self._log, state, Position(index, term)

    def close(self) -> None:
        log, self._log = self._log, None
        try:
            self.snapshots.close()
        finally:
            if log is not None:
                log.close()

    def keep_for_good(self) -> None:
        """The next files to be set aside are sound, and hold what no other controller has."""
        self._aside = DIVERGED

    def set_aside(self) -> None:
        with translate_errors(self.folder):
            for old in sorted((self.folder / DAMAGED).glob("*"), reverse=True)[KEEP_DAMAGED - 1 :]:
                shutil.rmtree(old, ignore_errors=True)
        target = dated_folder(self.folder / self._aside)
        for name in (LOG_FILE, SNAPSHOT_FILE):
            database.set_aside(self.folder / name, target)
        self._aside = DAMAGED

    def note(self, changes: Changes) -> None:
        self.history.note(changes)

    def write(self, changes: Changes, position: Position) -> None:
        self.snapshots.write(changes, position.index, position.term)

    def texts(self, names: Sequence[str]) -> dict[str, str]:
        return self.snapshots.texts(names)

    def free_bytes(self) -> int:
        with translate_errors(self.folder):
            return shutil.disk_usage(self.folder).free

    def export(self) -> Outgoing:
        path = self._transfer_path()
        return Outgoing(path, self.snapshots.copy_to(path))

    def export_blinded(self) -> Outgoing:
        path = self._transfer_path()
        return Outgoing(path, copy_blinded(self.snapshots, path))

    def receive(self) -> Incoming:
        return Incoming(self._transfer_path())

    def install(self, received: SnapshotSink, position: Position) -> State:
        assert isinstance(received, Incoming)
        return self.snapshots.install(received.path, position)[0]

    def _transfer_path(self) -> Path:
        with translate_errors(self.folder):
            (self.folder / TRANSFERS).mkdir(mode=0o700, exist_ok=True)
        return self.folder / TRANSFERS / f"{next(self._transfers)}.db"


BOOTSTRAP_INDEX, BOOTSTRAP_TERM = 1, 1
