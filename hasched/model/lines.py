"""The lines of `--each-line`, which are stored in pages. Standard library only.

A page is a blob, like a script, so it costs disk and no memory. Its name starts with its number of lines, so the names
alone tell where line N is. An array names all its pages, and an element only the one that has its line.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate

from hasched.model.errors import Invalid

MAX_LINE_BYTES = 32 * 1024
PAGE_BYTES = 256 * 1024
MAX_PAGES = 1200
MAX_BYTES = 256 << 20
"""Of all lines together. They fit `MAX_PAGES` however the pages fall."""
NAME_PATTERN = r"^[1-9][0-9]{0,5}-[0-9a-f]{32}\Z"


def problem_with(line: str) -> str:
    """Why no process could be given this as a variable; empty where one can."""
    if "\0" in line:
        return "holds a NUL byte"
    if "\n" in line:
        return "holds a line break"
    if len(line) > MAX_LINE_BYTES // 4 and len(line.encode()) > MAX_LINE_BYTES:
        return f"is longer than the {MAX_LINE_BYTES >> 10} KiB that a line may be"
    return ""


def paged(lines: Iterable[str]) -> Iterator[str]:
    page: list[str] = []
    size = 0
    for line in lines:
        more = len(line.encode()) + 1
        if page and size + more > PAGE_BYTES:
            yield "\n".join(page)
            page, size = [], 0
        page.append(line)
        size += more
    if page:
        yield "\n".join(page)


def name_of(page: str) -> str:
    """Raises `Invalid` for a text that `paged` would not have made."""
    data, lines = page.encode(), page.split("\n")
    if len(data) > PAGE_BYTES:
        raise Invalid(f"a page of lines may take {PAGE_BYTES >> 10} KiB; split it")
    if re.search(r"(?m)^$", page):
        raise Invalid("a page has an empty line; leave it out")
    if problem := problem_with(max(lines, key=len)):
        raise Invalid(f"a line {problem}")
    return f"{len(lines)}-{sha256(data).hexdigest()[:32]}"


@lru_cache(maxsize=64)
def _ends(pages: tuple[str, ...]) -> Sequence[int]:
    return list(accumulate((int(name.partition("-")[0]) for name in pages), initial=0))


def count(pages: tuple[str, ...]) -> int:
    return _ends(pages)[-1]


def locate(pages: tuple[str, ...], number: int) -> tuple[str, int]:
    """The page that has this line, counted from 1, and its place there, counted from 0."""
    ends = _ends(pages)
    at = bisect_left(ends, number) - 1
    return pages[at], number - ends[at] - 1


@lru_cache(maxsize=8)
def _split(page: str) -> Sequence[str]:
    return page.split("\n")


def line_of(page: str, place: int) -> str:
    """The next element mostly has the same page, which is then not split again."""
    return _split(page)[place]
