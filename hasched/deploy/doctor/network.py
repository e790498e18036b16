"""Names, ports, and what a controller's own answer says of this host's clock and release."""

import errno
import ipaddress
import socket
import time
from collections.abc import Callable, Iterator

from hasched.client.answers import Health
from hasched.deploy.doctor.findings import Finding
from hasched.model.units import format_duration
from hasched.node.settings import Address, join_address
from hasched.version import __version__

CONNECT_SECONDS = 3.0
MAX_SKEW = 5.0
SET_CLOCKS = "Run NTP on every host, as with `timedatectl set-ntp true`"
UPGRADE = "Install one release everywhere, controllers first, and restart each node"
ADD_NAME = "Add the name to DNS or to /etc/hosts on every host, or correct it"


def addresses_of(host: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def is_only_loopback(addresses: list[str]) -> bool:
    return all(ipaddress.ip_address(each).is_loopback for each in addresses)


def reach(what: str, address: Address) -> Finding:
    where = f"{what} at {join_address(*address)}"
    if not addresses_of(address[0]):
        return Finding("failed", "names", f"the name {address[0]} does not resolve here", ADD_NAME)
    try:
        socket.create_connection(address, CONNECT_SECONDS).close()
    except ConnectionRefusedError:
        fix = "Start the controller. If it runs, check its `bind` setting, and that no firewall rejects this port"
        return Finding("failed", "ports", f"{where} refuses connections", fix)
    except OSError as error:
        fix = f"Check that the host is up, and open TCP port {address[1]} to this host in every firewall on the way"
        return Finding("failed", "ports", f"{where} does not answer ({error.strerror or 'timed out'})", fix)
    return Finding("ok", "ports", f"{where} answers")


def listen(what: str, address: Address) -> Finding:
    """For a controller that is not running."""
    host, port = address
    if host and not addresses_of(host):
        return Finding("failed", "names", f"the name {host} does not resolve here", ADD_NAME)
    try:
        family, *_, place = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        socket.create_server(place[:2], family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            fix = 'Move the folder to that host, correct the name, or behind NAT set bind = "0.0.0.0"'
            return Finding("failed", "names", f"{host}, where {what} should be, is not an address of this host", fix)
        fix = f"Stop what `ss -ltnp 'sport = {port}'` shows, or use another port, above 1023"
        return Finding("failed", "ports", f"{what} cannot listen on {port}: {error.strerror}", fix)
    return Finding("ok", "ports", f"{what} can listen on {port}")


def compare(ask: Callable[[], Health]) -> Iterator[Finding]:
    """The controller read its clock at some time between the question and the answer."""
    before, health, after = time.time(), ask(), time.time()
    name, ahead = health["name"], min(max(health["time"], before), after) - health["time"]
    if abs(ahead) > MAX_SKEW:
        yield skew("this host", ahead, name)
    else:
        yield Finding("ok", "clocks", f"this host's clock agrees with {name}'s")
    if health["version"] != __version__:
        yield Finding(
            "warning", "versions", f"this host has {__version__}, and {name} runs {health['version']}", UPGRADE
        )


def skew(who: str, ahead: float, other: str) -> Finding:
    side = "ahead of" if ahead > 0 else "behind"
    return Finding("failed", "clocks", f"{who} is {format_duration(abs(ahead))} {side} {other}", SET_CLOCKS)
