"""The way back for a member that has lost its store, and with it its votes and acks. A new member comes this way too.

1. It asks the others for their terms and heeds nothing else, since it might help a leader that it once helped to
   depose. It needs answers from intact voters that are a majority without it. Unless every member has answered, they
   must answer a question asked after `vote_life`: until then, a silent candidate could still use a forgotten vote.
2. It takes the highest term as one in which it has voted, and follows the leader, but neither votes nor stands.
3. The leader makes an entry for this start of the member. Once that is committed and here, so is everything that
   the member can have acknowledged before, and the mark is cleared.

The mark is stored, so a restart on the way begins again at 1.

A majority of whom? The members that it was started with may be long out of date, so the answers say. It needs a
majority of the newest committed membership that any of them knows, and of each later one that any of them holds. Were a
still later one committed, one of those majorities would hold it, and would have said so. It has thus heard from a
majority of the last committed membership, which shares a voter with any majority that it can have been part of.

Of two voters, the other is no majority. It is enough if that one leads and all learners answer too: no later term can
have been won without the vote of one of them.
"""

import math

from hasched_raft.context import Context
from hasched_raft.membership import Membership
from hasched_raft.messages import Admit, Status, StatusQuery


class Rejoin:
    def __init__(self, context: Context, now: float) -> None:
        self._context = context
        self._late_from = now + context.timing.vote_life
        self._term = context.journal.term
        self._answers: dict[str, Status] = {}
        self._late: set[str] = set()
        self.knows_term = not context.journal.rejoining
        self.deadline = math.inf if self.knows_term else now
        self.others: set[str] = set()
        """The peers that were rejoining when they last said."""

    def tick(self, now: float) -> None:
        context = self._context
        if now >= self.deadline:
            self.deadline = now + context.timing.heartbeat
            named = (member for each in self._memberships() for member in each.members) if self._intact() else ()
            for peer in sorted(context.connected.union(context.peers, named) - {context.name}):
                context.outbox.post(peer, StatusQuery(0, context.boot, now >= self._late_from))

    def tell(self, peer: str, query: StatusQuery | None = None) -> None:
        context, journal = self._context, self._context.journal
        known = (journal.committed_membership, journal.membership)
        context.outbox.post(peer, Status(journal.term, journal.rejoining, query, known, context.library.is_leader))

    def note(self, peer: str, rejoining: bool) -> None:
        if rejoining:
            self.others.add(peer)
        else:
            self.others.discard(peer)

    def on_status(self, peer: str, status: Status) -> None:
        context = self._context
        self.note(peer, status.rejoining)
        if self.knows_term or status.query is None or status.query.boot != context.boot:
            return
        # An answer holds for good, even if its sender has since lost its own store.
        if not status.rejoining or peer not in self._intact():
            self._answers[peer] = status
        if not status.rejoining:
            self._term = max(self._term, status.term)
            if status.query.late:
                self._late.add(peer)
        if self._intact() and all(map(self._has_answered, self._memberships())):
            context.library.enter_term(self._term, voted_for=context.name)
            self.knows_term = True
            self.deadline = math.inf

    def _intact(self) -> dict[str, Status]:
        return {peer: status for peer, status in self._answers.items() if not status.rejoining}

    def _memberships(self) -> list[Membership]:
        """Those that may be in force. A member that names none is of a release that cannot change them."""
        own = self._context.membership
        known = [status.memberships or (own, own) for status in self._intact().values()]
        committed = max((pair[0] for pair in known), key=lambda membership: membership.version)
        return [committed, *(latest for _, latest in known if latest.version > committed.version)]

    def _has_answered(self, membership: Membership) -> bool:
        name, intact = self._context.name, self._intact()
        if membership.is_majority(self._late):
            return True
        voters = [voter for voter in membership.voters if voter != name]
        learners = [learner for learner in membership.learners if learner != name]
        if not all(voter in intact for voter in voters) or not all(learner in self._answers for learner in learners):
            return False
        return membership.is_majority(voters) or any(intact[voter].leading for voter in voters)

    def on_admit(self, admit: Admit) -> None:
        context = self._context
        if context.journal.rejoining and admit.boot == context.boot and context.journal.commit >= admit.index:
            context.journal.mark_rejoined()
            for peer in context.peers:
                self.tell(peer)
