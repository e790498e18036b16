"""Reads a scenario: a cluster config with `[[workers]]`, `[[jobs]]` and `[[events]]` added. Time starts at 0."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from hasched.core.admission import Admission, check_config
from hasched.model.arrays import parse_array
from hasched.model.cluster import Facts, Gpu, Reservation, Value, Worker
from hasched.model.config import Config, Mebibytes, Seconds, Section
from hasched.model.configdoubts import doubts
from hasched.model.configfile import added_tables, config_from_document, with_settings
from hasched.model.errors import Invalid, nearest
from hasched.model.events import ConfigChanged, ReservationChanged, SlimJob, WorkerChanged
from hasched.model.guesses import kind_of
from hasched.model.hostnames import written_out
from hasched.model.jobs import Count, Dependency, JobSpec, Needs, needs_of
from hasched.model.levels import LEVEL
from hasched.model.lists import covers, is_pattern
from hasched.model.queuebounds import OverBound
from hasched.model.tomlfile import Document, Key, check_keys, load_document, naming, refuse
from hasched.model.tomlrecords import from_document
from hasched.sim.workload import Amendment, Arrival, Cancellation, Happening, Workload

MAX_WORKERS = 100_000
MAX_JOBS = 2_000_000
Few = Annotated[int, Meta(ge=0, le=1024)]


class WorkerEntry(Section, frozen=True, kw_only=True):
    name: str = "w"
    count: Count | None = None
    """With it, the workers are NAME1, NAME2 and so on."""
    at: Seconds = 0.0
    cpus: Count
    mem: Mebibytes | None = None
    gpus: Few = 0
    gpu_model: str = ""
    gpu_mem: Mebibytes = 16384
    numa: Annotated[int, Meta(ge=1, le=1024)] = 1
    tags: tuple[str, ...] = ()
    attributes: dict[str, Value] = {}
    resources: dict[str, float] = {}


class JobEntry(Section, frozen=True, kw_only=True):
    name: str = ""
    at: Seconds = 0.0
    count: Count = 1
    every: Seconds = 0.0
    run: Seconds | None = None
    fails: bool = False
    user: str = "user"
    queue: str = ""
    project: str = ""
    priority: int = 0
    time_limit: Seconds | None = None
    estimate: Seconds | None = None
    begin: Seconds | None = None
    hold: bool = False
    array: str = ""
    after: tuple[str, ...] = ()
    after_on: Literal["done", "failed", "ended", "started"] = "done"
    tasks: Count | None = None
    max_tasks: Count | None = None
    cpus: Count | None = None
    mem: Mebibytes | None = None
    gpus: Few = 0
    hosts: Count | None = None
    tasks_per_host: Count | None = None
    mem_per_host: Mebibytes | None = None
    gpus_per_host: Few = 0
    gpu_percent: Annotated[int, Meta(ge=1, le=100)] | None = None
    gpu_mem: Mebibytes | None = None
    gpu_models: tuple[str, ...] = ()
    exclusive: bool = False
    only_hosts: tuple[str, ...] = ()
    include_hosts: tuple[str, ...] = ()
    exclude_hosts: tuple[str, ...] = ()
    request: str = ""
    host_policy: str = ""
    gpu_policy: str = ""
    exclusion_group: str = ""
    exclusion_scope: Literal["gpu", "host"] = "host"
    reservation: str = ""


class EventEntry(Section, frozen=True, kw_only=True):
    at: Seconds
    drain: tuple[str, ...] = ()
    lose: tuple[str, ...] = ()
    resume: tuple[str, ...] = ()
    hold: tuple[str, ...] = ()
    release: tuple[str, ...] = ()
    cancel: tuple[str, ...] = ()
    set: tuple[str, ...] = ()


class ReservationEntry(Section, frozen=True, kw_only=True):
    name: str
    start: Seconds
    end: Seconds
    hosts: tuple[str, ...]
    users: tuple[str, ...] = ()


class _Entries(Section, frozen=True):
    workers: tuple[WorkerEntry, ...] = ()
    jobs: tuple[JobEntry, ...] = ()
    events: tuple[EventEntry, ...] = ()
    reservations: tuple[ReservationEntry, ...] = ()
    unix_groups: dict[str, tuple[str, ...]] = {}


def read_scenario(text: str, name: str) -> Workload:
    document = load_document(text, name)
    with naming(name):
        return _Scenario(document).workload()


class _Scenario:
    def __init__(self, document: Document) -> None:
        check_keys(document, _Entries.__struct_fields__ + Config.__struct_fields__)
        own = {key: document.pop(key) for key in _Entries.__struct_fields__ if key in document}
        self._entries = from_document(own, _Entries)
        self._config = config_from_document(document)
        check_config(self._config)
        self._workers: dict[str, WorkerChanged] = {}
        self._jobs: dict[str, list[SlimJob]] = {}
        self._warnings: list[str] = []

    def workload(self) -> Workload:
        if not self._entries.workers:
            raise Invalid("a scenario needs workers; add a [[workers]] table with cpus = N")
        if sum(entry.count or 1 for entry in self._entries.workers) > MAX_WORKERS:
            raise Invalid(f"a scenario has at most {MAX_WORKERS:,} workers")
        if sum(entry.count for entry in self._entries.jobs) > MAX_JOBS:
            raise Invalid(f"a scenario has at most {MAX_JOBS:,} jobs, counting an array as one")
        for position, entry in enumerate(self._entries.workers):
            self._add_workers(entry, ("workers", position))
        timeline: list[Happening] = [ConfigChanged(0.0, 1, self._config), *self._workers.values()]
        timeline += self._reservations()
        admission = Admission(self._config, {name: joined.worker for name, joined in self._workers.items()})
        for position, ids in enumerate(_job_ids(self._entries.jobs)):
            timeline += self._arrivals(self._entries.jobs[position], ids, ("jobs", position), admission)
        for position, event in sorted(enumerate(self._entries.events), key=lambda pair: pair[1].at):
            timeline += self._happenings(event, ("events", position))
        names = {job.id: name for name, jobs in self._jobs.items() if name for job in jobs}
        self._warnings += doubts(self._config, self._workers)
        groups = {name.removeprefix("@"): members for name, members in self._entries.unix_groups.items()}
        users = {entry.user for entry in self._entries.jobs}
        known = {user: {name: user in members for name, members in groups.items()} for user in users}
        return Workload(timeline, names, warnings=self._warnings, unix_groups=known)

    def _add_workers(self, entry: WorkerEntry, key: Key) -> None:
        if entry.numa > entry.cpus:
            raise refuse((*key, "numa"), "there are more NUMA nodes than CPUs")
        cuts = [entry.cpus * node // entry.numa for node in range(entry.numa + 1)]
        facts = Facts(
            cpus=entry.cpus,
            level=LEVEL,
            mem_mb=4096 * entry.cpus if entry.mem is None else entry.mem,
            gpus=tuple(Gpu(n, entry.gpu_model, entry.gpu_mem, n * entry.numa // entry.gpus) for n in range(entry.gpus)),
            numa=tuple(tuple(range(cuts[n], cuts[n + 1])) for n in range(entry.numa)) if entry.numa > 1 else (),
            tags=entry.tags,
            attributes=entry.attributes,
            resources=entry.resources,
        )
        for name in [f"{entry.name}{n + 1}" for n in range(entry.count)] if entry.count else [entry.name]:
            if name in self._workers:
                raise refuse((*key, "name"), f"there is a worker {name!r} already; give each table a name of its own")
            self._workers[name] = WorkerChanged(entry.at, Worker(name, facts))

    def _listed(self, words: tuple[str, ...], key: Key) -> list[Worker]:
        groups = self._config.groups.hosts
        try:
            words = written_out(words, groups, MAX_WORKERS)
        except Invalid as error:
            raise refuse(key, str(error)) from None
        for name in (word.removeprefix("~") for word in words):
            if not (name in self._workers or name in groups or is_pattern(name)):
                raise refuse(key, f"unknown worker {name!r}; {nearest(name, self._workers)}")
        return [each.worker for name, each in self._workers.items() if covers(words, groups, name)] if words else []

    def _named(self, names: tuple[str, ...], key: Key) -> Iterator[SlimJob]:
        for name in names:
            if not name or name not in self._jobs:
                raise refuse(key, f"no job above is named {name!r}; {nearest(name, filter(None, self._jobs))}")
            yield from self._jobs[name]

    def _reservations(self) -> Iterator[Happening]:
        for position, entry in enumerate(self._entries.reservations):
            key = ("reservations", position)
            if entry.end <= entry.start:
                raise refuse((*key, "end"), "must come after start")
            hosts = tuple(worker.name for worker in self._listed(entry.hosts, (*key, "hosts")))
            yield ReservationChanged(0.0, Reservation(entry.name, entry.start, entry.end, hosts, entry.users))

    def _arrivals(self, entry: JobEntry, ids: list[int], key: Key, admission: Admission) -> Iterator[Arrival]:
        after = tuple(Dependency(job.id, entry.after_on) for job in self._named(entry.after, (*key, "after")))
        if entry.queue and entry.queue not in self._config.queues:
            raise refuse((*key, "queue"), f"unknown queue {entry.queue!r}; {nearest(entry.queue, self._config.queues)}")
        try:
            spec = _spec(entry, self._config)
            with suppress(OverBound):
                admission.check(spec, entry.user)
        except (Invalid, msgspec.ValidationError) as error:
            raise refuse(key, str(error)) from None
        needs = needs_of(spec)
        indexes = parse_array(entry.array) if entry.array else None
        for number, job_id in enumerate(ids):
            job = SlimJob(
                id=job_id,
                user=entry.user,
                queue=entry.queue,
                submitted=entry.at + number * entry.every,
                needs=needs,
                state="held" if entry.hold else "pending",
                project=entry.project,
                loose_project=bool(entry.project),
                priority=entry.priority,
                time_limit=spec.time_limit,
                begin=entry.begin,
                estimate=spec.estimate,
                kind=kind_of(entry.name, needs),
                elements=((job_id + 1, job_id + indexes.size),) if indexes else None,
                throttle=indexes.throttle if indexes else 0,
            )
            self._jobs.setdefault(entry.name, []).append(job)
            yield Arrival(job.submitted, job, entry.run, after=after, fails=entry.fails)

    def _happenings(self, entry: EventEntry, key: Key) -> Iterator[Happening]:
        if entry.set:
            self._warnings += added_tables([self._config], entry.set)
            try:
                self._config = with_settings(self._config, entry.set)
                check_config(self._config)
            except Invalid as error:
                raise refuse((*key, "set"), str(error).removeprefix("--set ")) from None
            yield ConfigChanged(entry.at, 0, self._config)
        for worker in self._listed(entry.drain, (*key, "drain")):
            yield WorkerChanged(entry.at, replace(worker, drain="by the scenario"))
        for worker in self._listed(entry.lose, (*key, "lose")):
            yield WorkerChanged(entry.at, replace(worker, state="lost"))
        for worker in self._listed(entry.resume, (*key, "resume")):
            yield WorkerChanged(entry.at, worker)
        for job in self._named(entry.hold, (*key, "hold")):
            yield Amendment(entry.at, replace(job, state="held"))
        for job in self._named(entry.release, (*key, "release")):
            yield Amendment(entry.at, replace(job, state="pending"))
        for job in self._named(entry.cancel, (*key, "cancel")):
            yield Cancellation(entry.at, job.id)


def _job_ids(entries: tuple[JobEntry, ...]) -> list[list[int]]:
    """For each table, the ids of its jobs. They go up in order of submission, as a cluster's do."""
    taken = []
    for position, entry in enumerate(entries):
        try:
            taken.append(1 + (parse_array(entry.array).size if entry.array else 0))
        except Invalid as error:
            raise refuse(("jobs", position, "array"), str(error)) from None
    ids: list[list[int]] = [[] for _ in entries]
    next_id = 1
    for _, position in sorted((e.at + n * e.every, at) for at, e in enumerate(entries) for n in range(e.count)):
        ids[position].append(next_id)
        next_id += taken[position]
    return ids


def _spec(entry: JobEntry, config: Config) -> JobSpec:
    """Through msgspec, for the bounds that a real submission meets."""
    fields = {name: getattr(entry, name) for name in Needs.__struct_fields__ if name in JobEntry.__struct_fields__}
    fields |= {"mem_mb": entry.mem, "mem_per_host_mb": entry.mem_per_host, "gpu_mem_mb": entry.gpu_mem}
    fields |= {"requests": (entry.request,) if entry.request else (), "time_limit": entry.time_limit}
    fields |= {"estimate": entry.estimate}
    for name in ("only_hosts", "include_hosts", "exclude_hosts"):
        fields[name] = written_out(fields[name], config.groups.hosts)
    return msgspec.convert(fields | {"command": ("true",), "queue": entry.queue, "priority": entry.priority}, JobSpec)
