"""From a client's jobs to one `Submit` command, and the checks that a change to a job shares with it.

The state machine has the last word on queues, bounds and dependencies. What it cannot check, because that takes the
request language or the history, is checked here first.
"""

import asyncio
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from hasched import state as machine
from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller, Refused, check_user_name, check_values, commit, done, first_result
from hasched.controller.service.directory import Directory
from hasched.controller.service.inflow import Inflow
from hasched.controller.service.review import review_submit, review_update
from hasched.controller.service.rules import SubmitRules
from hasched.core.admission import Admission, kept_task_count
from hasched.core.request import MAX_TOTAL_LENGTH, parse
from hasched.model import containers, levels, memlimits
from hasched.model.api.jobs import SubmitQuery, SubmitRequest, Submitted
from hasched.model.arrays import parse_array
from hasched.model.commands import Audit, Call, Command, Done, Refusal, RequestKey, Submission, Submit, Update, Upload
from hasched.model.config import Config, Scheduler
from hasched.model.errors import Invalid
from hasched.model.given import SOFT_FIELDS, still_true
from hasched.model.hostnames import written_out
from hasched.model.hostpools import expected
from hasched.model.jobs import WAITING, Job, JobSpec, Needs
from hasched.model.letters import mail_warnings
from hasched.model.lists import UnixGroups
from hasched.model.units import parse_signal
from hasched.state import Changes, State
from hasched.state.admission import fingerprint
from hasched.state.memberships import unix_groups
from hasched.state.room import require_places
from hasched.state.sizes import spec_bytes
from hasched.state.submit import check_effort, check_reservation, check_size
from hasched_storage.errors import StorageError

MAX_WARNINGS = 20
LONG_SPEC_BYTES = 16 * 1024
MAX_ARRAY_BYTES = 256 * 2**20
"""For all the elements of an array whose spec is long."""
_STALE_TRIES = 5
_LONG_REQUESTS = 1000
_JOBS_A_TURN = 200
_BYTES_A_TURN = 1 << 20
_HOST_LISTS = ("only_hosts", "include_hosts", "exclude_hosts")
_PLAIN = SubmitQuery()
_WARNED_OF = frozenset({*Needs.__struct_fields__, "queue", "project", "priority"})

_encode = msgspec.json.Encoder().encode


class _Judged(NamedTuple):
    spec: JobSpec
    user: str
    unix: UnixGroups
    strict: bool
    warnings: list[str]


