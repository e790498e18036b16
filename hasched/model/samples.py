"""An attempt's CPU and memory on one host over time, in a bounded number of points.

A point stands for the time since the one before. It has the CPU time so far and the most memory within that time, so
two points merge into one without changing the total CPU time or the peak. When the series is full, its points merge in
pairs and later ones come half as often.
"""

from collections.abc import Iterator, Sequence

from hasched.model.jobs import Record

MAX_POINTS = 240
FIRST_STEP = 1.0


class Point(Record, frozen=True, array_like=True):
    seconds: float
    """Since the attempt began on this host."""
    cpu_seconds: float
    mem_mb: int


def _merged(earlier: Point, later: Point) -> Point:
    return Point(later.seconds, later.cpu_seconds, max(earlier.mem_mb, later.mem_mb))


class UseSeries:
    def __init__(self) -> None:
        self._closed: list[Point] = []
        self._open: Point | None = None
        self._step = FIRST_STEP
        self._peak_mb = 0

    def add(self, seconds: float, cpu_seconds: float, mem_mb: int, peak_mb: int) -> None:
        """A peak that has risen since the last look was reached in between, and counts for this point."""
        point = Point(seconds, cpu_seconds, max(mem_mb, peak_mb) if peak_mb > self._peak_mb else mem_mb)
        self._peak_mb = peak_mb
        self._open = _merged(self._open, point) if self._open else point
        if self._span(self._open) < self._step:
            return
        self._closed.append(self._open)
        self._open = None
        if len(self._closed) == MAX_POINTS:
            self._closed = list(map(_merged, self._closed[::2], self._closed[1::2]))
            self._step *= 2

    def points(self) -> tuple[Point, ...]:
        """CPU time is counted in ticks, so a last point that is too short for a rate joins the one before."""
        if self._open and self._span(self._open) >= FIRST_STEP:
            return (*self._closed, self._open)
        if self._open and self._closed:
            return (*self._closed[:-1], _merged(self._closed[-1], self._open))
        return tuple(self._closed)

    def _span(self, point: Point) -> float:
        return point.seconds - (self._closed[-1].seconds if self._closed else 0.0)


def with_busy_cpus(points: Sequence[Point]) -> Iterator[tuple[Point, float]]:
    """Each point, with the CPUs that were busy on average in its time."""
    for before, point in zip((Point(0.0, 0.0, 0), *points), points, strict=False):
        yield point, max(point.cpu_seconds - before.cpu_seconds, 0.0) / max(point.seconds - before.seconds, FIRST_STEP)
