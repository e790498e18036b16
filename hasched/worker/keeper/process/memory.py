"""Who gives way when memory runs out. No I/O; sizes are in bytes unless they are named `_mb`.

A job that names its memory has that much and no more. One that names none is a *borrower*: it is assured of its CPUs'
share of the host, and may use more while the jobs together stay within the worker's offer. The scheduler keeps the sum
of what is named and what is assured within that offer. So when the offer is used up, some borrower is above its share,
and that is the one to end. A job that reserves memory and has a higher limit, or none, borrows in the same way: its
reservation is its share, and stays with it while it is suspended.

The kernel chooses faster than the keeper can look, and kills the process with the most memory after adding
`oom_score_adj` thousandths of the limit. `oom_score` makes a borrower's largest process count as the whole offer, less
what the job has left of its share. That is above any process of a job that named its memory or is suspended, and
highest for whoever has borrowed most. One that is seen above its share goes first however small its processes are.

A suspended borrower keeps what it has in use, up to its share: that memory is *parked*. The scheduler gives the rest of
the share to other jobs. So that it knows how much that is before it suspends a job, the keeper says of every borrower
what it would have to go on counting.

Files in memory outlive the process that wrote them, so killing does not give them back. They cannot be borrowed.
Those that belong to no running job are *stranded*. About half of the host's reserve may be stranded or parked, and the
rest comes out of the offer: it is promised to no further job.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from hasched.model.launch import Assignment
from hasched.model.units import format_size

K = TypeVar("K")

FIRST_TO_GO = 1000
LAST_TO_GO = -900
"""For the worker itself. At -1000 a worker that leaks could never be killed."""
HOST_RAN_OUT = "the host ran out of memory, though the job was within its own"


class Allowance(NamedTuple):
    """An attempt's memory on this host."""

    assured_mb: int
    limit_mb: int
    """Zero where only the offer bounds it."""
    named: bool

    @property
    def borrows(self) -> bool:
        return not 0 < self.limit_mb <= self.assured_mb


def allowance(job: Assignment) -> Allowance:
    named_mb = job.share.mem_mb
    limit_mb = named_mb if job.mem_limit_mb is None else job.mem_limit_mb
    return Allowance(named_mb or job.share.assured_mb, limit_mb, bool(named_mb))


