"""A simulated controller: the product's replica, raft network, supervisor, scheduler, hub and API, wired together."""

import asyncio
import ssl
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from hasched.controller.hostpools.scaler import Scaler
from hasched.controller.parts import Parts
from hasched.controller.replication.members import Members
from hasched.controller.replication.replica import Replica
from hasched.controller.replication.witness import Witness
from hasched.controller.settings import Addresses, ControllerSettings
from hasched.controller.supervisor import Supervisor
from hasched.controller.workers.hub import CertifiedNode, Hub
from hasched.model.link import Up
from hasched.model.watermarks import Watermark
from hasched.node.channel import Channel
from hasched.node.settings import Address
from hasched.persistence.disk import BOOTSTRAP_INDEX, BOOTSTRAP_TERM
from hasched.scheduler.inline import InlineLauncher, MemoryStore
from hasched.state import State
from hasched_raft import Position, Removed, TlsNetwork
from hasched_soak.sim.disk import MemoryDisk
from hasched_soak.sim.http import API_PORT, Api
from hasched_soak.sim.network import Messages
from hasched_soak.sim.node import Node
from hasched_soak.sim.variety import Variety

if TYPE_CHECKING:
    from hasched_soak.sim.pools import Provider

RAFT_PORT, LINK_PORT = 7701, 7702
CLUSTER_ID = "simulated"

_UP: msgspec.msgpack.Decoder[Up] = msgspec.msgpack.Decoder(Up)
# Raft's network insists on a context that asks for certificates. The simulated one never uses it.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def addresses(name: str) -> Addresses:
    return Addresses(f"https://{name}:{API_PORT}", f"{name}:{RAFT_PORT}", f"{name}:{LINK_PORT}")


class SimController(Node):
    def __init__(self, variety: Variety, first: State, provider: "Provider", *node: Any) -> None:
        super().__init__(*node)
        self._provider = provider
        names = variety.site.controllers
        self.settings = self._settings_with(dict.fromkeys(names, 0)) if self.name in names else None
        """None while the host has no controller."""
        self.knows_it_is_removed = False
        self._raft: TlsNetwork | None = None
        self.disk = MemoryDisk(first, Position(BOOTSTRAP_INDEX, BOOTSTRAP_TERM))
        self.recording = MemoryStore(variety.recording_bytes) if variety.recording_bytes else None
        self.launcher = InlineLauncher(self.wall)
        self._variety = variety
        self._witness: Witness | None = None
        self._old_watermark: Watermark | None = None
        self._parts: Parts | None = None

    @property
    def replica(self) -> Replica | None:
        return self._parts.replica if self._parts else None

    def _settings_with(self, added: dict[str, int]) -> ControllerSettings:
        members = {name: addresses(name) for name in added}
        return ControllerSettings(name=self.name, cluster_id=CLUSTER_ID, members=members, added=added)

    def equip(self, added: dict[str, int]) -> None:
        """As a join does. `added` has every controller of the set."""
        self.settings, self.knows_it_is_removed = self._settings_with(added), False
        self._witness = self._old_watermark = None
        self.disk.wipe()

    def copy_folder(self) -> Callable[[], None]:
        """Returns what puts the copy back."""
        files, watermark = self.disk.copy(), self._stored_watermark()

        def put_back() -> None:
            self.disk.put_back(files)
            self._witness, self._old_watermark = None, watermark

        return put_back

    def _stored_watermark(self) -> Watermark | None:
        return self._witness.watermark if self._witness else self._old_watermark

    def start(self) -> None:
        self._parts = None
        super().start()

    async def _assemble(self) -> Sequence[Coroutine[None, None, object]]:
        variety, settings = self._variety, self.settings
        if settings is None:
            return [asyncio.Event().wait()]
        replica = Replica(
            settings.member_id,
            settings.member_ids,
            self.disk,
            lambda: self._raft_network(settings.member_id, members),
            timing=settings.timing,
            limits=variety.limits,
            snapshot_interval=variety.snapshot_interval,
            wall=self.wall,
            rng=self.new_rng(),
        )
        self.referee.watch(replica)
        witness = self._witness = Witness(replica, b"", self._stored_watermark(), lambda: None)
        hub = Hub(replica, lambda events: supervisor.feed(events), witness)
        self.launcher = InlineLauncher(self.wall, self.recording, delay=self._round_time)
        supervisor: Supervisor = Supervisor(replica, hub.soft_state, self.launcher, self.new_rng())
        members: Members = Members(settings, replica, lambda: None, self._redial, witness=witness)
        scaler = Scaler(replica, supervisor, hub, members, self._provider.run, self._provider.new_token)
        self._parts = Parts(Path(self.name), settings, replica, members, supervisor, hub, witness, scaler)
        await Api(self._parts).listen()
        accept = partial(
            Messages, lambda connection: asyncio.create_task(_serve_worker(hub, connection, self._provider.keys))
        )
        await self.network.create_server(accept, self.name, LINK_PORT)
        return [self._replicate(replica), supervisor.run(), hub.run(), members.run(), witness.run(), scaler.run()]

    async def _replicate(self, replica: Replica) -> None:
        """A removed controller's daemon would end. This one goes on refusing requests, which is the harder case."""
        try:
            await replica.run()
        except Removed:
            self.knows_it_is_removed = True
            await asyncio.Event().wait()

    def _redial(self, member: str, address: Address) -> None:
        if self._raft:
            self._raft.set_address(member, address)

    def _raft_network(self, member_id: str, members: Members) -> TlsNetwork:
        own, peers, identify = (self.name, RAFT_PORT), members.raft_addresses(), itemgetter("name")
        self._raft = TlsNetwork(
            member_id, CLUSTER_ID, own, peers, _TLS, _TLS, identify, info=members.encode_info, on_info=members.on_info
        )
        return self._raft

    def _round_time(self) -> float:
        return self._variety.round_seconds * self.rng.random()

    def _lose_power(self) -> None:
        """The scheduler goes with the daemon, and the disk has no cache."""

    def _set_full(self, full: bool) -> None:
        self.disk.fill(full)


async def _serve_worker(hub: Hub, connection: Any, keys: Mapping[str, str]) -> None:
    async with Channel(connection, _UP) as channel:
        await hub.serve(CertifiedNode("worker", connection.peer, keys.get(connection.peer, "")), channel)
