"""The rule "sync before anything leaves", in one place.

A message is a promise: a vote says "I will vote for nobody else", an ack says "I hold these entries". It may leave
only when a power cut can no longer break it. So each message waits for the write of everything that had changed
when it was posted. One write is under way at a time, and what changes meanwhile goes into the next.

Heartbeats and snapshot pieces promise nothing but the term. They pass as soon as that is on disk, so a slow sync
neither costs an election nor delays reads. So does an append: no other entry will ever have its index and term, even
if the leader loses its own copy. The leader thus syncs while its followers do, and commits only what it has synced.
"""

from collections import deque

from hasched_raft.journal import Journal, Write
from hasched_raft.messages import Append, Chunk, ChunkAck, Heartbeat, HeartbeatAck, Message

Addressed = tuple[str, Message]

# Reached only while a disk hangs. The oldest go, as the network might have lost them.
MAX_WAITING = 4096
_TERM_ONLY = (Append, Heartbeat, HeartbeatAck, Chunk, ChunkAck)


class Outbox:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._for_next_write: deque[Addressed] = deque(maxlen=MAX_WAITING)
        self._for_this_write: list[Addressed] = []
        self._free: list[Addressed] = []
        self.writing_since: float | None = None

    def post(self, peer: str, message: Message) -> None:
        if isinstance(message, _TERM_ONLY) and self._journal.term_saved:
            self._free.append((peer, message))
        else:
            self._for_next_write.append((peer, message))

    def take(self, now: float) -> tuple[Write | None, list[Addressed]]:
        """The write to start, if any, and the messages that may leave now."""
        write = None
        if self.writing_since is None:
            if self._journal.dirty:
                write = self._journal.take_write()
                self.writing_since = now
            (self._for_this_write if write else self._free).extend(self._for_next_write)
            self._for_next_write.clear()
        free, self._free = self._free, []
        return write, free

    def saved(self) -> None:
        """The write last taken is on disk."""
        self._journal.saved()
        self.writing_since = None
        self._free.extend(self._for_this_write)
        self._for_this_write.clear()

    @property
    def applicable(self) -> int:
        """The last entry whose result may be shown: committed, and on this member's own disk."""
        return min(self._journal.commit, self._journal.saved_index)
