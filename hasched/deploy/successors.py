"""This user's notes of the clusters that restores and recoveries have made on this host.

A backup bounds the ids of the cluster that it was taken from, but cannot know of another that was made from it since.
A second restore finds that one here, and starts above its ids too.
"""

import logging
import os
from pathlib import Path

import msgspec

from hasched.client.config import default_dir
from hasched.state import ids

log = logging.getLogger(__name__)

CLOCK_ERROR = 300.0
"""Less than that of `ids`, or hourly trial restores would each skip the ids of the one before."""


class Successor(msgspec.Struct, frozen=True):
    source: str
    made: str
    """With `source`, a cluster's id."""
    time: float
    next_id: int


def _file() -> Path:
    return Path(default_dir()).with_name("restores.jsonl")


def note(successor: Successor) -> None:
    """A host that cannot keep notes must still be able to restore."""
    try:
        _file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _file().open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(successor))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        log.warning("cannot write %s, so give --next-id if you restore this cluster again: %s", _file(), error.strerror)


def above_all(source: str, as_of: float, now: float) -> int:
    """An id that no successor of that cluster can have reached. One that the cluster outlived was only a trial."""
    try:
        lines = _file().read_bytes().splitlines()
    except OSError:
        return 0
    family, next_id = {source}, 0
    for line in lines:
        try:
            each = msgspec.json.decode(line, type=Successor)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
        if each.source in family and each.time > as_of - CLOCK_ERROR:
            family.add(each.made)
            next_id = max(next_id, ids.beyond(each.next_id, now - each.time))
    return next_id
