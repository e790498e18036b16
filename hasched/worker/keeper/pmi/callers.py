"""Who is at the other end of a loopback connection, and which PMIx library that process has, both from /proc."""

import contextlib
import glob
import os
import re
import socket
import sys

_EMBEDDERS = re.compile(r"libpmix|mca_pmix_pmix|libopen-pal")
"""OpenPMIx itself, and the parts of Open MPI that may hold a copy of it, in the order of preference."""
_READINGS = 20
"""The table of sockets is read in pieces, and one may be missed when others come and go."""


def socket_of(connection: socket.socket, uid: int) -> int | None:
    """The inode of the caller's socket, if it is that user's or a root keeper's. Raises `OSError` with no /proc/net."""
    for _ in range(_READINGS):
        try:
            ends = f"{_in_table(connection.getpeername())} {_in_table(connection.getsockname())}"
        except OSError:
            return None
        with open("/proc/net/tcp") as table:
            if row := next((line.split() for line in table if ends in line), None):
                # A socket that has been closed is listed as root's, with no inode.
                return int(row[9]) or None if int(row[7]) in (0, uid) else None
    return None


def _in_table(address: tuple[str, int]) -> str:
    return f"{int.from_bytes(socket.inet_aton(address[0]), sys.byteorder):08X}:{address[1]:04X}"


def libraries_of(inode: int) -> list[str]:
    """The shared libraries of the process that has this socket. Empty if it cannot be seen."""
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == f"socket:[{inode}]":
                with open(f"{link.partition('/fd/')[0]}/maps", errors="surrogateescape") as maps:
                    paths = (line.rstrip("\n").split(None, 5)[-1] for line in maps)
                    return list(dict.fromkeys(path for path in paths if path.startswith("/") and ".so" in path))
    return []


def pmix_candidates(libraries: list[str]) -> list[str]:
    """A caller's own library comes first, since server and client then cannot differ in version. Last is the host's."""
    found = [(match[0], path) for path in libraries if (match := _EMBEDDERS.match(os.path.basename(path)))]
    return [*(path for _, path in sorted(found, key=lambda pair: _EMBEDDERS.pattern.index(pair[0]))), "libpmix.so.2"]


def pmix_plugin_folder(libraries: list[str]) -> str:
    """Where the caller found them. A library that was moved after it was built does not know."""
    return next((os.path.dirname(path) for path in libraries if re.search(r"/pmix/(pmix_)?mca_\w+\.so$", path)), "")
