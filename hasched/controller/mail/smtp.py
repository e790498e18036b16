"""Hands one message to the SMTP server, and says whose fault a failure is: the server's, or this message's."""

import asyncio
import socket
import ssl
from contextlib import suppress
from email.utils import parseaddr
from pathlib import Path

import aiosmtplib

from hasched.controller.mail.outbox import Deferred, Rejected, ServerTrouble
from hasched.model.config import Mail
from hasched.model.errors import Invalid
from hasched.model.hostnames import is_loopback
from hasched.model.text import decode_file

TLS_PORT = 465
NEEDS_LOGIN = 530


class Smtp:
    def __init__(self, settings: Mail) -> None:
        self._settings = settings
        self._tls: ssl.SSLContext | None = None
        self._port = settings.port or (TLS_PORT if settings.security == "tls" else 587 if settings.user else 25)
        self._security = settings.security
        if self._security == "auto":
            plain = is_loopback(settings.server) and not settings.user
            self._security = "tls" if self._port == TLS_PORT else "none" if plain else "starttls"

    async def send(self, sender: str, to: str, message: bytes) -> None:
        password = await asyncio.to_thread(self._read_files)
        client = aiosmtplib.SMTP(
            hostname=self._settings.server,
            port=self._port,
            local_hostname=socket.gethostname(),
            timeout=self._settings.timeout,
            use_tls=self._security == "tls",
            start_tls=self._security == "starttls",
            tls_context=self._tls,
        )
        try:
            await self._open(client, parseaddr(sender)[1], password)
            await self._hand_over(client, to, message)
            with suppress(aiosmtplib.SMTPException, OSError):
                await client.quit(timeout=1.0)
        finally:
            client.close()

    def _read_files(self) -> str:
        """Returns the password. Blocks."""
        settings = self._settings
        try:
            if self._security != "none" and self._tls is None:
                self._tls = ssl.create_default_context(cafile=settings.ca or None)
            if not settings.password_file:
                return settings.password
            return decode_file(Path(settings.password_file).read_bytes(), "it").partition("\n")[0]
        except (OSError, Invalid) as error:
            raise ServerTrouble("its ca or password_file cannot be read on the leader", error) from None

    async def _open(self, client: aiosmtplib.SMTP, sender: str, password: str) -> None:
        """Nothing here depends on the letter."""
        trouble = f"its server cannot be reached with security = {self._security!r}"
        try:
            async with asyncio.timeout(self._settings.timeout):
                await client.connect()
                if self._settings.user:
                    trouble = "its server does not take the login"
                    await client.login(self._settings.user, password)
                trouble = "its server does not take mail from the sender"
                await client.mail(sender)
        except (aiosmtplib.SMTPException, OSError, ValueError) as error:
            self._tls = None
            if isinstance(error.__cause__ or error, ssl.SSLCertVerificationError):
                trouble = "its server's certificate is not trusted; set ca, and use a name that the certificate holds"
            raise ServerTrouble(trouble, error) from None

    async def _hand_over(self, client: aiosmtplib.SMTP, to: str, message: bytes) -> None:
        try:
            async with asyncio.timeout(self._settings.timeout):
                await client.rcpt(to)
                await client.data(message)
        except aiosmtplib.SMTPResponseException as error:
            if error.code == NEEDS_LOGIN:
                raise ServerTrouble("its server wants a login or TLS", error) from None
            raise (Rejected if error.code >= 500 else Deferred)(f"{error.code} {error.message}") from None
        except (aiosmtplib.SMTPException, OSError) as error:
            raise Deferred(str(error) or "no answer in time") from None
