"""The texts that the history keeps, so that its jobs can be requeued: blobs, and the records that it abridges.

A blob moves here when the last job in memory lets go of it, which is after all its jobs have ended. So by its age it
outlasts them. Beyond the bound on bytes, the oldest of the user who has most go sooner.
"""

from collections import Counter
from collections.abc import Iterator

import msgspec
from sqlalchemy import func, select

from hasched.persistence.abridging import LARGE_BYTES, abridged, whole_name
from hasched.state import Changes
from hasched.state.blobs import blobs_of
from hasched.state.rows import Header
from hasched_storage.snapshot import Row, Writer, among
from hasched_storage.snapshot_schema import history_texts as table
from hasched_storage.snapshot_schema import metadata

ROW_BYTES = 300
"""What a row takes beside its text, with its indexes."""
MAX_DROPPED = 5000
"""In one write, for each of the two causes."""
_RECOUNT_PART = 100
_ROWS_AT_ONCE = 100

_encode = msgspec.json.Encoder().encode


class HistoryTexts:
    def __init__(self) -> None:
        self._uncounted = float("inf")
        """The bytes that have come since the table was last found within its bound. Counting reads a whole index."""

    def keep(self, writer: Writer, changes: Changes, header: Header) -> None:
        """Call before the blobs that `changes` drop are deleted."""
        if not (most := header.retention.text_bytes):
            return
        writer.put(table, self._rows(writer, changes, header.time))
        writer.delete_first(table, table.c.since, MAX_DROPPED, table.c.since < header.retention.since)
        if self._uncounted > most // _RECOUNT_PART and _trim(writer, most):
            self._uncounted = 0

    def _rows(self, writer: Writer, changes: Changes, now: float) -> Iterator[Row]:
        owners = {name: job.user for job in changes.archived.values() for name in blobs_of(job)}
        for name, record in _dropped(writer, changes):
            self._uncounted += (size := len(record) + ROW_BYTES)
            yield name, owners.get(name, ""), size, now, record
        for job in changes.archived.values():
            if abridged(job) != job and len(whole := _encode(job)) > LARGE_BYTES:
                self._uncounted += (size := len(whole) + ROW_BYTES)
                yield whole_name(job.id), job.user, size, now, _encode(whole.decode())


def _dropped(writer: Writer, changes: Changes) -> Iterator[tuple[str, bytes]]:
    names, blobs = sorted(name for name, blob in changes.blobs.items() if blob is None), metadata.tables["blobs"]
    yield from ((name, _encode(changes.texts[name])) for name in names if name in changes.texts)
    left = [name for name in names if name not in changes.texts]
    while left and (chunk := writer.fetch_some(blobs, [among(blobs.c.key, left)], _ROWS_AT_ONCE)).keys:
        yield from zip(chunk.keys, chunk.records, strict=True)
        left = left[left.index(chunk.keys[-1]) + 1 :]


def _trim(writer: Writer, most: int) -> bool:
    """Whether the table is within its bound."""
    c = table.c
    totals = writer.values(select(c.user, func.sum(c.size)).group_by(c.user))
    sizes = Counter({row[0]: row[1] for row in totals})
    if (excess := sizes.total() - most) <= 0:
        return True
    (user, size), (_, second) = [*sizes.most_common(2), ("", 0)][:2]
    wanted, names = min(excess, max(size - second, most // _RECOUNT_PART, 1)), []
    oldest = select(c.since, c.key, c.size).where(c.user == user).order_by(c.since).limit(MAX_DROPPED)
    for _, name, size in sorted(writer.values(oldest)):
        if wanted <= 0:
            break
        names.append(name)
        wanted -= size
    writer.delete(table, names)
    return False
