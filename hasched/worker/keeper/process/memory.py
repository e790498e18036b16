"""Who gives way when memory runs out. No I/O; sizes are in bytes unless they are named `_mb`.

A job that names its memory has that much and no more. One that names none is a *borrower*: it is assured of its CPUs'
share of the host, and may use more while the jobs together stay within the worker's offer. The scheduler keeps the sum
of what is named and what is assured within that offer. So when the offer is used up, some borrower is above its share,
and that is the one to end.

The kernel chooses faster than the keeper can look, and kills the process with the most memory after adding
`oom_score_adj` thousandths of the limit. `oom_score` makes a borrower's processes count as the whole offer, less the
share, plus their own size. That is above any process of a job that named its memory, and highest for whoever has
borrowed most. A borrower that is seen above its share goes first however small its processes are.

A suspended borrower's share has gone to other jobs, so it is next, after all that are above their share.

Files in memory outlive the process that wrote them, so killing does not give them back. They cannot be borrowed.
What ended jobs have left in them is *stranded*. About half of the host's reserve may be, and the rest comes out of the
offer: it is promised to no further job.
"""

from collections.abc import Collection, Mapping
from typing import TypeVar

from hasched.model.jobs import Share
from hasched.model.units import format_size

K = TypeVar("K")

FIRST_TO_GO = 1000
LAST_TO_GO = -900
"""For the worker itself. At -1000 a worker that leaks could never be killed."""
HOST_RAN_OUT = "the host ran out of memory, though the job was within its own"


def oom_score(share: Share, offer_mb: int, used: int = 0) -> int:
    if share.mem_mb:
        return 0
    if used > share.assured_mb << 20 or not offer_mb:
        return FIRST_TO_GO
    return max(0, FIRST_TO_GO * (offer_mb - share.assured_mb) // offer_mb)


def score_while_suspended(largest_process: int, offer_mb: int) -> int:
    """For a borrower within its share. Its largest process then counts as just under the whole offer."""
    return max(0, FIRST_TO_GO - 1 - FIRST_TO_GO * largest_process // (offer_mb << 20)) if offer_mb else FIRST_TO_GO


def overdrawn(uses: Mapping[K, tuple[Share, int]], offer_mb: int, suspended: Collection[K] = ()) -> dict[K, int]:
    """How much each job must give up: all that is over its limit, and of borrowed memory what is needed again."""
    over = {key: used - (share.mem_mb << 20) for key, (share, used) in uses.items() if 0 < share.mem_mb << 20 < used}
    needed = sum(used for _, used in uses.values()) - sum(over.values()) - (offer_mb << 20) if offer_mb else 0
    borrowed = {key: used - (share.assured_mb << 20) for key, (share, used) in uses.items() if not share.mem_mb}
    for key in sorted(borrowed, key=lambda key: -borrowed[key]):
        if needed > 0 and (borrowed[key] > 0 or key in suspended):
            over[key] = min(needed, uses[key][1])
            needed -= over[key]
    return over


def lacking(promised_mb: int, stranded_mb: int, offer_mb: int) -> int:
    """How much of the stranded memory must come back, for the promises to be kept."""
    tolerated_mb = min(max(offer_mb // 40, 256), 4096, offer_mb // 6)
    return max(0, stranded_mb - tolerated_mb - max(0, offer_mb - promised_mb)) << 20 if offer_mb else 0


def taken_by_files(lacking: int) -> str:
    return (
        f"the host is {format_size(lacking >> 20)} short of memory, which files that ended jobs have left in /dev/shm "
        "or another tmpfs still hold; remove them"
    )


def largest(sizes: Mapping[K, int], amount: int) -> list[K]:
    """The fewest that free this much."""
    chosen = []
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        if amount > 0:
            chosen.append(key)
            amount -= sizes[key]
    return chosen


def too_much_in_files(share: Share) -> str:
    return (
        f"it named no memory, and kept more than its share of {format_size(share.assured_mb)} in files in memory, "
        "as in /dev/shm; ask for it with --mem"
    )


def out_of_memory(share: Share, suspended: bool) -> str:
    if share.mem_mb:
        return f"it used more than its memory limit of {format_size(share.mem_mb)}"
    beyond = f" beyond its share of {format_size(share.assured_mb)}" if share.assured_mb else ""
    beyond = " while suspended" if suspended else beyond
    return f"it named no memory, and the memory that it had borrowed{beyond} was needed; ask for it with --mem"
