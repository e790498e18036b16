"""What a leader knows of each worker besides the log, and what it does about silence.

All of it is soft state that starts afresh with each term of leadership. The scheduler may use a worker only while it
has a session that is ready. One that has not been heard for `lost_after` is declared lost. Its leases are renewed no
more, and each is declared expired once it has certainly run out: a leader counts from its own last renewal, or else
from its election, since no earlier leader can have renewed a heartbeat that was sent after that.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hasched.controller.replication.replica import Replica
from hasched.controller.workers.faults import StartFailures
from hasched.model.cluster import Value
from hasched.model.commands import Call, Command, Drain, Expire, Lose, Result
from hasched.model.events import PARKED, Event, JobUsage, ResourceValues, WorkerSilence
from hasched.model.hostpools import KEY_PREFIX
from hasched.model.jobs import Exit
from hasched.model.launch import AttemptUsage, Key
from hasched.model.link import Heartbeat
from hasched.state import State

log = logging.getLogger(__name__)

Feed = Callable[[list[Event]], None]

LEASE_MARGIN = 2.0
"""Seconds for the keeper to kill an attempt whose lease has run out."""
CLOCK_RATE_MARGIN = 0.02
ATTEMPTS_A_TURN = 2000
"""When a whole rack falls silent, about so many are given up at once, which bounds the work of a log entry."""
MAX_GAUGES = 1024
MAX_REASON = 1000


class CertifiedNode(NamedTuple):
    """A node, as its certificate names it."""

    role: str
    name: str
    key: str = ""
    expires: float | None = None


def barred(state: State, name: str, key: str) -> str:
    """Why a worker's certificate is no longer good, if it is not."""
    enrollment = state.enrollments.get(name)
    if key.startswith(KEY_PREFIX) and not (enrollment and enrollment.key == key):
        return f"its pool has stopped the host {name}, so this certificate is good for nothing any more"
    if enrollment and enrollment.revoked:
        return f"the worker {name} has been revoked; enroll it again with `hasched join`"
    if enrollment and enrollment.key and enrollment.key != key:
        return f"the name {name} is enrolled with another key; revoke it, then use `hasched join`"
    return ""


@dataclass(slots=True)
class HostLink:
    name: str
    heard: float
    connected: bool = False
    ready: bool = False
    paused: str = ""
    note: str = ""
    refused: dict[str, str] = field(default_factory=dict)
    """The users whose jobs it does not get for now, and why, as the scheduler was last told."""
    gauges: dict[str, Value] = field(default_factory=dict)
    usage: dict[int, AttemptUsage] = field(default_factory=dict)
    skew: float | None = None
    cert_expires: float | None = None
    rival_seen: float = -math.inf
    renewed: dict[Key, float] = field(default_factory=dict)
    expired: set[Key] = field(default_factory=set)
    """Never to be renewed again, whatever became of the proposal that said so."""
    verdict: "asyncio.Future[Result] | None" = None
    """The last `Lose` or `Expire`. A session must not read the state while it is on its way into the log."""

    @property
    def usable(self) -> bool:
        return self.ready and not self.paused

    def leave(self, key: Key) -> None:
        self.usage.pop(key[0], None)
        self.renewed.pop(key, None)
        self.expired.discard(key)


