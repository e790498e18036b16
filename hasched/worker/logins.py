"""The file in which an agent leaves what `hasched pam` must know while the cluster, or the agent itself, is down."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from hasched.model.link import Logins
from hasched.node.datadir import write_file

log = logging.getLogger(__name__)

FILE = "logins.json"
OWNERS_PATH = "/owners"
"""On the socket for local users: whose jobs run on this host. The agent answers by itself."""
SAVE_AGAIN_SECONDS = 30.0


class LoginFile(msgspec.Struct):
    socket: str = ""
    logins: Logins = Logins()


def load_logins(folder: Path) -> LoginFile:
    try:
        return msgspec.json.decode((folder / FILE).read_bytes(), type=LoginFile)
    except (OSError, ValueError, msgspec.DecodeError):
        return LoginFile()


async def keep_logins(folder: Path, socket: str, changed: asyncio.Event, latest: Callable[[], Logins]) -> None:
    while await changed.wait():
        changed.clear()
        try:
            await asyncio.to_thread(_save, folder, LoginFile(socket, latest()))
        except OSError as error:
            log.warning("cannot save %s: %s", folder / FILE, error.strerror)
            await asyncio.sleep(SAVE_AGAIN_SECONDS)
            changed.set()


def _save(folder: Path, new: LoginFile) -> None:
    if new != load_logins(folder):
        write_file(folder / FILE, msgspec.json.encode(new))
