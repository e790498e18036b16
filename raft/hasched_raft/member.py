"""One member of the cluster, without any I/O: inputs go in, and `step` gives one batch of effects.

Every message passes the term check in `receive` before the part that handles it: election, rejoin, following or
leading. Those parts call the library and post to the outbox, which alone decides when something may leave.
"""

import math
import random
from dataclasses import dataclass

from hasched_raft import messages as m
from hasched_raft.context import Context
from hasched_raft.election import Election
from hasched_raft.errors import Removed
from hasched_raft.following import Following
from hasched_raft.guard import Guard
from hasched_raft.journal import Journal, Write
from hasched_raft.leading import Leadership
from hasched_raft.library import Library
from hasched_raft.membership import added_in, name_of, names
from hasched_raft.outbox import Addressed, Outbox
from hasched_raft.protocols import Position, Role
from hasched_raft.rejoin import Rejoin
from hasched_raft.settings import Limits, Timing


@dataclass(frozen=True, slots=True)
class Effects:
    write: Write | None
    """Make this durable, then call `saved`."""
    messages: list[Addressed]
    """Send these now."""
    transfers: list[str]
    """Send each of these a snapshot, then call `leadership.transfer_ended`."""
    pieces: list[tuple[str, m.Chunk | m.ChunkAck]]
    """Messages of snapshot transfers that have passed the term check."""


