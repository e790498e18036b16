"""The network between members: TCP with mutual TLS.

Every member dials every other, and a connection made by either side serves both ways. So a member that comes back
at an address that the others do not know is reached through its own calls. Messages go over the oldest connection
to a peer. Once a second each connection carries the application's `info`, and one that stays silent is closed.

Any other holder of a member's certificate for this cluster may call too. It may have been added by an entry that has
not arrived here yet, or it has been removed and must be told. It is not dialled, and is forgotten when it hangs up.
"""

import asyncio
import logging
import secrets
import socket
import ssl
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from hasched_raft.connection import HELLO, INFO, MESSAGE, WIRE_VERSION, Connection, Hello
from hasched_raft.membership import Membership, added_in, name_of
from hasched_raft.protocols import Link, Listener
from hasched_raft.waiting import wait_for_event

log = logging.getLogger(__name__)

Address = tuple[str, int]

TICK_SECONDS = 1.0
# Counted in ticks, not seconds, so that this process's own pauses are not held against a peer.
MAX_SILENT_TICKS = 4
CONNECT_SECONDS = 3.0
FIRST_PAUSE_SECONDS = 0.05
MAX_PAUSE_SECONDS = 1.0
MAX_INFO_BYTES = 64 * 1024
MAX_UNIDENTIFIED = 64
MAX_PEERS = 64


@dataclass(slots=True)
class _Peer:
    address: Address | None = None
    dialler: asyncio.Task[None] | None = None
    connections: list[Connection] = field(default_factory=list)
    moved: asyncio.Event = field(default_factory=asyncio.Event)
    info: bytes = b""
    info_at: float | None = None
    problem: str | None = None