class Budget(NamedTuple):
    """In MiB. With no offer, nothing is known and nothing lacks."""

    offer: int
    spare: int
    """What the host has beyond the offer and its reserve."""
    stranded: int = 0
    firm: int = 0
    """Promised to all jobs but suspended borrowers."""
    parked: int = 0

    @property
    def unavailable_mb(self) -> int:
        """Of the offer."""
        return min(max(0, self.stranded - tolerated_mb(self.offer, self.spare)), self.offer)

    @property
    def lacking_mb(self) -> int:
        """How much stranded or parked memory must come back, for the promises to be kept."""
        unpromised = max(0, self.offer - self.firm)
        return self.offer and max(0, self.stranded + self.parked - tolerated_mb(self.offer, self.spare) - unpromised)

    @property
    def usable_mb(self) -> int:
        """By all jobs together. An offer that has been lowered takes nothing from what they were promised."""
        return self.offer and max(self.offer - self.unavailable_mb, self.firm + self.parked, 1)

    @property
    def why_lacking(self) -> str:
        holder = "suspended jobs" if self.parked > self.stranded else "files in /dev/shm or another tmpfs"
        return f"the host is {format_size(self.lacking_mb)} short of memory, which {holder} still hold"

    def parked_if_suspended(self, used_mb: int, share_mb: int) -> int:
        """What would come out of the offer. Each job counts on its part of what is still tolerated."""
        slack = max(0, tolerated_mb(self.offer, self.spare) - self.stranded - self.parked)
        return self.offer and _in_steps(min(used_mb, share_mb) - slack * share_mb // self.offer, share_mb)

    def parked_in_offer(self, suspended: Sequence[tuple[int, int]], withheld_mb: int) -> list[int]:
        """For the use and the share of each suspended borrower, in the order in which they were suspended.

        The first have what is tolerated, and the last answer for stranded memory that is not withheld. So the last can
        always resume once the jobs that run have ended, and no two wait for each other.
        """
        room, parts = tolerated_mb(self.offer, self.spare), []
        for used, share in suspended:
            parts.append(max(0, min(used, share) - room))
            room = max(0, room - min(used, share))
        rest = max(0, self.stranded - withheld_mb - room)
        for place, (_, share) in reversed(list(enumerate(suspended))):
            more = min(rest, share - parts[place])
            parts[place], rest = _in_steps(parts[place] + more, share), rest - more
        return parts


def _in_steps(size_mb: int, share_mb: int) -> int:
    """Rounded up, since each change is news for the scheduler."""
    step = max(share_mb // 16, 1)
    return min(max(0, -(-size_mb // step) * step), share_mb)


def tolerated_mb(offer_mb: int, spare_mb: int) -> int:
    return spare_mb + min(max(offer_mb // 40, 256), 4096, offer_mb // 6)


def steadied(needed_mb: int, withheld_mb: int, offer_mb: int) -> int:
    """What to withhold of the offer now. Each change costs a log entry, so it moves in steps, and falls only by two."""
    step = max(offer_mb // 64, 1)
    if needed_mb <= 0:
        return 0
    return withheld_mb if 0 <= withheld_mb - needed_mb < 2 * step else -(-needed_mb // step) * step


def oom_score(share: Allowance, offer_mb: int, used: int = 0, largest_process: int = 0, suspended: bool = False) -> int:
    if not share.borrows:
        return 0
    if used > share.assured_mb << 20 or not offer_mb:
        return FIRST_TO_GO
    if suspended:
        return 0
    # In steps, since each change is a write for every process.
    step = max(offer_mb // 100, 1)
    in_others_mb = (max(0, used - largest_process) >> 20) // step * step
    return max(0, FIRST_TO_GO * (offer_mb - share.assured_mb + in_others_mb) // offer_mb)


def overdrawn(uses: Mapping[K, tuple[Allowance, int]], offer_mb: int) -> dict[K, int]:
    """How much each job must give up: all that is over its limit, and of borrowed memory what is needed again."""
    kept = {key: min(used, share.limit_mb << 20 or used) for key, (share, used) in uses.items()}
    needed = sum(kept.values()) - (offer_mb << 20) if offer_mb else 0
    borrowed = {key: kept[key] - (share.assured_mb << 20) for key, (share, _) in uses.items() if share.borrows}
    for key in sorted(borrowed, key=lambda key: -borrowed[key]):
        if needed > 0 and borrowed[key] > 0:
            taken = min(needed, kept[key])
            kept[key], needed = kept[key] - taken, needed - taken
    return {key: used - kept[key] for key, (_, used) in uses.items() if used > kept[key]}


def largest(sizes: Mapping[K, int], amount: int) -> list[K]:
    """The fewest that free this much."""
    chosen = []
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        if amount > 0:
            chosen.append(key)
            amount -= sizes[key]
    return chosen


def too_much_in_files(share: Allowance) -> str:
    if share.named:
        return f"it kept more than the {format_size(share.assured_mb)} that it reserved in files in memory (/dev/shm)"
    return (
        f"it named no memory, and kept more than its share of {format_size(share.assured_mb)} in files in memory, "
        "as in /dev/shm; ask for it with --mem"
    )


def over_limit(share: Allowance) -> str:
    return f"it used more than its memory limit of {format_size(share.limit_mb)}"


def taken_back(share: Allowance) -> str:
    if share.named:
        size = format_size(share.assured_mb)
        return f"the memory that it had borrowed beyond the {size} that it reserved was needed; reserve more"
    beyond = f" beyond its share of {format_size(share.assured_mb)}" if share.assured_mb else ""
    return f"it named no memory, and the memory that it had borrowed{beyond} was needed; ask for it with --mem"