class Member:
    """The whole protocol of one member, as a function of its inputs.

    Inputs such as `receive` and `saved` change only memory. `step` then gives the write to start and the messages that
    may leave. `leadership` is set only while this member leads, and never outlasts its term.
    """

    def __init__(
        self,
        name: str,
        journal: Journal,
        snapshot: Position,
        timing: Timing,
        limits: Limits,
        rng: random.Random,
        now: float,
        guard: Guard | None = None,
    ) -> None:
        journal.check_continues(snapshot)
        journal.align(snapshot)
        # The time keeps boots apart even when each is given the same seed.
        boot = rng.getrandbits(62) ^ int(now * 1e6)
        self.journal = journal
        self.library = Library(name, journal, limits)
        self.outbox = Outbox(journal)
        self.context = Context(name, boot, timing, limits, rng, journal, self.library, self.outbox, guard or Guard())
        self.election = Election(self.context, now)
        self.rejoin = Rejoin(self.context, now)
        self.leadership: Leadership | None = None
        self._following = Following(self.context)
        self._pieces: list[tuple[str, m.Chunk | m.ChunkAck]] = []

    @property
    def role(self) -> Role:
        if self.journal.rejoining:
            return "rejoining"
        if self.leadership is not None:
            # A member without peers wins before its term is on disk.
            return "leader" if self.journal.term_saved else "candidate"
        return "candidate" if self.library.is_candidate else "follower"

    @property
    def leader(self) -> str | None:
        return None if self.role == "candidate" else self.library.leader

    @property
    def deadline(self) -> float:
        """When `step` is next due without an input."""
        if self.leadership is not None:
            return self.leadership.deadline
        return self.election.deadline if self.rejoin.knows_term else self.rejoin.deadline

    def connected(self, peer: str) -> None:
        self.context.connected.add(peer)
        self.rejoin.tell(peer)
        if self.leadership is not None and peer in self.context.peers:
            self.leadership.resume(peer)
            self.leadership.want_round()

    def disconnected(self, peer: str, now: float) -> None:
        self.context.connected.discard(peer)
        if peer not in self.context.peers:
            self.rejoin.note(peer, rejoining=False)
        if self.library.leader == peer:
            self.election.leader_disconnected(peer, now)

    def receive(self, peer: str, message: m.Message, now: float) -> None:
        """Raises Removed."""
        self._follow_membership(now)
        match message:
            case _ if peer in self.context.guard.shunned:
                pass
            case _ if self.journal.committed_membership.retires(peer):
                if not isinstance(message, m.Retired):
                    self.outbox.post(peer, m.Retired(0))
            case _ if self._was_never_a_member(peer):
                pass
            case m.Retired():
                raise Removed(
                    f"{name_of(self.context.name)} has been removed from the cluster, as {name_of(peer)} says"
                )
            case m.StatusQuery():
                self.rejoin.note(peer, rejoining=True)
                self.rejoin.tell(peer, message)
            case m.Status():
                self.rejoin.on_status(peer, message)
            case _ if not self.rejoin.knows_term:
                pass
            case m.PreVote():
                self.election.on_pre_vote(peer, message, now)
            case _ if self._check_term(peer, message, now):
                self._dispatch(peer, message, now)
        self._settle(now)

    def _was_never_a_member(self, peer: str) -> bool:
        """An intact member knows all who were there at bootstrap."""
        journal = self.journal
        return not (added_in(peer) or journal.rejoining or peer in journal.committed_membership.voters)

    def _check_term(self, peer: str, message: m.Message, now: float) -> bool:
        """Enter a later term; say whether the message belongs to the current one."""
        if message.term > self.journal.term:
            self.library.enter_term(message.term)
            self._settle(now)
        elif message.term < self.journal.term:
            if isinstance(message, m.Heartbeat):
                # Round 0 confirms nothing, should the sender lead again by the time this arrives.
                self._following.answer(peer, 0)
            # A supporter may be terms behind.
            return isinstance(message, m.PreVoteReply)
        return True

    def _dispatch(self, peer: str, message: m.Message, now: float) -> None:
        if isinstance(message, m.HeartbeatAck):
            self.rejoin.note(peer, message.rejoining)
        match message:
            case m.Append():
                self._following.on_append(peer, message)
            case m.Ack() if self.leadership is not None and peer in self.context.peers:
                self.leadership.on_ack(peer, message, now)
            case m.Heartbeat():
                self._following.on_heartbeat(peer, message)
            case m.HeartbeatAck() if self.leadership is not None and peer in self.context.peers:
                self.leadership.on_heartbeat_ack(peer, message)
            case m.PreVoteReply():
                self.election.on_pre_vote_reply(peer, message, now)
            case m.VoteRequest():
                self.election.on_vote_request(peer, message)
            case m.Vote():
                self.election.on_vote(peer, message, now)
            case m.HandOver():
                self.election.stand(now)
            case m.Admit():
                self.rejoin.on_admit(message)
            case m.Chunk():
                self._following.hear(peer, message.position[0])
                # A snapshot must not reach the disk before its leader's term has. The piece will come again.
                if self.journal.term_saved:
                    self._pieces.append((peer, message))
            case m.ChunkAck():
                self._pieces.append((peer, message))

    def _settle(self, now: float) -> None:
        """Follow what the library has just decided."""
        self._follow_membership(now)
        if self.library.take_timer_reset():
            self.election.restart_timer(now)
        if self.library.is_leader and self.leadership is None:
            self.leadership = Leadership(self.context, now)
        elif not self.library.is_leader and self.leadership is not None:
            self.leadership = None
            self.election.restart_timer(now)

    def _follow_membership(self, now: float) -> None:
        if self.context.membership is self.journal.membership:
            return
        self.context.adopt(self.journal.membership)
        if self.library.is_candidate:
            # A snapshot has come in. The votes so far were those of other voters.
            self.library.step_down()
        if self.leadership is not None:
            self.leadership.follow_membership(now)

    def propose(self, data: bytes, now: float) -> int:
        index = self.library.propose(data)
        self._follow_membership(now)
        return index

    def saved(self) -> None:
        self.outbox.saved()

    def installed(self, snapshot: Position) -> None:
        self.journal.align(snapshot)
        self.library.journal_aligned()

    def compact(self, index: int) -> None:
        """Drop entries up to `index`, which a durable snapshot holds, except those that followers may want."""
        journal, limits = self.journal, self.context.limits
        index = min(index, self.outbox.applicable)
        base = journal.reach_back(index, limits.tail_entries, limits.tail_bytes)
        needed = math.inf if self.leadership is None else self.leadership.oldest_needed()
        if needed < base:
            base = max(int(needed), journal.reach_back(index, limits.catch_up_entries, limits.catch_up_bytes))
        journal.compact(base)

    def step(self, now: float) -> Effects:
        self._follow_membership(now)
        if self.leadership is not None and not (self.leadership.is_fit(now) and self.context.passes_guard):
            self.library.step_down()
        elif not self.rejoin.knows_term:
            self.rejoin.tick(now)
        elif self.leadership is None:
            self.election.tick(now)
        self._settle(now)
        transfers = [] if self.leadership is None else self.leadership.tick(now)
        write, messages = self.outbox.take(now)
        pieces, self._pieces = self._pieces, []
        return Effects(write, messages, transfers, pieces)

    def why_no_leader(self) -> str | None:
        """One sentence for a person, or None if there is a leader."""
        context = self.context
        if self.leader is not None:
            return None
        if context.guard.reason:
            return context.guard.reason
        name, total = name_of(context.name), len(context.membership.voters)
        away = [peer for peer in context.voters if peer not in context.connected]
        rejoining = (self.rejoin.others & context.connected) | ({context.name} if self.journal.rejoining else set())
        lost = sorted(rejoining.intersection(context.membership.voters))
        if total - len(lost) < context.majority:
            return (
                f"too few intact stores: use restore or recover ({names(lost)} lost the stored log, "
                f"and {context.majority} of {total} members must have theirs)"
            )
        if total - len(lost) - len(away) >= context.majority:
            return "an election is under way" if self.rejoin.knows_term else f"{name} is rejoining"
        reason = f"no quorum: {context.majority} of {total} members are needed, and {name} cannot reach {names(away)}"
        if lost:
            reason += f"; {names(lost)} lost the stored log and cannot vote"
            reason += " (if the rest are gone for good, use restore or recover)"
        return reason
