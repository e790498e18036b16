"""The application's handle on one member of a replicated log.

Use it from one event loop. It takes time only from that loop and randomness only from `rng`, and does disk work
only through `run_in_executor`, so a whole cluster can run in one process on a virtual clock.
"""

import asyncio
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hasched_raft.changes import Change
from hasched_raft.driver import Driver
from hasched_raft.errors import ChangeRefused, EntryTooLarge, NotLeader, Overloaded, RaftError, TransferFailed
from hasched_raft.guard import Guard
from hasched_raft.journal import Journal
from hasched_raft.leading import Leadership
from hasched_raft.member import Member
from hasched_raft.membership import Membership, MembershipLog, MembershipReader, name_of, names
from hasched_raft.messages import HandOver
from hasched_raft.protocols import MAX_ENTRY_BYTES, LogStore, Machine, Network, Peer, Position, Role
from hasched_raft.settings import Limits, Timing
from hasched_raft.waiting import wait_for_event


class RaftNode:
    """One member. A node is started once.

    `members` names those that the cluster was bootstrapped with, and is the same on each. With a `reader` they can be
    changed, and `members` counts only until the log or the machine says otherwise. A member that is added starts with
    a rejoining store, and names itself and any others that it knows of.
    """

    def __init__(
        self,
        name: str,
        members: Sequence[str],
        store: LogStore,
        machine: Machine,
        network: Network,
        *,
        timing: Timing | None = None,
        limits: Limits | None = None,
        rng: random.Random | None = None,
        on_change: Callable[[], object] | None = None,
        reader: MembershipReader | None = None,
        guard: Guard | None = None,
    ) -> None:
        """`on_change` is called when role, leader or term has changed, before any further entry is applied."""
        if name not in members or len(set(members)) != len(members):
            raise ValueError(f"the members {list(members)} must be distinct and include {name!r}")
        self.name = name
        self._memberships = MembershipLog(members, reader)
        self._guard = guard
        self._store = store
        self._machine = machine
        self._network = network
        self._timing = timing or Timing()
        self._limits = limits or Limits()
        self._rng = rng or random.Random()
        self._on_change = on_change
        # A thread of its own, so that a sync never queues behind the application's slow work.
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="raft-log")
        self._driver: Driver | None = None
        self._handing_over = False

    async def start(self) -> None:
        """Load the log and join the cluster. Raises LogGap, or what the store or the network raises."""
        if self._driver is not None:
            raise RuntimeError("a node is started once; make a new one")
        loop = asyncio.get_running_loop()
        try:
            journal = Journal(*await loop.run_in_executor(self._disk, self._store.load), self._memberships)
            snapshot = Position(*self._machine.position)
            member = Member(
                self.name, journal, snapshot, self._timing, self._limits, self._rng, loop.time(), self._guard
            )
            self._driver = Driver(
                member, snapshot.index, self._store, self._machine, self._network, self._disk, self._on_change
            )
            await self._driver.start()
        except BaseException:
            self._disk.shutdown(wait=False)
            raise

    async def stop(self) -> None:
        """Leave the cluster at once. When this returns, the store and the machine are no longer in use."""
        if self._driver is not None:
            await self._driver.stop()
        self._disk.shutdown(wait=False)

    def heed_guard(self) -> None:
        """A leader that the guard no longer lets lead steps down now, and not at its next heartbeat."""
        if self._driver is not None:
            self._driver.wake()

    def fail(self, error: BaseException) -> None:
        """Stop taking part before the next message, as if the store had raised this."""
        if self._driver is not None:
            self._driver.fail(error, foreseen=True)

    async def failed(self) -> BaseException:
        """Wait until the node has stopped taking part by itself, as on a full disk, and return why. Then `stop` it."""
        if self._driver is None:
            raise RuntimeError("the node is not started")
        await self._driver.failed.wait()
        assert self._driver.failure is not None
        return self._driver.failure

    def propose(self, data: bytes) -> asyncio.Future[Any]:
        """Append an entry, in the order of the calls. The future gives what `machine.apply` returned for it.

        It fails with NotLeader, Overloaded or EntryTooLarge if the entry is certainly not applied, with
        OutcomeUnknown if it may be, and with ApplyFailed if the machine raised. Cancelling it withdraws nothing.
        """
        if self._memberships.in_entry(data) is not None:
            raise ValueError("an entry that holds a membership goes through `change`")
        return self._append(data)

    async def change(self, data: bytes) -> Any:
        """Like `propose`, for an entry in which the reader finds the next membership. Also raises ChangeRefused.

        It first waits, for an election timeout at most, until the change is safe and would leave a working majority.
        A leader that is to be removed hands over instead, and raises NotLeader.
        """
        if (new := self._memberships.in_entry(data)) is None:
            raise ValueError("the entry holds no membership")
        driver, leadership = self._leading()
        change = Change(driver.member, leadership, new)
        driver.wake()
        deadline = asyncio.get_running_loop().time() + self._timing.election_max
        await self._until(lambda: driver.member.leadership is not leadership or not change.must_wait(), deadline)
        if self._leading()[1] is not leadership:
            raise NotLeader(f"{name_of(self.name)} was elected anew meanwhile", self.name)
        if refusal := change.refusal():
            raise refusal
        if self.name not in new.voters:
            try:
                heir = await self.transfer()
            except TransferFailed as error:
                raise ChangeRefused(f"the leader could not hand over: {error}", transient=True) from None
            raise NotLeader(f"{name_of(self.name)} has handed over, so that it can be removed", heir)
        return await self._append(data)

    def _append(self, data: bytes) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        try:
            driver, leadership = self._leading()
            self._admit(driver, len(data))
        except RaftError as refusal:
            future.set_exception(refusal)
            return future
        index = driver.member.propose(bytes(data), loop.time())
        driver.proposals.add(index, leadership.term, len(data), future, loop.time() + self._timing.request)
        driver.wake()
        return future

    def _admit(self, driver: Driver, size: int) -> None:
        if size > MAX_ENTRY_BYTES:
            raise EntryTooLarge(f"an entry of {size} bytes is over the limit of {MAX_ENTRY_BYTES}")
        if self._handing_over:
            raise NotLeader(f"{name_of(self.name)} is handing over its leadership")
        waiting = driver.proposals
        if len(waiting) >= self._limits.pending_entries or waiting.size + size > self._limits.pending_bytes:
            raise Overloaded(f"{len(waiting)} entries of {waiting.size} bytes are waiting to be committed")

    def _leading(self) -> tuple[Driver, Leadership]:
        driver = self._driver
        if driver is None or driver.member.leadership is None or self.role != "leader":
            reason = self.why_no_leader() or f"{name_of(self.leader or '')} is the leader, not {name_of(self.name)}"
            raise NotLeader(reason, self.leader)
        context = driver.member.context
        if len(context.connected.intersection(context.voters)) + 1 < context.majority:
            away = names(peer for peer in context.voters if peer not in context.connected)
            raise NotLeader(f"no quorum: {name_of(self.name)} cannot reach {away}")
        return driver, driver.member.leadership

    async def read_barrier(self) -> None:
        """Return once the machine holds every entry that was committed, by any leader, before this call.

        A majority confirms this leader in a round that begins after the call; calls share rounds, and nothing is
        written. Raises NotLeader.
        """
        driver, leadership = self._leading()
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        commit = max(self.commit, leadership.first_index)
        driver.reads.add(leadership.want_round(), commit, future, loop.time() + self._timing.request)
        driver.wake()
        await future

    async def transfer(self, to: str | None = None) -> str:
        """Hand leadership to `to`, or to the follower that is furthest along, and return the new leader's name.

        New proposals get NotLeader meanwhile, and those in flight finish first. Raises NotLeader, or TransferFailed
        after at most three election timeouts, upon which a member that still leads takes proposals again. It also
        fails if another than `to` wins.
        """
        driver, leadership = self._leading()
        if to == self.name:
            return self.name
        if self._handing_over:
            raise TransferFailed("a handover is already under way")
        member, heir = driver.member, self._choose_heir(driver, leadership, to)
        deadline = asyncio.get_running_loop().time() + 3 * self._timing.election_max

        def is_ready() -> bool:
            return not driver.proposals and member.library.match_index(heir) == member.journal.last_index

        self._handing_over = True
        try:
            if not await self._until(lambda: member.leadership is not leadership or is_ready(), deadline):
                raise TransferFailed(f"gave up waiting for {name_of(heir)} to catch up")
            if member.leadership is leadership:
                driver.post(heir, HandOver(leadership.term))
            if not await self._until(lambda: self.leader not in (None, self.name), deadline):
                raise TransferFailed(f"gave up waiting for {name_of(heir)} to be elected")
        finally:
            self._handing_over = False
        if to not in (None, winner := self.leader or heir):
            raise TransferFailed(f"{name_of(winner)} won the election, and {name_of(heir)} did not")
        return winner

    def _choose_heir(self, driver: Driver, leadership: Leadership, wanted: str | None) -> str:
        if wanted is not None and wanted not in self.members:
            raise TransferFailed(f"{name_of(wanted)} is not a member; the members are {names(self.members)}")
        able = [
            peer
            for peer, progress in leadership.progress.items()
            if wanted in (None, peer) and peer in self.membership.voters and leadership.is_responsive(peer)
            if peer not in driver.member.rejoin.others and not progress.in_transfer
        ]
        if not able:
            who = "no other member is" if wanted is None else f"{name_of(wanted)} is not"
            raise TransferFailed(f"{who} reachable and caught up")
        # The round shows who has answered lately, where an idle log cannot.
        return max(able, key=lambda peer: (driver.member.library.match_index(peer), leadership.progress[peer].round))

    async def _until(self, condition: Callable[[], bool], deadline: float) -> bool:
        """False if the deadline came first, or the node stopped."""
        assert self._driver is not None
        while not condition():
            left = deadline - asyncio.get_running_loop().time()
            if left <= 0 or not self._driver.running:
                return False
            # Not its result: of several that wait, only the first finds the event still set.
            await wait_for_event(self._driver.stepped, left)
        return True

    def compact(self, durable_index: int) -> None:
        """Say that a durable snapshot holds the entries up to this index, so that the log may drop them.

        A bounded tail stays, and so does what a follower being caught up needs; a later call drops those.
        """
        if self._driver is not None and self._driver.running:
            self._driver.member.compact(min(durable_index, self.applied))
            self._driver.wake()

    @property
    def membership(self) -> Membership:
        """The last one in this member's log, which may not be committed yet."""
        return self._memberships.latest

    @property
    def members(self) -> tuple[str, ...]:
        return self.membership.members

    @property
    def role(self) -> Role:
        return "follower" if self._driver is None else self._driver.view[0]

    @property
    def leader(self) -> str | None:
        """Whom this member takes for the leader. Only `read_barrier` proves it."""
        return None if self._driver is None else self._driver.view[1]

    @property
    def term(self) -> int:
        return 0 if self._driver is None else self._driver.member.journal.term

    @property
    def applied(self) -> int:
        return 0 if self._driver is None else self._driver.applier.applied

    @property
    def commit(self) -> int:
        return 0 if self._driver is None else self._driver.member.journal.commit

    @property
    def log_entries(self) -> int:
        """Entries held, with the tail that compaction keeps."""
        return 0 if self._driver is None else len(self._driver.member.journal.entries) - 1

    @property
    def log_bytes(self) -> int:
        return 0 if self._driver is None else self._driver.member.journal.size

    def peers(self) -> list[Peer]:
        """The other members, by name."""
        return [self._describe(name) for name in self.members if name != self.name]

    def _describe(self, name: str) -> Peer:
        driver, link = self._driver, self._network.link(name)
        return Peer(
            name=name,
            connected=link.connected,
            match_index=driver.member.library.match_index(name) if driver and self.role == "leader" else None,
            last_contact=max(
                filter(None, (link.info_at, driver.last_contact.get(name) if driver else None)), default=None
            ),
            rejoining=driver is not None and name in driver.member.rejoin.others,
            info=link.info,
            info_at=link.info_at,
            problem=link.problem,
            voter=name in self.membership.voters,
        )

    def why_no_leader(self) -> str | None:
        """One sentence for a person, or None if this member knows a leader."""
        driver = self._driver
        if driver is not None and driver.failure is not None:
            return f"{name_of(self.name)} has stopped taking part: {driver.failure}"
        if driver is None or not driver.running:
            return f"{name_of(self.name)} is not running"
        return driver.member.why_no_leader()
