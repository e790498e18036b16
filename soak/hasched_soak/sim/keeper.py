"""Drives the keeper's real machine and journal records on a simulated host, as its daemon does on a real one."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

import msgspec

from hasched.model.launch import LAUNCH_FORMAT, Assignment, AttemptUsage, Failure, Key
from hasched.model.levels import LEVEL
from hasched.version import __version__
from hasched.worker.keeper.daemon import KILL_PATIENCE, WATCH_EVERY
from hasched.worker.keeper.journal import records
from hasched.worker.keeper.machine import (
    Effect,
    Halt,
    KeeperMachine,
    Launch,
    Pause,
    Proceed,
    Result,
    Send,
    Write,
    handed_back,
)
from hasched.worker.keeper.protocol import (
    Ask,
    Configure,
    KeeperAnswer,
    KeeperHello,
    News,
    Order,
    Shortage,
    frame,
    read_frame,
)
from hasched.worker.waiting import Condition
from hasched_soak.evidence import STEP_CODE
from hasched_soak.sim.host import SimHost, SimTask
from hasched_soak.sim.steps import SimSteps

KEEPER_PORT = 1
START_SECONDS = (0.1, 0.4)
STEP_SECONDS = 0.02
"""At most, for each of the steps before and after an attempt's processes."""
FULL = "the worker cannot write its journal: the disk is full"
SHUT_DOWN = "the worker was shut down"

_ORDERS: msgspec.msgpack.Decoder[Configure | Order | Ask] = msgspec.msgpack.Decoder(Configure | Order | Ask)


class _Journal:
    """Appends reach the page cache at once, and one sync at a time makes them durable."""

    def __init__(self, host: SimHost, machine: KeeperMachine, changed: Callable[[], None]) -> None:
        self.broken = False
        self._host, self._file, self._machine, self._changed = host, host.journal, machine, changed
        self._written = self._durable = 0
        self._syncing = False
        self._file.replace(records.encode(machine.ledger.lines()))

    def append(self, write: Write) -> None:
        self._written = max(self._written, write.ticket)
        self.broken |= self._file.full
        if not self.broken:
            self._file.data += records.encode(write.lines)
        self.advance()

    def advance(self) -> None:
        if self._syncing:
            return
        if self.broken and self._file.full:
            self._machine.stalled(FULL, self._host.clock())
            self._changed()
        elif self.broken:
            self._file.replace(records.encode(self._machine.ledger.lines()))
            self.broken = False
            self._reached(self._written)
        elif self._written > self._durable:
            self._syncing, ticket = True, self._written
            done = self._host.loop.run_in_executor(None, setattr, self._file, "durable", len(self._file.data))
            done.add_done_callback(lambda _: self._after_sync(ticket))

    def _after_sync(self, ticket: int) -> None:
        self._syncing = False
        self._reached(ticket)
        self.advance()

    def _reached(self, ticket: int) -> None:
        self._durable = ticket
        self._machine.synced(ticket, self._host.clock())
        self._changed()


@dataclass(slots=True)
class _Run:
    tasks: list[SimTask] = field(default_factory=list)
    steps: SimSteps | None = None
    halted: bool = False
    condition: Condition = field(default_factory=Condition)


