"""Sending a snapshot to a follower that the log no longer reaches.

One piece is in flight at a time, with its offset and the checksum of everything up to its end; it is sent again
until it is acknowledged. After the last, the sender asks with empty pieces until the follower has installed the
snapshot or failed to. Neither side is ever cancelled, since a thread may be using its file: they are told to
close, and end at their next wait.
"""

import asyncio
import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from hasched_raft.applier import Applier
from hasched_raft.errors import Halt
from hasched_raft.leading import Leadership
from hasched_raft.member import Member
from hasched_raft.messages import Chunk, ChunkAck, Message, TransferState
from hasched_raft.protocols import Machine, Position, SnapshotSink, SnapshotSource
from hasched_raft.waiting import wait_for_event

log = logging.getLogger(__name__)

Post = Callable[[str, Message], None]

MAX_UNANSWERED = 5
MAX_PAUSE_SECONDS = 15.0
ABANDONED_SECONDS = 60.0


class _Broken(Exception):
    """This transfer is over. Another may follow."""


class Sender:
    """Gets one snapshot to one follower, trying for as long as it answers and the leadership lasts."""

    def __init__(self, member: Member, leadership: Leadership, machine: Machine, peer: str, post: Post) -> None:
        self._context = member.context
        self._leadership = leadership
        self._machine = machine
        self._peer = peer
        self._post = post
        self._transfer = 0
        self._ack: ChunkAck | None = None
        self._news = asyncio.Event()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._news.set()

    def on_ack(self, ack: ChunkAck) -> None:
        if ack.transfer == self._transfer and (self._ack is None or self._ack.state == "open"):
            self._ack = ack
            self._news.set()

    async def run(self) -> None:
        index, pause = None, self._context.timing.heartbeat
        while index is None and not self._closed and self._leadership.is_responsive(self._peer):
            try:
                index = await self._send_one()
            except Halt:
                raise
            except Exception as error:
                if not self._closed:
                    log.warning("sending a snapshot to %s failed: %s", self._peer, error)
                    await wait_for_event(self._news, pause)
                    pause = min(2 * pause, MAX_PAUSE_SECONDS)
        if not self._closed:
            self._leadership.transfer_ended(self._peer, index)

    async def _send_one(self) -> int:
        source = await self._machine.export_snapshot()
        try:
            index = source.position[0]
            if index < self._context.journal.base_index:
                raise _Broken(f"it ends at entry {index}, before the log starts")
            if self._peer not in self._leadership.progress:
                raise _Broken("it is no longer a member")
            self._leadership.progress[self._peer].snapshot_index = index
            log.info("sending %s a snapshot of %d bytes, up to entry %d", self._peer, source.size, index)
            await self._stream(source)
            return index
        finally:
            self._transfer = 0
            await asyncio.get_running_loop().run_in_executor(None, source.close)

    async def _stream(self, source: SnapshotSource) -> None:
        loop = asyncio.get_running_loop()
        self._transfer = self._context.rng.getrandbits(62) + 1
        offset = checksum = 0
        while True:
            wanted = min(self._context.limits.chunk_bytes, source.size - offset)
            data = await loop.run_in_executor(None, source.read, offset, wanted) if wanted else b""
            if len(data) != wanted:
                raise _Broken(f"the copy ends before its {source.size} bytes")
            checksum = zlib.crc32(data, checksum)
            chunk = Chunk(self._leadership.term, self._transfer, source.position, source.size, offset, data, checksum)
            if await self._deliver(chunk) == "done":
                return
            offset += wanted

    async def _deliver(self, chunk: Chunk) -> TransferState:
        """Repeat a piece until it has arrived, or an empty one until there is a verdict."""
        loop = asyncio.get_running_loop()
        unanswered = 0
        while unanswered < MAX_UNANSWERED and not self._closed:
            unanswered += 1
            self._post(self._peer, chunk)
            again_at = loop.time() + unanswered * self._context.timing.election_max
            while not self._closed and await wait_for_event(self._news, again_at - loop.time()):
                ack, self._ack = self._ack, None
                if ack is None or ack.transfer != chunk.transfer:
                    continue
                if ack.state == "failed":
                    raise _Broken("the follower could not take it; its own log says why")
                if ack.state == "done" or ack.received > chunk.offset:
                    return ack.state
                unanswered = 0
        raise _Broken("the follower stopped answering")


