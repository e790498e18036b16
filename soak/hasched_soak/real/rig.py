"""A local cluster whose every connection runs through the harness's network, and whose processes the harness starts.

    FOLDER/cluster/      the nodes' folders, as `hasched up` makes them
    FOLDER/logs/         what each node wrote, with the harness's own notes in `harness.log`
    FOLDER/jobs/         the jobs' script and their marks
    FOLDER/recordings/   the schedulers' recordings, saved before a disk is wiped

A daemon that ends unasked, or logs a traceback, is a finding whatever the faults.
"""

import asyncio
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar

import tomli_w

from hasched.deploy.local import HOST, LocalCluster
from hasched.model.tomlfile import read_document
from hasched.node.datadir import running_pid, write_file
from hasched.scheduler import recording
from hasched_soak.clients import ApiRequest, Json, NoAnswer
from hasched_soak.evidence import Promise, Site, Violation
from hasched_soak.real import launcher, probes
from hasched_soak.real.gateway import HttpGateway
from hasched_soak.real.jobs import MarkingJobs
from hasched_soak.real.network import ProxyNetwork
from hasched_soak.real.processes import Processes, send
from hasched_soak.workload import config_text

T = TypeVar("T")

MEM_MB = 65_536
"""What each worker offers."""
CLIENT = "client"
"""The node from which the load comes."""
PATIENCE = 90.0
"""For anything that takes a working cluster a few seconds."""
CLIENT_TIMEOUT = 4.0
OBSERVER_TIMEOUT = 30.0
POLL_SECONDS = 0.1
MISMATCH = "differs from this controller"
_TRACEBACK = "Traceback (most recent call last)"


class Broken(Exception):
    """The cluster did not do what it must, and the case cannot go on."""

    def __init__(self, promise: Promise, rule: str, detail: str) -> None:
        super().__init__(detail)
        self.promise, self.rule = promise, rule


async def until(
    what: str, probe: Callable[[], Awaitable[T | None]], promise: Promise = "P8", seconds: float = PATIENCE
) -> T:
    """The probe's first result that is true."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not (result := await probe()):
                await asyncio.sleep(POLL_SECONDS)
            return result
    raise Broken(promise, "waited_in_vain", f"{seconds:g} s were not enough for {what}")


def clean_environment(*, released: bool = False) -> dict[str, str]:
    """Nothing in it leads to another cluster, nor the last release's interpreter to this tree."""
    prefixes = ("HASCHED_", "PYTHONPATH") if released else ("HASCHED_",)
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