class Submitter:
    """Checks submits and updates against the config and the known hosts, and commits them.

    It keeps the scheduler's admission check and the verdict on the last job, which stay valid until a worker or the
    config changes. A submit leaves out the scripts and environments that the state has already, and names the outcomes
    of dependencies that are in the history. If either has changed by the time it applies, it is refused as stale, and
    built and sent again.
    """

    def __init__(self, replica: Replica, gauges: Callable[[], set[str]] = set) -> None:
        """`gauges` gives the names that workers' sensors report just now."""
        self._replica = replica
        self.inflow = Inflow(replica)
        self.directory, self.rules = Directory(replica), SubmitRules()
        self._gauges = gauges
        self._known_gauges: set[str] = set()
        self._admission: Admission | None = None
        self._judged: _Judged | None = None
        self._largest_mb: int | None = None
        replica.listen(self)

    def applied(self, index: int, changes: Changes) -> None:
        if changes.workers or changes.configs:
            self.reloaded()
        if changes.configs:
            self.rules.reset()

    def reloaded(self) -> None:
        self._admission = self._judged = self._largest_mb = None

    def leadership(self, leading: bool) -> None:
        self.rules.reset()

    async def try_config(self, config: Config, caller: str, applying: bool) -> list[str]:
        """Raises `Invalid` for a submit rule that does not load, and returns the warnings about Unix groups."""
        await self.rules.try_config(config, caller)
        return await self.directory.try_config(config, applying)

    async def submit(
        self, caller: Caller, request: SubmitRequest, query: SubmitQuery = _PLAIN, key: RequestKey | None = None
    ) -> Submitted:
        user = _owner(caller, request.user)
        async with self.directory.consulted(user):
            return await self._submit(caller, user, request, query, key)

    async def _submit(
        self, caller: Caller, user: str, request: SubmitRequest, query: SubmitQuery, key: RequestKey | None
    ) -> Submitted:
        try:
            command, size, warnings = await self._prepare(request.jobs, caller, user, query.strict)
        except (Invalid, Refused):
            if query.dry_run or (first := first_result(self._replica, user, key)) is None:
                raise
            return Submitted(ids=first.ids, warnings=())
        if query.dry_run:
            await self._rehearse(request.jobs, user)
            return Submitted(ids=(), warnings=warnings)
        on_behalf = user != caller.user and first_result(self._replica, user, key) is None
        result = await self._commit(command, size, user, caller.admin, key)
        if on_behalf:
            detail = f"{len(result.ids)} for {user}, from job {result.ids[0]}"
            self._replica.propose(Call(Audit("submit", detail), caller.user, admin=True))
        return Submitted(ids=result.ids, warnings=warnings)

    async def submit_within(self, wrap: Callable[[Submit], Command], user: str, spec: JobSpec) -> Done:
        """As that user's own submit, but as a part of another command."""
        async with self.directory.consulted(user):
            command, size, _ = await self._prepare((spec,), Caller(user, "user"), user, strict=False)
            return await self._commit(command, size, user, False, None, wrap)

    async def update(
        self, caller: Caller, job: Job, changes: dict[str, object], key: RequestKey | None
    ) -> tuple[Done, tuple[str, ...]]:
        """Also returns what the site's rules have to tell the user."""
        if first := first_result(self._replica, caller.user, key):
            return first, ()
        command, told = await self.judged_update(caller, job, changes)
        return await commit(self._replica, caller, command, key), told

    async def judged_update(
        self, caller: Caller, job: Job, changes: dict[str, object]
    ) -> tuple[Update, tuple[str, ...]]:
        if not changes:
            raise Invalid("changes: name at least one field of the job, such as priority or time_limit")
        check_values(changes, "changes")
        async with self.directory.consulted(job.user):
            command, told = Update(job.id, self._checked_changes(caller, job, changes)), tuple[str, ...]()
            if self._replica.state.config.submit_rules:
                ruling = await review_update(self.rules, self._replica.state, caller, job, command.changes)
                changes, told = self._checked_changes(caller, job, changes | ruling.changes), ruling.messages
                command = Update(job.id, changes, fingerprint(job.spec))
        await self.inflow.admit(caller.user, len(_encode(command.changes)))
        return command, told

    async def upload(self, caller: Caller, texts: dict[str, str]) -> None:
        await self.inflow.admit(caller.user, sum(map(len, texts.values())))
        await commit(self._replica, caller, Upload(texts))

    def _checked_changes(self, caller: Caller, job: Job, changes: dict[str, object]) -> dict[str, object]:
        """With those that follow from them."""
        changes = changes | self._hosts_written_out(changes)
        changes = kept_task_count(job.spec, changes) | changes
        if job.spec.mem_limit or "mem_limit" in changes:
            changes = memlimits.settled_changes(job.spec, changes, *self._site())
        if self._replica.state.level < levels.OPTIONS_AS_GIVEN:
            changes = {name: value for name, value in changes.items() if name not in SOFT_FIELDS}
        elif len(kept := still_true(job.spec.as_given, changes)) < len(job.spec.as_given):
            changes = {"as_given": kept} | changes
        if isinstance(listed := changes.get("queue"), str) and "," in listed:
            needs = {name: value for name, value in changes.items() if name in Needs.__struct_fields__}
            wanted = msgspec.convert(msgspec.to_builtins(job.spec) | dict.fromkeys(job.defaults) | needs, JobSpec)
            changes = changes | {"queue": self._queues_that_take(wanted, listed)}
        if fields := {name: value for name, value in changes.items() if name != "throttle"}:
            try:
                state = self._replica.state
                spec = machine.updated_spec(
                    job, fields, state.config, state.level, admin=caller.admin, unix=unix_groups(state, job.user)
                )
            except machine.Refused as refusal:
                raise Refused(refusal.code, refusal.message) from None
            if spec.array:
                _check_array_bytes(spec)
            if spec.warning and "warning" in changes:
                changes = {**changes, "warning": msgspec.to_builtins(_cleaned(spec).warning)}
            if fields.keys() & Needs.__struct_fields__ or "queue" in fields:
                self._fit(spec, job.user)
        return changes

    def warnings_of(self, job: Job, changes: dict[str, object]) -> tuple[str, ...]:
        """The same as `warnings_after`, for checked changes that are yet to be made."""
        state = self._replica.state
        spec = machine.updated_spec(job, changes, state.config, state.level, unix=unix_groups(state, job.user))
        return self.warnings_after(replace(job, spec=spec), changes)

    def warnings_after(self, job: Job, changes: dict[str, object]) -> tuple[str, ...]:
        """What a submit of the job would be told, where an update bears on that."""
        if job.state not in WAITING or changes.keys().isdisjoint(_WARNED_OF):
            return ()
        try:
            return tuple(self._warnings(job.spec if "priority" in changes else replace(job.spec, priority=0), job.user))
        except Invalid as error:
            return (str(error),)

    def _warnings(self, spec: JobSpec, user: str, *, strict: bool = False) -> list[str]:
        never_fits = self._fit(spec, user)
        if never_fits and strict:
            raise Invalid(never_fits)
        assert self._admission
        return [
            *filter(None, [never_fits]),
            *self._admission.cautions(spec, user, unix_groups(self._replica.state, user)),
        ]

    def _judge(self, spec: JobSpec, user: str, strict: bool) -> list[str]:
        """The warnings of a job that is admitted. Most jobs are like the one before, in their request or the last."""
        last, state = self._judged, self._replica.state
        unix = unix_groups(state, user)
        if not (last and last[1:4] == (user, unix, strict) and machine.admitted_alike(spec, last.spec)):
            warnings = self._warnings(machine.admit(spec, user, state.config, state.level, unix), user, strict=strict)
            last = self._judged = _Judged(spec, user, unix, strict, warnings)
        return last.warnings

    async def _prepare(
        self, specs: tuple[JobSpec, ...], caller: Caller, user: str, strict: bool
    ) -> tuple[Submit, int, tuple[str, ...]]:
        """The command, the memory that its specs take, and its warnings."""
        state, blobs, jobs, warnings = self._replica.state, _Blobs(), [], dict[str, str]()
        size = paused_at = 0
        try:
            check_effort(specs, state.level)
            require_places(state, user, len(specs))
            if state.config.submit_rules:
                specs, told = await review_submit(self.rules, state, caller, user, specs, self._settled)
                warnings = dict(list(told.items())[:MAX_WARNINGS])
        except machine.Refused as refusal:
            raise Refused(refusal.code, refusal.message) from None
        for position, given in enumerate(specs):
            # A request string that has not been seen before must be parsed, which costs as much as many plain jobs.
            if position and (position % _JOBS_A_TURN == 0 or given.requests != specs[position - 1].requests):
                await asyncio.sleep(0)
            elif size - paused_at > _BYTES_A_TURN:
                paused_at = size
                await asyncio.sleep(0)
            where = f"jobs[{position}]: " if len(specs) > 1 else ""
            try:
                if given.requests:
                    await _parse_long_requests(given)
                spec, doubt = await self._settled(given)
                check_size(size := size + spec_bytes(spec))
                if spec.array:
                    _check_array_bytes(spec)
                unsent = mail_warnings(spec, user, state.config) if spec.mail_type or spec.mail_user else ()
                for warning in (*self._judge(spec, user, strict), doubt, *unsent):
                    if warning and len(warnings) < MAX_WARNINGS:
                        warnings.setdefault(warning, where + warning)
                jobs.append(Submission(spec, blobs.environment(given.env), blobs.add(given.script)))
            except Invalid as error:
                raise Invalid(f"{where}{error}") from None
            except machine.Refused as refusal:
                raise Refused(refusal.code, f"{where}{refusal.message}") from None
        return Submit(tuple(jobs), blobs.texts), size, tuple(warnings.values())

    async def _settled(self, given: JobSpec) -> tuple[JobSpec, str]:
        """As it goes into the log, and a warning if there is one."""
        spec, doubt = self._limited(_cleaned(given))
        if spec.flavor == "slurm":
            spec = _as_in_slurm(spec, self._replica.state)
        if spec.only_hosts or spec.include_hosts or spec.exclude_hosts:
            lists = {name: getattr(spec, name) for name in _HOST_LISTS}
            if (written := self._hosts_written_out(lists)) != lists:
                # A few characters may stand for thousands of hosts.
                await asyncio.sleep(0)
                spec = replace(spec, **written)
        if "," in spec.queue:
            spec = replace(spec, queue=self._queues_that_take(spec, spec.queue))
        return spec, doubt

    def _queues_that_take(self, spec: JobSpec, listed: str) -> str:
        """The state machine picks the first that admits the job, but cannot judge what a request makes of its size."""
        queues, names = self._replica.state.config.queues, list(dict.fromkeys(map(str.strip, listed.split(","))))
        if not queues.keys() >= set(names) or not (spec.requests or any(queues[name].request for name in names)):
            return listed
        refusals = {}
        for name in names:
            try:
                self._fit(replace(spec, queue=name), "")
            except Invalid as error:
                refusals[name] = str(error)
        if len(refusals) == len(names):
            raise Invalid("; ".join(dict.fromkeys(refusals.values())))
        return ",".join(name for name in names if name not in refusals)

    def _hosts_written_out(self, fields: dict[str, Any]) -> dict[str, object]:
        groups = self._replica.state.config.groups.hosts
        return {name: written_out(tuple(fields[name]), groups) for name in _HOST_LISTS if name in fields}

    def _site(self) -> tuple[Scheduler, int]:
        """The scheduler's settings, and the memory of the largest host."""
        state = self._replica.state
        if self._largest_mb is None:
            hosts = (*(worker.facts for worker in state.workers.values()), *map(expected, state.config.pools.values()))
            self._largest_mb = max((facts.mem_mb for facts in hosts), default=0)
        return state.config.scheduler, self._largest_mb

    def _limited(self, spec: JobSpec) -> tuple[JobSpec, str]:
        """Until the cluster can record a memory limit, what the job reserves stands for it."""
        if not spec.mem_limit:
            return spec, ""
        spec, doubt = memlimits.settled(spec, *self._site())
        return replace(spec, mem_limit="") if self._replica.state.level < levels.MEMORY_LIMITS else spec, doubt

    async def _rehearse(self, specs: tuple[JobSpec, ...], user: str) -> None:
        """Checks what only a real submit would otherwise find out."""
        await self._replica.barrier()
        state = self._replica.state
        for spec in specs:
            if unknown := [each.job for each in spec.after if each.job >= state.next_id]:
                raise Invalid(f"after: there is no job {unknown[0]}")
            try:
                check_reservation(state, spec, user)
            except machine.Refused as refusal:
                raise Refused(refusal.code, refusal.message) from None

    def _fit(self, spec: JobSpec, user: str) -> str | None:
        if self._admission:
            try:
                return self._admission.check(spec, user)
            except Invalid:
                # Sensors are not in the log, so a refusal is the first sign that there may be a new one.
                if self._gauges() == self._known_gauges:
                    raise
        self._known_gauges, self._judged = self._gauges(), None
        self._admission = Admission(self._replica.state.config, self._replica.state.workers, self._known_gauges)
        return self._admission.check(spec, user)

    async def _commit(
        self,
        whole: Submit,
        size: int,
        user: str,
        admin: bool,
        key: RequestKey | None,
        wrap: Callable[[Submit], Command] = lambda submit: submit,
    ) -> Done:
        """A blob or a dependency may leave memory before the command applies. It is then refused as stale."""
        replica, command = self._replica, whole
        if whole.blobs:
            stored = replica.state.blobs
            command = replace(whole, blobs={name: text for name, text in whole.blobs.items() if name not in stored})
        await self.inflow.admit(user, size + sum(map(len, command.blobs.values())))
        depends = any(job.spec.after for job in whole.jobs)
        for _ in range(_STALE_TRIES):
            if depends:
                command = await self.stamped(command)
            result = await replica.commit(wrap(command), user, admin, key)
            if isinstance(result, Refusal) and result.code == "not_found":
                # It is a dependency that is missing, not what the request was addressed to.
                raise Invalid(result.message)
            if not (isinstance(result, Refusal) and result.code == "stale"):
                return done(result)
            stamped, why, command = command.archived, result.message, whole
        named = (each.job for job in whole.jobs for each in job.spec.after)
        gone = next((id_ for id_ in named if id_ not in stamped and not _is_in_memory(replica.state, id_)), None)
        cause = f"there is no job {gone} any more" if gone else why
        raise Invalid(f"after: {cause}; leave out what the history has dropped")

    async def stamped(self, command: Submit) -> Submit:
        try:
            return await self._replica.history.stamp(self._replica.state, command)
        except StorageError as error:
            raise self._replica.cannot_read("its history", error) from None


