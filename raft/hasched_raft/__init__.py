"""A durable replicated log on pysyncobj. It knows nothing of what its entries mean.

`RaftNode` is the application's handle. Behind it a `Driver` runs a `Member` on the event loop. The member has no I/O:
messages and time go in, and writes and messages come out. It leaves Raft's own decisions to pysyncobj, in `library.py`,
and adds what that lacks: pre-votes, reads, handovers, snapshots, rejoining, changes of membership, and an outbox that
lets no promise leave before it is on disk. The disk, the network and the state machine are the interfaces of
`protocols.py`.
"""

from hasched_raft.errors import (
    ApplyFailed,
    ChangeRefused,
    EntryTooLarge,
    Halt,
    LogGap,
    NotLeader,
    OutcomeUnknown,
    Overloaded,
    RaftError,
    Removed,
    TransferFailed,
)
from hasched_raft.files import FileSink, FileSource
from hasched_raft.guard import Guard
from hasched_raft.membership import Membership, MembershipReader
from hasched_raft.node import RaftNode
from hasched_raft.protocols import (
    MAX_ENTRY_BYTES,
    Entry,
    Link,
    Listener,
    LogState,
    LogStore,
    Machine,
    Network,
    Peer,
    Position,
    Role,
    SnapshotSink,
    SnapshotSource,
)
from hasched_raft.settings import Limits, Timing
from hasched_raft.tls import TlsNetwork

__all__ = [
    "MAX_ENTRY_BYTES",
    "ApplyFailed",
    "ChangeRefused",
    "Entry",
    "EntryTooLarge",
    "FileSink",
    "FileSource",
    "Guard",
    "Halt",
    "Limits",
    "Link",
    "Listener",
    "LogGap",
    "LogState",
    "LogStore",
    "Machine",
    "Membership",
    "MembershipReader",
    "Network",
    "NotLeader",
    "OutcomeUnknown",
    "Overloaded",
    "Peer",
    "Position",
    "RaftError",
    "RaftNode",
    "Removed",
    "Role",
    "SnapshotSink",
    "SnapshotSource",
    "Timing",
    "TlsNetwork",
    "TransferFailed",
]
