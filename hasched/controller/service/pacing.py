"""Keeps costly reads from crowding writes and heartbeats off the controller's one loop."""

import asyncio
from collections.abc import Callable


class Pacer:
    """Lets costly work onto the loop one piece at a time, and after each leaves the loop to others for as long again.

    However many clients poll, writes and heartbeats then wait behind one piece at most, and get half of the time. That
    is time on the clock: on a busy host a piece takes far longer than its CPU time, and so does all else.
    """

    MOST_STRETCH = 20
    """The longest rest, in CPU times of the piece, so that none follows from the process having been stopped."""

    def __init__(self, cpu_time: Callable[[], float] = lambda: 0.0) -> None:
        self._cpu_time = cpu_time
        self._turn = asyncio.Lock()
        self._began = self._cpu_began = 0.0

    async def __aenter__(self) -> None:
        await self._turn.acquire()
        self._began, self._cpu_began = asyncio.get_running_loop().time(), self._cpu_time()

    async def __aexit__(self, *_: object) -> None:
        loop, cpu = asyncio.get_running_loop(), self._cpu_time() - self._cpu_began
        # The loop's clock may tick only once a millisecond.
        loop.call_later(max(cpu, min(loop.time() - self._began, self.MOST_STRETCH * cpu)), self._turn.release)
