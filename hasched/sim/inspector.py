"""The REPL's `info` and `why`. They use the core's read-only views and nothing else of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from hasched.core.engine import Core
from hasched.core.views import HostView, JobView, ResourceView, Trace
from hasched.model import arrays
from hasched.model.config import Limit
from hasched.model.configfile import render_config
from hasched.model.decisions import Dispatch, LimitUse
from hasched.model.errors import Invalid, nearest
from hasched.model.events import JobEnded
from hasched.model.units import format_duration
from hasched.sim.debugger import Debugger, Moment
from hasched.sim.words import Words, allocation, amount, count, listed, parse_job

MAX_ROWS = 100


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    """Empty for a list of labels and values."""
    rows: Sequence[Sequence[object]]


Output = Iterator[str | Table]


def _fields(*fields: tuple[str, object]) -> Table:
    return Table((), [field for field in fields if field[1] not in (None, "")])


def _bounded(headers: Sequence[str], rows: Sequence[Sequence[object]], total: int | None = None) -> Output:
    yield Table(headers, rows[:MAX_ROWS]) if rows else "none"
    if (hidden := (len(rows) if total is None else total) - MAX_ROWS) > 0:
        yield f"... and {hidden:,} more"


def _chosen(name: str, known: Iterable[str], kind: str) -> list[str]:
    names = list(known)
    if name in names:
        return [name]
    if name not in ("", "all"):
        raise Invalid(f"there is no {kind} {name!r} now; {nearest(name, names)}")
    return names


class Inspector:
    """Turns the scheduler's state at the current moment of a run into tables. It changes nothing."""

    def __init__(self, debugger: Debugger, words: Words) -> None:
        self._debugger = debugger
        self._words = words
        self.topics: dict[str, Callable[[str], Output]] = {
            "summary": self._summary,
            "job": self._job,
            "queue": self._queue,
            "worker": self._worker,
            "resource": self._resource,
            "limit": self._limit,
            "config": self._config,
        }

    @property
    def _core(self) -> Core:
        return self._debugger.run.ingest.core

    def names(self, topic: str) -> list[str]:
        """What may follow a topic, for completion."""
        if topic == "job":
            return [*dict.fromkeys(self._words.names.values()), *map(str, self._core.job_ids()[:MAX_ROWS])]
        if topic == "worker":
            return [host.name for host in self._core.hosts()]
        if topic == "resource":
            return [resource.name for resource in self._resources()]
        return list(getattr(self._core.config, f"{topic}s")) if topic in ("queue", "limit") else []

    def _summary(self, _: str) -> Output:
        now = self._core.summary()
        yield _fields(
            ("time", f"{self._words.time(self._debugger.now)}, step {self._debugger.steps:,}"),
            ("config", f"version {now.config_version}, picker {now.picker}, backfill {now.backfill}"),
            ("workers", now.hosts),
            ("CPUs", f"{now.cpus_used} of {now.cpus} in use"),
            ("GPUs", f"{now.gpus_used:g} of {now.gpus} in use" if now.gpus else ""),
            ("jobs", f"{now.running} running, {now.pending} pending, {now.held} held, {now.suspended} suspended"),
            ("unconfirmed", count(now.tentative, "decision") if now.tentative else ""),
        )

    def _config(self, _: str) -> Output:
        yield from render_config(self._core.config).splitlines()

    def _job(self, name: str) -> Output:
        if name in ("", "all"):
            ids = sorted(self._core.job_ids())
            rows = [self._job_row(view) for job in ids[:MAX_ROWS] if (view := self._core.job(job))]
            yield from _bounded(("id", "name", "user", "queue", "state", "where or why"), rows, len(ids))
            return
        job = parse_job(name, self._words.names)
        view, moments = self._look_up(job)
        yield self._words.job(job)
        if view:
            yield self._job_fields(view)
        yield from (self._told(moment) for moment in moments if not isinstance(moment.what, Trace))

    def _look_up(self, job: int) -> tuple[JobView | None, list[Moment]]:
        view, moments = self._core.job(job) or self._array_holding(job), self._debugger.event_log(job)
        if view is None and not moments:
            raise Invalid(f"there is no job {job} at this point; try 'break job {job}' and 'continue'")
        return view, moments

    def _array_holding(self, element: int) -> JobView | None:
        """An element that has not started has no record but its array's."""
        for view in map(self._core.job, self._core.job_ids()):
            if view and arrays.contains(view.job.elements or (), element):
                return view
        return None

    def _job_row(self, view: JobView) -> tuple[object, ...]:
        job = view.job
        reason = None if job.allocation else self._core.why(job.id, self._debugger.now).reason
        where = allocation(job.allocation) if job.allocation else reason.code if reason else ""
        return job.id, self._words.names.get(job.id), job.user, job.queue, job.state, where

    def _job_fields(self, view: JobView) -> Table:
        job, time = view.job, self._words.time
        needs = " ".join(
            f"{key}={msgspec.json.encode(v).decode()}" for key, v in msgspec.to_builtins(job.needs).items()
        )
        return _fields(
            ("state", job.state + ", stopping" * job.stopping + ", unconfirmed" * view.tentative),
            ("user", job.user),
            ("project", job.project),
            ("queue", job.queue),
            ("priority", job.priority or ""),
            ("preference", job.preference or ""),
            ("submitted", time(job.submitted)),
            ("begins", job.begin and time(job.begin)),
            ("time limit", job.time_limit and format_duration(job.time_limit)),
            ("tasks", view.min_tasks if view.min_tasks == view.max_tasks else f"{view.min_tasks} to {view.max_tasks}"),
            ("needs", needs),
            ("fingerprint", view.fingerprint),
            ("waits for", listed([str(other) for other in job.waits_for])),
            ("array", job.parent or ""),
            ("elements to start", arrays.format_ranges(job.elements or ())),
            ("throttle", job.throttle or ""),
            ("started", None if job.started is None else time(job.started)),
            ("allocation", job.allocation and allocation(job.allocation)),
        )

    def _told(self, moment: Moment) -> str:
        what = moment.what
        assert not isinstance(what, Trace)
        said = self._words.event(what) if isinstance(what, JobEnded) else self._words.decision(what)
        return f"[{self._words.time(moment.time)}] {said}"

    def _queue(self, name: str) -> Output:
        queues = {queue.name: queue for queue in self._core.queues()}
        chosen = _chosen(name, queues, "queue")
        headers = ("queue", "priority", "open", "pending", "held", "running", "suspended", "cpus")
        yield from _bounded(headers, [msgspec.structs.astuple(queues[each]) for each in chosen])
        if configured := self._core.config.queues.get(name):
            yield _fields(*msgspec.to_builtins(configured).items())

    def _worker(self, name: str) -> Output:
        hosts = {host.name: host for host in self._core.hosts()}
        rows = [_host_row(hosts[each]) for each in _chosen(name, hosts, "worker")]
        yield from _bounded(("worker", "state", "cpus", "mem", "gpus", "jobs"), rows)
        if host := hosts.get(name):
            amounts = [(resource, f"{used:g}/{total:g}") for resource, (used, total) in host.amounts.items()]
            yield _fields(("tags", ", ".join(host.tags)), *amounts, *host.values.items())
            gpus = [
                (c.index, c.model, f"{c.percent_used}%", _of("mem", c.mem_used_mb, c.mem_mb), c.exclusive)
                for c in host.gpus
            ]
            if gpus:
                yield Table(("gpu", "model", "used", "mem", "exclusive"), gpus)

    def _resources(self) -> list[ResourceView]:
        now, hosts = self._core.summary(), self._core.hosts()
        mem = sum(host.mem_used_mb for host in hosts), sum(host.mem_mb for host in hosts if host.state != "lost")
        built_in = {"cpus": (now.cpus_used, now.cpus), "mem": mem, "gpus": (now.gpus_used, now.gpus)}
        return [ResourceView(name, "built in", "host", *use) for name, use in built_in.items()] + self._core.resources()

    def _resource(self, name: str) -> Output:
        resources = {resource.name: resource for resource in self._resources()}
        chosen = [resources[each] for each in _chosen(name, resources, "resource")]
        rows = [(r.name, r.kind, r.scope, amount(r.name, r.used), amount(r.name, r.total)) for r in chosen]
        yield from _bounded(("resource", "kind", "scope", "used", "total"), rows)

    def _limit(self, name: str) -> Output:
        limits, uses = self._core.config.limits, self._core.limits()
        if not (chosen := _chosen(name, limits, "limit")):
            yield "no limit is configured"
        for each in chosen:
            yield _limit_heading(each, limits[each])
            if rows := [_limit_row(use, limits[each]) for use in uses if use.limit == each]:
                yield from _bounded(("instance", "resource", "used", "cap", "full"), rows)
            else:
                yield "nothing counts against it now"

    def why(self, name: str) -> Output:
        job = parse_job(name, self._words.names)
        view, moments = self._look_up(job)
        if view and view.job.allocation is None:
            yield from self._why_waiting(job)
            return
        traces = [moment.what for moment in moments if isinstance(moment.what, Trace)]
        if not traces:
            yield from self._why_untraced(job, view, moments)
            return
        last = max(n for n, moment in enumerate(moments) if isinstance(moment.what, Dispatch))
        yield self._told(moments[last])
        yield from self._placement(traces[-1])
        yield from (self._told(moment) for moment in moments[last + 1 :] if not isinstance(moment.what, Trace))

    def _why_waiting(self, job: int) -> Output:
        why = self._core.why(job, self._debugger.now)
        yield f"{self._words.job(job)} waits: {why.reason.text if why.reason else 'no round has looked at it'}"
        yield _fields(
            ("reason", why.reason and why.reason.code),
            ("place in its queue", why.position),
            ("ordered by", why.order),
            ("estimated start", None if why.estimated_start is None else self._words.time(why.estimated_start)),
        )

    def _why_untraced(self, job: int, view: JobView | None, moments: list[Moment]) -> Output:
        if view and view.job.allocation:
            yield f"{self._words.job(job)} is {view.job.state} on {allocation(view.job.allocation)}"
        yield from map(self._told, moments)
        yield "No round here placed it. If it ran, that was decided before this file begins or by another controller,"
        yield "whose recording 'hasched record export --controller NAME FILE' fetches."

    def _placement(self, trace: Trace) -> Output:
        if trace.backfilled:
            yield f"It was backfilled ahead of {self._words.job(trace.backfilled)}."
        if trace.alternative:
            yield f"It got alternative {trace.alternative + 1} of its request."
        yield "Checks that it passed:"
        checks = [
            (
                c.kind,
                c.subject.removeprefix("limit "),
                c.resource,
                *(amount(c.resource, n) for n in (c.asked, c.used, c.cap)),
            )
            for c in trace.checks
        ]
        yield from _bounded(("check", "of", "resource", "asked", "used", "cap"), checks)
        refused = ", ".join(f"{number:,} by {check}" for check, number in trace.turned_away.items() if number)
        yield f"{count(trace.eligible, 'host')} had room" + (f"; turned away: {refused}." if refused else ".")
        if len(trace.candidates) > 1:
            keys = list(trace.candidates[0].scores)
            rows = [(c.host, c.tasks, *(f"{c.scores[key]:.4g}" for key in keys)) for c in trace.candidates]
            yield Table(("host", "room for tasks", *keys), rows)
            tie = trace.chosen_by == "name"
            yield f"{trace.candidates[0].host} won " + (
                "a tie by its name." if tie else f"by {trace.chosen_by}; lower scores are better."
            )
        elif trace.candidates:
            yield f"{trace.candidates[0].host} won as the only candidate."


