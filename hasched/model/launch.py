"""What a host is told in order to run its part of an attempt, and what can be asked of it about that part.

These records pass between a leader, an agent and a keeper, which may be of three releases. A reader ignores fields
that it does not know, so a field may be added with a default; any other change needs a new `LAUNCH_FORMAT`.
"""

from typing import Annotated, Literal

from msgspec import Meta

from hasched.model import given
from hasched.model.jobs import (
    Attempt,
    Job,
    JobSpec,
    Launch,
    Path,
    Record,
    Share,
    Signal,
    StepHistory,
    StepUsage,
    Stop,
    TimeWarning,
)
from hasched.model.memlimits import limit_on_host
from hasched.model.samples import Point
from hasched.model.steps import Extent as Extent
from hasched.model.steps import PartSpec, StepAsk, StepEnding, StepShare

LAUNCH_FORMAT = 1
MAX_CHUNK = 1 << 20
"""Bytes of one stream in one request or answer."""
MAX_WAIT = 60.0
MAIN_STEP = "main"
"""The step under which the command of an `interactive` job is reached."""

Key = tuple[int, int]
"""An attempt: the job's id and the attempt's number."""
Stream = Literal["stdout", "stderr"]
Offset = Annotated[int, Meta(ge=0, le=2**62)]
Limit = Annotated[int, Meta(ge=1, le=MAX_CHUNK)]
Wait = Annotated[float, Meta(ge=0, le=MAX_WAIT)]
StepId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}\Z")]


class Wanted(Record, frozen=True):
    """The part of an assignment that can change while it runs."""

    stop: Stop | None = None
    suspended: bool = False
    signals: tuple[Signal, ...] = ()
    time_limit: float | None = None
    port: int = 0
    """`MASTER_PORT`, as the first host reported it. The other hosts start their tasks only once they have it."""
    gathering: bool = False
    """Some host is not ready yet. Until all are, the command starts nowhere, so that it can still be requeued."""
    preempted: bool = False
    """With `suspended`: for another job, and not by a person."""


class Peer(Record, frozen=True, array_like=True):
    host: str
    tasks: int
    cpus: int


class Element(Record, frozen=True):
    """A job's place in its array."""

    array: int
    index: int
    count: int = 1
    first: int = 0
    last: int = 0
    step: int = 1


class Assignment(Record, frozen=True, kw_only=True):
    """One host's part of an attempt. Fields that a `JobSpec` also has are copied from it by name: `SPEC_FIELDS`."""

    job: int
    attempt: int
    user: str
    command: tuple[str, ...]
    share: Share
    peers: tuple[Peer, ...]
    """Every host of the attempt, in rank order."""
    shared: dict[str, float] = {}
    """The attempt's cluster-wide resources. The host only remembers them, for a recovery."""
    journal: str
    """The only worker journal that may start it."""
    epoch: int
    level: int = 1
    """What a worker must support to obey all of it. One that does not hands it back."""
    wanted: Wanted = Wanted()
    lease: float | None = None
    """With one, it starts only under an unexpired renewal, and is killed when that runs out."""
    grace: float = 10.0
    """From TERM to KILL at the time limit."""
    env: str = ""
    """The hash of the environment, a JSON object that travels beside the assignment. Empty means a minimal one."""
    script: str = ""
    """The hash of the script."""
    cluster: str = ""
    address: str = ""
    """Of the first host: `MASTER_ADDR`."""
    element: Element | None = None
    entry: str = ""
    """The element's line of `--each-line`. Only the first order of an attempt has it."""
    cpus_per_task: int = 0
    """Zero where the job did not say."""
    asked: dict[str, str] | None = None
    """Slurm's variables for what the job asked for. None for other jobs, and from a leader before 0.3.0."""
    mem_limit_mb: int | None = None
    """Where its allocation is not also its limit. Zero is no limit."""
    read_rate: float = 0.0
    write_rate: float = 0.0
    """The disk bandwidth that it has reserved on this host, in MB/s. Zero is not limited."""
    name: str = ""
    queue: str = ""
    project: str = ""
    qos: str = ""
    cwd: str = ""
    chdir: str = ""
    umask: int | None = None
    warning: TimeWarning | None = None
    launch: Launch = "once"
    container: str = ""
    container_mounts: tuple[str, ...] = ()
    container_workdir: str = ""
    container_env: tuple[str, ...] = ()
    container_steps_only: bool = False
    stdin: str = ""
    stdout: str = ""
    stderr: str = ""
    append: bool = False
    interactive: Literal["", "pipe", "pty"] = ""
    flavor: Literal["", "slurm", "lsf"] = ""
    submit_host: str = ""

    @property
    def key(self) -> Key:
        return self.job, self.attempt

    @property
    def host_rank(self) -> int:
        return next(rank for rank, peer in enumerate(self.peers) if peer.host == self.share.host)

    @property
    def first_rank(self) -> int:
        """Of this host's tasks. Ranks count up host by host."""
        return sum(peer.tasks for peer in self.peers[: self.host_rank])

    @property
    def tasks(self) -> int:
        return sum(peer.tasks for peer in self.peers)


