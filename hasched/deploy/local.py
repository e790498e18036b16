"""A cluster on this machine: some controllers and workers, each a background process with a folder of its own.

`cluster.toml` keeps the ports and `ca/` the authority, so a node whose folder was deleted can be equipped again. It
then comes back with an empty disk: bootstrap stores are written once, before `cluster.toml` exists.
"""

import getpass
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import tomli_w

from hasched.model.errors import Invalid
from hasched.model.tomlfile import read_document
from hasched.node.datadir import running_pid, write_file
from hasched.node.settings import read_settings

if TYPE_CHECKING:
    from hasched.state import State

CONTROLLERS = ("c1", "c2", "c3")
"""Unless another number is asked for."""
MAX_WORKERS = 256
HOST = "127.0.0.1"
# Below the range from which the kernel gives out source ports, so that a stopped node's port stays free.
FREE_PORTS = range(15000, 32000)
# Marks a folder whose bootstrap was cut short, and which may therefore be written over.
UNFINISHED_FILE = "founding"
LOG_FILE = "log"
LOG_ROTATE_BYTES = 16 * 2**20
STOP_SECONDS = 20.0
PORT_SECONDS = 4.0
LOCAL_CERTIFICATE_DAYS = 20 * 365


class LocalLayout(msgspec.Struct, frozen=True, omit_defaults=True):
    cluster_id: str
    ports: dict[str, tuple[int, int, int]]
    """API, raft and link, for each controller."""
    workers: int = 1
    cpus: int = 0
    gpus: int = 0
    added: dict[str, int] = {}
    """As in a controller's settings."""


