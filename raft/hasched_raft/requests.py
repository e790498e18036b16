"""Callers that are waiting: proposals for their entries to be applied, and reads for their rounds.

Each ends in exactly one way, at its deadline at the latest. Deadlines come in the order of the calls.
"""

import math
from asyncio import Future
from collections import deque
from typing import Any, NamedTuple

from hasched_raft.errors import NotLeader, OutcomeUnknown
from hasched_raft.journal import Journal


def settle(future: Future[Any], result: object = None, error: BaseException | None = None) -> None:
    """Finish a future, unless its caller has stopped waiting."""
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class _Proposal(NamedTuple):
    term: int
    size: int
    future: Future[Any]


class InFlight:
    def __init__(self) -> None:
        # One that is past its deadline stays here, since its entry still takes up room.
        self._by_index: dict[int, _Proposal] = {}
        self._deadlines: deque[tuple[float, int, Future[Any]]] = deque()
        self.size = 0

    def __len__(self) -> int:
        return len(self._by_index)

    @property
    def deadline(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def add(self, index: int, term: int, size: int, future: Future[Any], deadline: float) -> None:
        self._by_index[index] = _Proposal(term, size, future)
        self._deadlines.append((deadline, index, future))
        self.size += size

    def applied(self, index: int, term: int, result: object, error: BaseException | None) -> None:
        proposal = self._by_index.get(index)
        if proposal is not None and proposal.term == term:
            self._end(index, result, error)

    def expire(self, now: float) -> None:
        while self._deadlines and (self._deadlines[0][2].done() or self._deadlines[0][0] <= now):
            _, index, future = self._deadlines.popleft()
            if not future.done():
                future.set_exception(OutcomeUnknown(f"entry {index} was not applied in time; it may be yet"))

    def abandon(self, reason: str, unless_committed_in: Journal | None = None) -> None:
        journal = unless_committed_in
        for index, proposal in list(self._by_index.items()):
            if journal is None or index > journal.commit or journal.term_at(index) != proposal.term:
                self._end(index, None, OutcomeUnknown(f"{reason}; entry {index} may or may not be applied"))

    def _end(self, index: int, result: object, error: BaseException | None) -> None:
        proposal = self._by_index.pop(index)
        self.size -= proposal.size
        settle(proposal.future, result, error)


class _Read(NamedTuple):
    round: int
    commit: int
    deadline: float
    future: Future[None]


class Reads:
    def __init__(self) -> None:
        self._waiting: deque[_Read] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def deadline(self) -> float:
        return self._waiting[0].deadline if self._waiting else math.inf

    def add(self, round_number: int, commit: int, future: Future[None], deadline: float) -> None:
        self._waiting.append(_Read(round_number, commit, deadline, future))

    def release(self, confirmed_round: int, applied: int, now: float) -> None:
        while self._waiting:
            read = self._waiting[0]
            if read.round <= confirmed_round and read.commit <= applied:
                settle(read.future)
            elif read.deadline <= now:
                settle(read.future, error=NotLeader("the leader could not confirm in time that its state is current"))
            else:
                return
            self._waiting.popleft()

    def abandon(self, reason: str, leader: str | None) -> None:
        while self._waiting:
            settle(self._waiting.popleft().future, error=NotLeader(reason, leader))