class TlsNetwork:
    """Both contexts must require a certificate from the cluster's authority.

    `identify` gets a verified certificate, as `SSLSocket.getpeercert` gives it, and returns the name of the member
    that it belongs to, or None. That is the check of identity, so `client_ssl` need not check host names.
    `on_info` is given each `info` of a peer; on every connection, the first comes before any message.
    """

    def __init__(
        self,
        name: str,
        cluster_id: str,
        bind: Address,
        peers: Mapping[str, Address],
        server_ssl: ssl.SSLContext,
        client_ssl: ssl.SSLContext,
        identify: Callable[[dict[str, Any]], str | None],
        *,
        info: Callable[[], bytes] = bytes,
        on_info: Callable[[str, bytes], None] = lambda peer, info: None,
    ) -> None:
        if server_ssl.verify_mode != ssl.CERT_REQUIRED or client_ssl.verify_mode != ssl.CERT_REQUIRED:
            raise ValueError("both TLS contexts must have verify_mode = ssl.CERT_REQUIRED")
        self._hello = Hello([WIRE_VERSION], cluster_id, name, secrets.token_hex(8), sorted({name, *peers}))
        self._bind = bind
        self._peers = {peer: _Peer(address) for peer, address in sorted(peers.items()) if peer != name}
        self._members = set(self._peers)
        self._server_ssl = server_ssl
        self._client_ssl = client_ssl
        self._identify = identify
        self._info = info
        self._on_info = on_info
        self._listener: Listener | None = None
        self._server: asyncio.Server | None = None
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._open: list[Connection] = []
        self._last_refusal: str | None = None

    async def start(self, listener: Listener) -> None:
        """Raises OSError if the address cannot be bound."""
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(
            lambda: Connection(self, dialled=None),
            *self._bind,
            ssl=self._server_ssl,
            ssl_handshake_timeout=CONNECT_SECONDS,
            reuse_address=True,
        )
        self._listener = listener
        self._dial_members()
        self._spawn(self._keep_ticking())

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def _dial_members(self) -> None:
        for name, peer in list(self._peers.items()):
            if name not in self._members:
                self._drop(name)
            elif peer.dialler is None and peer.address is not None and self._listener is not None:
                peer.dialler = self._spawn(self._keep_dialling(name))

    def _drop(self, name: str) -> None:
        peer = self._peers[name]
        if peer.dialler is not None:
            peer.dialler.cancel()
            peer.dialler = None
        if not peer.connections:
            del self._peers[name]

    async def stop(self) -> None:
        self._listener = None
        if self._server is not None:
            self._server.close()
        connections, tasks = list(self._open), list(self._tasks)
        for connection in connections:
            connection.close("this member has stopped")
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for connection in connections:
            await wait_for_event(connection.ended, CONNECT_SECONDS)

    def send(self, peer: str, message: bytes) -> None:
        state = self._peers.get(peer)
        if state and state.connections:
            state.connections[0].send(MESSAGE, message)

    def link(self, peer: str) -> Link:
        state = self._peers.get(peer) or _Peer()
        connected = bool(state.connections)
        return Link(connected, state.info, state.info_at, None if connected else state.problem)

    def set_members(self, committed: Membership, latest: Membership) -> None:
        own = self._hello.name
        is_first = committed.version == 0 and not added_in(own)
        self._hello = msgspec.structs.replace(self._hello, members=list(committed.members) if is_first else [])
        self._members = set(latest.members) - {own}
        for name in sorted(self._members):
            self._peers.setdefault(name, _Peer())
        self._dial_members()

    def set_address(self, peer: str, address: Address) -> None:
        """Dial this address from now on, if it is a member's. Connections that work are kept."""
        if peer in self._members and (state := self._peers[peer]).address != address:
            state.address = address
            state.moved.set()
            self._dial_members()

    async def _keep_dialling(self, name: str) -> None:
        peer, pause = self._peers[name], FIRST_PAUSE_SECONDS
        while peer.address is not None:
            host, port = peer.address
            try:
                connection = await self._dial(name, host, port)
            except (OSError, ValueError) as error:
                self._note(name, f"cannot connect to {host} port {port}: {str(error) or 'no answer'}")
            else:
                await connection.ended.wait()
                if connection.hello is not None:
                    pause = FIRST_PAUSE_SECONDS
            await wait_for_event(peer.moved, pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)

    async def _dial(self, name: str, host: str, port: int) -> Connection:
        loop = asyncio.get_running_loop()
        failure = OSError("the name has no address")
        # No timeout on the lookup: its thread cannot be stopped, and abandoned ones would fill the pool.
        for *_, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            numeric_host = socket.getnameinfo(address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    _, connection = await loop.create_connection(
                        lambda: Connection(self, dialled=name),
                        numeric_host,
                        port,
                        ssl=self._client_ssl,
                        server_hostname=host,
                    )
                return connection
            except OSError as error:
                failure = error
        raise failure

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            info = self._own_info()
            for connection in self._open:
                connection.silent_ticks += 1
                if connection.silent_ticks > MAX_SILENT_TICKS:
                    connection.close(f"it was silent for {MAX_SILENT_TICKS * TICK_SECONDS:g} s")
                elif connection.hello is not None:
                    connection.send(INFO, info)

    def _own_info(self) -> bytes:
        """Never raises: the frame is also what keeps a connection alive."""
        try:
            info = self._info()
            if len(info) > MAX_INFO_BYTES:
                raise ValueError(f"{len(info)} bytes are over the limit of {MAX_INFO_BYTES}")
        except Exception:
            log.exception("the info for other members could not be made")
            return b""
        return info

    def opened(self, connection: Connection) -> None:
        self._open.append(connection)
        unidentified = [other for other in self._open if other.hello is None and other.problem is None]
        if len(unidentified) > MAX_UNIDENTIFIED:
            unidentified[0].close("too many connections have sent no handshake")
        if self._listener is None:
            connection.close("this member has stopped")
        connection.send(HELLO, msgspec.json.encode(self._hello))

    def identified(self, connection: Connection, hello: Hello) -> None:
        refusal = self._refusal(connection, hello)
        if refusal is not None or self._listener is None:
            connection.close(refusal or "this member has stopped")
            if connection.dialled is None and refusal != self._last_refusal:
                self._last_refusal = refusal
                log.warning("refused a caller: %s", refusal)
            return
        connection.hello = hello
        peer = self._peers.setdefault(hello.name, _Peer())
        before = peer.connections[:1]
        for old in list(peer.connections):
            # The other end of these is gone, though no packet may ever say so.
            if old.dialled == connection.dialled or (old.hello and old.hello.session != hello.session):
                peer.connections.remove(old)
                old.close("a newer connection replaced it")
        peer.connections.append(connection)
        peer.problem = None
        connection.send(INFO, self._own_info())
        if peer.connections[:1] != before:
            log.info("connected to %s", hello.name)
            self._listener.connected(hello.name)

    def _refusal(self, connection: Connection, hello: Hello) -> str | None:
        certificate = connection.certificate
        owner = self._identify(certificate) if certificate else None
        expected = connection.dialled or hello.name
        if owner != name_of(expected) or owner != name_of(hello.name):
            return f"its certificate is for {owner or 'no member'}, not for {name_of(expected)!r}"
        if hello.cluster != self._hello.cluster:
            return f"{owner} belongs to cluster {hello.cluster!r}, not to {self._hello.cluster!r}"
        if hello.name != expected:
            return f"what answers there is another {owner} than the member of that name"
        if hello.name == self._hello.name:
            return f"{owner} is not one of the other members"
        if hello.name not in self._peers and len(self._peers) >= MAX_PEERS:
            return "too many callers are not members"
        if hello.members and self._hello.members and hello.members != self._hello.members:
            return f"{owner} lists the members {hello.members}, not {self._hello.members}"
        if WIRE_VERSION not in hello.versions:
            return f"{owner} speaks wire versions {hello.versions}, and this release speaks {WIRE_VERSION}"
        return None

    def frame(self, connection: Connection, kind: int, body: bytes) -> None:
        assert connection.hello is not None
        if kind == MESSAGE and self._listener is not None:
            self._listener.received(connection.hello.name, body)
        elif kind == INFO:
            peer = self._peers[connection.hello.name]
            peer.info, peer.info_at = body, asyncio.get_running_loop().time()
            self._on_info(connection.hello.name, body)

    def closed(self, connection: Connection) -> None:
        if connection in self._open:
            self._open.remove(connection)
        name = connection.hello.name if connection.hello else connection.dialled
        if name is None or name not in self._peers:
            return
        connections = self._peers[name].connections
        was_in_use = connection in connections[:1]
        if connection in connections:
            connections.remove(connection)
        self._note(name, connection.problem)
        if was_in_use and self._listener is not None:
            if connections:
                self._listener.connected(name)
            else:
                self._listener.disconnected(name)
        if name not in self._members:
            self._drop(name)

    def _note(self, name: str, problem: str | None) -> None:
        peer = self._peers[name]
        if problem != peer.problem and not peer.connections and self._listener is not None and name in self._members:
            log.warning("no connection to %s: %s", name, problem)
            peer.problem = problem
