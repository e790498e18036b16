"""Prometheus metrics of one member. They need no token, so they hold totals only: no user, job or queue names.

All but the request counters are read from the parts at each scrape. What only a leader knows is left out elsewhere.
"""

import shutil
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hasched.controller.parts import Parts
from hasched.controller.service.status import StatusViews
from hasched.controller.service.workers import worker_state, worker_totals
from hasched.model.api.cluster import WorkerState
from hasched.version import __version__

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0)


class Metrics(Collector):
    def __init__(self, parts: Parts, views: StatusViews) -> None:
        self._parts = parts
        self._views = views
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "hasched_http_requests", "Requests answered.", ("method", "route", "status"), registry=registry
        )
        self._seconds = Histogram(
            "hasched_http_request_seconds",
            "Time to answer a request, long polls and streams aside.",
            ("method", "route"),
            buckets=_BUCKETS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def observer(self, method: str, route: str, *, timed: bool) -> Callable[[int, float], None]:
        """A function of one answer's status and duration. A route has no series until it is first used."""
        counter = cache(partial(self._requests.labels, method, route))
        histogram = cache(partial(self._seconds.labels, method, route))

        def observe(status: int, seconds: float) -> None:
            counter(status).inc()
            if timed:
                histogram().observe(seconds)

        return observe

    def collect(self) -> Iterator[Metric]:
        replica, scheduler = self._parts.replica, self._parts.supervisor.status()
        yield _by("build_info", "The running release.", "version", {__version__: 1})
        yield _gauge("ready", "Whether /readyz succeeds.", self._views.health().ready)
        yield _gauge("is_leader", "Whether this member leads.", replica.leading)
        yield _gauge("has_leader", "Whether this member knows a leader.", replica.leader is not None)
        yield _gauge("damaged", "Whether this member waits to rebuild a damaged snapshot.", replica.damage is not None)
        mismatch = bool(self._parts.members.mismatches())
        yield _gauge("state_mismatch", "Whether replicas' states differ, or did within a day.", mismatch)
        lost = bool(replica.state.header.loss or self._parts.witness.problem)
        yield _gauge("log_lost", "Whether acknowledged log entries are known to be missing.", lost)
        yield from self._of_backups()
        yield _gauge("level", "The level that the cluster works at.", replica.state.level)
        yield _gauge("raft_term", "The current term.", replica.term)
        yield _gauge("raft_applied_index", "The last log entry applied.", replica.applied)
        yield _counter("leader_changes", "Leaders seen since this member started.", replica.leader_changes)
        yield _gauge("scheduler_synced", "Whether the scheduler process has the current state.", scheduler.synced)
        yield _gauge("scheduler_backlog_events", "Events that wait to be sent to the scheduler.", scheduler.backlog)
        yield _counter("scheduler_restarts", "Restarts of the scheduler process.", scheduler.restarts)
        yield _counter("scheduler_refusals", "Batches of decisions that were refused.", scheduler.refusals)
        if expires := self._parts.members.certificate_expires:
            yield _gauge("certificate_expiry_timestamp_seconds", "When this member's certificate expires.", expires)
        with suppress(OSError):
            disk = shutil.disk_usage(self._parts.folder)
            yield _gauge("disk_free_bytes", "Free space under the data folder.", disk.free)
            yield _gauge("disk_size_bytes", "The size of the file system under the data folder.", disk.total)
        if replica.leading:
            yield from self._of_cluster()
            if scheduler.last_round_age is not None:
                yield _gauge("scheduler_last_round_age_seconds", "Time since the last round.", scheduler.last_round_age)

    def _of_backups(self) -> Iterator[Metric]:
        info, settings = self._parts.members.own_info(), self._parts.settings
        age = None if info.last_backup is None else max(0.0, info.wall - info.last_backup)
        if age is not None:
            yield _gauge("backup_age_seconds", "Time since this member took its last backup.", age)
        if settings.backup_keep:
            overdue = age is None or age > 2 * settings.backup_interval
            yield _gauge("backup_overdue", "Whether this member has missed two backups, or has none.", overdue)

    def _of_cluster(self) -> Iterator[Metric]:
        state, members = self._parts.replica.state, self._views.controllers()
        up = {each.name: each.role in ("leader", "follower") for each in members}
        lags = {each.name: each.lag for each in members if each.lag is not None}
        skews = {each.name: each.clock_skew for each in members if each.clock_skew is not None}
        yield _by("member_up", "Whether a controller is in reach and in service.", "member", up)
        yield _by("member_lag_entries", "Log entries that a controller is behind.", "member", lags)
        yield _by("member_clock_skew_seconds", "How far a controller's clock is ahead.", "member", skews)
        yield _by("jobs", "Jobs and array elements.", "state", {str(name): n for name, n in state.counts.items()})
        workers = list(state.workers.values())
        states = dict.fromkeys(get_args(WorkerState), 0) | Tally(worker_state(self._parts, each) for each in workers)
        yield _by("workers", "Workers.", "state", states)
        totals = worker_totals(state, workers)
        yield _gauge("cpus", "CPUs of the workers that are not lost.", totals.cpus)
        yield _gauge("cpus_allocated", "CPUs allocated to jobs.", totals.used_cpus)
        yield _gauge("gpus", "GPUs of the workers that are not lost.", totals.gpus)
        yield _gauge("gpus_allocated", "GPUs allocated to jobs, in whole or in part.", totals.used_gpus)
        yield _gauge("notices_waiting", "Notifications that some receiver has not had yet.", len(state.notices))
        yield _counter("notices_dropped", "Notifications dropped undelivered.", state.header.dropped_notices)
        yield _gauge("mails_waiting", "Mails that the SMTP server has not taken yet.", len(state.letters))
        yield _gauge("receivers_failing", "Receivers that take no notifications.", len(self._parts.receiver_problems))
        yield _gauge("config_version", "The version of the config in force.", state.config_version)
        expiries = [when for name in state.workers if (when := self._parts.hub.view(name).cert_expires)]
        if expiries := [*expiries, *self._parts.hub.login_certificates().values()]:
            text = "When the first certificate of a worker or a login host expires."
            yield _gauge("worker_certificate_expiry_timestamp_seconds", text, min(expiries))


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"hasched_{name}", text, value)


def _counter(name: str, text: str, value: float) -> Metric:
    return CounterMetricFamily(f"hasched_{name}", text, value)


def _by(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"hasched_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
