"""Carries out the pools' policy while this controller leads. Without pools and their hosts it sleeps.

`start` runs at most once for a host: only the leader that committed the intent runs it, and a successor waits for the
host to join or for its deadline. `stop` runs at least once: the record stays until one has succeeded. No command
outlives a deadline that is counted from before its leader last proved that it leads. So a successor knows when an
earlier leader's `stop` must be over, and keeps the name from being used again until then.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from hasched.controller.hostpools import policy
from hasched.controller.hostpools.commands import Runner, Running, SiteCommand, Trouble
from hasched.controller.hostpools.policy import Backoff, Verdict, Watch
from hasched.controller.replication.members import Members
from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.supervisor import Supervisor
from hasched.controller.workers.hub import Hub
from hasched.model import hostpools
from hasched.model.cluster import PoolHost, Token
from hasched.model.commands import Done, Drain, ForgetHost, RetireHost, StartHost
from hasched.model.config import HostPool
from hasched.model.decisions import Reason
from hasched.model.hostnames import shortened
from hasched.model.hostpools import HostPlan, HostQuestion, pool_name
from hasched.model.units import format_duration
from hasched.node import pki
from hasched.state import Changes
from hasched.state.hostpools import is_free

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
REPLAN_SECONDS = 5.0
"""Time alone can make a job ready, as when its begin time comes."""
PLAN_SHARE = 0.1
"""Of the scheduler's time."""
MAX_COMMANDS = 50
"""At a time: for each pool its starts, and for all the stops."""
TROUBLE_SECONDS = 3600.0
"""How long `status` tells of a failure after which nothing has been tried."""
MAX_NAMED = 5

NewToken = Callable[[], tuple[Token, str]]
_new_token: NewToken = partial(pki.new_token, hostpools.TOKEN_USER, "join")


class _Term:
    """All that a leader knows of the pools besides the log."""

    def __init__(self, replica: Replica, now: float) -> None:
        state = replica.state
        self.pools = state.config.pools
        self.watches: dict[str, Watch] = {}
        self.backoffs: dict[str, Backoff] = {}
        self.starts: dict[str, Running] = {}
        """By token, the start commands that have not ended."""
        self.busy: set[str] = set()
        """The hosts for which a step is on its way into the log."""
        self.stops: dict[str, Backoff] = {}
        self.stopping: set[str] = set()
        self.stop_turns = asyncio.Semaphore(MAX_COMMANDS)
        self.quiet_at = {
            host.token: now + host.stop_timeout + policy.MARGIN_SECONDS
            for host in state.pool_hosts.values()
            if host.state == "stopping"
        }
        """By token, when an earlier leader's stop command must be over."""
        self.keep: frozenset[str] | None = None
        """None while the scheduler has not said."""
        self.stirred = True
        self.planned, self.rest_until = -math.inf, -math.inf


