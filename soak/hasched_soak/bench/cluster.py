"""A local cluster with default settings, made for one benchmark, and the meters that watch its processes."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil

from hasched.deploy.local import CONTROLLERS, LocalCluster
from hasched.model.api import MAX_BATCH
from hasched.model.tomlfile import read_document
from hasched.node.datadir import running_pid
from hasched_soak.bench import wire
from hasched_soak.bench.figures import ROLES, Spoiled, require
from hasched_soak.real.processes import PR_SET_CHILD_SUBREAPER, descendants, send

T = TypeVar("T")

HASCHED = (sys.executable, "-P", "-m", "hasched")
SLOTS = 16
PATIENCE = 600.0
BATCH_CLIENTS = 4
CALM_CORES = 0.1
CALM_SECONDS = 0.3
_CPU_CLOCK = 2


def until(condition: Callable[[], T | None], what: str, pause: float = 0.02) -> T:
    """The first true value. A controller that does not answer, or declines, is asked again."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(OSError, wire.Declined):
            if value := condition():
                return value
        time.sleep(pause)
    raise Spoiled(f"waited {PATIENCE:.0f} s in vain for {what}")


def cpu_seconds(pid: int | None) -> float:
    """Of all its threads, from the process's own clock, since /proc counts in steps of 10 ms."""
    with suppress(OSError):
        return time.clock_gettime(~pid << 3 | _CPU_CLOCK) if pid else 0.0
    return 0.0


