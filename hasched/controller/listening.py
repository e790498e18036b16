"""Where a controller listens: on the host that it advertises, unless others could not reach it there."""

import ipaddress
import logging
import socket
from typing import Literal

from hasched.controller.settings import ControllerSettings
from hasched.model.hostnames import is_loopback
from hasched.node.settings import Address

log = logging.getLogger(__name__)

EVERY_INTERFACE = ""


def listen_address(settings: ControllerSettings, listener: Literal["api", "raft", "link"]) -> Address:
    """Blocks for a lookup. What the operator has bound by hand is left as it is."""
    host, port = settings.listen_on(listener)
    if host == "::":
        # A listener on this alone would leave IPv4 out.
        return EVERY_INTERFACE, port
    if not settings.bind and not getattr(settings, f"bind_{listener}") and _is_loopback_just_here(host):
        log.info("%s is a loopback address on this host, so the %s port listens on every interface", host, listener)
        return EVERY_INTERFACE, port
    return host, port


def _is_loopback_just_here(host: str) -> bool:
    """As with Debian's `127.0.1.1 NAME` in /etc/hosts. Every other host resolves that name to a real address."""
    if is_loopback(host) or host.lower().rstrip(".").rpartition(".")[2] == "localhost" or ":" in host:
        return False
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False  # Binding it will say why.
    return any(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
