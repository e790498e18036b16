"""Plausible slips, one or more for each promise, patched into the product for one run to show that the suite can fail.

The product has no switch for any of them. A name that it no longer has is an error.
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from hasched.controller.hostpools.scaler import Scaler
from hasched.controller.replication.replica import Replica
from hasched.controller.service.cron import next_due
from hasched.controller.service.timekeeper import Timekeeper
from hasched.controller.workers.attendance import Attendance
from hasched.controller.workers.session import Session
from hasched.core.engine import Core
from hasched.core.policies import Balance
from hasched.model.events import WorkerChanged
from hasched.state import actions, dispatch
from hasched.state.keys import KeyIndex
from hasched.worker import agent
from hasched.worker.keeper import machine as keeper_machine
from hasched.worker.keeper.journal.records import Accepted, Forgotten
from hasched.worker.keeper.machine import KeeperMachine, Pause, Result
from hasched.worker.keeper.steps.table import StepTable
from hasched_raft.leading import Leadership
from hasched_raft.membership import MembershipLog
from hasched_raft.outbox import Outbox
from hasched_raft.rejoin import Rejoin
from hasched_soak.evidence import Promise

Planted = AbstractContextManager[object]


class SimBug(NamedTuple):
    promise: Promise
    plant: Callable[[], Planted]


def _wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Planted:
    """The wrapper gets the original first."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args: wrapper(original, *args))


@contextmanager
def _answer_before_sync() -> Iterator[None]:
    with (
        patch.object(Outbox, "post", lambda outbox, peer, message: outbox._free.append((peer, message))),
        patch.object(Outbox, "applicable", property(lambda outbox: outbox._journal.commit)),
        # With watermarks, the cluster would notice what it has lost, and stop before anybody could read that.
        patch("hasched.controller.replication.witness.Witness.watermark", None),
    ):
        yield


@contextmanager
def _change_before_commit() -> Iterator[None]:
    """A new leader serves at once, and raft does not hold its changes back either."""

    async def lead(original: Any, replica: Replica, *rest: Any) -> None:
        replica._set_leading(True)
        await original(replica, *rest)

    with _wrapped(Replica, "_lead", lead), patch.object(Leadership, "_has_committed", lambda _: True):
        yield


def _ignore_members_in_snapshot() -> Planted:
    def loaded(original: Any, log: MembershipLog, index: int, tail_kept: bool) -> None:
        before = log._held[0][1]
        original(log, index, tail_kept)
        log._held[0] = index, before

    return _wrapped(MembershipLog, "loaded", loaded)


def _rejoin_by_settings() -> Planted:
    return patch.object(Rejoin, "_memberships", lambda rejoin: [rejoin._context.membership])


def _skip_journal() -> Planted:
    def write(original: Any, machine: KeeperMachine, line: Any) -> None:
        original(machine, Forgotten(()) if isinstance(line, Accepted) else line)

    return _wrapped(KeeperMachine, "_write", write)


def _lose_at_hang_up() -> Planted:
    def end(original: Any, session: Session, reason: str) -> None:
        if not session.ended:
            session.host.heard = -math.inf
        original(session, reason)

    return _wrapped(Session, "end", end)


def greedy_scheduler() -> Planted:
    """It takes every host for twice its size. That alone must not break P5."""

    def doubled(event: Any) -> Any:
        if not (isinstance(event, WorkerChanged) and (worker := event.worker)):
            return event
        facts = replace(worker.facts, cpus=2 * worker.facts.cpus, mem_mb=2 * worker.facts.mem_mb)
        return replace(event, worker=replace(worker, facts=facts))

    return _wrapped(Core, "push", lambda original, core, events: original(core, list(map(doubled, events))))


@contextmanager
def _skip_recheck() -> Iterator[None]:
    with greedy_scheduler(), patch.object(dispatch, "_why_not_fit", lambda *_: None):
        yield


def _clock_in_apply() -> Planted:
    def event_time(original: Any, job: Any, now: float) -> Any:
        return original(job, now + asyncio.get_running_loop().time() % 0.001)

    return _wrapped(dispatch, "event_time", event_time)


def _skip_barrier() -> Planted:
    async def barrier(original: Any, replica: Replica) -> None:
        if not replica.leading:
            await original(replica)

    return _wrapped(Replica, "barrier", barrier)


def _report_once() -> Planted:
    return _wrapped(agent, "reconcile", lambda original, *args: original(*args)._replace(report=()))


def _unrecorded_chance() -> Planted:
    signs = itertools.cycle((1, -1, -1, 1, -1, 1, 1))
    return _wrapped(Balance, "hosts", lambda original, *args: original(*args) * next(signs))


