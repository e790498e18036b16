"""Cuts the time of a usage report into hours, days, weeks or months by the local calendar."""

import datetime
import time
from collections.abc import Iterator
from itertools import islice

from hasched.model.errors import Invalid

PERIODS = ("hour", "day", "week", "month")
DEFAULT_SECONDS = 30 * 86400
MAX_CUTS = 399


def cuts(start: float | None, end: float | None, per: str) -> list[int]:
    end = time.time() if end is None else end
    found = list(islice(_starts(max(0, end - DEFAULT_SECONDS) if start is None else start, end, per), MAX_CUTS + 1))
    if len(found) > MAX_CUTS:
        raise Invalid(f"that is more than {MAX_CUTS + 1} periods; choose a longer --per, or a later --from")
    return found


def _starts(start: float, end: float, per: str) -> Iterator[int]:
    """The starts of the local hours, days, weeks or months between the two."""
    if per == "hour":
        first = datetime.datetime.fromtimestamp(start).replace(minute=0, second=0, microsecond=0)
        yield from range(int(first.timestamp()) + 3600, int(end), 3600)
        return
    day = datetime.datetime.combine(datetime.date.fromtimestamp(start), datetime.time())
    while (day := day + datetime.timedelta(days=1)).timestamp() < end:
        if per == "day" or (day.weekday() == 0 if per == "week" else day.day == 1):
            yield int(day.timestamp())
