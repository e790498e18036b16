"""A controller's connections to agents, and on the leader their sessions.

Every controller sends every agent a `Handshake`, and another when it gains or loses the lead. Only the leader takes a
`Hello`. What it then knows lasts for its term: `liveness` has silence and leases, `assignments` what each worker holds,
and `session` the conversation. The hub reaches agents through `ControllerEnd` alone, so it runs on any network.
"""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from hasched.controller.replication.replica import Replica
from hasched.controller.replication.witness import Witness
from hasched.controller.workers.assignments import Orders
from hasched.controller.workers.attendance import Attendance
from hasched.controller.workers.liveness import CertifiedNode, Feed, Liveness, barred
from hasched.controller.workers.logins import LoginLists
from hasched.controller.workers.recovery import Doubts
from hasched.controller.workers.revocations import AccessLists
from hasched.controller.workers.session import RETRY_SECONDS, Session, reject
from hasched.model.cluster import Value
from hasched.model.events import Event
from hasched.model.jobs import Job
from hasched.model.launch import AttemptUsage, Failure, Reply, Request
from hasched.model.link import LINK_FORMAT, Closed, ControllerEnd, Handshake, Hello, Kept, Ping, Rejection
from hasched.model.watermarks import Watermark
from hasched.state import Changes
from hasched.state.revocations import PAUSED, paused_below

__all__ = ["CertifiedNode", "Hub", "LinkView", "barred"]

log = logging.getLogger(__name__)

IDLE_SECONDS = 120.0
"""A connection that is silent for so long is dropped. Agents ping far more often."""
MAX_CONNECTIONS_PER_NAME = 16
HEAD_START_SECONDS = 2.0
"""How long a name with running jobs is kept for the journal that has them, before another may lose them."""
WITNESSES = 3
WITNESS_SECONDS = 0.05
"""So many workers hear so soon of each new job id. The others hear of it with their next heartbeat."""
RIVAL_SECONDS = 3 * RETRY_SECONDS
RIVAL = "a second agent is using this worker's certificate; stop one, or give it its own with `hasched join`"


@dataclass(frozen=True, slots=True)
class LinkView:
    connected: bool = False
    silent: bool = False
    """Unheard for `silent_after`. The scheduler stops using a worker sooner, as soon as its connection ends."""
    silent_for: float = 0.0
    gauges: dict[str, Value] = field(default_factory=dict)
    skew: float | None = None
    """How far its wall clock is ahead of the leader's."""
    paused: str = ""
    """Why it takes no work now, by its own word."""
    rival: str = ""
    cert_expires: float | None = None
    notes: tuple[str, ...] = ()
    """What else an operator should know."""


@dataclass(slots=True)
class _Term:
    """One term of leadership."""

    hosts: Liveness
    orders: Orders
    level: int
    """The cluster's, as the sessions have registered their workers."""
    doubts: Doubts | None
    lists: AccessLists
    attendance: Attendance
    logins: LoginLists
    sessions: dict[str, Session] = field(default_factory=dict)
    kept_out: set[str] = field(default_factory=set)
    """The workers that have seen log entries which this history lacks."""
    told_id: int = 0
    telling: bool = False


@dataclass(slots=True, eq=False)
class _AgentLine:
    channel: ControllerEnd
    heard: float
    expires: float | None


