"""The parts of a keeper that all its attempts share."""

import asyncio
import contextlib
import hashlib
import os
import socket
from collections.abc import Callable
from pathlib import Path

from hasched.model.launch import Assignment, Key
from hasched.worker.keeper.launch.hooks import Hooks
from hasched.worker.keeper.launch.tmpdirs import TmpDirs
from hasched.worker.keeper.launch.workspace import Workspace, choose_root
from hasched.worker.keeper.pmi import callers
from hasched.worker.keeper.process.accounts import Accounts
from hasched.worker.keeper.process.isolation import Isolation, protect_self
from hasched.worker.keeper.process.shm import SharedMemory
from hasched.worker.keeper.process.spawn import Spawner
from hasched.worker.keeper.process.tracking import Tracker
from hasched.worker.keeper.protocol import KeeperSettings
from hasched.worker.keeper.streams.spool import Spool
from hasched.worker.waiting import Threads

PORTS = range(20_000, 30_000)
"""Below those that the kernel gives to outgoing connections."""


class KeeperHost:
    def __init__(self, folder: Path, settings: KeeperSettings, journal: str, note: Callable[[Key, int], None]) -> None:
        self.settings = settings
        # The same for every keeper of this folder, even after the folder has been deleted.
        place = f"{os.readlink('/proc/self/ns/pid')} {folder.resolve()}"
        self.token = hashlib.sha256(os.fsencode(place)).hexdigest()[:12]
        self.nothing = os.open(os.devnull, os.O_RDWR)
        self.accounts = Accounts(settings)
        self.isolation = Isolation(settings, self.token)
        if self.accounts.switches or self.isolation.hierarchy:
            protect_self()
        self.shared_memory = SharedMemory()
        self.tracker = Tracker(note)
        self.spawner = Spawner(self.tracker)
        self.hooks = Hooks(self.spawner, self.accounts.own, self.nothing)
        self.spool = Spool(folder / "output", settings)
        self.workspace = Workspace(choose_root(folder, settings.scratch_dir, journal, self.accounts.switches))
        self.tmpdirs = TmpDirs(folder / "tmpdirs")
        self.unhealthy = ""
        """Why the last health check failed."""
        self._passed: tuple[str, ...] = ()
        """The health check, if it passed the last time."""
        self.ports: set[int] = set()
        self._threads, self._turn = Threads(1), asyncio.Lock()

    @property
    def in_doubt(self) -> bool:
        """Whether the health check has failed, or has yet to answer for the first time."""
        return self._passed != self.settings.health_check

    def configure(self, settings: KeeperSettings) -> None:
        self.settings = self.spool.settings = settings
        self.isolation.configure(settings)

    def take_port(self, job: Assignment) -> int:
        """One that is free now, and that no other attempt here has been given."""
        first = likeliest_port(job)
        for step in range(100):
            port = PORTS[(first - PORTS.start + step) % len(PORTS)]
            if port not in self.ports and _is_free(port):
                self.ports.add(port)
                return port
        return first

    async def may_be_from(self, connection: socket.socket, uid: int) -> bool:
        """Whether a loopback connection may be that user's, as it may where the keeper cannot tell."""
        async with self._turn:
            with contextlib.suppress(OSError):
                return await self._threads.run(lambda: callers.socket_of(connection, uid)) is not None
        return True

    async def check_health(self) -> str:
        argv, timeout = self.settings.health_check, self.settings.script_timeout
        variables = {"HASCHED_HOST": self.settings.name}
        self.unhealthy = await self.hooks.run("health check", argv, variables, timeout) if argv else ""
        self._passed = () if self.unhealthy else argv
        return self.unhealthy


def likeliest_port(job: Assignment) -> int:
    return PORTS[(job.job * 7 + job.attempt) % len(PORTS)]


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
