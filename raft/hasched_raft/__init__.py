"""A durable replicated log on pysyncobj. It knows nothing of what its entries mean."""

from hasched_raft.errors import (
    ApplyFailed,
    EntryTooLarge,
    Halt,
    LogGap,
    NotLeader,
    OutcomeUnknown,
    Overloaded,
    RaftError,
    TransferFailed,
)
from hasched_raft.files import FileSink, FileSource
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
    "Entry",
    "EntryTooLarge",
    "FileSink",
    "FileSource",
    "Halt",
    "Limits",
    "Link",
    "Listener",
    "LogGap",
    "LogState",
    "LogStore",
    "Machine",
    "Network",
    "NotLeader",
    "OutcomeUnknown",
    "Overloaded",
    "Peer",
    "Position",
    "RaftError",
    "RaftNode",
    "Role",
    "SnapshotSink",
    "SnapshotSource",
    "Timing",
    "TlsNetwork",
    "TransferFailed",
]
