"""The API's query strings and bodies, as far as the client sends them.

A test holds every field here to the type of the same name in `hasched.model.api`, which says what it means. A query
string leaves out what is None, false or empty.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Required, TypedDict

JobIds = Sequence[int | str]
Names = Sequence[str]


class SubmitQuery(TypedDict, total=False):
    strict: bool
    dry_run: bool


class PageQuery(TypedDict, total=False):
    limit: int
    cursor: str | None


class JobsQuery(PageQuery, total=False):
    state: Names | None
    user: Names | None
    queue: Names | None
    name: Names | None
    project: Names | None
    ids: JobIds
    host: str | None
    search: str | None
    since: float | None
    until: float | None
    expand: bool
    reasons: bool
    order: str


class UpdateRequest(TypedDict):
    changes: Mapping[str, Any]


class ControlRequest(TypedDict, total=False):
    ids: JobIds
    user: str
    name: str
    queue: str
    states: Names
    all: bool
    signal: str
    to: str
    hold: bool
    as_done: bool


class RequeueRequest(ControlRequest, total=False):
    changes: Mapping[str, Any]
    dependents: str


class LinesRequest(TypedDict):
    text: str


class WaitRequest(TypedDict):
    ids: JobIds
    timeout: float


class HostsQuery(TypedDict, total=False):
    attempt: int | None
    until: str
    wait: float


class SamplesQuery(TypedDict):
    attempt: int | None
    host: str | None


class Where(TypedDict):
    attempt: int
    host: str


class LogsQuery(Where):
    stream: str
    rank: int | None
    offset: int
    hold: bool
    wait: float


class OutputQuery(Where):
    stdout: int
    stderr: int
    wait: float


class InputQuery(Where):
    offset: int
    close: bool
    peers: bool
    wait: float


class StepOptions(TypedDict, total=False):
    env: Mapping[str, str]
    extra_env: Mapping[str, str]
    cwd: str
    rank: int
    local_rank: int
    size: int
    stdout: str
    stderr: str
    append: bool
    input: bool
    pty: bool
    rows: int
    columns: int


class StepSpec(StepOptions):
    command: Sequence[str]


class StepControl(TypedDict, total=False):
    rows: int
    columns: int
    signal: str
    number: int


class OpenQuery(Where):
    wait: float


class StepAsk(TypedDict, total=False):
    name: str
    tasks: int
    hosts: int
    tasks_per_host: int
    only_hosts: Names
    include_hosts: Names
    counts: Sequence[int]
    pack: bool
    cpus: int
    exact: bool
    mem_mb: int
    mem_per_cpu_mb: int
    mem_per_gpu_mb: int
    gpus_per_task: int
    gpus_per_host: int | None
    overlap: bool
    parent: int | None
    time_limit: float | None


class TaskSpec(TypedDict, total=False):
    command: Sequence[str]
    variables: Mapping[str, str | None]
    gpus: Sequence[int]
    cores: Sequence[int]
    input: bool


class PartSpec(TypedDict, total=False):
    number: int
    hosts: Names
    ranks: Sequence[Sequence[int]]
    command: Sequence[str]
    tasks: Sequence[TaskSpec]
    env: Mapping[str, str]
    variables: Mapping[str, str | None]
    cwd: str
    umask: int | None
    cpus: Sequence[int]
    cpus_per_task: int
    bind: str
    nearest_gpus: bool
    mem_mb: int
    stdin: str
    stdout: str
    stderr: str
    append: bool
    pty: bool
    rows: int
    columns: int
    prolog: str
    epilog: str
    mpi: str
    container: str
    container_mounts: Sequence[str]
    container_workdir: str
    container_env: Sequence[str]


class PartUsage(TypedDict, total=False):
    """Passed on as a part's last frame has it."""

    cpu_seconds: float


class StepEnding(TypedDict):
    exit_code: int
    signal: int
    cause: str
    used: Sequence[PartUsage]


class StepEnd(TypedDict):
    ending: StepEnding | None


class StepSignal(TypedDict):
    signal: str


class Presence(TypedDict):
    job: bool
    step: str


class StepsQuery(TypedDict):
    ids: JobIds
    usage: bool


class EventsQuery(TypedDict, total=False):
    kinds: Names | None
    user: str | None


class SharesQuery(TypedDict, total=False):
    user: str | None


class DrainRequest(TypedDict):
    names: Names
    reason: str


class ReservationRequest(TypedDict):
    name: str
    start: float | None
    duration: float
    hosts: Names
    users: Names


class AddControllerRequest(TypedDict):
    name: str
    url: str
    raft: str
    link: str


class JoinControllerRequest(TypedDict):
    key_id: str


class TransferRequest(TypedDict):
    to: str


class ConfigQuery(TypedDict):
    version: int | None


class ConfigRequest(TypedDict, total=False):
    text: Required[str]
    note: str
    expected: int | None


class RollbackRequest(TypedDict):
    version: int | None
    note: str


class TokenRequest(TypedDict, total=False):
    user: str
    role: str
    lifetime: float | None
    note: str
    vouch: bool


class RevokeQuery(TypedDict, total=False):
    keep_children: bool


class TrustQuery(TypedDict):
    token_id: str


class RenewRequest(TypedDict):
    public_key: str


class JoinRequest(RenewRequest):
    name: str


class ScheduleEntry(TypedDict, total=False):
    name: Required[str]
    cron: Required[str]
    job: Required[Any]
    """A spec, which `submission.complete` makes."""
    zone: str
    overlap: bool


class ScheduleRequest(ScheduleEntry, total=False):
    user: str
    replace: bool


class CrontabRequest(TypedDict):
    text: str
    entries: Sequence[ScheduleEntry]


class OwnerQuery(TypedDict, total=False):
    user: str


class SchedulesQuery(OwnerQuery, total=False):
    all: bool
    cursor: str


Edges = TypedDict("Edges", {"from": float | None, "to": float | None}, total=False)


class UsageQuery(Edges, total=False):
    by: Names
    user: Names
    project: Names
    queue: Names
    cuts: Sequence[float]
