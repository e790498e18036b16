"""Sets of the ids of an array's elements, whose cost is bounded however scattered they are.

A set is usually a few ranges. One that has been cut into many, as by cancelling every other element, is `packed` into a
bitmap, which takes a quarter of a byte for each element. An operation then touches only the pages that its smaller side
names. A result is a bitmap if it was made from one, and every empty set is `()`.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from hasched.model import arrays
from hasched.model.jobs import Bitmap, IdSet, Ranges

MAX_RANGES = 64
PAGE = 4096
"""Ids. Part of the stored format."""

_ONES = re.compile("1+")


def count(ids: IdSet) -> int:
    return ids.count if isinstance(ids, Bitmap) else arrays.count(ids)


def pieces(ids: IdSet) -> int:
    """How many ranges or pages it has, which is what handling it costs."""
    return len(ids.pages if isinstance(ids, Bitmap) else ids)


def contains(ids: IdSet, id_: int) -> bool:
    if isinstance(ids, Bitmap):
        text, (digit, bit) = ids.pages.get(id_ // PAGE, ""), divmod(id_ % PAGE, 4)
        return digit < len(text) and bool(int(text[-1 - digit], 16) >> bit & 1)
    return arrays.contains(ids, id_)


def is_scattered(ids: IdSet) -> bool:
    return not isinstance(ids, Bitmap) and len(ids) > MAX_RANGES


def packed(ids: IdSet) -> IdSet:
    return _bitmap(_pages(ids)) if is_scattered(ids) else ids


def without(ids: IdSet, id_: int) -> IdSet:
    return subtract(ids, ((id_, id_),)) if isinstance(ids, Bitmap) else arrays.without(ids, id_)


def union(*sets: IdSet) -> IdSet:
    joined = arrays.union(*(each for each in sets if not isinstance(each, Bitmap)))
    bitmaps = [each for each in sets if isinstance(each, Bitmap)]
    if not bitmaps:
        return joined
    whole = bitmaps[0]
    for other in bitmaps[1:]:
        whole = _changed(whole, other, operator.or_)
    return _changed(whole, joined, operator.or_)


def subtract(ids: IdSet, removed: IdSet) -> IdSet:
    if isinstance(ids, Bitmap):
        left = _changed(ids, removed, lambda bits, others: bits & ~others)
        return left if left.count else ()
    if isinstance(removed, Bitmap):
        return _bitmap({number: bits & ~_page(removed, number) for number, bits in _pages(ids).items()})
    return arrays.subtract(ids, removed)


def intersect(ids: IdSet, others: IdSet) -> IdSet:
    """Quickest with the smaller set first."""
    return subtract(ids, subtract(ids, others))


def shift(ids: IdSet, by: int) -> IdSet:
    if not isinstance(ids, Bitmap):
        return arrays.shift(ids, by)
    (pages, rest), moved = divmod(by, PAGE), defaultdict[int, int](int)
    for number, bits in _pages(ids).items():
        moved[number + pages] |= bits << rest & (1 << PAGE) - 1
        moved[number + pages + 1] |= bits >> PAGE - rest
    return _bitmap(moved)


def spans(ids: IdSet, first: int = 0, last: int = 2**63, *, reverse: bool = False) -> Iterator[tuple[int, int]]:
    """Its ranges within these ids, in order. Two of them may touch."""
    found: Iterator[tuple[int, int]]
    if isinstance(ids, Bitmap):
        numbers = [number for number in ids.pages if first // PAGE <= number <= last // PAGE]
        step = -1 if reverse else 1
        found = (span for number in numbers[::step] for span in _spans_of_page(ids, number)[::step])
    else:
        found = reversed(ids) if reverse else iter(ids)
    return ((max(low, first), min(high, last)) for low, high in found if low <= last and high >= first)


def lowest(ids: IdSet) -> int:
    """Of a set that is not empty."""
    if not isinstance(ids, Bitmap):
        return ids[0][0]
    bits = _page(ids, number := next(iter(ids.pages)))
    return number * PAGE + (bits & -bits).bit_length() - 1


def ranges(ids: IdSet, most: int | None = None) -> Ranges:
    """With `most`, only the first so many of a bitmap's."""
    return arrays.union(islice(spans(ids), most)) if isinstance(ids, Bitmap) else ids


def _spans_of_page(ids: Bitmap, number: int) -> list[tuple[int, int]]:
    base, bits = number * PAGE, f"{_page(ids, number):b}"[::-1]
    return [(base + ones.start(), base + ones.end() - 1) for ones in _ONES.finditer(bits)]


def _page(ids: Bitmap, number: int) -> int:
    return int(ids.pages.get(number, "0"), 16)


def _pages(ids: IdSet) -> dict[int, int]:
    if isinstance(ids, Bitmap):
        return {number: int(text, 16) for number, text in ids.pages.items()}
    pages = defaultdict[int, int](int)
    for first, last in ids:
        for number in range(first // PAGE, last // PAGE + 1):
            base = number * PAGE
            pages[number] |= (1 << min(last - base + 1, PAGE)) - (1 << max(first - base, 0))
    return pages


def _bitmap(pages: dict[int, int]) -> IdSet:
    texts = {number: f"{bits:x}" for number, bits in sorted(pages.items()) if bits}
    return Bitmap(sum(map(int.bit_count, pages.values())), texts) if texts else ()


def _changed(ids: Bitmap, others: IdSet, combine: Callable[[int, int], int]) -> Bitmap:
    pages, total, grown = ids.pages.copy(), ids.count, False
    for number, bits in _pages(others).items():
        if (new := combine(old := _page(ids, number), bits)) == old:
            continue
        total, grown = total + new.bit_count() - old.bit_count(), grown or not old
        if new:
            pages[number] = f"{new:x}"
        else:
            del pages[number]
    return Bitmap(total, dict(sorted(pages.items())) if grown else pages)
