"""From a client's jobs to one `Submit` command, and the checks that a change to a job shares with it.

The state machine has the last word on queues, bounds and dependencies. What it cannot check, because that takes the
request language or the history, is checked here first.
"""

import asyncio
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from hasched import state as machine
from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller, Refused, check_user_name, check_values, commit, done, first_result
from hasched.core.admission import Admission, kept_task_count
from hasched.model.api.jobs import SubmitQuery, SubmitRequest, Submitted
from hasched.model.arrays import parse_array
from hasched.model.commands import Audit, Call, Done, Refusal, RequestKey, Submission, Submit, Update
from hasched.model.errors import Invalid
from hasched.model.jobs import WAITING, Job, JobSpec, Needs
from hasched.model.units import parse_signal
from hasched.state import Changes
from hasched.state.submit import check_reservation
from hasched_storage.errors import StorageError

MAX_WARNINGS = 20
LONG_SPEC_BYTES = 16 * 1024
MAX_ARRAY_BYTES = 256 * 2**20
"""For all the elements of an array whose spec is long."""
_STALE_TRIES = 5
_JOBS_A_TURN = 200
_PLAIN = SubmitQuery()
_WARNED_OF = frozenset({*Needs.__struct_fields__, "queue", "project", "priority"})

_encode = msgspec.json.Encoder().encode


