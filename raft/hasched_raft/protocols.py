"""What a node needs from the application: a store, a state machine and a network.

Methods marked "blocking" are called through `loop.run_in_executor`, one at a time for each object.
All others are called on the event loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from hasched_raft.membership import Membership

MAX_ENTRY_BYTES = 4 * 1024 * 1024
MAX_MESSAGE_BYTES = 6 * 1024 * 1024

Role = Literal["leader", "follower", "candidate", "rejoining"]

Entry = tuple[bytes, int, int]
"""Data, index and term, in the order that pysyncobj uses. Empty data is a no-op."""


class Position(NamedTuple):
    """A place in the log. An empty machine is at (0, 0), and the first entry has index 1."""

    index: int  # type: ignore[assignment]
    term: int


@dataclass(frozen=True, slots=True)
class LogState:
    """All that a member must remember besides its entries."""

    term: int = 0
    voted_for: str | None = None
    base: tuple[int, int] = (0, 0)
    """Index and term of the entry just before the first one held."""
    last_index: int = 0
    commit: int = 0
    """A lower bound: it is saved only along with something else."""
    rejoining: bool = False
    """The member lost an earlier store, and has not caught up since."""


class LogStore(Protocol):
    """The durable log of one member. The node neither opens nor closes it."""

    def load(self) -> tuple[LogState, list[Entry]]:
        """Blocking. Return the state and the entries from `base` + 1 to `last_index`."""

    def write(self, state: LogState, entries: Sequence[Entry]) -> None:
        """Blocking. All or nothing, and on disk when it returns.

        `entries` are consecutive, end at `state.last_index`, and replace any held at their indexes.
        Entries up to `state.base` and after `state.last_index` are dropped.
        """


class SnapshotSource(Protocol):
    """A copy of a snapshot that does not change while it is read."""

    @property
    def position(self) -> tuple[int, int]:
        """Index and term of the last entry in it."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes:
        """Blocking."""

    def close(self) -> None:
        """Blocking. Release the copy."""


class SnapshotSink(Protocol):
    """Where a snapshot is put while it arrives."""

    def write(self, data: bytes) -> None:
        """Blocking. Append."""

    def finish(self) -> None:
        """Blocking. Everything has arrived: make it durable."""

    def close(self) -> None:
        """Blocking. Release whatever `install_snapshot` did not take. Called last, also after a failure."""


class Machine(Protocol):
    """The replicated state."""

    @property
    def position(self) -> tuple[int, int]:
        """Index and term of the loaded snapshot, (0, 0) without one. Read once, by `start`."""

    def apply(self, index: int, term: int, data: bytes) -> object:
        """Apply one committed entry. Called once for each index, in order; no-ops have empty data.

        Refusals should be values. An exception reaches the proposer as ApplyFailed and the log moves on,
        except for Halt, MemoryError and OSError: other replicas may not meet those, so they stop the node.
        """

    async def export_snapshot(self) -> SnapshotSource:
        """Copy a snapshot at or after the last index given to `compact`. Two exports may overlap."""

    def receive_snapshot(self) -> SnapshotSink:
        """Blocking. Open an empty place for a snapshot from the leader. One is open at a time."""

    async def install_snapshot(self, received: SnapshotSink, position: Position) -> None:
        """Verify the finished sink, publish it durably and load it; or raise, with nothing changed.

        `apply` is not called meanwhile, and goes on after `position`. Raise Halt if the old state is gone too.
        A save of the old state that is still under way must not land on top of the new snapshot.
        """


@dataclass(frozen=True, slots=True)
class Link:
    """What the network knows of one peer. Times are on the event loop's clock."""

    connected: bool = False
    info: bytes = b""
    info_at: float | None = None
    problem: str | None = None
    """Why the last connection failed or ended."""


class Listener(Protocol):
    """The node, as the network sees it."""

    def connected(self, peer: str) -> None:
        """The peer can be reached. Called again whenever messages to it may have been lost."""

    def disconnected(self, peer: str) -> None: ...

    def received(self, peer: str, message: bytes) -> None: ...


class Network(Protocol):
    """Carries messages between members. It may lose, delay, repeat and reorder them, but not alter them."""

    async def start(self, listener: Listener) -> None: ...

    async def stop(self) -> None: ...

    def send(self, peer: str, message: bytes) -> None:
        """Queue at most MAX_MESSAGE_BYTES, or drop them. Never blocks, raises or calls the listener."""

    def link(self, peer: str) -> Link: ...

    def set_members(self, committed: Membership, latest: Membership) -> None:
        """Whom to reach: those of `latest`. Called before `start`, and after each change.

        Others of the cluster must still get through, since they may be members that this one has yet to learn of.
        """


@dataclass(frozen=True, slots=True)
class Peer:
    """Another member, as this one sees it. Times are on the event loop's clock."""

    name: str
    connected: bool
    match_index: int | None
    """How far its log is known to match. Only a leader knows."""
    last_contact: float | None
    rejoining: bool
    info: bytes
    info_at: float | None
    problem: str | None
    voter: bool = True
