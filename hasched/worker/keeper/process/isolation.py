"""Gives each attempt what it was allocated on this host, and keeps it to that.

`confine` runs before an attempt's first process. It notes in the process tree the cgroup, the cores, the keyring and
the OOM score that each new process takes on, and `release` gives them back. What the kernel cannot enforce here, the
sampler enforces by polling where it can, and `unenforced` says so.
"""

import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable

from hasched.model.launch import Assignment
from hasched.worker.keeper.process import crowding, devices, keyring, memory, procfs
from hasched.worker.keeper.process.cgroups import Bounds, Hierarchy
from hasched.worker.keeper.process.cores import Binding, Cores, CoreTable, Marks, nodes_of
from hasched.worker.keeper.process.delegation import NoCgroup, open_hierarchy
from hasched.worker.keeper.process.promises import Promises
from hasched.worker.keeper.process.tracking import ProcessTree
from hasched.worker.keeper.protocol import KeeperSettings

LEAST_PROCESSES = 1024
PROCESSES_PER_CPU = 8192
JOBS_PART = 0.75
"""Of the processes that the host can have. The rest is for the system."""
LEAST_RATE = 4096
LATELY = 5.0
SPREAD_EVERY = 2.0

_POLLED = {"memory": "memory", "cpuset": "CPU binding", "pids": "processes"}
"""What the sampler takes over from a missing controller."""


