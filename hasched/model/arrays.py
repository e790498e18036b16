"""The indexes of an array, and arithmetic on ranges of ids. Standard library only.

Indexes are written as in `1-100:2,200%10`: numbers and ranges with an optional step, perhaps in brackets, then a
throttle. They are kept as runs, so a million cost no more than one. The element at position P, counted from 0 in
index order, has the id of its array plus 1 plus P.
"""

import re
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, combinations, pairwise
from math import gcd
from operator import attrgetter
from weakref import WeakValueDictionary

from hasched.model.errors import Invalid

MAX_ELEMENTS = 1_000_000
MAX_INDEX = 2**31 - 1
MAX_INTERLEAVED = 20_000
"""Stepped ranges that reach into each other may have to be listed index by index."""
_FEW_RANGES = 8

Ranges = tuple[tuple[int, int], ...]
"""Sorted, disjoint, inclusive ranges of job ids."""

_PART = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12})(?::([0-9]{1,12}))?)?")
_EXAMPLE = "write indexes as in 1-100, 0-99:10 or 1,5,7, and a throttle as in 1-100%10"


class Indexes(ABC):
    """Ascending, and each only once."""

    size: int
    step: int = 1
    """Of indexes that are a single range."""
    throttle: int = 0
    """How many elements may run at once; 0 is no bound."""
    parts: int
    """How many ranges or single indexes it took to read them, which is what they cost."""
    key: object
    """Indexes with equal keys are equal."""

    @abstractmethod
    def index_at(self, position: int) -> int: ...

    @abstractmethod
    def position_of(self, index: int) -> int | None: ...

    @abstractmethod
    def values(self) -> Iterator[int]: ...

    @abstractmethod
    def runs(self) -> list[range]:
        """Each ends before the next begins."""


class _Runs(Indexes):
    """Three numbers for each run: its first index, its step and the position of its first index."""

    def __init__(self, runs: list[range], parts: int) -> None:
        self.size, self.parts = sum(map(len, runs)), parts
        if self.size > MAX_ELEMENTS:
            raise Invalid(f"the array has {self.size:,} elements, and the most is {MAX_ELEMENTS:,}; split it")
        self._firsts = array("i", [run.start for run in runs])
        self._steps = array("i", [run.step if len(run) > 1 else 1 for run in runs])
        self._starts = array("i", accumulate(map(len, runs), initial=0))
        self.step, self.key = runs[0].step if len(runs) == 1 else 1, (self._firsts, self._steps, self._starts)

    def _run(self, at: int) -> range:
        first, step = self._firsts[at], self._steps[at]
        return range(first, first + step * (self._starts[at + 1] - self._starts[at]), step)

    def index_at(self, position: int) -> int:
        at = bisect_right(self._starts, position) - 1
        return self._firsts[at] + self._steps[at] * (position - self._starts[at])

    def position_of(self, index: int) -> int | None:
        at = bisect_right(self._firsts, index) - 1
        return self._starts[at] + run.index(index) if at >= 0 and index in (run := self._run(at)) else None

    def values(self) -> Iterator[int]:
        return chain.from_iterable(map(self._run, range(len(self._firsts))))

    def runs(self) -> list[range]:
        return list(map(self._run, range(len(self._firsts))))


class _Interleaved(Indexes):
    """A few stepped ranges that reach into each other but share no index, so that a position is a sum over them."""

    def __init__(self, ranges: list[range]) -> None:
        self._ranges = self.key = ranges
        self.size, self.parts = sum(map(len, ranges)), len(ranges)

    def _below(self, index: int) -> int:
        return sum([len(range(each.start, min(each.stop, index), each.step)) for each in self._ranges])

    def index_at(self, position: int) -> int:
        return bisect_right(range(max(each.stop for each in self._ranges)), position, key=self._below) - 1

    def position_of(self, index: int) -> int | None:
        return self._below(index) if any(index in each for each in self._ranges) else None

    def values(self) -> Iterator[int]:
        return iter(sorted(chain.from_iterable(self._ranges)))

    def runs(self) -> list[range]:
        return _listed(self._ranges)


_in_use: "WeakValueDictionary[str, Indexes]" = WeakValueDictionary()


@lru_cache(maxsize=4)
def parse_array(text: str) -> Indexes:
    """Raises `Invalid`. An index that is named twice counts once.

    A text is not read again while anybody holds its result, as the state does for its arrays.
    """
    if (indexes := _in_use.get(text)) is None:
        indexes = _in_use[text] = _parse(text)
    return indexes


def _parse(text: str) -> Indexes:
    body = " ".join(text.split())
    if " " in body:
        body = re.sub(r" ?([-,:%\[\]]) ?", r"\1", body)
    if bracketed := re.fullmatch(r"\[([^]]*)\](%.*)?", body):
        body = bracketed[1] + (bracketed[2] or "")
    body, percent, throttle = body.partition("%")
    if percent and not re.fullmatch(r"[0-9]{1,9}", throttle):
        raise Invalid(f"the array throttle {throttle[:40]!r} is not a whole number; {_EXAMPLE}")
    indexes = _arranged(sorted(map(_parse_run, body.split(",")), key=attrgetter("start")))
    indexes.throttle = int(throttle or 0)
    return indexes


def _parse_run(part: str) -> range:
    if len(part) < 10 and part.isdigit() and part.isascii():
        return range(index := int(part), index + 1)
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


def _arranged(runs: list[range]) -> Indexes:
    if all(run.step == 1 for run in runs):
        return _Runs(_merged(runs), len(runs))
    if all(before[-1] < after.start for before, after in pairwise(runs)):
        return _Runs(runs, len(runs))
    if (named := sum(map(len, runs))) > MAX_INTERLEAVED:
        raise Invalid(f"stepped array ranges may overlap only up to {MAX_INTERLEAVED:,} elements; keep them apart")
    if len(runs) <= _FEW_RANGES and all((a.start - b.start) % gcd(a.step, b.step) for a, b in combinations(runs, 2)):
        return _Interleaved(runs)
    return _Runs(_listed(runs), named)


def _merged(runs: list[range]) -> list[range]:
    """They have no step, and come in the order of their starts."""
    merged = [runs[0]]
    for run in runs:
        if run.start > merged[-1].stop:
            merged.append(run)
        elif run.stop > merged[-1].stop:
            merged[-1] = range(merged[-1].start, run.stop)
    return merged


def _listed(runs: list[range]) -> list[range]:
    return _merged([range(index, index + 1) for index in sorted(chain.from_iterable(runs))])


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
