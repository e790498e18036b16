"""Watches what ended jobs have left on the host, and tells the agent what the scheduler and the admin must know of it.

Memory that files hold is taken off the worker's offer, unless the keeper could remove them when a job needs it. So no
job is sent here for memory that is not there. Results in scratch folders are measured, for a note and for their bound.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial

from hasched.model.launch import Key
from hasched.model.units import format_size
from hasched.worker.keeper.attempt import LiveAttempt
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.process import memory
from hasched.worker.keeper.protocol import Shortage
from hasched.worker.waiting import Threads

MEMORY_EVERY = 3.0
SCRATCH_EVERY = 10.0
SCRATCH_DUTY = 0.02
"""At most this part of the time goes to measuring scratch folders."""
LEAST_OFFER_MB = 1024
"""With less than this and an eighth of its offer, the worker takes no work."""


class LeftoverWatch:
    def __init__(self, host: KeeperHost, runs: dict[Key, LiveAttempt], changed: Callable[[], None]) -> None:
        self._host = host
        self._runs = runs
        self._changed = changed
        self._threads = Threads(1)
        self._withheld_mb = 0

    def shortage(self, reason: str) -> Shortage:
        """`reason` is any other for which the worker takes no work."""
        offer, withheld, results = self._host.settings.mem_mb, self._withheld_mb, self._host.workspace.leftovers.note
        files = f"files in /dev/shm or another tmpfs hold {format_size(withheld)} of its memory" if withheld else ""
        if files and offer - withheld < min(LEAST_OFFER_MB, offer // 8):
            return Shortage(reason or f"{files}; remove them", withheld, results)
        notes = (files and f"{files}, which is not offered", results)
        return Shortage(reason, withheld, "; ".join(filter(None, notes)))

    def count_memory(self, removable_mb: int = 0) -> None:
        promises = self._host.isolation.promises
        promises.count_stranded()
        promises.removable_mb = removable_mb
        needed, offer = promises.budget().unavailable_mb - removable_mb, self._host.settings.mem_mb
        withheld = min(memory.steadied(needed, self._withheld_mb, offer), promises.most_to_withhold_mb)
        if withheld != self._withheld_mb:
            self._withheld_mb = withheld
            self._changed()

    async def watch_memory(self) -> None:
        promises = self._host.isolation.promises
        while True:
            await asyncio.sleep(MEMORY_EVERY)
            promises.count_stranded()
            removable = await self._host.shared_memory.removable() if promises.budget().unavailable_mb else 0
            self.count_memory(removable >> 20)

    async def watch_scratch(self) -> None:
        workspace = self._host.workspace
        while True:
            began = time.monotonic()
            with contextlib.suppress(OSError):
                await self._threads.run(partial(workspace.survey_scratch, [run.job for run in self._runs.values()]))
            self._changed()
            await asyncio.sleep(max(SCRATCH_EVERY, (time.monotonic() - began) / SCRATCH_DUTY))
