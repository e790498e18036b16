"""What controllers know of each other besides the log: addresses, versions, clocks, progress and checksums.

Each member sends an `Info` along its raft connections about once a second. The leader copies the lasting part into
the replicated state, so that an address or a level is still known while its member is down.

A member is first recorded only once it has acknowledged an entry. So one that others have on record, and whose own log
has seen no election, was started from a kept copy of its bootstrap folder, and must not vote on that.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hasched.controller.replication.addresses import load_addresses, save_addresses
from hasched.controller.replication.agreement import Mark, outvoted
from hasched.controller.replication.replica import Replica
from hasched.controller.settings import Addresses, ControllerSettings
from hasched.model import levels
from hasched.model.cluster import Member
from hasched.model.commands import Call, SeeMember
from hasched.node.settings import Address, split_address
from hasched.persistence.disk import BOOTSTRAP_INDEX, BOOTSTRAP_TERM
from hasched.version import __version__

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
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


class Members:
    """Looks at what the peers last said once a second, and acts on it: records, redials, or has the replica rebuilt."""

    def __init__(
        self,
        settings: ControllerSettings,
        replica: Replica,
        plugins: Callable[[], dict[str, list[str]] | None],
        redial: Callable[[str, Address], None],
        folder: Path | None = None,
    ) -> None:
        """Without a `folder`, the addresses that are learned last only as long as the process."""
        self._settings = settings
        self._replica = replica
        self._plugins = plugins
        self._redial = redial
        self._folder = folder
        self._addresses = load_addresses(folder, settings) if folder else dict(settings.members)
        self._saved = dict(self._addresses)
        self._differing: tuple[str, ...] = ()
        self._outvoted: tuple[int, float] | None = None
        """The index, and the loop's time."""
        self.certificate_expires: float | None = None

    def addresses(self, name: str) -> Addresses:
        return self._addresses[name]

    @property
    def leader_url(self) -> str | None:
        leader = self._replica.leader
        return self._addresses[leader].url if leader else None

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
        )

    def encode_info(self) -> bytes:
        return msgspec.json.encode(self.own_info())

    def on_info(self, peer: str, data: bytes) -> None:
        replica = self._replica
        if replica.term == BOOTSTRAP_TERM and (info := _decode(data)) and replica.name in info.recorded:
            replica.start_empty(f"{peer} knows that {replica.name} has run before, so this folder is an unused copy")

    def views(self) -> list[MemberView]:
        """Every member, this one too, in the order of the settings."""
        replica, now = self._replica, asyncio.get_running_loop().time()
        views = {
            name: MemberView(name, where, False, None, None, None, None) for name, where in self._addresses.items()
        }
        views[replica.name] = MemberView(
            replica.name, self._settings.advertised, True, self.own_info(), 0.0, replica.applied, replica.problem
        )
        for peer in replica.peers():
            info = _decode(peer.info)
            skew = None
            if info and peer.info_at is not None:
                skew = info.wall + (now - peer.info_at) - replica.wall()
            where = self._addresses[peer.name]
            views[peer.name] = MemberView(peer.name, where, peer.connected, info, skew, peer.match_index, peer.problem)
        return list(views.values())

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
        for peer, info in infos.items():
            replica.agreement.hear(peer, info.mark if info else None)
        differing = replica.agreement.peers_that(agree=False)
        for peer in set(differing).difference(self._differing):
            log.error("the state of %s differs from this controller's, near log entry %d", peer, replica.applied)
        self._differing = differing
        allies = {peer: info.agrees for peer in differing if (info := infos[peer])}
        if replica.damage is None and outvoted(allies, len(replica.members)):
            self._outvoted = replica.applied, now
            replica.rebuild(f"the state of {replica.name} differs from that of {' and '.join(differing)}")
        elif self._outvoted and now > self._outvoted[1] + MISMATCH_SECONDS:
            self._outvoted = None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            views = self.views()
            self._compare(views)
            for view in views:
                recorded = self._replica.state.members.get(view.name)
                heard = view.info.member if view.reachable and view.info else None
                has_stored = recorded or (view.match_index or 0) > BOOTSTRAP_INDEX
                storable = heard and levels.lowered(heard, self._replica.state.level)
                if storable and storable != recorded and has_stored and self._replica.leading:
                    self._replica.propose(Call(SeeMember(storable)))
                if heard and view.name != self._replica.name and not self._settings.pin_addresses:
                    self._learn(heard)
            if self._folder and self._addresses != self._saved:
                # On a full disk it is tried again.
                with suppress(OSError):
                    await asyncio.to_thread(save_addresses, self._folder, self._settings, self._addresses)
                    self._saved = dict(self._addresses)

    def _learn(self, member: Member) -> None:
        addresses = Addresses(member.url, member.raft, member.link)
        if addresses != self._addresses[member.name]:
            log.info("%s is now at %s", member.name, member.url)
            self._addresses[member.name] = addresses
            self._redial(member.name, split_address(member.raft))


def _decode(data: bytes) -> Info | None:
    try:
        return msgspec.json.decode(data, type=Info)
    except msgspec.DecodeError:
        return None
