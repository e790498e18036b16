"""One member of the cluster, without any I/O: inputs go in, and `step` gives one batch of effects.

Every message passes the term check in `receive` before the part that handles it: election, rejoin, following or
leading. Those parts call the library and post to the outbox, which alone decides when something may leave.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from hasched_raft import messages as m
from hasched_raft.context import Context
from hasched_raft.election import Election
from hasched_raft.following import Following
from hasched_raft.journal import Journal, Write
from hasched_raft.leading import Leadership
from hasched_raft.library import Library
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
        members: Sequence[str],
        journal: Journal,
        snapshot: Position,
        timing: Timing,
        limits: Limits,
        rng: random.Random,
        now: float,
    ) -> None:
        journal.check_continues(snapshot)
        journal.align(snapshot)
        peers = tuple(sorted(set(members) - {name}))
        # The time keeps boots apart even when each is given the same seed.
        boot = rng.getrandbits(62) ^ int(now * 1e6)
        self.journal = journal
        self.library = Library(name, peers, journal, limits)
        self.outbox = Outbox(journal)
        self.context = Context(name, peers, boot, timing, limits, rng, journal, self.library, self.outbox)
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
        if self.leadership is not None:
            self.leadership.resume(peer)
            self.leadership.want_round()

    def disconnected(self, peer: str, now: float) -> None:
        self.context.connected.discard(peer)
        if self.library.leader == peer:
            self.election.leader_disconnected(peer, now)

    def receive(self, peer: str, message: m.Message, now: float) -> None:
        match message:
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
            case m.Ack() if self.leadership is not None:
                self.leadership.on_ack(peer, message, now)
            case m.Heartbeat():
                self._following.on_heartbeat(peer, message)
            case m.HeartbeatAck() if self.leadership is not None:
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
        if self.library.take_timer_reset():
            self.election.restart_timer(now)
        if self.library.is_leader and self.leadership is None:
            self.leadership = Leadership(self.context, now)
        elif not self.library.is_leader and self.leadership is not None:
            self.leadership = None
            self.election.restart_timer(now)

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
        if self.leadership is not None and not self.leadership.is_fit(now):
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
        total = len(context.peers) + 1
        away = [peer for peer in context.peers if peer not in context.connected]
        lost = sorted((self.rejoin.others & context.connected) | ({context.name} if self.journal.rejoining else set()))
        if total - len(lost) < context.majority:
            return (
                f"too few intact stores: use restore ({', '.join(lost)} lost the stored log, "
                f"and {context.majority} of {total} members must have theirs)"
            )
        if total - len(lost) - len(away) >= context.majority:
            return "an election is under way" if self.rejoin.knows_term else f"{context.name} is rejoining"
        reason = f"no quorum: {context.majority} of {total} members are needed, and {context.name} cannot reach "
        reason += ", ".join(away)
        if lost:
            reason += (
                f"; {', '.join(lost)} lost the stored log and cannot vote (if the rest are gone for good, use restore)"
            )
        return reason
