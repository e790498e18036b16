"""One term of leadership: heartbeats, and how much each follower is sent.

Appends are pipelined up to a window. A rejection rewinds to where the follower says it matches; when nothing comes
back, an empty append finds out what was lost. Each heartbeat is a numbered round, and a round that a majority has
answered proves that this member still led when it began.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from hasched_raft.context import Context
from hasched_raft.messages import Ack, Admit, Append, Heartbeat, HeartbeatAck


@dataclass(slots=True)
class Progress:
    """One follower. Its next and match indexes are kept by the library."""

    boot: int | None = None
    epoch: int = 0
    in_flight: deque[tuple[int, int]] = field(default_factory=deque)
    """The last index and the size of each unacknowledged append."""
    probe_at: float = 0.0
    round: int = 0
    missed: int = 0
    """Heartbeats since it last answered. Counting these, not seconds, leaves out the leader's own pauses."""
    admit_index: int | None = None
    in_transfer: bool = False
    snapshot_index: int = 0


class Leadership:
    """Made when this member wins a term, and dropped when it no longer leads, so nothing here outlives the term.

    A read asks for a round with `want_round`, and may be answered once `confirmed_round` has reached it.
    """

    def __init__(self, context: Context, now: float) -> None:
        self._context = context
        self.term = context.journal.term
        self.first_index = context.journal.last_index
        """This term's no-op. Until it is committed, the commit index may be behind an earlier leader's."""
        self.progress: dict[str, Progress] = {}
        self.deadline = math.inf
        self.follow_membership(now)
        self._patience = math.ceil(context.timing.quorum / context.timing.heartbeat)
        self._round = 0
        self._round_wanted = False

    def follow_membership(self, now: float) -> None:
        peers = self._context.peers
        self.progress = {peer: self.progress.get(peer) or Progress() for peer in peers}
        self.deadline = min(self.deadline, now) if peers else math.inf

    def want_round(self) -> int:
        """The number of a round that has not begun yet, and soon will."""
        self._round_wanted = True
        return self._round + 1

    @property
    def confirmed_round(self) -> int:
        rounds = sorted([self._round, *(self.progress[peer].round for peer in self._context.voters)])
        return rounds[-self._context.majority]

    def is_responsive(self, peer: str) -> bool:
        progress = self.progress.get(peer)
        if progress is None or progress.boot is None:
            return False
        return peer in self._context.connected and progress.missed <= self._patience

    def may_change_membership(self) -> bool:
        """Rules 1 and 2 of `membership.py`."""
        return self._last_change_is_committed() and self._has_committed()

    def _last_change_is_committed(self) -> bool:
        journal = self._context.journal
        return journal.committed_membership is journal.membership

    def _has_committed(self) -> bool:
        return self._context.journal.commit >= self.first_index

    def is_fit(self, now: float) -> bool:
        """Whether a majority answers, and the disk does. Otherwise somebody else should lead."""
        context = self._context
        since = context.outbox.writing_since
        if context.voters and since is not None and now - since > context.timing.disk:
            return False
        return 1 + sum(self.progress[peer].missed <= self._patience for peer in context.voters) >= context.majority

    def oldest_needed(self) -> int:
        """The highest base at which no live follower would need a snapshot, or a further one."""
        needs = [
            max(self._context.library.match_index(peer), progress.snapshot_index)
            for peer, progress in self.progress.items()
            if progress.in_transfer or self.is_responsive(peer)
        ]
        return min(needs, default=self._context.journal.last_index)

    def tick(self, now: float) -> list[str]:
        """Send what is due. Returns the followers for which a snapshot transfer must begin."""
        context = self._context
        self._commit()
        if now >= self.deadline:
            self.deadline = now + context.timing.heartbeat
            for progress in self.progress.values():
                progress.missed += 1
            self._send_heartbeats()
        elif self._round_wanted and self.confirmed_round == self._round:
            self._send_heartbeats()
        # What is proposed during a write leaves with the next write, by when the batch may have grown.
        if context.outbox.writing_since is not None:
            return []
        return [peer for peer in context.peers if peer in context.connected and self._replicate(peer, now)]

    def _commit(self) -> None:
        """The library counts the leader as holding all of its log, and followers may be ahead of its disk."""
        context, journal = self._context, self._context.journal
        held = sum(context.library.match_index(peer) > journal.commit for peer in context.voters)
        # Below `first_index` are entries of earlier terms, which copies alone do not commit.
        if held + 1 >= context.majority and journal.saved_index >= max(self.first_index, journal.commit + 1):
            context.library.advance_commit(journal.saved_index)

    def _send_heartbeats(self) -> None:
        context = self._context
        self._round += 1
        self._round_wanted = False
        for peer, progress in self.progress.items():
            context.outbox.post(peer, Heartbeat(self.term, context.journal.commit, self._round))
            if progress.admit_index is not None and progress.boot is not None:
                context.outbox.post(peer, Admit(self.term, progress.boot, progress.admit_index))

    def _replicate(self, peer: str, now: float) -> bool:
        """Fill the follower's window. True if the log no longer reaches back to it."""
        journal, library, progress = self._context.journal, self._context.library, self.progress[peer]
        if progress.in_transfer:
            return False
        if library.next_index(peer) <= journal.base_index:
            progress.in_transfer = self.is_responsive(peer)
            return progress.in_transfer
        while library.next_index(peer) <= journal.last_index and self._has_room(progress):
            append = library.next_append(peer, progress.epoch)
            if not progress.in_flight:
                progress.probe_at = now + self._context.timing.election_min
            progress.in_flight.append((append.entries[-1][1], sum(len(entry[0]) for entry in append.entries)))
            self._context.outbox.post(peer, append)
        if now >= progress.probe_at and (progress.in_flight or library.match_index(peer) < journal.last_index):
            progress.probe_at = now + self._context.timing.election_min
            _, index, term = journal.entry(library.next_index(peer) - 1)
            self._context.outbox.post(peer, Append(self.term, index, term, [], journal.commit, progress.epoch))
        return False

    def _has_room(self, progress: Progress) -> bool:
        limits, in_flight = self._context.limits, progress.in_flight
        return len(in_flight) < limits.window_messages and sum(size for _, size in in_flight) < limits.window_bytes

    def on_heartbeat_ack(self, peer: str, ack: HeartbeatAck) -> None:
        progress = self._heard(peer, ack)
        progress.round = max(progress.round, ack.round)

    def on_ack(self, peer: str, ack: Ack, now: float) -> None:
        progress = self._heard(peer, ack)
        if ack.accepted:
            self._raise_match(peer, ack.index)
            while progress.in_flight and progress.in_flight[0][0] <= ack.index:
                progress.in_flight.popleft()
                progress.probe_at = now + self._context.timing.election_min
        elif ack.epoch == progress.epoch:
            last_index, last_term = ack.last
            is_only_behind = self._context.journal.term_at(last_index) == last_term
            self.resume(peer, after=max(ack.index, last_index) if is_only_behind else ack.index)

    def _raise_match(self, peer: str, index: int) -> None:
        library = self._context.library
        next_index = library.next_index(peer)
        library.acknowledge(peer, index)
        library.set_next_index(peer, max(next_index, index + 1))

    def _heard(self, peer: str, ack: Ack | HeartbeatAck) -> Progress:
        progress = self.progress[peer]
        progress.missed = 0
        if ack.boot != progress.boot:
            if progress.boot is not None:
                self._forget(peer)
            progress.boot, progress.admit_index = ack.boot, None
        if not ack.rejoining:
            progress.admit_index = None
        elif progress.admit_index is None:
            progress.admit_index = self._context.library.propose(b"")
        return progress

    def _forget(self, peer: str) -> None:
        """It has restarted, perhaps without its disk: what it acknowledged must be shown again."""
        self._context.library.forget_match(peer)
        self.progress[peer].snapshot_index = 0
        self.resume(peer)

    def resume(self, peer: str, after: int | None = None) -> None:
        """Give up on what is in flight, and go on after the given index or find out where to."""
        library, progress = self._context.library, self.progress[peer]
        progress.epoch += 1
        progress.in_flight.clear()
        progress.probe_at = 0.0
        if after is not None:
            library.set_next_index(peer, max(after, library.match_index(peer)) + 1)

    def transfer_ended(self, peer: str, index: int | None) -> None:
        """A transfer counts for nothing by itself: the append that follows shows whether the follower has it."""
        if peer in self.progress:
            self.progress[peer].in_transfer = False
            self.resume(peer, after=index)