STORED_APART = frozenset({"env", "script"})
"""Bulky fields, which a stored job and an assignment name by their hash."""
SPEC_FIELDS = frozenset(Assignment.__struct_fields__).intersection(JobSpec.__struct_fields__) - STORED_APART
"""The job options that reach a host as they are. To add one, give `Assignment` a field of the same name."""


def wanted_of(job: Job, attempt: Attempt, port: int, gathering: bool) -> Wanted:
    suspended, preempted = bool(attempt.suspension), attempt.suspension == "preempted"
    return Wanted(attempt.stop, suspended, attempt.signals, job.spec.time_limit, port, gathering, preempted)


def assignment_of(
    job: Job,
    host: str,
    *,
    epoch: int,
    number: int | None = None,
    grace: float = 10.0,
    cluster: str = "",
    address: str = "",
    element: Element | None = None,
    port: int = 0,
    gathering: bool = False,
) -> Assignment:
    """The part that `host` has in the job's attempt `number`, by default the last."""
    attempt = job.attempts[-1] if number is None else next(each for each in job.attempts if each.number == number)
    spec, shares = job.spec, attempt.allocation.shares
    rank = next(rank for rank, share in enumerate(shares) if share.host == host)
    if element is None and job.index is not None:
        element = Element(job.parent, job.index, first=job.index, last=job.index)
    return Assignment(
        job=job.id,
        attempt=attempt.number,
        user=job.user,
        share=shares[rank],
        peers=tuple(Peer(share.host, share.tasks, share.cpus) for share in shares),
        shared=attempt.allocation.shared,
        journal=attempt.journals[rank] if attempt.journals else "",
        epoch=epoch,
        wanted=wanted_of(job, attempt, port, gathering),
        lease=attempt.lease,
        grace=grace,
        env=job.env,
        script=job.script,
        cluster=cluster,
        address=address,
        element=element,
        cpus_per_task=spec.cpus or 0,
        asked=given.variables(job, shares, shares[rank]) if spec.flavor == "slurm" else None,
        mem_limit_mb=limit_on_host(spec, shares[rank]),
        **{name: getattr(spec, name) for name in SPEC_FIELDS},
    )


class StepSpec(Record, frozen=True, forbid_unknown_fields=True):
    """A further command inside a running attempt, as a client asks for it."""

    command: Annotated[tuple[str, ...], Meta(min_length=1, max_length=100_000)]
    env: dict[str, str] | None = None
    """In place of the job's. The variables that describe the job, this host and the rank are set on top of it."""
    extra_env: dict[str, str] = {}
    """Set last of all."""
    cwd: Path = ""
    """Where the host lacks it, the job's folder is used."""
    rank: Annotated[int, Meta(ge=0)] | None = None
    """Makes it a task of `size`, with the variables of `--launch each`."""
    local_rank: Annotated[int, Meta(ge=0)] = 0
    size: Annotated[int, Meta(ge=1)] | None = None
    stdout: Path = ""
    """A file pattern, as for a job. Without one the output waits to be read."""
    stderr: Path = ""
    append: bool = False
    input: bool = False
    """Whether a client will write to it. Otherwise it reads end-of-file at once."""
    pty: bool = False
    rows: Extent = 24
    columns: Extent = 80


class _Request(Record, frozen=True, kw_only=True, tag_field="type"):
    job: int
    attempt: int
    user: str = ""
    """Where given, it must be the job's."""


class StartStep(_Request, frozen=True, kw_only=True, tag="start_step"):
    """Answered by `StepState`. Repeating an id starts nothing."""

    step: StepId
    spec: StepSpec


class ReadStep(_Request, frozen=True, kw_only=True, tag="read_step"):
    """Answered by `StepOutput`. Output before the offsets is dropped; a step whose output is not read is held up."""

    step: StepId
    stdout: Offset = 0
    stderr: Offset = 0
    wait: Wait = 0.0


class WriteStep(_Request, frozen=True, kw_only=True, tag="write_step"):
    """Answered by `StepState`, whose `received` says where to go on: a full step takes part of `data`, or none."""

    step: StepId
    offset: Offset
    data: Annotated[bytes, Meta(max_length=MAX_CHUNK)] = b""
    close: bool = False
    """End-of-file follows `data`."""
    wait: Wait = 0.0
    peers: bool = False
    """To a numbered step's part: frames from its other hosts, which have offsets of their own."""


class ControlStep(_Request, frozen=True, kw_only=True, tag="control_step"):
    """Answered by `StepState`."""

    step: StepId
    rows: Extent = 0
    columns: Extent = 0
    signal: str = ""
    """A name without `SIG`, for the step's process group."""
    number: int = 0
    """Of the signal: one that is not above the last is a repeat, and is not sent. Zero is always sent."""


