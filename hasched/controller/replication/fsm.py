"""The state machine as raft sees it: applies entries, and keeps the snapshot on disk a little behind them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Protocol

from hasched.persistence.history import History
from hasched.state import Changes, State, UnreadableEntry, apply
from hasched_raft import Halt, LogStore, Position, SnapshotSink, SnapshotSource
from hasched_storage.errors import Corrupt, StorageError

log = logging.getLogger(__name__)


class Disk(Protocol):
    """One member's files. Methods block, but for `note`, and report trouble as a `StorageError`."""

    @property
    def history(self) -> History: ...

    def open(self) -> tuple[LogStore, State, Position]: ...

    def close(self) -> None: ...

    def set_aside(self) -> None:
        """Moves the closed files away, so that the next `open` finds none."""

    def note(self, changes: Changes) -> None:
        """Keeps archived jobs readable until they are written."""

    def write(self, changes: Changes, position: Position) -> None: ...

    def export(self) -> SnapshotSource: ...

    def receive(self) -> SnapshotSink: ...

    def install(self, received: SnapshotSink, position: Position) -> State:
        """Verifies and loads what was received, and only then makes it the snapshot."""


class StateMachine:
    """The snapshot on disk, with `_unsaved` laid over it, is always the state at `position`.

    Raft may drop entries only up to what is saved. Writes and installs take turns under one lock, and after a write has
    failed none follows, since the changes that it held are in no later batch.
    """

    def __init__(
        self,
        disk: Disk,
        state: State,
        position: Position,
        on_applied: Callable[[int, Changes | None], None],
        on_loaded: Callable[[State, int], None],
        on_damage: Callable[[Corrupt], None],
    ) -> None:
        self.position = position
        self._disk = disk
        self._state = state
        self._on_applied, self._on_loaded, self._on_damage = on_applied, on_loaded, on_damage
        self._unsaved = Changes()
        self._saved = position
        self._failure: Exception | None = None
        self._behind = asyncio.Event()
        self._disk_lock = asyncio.Lock()
        self._busy: list[asyncio.Task[None]] = []

    def apply(self, index: int, term: int, data: bytes) -> object:
        try:
            results, changes = apply(self._state, data) if data else ([], None)
        except UnreadableEntry as error:
            raise Halt(f"this controller stops, since it cannot read entry {index} of the log: {error}") from None
        self.position = Position(index, term)
        if changes is not None:
            for fault in changes.faults:
                log.error("a command of entry %d failed and was undone: %s", index, fault)
            self._disk.note(changes)
            self._unsaved.merge(changes)
        self._behind.set()
        self._on_applied(index, changes)
        return results

    async def keep_saving(self, interval: float, compact: Callable[[int], None]) -> BaseException:
        """Returns the error that ends it."""
        while True:
            await self._behind.wait()
            await asyncio.sleep(interval)
            try:
                await self.save()
            except StorageError as error:
                return error
            compact(self._saved.index)

    async def save(self) -> None:
        # Shielded: once changes are taken for a write, a caller that gives up must not lose them or free the lock.
        await asyncio.shield(self._track(self._save()))

    async def _save(self) -> None:
        async with self._disk_lock:
            # After a failed write its changes are in no later batch, so no later batch may be written.
            if self._failure:
                raise self._failure
            self._behind.clear()
            if self.position != self._saved:
                changes, position, self._unsaved = self._unsaved, self.position, Changes()
                await self._on_disk(self._disk.write, changes, position)
                self._saved = position

    async def export_snapshot(self) -> SnapshotSource:
        await self.save()
        try:
            return await asyncio.get_running_loop().run_in_executor(None, self._disk.export)
        except Corrupt as error:
            self._on_damage(error)
            raise

    def receive_snapshot(self) -> SnapshotSink:
        return self._disk.receive()

    async def install_snapshot(self, received: SnapshotSink, position: Position) -> None:
        await asyncio.shield(self._track(self._install(received, position)))

    async def _install(self, received: SnapshotSink, position: Position) -> None:
        async with self._disk_lock:
            self._state = await asyncio.get_running_loop().run_in_executor(None, self._disk.install, received, position)
            self.position = self._saved = position
            self._unsaved = Changes()
        log.info("caught up from the leader's snapshot at index %d", position.index)
        self._on_loaded(self._state, position.index)

    async def close(self) -> None:
        """Waits for disk work that its caller gave up on."""
        await asyncio.gather(*self._busy, return_exceptions=True)

    async def _on_disk(self, work: Callable[..., None], *args: object) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(None, work, *args)
        except Exception as error:
            self._failure = error
            self._behind.set()
            raise

    def _track(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._busy.append(task)
        task.add_done_callback(self._busy.remove)
        return task
