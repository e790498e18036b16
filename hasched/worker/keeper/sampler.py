"""Looks at every attempt's processes twice a second, to measure them and to enforce what the kernel does not.

With cgroups the kernel holds the limits, and the sampler has two things to do: it keeps borrowers of memory ranked for
the kernel's choice, and ends one that the kernel has hit. Without them it also kills the processes that take a job over
its memory, ends a job with too many, brings back those that leave their cores, and stops those that run while
suspended. Either way it has jobs moved off crowded cores.

A job can take much memory in half a second. So one total is read far more often, and its growth brings a look on.
"""

import asyncio
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from hasched.model.launch import AttemptUsage, Key
from hasched.model.steps import GpuReading
from hasched.worker.keeper.attempt import LAST_WORDS, LiveAttempt
from hasched.worker.keeper.conduct import mebibytes
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.machine import KeeperMachine, Result
from hasched.worker.keeper.process import memory, procfs, tmpfs
from hasched.worker.keeper.process.tracking import send
from hasched.worker.keeper.protocol import boot_time
from hasched.worker.waiting import Condition, Threads

SAMPLE_EVERY = 0.5
GLANCE_EVERY = 0.03
GLANCE_DUTY = 0.02
"""At most this part of the time goes to reading the total, which is slow on some kernels."""
GROWTH = 0.005
LEAST_GROWTH = 16 << 20
"""The part of the offer, and the least number of bytes, by which the memory in use grows before it brings a look on."""
FILES_STEP = 4 << 20
"""Without cgroups, files in memory are traced to their attempts when they have changed by this much."""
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
    written_files: tmpfs.Written = field(default_factory=tmpfs.Written)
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
        self._promises = host.isolation.promises
        self._in_files = self._in_use = 0

    async def run(self) -> None:
        took = 0.0
        while True:
            await self._condition.until(lambda: self._runs)
            began = boot_time()
            self._isolation.kernel_killed_lately()
            await self._pause(took)
            woke = time.thread_time()
            live = [run for run in self._runs.values() if run.tree.roots]
            self._samples = {run: self._samples.get(run) or _Sample(began) for run in live}
            for run in live:
                if self._is_live(run):
                    self._look_at(run, self._samples[run])
                await asyncio.sleep(0)
            if polled := "memory" not in self._isolation.controllers:
                await self._trace_files()
            self._isolation.bound_memory()
            self._isolation.spread(boot_time())
            budget = self._promises.budget()
            borrowers = [run for run in live if run.conduct.allowance.borrows]
            if polled:
                await self._poll_memory(budget.usable_mb)
            for run in filter(self._is_live, borrowers):
                self._mind_borrower(run, self._samples[run], budget.usable_mb)
            for run in filter(self._is_live, live):
                run.note_use()
                if run.roster:
                    await run.roster.enforce_memory(self._threads.run)
            self._changed()
            took = time.thread_time() - woke

    async def _pause(self, least: float) -> None:
        """`least` is what a look costs, so that looks never take more than half of the keeper's time."""
        until = boot_time() + SAMPLE_EVERY
        step = max(GROWTH * (self._promises.settings.mem_mb << 20), LEAST_GROWTH)
        lowest = self._in_use
        await asyncio.sleep(min(max(least, GLANCE_EVERY), SAMPLE_EVERY))
        while True:
            began, self._in_use = time.thread_time(), self._promises.in_use()
            if self._in_use >= lowest + step or (left := until - boot_time()) <= 0:
                return
            lowest = min(lowest, self._in_use)
            await asyncio.sleep(min(max(GLANCE_EVERY, (time.thread_time() - began) / GLANCE_DUTY), left))

    def usage(self, gpus: Sequence[GpuReading] = ()) -> tuple[AttemptUsage, ...]:
        """`gpus` is the agent's latest word from the driver."""
        for run in self._runs.values():
            if run.roster and run.job.share.gpus:
                run.roster.take_readings(gpus)
        parked = self._promises.parked_in_offer()
        return tuple(self.usage_of(run, parked.get(run.tree, 0)) for run in self._runs.values())

    def usage_of(self, run: LiveAttempt, parked_mb: int = 0) -> AttemptUsage:
        tree, (read, written) = run.tree, self._samples[run].rates if run in self._samples else (0.0, 0.0)
        sizes = mebibytes(tree.memory), mebibytes(tree.peak_memory)
        rates = round(read / 1e6, 1), round(written / 1e6, 1)
        usage = AttemptUsage(*run.job.key, *sizes, round(tree.cpu_seconds, 2), *rates, parked_mb=parked_mb)
        return run.roster.add_to(usage) if run.roster else usage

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
        if run.roster:
            run.roster.sample(members)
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

    async def _trace_files(self) -> None:
        if abs((in_files := self._promises.in_files()) - self._in_files) < FILES_STEP:
            return
        self._in_files, samples = in_files, dict(self._samples)
        found = await self._threads.run(partial(_measure_shared, list(samples.values())))
        for run, (mapped, written) in zip(samples, found, strict=True):
            run.tree.mapped, run.tree.in_files = mapped, max(0, written - mapped)

    async def _poll_memory(self, offer_mb: int) -> None:
        def used(run: LiveAttempt) -> int:
            return sum(self._samples[run].sizes.values()) + run.tree.in_files

        def overdrawn() -> dict[LiveAttempt, int]:
            uses = {run: (run.conduct.allowance, used(run)) for run in filter(self._is_live, self._samples)}
            return memory.overdrawn(uses, offer_mb)

        if suspects := overdrawn():
            # Resident sets count mapped files, and shared pages once for each process.
            exact = self._samples if any(run.conduct.allowance.borrows for run in suspects) else suspects
            await self._threads.run(partial(_measure, [self._samples[run] for run in exact]))
        for run in self._samples:
            run.tree.note_memory(used(run))
        for run, amount in overdrawn().items():
            # Measuring takes a while, in which an id may have gone to another's process.
            send({*memory.largest(self._samples[run].sizes, amount)} & {*run.tree.members()}, signal.SIGKILL)
            run.conduct.polled_kills += 1

    def _mind_borrower(self, run: LiveAttempt, sample: _Sample, offer_mb: int) -> None:
        tree, share, now = run.tree, run.conduct.allowance, boot_time()
        score = memory.oom_score(share, offer_mb, tree.memory, max(sample.sizes.values(), default=0), run.paused)
        for pid in sample.sizes.keys() - (sample.scored if score == tree.oom_score else set()):
            procfs.set_oom_score(pid, score)
        tree.oom_score, sample.scored = score, set(sample.sizes)
        if 0 < share.assured_mb << 20 < max(tree.in_files, tree.cgroup.memory_in_files() if tree.cgroup else 0):
            self._machine.kill(run.job.key, Result("memory", reason=memory.too_much_in_files(share)), now)
        elif verdict := run.conduct.memory_verdict():
            # A script whose program has just been killed gets a moment to end by itself, and to run its traps.
            sample.end_at = sample.end_at or now + LAST_WORDS
            if sample.end_at <= now:
                self._machine.terminate(run.job.key, verdict, now)


def _measure_shared(samples: list[_Sample]) -> list[tuple[int, int]]:
    """For each: the shared memory that it has mapped, and what it has written to files in memory."""
    written = tmpfs.measure((sample.written_files, sample.sizes) for sample in samples)
    return list(zip((sum(map(procfs.shared_memory, sample.sizes)) for sample in samples), written, strict=True))


def _measure(samples: list[_Sample]) -> None:
    for sample in samples:
        sample.sizes = {pid: procfs.own_memory(pid) for pid in sample.sizes}