class BenchCluster:
    def __init__(self, local: LocalCluster, env: dict[str, str]) -> None:
        self.folder, self.local, self.env = local.folder, local, env
        self._token = read_document(self.folder / "client.toml")["token"]
        self._started: list[subprocess.Popen[bytes]] = []
        self.leader = CONTROLLERS[0]
        self.settle()

    @property
    def followers(self) -> list[str]:
        return [name for name in CONTROLLERS if name != self.leader]

    def port(self, name: str = "") -> int:
        return self.local.layout.ports[name or self.leader][0]

    def request(self, method: str, path: str, body: object = None) -> bytes:
        return wire.request(self._token, method, path, body)

    def submission(self, *jobs: object) -> bytes:
        return self.request("POST", "/v1/jobs", {"jobs": jobs})

    def call(self, method: str, path: str, body: object = None, to: str = "") -> Any:
        with wire.BareConnection(self.port(to)) as connection:
            return connection.ask(self.request(method, path, body))

    def submit(self, messages: Iterable[bytes], clients: int) -> list[int]:
        ids = [each for answer in wire.flood(self.port(), messages, clients) for each in answer["ids"]]
        require(len(set(ids)) == len(ids), "an id was given out twice")
        return ids

    def submit_batches(self, count: int, job: Callable[[int], object]) -> list[int]:
        spans = (range(first, min(first + MAX_BATCH, count)) for first in range(0, count, MAX_BATCH))
        return self.submit((self.submission(*map(job, span)) for span in spans), BATCH_CLIENTS)

    def wait(self, ids: Sequence[int], event: str = "ended") -> None:
        body = {"ids": ids, "until": event}
        until(lambda: self.call("POST", "/v1/jobs/wait", body)["finished"], f"jobs to have {event}")

    def occupy(self, user: str = "") -> None:
        """Takes every slot, so that further jobs stay pending though they fit."""
        body = {"jobs": [{"command": ["sleep", "86400"], "cpus": SLOTS, "cwd": "/"}], "user": user}
        self.wait(self.submit([self.request("POST", "/v1/jobs", body)], 1), "started")

    def expect(self, **counts: int) -> None:
        """Checks that these are all the jobs that there are, by state."""
        found = {state: count for state, count in self.call("GET", "/v1/status")["jobs"].items() if count}
        require(found == counts, f"the cluster has the jobs {found}, not {counts}")

    def health(self, name: str) -> Any:
        return self.call("GET", "/healthz", to=name)

    def term(self) -> int:
        return max(int(until(partial(self.health, name), f"{name} to answer")["term"]) for name in CONTROLLERS)

    def catch_up(self, name: str) -> None:
        """Waits until this controller is ready, and has applied what the leader had at the call."""
        wanted = self.health(self.leader)["applied"]
        until(lambda: (seen := self.health(name))["ready"] and seen["applied"] >= wanted, f"{name} to catch up")

    def settle(self) -> None:
        """Waits for a leader, for its followers, and for the work in the background to end."""
        self.leader = until(lambda: self.call("GET", "/v1/status")["leader"], "a leader")
        for name in self.followers:
            self.catch_up(name)
        until(self._is_calm, "the cluster to come to rest")

    def _is_calm(self) -> bool:
        meter = CpuMeter(self)
        time.sleep(CALM_SECONDS)
        return sum(meter.cpu_ms(1).values()) < 1000 * CALM_CORES * CALM_SECONDS

    def pid(self, name: str) -> int | None:
        return self.local.pid(name)

    def scheduler_pid(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return int((self.folder / name / "scheduler.pid").read_text())
        return None

    def keeper_pid(self) -> int | None:
        return running_pid(self.folder / "w1", "keeper.pid")

    def memory(self) -> int:
        """Resident bytes of the leader and its scheduler."""
        pids = self.pid(self.leader), self.scheduler_pid(self.leader)
        return sum(psutil.Process(pid).memory_info().rss for pid in pids if pid)

    def kill(self, name: str) -> None:
        send([self.pid(name)], signal.SIGKILL)
        until(lambda: self.pid(name) is None, f"{name} to end")

    def start(self, name: str) -> None:
        self.local.wait_for_ports(name)
        self._started.append(self.local.start(name))


class CpuMeter:
    """The time, and each role's CPU time, since it was made. No process may be replaced meanwhile."""

    def __init__(self, cluster: BenchCluster) -> None:
        self._keeper = cluster.keeper_pid()
        self._pids: dict[str, list[int | None]] = {
            "leader": [cluster.pid(cluster.leader)],
            "followers": [cluster.pid(name) for name in cluster.followers],
            "schedulers": [cluster.scheduler_pid(name) for name in CONTROLLERS],
            "agent": [cluster.pid("w1")],
            "keeper": [self._keeper],
            "generator": [os.getpid()],
        }
        self._before = self._read()
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def cpu_ms(self, operations: float) -> dict[str, float]:
        now = self._read()
        return {role: 1000 * (now[role] - self._before[role]) / operations for role in ROLES}

    def _read(self) -> dict[str, float]:
        spent = {role: sum(map(cpu_seconds, pids)) for role, pids in self._pids.items()}
        return spent | {"jobs": _cpu_seconds_below(self._keeper) if self._keeper else 0.0}


def _cpu_seconds_below(pid: int) -> float:
    """Of all that it has started, whether that still runs or not."""
    spent = 0.0
    for each in (pid, *descendants(pid)):
        with suppress(psutil.NoSuchProcess):
            reaped = psutil.Process(each).cpu_times()
            spent += reaped.children_user + reaped.children_system + (cpu_seconds(each) if each != pid else 0.0)
    return spent


@contextmanager
def local_cluster(config: str = "", bootstrap: Callable[[Path], None] | None = None) -> Iterator[BenchCluster]:
    """In a temporary folder, in which `bootstrap` may make it. However it is left, no process or file stays behind."""
    # Daemons that detach become this process's children, so that none can get away.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Settings stay at their defaults, and modules are compiled once, as in an installed package.
    for name in [name for name in os.environ if name.startswith(("HASCHED_", "PYTHONDONTWRITEBYTECODE"))]:
        del os.environ[name]
    folder = Path(tempfile.mkdtemp(prefix="hasched-bench-"))
    try:
        options = ["--dir", str(folder), "--cpus", str(SLOTS)]
        if bootstrap:
            bootstrap(folder)
        if config:
            (folder / "config.toml").write_text(config)
            options += ["--config", str(folder / "config.toml")]
        up = subprocess.run([*HASCHED, "up", *options], capture_output=True, text=True, check=False)
        local = LocalCluster.open(folder)
        if up.returncode or local is None:
            raise Spoiled(f"the cluster did not start: {up.stderr.strip()}")
        yield BenchCluster(local, os.environ | {"HASCHED_CONFIG": str(folder / "client.toml")})
    finally:
        # A second Ctrl-C waits until all is gone.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        _end_processes(folder)
        shutil.rmtree(folder, ignore_errors=True)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _end_processes(folder: Path) -> None:
    if local := LocalCluster.open(folder):
        send(map(local.pid, local.nodes), signal.SIGKILL)
        # Only a keeper that is asked to end removes its jobs' cgroups.
        local.end([("w1", "keeper.pid")])
    while left := descendants(os.getpid()):
        send(left, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.wait()
