"""Scripts, environments and pages of lines, of which the state knows only the sizes and sums.

No rule reads their text, so it passes through `apply` into `Changes.texts`, and from there into the snapshot's table
`blobs`. Its sums are those of the stored row, so a replica that keeps the text in memory has the same checksum.
"""

from hashlib import blake2b
from zlib import crc32

import msgspec

from hasched.model.jobs import Job, Record

_encode = msgspec.json.Encoder().encode
_SEED = crc32(b"blobs")


class Blob(Record, frozen=True):
    size: int
    """Of its stored record, in bytes."""
    crc: int
    """Its part of the running checksum."""
    digest: int
    """Its part of `checks.digest`."""


def blob_of(name: str, text: str) -> Blob:
    record, key = _encode(text), _encode(name)
    digest = blake2b(b'["blobs",%b,%b]' % (key, record), digest_size=16).digest()
    return Blob(len(record), crc32(b"[%b,%b]" % (key, record), _SEED), int.from_bytes(digest))


def blobs_of(job: Job) -> list[str]:
    return [name for name in (job.env, job.script, *job.spec.lines) if name]
