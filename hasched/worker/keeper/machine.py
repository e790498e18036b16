"""Every decision of the keeper, with no I/O and no clock of its own.

A driver calls the input methods, with the boot-time clock as `now`, and carries out what `take` returns, in order. It
answers `Write` with `synced` and `Launch` with `prepared`, `started` and `gone`, and calls `tick` when `next_due` has
come.

Two things wait for the disk, both in `synced`: an attempt is launched only once its acceptance is there, so that no
crash can start it twice, and its exit is told only once that is there, so that no crash can take it back.

Each report costs a log entry on every controller, and a dispatch in return costs another. So while short jobs come and
go, an exit waits a moment for those that are likely to follow, and they share one sync and one report.
"""

from collections import deque
from dataclasses import dataclass
from math import inf
from typing import Literal

from msgspec.structs import replace

from hasched.model.jobs import Exit, Fault, Outcome, StepHistory
from hasched.model.launch import Assignment, Key, Wanted
from hasched.worker.keeper.journal.records import (
    Accepted,
    Exited,
    Forgotten,
    JournalState,
    Line,
    Obeyed,
    Reaped,
    Spawned,
)
from hasched.worker.keeper.protocol import (
    Abort,
    Assign,
    Disown,
    Ended,
    Forget,
    Held,
    News,
    Obey,
    Order,
    Prepared,
    Renew,
    Started,
)

PORT_PATIENCE = 30.0
"""How long a host waits to hear the first host's port, before its tasks start with the likeliest one."""
GATHER_EXITS = 0.01
YOUNG = 0.1
"""An attempt that was accepted less than this long ago may be about to end."""

Target = Literal["all", "main", "steps"]


@dataclass(slots=True)
class Write:
    """Append to the journal. With a ticket, sync it and call `synced`."""

    lines: list[Line]
    ticket: int = 0


@dataclass(slots=True)
class Launch:
    assignment: Assignment
    env: str | None
    script: str | None


@dataclass(slots=True)
class Send:
    key: Key
    signal: str
    to: Target = "all"


@dataclass(slots=True)
class Halt:
    """Start nothing more, send the signal to every process, and call `gone` when none is left."""

    key: Key
    signal: str


@dataclass(slots=True)
class Pause:
    key: Key
    paused: bool


@dataclass(slots=True)
class Proceed:
    """`may_begin` has become true."""

    key: Key


Effect = Write | Launch | Send | Halt | Pause | Proceed | News


@dataclass(slots=True)
class Result:
    """How the processes ended, as far as the driver can tell."""

    outcome: Outcome = "exited"
    exit_code: int | None = None
    signal: int | None = None
    reason: str = ""
    peak_mem_mb: int = 0
    cpu_seconds: float = 0.0
    drain: str = ""
    passing: bool = False
    fault: Fault = ""
    read_mb: int = 0
    written_mb: int = 0
    gpu_percent: float | None = None
    gpu_mem_mb: int = 0
    steps: StepHistory | None = None


def handed_back(trouble: str) -> Result:
    """For trouble that the leader hears of by itself: that with the journal pauses the worker, and drains nothing."""
    return Result("host_failed", reason=trouble, passing=True)


@dataclass(slots=True)
class _Live:
    launch: Launch
    wanted: Wanted
    phase: Literal["syncing", "waiting", "preparing", "gathering", "starting", "running", "over"]
    accepted: float
    patience: float
    lease_until: float | None = None
    began: float = 0.0
    ran_for: float | None = None
    paused_at: float | None = None
    paused_for: float = 0.0
    warned_at: float | None = None
    signals: int = 0
    port: int = 0
    told_prepared: bool = False
    verdict: Result | None = None
    """The first reason for which the keeper ended it, which stands whatever the processes then do."""
    kill_at: float = inf


