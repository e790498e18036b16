"""What the parts of one member share."""

import random
from dataclasses import dataclass, field

from hasched_raft.journal import Journal
from hasched_raft.library import Library
from hasched_raft.outbox import Outbox
from hasched_raft.settings import Limits, Timing


@dataclass(slots=True)
class Context:
    name: str
    peers: tuple[str, ...]
    """The other members, sorted."""
    boot: int
    """Tells this start of the member from every other."""
    timing: Timing
    limits: Limits
    rng: random.Random
    journal: Journal
    library: Library
    outbox: Outbox
    connected: set[str] = field(default_factory=set)

    @property
    def majority(self) -> int:
        return (len(self.peers) + 1) // 2 + 1
