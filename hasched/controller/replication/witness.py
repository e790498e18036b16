"""Keeps a controller that has gone back in time from doing harm. `hasched.model.watermarks` says how that shows.

The witness hears the watermarks of the other controllers and of the workers, and sets raft's `Guard` by them:

- No member may lead whose log does not reach the highest. So an old copy and a member that lagged elect nobody, and
  when the intact member is back, it wins an ordinary election. Just after its start, a member waits a moment for the
  workers before it takes part in one.
- If nobody who knew was in reach, they do elect a leader, and the histories part. Controllers on different sides then
  exchange no raft message, so that neither overwrites the other, and a worker from the other side is kept out, with its
  jobs untouched. A side that has issued no job id since stops, as nothing is lost if `recover` goes back to the other.
  One that has issued ids, or has the later set of controllers, goes on, and reports the loss until an operator accepts
  it.
"""

import asyncio
import hmac
import logging
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from hasched.controller.replication.replica import Replica
from hasched.model import levels
from hasched.model.commands import Call, NoteLoss, SkipIds
from hasched.model.watermarks import Lineage, Watermark
from hasched.state import Changes, ids
from hasched.state.lineage import lineage_of
from hasched_raft import Position
from hasched_raft.membership import name_of

log = logging.getLogger(__name__)

WAIT_SECONDS = 3.0
"""For the workers, which dial every second while they have no leader."""
LONG_WAIT_SECONDS = 11.0
"""With a controller missing and no word from any worker. If they follow a recovered cluster, they dial less often."""
STUCK_SECONDS = 2.0
TICK_SECONDS = 0.5
MAX_LOST = 16
MAX_UNSEALED_ID = ids.CEILING * 3 // 4
"""A watermark from before a restore with a new CA cannot be checked. All it can do is move the ids up to here."""


class Standing(msgspec.Struct, frozen=True):
    """What controllers tell each other."""

    lineage: Lineage
    watermark: Watermark | None
    has_leader: bool


