"""The periods over which budgets count. They follow from two strings of the config, and from no host's time zone.

A period is a day, a week, a month, a quarter, a year, a duration, or `ever`. They repeat in both directions from a
`start`, which is the first of January 1970 in UTC unless given, and a Monday for weeks.
"""

import calendar
import math
from datetime import UTC, datetime
from functools import lru_cache

from hasched.model.errors import Invalid
from hasched.model.units import parse_duration

NEVER = float(2**35)
"""The end of a period that has none."""
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_SECONDS = {"day": 86400.0, "week": 7 * 86400.0}


@lru_cache(maxsize=256)
def read_start(start: str, period: str) -> datetime:
    try:
        moment = datetime.fromisoformat(start or ("1970-01-05" if period == "week" else "1970-01-01"))
    except ValueError:
        moment = datetime.min
    if not 1970 <= moment.year < 3000:
        raise Invalid(f"{start[:80]!r} is not a date; write it like 2031-10-01, or 2031-10-01T00:00+02:00")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@lru_cache(maxsize=256)
def fixed_length(period: str) -> float | None:
    """None for one that goes by the calendar, or has no end."""
    if period in _MONTHS or period == "ever":
        return None
    try:
        seconds = _SECONDS.get(period) or parse_duration(period)
    except Invalid:
        seconds = 0
    if not 1 <= seconds < NEVER:
        raise Invalid(f'expected day, week, month, quarter, year, ever, or a duration like "30d", not {period!r:.80}')
    return seconds


def _months_on(anchor: datetime, months: int) -> float:
    """From the 31st, a shorter month's period begins on its last day."""
    year, month = divmod(anchor.year * 12 + anchor.month - 1 + months, 12)
    day = min(anchor.day, calendar.monthrange(year, month + 1)[1])
    return anchor.replace(year=year, month=month + 1, day=day).timestamp()


def period_at(period: str, start: str, now: float) -> tuple[float, float]:
    """The start and the end of the one that holds `now`."""
    anchor, now = read_start(start, period), min(max(now, 0.0), NEVER - 1)
    first = anchor.timestamp()
    if length := fixed_length(period):
        count = math.floor((now - first) / length)
        return first + count * length, first + (count + 1) * length
    if period == "ever":
        return (first, NEVER) if now >= first else (0.0, first)
    step, there = _MONTHS[period], datetime.fromtimestamp(now, anchor.tzinfo)
    months = ((there.year - anchor.year) * 12 + there.month - anchor.month) // step * step
    if _months_on(anchor, months) > now:
        months -= step
    return _months_on(anchor, months), _months_on(anchor, months + step)
