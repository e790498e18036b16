"""What `Client` takes and gives. Memory is in MiB, durations in seconds, and times in seconds since the epoch."""

import dataclasses
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from hasched.client.answers import Controlled, JobState, JobView, WhyView
from hasched.client.display import Cells, Shown, fields_html, fields_text, output_html, output_tail
from hasched.client.jobs import ENDED
from hasched.model.errors import Invalid, nearest
from hasched.model.given import options as given_options
from hasched.model.units import parse_duration, parse_moment, parse_size
from hasched.options.table import job_ref

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

JobId = int | str
"""An id, or `ID_INDEX` for an element of an array."""
Text = str | os.PathLike[str]
Command = str | Sequence[Text]
"""A program and its arguments. One string is a line for `sh -c`."""
Size = int | str
"""MiB, or text like `4G`."""
R = TypeVar("R", bound="DataclassInstance")


class JobOptions(TypedDict, total=False):
    """What a job may ask for: the fields of the API's job spec, some of them in friendlier forms too."""

    tasks: int
    max_tasks: int
    cpus: int
    mem: Size
    gpus: int
    hosts: int
    tasks_per_host: int
    mem_per_host: Size
    gpus_per_host: int
    gpu_percent: int
    gpu_mem: Size
    gpu_models: Sequence[str]
    exclusive: bool
    all_gpus: bool
    only_hosts: Sequence[str]
    include_hosts: Sequence[str]
    exclude_hosts: Sequence[str]
    requests: Sequence[str]
    host_policy: str
    gpu_policy: str
    exclusion_group: str
    exclusion_scope: Literal["gpu", "host"]
    reservation: str
    container: Text
    container_mounts: Sequence[str]
    container_workdir: str
    container_env: Sequence[str]
    script: str
    env: Mapping[str, str] | None
    cwd: Text
    chdir: Text
    umask: int
    name: str
    comment: str
    queue: str
    project: str
    qos: str
    priority: int
    time_limit: float | str | timedelta
    no_time_limit: bool
    estimate: float | str | timedelta
    mem_limit: str
    warning: Mapping[str, object]
    begin: float | str | datetime
    hold: bool
    array: str | range
    each_line: Text | Iterable[Text]
    throttle: int
    after: JobId | Iterable[JobId | Mapping[str, object]]
    singleton: bool
    retries: int
    grow: float
    on_lost: Literal["fail", "requeue", "fence"]
    launch: Literal["once", "each", "mpi"]
    stdin: Text
    stdout: Text
    stderr: Text
    append: bool
    flavor: Literal["", "slurm", "lsf"]
    mail_user: str
    mail_type: str


_SIZES = {name for name, kind in JobOptions.__annotations__.items() if kind == Size}
_LISTS = {name for name, kind in JobOptions.__annotations__.items() if kind == Sequence[str]}
_KNOWN = frozenset({*JobOptions.__annotations__, "command", *(f"{size}_mb" for size in _SIZES)})


def job_fields(options: Mapping[str, Any]) -> dict[str, object]:
    """The fields of a job spec, from `JobOptions` with a `command`."""
    if not options.get("command"):
        raise Invalid("a job needs a command, like ['echo', 'hello']")
    return spec_fields(options)


def spec_fields(options: Mapping[str, Any]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in options.items():
        if key not in _KNOWN:
            raise Invalid(f"there is no job option {key!r}; {nearest(key, _KNOWN)}")
        if value is not None or key == "env":
            fields[f"{key}_mb" if key in _SIZES else key] = _plain(key, value)
    return fields


def _plain(key: str, value: Any) -> object:
    if key == "each_line":
        return value
    if key == "after":
        jobs = [value] if isinstance(value, int | str) else value
        return [dict(job) if isinstance(job, Mapping) else {"job": job_ref(str(job))} for job in jobs]
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, datetime):
        return value.timestamp()
    if isinstance(value, range):
        if not value:
            raise Invalid("the array is empty")
        return f"{min(value[0], value[-1])}-{max(value[0], value[-1])}:{abs(value.step)}".removesuffix(":1")
    if not isinstance(value, str):
        return value
    if key == "command":
        return ["sh", "-c", value]
    if key in _SIZES:
        return parse_size(value)
    if key in ("time_limit", "estimate", "begin"):
        return parse_moment(value) if key == "begin" else parse_duration(value)
    return [value] if key in _LISTS else value


