"""Views of the workers, and the commands on them."""

import asyncio

import msgspec

from hasched.controller.parts import Parts
from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller, Refused, commit
from hasched.model.api import Acknowledged
from hasched.model.api.cluster import (
    GpuView,
    Workers,
    WorkersQuery,
    WorkerState,
    WorkerTotals,
    WorkerView,
)
from hasched.model.cluster import Enrollment, Worker
from hasched.model.commands import Drain, Enroll, RequestKey
from hasched.model.config import covers
from hasched.model.errors import Invalid, nearest
from hasched.model.hostlists import described, host_capacities
from hasched.model.hostnames import written_out
from hasched.model.lists import is_pattern
from hasched.state import State

MAX_PATTERNS = 32
_WORKERS_A_TURN = 200


class WorkerViews:
    """Joins what the log knows of each worker with what the leader has heard over its link."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._replica = parts.replica

    def gauge_names(self) -> set[str]:
        return {gauge for name in self._replica.state.workers for gauge in self._parts.hub.view(name).gauges}

    async def page(self, query: WorkersQuery) -> Workers:
        state, word = self._replica.state, query.search.lower()
        chosen = [worker for name, worker in sorted(state.workers.items()) if word in name.lower()]
        totals = worker_totals(state, chosen)
        shown, views = chosen[: query.limit], list[WorkerView]()
        for start in range(0, len(shown), _WORKERS_A_TURN):
            await asyncio.sleep(0)
            views += map(self._worker, shown[start : start + _WORKERS_A_TURN])
        return Workers(workers=tuple(views), totals=totals)

    def _worker(self, worker: Worker) -> WorkerView:
        state, name, facts = self._replica.state, worker.name, described(worker, self._replica.state.config).facts
        config, used, link = state.config, state.used[name], self._parts.hub.view(name)
        return WorkerView(
            name=name,
            state=worker_state(self._parts, worker),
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
            unenforced=facts.unenforced,
            containers=facts.containers,
            version=facts.version,
            notes=link.notes,
            clock_skew=link.skew,
            connected=link.connected,
            cert_expires=link.cert_expires,
        )


def worker_state(parts: Parts, worker: Worker) -> WorkerState:
    link = parts.hub.view(worker.name)
    if worker.state == "lost":
        return "lost"
    if link.silent:
        return "silent"
    if worker.drain or link.paused:
        return "draining" if parts.replica.state.on_worker[worker.name] else "drained"
    return "up"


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


def match_workers(state: State, words: tuple[str, ...]) -> tuple[str, ...]:
    """Names, ranges, groups and patterns. A word that matches nothing is refused, since it is most likely mistyped."""
    groups, names = state.config.groups.hosts, sorted(state.workers)
    words = written_out(words, groups)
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


def hosts_meant(state: State, text: str) -> frozenset[str]:
    """For a filter: the workers that a list takes in, and the hosts that it names, which may be gone. Never empty."""
    groups = state.config.groups.hosts
    words = written_out((text,), groups)
    if sum(word in groups or is_pattern(word) for word in words) > MAX_PATTERNS:
        raise Invalid(f"host: at most {MAX_PATTERNS} groups and patterns may be given")
    return frozenset(name for name in (*state.workers, *words) if covers(words, groups, name)) or frozenset({text})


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
