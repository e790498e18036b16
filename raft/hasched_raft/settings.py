"""Timeouts and bounds. The relations between the timeouts are checked when they are made."""

from dataclasses import dataclass

MIB = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds."""

    heartbeat: float = 0.15
    election_min: float = 0.75
    """A follower seeks election after a silence between this and `election_max`."""
    election_max: float = 1.0
    stagger: float = 0.04
    """When the leader's connections close, followers seek election this far apart, in order of name."""
    quorum: float = 1.5
    """A leader steps down once a majority has left this long a run of heartbeats unanswered."""
    request: float = 10.0
    """The deadline of a proposal or a read barrier."""
    disk: float = 5.0
    """A leader with peers steps down when one write to its store takes this long."""
    linger: float = 0.0
    """A follower lets committed entries gather for this long, since many at a time apply faster than each alone."""

    def __post_init__(self) -> None:
        if not 0 < 3 * self.heartbeat <= self.election_min < self.election_max <= self.quorum:
            raise ValueError("timeouts must keep 0 < 3 * heartbeat <= election_min < election_max <= quorum")
        if min(self.stagger, self.request, self.disk) <= 0:
            raise ValueError("the stagger, request and disk timeouts must be above 0")

    @property
    def vote_life(self) -> float:
        """How long after standing a candidate still counts votes."""
        return 4 * self.election_max


@dataclass(frozen=True, slots=True)
class Limits:
    """Bounds on memory and on the work of one step."""

    batch_entries: int = 2048
    batch_bytes: int = MIB
    """One message carries this much, or a single larger entry."""
    window_messages: int = 32
    window_bytes: int = 4 * MIB
    """Nothing more is sent to a follower that has this much unacknowledged."""
    pending_entries: int = 100_000
    pending_bytes: int = 64 * MIB
    """InFlight beyond this much waiting are refused."""
    tail_entries: int = 5000
    tail_bytes: int = 8 * MIB
    """Compaction keeps this much before the snapshot, so that a slightly lagging follower needs no transfer."""
    catch_up_entries: int = 1_000_000
    catch_up_bytes: int = 128 * MIB
    """And up to this much for a follower that is being caught up."""
    chunk_bytes: int = MIB
    apply_entries: int = 256
    apply_seconds: float = 0.01
    """The event loop gets a turn after this much applying."""
