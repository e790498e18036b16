"""Whether a controller can be reached on its API and link ports.

Raft cannot tell, since a member that only dials out looks healthy to it. Yet a leader is of use only if clients,
followers and workers can dial it. So each controller tries the two ports of every peer that raft is connected to, and
tells the others what it found. A port is *closed* if those who reach it, with its owner, are fewer than a majority.

A site may keep its controllers from each other's API altogether. That port therefore counts as closed only while some
other controller's is found open.
"""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from socket import SOCK_STREAM
from typing import Literal, get_args

import msgspec

from hasched.controller.settings import Addresses, url_address
from hasched.node.settings import Address, split_address

log = logging.getLogger(__name__)

Port = Literal["api", "link"]
Probe = Callable[[str, Addresses, Port], Awaitable[None]]
"""Returns once the controller of that name has answered there. Raises OSError."""
Findings = dict[str, dict[Port, bool]]
"""What one controller has found: for each peer, whether each port is open. What is not known yet is left out."""

PORTS: tuple[Port, ...] = get_args(Port)
LEADER_SECONDS = 4.0
FOLLOWER_SECONDS = 20.0
"""Between tries, each of which costs a TLS handshake."""
FAILURES = 3
"""In a row, before a port counts as not reached."""
CONNECT_SECONDS = 2.0
ANSWER_SECONDS = 10.0
"""Long, since a leader that is only busy must not be taken for one that is cut off."""
MAX_ANSWER_BYTES = 64 * 1024


def closed_ports(name: str, findings: Mapping[str, Findings], voters: Collection[str]) -> list[Port]:
    """`findings` are by finder, of those that are in reach. One that has found nothing yet does not object."""
    others = [found for finder, found in findings.items() if finder != name and finder in voters]
    closed: list[Port] = []
    for port in PORTS:
        failing = sum(found.get(name, {}).get(port) is False for found in others)
        if failing and (name in voters) + len(others) - failing <= len(voters) // 2:
            closed.append(port)
    elsewhere = (ports.get("api") for found in findings.values() for peer, ports in found.items() if peer != name)
    return closed if any(elsewhere) else [port for port in closed if port != "api"]


@dataclass(slots=True)
class _Target:
    tried_at: float = float("-inf")
    failures: int = 0
    reached: bool | None = None
    probing: "asyncio.Task[None] | None" = None


class Prober:
    """Tries each port of each peer now and then, and again at every `tick` while a failure is in doubt."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._targets: dict[tuple[str, Addresses, Port], _Target] = {}

    @property
    def findings(self) -> Findings:
        findings: Findings = {}
        for (name, _, port), target in self._targets.items():
            if target.reached is not None:
                findings.setdefault(name, {})[port] = target.reached
        return findings

    def tick(self, peers: Mapping[str, Addresses], leader: str | None) -> None:
        """What was found of any but these `peers` is forgotten."""
        now, before = asyncio.get_running_loop().time(), self._targets
        keys = [(name, addresses, port) for name, addresses in peers.items() for port in PORTS]
        self._targets = {key: before.pop(key, _Target()) for key in keys}
        for gone in before.values():
            if gone.probing:
                gone.probing.cancel()
        for key, target in self._targets.items():
            pause = LEADER_SECONDS if key[0] == leader or target.failures else FOLLOWER_SECONDS
            if target.probing is None and (0 < target.failures < FAILURES or now >= target.tried_at + pause):
                target.tried_at = now
                target.probing = asyncio.create_task(self._try(target, *key))

    def close(self) -> None:
        self.tick({}, None)

    async def _try(self, target: _Target, name: str, addresses: Addresses, port: Port) -> None:
        try:
            await self._probe(name, addresses, port)
            target.failures, target.reached = 0, True
        except OSError as error:
            target.failures += 1
            if target.failures == FAILURES:
                target.reached = False
                log.warning("cannot reach %s at %s: %s", name, place_of(addresses, port), str(error) or "no answer")
        finally:
            target.probing = None


def place_of(addresses: Addresses, port: Port) -> str:
    return addresses.url if port == "api" else addresses.link


class _Named(msgspec.Struct):
    name: str


def http_probe(link_tls: ssl.SSLContext) -> Probe:
    """Asks for `/healthz` on a new connection, as one that was made earlier proves nothing of the next."""
    # The API may have a certificate from any authority, and nothing secret is sent.
    api_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    api_tls.check_hostname, api_tls.verify_mode = False, ssl.CERT_NONE

    async def probe(name: str, addresses: Addresses, port: Port) -> None:
        address = url_address(addresses.url) if port == "api" else split_address(addresses.link)
        tls = link_tls if port == "link" else api_tls if addresses.url.startswith("https://") else None
        try:
            answer = await _get_health(address, tls)
            found = msgspec.json.decode(answer.partition(b"\r\n\r\n")[2], type=_Named).name
        except (ValueError, msgspec.DecodeError):
            raise ConnectionError("no controller answers there") from None
        if found != name:
            raise ConnectionError(f"{found[:80]} answers there")

    return probe


async def _get_health(address: Address, tls: ssl.SSLContext | None) -> bytes:
    reader, writer = await _connect(address)
    with closing(writer):
        async with asyncio.timeout(ANSWER_SECONDS):
            if tls:
                await writer.start_tls(tls, server_hostname=address[0])
            writer.write(b"GET /healthz HTTP/1.0\r\n\r\n")
            answer = b""
            while len(answer) < MAX_ANSWER_BYTES and (piece := await reader.read(MAX_ANSWER_BYTES)):
                answer += piece
            return answer


async def _connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    failure = OSError("the name has no address")
    # The lookup has no timeout, since its thread cannot be stopped.
    for *_, found in await asyncio.get_running_loop().getaddrinfo(*address, type=SOCK_STREAM):
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await asyncio.open_connection(str(found[0]), address[1])
        except OSError as error:
            failure = error
    raise failure
