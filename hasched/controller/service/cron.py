"""Due times from a cron expression and a time zone, as Debian's cron has them.

Where the minute and the hour are both fixed, a time in the repeated hour is due at its first pass, and one in the
skipped hour as the clocks jump. An expression whose minute or hour starts with `*` follows the clock.
"""

import re
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from hasched.model.errors import Invalid, nearest

_SHORTCUTS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
    "@elevenses": "0 11 * * *",
    "@fika": "0 15 * * *",
    "@teatime": "0 16 * * *",
}
_FORM = "write MINUTE HOUR DAY MONTH WEEKDAY, like '30 2 * * *'"
_ZONE = r"[A-Z][\w+-]*(/[\w+-]+){0,2}"
"""The capital leaves out `localtime`, which would mean another zone under each leader."""


def next_due(cron: str, zone: str, after: float) -> float:
    """The first due time that is later than `after`."""
    try:
        moments = CronSim(_expression(cron), datetime.fromtimestamp(after, _zone(zone)))
    except CronSimError as error:
        raise Invalid(f"{cron!r} is not a cron expression: {str(error).lower()}; {_FORM}") from None
    # From within the second pass of a repeated hour, the library first gives the times of the first pass.
    if (due := next((each for each in map(datetime.timestamp, moments) if each > after), None)) is None:
        raise Invalid(f"{cron!r} is never due")
    return due


def _expression(cron: str) -> str:
    fields = cron.lower().split()
    if len(fields) == 1 and fields[0].startswith("@"):
        if fields[0] not in _SHORTCUTS:
            raise Invalid(f"{cron!r} is not a cron expression; {nearest(fields[0], _SHORTCUTS)}")
        return _SHORTCUTS[fields[0]]
    # With seconds the library would run a fixed hour twice in autumn, and not at all in spring.
    if len(fields) == 6 and fields[2:] != ["*"] * 4:
        raise Invalid(f"{cron!r} has six fields, which is only for seconds, as in '*/10 * * * * *'; {_FORM}")
    return cron


def _zone(name: str) -> ZoneInfo:
    try:
        if re.fullmatch(_ZONE, name, re.ASCII):
            return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    raise Invalid(f"there is no time zone {name!r}; name one like Europe/Berlin or UTC")
