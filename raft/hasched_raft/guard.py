"""What the application knows from outside the log, for the case that raft leaves out: a store that has gone back."""

from dataclasses import dataclass

from hasched_raft.protocols import Position


@dataclass(slots=True)
class Guard:
    """The application changes it, and then calls `RaftNode.heed_guard`. As it is made, it restricts nothing."""

    floor: Position = Position(0, 0)  # noqa: RUF009
    """An entry that is known to be committed. No member leads without it, or lets a leader overwrite it."""
    closed: bool = False
    """The member does not lead, and supports nobody's bid to. It still follows a leader."""
    shunned: frozenset[str] = frozenset()
    """Peers whose messages are dropped unread."""
    reason: str = ""
    """If set, it is what `why_no_leader` says."""