class _Blobs:
    """Scripts and environments by content hash. The jobs of a batch mostly share them, so the last is remembered."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._last: tuple[dict[str, str] | None, str] = (None, "")

    def add(self, text: str | None) -> str:
        if text is None:
            return ""
        name = hashlib.sha256(text.encode()).hexdigest()
        self.texts[name] = text
        return name

    def environment(self, env: dict[str, str] | None) -> str:
        if env is None:
            return ""
        if env != self._last[0]:
            if "" in env or "=" in "".join(env):
                name = next(name for name in env if not name or "=" in name)
                raise Invalid(f"env: {name[:80]!r} cannot be the name of a variable")
            self._last = env, self.add(_encode(env).decode())
        return self._last[1]


def _is_in_memory(state: State, id_: int) -> bool:
    return state.is_compact_waiting(id_) or state.job(id_) is not None


async def _parse_long_requests(spec: JobSpec) -> None:
    """Each in a step of its own, for the check to find in the cache. All in one would hold the loop for too long."""
    if _LONG_REQUESTS < sum(map(len, spec.requests)) <= MAX_TOTAL_LENGTH:
        for text in spec.requests:
            parse(text)
            await asyncio.sleep(0)


def _owner(caller: Caller, named: str) -> str:
    if not named or named == caller.user:
        return caller.user
    if not caller.admin:
        raise Refused("forbidden", f"only an admin may submit for another user; you are {caller.user}")
    return check_user_name(named)


def _check_array_bytes(spec: JobSpec) -> None:
    """An element that starts is stored with a copy of the spec, so one request could fill every controller's disk."""
    size = len(_encode(replace(spec, array="", after=(), lines=())))
    if size > LONG_SPEC_BYTES and size * (count := parse_array(spec.array).size) > MAX_ARRAY_BYTES:
        raise Invalid(
            f"each of the {count:,} elements would store {size:,} bytes of arguments and options, over "
            f"{MAX_ARRAY_BYTES >> 20} MiB in all; put long lists in the script or in a file"
        )


def _as_in_slurm(spec: JobSpec, state: State) -> JobSpec:
    """Slurm always has the QoS `normal`, and gives whole hosts with all their GPUs."""
    if spec.qos == "normal" and spec.qos not in state.config.qos:
        spec = replace(spec, qos="")
    if state.level < levels.OPTIONS_AS_GIVEN:
        return replace(spec, as_given=(), no_time_limit=False, unmet_is_cancel=False, on_lost_fallback="")
    return replace(spec, all_gpus=True) if spec.exclusive else spec


def _cleaned(spec: JobSpec) -> JobSpec:
    """As it goes into the log: without its script and environment, and with the one spelling of its signal."""
    if not spec.command[0]:
        raise Invalid("command: the first word is empty; name a program")
    containers.check(spec.container, spec.container_mounts, spec.container_workdir, spec.launch)
    if spec.warning:
        spec = replace(spec, warning=replace(spec.warning, signal=parse_signal(spec.warning.signal)))
    return spec if spec.env is None and spec.script is None else replace(spec, env=None, script=None)
