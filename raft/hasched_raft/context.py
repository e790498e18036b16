"""What the parts of one member share."""

import random
from dataclasses import dataclass, field

from hasched_raft.guard import Guard
from hasched_raft.journal import Journal
from hasched_raft.library import Library
from hasched_raft.membership import Membership
from hasched_raft.outbox import Outbox
from hasched_raft.settings import Limits, Timing


@dataclass(slots=True)
class Context:
    name: str
    boot: int
    """Tells this start of the member from every other."""
    timing: Timing
    limits: Limits
    rng: random.Random
    journal: Journal
    library: Library
    outbox: Outbox
    guard: Guard
    connected: set[str] = field(default_factory=set)
    membership: Membership = field(init=False)
    peers: tuple[str, ...] = field(init=False)
    """The other members, sorted."""
    voters: tuple[str, ...] = field(init=False)
    """Those of `peers` that vote."""

    def __post_init__(self) -> None:
        self.adopt(self.journal.membership)

    def adopt(self, membership: Membership) -> None:
        self.membership = membership
        self.peers = tuple(member for member in membership.members if member != self.name)
        self.voters = tuple(peer for peer in self.peers if peer in membership.voters)
        self.library.set_peers(self.voters, [peer for peer in self.peers if peer not in self.voters])

    @property
    def majority(self) -> int:
        return self.membership.majority

    @property
    def may_stand(self) -> bool:
        return not self.journal.rejoining and self.name in self.membership.voters and self.passes_guard

    @property
    def passes_guard(self) -> bool:
        return not self.guard.closed and self.journal.covers(self.guard.floor)
