"""What the history drops: all that is too old, and beyond its bound the earliest jobs of the users who have most.

Counting each user's rows reads a whole index, so it is done only once a hundredth of the history has been replaced.
"""

from collections import Counter

from sqlalchemy import exists, func, or_, select

from hasched.state.rows import Retention
from hasched_storage.snapshot import Writer
from hasched_storage.snapshot_schema import history

_RECOUNT_PART = 100
_elements = history.alias("elements")
_NO_ELEMENTS = or_(history.c.elements == 0, ~exists().where(_elements.c.parent == history.c.key))
"""An array has a lower id than its elements, and must outlast them."""


class Purger:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        """Each user's rows at the last count, less those that were dropped for the bound since."""

    def purge(self, writer: Writer, retention: Retention, most: int) -> None:
        """Drops up to `most` rows for each of the two causes."""
        writer.delete_first(history, history.c.ended, most, history.c.ended < retention.since)
        if retention.most is None or (rows := _rows(writer)) <= retention.most:
            return
        if abs(self._counts.total() - rows) > rows // _RECOUNT_PART:
            by_user = select(history.c.user, func.count()).group_by(history.c.user)
            self._counts = Counter({row[0]: row[1] for row in writer.values(by_user)})
        goal = max(retention.most, rows - most)
        while (excess := (rows := _rows(writer)) - goal) > 0 and self._counts:
            (user, count), (_, second) = [*self._counts.most_common(2), ("", 0)][:2]
            wanted = min(excess, max(count - second, excess // len(self._counts), 1))
            writer.delete_first(history, history.c.key, wanted, history.c.user == user, _NO_ELEMENTS)
            self._counts[user] -= (dropped := rows - _rows(writer))
            if not dropped:
                del self._counts[user]


def _rows(writer: Writer) -> int:
    return writer.meta.tallies.get(history.name, (0, 0))[0]