@dataclass(frozen=True, kw_only=True)
class Outcome(Shown):
    """How a job ended, or where it stands."""

    id: int
    state: JobState
    exit_code: int | None
    signal: int | None
    reason: str
    outcome_code: str = ""
    """Like `exit_code` or `out_of_memory`. Empty until it has ended."""

    @property
    def ok(self) -> bool:
        return self.state == "done"

    @property
    def finished(self) -> bool:
        return self.state in ENDED

    def _fields(self) -> Cells:
        return {"id": self.id, "state": self.state, "exit_code": self.exit_code, "reason": self.reason}


@dataclass(frozen=True, kw_only=True)
class Job(Outcome):
    """A job as it stood when it was read. `raw` is the API's whole answer."""

    name: str
    user: str
    queue: str
    project: str
    attempt: int
    hosts: tuple[str, ...]
    submitted: float
    started: float | None
    ended: float | None
    elapsed: float
    parent: int | None
    index: int | None
    entry: str = ""
    raw: Mapping[str, Any] = field(repr=False, compare=False)

    def _fields(self) -> Cells:
        raw = self.raw
        command = given_options(raw.get("as_given", ())).get("wrap") or shlex.join(raw["command"])
        more = {name: raw[name] for name in ("project", "cwd", "time_limit", "cpu_seconds", "ended", "comment")}
        return {**job_cells(self), "command": command, **more}


def job_cells(job: Job) -> Cells:
    """A row of a listing."""
    raw, array = job.raw, job.raw["array"]
    return {
        "id": f"{job.id}_[{array['indexes']}]" if array else raw["label"],
        "name": job.name,
        "entry": raw.get("entry"),
        "user": job.user,
        "queue": job.queue,
        "state": job.state,
        "elements": array and array["counts"],
        "exit_code": job.exit_code,
        "cpus": raw["cpus"],
        "gpus": raw["gpus"] or None,
        "mem_mb": raw["mem_mb"],
        "peak_mem_mb": raw["peak_mem_mb"],
        "submitted": job.submitted,
        "elapsed": job.elapsed,
        "hosts": job.hosts,
        "reason": job.reason,
    }


def outcome_cells(outcome: Outcome) -> Cells:
    return outcome._fields()


@dataclass(frozen=True, kw_only=True)
class Why(Shown):
    """Why a job waits. `code` and `text` are empty where it does not."""

    job: int
    state: JobState
    code: str
    text: str
    details: Mapping[str, float | str]
    position: int | None
    estimated_start: float | None
    order: str = ""

    def _fields(self) -> Cells:
        return {name: value for name, value in vars(self).items() if name != "details"}


@dataclass(frozen=True, kw_only=True)
class Completed:
    """A command that has ended, and what it wrote, as UTF-8 with anything else replaced."""

    job: int
    ok: bool
    exit_code: int | None
    reason: str
    stdout: str
    stderr: str

    def _head(self) -> Cells:
        return {"job": self.job, "exit_code": self.exit_code, "reason": self.reason}

    def _repr_html_(self) -> str:
        return fields_html(self._head()) + output_html(self.stdout) + output_html(self.stderr)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        parts = fields_text(self._head()), output_tail(self.stdout), output_tail(self.stderr)
        printer.text("\n".join(filter(None, parts)))


class Changed(int, Shown):
    """The number of jobs that an action applied to. With `more`, it applied to further ones too."""

    ids: tuple[int, ...] = ()
    more = False
    skipped: Mapping[int, str] = {}
    """Jobs that were named and that it did not apply to, each with the reason."""
    dependents: tuple[int, ...] = ()
    """Of a requeue: the jobs that were cancelled because they depended on these."""

    def _fields(self) -> Cells:
        count = f"at least {self}" if self.more else int(self)
        return {"jobs": count, "skipped": self.skipped, "dependents": self.dependents}


def changed_of(answer: Controlled) -> Changed:
    changed = Changed(answer["count"])
    changed.ids, changed.more = tuple(answer["ids"]), answer["more"]
    changed.skipped = {int(job): why for job, why in answer["skipped"].items()}
    return changed


def record(kind: type[R], answer: Mapping[str, Any]) -> R:
    """Fields that a later release adds to the answer are passed over, and those that an earlier one lacks too."""
    return kind(**{each.name: answer[each.name] for each in dataclasses.fields(kind) if each.name in answer})


def job_of(answer: JobView) -> Job:
    return record(Job, {**answer, "hosts": tuple(share["host"] for share in answer["allocation"]), "raw": answer})


def why_of(answer: WhyView) -> Why:
    return record(Why, {**answer, **(answer["reason"] or {"code": "", "text": "", "details": {}})})
