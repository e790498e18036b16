"""What controllers know of each other besides the log: addresses, versions, clocks, progress and checksums.

Each member sends an `Info` along its raft connections about once a second. The leader copies the lasting part into
the replicated state, so that an address or a level is still known while its member is down.

A member is first recorded only once it has acknowledged an entry. So one that others have on record, and whose own log
has seen no election, was started from a kept copy of its bootstrap folder, and must not vote on that.

The leader also makes a voter of each new controller that has caught up, and hands over if it cannot be reached itself.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hasched.controller.replication.addresses import AddressBook
from hasched.controller.replication.agreement import Mark, outvoted
from hasched.controller.replication.membership import controller_set, id_of, with_member
from hasched.controller.replication.reach import Findings, Port, Probe, Prober, closed_ports, place_of
from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.replication.witness import Standing, Witness
from hasched.controller.settings import Addresses, ControllerSettings
from hasched.model import levels
from hasched.model.cluster import Member
from hasched.model.commands import Audit, Call, Refusal, SeeMember
from hasched.node.settings import Address, split_address
from hasched.persistence.disk import BOOTSTRAP_INDEX, BOOTSTRAP_TERM
from hasched.state import Changes
from hasched.version import __version__
from hasched_raft.membership import added_in

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
HAND_OVER_SECONDS = 10.0
"""Between tries, as writes wait while one lasts."""
MISMATCH_SECONDS = 86_400.0
"""How long a mismatch is reported after the resync that ended it. That takes seconds, and somebody must hear of it."""


class Info(msgspec.Struct, frozen=True):
    member: Member
    role: str
    term: int
    applied: int
    wall: float
    plugins: dict[str, list[str]] | None = None
    """None until its scheduler process has said."""
    certificate_expires: float | None = None
    recorded: tuple[str, ...] = ()
    """The members in its replicated state."""
    damaged: bool = False
    mark: Mark | None = None
    agrees: tuple[str, ...] = ()
    """The members whose state it has found equal to its own."""
    outvoted_at: int | None = None
    """The index at which it lately found itself the odd one out."""
    reaches: Findings = {}
    standing: Standing | None = None
    last_backup: float | None = None
    backup_problem: str = ""


@dataclass(frozen=True, slots=True)
class MemberView:
    name: str
    addresses: Addresses
    reachable: bool
    info: Info | None
    """The last that was heard."""
    clock_skew: float | None
    """How far its wall clock is ahead of this member's."""
    match_index: int | None
    """Only a leader knows."""
    problem: str | None
    voter: bool = True
    added: int = 0


