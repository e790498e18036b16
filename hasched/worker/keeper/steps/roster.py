"""The numbered steps of one attempt on one host, and the answers to requests about them."""

import signal
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec.structs import replace

from hasched.model.errors import Invalid
from hasched.model.jobs import StepHistory
from hasched.model.launch import (
    AttemptUsage,
    CloseStep,
    Failure,
    FindStep,
    OpenStep,
    StepGrant,
    StepList,
    StepState,
    StopTasks,
    TasksStopped,
)
from hasched.model.steps import GpuReading, PartSpec, StepEnding
from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.protocol import boot_time
from hasched.worker.keeper.steps.meters import GpuMeter
from hasched.worker.keeper.steps.part import Attempted, StepPart
from hasched.worker.keeper.steps.table import SpentIds, StepTable
from hasched.worker.keeper.streams.steps import RunningStep
from hasched.worker.waiting import Condition

MAX_WAITERS = 64
"""Requests of one job that wait for room at a time. Each has a place on the worker's link, which all jobs share."""
KILLED = StepEnding(signal=int(signal.SIGKILL))


class Roster:
    """A part stays in `steps`, beside the attempt's other steps, until its client has read its end."""

    def __init__(self, attempt: Attempted, steps: dict[str, RunningStep]) -> None:
        self.table = StepTable()
        self.gpus = GpuMeter(attempt.job.share.gpus, began := boot_time())
        self._attempt, self._steps, self._began = attempt, steps, began
        self._live: dict[str, StepPart] = {}
        self._spent = SpentIds()
        self._room = Condition()
        self._waiters = 0

    def new_part(self, name: str, spec: PartSpec) -> StepPart:
        """Raises `Invalid`. The caller sees to it that `run` is called."""
        if name in self._spent:
            raise Invalid("the step has been cancelled")
        part = self._steps[name] = self._live[name] = StepPart(self._attempt, name, spec)
        return part

    async def run(self, part: StepPart) -> None:
        try:
            await part.run()
        finally:
            del self._live[part.name]

    def forget(self, name: str) -> None:
        """The first host keeps it while the step is open, in case it has to tell how that ended."""
        if isinstance(self._steps.get(name), StepPart) and name not in self._live and name not in self.table.open:
            del self._steps[name]
            self._spent.add(name)

    async def answer(
        self, request: OpenStep | FindStep | StopTasks | CloseStep
    ) -> StepGrant | TasksStopped | StepState | Failure:
        if isinstance(request, OpenStep):
            return await self._open(request)
        if isinstance(request, StopTasks):
            return await self._stop(request)
        if isinstance(request, CloseStep):
            self.table.close(request.step, request.ending, self._now())
            self.forget(request.step)
            self._room.notify()
            return StepState(closed=True)
        if step := self.table.find(request.step):
            return StepGrant(step.id, step.record.number, step.shares)
        return Failure("not_found", f"job {request.job} has no running step {request.step}")

    def describe(self, usage: AttemptUsage | None) -> StepList:
        used = {part.spec.number: part.usage() for part in self._steps.values() if isinstance(part, StepPart)}
        return StepList(self.table.history(), used, usage)

    def add_to(self, usage: AttemptUsage) -> AttemptUsage:
        gpus, table = self.gpus, self.table
        steps = {"step_count": table.count, "open_steps": tuple(table.open)}
        return replace(usage, gpu_percent=gpus.percent, gpu_mem_mb=gpus.peak_mb, **steps)

    def conclude(self) -> StepHistory | None:
        """The attempt's processes are gone. Of a step that is still open, only this host's part is known."""
        for name, step in list(self.table.open.items()):
            part = self._steps.get(name)
            ending = part.ending() if isinstance(part, StepPart) else KILLED
            if len(step.shares) > 1:
                ending = replace(ending, signal=ending.signal or KILLED.signal)
            self.table.close(name, ending, self._now())
        self._room.notify()
        history = self.table.history()
        return history if history.count else None

    def sample(self, members: Sequence[procfs.Stat]) -> None:
        if self._live:
            children: dict[int, list[int]] = {}
            for member in members:
                children.setdefault(member.parent, []).append(member.pid)
            processes = {member.pid: member for member in members}
            for part in self._live.values():
                part.sample(processes, children)

    def take_readings(self, readings: Sequence[GpuReading]) -> None:
        self.gpus.take(readings, self._attempt.tree.seen)
        for part in self._live.values():
            part.gpus.take(readings, {member.pid for member in part.members})

    async def enforce_memory(self, in_thread: Callable[[Callable[[], int]], Awaitable[int]]) -> None:
        """A step that has all the job's memory is left to the job's own limit."""
        for part in list(self._live.values()):
            limit, members = part.spec.mem_mb << 20, part.members
            is_own = limit and part.spec.mem_mb != self._attempt.job.share.mem_mb
            # Resident sets count mapped files, and shared pages once for each process.
            seems_over = is_own and sum(member.resident for member in members) > limit
            if seems_over and await in_thread(partial(_own_memory, members)) > limit:
                part.starve()

    def _now(self) -> float:
        return boot_time() - self._began

    async def _open(self, request: OpenStep) -> StepGrant | Failure:
        def is_settled() -> bool:
            if self._attempt.is_ending():
                raise Invalid("the job is ending")
            return self.table.try_to_open(request.step, request.ask, request.shares, self._now()) is not None

        self._waiters += 1
        try:
            await self._room.within(request.wait * (self._waiters <= MAX_WAITERS), is_settled)
        except Invalid as error:
            return Failure("conflict" if self._attempt.is_ending() else "invalid", str(error))
        finally:
            self._waiters -= 1
        step = self.table.open.get(request.step)
        return StepGrant(step.id, step.record.number, step.shares) if step else StepGrant(request.step)

    async def _stop(self, request: StopTasks) -> TasksStopped | Failure:
        self._spent.add(request.step)
        if not isinstance(part := self._steps.get(request.step), StepPart):
            return TasksStopped(KILLED)
        part.signal(signal.SIGKILL)
        if not await part.condition.within(request.wait, lambda: part.name not in self._live or part.ended_at):
            return Failure("unavailable", f"the step's processes on {part.job.share.host} have yet to die")
        if request.forget:
            self.forget(part.name)
        return TasksStopped(part.ending())


def _own_memory(members: Sequence[procfs.Stat]) -> int:
    return sum(procfs.own_memory(member.pid) for member in members)
