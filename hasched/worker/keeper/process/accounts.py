"""Whom a job runs as. A look-up may go to a directory server, so it runs in a thread and is remembered for a while."""

import asyncio
import os
import pwd
import time
from typing import NamedTuple

from hasched.model.errors import Invalid
from hasched.worker.keeper.protocol import KeeperSettings
from hasched.worker.waiting import Threads

REMEMBER_FOR = 60.0
MAX_REMEMBERED = 10_000
MAX_LOOK_UPS = 256


class UnknownUser(Invalid):
    """The C library answers alike for a user who does not exist and for a directory server that is away."""


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str = "/"
    shell: str = "/bin/sh"
    groups: tuple[int, ...] | None = None
    """None where a process stays what the keeper is."""


class Accounts:
    def __init__(self, settings: KeeperSettings) -> None:
        self.own = _own_account()
        self._as_self = settings.run_as == "self"
        self.switches = not self._as_self and self.own.uid == 0
        self.only_user = "" if self._as_self or self.switches else self.own.name
        self._threads = Threads(MAX_LOOK_UPS)
        self._known: dict[str, tuple[float, asyncio.Future[Account | None]]] = {}

    async def of(self, user: str, allow_root: bool) -> Account:
        """Raises `Invalid` where this worker may not run the user's jobs."""
        if self._as_self or user == self.only_user:
            return self.own
        if not self.switches:
            raise Invalid(f'the worker runs only the jobs of {self.own.name}; start it as root, or set run_as = "self"')
        if (account := await self._look_up(user)) is None:
            self._known.pop(user, None)
            raise UnknownUser(f"there is no user {user} on this host")
        if account.uid == 0 and not allow_root:
            raise Invalid("the worker refuses root's jobs; submit as another user, or set allow_root = true")
        return account

    async def _look_up(self, user: str) -> Account | None:
        if len(self._known) > MAX_REMEMBERED:
            self._known.clear()
        if user not in self._known or time.monotonic() - self._known[user][0] > REMEMBER_FOR:
            self._known[user] = time.monotonic(), self._threads.run(lambda: _account(user))
        return await asyncio.shield(self._known[user][1])


def _account(user: str) -> Account | None:
    try:
        entry = pwd.getpwnam(user)
        groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    except (KeyError, ValueError, OSError):
        return None
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir, entry.pw_shell or "/bin/sh", groups)


def _own_account() -> Account:
    try:
        entry = pwd.getpwuid(os.geteuid())
    except KeyError:
        return Account(str(os.geteuid()), os.geteuid(), os.getegid())
    return Account(entry.pw_name, entry.pw_uid, os.getegid(), entry.pw_dir, entry.pw_shell or "/bin/sh")
