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


class WaitRequest(TypedDict):
    ids: JobIds
    timeout: float


class HostsQuery(TypedDict, total=False):
    attempt: int | None
    until: str
    wait: float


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


class EventsQuery(TypedDict, total=False):
    kinds: Names | None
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


Edges = TypedDict("Edges", {"from": float | None, "to": float | None})


class UsageQuery(Edges):
    by: Names
    user: Names
    project: Names
    queue: Names
    cuts: Sequence[float]