class Isolation:
    """Knows which cores and cgroups each attempt has, from `confine` until `release`."""

    def __init__(self, settings: KeeperSettings, token: str) -> None:
        """Raises `Invalid` where the settings name a cgroup that cannot be used."""
        self.hierarchy: Hierarchy | None = None
        try:
            self.hierarchy = open_hierarchy(settings.cgroup, token)
            self._no_filter = devices.refusal()
        except NoCgroup as error:
            self._no_cgroup = self._no_filter = str(error)
        self.controllers = self.hierarchy.controllers if self.hierarchy else frozenset()
        self._jobs: dict[ProcessTree, tuple[Assignment, Binding | None]] = {}
        self._oom_kills, self._counted_at, self._oom_killed_at = 0, -math.inf, -math.inf
        self._suspended: set[ProcessTree] = set()
        self.promises = Promises(
            settings, self.hierarchy.pool if self.hierarchy and "memory" in self.controllers else None
        )
        self._marks = Marks()
        self._spread_at = -math.inf
        self._core_times: dict[int, crowding.CoreUse] = {}
        self._cpu_seen: dict[ProcessTree, tuple[Cores, float]] = {}
        self._table: CoreTable[ProcessTree] = CoreTable({}, self._marks.busy)
        kernel = [int(procfs.read(f"/proc/sys/kernel/{name}") or 32_768) for name in ("pid_max", "threads-max")]
        self._all_processes = int(JOBS_PART * min(kernel + (self.hierarchy.most_processes() if self.hierarchy else [])))
        self.configure(settings)

    def configure(self, settings: KeeperSettings) -> None:
        self._settings = self.promises.settings = settings
        self._real = settings.cores or tuple(sorted(os.sched_getaffinity(0)))
        self._table.node_of = nodes_of(self._real)

    @property
    def kind(self) -> str:
        if not self.hierarchy:
            return "process groups"
        return "cgroup v2" if "memory" in self.controllers else "cgroup v2, memory polled"

    @property
    def unenforced(self) -> tuple[str, ...]:
        """For each cause: what it leaves unenforced, what it leaves to polling, and the cause in brackets."""
        causes: defaultdict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        if overbooked := self._settings.cpus > len(self._real):
            causes[f"the worker offers {self._settings.cpus} CPUs and has {len(self._real)}"][0].append("CPU binding")
        for name in ("memory", "cpuset", "pids", "io"):
            if name not in self.controllers and not (name == "cpuset" and overbooked):
                why = f"the worker's cgroup has no {name} controller" if self.hierarchy else self._no_cgroup
                causes[why][name in _POLLED].append(_POLLED.get(name, "diskio"))
        if not self.hierarchy:
            causes[self._no_cgroup][1].append("suspension")
        if self._settings.gpus and self._no_filter:
            causes[self._no_filter][0].append("GPU access")
        return tuple(_gap(why, *lists) for why, lists in causes.items())

    def most_processes(self, job: Assignment) -> int:
        """Its CPUs' share of what jobs may have, within reason. Threads count."""
        cpus, offered = job.share.cpus, self._settings.cpus or len(self._real)
        share = min(self._all_processes * cpus // offered, PROCESSES_PER_CPU * cpus)
        return self._settings.max_processes or max(share, min(LEAST_PROCESSES, self._all_processes // 2))

    def confine(self, job: Assignment, tree: ProcessTree) -> None:
        """Raises `OSError`. `release` must follow either way."""
        self._jobs[tree] = job, self._binding(job)
        self.resume(tree)
        tree.keyring = keyring.new_keyring()
        self.promises.add(tree, allowed := memory.allowance(job))
        tree.oom_score = memory.oom_score(allowed, self.promises.budget().usable_mb)
        if not self.hierarchy:
            return
        share, rates = job.share, (_bytes_a_second(job.read_rate), _bytes_a_second(job.write_rate))
        bounds = Bounds(allowed.limit_mb, share.cpus, tree.cores, self.most_processes(job), *rates)
        tree.cgroup = self.hierarchy.create(f"{job.epoch}.{job.job}.{job.attempt}", bounds, self._pool_bounds())
        if not self._no_filter and (forbidden := self._other_gpus(job)):
            devices.forbid(tree.cgroup.path, forbidden)
            tree.gpus_filtered = True

    def bound_memory(self) -> None:
        """Brings the bound of all attempts together up to date. Called at each sample."""
        self.promises.count_stranded()
        if self.hierarchy and "memory" in self.controllers:
            with contextlib.suppress(OSError):
                self.hierarchy.bound_pool(self._pool_bounds())

    def _pool_bounds(self) -> Bounds:
        # Its weight is that of the daemons beside it, which so have the CPU when they need it.
        return Bounds(self.promises.pool_mb, 10, processes=self._all_processes)

    def release(self, tree: ProcessTree) -> None:
        self._follow(self._table.remove(tree))
        self._suspended.discard(tree)
        self._jobs.pop(tree, None)
        self.promises.remove(tree)
        if tree.keyring:
            tree.keyring.drop()
        if tree.cgroup:
            tree.cgroup.remove()

    def suspend(self, tree: ProcessTree) -> None:
        """The scheduler gives its CPUs to other jobs."""
        self._suspended.add(tree)
        self.promises.suspend(tree)
        self._follow(self._table.remove(tree))

    def resume(self, tree: ProcessTree) -> None:
        self._suspended.discard(tree)
        self.promises.resume(tree)
        if tree in self._jobs and (binding := self._jobs[tree][1]):
            self._follow([*self._table.add(tree, binding), tree])

    def spread(self, now: float) -> None:
        """Moves the jobs that are crowded on their cores to idle ones. Called at each sample."""
        if (seconds := now - self._spread_at) < SPREAD_EVERY:
            return
        movable = {
            tree: binding
            for tree, (_, binding) in self._jobs.items()
            if binding and not binding.named and tree not in self._suspended
        }
        times = crowding.core_times() if movable else {}
        use = crowding.use_between(self._core_times, times, seconds)
        for tree, (cores, cpu_seconds) in self._cpu_seen.items():
            if (binding := movable.get(tree)) and binding.cores == cores:
                own = (tree.cpu_seconds - cpu_seconds) / seconds
                if crowding.is_crowded(cores, own, use):
                    self._table.rebind(binding, crowding.roomier(cores, use, self._table.spare(binding)))
                    self._follow([tree])
        self._spread_at, self._core_times = now, times
        self._cpu_seen = {tree: (binding.cores, tree.cpu_seconds) for tree, binding in movable.items()}

    def kernel_killed_lately(self) -> bool:
        """Whether the kernel has just killed some process of the host for want of memory. Called at each sample."""
        now, count = time.monotonic(), procfs.oom_kills()
        if count > self._oom_kills and now - self._counted_at < LATELY:
            self._oom_killed_at = now
        self._oom_kills, self._counted_at = count, now
        return now - self._oom_killed_at < LATELY

    def real_cores(self, offered: Iterable[int]) -> Cores:
        """In the same order. Offered cores beyond the real ones wrap around."""
        return tuple(self._real[core % len(self._real)] for core in offered)

    def node_of(self, core: int) -> int:
        return self._table.node_of.get(core, 0)

    def close(self) -> None:
        if self.hierarchy:
            self.hierarchy.pool.remove()

    def _binding(self, job: Assignment) -> Binding | None:
        share = job.share
        if share.cores:
            return Binding(share.cpus, tuple(sorted(set(self.real_cores(share.cores)))), named=True)
        if not 0 < self._settings.cpus <= len(self._real):
            return None
        own = {gpu.index for gpu in share.gpus}
        return Binding(share.cpus, near=frozenset(gpu.numa for gpu in self._settings.gpu_devices if gpu.index in own))

    def _follow(self, trees: list[ProcessTree]) -> None:
        self._marks.show(set(+self._table.load))
        for tree in trees:
            if (binding := self._jobs[tree][1]) and binding.cores != tree.cores:
                tree.move(binding.cores, tree.cores)

    def _other_gpus(self, job: Assignment) -> set[int]:
        indexes = {gpu.index for gpu in job.share.gpus}
        own = [path for gpu in self._settings.gpu_devices if gpu.index in indexes for path in gpu.files]
        return devices.numbers(self._settings.gpu_files) - devices.numbers(own)


def protect_self() -> None:
    """Makes this process the last that the kernel kills for want of memory. The spawner undoes that for children."""
    procfs.set_oom_score("self", min(procfs.oom_score(), memory.LAST_TO_GO))


def _gap(why: str, unenforced: list[str], polled: list[str]) -> str:
    parts = ", ".join(unenforced), "only polled: " * bool(polled) + ", ".join(polled)
    return f"{'; '.join(filter(None, parts))} ({why})"


def _bytes_a_second(megabytes: float) -> int:
    return max(LEAST_RATE, round(megabytes * 1e6)) if megabytes else 0
