"""The `adaptive` picker: jobs go by age, with handicaps that let short and wide ones pass, and that share fairly.

A job's *turn* is the time of its submission, put later by its guessed run time and earlier by its width. It does not
change as the job waits, so the order costs a heap, and only jobs from a bounded time after it can ever pass a job.

An account that holds more than its share (see `crowd`) has its turns put later again, by the length of its own queue.
That is nothing for one job and days for a flood, and it ends as soon as the account is back within its share.

Each account has a `Line`, in which priority and then preference come first. Only the heads of the lines compete, by
priority and turn, so a preference gains nothing on another account.
"""

import heapq
import math
from itertools import pairwise

from hasched.core.crowd import Account, Crowd
from hasched.core.interfaces import Picker, Usage
from hasched.core.pickers import Line, Rank
from hasched.model import guesses
from hasched.model.events import SlimJob

HOUR = 3600.0
HANDICAP = 16 * HOUR
"""For a guess of one hour. It grows with the root of the guess."""
MAX_HANDICAP = 40 * HOUR
HEAD_START = 24 * HOUR
"""For a job as wide as the cluster, since it cannot backfill."""
CROWDING = 600.0
"""For each further job that an account over its share has waiting."""

_Head = tuple[float, float, int]
"""The priority (negated), the turn and the id of the job that a line offers next."""
_FIRST = (-math.inf, 0)


def _precedence(job: SlimJob) -> Rank:
    """What orders an account's own jobs before their turns do."""
    return -job.priority, -job.preference


class _Own:
    """The jobs of one account."""

    __slots__ = ("floors", "line", "turns")

    def __init__(self) -> None:
        self.line = Line()
        self.turns: dict[Rank, dict[int, float]] = {}
        """By precedence, then id."""
        self.floors: dict[Rank, tuple[float, int]] | None = None

    def floor(self, precedence: Rank) -> tuple[float, int]:
        """The last turn among the jobs of its priority that go before this precedence, and how many precedences do."""
        if self.floors is None:
            ordered = sorted(self.turns)
            self.floors, last = {}, -math.inf
            for above, (earlier, later) in enumerate(pairwise(ordered), 1):
                last = max(last, *self.turns[earlier].values()) if earlier[0] == later[0] else -math.inf
                self.floors[later] = last, above
        return self.floors.get(precedence, _FIRST)


class Adaptive(Picker):
    """Each account with a job left to offer is in `_moved`, or else in `_heads` and one of the two heaps.

    `_due` has the accounts by turn. One that comes to its top while over its share goes to `_over`, where the least
    loaded is first. An entry of either heap is stale unless `_heads` has that very head.
    """

    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        self.crowd = Crowd(usage)
        """The lineup puts the world's in its place."""
        self._accounts: dict[Account, _Own] = {}
        self._heads: dict[Account, _Head] = {}
        self._due: list[tuple[_Head, Account]] = []
        self._over: list[tuple[Rank, _Head, Account]] = []
        self._moved: set[Account] = set()
        self._read: set[Account] = set()
        self._now, self._idle = 0.0, False
        self._last: tuple[object, float] = None, 0.0
        """What the last turn followed from, and how far it was moved. The next job is mostly alike."""

    def turn(self, job: SlimJob) -> float:
        if (alike := (job.needs, job.time_limit, job.estimate, job.guess, job.soft_limit)) != self._last[0]:
            handicap = HANDICAP * math.sqrt(guesses.likely(job, job.guess, job.soft_limit) / HOUR)
            self._last = alike, min(handicap, MAX_HANDICAP) - HEAD_START * self.crowd.width(job.needs)
        return max(job.submitted, job.begin or 0.0) + self._last[1]

    def on_job_added(self, job: SlimJob) -> None:
        account, precedence, turn = self.crowd.account(job), _precedence(job), self.turn(job)
        if (own := self._accounts.get(account)) is None:
            own = self._accounts[account] = _Own()
        own.line.add((*precedence, turn), job)
        own.turns.setdefault(precedence, {})[job.id] = turn
        own.floors = None
        self._moved.add(account)

    def on_job_removed(self, job: SlimJob) -> None:
        account, precedence = self.crowd.account(job), _precedence(job)
        own = self._accounts[account]
        own.line.remove(job)
        own.floors = None
        del own.turns[precedence][job.id]
        if not own.turns[precedence]:
            del own.turns[precedence]
        self._moved.add(account)

    def begin_round(self, now: float) -> None:
        self._now = now
        for account in self._read & self._accounts.keys():
            self._accounts[account].line.rewind()
            self._moved.add(account)
        self._read = set()
        self._judge_afresh()

    def _judge_afresh(self) -> None:
        self._moved.update(account for _, _, account in self._over if account in self._accounts)
        self._over, self._idle = [], self.crowd.idle

    def _file_moved(self) -> None:
        if len(self._due) > 2 * len(self._heads) + 64:
            self._due = sorted(entry for entry in self._due if self._heads.get(entry[1]) is entry[0])
        for account in self._moved:
            own = self._accounts[account]
            if entry := own.line.peek():
                head = self._heads[account] = entry[0][0], entry[0][-1], entry[1]
                heapq.heappush(self._due, (head, account))
            else:
                self._heads.pop(account, None)
                if not own.turns:
                    del self._accounts[account]
        self._moved.clear()

    def _crowding(self, account: Account, now: float) -> float:
        others = self.crowd.waiting.get(account, 1) - 1
        return CROWDING * others if others and self.crowd.is_over(account, now) else 0.0

    def _crowded(self, head: _Head, account: Account) -> _Head:
        return head[0], head[1] + self._crowding(account, self._now), head[2]

    def next_job(self) -> SlimJob | None:
        if self._idle != self.crowd.idle:
            self._judge_afresh()
        self._file_moved()
        due, over, heads = self._due, self._over, self._heads
        while due:
            head, account = due[0]
            if heads.get(account) is head:
                if not self._crowding(account, self._now):
                    break
                heapq.heappush(over, ((head[0], self.crowd.load(account, self._now)), head, account))
            heapq.heappop(due)
        while over and heads.get(over[0][2]) is not over[0][1]:
            heapq.heappop(over)
        if over and not (due and due[0][0] < self._crowded(*over[0][1:])):
            account = heapq.heappop(over)[2]
        elif due:
            account = heapq.heappop(due)[1]
        else:
            return None
        self._moved.add(account)
        self._read.add(account)
        return self._accounts[account].line.next()

    def rank(self, job: SlimJob, now: float) -> Rank:
        account = self.crowd.account(job)
        floor, above = own.floor(_precedence(job)) if (own := self._accounts.get(account)) else _FIRST
        return -job.priority, max(self.turn(job), floor) + self._crowding(account, now), above
