"""A scheduler inside its controller's own event loop, for running a whole cluster on a virtual clock."""

import asyncio
from collections.abc import Callable

from hasched.core.plugins import Plugins
from hasched.scheduler import protocol
from hasched.scheduler.driver import CoreDriver
from hasched.scheduler.launch import Occupation
from hasched.scheduler.recording import Recorder, Store


class MemoryStore:
    """A recording in memory. `data` is what an export would hold; nothing is ever dropped."""

    def __init__(self, bound: int = 1 << 20) -> None:
        self.bound = bound
        self.data = bytearray()

    def begin(self) -> None:
        pass

    def append(self, data: bytes) -> None:
        self.data += data


class InlineChild:
    """`crash` and `freeze` stand in for SIGKILL and SIGSTOP. An error in the driver is raised from `receive`."""

    def __init__(self, pid: int, driver: CoreDriver, wall: Callable[[], float], delay: Callable[[], float]) -> None:
        self.pid = pid
        self.driver = driver
        self._wall = wall
        self._delay = delay
        self._inbox = bytearray()
        self._stirred = asyncio.Event()
        self._said_hello = False
        self._frozen = False
        self._gone = False

    def send(self, data: bytes) -> None:
        self._inbox += data
        self._stirred.set()

    async def receive(self) -> bytes:
        if not self._said_hello:
            self._said_hello = True
            return protocol.encode(protocol.Hello({}))
        while not self._gone:
            await self._sleep()
            if self._frozen or self._gone:
                continue
            data, self._inbox = bytes(self._inbox), bytearray()
            replies = self.driver.step(data, self._wall())
            await asyncio.sleep(self._delay())
            if replies:
                return replies
        return b""

    async def _sleep(self) -> None:
        wait = None if self._frozen else self.driver.wait(self._wall())
        # The floor keeps a virtual clock moving where a wait is below its resolution.
        timer = None if wait is None else asyncio.get_running_loop().call_later(wait + 1e-6, self._stirred.set)
        try:
            await self._stirred.wait()
        finally:
            self._stirred.clear()
            if timer:
                timer.cancel()

    def occupation(self) -> Occupation:
        return Occupation(*self.driver.attention.cells)

    def crash(self) -> None:
        self._gone = True
        self._stirred.set()

    def freeze(self, frozen: bool = True) -> None:
        self._frozen = frozen
        self._stirred.set()

    async def end(self) -> str:
        self.crash()
        return "a crash"


class InlineLauncher:
    def __init__(
        self,
        wall: Callable[[], float],
        store: Store | None = None,
        plugins: Plugins | None = None,
        delay: Callable[[], float] = float,
    ) -> None:
        """`delay` gives the time that each step of the scheduler takes."""
        self.child: InlineChild | None = None
        self._wall = wall
        self._store = store
        self._plugins = plugins
        self._delay = delay

    async def launch(self) -> InlineChild:
        pid = self.child.pid + 1 if self.child else 1
        self.child = InlineChild(pid, CoreDriver(self._plugins, Recorder(self._store)), self._wall, self._delay)
        return self.child