class Rig:
    """The nodes of one cluster, with the means to start, stop and observe each.

    A node is started through a script that stands for its host's Python, and so are its scheduler and its keeper. The
    script decides which release they run, so writing it again is what an install is on a real host.
    """

    _stack: AsyncExitStack
    processes: Processes

    def __init__(self, folder: Path, site: Site, bugs: Sequence[str], released: Path | None) -> None:
        self.folder, self.site = folder, site
        self.nodes = (*site.controllers, *site.workers)
        self.spare = f"c{len(site.controllers) + 1}"
        """A controller that is a member only while a fault has added it."""
        self.network = ProxyNetwork()
        self.jobs = MarkingJobs(folder / "jobs")
        self.now = self.jobs.now
        self.settings: dict[str, Json] = {name: {} for name in (*self.nodes, self.spare)}
        """Laid over the rig's own at a node's next start."""
        self.bugs = {name: list(bugs) for name in self.settings}
        self.expected_errors: list[str] = []
        """A traceback that ends in one of these is no finding, nor is a mismatch if `MISMATCH` is here."""
        self._findings: list[Violation] = []
        self._daemons: dict[str, tuple[int, asyncio.Future[int]]] = {}
        self._may_end: set[int] = set()
        self._logs_read: dict[Path, int] = {}
        self._numbers = count(1)
        self._released = set(self.nodes if released else ())
        self.runs_release: set[str] = set()
        """The nodes whose latest process is of the last release."""
        self._released_segments: set[Path] = set()
        for name in ("logs", "clocks", "pythons", "recordings", "cluster", "commands"):
            (folder / name).mkdir(mode=0o700)
        for name in self.settings:
            (folder / "clocks" / name).write_bytes(launcher.SKEW.pack(0))
            self._write_python(name, str(released or sys.executable))

    @classmethod
    @asynccontextmanager
    async def running(
        cls, folder: Path, site: Site, bugs: Sequence[str] = (), released: Path | None = None
    ) -> AsyncIterator["Rig"]:
        """Bootstraps and starts a cluster in an empty folder. However it is left, no process stays.

        With `released`, the interpreter of the last release, that release makes the cluster and runs every node.
        """
        rig = cls(folder, site, bugs, released)
        async with AsyncExitStack() as rig._stack:
            rig._stack.push_async_callback(rig.network.close)
            rig.processes = Processes()
            try:
                await rig.adopt(await rig._bootstrap(released))
                await asyncio.gather(*map(rig.start, rig.nodes))
                await rig.settled()
                yield rig
            finally:
                rig._may_end.update(pid for pid, _ in rig._daemons.values())
                rig.processes.close()

    async def _bootstrap(self, released: Path | None) -> LocalCluster:
        folder, config = self.folder / "cluster", self.folder / "config.toml"
        if released is None:
            return LocalCluster.bootstrap(folder, None, config_text(self.site), "the soak config")
        config.write_text(config_text(self.site))
        for words in (("up", "--workers", "0", "--config", str(config)), ("down",)):
            argv = [str(released), "-P", "-m", "hasched", *words, "--dir", str(folder)]
            out = self.folder / "commands" / f"{words[0]}.out"
            code, errors = await self.processes.run(argv, clean_environment(released=True), out)
            if code:
                raise Broken("run", "cannot_start", f"`hasched {words[0]}` of the last release failed: {errors}")
        cluster = LocalCluster.open(folder)
        assert cluster is not None
        return cluster

    async def adopt(self, cluster: LocalCluster) -> None:
        """From now on the controllers are those of this cluster. The workers keep their folders."""
        self.cluster = cluster
        self.token = str(read_document(cluster.folder / "client.toml")["token"])
        self.spare_ports = cluster.free_ports()
        self._ports = ports = cluster.layout.ports | {self.spare: self.spare_ports}
        proxied = {name: f"http://{await self.network.route(CLIENT, name, ports[name][0])}" for name in ports}
        self.gateway = HttpGateway(proxied, self.token, CLIENT_TIMEOUT)
        direct = {name: cluster.addresses(each)["url"] for name, each in self._ports.items()}
        self.observer = HttpGateway(direct, self.token, OBSERVER_TIMEOUT)
        self._stack.push_async_callback(self.gateway.close)
        self._stack.push_async_callback(self.observer.close)

    def home(self, node: str) -> Path:
        return self.cluster.folder / node

    def note(self, text: str) -> None:
        stamp = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._log("harness", f"{stamp} note    harness [{self.now():.2f}] {text}\n".encode())

    def log_of(self, node: str) -> str:
        return (self.folder / "logs" / f"{node}.log").read_text(errors="replace")

    def _log(self, name: str, data: bytes) -> None:
        with (self.folder / "logs" / f"{name}.log").open("ab") as file:
            file.write(data)

    # Processes

    def pid(self, node: str) -> int | None:
        pid, ended = self._daemons.get(node, (None, None))
        return None if ended is None or ended.done() else pid

    def keeper_pid(self, worker: str) -> int | None:
        return running_pid(self.home(worker), "keeper.pid")

    async def start(self, node: str) -> None:
        """Returns once the node answers, or for a worker once it has a keeper."""
        if self.pid(node) is None:
            await self.launch(node)

        async def is_up() -> object:
            if self.pid(node) is None:
                raise Broken("P8", "cannot_start", f"{node} ended at its start: {self.log_of(node)[-300:]}")
            if node not in self.site.workers:
                return await self.health(node)
            return running_pid(self.home(node)) and self.keeper_pid(node)

        await until(f"{node} to start", is_up)

    async def launch(self, node: str) -> "asyncio.Future[int]":
        role = "worker" if node in self.site.workers else "controller"
        self.cluster.equip(node)
        settings = await (self._controller_settings if role == "controller" else self._worker_settings)(node)
        common = {"name": node, "pin_addresses": True}
        (self.home(node) / f"{role}.toml").write_text(tomli_w.dumps(common | settings | self.settings[node]))
        python, released = str(self.folder / "pythons" / node), node in self._released
        self.runs_release = self.runs_release | {node} if released else self.runs_release - {node}
        env = clean_environment(released=released) | {
            launcher.CLOCK: str(self.folder / "clocks" / node),
            launcher.PYTHON: python,
            launcher.BUGS: "" if released else ",".join(self.bugs[node]),
        }
        argv = [python, "-P", "-m", "hasched", role, "--dir", str(self.home(node))]
        pid, ended = self._daemons[node] = self.processes.start(argv, env, partial(self._log, node))
        ended.add_done_callback(lambda _: self._ended(node, pid, ended.result()))
        return ended

    def install_checkout(self, node: str) -> None:
        """What the node starts from now on is of this tree. What it is running goes on."""
        if node in self._released:
            self._released.remove(node)
            self._released_segments.update(recording.segments(self.home(node) / recording.FOLDER))
            self._write_python(node, sys.executable)

    def _write_python(self, node: str, python: str) -> None:
        script = f'#!/bin/sh\nexec {shlex.quote(python)} -P -m {launcher.__name__} "$@"\n'
        write_file(self.folder / "pythons" / node, script, 0o700)

    def let_end(self, node: str) -> "asyncio.Future[int]":
        """The end of the node's present process is expected."""
        pid, ended = self._daemons[node]
        self._may_end.add(pid)
        return asyncio.shield(ended)

    async def stop(self, node: str, number: int = signal.SIGKILL) -> None:
        ended = self.let_end(node)
        send([self.pid(node)], number)
        try:
            await asyncio.wait_for(ended, PATIENCE)
        except TimeoutError:
            raise Broken("P8", "cannot_stop", f"{node} did not end on signal {number}") from None

    def _ended(self, node: str, pid: int, code: int) -> None:
        if pid not in self._may_end:
            detail = f"{node} ended by itself with exit code {code}: {self.log_of(node)[-300:]}"
            self._findings.append(Violation("run", "daemon_ended", detail, self.now()))

    async def command(self, *words: str) -> tuple[int, str, str]:
        """Runs `hasched WORDS` as an admin would. Returns its exit code, output and errors."""
        env = clean_environment() | {"HASCHED_CONFIG": str(self.cluster.folder / "client.toml")}
        env |= dict.fromkeys(("XDG_STATE_HOME", "XDG_CACHE_HOME"), str(self.folder / "commands"))
        out = self.folder / "commands" / f"{next(self._numbers)}.out"
        code, errors = await self.processes.run([sys.executable, "-P", "-m", "hasched", *words], env, out)
        return code, out.read_text(errors="replace"), errors

    async def _controller_settings(self, node: str) -> Json:
        """Each lists the site's controllers, as at bootstrap. The others dial the spare directly."""
        members = {}
        for name in dict.fromkeys((*self.site.controllers, node)):
            _, raft, link = self._ports[name]
            members[name] = self.cluster.addresses(self._ports[name])
            for kind, port in (("raft", raft), ("link", link)):
                members[name][kind] = f"{HOST}:{port}" if name == node else await self.network.route(node, name, port)
        # Frequent snapshots and a short log make every lagging member catch up from a snapshot.
        storage = {"snapshot_interval": 0.5, "log_tail": 50}
        added = {"added": {node: version}} if (version := self.cluster.layout.added.get(node)) else {}
        return {"cluster_id": self.cluster.layout.cluster_id, "members": members} | storage | added

    async def _worker_settings(self, node: str) -> Json:
        links = [await self.network.route(node, name, ports[2]) for name, ports in self._ports.items()]
        offer = {"cpus": self.site.cpus, "gpus": self.site.gpus, "mem": f"{MEM_MB}M", "numa": 1, "address": HOST}
        scratch = self.folder / "scratch" / node
        scratch.mkdir(parents=True, exist_ok=True)
        return {"controllers": links, "run_as": "self", "cgroup": "off", "scratch_dir": str(scratch)} | offer

    # Disks and clocks

    def lever(self, controller: str, ending: str) -> Path:
        """See `probes.py`."""
        return (self.folder / "clocks" / controller).with_suffix(ending)

    def set_skew(self, node: str, seconds: float) -> None:
        with (self.folder / "clocks" / node).open("r+b") as file:
            file.write(launcher.SKEW.pack(seconds))

    def wipe(self, node: str) -> None:
        self.save_recording(node)
        self._released_segments -= set(recording.segments(self.home(node) / recording.FOLDER))
        self._collect_keeper_log(node)
        self._logs_read.pop(self.home(node) / "keeper.log", None)
        doomed = self.home(node).rename(self.folder / f"wiped{next(self._numbers)}")
        shutil.rmtree(doomed, ignore_errors=True)

    def save_recording(self, node: str) -> None:
        """But for what the last release recorded, since no promise says that this tree decides as that did."""
        found = [] if node in self._released else recording.segments(self.home(node) / recording.FOLDER)
        if segments := [each for each in found if each not in self._released_segments]:
            path = self.folder / "recordings" / f"{node}-{next(self._numbers)}.rec"
            path.write_bytes(b"".join(segment.read_bytes() for segment in segments))

    # Observing, which bypasses the network and its faults

    async def health(self, controller: str) -> Json | None:
        with suppress(NoAnswer, TimeoutError):
            async with asyncio.timeout(1):
                return (await self.observer.send(controller, ApiRequest("GET", "/healthz"))).body
        return None

    async def leadership(self) -> tuple[str | None, int]:
        """Who says that it leads, in the latest term."""
        views = await asyncio.gather(*map(self.health, self.cluster.controllers))
        leaders = [
            (view["term"], view["name"]) for view in views if view and view["role"] == "leader" and view["ready"]
        ]
        return (max(leaders)[1], max(leaders)[0]) if leaders else (None, 0)

    async def leader(self) -> str:
        async def probe() -> str | None:
            return (await self.leadership())[0]

        return await until("an election", probe)

    async def ask(self, method: str, path: str, body: Json | None = None, /, **query: str) -> Json:
        """The leader's successful answer. It is tried again, under one key, while the cluster is unavailable."""
        request = ApiRequest(method, path, body, query, "" if method == "GET" else f"observer{next(self._numbers)}")

        async def probe() -> list[Json] | None:
            with suppress(NoAnswer):
                status, answer = await self.observer.send(await self.leader(), request)
                if status < 300:
                    return [answer]
                if status not in (429, 503):
                    raise Broken("run", "bad_answer", f"{method} {path} was answered with {status}: {answer}")
            return None

        return (await until(f"an answer to {method} {path}", probe))[0]

    async def rejoined(self, controller: str) -> None:
        async def probe() -> bool:
            view = await self.health(controller)
            return bool(view and view["ready"] and view["role"] in ("leader", "follower"))

        await until(f"{controller} to rejoin", probe)

    async def settled(self) -> None:
        """Waits until every node takes part again."""
        await asyncio.gather(*map(self.rejoined, self.site.controllers))
        for name in self.site.workers:
            await self.worker_is(name, "up")

    async def worker_is(self, name: str, state: str) -> Json:
        async def probe() -> Json | None:
            views = (await self.ask("GET", "/v1/workers", search=name))["workers"]
            fits = (view for view in views if view["state"] == state and (view["connected"] or state != "up"))
            return next(fits, None)

        return await until(f"{name} to be {state}", probe)

    def take_findings(self) -> list[Violation]:
        """What went wrong in the daemons since the last call."""
        for worker in self.site.workers:
            self._collect_keeper_log(worker)
        for path in sorted((self.folder / "logs").glob("*.log")):
            text = self._unread(path).decode(errors="replace")
            # The odd one out resyncs by itself, after which the digests would show nothing.
            if MISMATCH in text and MISMATCH not in self.expected_errors:
                self._findings.append(Violation("P6", "mismatch", f"logs/{path.name} tells of replicas that differ"))
            for promise, rule, detail in re.findall(rf"{probes.BREACH} (\w+) (\w+) (.*)", text):
                self._findings.append(Violation(promise, rule, detail[:1000], self.now()))
            for trace in text.split(_TRACEBACK)[1:]:
                # One that is part of a log message has its line ends escaped.
                lines = trace.replace("\\n", "\n").splitlines()[1:]
                error = next((line for line in lines if not line.startswith(" ")), "")
                if not error.endswith(tuple(self.expected_errors)):
                    self._findings.append(Violation("run", "traceback", f"in logs/{path.name}: {error[:300]}"))
        findings, self._findings = self._findings, []
        return findings

    def _collect_keeper_log(self, node: str) -> None:
        if (path := self.home(node) / "keeper.log").exists():
            self._log(f"{node}-keeper", self._unread(path))

    def _unread(self, path: Path) -> bytes:
        with path.open("rb") as file:
            file.seek(self._logs_read.get(path, 0))
            data = file.read()
            self._logs_read[path] = file.tell()
        return data
