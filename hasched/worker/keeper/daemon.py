"""The keeper's loop: it serves one agent at a time, feeds the machine, carries out its effects, and keeps watch."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from math import inf
from pathlib import Path
from typing import Any

import msgspec

from hasched.model.launch import LAUNCH_FORMAT, Failure, Key
from hasched.model.levels import LEVEL
from hasched.version import __version__
from hasched.worker.keeper.attempt import LiveAttempt, hook_variables
from hasched.worker.keeper.journal.file import JournalFile, load_ledger
from hasched.worker.keeper.journal.records import Accepted
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.leftovers import LeftoverWatch
from hasched.worker.keeper.machine import Effect, Halt, KeeperMachine, Launch, Pause, Proceed, Send, Write, handed_back
from hasched.worker.keeper.overflow import Overflow
from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.process.tracking import kill_leftovers
from hasched.worker.keeper.protocol import (
    PID_FILE,
    READ_ONCE,
    SOCKET_FILE,
    Abort,
    Ask,
    Configure,
    KeeperAnswer,
    KeeperHello,
    KeeperSettings,
    News,
    Order,
    Shortage,
    Unhealthy,
    boot_time,
    frame,
    read_frame,
)
from hasched.worker.keeper.requests import Requests
from hasched.worker.keeper.sampler import Sampler
from hasched.worker.waiting import Condition

log = logging.getLogger(__name__)

WATCH_EVERY = 1.0
TIDY_EVERY = 60.0
KILL_PATIENCE = 10.0
REPEAT_UNHEALTHY_AFTER = 30.0
DELETED = "the worker's folder was deleted"

_decoder: msgspec.msgpack.Decoder[Configure | Order | Ask] = msgspec.msgpack.Decoder(Configure | Order | Ask)


class Keeper:
    """Every input goes to the machine and is followed by `_flush`, which carries out the machine's effects in order.

    What the agent misses while it is away is in the next `KeeperHello`, so nothing is queued for it. The keeper ends
    its jobs only when it is told to end, or when its folder is deleted.
    """

    def __init__(self, folder: Path, settings: KeeperSettings, lock: int) -> None:
        """Blocks until whatever an earlier keeper left running is dead. Raises `Invalid` or `OSError`."""
        self._folder = folder
        self._lock = lock
        self._first_settings = settings
        self._loop = asyncio.get_running_loop()
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._condition = Condition()
        self._reconfigured = asyncio.Event()
        self._runs: dict[Key, LiveAttempt] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._agent: asyncio.StreamWriter | None = None
        self._flush_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = inf
        self._told_unhealthy: dict[str, float] = {}
        self._ending: asyncio.Future[str] = self._loop.create_future()
        self._unhealthy_at_start = ""
        self._told_shortage = Shortage("")
        ledger = load_ledger(folder)
        self._host = host = KeeperHost(folder, settings, ledger.id, self._spawned)
        self._lost = [line for line in ledger.accepted.values() if line.boot == self._boot]
        survivors = kill_leftovers(ledger, self._boot, host.token, host.isolation.hierarchy, KILL_PATIENCE)
        drain = f"processes of an earlier keeper cannot be killed: {survivors[:8]}" if survivors else ""
        self._machine = KeeperMachine(settings.name, self._boot, ledger, drain)
        self._journal = JournalFile(folder, ledger, self._synced, self._stalled)
        self._sampler = Sampler(host, self._machine, self._runs, self._condition, self._changed)
        self._overflow = Overflow(host, self._machine, self._runs, self._condition, self._changed)
        self._leftovers = LeftoverWatch(host, self._runs, self._changed)
        self._requests = Requests(host, self._machine, self._runs, self._condition, self._sampler.usage_of)

    async def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._end, "the worker was shut down")
        self._loop.add_signal_handler(signal.SIGHUP, lambda: None)
        epilogs = await asyncio.gather(*map(self._late_epilog, self._lost))
        self._unhealthy_at_start = next(filter(None, epilogs), "")
        self._leftovers.count_memory()
        self._flush()
        await self._condition.within(KILL_PATIENCE, lambda: self._machine.settled)
        self._server = await asyncio.start_unix_server(self._serve, sock=_bind(self._folder), limit=1 << 20)
        log.info(
            "keeper %s started with journal %s; isolation: %s",
            __version__,
            self._machine.ledger.id,
            self._host.isolation.kind,
        )
        for gap in self._host.isolation.unenforced:
            log.info("not enforced by the kernel: %s", gap)

    async def run(self) -> None:
        """Returns when the keeper has ended its jobs."""
        watches = (self._sampler.run, self._overflow.run, self._leftovers.watch_memory, self._leftovers.watch_scratch)
        for task in (self._watch, self._tidy, self._check_health, *watches):
            self._start(task())
        reason = await asyncio.shield(self._ending)
        log.info("ending: %s", reason)
        self._server.close()
        epilog = self._host.settings.script_timeout if self._host.settings.epilog else 0.0
        await self._condition.within(KILL_PATIENCE + epilog, lambda: self._machine.settled)
        self._flush()
        if self._agent:
            with contextlib.suppress(OSError):
                await asyncio.wait_for(self._agent.drain(), 1.0)
        self._host.isolation.close()
        if not self._host.workspace.root.is_relative_to(self._folder):
            self._host.workspace.dismantle()

    def _end(self, reason: str) -> None:
        """The verdicts come at once. A shutdown signals the jobs too, and what they then do is not their outcome."""
        if not self._ending.done():
            self._ending.set_result(reason)
            self._machine.close(reason, boot_time())
            self._flush()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            # A keeper that cannot trust its own state makes way: the next one kills its jobs and reports them lost.
            log.critical("the keeper has met a fault of its own", exc_info=error)
            os._exit(1)

    def _spawned(self, key: Key, pid: int) -> None:
        self._machine.spawned(key, pid, boot_time())
        self._changed()

    def _synced(self, ticket: int) -> None:
        self._machine.synced(ticket, boot_time())
        self._changed()

    def _stalled(self, reason: str) -> None:
        self._machine.stalled(reason, boot_time())
        self._changed()

    def _changed(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _tick(self) -> None:
        self._timer_due = inf
        self._machine.tick(boot_time())
        self._flush()

    def _flush(self) -> None:
        self._flush_due = False
        # An ending keeper says so first, or the room that its lost jobs leave would be given to others, to be lost too.
        shortage = self._leftovers.shortage(self._ending.result() if self._ending.done() else self._journal.trouble)
        if shortage != self._told_shortage:
            self._told_shortage = shortage
            self._tell(shortage)
        for effect in self._machine.take():
            self._perform(effect)
        self._condition.notify()
        if (due := self._machine.next_due()) < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_later(max(0.0, due - boot_time()), self._tick), due

    def _perform(self, effect: Effect) -> None:
        match effect:
            case Write():
                self._journal.append(effect.lines, effect.ticket)
            case Launch():
                run = self._runs[effect.assignment.key] = LiveAttempt(self._host, self._machine, effect, self._changed)
                self._start(self._carry_out(run))
            case Send() | Halt() | Pause() | Proceed() if effect.key not in self._runs:
                pass
            case Send():
                self._runs[effect.key].send(effect.signal, effect.to)
            case Halt():
                self._runs[effect.key].halt(effect.signal)
            case Pause():
                self._runs[effect.key].pause(effect.paused)
            case Proceed():
                self._runs[effect.key].condition.notify()
            case _:
                self._tell(effect)

    async def _carry_out(self, run: LiveAttempt) -> None:
        trouble = self._journal.trouble
        result = run.conclude(handed_back(trouble)) if trouble else await run.carry_out()
        if result.outcome == "host_failed" and self._is_deleted():
            # Nothing is wrong with the host, and a drain would outlast this keeper.
            self._end(DELETED)
            result = handed_back(DELETED)
        del self._runs[run.job.key]
        self._requests.retire(run)
        self._machine.gone(run.job.key, result, boot_time())
        self._changed()
        run.condition.notify()

    async def _late_epilog(self, lost: Accepted) -> str:
        settings = self._host.settings
        if not settings.epilog:
            return ""
        variables = hook_variables(settings.name, lost.job, lost.attempt, lost.user)
        return await self._host.hooks.run("epilog", settings.epilog, variables, settings.script_timeout)

    def _tell(self, message: KeeperHello | News | KeeperAnswer) -> None:
        if self._agent and not self._agent.is_closing():
            self._agent.write(frame(message))

    def _tell_unhealthy(self, reason: str) -> None:
        now = boot_time()
        self._told_unhealthy = {
            said: at for said, at in self._told_unhealthy.items() if now - at < REPEAT_UNHEALTHY_AFTER
        }
        if reason and reason not in self._told_unhealthy:
            log.warning("the host is unfit: %s", reason)
            self._told_unhealthy[reason] = now
            self._tell(Unhealthy(reason))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                body = await read_frame(reader)
                message = _decoder.decode(body)
                if isinstance(message, Configure):
                    self._handshake(message.settings, writer)
                elif writer is not self._agent:
                    return
                elif isinstance(message, Ask):
                    self._start(self._answer(message, writer))
                else:
                    self._machine.receive(message, boot_time())
                    self._flush()
        except msgspec.DecodeError as error:
            log.error("the agent sent what this keeper cannot read: %s", error)
        except OSError:
            pass
        finally:
            writer.close()

    def _handshake(self, settings: KeeperSettings, writer: asyncio.StreamWriter) -> None:
        # News from before the handshake is in the handshake.
        self._flush()
        if self._agent and self._agent is not writer:
            self._agent.close()
        self._agent = writer
        if settings != self._host.settings:
            self._host.configure(settings)
            self._reconfigured.set()
        accounts, ledger = self._host.accounts, self._machine.ledger
        hello = KeeperHello(
            journal=ledger.id,
            boot=self._boot,
            held=self._machine.held(),
            assignments=self._machine.assignments(),
            forgotten=tuple(ledger.forgotten),
            epoch=ledger.epoch,
            term=ledger.term,
            isolation=self._host.isolation.kind,
            unenforced=self._host.isolation.unenforced,
            only_user=accounts.only_user,
            refuses_root=accounts.switches and not settings.allow_root,
            sick=self._host.unhealthy or self._unhealthy_at_start,
            pid=os.getpid(),
            version=__version__,
            format=LAUNCH_FORMAT,
            level=LEVEL,
            shortage=self._told_shortage.reason,
            withheld_mb=self._told_shortage.withheld_mb,
            note=self._told_shortage.note,
            prolog=bool(settings.prolog),
            stale=tuple(name for name in READ_ONCE if getattr(settings, name) != getattr(self._first_settings, name)),
        )
        self._unhealthy_at_start = ""
        self._tell(hello)

    async def _answer(self, ask: Ask, writer: asyncio.StreamWriter) -> None:
        if ask.request:
            try:
                answer = KeeperAnswer(ask.id, await self._requests.answer(ask.request))
            except Exception:
                # No question is worth the jobs that would be lost with the keeper.
                log.exception("cannot answer a request about job %d", ask.request.job)
                answer = KeeperAnswer(ask.id, Failure("invalid", "the worker could not make sense of the request"))
        else:
            answer = KeeperAnswer(ask.id, usage=self._sampler.usage(ask.gpus))
        if writer is self._agent:
            self._tell(answer)

    def _is_deleted(self) -> bool:
        try:
            return self._journal.deleted or not os.path.samestat(os.stat(self._folder / PID_FILE), os.fstat(self._lock))
        except (FileNotFoundError, NotADirectoryError):
            return True

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_EVERY)
            if self._is_deleted():
                self._end(DELETED)
            else:
                self._journal.tend()
            procfs.keep_spares()
            self._host.spawner.tend()
            self._host.tracker.adopt()
            for key, run in self._runs.items():
                self._machine.still_running(key, run.tree.roots)
            spool = self._host.spool
            for reason in [spool.trouble, *(run.tend() for run in self._runs.values())]:
                self._tell_unhealthy(reason)
            spool.trouble = ""
            spool.expire()
            self._requests.shed()
            # The loop's timers stand still while the host sleeps, and leases do not.
            self._machine.tick(boot_time())
            self._flush()

    async def _tidy(self) -> None:
        while True:
            await self._host.tmpdirs.sweep()
            await asyncio.sleep(TIDY_EVERY)
            self._requests.expire()
            if not self._is_deleted():
                with contextlib.suppress(OSError):
                    self._host.workspace.repair()

    async def _check_health(self) -> None:
        while True:
            if failure := await self._host.check_health():
                self._told_unhealthy.pop(failure, None)
                self._tell_unhealthy(failure)
                self._machine.receive(Abort(failure), boot_time())
                self._flush()
            self._reconfigured.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._reconfigured.wait(), self._host.settings.health_interval)


def _bind(folder: Path) -> socket.socket:
    """Only the keeper's own user can connect."""
    (folder / SOCKET_FILE).unlink(missing_ok=True)
    descriptor = os.open(folder, os.O_PATH)
    try:
        listener = socket.socket(socket.AF_UNIX)
        os.fchmod(listener.fileno(), 0o600)
        listener.bind(f"/proc/self/fd/{descriptor}/{SOCKET_FILE}")
    finally:
        os.close(descriptor)
    return listener