class _Judged(NamedTuple):
    spec: JobSpec
    user: str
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
        self._gauges = gauges
        self._known_gauges: set[str] = set()
        self._admission: Admission | None = None
        self._judged: _Judged | None = None
        replica.listen(self)

    def applied(self, index: int, changes: Changes) -> None:
        if changes.workers or changes.configs:
            self.reloaded()

    def reloaded(self) -> None:
        self._admission = self._judged = None

    def leadership(self, leading: bool) -> None:
        pass

    async def submit(
        self, caller: Caller, request: SubmitRequest, query: SubmitQuery = _PLAIN, key: RequestKey | None = None
    ) -> Submitted:
        user = _owner(caller, request.user)
        try:
            command, warnings = await self._prepare(request.jobs, user, query.strict)
        except (Invalid, Refused):
            if query.dry_run or (first := first_result(self._replica, user, key)) is None:
                raise
            return Submitted(ids=first.ids, warnings=())
        if query.dry_run:
            await self._rehearse(request.jobs, user)
            return Submitted(ids=(), warnings=warnings)
        on_behalf = user != caller.user and first_result(self._replica, user, key) is None
        result = await self._commit(command, user, caller.admin, key)
        if on_behalf:
            detail = f"{len(result.ids)} for {user}, from job {result.ids[0]}"
            self._replica.propose(Call(Audit("submit", detail), caller.user, admin=True))
        return Submitted(ids=result.ids, warnings=warnings)

    async def update(self, caller: Caller, job: Job, changes: dict[str, object], key: RequestKey | None) -> Done:
        if first := first_result(self._replica, caller.user, key):
            return first
        if not changes:
            raise Invalid("changes: name at least one field of the job, such as priority or time_limit")
        check_values(changes, "changes")
        changes = kept_task_count(job.spec, changes) | changes
        if fields := {name: value for name, value in changes.items() if name != "throttle"}:
            try:
                state = self._replica.state
                spec = machine.updated_spec(job, fields, state.config, state.level, admin=caller.admin)
            except machine.Refused as refusal:
                raise Refused(refusal.code, refusal.message) from None
            if spec.warning and "warning" in changes:
                changes = {**changes, "warning": msgspec.to_builtins(_cleaned(spec).warning)}
            if fields.keys() & Needs.__struct_fields__ or "queue" in fields:
                self._fit(spec, job.user)
        return await commit(self._replica, caller, Update(job.id, changes), key)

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
        return [*filter(None, [never_fits]), *self._admission.cautions(spec, user)]

    def _judge(self, spec: JobSpec, user: str, strict: bool) -> list[str]:
        """The warnings of a job that is admitted. Most jobs are like the one before, in their request or the last."""
        last = self._judged
        if not (last and last.user == user and last.strict == strict and machine.admitted_alike(spec, last.spec)):
            state = self._replica.state
            warnings = self._warnings(machine.admit(spec, user, state.config, state.level), user, strict=strict)
            last = self._judged = _Judged(spec, user, strict, warnings)
        return last.warnings

    async def _prepare(self, specs: tuple[JobSpec, ...], user: str, strict: bool) -> tuple[Submit, tuple[str, ...]]:
        blobs, jobs, warnings = _Blobs(), [], dict[str, str]()
        for position, given in enumerate(specs):
            # A request string that has not been seen before must be parsed, which costs as much as many plain jobs.
            if position and (position % _JOBS_A_TURN == 0 or given.requests != specs[position - 1].requests):
                await asyncio.sleep(0)
            where = f"jobs[{position}]: " if len(specs) > 1 else ""
            try:
                spec = _cleaned(given)
                if spec.array:
                    _check_array_bytes(spec)
                for warning in self._judge(spec, user, strict):
                    if len(warnings) < MAX_WARNINGS:
                        warnings.setdefault(warning, where + warning)
                jobs.append(Submission(spec, blobs.environment(given.env), blobs.add(given.script)))
            except Invalid as error:
                raise Invalid(f"{where}{error}") from None
            except machine.Refused as refusal:
                raise Refused(refusal.code, f"{where}{refusal.message}") from None
        return Submit(tuple(jobs), blobs.texts), tuple(warnings.values())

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

    async def _commit(self, whole: Submit, user: str, admin: bool, key: RequestKey | None) -> Done:
        """A blob or a dependency may leave memory before the command applies. It is then refused as stale."""
        replica, command = self._replica, whole
        if whole.blobs:
            stored = replica.state.blobs
            command = replace(whole, blobs={name: text for name, text in whole.blobs.items() if name not in stored})
        depends = any(job.spec.after for job in whole.jobs)
        for _ in range(_STALE_TRIES):
            if depends:
                command = await self._stamped(command)
            result = await replica.commit(command, user, admin, key)
            if isinstance(result, Refusal) and result.code == "not_found":
                # It is a dependency that is missing, not what the request was addressed to.
                raise Invalid(result.message)
            if not (isinstance(result, Refusal) and result.code == "stale"):
                return done(result)
            stamped, why, command = command.archived, result.message, whole
        named = (each.job for job in whole.jobs for each in job.spec.after)
        gone = next((id_ for id_ in named if id_ not in stamped and replica.state.job(id_) is None), None)
        cause = f"there is no job {gone} any more" if gone else why
        raise Invalid(f"after: {cause}; leave out what the history has dropped")

    async def _stamped(self, command: Submit) -> Submit:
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


def _owner(caller: Caller, named: str) -> str:
    if not named or named == caller.user:
        return caller.user
    if not caller.admin:
        raise Refused("forbidden", f"only an admin may submit for another user; you are {caller.user}")
    return check_user_name(named)


def _check_array_bytes(spec: JobSpec) -> None:
    """An element that starts is stored with a copy of the spec, so one request could fill every controller's disk."""
    size = len(_encode(spec))
    if size > LONG_SPEC_BYTES and size * (count := parse_array(spec.array).size) > MAX_ARRAY_BYTES:
        raise Invalid(
            f"each of the {count:,} elements would store {size:,} bytes of arguments and options, over "
            f"{MAX_ARRAY_BYTES >> 20} MiB in all; put long lists in the script or in a file"
        )


def _cleaned(spec: JobSpec) -> JobSpec:
    """As it goes into the log: without its script and environment, and with the one spelling of its signal."""
    if not spec.command[0]:
        raise Invalid("command: the first word is empty; name a program")
    if spec.warning:
        spec = replace(spec, warning=replace(spec.warning, signal=parse_signal(spec.warning.signal)))
    return spec if spec.env is None and spec.script is None else replace(spec, env=None, script=None)
