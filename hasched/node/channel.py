"""Either end of a worker's link, on an aiohttp WebSocket.

Sending only queues, so the logic above never waits for a slow peer; one that falls too far behind is hung up on.
Whoever has much to send waits for `drained` in between.
"""

import asyncio
import contextlib
from typing import Generic, Self, TypeVar

import msgspec
from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType, web

from hasched.model.link import Closed

In = TypeVar("In")

MAX_QUEUED = 256 << 20
GOODBYE_SECONDS = 0.25

_encode = msgspec.msgpack.Encoder().encode


class Channel(Generic[In]):
    """An ordered stream of messages each way, which is open until its first fault and closed for good after it.

    `send` never waits or fails: it queues, and a background task writes. Every fault, on either side, shows only
    as `Closed` from `receive` with the first reason. Messages that were queued by then may be lost.
    """

    def __init__(
        self, socket: ClientWebSocketResponse | web.WebSocketResponse, decoder: msgspec.msgpack.Decoder[In]
    ) -> None:
        self._socket = socket
        self._decoder = decoder
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self.queued = 0
        self._written = 0
        self._progress = asyncio.Event()
        self._closed = ""
        self._waiting: asyncio.Timeout | None = None

    async def __aenter__(self) -> Self:
        self._writing = asyncio.create_task(self._write())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close("this end hung up")
        self._writing.cancel()
        with contextlib.suppress(OSError, ClientError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self._socket.close()

    def send(self, message: msgspec.Struct, /) -> None:
        if self._closed:
            return
        data = _encode(message)
        self.queued += len(data)
        self._outbox.put_nowait(data)
        if self.queued > MAX_QUEUED:
            self.close("the other end does not keep up")

    async def drained(self) -> None:
        goal = self._written + self.queued
        while self._written < goal and not self._closed:
            self._progress.clear()
            await self._progress.wait()

    async def receive(self) -> In:
        frame = None
        if not self._closed:
            try:
                async with asyncio.timeout(None) as self._waiting:
                    frame = await self._socket.receive()
            except (OSError, ClientError) as error:
                self._closed = self._closed or str(error) or "the connection broke"
            finally:
                self._waiting = None
        if frame and frame.type is WSMsgType.BINARY and not self._closed:
            try:
                return self._decoder.decode(frame.data)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                self.close(f"a message could not be read: {error}")
        self.close(str(frame.data) if frame and frame.type is WSMsgType.ERROR else "the other end hung up")
        raise Closed(self._closed)

    def close(self, reason: str) -> None:
        self._progress.set()
        if not self._closed:
            self._closed = reason or "the connection broke"
            if self._waiting:
                self._waiting.reschedule(0)

    async def _write(self) -> None:
        try:
            while True:
                data = await self._outbox.get()
                await self._socket.send_bytes(data)
                self.queued -= len(data)
                self._written += len(data)
                self._progress.set()
        except (OSError, ClientError) as error:
            self.close(str(error))
