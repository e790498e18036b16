"""What can go wrong, named by what the caller may conclude."""


class RaftError(Exception):
    """Base of every error of this package."""


class NotLeader(RaftError):
    """This member cannot take the request. A proposal refused with it is certainly not applied."""

    def __init__(self, reason: str, leader: str | None = None) -> None:
        super().__init__(reason)
        self.leader = leader


class Overloaded(RaftError):
    """Too many proposals are waiting. This one is certainly not applied; try again shortly."""


class OutcomeUnknown(RaftError):
    """The proposal is in a log, and may or may not be applied later."""


class EntryTooLarge(RaftError, ValueError):
    """The proposal is over MAX_ENTRY_BYTES. It is certainly not applied."""


class ApplyFailed(RaftError):
    """The entry is committed, but the machine raised `__cause__` on it. The log moves on."""


class TransferFailed(RaftError):
    """Leadership could not be handed over."""


class ChangeRefused(RaftError):
    """The membership stays as it is. Where `transient`, the same change may well succeed in a moment."""

    def __init__(self, reason: str, *, transient: bool = False) -> None:
        super().__init__(reason)
        self.transient = transient


class Removed(RaftError):
    """This member has been removed from the cluster, and can never take part again."""


class LogGap(RaftError):
    """The log does not continue the machine's snapshot. This is damage: set both aside and rejoin."""


class Halt(RaftError):
    """Raised by a machine to stop its node instead of moving on, say at an entry that it is too old to read."""
