"""Durations, sizes, points in time and signals as people type and read them. Standard library only.

Durations are seconds, sizes MiB, and points in time seconds since the epoch. Each parser raises `Invalid` with an
example of what it wants, and refuses a form that has two common readings rather than guess.
"""

import re
import time

from hasched.model.errors import Invalid, nearest

TYPE_CHECKING = False
if TYPE_CHECKING:
    import datetime

_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})"
_SECONDS = {
    word: seconds
    for seconds, words in (
        (0.001, "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (7 * 86400, "w week weeks"),
    )
    for word in words.split()
}
_MEBIBYTES = {"b": 2.0**-20, "k": 2.0**-10, "m": 1.0, "g": 2.0**10, "t": 2.0**20, "p": 2.0**30}
_NAMED_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}


def parse_duration(text: str, bare: float = 1.0) -> float:
    """Seconds from `90m`, `1h30m`, `1:30:00` or `2-12:00:00`. A number alone counts in units of `bare` seconds."""
    word = text.strip().lower()
    if re.fullmatch(_NUMBER, word):
        return float(word) * bare
    if clock := re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9])", word):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    if pair := re.fullmatch(r"([0-9]+):([0-9]+)", word):
        first, second = pair.groups()
        raise Invalid(f"{text!r} could be hours or minutes; write {first}h{second}m or {first}m{second}s")
    parts = re.findall(rf"({_NUMBER}) *([a-z]+) *", word)
    whole = "".join(number + unit for number, unit in parts) == word.replace(" ", "")
    if not parts or not whole or any(unit not in _SECONDS for _, unit in parts):
        raise Invalid(f"{text!r} is not a duration; write it like 30s, 90m, 1h30m, 2d or 1:30:00")
    return float(sum(float(number) * _SECONDS[unit] for number, unit in parts))


def format_duration(seconds: float, exact: bool = False) -> str:
    """The two largest units, as in `1h30m`. With `exact`, all that `parse_duration` needs to read it back."""
    if seconds < 0:
        text = format_duration(-seconds, exact)
        return text if text == "0s" else f"-{text}"
    if not exact and seconds < 9.95:
        return f"{seconds:.{2 if seconds < 1 else 1}f}".rstrip("0").rstrip(".") + "s"
    left = round(seconds * 1000) if exact else round(seconds) * 1000
    parts: list[tuple[int, str]] = []
    for unit in ("d", "h", "m", "s", "ms"):
        count, left = divmod(left, round(_SECONDS[unit] * 1000))
        if count or parts:
            parts.append((count, unit))
    return "".join(f"{count}{unit}" for count, unit in (parts if exact else parts[:2]) if count) or "0s"


def parse_size(text: str, bare: str = "M") -> int:
    """MiB, rounded up, from `512M`, `4G` or `1.5GiB`. Units are powers of 1024; a number alone is in `bare`."""
    found = re.fullmatch(rf"({_NUMBER}) *(?:([kmgtp])(?:i?b|i)?|(b))?", text.strip().lower())
    if not found:
        raise Invalid(f"{text!r} is not a size; write it like 512M, 4G or 1.5T")
    number, prefix, byte = found.groups()
    return int(-(-float(number) * _MEBIBYTES[prefix or byte or bare[0].lower()] // 1))


def format_size(mebibytes: float, exact: bool = False) -> str:
    """As in `512M` or `1.5G`. With `exact`, in the largest unit that loses nothing."""
    for unit in "ptg":
        count = mebibytes / _MEBIBYTES[unit]
        if count >= 1 and (count.is_integer() or not exact):
            return f"{count:.1f}".removesuffix(".0") + unit.upper()
    return f"{mebibytes:.0f}M"


def parse_moment(text: str, now: float | None = None, past: bool = False) -> float:
    """A point in time from a date (`2031-05-04`, `2031-05-04T18:00`), `18:00`, `tomorrow 9:00`, `+2h` or `3d ago`.

    Times are local unless they carry an offset. A time of day or a duration alone points ahead, or back with `past`.
    """
    now = time.time() if now is None else now
    try:
        moment = _moment(text.strip().lower(), now, -1 if past else 1)
    except (ValueError, OverflowError):
        moment = -1
    if not 0 <= moment <= 2**35:
        raise Invalid(f"{text!r} is not a time; write it like 2031-05-04T18:00, 18:00, tomorrow, now+2h or '3d ago'")
    return moment


def _moment(word: str, now: float, direction: int) -> float:
    import datetime  # Most submissions name no time.

    if word == "now":
        return now
    if re.fullmatch(rf"@{_NUMBER}|[0-9]{{10}}(?:\.[0-9]+)?", word):
        return float(word.lstrip("@"))
    if shift := re.fullmatch(r"(?:now *)?([+-])(.+)", word):
        return now + parse_duration(shift[2]) * (1 if shift[1] == "+" else -1)
    if word.endswith(" ago"):
        return now - parse_duration(word.removesuffix(" ago"))
    if re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", word):
        return _pass_of(datetime.datetime.fromisoformat(word.upper()), now, direction)
    named = re.fullmatch(r"(yesterday|today|tomorrow)? *(?:([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?)?", word)
    if word and named:
        hour, minute, second = (int(part or 0) for part in named.groups()[1:])
        moment = datetime.datetime.fromtimestamp(now).replace(hour=hour, minute=minute, second=second, microsecond=0)
        if named[1]:
            return _pass_of(moment + datetime.timedelta(days=_NAMED_DAYS[named[1]]), now, direction)
        today = _pass_of(moment, now, direction)
        missed = (today - now) * direction < 0
        return _pass_of(moment + datetime.timedelta(days=direction), now, direction) if missed else today
    if not word[-1:].isalpha():
        raise ValueError(word)
    return now + direction * parse_duration(word)


def _pass_of(moment: "datetime.datetime", now: float, direction: int) -> float:
    """A time in the repeated hour comes twice. It means the first, unless that is over and the time points ahead."""
    first, second = (moment.replace(fold=fold).timestamp() for fold in (0, 1))
    return second if direction > 0 and first < now <= second else first


def format_moment(moment: float, zone: bool = False) -> str:
    """Local time to the second. With `zone`, in ISO 8601 with its offset, for files that travel."""
    if not zone:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
    text = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(moment))
    return f"{text[:-2]}:{text[-2:]}"


def parse_signal(text: str) -> str:
    """The name without `SIG`, from `usr1`, `SIGUSR1` or `10`."""
    import signal

    word = text.strip().upper()
    if word.isascii() and word.isdigit():
        word = format_signal(int(word[:6]))
    names = [name.removeprefix("SIG") for name in signal.Signals.__members__]
    name = word.removeprefix("SIG")
    if name not in names:
        raise Invalid(f"{text!r} is not a signal; {nearest(name, names)}")
    return name


def format_signal(number: int) -> str:
    """The name without `SIG`, or the number where it has none."""
    import signal

    try:
        return signal.Signals(number).name.removeprefix("SIG")
    except ValueError:
        return str(number)
