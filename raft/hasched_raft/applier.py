"""Feeds committed entries to the machine, a bounded slice at a time, outside any call into the library."""

import logging
from collections.abc import Callable

from hasched_raft.errors import ApplyFailed, Halt
from hasched_raft.member import Member
from hasched_raft.protocols import Machine, Position, SnapshotSink
from hasched_raft.requests import InFlight

log = logging.getLogger(__name__)


class Applier:
    def __init__(self, member: Member, machine: Machine, proposals: InFlight, applied: int) -> None:
        self._member = member
        self._machine = machine
        self._proposals = proposals
        self._installing = False
        self.applied = applied

    @property
    def has_work(self) -> bool:
        return not self._installing and self.applied < self._member.outbox.applicable

    def run_slice(self, clock: Callable[[], float]) -> None:
        limits = self._member.context.limits
        until = clock() + limits.apply_seconds
        for index in range(
            self.applied + 1, min(self._member.outbox.applicable, self.applied + limits.apply_entries) + 1
        ):
            data, _, term = self._member.journal.entry(index)
            result, error = self._apply(index, term, data)
            self.applied = index
            self._proposals.applied(index, term, result, error)
            if clock() >= until:
                return

    def _apply(self, index: int, term: int, data: bytes) -> tuple[object, ApplyFailed | None]:
        try:
            return self._machine.apply(index, term, data), None
        except (Halt, MemoryError, OSError):
            raise
        except Exception as cause:
            # Every replica meets the same exception, and so would every restart: stopping would end the cluster.
            log.exception("applying entry %d failed", index)
            error = ApplyFailed(f"applying entry {index} raised {type(cause).__name__}")
            error.__cause__ = cause
            return None, error

    async def install(self, received: SnapshotSink, position: Position) -> None:
        """Replace the machine's state, unless entries have brought the log that far meanwhile."""
        if self._member.journal.covers(position):
            return
        self._installing = True
        try:
            await self._machine.install_snapshot(received, position)
            self._member.installed(position)
            self.applied = position.index
            if self._member.leadership is None:
                self._proposals.abandon("a snapshot replaced the log")
        finally:
            self._installing = False
