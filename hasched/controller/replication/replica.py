"""One controller's copy of the replicated state, and the way to change it.

`Replica.run` goes through one incarnation after another. An incarnation opens the disk, joins the raft group, and lasts
until the disk fails. Damaged files are then set aside and the next one rejoins empty; after any other failure it tries
the same files again. All else in the controller keeps the replica, never an incarnation, so it is untouched by this.

Damage that only a reader finds leaves the log and the state in memory sound. The member then hands over, and goes on
voting until the others can do without it: were it to rejoin at once, a cluster that is one short would lose its quorum.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from hasched.controller.replication.agreement import Agreement
from hasched.controller.replication.fsm import Disk, StateMachine
from hasched.controller.replication.membership import SetReader
from hasched.controller.replication.proposals import Proposals, Unavailable, refused
from hasched.model import levels
from hasched.model.cluster import ControllerSet
from hasched.model.commands import BeginTerm, Call, Command, Continue, Purge, Refusal, RequestKey, Result
from hasched.persistence.history import History
from hasched.state import PUT_OFF, Changes, State
from hasched.state.lineage import has_begun
from hasched_raft import (
    ApplyFailed,
    ChangeRefused,
    Guard,
    Limits,
    LogGap,
    Membership,
    Network,
    OutcomeUnknown,
    Peer,
    Position,
    RaftError,
    RaftNode,
    Timing,
)
from hasched_raft.membership import name_of
from hasched_storage.errors import Corrupt, NewerFormat, StorageError, WrongCluster

__all__ = ["Listener", "Replica", "Unavailable"]

log = logging.getLogger(__name__)

REOPEN_SECONDS = 2.0
RETRY_SECONDS = 0.1
DAMAGE_CHECK_SECONDS = 1.0
HOUSEKEEPING_SECONDS = 60.0


class Listener(Protocol):
    """Called on the loop, so each method must be quick."""

    def applied(self, index: int, changes: Changes) -> None: ...

    def reloaded(self) -> None:
        """`Replica.state` is another object, loaded from a snapshot."""

    def leadership(self, leading: bool) -> None:
        """True once the barrier entry is applied. The two values alternate."""


class Replica:
    """`state` is always the result of the log up to `applied`. Writes are taken only while `leading`.

    `leading` turns true once this term's barrier entry is applied, which is when `state` holds all that earlier leaders
    committed, and false as soon as the raft node is no longer the leader of that term.

    It is made with raft's ids of this member and of those in its settings. All else here speaks of members by name.
    """

    def __init__(
        self,
        name: str,
        members: Sequence[str],
        disk: Disk,
        new_network: Callable[[], Network],
        *,
        timing: Timing | None = None,
        limits: Limits | None = None,
        snapshot_interval: float = 2.0,
        wall: Callable[[], float] = time.time,
        rng: random.Random | None = None,
    ) -> None:
        self.member_id, self.name = name, name_of(name)
        self._listed = Membership(0, tuple(members))
        self._reader = SetReader(lambda: self.state)
        self.wall = wall
        self.disk = disk
        self.state = State()
        self.applied = 0
        self.leading = False
        self.problem: str | None = "starting"
        """Why this member takes no part, while it does not."""
        self.damage: Corrupt | None = None
        """What a reader has found, until the files are set aside."""
        self.node: RaftNode | None = None
        self.leader_changes = 0
        self.agreement = Agreement()
        self.guard = Guard()
        self._new_network = new_network
        self._timing, self._limits = timing or Timing(), limits or Limits()
        self._snapshot_interval = snapshot_interval
        self._rng = rng or random.Random()
        self._listeners: list[Listener] = []
        self.burdened: Callable[[], bool] = lambda: False
        """Whether a listener has much left to do for what was applied, so that users' writes should pause."""
        self._machine: StateMachine | None = None
        self._proposals: Proposals | None = None
        self._leadership: asyncio.Task[None] | None = None
        self._leading_term = 0
        self._last_leader: tuple[str | None, int] = (None, 0)
        self._work = asyncio.Event()
        self._damage_met = asyncio.Event()
        self._changed = asyncio.Event()

    @property
    def role(self) -> str:
        return self.node.role if self.node else "down"

    @property
    def term(self) -> int:
        return self.node.term if self.node else 0

    @property
    def leader(self) -> str | None:
        return name_of(self.node.leader) if self.node and self.node.leader else None

    @property
    def membership(self) -> Membership:
        """The one that raft goes by, which may be ahead of `state`."""
        return self.node.membership if self.node else self._reader.in_state() or self._listed

    @property
    def members(self) -> tuple[str, ...]:
        return tuple(map(name_of, self.membership.members))

    @property
    def voters(self) -> tuple[str, ...]:
        return tuple(map(name_of, self.membership.voters))

    @property
    def position(self) -> Position | None:
        """Of the last entry applied, while this member takes part."""
        return self._machine.position if self._machine else None

    @property
    def history(self) -> History:
        return self.disk.history

    def peers(self) -> list[Peer]:
        return [replace(peer, name=name_of(peer.name)) for peer in self.node.peers()] if self.node else []

    def why_not_leading(self) -> str:
        if self.node is None:
            return f"{self.name} is out of service: {self.problem}"
        if self.leader == self.name:
            return f"{self.name} was just elected and is not serving yet"
        return self.node.why_no_leader() or f"{self.name} is not the leader; {self.leader} is"

    def member_level(self, name: str) -> int:
        """The highest level that the member is known to support."""
        if name == self.name:
            return levels.LEVEL
        return self.state.members[name].level if name in self.state.members else 1

    def _others_below(self, level: int) -> list[str]:
        return [name for name in self.members if name != self.name and self.member_level(name) < level]

    def listen(self, listener: Listener) -> None:
        self._listeners.append(listener)

    async def changed(self) -> None:
        """Returns at the next change of role, term, leader or `leading`."""
        await self._changed.wait()

    def propose(self, call: Call) -> "asyncio.Future[Result]":
        """One user's calls apply in their order, as do the cluster's. The future may fail with `Unavailable`."""
        if not self.leading or self._proposals is None:
            return refused(self.why_not_leading())
        return self._proposals.add(call)

    async def commit(
        self, command: Command, user: str = "", admin: bool = False, key: RequestKey | None = None
    ) -> Result:
        call = Call(command, user, admin, key)
        while (result := await self.propose(call)) == PUT_OFF:
            pass
        return result

    async def barrier(self) -> None:
        """After this, `state` holds every write that was acknowledged before the call."""
        if not self.leading or self.node is None:
            raise Unavailable(self.why_not_leading())
        try:
            await self.node.read_barrier()
        except RaftError as error:
            raise Unavailable(str(error)) from None

    async def transfer(self, to: str | None = None) -> str:
        """Hands leadership over, and returns the new leader's name."""
        if self.node is None:
            raise Unavailable(self.why_not_leading())
        try:
            heir = next((each for each in self.node.members if name_of(each) == to), to)
            return name_of(await self.node.transfer(heir))
        except RaftError as error:
            raise Unavailable(str(error)) from None

    async def change_controllers(self, new: ControllerSet, *calls: Call) -> Result:
        """Commits the next set, with these calls in the same entry, and gives the result of the first.

        A leader that the set lacks hands over instead. That raises `Unavailable`, as does all that a retry may cure.
        """
        if not self.leading or self._proposals is None or self.node is None:
            raise Unavailable(self.why_not_leading())
        if self.state.level < levels.LIVE_MEMBERSHIP:
            if not (old := self._others_below(levels.LIVE_MEMBERSHIP)):
                raise Unavailable("the cluster is just moving up to the level at which its controllers can change")
            return Refusal(
                "conflict", f"the controllers cannot change while any runs 0.1.0; upgrade {', '.join(old)} first"
            )
        if isinstance(entry := self._proposals.change_entry(new, calls), Refusal):
            return entry
        try:
            results: list[Result] = await self.node.change(entry)
        except RaftError as error:
            if isinstance(error, ChangeRefused) and not error.transient:
                return Refusal("conflict", str(error))
            raise Unavailable(str(error), maybe_applied=isinstance(error, OutcomeUnknown | ApplyFailed)) from None
        return results[0]

    async def save(self) -> None:
        """Brings the snapshot on disk up to what is applied now."""
        if self._machine is None:
            raise Unavailable(self.why_not_leading())
        await self._machine.save()

    def unsaved_texts(self, names: Sequence[str]) -> dict[str, str]:
        """Those of these scripts and environments that are still in memory."""
        return self._machine.unsaved_texts(names) if self._machine else {}

    async def texts(self, names: Sequence[str]) -> dict[str, str]:
        """Those of these scripts and environments that the state still has."""
        if self._machine is None:
            raise Unavailable(self.why_not_leading())
        try:
            return await self._machine.texts(names)
        except StorageError as error:
            raise self.cannot_read("its scripts and environments", error) from None

    def cannot_read(self, what: str, error: StorageError) -> Unavailable:
        """What to raise where reading the snapshot failed. If it is damaged, it is rebuilt."""
        if isinstance(error, Corrupt):
            self._on_damage(error)
        return Unavailable(f"{self.name} cannot read {what}: {error}")

    def rebuild(self, why: str) -> None:
        """Hands over, and sets the files aside as soon as the other controllers can do without this one."""
        self._on_damage(Corrupt(why))

    def start_empty(self, why: str) -> None:
        """Heeds no further message, sets the files aside and rejoins."""
        if self.node:
            self.node.fail(Corrupt(why))

    async def run(self) -> None:
        """Runs until cancelled. Raises only what another try cannot fix, such as a busy port or `Removed`."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                await self._incarnate()
            except (NewerFormat, WrongCluster):
                raise
            except (Corrupt, LogGap) as error:
                self._note_problem(f"{error}; setting the files aside, to rebuild them from the other controllers")
                try:
                    await loop.run_in_executor(None, self.disk.set_aside)
                    continue
                except StorageError as failure:
                    self._note_problem(str(failure))
            except StorageError as error:
                self._note_problem(str(error))
            await asyncio.sleep(REOPEN_SECONDS)

    def _note_problem(self, problem: str) -> None:
        if problem != self.problem:
            log.error("out of service: %s", problem)
        self.problem = problem

    async def _incarnate(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            store, state, position = await loop.run_in_executor(None, self.disk.open)
            machine = StateMachine(self.disk, state, position, self._on_applied, self._on_loaded, self._on_damage)
            self._on_loaded(state, position.index)
            node = RaftNode(
                self.member_id,
                self._listed.voters,
                store,
                machine,
                self._new_network(),
                timing=self._timing,
                limits=self._limits,
                rng=self._rng,
                on_change=self._on_change,
                reader=self._reader,
                guard=self.guard,
            )
            await self._take_part(node, machine)
        finally:
            await loop.run_in_executor(None, self.disk.close)

    async def _take_part(self, node: RaftNode, machine: StateMachine) -> None:
        tasks: list[asyncio.Task[BaseException]] = []
        try:
            await node.start()
            self.node, self._machine, self.problem = node, machine, None
            self._on_change()
            tasks.append(asyncio.create_task(node.failed()))
            tasks.append(asyncio.create_task(machine.keep_saving(self._snapshot_interval, node.compact)))
            tasks.append(asyncio.create_task(self._outlast_damage(node)))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            raise next(task.result() for task in tasks if task.done())
        finally:
            self.node = self._machine = self.damage = None
            self._damage_met.clear()
            self.problem = self.problem or "stopping"
            self._on_change()
            for task in tasks:
                task.cancel()
            await node.stop()
            await machine.close()

    def _on_damage(self, error: Corrupt) -> None:
        if self.node is None:
            return
        if self.damage is None:
            log.error("%s; the files will be rebuilt as soon as the other controllers can do without this one", error)
            self.damage = error
        self._damage_met.set()

    async def _outlast_damage(self, node: RaftNode) -> BaseException:
        """Returns the damage, once the intact members are a majority without this one."""
        await self._damage_met.wait()
        spared = 0
        # Twice, since a peer that has just connected may not have said yet that it is rejoining.
        while spared < 2:
            if self._damage_met.is_set():
                self._damage_met.clear()
                with suppress(RaftError):
                    await node.transfer()
            # Uneven, so that two damaged members do not leave together.
            await asyncio.sleep(DAMAGE_CHECK_SECONDS * self._rng.uniform(0.5, 1.5))
            intact = [peer.name for peer in node.peers() if peer.connected and not peer.rejoining]
            spared = spared + 1 if node.membership.is_majority(intact) else 0
        assert self.damage
        return self.damage

    def _on_loaded(self, state: State, index: int) -> None:
        self.state, self.applied = state, index
        self.agreement.start_over()
        if index:
            self.agreement.record(index, state.checksum)
        for listener in self._listeners:
            listener.reloaded()

    def _on_applied(self, index: int, changes: Changes | None) -> None:
        self.applied = index
        self.agreement.record(index, self.state.checksum)
        if changes is None:
            return
        for listener in self._listeners:
            try:
                listener.applied(index, changes)
            except Exception:
                # The entry is applied, whatever a listener makes of it. Starting over repairs what it missed.
                log.exception("%s failed on entry %d and starts over", type(listener).__name__, index)
                listener.reloaded()
        if self.leading and (changes.configs or changes.members or self.state.has_work):
            self._work.set()

    def _on_change(self) -> None:
        elected = self.role == "leader"
        if self._leadership and not (elected and self.term == self._leading_term):
            self._stop_leading()
        if elected and self._leadership is None and self.node:
            self._leading_term = self.term
            self._proposals = Proposals(
                self.node.propose, self.wall, self.state.level, self._others_below, self.burdened
            )
            self._leadership = asyncio.create_task(self._lead(self._proposals))
        if self.leader and self._last_leader != (self.leader, self.term):
            self._last_leader = (self.leader, self.term)
            self.leader_changes += 1
            log.info("%s leads in term %d", self.leader, self.term)
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _set_leading(self, leading: bool) -> None:
        if leading != self.leading:
            self.leading = leading
            for listener in self._listeners:
                listener.leadership(leading)
            self._announce()

    def _stop_leading(self) -> None:
        assert self._leadership and self._proposals
        self._leadership.cancel()
        self._proposals.close(f"{self.name} is no longer the leader")
        self._leadership = self._proposals = None
        self._set_leading(False)

    async def _lead(self, proposals: Proposals) -> None:
        """Commits the barrier entry, and from then on whatever the state needs: a new level, bulk work, retention."""
        command: Command | None = self._begin_term(proposals) or Continue()
        while True:
            try:
                if command is not None:
                    await proposals.add(Call(command))
                # Entries of earlier terms, which the barrier has committed, may have raised it.
                proposals.level = max(proposals.level, self.state.level)
                self._set_leading(True)
                command = await self._next_background_task(proposals)
            except Unavailable:
                await asyncio.sleep(RETRY_SECONDS)

    def _begin_term(self, proposals: Proposals) -> BeginTerm | None:
        if proposals.level < levels.WATERMARKS or has_begun(self.state, self.term):
            return None
        return BeginTerm(self.term, self._rng.randrange(1, 2**53))

    async def _next_background_task(self, proposals: Proposals) -> Command | None:
        self._work.clear()
        if (supported := min(map(self.member_level, self.members))) > proposals.level:
            log.info("every controller supports level %d, so the cluster moves up to it", supported)
            proposals.level = supported
        if begin := self._begin_term(proposals):
            return begin
        if self.state.has_work or self.state.level < proposals.level:
            await proposals.relief()
            return Continue()
        # A new bound on the history is taken up at once.
        if self.state.header.retention.most == self.state.config.cluster.max_history:
            with suppress(TimeoutError):
                async with asyncio.timeout(HOUSEKEEPING_SECONDS):
                    await self._work.wait()
                return None
        return Purge(self.wall() - self.state.config.cluster.retention)
