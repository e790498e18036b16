"""Certificates that renew themselves. A node keeps its key, and takes up the new certificate as it would any other."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from cryptography import x509

from hasched.model.errors import Invalid
from hasched.node.ca import CERTIFICATE_DAYS, Authority, certificate_hosts, load_key
from hasched.node.datadir import write_file
from hasched.node.pki import CERT_FILE, KEY_FILE, Identity

log = logging.getLogger(__name__)

RENEW_SECONDS = CERTIFICATE_DAYS * 86_400.0 / 3
"""A certificate with less left is renewed. A worker can be switched off for so long, and still find its way back."""
CHECK_SECONDS = 2.0
MAX_RETRY_SECONDS = 600.0


def is_due(pem: bytes, now: float) -> bool:
    """So is one that is not valid yet: it was signed under a wrong clock."""
    certificate = x509.load_pem_x509_certificate(pem)
    start, end = certificate.not_valid_before_utc.timestamp(), certificate.not_valid_after_utc.timestamp()
    return not start <= now <= end - RENEW_SECONDS


def sign_own(folder: Path, name: str, more_hosts: Iterable[str] = ()) -> bytes:
    """A controller holds the CA's key, so it needs nobody, even when its certificate has expired."""
    hosts = [*certificate_hosts(folder / CERT_FILE), *more_hosts]
    return Authority.load(folder).sign(Identity("controller", name), load_key(folder / KEY_FILE).public_key(), hosts)


def replace_certificate(folder: Path, pem: bytes | str) -> None:
    """Root may do this for a node that runs as another user, so no key is written, and no umask applies."""
    write_file(folder / CERT_FILE, pem, 0o644)
    (folder / CERT_FILE).chmod(0o644)


async def keep_renewed(folder: Path, obtain: Callable[[], Awaitable[bytes]]) -> None:
    """Runs until cancelled. `obtain` gives a new certificate, or raises `Invalid` or `OSError`."""
    pause, problem = CHECK_SECONDS, ""
    while True:
        try:
            await _renew_if_due(folder, obtain)
            pause, problem = CHECK_SECONDS, ""
        except (Invalid, OSError, ValueError) as error:
            if str(error) != problem:
                log.warning("cannot renew the certificate, and will try again: %s", problem := str(error))
            pause = min(2 * pause, MAX_RETRY_SECONDS)
        # Uneven, since hosts that joined together are due together.
        await asyncio.sleep(pause * random.uniform(0.5, 1.0))


async def _renew_if_due(folder: Path, obtain: Callable[[], Awaitable[bytes]]) -> None:
    if is_due((folder / CERT_FILE).read_bytes(), time.time()):
        if is_due(pem := await obtain(), time.time()):
            raise Invalid("the new one is not good by this host's clock; check it, and the controllers'")
        await asyncio.to_thread(replace_certificate, folder, pem)
        log.info("renewed the certificate")
