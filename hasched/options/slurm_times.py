"""Slurm's ways to write a length of time and a point in time."""

import re
import time

from hasched.model.errors import Invalid
from hasched.model.units import parse_moment

_HOURS = {"midnight": "0:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_CLOCK = r"[0-9]{1,2}:[0-9]{2}(?::[0-9]{2})?"
_DATES = (
    rf"([0-9]{{2}})([0-9]{{2}})([0-9]{{2}})?(?:-({_CLOCK}))?",
    rf"([0-9]{{1,2}})[/.]([0-9]{{1,2}})(?:[/.]([0-9]{{2}}|[0-9]{{4}}))?(?:-({_CLOCK}))?",
)


def parse_time(text: str) -> float | None:
    """Seconds from `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`, rounded up to minutes. None is no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    found = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text.strip())
    if not found:
        raise Invalid(f"{text!r} is not a time limit; write minutes, MM:SS, HH:MM:SS, D-HH or D-HH:MM:SS")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return float(-(-seconds // 60) * 60) or None


def parse_point(text: str, *, past: bool = False, now: float | None = None) -> float:
    """Besides our own forms, `4pm`, `teatime`, `MMDD[YY]` and `MM/DD[/YY][-HH:MM]`.

    A date without a year is the next such day, or with `past` the last. A time of day is then today's.
    """
    now = time.time() if now is None else now
    word = _HOURS.get(text.lower(), text.lower())
    if clock := re.fullmatch(r"(0?[1-9]|1[0-2])((?::[0-9]{2}){0,2}) ?([ap])m", word):
        word = f"{int(clock[1]) % 12 + 12 * (clock[3] == 'p')}{clock[2] or ':00'}"
    if re.fullmatch(_CLOCK, word):
        return parse_moment(f"today {word}" if past else word, now, past)
    date = re.fullmatch(_DATES[0], word) or re.fullmatch(_DATES[1], word)
    if not date:
        return parse_moment(text, now, past)

    def in_year(year: int) -> float:
        hour, _, rest = (date[4] or "0:00").partition(":")
        try:
            return parse_moment(f"{year}-{int(date[1]):02}-{int(date[2]):02}T{int(hour):02}:{rest}", now, past)
        except Invalid:
            raise Invalid(f"{text!r} is not a date; write the month first, or write it like 2031-05-04") from None

    if date[3]:
        return in_year(int(date[3]) + 2000 * (len(date[3]) == 2))
    year = time.localtime(now).tm_year
    return in_year(year if (in_year(year) <= now) == past else year + (-1 if past else 1))