class Liveness:
    """The soft state of all workers in one term. Each change that bears on placement is announced to the scheduler."""

    def __init__(self, replica: Replica, feed: Feed) -> None:
        self._replica = replica
        self._feed = feed
        self.now = asyncio.get_running_loop().time
        self.since = self.now()
        self.known: dict[str, HostLink] = {}
        self.faults = StartFailures()
        self._turnstile = asyncio.Lock()

    async def take_turn(self) -> None:
        """Lets one session through in a turn of the loop. After an election all of them wake at once."""
        async with self._turnstile:
            await asyncio.sleep(0)

    def get(self, name: str) -> HostLink:
        if (host := self.known.get(name)) is None:
            host = self.known[name] = HostLink(name, self.since)
        return host

    @property
    def heartbeat_interval(self) -> float:
        """Seconds between heartbeats: several fit into the shortest of the times that they hold off."""
        cluster = self._replica.state.config.cluster
        return max(0.1, min(1.0, min(cluster.silent_after, cluster.lost_after, cluster.lease) / 4))

    def soft_state(self) -> list[Event]:
        wall = self._replica.wall()
        events: list[Event] = []
        for host in map(self.get, sorted(self._replica.state.workers)):
            events += self._standing(host, wall)
            events += _usage_events(host, host.usage.values(), wall)
        return events

    def announce(self, host: HostLink) -> None:
        """Tells the scheduler whether it may use the host."""
        if host.name in self._replica.state.workers:
            self._feed(self._standing(host, self._replica.wall()))

    def _standing(self, host: HostLink, wall: float) -> list[Event]:
        values: list[Event] = [ResourceValues(wall, host.name, host.gauges, full=True)] if host.gauges else []
        paused = host.paused if host.ready else ""
        return [*values, WorkerSilence(wall, host.name, not host.usable, paused, host.refused)]

    def take_heartbeat(self, host: HostLink, heartbeat: Heartbeat, usage: list[AttemptUsage]) -> None:
        wall = self._replica.wall()
        host.skew = heartbeat.wall - wall if math.isfinite(heartbeat.wall) else None
        changed = heartbeat.gauges is not None
        if heartbeat.gauges is not None:
            sound = [item for item in heartbeat.gauges.items() if isinstance(item[1], str) or math.isfinite(item[1])]
            host.gauges = dict(sound[:MAX_GAUGES])
        if (paused := heartbeat.paused[:MAX_REASON]) != host.paused:
            log.warning("%s %s", host.name, f"takes no work: {paused}" if paused else "takes work again")
            host.paused, changed = paused, True
        if changed and host.ready:
            self.announce(host)
        moved = [each for each in usage if each.job not in host.usage or _memory(host.usage[each.job]) != _memory(each)]
        host.usage.update((each.job, each) for each in usage)
        if moved:
            self._feed(_usage_events(host, moved, wall))

    def take_exits(self, host: HostLink, exits: Iterable[Exit]) -> None:
        """Before the log has them, so that the scheduler has heard where not to put the jobs that they requeue."""
        state, now = self._replica.state, self.now()
        for each in exits:
            user = state.jobs[each.job].user
            if each.fault:
                self.faults.failed(each, user, now)
            elif each.ran_for is not None:
                blamed = self.faults.ran(each, user)
                # A job on several hosts may be running on the blamed one as well.
                if blamed and each.job not in state.on_worker.get(blamed[0], ()):
                    self._drain(*blamed)
        self._review_refusals(host, now)

    def _drain(self, name: str, reason: str) -> None:
        if (worker := self._replica.state.workers.get(name)) and not worker.drain:
            log.warning("%s is drained: %s", name, reason)
            # If the lead is lost first, the next leader comes to the same proof.
            drained = self._replica.propose(Call(Drain((name,), reason[:MAX_REASON])))
            drained.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _review_refusals(self, host: HostLink, now: float) -> None:
        if (refused := self.faults.refused(host.name, now)) != host.refused:
            host.refused = refused
            self.announce(host)

    def judge(self) -> None:
        """Proposes what has become true of workers that are away, and ends the refusals that have run out."""
        state, now = self._replica.state, self.now()
        lost_after = state.config.cluster.lost_after
        budget = ATTEMPTS_A_TURN
        for name in sorted(state.workers):
            host, worker = self.get(name), state.workers[name]
            if budget <= 0:
                return
            if host.refused:
                self._review_refusals(host, now)
            if host.verdict and not host.verdict.done():
                continue
            if worker.state == "up" and not host.connected and now - host.heard >= lost_after:
                log.warning("%s has been silent for %.0f s and is lost", name, now - host.heard)
                self._decide(host, Lose(name))
                budget -= len(state.on_worker[name])
            elif worker.state == "lost":
                budget -= self.expire(host, state.on_worker[name])

    def expire(self, host: HostLink, jobs: Iterable[int]) -> int:
        """Of these jobs, whose leases on the host nobody renews, gives up and counts those that have run out."""
        state, now = self._replica.state, self.now()
        over = []
        for id_ in sorted(jobs):
            attempt = state.jobs[id_].attempts[-1]
            if attempt.lease is not None:
                wait = attempt.lease * (1 + CLOCK_RATE_MARGIN) + LEASE_MARGIN
                if now >= host.renewed.get((id_, attempt.number), self.since) + wait:
                    over.append((id_, attempt.number))
        if over:
            log.warning("%d leases on %s have run out", len(over), host.name)
            host.expired.update(over)
            self._decide(host, Expire(host.name, tuple(over)))
        return len(over)

    def _decide(self, host: HostLink, command: Command) -> None:
        host.verdict = self._replica.propose(Call(command))


def _usage_events(host: HostLink, usage: Iterable[AttemptUsage], wall: float) -> list[Event]:
    return [JobUsage(wall, each.job, host.name, _memory(each)) for each in usage]


def _memory(usage: AttemptUsage) -> dict[str, float]:
    return {"mem": float(usage.mem_mb)} | ({PARKED: float(usage.parked_mb)} if usage.parked_mb else {})
