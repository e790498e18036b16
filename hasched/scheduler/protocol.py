"""What a controller and its scheduler say to each other: one JSON message a line.

Both ends are the same release, so the protocol has no version. `Reset`, `Events` and `Synced` lines are also copied
into the recording, which makes those three part of a stored format.
"""

import logging
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from hasched.model.commands import Decide
from hasched.model.decisions import LimitUse, Why
from hasched.model.events import Event
from hasched.model.hostpools import HostPlan, HostQuestion

log = logging.getLogger(__name__)
T = TypeVar("T")


class Message(Struct, frozen=True, tag_field="type", omit_defaults=True):
    pass


class Reset(Message, frozen=True, tag="reset"):
    """Forget everything. The events that follow, up to `Synced`, are a snapshot."""

    seed: int


class Events(Message, frozen=True, tag="events"):
    events: list[Event]


class Synced(Message, frozen=True, tag="synced"):
    pass


class Lead(Message, frozen=True, tag="lead"):
    """Decide under any later claim of `owner`. An empty owner stops the rounds."""

    owner: str


class Ping(Message, frozen=True, tag="ping"):
    mark: int
    """The bytes sent so far. Its echo tells the controller how far behind the scheduler is."""


class Ask(Message, frozen=True, tag="ask"):
    """Every question also puts the recording on disk."""

    id: int
    why: tuple[int, ...] = ()
    limits: bool = False
    brief: bool = False
    hosts: HostQuestion | None = None


class Hello(Message, frozen=True, tag="hello"):
    plugins: dict[str, list[str]]


class Pong(Message, frozen=True, tag="pong"):
    mark: int
    last_round: float | None
    recording: str
    """`on`, `off`, or why it has stopped."""


class Answer(Message, frozen=True, tag="answer"):
    id: int
    why: tuple[Why, ...] = ()
    limits: tuple[LimitUse, ...] = ()
    error: str = ""
    hosts: HostPlan | None = None


Inbound = Reset | Events | Synced | Lead | Ping | Ask
Outbound = Hello | Pong | Answer | Decide

INBOUND: msgspec.json.Decoder[Inbound] = msgspec.json.Decoder(Inbound)
OUTBOUND: msgspec.json.Decoder[Outbound] = msgspec.json.Decoder(Outbound)
_encode = msgspec.json.Encoder().encode


class _UnreadEvents(Struct):
    events: list[Raw]


def encode(message: Struct) -> bytes:
    return _encode(message) + b"\n"


def decode(decoder: msgspec.json.Decoder[T], line: bytes) -> T | Events:
    """An event that cannot be read is reported and left out; the rest of its batch stands."""
    try:
        return decoder.decode(line)
    except msgspec.ValidationError as error:
        if "$.events[" not in str(error):
            raise
    events: list[Event] = []
    for raw in msgspec.json.decode(line, type=_UnreadEvents).events:
        try:
            events.append(msgspec.json.decode(raw, type=Event))
        except msgspec.ValidationError as error:
            log.error("an event cannot be read, and is left out: %s", error)
    return Events(events)


class Lines:
    """Cuts a stream of bytes into lines, in time linear in its length."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        *lines, rest = data.split(b"\n")
        if lines and self._parts:
            lines[0] = b"".join([*self._parts, lines[0]])
            self._parts.clear()
        if rest:
            self._parts.append(rest)
        return lines
