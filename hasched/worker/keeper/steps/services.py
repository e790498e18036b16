"""What a step's tasks can call on, such as the wire-up of MPI, and how that reaches the step's other hosts.

Messages between hosts go through the step's client, so they need no port, and outlast a failover as output does.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Protocol

from hasched.model.frames import FrameReader, Kind
from hasched.model.launch import Assignment
from hasched.model.steps import PartSpec
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.plan import Plan
from hasched.worker.keeper.process.tracking import ProcessTree

MAX_PENDING = 256 << 20
"""Of a message that has yet to arrive whole."""


class StepSite(Protocol):
    """One step on one host."""

    host: KeeperHost
    job: Assignment
    account: Account
    tree: ProcessTree
    tmpdir: str
    spec: PartSpec
    name: str
    """Random, and the same on all the step's hosts."""
    node: int
    """This host's place in `spec.hosts`."""

    def is_doomed(self) -> bool:
        """Whether its tasks have been killed, or will be once their job's grace is over."""

    async def all_gather(self, tag: str, data: bytes) -> list[bytes]:
        """Each host's piece, in the step's order. Raises `ConnectionError` once any host's part has ended."""

    def send(self, node: int, data: bytes) -> None:
        """To `StepService.received` there: once, and in order."""

    def abort(self, reason: str, exit_code: int = 1) -> None:
        """The client says why, kills the step on all its hosts, and exits so."""


class StepService:
    @property
    def buffered(self) -> int:
        """The bytes that it has the keeper hold."""
        return 0

    async def prepare(self) -> None:
        """Before any task. `Invalid` ends the step with its message."""

    async def before(self, local_rank: int, plan: Plan) -> None:
        """May change the plan. Descriptors that it adds to `plan.inherit` are closed once the task has them."""

    def exited(self, local_rank: int, exit_code: int) -> None:
        """Also for a task that could not start."""

    def received(self, node: int, data: bytes) -> None:
        """From another host's service."""

    def close(self) -> None:
        """All the tasks here have ended."""


class Peers:
    """One part's end of the messages. What the client writes is taken by offset, so a repeated write adds nothing."""

    def __init__(self, emit: Callable[[Kind, int, bytes], None], deliver: Callable[[int, bytes], None]) -> None:
        self.received = 0
        self.closed = False
        self._emit, self._deliver = emit, deliver
        self._frames = FrameReader()
        self._rounds = defaultdict[bytes, deque[asyncio.Future[list[bytes]]]](deque)

    @property
    def buffered(self) -> int:
        return self._frames.waiting

    async def all_gather(self, tag: str, data: bytes) -> list[bytes]:
        if self.closed:
            raise ConnectionError("the step is ending")
        answer: asyncio.Future[list[bytes]] = asyncio.get_running_loop().create_future()
        self._rounds[tag.encode()].append(answer)
        self._emit(Kind.GATHER, 0, tag.encode() + b"\0" + data)
        if not (pieces := await answer):
            raise ConnectionError("the step's tasks on one of its hosts have ended")
        return pieces

    def offer(self, offset: int, data: bytes) -> None:
        if self.closed or offset > self.received:
            return
        fresh = data[self.received - offset :]
        self.received += len(fresh)
        for each in self._frames.take(fresh):
            if each.kind == Kind.MESSAGE:
                self._deliver(each.number, each.data)
            else:
                tag, _, pieces = each.data.partition(b"\0")
                self._answer(tag, [piece.data for piece in FrameReader().take(pieces)])
        if self._frames.waiting > MAX_PENDING:
            self.close()

    def close(self) -> None:
        self.closed, self._frames = True, FrameReader()
        while self._rounds:
            self._answer(next(iter(self._rounds)), [])

    def _answer(self, tag: bytes, pieces: list[bytes]) -> None:
        if waiting := self._rounds.get(tag):
            if not (answer := waiting.popleft()).done():
                answer.set_result(pieces)
            if not waiting:
                del self._rounds[tag]