class LocalCluster:
    """A cluster's folder. It keeps no state of its own, so any process, of any release, can pick the cluster up.

    The cluster exists once `cluster.toml` does, which is written last. A node is running while a process has locked
    its `pid` file. What a node's folder lacks is written before its start, and what is there is left as it is.
    """

    def __init__(self, folder: Path, layout: LocalLayout) -> None:
        self.folder = folder
        self.layout = layout

    @classmethod
    def open(cls, folder: Path) -> "LocalCluster | None":
        path = folder / "cluster.toml"
        return cls(folder, read_settings(LocalLayout, path)) if path.exists() else None

    @classmethod
    def bootstrap(
        cls,
        folder: Path,
        first_port: int | None,
        config_text: str,
        config_name: str,
        controllers: int = len(CONTROLLERS),
    ) -> "LocalCluster":
        from hasched.deploy.bootstrap import first_state

        state, secret = first_state(first_admin(or_uid=True), config_text, config_name)
        return cls.bootstrap_from(folder, first_port, state, secret, controllers)

    @classmethod
    def bootstrap_from(
        cls,
        folder: Path,
        first_port: int | None,
        origin: "State | Path",
        secret: str,
        controllers: int = len(CONTROLLERS),
    ) -> "LocalCluster":
        from hasched.deploy.bootstrap import bootstrap_member, new_cluster_id, write_client_file
        from hasched.node.ca import Authority

        names = [f"c{number}" for number in range(1, controllers + 1)]
        ports = _choose_ports(first_port, 3 * controllers)
        cluster = cls(
            folder,
            LocalLayout(new_cluster_id(), {name: (next(ports), next(ports), next(ports)) for name in names}),
        )
        unfinished = folder / UNFINISHED_FILE
        for name in (*names, "ca"):
            if unfinished.exists():
                shutil.rmtree(folder / name, ignore_errors=True)
            elif (folder / name).exists():
                raise Invalid(f"{folder} holds {name} but no cluster.toml; choose an empty folder with --dir")
        unfinished.touch()
        (folder / "ca").mkdir(mode=0o700)
        Authority.create().save(folder / "ca")
        for name in names:
            (folder / name).mkdir(mode=0o700)
            bootstrap_member(folder / name, cluster.layout.cluster_id, origin)
        write_client_file(folder / "client.toml", cluster.endpoints, secret)
        cluster.save()
        unfinished.unlink()
        return cluster

    @property
    def controllers(self) -> list[str]:
        return list(self.layout.ports)

    @property
    def workers(self) -> list[str]:
        return [f"w{number}" for number in range(1, self.layout.workers + 1)]

    @property
    def nodes(self) -> list[str]:
        return [*self.controllers, *self.workers]

    @property
    def endpoints(self) -> list[str]:
        return [f"http://{HOST}:{ports[0]}" for ports in self.layout.ports.values()]

    def save(self) -> None:
        write_file(self.folder / "cluster.toml", tomli_w.dumps(msgspec.to_builtins(self.layout)))

    def pid(self, name: str) -> int | None:
        return running_pid(self.folder / name)

    def free_ports(self) -> tuple[int, int, int]:
        """For one more controller. Those of a node that is stopped look free, and are not."""
        taken = {port for ports in self.layout.ports.values() for port in ports}
        free = (port for port in _choose_ports(None, len(taken) + 3) if port not in taken)
        return next(free), next(free), next(free)

    @staticmethod
    def addresses(ports: tuple[int, int, int]) -> dict[str, str]:
        api, raft, link = ports
        return {"url": f"http://{HOST}:{api}", "raft": f"{HOST}:{raft}", "link": f"{HOST}:{link}"}

    def add_controller(self, name: str, ports: tuple[int, int, int], added: int) -> None:
        """One that the cluster has just added. It starts empty, whatever an earlier one of its name has left."""
        self.clear(name)
        self._set_controllers(self.layout.ports | {name: ports}, self.layout.added | {name: added})

    def keep_only(self, controllers: Collection[str]) -> None:
        """The others are no longer members. They are stopped, and their folders are left."""
        if gone := [name for name in self.controllers if name not in controllers]:
            self.end([(name, "pid") for name in gone])
            ports = {name: each for name, each in self.layout.ports.items() if name not in gone}
            self._set_controllers(ports, {name: each for name, each in self.layout.added.items() if name not in gone})

    def clear(self, name: str) -> None:
        self.end([(name, "pid")])
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def _set_controllers(self, ports: dict[str, tuple[int, int, int]], added: dict[str, int]) -> None:
        """The files that list them are written first, so that a run that is cut short does it all again."""
        self.layout = msgspec.structs.replace(self.layout, ports=ports, added=added)
        lists = {self.folder / "client.toml": {"endpoints": self.endpoints}}
        lists |= {self.folder / name / "worker.toml": {"controllers": self._links} for name in self.workers}
        for path, listed in lists.items():
            if path.exists():
                write_file(path, tomli_w.dumps(read_document(path) | listed))
        self.save()

    @property
    def _links(self) -> list[str]:
        return [self.addresses(ports)["link"] for ports in self.layout.ports.values()]

    def resize(self, workers: int | None, cpus: int | None, gpus: int | None) -> None:
        """A worker that is running takes up a new offer at its next start."""
        if workers is not None and (surplus := [name for name in self.workers[workers:] if self.pid(name)]):
            raise Invalid(f"{', '.join(surplus)} must stop before the cluster can shrink; run `hasched down` first")
        given = {"workers": workers, "cpus": cpus, "gpus": gpus}
        self.layout = msgspec.structs.replace(self.layout, **{k: v for k, v in given.items() if v is not None})
        self.save()
        if cpus is not None or gpus is not None:
            for name in self.workers:
                path = self.folder / name / "worker.toml"
                if path.exists():
                    write_file(path, tomli_w.dumps(read_document(path) | self._offer()))

    def equip(self, name: str) -> None:
        """Writes what a node's folder lacks, but for its data. Settings that are there are the user's to edit."""
        from hasched.node.ca import Authority
        from hasched.node.pki import CERT_FILE, Identity

        folder = self.folder / name
        folder.mkdir(mode=0o700, exist_ok=True)
        who = Identity("controller" if name in self.controllers else "worker", name)
        if not (folder / CERT_FILE).exists():
            Authority.load(self.folder / "ca").equip(folder, who, days=LOCAL_CERTIFICATE_DAYS)
        if not (path := folder / f"{who.role}.toml").exists():
            settings = self._controller_settings() if name in self.controllers else self._worker_settings()
            write_file(path, tomli_w.dumps({"name": name} | settings))

    def wait_for_ports(self, name: str) -> None:
        """A node that was just killed, or whose folder was just deleted, takes a moment to let go of them."""
        deadline = time.monotonic() + PORT_SECONDS
        while busy := [port for port in self.layout.ports.get(name, ()) if not _is_free(port)]:
            if time.monotonic() > deadline:
                raise Invalid(f"{name} needs port {busy[0]}, which another process is using; stop that process")
            time.sleep(0.05)

    def start(self, name: str) -> "subprocess.Popen[bytes]":
        folder, log = self.folder / name, self.folder / name / LOG_FILE
        if log.exists() and log.stat().st_size > LOG_ROTATE_BYTES:
            log.replace(folder / f"{LOG_FILE}.1")
        role = "controller" if name in self.controllers else "worker"
        with log.open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "hasched", role, "--dir", str(folder)],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def last_words(self, name: str) -> str:
        lines = (self.folder / name / LOG_FILE).read_bytes()[-4096:].decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it wrote nothing"

    def stop(self) -> list[str]:
        """Ends every process, running jobs too, and returns the nodes that were running."""
        running = [name for name in self.nodes if self.pid(name)]
        # Agents go before keepers, since an agent replaces a keeper that ends.
        self.end([(name, "pid") for name in self.nodes])
        self.end([(name, "keeper.pid") for name in self.workers])
        return running

    def end(self, locks: list[tuple[str, str]]) -> None:
        def holders() -> list[int]:
            return [pid for name, file in locks if (pid := running_pid(self.folder / name, file))]

        for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for pid in holders():
                with suppress(ProcessLookupError):
                    for number in signals:
                        os.kill(pid, number)
            deadline = time.monotonic() + STOP_SECONDS
            while holders() and time.monotonic() < deadline:
                time.sleep(0.02)
        if left := holders():
            raise Invalid(f"process {left[0]} does not end, even when killed")

    def _controller_settings(self) -> dict[str, object]:
        members = {name: self.addresses(ports) for name, ports in self.layout.ports.items()}
        settings: dict[str, object] = {"cluster_id": self.layout.cluster_id, "members": members}
        return settings | ({"added": self.layout.added} if self.layout.added else {})

    def _worker_settings(self) -> dict[str, object]:
        return {"controllers": self._links, "run_as": "self", "address": HOST} | self._offer()

    def _offer(self) -> dict[str, object]:
        offer: dict[str, object] = {"cpus": self.layout.cpus} if self.layout.cpus else {}
        if self.layout.gpus:
            offer["gpus"] = [{"model": "made-up", "mem_mb": 16384} for _ in range(self.layout.gpus)]
        return offer


def _choose_ports(first: int | None, count: int) -> Iterator[int]:
    if first is None:
        free = (port for port in random.sample(FREE_PORTS, 1000) if _is_free(port))
        return iter(list(islice(free, count)))
    if not 0 < first <= 65536 - count:
        raise Invalid(f"--port must be from 1 to {65536 - count}, as the cluster takes {count} ports from it up")
    for port in range(first, first + count):
        if not _is_free(port):
            raise Invalid(f"port {port} is in use; give another --port, or none to have free ports chosen")
    return iter(range(first, first + count))


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
        return True


def first_admin(named: str | None = None, *, or_uid: bool = False) -> str:
    """Whom a new cluster's first token is for.

    A container may run under a uid that has no name. The number will do only where jobs run as whoever starts them.
    """
    if named:
        from hasched.controller.service.base import check_user_name

        return check_user_name(named)
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        if or_uid:
            return str(os.getuid())
        raise Invalid(f"this host has no name for uid {os.getuid()}; give --admin USER") from None