class Witness:
    """Remembers how far others know the log to have got, and compares that with this replica's own history.

    It changes no file of the log. All that it does to protect one is to hold back votes, messages and workers.
    """

    def __init__(self, replica: Replica, key: bytes, stored: Watermark | None, keep_files: Callable[[], None]) -> None:
        """Every controller has the same `key`. After `keep_files`, the next files that are set aside stay for good."""
        self.problem = ""
        """Why this controller can have no leader, while that is for a loss of log entries."""
        self._replica, self._key, self._keep_files = replica, key, keep_files
        self._own = stored if stored and self._is_genuine(stored) else None
        self._told: dict[str, Watermark | None] = {replica.name: self._own}
        self._peers: dict[str, Standing] = {}
        self._highest: tuple[str, Watermark] | None = None
        self._lost: dict[str, Watermark] = {}
        """Those that this history lacks."""
        self._issued = 0
        """The highest next id of any other history."""
        self._judged: object = None
        self._moved = asyncio.Event()
        self._started: float | None = None
        self._stuck: tuple[list[str], float] | None = None
        """The members that have been together with no leader, and since when."""
        self._waiting = True
        self._unheard: set[str] = set()
        """The workers that it waits for."""
        self._expected = 0
        self._leaving = False
        replica.guard.closed = True
        replica.listen(self)

    @property
    def watermark(self) -> Watermark | None:
        """Of what this controller has applied itself, now or before its restart."""
        header, position, own = self._replica.state.header, self._replica.position, self._own
        is_current = own and position and own.epoch == header.epoch and _age(own) >= (header.generation, position.index)
        if position and header.entries and not is_current:
            nonce = header.term_starts[-1].nonce if header.term_starts else 0
            place = (position.term, position.index, header.entries, nonce, header.next_id)
            mark = Watermark(
                header.epoch, header.generation, *place, controllers=lineage_of(self._replica.state).controllers
            )
            self._own = replace(mark, seal=self._seal(mark))
        return self._own

    async def next_watermark(self) -> Watermark:
        while True:
            await self._moved.wait()
            self._moved.clear()
            if mark := self.watermark:
                return mark

    def standing(self) -> Standing:
        return Standing(lineage_of(self._replica.state), self.watermark, self._replica.leader is not None)

    def hear(self, source: str, mark: Watermark | None) -> None:
        if source in self._told and self._told[source] == mark:
            return
        self._unheard.discard(source)
        issued = self._issued
        if mark and mark.epoch < self._replica.state.epoch and mark.next_id <= MAX_UNSEALED_ID:
            self._issued = max(issued, mark.next_id)
        self._told[source] = mark = mark if mark and self._is_genuine(mark) else None
        self._weigh(source, mark, lineage_of(self._replica.state))
        self._set_guard()
        if self._issued > issued:
            self._act()

    def hear_peer(self, member: str, standing: Standing | None) -> None:
        """`member` is raft's id. It is called before any raft message of that peer is read."""
        self._peers.pop(member, None)
        if standing:
            self._peers[member] = standing
            self.hear(name_of(member), standing.watermark)
        self._shun()
        own, replica = self.watermark, self._replica
        if standing and own and member in replica.guard.shunned and standing.lineage.generation > own.generation:
            self._leaving = True
            self._keep_files()
            replica.start_empty(f"the cluster has given up log entries that {replica.name} has; they stay in diverged/")

    def is_apart(self, name: str) -> bool:
        """Whether that controller's history has parted from this one's."""
        return name in self._apart()

    def objection(self, worker: str) -> str:
        """Why this leader must give the worker no orders, by the watermark that it has just shown."""
        mark, lineage = self._told.get(worker), lineage_of(self._replica.state)
        if mark and self._counts(mark, lineage) and (lineage.lacks(mark) or mark.index > self._replica.applied):
            return f"it has seen log entries that {self._replica.name} lacks, so its jobs are left as they are"
        return ""

    def applied(self, index: int, changes: Changes) -> None:
        self._moved.set()
        header = self._replica.state.header
        if self._judged != (header.generation, header.term_starts[-1:]):
            self._weigh_all()

    def reloaded(self) -> None:
        if self._leaving:
            self._leaving, self._own, self._told = False, None, {}
        if self._started is None:
            self._started = asyncio.get_running_loop().time()
            state = self._replica.state
            # A restore counts every worker as lost, and those under the same CA may know of another restore.
            restored = state.epoch > 1 and not state.header.term_starts
            likely = (each for each in state.workers.values() if each.state == "up" or (restored and each.journal))
            able = {each.name for each in likely if each.facts.level >= levels.WATERMARKS}
            self._unheard, self._expected = able - self._told.keys(), len(able)
        self._moved.set()
        self._weigh_all()

    def leadership(self, leading: bool) -> None:
        self._act()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS):
                    await self._replica.changed()
            self._set_guard()
            self._act()
            if (problem := self._explain()) and problem != self.problem:
                log.log(logging.ERROR if self._lost or self._apart() else logging.WARNING, "%s", problem)
            self.problem = self._replica.guard.reason = problem

    def sign(self, text: str) -> str:
        return hmac.digest(self._key, text.encode(), "sha256")[:16].hex()

    def _seal(self, mark: Watermark) -> str:
        text = f"{mark.epoch} {mark.generation} {mark.term} {mark.index} {mark.entries} {mark.nonce} {mark.next_id}"
        return self.sign(f"{text} {mark.controllers}")

    def _is_genuine(self, mark: Watermark) -> bool:
        return hmac.compare_digest(mark.seal.encode(errors="replace"), self._seal(mark).encode())

    def _counts(self, mark: Watermark, lineage: Lineage) -> bool:
        own = self._own.generation if self._own and self._own.epoch == lineage.epoch else 0
        return mark.epoch == lineage.epoch and mark.generation >= max(lineage.generation, own)

    def _weigh_all(self) -> None:
        lineage = lineage_of(self._replica.state)
        self._judged = lineage.generation, lineage.starts[-1:]
        earlier, self._highest, self._lost = [*self._lost.items(), *filter(None, [self._highest])], None, {}
        for source, mark in (*earlier, *self._told.items()):
            self._weigh(source, mark, lineage)
        self._shun()
        self._set_guard()

    def _weigh(self, source: str, mark: Watermark | None, lineage: Lineage) -> None:
        if mark is None or mark.epoch > lineage.epoch:
            return
        if not self._counts(mark, lineage):
            self._issued = max(self._issued, mark.next_id)
        elif lineage.lacks(mark):
            self._issued = max(self._issued, mark.next_id)
            if len(self._lost) < MAX_LOST:
                self._lost[source] = mark
        elif self._highest is None or _place(mark) > _place(self._highest[1]):
            self._highest = source, mark

    def _shun(self) -> None:
        lineage, own = lineage_of(self._replica.state), self.watermark
        self._replica.guard.shunned = frozenset(
            member
            for member, peer in self._peers.items()
            if (own and peer.lineage.lacks(own)) or (peer.watermark and lineage.lacks(peer.watermark))
        )

    def _set_guard(self) -> None:
        guard = self._replica.guard
        self._waiting = self._waiting and self._must_wait()
        floor = Position(self._highest[1].index, self._highest[1].term) if self._highest else Position(0, 0)
        closed = self._waiting or self._must_stop()
        if (floor, closed) != (guard.floor, guard.closed):
            guard.floor, guard.closed = floor, closed
            if self._replica.node:
                self._replica.node.heed_guard()

    def _must_wait(self) -> bool:
        replica = self._replica
        if self._started is None or replica.leader is not None:
            return self._started is None
        patience = WAIT_SECONDS if len(self._unheard) < self._expected or not self._away() else LONG_WAIT_SECONDS
        return bool(self._unheard) and asyncio.get_running_loop().time() < self._started + patience

    def _must_stop(self) -> bool:
        lineage = lineage_of(self._replica.state)
        return any(
            mark.generation > lineage.generation
            or (lineage.first_id_apart(mark) == lineage.next_id and not lineage.has_later_set(mark))
            for mark in self._lost.values()
        )

    def _apart(self) -> dict[str, Standing]:
        """By name. One that has been replaced since it was last heard is no longer of interest."""
        replica = self._replica
        shunned = sorted(replica.guard.shunned.intersection(replica.membership.members))
        return {name_of(member): self._peers[member] for member in shunned}

    def _together(self) -> list[str]:
        """The members that could elect a leader with this one, if they are a majority."""
        replica, apart = self._replica, self._apart()
        present = [peer.name for peer in replica.peers() if peer.connected and not peer.rejoining]
        present += [replica.name] if replica.role in ("follower", "candidate") else []
        voters = [name for name in present if name in replica.voters and name not in apart]
        return voters if len(voters) > len(replica.voters) // 2 else []

    def _away(self) -> list[str]:
        return [peer.name for peer in self._replica.peers() if not peer.connected]

    def _act(self) -> None:
        """On a new leader this comes before any request, so no id that a witness knows of is issued again."""
        replica, lineage = self._replica, lineage_of(self._replica.state)
        if not replica.leading or replica.guard.closed or replica.state.level < levels.WATERMARKS:
            return
        if self._lost and replica.state.header.loss is None:
            source, mark = max(self._lost.items(), key=lambda item: item[1].next_id)
            log.error("%s has seen log entries that this cluster has lost; see `hasched status`", source)
            replica.propose(Call(NoteLoss(source, lineage.generation, lineage.first_id_apart(mark), mark.next_id)))
        if self._issued > lineage.next_id:
            replica.propose(Call(SkipIds(self._issued)))

    def _explain(self) -> str:
        replica, stuck = self._replica, self._is_stuck()
        if replica.leader is not None:
            return ""
        behind = self._highest if stuck else None
        source, mark = (next(iter(self._lost.items())) if self._must_stop() else behind) or ("", None)
        if mark and mark.generation > lineage_of(replica.state).generation and not self._apart():
            return f"{source} follows a cluster that was recovered without {replica.name}, so stop it for good"
        away = self._away()
        apart = {} if self._together() else {name: peer for name, peer in self._apart().items() if name not in away}
        if any(peer.has_leader for peer in apart.values()):
            return (
                f"{replica.name} has log entries that {', '.join(apart)} lost and went on without, so it stays out, "
                "with its files untouched; `hasched status` says what to do"
            )
        if mark is None and not apart:
            return ""
        found = f"{source} has seen log entry {mark.index}, which {replica.name} lacks" if mark else "the logs differ"
        return (
            f"a controller has gone back in time, as after a start from an old copy of its folder: {found}. "
            f"No job is accepted, started or ended until this is put right. {self._remedy()}"
        )

    def _is_stuck(self) -> bool:
        """Whether a majority has been together for a while, and none of them is allowed to lead."""
        replica, now, present = self._replica, asyncio.get_running_loop().time(), self._together()
        behind = self._highest is not None and self._highest[1].index > replica.applied
        if replica.leader is not None or self._waiting or not (present and behind):
            self._stuck = None
        elif self._stuck is None or self._stuck[0] != present:
            self._stuck = present, now
        return self._stuck is not None and now - self._stuck[1] >= STUCK_SECONDS

    def _remedy(self) -> str:
        replica, away = self._replica, self._away()
        marks = {name_of(member): peer.watermark for member, peer in self._peers.items()}
        marks[replica.name] = self.watermark
        ranks = {name: (mark.next_id, -mark.term, mark.index) for name, mark in marks.items() if mark}
        ranks = {name: rank for name, rank in sorted(ranks.items()) if name in replica.members and name not in away}
        recover = "stop every controller, and run `hasched recover --dir FOLDER` on "
        recover += max(ranks, key=ranks.__getitem__, default=replica.name)
        if away and not self._must_stop() and not self._apart():
            return f"Start {', '.join(away)}. If that cannot be done, {recover}"
        return f"To go on, {recover}"


def _age(mark: Watermark) -> tuple[int, int]:
    return mark.generation, mark.index


def _place(mark: Watermark) -> tuple[int, int]:
    return mark.term, mark.index
