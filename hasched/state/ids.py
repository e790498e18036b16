"""How fast job ids are issued, and so where they go on when nobody knows which were: after a restore or a recovery.

Ids come from a token bucket that holds `BURST` and fills at `RATE`, by the leaders' monotonic clocks. So a state and
its age bound every id that its cluster can have issued since, and the next cluster starts above that bound. The bucket
is small enough for some eighty such gaps to fit below `CEILING`.

Below level `BOUNDED_IDS` the bucket is too large to bound anything. The gap after such a state is an estimate from the
cluster's own pace, for which its header counts the ids of its last days.
"""

from hasched.model import levels
from hasched.state.rows import Header
from hasched.state.txn import Refused, Txn

BURST = 25_000_000
RATE = 50
"""For each second."""
LEFT_FOR_EACH = 100
MOST_LEFT = 1_000_000
"""The bucket's last ids are shared: a user must leave so many for each one taken, so nobody can shut others out."""
CLOCK_ERROR = 3600.0
"""How far the clock that dates a state may be ahead of the one that reckons its age."""
CEILING = 2**31
"""Slurm's tools keep a job id in 32 bits, some of them with a sign."""
HIGHEST_START = CEILING - 4 * BURST

WIDE_BURST = 100_000_000
WIDE_RATE = 100_000
GAP = 20_000_000
GAP_A_SECOND = 100
DAY = 86_400
DAYS_COUNTED = 7
PACE_MARGIN = 2


def is_bounded(header: Header) -> bool:
    return header.level >= levels.BOUNDED_IDS


def debt_after(header: Header, elapsed: float, level: int) -> float:
    """`level` is that of the entry which comes so many seconds after the header's."""
    if is_bounded(header):
        return max(0.0, header.id_debt - RATE * elapsed)
    return 0.0 if level >= levels.BOUNDED_IDS else max(0.0, header.id_debt - WIDE_RATE * elapsed)


def issue(txn: Txn, count: int) -> None:
    header = txn.state.header
    debt = header.id_debt + count
    if not is_bounded(header):
        if debt > WIDE_BURST:
            raise _too_fast((debt - WIDE_BURST) / WIDE_RATE)
    elif count > BURST - MOST_LEFT:
        raise Refused("too_many", f"one request may make {BURST - MOST_LEFT:,} jobs and array elements; split it")
    elif debt > BURST - MOST_LEFT:
        taken = dict(header.id_takers)
        taken[txn.user] = taken.get(txn.user, 0) + count
        if (short := debt + min(MOST_LEFT, LEFT_FOR_EACH * taken[txn.user]) - BURST) > 0:
            raise _too_fast(short / RATE)
        txn.head(id_takers=tuple(sorted(taken.items())))
    elif header.id_takers:
        txn.head(id_takers=())
    txn.head(next_id=header.next_id + count, id_debt=debt)
    if header.level >= levels.COUNTED_IDS and not is_bounded(header):
        days, today = dict(header.ids_by_day), int(header.clock // DAY)
        days[today] = days.get(today, 0) + count
        txn.head(ids_by_day=tuple(days.items())[-DAYS_COUNTED:])


def _too_fast(wait: float) -> Refused:
    return Refused("too_many", f"job ids are being used up too fast; try again in {wait + 1:.0f} seconds")


def beyond(next_id: int, seconds: float, debt: float = 0.0) -> int:
    """Above every id that a cluster can have issued in so many seconds since this was its next."""
    return next_id + int(BURST - debt + RATE * (max(0.0, seconds) + CLOCK_ERROR)) + 1


def after_gap(header: Header, unknown_seconds: float, issued: int = 0) -> int:
    """`issued` is a next id that is known from elsewhere, and is no older than the header."""
    if not is_bounded(header):
        return _estimate(header, max(header.next_id, issued), max(0.0, unknown_seconds))
    if issued > header.next_id:
        return beyond(issued, unknown_seconds)
    return beyond(header.next_id, unknown_seconds, header.id_debt)


def _estimate(header: Header, next_id: int, seconds: float) -> int:
    busiest = max((count for _, count in header.ids_by_day), default=0)
    gap = GAP + int(GAP_A_SECOND * seconds + PACE_MARGIN * busiest * max(1.0, seconds / DAY))
    share = (CEILING - next_id) // 4
    # A cluster that is about to pass the ceiling by its own jobs gains nothing from a gap too small to be safe.
    return next_id + (min(gap, share) if share >= GAP // 10 else gap)
