"""When to stand, and what the library may hear of an election.

A member first canvasses: it asks whether the others would vote for it. They say no while they hear from a leader,
so a member that was cut off never raises the term. Only with a majority's support does the library stand.
"""

from hasched_raft.context import Context
from hasched_raft.messages import PreVote, PreVoteReply, Status, Vote, VoteRequest


class Election:
    """The election timer, and the two steps after it runs out: a pre-vote, and with a majority for that, the vote."""

    def __init__(self, context: Context, now: float) -> None:
        self._context = context
        self._supporters: set[str] = set()
        self._voters: set[str] = set()
        self._stood_at = now
        self._loyal_until = now
        self._looked_again = False
        self._gave_way = False
        self.deadline = now + self._turn(without=None) if context.voters else now

    def restart_timer(self, now: float) -> None:
        """A leader spoke, or an election is under way: leave it in peace."""
        timing = self._context.timing
        self.deadline = now + self._context.rng.uniform(timing.election_min, timing.election_max)
        # A heartbeat short of the timeout, since the first to time out may have missed one that this member got.
        self._loyal_until = now + timing.election_min - timing.heartbeat
        self._looked_again = False
        self._supporters.clear()

    def leader_disconnected(self, leader: str, now: float) -> None:
        """A crashed leader's sockets close at once, so there is no silence to wait out."""
        self._context.library.forget_leader()
        self._loyal_until = now
        self._gave_way = False
        self.deadline = now + self._turn(without=leader)

    def _turn(self, without: str | None) -> float:
        context = self._context
        ahead = sum(peer < context.name for peer in context.voters if peer != without)
        return context.timing.stagger * (ahead + 0.25)

    def tick(self, now: float) -> None:
        context = self._context
        if now < self.deadline:
            return
        if context.library.leader is not None and not self._looked_again:
            # If this process was not running, the leader's heartbeats may be unread, or it may have been paused too.
            self._looked_again = True
            self.deadline = now + context.timing.stagger / 4 + min(now - self.deadline, 2 * context.timing.heartbeat)
        elif not context.journal.term_saved:
            self.restart_timer(now)
        else:
            self._canvass(now)

    def _canvass(self, now: float) -> None:
        context, journal = self._context, self._context.journal
        context.library.forget_leader()
        self.deadline = now + context.timing.heartbeat * context.rng.uniform(1, 2)
        if not context.may_stand:
            # The silence may mean that it has been removed, which it is told only if it speaks.
            for peer in context.peers:
                context.outbox.post(peer, Status(journal.term, journal.rejoining))
            return
        self._gave_way = False
        self._supporters = {context.name}
        for peer in context.voters:
            context.outbox.post(peer, PreVote(journal.term, journal.last_index, journal.last_term))
        self._stand_if_supported(now)

    def _stand_if_supported(self, now: float) -> None:
        if self._context.membership.is_majority(self._supporters):
            self.stand(now)

    def stand(self, now: float) -> None:
        if not self._context.may_stand:
            return
        self._supporters.clear()
        self._voters.clear()
        self._stood_at = now
        for peer, request in self._context.library.stand():
            self._context.outbox.post(peer, request)

    def on_pre_vote(self, peer: str, request: PreVote, now: float) -> None:
        context, journal = self._context, self._context.journal
        theirs, mine = (request.last_term, request.last_index), (journal.last_term, journal.last_index)
        content = context.library.is_leader or now < self._loyal_until
        granted = not content and not journal.rejoining and request.term >= journal.term and theirs >= mine
        guard = context.guard
        granted = granted and not guard.closed and theirs >= (guard.floor.term, guard.floor.index)
        context.outbox.post(peer, PreVoteReply(journal.term, request.term, granted))
        if granted and (theirs > mine or peer < context.name or not self._supporters):
            self._give_way(now)

    def _give_way(self, now: float) -> None:
        """Two that stand together split the vote. But wait only once: the other may never reach a majority."""
        self._supporters.clear()
        if not self._gave_way:
            self._gave_way = True
            self.deadline = max(self.deadline, now + 2 * self._context.timing.heartbeat)

    def on_pre_vote_reply(self, peer: str, reply: PreVoteReply, now: float) -> None:
        if self._supporters and reply.granted and reply.asked_in == self._context.journal.term:
            self._supporters.add(peer)
            self._stand_if_supported(now)

    def on_vote_request(self, peer: str, request: VoteRequest) -> None:
        if self._context.journal.rejoining:
            return
        vote = self._context.library.consider(peer, request)
        if vote is not None:
            self._context.outbox.post(peer, vote)

    def on_vote(self, peer: str, vote: Vote, now: float) -> None:
        # Votes expire so that a member that has forgotten its own can outwait them.
        if now - self._stood_at < self._context.timing.vote_life and self._is_new_voter(peer):
            self._context.library.count(peer, vote)

    def _is_new_voter(self, peer: str) -> bool:
        """The library counts votes, not voters."""
        is_new = peer in self._context.voters and peer not in self._voters
        self._voters.add(peer)
        return is_new
