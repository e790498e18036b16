"""The tasks of one step on this host, from their start until no process of theirs is left."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from hasched.model.errors import Invalid
from hasched.model.frames import Kind, frame
from hasched.model.jobs import StepUsage
from hasched.model.launch import Assignment, StepState, WriteStep
from hasched.model.steps import PartSpec, StepEnding, total
from hasched.model.text import to_bytes
from hasched.model.units import format_size
from hasched.worker.keeper.launch.containers import Wish, wish_of
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.launch.launcher import JobLauncher, LaunchError, Streams
from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.cores import Cores
from hasched.worker.keeper.process.plan import Plan
from hasched.worker.keeper.process.spawn import Child
from hasched.worker.keeper.process.tracking import ProcessTree, send, with_descendants
from hasched.worker.keeper.protocol import boot_time
from hasched.worker.keeper.steps.marks import TaskMarks
from hasched.worker.keeper.steps.meters import GpuMeter, TaskMeter
from hasched.worker.keeper.steps.plans import TaskPlanner
from hasched.worker.keeper.steps.services import Peers, StepService
from hasched.worker.keeper.steps.wireup import mpi_service
from hasched.worker.keeper.streams.pipes import PipeReader, PipeWriter, Window, pipe_for
from hasched.worker.keeper.streams.steps import RunningStep
from hasched.worker.waiting import Condition

log = logging.getLogger(__name__)

STRAGGLERS = 1.0
"""How long a task's output is still read after it has ended, while something else holds the pipe."""
MAX_PROLOG_OUTPUT = 1 << 18
_ERRNO_OF = {127: 2, 126: 13}
"""Slurm's tasks exit with the error of `execve`, where a shell has codes of its own."""


@dataclass(slots=True)
class Attempted:
    """What the parts of one attempt need of it."""

    host: KeeperHost
    job: Assignment
    account: Account
    tree: ProcessTree
    launcher: JobLauncher
    catch_up: Callable[[Child, Cores], None]
    """Gives a new process the orders that the job has had since it had those cores."""
    memory_kills: Callable[[], int]
    is_ending: Callable[[], bool]
    marks: TaskMarks = field(init=False)
    planner: TaskPlanner = field(init=False)

    def __post_init__(self) -> None:
        self.marks = TaskMarks(self.tree)
        self.planner = TaskPlanner(self.host, self.job, self.launcher, self.account, self.tree)


@dataclass(slots=True)
class _Framed:
    window: Window
    kind: Kind
    rank: int

    @property
    def full(self) -> bool:
        return self.window.full

    def write(self, data: bytes) -> None:
        self.window.write(frame(self.kind, self.rank, data))


@dataclass(slots=True)
class _Task:
    local_rank: int
    rank: int
    condition: Condition = field(default_factory=Condition)
    meter: TaskMeter = field(default_factory=TaskMeter)
    readers: list[PipeReader] = field(default_factory=list)
    mark: int = 0
    child: Child | None = None
    """Its latest process: its prolog, the task itself, or its epilog."""
    running: bool = False
    exit_code: int = 0
    signal: int = 0


