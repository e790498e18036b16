"""One attempt on this host, from its prolog to its epilog. The machine decides when it is signalled and stopped."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import cached_property

from hasched.model.errors import Invalid
from hasched.model.launch import MAIN_STEP, StepSpec, Stream
from hasched.model.samples import UseSeries
from hasched.worker.keeper.conduct import Conduct, mebibytes
from hasched.worker.keeper.launch.flavors import gpu_indexes
from hasched.worker.keeper.launch.hooks import RETRY_SECONDS
from hasched.worker.keeper.launch.host import KeeperHost, likeliest_port
from hasched.worker.keeper.launch.jobfiles import JobFiles
from hasched.worker.keeper.launch.launcher import JobLauncher, LaunchError, Streams, host_failure
from hasched.worker.keeper.launch.notices import notice, suspension_notice
from hasched.worker.keeper.machine import KeeperMachine, Launch, Result, Target
from hasched.worker.keeper.process import contained
from hasched.worker.keeper.process.accounts import Account, UnknownUser
from hasched.worker.keeper.process.cores import Cores
from hasched.worker.keeper.process.spawn import Child
from hasched.worker.keeper.process.tracking import ProcessTree, send
from hasched.worker.keeper.protocol import boot_time
from hasched.worker.keeper.steps.part import STRAGGLERS, Attempted
from hasched.worker.keeper.steps.roster import Roster
from hasched.worker.keeper.streams.pipes import PipeReader, pipe_for
from hasched.worker.keeper.streams.spool import Spooled, stream_name
from hasched.worker.keeper.streams.steps import RunningStep, signal_number
from hasched.worker.waiting import Condition

log = logging.getLogger(__name__)

UNKILLABLE_AFTER = 60.0
LAST_WORDS = 2.0
"""How long the other tasks have to end by themselves once one has failed, since they often fail alike."""


class LiveAttempt:
    """The processes of one attempt: its hooks, its tasks and its steps.

    `carry_out` goes through them in order and tells the machine what happens. The other methods obey the machine, or
    are the keeper's regular look at the attempt.
    """

    def __init__(self, host: KeeperHost, machine: KeeperMachine, launch: Launch, changed: Callable[[], None]) -> None:
        """`changed` is called after each input to the machine."""
        self.job = job = launch.assignment
        self.condition = Condition()
        self.tree = ProcessTree(
            job.key, f"{job.epoch}.{job.job}.{job.attempt}.{host.token}", -1, boot_time(), self.condition
        )
        self.steps: dict[str, RunningStep] = (
            {MAIN_STEP: RunningStep()} if job.interactive and job.host_rank == 0 else {}
        )
        self.roster: Roster | None = None
        """Its numbered steps, from when it is ready."""
        self.output: dict[Stream, Spooled] = {
            stream: Spooled(host.spool, stream_name(job.epoch, *job.key, stream), job.user)
            for stream in ("stdout", "stderr")
        }
        self.series = UseSeries()
        self.ready = False
        """Steps may start, unless it is ending."""
        self.started = False
        self.ending = False
        self.paused = False
        self.frozen = False
        """It is paused by its cgroup, and not by a signal that its owner could undo."""
        self.conduct = Conduct(job, self.tree, host.isolation)
        self.files = JobFiles(host, job)
        self._host = host
        self._machine = machine
        self._launch = launch
        self._changed = changed
        self._launcher: JobLauncher | None = None
        self._account = host.accounts.own
        self._tasks: list[Child] = []
        self._readers: list[PipeReader] = []
        self._stepping: set[asyncio.Task[None]] = set()
        self._telling: asyncio.Task[None] | None = None
        self._untold = ""
        """The line of the last suspension, where it would have cut one of the job's own in two."""
        self._port = 0
        self._halt: int | None = None
        self._killed_at: float | None = None

    @property
    def live_steps(self) -> int:
        return len(self._stepping)

    def note_use(self) -> None:
        tree = self.tree
        self.series.add(boot_time() - tree.born, tree.cpu_seconds, mebibytes(tree.memory), mebibytes(tree.peak_memory))

    async def carry_out(self) -> Result:
        result, prepared = Result(), False
        try:
            self._account = await self._host.accounts.of(self.job.user, self._host.settings.allow_root)
            if self._host.in_doubt and (failure := await self._host.check_health()):
                return self.conclude(Result("host_failed", reason=failure, drain=failure))
            prepared = True
            if failure := await self._hook("prolog", self._host.settings.prolog):
                result = Result("host_failed", reason=failure, fault="prolog")
            elif not self.ending:
                result = await self._execute_if_room()
        except (Invalid, OSError) as error:
            result = _failure(error)
        self.conclude(result)
        await self._tell_why(result, as_user=prepared)
        if prepared:
            outcome = {"HASCHED_EXIT_CODE": "" if result.exit_code is None else str(result.exit_code)}
            result.drain = await self._hook("epilog", self._host.settings.epilog, outcome) or result.drain
        return result

    def send(self, name: str, to: Target) -> None:
        if (number := signal_number(name)) is None:
            log.warning("job %d: this host has no signal %s", self.job.job, name)
        elif to == "main":
            for task in self._tasks:
                task.signal_command(number)
        elif to == "steps":
            for step_name, step in self.steps.items():
                if step_name != MAIN_STEP:
                    step.signal(number)
        elif self.tree.has_containers and number not in contained.FOR_ALL:
            self._in_containers.send(number)
        else:
            self._signal_all(number)

    def halt(self, name: str) -> None:
        self.ending, self._halt = True, signal_number(name) or signal.SIGTERM
        self.condition.notify()
        if self._halt == signal.SIGKILL:
            self._kill()
        else:
            self._host.spawner.interrupt(self.tree, self._halt)
            held = contained.hold_open(self.tree) if self.tree.has_containers else []
            self._signal_all(self._halt)
            # A process that somebody has stopped could not act on the signal.
            if held:
                send((pid for pid in self.tree.members() if pid not in held), signal.SIGCONT)
                self.see_through(contained.close_when_empty(self.tree, self._host.tracker.adopt))
            else:
                self._signal_all(signal.SIGCONT)

    def pause(self, paused: bool) -> None:
        self.paused = paused
        if not paused:
            self._host.isolation.resume(self.tree)
        by_cgroup = bool(self.tree.cgroup and self.tree.cgroup.freeze(paused))
        if paused and not by_cgroup:
            self._signal_all(signal.SIGSTOP)
        elif not (paused or self.frozen):
            self._signal_all(signal.SIGCONT)
        self.frozen = paused and by_cgroup
        if paused:
            self._host.isolation.suspend(self.tree)
        if paused and self._machine.standing(self.job.key) == "live" and self._machine.wanted(self.job.key).preempted:
            self._telling = asyncio.create_task(self._tell_of_suspension(self._telling))

    def start_step(self, name: str, spec: StepSpec) -> RunningStep:
        step = self.steps[name] = RunningStep()
        step.resize(spec.rows, spec.columns)
        self.see_through(self._run_step(name, spec, step))
        return step

    def see_through(self, step: Coroutine[None, None, None]) -> None:
        """The attempt ends only after this has."""
        task = asyncio.create_task(step)
        self._stepping.add(task)
        task.add_done_callback(self._stepping.discard)
        task.add_done_callback(lambda _: self.condition.notify())

    def resume_output(self) -> None:
        for reader in self._readers:
            reader.resume()

    def tend(self) -> str:
        """Called every second. Returns why the host is unfit, if this attempt shows that it is."""
        self.resume_output()
        for step in self.steps.values():
            if step.readers and step.ended_at is not None:
                step.close_readers(only_finished=True)
            for reader in step.readers:
                reader.resume()
        self.condition.notify()
        if self._killed_at is None or not (self.tree.roots or self._launcher):
            return ""
        self._kill()
        stuck = time.monotonic() - self._killed_at > UNKILLABLE_AFTER
        return f"processes of job {self.job.job} cannot be killed: {sorted(self.tree.roots)[:8]}" if stuck else ""

    async def _hook(self, kind: str, argv: tuple[str, ...], more: dict[str, str] | None = None) -> str:
        if not argv:
            return ""
        job = self.job
        variables = hook_variables(job.share.host, job.job, job.attempt, job.user)
        variables |= {"HASCHED_JOB_QUEUE": job.queue, "HASCHED_GPUS": gpu_indexes(job), **(more or {})}
        timeout = self._host.settings.script_timeout
        return await self._host.hooks.run(
            kind, argv, variables, timeout, self.condition, lambda: kind == "prolog" and self.ending
        )

    def conclude(self, result: Result) -> Result:
        self.ending = True
        self._machine.over(self.job.key, boot_time())
        if main := self.steps.get(MAIN_STEP):
            main.finish(result.exit_code, result.signal, result.reason)
        for step in self.steps.values():
            step.close_readers()
        return result

    async def _tell_why(self, result: Result, as_user: bool) -> None:
        """In the job's error file if it has one that can be written, else in its kept output."""
        job, machine = self.job, self._machine
        if self._telling:
            await self._telling
        why = notice(job, machine.verdict(job.key, result), machine.wanted(job.key).stop, time.localtime())
        if (line := self._untold + why) and not (as_user and await self.files.add_line(line, self._account)):
            self.output["stdout" if job.stdout and job.stderr in ("", job.stdout) else "stderr"].add_line(line)

    async def _tell_of_suspension(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        if not (line := suspension_notice(self.job, time.localtime())):
            return
        if self.job.stdout or self.job.stderr:
            told = await self.files.add_line(line, self._account, may_break=False)
        elif told := not self.output["stderr"].mid_line:
            self.output["stderr"].add_line(line)
            self.condition.notify()
        self._untold = "" if told else line

    async def _gather(self) -> bool:
        """Waits until all the attempt's hosts are ready. False if it is ended meanwhile."""
        if not self.ending:
            self._machine.prepared(self.job.key, boot_time())
            self._changed()
            await self.condition.until(lambda: self.ending or self._machine.may_begin(self.job.key))
        return not self.ending

    async def _execute_if_room(self) -> Result:
        """Nothing is awaited between the last look at the memory and `confine`, so two cannot take the same room."""
        promises, shared, share = self._host.isolation.promises, self._host.shared_memory, self.conduct.allowance
        await shared.reclaim(lambda: promises.lacking(share))
        if self.ending:
            return Result()
        if promises.lacking(share):
            return Result("host_failed", reason=promises.budget(share).why_lacking, passing=True, fault="shortage")
        with shared.watching(self._account.uid, lambda name: self.files.may_be_result(name, self._account)):
            result = await self._execute()
        await shared.reclaim(promises.lacking)
        return result

    async def _execute(self) -> Result:
        self.tree.uid = self._account.uid
        self._host.tracker.add(self.tree)
        try:
            result = await self._wait() if await self._start() else Result()
        except (LaunchError, Invalid, OSError) as error:
            result = _failure(error)
            if self._tasks and result.outcome == "host_failed":
                # Some of its tasks have run, so it may not be requeued as if none had.
                result = Result("lost", reason=result.reason, drain=result.drain)
        self.ending = True
        self._machine.over(self.job.key, boot_time())
        await self._clean_up()
        result = self.conduct.judge(result)
        if roster := self.roster:
            result.steps = roster.conclude()
            result.gpu_percent, result.gpu_mem_mb = roster.gpus.percent, roster.gpus.peak_mb
        self._host.isolation.release(self.tree)
        return result

    async def _start(self) -> bool:
        """Whatever can be made beforehand is, so that a host which cannot start says so before the command runs on any.

        False if the attempt is ended first.
        """
        job, host, machine = self.job, self._host, self._machine
        host.isolation.confine(job, self.tree)
        self._launcher = launcher = JobLauncher(host, self._launch, self.files, self._account, self.tree)
        count = job.share.tasks if job.launch == "each" else int(job.host_rank == 0)
        with _closing() as opened:
            if main := self.steps.get(MAIN_STEP):
                main.resize(*launcher.terminal_size)
            streams = self._main_streams(opened) if count else None
            if not await self._gather():
                return False
            if job.host_rank == 0:
                port = self._port = host.take_port(job)
            else:
                port = max(machine.wanted(job.key).port, 0) or likeliest_port(job)
            launcher.site.defaults["MASTER_PORT"] = str(port)
            machine.began(job.key, boot_time())
            self._changed()
            hooks = self._catch_up, self.conduct.memory_kills, lambda: self.ending
            self.roster = Roster(Attempted(host, job, self._account, self.tree, launcher, *hooks), self.steps)
            self.ready = True
            if streams:
                await self._start_tasks(launcher, count, streams)
        self.started = True
        machine.started(job.key, port, boot_time())
        self._changed()
        self.condition.notify()
        return True

    async def _start_tasks(self, launcher: JobLauncher, count: int, streams: Streams) -> None:
        give_up_at = time.monotonic() + self._host.settings.script_timeout
        while len(self._tasks) < count and not self.ending:
            local_rank, cores = len(self._tasks), self.tree.cores
            try:
                child = await launcher.start_task(local_rank, streams)
            except LaunchError as error:
                # Once some task may have run, the job cannot be handed back, so a shortage is waited out.
                past_return = self._tasks or self.job.host_rank
                if not (past_return and error.result.fault == "shortage" and time.monotonic() < give_up_at):
                    raise
                await self.condition.within(RETRY_SECONDS, lambda: self.ending)
                continue
            self._tasks.append(child)
            self._catch_up(child, cores)
            if local_rank == 0 and (main := self.steps.get(MAIN_STEP)):
                main.attach(child)
            streams = Streams(self._host.nothing, streams.stdout, streams.stderr)

    def _main_streams(self, opened: Callable[[int], int]) -> Streams:
        job, output, nothing = self.job, self.output, self._host.nothing
        if main := self.steps.get(MAIN_STEP):
            if job.interactive == "pty":
                terminal = opened(main.open_terminal(self._account, main.stdout, output["stdout"]))
                return Streams(terminal, terminal, terminal, terminal=not job.stdin)
            return Streams(
                opened(main.open_input(self._account)),
                opened(main.open_output(self._account, main.stdout, output["stdout"])),
                opened(main.open_output(self._account, main.stderr, output["stderr"])),
            )
        stdout = nothing if job.stdout else opened(self._spooled_pipe("stdout"))
        return Streams(nothing, stdout, nothing if job.stdout or job.stderr else opened(self._spooled_pipe("stderr")))

    def _spooled_pipe(self, stream: Stream) -> int:
        ours, theirs = pipe_for(self._account)
        self._readers.append(PipeReader(ours, [self.output[stream]], self.condition))
        return theirs

    def _catch_up(self, child: Child, cores: Cores) -> None:
        """Gives a new process the order that came while it was being started, and the cores if they have changed."""
        if cores != self.tree.cores:
            self.tree.move(self.tree.cores, cores)
        stop = signal.SIGSTOP if self.paused and not self.frozen else None
        if child.status is None and (number := self._halt or stop):
            send([-child.pid], number)

    async def _wait(self) -> Result:
        await self.condition.until(lambda: self._tasks or self.ending)
        failed = await self._wait_for_tasks()
        if self.ending:
            # A script dies of TERM at once, while the program that it started may need the grace to save its work.
            await self.condition.until(lambda: self._killed_at is not None or self._is_empty())
        task = failed or next(iter(self._tasks), None)
        return Result("exited", task.exit_code, task.signal) if task else Result("stopped")

    async def _wait_for_tasks(self) -> Child | None:
        """Returns the lowest that failed, before any was stopped for another's failure."""

        def all_ended() -> bool:
            return all(task.status is not None for task in self._tasks)

        await self.condition.until(lambda: all_ended() or any(task.status for task in self._tasks))
        await self.condition.within(LAST_WORDS, all_ended)
        failed = next((task for task in self._tasks if task.status), None)
        if not (all_ended() or self.ending):
            self._machine.task_failed(self.job.key, boot_time())
            self._changed()
        await self.condition.until(all_ended)
        return failed

    async def _clean_up(self) -> None:
        def nothing_is_left() -> bool:
            self._kill()
            return not (self.tree.roots or self._stepping)

        self._halt = signal.SIGKILL
        await self.condition.until(nothing_is_left)
        self._host.tracker.remove(self.tree)
        self._host.ports.discard(self._port)
        for reader in self._readers:
            reader.close()
        self._launcher = None
        await self.files.clear()

    @cached_property
    def _in_containers(self) -> contained.Signals:
        return contained.Signals(lambda: [] if self._is_empty() else self.tree.members())

    def _is_empty(self) -> bool:
        self._host.tracker.adopt()
        return not self.tree.roots

    def _signal_all(self, number: int) -> None:
        self._host.tracker.adopt()
        if self.tree.has_containers and number not in contained.FOR_ALL:
            send(contained.receivers(self.tree.members(), number), number)
        elif self.tree.roots:
            self.tree.signal(number)

    def _kill(self) -> None:
        self._killed_at = self._killed_at or time.monotonic()
        self._host.tracker.adopt()
        self._host.tracker.release(self.tree)
        self._host.spawner.interrupt(self.tree, signal.SIGKILL)
        if self.tree.roots:
            self.tree.signal(signal.SIGKILL)

    async def _run_step(self, name: str, spec: StepSpec, step: RunningStep) -> None:
        cores, kills = self.tree.cores, self.conduct.memory_kills()
        try:
            if self.ending or not self._launcher:
                raise Invalid("the job is ending")
            if self.job.host_rank and (port := self._machine.wanted(self.job.key).port) > 0:
                self._launcher.site.defaults["MASTER_PORT"] = str(port)
            with _closing() as opened:
                streams = _step_streams(step, spec, self._account, self._host.nothing, opened)
                child = await self._launcher.start_step(name, spec, streams, step.condition)
        except (LaunchError, Invalid, OSError) as error:
            failure = _failure(error)
            step.finish(failure.exit_code or 126, reason=failure.reason)
        else:
            self._catch_up(child, cores)
            step.attach(child)
            await step.condition.until(lambda: child.status is not None)
            await step.condition.within(STRAGGLERS, lambda: all(reader.finished for reader in step.readers))
            starved = child.signal == signal.SIGKILL and self.conduct.memory_kills() > kills
            step.finish(child.exit_code, child.signal, "it ran out of memory" if starved else "")
        if self._launcher:
            self._launcher.forget_step(name)
        step.close_readers(only_finished=True)


def hook_variables(host: str, job: int, attempt: int, user: str) -> dict[str, str]:
    return {"HASCHED_HOST": host, "HASCHED_JOB_ID": str(job), "HASCHED_ATTEMPT": str(attempt), "HASCHED_JOB_USER": user}


def _step_streams(
    step: RunningStep, spec: StepSpec, account: Account, nothing: int, opened: Callable[[int], int]
) -> Streams:
    if spec.pty:
        terminal = opened(step.open_terminal(account, step.stdout))
        return Streams(terminal, terminal, terminal, terminal=True)
    return Streams(
        opened(step.open_input(account)) if spec.input else nothing,
        nothing if spec.stdout else opened(step.open_output(account, step.stdout)),
        nothing if spec.stdout or spec.stderr else opened(step.open_output(account, step.stderr)),
    )


def _failure(error: LaunchError | Invalid | OSError) -> Result:
    if isinstance(error, LaunchError):
        return error.result
    if isinstance(error, UnknownUser):
        return Result("host_failed", reason=str(error), passing=True, fault="account")
    return Result("launch_failed", reason=str(error)) if isinstance(error, Invalid) else host_failure(error)


@contextlib.contextmanager
def _closing() -> Iterator[Callable[[int], int]]:
    """Gives a function that passes a descriptor through, and has it closed at the end."""
    descriptors: list[int] = []

    def opened(descriptor: int) -> int:
        descriptors.append(descriptor)
        return descriptor

    try:
        yield opened
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
