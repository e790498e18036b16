"""Answers to what clients ask of an attempt: its output, and its steps. A request may wait; none holds up another."""

import asyncio
import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Literal

import msgspec

from hasched.model.errors import Invalid
from hasched.model.launch import (
    MAIN_STEP,
    Assignment,
    AttemptUsage,
    CloseStep,
    ControlStep,
    Failure,
    FindStep,
    Key,
    ListSteps,
    OpenStep,
    Output,
    ReadOutput,
    ReadSamples,
    ReadStep,
    Reply,
    Request,
    Samples,
    StartStep,
    StartTasks,
    StepList,
    StopTasks,
    WriteStep,
)
from hasched.model.text import to_wire
from hasched.worker.keeper.attempt import LiveAttempt
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.launch.jobfiles import working_folder
from hasched.worker.keeper.launch.patterns import expand
from hasched.worker.keeper.machine import KeeperMachine
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.become import become_user
from hasched.worker.keeper.process.memory import largest
from hasched.worker.keeper.process.spawn import read_to_end
from hasched.worker.keeper.process.tracking import send
from hasched.worker.keeper.streams import files
from hasched.worker.keeper.streams.samples import keep_samples, kept_samples
from hasched.worker.keeper.streams.spool import stream_name
from hasched.worker.keeper.streams.steps import RunningStep, signal_number
from hasched.worker.waiting import Condition

ARRIVAL_PATIENCE = 2.0
"""A request may come a little before the attempt that it is about."""
READY_PATIENCE = 5.0
MAX_LIVE_STEPS = 1024
MAX_STEPS = 40_000
"""Of one attempt, over its life: the ids of those that have ended are kept, so that none starts twice.

Numbered steps count only until their end has been read.
"""
STEPS_KEPT_FOR = 900.0
"""An ended step's output waits this long for its reader, who retries for less."""
MAX_UNREAD = 256 << 20
MAX_ENDED_RUNS = 1000
MAX_BUFFERED = 1 << 30
"""For all the steps of one user's live attempts. Steps that only wait for a slow reader stay far below it."""
MAX_FILE_READERS = 128
FILE_PATIENCE = 10.0

_file_reply: msgspec.msgpack.Decoder[Output | Failure] = msgspec.msgpack.Decoder(Output | Failure)


