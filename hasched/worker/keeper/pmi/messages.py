"""What a PMI server and its keeper tell each other: MessagePack, each message behind its length. No I/O."""

from collections.abc import Iterator
from typing import Annotated, Generic, Literal, TypeVar

import msgspec

MAX_DATA = 15 << 20
"""What one host's ranks may add between two barriers."""
BACKLOG = 4096
"""Of the port that tasks call."""
_HEADER = 4

LocalRank = Annotated[int, msgspec.Meta(ge=0)]


class Layout(msgspec.Struct, frozen=True):
    name: str
    """The step's key-value space and PMIx namespace."""
    hosts: tuple[str, ...]
    ranks: tuple[tuple[int, ...], ...]
    """Those of each host, in the order of their local ranks."""
    node: int
    """This host's place in `hosts`."""

    @property
    def size(self) -> int:
        return sum(map(len, self.ranks))

    @property
    def here(self) -> tuple[int, ...]:
        return self.ranks[self.node]


class Gathered(msgspec.Struct, frozen=True, tag=True):
    """The answer to the oldest open `Gather`: what each host gave."""

    data: list[bytes]


class Gather(msgspec.Struct, frozen=True, tag=True):
    """All ranks on this host have reached a barrier."""

    data: bytes


class Presence(msgspec.Struct, frozen=True, tag=True):
    """Sent before the rank has its answer, so the keeper can read it before it learns of the task's exit."""

    local_rank: LocalRank
    event: Literal["joined", "finalized", "lost"]


class Abort(msgspec.Struct, frozen=True, tag=True):
    reason: str
    exit_code: int = 1


ToKeeper = Gather | Presence | Abort
M = TypeVar("M")


def framed(message: Gathered | ToKeeper) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_HEADER) + body


class MessageReader(Generic[M]):
    def __init__(self, decoder: msgspec.msgpack.Decoder[M], limit: int) -> None:
        self._decoder, self._limit = decoder, limit
        self._buffer = bytearray()

    @property
    def waiting(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[M]:
        """Raises `ValueError` for what is no message."""
        self._buffer += data
        while len(self._buffer) >= _HEADER:
            if (end := _HEADER + int.from_bytes(self._buffer[:_HEADER])) > self._limit:
                raise ValueError(f"a message of {end} bytes is too long")
            if len(self._buffer) < end:
                return
            body = self._buffer[_HEADER:end]
            del self._buffer[:end]
            try:
                message = self._decoder.decode(body)
            except (msgspec.DecodeError, RecursionError) as error:
                raise ValueError(str(error)) from None
            yield message


def keeper_reader() -> MessageReader[ToKeeper]:
    return MessageReader(msgspec.msgpack.Decoder(ToKeeper), MAX_DATA + 1024)


def server_reader() -> MessageReader[Gathered]:
    return MessageReader(msgspec.msgpack.Decoder(Gathered), 1 << 32)


def called_abort(rank: int, code: int, said: str = "") -> Abort:
    """Only the low byte of a code reaches a shell, and an abort must not look like success."""
    words = f": {said}" if said.strip() and said != "N/A" else ""
    return Abort(f"task {rank} called MPI_Abort with code {code}{words}", code & 255 or 1)


def called_spawn(rank: int) -> Abort:
    return Abort(f"task {rank} called MPI_Comm_spawn, which srun does not serve; start the program with mpiexec")
