"""The journal's file. Appends go to the page cache at once; one thread syncs, so each sync covers a batch.

After a failed write or sync the file's content is unknown, so it is rewritten whole from the ledger. A reserve file is
given up to make room for that, and the worker takes no work until the reserve is back.
"""

import contextlib
import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from hasched.node.datadir import write_file
from hasched.worker.keeper.journal.records import JournalState, Line, encode, replay
from hasched.worker.waiting import Threads

log = logging.getLogger(__name__)

JOURNAL_FILE = "journal"
RESERVE_FILE = "journal.reserve"
RESERVE_BYTES = 4 << 20
COMPACT_AFTER = 8 << 20


def load_ledger(folder: Path) -> JournalState:
    path = folder / JOURNAL_FILE
    data = path.read_bytes() if path.exists() else b""
    ledger, sound = replay(data)
    if not sound:
        if data:
            log.error("%s is damaged; what can be read is kept under a new journal id", path)
            with contextlib.suppress(OSError):
                write_file(path.with_suffix(".damaged"), data)
        ledger.id = secrets.token_hex(8)
    return ledger


class JournalFile:
    def __init__(
        self, folder: Path, ledger: JournalState, synced: Callable[[int], None], stalled: Callable[[str], None]
    ) -> None:
        """Raises `OSError` where the file cannot be written at all."""
        self._path = folder / JOURNAL_FILE
        self._reserve = folder / RESERVE_FILE
        self._ledger = ledger
        self._synced = synced
        self._stalled = stalled
        self._thread = Threads(1, ready=1)
        self._descriptor = -1
        self._growth = 0
        self._written = 0
        self._durable = 0
        self._syncing = False
        self._broken = False
        self.trouble = ""
        """Why the worker can take no work, for as long as that is so."""
        self._rewrite()
        self._keep_reserve()

    @property
    def deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def append(self, lines: list[Line], ticket: int) -> None:
        """The ledger already has these lines."""
        self._written = max(self._written, ticket)
        if not self._broken:
            data = encode(lines)
            self._growth += len(data)
            try:
                while data:
                    data = data[os.write(self._descriptor, data) :]
            except OSError as error:
                self._break(error)
        self._advance()

    def tend(self) -> None:
        """Tries again after trouble."""
        self._advance()
        if self.trouble and not self._broken:
            self._keep_reserve()

    def _advance(self) -> None:
        if self._syncing:
            return
        if (self._broken or self._growth > COMPACT_AFTER) and not self.deleted:
            try:
                self._rewrite()
            except OSError as error:
                self._break(error)
                self._stalled(self.trouble)
            else:
                self._reached(self._written)
        elif self._written > self._durable and not self._broken:
            self._syncing, ticket = True, self._written
            done = self._thread.run(lambda: os.fdatasync(self._descriptor))
            done.add_done_callback(lambda done: self._after_sync(done.exception(), ticket))

    def _after_sync(self, error: BaseException | None, ticket: int) -> None:
        self._syncing = False
        if error:
            self._break(error)
        else:
            self._reached(ticket)
        self._advance()

    def _reached(self, ticket: int) -> None:
        self._durable = ticket
        self._synced(ticket)

    def _break(self, error: BaseException) -> None:
        if not self._broken:
            log.error("cannot write %s: %s", self._path, error)
        self._broken = True
        self.trouble = f"the worker cannot write its journal: {getattr(error, 'strerror', error)}"

    def _rewrite(self) -> None:
        data = encode(self._ledger.lines())
        try:
            write_file(self._path, data)
        except OSError:
            self._reserve.unlink(missing_ok=True)
            self.trouble = self.trouble or "the worker's disk is full"
            write_file(self._path, data)
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._growth, self._broken = descriptor, 0, False

    def _keep_reserve(self) -> None:
        try:
            with self._reserve.open("ab") as file:
                if file.tell() < RESERVE_BYTES:
                    # With as much again to spare, or the reserve itself would fill the disk.
                    os.posix_fallocate(file.fileno(), 0, 2 * RESERVE_BYTES)
                    file.truncate(RESERVE_BYTES)
            self.trouble = ""
        except OSError as error:
            with contextlib.suppress(OSError):
                self._reserve.unlink()
            self.trouble = f"the worker cannot write to {self._path.parent}: {error.strerror}"
