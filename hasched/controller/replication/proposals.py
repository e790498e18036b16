"""Batches calls into log entries.

An idle leader proposes a call on the loop's next turn. While an entry is in flight, calls gather and leave together,
so the batch size follows the load with no timer. An entry costs as much as ten calls, so another goes out meanwhile
only if it is large.

Each user's calls wait in a line of their own, as do the cluster's, and the lines take turns. While other users are
writing, one who has filled an entry waits for as long again as it took, so their calls seldom queue behind a large one.
Whoever has a call in an entry that leaves the scheduler burdened waits until it has caught up.

This is the only way into the log, so it is where the leader holds back: no call enters that a replica at the cluster's
level could not read in full.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from hasched.controller.replication.membership import encode_change
from hasched.model.cluster import ControllerSet
from hasched.model.commands import Call, Entry, Refusal, Result, Submit
from hasched.model.levels import Excess, excess_of, held_back
from hasched.node.sharing import Pool
from hasched_raft import MAX_ENTRY_BYTES, ApplyFailed, OutcomeUnknown, RaftError

MAX_CALL_BYTES = MAX_ENTRY_BYTES - 4096
MAX_WAITING_BYTES = 32 * 2**20
"""For each user, by weight."""
# These bound the time for which applying one entry holds the loop.
BATCH_BYTES = 256 * 1024
LEAST_WEIGHT = BATCH_BYTES // 256
LEAST_ORDER_WEIGHT = BATCH_BYTES // 16
"""For a user's call other than a submit, which may be short and yet touch many jobs."""
ENTRIES_IN_FLIGHT = 2
LARGE_BYTES = 32 * 1024
RECENT_SECONDS = 5.0
LONGEST_REST = 1.0
RELIEF_POLL = 0.02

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


class _Waiting(NamedTuple):
    user: str
    data: bytes
    weight: int
    future: "asyncio.Future[Result]"


class Proposals:
    """The calls of one term. Each user's enter the log in the order of `add`, and each gets one answer."""

    def __init__(
        self,
        propose: Callable[[bytes], "asyncio.Future[object]"],
        wall: Callable[[], float],
        level: int,
        below: Callable[[int], list[str]],
        burdened: Callable[[], bool] = lambda: False,
    ) -> None:
        """`below` names the other controllers that are not known to support a level."""
        self.level = level
        """What entries are written at. It may only rise, since the calls that wait were checked against it."""
        self._below = below
        self._burdened = burdened
        self._propose = propose
        self._wall = wall
        self._loop = asyncio.get_running_loop()
        self._lines: dict[str, deque[_Waiting]] = {}
        """The user whose turn is next comes first."""
        self._room = Pool(MAX_WAITING_BYTES)
        self._resting = Counter[str]()
        self._writers: dict[str, float] = {}
        """The last two users who added a call, and when."""
        self._waiting_bytes = 0
        self._in_flight = 0
        self._flush_due = False
        self._last_entry_at = self._loop.time()

    def add(self, call: Call) -> "asyncio.Future[Result]":
        data = _encode(held_back(call, self.level))
        future: asyncio.Future[Result] = self._loop.create_future()
        if refusal := self._refusal(call, data):
            future.set_result(refusal)
            return future
        user = call.user
        weight = max(len(data), LEAST_ORDER_WEIGHT if user and not isinstance(call.command, Submit) else LEAST_WEIGHT)
        if user:
            if not self._room.take(user, weight):
                return refused(f"the leader has too many writes of {user} waiting; try again shortly")
            self._note_writer(user)
        self._lines.setdefault(user, deque()).append(_Waiting(user, data, weight, future))
        self._waiting_bytes += len(data)
        self._flush_soon()
        return future

    def _note_writer(self, user: str) -> None:
        self._writers.pop(user, None)
        self._writers[user] = self._loop.time()
        if len(self._writers) > 2:
            del self._writers[next(iter(self._writers))]

    def _has_company(self, user: str) -> bool:
        return any(other != user and self._loop.time() < at + RECENT_SECONDS for other, at in self._writers.items())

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

    async def relief(self) -> None:
        """The pause before more bulk work, which nobody's line holds."""
        at_last = self._loop.time() + LONGEST_REST
        while self._burdened() and self._loop.time() < at_last:
            await asyncio.sleep(RELIEF_POLL)

    def close(self, reason: str) -> None:
        """Refuses what has not reached the log. The raft node settles the rest."""
        for line in self._lines.values():
            for each in line:
                _fail(each.future, Unavailable(reason))
        self._lines.clear()

    def _flush_soon(self) -> None:
        if not self._flush_due and self._may_leave():
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _may_leave(self) -> bool:
        most = ENTRIES_IN_FLIGHT if self._waiting_bytes >= LARGE_BYTES else 1
        return self._in_flight < most and self._next_user() is not None

    def _next_user(self) -> str | None:
        for user in self._lines:
            if user not in self._resting:
                return user
        return None

    def _flush(self) -> None:
        self._flush_due = False
        while self._may_leave():
            batch = self._take_batch()
            now = self._loop.time()
            entry = Entry(
                self.level, self._wall(), now - self._last_entry_at, [msgspec.Raw(each.data) for each in batch]
            )
            self._last_entry_at = now
            self._in_flight += 1
            if heavy := self._heavy_users(batch):
                self._resting.update(heavy)
            self._propose(_encode(entry)).add_done_callback(partial(self._settle, batch, heavy, now))

    def _take_batch(self) -> list[_Waiting]:
        batch: list[_Waiting] = []
        left = BATCH_BYTES
        while (user := self._next_user()) is not None and (not batch or self._lines[user][0].weight <= left):
            line = self._lines.pop(user)
            batch.append(taken := line.popleft())
            left -= taken.weight
            self._waiting_bytes -= len(taken.data)
            if user:
                self._room.give_back(user, taken.weight)
            if line:
                self._lines[user] = line
        return batch

    def _heavy_users(self, batch: list[_Waiting]) -> list[str]:
        if sum(each.weight for each in batch) <= BATCH_BYTES // 2:
            return []
        weights = Counter[str]()
        for each in batch:
            weights[each.user] += each.weight
        return [
            user for user, weight in weights.items() if user and weight > BATCH_BYTES // 2 and self._has_company(user)
        ]

    def _end_rest(self, users: list[str]) -> None:
        self._resting -= Counter(users)
        self._flush_soon()

    def _end_rest_on_relief(self, users: list[str], at_last: float) -> None:
        if self._burdened() and self._loop.time() < at_last:
            self._loop.call_later(RELIEF_POLL, self._end_rest_on_relief, users, at_last)
        else:
            self._end_rest(users)

    def _settle(self, batch: list[_Waiting], heavy: list[str], began: float, outcome: "asyncio.Future[object]") -> None:
        self._in_flight -= 1
        if heavy:
            self._loop.call_later(min(self._loop.time() - began, LONGEST_REST), self._end_rest, heavy)
        if self._burdened():
            self._resting.update(users := [each.user for each in batch if each.user])
            self._end_rest_on_relief(users, self._loop.time() + LONGEST_REST)
        futures = [each.future for each in batch]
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