class StepPart(RunningStep):
    """To a client it is one step, whose output is `hasched.model.frames` and whose input all its tasks get.

    Tasks start in order. Input and signals wait until all have, but KILL also keeps the rest from starting.
    """

    def __init__(self, attempt: Attempted, name: str, spec: PartSpec) -> None:
        """Raises `Invalid`."""
        super().__init__()
        self.host, self.job, self.account, self.tree = attempt.host, attempt.job, attempt.account, attempt.tree
        self.tmpdir, self.name, self.spec = attempt.launcher.site.tmpdir, name, spec
        here = self.job.share.host
        self.node = spec.hosts.index(here) if here in spec.hosts else len(spec.ranks)
        if len(spec.ranks) != len(spec.hosts) or [len(spec.tasks)] != [*map(len, spec.ranks[self.node :][:1])]:
            raise Invalid(f"the step must have ranks for each of its hosts, and one for each of its tasks on {here}")
        own = {index for task in spec.tasks for index in task.gpus}
        self.gpus = GpuMeter([use for use in self.job.share.gpus if use.index in own], boot_time())
        self.members: list[procfs.Stat] = []
        """At the last sample."""
        self._attempt = attempt
        self._tasks = [_Task(*each) for each in enumerate(spec.ranks[self.node])]
        self._peers = Peers(self._emit, self._deliver)
        self._services: list[StepService] = []
        self._inputs: list[PipeWriter] = []
        self._summary: StepEnding | None = None
        self._prepared = self._launched = self._killed = self._starved = False
        self.resize(spec.rows, spec.columns)

    async def run(self) -> None:
        following: list[asyncio.Task[None]] = []
        kills = self._attempt.memory_kills()
        try:
            self._services = [mpi_service(self)]
            for service in self._services:
                await service.prepare()
            self._prepared = True
            for task in self._tasks:
                plan, reason = await self._start(task)
                following.append(asyncio.create_task(self._follow(task, plan, reason)))
        except (Invalid, OSError) as error:
            self.abort(str(error))
        except Exception:
            # No step is worth the jobs that would be lost with the keeper.
            log.exception("cannot start a step of job %d", self.job.job)
            self.abort("the worker failed to start the step; its keeper's log has the details")
        self._launched = True
        for number in self._early_signals:
            self.signal(number)
        self.condition.notify()
        await asyncio.gather(*following)
        self._peers.close()
        for service in self._services:
            service.close()
        await self._clear()
        self._starved |= self._attempt.memory_kills() > kills and any(t.signal == signal.SIGKILL for t in self._tasks)
        self.close_readers()
        for each in self._inputs:
            each.close()
        self._emit(Kind.END, 0, msgspec.json.encode({"used": self.usage(), "starved": self._starved}))
        self.finish(0)
        # Its client may never read that, so what stays must not grow with what the client has sent.
        self._summary, self._tasks, self._services, self.members = self.ending(), [], [], []
        self.spec = PartSpec(number=self.spec.number, hosts=(), ranks=(), command=(), tasks=())

    def signal(self, number: int) -> None:
        """KILL reaches every process, and any other signal each task's process group."""
        if self.ended_at is not None:
            return
        if number == signal.SIGKILL:
            self._killed = True
            self._kill()
        elif self._launched:
            for task in self._tasks:
                if task.running and task.child:
                    task.child.signal_group(number)
        else:
            super().signal(number)

    @property
    def buffered(self) -> int:
        return self.unread + self._peers.buffered + sum(service.buffered for service in self._services)

    def shed(self) -> None:
        if self.ended_at is None and not self._killed:
            self._peers.close()
            self.abort(f"your steps on {self.job.share.host} have too much output and MPI data that nobody has read")
        super().shed()

    def state(self) -> StepState:
        taking = [each for each in self._inputs if not each.closed]
        received = (
            min(each.received for each in taking) if taking else max((e.received for e in self._inputs), default=0)
        )
        return StepState(received, self._launched and not taking)

    async def write(self, request: WriteStep) -> StepState:
        if request.peers:
            if await self.condition.within(request.wait, lambda: self._prepared or self._launched):
                self._peers.offer(request.offset, request.data)
            return StepState(self._peers.received, self._peers.closed)

        def has_room() -> bool:
            slowest = self.state().received
            return self._launched and all(e.closed or e.room > 0 for e in self._inputs if e.received == slowest)

        if await self.condition.within(request.wait, has_room):
            for each in self._inputs:
                each.offer(request.offset, request.data, request.close)
        return self.state()

    def is_doomed(self) -> bool:
        return self._killed or self._attempt.is_ending()

    async def all_gather(self, tag: str, data: bytes) -> list[bytes]:
        return [data] if len(self.spec.hosts) == 1 else await self._peers.all_gather(tag, data)

    def send(self, node: int, data: bytes) -> None:
        self._emit(Kind.MESSAGE, node, data)

    def abort(self, reason: str, exit_code: int = 1) -> None:
        self._emit(Kind.ABORT, exit_code & 255, to_bytes(reason))
        self.signal(signal.SIGKILL)

    def sample(self, processes: dict[int, procfs.Stat], children: dict[int, list[int]]) -> None:
        self.members = []
        for task, pids in self._roots():
            for pid in pids:
                pids += children.get(pid, ())
            task.meter.sample(members := [processes[pid] for pid in pids if pid in processes])
            self.members += members

    def starve(self) -> None:
        if not self._starved:
            self._starved = True
            self.abort(f"the step used more than its memory limit of {format_size(self.spec.mem_mb)}", 128 + 9)

    def usage(self) -> StepUsage:
        if self._summary:
            return self._summary.used[0]
        used = total([task.meter.usage(task.rank, self.job.share.host) for task in self._tasks])
        return msgspec.structs.replace(used, gpu_percent=self.gpus.percent, gpu_mem_mb=self.gpus.peak_mb)

    def ending(self) -> StepEnding:
        if self._summary:
            return self._summary
        code = max(0 if task.signal else task.exit_code for task in self._tasks)
        number = max(task.signal for task in self._tasks) if self.ended_at is not None else signal.SIGKILL
        return StepEnding(
            exit_code=code, signal=int(number), cause="memory" if self._starved else "", used=(self.usage(),)
        )

    def _emit(self, kind: Kind, number: int, data: bytes) -> None:
        if self.ended_at is None:
            self.stdout.write(frame(kind, number, data))
            self.condition.notify()

    def _deliver(self, node: int, data: bytes) -> None:
        for service in self._services:
            service.received(node, data)

    async def _start(self, task: _Task) -> tuple[Plan | None, str]:
        """Its plan if it runs, or else why not."""
        try:
            with contextlib.ExitStack() as closing:
                if self.is_doomed():
                    task.exit_code, task.signal = 128 + signal.SIGKILL, signal.SIGKILL
                    return None, ""
                plan = self._attempt.planner.plan(self.name, self.spec, task.local_rank, self._streams(task, closing))
                task.mark = self._attempt.marks.new(plan.limits)
                closing.callback(_close_all, plan.inherit)
                if self.spec.prolog:
                    await self._run_prolog(task, plan)
                for service in self._services:
                    await service.before(task.local_rank, plan)
                await self._spawn(task, plan, wish_of(self.job, self.spec))
        except LaunchError as error:
            task.exit_code = _ERRNO_OF.get(error.result.exit_code or 0, 1)
            return None, error.result.reason
        except (Invalid, OSError) as error:
            task.exit_code = 1
            return None, str(error)
        task.running = True
        return plan, ""

    async def _spawn(self, task: _Task, plan: Plan, wish: Wish | None = None) -> Child:
        cores = self.tree.cores
        child = task.child = await self._attempt.launcher.spawn(plan, task.condition, self.spec.cwd, wish)
        self._attempt.catch_up(child, cores)
        if self._killed and child.status is None:
            send([-child.pid], signal.SIGKILL)
        return child

    def _streams(self, task: _Task, closing: contextlib.ExitStack) -> Streams:
        def opened(descriptor: int) -> int:
            closing.callback(os.close, descriptor)
            return descriptor

        def output(kind: Kind) -> int:
            descriptor = opened(self.open_output(self.account, _Framed(self.stdout, kind, task.rank)))
            task.readers.append(self.readers[-1])
            return descriptor

        spec, nothing = self.spec, self.host.nothing
        if spec.pty and task.rank:
            return Streams(nothing, nothing, nothing)
        if spec.pty:
            stdin = opened(self.open_terminal(self.account, _Framed(self.stdout, Kind.STDOUT, task.rank)))
            task.readers.append(self.readers[-1])
        else:
            stdin = opened(self.open_input(self.account)) if spec.tasks[task.local_rank].input else nothing
        if self._input and stdin != nothing:
            self._inputs.append(self._input)
        if spec.pty:
            return Streams(stdin, stdin, stdin, terminal=True)
        return Streams(
            stdin, nothing if spec.stdout else output(Kind.STDOUT), nothing if spec.stderr else output(Kind.STDERR)
        )

    async def _run_aside(self, task: _Task, plan: Plan, program: str, output: int) -> int:
        """With the task's variables and limits."""
        nothing, argv = self.host.nothing, [to_bytes(program)]
        own = replace(
            plan, argv=argv, programs=[], inherit=[], stdin=nothing, stdout=output, stderr=nothing, terminal=False
        )
        child = await self._spawn(task, own)
        await task.condition.until(lambda: child.status is not None)
        return child.exit_code or 0

    async def _run_prolog(self, task: _Task, plan: Plan) -> None:
        said, (ours, theirs) = _Said(), pipe_for(self.account)
        reader = PipeReader(ours, [said], task.condition)
        try:
            code = await self._run_aside(task, plan, self.spec.prolog, theirs)
        finally:
            os.close(theirs)
            reader.close()
        if code:
            raise Invalid(f"the task prolog {self.spec.prolog} ended with exit code {code}")
        for verb, rest in said.orders():
            name, equals, value = rest.partition(b"=")
            if verb == b"export" and equals and name.strip():
                plan.env[name.strip()] = value
            elif verb == b"unset":
                plan.env.pop(rest.strip(), None)
            elif verb == b"print":
                plan.first_output += rest + b"\n"

    async def _follow(self, task: _Task, plan: Plan | None, reason: str) -> None:
        if plan and (child := task.child):
            await task.condition.until(lambda: child.status is not None)
            task.running, task.exit_code, task.signal = False, child.exit_code or 0, child.signal or 0
            if child.usage:
                task.meter.reaped(child.usage)
        for service in self._services:
            service.exited(task.local_rank, task.exit_code)
        for reader in task.readers:
            reader.drain()
        await self.condition.within(STRAGGLERS, lambda: all(reader.finished for reader in task.readers))
        status = {"exit_code": task.exit_code, "signal": int(task.signal), "reason": reason}
        self._emit(Kind.EXIT, task.rank, msgspec.json.encode(status))
        if plan and self.spec.epilog and not self._killed:
            try:
                await self._run_aside(task, plan, self.spec.epilog, self.host.nothing)
            except (LaunchError, Invalid, OSError) as error:
                self._emit(Kind.STDERR, task.rank, to_bytes(f"hasched: the task epilog did not run: {error}\n"))

    def _roots(self) -> Iterator[tuple[_Task, list[int]]]:
        """The keeper's children that are each task, or come from it."""
        started = {task.mark: task.child.pid for task in self._tasks if task.child}
        roots: dict[int, list[int]] = {}
        for pid, mark in self._attempt.marks.orphans(started).items():
            roots.setdefault(mark, []).append(pid)
        for task in self._tasks:
            own = [task.child.pid] if task.child and task.child.status is None else []
            if pids := own + roots.get(task.mark, []):
                yield task, pids

    def _living(self) -> list[int]:
        self.host.tracker.adopt()
        return [pid for _, pids in self._roots() for pid in pids]

    def _kill(self) -> bool:
        """Whether there was anything to kill."""
        roots = self._living()
        send(with_descendants(roots), signal.SIGKILL)
        # A process that keeps forking and exiting can outrun that, but not a signal to its group.
        send((-task.child.pid for task in self._tasks if task.child and task.child.pid in roots), signal.SIGKILL)
        return bool(roots)

    async def _clear(self) -> None:
        """A job that is ending gives all its processes their grace, and then kills them itself."""
        await self.tree.condition.until(lambda: not (self._living() if self._attempt.is_ending() else self._kill()))


def _close_all(descriptors: Sequence[int]) -> None:
    for each in descriptors:
        os.close(each)


class _Said:
    """The output of a task's prolog, up to a bound."""

    full = False

    def __init__(self) -> None:
        self._data = b""

    def write(self, data: bytes) -> None:
        self._data = (self._data + data)[:MAX_PROLOG_OUTPUT]

    def orders(self) -> Sequence[tuple[bytes, bytes]]:
        return [line.partition(b" ")[::2] for line in self._data.replace(b"\0", b"").splitlines()]
