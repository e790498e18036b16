"""The streams between a step's client and its part on one host. Standard library only.

Both are read and written by byte offset like any step's, and hold frames: a kind, a number, a length and the data.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

_HEADER = struct.Struct("!BII")


class Kind(IntEnum):
    STDOUT = 1
    STDERR = 2
    """With `STDOUT`: what the task of this rank wrote."""
    EXIT = 3
    """Of the task of this rank, as JSON: `exit_code` as a shell reports it, `signal`, and `reason` if it never ran."""
    ABORT = 4
    """The step cannot go on. The number is the exit code for the client, and the data says why."""
    END = 5
    """The last frame: no process is left. As JSON, `used` and `starved`."""
    MESSAGE = 6
    """To the client, for the host of this place in the step. From the client, the number is the sender's place."""
    GATHER = 7
    """A tag, a zero byte, and this host's piece. From the client, every host's as `MESSAGE` frames, or none: one of
    the hosts has ended."""


class Frame(NamedTuple):
    kind: int
    number: int
    data: bytes


def frame(kind: Kind, number: int, data: bytes) -> bytes:
    return _HEADER.pack(kind, number, len(data)) + data


class FrameReader:
    """Takes a stream in pieces that are cut anywhere."""

    def __init__(self) -> None:
        self._pending = bytearray()

    @property
    def waiting(self) -> int:
        return len(self._pending)

    def take(self, data: bytes) -> list[Frame]:
        pending, frames, at = self._pending, [], 0
        pending += data
        while len(pending) - at >= _HEADER.size:
            kind, number, size = _HEADER.unpack_from(pending, at)
            if (end := at + _HEADER.size + size) > len(pending):
                break
            frames.append(Frame(kind, number, bytes(pending[at + _HEADER.size : end])))
            at = end
        del pending[:at]
        return frames
