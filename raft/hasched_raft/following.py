"""What the library may hear from a leader.

The library drops everything after the place where an append fits, and commits as far as its log reaches. So it is
shown only entries that are new or in conflict, and no commit index past what is known to match this leader's log.
"""

from hasched_raft.context import Context
from hasched_raft.messages import Ack, Append, Heartbeat, HeartbeatAck


class Following:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._verified = (0, 0)
        """A term, and how far the log matches that of its leader."""

    def _matched(self) -> int:
        term, index = self._verified
        journal = self._context.journal
        return max(journal.commit, index if term == journal.term else 0)

    def _safe_commit(self, commit: int) -> int:
        return min(commit, self._matched())

    def hear(self, leader: str, commit: int) -> None:
        self._context.library.follow(leader, self._context.journal.term, self._safe_commit(commit))

    def on_heartbeat(self, leader: str, heartbeat: Heartbeat) -> None:
        self.hear(leader, heartbeat.commit)
        self.answer(leader, heartbeat.round)

    def answer(self, leader: str, round_number: int) -> None:
        context = self._context
        context.outbox.post(
            leader, HeartbeatAck(context.journal.term, round_number, context.boot, context.journal.rejoining)
        )

    def on_append(self, leader: str, append: Append) -> None:
        context, journal = self._context, self._context.journal
        news = self._skip_held(append)
        floor = context.guard.floor
        if news and news.entries and news.entries[0][1] <= floor.index and journal.covers(floor):
            return  # Only a leader that has gone back in time could ask this.
        accepted = news is None or context.library.append(leader, news)
        if accepted:
            self._verified = (append.term, max(self._matched(), append.prev_index + len(append.entries)))
        self.hear(leader, append.commit)
        index = self._matched() if accepted else self._resume_after(append)
        last = (journal.last_index, journal.last_term)
        ack = Ack(append.term, accepted, index, append.epoch, context.boot, journal.rejoining, last)
        context.outbox.post(leader, ack)

    def _skip_held(self, append: Append) -> Append | None:
        """The append without the entries that are here already; None if that is all of them."""
        journal = self._context.journal
        index, term = append.prev_index, append.prev_term
        if index >= journal.base_index and journal.term_at(index) != term:
            return Append(append.term, index, term, [], 0, append.epoch)
        for count, (_, next_index, next_term) in enumerate(append.entries):
            if next_index > journal.base_index and journal.term_at(next_index) != next_term:
                return Append(append.term, index, term, append.entries[count:], 0, append.epoch)
            index, term = next_index, next_term
        return None

    def _resume_after(self, rejected: Append) -> int:
        """A place that is sure to fit. The library's own hints go back one entry a time, and undo each other."""
        return self._matched()
