"""The way back for a member that has lost its store, and with it its votes and acks.

1. It asks the others for their terms and heeds nothing else, since it might help a leader that it once helped to
   depose. It needs answers from intact members that are a majority without it. Unless all have answered, they
   must answer a question asked after `vote_life`: until then, a silent candidate could still use a forgotten vote.
2. It takes the highest term as one in which it has voted, and follows the leader, but neither votes nor stands.
3. The leader makes an entry for this start of the member. Once that is committed and here, so is everything that
   the member can have acknowledged before, and the mark is cleared.

The mark is stored, so a restart on the way begins again at 1.
"""

import math

from hasched_raft.context import Context
from hasched_raft.messages import Admit, Status, StatusQuery


class Rejoin:
    def __init__(self, context: Context, now: float) -> None:
        self._context = context
        self._late_from = now + context.timing.vote_life
        self._terms: dict[str, int] = {}
        self._late: set[str] = set()
        self.knows_term = not context.journal.rejoining
        self.deadline = math.inf if self.knows_term else now
        self.others: set[str] = set()
        """The peers that were rejoining when they last said."""

    def tick(self, now: float) -> None:
        if now >= self.deadline:
            self.deadline = now + self._context.timing.heartbeat
            for peer in self._context.peers:
                self._context.outbox.post(peer, StatusQuery(0, self._context.boot, now >= self._late_from))

    def tell(self, peer: str, query: StatusQuery | None = None) -> None:
        journal = self._context.journal
        self._context.outbox.post(peer, Status(journal.term, journal.rejoining, query))

    def note(self, peer: str, rejoining: bool) -> None:
        if rejoining:
            self.others.add(peer)
        else:
            self.others.discard(peer)

    def on_status(self, peer: str, status: Status) -> None:
        context = self._context
        self.note(peer, status.rejoining)
        if self.knows_term or status.rejoining or status.query is None or status.query.boot != context.boot:
            return
        self._terms[peer] = max(status.term, self._terms.get(peer, 0))
        if status.query.late:
            self._late.add(peer)
        if len(self._late) >= context.majority or len(self._terms) == len(context.peers):
            context.library.enter_term(max(context.journal.term, *self._terms.values()), voted_for=context.name)
            self.knows_term = True
            self.deadline = math.inf

    def on_admit(self, admit: Admit) -> None:
        context = self._context
        if context.journal.rejoining and admit.boot == context.boot and context.journal.commit >= admit.index:
            context.journal.mark_rejoined()
            for peer in context.peers:
                self.tell(peer)
