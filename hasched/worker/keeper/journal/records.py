"""The journal's records, their stored form, and what reading them back amounts to. No I/O.

A record is one line: eight hex digits of CRC-32, a space, and JSON. A last line that was cut short is a write that
nobody relied on. Any other damage may hide an attempt that was started, so the journal must then take a new id.
"""

import zlib
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from hasched.model.errors import Invalid
from hasched.model.jobs import Record
from hasched.model.launch import Key
from hasched.worker.keeper.protocol import Held

JOURNAL_FORMAT = 1
MAX_FORGOTTEN = 50_000
"""How many of the latest forgotten attempts are still refused."""


class _Line(Record, frozen=True, tag_field="type"):
    pass


class JournalHeader(_Line, frozen=True, tag="header"):
    format: int
    id: str


class Obeyed(_Line, frozen=True, tag="obeyed"):
    epoch: int
    term: int


class Accepted(_Line, frozen=True, tag="accepted"):
    """On disk before any process of the attempt exists."""

    job: int
    attempt: int
    epoch: int
    boot: str
    user: str = ""


class Spawned(_Line, frozen=True, tag="spawned"):
    """A process that existed at boot time `seen`. Never synced: what ends the page cache ends the process too."""

    job: int
    attempt: int
    pid: int
    seen: float


class Reaped(_Line, frozen=True, tag="reaped"):
    """These ids may be given out again, and no longer lead to the attempt's processes. Never synced."""

    job: int
    attempt: int
    pids: tuple[int, ...]


class Exited(_Line, frozen=True, tag="exited"):
    held: Held


class Forgotten(_Line, frozen=True, tag="forgotten"):
    keys: tuple[Key, ...]


Line = JournalHeader | Obeyed | Accepted | Spawned | Reaped | Exited | Forgotten


@dataclass
class JournalState:
    """The sum of a journal's records."""

    id: str = ""
    epoch: int = 0
    term: int = 0
    accepted: dict[Key, Accepted] = field(default_factory=dict)
    spawned: dict[Key, dict[int, Spawned]] = field(default_factory=dict)
    exited: dict[Key, Held] = field(default_factory=dict)
    forgotten: OrderedDict[Key, None] = field(default_factory=OrderedDict)

    def add(self, line: Line) -> None:
        match line:
            case Accepted():
                self.accepted[line.job, line.attempt] = line
            case Spawned() if (line.job, line.attempt) in self.accepted:
                self.spawned.setdefault((line.job, line.attempt), {})[line.pid] = line
            case Reaped():
                for pid in line.pids:
                    self.spawned.get((line.job, line.attempt), {}).pop(pid, None)
            case Exited():
                self.accepted.pop(line.held.key, None)
                self.spawned.pop(line.held.key, None)
                self.exited[line.held.key] = line.held
            case Forgotten():
                self._forget(line.keys)
            case Obeyed():
                if line.epoch > self.epoch:
                    # A restored cluster does not know of these attempts, and may give their numbers out again.
                    self.forgotten.clear()
                self.epoch, self.term = line.epoch, line.term
            case JournalHeader():
                self.id = line.id

    def lines(self) -> list[Line]:
        """The fewest records with the same sum."""
        return [
            JournalHeader(JOURNAL_FORMAT, self.id),
            Obeyed(self.epoch, self.term),
            Forgotten(tuple(self.forgotten)),
            *self.accepted.values(),
            *(line for lines in self.spawned.values() for line in lines.values()),
            *map(Exited, self.exited.values()),
        ]

    def _forget(self, keys: Iterable[Key]) -> None:
        for key in keys:
            held = self.exited.pop(key, None)
            if held is None or held.epoch == self.epoch:
                self.forgotten[key] = None
        while len(self.forgotten) > MAX_FORGOTTEN:
            self.forgotten.popitem(last=False)


_encoder = msgspec.json.Encoder()
_decoder: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)


def encode(lines: Iterable[Line]) -> bytes:
    return b"".join(b"%08x %b\n" % (zlib.crc32(body), body) for body in map(_encoder.encode, lines))


def replay(data: bytes) -> tuple[JournalState, bool]:
    """All that can be read, and whether that is all there was."""
    *rows, tail = data.split(b"\n")
    ledger = JournalState()
    # What is left of a line that was cut short has no zeroes, and does not go on after a whole record.
    sound = b"\0" not in tail and _decode(tail[:-1]) is None
    for line in map(_decode, rows):
        if isinstance(line, JournalHeader) and line.format > JOURNAL_FORMAT:
            raise Invalid(f"the journal has format {line.format}, from a later release; upgrade hasched on this host")
        if line is None:
            sound = False
        else:
            ledger.add(line)
    return ledger, sound and bool(ledger.id)


def _decode(row: bytes) -> Line | None:
    if row[:9] != b"%08x " % zlib.crc32(row[9:]):
        return None
    try:
        return _decoder.decode(row[9:])
    except msgspec.DecodeError:
        return None