class Requests:
    """Finds the attempt that a request is about, and checks that it is the asker's.

    Any request may be repeated. One that comes too early fails as `unavailable`, the only failure worth a retry. An
    ended attempt's steps stay for a while, so that their last output and exit codes can still be read.
    """

    def __init__(
        self,
        host: KeeperHost,
        machine: KeeperMachine,
        runs: dict[Key, LiveAttempt],
        condition: Condition,
        usage_of: Callable[[LiveAttempt], AttemptUsage],
    ) -> None:
        """`condition` is notified when an attempt comes or goes."""
        self._host = host
        self._machine = machine
        self._runs = runs
        self._condition = condition
        self._usage_of = usage_of
        self._ended: dict[Key, tuple[float, LiveAttempt]] = {}
        self._file_readers = 0

    def retire(self, run: LiveAttempt) -> None:
        """Keeps an ended attempt's samples and steps for their readers."""
        for stream in run.output.values():
            stream.close()
        run.note_use()
        keep_samples(self._host.spool, run.job, run.series.points())
        if run.steps:
            self._ended[run.job.key] = time.monotonic(), run
            if len(self._ended) > MAX_ENDED_RUNS:
                del self._ended[next(iter(self._ended))]

    def expire(self) -> None:
        before = time.monotonic() - STEPS_KEPT_FOR
        self._ended = {key: kept for key, kept in self._ended.items() if kept[0] > before}
        runs = [*self._runs.values(), *(run for _, run in self._ended.values())]
        unread = [step for run in runs for step in run.steps.values() if step.ended_at is not None and step.unread]
        total = 0
        for step in sorted(unread, key=lambda step: -(step.ended_at or 0)):
            total += step.unread
            if total > MAX_UNREAD or (step.ended_at or 0) < before:
                step.discard()

    def shed(self) -> None:
        """Called every second. The steps that hold most give way, of a user who has the keeper hold too much."""
        users = defaultdict[str, dict[RunningStep, int]](dict)
        for run in self._runs.values():
            users[run.job.user] |= {step: size for step in run.steps.values() if (size := step.buffered)}
        for sizes in users.values():
            for step in largest(sizes, sum(sizes.values()) - MAX_BUFFERED):
                step.shed()

    async def answer(self, request: Request) -> Reply:
        key = request.job, request.attempt
        began = time.monotonic()
        await self._condition.within(
            ARRIVAL_PATIENCE, lambda: key in self._runs or self._machine.standing(key) == "ended"
        )
        run = self._runs.get(key) or (self._ended[key][1] if key in self._ended else None)
        epoch = self._machine.ledger.epoch
        if run and run.job.epoch != epoch:
            run = None
        if run and request.user and request.user != run.job.user:
            return Failure("forbidden", f"job {request.job} belongs to {run.job.user}")
        try:
            if isinstance(request, ReadOutput):
                wait = max(0.0, request.wait - (time.monotonic() - began))
                return await self._output(msgspec.structs.replace(request, wait=wait), self._runs.get(key))
            if isinstance(request, ReadSamples):
                return Samples(run.series.points() if run else kept_samples(self._host.spool, epoch, key))
            if run and isinstance(request, StartStep | StartTasks | ReadStep | WriteStep | ControlStep):
                return await self._step(request, run)
            if run and isinstance(request, ListSteps):
                return run.roster.describe(self._usage_of(run)) if run.roster else StepList(usage=self._usage_of(run))
            if run and isinstance(request, OpenStep | FindStep | StopTasks | CloseStep):
                await run.condition.within(READY_PATIENCE, lambda: run.ready or run.ending)
                if run.roster:
                    return await run.roster.answer(request)
        except OSError as error:
            return Failure("unavailable", f"the worker cannot answer now: {error.strerror}")
        if self._machine.standing(key) != "live":
            return Failure("not_found", f"job {request.job} is not running on {self._machine.host}")
        return Failure("unavailable", f"job {request.job} has not started on {self._machine.host} yet")

    async def _step(
        self, request: StartStep | StartTasks | ReadStep | WriteStep | ControlStep, run: LiveAttempt
    ) -> Reply:
        if isinstance(request, StartStep | StartTasks):
            await run.condition.within(READY_PATIENCE, lambda: run.ready or run.ending)
            started = run.steps.get(request.step) or self._start_step(request, run)
            return started.state() if isinstance(started, RunningStep) else started
        if (step := run.steps.get(request.step)) is None:
            return Failure("not_found", f"job {request.job} has no step {request.step} on {self._machine.host}")
        if isinstance(request, ReadStep):
            output = await step.read(request)
            if output.ended and not output.stdout and run.roster:
                run.roster.forget(request.step)
            return output
        if isinstance(request, WriteStep):
            return await step.write(request)
        if request.signal and signal_number(request.signal) is None:
            return Failure("invalid", f"{request.signal!r} is not a signal")
        if request.signal == "TERM" and run.ending:
            # The client only passes on what every process of the job has had, and a second could cut a handler short.
            return step.state()
        return step.control(request)

    def _start_step(self, request: StartStep | StartTasks, run: LiveAttempt) -> RunningStep | Failure:
        if request.step == MAIN_STEP:
            return Failure("invalid", f"the step id {MAIN_STEP!r} is taken by the job's own command; choose another")
        if run.ending:
            return Failure("conflict", f"job {request.job} is ending on {self._machine.host}")
        if not run.roster:
            return Failure("unavailable", f"job {request.job} has not started on {self._machine.host} yet")
        if run.paused:
            # A numbered step has its room already, and may wait for the job to go on.
            code: Literal["conflict", "unavailable"] = "conflict" if isinstance(request, StartStep) else "unavailable"
            return Failure(code, f"job {request.job} is suspended; resume it first")
        if len(run.steps) >= MAX_STEPS or run.live_steps >= MAX_LIVE_STEPS:
            return Failure(
                "too_many", f"a job may have {MAX_LIVE_STEPS} steps at once on a host, and {MAX_STEPS} in all"
            )
        if isinstance(request, StartStep):
            return run.start_step(request.step, request.spec)
        try:
            part = run.roster.new_part(request.step, request.spec)
        except Invalid as error:
            return Failure("invalid", str(error))
        run.see_through(run.roster.run(part))
        return part

    async def _output(self, request: ReadOutput, run: LiveAttempt | None) -> Output | Failure:
        key, spool = (request.job, request.attempt), self._host.spool
        name = stream_name(self._machine.ledger.epoch, *key, request.stream)
        job = request.named or (run.job if run else None)
        if job and (job.stdout or (job.stderr and request.stream == "stderr")):
            reply = await self._named(request, job, run)
            # The line that says why a job failed is kept here if its file could not be written.
            if not spool.size(name) or (reply.code == "unavailable" if isinstance(reply, Failure) else reply.size):
                return reply
        if run:
            if request.hold and request.offset >= 0:
                run.output[request.stream].hold(request.offset)
                run.resume_output()
            await run.condition.within(
                request.wait, lambda: spool.size(name) > max(request.offset, 0) or key not in self._runs
            )
        output = spool.read(name, request.offset, request.limit)
        over = self._machine.standing(key) != "live"
        return msgspec.structs.replace(output, ended=over and output.offset + len(output.data) >= output.size)

    async def _named(self, request: ReadOutput, job: Assignment, run: LiveAttempt | None) -> Output | Failure:
        if request.stream == "stderr" and job.stderr in ("", job.stdout):
            # It went into the file of standard output, and is read there.
            return Output(ended=True)
        try:
            account = await self._host.accounts.of(job.user, self._host.settings.allow_root)
        except Invalid as error:
            return Failure("forbidden", str(error))
        rank = job.first_rank if request.rank is None else request.rank
        name = expand(job.stdout if request.stream == "stdout" else job.stderr, job, rank)
        # Until the job has opened the file, it holds an earlier job's output, and the folder may still change.
        if run:
            opened = await run.condition.within(request.wait, lambda: run.started or run.ending)
        else:
            opened = self._machine.standing(job.key) != "live"
        scratch = self._host.workspace.scratch_folder(job)
        path = os.path.join(to_wire(str(scratch)) if scratch.exists() else working_folder(job, account), name)
        if not opened:
            return Output(offset=max(request.offset, 0), path=path)
        reply = await self._read_file(path, account, request, run)
        if isinstance(reply, Output) and not run and reply.offset + len(reply.data) >= reply.size:
            return msgspec.structs.replace(reply, ended=True)
        return reply

    async def _read_file(
        self, path: str, account: Account, request: ReadOutput, run: LiveAttempt | None
    ) -> Output | Failure:
        """In a child that is the job's user, and that watches the file for as long as the job may add to it."""
        if self._file_readers >= MAX_FILE_READERS:
            return Failure("unavailable", "too many output files are being read on this host")
        wait = request.wait if run else 0.0

        def work(pipe: int) -> None:
            become_user(account)
            reply = files.watch(path, request, wait)
            with open(pipe, "wb") as file:
                file.write(msgspec.msgpack.encode(reply))

        def reaped() -> None:
            self._file_readers -= 1

        child, pipe = self._host.spawner.fork(work, (), None, reaped)
        self._file_readers += 1
        reading, condition = asyncio.create_task(read_to_end(pipe)), run.condition if run else Condition()
        reading.add_done_callback(lambda _: condition.notify())
        try:
            await condition.within(
                wait + FILE_PATIENCE, lambda: reading.done() or (run and run.job.key not in self._runs)
            )
        finally:
            if not reading.done() and child.status is None:
                send([child.pid], signal.SIGKILL)
        if reading.done():
            with contextlib.suppress(msgspec.DecodeError):
                return _file_reply.decode(reading.result())
        elif run and run.job.key not in self._runs:
            return await self._read_file(path, account, request, None)
        return Failure("unavailable", f"reading {path} on {self._machine.host} takes too long")
