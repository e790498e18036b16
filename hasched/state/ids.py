"""Where job ids go on when nobody knows which were issued, as after a restore or a recovery.

The gap has a fixed part, a part for the time that is unknown, and a part for the cluster's own pace, which is why the
header counts the ids of its last days. A controller takes a backup well before the fixed part is used up.
"""

from hasched.state.rows import Header

GAP = 20_000_000
GAP_A_SECOND = 100
BACKUP_EVERY = GAP // 4
CEILING = 2**31
"""Slurm's tools keep a job id in 32 bits, some of them with a sign."""
DAY = 86_400
DAYS_COUNTED = 7
PACE_MARGIN = 2


def counted(header: Header, issued: int) -> tuple[tuple[int, int], ...]:
    """The header's `ids_by_day`, with so many more today."""
    days, today = dict(header.ids_by_day), int(header.clock // DAY)
    days[today] = days.get(today, 0) + issued
    return tuple(days.items())[-DAYS_COUNTED:]


def after_gap(header: Header, unknown_seconds: float, issued: int = 0) -> int:
    """`issued` is a next id that is known from elsewhere. A gap never takes the ids over the ceiling."""
    next_id, seconds = max(header.next_id, issued), max(0.0, unknown_seconds)
    busiest = max((count for _, count in header.ids_by_day), default=0)
    gap = GAP + int(GAP_A_SECOND * seconds + PACE_MARGIN * busiest * max(1.0, seconds / DAY))
    share = (CEILING - next_id) // 4
    # A cluster that is about to pass the ceiling by its own jobs gains nothing from a gap too small to be safe.
    return next_id + (min(gap, share) if share >= GAP // 10 else gap)
