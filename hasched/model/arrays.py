"""The indexes of an array, and arithmetic on ranges of ids. Standard library only.

Indexes are written as in `1-100:2,200%10`: numbers and ranges with an optional step, perhaps in brackets, then a
throttle. They are kept as runs, so a million cost no more than one. The element at position P, counted from 0 in
index order, has the id of its array plus 1 plus P.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from hasched.model.errors import Invalid

MAX_ELEMENTS = 1_000_000
MAX_INDEX = 2**31 - 1
MAX_INTERLEAVED = 20_000
"""Stepped ranges that reach into each other have to be listed index by index."""

Ranges = tuple[tuple[int, int], ...]
"""Sorted, disjoint, inclusive ranges of job ids."""

_PART = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12})(?::([0-9]{1,12}))?)?")
_EXAMPLE = "write indexes as in 1-100, 0-99:10 or 1,5,7, and a throttle as in 1-100%10"


class Indexes(NamedTuple):
    runs: tuple[range, ...]
    """Ascending, and each ends before the next begins."""
    starts: tuple[int, ...]
    """The position of the first index of each run."""
    size: int
    throttle: int
    """How many elements may run at once; 0 is no bound."""

    def index_at(self, position: int) -> int:
        run = bisect_right(self.starts, position) - 1
        return self.runs[run][position - self.starts[run]]

    def position_of(self, index: int) -> int | None:
        run = bisect_right(self.runs, index, key=lambda run: run.start) - 1
        if run < 0 or index not in self.runs[run]:
            return None
        return self.starts[run] + self.runs[run].index(index)

    def values(self) -> Iterator[int]:
        return chain.from_iterable(self.runs)


@lru_cache(maxsize=1024)
def parse_array(text: str) -> Indexes:
    """Raises `Invalid`. An index that is named twice counts once."""
    body = re.sub(r"\s*([-,:%\[\]])\s*", r"\1", " ".join(text.split()))
    if bracketed := re.fullmatch(r"\[([^]]*)\](%.*)?", body):
        body = bracketed[1] + (bracketed[2] or "")
    body, percent, throttle = body.partition("%")
    if percent and not re.fullmatch(r"[0-9]{1,9}", throttle):
        raise Invalid(f"the array throttle {throttle[:40]!r} is not a whole number; {_EXAMPLE}")
    runs = _disjoint(sorted(map(_parse_run, body.split(",")), key=lambda run: run.start))
    starts = tuple(accumulate(map(len, runs), initial=0))
    if starts[-1] > MAX_ELEMENTS:
        raise Invalid(f"the array has {starts[-1]:,} elements, and the most is {MAX_ELEMENTS:,}; split it")
    return Indexes(tuple(runs), starts[:-1], starts[-1], int(throttle or 0))


def _parse_run(part: str) -> range:
    match = _PART.fullmatch(part)
    if match is None:
        raise Invalid(f"{part[:40]!r} is not an array index or range; {_EXAMPLE}")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise Invalid(f"the array range {part} runs backwards; write {last}-{first}")
    if last > MAX_INDEX:
        raise Invalid(f"the array index {last} is too large; the largest is {MAX_INDEX}")
    if step == 0:
        raise Invalid(f"the array range {part} has a step of 0; use 1 or more")
    return range(first, last + 1, step)


def _disjoint(runs: list[range]) -> list[range]:
    if all(run.step == 1 for run in runs):
        spans = union((run.start, run[-1]) for run in runs)
    elif all(before[-1] < after.start for before, after in pairwise(runs)):
        return runs
    elif sum(map(len, runs)) <= MAX_INTERLEAVED:
        spans = from_ids(chain.from_iterable(runs))
    else:
        raise Invalid(f"stepped array ranges may overlap only up to {MAX_INTERLEAVED:,} elements; keep them apart")
    return [range(first, last + 1) for first, last in spans]


def from_ids(ids: Iterable[int]) -> Ranges:
    return union((each, each) for each in ids)


def ids_in(ranges: Ranges) -> Iterator[int]:
    return chain.from_iterable(range(first, last + 1) for first, last in ranges)


def count(ranges: Ranges) -> int:
    return sum(last - first + 1 for first, last in ranges)


def contains(ranges: Ranges, value: int) -> bool:
    at = bisect_right(ranges, (value + 1,)) - 1
    return at >= 0 and value <= ranges[at][1]


def without(ranges: Ranges, value: int) -> Ranges:
    """`subtract` for one id, with no walk over the ranges."""
    at = bisect_right(ranges, (value + 1,)) - 1
    if at < 0 or value > ranges[at][1]:
        return ranges
    first, last = ranges[at]
    rest = tuple(piece for piece in ((first, value - 1), (value + 1, last)) if piece[0] <= piece[1])
    return ranges[:at] + rest + ranges[at + 1 :]


def union(*groups: Iterable[tuple[int, int]]) -> Ranges:
    """The ranges given may overlap and come in any order."""
    merged: list[tuple[int, int]] = []
    for first, last in sorted(chain.from_iterable(groups)):
        if not merged or first > merged[-1][1] + 1:
            merged.append((first, last))
        elif last > merged[-1][1]:
            merged[-1] = (merged[-1][0], last)
    return tuple(merged)


def subtract(ranges: Ranges, removed: Ranges) -> Ranges:
    kept: list[tuple[int, int]] = []
    at = 0
    for first, last in ranges:
        while at < len(removed) and removed[at][0] <= last:
            low, high = removed[at]
            if low > first:
                kept.append((first, low - 1))
            first = max(first, high + 1)
            if high > last:
                break
            at += 1
        if first <= last:
            kept.append((first, last))
    return tuple(kept)


def intersect(ranges: Ranges, others: Ranges) -> Ranges:
    return subtract(ranges, subtract(ranges, others))


def shift(ranges: Ranges, by: int) -> Ranges:
    return tuple((first + by, last + by) for first, last in ranges)


def format_ranges(ranges: Ranges) -> str:
    """As in `1-5,8`."""
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