class KeeperMachine:
    """The state of every attempt that this keeper has, from its acceptance until the agent says that the log has its
    exit.

    Inputs change that state and queue effects, and `take` hands those over. An attempt is launched at most once, and
    only after `synced` has confirmed its acceptance.
    """

    def __init__(self, host: str, boot: str, ledger: JournalState, drain: str = "") -> None:
        """Attempts that the ledger has without an exit are lost. The driver has killed their processes."""
        self.host = host
        self.ledger = ledger
        self._boot = boot
        self._live: dict[Key, _Live] = {}
        self._effects: list[Effect] = []
        self._unwritten: list[Line] = []
        self._ticket = 0
        self._unsynced: deque[tuple[int, Key | Held]] = deque()
        self._untold: set[Key] = set()
        self._must_sync = False
        self._sync_at = inf
        self._stalled = ""
        self._closed = False
        for key, line in list(ledger.accepted.items()):
            reason = "the worker's keeper died" if line.boot == boot else "the host restarted"
            self._record_exit(Held(*key, line.epoch, Exit(*key, host, "lost", reason=reason), drain=drain))

    def take(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        if self._must_sync:
            self._ticket += 1
            effects.append(Write(self._unwritten, self._ticket))
            self._must_sync, self._sync_at = False, inf
        elif self._unwritten:
            effects.append(Write(self._unwritten, 0))
        self._unwritten = []
        return effects

    def held(self) -> tuple[Held, ...]:
        """An exit that is not yet on disk is shown as a live attempt, and told later."""
        live = (
            Held(*key, each.launch.assignment.epoch, port=each.port, prepared=each.told_prepared)
            for key, each in self._live.items()
        )
        ended = (Held(*key, each.epoch) if key in self._untold else each for key, each in self.ledger.exited.items())
        return (*live, *ended)

    def assignments(self) -> tuple[Assignment, ...]:
        return tuple(replace(each.launch.assignment, wanted=each.wanted) for each in self._live.values())

    def standing(self, key: Key) -> Literal["live", "ended", "unknown"]:
        if key in self._live:
            return "live"
        return "ended" if key in self.ledger.exited or key in self.ledger.forgotten else "unknown"

    def wanted(self, key: Key) -> Wanted:
        return self._live[key].wanted

    def verdict(self, key: Key, result: Result) -> Result:
        """What an attempt is reported as, if its processes end with `result`."""
        verdict = self._live[key].verdict
        return verdict if verdict and verdict.outcome != "exited" else result

    @property
    def settled(self) -> bool:
        return not (self._live or self._unsynced)

    def receive(self, order: Order, now: float) -> None:
        match order:
            case Assign():
                for assignment in order.assignments:
                    self._assign(assignment, order, now)
            case Forget():
                if keys := tuple(key for key in order.keys if key in self.ledger.exited and key not in self._untold):
                    self._write(Forgotten(keys))
            case Renew():
                for key, until in order.leases:
                    self._renew(key, until, now)
            case Disown():
                for key in order.keys:
                    self.kill(key, Result("stopped", reason="the cluster no longer wants this attempt"), now)
            case Abort():
                for key in [key for key, live in self._live.items() if live.phase in _UNSTARTED]:
                    self.kill(key, Result("host_failed", reason=order.reason, drain=order.reason), now)
            case Obey():
                self._obey(order, now)

    def synced(self, ticket: int, now: float) -> None:
        """Everything up to this ticket is on disk."""
        self._stalled = ""
        ended = []
        while self._unsynced and self._unsynced[0][0] <= ticket:
            _, subject = self._unsynced.popleft()
            if isinstance(subject, Held):
                self._untold.discard(subject.key)
                ended.append(subject)
            elif (live := self._live.get(subject)) and live.phase == "syncing":
                live.phase = "waiting"
                self._steer(live, now)
        if ended:
            self._effects.append(Ended(tuple(ended)))

    def stalled(self, reason: str, now: float) -> None:
        """The journal cannot be written. Exits wait for it; attempts that have not started are handed back."""
        self._stalled = reason
        for key in [key for key, live in self._live.items() if live.phase == "syncing"]:
            self.kill(key, handed_back(reason), now)

    def spawned(self, key: Key, pid: int, now: float) -> None:
        self._write(Spawned(*key, pid, now))

    def still_running(self, key: Key, pids: set[int]) -> None:
        """Of those that were spawned. A later keeper must not kill whatever has taken the others' ids."""
        if reaped := self.ledger.spawned.get(key, {}).keys() - pids:
            self._write(Reaped(*key, tuple(sorted(reaped))))

    def prepared(self, key: Key, now: float) -> None:
        """Nothing is left to do but to start the command. The driver goes on once `may_begin` says so."""
        live = self._live[key]
        live.phase = "gathering"
        self._steer(live, now)

    def may_begin(self, key: Key) -> bool:
        live = self._live[key]
        return live.patience == inf and not (live.wanted.gathering or live.verdict)

    def began(self, key: Key, now: float) -> None:
        """The time limit counts from here."""
        live = self._live[key]
        if live.phase in ("preparing", "gathering"):
            live.phase, live.began = "starting", now

    def started(self, key: Key, port: int, now: float) -> None:
        """The command runs, or the host keeps its allocation for one that runs elsewhere."""
        self.began(key, now)
        live = self._live[key]
        live.phase = "running"
        assignment = live.launch.assignment
        if len(assignment.peers) > 1 and assignment.host_rank == 0:
            live.port = port
            self._effects.append(Started(*key, port))
        self._steer(live, now)

    def task_failed(self, key: Key, now: float) -> None:
        """The other tasks might wait for it for good, so they are stopped. The driver still tells the outcome."""
        self.terminate(key, Result(), now)

    def over(self, key: Key, now: float) -> None:
        """The command has ended, so nothing that happens during the clean-up changes the outcome."""
        live = self._live[key]
        if live.phase in ("starting", "running"):
            live.ran_for = max(0.0, now - live.began)
        live.phase = "over"

    def gone(self, key: Key, result: Result, now: float) -> None:
        self.over(key, now)
        verdict, live = self.verdict(key, result), self._live.pop(key)
        known = verdict.outcome not in ("lost", "fenced", "host_failed")
        code, signal = (result.exit_code, result.signal) if known else (None, None)
        report = Exit(
            *key,
            self.host,
            verdict.outcome,
            code,
            signal,
            verdict.reason,
            live.ran_for,
            result.peak_mem_mb,
            result.cpu_seconds,
            verdict.passing,
            verdict.fault,
            read_mb=result.read_mb,
            written_mb=result.written_mb,
            gpu_percent=result.gpu_percent,
            gpu_mem_mb=result.gpu_mem_mb,
            steps=result.steps,
        )
        held = Held(*key, live.launch.assignment.epoch, report, live.port, result.drain or verdict.drain)
        youngest = next(reversed(self._live.values()), None)
        ordinary = verdict.outcome == "exited" and not held.drain
        if gathering := ordinary and youngest is not None and now - youngest.accepted < YOUNG:
            self._sync_at = min(self._sync_at, now + GATHER_EXITS)
        self._record_exit(held, at_once=not gathering)

    def kill(self, key: Key, verdict: Result, now: float) -> None:
        if live := self._live.get(key):
            self._stop(live, verdict, "KILL", 0.0, now)

    def terminate(self, key: Key, verdict: Result, now: float) -> None:
        """TERM, and KILL after the grace."""
        live = self._live[key]
        self._stop(live, verdict, "TERM", live.launch.assignment.grace, now)

    def ran_while_paused(self, key: Key, seconds: float, now: float) -> None:
        """Its owner has woken it. That time counts towards its limit, which can so be reached during a suspension."""
        live = self._live[key]
        if live.paused_at is not None and not live.verdict:
            live.paused_for -= seconds
            limit = live.wanted.time_limit
            if limit is not None and live.paused_at - live.began - live.paused_for >= limit:
                self.terminate(key, _timeout(live), now)

    def close(self, reason: str, now: float) -> None:
        """The keeper is ending. What has not begun is handed back, and what comes later is left for the next one."""
        self._closed = True
        for key, live in list(self._live.items()):
            self.kill(key, handed_back(reason) if live.phase in _UNSTARTED else Result("lost", reason=reason), now)

    def tick(self, now: float) -> None:
        self._must_sync |= self._sync_at <= now
        for live in [live for live in self._live.values() if _due(live) <= now]:
            self._steer(live, now)

    def next_due(self) -> float:
        return min(self._sync_at, min(map(_due, self._live.values()), default=inf))

    def _write(self, line: Line) -> None:
        self.ledger.add(line)
        self._unwritten.append(line)

    def _write_durably(self, line: Line, subject: Key | Held, at_once: bool = True) -> None:
        self._write(line)
        self._must_sync |= at_once
        self._unsynced.append((self._ticket + 1, subject))

    def _record_exit(self, held: Held, at_once: bool = True) -> None:
        if self._stalled and held.exit and held.exit.outcome == "host_failed":
            # Nothing ran, so there is nothing that a crash could take back.
            self._write(Exited(held))
            self._effects.append(Ended((held,)))
        else:
            self._untold.add(held.key)
            self._write_durably(Exited(held), held, at_once)

    def _obey(self, order: Obey, now: float) -> None:
        if (order.epoch, order.term) <= (self.ledger.epoch, self.ledger.term):
            return
        self._write(Obeyed(order.epoch, order.term))
        self._must_sync = True
        for key in [key for key, live in self._live.items() if live.launch.assignment.epoch < order.epoch]:
            self.kill(key, Result("lost", reason="the cluster was restored from a backup"), now)

    def _assign(self, assignment: Assignment, order: Assign, now: float) -> None:
        key, blobs = assignment.key, order.blobs
        if assignment.epoch != self.ledger.epoch or key in self.ledger.exited or self._closed:
            return
        if live := self._live.get(key):
            if live.launch.assignment.epoch == assignment.epoch:
                if live.wanted.gathering and live.patience != inf:
                    live.patience = now + PORT_PATIENCE
                live.wanted = assignment.wanted
                self._steer(live, now)
        elif assignment.journal != self.ledger.id:
            self._refuse(assignment, Result("lost", reason="the worker's journal has been replaced"))
        elif key in self.ledger.forgotten:
            self._refuse(assignment, Result("lost", reason="the worker has already run this attempt"))
        elif missing := [name for name in (assignment.env, assignment.script) if name and name not in blobs]:
            self._refuse(assignment, Result("launch_failed", reason=f"the job's stored text {missing[0]} is missing"))
        elif trouble := self._stalled or order.unfit:
            self._refuse(assignment, handed_back(trouble))
        else:
            launch = Launch(assignment, blobs.get(assignment.env), blobs.get(assignment.script))
            live = self._live[key] = _Live(launch, assignment.wanted, "syncing", now, now + PORT_PATIENCE)
            self._write_durably(Accepted(*key, assignment.epoch, self._boot, assignment.user), key)
            self._steer(live, now)

    def _refuse(self, assignment: Assignment, result: Result) -> None:
        report = Exit(*assignment.key, self.host, result.outcome, reason=result.reason, passing=result.passing)
        self._record_exit(Held(*assignment.key, assignment.epoch, report, drain=result.drain))

    def _renew(self, key: Key, until: float, now: float) -> None:
        if (live := self._live.get(key)) and live.launch.assignment.lease is not None:
            live.lease_until = max(until, live.lease_until or 0.0)
            self._steer(live, now)

    def _steer(self, live: _Live, now: float) -> None:
        """Does whatever the wishes and the clock now call for."""
        if live.phase == "over":
            return
        if live.wanted.gathering and live.phase in ("gathering", "starting", "running") and not live.told_prepared:
            live.told_prepared = True
            self._effects.append(Prepared(*live.launch.assignment.key))
        if live.kill_at <= now:
            self._stop(live, Result(), "KILL", 0.0, now)
        elif _fence(live) <= now:
            self._stop(live, Result("fenced", reason="its lease ran out with no controller in reach"), "KILL", 0.0, now)
        elif _deadline(live) <= now:
            self._stop(live, _timeout(live), "TERM", live.launch.assignment.grace, now)
        elif stop := live.wanted.stop:
            self._stop(live, Result("stopped", reason=stop.reason), stop.signal, stop.grace, now)
        elif live.phase == "waiting":
            self._launch(live, now)
        elif live.phase == "gathering":
            if _has_port(live, now) and not live.wanted.gathering:
                self._effects.append(Proceed(live.launch.assignment.key))
        elif live.phase == "running" and not live.verdict:
            self._tend(live, now)

    def _launch(self, live: _Live, now: float) -> None:
        assignment = live.launch.assignment
        leased = assignment.lease is None or (live.lease_until or 0.0) > now
        # While hosts are gathering, the first cannot name a port before this one is ready.
        if (_has_port(live, now) or live.wanted.gathering) and leased and not live.wanted.suspended:
            live.phase = "preparing"
            self._effects.append(live.launch)

    def _tend(self, live: _Live, now: float) -> None:
        key, warning = live.launch.assignment.key, live.launch.assignment.warning
        if live.wanted.suspended != (live.paused_at is not None):
            self._pause(live, live.wanted.suspended, now)
        for signal in live.wanted.signals:
            if signal.number > live.signals:
                live.signals = signal.number
                self._effects.append(Send(key, signal.name, signal.to))
        if warning and _warning(live) <= now:
            live.warned_at = now - live.began - live.paused_for
            self._effects.append(Send(key, warning.signal, warning.to))

    def _pause(self, live: _Live, paused: bool, now: float) -> None:
        if live.paused_at is not None:
            live.paused_for += now - live.paused_at
        live.paused_at = now if paused else None
        self._effects.append(Pause(live.launch.assignment.key, paused))

    def _stop(self, live: _Live, verdict: Result, signal: str, grace: float, now: float) -> None:
        key, first = live.launch.assignment.key, live.verdict is None
        if live.phase == "over" or (not first and live.kill_at == inf):
            return
        live.verdict = live.verdict or verdict
        if live.phase in ("syncing", "waiting"):
            self.gone(key, Result(), now)
        elif signal == "KILL" or grace <= 0:
            live.kill_at = inf
            self._effects.append(Halt(key, "KILL"))
        else:
            live.kill_at = min(live.kill_at, now + grace)
            if first:
                self._effects.append(Halt(key, signal))
                if live.paused_at is not None:
                    self._pause(live, False, now)


_UNSTARTED = ("syncing", "waiting", "preparing", "gathering")


def _timeout(live: _Live) -> Result:
    return Result("timeout", reason=f"it reached its time limit of {live.wanted.time_limit:g} s")


def _has_port(live: _Live, now: float) -> bool:
    """Whether the wait for the first host's port is over. Time spent gathering does not count."""
    assignment = live.launch.assignment
    if assignment.launch != "each" or assignment.host_rank == 0 or live.wanted.port:
        live.patience = inf
    elif live.patience <= now:
        live.patience = now + PORT_PATIENCE if live.wanted.gathering else inf
    return live.patience == inf


def _due(live: _Live) -> float:
    if live.phase in ("syncing", "over") or (live.verdict and live.kill_at == inf):
        return inf
    if live.phase == "waiting":
        return live.patience
    patience = live.patience if live.phase == "gathering" and not live.verdict else inf
    return min(live.kill_at, patience, _fence(live), _deadline(live), _warning(live))


def _fence(live: _Live) -> float:
    return inf if live.lease_until is None or live.phase in ("syncing", "waiting") else live.lease_until


def _deadline(live: _Live) -> float:
    limit = live.wanted.time_limit
    if limit is None or live.verdict or live.paused_at is not None or live.phase in _UNSTARTED:
        return inf
    return live.began + live.paused_for + limit


def _warning(live: _Live) -> float:
    warning, limit = live.launch.assignment.warning, live.wanted.time_limit
    if not warning or limit is None or live.phase != "running" or _deadline(live) == inf:
        return inf
    # A warning at the very start would kill the job before it could set a handler.
    after = limit - warning.before if warning.before < limit else limit / 2
    # Only a limit that has since been raised calls for a second warning.
    if live.warned_at is not None and after <= live.warned_at + 0.001:
        return inf
    return live.began + live.paused_for + after
