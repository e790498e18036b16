"""Batches calls into log entries.

An idle leader proposes a call on the loop's next turn. While an entry is in flight, calls gather and leave together,
so the batch size follows the load with no timer. An entry costs as much as ten calls, so another goes out meanwhile
only if it is large.

This is the only way into the log, so it is where the leader holds back: no call enters that a replica at the cluster's
level could not read in full.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from hasched.controller.replication.membership import encode_change
from hasched.model.cluster import ControllerSet
from hasched.model.commands import Call, Entry, Refusal, Result
from hasched.model.levels import Excess, excess_of, held_back
from hasched_raft import MAX_ENTRY_BYTES, ApplyFailed, OutcomeUnknown, RaftError

MAX_CALL_BYTES = MAX_ENTRY_BYTES - 4096
MAX_WAITING_BYTES = 64 * 2**20
# These bound the time for which applying one entry holds the loop.
BATCH_CALLS = 256
BATCH_BYTES = 256 * 1024
ENTRIES_IN_FLIGHT = 2
LARGE_BYTES = 32 * 1024

_encode = msgspec.json.Encoder().encode


class Unavailable(Exception):
    """The cluster cannot answer now. Unless `maybe_applied`, a write that met this had no effect."""

    def __init__(self, message: str, *, maybe_applied: bool = False) -> None:
        super().__init__(message)
        self.maybe_applied = maybe_applied


def refused(message: str) -> "asyncio.Future[Result]":
    future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
    _fail(future, Unavailable(message))
    return future


def _fail(future: "asyncio.Future[Result]", error: Unavailable) -> None:
    if not future.done():
        future.set_exception(error)
        # A caller may propose and not look: a change of leader tells it all that it needs.
        future.exception()


class Proposals:
    """The calls of one term of leadership. They enter the log in the order of `add`, and each gets one answer."""

    def __init__(
        self,
        propose: Callable[[bytes], "asyncio.Future[object]"],
        wall: Callable[[], float],
        level: int,
        below: Callable[[int], list[str]],
    ) -> None:
        """`below` names the other controllers that are not known to support a level."""
        self.level = level
        """What entries are written at. It may only rise, since the calls that wait were checked against it."""
        self._below = below
        self._propose = propose
        self._wall = wall
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[bytes, asyncio.Future[Result]]] = deque()
        self._waiting_bytes = 0
        self._in_flight = 0
        self._flush_due = False
        self._last_entry_at = self._loop.time()

    def add(self, call: Call) -> "asyncio.Future[Result]":
        data = _encode(held_back(call, self.level))
        if self._waiting_bytes + len(data) > MAX_WAITING_BYTES:
            return refused("the leader has too many writes waiting; try again shortly")
        future: asyncio.Future[Result] = self._loop.create_future()
        if refusal := self._refusal(call, data):
            future.set_result(refusal)
            return future
        self._waiting.append((data, future))
        self._waiting_bytes += len(data)
        self._flush_soon()
        return future

    def _refusal(self, call: Call, data: bytes) -> Refusal | None:
        if len(data) > MAX_CALL_BYTES:
            size = f"{len(data):,} bytes in the log, over the limit of {MAX_CALL_BYTES:,}"
            return Refusal("invalid", f"the request takes {size}; split it")
        try:
            excess = excess_of(call, data, self.level)
        except msgspec.ValidationError as error:
            return Refusal("invalid", f"the request is not valid: {error}")
        return excess and Refusal("conflict", self._explain(excess))

    def _explain(self, excess: Excess) -> str:
        behind = self._below(excess.level)
        remedy = f"upgrade {', '.join(behind)} first" if behind else "try again in a moment"
        return (
            f"not every controller could store this request; {remedy}. "
            f"It needs level {excess.level}, and the cluster is at level {self.level}: {excess.what}"
        )

    def change_entry(self, controllers: ControllerSet, calls: Sequence[Call]) -> bytes | Refusal:
        """An entry that changes the set of controllers. It does not wait in line, since raft may refuse it."""
        encoded = [_encode(call) for call in calls]
        if refusal := next(filter(None, map(self._refusal, calls, encoded)), None):
            return refusal
        return encode_change(Entry(self.level, self._wall(), 0.0, list(map(msgspec.Raw, encoded)), controllers))

    def close(self, reason: str) -> None:
        """Refuses what has not reached the log. The raft node settles the rest."""
        while self._waiting:
            _fail(self._waiting.popleft()[1], Unavailable(reason))
        self._waiting_bytes = 0

    def _flush_soon(self) -> None:
        if not self._flush_due and self._may_leave():
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _may_leave(self) -> bool:
        most = ENTRIES_IN_FLIGHT if self._waiting_bytes >= LARGE_BYTES else 1
        return bool(self._waiting) and self._in_flight < most

    def _flush(self) -> None:
        self._flush_due = False
        while self._may_leave():
            batch = self._take_batch()
            now = self._loop.time()
            entry = Entry(self.level, self._wall(), now - self._last_entry_at, [msgspec.Raw(data) for data, _ in batch])
            self._last_entry_at = now
            self._in_flight += 1
            self._propose(_encode(entry)).add_done_callback(partial(self._settle, [future for _, future in batch]))

    def _take_batch(self) -> list[tuple[bytes, "asyncio.Future[Result]"]]:
        batch = [self._waiting.popleft()]
        size = len(batch[0][0])
        while self._waiting and len(batch) < BATCH_CALLS and size + len(self._waiting[0][0]) <= BATCH_BYTES:
            batch.append(self._waiting.popleft())
            size += len(batch[-1][0])
        self._waiting_bytes -= size
        return batch

    def _settle(self, futures: list["asyncio.Future[Result]"], outcome: "asyncio.Future[object]") -> None:
        self._in_flight -= 1
        self._flush_soon()
        try:
            results = outcome.result()
        except RaftError as error:
            for future in futures:
                _fail(future, Unavailable(str(error), maybe_applied=isinstance(error, OutcomeUnknown | ApplyFailed)))
            return
        assert isinstance(results, list)
        for future, result in zip(futures, results, strict=True):
            if not future.done():
                future.set_result(result)