def _of(resource: str, used: float, total: float) -> str:
    return f"{amount(resource, used)}/{amount(resource, total)}"


def _host_row(host: HostView) -> tuple[object, ...]:
    gpus = _of("gpus", sum(use.percent_used for use in host.gpus) / 100, len(host.gpus)) if host.gpus else ""
    cpus, mem = _of("cpus", host.cpus_used, host.cpus), _of("mem", host.mem_used_mb, host.mem_mb)
    return host.name, host.state, cpus, mem, gpus, listed([str(job) for job in host.jobs])


def _limit_heading(name: str, limit: Limit) -> str:
    whole = "each host" if "host" in limit.per else "the cluster"
    caps = [
        f"{resource} up to " + (f"{cap.value:g}% of {whole}" if cap.percent else amount(resource, cap.value))
        for resource, cap in limit.caps.items()
    ]
    filters = [
        f"{kind} {' '.join(names)}"
        for kind in ("users", "queues", "projects", "hosts")
        if (names := getattr(limit, kind))
    ]
    per = "per " + " and ".join(limit.per) if limit.per else "as one pool"
    return f"limit {name}: {', '.join(caps)}, {per}, for {'; '.join(filters) or 'all jobs'}"


def _limit_row(use: LimitUse, limit: Limit) -> tuple[object, ...]:
    instance = " ".join(f"{dimension}={name}" for dimension, name in use.instance.items())
    instance = instance or ("any" if limit.per else "all")
    cap = amount(use.resource, use.cap) + ("" if use.percent is None else f" ({use.percent:g}%)")
    return instance, use.resource, amount(use.resource, use.used), cap, f"{use.used / use.cap if use.cap else 1:.0%}"
