"""Keeps what each connected worker holds in step with the log.

A `Mirror` is the leader's picture of one agent: the attempts that it holds, what it was last told about each, and the
blobs that it has cached. `Orders.refresh` compares only the jobs that changed with the mirrors of their hosts, and
sends the difference.
"""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hasched.controller.replication.replica import Replica
from hasched.controller.workers.liveness import HostLink
from hasched.core.diskio import reserved_rates
from hasched.model.arrays import parse_array
from hasched.model.errors import Invalid
from hasched.model.jobs import Attempt, Job
from hasched.model.launch import Assignment, Element, Key, Wanted, assignment_of
from hasched.model.levels import worker_level
from hasched.model.link import Holding, Work
from hasched.state import State

MAX_CACHED_CHARACTERS = 16 << 20
MAX_CACHED_BLOBS = 1024
BATCH_CHARACTERS = 1 << 20
ASSIGNMENT_CHARACTERS = 2000
"""Allowed for all of an assignment but its command and its peers."""
NO_PORT = -1
"""The first host has ended without naming a port, so the others must not wait for one."""


@dataclass(slots=True)
class Mirrored:
    """An attempt that an agent has."""

    attempt: int
    wanted: Wanted | None
    reported: bool = False


@dataclass(slots=True, eq=False)
class Mirror:
    host: HostLink
    journal: str
    send: Callable[[Work], None]
    resync: Callable[[str], None]
    attempts: dict[int, Mirrored] = field(default_factory=dict)
    """By job."""
    leases: dict[Key, float] = field(default_factory=dict)
    _cached: dict[str, int] = field(default_factory=dict)
    """The sizes of the blobs that the agent has, the least recently used first."""
    _cached_size: int = 0
    _assignments: list[Assignment] = field(default_factory=list)
    _blobs: dict[str, str] = field(default_factory=dict)
    _batch_size: int = 0

    def find(self, job: int, attempt: int) -> Mirrored | None:
        known = self.attempts.get(job)
        return known if known and known.attempt == attempt else None

    def add(self, assignment: Assignment, blobs: dict[str, str]) -> None:
        for name, text in blobs.items():
            if self._cached.pop(name, None) is None:
                self._blobs[name] = text
                self._cached_size += len(text)
                self._batch_size += len(text)
            self._cached[name] = len(text)
        self._assignments.append(assignment)
        self._batch_size += ASSIGNMENT_CHARACTERS + sum(map(len, assignment.command)) + 32 * len(assignment.peers)
        if self._batch_size >= BATCH_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        if not self._assignments:
            return
        evict = []
        while self._cached_size > MAX_CACHED_CHARACTERS or len(self._cached) > MAX_CACHED_BLOBS:
            evict.append(next(iter(self._cached)))
            self._cached_size -= self._cached.pop(evict[-1])
        work = Work(tuple(self._assignments), self._blobs, tuple(evict))
        self._assignments, self._blobs, self._batch_size = [], {}, 0
        self.send(work)


