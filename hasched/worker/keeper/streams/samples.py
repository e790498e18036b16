"""An ended attempt's samples. They are one more stream of the spool, and so have its bounds, owners and retention."""

import msgspec

from hasched.model.launch import MAX_CHUNK, Assignment, Key
from hasched.model.samples import Point
from hasched.worker.keeper.streams.spool import Spool, stream_name

FEWEST_KEPT = 3
"""Fewer make no curve, and a file for each short job would slow a sweep of them."""

_decoder = msgspec.msgpack.Decoder(tuple[Point, ...])


def keep_samples(spool: Spool, job: Assignment, points: tuple[Point, ...]) -> None:
    if len(points) >= FEWEST_KEPT:
        name = stream_name(job.epoch, *job.key, "samples")
        spool.append(name, job.user, 0, msgspec.msgpack.encode(points))
        spool.close(name)


def kept_samples(spool: Spool, epoch: int, key: Key) -> tuple[Point, ...]:
    """Empty where none were kept, or the spool has dropped any part of them."""
    try:
        return _decoder.decode(spool.read(stream_name(epoch, *key, "samples"), 0, MAX_CHUNK).data)
    except msgspec.DecodeError:
        return ()