class SimKeeper:
    """One incarnation of a keeper. It starts from the host's journal, and all else of it ends with its process."""

    def __init__(self, host: SimHost, prolog: float) -> None:
        """`prolog` is the longest time that one takes; with 0 there is none."""
        self._host, self._prolog = host, prolog
        self._boot = f"boot {host.boots}"
        self._runs: dict[Key, _Run] = {}
        self._agent: asyncio.StreamWriter | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = inf
        self._shortage = Shortage("")
        self._listening = self._ending = False

    async def run(self) -> None:
        host = self._host
        await asyncio.sleep(host.rng.uniform(*START_SECONDS))
        ledger, sound = records.replay(bytes(host.journal.data))
        if not sound:
            ledger.id = f"{host.rng.getrandbits(64):016x}"
        host.kill_tasks()
        self._machine = KeeperMachine(host.name, self._boot, ledger)
        self._journal = _Journal(host, self._machine, self._changed)
        self._flush()
        deadline = host.clock() + KILL_PATIENCE
        while not self._machine.settled and host.clock() < deadline:
            await asyncio.sleep(STEP_SECONDS)
        await asyncio.start_server(self._serve, host.name, KEEPER_PORT)
        self._listening = True
        while True:
            await asyncio.sleep(WATCH_EVERY)
            self._journal.advance()
            self._flush()

    async def end(self) -> None:
        """As on SIGTERM. Returns once the exits are on disk and told."""
        if self._listening:
            self._ending = True
            self._machine.close(SHUT_DOWN, self._host.clock())
            self._flush()
            while not self._machine.settled:
                await asyncio.sleep(STEP_SECONDS)

    def _changed(self) -> None:
        self._host.loop.call_soon(self._flush)

    def _tick(self) -> None:
        self._timer_due = inf
        self._machine.tick(self._host.clock())
        self._flush()

    def _flush(self) -> None:
        reason = SHUT_DOWN if self._ending else FULL if self._journal.broken else ""
        if (shortage := Shortage(reason, max(self._host.files_in_memory, default=0))) != self._shortage:
            self._shortage = shortage
            self._tell(shortage)
        for effect in self._machine.take():
            self._perform(effect)
        if (due := self._machine.next_due()) < self._timer_due:
            if self._timer:
                self._timer.cancel()
            # The floor keeps the timer from ringing a rounding error early, again and again.
            wait = max(0.0, due - self._host.clock()) / self._host.rate + 1e-6
            self._timer, self._timer_due = self._host.loop.call_later(wait, self._tick), due

    def _perform(self, effect: Effect) -> None:
        match effect:
            case Write():
                self._journal.append(effect)
            case Launch():
                self._runs[effect.assignment.key] = _Run()
                self._host.loop.create_task(self._carry_out(effect.assignment))
            case Halt():
                if run := self._runs.get(effect.key):
                    run.halted = True
                    run.condition.notify()
                    for task in run.tasks:
                        task.send(effect.signal)
                        task.pause(False)
            case Proceed():
                if run := self._runs.get(effect.key):
                    run.condition.notify()
            case Send():
                for task in self._runs[effect.key].tasks:
                    task.send(effect.signal)
            case Pause():
                for task in self._runs[effect.key].tasks:
                    task.pause(effect.paused)
            case _:
                self._tell(effect)

    async def _carry_out(self, job: Assignment) -> None:
        host, run, result = self._host, self._runs[job.key], Result()
        await asyncio.sleep(host.rng.uniform(0, STEP_SECONDS))
        if self._journal.broken:
            result = handed_back(FULL)
        elif host.troubles:
            result = Result("host_failed", reason=f"trouble with the {host.troubles[-1]}", fault=host.troubles[-1])
            await asyncio.sleep(host.rng.uniform(0, self._prolog))
        elif await self._prepare(job.key, run):
            result = await self._execute(job, run)
        result.steps = run.steps.conclude() if run.steps else None
        self._machine.over(job.key, host.clock())
        await asyncio.sleep(host.rng.uniform(0, STEP_SECONDS))
        del self._runs[job.key]
        self._machine.gone(job.key, result, host.clock())
        self._flush()

    async def _prepare(self, key: Key, run: _Run) -> bool:
        """Runs the prolog and waits for those of the other hosts. False if the attempt is ended meanwhile."""
        if self._prolog:
            await run.condition.within(self._host.rng.uniform(0, self._prolog), lambda: run.halted)
        if not run.halted:
            self._machine.prepared(key, self._host.clock())
            self._flush()
            await run.condition.until(lambda: run.halted or self._machine.may_begin(key))
        return not run.halted

    async def _execute(self, job: Assignment, run: _Run) -> Result:
        count = job.share.tasks if job.launch == "each" else int(job.host_rank == 0)
        run.tasks = [self._host.spawn(job, rank) for rank in range(count)]
        self._machine.started(job.key, 20_000 + job.job % 10_000, self._host.clock())
        self._flush()
        if run.tasks and run.tasks[0].plan.steps:
            run.steps = SimSteps(job, self._host.clock)
            run.steps.begin()
            run.tasks[0].mark("step", STEP_CODE)
        if not run.tasks:
            await run.condition.until(lambda: run.halted)
            return Result("stopped")
        statuses = [await asyncio.shield(task.status) for task in run.tasks]
        return Result("exited", *next((status for status in statuses if status[0]), statuses[0]))

    def _tell(self, message: KeeperHello | News | KeeperAnswer) -> None:
        if self._agent:
            self._agent.write(frame(message))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while True:
                message = _ORDERS.decode(await read_frame(reader))
                if isinstance(message, Configure):
                    self._handshake(writer)
                elif writer is not self._agent:
                    return
                elif isinstance(message, Ask):
                    self._tell(self._answer(message))
                else:
                    self._machine.receive(message, self._host.clock())
                    self._flush()

    def _answer(self, ask: Ask) -> KeeperAnswer:
        if (request := ask.request) is None:
            usage = (
                run.steps.usage() if run.steps else AttemptUsage(*key, mem_mb=10) for key, run in self._runs.items()
            )
            return KeeperAnswer(ask.id, usage=tuple(usage))
        run = self._runs.get((request.job, request.attempt))
        return KeeperAnswer(
            ask.id, run.steps.answer(request) if run and run.steps else Failure("not_found", "no steps")
        )

    def _handshake(self, writer: asyncio.StreamWriter) -> None:
        self._flush()
        if self._agent:
            self._agent.close()
        self._agent, ledger = writer, self._machine.ledger
        hello = KeeperHello(
            ledger.id,
            self._boot,
            self._machine.held(),
            ledger.epoch,
            ledger.term,
            shortage=self._shortage.reason,
            withheld_mb=self._shortage.withheld_mb,
            assignments=self._machine.assignments(),
            forgotten=tuple(ledger.forgotten),
            prolog=bool(self._prolog),
            version=__version__,
            format=LAUNCH_FORMAT,
            level=LEVEL,
        )
        self._tell(hello)
