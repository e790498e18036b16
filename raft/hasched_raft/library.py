"""Every contact with pysyncobj, private names included.

The library decides what Raft decides: terms and votes, who leads, whether an append fits, what to send next, and
what is committed. It is used unmodified, and no global of it is replaced. Its own timers are set beyond any uptime,
so it acts only when called here; it sees no socket, file or snapshot, and applies nothing, so its pickle and
membership code is never reached; it is just told whom to count. What it says is turned into typed messages, and the
callers of this file filter what it hears.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from pysyncobj import SyncObj, SyncObjConf
from pysyncobj.node import Node
from pysyncobj.transport import Transport
from pysyncobj.version import VERSION

from hasched_raft.journal import Journal
from hasched_raft.messages import Append, Vote, VoteRequest
from hasched_raft.protocols import MAX_ENTRY_BYTES, Entry
from hasched_raft.settings import Limits

SUPPORTED_VERSION = "0.3.17"
# The library splits an entry of this size or more, and does it wrongly.
SPLIT_BYTES = 2 * MAX_ENTRY_BYTES
_NEVER = 1e12
_FOLLOWER, _CANDIDATE, _LEADER = range(3)

_Raw = dict[str, Any]


class _Engine(SyncObj):  # type: ignore[misc]
    """The library, with the parts that the adapter owns switched off."""

    may_stand = False
    timer_was_reset = False

    def _SyncObj__connectedToAnyone(self) -> bool:
        return self.may_stand

    def _SyncObj__generateRaftTimeout(self) -> float:
        self.timer_was_reset = True
        return _NEVER

    def _SyncObj__applyLogEntries(self) -> bool:
        return False

    def _SyncObj__tryLogCompaction(self) -> None:
        pass


_node = lru_cache(maxsize=256)(Node)


class _NoPoller:
    def poll(self, timeout: float) -> None:
        pass


class _Collector(Transport):  # type: ignore[misc]
    """Keeps what the library sends."""

    def __init__(self) -> None:
        super().__init__(None, None, [])
        self.sent: list[tuple[str, _Raw]] = []

    def send(self, node: Node, message: _Raw) -> bool:
        self.sent.append((node.id, message))
        # The library sends a whole backlog at once unless the peer goes away, so it does after each message.
        self._onNodeDisconnected(node)
        return True

    def take(self) -> list[tuple[str, _Raw]]:
        sent, self.sent = self.sent, []
        return sent


class _JournalView:
    """The journal, as the library expects it."""

    def __init__(self, journal: Journal, limits: Limits) -> None:
        self._journal = journal
        self._entries = journal.entries
        self._limits = limits
        self._just_elected = False
        self.setCurrentTerm = journal.set_term

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, item: int | slice) -> Entry | list[Entry]:
        if isinstance(item, slice) and item.stop is None:
            return self._batch(item.start)
        return self._entries[item]

    def _batch(self, start: int) -> list[Entry]:
        """The library asks for "the rest" to fill a message, or to see if more than one entry is there."""
        batch = self._entries[start : start + self._limits.batch_entries]
        room = self._limits.batch_bytes
        for count, entry in enumerate(batch):
            room -= len(entry[0])
            if room < 0:
                return batch[: max(count, 1)]
        return batch

    def state_changed(self, old: int, new: int) -> None:
        self._just_elected = new == _LEADER

    def add(self, data: bytes, index: int, term: int) -> None:
        # A new leader's first entry is the library's own marker for a no-op.
        self._journal.append((b"" if self._just_elected else data, index, term))
        self._just_elected = False

    def deleteEntriesFrom(self, offset: int) -> None:
        self._journal.truncate(self._journal.base_index + offset)

    def setRaftCommitIndex(self, index: int) -> None:
        self._journal.commit = index

    def onOneSecondTimer(self) -> None:
        pass


class Library:
    """A pysyncobj node that is stepped by hand: each method hands it one input, and collects what it would send."""

    def __init__(self, name: str, journal: Journal, limits: Limits) -> None:
        if VERSION != SUPPORTED_VERSION:
            raise RuntimeError(f"pysyncobj {VERSION} is installed; install pysyncobj=={SUPPORTED_VERSION}")
        self._journal = journal
        self._wire = _Collector()
        view = _JournalView(journal, limits)
        engine = _Engine(Node(name), [], _conf(view.state_changed), transport=self._wire)
        engine._poller = _NoPoller()
        engine._SyncObj__raftLog = view
        engine._SyncObj__raftLastApplied = 0
        engine._SyncObj__raftCurrentTerm = journal.term
        engine._SyncObj__votedForNodeId = journal.voted_for
        engine._SyncObj__raftCommitIndex = journal.commit
        engine.timer_was_reset = False
        self._engine = engine
        self._next: dict[Node, int] = engine._SyncObj__raftNextIndex
        self._match: dict[Node, int] = engine._SyncObj__raftMatchIndex

    def set_peers(self, voters: Sequence[str], learners: Sequence[str]) -> None:
        """The library counts the first, and builds appends for both. A learner is what it calls a read-only node."""
        engine, nodes = self._engine, set(map(_node, (*voters, *learners)))
        engine._SyncObj__otherNodes = set(map(_node, voters))
        engine._SyncObj__readonlyNodes = set(map(_node, learners))
        for table, first in (
            (self._next, self._journal.last_index + 1),
            (self._match, 0),
            (engine._SyncObj__lastResponseTime, 0),
        ):
            kept = {node: table.get(node, first) for node in nodes}
            table.clear()
            table.update(kept)

    @property
    def is_leader(self) -> bool:
        return bool(self._engine._SyncObj__raftState == _LEADER)

    @property
    def is_candidate(self) -> bool:
        return bool(self._engine._SyncObj__raftState == _CANDIDATE)

    @property
    def leader(self) -> str | None:
        node = self._engine._getLeader()
        return None if node is None else str(node.id)

    def take_timer_reset(self) -> bool:
        """Whether it has stood, voted or heard from a leader since the last call."""
        was_reset, self._engine.timer_was_reset = self._engine.timer_was_reset, False
        return was_reset

    def forget_leader(self) -> None:
        self._engine._SyncObj__raftLeader = None

    def step_down(self) -> None:
        self._engine._SyncObj__setState(_FOLLOWER)
        self.forget_leader()

    def enter_term(self, term: int, voted_for: str | None = None) -> None:
        self._engine._SyncObj__setCurrentTerm(term, voted_for)
        self.step_down()

    def stand(self) -> list[tuple[str, VoteRequest]]:
        self._engine._SyncObj__raftElectionDeadline = -_NEVER
        self._engine.may_stand = True
        self._engine.doTick(0)
        self._engine.may_stand = False
        # The library walks a set, whose order differs from run to run.
        sent = sorted(self._wire.take(), key=lambda pair: pair[0])
        return [(peer, VoteRequest(raw["term"], raw["last_log_index"], raw["last_log_term"])) for peer, raw in sent]

    def consider(self, peer: str, request: VoteRequest) -> Vote | None:
        replies = self._hear(
            peer, "request_vote", term=request.term, last_log_index=request.last_index, last_log_term=request.last_term
        )
        return Vote(replies[0]["term"]) if replies else None

    def count(self, peer: str, vote: Vote) -> None:
        self._hear(peer, "response_vote", term=vote.term)

    def follow(self, peer: str, term: int, commit: int) -> None:
        """Hear from the leader, without entries."""
        self._hear(peer, "append_entries", term=term, commit_index=commit)

    def append(self, peer: str, message: Append) -> bool:
        """Replace all that follows `prev_index`, if that entry matches."""
        fits = self._journal.term_at(message.prev_index) == message.prev_term
        if fits and message.prev_index < self._journal.last_index:
            # The library would see only one batch of the tail, which may be a single large entry.
            self._journal.truncate(message.prev_index + 1)
        (reply,) = self._hear(
            peer,
            "append_entries",
            term=message.term,
            commit_index=message.commit,
            prevLogIdx=message.prev_index,
            prevLogTerm=message.prev_term,
            entries=message.entries,
        )
        return bool(reply["success"])

    def journal_aligned(self) -> None:
        self._engine._SyncObj__raftCommitIndex = self._journal.commit

    def propose(self, data: bytes) -> int:
        """On the leader only: anywhere else the library would forward it."""
        if not self.is_leader:
            raise AssertionError("only a leader may propose")
        self._engine._applyCommand(data, None)
        self._engine._checkCommandsToApply()
        return self._journal.last_index

    def next_append(self, peer: str, epoch: int) -> Append:
        """One batch from the peer's next index, which must be in the log and moves past the batch."""
        self._wire._onNodeConnected(_node(peer))
        self._engine._SyncObj__sendAppendEntries()
        ((_, raw), *_) = self._wire.take()
        return Append(raw["term"], raw["prevLogIdx"], raw["prevLogTerm"], raw["entries"], raw["commit_index"], epoch)

    def acknowledge(self, peer: str, index: int) -> None:
        """Raise the peer's match index. The library also moves its next index there, even backwards."""
        self._hear(peer, "next_node_idx", next_node_idx=index + 1, reset=False, success=True)

    def advance_commit(self, highest: int) -> None:
        """`highest` must be an entry of this term, and above the commit index."""
        self._engine.doTick(0)
        self._engine._SyncObj__raftCommitIndex = self._journal.commit = min(self._journal.commit, highest)

    def next_index(self, peer: str) -> int:
        return self._next[_node(peer)]

    def set_next_index(self, peer: str, index: int) -> None:
        self._next[_node(peer)] = index

    def match_index(self, peer: str) -> int:
        return self._match[_node(peer)]

    def forget_match(self, peer: str) -> None:
        self._match[_node(peer)] = 0

    def _hear(self, peer: str, kind: str, **fields: object) -> list[_Raw]:
        self._wire._onMessageReceived(_node(peer), {"type": kind, **fields})
        return [raw for _, raw in self._wire.take()]


def _conf(on_state_changed: Callable[[int, int], None]) -> SyncObjConf:
    return SyncObjConf(
        autoTick=False,
        dynamicMembershipChange=False,
        commandsWaitLeader=False,
        # "Batch" here only means that a proposal is not sent at once; the adapter says when to send.
        appendEntriesUseBatch=True,
        appendEntriesBatchSizeBytes=SPLIT_BYTES,
        appendEntriesPeriod=_NEVER,
        raftMinTimeout=4 * _NEVER,
        raftMaxTimeout=5 * _NEVER,
        connectionTimeout=5 * _NEVER,
        leaderFallbackTimeout=5 * _NEVER,
        onStateChanged=on_state_changed,
    )