class Orders:
    """After `refresh` of a job, each ready worker that the log gives a part of it has been sent what the log wants.

    Nothing is sent twice on one connection. A worker that has an attempt which the log has given up is made to resync.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._mirrors: dict[str, Mirror] = {}
        self._holders: dict[int, dict[str, Mirror]] = {}
        self._ports: dict[int, tuple[int, int]] = {}
        """For a job on several hosts: its attempt, and the port that the first host chose."""
        self._late_ports: list[int] = []
        """Jobs whose other hosts get the port with the next refresh."""
        self._unprepared: dict[int, tuple[int, set[str]]] = {}
        """For a job on several hosts: its attempt, and the hosts whose prolog is not known to have passed."""

    def attach(self, mirror: Mirror, holdings: Iterable[Holding]) -> tuple[Key, ...]:
        """Starts to follow an agent that holds these. Returns the attempts that it should hold."""
        state, name = self._replica.state, mirror.host.name
        self._mirrors[name] = mirror
        held = {(holding.job, holding.attempt): holding for holding in holdings}
        expected = []
        for id_ in sorted(state.on_worker[name]):
            attempt = state.jobs[id_].attempts[-1]
            if journal_of(attempt, name) != mirror.journal:
                continue
            expected.append((id_, attempt.number))
            if holding := held.get(expected[-1]):
                self._record(mirror, id_, attempt, holding.wanted)
                self.set_port(id_, attempt.number, holding.port or (holding.wanted.port if holding.wanted else 0))
        return tuple(expected)

    def detach(self, mirror: Mirror) -> None:
        if self._mirrors.get(mirror.host.name) is mirror:
            del self._mirrors[mirror.host.name]
        for id_ in list(mirror.attempts):
            self._release(mirror, id_)

    def set_port(self, job: int, attempt: int, port: int) -> None:
        if port > 0 and self._ports.get(job, (0, 0))[0] != attempt:
            self._ports[job] = attempt, port
            self._late_ports.append(job)

    def set_prepared(self, job: int, attempt: int, host: str) -> None:
        state = self._replica.state
        if (hosts := self._awaited(state, state.jobs[job])) and state.jobs[job].attempts[-1].number == attempt:
            hosts.discard(host)
            if not hosts:
                self.refresh([job])

    def refresh(self, ids: Iterable[int], only: Mirror | None = None) -> None:
        state = self._replica.state
        touched: dict[str, Mirror] = {}
        for id_ in ids:
            self._refresh(state, id_, only, touched)
        while self._late_ports:
            self._refresh(state, self._late_ports.pop(), None, touched)
        for mirror in touched.values():
            mirror.flush()

    def _refresh(self, state: State, id_: int, only: Mirror | None, touched: dict[str, Mirror]) -> None:
        job = state.jobs.get(id_)
        attempt = job.live_attempt if job else None
        if id_ in self._holders and only is None:
            self._release_ended(state, id_, attempt)
        if job is None or attempt is None:
            self._ports.pop(id_, None)
            self._unprepared.pop(id_, None)
            return
        port, awaited = self._port(id_, attempt), self._awaited(state, job)
        # A host that has reported says no more. If it failed, the others are told to stop with the same order.
        awaited.difference_update(each.host for each in attempt.exits)
        for rank, share in enumerate(attempt.allocation.shares):
            mirror = self._mirrors.get(share.host)
            if mirror is None or (only and mirror is not only):
                continue
            if attempt.journals[rank] == mirror.journal and id_ in state.on_worker[share.host]:
                self._offer(state, mirror, job, port if rank else 0, bool(awaited))
                touched[share.host] = mirror

    def _release_ended(self, state: State, id_: int, attempt: Attempt | None) -> None:
        for name, mirror in list(self._holders[id_].items()):
            known = mirror.attempts[id_]
            if attempt is None or attempt.number != known.attempt or id_ not in state.on_worker[name]:
                self._release(mirror, id_)
                mirror.host.leave((id_, known.attempt))
                if not known.reported:
                    # Its processes may live, on resources that the log has as free.
                    mirror.resync(f"it holds job {id_}, which the log has given up")

    def _offer(self, state: State, mirror: Mirror, job: Job, port: int, gathering: bool) -> None:
        attempt, known = job.attempts[-1], mirror.attempts.get(job.id)
        if known:
            wanted = Wanted(
                attempt.stop, bool(attempt.suspension), attempt.signals, job.spec.time_limit, port, gathering
            )
            if known.wanted != wanted and not known.reported:
                known.wanted = wanted
                mirror.add(assign(state, job, mirror.host.name, port=port, gathering=gathering), {})
        elif mirror.host.ready:
            assignment = assign(state, job, mirror.host.name, port=port, gathering=gathering)
            self._record(mirror, job.id, attempt, assignment.wanted)
            mirror.add(assignment, {name: state.blobs[name] for name in (job.env, job.script) if name in state.blobs})

    def _awaited(self, state: State, job: Job) -> set[str]:
        attempt = job.attempts[-1]
        if len(attempt.allocation.shares) == 1:
            return set()
        if self._unprepared.get(job.id, (0,))[0] != attempt.number:
            workers = (state.workers.get(share.host) for share in attempt.allocation.shares)
            self._unprepared[job.id] = attempt.number, {each.name for each in workers if each and each.facts.prolog}
        return self._unprepared[job.id][1]

    def _port(self, id_: int, attempt: Attempt) -> int:
        number, port = self._ports.get(id_, (0, 0))
        if number == attempt.number:
            return port
        return NO_PORT if any(each.host == attempt.allocation.shares[0].host for each in attempt.exits) else 0

    def _record(self, mirror: Mirror, id_: int, attempt: Attempt, wanted: Wanted | None) -> None:
        mirror.attempts[id_] = Mirrored(attempt.number, wanted)
        self._holders.setdefault(id_, {})[mirror.host.name] = mirror
        if attempt.lease is not None:
            mirror.leases[id_, attempt.number] = attempt.lease

    def _release(self, mirror: Mirror, id_: int) -> None:
        mirror.leases.pop((id_, mirror.attempts.pop(id_).attempt), None)
        del self._holders[id_][mirror.host.name]
        if not self._holders[id_]:
            del self._holders[id_]


def journal_of(attempt: Attempt, host: str) -> str:
    shares = attempt.allocation.shares
    return next(journal for share, journal in zip(shares, attempt.journals, strict=True) if share.host == host)


def assign(
    state: State, job: Job, host: str, *, number: int | None = None, port: int = 0, gathering: bool = False
) -> Assignment:
    """The host's share of the job's attempt `number`, by default the last, with what the cluster adds to it."""
    first = state.workers.get(job.attempts[-1].allocation.shares[0].host)
    assignment = assignment_of(
        job,
        host,
        epoch=state.epoch,
        number=number,
        grace=state.config.cluster.kill_grace,
        cluster=state.config.cluster.name,
        address=first.facts.address if first else "",
        element=_element(state, job),
        port=port,
        gathering=gathering,
    )
    if (level := worker_level(job.spec)) > assignment.level:
        assignment = replace(assignment, level=level)
    if assignment.share.amounts and (worker := state.workers.get(host)):
        # The config may have changed since the job was placed, to one under which its request means nothing.
        with contextlib.suppress(Invalid):
            read, write = reserved_rates(state.config, job.spec, worker.facts, assignment.share)
            return replace(assignment, read_rate=read, write_rate=write)
    return assignment


def _element(state: State, job: Job) -> Element | None:
    parent = state.jobs.get(job.parent)
    if job.index is None or parent is None:
        return None
    indexes = parse_array(parent.spec.array)
    step = indexes.runs[0].step if len(indexes.runs) == 1 else 1
    return Element(parent.id, job.index, indexes.size, indexes.runs[0].start, indexes.runs[-1][-1], step)
