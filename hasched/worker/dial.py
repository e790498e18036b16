"""The agent's way to the controllers' link ports: WebSockets and relayed requests, over mutual TLS."""

import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import msgspec

from hasched.model.errors import Invalid
from hasched.model.link import LINK_PATH, MAX_MESSAGE, AgentEnd, Down
from hasched.model.units import format_moment
from hasched.node import pki
from hasched.node.ca import public_pem
from hasched.node.channel import Channel
from hasched.node.datadir import write_file
from hasched.node.dials import paced_dials
from hasched.node.settings import split_address

log = logging.getLogger(__name__)

ADDRESS_FILE = "controllers.json"
RENEW_SECONDS = 10.0

_decoder: msgspec.msgpack.Decoder[Down] = msgspec.msgpack.Decoder(Down)


class Dialler:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tls = pki.client_context(folder)
        self._stamp = self._certificate_stamp()
        self._expires = pki.read_certificate(folder / pki.CERT_FILE)[1]
        # Names are looked up at every dial, since a controller may come back at another address.
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, use_dns_cache=False),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=64 * 1024,
            trace_configs=[paced_dials()],
        )

    def expired(self) -> str:
        """What to tell people once no controller will speak to this host, not even to renew its certificate."""
        if time.time() <= self._expires:
            return ""
        return (
            f"this host's certificate expired at {format_moment(self._expires)}; "
            "an admin must run `hasched workers revoke` for it, and then `hasched join` here"
        )

    def take_up_renewal(self) -> bool:
        """Whether there was a new certificate on disk, which the connections that follow then use."""
        if (stamp := self._certificate_stamp()) != self._stamp:
            # Caught between its key and its certificate, it is tried again next time.
            with contextlib.suppress(Invalid):
                self._expires = pki.read_certificate(self._folder / pki.CERT_FILE)[1]
                self.tls, self._stamp = pki.client_context(self._folder), stamp
                return True
        return False

    def _certificate_stamp(self) -> list[int] | None:
        try:
            return [(self._folder / name).stat().st_mtime_ns for name in (pki.CA_FILE, pki.CERT_FILE, pki.KEY_FILE)]
        except OSError:
            return None

    async def renew(self, address: str) -> bytes:
        """A new certificate for this host's key, from the controller with that link address."""
        body, timeout = {"public_key": public_pem(self._folder / pki.KEY_FILE)}, aiohttp.ClientTimeout(RENEW_SECONDS)
        try:
            async with self.http.post(f"https://{address}/v1/renew", json=body, ssl=self.tls, timeout=timeout) as reply:
                answer = await reply.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError(f"{address}: {explain(error)}") from None
        if not reply.ok:
            raise Invalid(answer["error"]["message"])
        return str(answer["certificate"]).encode()

    @contextlib.asynccontextmanager
    async def dial(self, address: str) -> AsyncIterator[AgentEnd]:
        try:
            socket = await self.http.ws_connect(f"https://{address}{LINK_PATH}", ssl=self.tls, max_msg_size=MAX_MESSAGE)
        except (aiohttp.ClientError, ValueError) as error:
            raise ConnectionError(explain(error)) from None
        async with Channel(socket, _decoder) as channel:
            yield channel


def explain(error: Exception) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return (
                f"its certificate is not a controller's of this cluster, or a clock is wrong: {error.certificate_error}"
            )
        case aiohttp.ClientSSLError() | aiohttp.WSServerHandshakeError() | aiohttp.ClientResponseError():
            return "it does not answer as a controller's link port does; check the setting `controllers`"
        case aiohttp.ClientConnectorError():
            if error.errno and error.errno > 0:
                return os.strerror(error.errno)
            return error.strerror or str(error.os_error) or "it hung up during the TLS handshake"
        case aiohttp.ServerDisconnectedError() | aiohttp.ClientOSError():
            return "it hung up; if that goes on, this worker's certificate has expired or is of another cluster"
    return str(error) or type(error).__name__


class _Remembered(msgspec.Struct):
    format: int
    controllers: tuple[str, ...]


def recall_addresses(folder: Path) -> tuple[str, ...]:
    """Only a hint, so a file that cannot be read counts as empty."""
    try:
        addresses = msgspec.json.decode((folder / ADDRESS_FILE).read_bytes(), type=_Remembered).controllers
        for address in addresses:
            split_address(address)
    except (OSError, ValueError, msgspec.DecodeError):
        return ()
    return addresses


def remember_addresses(folder: Path, addresses: tuple[str, ...]) -> None:
    try:
        write_file(folder / ADDRESS_FILE, msgspec.json.encode(_Remembered(1, addresses)))
    except OSError as error:
        log.warning("cannot save the controllers' addresses: %s", error.strerror)
