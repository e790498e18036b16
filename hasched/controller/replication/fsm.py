"""The state machine as raft sees it: applies entries, and keeps the snapshot on disk a little behind them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Protocol

from hasched.persistence.history import History
from hasched.state import Changes, State, UnreadableEntry, apply
from hasched_raft import Halt, LogStore, Position, SnapshotSink, SnapshotSource
from hasched_storage.errors import Corrupt, StorageError

log = logging.getLogger(__name__)

EARLY_SAVE_BYTES = 16 << 20
"""So much log is saved without waiting for the interval, since it and its texts are in memory until then."""
TEXT_THREADS = 2
"""Reads share their threads with the writing of snapshots, which must always find one free."""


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

    def texts(self, names: Sequence[str]) -> dict[str, str]:
        """Those of these scripts and environments that have been written."""

    def free_bytes(self) -> int: ...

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
        self._unsaved_bytes = 0
        self._texts_in_writing: dict[str, str] = {}
        self._text_threads = asyncio.Semaphore(TEXT_THREADS)
        self._far_behind = asyncio.Event()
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
        self._unsaved_bytes += len(data)
        if self._unsaved_bytes >= EARLY_SAVE_BYTES:
            self._far_behind.set()
        self._on_applied(index, changes)
        return results

    def unsaved_texts(self, names: Sequence[str]) -> dict[str, str]:
        sources = self._texts_in_writing, self._unsaved.texts
        return {name: texts[name] for texts in sources for name in names if name in texts}

    async def texts(self, names: Sequence[str]) -> dict[str, str]:
        """At least those that the state has from the call to its return. A text leaves memory once it is on disk."""
        found, blobs = self.unsaved_texts(names), {name: self._state.blobs.get(name) for name in names}
        if rest := [name for name in names if name not in found]:
            async with self._text_threads:
                found |= await asyncio.get_running_loop().run_in_executor(None, self._disk.texts, rest)
        for name, blob in blobs.items():
            if name not in found and blob and blob is self._state.blobs.get(name):
                raise Corrupt(f"the snapshot has lost the script or environment {name}")
        return found

    async def keep_saving(self, interval: float, compact: Callable[[int], None]) -> BaseException:
        """Returns the error that ends it."""
        while True:
            await self._behind.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._far_behind.wait()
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
            self._far_behind.clear()
            if self.position != self._saved:
                changes, position, self._unsaved = self._unsaved, self.position, Changes()
                self._texts_in_writing, self._unsaved_bytes = changes.texts, 0
                await self._on_disk(self._disk.write, changes, position)
                self._saved, self._texts_in_writing = position, {}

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
