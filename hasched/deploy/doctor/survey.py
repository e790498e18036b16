"""Chooses the checks by what this host has: nodes' folders, a client's config, both or neither."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hasched.client import routes
from hasched.client.config import ClientConfig, load_config
from hasched.client.errors import ClientError, ConfigError, NoCluster
from hasched.client.transport import Transport
from hasched.controller.settings import Addresses
from hasched.deploy.doctor import cluster, host, nodes
from hasched.deploy.doctor.findings import Check, Finding, run_checks
from hasched.model.errors import Invalid
from hasched.node.settings import read_settings
from hasched.worker.gpus import inventory
from hasched.worker.settings import WorkerSettings

STATUS_SECONDS = 3.0


class Survey:
    """`folder` is a node's, or holds nodes' folders. One that was `named` is looked at even if it is neither."""

    def __init__(self, folder: Path, *, named: bool) -> None:
        self._folder, self._named = folder, named
        self._found: list[Finding] = []
        self._checks: dict[str, Check] = {}
        self._workers: dict[Path, WorkerSettings] = {}
        self._members: dict[str, Addresses] = {}

    def run(self) -> list[Finding]:
        places, config = self._places(), None
        for place in places:
            with self._reading():
                if (place / "worker.toml").exists():
                    self._workers[place] = read_settings(WorkerSettings, place / "worker.toml")
                    self._checks |= nodes.worker_checks(place, self._workers[place])
        with self._reading():
            config = self._config()
        if config:
            self._add_cluster(Transport(config, patience=STATUS_SECONDS))
        for place in places:
            with self._reading():
                if (place / "controller.toml").exists():
                    self._checks |= nodes.controller_checks(place, self._members)
        if not places and (self._named or config is None):
            self._found.append(Finding("ok", "nodes", f"{self._folder} has no node, so this checks the host for one"))
            self._checks |= {"the folder": partial(host.storage, self._folder), "cgroups": host.cgroups}
            self._checks |= {"GPUs": lambda: host.gpus(inventory.detected()), "the installation": host.installation}
        return self._found + run_checks(self._checks)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (Invalid, ConfigError, OSError) as error:
            self._found.append(Finding("failed", "settings", str(error), "Correct the file, or run this as root"))

    def _places(self) -> list[Path]:
        places = []
        for place in (self._folder, *sorted(self._folder.glob("*"))):
            if os.path.isdir(place) and not os.access(place, os.R_OK | os.X_OK):
                self._found.append(Finding("warning", "doctor", f"cannot read {place}", "Run this as root"))
            elif any(os.path.exists(place / name) for name in ("controller.toml", "worker.toml")):
                places.append(place)
        return places

    def _config(self) -> ClientConfig | None:
        own = self._folder / "client.toml"
        try:
            return load_config(own if self._named and os.path.exists(own) else None)
        except NoCluster:
            sockets = (settings.socket_path(place) for place, settings in self._workers.items())
            return next((ClientConfig([f"unix:{path}"]) for path in sockets if path and path.exists()), None)

    def _add_cluster(self, transport: Transport) -> None:
        for where in transport.config.endpoints:
            self._checks[where.url] = partial(cluster.endpoint, transport, where)
        try:
            status = routes.STATUS.call(transport)
        except ClientError as error:
            self._found.append(cluster.no_status(error))
            return
        known = (each for each in status["controllers"] if each.get("raft"))
        self._members = {each["name"]: Addresses(each["url"], each["raft"], each["link"]) for each in known}
        self._checks["the cluster"] = lambda: cluster.overview(status, routes.WORKERS.call(transport)["workers"])
        self._checks["a trial job"] = partial(cluster.trial, transport)
        if any(each.run_as == "submitter" and not each.login_only for each in self._workers.values()):
            self._checks["users' accounts"] = lambda: host.accounts(cluster.users(transport))
