"""What an agent remembers for the day that the controllers have forgotten it.

That is the latest watermark and access list that a leader sent, and the attempts of this host: those that it holds,
and the last of those whose exits the log has taken. The keeper outlives the agent, so it supplies again what it knows,
which is the assignments of live attempts and the bare keys of forgotten ones.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from hasched.model.launch import Assignment, Key
from hasched.model.link import Recalled, Testimony
from hasched.model.revocations import SealedList
from hasched.model.watermarks import Watermark
from hasched.worker.keeper.journal.records import MAX_FORGOTTEN
from hasched.worker.keeper.protocol import Held, KeeperHello

MAX_ENDED = 5000
MAX_COMMAND_WORDS = 16
MAX_WORD = 256
SAVE_AGAIN_SECONDS = 2.0


class Recollection:
    def __init__(self, watermark: Watermark | None = None) -> None:
        self.watermark = watermark
        self.access_list: SealedList | None = None
        self.save_access_list: Callable[[SealedList], Awaitable[None]] | None = None
        self._saving = asyncio.Lock()
        self._changed = asyncio.Event()
        self._assignments: dict[Key, Assignment] = {}
        self._ended: deque[Recalled] = deque(maxlen=MAX_ENDED)
        self._forgotten: deque[Key] = deque(maxlen=MAX_FORGOTTEN)
        self._whole = False
        self._epoch = 0

    def see(self, watermark: Watermark | None) -> None:
        if watermark and watermark != self.watermark:
            self.watermark = watermark
            self._changed.set()

    async def next_watermark(self) -> Watermark:
        await self._changed.wait()
        self._changed.clear()
        assert self.watermark
        return self.watermark

    async def keep(self, sealed: SealedList) -> None:
        """Returns once it is on disk. The save goes on though the session ends, so that no two overlap."""
        self.access_list = sealed
        while True:
            with suppress(OSError):
                return await asyncio.shield(self._save())
            await asyncio.sleep(SAVE_AGAIN_SECONDS)

    async def _save(self) -> None:
        async with self._saving:
            if self.save_access_list and self.access_list:
                await self.save_access_list(self.access_list)

    def follow(self, keeper: KeeperHello) -> None:
        self.enter(keeper.epoch)
        known = self._assignments | {each.key: each for each in keeper.assignments}
        self._assignments = {each.key: known[each.key] for each in keeper.held if each.key in known}
        self._forgotten = deque(keeper.forgotten or (), MAX_FORGOTTEN)
        self._whole = keeper.forgotten is not None

    def enter(self, epoch: int) -> None:
        """A restored cluster gives the same keys to other attempts."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._ended.clear()
            self._forgotten.clear()

    def assigned(self, assignment: Assignment) -> None:
        self._assignments[assignment.key] = assignment

    def forget(self, held: Held) -> None:
        if held.epoch == self._epoch:
            self._ended.append(self._recall(held))
            self._forgotten.append(held.key)
        self._assignments.pop(held.key, None)

    def testimony(self, held: Iterable[Held]) -> Testimony:
        attempts = (*self._ended, *(self._recall(each) for each in held if each.epoch == self._epoch))
        told = {(each.job, each.attempt) for each in attempts}
        return Testimony(attempts, tuple(key for key in self._forgotten if key not in told), self._whole)

    def _recall(self, held: Held) -> Recalled:
        assignment = self._assignments.get(held.key)
        if assignment and sum(map(len, assignment.command)) + len(assignment.command) > MAX_COMMAND_WORDS * MAX_WORD:
            words = tuple(word[:MAX_WORD] for word in assignment.command[:MAX_COMMAND_WORDS])
            assignment = replace(assignment, command=words)
        return Recalled(held.job, held.attempt, assignment, held.exit)
