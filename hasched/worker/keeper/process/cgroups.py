"""Control groups, version 2: one for each attempt, under a cgroup that has been delegated to the worker.

A cgroup that hands controllers to its children may hold no process itself, so the agent and the keeper move to a leaf
named `daemons`. Only the controllers that are there are used; without `memory`, the keeper polls instead.
"""

import contextlib
import os
from pathlib import Path

from hasched.worker.keeper.process import procfs

DAEMONS = "daemons"
CONTROLLERS = ("memory", "cpuset", "cpu")


class Cgroup:
    def __init__(self, path: Path, controllers: frozenset[str] = frozenset()) -> None:
        self.path = path
        self.limits_memory = "memory" in controllers

    def members(self) -> list[int]:
        found = [self._read("cgroup.procs")]
        found += [procfs.read(f"{folder}/cgroup.procs") for folder, _, _ in os.walk(self.path)][1:]
        return [int(pid) for text in found for pid in text.split()]

    def kill(self) -> None:
        """Kernels before 5.14 lack the file, so callers signal the members as well."""
        with contextlib.suppress(OSError):
            (self.path / "cgroup.kill").write_text("1")

    def memory(self) -> int:
        """Bytes in use, less the page cache."""
        numbers = self._numbers("memory.stat")
        return numbers.get("anon", 0) + numbers.get("shmem", 0)

    def cpu_seconds(self) -> float:
        return self._numbers("cpu.stat").get("usage_usec", 0) / 1e6

    def ran_out_of_memory(self) -> bool:
        """At its own limit. A kill by the host's shortage counts `oom_kill` alone."""
        numbers = self._numbers("memory.events")
        return bool(numbers.get("oom") and numbers.get("oom_kill"))

    def remove(self) -> None:
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _read(self, name: str) -> bytes:
        return procfs.read(f"{self.path}/{name}")

    def _numbers(self, name: str) -> dict[str, int]:
        return {words[0].decode(): int(words[1]) for words in map(bytes.split, self._read(name).splitlines())}


class Hierarchy:
    def __init__(self, root: Path, prefix: str) -> None:
        """`prefix` tells this worker's cgroups from those of another under the same root. Raises `OSError`."""
        self.root = root
        self._prefix = prefix
        offered = (root / "cgroup.controllers").read_text().split()
        self.controllers = frozenset(name for name in CONTROLLERS if name in offered)
        if self.controllers:
            if residents := (root / "cgroup.procs").read_text().split():
                (root / DAEMONS).mkdir(exist_ok=True)
                for pid in residents:
                    with contextlib.suppress(ProcessLookupError):
                        (root / DAEMONS / "cgroup.procs").write_text(pid)
            (root / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in sorted(self.controllers)))

    def create(self, name: str, mem_mb: int, cpus: int, cores: tuple[int, ...]) -> Cgroup:
        path = self.root / f"{self._prefix}-{name}"
        path.mkdir(exist_ok=True)
        group = Cgroup(path, self.controllers)
        try:
            if mem_mb and "memory" in self.controllers:
                (path / "memory.max").write_text(str(mem_mb << 20))
                (path / "memory.oom.group").write_text("1")
                # The file is absent where swap is not accounted.
                with contextlib.suppress(OSError):
                    (path / "memory.swap.max").write_text("0")
            if cores and "cpuset" in self.controllers:
                (path / "cpuset.cpus").write_text(",".join(map(str, cores)))
            if "cpu" in self.controllers:
                (path / "cpu.weight").write_text(str(max(1, min(10_000, 10 * cpus))))
        except OSError:
            group.remove()
            raise
        return group

    def existing(self) -> list[Cgroup]:
        return [Cgroup(path) for path in self.root.glob(f"{self._prefix}-*")]
