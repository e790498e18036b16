"""Keeps what each connected worker holds in step with the log.

`Orders.refresh` compares only the jobs that changed with the `Mirror` of each of their hosts, and sends the difference.
What cannot leave at once waits in `lanes`, and is compared again in its turn.
"""

import contextlib
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from hasched.controller.replication.replica import Replica
from hasched.controller.workers.lanes import Lanes
from hasched.controller.workers.mirror import Mirror, Mirrored
from hasched.core.diskio import reserved_rates
from hasched.model.arrays import parse_array
from hasched.model.errors import Invalid
from hasched.model.hostlists import described
from hasched.model.jobs import Attempt, Job
from hasched.model.launch import Assignment, Element, Key, Wanted, assignment_of, wanted_of
from hasched.model.levels import worker_level
from hasched.model.lines import line_of
from hasched.model.link import Holding
from hasched.state import State

NO_PORT = -1
"""The first host has ended without naming a port, so the others must not wait for one."""


class Orders:
    """After `refresh` of a job, what the log wants of it is on its way to each ready worker that has a part of it.

    Nothing is sent twice on one connection. A worker that has an attempt which the log has given up is made to resync.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._lanes = Lanes(replica, self._send_in_turn)
        self._mirrors: dict[str, Mirror] = {}
        self._holders: dict[int, dict[str, Mirror]] = {}
        self._ports: dict[int, tuple[int, int]] = {}
        """For a job on several hosts: its attempt, and the port that the first host chose."""
        self._late: list[int] = []
        """Jobs whose other hosts get the port, or the word to start, with the next refresh."""
        self._unprepared: dict[int, tuple[int, set[str]]] = {}
        """For a job on several hosts: its attempt, and the hosts that are not known to be ready to start it."""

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
                if holding.wanted and not holding.wanted.gathering and len(attempt.allocation.shares) > 1:
                    # An earlier leader has given the word.
                    if (known := self._unprepared.get(id_)) and known[1]:
                        self._late.append(id_)
                    self._unprepared[id_] = attempt.number, set()
                self.set_port(id_, attempt.number, holding.port or (holding.wanted.port if holding.wanted else 0))
        return tuple(expected)

    def detach(self, mirror: Mirror) -> None:
        if self._mirrors.get(mirror.host.name) is mirror:
            del self._mirrors[mirror.host.name]
        self._lanes.drop(mirror)
        for id_ in list(mirror.attempts):
            self._release(mirror, id_)

    def set_port(self, job: int, attempt: int, port: int) -> None:
        if port > 0 and self._ports.get(job, (0, 0))[0] != attempt:
            self._ports[job] = attempt, port
            self._late.append(job)

    def set_prepared(self, job: int, attempt: int, host: str) -> None:
        state = self._replica.state
        if (hosts := self._awaited(state.jobs[job])) and state.jobs[job].attempts[-1].number == attempt:
            hosts.discard(host)
            if not hosts:
                self.refresh([job])

    def refresh(self, ids: Iterable[int], only: Mirror | None = None) -> None:
        state = self._replica.state
        touched: dict[str, Mirror] = {}
        for id_ in ids:
            self._refresh(state, id_, only, touched)
        while self._late:
            self._refresh(state, self._late.pop(), None, touched)
        for mirror in touched.values():
            mirror.flush()

    def _send_in_turn(self, mirror: Mirror, ids: list[int], texts: Mapping[str, str]) -> None:
        for id_ in ids:
            self._refresh(self._replica.state, id_, mirror, {}, texts)
        mirror.flush()

    def _refresh(
        self,
        state: State,
        id_: int,
        only: Mirror | None,
        touched: dict[str, Mirror],
        texts: Mapping[str, str] | None = None,
    ) -> None:
        """`texts` are given where the job has had its turn in a lane."""
        job = state.jobs.get(id_)
        attempt = job.live_attempt if job else None
        if id_ in self._holders and only is None:
            self._release_ended(state, id_, attempt)
        if job is None or attempt is None:
            self._ports.pop(id_, None)
            self._unprepared.pop(id_, None)
            return
        port, awaited = self._port(id_, attempt), self._awaited(job)
        # A host that has reported says no more. If it failed, the others are told to stop with the same order.
        awaited.difference_update(each.host for each in attempt.exits)
        for rank, share in enumerate(attempt.allocation.shares):
            mirror = self._mirrors.get(share.host)
            if mirror is None or (only and mirror is not only):
                continue
            if attempt.journals[rank] == mirror.journal and id_ in state.on_worker[share.host]:
                self._offer(state, mirror, job, port if rank else 0, bool(awaited), texts)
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

    def _offer(
        self, state: State, mirror: Mirror, job: Job, port: int, gathering: bool, texts: Mapping[str, str] | None
    ) -> None:
        attempt, known = job.attempts[-1], mirror.attempts.get(job.id)
        if known:
            wanted = wanted_of(job, attempt, port, gathering)
            if known.wanted == wanted or known.reported:
                return
        elif not mirror.host.ready:
            return
        if texts is None:
            texts = self._lanes.texts_to_go_now(mirror, job)
        elif any(name not in texts for name in self._lanes.needs(mirror, job)):
            texts = None  # The agent has dropped a blob while the others were read.
        if texts is None:
            self._lanes.add(mirror, job)
            return
        assignment = assign(state, job, mirror.host.name, port=port, gathering=gathering)
        if job.spec.lines and not known:
            assignment = replace(assignment, entry=line_of(texts[job.spec.lines[0]], job.line))
        mirror.add(state, job, assignment, texts)
        if known:
            known.wanted = wanted
        else:
            self._record(mirror, job.id, attempt, assignment.wanted)

    def _awaited(self, job: Job) -> set[str]:
        attempt = job.attempts[-1]
        if len(attempt.allocation.shares) == 1:
            return set()
        if self._unprepared.get(job.id, (0,))[0] != attempt.number:
            self._unprepared[job.id] = attempt.number, {share.host for share in attempt.allocation.shares}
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
            read, write = reserved_rates(
                state.config, job.spec, described(worker, state.config).facts, assignment.share
            )
            return replace(assignment, read_rate=read, write_rate=write)
    return assignment


def naming(state: State, job: Job, host: str, attempt: int) -> Assignment | None:
    """What a keeper names the job's own output files by. The arguments may be megabytes, and name nothing."""
    if not (job.spec.stdout or job.spec.stderr):
        return None
    bare = replace(job, spec=replace(job.spec, command=(job.spec.command[0][:256],)))
    return assign(state, bare, host, number=attempt)


def _element(state: State, job: Job) -> Element | None:
    parent = state.jobs.get(job.parent)
    if job.index is None or parent is None:
        return None
    indexes = parse_array(parent.spec.array)
    first, last = indexes.index_at(0), indexes.index_at(indexes.size - 1)
    return Element(parent.id, job.index, indexes.size, first, last, indexes.step)
