"""Runs a member on an event loop.

An input changes the member and asks for a step. A step runs once for all the inputs of a loop turn and carries out
the member's effects: it starts the write, sends what may leave, applies a slice and answers callers. Then it sleeps
until the next deadline. Any exception on the way ends the member's part in the cluster at once.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any

from hasched_raft import messages
from hasched_raft.applier import Applier
from hasched_raft.errors import Halt, Removed
from hasched_raft.journal import Write
from hasched_raft.leading import Leadership
from hasched_raft.member import Effects, Member
from hasched_raft.membership import Membership, name_of
from hasched_raft.protocols import LogStore, Machine, Network, Role
from hasched_raft.requests import InFlight, Reads
from hasched_raft.snapshots import Receiver, Sender

log = logging.getLogger(__name__)


class Driver:
    """Carries out a member's effects, with at most one write in flight, and tells it when each is on disk.

    After `fail` it takes no input and sends nothing, so a member whose disk is in doubt makes no more promises.
    """

    def __init__(
        self,
        member: Member,
        applied: int,
        store: LogStore,
        machine: Machine,
        network: Network,
        disk: Executor,
        on_change: Callable[[], object] | None,
    ) -> None:
        self.member = member
        self.proposals = InFlight()
        self.reads = Reads()
        self.applier = Applier(member, machine, self.proposals, applied)
        self.last_contact: dict[str, float] = {}
        self.stepped = asyncio.Event()
        self.running = False
        self.failure: BaseException | None = None
        self.failed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._store = store
        self._machine = machine
        self._network = network
        self._disk = disk
        self._on_change = on_change
        self._receiver = Receiver(member, machine, self.applier, self.post)
        self._senders: dict[str, Sender] = {}
        self._background: list[asyncio.Future[None]] = []
        self._leadership: Leadership | None = None
        self._announced: tuple[Role, str | None, int] | None = None
        self._memberships: tuple[Membership, Membership] | None = None
        self._step_wanted = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = self._apply_at = math.inf

    @property
    def view(self) -> tuple[Role, str | None, int]:
        """Role, leader and term."""
        member = self.member
        if self.running:
            return member.role, member.leader, member.journal.term
        return "rejoining" if member.journal.rejoining else "follower", None, member.journal.term

    async def start(self) -> None:
        self.running = True
        try:
            self._follow_membership()
            await self._network.start(self)
        except BaseException:
            self.running = False
            raise
        self._spawn(self._receiver.run())
        self.wake()

    async def stop(self) -> None:
        self._halt("this member has stopped")
        while self._background:
            await asyncio.wait(self._background)

    def connected(self, peer: str) -> None:
        self._run(self.member.connected, peer)

    def disconnected(self, peer: str) -> None:
        if peer not in self.member.context.peers:
            self.last_contact.pop(peer, None)
        self._run(self.member.disconnected, peer, self._loop.time())

    def received(self, peer: str, message: bytes) -> None:
        decoded = messages.decode(message)
        if decoded is None:
            log.debug("ignored a message of %d bytes from %s", len(message), peer)
            return
        now = self.last_contact[peer] = self._loop.time()
        self._run(self.member.receive, peer, decoded, now)

    def post(self, peer: str, message: messages.Message) -> None:
        self._run(self.member.outbox.post, peer, message)

    def _run(self, action: Callable[..., None], *arguments: object) -> None:
        if self.running:
            try:
                action(*arguments)
            except Exception as error:
                self.fail(error, foreseen=isinstance(error, Removed))
            self.wake()

    def wake(self) -> None:
        if not self._step_wanted:
            self._step_wanted = True
            self._loop.call_soon(self._step)

    def _step(self, not_before: float = 0.0) -> None:
        self._step_wanted = False
        if not self.running:
            return
        try:
            now = max(self._loop.time(), not_before)
            effects = self.member.step(now)
            self._follow_leadership()
            self._follow_membership()
            self._carry_out(effects)
            self._announce()
            self._serve(now)
            self._sleep()
        except Exception as error:
            self.fail(error)
        self.stepped.set()

    def _follow_leadership(self) -> None:
        if self._leadership is not self.member.leadership:
            if self._leadership is not None:
                self._abandon(f"{name_of(self.member.context.name)} is no longer the leader")
            self._leadership = self.member.leadership

    def _follow_membership(self) -> None:
        journal = self.member.journal
        memberships = (journal.committed_membership, journal.membership)
        if memberships == self._memberships:
            return
        self._memberships = memberships
        self._network.set_members(*memberships)
        for peer in [peer for peer in self._senders if peer not in self.member.context.peers]:
            self._senders.pop(peer).close()

    def _carry_out(self, effects: Effects) -> None:
        for peer, message in effects.messages:
            self._network.send(peer, messages.encode(message))
        if effects.write is not None:
            self._begin_write(effects.write)
        for peer in effects.transfers:
            assert self._leadership is not None
            self._senders[peer] = Sender(self.member, self._leadership, self._machine, peer, self.post)
            self._spawn(self._senders[peer].run())
        for peer, piece in effects.pieces:
            if isinstance(piece, messages.Chunk):
                self._receiver.on_chunk(peer, piece)
            elif peer in self._senders:
                self._senders[peer].on_ack(piece)

    def _begin_write(self, write: Write) -> None:
        writing = self._loop.run_in_executor(self._disk, self._store.write, write.state, write.entries)
        self._watch(writing, then=self.member.saved, may_fail=True)

    def _serve(self, now: float) -> None:
        if self._is_time_to_apply(now):
            self.applier.run_slice(self._loop.time)
            if self.applier.has_work:
                self.wake()
        if not self.applier.has_work:
            self._apply_at = math.inf
        self.proposals.expire(now)
        if self.reads and self._leadership is not None:
            self.reads.release(self._leadership.confirmed_round, self.applier.applied, now)

    def _is_time_to_apply(self, now: float) -> bool:
        if not self.applier.has_work:
            return False
        awaited = self._leadership is not None or self.proposals
        self._apply_at = min(self._apply_at, now if awaited else now + self.member.context.timing.linger)
        return now >= self._apply_at

    def _sleep(self) -> None:
        """A timer that rings early is left alone: a follower's deadline moves with every message."""
        apply_at = math.inf if self._step_wanted else self._apply_at
        deadline = min(self.member.deadline, self.proposals.deadline, self.reads.deadline, apply_at)
        if deadline < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = deadline
            self._timer = self._loop.call_at(deadline, self._ring)

    def _ring(self) -> None:
        # A loop may round the time, and ring just before it.
        due, self._timer_at, self._timer = self._timer_at, math.inf, None
        self._step(not_before=due)

    def _announce(self) -> None:
        view = self.view
        if view == self._announced:
            return
        self._announced = view
        log.info("%s is %s in term %d; leader: %s", self.member.context.name, view[0], view[2], view[1] or "none")
        self._call_back()

    def _call_back(self) -> None:
        if self._on_change is not None:
            try:
                self._on_change()
            except Exception:
                log.exception("on_change failed")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._watch(self._loop.create_task(work), then=lambda: None)

    def _watch(self, work: asyncio.Future[None], then: Callable[[], None], may_fail: bool = False) -> None:
        def finished(_: object) -> None:
            self._background.remove(work)
            error = asyncio.CancelledError() if work.cancelled() else work.exception()
            if error is None:
                self._run(then)
            elif work.cancelled():
                self._halt("this member has stopped")
            else:
                self.fail(error, may_fail)

        self._background.append(work)
        work.add_done_callback(finished)

    def fail(self, error: BaseException, foreseen: bool = False) -> None:
        if self.running:
            trace = None if foreseen or isinstance(error, Halt) else error
            log.error("%s stops taking part: %s", self.member.context.name, error, exc_info=trace)
            self.failure = error
            self._halt(f"this member has failed: {error}")
            self.failed.set()

    def _halt(self, reason: str) -> None:
        if not self.running:
            return
        self.running = False
        if self._timer is not None:
            self._timer.cancel()
        self._receiver.close()
        self._abandon(reason)
        self.proposals.abandon(reason)
        # Closed connections tell the others at once that they need a new leader.
        self._spawn(self._network.stop())
        self._announce()
        self.stepped.set()

    def _abandon(self, reason: str) -> None:
        self.proposals.abandon(reason, unless_committed_in=self.member.journal)
        self.reads.abandon(reason, self.view[1])
        for sender in self._senders.values():
            sender.close()
        self._senders.clear()
