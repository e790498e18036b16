"""How far the log had got, and whether a controller's history still holds that place.

Raft trusts a member's disk to go only forwards. A folder that is put back from an old copy breaks that, and together
with a member that lagged it can make a majority that lacks acknowledged entries. So controllers and workers each keep a
`Watermark`, the latest committed place that they know of, and show it to every controller that they meet.

An index and a term do not name an entry for good: a majority that has gone back gives both out again. So each leader
opens its term with a random `nonce`, and the state keeps the last few such starts as its `Lineage`. Two histories that
have the same nonce at the same count of entries are the same up to there.
"""

from hasched.model.jobs import Record

MAX_TERM_STARTS = 64


class TermStart(Record, frozen=True):
    term: int
    nonce: int
    entries: int
    """How many had been applied, the one that opened the term included."""
    next_id: int


class Watermark(Record, frozen=True):
    epoch: int
    generation: int
    """Rises when an operator has dealt with a loss, after which earlier watermarks prove nothing."""
    term: int
    index: int
    entries: int
    nonce: int
    """Zero where the cluster was at level 1."""
    next_id: int
    seal: str = ""
    """Only a controller can make one, so no worker can stop the cluster with a made-up watermark."""
    controllers: int = 0
    """The version of the set of controllers, which only rises within a generation."""


class Lineage(Record, frozen=True):
    """A state's history, as far as it takes to judge a watermark."""

    epoch: int
    generation: int
    entries: int
    next_id: int
    starts: tuple[TermStart, ...]
    controllers: int = 0

    def lacks(self, mark: Watermark) -> bool:
        """Whether this history has gone another way. One that is only behind has not; one too far ahead cannot say."""
        start = self._start_before(mark)
        if start is None or start.nonce == mark.nonce:
            return False
        return self.entries >= mark.entries or start.term >= mark.term or self.has_later_set(mark)

    def has_later_set(self, mark: Watermark) -> bool:
        """Whether this history has changed its controllers in entries that the watermark's does not have."""
        return mark.generation == self.generation and mark.controllers < self.controllers

    def first_id_apart(self, mark: Watermark) -> int:
        """For a watermark that it lacks: the next job id at the place where the two histories parted."""
        shared = next((each for each in self.starts if each.nonce == mark.nonce), None)
        after = next((each for each in self.starts if shared and each.entries > shared.entries), None)
        start = after or self._start_before(mark)
        assert start is not None
        return start.next_id

    def _start_before(self, mark: Watermark) -> TermStart | None:
        starts = reversed(self.starts) if mark.epoch == self.epoch else ()
        return next((each for each in starts if each.entries <= mark.entries), None)


class Loss(Record, frozen=True):
    """Acknowledged entries that the cluster has gone on without."""

    witness: str
    time: float
    first_id: int
    next_id: int
    """The jobs from `first_id` up to this were accepted in them."""
