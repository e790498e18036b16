"""Views of the cluster (status, workers, queues, resources), and the commands on workers and reservations."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from hasched.controller.parts import Parts
from hasched.controller.replication.members import MemberView
from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller, Pacer, Refused, commit, first_result
from hasched.controller.service.views import all_counts
from hasched.model.api import Acknowledged
from hasched.model.api.cluster import (
    ControllerView,
    GpuView,
    Health,
    Queues,
    QueueView,
    ReservationRequest,
    Reservations,
    ReservationView,
    Resources,
    ResourceView,
    SchedulerView,
    Status,
    WorkerBrief,
    Workers,
    WorkersQuery,
    WorkerState,
    WorkerTotals,
    WorkerView,
)
from hasched.model.cluster import Enrollment, Reservation, Worker
from hasched.model.commands import CreateReservation, Drain, Enroll, RequestKey
from hasched.model.config import Queue, Resource, covers, host_capacities
from hasched.model.errors import Invalid, nearest
from hasched.model.units import format_duration
from hasched.state import State, notices
from hasched.state.charges import MILLIONTHS
from hasched.version import __version__

CERTIFICATE_WARNING_SECONDS = 30 * 86_400.0
SKEW_WARNING_SECONDS = 5.0
LAG_WARNING_ENTRIES = 5000
MAX_WARNINGS = 20
MAX_PATTERNS = 32
_WORKERS_A_TURN = 200


class ClusterViews:
    def __init__(self, parts: Parts, pacer: Pacer) -> None:
        self._parts = parts
        self._replica = parts.replica
        self._pacer = pacer

    def health(self) -> Health:
        replica = self._replica
        problem = self._why_not_ready()
        return Health(
            name=replica.name,
            role=replica.role,
            term=replica.term,
            applied=replica.applied,
            url=self._parts.settings.advertised.url,
            leader=replica.leader,
            version=__version__,
            time=replica.wall(),
            ready=not problem,
            problem=problem,
        )

    def _why_not_ready(self) -> str:
        replica = self._replica
        if replica.role == "rejoining":
            return f"{replica.name} is rebuilding its state from the other controllers"
        if not replica.leading and (replica.role != "follower" or replica.leader is None):
            return replica.why_not_leading()
        return "" if self._parts.supervisor.status().synced else "its scheduler is starting"

    def own_view(self) -> ControllerView:
        return next(each for each in self.controllers() if each.name == self._replica.name)

    def controllers(self) -> list[ControllerView]:
        return [self._controller(member) for member in self._parts.members.views()]

    def _controller(self, member: MemberView) -> ControllerView:
        replica, info = self._replica, member.info
        recorded = replica.state.members.get(member.name)
        known = replica.leading and member.match_index is not None
        return ControllerView(
            name=member.name,
            role=self._role(member),
            term=info.term if info else 0,
            applied=info.applied if info else 0,
            url=member.addresses.url,
            lag=max(0, replica.applied - (member.match_index or 0)) if known else None,
            version=info.member.version if info else recorded.version if recorded else "",
            clock_skew=round(member.clock_skew, 3) if member.reachable and member.clock_skew is not None else None,
            cert_expires=info.certificate_expires if info else None,
        )

    def _role(self, member: MemberView) -> str:
        if not member.reachable or member.info is None:
            return "unreachable"
        # What a peer last said may be from before the election, which this member has just proven that it won.
        if member.name != self._replica.name and member.info.role in ("leader", "candidate"):
            return "follower" if member.match_index else "candidate"
        return member.info.role

    async def status(self) -> Status:
        async with self._pacer:
            replica, state, scheduler = self._replica, self._replica.state, self._parts.supervisor.status()
            members = self._parts.members.views()
            controllers = tuple(map(self._controller, members))
            workers = sorted(state.workers.items())
            warnings = [
                *self._member_warnings(members, controllers),
                *self._notice_warnings(),
                *self._worker_warnings(),
            ]
            if not scheduler.synced:
                failure = f"; it last failed with: {scheduler.last_failure}" if scheduler.last_failure else ""
                warnings.insert(0, f"the scheduler is starting, so no job starts just now{failure}")
            if scheduler.recording not in ("on", "off"):
                warnings.append(f"the recording has {scheduler.recording}")
            if len(warnings) > MAX_WARNINGS:
                warnings[MAX_WARNINGS:] = [f"and {len(warnings) - MAX_WARNINGS} more warnings"]
            return Status(
                cluster=state.config.cluster.name,
                leader=replica.name,
                controllers=controllers,
                workers=tuple(WorkerBrief(name=name, state=self.worker_state(each)) for name, each in workers),
                jobs=all_counts(state.counts),
                scheduler=msgspec.convert(scheduler, SchedulerView, from_attributes=True),
                config_version=state.config_version,
                epoch=state.epoch,
                time=replica.wall(),
                warnings=tuple(warnings),
            )

    def _member_warnings(self, members: list[MemberView], views: tuple[ControllerView, ...]) -> Iterator[str]:
        for member, view in zip(members, views, strict=True):
            if view.role == "unreachable":
                yield f"the controller {view.name} cannot be reached" + (
                    f": {member.problem}" if member.problem else ""
                )
            elif view.role == "rejoining":
                yield f"the controller {view.name} is rebuilding its state, and cannot vote until it has"
            elif member.info and member.info.damaged:
                yield f"the controller {view.name} has a damaged snapshot, and rebuilds it once the others can spare it"
            elif (view.lag or 0) > LAG_WARNING_ENTRIES:
                yield f"the controller {view.name} is {view.lag:,} log entries behind"
            yield from self._node_warnings(view.name, view.clock_skew, view.cert_expires)
        if len(versions := {view.version for view in views if view.version}) > 1:
            yield f"the controllers run different versions: {', '.join(sorted(versions))}"

    def _notice_warnings(self) -> Iterator[str]:
        for name, problem in sorted(self._parts.receiver_problems.items()):
            yield f"the receiver {name} takes no notifications: {problem}"
        state = self._replica.state
        if len(state.notices) >= notices.MAX_NOTICES:
            dropped = state.header.dropped_notices
            yield f"too many notifications wait, so the oldest are being dropped ({dropped:,} so far)"

    def _worker_warnings(self) -> Iterator[str]:
        workers = self._replica.state.workers
        if not workers:
            yield "no worker has joined, so no job can start"
        for name, worker in sorted(workers.items()):
            link = self._parts.hub.view(name)
            if worker.state == "lost":
                yield f"the worker {name} is lost"
            elif link.silent:
                yield f"the worker {name} has been silent for {format_duration(link.silent_for)}"
            elif link.paused:
                yield f"the worker {name} takes no work: {link.paused}"
            if link.rival:
                yield f"the worker {name} has a rival: {link.rival}"
            yield from self._node_warnings(name, link.skew, link.cert_expires)

    def _node_warnings(self, name: str, skew: float | None, expires: float | None) -> Iterator[str]:
        if skew is not None and abs(skew) > SKEW_WARNING_SECONDS:
            side = "ahead of" if skew > 0 else "behind"
            yield f"clock skew: {name} is {format_duration(abs(skew))} {side} the leader"
        if expires is not None and (left := expires - self._replica.wall()) < CERTIFICATE_WARNING_SECONDS:
            when = f"expires in {format_duration(left)}" if left > 0 else "has expired"
            yield f"the certificate of {name} {when}; renew it with `hasched cert renew`"

    def gauge_names(self) -> set[str]:
        return {gauge for name in self._replica.state.workers for gauge in self._parts.hub.view(name).gauges}

    def worker_state(self, worker: Worker) -> WorkerState:
        link = self._parts.hub.view(worker.name)
        if worker.state == "lost":
            return "lost"
        if link.silent:
            return "silent"
        if worker.drain or link.paused:
            return "draining" if self._replica.state.on_worker[worker.name] else "drained"
        return "up"

    async def workers(self, query: WorkersQuery) -> Workers:
        async with self._pacer:
            state, word = self._replica.state, query.search.lower()
            chosen = [worker for name, worker in sorted(state.workers.items()) if word in name.lower()]
            totals = worker_totals(state, chosen)
        shown, views = chosen[: query.limit], list[WorkerView]()
        for start in range(0, len(shown), _WORKERS_A_TURN):
            async with self._pacer:
                views += map(self._worker, shown[start : start + _WORKERS_A_TURN])
        return Workers(workers=tuple(views), totals=totals)

    def _worker(self, worker: Worker) -> WorkerView:
        state, name, facts = self._replica.state, worker.name, worker.facts
        config, used, link = state.config, state.used[name], self._parts.hub.view(name)
        return WorkerView(
            name=name,
            state=self.worker_state(worker),
            drain=worker.drain or link.paused,
            drained_by=worker.drained_by,
            since=worker.since,
            cpus=facts.cpus,
            used_cpus=used.cpus,
            mem_mb=facts.mem_mb,
            used_mem_mb=used.mem_mb,
            gpus=_gpus(state, worker),
            used_gpus=len(used.gpu_users),
            jobs=len(state.on_worker[name]),
            queues=tuple(key for key, queue in config.queues.items() if covers(queue.hosts, config.groups.hosts, name)),
            tags=facts.tags,
            attributes=facts.attributes,
            resources=host_capacities(worker, config),
            used_resources=used.amounts,
            gauges=link.gauges,
            address=facts.address,
            isolation=facts.isolation,
            version=facts.version,
            clock_skew=link.skew,
            connected=link.connected,
            cert_expires=link.cert_expires,
        )


def worker_totals(state: State, workers: list[Worker]) -> WorkerTotals:
    present = [worker.facts for worker in workers if worker.state != "lost"]
    used = [state.used[worker.name] for worker in workers if worker.name in state.used]
    return WorkerTotals(
        workers=len(workers),
        cpus=sum(facts.cpus for facts in present),
        used_cpus=sum(each.cpus for each in used),
        gpus=sum(len(facts.gpus) for facts in present),
        used_gpus=sum(len(each.gpu_users) for each in used),
    )


def _gpus(state: State, worker: Worker) -> tuple[GpuView, ...]:
    used, users = state.used[worker.name], dict[int, set[int]]()
    for id_ in state.on_worker[worker.name] if used.gpu_users else ():
        for share in state.jobs[id_].attempts[-1].allocation.shares:
            for use in share.gpus if share.host == worker.name else ():
                users.setdefault(use.index, set()).add(id_)
    return tuple(
        GpuView(
            **msgspec.structs.asdict(gpu),
            used_percent=used.gpu_percent.get(gpu.index, 0),
            used_mem_mb=used.gpu_mem_mb.get(gpu.index, 0),
            jobs=tuple(sorted(users.get(gpu.index, ()))),
        )
        for gpu in worker.facts.gpus
    )


def queues(state: State) -> Queues:
    """A queue that has left the config is listed, closed, for as long as it has jobs."""
    removed = Queue(open=False, description="no longer in the config")
    known = state.config.queues | dict.fromkeys(sorted(state.queue_counts.keys() - state.config.queues), removed)
    rows = [
        {**msgspec.structs.asdict(queue), "name": name, "jobs": all_counts(state.queue_counts.get(name, {}))}
        for name, queue in known.items()
    ]
    return Queues(queues=msgspec.convert(rows, tuple[QueueView, ...]))


def resources(state: State) -> Resources:
    totals, used = defaultdict[str, float](float), Counter(state.shared)
    for name, worker in state.workers.items():
        used.update(state.used[name].millionths)
        for resource, amount in host_capacities(worker, state.config).items():
            totals[resource] += amount
    known = state.config.resources | {name: Resource() for name in sorted(totals.keys() - state.config.resources)}
    rows = (
        ResourceView(
            name=name,
            kind=resource.kind,
            scope=resource.scope,
            description=resource.description,
            total=resource.total if resource.scope == "shared" else totals.get(name),
            used=used[name] / MILLIONTHS,
        )
        for name, resource in known.items()
    )
    return Resources(resources=tuple(rows))


def match_workers(state: State, words: tuple[str, ...]) -> tuple[str, ...]:
    """Names, groups and patterns. A word that matches nothing is refused, since it is most likely mistyped."""
    groups, names = state.config.groups.hosts, sorted(state.workers)
    plain = {word for word in words if word in state.workers}
    others = [word for word in words if word not in plain]
    if len(others) > MAX_PATTERNS:
        raise Invalid(f"there is no worker {others[0]!r}, and at most {MAX_PATTERNS} groups and patterns may be given")
    for word in others:
        found = {name for name in names if covers((word.removeprefix("~"),), groups, name)}
        if not found:
            raise Refused("not_found", f"no worker matches {word!r}; {nearest(word, [*names, *groups])}")
        if not word.startswith("~"):
            plain |= found
    excluded = tuple(word for word in others if word.startswith("~"))
    return tuple(name for name in (sorted(plain) or names) if covers(excluded, groups, name))


async def drain(
    replica: Replica, caller: Caller, words: tuple[str, ...], reason: str, key: RequestKey | None
) -> Acknowledged:
    """An empty reason resumes the workers."""
    names = match_workers(replica.state, words)
    await commit(replica, caller, Drain(names, reason), key)
    return Acknowledged(names=names)


async def revoke_worker(replica: Replica, caller: Caller, name: str, key: RequestKey | None) -> Acknowledged:
    state = replica.state
    if name not in state.workers and name not in state.enrollments:
        raise Refused(
            "not_found", f"there is no worker {name!r}; {nearest(name, {*state.workers, *state.enrollments})}"
        )
    standing = state.enrollments.get(name, Enrollment(name))
    await commit(replica, caller, Enroll(msgspec.structs.replace(standing, vouch=False, revoked=True)), key)
    return Acknowledged(names=(name,))


def _reservation(reservation: Reservation) -> ReservationView:
    return msgspec.convert(reservation, ReservationView, from_attributes=True)


def reservations(state: State) -> Reservations:
    ordered = sorted(state.reservations.values(), key=lambda each: (each.start, each.name))
    return Reservations(reservations=tuple(map(_reservation, ordered)))


async def reserve(
    replica: Replica, caller: Caller, request: ReservationRequest, key: RequestKey | None
) -> ReservationView:
    result = first_result(replica, caller.user, key)
    if result is None:
        start = replica.wall() if request.start is None else request.start
        hosts = match_workers(replica.state, request.hosts)
        if not hosts:
            raise Invalid("hosts: these exclude every worker")
        wanted = Reservation(request.name, start, start + request.duration, hosts, request.users, caller.user)
        result = await commit(replica, caller, CreateReservation(wanted), key)
    if result.name not in replica.state.reservations:
        raise Refused("conflict", f"the reservation {result.name} was made, and is already gone")
    return _reservation(replica.state.reservations[result.name])
