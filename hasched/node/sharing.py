"""Shares a daemon between its users, so that one user's flood delays only that user.

There are three things to share. A `Pool` has places or bytes, and refuses. `LoopShares` has the event loop's time, and
`Turns` work that goes on elsewhere; both make a request wait, in a line that is its user's own.
"""

import asyncio
import heapq
import itertools
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

Account = tuple[str, str]
"""A user and a kind of request, so that a user's own polling does not hold up their submits."""

TURN_SECONDS = 0.002
"""No further step of a request begins in a turn of the loop that has spent this much on them."""
LONG_STEP = 0.005
MOST_STRETCH = 20
"""The longest rest, in CPU times of its step, so that none follows from the process having been stopped."""
REQUEST_SECONDS = 0.00015
"""About what parsing a request and sending its answer take, which happens outside its steps."""
HALF_LIFE = 1.0
_WOKEN_A_TURN = 32
_NEGLIGIBLE = 1e-5

current_user: ContextVar[str] = ContextVar("current_user", default="")
"""Whose request the running task serves."""


class Pool:
    """A user may take more while they have less than `each`, and all users together about four times that.

    The last quarter is kept for those who have little, so that a few floods at once keep nobody else out.
    """

    def __init__(self, each: int, what: str = "") -> None:
        self.each, self.what = each, what
        self._held: dict[str, int] = {}
        self._total = 0

    def take(self, user: str, amount: int) -> bool:
        held = self._held.get(user, 0)
        room = self.each * (4 if held + amount <= self.each // 16 else 3)
        if held >= self.each or self._total >= room:
            return False
        self._held[user] = held + amount
        self._total += amount
        return True

    def give_back(self, user: str, amount: int) -> None:
        self._total -= amount
        if left := self._held.pop(user, 0) - amount:
            self._held[user] = left


class LoopShares:
    """Runs requests a step at a time, a step being all that one does between two suspensions, and times each.

    While the loop has time to spare, a step runs at once. Once a turn of the loop has had its fill, steps wait, and the
    account that has used least of late goes first. So the sockets and timers are served every few milliseconds however
    many requests there are, and no route has to know what it costs.

    A step cannot be cut short. After a long one, its account and those that use about as much rest for as long again,
    which leaves the loop to the others for all the turns that their requests need. That is time on the clock: on a busy
    host a step takes far longer than its CPU time, and so does all else.
    """

    def __init__(self, cpu_time: Callable[[], float]) -> None:
        self._cpu_time = cpu_time
        self._used: dict[Account, float] = {}
        self._halved_at = 0.0
        self._lines: dict[Account, list[tuple[int, asyncio.Future[None]]]] = {}
        self._tickets = itertools.count()
        self._spent = 0.0
        self._turn_due = False
        self._rests: list[float] = []
        """For each rest under way, the use from which an account takes part in it."""

    async def run(self, account: Account, work: Coroutine[Any, Any, T]) -> T:
        current_user.set(account[0])
        try:
            return await self._in_steps(account, work)
        finally:
            work.close()

    @types.coroutine
    def _in_steps(self, account: Account, work: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """A cancellation waits for its turn like any step, since thousands of timeouts may come together."""
        clock, extra = asyncio.get_running_loop().time, REQUEST_SECONDS
        error: BaseException | None = None
        while True:
            if account in self._lines or not self._may_run(account):
                try:
                    yield from self._wait(account).__await__()
                except asyncio.CancelledError as cancelled:
                    error = cancelled
            began, cpu_began = clock(), self._cpu_time()
            try:
                awaited = work.send(None) if error is None else work.throw(error)
            except StopIteration as stop:
                result: T = stop.value
                return result
            finally:
                self._charge(account, self._cpu_time() - cpu_began + extra, clock() - began)
                error, extra = None, 0.0
            try:
                yield awaited
            except (Exception, asyncio.CancelledError) as thrown:
                error = thrown

    def _is_resting(self, account: Account) -> bool:
        return bool(self._rests) and self._use(account) >= min(self._rests)

    def _may_run(self, account: Account) -> bool:
        return self._spent < TURN_SECONDS and not self._is_resting(account)

    def _use(self, account: Account) -> float:
        return self._used.get(account, 0.0)

    async def _wait(self, account: Account) -> None:
        ticket = next(self._tickets)
        while True:
            woken = asyncio.get_running_loop().create_future()
            heapq.heappush(self._lines.setdefault(account, []), (ticket, woken))
            self._turn_soon()
            await woken
            if self._may_run(account):
                return

    def _charge(self, account: Account, cpu: float, wall: float) -> None:
        used = self._used[account] = self._use(account) + cpu
        self._spent += cpu
        self._turn_soon()
        if cpu > LONG_STEP:
            self._rests.append(used / 2)
            # The loop's clock may tick only once a millisecond.
            seconds = max(cpu, min(wall, MOST_STRETCH * cpu))
            asyncio.get_running_loop().call_later(seconds, self._end_rest, used / 2)

    def _end_rest(self, rest: float) -> None:
        self._rests.remove(rest)
        self._turn_soon()

    def _turn_soon(self) -> None:
        if not self._turn_due:
            self._turn_due = True
            asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._turn_due, self._spent, left = False, 0.0, _WOKEN_A_TURN
        self._forget()
        for account in sorted(self._lines, key=self._use):
            if not left or self._is_resting(account):
                break
            line = self._lines[account]
            while line and left:
                if not (woken := heapq.heappop(line)[1]).done():
                    woken.set_result(None)
                    left -= 1
            if not line:
                del self._lines[account]
        if left < _WOKEN_A_TURN:
            self._turn_soon()

    def _forget(self) -> None:
        now = asyncio.get_running_loop().time()
        if now >= self._halved_at + HALF_LIFE and not self._rests:
            factor, self._halved_at = 0.5 ** ((now - self._halved_at) / HALF_LIFE), now
            self._used = {each: used * factor for each, used in self._used.items() if used * factor > _NEGLIGIBLE}


class Turns:
    """For work in a thread or another process: `width` pieces at a time, and only one of them for each user.

    A caller that gives up cannot stop its piece, so the place is held until that ends. After a piece that took longer
    than `rest_after`, its user waits for as long again.
    """

    def __init__(self, width: int, rest_after: float = float("inf")) -> None:
        self._places, self._rest_after = asyncio.Semaphore(width), rest_after
        self._own: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, start: Callable[[], Awaitable[T]]) -> T:
        own = self._own.setdefault(current_user.get(), asyncio.Lock())
        await own.acquire()
        running = asyncio.create_task(self._run(start))
        running.add_done_callback(partial(self._release, own, asyncio.get_running_loop().time()))
        return await asyncio.shield(running)

    async def _run(self, start: Callable[[], Awaitable[T]]) -> T:
        async with self._places:
            return await start()

    def _release(self, own: asyncio.Lock, began: float, running: "asyncio.Task[Any]") -> None:
        loop = asyncio.get_running_loop()
        failed = running.cancelled() or running.exception()
        if not failed and (took := loop.time() - began) > self._rest_after:
            loop.call_later(took, own.release)
        else:
            own.release()