def _ignore_suspend() -> Planted:
    def take(original: Any, machine: KeeperMachine) -> list[object]:
        return [effect for effect in original(machine) if not isinstance(effect, Pause)]

    return _wrapped(KeeperMachine, "take", take)


def _repeat_signals() -> Planted:
    def tend(original: Any, machine: KeeperMachine, live: Any, now: float) -> None:
        live.signals = 0
        original(machine, live, now)

    return _wrapped(KeeperMachine, "_tend", tend)


def _ignore_cancel() -> Planted:
    def stop(original: Any, machine: KeeperMachine, live: Any, verdict: Result, *rest: Any) -> None:
        if "cancel" not in verdict.reason:
            original(machine, live, verdict, *rest)

    return _wrapped(KeeperMachine, "_stop", stop)


def _spare_disowned() -> Planted:
    def kill(original: Any, machine: KeeperMachine, key: Any, verdict: Result, now: float) -> None:
        if verdict.outcome != "stopped":
            original(machine, key, verdict, now)

    return _wrapped(KeeperMachine, "kill", kill)


def _start_again() -> Planted:
    """A new leader takes the hosts that are starting for ones that its predecessor never got to."""

    def observe(original: Any, scaler: Scaler, term: Any) -> None:
        for name, host in sorted(scaler._replica.state.pool_hosts.items()):
            if host.state == "starting" and name not in term.watches and name not in term.busy:
                scaler._run(("", "start"), {"HASCHED_HOST": name, "HASCHED_JOIN_TOKEN": "lost"}, host.join_timeout)
        original(scaler, term)

    return _wrapped(Scaler, "_observe", observe)


def _trust_earlier_stop() -> Planted:
    async def try_stop(original: Any, scaler: Scaler, term: Any, name: str, token: str) -> Any:
        return None if token in term.quiet_at else await original(scaler, term, name, token)

    return _wrapped(Scaler, "_try_stop", try_stop)


def _catch_up_due_times() -> Planted:
    """The next due time is counted from the last, and not from now."""

    def run(original: Any, keeper: Timekeeper, schedule: Any, following: float) -> Any:
        return original(keeper, schedule, next_due(schedule.cron, schedule.zone, schedule.due))

    return _wrapped(Timekeeper, "_run", run)


BUGS = {
    "answer-before-sync": SimBug("P1", _answer_before_sync),
    "change-before-commit": SimBug("P1", _change_before_commit),
    "rejoin-by-settings": SimBug("P1", _rejoin_by_settings),
    "keep-truncated-change": SimBug("P6", lambda: patch.object(MembershipLog, "truncated", lambda *_: None)),
    "ignore-members-in-snapshot": SimBug("P6", _ignore_members_in_snapshot),
    "ignore-suspend": SimBug("P1", _ignore_suspend),
    "ignore-cancel": SimBug("P1", _ignore_cancel),
    "drop-requeue-changes": SimBug("P1", lambda: patch.object(actions, "_for_next_attempt", lambda _, job, __: job)),
    "repeat-signals": SimBug("P2", _repeat_signals),
    "ignore-keys": SimBug("P2", lambda: patch.object(KeyIndex, "find", lambda *_: None)),
    "catch-up-due-times": SimBug("P2", _catch_up_due_times),
    "skip-journal": SimBug("P3", _skip_journal),
    "forget-hold": SimBug("P3", lambda: patch.dict(actions.ACTIONS, hold=lambda *_: 1)),
    "lose-at-hang-up": SimBug("P4", _lose_at_hang_up),
    "skip-recheck": SimBug("P5", _skip_recheck),
    "ignore-time-limit": SimBug("P5", lambda: patch.object(keeper_machine, "_deadline", lambda _: math.inf)),
    "spare-disowned": SimBug("P5", _spare_disowned),
    "start-host-again": SimBug("P5", _start_again),
    "trust-earlier-stop": SimBug("P5", _trust_earlier_stop),
    "clock-in-apply": SimBug("P6", _clock_in_apply),
    "skip-barrier": SimBug("P7", _skip_barrier),
    "forget-steps": SimBug("P4", lambda: patch.object(StepTable, "close", lambda *_: None)),
    "deaf-to-clients": SimBug("P4", lambda: patch.object(Attendance, "heard", lambda *_: None)),
    "never-abandon": SimBug("P8", lambda: patch.object(Attendance, "_abandon", lambda *_: None)),
    "report-once": SimBug("P8", _report_once),
    "unrecorded-chance": SimBug("P9", _unrecorded_chance),
}
