"""Slurm's ways to write numbers, sizes, lists and names. Each reader raises `Invalid` with what it wants."""

import re

from hasched.model.errors import Invalid
from hasched.model.units import parse_size
from hasched.options.slurm_times import parse_time

LONGEST_TIME = 3650 * 86400
LARGEST_AMOUNT = 10**12
_UNLIMITED = ("unlimited", "infinite", "-1")


def number(text: str) -> int:
    """Zero for no limit."""
    if text.lower() in _UNLIMITED:
        return 0
    if not (found := re.fullmatch(r"([0-9]{1,10})([kK]?)", text)) or int(found[1]) >= 2**32:
        raise Invalid("write a whole number")
    return int(found[1]) * (1024 if found[2] else 1)


def size(text: str) -> int:
    """MiB, and zero for no limit."""
    if (mebibytes := 0 if text.lower() in _UNLIMITED else parse_size(text)) > 2**40:
        raise Invalid("no host has that much; write a number of MiB")
    return mebibytes


def duration(text: str) -> float:
    """Seconds, and zero for no limit, which is also what ten years and more come to."""
    seconds = None if text.lower() == "none" else parse_time(text)
    return seconds if seconds and seconds <= LONGEST_TIME else 0.0


def amount(text: str) -> int:
    """Of a generic resource. From `M` up it counts in MiB, as it does in a job's `--gres`."""
    if not (found := re.fullmatch(r"([0-9]{1,12})([kmgtp]?)", text.lower())):
        raise Invalid(f"{text!r} is not a count; write it like 4 or 100G")
    count = parse_size(text) if found[2] not in ("", "k") else int(found[1]) * (1024 if found[2] else 1)
    if count > LARGEST_AMOUNT:
        raise Invalid(f"{text!r} is more than a resource can have, which is 10^12")
    return count


def yes(text: str) -> bool:
    if text.lower() not in ("yes", "true", "up", "1", "no", "false", "down", "0"):
        raise Invalid("write YES or NO")
    return text.lower() in ("yes", "true", "up", "1")


def words(text: str) -> list[str]:
    return [word for word in re.split(r"[,\s]+", text) if word]


def name(text: str) -> str:
    """One that a list in the config takes for nothing but itself."""
    if not (re.fullmatch(r"(?!@)[^\s,~*?\[\]]{1,200}", text) and text.isprintable()):
        raise Invalid(
            f"{text[:60]!r} cannot be a name here; use up to 200 characters, and none of , ~ * ? [ ] or blanks"
        )
    return text


def names(text: str) -> list[str]:
    """Empty for `ALL`."""
    return [] if text.lower() == "all" else [name(word) for word in words(text)]
