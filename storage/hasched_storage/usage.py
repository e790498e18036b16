"""Usage totals that can be cut at any second, at a cost that does not depend on how long an attempt ran.

A span is stored as its two edges: at its start the level in use rises, and at its end it falls. Edges are summed in
buckets. A bucket holds its change of level, and what that change amounts to if counted back to the bucket's start.
All usage before a bucket boundary is then a sum over the buckets before it. Quarter hours are kept for good, and
seconds for `EXACT_SECONDS`. Everything is a whole number, so the order and grouping of writes make no difference.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Protocol

import msgspec
from sqlalchemy import Table, func, select

from hasched_storage.snapshot import Reader, Writer, among
from hasched_storage.snapshot_schema import usage_by_quarter, usage_by_second

QUARTER = 900
EXACT_SECONDS = 35 * 86400
MAX_DROPPED = 50_000
_LAST_MS = 10**15 - 1

Group = tuple[str, ...]


class Span(Protocol):
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...
    @property
    def user(self) -> str: ...
    @property
    def project(self) -> str: ...
    @property
    def queue(self) -> str: ...
    @property
    def cpus(self) -> int: ...
    @property
    def gpu_percent(self) -> int: ...


def _edges(spans: Iterable[Span]) -> Iterator[tuple[Span, int, int, int]]:
    """Each edge's span, its time in milliseconds, and its change in CPUs and in GPUs."""
    for span in spans:
        for time, sign in ((span.start, 1), (span.end, -1)):
            yield span, min(max(round(time * 1000), 0), _LAST_MS), sign * span.cpus, sign * span.gpu_percent


def _prefix(second: int) -> str:
    """Keys begin with it, which puts them in order of time."""
    return f"{second:012d}"


def _quarter(second: float) -> int:
    return max(int(second), 0) // QUARTER * QUARTER


def _exact_since(now: float) -> int:
    return _quarter(now - EXACT_SECONDS)


def _add(sums: list[int], *steps: int) -> None:
    for at, step in enumerate(steps):
        sums[at] += step


def record(writer: Writer, spans: Sequence[Span], now: float) -> None:
    """`now` must never go back."""
    for table, width in ((usage_by_quarter, QUARTER), (usage_by_second, 1)) if spans else ():
        buckets: dict[tuple[int, str, str, str], list[int]] = {}
        for span, ms, cpus, gpus in _edges(spans):
            start = ms // 1000 // width * width
            back = start * 1000 - ms
            sums = buckets.setdefault((start, span.user, span.project, span.queue), [0, 0, 0, 0])
            _add(sums, cpus, cpus * back, gpus, gpus * back)
        _merge(writer, table, buckets)
    key = usage_by_second.c.key
    writer.delete_first(usage_by_second, key, MAX_DROPPED, key < _prefix(_exact_since(now)))


def _merge(writer: Writer, table: Table, buckets: dict[tuple[int, str, str, str], list[int]]) -> None:
    named = {_prefix(bucket[0]) + msgspec.json.encode(bucket[1:]).decode(): bucket for bucket in buckets}
    stored = writer.fetch(table, among(table.c.key, list(named)))
    for key, sums in zip(stored.keys, stored.records, strict=True):
        _add(buckets[named[key]], *msgspec.json.decode(sums))
    writer.put(table, ((key, *each, *buckets[each], msgspec.json.encode(buckets[each])) for key, each in named.items()))


def exact_edges(edges: Sequence[float], now: float) -> list[int]:
    """The nearest times, at or before these, at which the totals can be cut."""
    return [int(min(edge, _LAST_MS // 1000)) if edge >= _exact_since(now) else _quarter(edge) for edge in edges]


def totals(
    reader: Reader, edges: Sequence[int], by: Sequence[str], only: Mapping[str, Sequence[str]], more: Iterable[Span]
) -> dict[Group, list[tuple[float, float]]]:
    """For each group, its CPU-seconds and GPU-seconds in each period between ascending `exact_edges`.

    `by` and `only` name "user", "project" or "queue". `more` are spans that are not stored.
    Groups that used nothing are left out.
    """
    # Usage before time T is `base + level * T`. For each edge: what `more` adds to the two, from it on.
    onward: list[dict[Group, list[int]]] = [{} for _ in edges]
    for span, ms, cpus, gpus in _edges(each for each in more if all(getattr(each, n) in only[n] for n in only)):
        if (at := bisect_right(edges, ms // 1000)) < len(edges):
            sums = onward[at].setdefault(tuple(getattr(span, name) for name in by), [0, 0, 0, 0])
            _add(sums, cpus, -cpus * ms, gpus, -gpus * ms)
    running: dict[Group, list[int]] = {}
    before: list[dict[Group, tuple[int, int]]] = []
    for at, edge in enumerate(edges):
        _fold(running, onward[at].items())
        _fold(running, _sums(reader, usage_by_quarter, by, only, _quarter(edges[at - 1]) if at else 0, _quarter(edge)))
        here = {group: list(sums) for group, sums in running.items()}
        _fold(here, _sums(reader, usage_by_second, by, only, _quarter(edge), edge))
        before.append({group: (s[1] + s[0] * edge * 1000, s[3] + s[2] * edge * 1000) for group, s in here.items()})
    found = {}
    for group in sorted({group for each in before for group in each}):
        marks = [each.get(group, (0, 0)) for each in before]
        periods = [((b[0] - a[0]) / 1000, (b[1] - a[1]) / 100_000) for a, b in pairwise(marks)]
        if any(map(any, periods)):
            found[group] = periods
    return found


def _fold(into: dict[Group, list[int]], groups: Iterable[tuple[Group, list[int]]]) -> None:
    for group, sums in groups:
        _add(into.setdefault(group, [0, 0, 0, 0]), *sums)


def _sums(
    reader: Reader, table: Table, by: Sequence[str], only: Mapping[str, Sequence[str]], first: int, end: int
) -> Iterator[tuple[Group, list[int]]]:
    """Level and base, of CPUs and of gpus, over the buckets from `first` to before `end`."""
    if first >= end:
        return
    c, groups = table.c, [table.c[name] for name in by]
    parts = (c.cpus, c.cpu_ms, c.cpus * c.start, c.gpu_percent, c.gpu_percent_ms, c.gpu_percent * c.start)
    query = select(*groups, *(func.coalesce(func.sum(part), 0).label(f"s{n}") for n, part in enumerate(parts)))
    query = query.where(*(among(c[name], wanted) for name, wanted in only.items()))
    for row in reader.values(query.where(c.key >= _prefix(first), c.key < _prefix(end)).group_by(*groups)):
        cpus, cpu_ms, cpu_starts, gpus, gpu_ms, gpu_starts = row[len(by) :]
        yield tuple(row[: len(by)]), [cpus, cpu_ms - cpu_starts * 1000, gpus, gpu_ms - gpu_starts * 1000]
