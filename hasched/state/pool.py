"""Shares equal values between jobs, which is most of what keeps a pending job near a kilobyte.

Decoding gives every job its own copy of its user, folder, queue and so on. The pool hands back the first copy that it
saw. It only ever swaps a value for an equal one, so it may forget at any time, and does so when it is full. It keeps
no large spec, which would stay behind after its jobs.
"""

from operator import attrgetter
from typing import Any, TypeVar

from msgspec.structs import force_setattr, replace

from hasched.model.jobs import Job, JobSpec, TimeWarning

MAX_VALUES = 10_000
MAX_SPEC_BYTES = 2048
_SHARED = ("name", "queue", "cwd", "project", "submit_host", "stdout", "stderr", "requests")
_SHARED_OF = attrgetter(*_SHARED)
_USUAL_WARNING = TimeWarning("")

T = TypeVar("T")


def _spell_alike(spec: JobSpec) -> None:
    """Equal specs must also be stored alike, or the checksum would depend on which of them a replica's pool kept.

    A default is left out only where a field has that very object, which a decoded float or string never is.
    """
    if spec.warning and spec.warning.before == _USUAL_WARNING.before:
        force_setattr(spec, "warning", replace(spec.warning, before=_USUAL_WARNING.before))


class Pool:
    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}
        self._specs: dict[tuple[str, ...], JobSpec] = {}

    def share(self, value: T) -> T:
        if len(self._values) >= MAX_VALUES:
            self._values.clear()
        shared: T = self._values.setdefault(value, value)
        return shared

    def spec(self, spec: JobSpec, size: int) -> JobSpec:
        """`spec` must be a fresh copy that nobody else holds."""
        _spell_alike(spec)
        if size > MAX_SPEC_BYTES:
            return spec
        # Found by its command, since hashing a whole spec costs as much as decoding it.
        if (last := self._specs.get(spec.command)) is not None and last == spec:
            return last
        if len(self._values) >= MAX_VALUES or len(self._specs) >= MAX_VALUES:
            self._values.clear()
            self._specs.clear()
        same = self._values.setdefault
        for name, value in zip(_SHARED, _SHARED_OF(spec), strict=False):
            if value:
                force_setattr(spec, name, same(value, value))
        force_setattr(spec, "command", tuple(map(same, spec.command, spec.command)))
        self._specs[spec.command] = spec
        return spec

    def with_command(self, spec: JobSpec, command: tuple[str, ...], size: int) -> JobSpec:
        """`spec` must have come from the pool."""
        if command == spec.command:
            return spec
        return replace(spec, command=command if size > MAX_SPEC_BYTES else tuple(map(self.share, command)))

    def _like(self, spec: JobSpec, other: JobSpec) -> JobSpec | None:
        """The quick way, for a new command with options that the pool has just seen."""
        command = spec.command
        if command in self._specs or command == other.command or replace(other, command=command) != spec:
            return None
        if len(command) == len(other.command):
            command = tuple([old if old == word else word for old, word in zip(other.command, command, strict=False)])
        spec = replace(other, command=command)
        if len(self._specs) < MAX_VALUES:
            self._specs[command] = spec
        return spec

    def job(self, job: Job, before: Job | None) -> None:
        """`job` must be freshly decoded. `before` has been here already, and is likely of the same batch."""
        same = self._values.setdefault
        if before and job.spec_bytes > MAX_SPEC_BYTES:
            _spell_alike(job.spec)
            like = before.spec if before.spec == job.spec else None
        else:
            like = self._like(job.spec, before.spec) if before else None
        force_setattr(job, "spec", like or self.spec(job.spec, job.spec_bytes))
        force_setattr(job, "user", same(job.user, job.user))
        if job.defaults:
            force_setattr(job, "defaults", same(job.defaults, job.defaults))
        if job.env:
            force_setattr(job, "env", same(job.env, job.env))
        if job.script:
            force_setattr(job, "script", same(job.script, job.script))
