"""Looks at every attempt's processes twice a second, to measure them and to enforce what the kernel does not.

With cgroups the kernel holds the limits, and the sampler has two things to do: it keeps borrowers of memory ranked for
the kernel's choice, and ends one that the kernel has hit. Without them it also kills the processes that take a job over
its memory, ends a job with too many, brings back those that leave their cores, and stops those that run while
suspended. Either way it has jobs moved off crowded cores.
"""

import asyncio
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from hasched.model.launch import AttemptUsage, Key
from hasched.worker.keeper.attempt import LAST_WORDS, LiveAttempt
from hasched.worker.keeper.conduct import mebibytes
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.machine import KeeperMachine, Result
from hasched.worker.keeper.process import memory, procfs
from hasched.worker.keeper.process.tracking import send
from hasched.worker.keeper.protocol import boot_time
from hasched.worker.waiting import Condition, Threads

SAMPLE_EVERY = 0.5
RATE_OVER = 5.0
"""Throughput is averaged over about this many seconds."""


@dataclass(slots=True)
class _Sample:
    """What one look at an attempt leaves for the next."""

    at: float
    read: int = 0
    written: int = 0
    rates: tuple[float, float] = (0.0, 0.0)
    """Bytes a second, read and written."""
    sizes: dict[int, int] = field(default_factory=dict)
    """The memory of each process."""
    scored: set[int] = field(default_factory=set)
    cpu_while_paused: float | None = None
    end_at: float | None = None


class Sampler:
    def __init__(
        self,
        host: KeeperHost,
        machine: KeeperMachine,
        runs: dict[Key, LiveAttempt],
        condition: Condition,
        changed: Callable[[], None],
    ) -> None:
        """`condition` is notified when an attempt comes, and `changed` is called after inputs to the machine."""
        self._condition = condition
        self._isolation = host.isolation
        self._machine = machine
        self._runs = runs
        self._changed = changed
        self._threads = Threads(1, ready=1)
        self._samples: dict[LiveAttempt, _Sample] = {}

    async def run(self) -> None:
        while True:
            await self._condition.until(lambda: self._runs)
            began = boot_time()
            self._isolation.kernel_killed_lately()
            await asyncio.sleep(SAMPLE_EVERY)
            live = [run for run in self._runs.values() if run.tree.roots]
            self._samples = {run: self._samples.get(run) or _Sample(began) for run in live}
            for run in live:
                if self._is_live(run):
                    self._look_at(run, self._samples[run])
                await asyncio.sleep(0)
            self._isolation.count_files_in_memory()
            self._isolation.spread(boot_time())
            if "memory" not in self._isolation.controllers:
                await self._poll_memory()
            for run in filter(self._is_live, live):
                if not run.job.share.mem_mb:
                    self._mind_borrower(run, self._samples[run])
            self._changed()

    def usage(self) -> tuple[AttemptUsage, ...]:
        found = []
        for run in self._runs.values():
            tree, (read, written) = run.tree, self._samples[run].rates if run in self._samples else (0.0, 0.0)
            sizes = mebibytes(tree.memory), mebibytes(tree.peak_memory)
            rates = round(read / 1e6, 1), round(written / 1e6, 1)
            found.append(AttemptUsage(*run.job.key, *sizes, round(tree.cpu_seconds, 2), *rates))
        return tuple(found)

    def _is_live(self, run: LiveAttempt) -> bool:
        return self._runs.get(run.job.key) is run and bool(run.tree.roots)

    def _look_at(self, run: LiveAttempt, sample: _Sample) -> None:
        tree, now = run.tree, boot_time()
        members, seconds = tree.look(), now - sample.at
        weight = min(1.0, 2 * seconds / RATE_OVER)
        read, written = sample.rates
        sample.rates = (
            read + weight * ((tree.read - sample.read) / seconds - read),
            written + weight * ((tree.written - sample.written) / seconds - written),
        )
        sample.at, sample.read, sample.written = now, tree.read, tree.written
        sample.sizes = {member.pid: member.resident for member in members}
        tree.keep_bound(sample.sizes)
        if tree.cgroup and "memory" in tree.cgroup.controllers:
            tree.note_memory(tree.cgroup.memory())
        most = self._isolation.most_processes(run.job)
        if "pids" not in self._isolation.controllers and sum(member.threads for member in members) > most:
            run.conduct.offence = f"it had more than {most} processes and threads, the most that this worker allows it"
            self._machine.kill(run.job.key, Result(), now)
        if run.paused and not run.frozen:
            # Its owner can send CONT, and STOP again before the next look, but cannot hide the CPU time.
            worked = sample.cpu_while_paused is not None and tree.cpu_seconds > sample.cpu_while_paused
            if worked or any(member.state in "RS" for member in members):
                tree.signal(signal.SIGSTOP)
                self._machine.ran_while_paused(run.job.key, seconds * (sample.cpu_while_paused is not None), now)
        sample.cpu_while_paused = tree.cpu_seconds if run.paused else None

    async def _poll_memory(self) -> None:
        def overdrawn() -> dict[LiveAttempt, int]:
            uses = {run: (run.job.share, sum(each.sizes.values())) for run, each in self._samples.items()}
            live = {run: use for run, use in uses.items() if self._is_live(run)}
            return memory.overdrawn(live, offer_mb, {run for run in live if run.paused})

        offer_mb = self._isolation.offer_mb
        if suspects := overdrawn():
            # Resident sets count mapped files, and shared pages once for each process.
            exact = suspects if all(run.job.share.mem_mb for run in suspects) else self._samples
            await self._threads.run(partial(_measure, [self._samples[run] for run in exact]))
        for run, sample in self._samples.items():
            run.tree.note_memory(sum(sample.sizes.values()))
        for run, amount in overdrawn().items():
            # Measuring takes a while, in which an id may have gone to another's process.
            send({*memory.largest(self._samples[run].sizes, amount)} & {*run.tree.members()}, signal.SIGKILL)
            run.conduct.polled_kills += 1

    def _mind_borrower(self, run: LiveAttempt, sample: _Sample) -> None:
        tree, now = run.tree, boot_time()
        share, offer_mb = run.job.share, self._isolation.offer_mb
        score = memory.oom_score(share, offer_mb, tree.memory)
        if run.paused and score < memory.FIRST_TO_GO:
            score = memory.score_while_suspended(max(sample.sizes.values(), default=0), offer_mb)
        for pid in sample.sizes.keys() - (sample.scored if score == tree.oom_score else set()):
            procfs.set_oom_score(pid, score)
        tree.oom_score, sample.scored = score, set(sample.sizes)
        if tree.cgroup and 0 < share.assured_mb << 20 < tree.cgroup.memory_in_files():
            self._machine.kill(run.job.key, Result("memory", reason=memory.too_much_in_files(share)), now)
        elif verdict := run.conduct.memory_verdict():
            # A script whose program has just been killed gets a moment to end by itself, and to run its traps.
            sample.end_at = sample.end_at or now + LAST_WORDS
            if sample.end_at <= now:
                self._machine.terminate(run.job.key, verdict, now)


def _measure(samples: list[_Sample]) -> None:
    for sample in samples:
        sample.sizes = {pid: procfs.own_memory(pid) for pid in sample.sizes}