@dataclass(slots=True)
class _Incoming:
    transfer: int
    sink: SnapshotSink | None = None
    received: int = 0
    checksum: int = 0
    state: TransferState = "open"


class Receiver:
    """Takes one snapshot at a time. A new transfer replaces an unfinished one."""

    def __init__(self, member: Member, machine: Machine, applier: Applier, post: Post) -> None:
        self._journal = member.journal
        self._machine = machine
        self._applier = applier
        self._post = post
        self._incoming = _Incoming(0)
        self._next: tuple[str, Chunk] | None = None
        self._news = asyncio.Event()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._news.set()

    def on_chunk(self, leader: str, chunk: Chunk) -> None:
        if self._is_repeat(chunk):
            self._reply(leader, chunk)
        else:
            self._next = (leader, chunk)
            self._news.set()

    def _is_repeat(self, chunk: Chunk) -> bool:
        incoming = self._incoming
        return chunk.transfer == incoming.transfer and (
            incoming.state != "open" or chunk.offset != incoming.received or not chunk.data
        )

    def _reply(self, leader: str, chunk: Chunk) -> None:
        self._post(leader, ChunkAck(chunk.term, chunk.transfer, self._incoming.received, self._incoming.state))

    async def run(self) -> None:
        try:
            while not self._closed:
                await wait_for_event(self._news, None if self._incoming.sink is None else ABANDONED_SECONDS)
                work, self._next = self._next, None
                if work is None or self._closed:
                    await self._end("failed")
                elif not self._is_repeat(work[1]):
                    await self._handle(*work)
        finally:
            await self._end("failed")

    async def _handle(self, leader: str, chunk: Chunk) -> None:
        if chunk.transfer != self._incoming.transfer:
            await self._end("failed")
            self._incoming = _Incoming(chunk.transfer)
        try:
            if self._journal.covers(Position(*chunk.position)) or await self._store(leader, chunk):
                await self._end("done")
        except Halt:
            raise
        except Exception as error:
            log.warning("a snapshot from %s was not installed: %s", leader, error)
            await self._end("failed")
        self._reply(leader, chunk)

    async def _store(self, leader: str, chunk: Chunk) -> bool:
        """True once the snapshot is complete and installed."""
        loop, incoming = asyncio.get_running_loop(), self._incoming
        self._verify(chunk)
        if incoming.sink is None:
            incoming.sink = await loop.run_in_executor(None, self._machine.receive_snapshot)
        await loop.run_in_executor(None, incoming.sink.write, chunk.data)
        incoming.received += len(chunk.data)
        incoming.checksum = chunk.checksum
        if incoming.received < chunk.size:
            return False
        self._reply(leader, chunk)
        await loop.run_in_executor(None, incoming.sink.finish)
        if self._closed:
            raise _Broken("this member is stopping")
        await self._applier.install(incoming.sink, Position(*chunk.position))
        log.info("installed a snapshot from %s, up to entry %d", leader, chunk.position[0])
        return True

    def _verify(self, chunk: Chunk) -> None:
        if chunk.offset != self._incoming.received:
            raise _Broken("its beginning is missing")
        if zlib.crc32(chunk.data, self._incoming.checksum) != chunk.checksum:
            raise _Broken(f"the checksum is wrong at byte {chunk.offset}")

    async def _end(self, state: TransferState) -> None:
        incoming = self._incoming
        if incoming.state == "open":
            incoming.state = state
        sink, incoming.sink = incoming.sink, None
        if sink is not None:
            try:
                await asyncio.get_running_loop().run_in_executor(None, sink.close)
            except OSError as error:
                log.warning("could not release a received snapshot: %s", error)