class Hub:
    """A connection from each agent and, while this controller leads, at most one session for each worker's name.

    It listens to the replica: what the log commits goes out to the sessions, and what they report goes in as proposals.
    """

    def __init__(self, replica: Replica, feed: Feed, witness: Witness | None = None) -> None:
        self._replica = replica
        self._witness = witness
        self._feed = feed
        self._lines: dict[str, list[_AgentLine]] = {}
        self._term: _Term | None = None
        self._elected = asyncio.Event()
        self._closed = False
        replica.listen(self)

    @property
    def connected(self) -> int:
        return sum(session.host.ready for session in self._term.sessions.values()) if self._term else 0

    def view(self, name: str) -> LinkView:
        if self._term is None:
            return LinkView()
        hosts = self._term.hosts
        host, now = hosts.known.get(name), hosts.now()
        quiet = now - (host.heard if host else hosts.since)
        silent = quiet > self._replica.state.config.cluster.silent_after
        if host is None:
            return LinkView(False, silent, quiet)
        paused = "it is getting in step with the log" if host.connected and not host.ready else host.paused
        rival = RIVAL if now - host.rival_seen < RIVAL_SECONDS else ""
        refusals = (f"no job of {user} starts for now: {why}" for user, why in host.refused.items())
        notes = tuple(filter(None, (host.note, *refusals)))
        return LinkView(host.ready, silent, quiet, host.gauges, host.skew, paused, rival, host.cert_expires, notes)

    def usage(self, job_id: int) -> dict[str, dict[str, float]]:
        """What a running job was last seen to use on each host: memory in MiB, CPU seconds, and disk rates in MB/s."""
        job = self._replica.state.jobs.get(job_id)
        return {
            name: {"mem": each.mem_mb, "peak_mem": each.peak_mem_mb, "cpu_seconds": each.cpu_seconds}
            | {"read_rate": each.read_rate, "write_rate": each.write_rate}
            for name, each in (self.last_usage(job) if job else {}).items()
        }

    def last_usage(self, job: Job) -> dict[str, AttemptUsage]:
        if self._term is None or (attempt := job.live_attempt) is None:
            return {}
        seen = {share.host: self._term.hosts.get(share.host).usage.get(job.id) for share in attempt.allocation.shares}
        return {name: each for name, each in seen.items() if each and each.attempt == attempt.number}

    def heard_client(self, job: int, step: str) -> None:
        if self._term:
            self._term.attendance.heard(job, step)

    def login_certificates(self) -> dict[str, float]:
        """When those of the connected hosts that run no jobs expire."""
        lines = (item for item in self._lines.items() if item[0] not in self._replica.state.workers)
        return {name: expires for name, each in lines if (expires := each[-1].expires)}

    def recovery_warnings(self) -> Iterator[str]:
        if paused_below(self._replica.state):
            yield PAUSED
        if self._term and self._term.doubts:
            yield from self._term.doubts.warnings()
        for name in sorted(self._term.kept_out) if self._term and self._replica.state.header.loss else ():
            yield f"the worker {name} is kept out, with its jobs untouched, until the loss is dealt with"

    async def spread_revocations(self) -> None:
        """Returns once the revocations so far would outlast the loss of the controllers, or after a short wait."""
        if self._term:
            await self._term.lists.outlast_controllers()

    def soft_state(self) -> list[Event]:
        return self._term.hosts.soft_state() if self._term else []

    async def call(self, worker: str, request: Request) -> Reply:
        """Asks a worker's keeper. With no connection to it, the reply is an `unavailable` failure."""
        if self._term and (session := self._term.sessions.get(worker)):
            return await session.call(request)
        return Failure("unavailable", f"the worker {worker} is not connected")

    async def serve(self, peer: CertifiedNode, channel: ControllerEnd) -> None:
        """Returns when the connection has ended."""
        if self._closed:
            return
        now = asyncio.get_running_loop().time
        line, lines = _AgentLine(channel, now(), peer.expires), self._lines.setdefault(peer.name, [])
        if len(lines) >= MAX_CONNECTIONS_PER_NAME:
            min(lines, key=lambda each: each.heard).channel.close("there are too many connections under its name")
        lines.append(line)
        session, reason = None, "the controller is stopping"
        try:
            channel.send(self._handshake())
            while True:
                message = await channel.receive()
                line.heard = now()
                if self._witness and isinstance(message, Ping | Hello):
                    self._witness.hear(peer.name, message.watermark)
                if isinstance(message, Ping):
                    channel.send(self._handshake())
                elif isinstance(message, Kept):
                    if self._term:
                        self._term.lists.stored(peer.name, channel, message.stamp)
                elif session:
                    session.take(message)
                elif isinstance(message, Hello):
                    session = self._admit(peer, channel, message)
                    if self._term:
                        self._term.lists.hear(peer.name, message, channel, session)
        except Closed as error:
            reason = str(error)
        finally:
            lines.remove(line)
            if not lines:
                del self._lines[peer.name]
            if session:
                session.end(reason)
                if self._term:
                    self._term.lists.leave(peer.name, channel)
                if self._term and self._term.sessions.get(peer.name) is session:
                    del self._term.sessions[peer.name]

    def close(self) -> None:
        """Hangs up on every agent, for good."""
        self._closed = True
        for line in self._all_lines():
            line.channel.close("the controller is stopping")

    async def run(self) -> None:
        now = asyncio.get_running_loop().time
        sweep_at = now() + IDLE_SECONDS
        while True:
            term, began = self._term, now()
            pause = term.hosts.heartbeat_interval if term else IDLE_SECONDS / 2
            self._elected.clear()
            try:
                async with asyncio.timeout(pause):
                    await self._elected.wait()
            except TimeoutError:
                if now() - began > 2 * pause:
                    # The silence may be this process's own: what the agents have sent is read first.
                    await asyncio.sleep(term.hosts.heartbeat_interval if term else 1.0)
                if term and term is self._term:
                    self._watch(term)
            if now() >= sweep_at:
                sweep_at = now() + IDLE_SECONDS / 2
                for line in self._all_lines():
                    if now() - line.heard > IDLE_SECONDS:
                        line.channel.close("it is silent")

    def leadership(self, leading: bool) -> None:
        term, self._term = self._term, None
        for session in list(term.sessions.values()) if term else ():
            session.close(f"{self._replica.name} no longer leads")
        if term:
            term.lists.close()
        if term and term.doubts:
            term.doubts.close()
        if leading:
            replica = self._replica
            doubts = Doubts(replica) if replica.state.header.recovery else None
            lists = AccessLists(replica, self._witness)
            hosts = Liveness(replica, self._feed)
            self._term = _Term(
                hosts,
                Orders(replica),
                replica.state.level,
                doubts,
                lists,
                Attendance(replica, hosts, self.call),
                LoginLists(replica),
            )
            self._elected.set()
        self._send_handshakes()

    def reloaded(self) -> None:
        for session in list(self._term.sessions.values()) if self._term else ():
            session.close("the state was reloaded")

    def applied(self, index: int, changes: Changes) -> None:
        if changes.members:
            self._send_handshakes()
        if (term := self._term) is None:
            return
        if term.level != self._replica.state.level:
            term.level = self._replica.state.level
            for each in term.sessions.values():
                each.register()
        for name in changes.enrollments:
            if (session := term.sessions.get(name)) and (why := barred(self._replica.state, name, session.peer.key)):
                session.reject(why)
        for name, worker in changes.workers.items():
            if session := term.sessions.get(name):
                session.check_record()
            if worker is None and not session:
                term.hosts.known.pop(name, None)
                term.hosts.faults.forget(name)
            elif worker and not (host := term.hosts.get(name)).usable:
                # The scheduler takes a worker that is new to it as reachable.
                asyncio.get_running_loop().call_soon(term.hosts.announce, host)
        if changes.jobs:
            term.orders.refresh(changes.jobs)
        term.lists.applied()
        term.logins.applied(changes)
        if term.doubts:
            term.doubts.reconsider(changes)
        if self._witness and not term.telling:
            self._tell_witnesses(term)

    def _tell_witnesses(self, term: _Term) -> None:
        """A job that only waits reaches no worker, and somebody besides the controllers must know of it."""
        term.telling = term.told_id != self._replica.state.next_id
        if term.telling:
            term.told_id = self._replica.state.next_id
            for session in islice((each for each in term.sessions.values() if each.host.ready), WITNESSES):
                session.echo()
            asyncio.get_running_loop().call_later(WITNESS_SECONDS, self._tell_witnesses, term)

    def _watermark(self) -> Watermark | None:
        return self._witness.watermark if self._witness else None

    def _all_lines(self) -> list[_AgentLine]:
        return [line for lines in self._lines.values() for line in lines]

    def _handshake(self) -> Handshake:
        replica = self._replica
        links = tuple(sorted(member.link for member in replica.state.members.values() if member.link))
        recovered = replica.state.header.recovery.term if replica.state.header.recovery else 0
        leading = self._term is not None
        standing = (leading, replica.state.epoch, replica.term)
        return Handshake(LINK_FORMAT, replica.member_id, *standing, links, recovered, replica.state.header.revoked_at)

    def _send_handshakes(self) -> None:
        handshake = self._handshake()
        for line in self._all_lines():
            line.channel.send(handshake)

    def _admit(self, peer: CertifiedNode, channel: ControllerEnd, hello: Hello) -> Session | None:
        if (term := self._term) is None:
            channel.close(f"{self._replica.name} does not lead")
            return None
        if refusal := self._refusal(term, peer, hello):
            log.log(logging.WARNING if refusal.lasting else logging.DEBUG, "%s: %s", peer.name, refusal.reason)
            reject(channel, refusal.reason, refusal.retry_after, lasting=refusal.lasting)
            return None
        if earlier := term.sessions.get(peer.name):
            earlier.close("it has connected again")
        session = term.sessions[peer.name] = Session(
            self._replica, term.hosts, term.orders, peer, channel, hello, self._watermark, term.logins.current
        )
        return session

    def _refusal(self, term: _Term, peer: CertifiedNode, hello: Hello) -> Rejection | None:
        state, now = self._replica.state, term.hosts.now()
        if hello.format != LINK_FORMAT:
            return Rejection(f"it speaks link format {hello.format}, not {LINK_FORMAT}; upgrade it", RETRY_SECONDS)
        if why := barred(state, peer.name, peer.key):
            return Rejection(why, RETRY_SECONDS)
        if self._witness and (why := self._witness.objection(peer.name)):
            term.kept_out.add(peer.name)
            return Rejection(why, HEAD_START_SECONDS, lasting=False)
        term.kept_out.discard(peer.name)
        host, holder = term.hosts.get(peer.name), term.sessions.get(peer.name)
        if holder and not holder.ended and holder.instance != hello.instance:
            # A host that lost power leaves its connection behind. Only one that goes on speaking is a rival.
            if holder.challenged is not None and host.heard > holder.challenged + term.hosts.heartbeat_interval:
                host.rival_seen = now
                return Rejection(RIVAL, RETRY_SECONDS)
            holder.challenged = now if holder.challenged is None else holder.challenged
            return Rejection(
                "an earlier connection under its name is still open", term.hosts.heartbeat_interval, lasting=False
            )
        worker = state.workers.get(peer.name)
        stranger = worker and worker.journal != hello.journal and state.on_worker[peer.name]
        if stranger and not host.connected and (left := host.heard + HEAD_START_SECONDS - now) > 0:
            return Rejection("the journal that has its jobs may be about to return", left, lasting=False)
        return None

    def _watch(self, term: _Term) -> None:
        cluster, now = self._replica.state.config.cluster, term.hosts.now()
        patience = max(min(cluster.silent_after, cluster.lost_after), 3 * term.hosts.heartbeat_interval)
        for session in list(term.sessions.values()):
            if now - session.host.heard > patience:
                session.close(f"it has been silent for {now - session.host.heard:.0f} s")
            elif not session.ended:
                session.expire_orphans()
        term.hosts.judge()
        term.attendance.sweep()