class ReadOutput(_Request, frozen=True, kw_only=True, tag="read_output"):
    """Answered by `Output`. It works after the attempt has ended, for as long as the output is there."""

    stream: Stream = "stdout"
    offset: Annotated[int, Meta(ge=-(2**62), le=2**62)] = 0
    """A negative one counts from the end."""
    limit: Limit = MAX_CHUNK
    wait: Wait = 0.0
    hold: bool = False
    """While such reads keep coming, the job is slowed rather than have output dropped that they have not had."""
    named: Assignment | None = None
    """Needed where the job writes to files of its own, which are then read as its user."""
    rank: int | None = None
    """Whose file, where the pattern has `%t`. By default this host's first task."""


class OpenStep(_Request, frozen=True, kw_only=True, tag="open_step"):
    """To the attempt's first host. Answered by `StepGrant`. This and the next five need a worker of level 3."""

    step: StepId
    ask: StepAsk
    shares: tuple[Share, ...]
    """The attempt's, of which an assignment has only the host's own."""
    wait: Wait = 0.0


class StartTasks(_Request, frozen=True, kw_only=True, tag="start_tasks"):
    """Answered by `StepState`. The part is then read, written and controlled under the step's id."""

    step: StepId
    spec: PartSpec


class FindStep(_Request, frozen=True, kw_only=True, tag="find_step"):
    """To the first host, by the id or the number of a step that is open. Answered by `StepGrant`."""

    step: StepId


class StopTasks(_Request, frozen=True, kw_only=True, tag="stop_tasks"):
    """Kills a step's part, or keeps it from starting. Answered by `TasksStopped` once no process is left."""

    step: StepId
    forget: bool = False
    """Nobody will read the rest of its output."""
    wait: Wait = 0.0


class CloseStep(_Request, frozen=True, kw_only=True, tag="close_step"):
    """To the first host, which frees what the step holds, or keeps it from opening. Answered by `StepState`."""

    step: StepId
    ending: StepEnding


class ListSteps(_Request, frozen=True, kw_only=True, tag="list_steps"):
    """Answered by `StepList`."""


class ReadSamples(_Request, frozen=True, kw_only=True, tag="read_samples"):
    """Answered by `Samples`, also after the attempt has ended. It needs a worker of level 3."""


Request = (
    StartStep
    | ReadStep
    | WriteStep
    | ControlStep
    | ReadOutput
    | OpenStep
    | StartTasks
    | FindStep
    | StopTasks
    | CloseStep
    | ListSteps
    | ReadSamples
)


class _Reply(Record, frozen=True, tag_field="type"):
    pass


class StepState(_Reply, frozen=True, tag="step_state"):
    received: int = 0
    """Bytes of input taken so far."""
    closed: bool = False
    """It takes no more input."""


class StepOutput(_Reply, frozen=True, tag="step_output"):
    stdout: bytes = b""
    stderr: bytes = b""
    stdout_offset: int = 0
    """Where `stdout` starts: later than was asked for only if another reader has been there."""
    stderr_offset: int = 0
    ended: bool = False
    """The step is over and this is the last of its output."""
    exit_code: int | None = None
    """As a shell reports it, 126 and 127 included."""
    signal: int | None = None
    reason: str = ""
    """Why it could not start, or that it was killed for memory."""


class Output(_Reply, frozen=True, tag="output"):
    data: bytes = b""
    offset: int = 0
    """Where `data` starts: later than was asked for where older output has been dropped."""
    size: int = 0
    """The offset that follows the last byte written so far."""
    ended: bool = False
    """The attempt is over on this host and this is the last of the stream."""
    path: str = ""
    """The file, where the job named one."""


class Failure(_Reply, frozen=True, tag="failure"):
    code: Literal["invalid", "forbidden", "not_found", "conflict", "too_many", "unavailable"]
    """Only `unavailable` is worth repeating: the attempt has not started on this host yet, or a file is slow."""
    message: str


class AttemptUsage(Record, frozen=True):
    """What a live attempt uses on one host."""

    job: int
    attempt: int
    mem_mb: int = 0
    peak_mem_mb: int = 0
    cpu_seconds: float = 0.0
    read_rate: float = 0.0
    write_rate: float = 0.0
    """From and to disks over the last few seconds, in MB/s."""
    gpu_percent: float | None = None
    gpu_mem_mb: int = 0
    """With `gpu_percent`, as in `Exit`."""
    step_count: int = 0
    open_steps: tuple[str, ...] = ()
    """With `step_count`, from the first host: the ids of the numbered steps that have not ended."""
    parked_mb: int = 0
    """Of its assured memory, what no other job can have while it is suspended, or could if it were."""


class StepGrant(_Reply, frozen=True, tag="step_grant"):
    step: str
    number: int = 0
    shares: tuple[StepShare, ...] = ()
    """Empty while other steps hold what it needs."""


class TasksStopped(_Reply, frozen=True, tag="tasks_stopped"):
    ending: StepEnding


class StepList(_Reply, frozen=True, tag="step_list"):
    history: StepHistory = StepHistory()
    """From the first host, with the open steps too."""
    parts: dict[int, StepUsage] = {}
    """What this host's parts have used so far, by the step's number."""
    usage: AttemptUsage | None = None


class Samples(_Reply, frozen=True, tag="samples"):
    points: tuple[Point, ...] = ()


Reply = StepState | StepOutput | Output | StepGrant | TasksStopped | StepList | Samples | Failure
