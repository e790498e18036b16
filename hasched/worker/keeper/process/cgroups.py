"""Control groups, version 2: one for each attempt, under a cgroup that has been delegated to the worker.

    ROOT/daemons             whatever was in ROOT, since a cgroup that hands controllers down may hold no process
    ROOT/TOKEN-jobs          the *pool*: all of one worker's jobs, bounded by what it offers
    ROOT/TOKEN-jobs/E.J.A    an attempt, by epoch, job and number, bounded by what it asked for

The files belong to the worker, so another user's job can neither change its limits nor leave. Only the controllers
that are there are used.
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from hasched.worker.keeper.process import disks, procfs

DAEMONS = "daemons"
CONTROLLERS = ("memory", "cpuset", "cpu", "pids", "io")


@dataclass(frozen=True, slots=True)
class Bounds:
    """Zero is no bound."""

    mem_mb: int = 0
    cpus: int = 1
    cores: tuple[int, ...] = ()
    processes: int = 0
    read_rate: int = 0
    write_rate: int = 0
    """Bytes a second, on each disk."""


class Cgroup:
    def __init__(self, path: Path, controllers: frozenset[str] = frozenset()) -> None:
        self.path = path
        self.controllers = controllers

    def limit(self, bounds: Bounds) -> None:
        """Raises `OSError`."""
        if bounds.mem_mb and "memory" in self.controllers:
            self._write("memory.max", bounds.mem_mb << 20)
            # The file is absent where swap is not accounted.
            with contextlib.suppress(OSError):
                self._write("memory.swap.max", 0)
        if bounds.cores:
            self.bind(bounds.cores)
        if "cpu" in self.controllers:
            self._write("cpu.weight", max(1, min(10_000, 10 * bounds.cpus)))
        if bounds.processes and "pids" in self.controllers:
            self._write("pids.max", bounds.processes)
        if (bounds.read_rate or bounds.write_rate) and "io" in self.controllers:
            rates = f"rbps={bounds.read_rate or 'max'} wbps={bounds.write_rate or 'max'}"
            for disk in disks.every_disk():
                # A drive with no medium, or a hidden path to a disk, takes no limit.
                with contextlib.suppress(OSError):
                    self._write("io.max", f"{disk} {rates}")

    def bind(self, cores: tuple[int, ...]) -> None:
        if "cpuset" in self.controllers:
            self._write("cpuset.cpus", ",".join(map(str, cores)))

    def members(self) -> list[int]:
        # Its own are read even where the keeper has no descriptor left for a listing.
        found = [self._read("cgroup.procs"), *(procfs.read(f"{each}/cgroup.procs") for each in self._folders()[:-1])]
        return [int(pid) for text in found for pid in text.split()]

    def kill(self) -> None:
        """Kernels before 5.14 lack the file, so callers signal the members as well."""
        with contextlib.suppress(OSError):
            self._write("cgroup.kill", 1)

    def freeze(self, frozen: bool) -> bool:
        """Whether it could be done. No signal thaws a frozen process, though a fatal one ends it."""
        try:
            self._write("cgroup.freeze", int(frozen))
        except OSError:
            return False
        return True

    def memory(self) -> int:
        """Bytes in use, less the page cache."""
        numbers = self._numbers("memory.stat")
        return numbers.get("anon", 0) + numbers.get("shmem", 0)

    def shared_memory(self) -> int:
        return self._numbers("memory.stat").get("shmem", 0)

    def memory_in_files(self) -> int:
        """At least this many bytes are in a tmpfs and mapped by no process, and would stay if all were killed."""
        numbers = self._numbers("memory.stat")
        return max(0, numbers.get("shmem", 0) - numbers.get("file_mapped", 0))

    def most_memory(self) -> int | None:
        """The most bytes that it ever had, with the page cache. Unknown before Linux 5.19."""
        return int(text) if (text := self._read("memory.peak")) else None

    def oom_kills(self) -> int:
        """How many of its processes the kernel has killed, for whichever limit."""
        return self._numbers("memory.events").get("oom_kill", 0)

    def reached_memory_limit(self) -> bool:
        """Its own, and not the pool's or the host's."""
        return bool(self._numbers("memory.events").get("oom"))

    def times_full(self) -> int:
        """How often it has reached its own limit, leaving out the cgroups in it."""
        return self._numbers("memory.events.local").get("oom", 0)

    def was_refused_a_process(self) -> bool:
        return bool(self._numbers("pids.events").get("max"))

    def cpu_seconds(self) -> float:
        return self._numbers("cpu.stat").get("usage_usec", 0) / 1e6

    def disk_bytes(self) -> list[tuple[int, int]]:
        """Read and written, for each disk that it has used."""
        found = []
        for disk, *words in map(str.split, self._read("io.stat").decode().splitlines()):
            fields = dict(word.partition("=")[::2] for word in words)
            if not disks.is_stacked(disk):
                found.append((int(fields.get("rbytes", 0)), int(fields.get("wbytes", 0))))
        return found

    def remove(self) -> None:
        for folder in self._folders():
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _folders(self) -> list[str]:
        """Its own comes last. Most have no other, as the count of links shows without a listing of their many files."""
        with contextlib.suppress(OSError):
            if os.stat(self.path).st_nlink == 2:
                return [str(self.path)]
        return [folder for folder, _, _ in os.walk(self.path, topdown=False)]

    def _write(self, name: str, value: object) -> None:
        procfs.write(f"{self.path}/{name}", value)

    def _read(self, name: str) -> bytes:
        return procfs.read(f"{self.path}/{name}")

    def _numbers(self, name: str) -> dict[str, int]:
        return procfs.numbers(f"{self.path}/{name}")


def enter(path: str) -> None:
    procfs.write(f"{path}/cgroup.procs", os.getpid())


class Hierarchy:
    def __init__(self, root: Path, prefix: str) -> None:
        """`prefix` tells this worker's cgroups from those of another under the same root. Raises `OSError`."""
        self.root = root
        self._prefix = prefix
        self._pool_bounds: Bounds | None = None
        offered = (root / "cgroup.controllers").read_text().split()
        self.controllers = frozenset(name for name in CONTROLLERS if name in offered)
        self.pool = Cgroup(root / f"{prefix}-jobs", self.controllers)
        self._hand_down_from_root()

    def bound_pool(self, of_all: Bounds) -> None:
        """Raises `OSError`."""
        if not self.pool.path.exists():
            self._hand_down_from_root()
            self.pool.path.mkdir()
            self._pool_bounds = None
        if of_all != self._pool_bounds:
            self._hand_down(self.pool.path)
            self.pool.limit(of_all)
            self._pool_bounds = of_all

    def create(self, name: str, bounds: Bounds, of_all: Bounds) -> Cgroup:
        """Raises `OSError`."""
        self.bound_pool(of_all)
        group = Cgroup(self.pool.path / name, self.controllers)
        group.path.mkdir(exist_ok=True)
        try:
            group.limit(bounds)
        except OSError:
            group.remove()
            raise
        return group

    def existing(self) -> list[Cgroup]:
        """All that a keeper of this folder has made directly under the root."""
        return [Cgroup(path) for path in self.root.glob(f"{self._prefix}-*")]

    def most_processes(self) -> list[int]:
        """The bounds of the root and of the cgroups above it."""
        texts = (procfs.read(f"{folder}/pids.max").strip() for folder in (self.root, *self.root.parents))
        return [int(text) for text in texts if text.isdigit()]

    def _hand_down_from_root(self) -> None:
        if self.controllers and (residents := (self.root / "cgroup.procs").read_text().split()):
            (self.root / DAEMONS).mkdir(exist_ok=True)
            for pid in residents:
                with contextlib.suppress(ProcessLookupError):
                    (self.root / DAEMONS / "cgroup.procs").write_text(pid)
        self._hand_down(self.root)

    def _hand_down(self, path: Path) -> None:
        if self.controllers:
            (path / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in sorted(self.controllers)))
