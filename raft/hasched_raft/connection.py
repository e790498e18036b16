"""One TLS connection between two members: frames, and the handshake.

A frame is a 4-byte length, a 1-byte kind and that many bytes. Each side opens with a handshake, and nothing else is
accepted before it. Frames of an unknown kind are skipped, so that a later release can add some.
"""

import asyncio
import struct
from typing import Any, Protocol, cast

import msgspec

from hasched_raft.protocols import MAX_MESSAGE_BYTES

WIRE_VERSION = 1
HELLO, INFO, MESSAGE = range(3)
MAX_HELLO_BYTES = 4096
# Far more than the windows above ever have in flight.
MAX_UNSENT_BYTES = 32 * 1024 * 1024

_HEADER = struct.Struct("!IB")


class Hello(msgspec.Struct, frozen=True):
    versions: list[int]
    """The wire versions that the sender speaks."""
    cluster: str
    name: str
    session: str
    """Differs with each start of the sender."""
    members: list[str] = []
    """The bootstrap members, sorted, until the first change. Those who disagree on them disagree on majorities."""


class Owner(Protocol):
    def opened(self, connection: "Connection") -> None: ...
    def identified(self, connection: "Connection", hello: Hello) -> None: ...
    def frame(self, connection: "Connection", kind: int, body: bytes) -> None: ...
    def closed(self, connection: "Connection") -> None: ...


class Connection(asyncio.Protocol):
    def __init__(self, owner: Owner, dialled: str | None) -> None:
        self.dialled = dialled
        """The member that this side meant to reach, or None if the other side dialled."""
        self.hello: Hello | None = None
        """Set by the owner when it accepts the handshake."""
        self.silent_ticks = 0
        self.problem: str | None = None
        self.ended = asyncio.Event()
        self._owner = owner
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()

    @property
    def certificate(self) -> dict[str, Any] | None:
        return self._transport.get_extra_info("peercert") if self._transport else None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._owner.opened(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.problem = self.problem or (f"the connection broke: {error}" if error else "it closed the connection")
        self.ended.set()
        self._owner.closed(self)

    def eof_received(self) -> None:
        self.close("it closed the connection")

    def close(self, problem: str) -> None:
        """The owner hears of it on a later turn of the loop."""
        if self.problem is None:
            self.problem = problem
            if self._transport is not None:
                self._transport.abort()

    def send(self, kind: int, body: bytes) -> None:
        transport = self._transport
        if transport is None or self.problem is not None or transport.is_closing():
            return
        if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self.close("it does not read what is sent to it")
            return
        try:
            transport.write(_HEADER.pack(len(body), kind) + body)
        except (OSError, RuntimeError) as error:
            # uvloop raises when the socket under the TLS layer has just closed.
            self.close(f"the connection broke: {error}")

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if self.hello is not None:
            self.silent_ticks = 0
        while self.problem is None and len(buffer) >= _HEADER.size:
            size, kind = _HEADER.unpack_from(buffer)
            end = _HEADER.size + size
            if self.hello is None and (kind != HELLO or size > MAX_HELLO_BYTES):
                self.close("it does not speak this protocol")
            elif size > MAX_MESSAGE_BYTES:
                self.close(f"it sent a frame of {size} bytes, over the limit of {MAX_MESSAGE_BYTES}")
            elif len(buffer) < end:
                return
            else:
                body = bytes(buffer[_HEADER.size : end])
                del buffer[:end]
                self._deliver(kind, body)

    def _deliver(self, kind: int, body: bytes) -> None:
        if self.hello is not None:
            self._owner.frame(self, kind, body)
            return
        try:
            hello = msgspec.json.decode(body, type=Hello)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self.close("its handshake cannot be read")
        else:
            self._owner.identified(self, hello)