class Members:
    """Looks at what the peers last said once a second, and acts on it: records, redials, or has the replica rebuilt."""

    def __init__(
        self,
        settings: ControllerSettings,
        replica: Replica,
        plugins: Callable[[], dict[str, list[str]] | None],
        redial: Callable[[str, Address], None],
        folder: Path | None = None,
        probe: Probe | None = None,
        witness: Witness | None = None,
    ) -> None:
        """`redial` is given raft's id of a member. Without a `probe`, this controller tries nobody's ports."""
        self._settings = settings
        self._replica = replica
        self._plugins = plugins
        self._redial = redial
        self._book = AddressBook(settings, folder)
        self._prober = Prober(probe) if probe else None
        self._hand_over_at = 0.0
        self._differing: tuple[str, ...] = ()
        self._outvoted: tuple[int, float] | None = None
        """The index, and the loop's time."""
        self._witness = witness
        self._backup: tuple[float | None, str] = (None, "")
        self.certificate_expires: float | None = None
        replica.listen(self)

    def applied(self, index: int, changes: Changes) -> None:
        self.reloaded()

    def reloaded(self) -> None:
        controllers = self._replica.state.header.controllers
        if controllers is not None and controllers is not self._book.controllers:
            self._book.follow(controllers)
            self._dial_all()

    def leadership(self, leading: bool) -> None:
        pass

    def raft_addresses(self) -> dict[str, Address]:
        """By raft's id."""
        return {id_of(each): split_address(self._book[each.name].raft) for each in self._book.controllers.members}

    def _dial_all(self) -> None:
        for member, address in self.raft_addresses().items():
            self._redial(member, address)

    def addresses(self, name: str) -> Addresses:
        """Raises `Unavailable` for a controller that was added by an entry that has not been applied here yet."""
        if self._book.controllers.get(name) is None:
            raise Unavailable(f"{self._replica.name} is catching up, and does not know yet where {name} is")
        return self._book[name]

    @property
    def leader_url(self) -> str | None:
        return self._book.urls.get(self._replica.leader or "")

    @property
    def voter_urls(self) -> str:
        return self._book.voter_urls

    def own_info(self) -> Info:
        own, replica = self._settings.advertised, self._replica
        member = Member(replica.name, own.url, own.raft, own.link, __version__, levels.LEVEL)
        return Info(
            member,
            replica.role,
            replica.term,
            replica.applied,
            replica.wall(),
            self._plugins(),
            self.certificate_expires,
            tuple(sorted(replica.state.members)),
            replica.damage is not None,
            replica.agreement.mark,
            replica.agreement.peers_that(agree=True),
            self._outvoted[0] if self._outvoted else None,
            self._prober.findings if self._prober else {},
            self._witness.standing() if self._witness else None,
            *self._backup,
        )

    def note_backup(self, taken: float | None, problem: str) -> None:
        self._backup = taken, problem

    def encode_info(self) -> bytes:
        return msgspec.json.encode(self.own_info())

    def on_info(self, peer: str, data: bytes) -> None:
        replica, info = self._replica, _decode(data)
        if self._witness:
            self._witness.hear_peer(peer, info.standing if info else None)
        if replica.term == BOOTSTRAP_TERM and info and replica.name in info.recorded:
            replica.start_empty(f"{peer} knows that {replica.name} has run before, so this folder is an unused copy")

    def views(self) -> list[MemberView]:
        """Every member, this one too, in the order of the set."""
        replica, now = self._replica, asyncio.get_running_loop().time()
        views = {
            each.name: MemberView(
                each.name, self._book[each.name], False, None, None, None, None, each.voter, each.added
            )
            for each in self._book.controllers.members
        }
        own = (self._settings.advertised, True, self.own_info(), 0.0, replica.applied, replica.problem)
        views[replica.name] = MemberView(
            replica.name, *own, voter=replica.name in replica.voters, added=added_in(replica.member_id)
        )
        for peer in replica.peers():
            if (known := views.get(peer.name)) is None or peer.name == replica.name:
                continue
            info = _decode(peer.info)
            skew = None
            if info and peer.info_at is not None:
                skew = info.wall + (now - peer.info_at) - replica.wall()
            heard = (peer.connected, info, skew, peer.match_index, peer.problem)
            views[peer.name] = MemberView(peer.name, known.addresses, *heard, voter=known.voter, added=known.added)
        return list(views.values())

    def cut_off(self, views: list[MemberView]) -> dict[str, str]:
        """The controllers that the majority cannot dial, each with a sentence that says where."""
        return {
            view.name: f"the other controllers cannot reach {view.name} at "
            + " or ".join(place_of(view.addresses, port) for port in ports)
            + "; check its firewall, its `bind` settings, and what its host name resolves to"
            for view in views
            if view.reachable and (ports := _closed(view.name, views))
        }

    def why_unreachable(self) -> str:
        """Why a request that is sent to this controller's address would not be served, if it would not."""
        replica = self._replica
        if problem := self.cut_off(self.views()).get(replica.name):
            return problem
        if self._prober and self._prober.findings.get(replica.leader or "", {}).get("link") is False:
            return f"{replica.name} cannot reach the link port of the leader, {replica.leader}"
        return ""

    def mismatches(self) -> list[str]:
        """What is known here of replicas whose state differs, or lately did."""
        views, name = self.views(), self._replica.name
        outvoted = {view.name: view.info.outvoted_at for view in views if view.info and view.info.outvoted_at}
        found = [
            f"the state of {odd} differed from the other controllers' at log entry {index}, so it resyncs from them; "
            "keep its damaged/ folder and report this as a bug"
            for odd, index in outvoted.items()
        ]
        unsettled = [] if self._replica.damage else [peer for peer in self._differing if peer not in outvoted]
        return found + [
            f"the states of {name} and {peer} differ; a majority will show which is wrong" for peer in unsettled
        ]

    def _compare(self, views: list[MemberView]) -> None:
        replica, now = self._replica, asyncio.get_running_loop().time()
        infos = {view.name: view.info if view.reachable else None for view in views if view.name != replica.name}
        replica.agreement.keep_only(infos)
        for peer, info in infos.items():
            # Where the histories have parted, the odd one out may be the only one that is intact.
            apart = self._witness and self._witness.is_apart(peer)
            replica.agreement.hear(peer, info.mark if info and not apart else None)
        differing = replica.agreement.peers_that(agree=False)
        for peer in set(differing).difference(self._differing):
            log.error("the state of %s differs from this controller's, near log entry %d", peer, replica.applied)
        self._differing = differing
        allies = {peer: info.agrees for peer in differing if (info := infos[peer]) and peer in replica.voters}
        if replica.damage is None and outvoted(allies, len(replica.voters)):
            self._outvoted = replica.applied, now
            replica.rebuild(f"the state of {replica.name} differs from that of {' and '.join(differing)}")
        elif self._outvoted and now > self._outvoted[1] + MISMATCH_SECONDS:
            self._outvoted = None

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(WATCH_SECONDS)
                await self._watch(self.views())
        finally:
            if self._prober:
                self._prober.close()

    async def _watch(self, views: list[MemberView]) -> None:
        replica = self._replica
        self._compare(views)
        for view in views:
            if view.reachable and view.info:
                self._record(view, view.info.member)
        self._dial_all()
        if self._prober:
            peers = {view.name: view.addresses for view in views if view.reachable and view.name != replica.name}
            self._prober.tick(peers, replica.leader)
        if replica.leading:
            with suppress(Unavailable):
                await self._hand_over_if_cut_off(views)
                await self._promote(views)
        if self._book.unsaved:
            # On a full disk it is tried again.
            with suppress(OSError):
                await asyncio.to_thread(self._book.save)

    def _record(self, view: MemberView, heard: Member) -> None:
        replica = self._replica
        recorded, storable = replica.state.members.get(view.name), levels.lowered(heard, replica.state.level)
        has_stored = recorded or (view.match_index or 0) > BOOTSTRAP_INDEX
        if storable != recorded and has_stored and replica.leading:
            replica.propose(Call(SeeMember(storable)))
        if view.name != replica.name:
            self._book.learn(view.name, Addresses(heard.url, heard.raft, heard.link))

    async def _promote(self, views: list[MemberView]) -> None:
        """Raft judges whether it has caught up. One that cannot apply the log would hold it, and yet be of no use."""
        replica = self._replica
        for view in views:
            info = view.info if view.reachable and not view.voter else None
            if info is None or info.role != "follower" or info.member.level < replica.state.level:
                continue
            current = controller_set(replica.state, self._settings)
            if (learner := current.get(view.name)) and not learner.voter:
                new = with_member(current, replace(learner, voter=True, token=""))
                result = await replica.change_controllers(new, Call(Audit("promote_controller", view.name)))
                if not isinstance(result, Refusal):
                    log.info("%s has caught up, and votes from now on", view.name)

    async def _hand_over_if_cut_off(self, views: list[MemberView]) -> None:
        replica, now = self._replica, asyncio.get_running_loop().time()
        if self._prober is None or now < self._hand_over_at or not (closed := _closed(replica.name, views)):
            return
        found = self._prober.findings
        heirs = [
            view
            for view in views
            if view.voter and view.info and view.info.role == "follower" and not _closed(view.name, views)
            if all(found.get(view.name, {}).get(port) for port in closed)
        ]
        if heirs:
            self._hand_over_at = now + HAND_OVER_SECONDS
            heir = max(heirs, key=lambda view: view.match_index or 0).name
            log.error("%s. It hands over to %s", self.cut_off(views)[replica.name], heir)
            await replica.transfer(heir)


def _closed(name: str, views: list[MemberView]) -> list[Port]:
    findings = {view.name: view.info.reaches for view in views if view.reachable and view.info}
    return closed_ports(name, findings, [view.name for view in views if view.voter])


def _decode(data: bytes) -> Info | None:
    try:
        return msgspec.json.decode(data, type=Info)
    except msgspec.DecodeError:
        return None
