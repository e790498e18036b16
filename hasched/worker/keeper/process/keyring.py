"""A session keyring for each attempt, so that no job reads the keys of another or of the worker.

A process possesses the keys of its session keyring, whichever user it is, and children inherit that keyring. The keeper
makes one for each attempt, under a name that nobody can guess, and each task and step joins it before it becomes the
user. So it counts against the worker's quota of keys, not the user's.
"""

import contextlib
import errno
import os
from typing import NamedTuple

from hasched.worker.keeper.process.syscalls import call

_JOIN, _SET_PERMISSIONS, _LINK, _UNLINK = 1, 5, 8, 9
_THREAD, _SESSION, _USER = -1, -3, -4
_JOINABLE_BY_OWNER = 0x3F1B0000
"""Everything for the possessor; view, read, search and link for the owner."""


class Keyring(NamedTuple):
    name: bytes
    serial: int

    def join(self) -> None:
        """Changes the calling thread alone."""
        call("keyctl", _JOIN, self.name)

    def drop(self) -> None:
        with contextlib.suppress(OSError):
            call("keyctl", _UNLINK, self.serial, _THREAD)


def new_keyring() -> Keyring | None:
    """It is kept in this thread's own keyring, which no child inherits. Raises `OSError`."""
    name = b"hasched." + os.urandom(12).hex().encode()
    try:
        serial = call("add_key", b"keyring", name, 0, 0, _THREAD)
        call("keyctl", _SET_PERMISSIONS, serial, _JOINABLE_BY_OWNER)
    except OSError as error:
        # Where the calls are missing or forbidden, jobs cannot reach keys either. Only root has several users' jobs.
        if error.errno in (errno.ENOSYS, errno.EPERM, errno.EACCES) or os.geteuid() != 0:
            return None
        raise
    return Keyring(name, serial)


def link_user_keys() -> None:
    """Puts the user's own keyring within reach, as a login does."""
    with contextlib.suppress(OSError):
        call("keyctl", _LINK, _USER, _SESSION)