class Scaler:
    def __init__(
        self,
        replica: Replica,
        supervisor: Supervisor,
        hub: Hub,
        members: Members,
        run: Runner = SiteCommand,
        new_token: NewToken = _new_token,
    ) -> None:
        self._replica, self._supervisor, self._hub, self._members = replica, supervisor, hub, members
        self._run, self._new_token = run, new_token
        self._now = asyncio.get_running_loop().time
        self._term: _Term | None = None
        self._woken = asyncio.Event()
        replica.listen(self)

    def applied(self, index: int, changes: Changes) -> None:
        if changes.configs:
            self._woken.set()
        if (term := self._term) is None:
            return
        term.stirred |= bool(changes.jobs or changes.workers or changes.enrollments or changes.configs)
        for job in changes.jobs.values() if term.watches else ():
            for share in job.attempts[-1].allocation.shares if job.attempts else ():
                if (watch := term.watches.get(share.host)) and _held(changes, job.id):
                    watch.idle_since = self._now()

    def reloaded(self) -> None:
        self._term = None
        self._woken.set()

    def leadership(self, leading: bool) -> None:
        self.reloaded()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            if not self._is_due():
                await self._woken.wait()
                continue
            term = self._term = _Term(self._replica, self._now())
            async with asyncio.TaskGroup() as self._group:
                self._tasks: set[asyncio.Task[None]] = set()
                while self._term is term and self._is_due():
                    await self._tick(term)
                    await asyncio.sleep(TICK_SECONDS)
                self._term = None
                # Commands go on: what they start is in the log, for the next leader to find.
                for task in self._tasks:
                    task.cancel()

    def _is_due(self) -> bool:
        state = self._replica.state
        return self._replica.leading and bool(state.config.pools or state.pool_hosts)

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, None]], marks: set[str], name: str) -> None:
        async def marked() -> None:
            with suppress(Unavailable):
                await work()
            marks.discard(name)

        marks.add(name)
        self._tasks.add(task := self._group.create_task(marked()))
        task.add_done_callback(self._tasks.discard)

    async def _tick(self, term: _Term) -> None:
        self._observe(term)
        with suppress(Unavailable):
            await self._plan(term)
        if self._term is not term:
            return
        self._observe(term)
        state, now = self._replica.state, self._now()
        for name, host in sorted(state.pool_hosts.items()):
            if host.state == "stopping":
                if host.token not in term.stopping:
                    self._spawn(partial(self._stop, term, name, host.token), term.stopping, host.token)
            elif name not in term.busy:
                needed = term.keep is None or name in term.keep
                if (verdict := policy.judge(state, name, term.watches[name], now, needed=needed)) != policy.LEAVE:
                    self._spawn(partial(self._carry_out, term, name, host, verdict), term.busy, name)

    def _observe(self, term: _Term) -> None:
        state, now = self._replica.state, self._now()
        for name in [name for name in term.backoffs if state.config.pools.get(name) != term.pools.get(name)]:
            del term.backoffs[name]
        term.pools = state.config.pools
        for name in term.watches.keys() - state.pool_hosts.keys():
            del term.watches[name]
        for name, host in state.pool_hosts.items():
            if (watch := term.watches.get(name)) is None or watch.token != host.token:
                # The log's clock never runs fast, so this is not before the deadline of its start command.
                left = host.started + host.join_timeout - state.header.clock
                watch = term.watches[name] = Watch(host.token, now + left)
            if host.state == "up" and not watch.joined:
                watch.joined, watch.idle_since = True, watch.idle_since or now + policy.FIRST_JOB_SECONDS
                if command := term.starts.get(host.token):
                    command.spare()
            backoff = term.backoffs.get(pool_name(name))
            if backoff and backoff.failures and watch.began >= backoff.failed_at and self._serves(name, watch):
                backoff.failures = 0

    def _serves(self, name: str, watch: Watch) -> bool:
        """It has run a job, or has been up for long enough to have failed its first health check."""
        worker = self._replica.state.workers.get(name)
        return bool(worker and not worker.drain and watch.idle_since is not None and watch.idle_since <= self._now())

    async def _plan(self, term: _Term) -> None:
        state, began = self._replica.state, self._now()
        if not state.counts["pending"]:
            term.keep = frozenset()
            return
        if began < term.rest_until or not (term.stirred or began >= term.planned + REPLAN_SECONDS):
            return
        term.keep, term.stirred, term.planned, version = None, False, began, state.config_version
        question = self._question(term)
        has_choice = question.startable or any(not state.used[name].attempts for name in state.pool_hosts)
        try:
            plan = await self._supervisor.plan_hosts(question) if has_choice else HostPlan()
        finally:
            term.rest_until = began + (self._now() - began) / PLAN_SHARE
        if self._term is not term or state.config_version != version:
            return
        term.keep, room = frozenset(plan.keep), self._room(term)
        for name in plan.start:
            if room[pool_name(name)] > 0:
                room[pool_name(name)] -= 1
                pool = state.config.pools[pool_name(name)]
                self._spawn(partial(self._start, term, name, pool, version), term.busy, name)
            else:
                term.stirred = True

    def _coming(self, term: _Term) -> list[str]:
        state = self._replica.state
        starting = (name for name, host in state.pool_hosts.items() if host.state == "starting")
        return sorted({*starting, *(name for name in term.busy if name not in state.pool_hosts)})

    def _room(self, term: _Term) -> dict[str, float]:
        hosts, now = self._replica.state.pool_hosts, self._now()
        coming, room = self._coming(term), dict[str, float]()
        running = Counter(pool_name(name) for name in coming if name not in hosts or hosts[name].token in term.starts)
        for name in term.pools:
            backoff = term.backoffs.get(name, Backoff())
            unproven = (host for host, watch in term.watches.items() if watch.began >= backoff.failed_at)
            tried = {*coming, *(host for host in unproven if host in hosts and hosts[host].state == "up")}
            room[name] = min(
                backoff.room(sum(pool_name(host) == name for host in tried), now), MAX_COMMANDS - running[name]
            )
        return room

    def _question(self, term: _Term) -> HostQuestion:
        state, now = self._replica.state, self._now()
        coming = [name for name in self._coming(term) if name not in state.pool_hosts or policy.is_wanted(state, name)]
        startable = (
            host
            for name, pool in sorted(term.pools.items())
            if now >= term.backoffs.get(name, Backoff()).until
            for host in hostpools.host_names(name, pool)
            if is_free(state, host) and host not in term.busy
        )
        views = ((name, self._hub.view(name)) for name in sorted(state.workers))
        # A pool's host that takes no work by its own word says nothing better of the next one.
        absent = (
            name for name, view in views if view.silent or (view.paused and view.connected and name not in term.watches)
        )
        up = (name for name in sorted(state.pool_hosts) if name in state.workers and policy.is_wanted(state, name))
        return HostQuestion(tuple(coming), tuple(startable), tuple(absent), {pool_name(name): name for name in up})

    async def _start(self, term: _Term, name: str, pool: HostPool, version: int) -> None:
        began, (token, secret) = self._now(), self._new_token()
        if not isinstance(await self._replica.commit(StartHost(name, token, version)), Done):
            return
        watch = term.watches[name] = Watch(token.id, self._now() + pool.join_timeout, began)
        urls = self._join_urls()
        variables = {"HASCHED_JOIN_URL": urls[0], "HASCHED_JOIN_URLS": " ".join(urls), "HASCHED_JOIN_TOKEN": secret}
        log.info("starting %s", name)
        command = self._run(pool.start, {"HASCHED_HOST": name} | variables, began + pool.join_timeout - self._now())
        term.starts[token.id] = command
        self._spawn(partial(self._await_start, term, name, watch, secret), set(), name)

    async def _await_start(self, term: _Term, name: str, watch: Watch, secret: str) -> None:
        trouble = await term.starts[watch.token].ended()
        del term.starts[watch.token]
        watch.start_ended, term.stirred = True, True
        if trouble:
            watch.start_trouble, watch.start_output = trouble.how, trouble.output.replace(secret, "TOKEN")
            log.warning(
                "the start command for %s %s: %s", name, trouble.how, watch.start_output or "it printed nothing"
            )

    def _join_urls(self) -> list[str]:
        """A failover is the loss of this leader, so the others come first. Any of them forwards to the next."""
        views = sorted(self._members.views(), key=lambda view: (not view.reachable, view.name == self._replica.name))
        return [view.addresses.url for view in views if view.voter]

    async def _carry_out(self, term: _Term, name: str, host: PoolHost, verdict: Verdict) -> None:
        if verdict.action != "stop":
            await self._replica.commit(Drain((name,), verdict.why))
            return
        assert host.state != "stopping"
        watch = term.watches[name]
        if verdict.failure:
            # Before the name leaves those that are coming, or the next plan would ask for another at once.
            backoff = term.backoffs.setdefault(pool_name(name), Backoff())
            backoff.fail(watch.began, self._now(), verdict.why, watch.start_output)
        if isinstance(await self._replica.commit(RetireHost(name, host.token, host.state)), Done):
            log.log(logging.WARNING if verdict.failure else logging.INFO, "stopping %s: %s", name, verdict.why)

    async def _stop(self, term: _Term, name: str, token: str) -> None:
        backoff = term.stops.setdefault(token, Backoff())
        while trouble := await self._try_stop(term, name, token):
            log.warning("the stop command for %s %s: %s", name, trouble.how, trouble.output or "it printed nothing")
            backoff.fail(self._now(), self._now(), f"its stop command {trouble.how}", trouble.output)
            version = self._replica.state.config_version
            while self._now() < backoff.until and version == self._replica.state.config_version:
                await asyncio.sleep(TICK_SECONDS)
        del term.stops[token]
        if command := term.starts.get(token):
            command.kill()
        await asyncio.sleep(term.quiet_at.get(token, 0.0) - self._now())
        await self._replica.commit(ForgetHost(name, token))

    async def _try_stop(self, term: _Term, name: str, token: str) -> Trouble | None:
        async with term.stop_turns:
            began = self._now()
            await self._replica.barrier()
            host = self._replica.state.pool_hosts.get(name)
            if host is None or host.token != token:
                return None
            return await self._run(host.stop, {"HASCHED_HOST": name}, began + host.stop_timeout - self._now()).ended()

    def warnings(self, *, admin: bool) -> Iterator[str]:
        """What a command has printed is for admins alone."""
        if (term := self._term) is None:
            return
        state, now = self._replica.state, self._now()

        def printed(backoff: Backoff) -> str:
            return f"; it printed: {backoff.output[-300:]}" if admin and backoff.output else ""

        for name, backoff in sorted(term.backoffs.items()):
            if backoff.failures and now < backoff.until + TROUBLE_SECONDS:
                yield self._failing(name, backoff) + printed(backoff)
        for name, host in sorted(state.pool_hosts.items()):
            if (stop := term.stops.get(host.token)) and stop.failures:
                advice = f"once it is gone, `hasched workers remove {name}` ends the tries"
                yield f"the host {name} may still be running: {stop.trouble}{printed(stop)}; {advice}"
            if shortfall := self._shortfall(name):
                yield shortfall

    def _shortfall(self, name: str) -> str:
        state = self._replica.state
        worker, pool = state.workers.get(name), hostpools.pool_of(state.config, name)
        lack = worker and pool and policy.is_wanted(state, name) and hostpools.shortfall(pool, worker.facts)
        return f"the host {name} offers less than its pool promises: {lack}" if lack else ""

    def _failing(self, pool: str, backoff: Backoff) -> str:
        left = backoff.until - self._now()
        rest = f", and starts none for {format_duration(math.ceil(left))}" if left > 0 else ""
        return f"the pool {pool} has trouble starting hosts{rest}: {backoff.trouble}"

    def explain(self, reason: Reason) -> Reason:
        """Adds what the pools are doing that the scheduler has named as able to help a job."""
        if (term := self._term) is None or not (pools := str(reason.details.get("pools", ""))):
            return reason
        state, names = self._replica.state, pools.split(",")
        hosts = {name: host.state for name, host in state.pool_hosts.items() if pool_name(name) in names}
        backoffs = ((name, term.backoffs.get(name)) for name in names)
        notes = [self._failing(name, backoff) for name, backoff in backoffs if backoff and backoff.failures]
        if starting := sorted(name for name in hosts if hosts[name] == "starting"):
            listed = ",".join(shortened(tuple(sorted(starting, key=lambda name: (len(name), name))))[:MAX_NAMED])
            text = f"a host is starting ({listed})" if len(starting) == 1 else f"hosts are starting ({listed})"
            text += "" if reason.code == "host_starting" else f"; until then, {reason.text}"
            return Reason("host_starting", "; ".join((text, *notes)), reason.details | {"starting": len(starting)})
        if reason.code == "host_starting" and not notes:
            stopping = (f"{name} is still being stopped" for name in sorted(hosts) if hosts[name] == "stopping")
            notes = [*filter(None, map(self._shortfall, sorted(hosts))), *stopping][:1]
        return Reason(reason.code, "; ".join((reason.text, *notes)), reason.details)


def _held(changes: Changes, id_: int) -> bool:
    """Whether the job had its hosts before or after the change. An old one may be changed long after it has run."""
    return any(job and job.live_attempt for job in (changes.jobs[id_], changes.before.get(id_)))
