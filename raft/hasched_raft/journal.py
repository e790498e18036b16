"""The log in memory, and how it differs from the log on disk.

`entries[0]` stands for the base, the last entry that compaction or a snapshot took away. Changes pile up until
`take_write` hands all of them out as one transaction.
"""

from dataclasses import dataclass

from hasched_raft.errors import LogGap
from hasched_raft.membership import Membership, MembershipLog
from hasched_raft.protocols import Entry, LogState, Position


@dataclass(frozen=True, slots=True)
class Write:
    """The arguments of one LogStore.write."""

    state: LogState
    entries: list[Entry]


class Journal:
    """The entries, term and vote as this member acts on them, which may be ahead of the disk.

    `take_write` gives the difference, and `saved` says that it is durable. Only then may others be told of it.
    """

    def __init__(self, state: LogState, entries: list[Entry], memberships: MembershipLog) -> None:
        self.entries: list[Entry] = [(b"", *state.base), *entries]
        self.memberships = memberships
        for data, index, _ in entries:
            memberships.appended(index, data)
        self.size = sum(len(entry[0]) for entry in entries)
        self.term = state.term
        self.voted_for = state.voted_for
        self.commit = max(state.commit, self.base_index)
        self.rejoining = state.rejoining
        self.saved_index = self.last_index
        """The entries up to here are on disk as they are in memory."""
        self.dirty = False
        self._taken_index = self.last_index
        self._saved_term = self._taken_term = state.term

    @property
    def base_index(self) -> int:
        return self.entries[0][1]

    @property
    def last_index(self) -> int:
        return self.entries[-1][1]

    @property
    def last_term(self) -> int:
        return self.entries[-1][2]

    @property
    def term_saved(self) -> bool:
        return self._saved_term == self.term

    @property
    def membership(self) -> Membership:
        return self.memberships.latest

    @property
    def committed_membership(self) -> Membership:
        return self.memberships.committed(self.commit)

    def entry(self, index: int) -> Entry:
        return self.entries[index - self.entries[0][1]]

    def term_at(self, index: int) -> int | None:
        offset = index - self.entries[0][1]
        return self.entries[offset][2] if 0 <= offset < len(self.entries) else None

    def covers(self, snapshot: Position) -> bool:
        """Whether this member has, or has had, every entry that went into the snapshot."""
        return snapshot.index < self.base_index or self.term_at(snapshot.index) == snapshot.term

    def append(self, entry: Entry) -> None:
        if entry[1] != self.entries[-1][1] + 1:
            raise AssertionError(f"entry {entry[1]} does not follow entry {self.last_index}")
        self.memberships.appended(entry[1], entry[0])
        self.entries.append(entry)
        self.size += len(entry[0])
        self.dirty = True

    def truncate(self, index: int) -> None:
        """Drop the entries from `index` on."""
        if index <= self.commit:
            raise AssertionError(f"committed entry {index} would be dropped")
        offset = index - self.base_index
        self.size -= sum(len(entry[0]) for entry in self.entries[offset:])
        del self.entries[offset:]
        self.memberships.truncated(index)
        self.saved_index = min(self.saved_index, index - 1)
        self._taken_index = min(self._taken_index, index - 1)
        self.dirty = True

    def set_term(self, term: int, voted_for: str | None) -> None:
        self.term, self.voted_for = term, voted_for
        self.dirty = True

    def mark_rejoined(self) -> None:
        self.rejoining = False
        self.dirty = True

    def reach_back(self, index: int, most_entries: int, most_bytes: int) -> int:
        """The lowest base that leaves at most this much of the log up to `index`."""
        lowest = max(self.base_index, index - most_entries)
        if self.size <= most_bytes:
            return lowest
        while index > lowest:
            most_bytes -= len(self.entry(index)[0])
            if most_bytes < 0:
                break
            index -= 1
        return index

    def compact(self, index: int) -> None:
        """Make `index` the base."""
        offset = index - self.base_index
        if offset > 0:
            self.size -= sum(len(entry[0]) for entry in self.entries[1 : offset + 1])
            self.entries[: offset + 1] = [(b"", index, self.entries[offset][2])]
            self.memberships.compacted(index)
            self.dirty = True

    def check_continues(self, snapshot: Position) -> None:
        """At start: raise LogGap unless a crash at some moment could have left this log beside this snapshot."""
        if snapshot.index < self.base_index:
            raise LogGap(
                f"the log starts after entry {self.base_index}, but the snapshot ends at entry {snapshot.index}: "
                "the snapshot was lost or replaced by an older one"
            )
        if snapshot.index <= self.commit and not self.covers(snapshot):
            raise LogGap(f"the log and the snapshot disagree about entry {snapshot.index}")
        if snapshot.term > self.term and not self.rejoining:
            raise LogGap(
                f"the snapshot is from term {snapshot.term}, but the log has only seen term {self.term}: "
                "the log was replaced by an older one"
            )

    def align(self, snapshot: Position) -> None:
        """Take account of a durable snapshot. A log that covers it keeps its tail, which may be acknowledged."""
        self.memberships.loaded(snapshot.index, self.covers(snapshot))
        if not self.covers(snapshot):
            self.entries[:] = [(b"", snapshot.index, snapshot.term)]
            self.size = 0
            self.saved_index = self._taken_index = snapshot.index
            self.dirty = True
        if snapshot.term > self.term:
            self.set_term(snapshot.term, None)
        self.commit = max(self.commit, snapshot.index)

    def take_write(self) -> Write:
        """Everything that changed since the last call. Call `saved` before the next."""
        _, base_index, base_term = self.entries[0]
        state = LogState(
            self.term, self.voted_for, (base_index, base_term), self.last_index, self.commit, self.rejoining
        )
        entries = self.entries[max(self._taken_index - base_index, 0) + 1 :]
        self._taken_index, self._taken_term = self.last_index, self.term
        self.dirty = False
        return Write(state, entries)

    def saved(self) -> None:
        self.saved_index, self._saved_term = self._taken_index, self._taken_term
