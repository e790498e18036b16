"""What members say to each other: MessagePack arrays that start with a tag and the sender's term.

Tags and the order of fields are the wire format. A later release may add tags, and fields with defaults at the
end; this one ignores both.
"""

from typing import Literal

import msgspec

from hasched_raft.membership import Membership
from hasched_raft.protocols import Entry


class _Message(msgspec.Struct, array_like=True, frozen=True, gc=False):
    term: int


class Heartbeat(_Message, tag=1, frozen=True):
    """The leader is alive. Rounds count up within a term."""

    commit: int
    round: int


class HeartbeatAck(_Message, tag=2, frozen=True):
    round: int
    boot: int
    """Differs with each start of the sender."""
    rejoining: bool


class Append(_Message, tag=3, frozen=True):
    prev_index: int
    prev_term: int
    entries: list[Entry]
    commit: int
    epoch: int
    """Counts the leader's rewinds for this follower, so that a run of rejections causes only one."""


class Ack(_Message, tag=4, frozen=True):
    """Accepted or not, the follower's log matches the leader's up to `index`."""

    accepted: bool
    index: int
    epoch: int
    boot: int
    rejoining: bool
    last: tuple[int, int] = (0, 0)
    """Index and term of its last entry. If the leader has that too, the logs match up to there."""


class PreVote(_Message, tag=5, frozen=True):
    """Would you vote for me in `term` + 1? Asking changes nothing."""

    last_index: int
    last_term: int


class PreVoteReply(_Message, tag=6, frozen=True):
    asked_in: int
    granted: bool


class VoteRequest(_Message, tag=7, frozen=True):
    last_index: int
    last_term: int


class Vote(_Message, tag=8, frozen=True):
    pass


class HandOver(_Message, tag=9, frozen=True):
    """Stand now: you have my whole log."""


class StatusQuery(_Message, tag=10, frozen=True):
    """From a member that has lost its store."""

    boot: int
    late: bool
    """Asked after any vote that the sender has forgotten has expired."""


class Status(_Message, tag=11, frozen=True):
    """Answers the query that it repeats, or none: it is also sent on connecting and on having rejoined."""

    rejoining: bool
    query: StatusQuery | None = None
    memberships: tuple[Membership, Membership] | None = None
    """The last that the sender knows to be committed, and the last that it holds."""
    leading: bool = True
    """A release that does not say this has fixed members, where a doubt costs nothing."""


class Admit(_Message, tag=12, frozen=True):
    """The entry at `index` was made after the leader had heard from this boot."""

    boot: int
    index: int


class Chunk(_Message, tag=13, frozen=True):
    """A piece of a snapshot."""

    transfer: int
    position: tuple[int, int]
    size: int
    offset: int
    data: bytes
    checksum: int
    """CRC-32 of the snapshot from its start to the end of this piece."""


TransferState = Literal["open", "done", "failed"]


class ChunkAck(_Message, tag=14, frozen=True):
    transfer: int
    received: int
    state: TransferState


class Retired(_Message, tag=15, frozen=True):
    """You have been removed: a committed membership lacks you."""


Message = (
    Heartbeat
    | HeartbeatAck
    | Append
    | Ack
    | PreVote
    | PreVoteReply
    | VoteRequest
    | Vote
    | HandOver
    | StatusQuery
    | Status
    | Admit
    | Chunk
    | ChunkAck
    | Retired
)

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes) -> Message | None:
    """None for what this release cannot read."""
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
