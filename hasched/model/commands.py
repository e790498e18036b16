"""What the raft log holds: entries of calls, each with one command, and the results that applying them gives.

Whatever is added here or to a record that a command holds has a level: see `levels.py`.
"""

from typing import Literal

from msgspec import Raw, Struct

from hasched.model.cluster import ControllerSet, Enrollment, Facts, Member, Reservation, Token
from hasched.model.config import Config
from hasched.model.decisions import Binding
from hasched.model.jobs import Dependency, Exit, IdSet, Job, JobSpec, JobState, Record, Share, Signal, Stop, Unrun
from hasched.model.schedules import Schedule


class _Command(Record, frozen=True, tag_field="type"):
    pass


class Submission(Record, frozen=True):
    spec: JobSpec
    """Without its environment and script, which these hashes name."""
    env: str = ""
    script: str = ""


class Submit(_Command, frozen=True, tag="submit"):
    jobs: tuple[Submission, ...]
    blobs: dict[str, str] = {}
    archived: dict[int, JobState] = {}
    """The outcomes of dependencies that have moved to the history, which `apply` cannot read."""
    archived_unrun: dict[int, Unrun] = {}
    """Those of them that never ran."""
    archived_done: dict[int, IdSet] = {}
    """For a dependency element by element: the ids of that array's elements that ended `done`."""
    archived_arrays: dict[int, str] = {}
    """For the same: the indexes of that array, where it has moved to the history."""
    unrun_elements: dict[Unrun, IdSet] = {}
    """For the same, unless it asks for `done`: the ids of those arrays' elements that never ran."""


class Selector(Record, frozen=True, forbid_unknown_fields=True):
    """The jobs that meet every condition given. An array's id stands for all its elements."""

    ids: tuple[int, ...] = ()
    user: str = ""
    name: str = ""
    queue: str = ""
    states: tuple[JobState, ...] = ()


Action = Literal["cancel", "hold", "release", "requeue", "suspend", "resume", "signal"]


class Update(_Command, frozen=True, tag="update"):
    job: int
    changes: dict[str, object]
    """Fields of the job's spec, with their new values. An array also has `throttle`."""
    reviewed: str = ""
    """The fingerprint of the spec on which the site's rules judged the changes. No other spec is changed."""


class Control(_Command, frozen=True, tag="control"):
    action: Action
    jobs: Selector
    signal: str = ""
    to: Literal["all", "main", "steps"] = "all"
    as_done: bool = False
    """With `cancel`: a job that has started is recorded as done."""
    hold: bool = False
    """With `requeue`: the job is held before it can start again."""
    updates: tuple[Update, ...] = ()
    """With `requeue`: each is for a named job, or for those of its elements that are requeued."""
    order: int = 0
    """Set where `Recall`s may follow a requeue. `apply` makes it the entry's number, and answers that as `version`."""


class Upload(_Command, frozen=True, tag="upload"):
    """Keeps texts, by their names, for a command that is to follow."""

    blobs: dict[str, str]


class Recall(_Command, frozen=True, tag="recall"):
    """Goes on with a requeue, for jobs that have ended. See `hasched.state.recall`."""

    control: Control
    ids: tuple[int, ...]
    records: tuple[Job, ...] = ()
    """Those of the jobs, and of their arrays, that are in the history."""
    recalls: int = 0
    """`Header.recalls` before they were read."""
    outcomes: Submit | None = None
    """It has no jobs, and tells how those ended that these wait for."""
    twins: dict[int, tuple[Dependency, ...]] = {}
    """For elements without a record: what they wait for in the arrays that theirs follows."""


class ApplyConfig(_Command, frozen=True, tag="apply_config"):
    config: Config
    text: str = ""
    note: str = ""
    expected: int | None = None
    """The version that must still be current."""


class Claim(_Command, frozen=True, tag="claim"):
    owner: str


class Decide(_Command, frozen=True, tag="decide"):
    """Applied in order. `hasched.state.dispatch` says when a refusal voids the rest, and all later batches."""

    claim: int
    sequence: int
    """From 0 under each claim."""
    config_version: int
    decisions: tuple[Binding, ...]


class Register(_Command, frozen=True, tag="register"):
    """The worker is up, and runs nothing that it should not. Attempts of another journal or boot are lost."""

    name: str
    facts: Facts
    journal: str
    boot: str


class Report(_Command, frozen=True, tag="report"):
    journal: str
    exits: tuple[Exit, ...]


class Lose(_Command, frozen=True, tag="lose"):
    """The worker has been silent for `lost_after`. Its attempts are lost, but for those under a lease."""

    name: str


class Expire(_Command, frozen=True, tag="expire"):
    """The leases of these attempts, as (job, attempt), have certainly run out on this host."""

    host: str
    attempts: tuple[tuple[int, int], ...]


class Drain(_Command, frozen=True, tag="drain"):
    names: tuple[str, ...]
    reason: str
    """Empty resumes the workers."""


class RemoveWorker(_Command, frozen=True, tag="remove_worker"):
    name: str


class Enroll(_Command, frozen=True, tag="enroll"):
    enrollment: Enrollment
    joining: bool = False
    """Refused where the name is taken by another key that has not been revoked."""


class StartHost(_Command, frozen=True, tag="start_host"):
    """The leader is about to run a pool's `start` for this host."""

    name: str
    token: Token
    config_version: int


class AdmitHost(_Command, frozen=True, tag="admit_host"):
    """A pool's host has joined with this key."""

    name: str
    token: str
    key: str


class RetireHost(_Command, frozen=True, tag="retire_host"):
    """The leader is about to run a pool's `stop`. Refused where the host has a job, or is no longer as it `was`."""

    name: str
    token: str
    was: Literal["starting", "up"]


class ForgetHost(_Command, frozen=True, tag="forget_host"):
    name: str
    token: str


class CreateToken(_Command, frozen=True, tag="create_token"):
    token: Token


class RevokeToken(_Command, frozen=True, tag="revoke_token"):
    id: str
    keep_children: bool = False
    """The tokens that were made with it stay, and pass to its own parent."""


class LockUser(_Command, frozen=True, tag="lock_user"):
    user: str
    locked: bool = True


class CreateReservation(_Command, frozen=True, tag="create_reservation"):
    reservation: Reservation


class DeleteReservation(_Command, frozen=True, tag="delete_reservation"):
    name: str


class CreateSchedule(_Command, frozen=True, tag="create_schedule"):
    schedule: Schedule
    text: str
    """What `Schedule.job` names."""
    replace: bool = False


class SetCrontab(_Command, frozen=True, tag="set_crontab"):
    """Replaces the file that `scrontab` keeps for a user, and the schedules that its entries stand for."""

    user: str
    text: str = ""
    schedules: tuple[Schedule, ...] = ()
    blobs: dict[str, str] = {}


class ChangeSchedule(_Command, frozen=True, tag="change_schedule"):
    action: Literal["pause", "resume", "delete"]
    user: str
    name: str
    due: float = 0.0
    """With `resume`: the first due time from now on."""


class RunSchedule(_Command, frozen=True, tag="run_schedule"):
    """The caller's schedule is due. Its job is submitted or skipped, and it is then due at `next`."""

    name: str
    revision: int
    next: float
    submit: Submit


class PassSchedule(_Command, frozen=True, tag="pass_schedule"):
    """The schedule gives no job now. Without `next`, the same due time will be tried again."""

    user: str
    name: str
    revision: int
    next: float | None
    problem: str = ""


class SeeMember(_Command, frozen=True, tag="see_member"):
    member: Member


class Audit(_Command, frozen=True, tag="audit"):
    """Records an admin action that changes no replicated state, such as a backup."""

    action: str
    detail: str = ""


class Delivered(_Command, frozen=True, tag="delivered"):
    receiver: str
    notice: int
    """The receiver has had every notice up to this one."""


class Mailed(_Command, frozen=True, tag="mailed"):
    """The mail server has taken this letter, or never will."""

    letter: int


class Remind(_Command, frozen=True, tag="remind"):
    marks: tuple[tuple[int, int, int], ...]
    """Each a job, its attempt, and the percentage of its time limit that it has used and wants mail about."""


class Purge(_Command, frozen=True, tag="purge"):
    """Drops the jobs that ended before then, but none within the retention. A busy cluster also does so unasked."""

    before: float


class Continue(_Command, frozen=True, tag="continue"):
    """Does a bounded slice of unfinished bulk work. At level 1 it is also a new leader's barrier."""


class BeginTerm(_Command, frozen=True, tag="begin_term"):
    """A new leader's barrier. `hasched.model.watermarks` says what the nonce is for."""

    term: int
    nonce: int


class NoteLoss(_Command, frozen=True, tag="note_loss"):
    """The witness has seen entries that this log lacks. The ids are as in `Loss`."""

    witness: str
    generation: int
    first_id: int
    next_id: int


class AcceptLoss(_Command, frozen=True, tag="accept_loss"):
    pass


class SkipIds(_Command, frozen=True, tag="skip_ids"):
    issued: int
    """The ids below this were issued in entries that this log lacks."""


class FoundAttempt(Record, frozen=True):
    """What one worker knows of an attempt."""

    job: int
    attempt: int
    exit: Exit | None = None
    forgotten: bool = False
    """It has ended there, and the worker no longer knows how."""
    shares: tuple[Share, ...] = ()
    """Empty where the worker no longer has the assignment, from which all the fields below are taken too."""
    lease: float | None = None
    stop: Stop | None = None
    signals: tuple[Signal, ...] = ()
    time_limit: float | None = None
    user: str = ""
    spec: JobSpec | None = None
    """With `user`, only for a job that the state lacks."""
    shared: dict[str, float] = {}


class Adopt(_Command, frozen=True, tag="adopt"):
    """A part of what a worker says, after a recovery, that it has run."""

    host: str
    journal: str
    boot: str
    attempts: tuple[FoundAttempt, ...] = ()
    last: bool = True
    whole: bool = True
    """False where it may have run more than it knows."""


class Clear(_Command, frozen=True, tag="clear"):
    """No worker has run these jobs, which a recovery held. One that a person has dealt with since is left alone."""

    jobs: tuple[int, ...]


class RevokeAgain(_Command, frozen=True, tag="revoke_again"):
    """What lost entries had revoked up to this stamp, as a worker's list shows."""

    stamp: int
    tokens: tuple[str, ...] = ()
    locked: tuple[str, ...] = ()
    hosts: tuple[Enrollment, ...] = ()


class ResumeAccess(_Command, frozen=True, tag="resume_access"):
    """Enough workers have shown their lists since a recovery."""


class Attach(_Command, frozen=True, tag="attach"):
    """A client shows this job, which is not to outlive it."""

    job: int


class Abandon(_Command, frozen=True, tag="abandon"):
    """The clients of these attached jobs have been silent for too long."""

    jobs: tuple[int, ...]


class NoteGroups(_Command, frozen=True, tag="note_groups"):
    groups: tuple[str, ...]
    """The Unix groups that matter. These users' answers about any other are dropped."""
    users: dict[str, dict[str, bool]]
    """Whether each is in each group. One that is left out keeps its last answer."""


Command = (
    Submit
    | Control
    | Update
    | Upload
    | Recall
    | ApplyConfig
    | Claim
    | Decide
    | Register
    | Report
    | Lose
    | Expire
    | Drain
    | RemoveWorker
    | Enroll
    | StartHost
    | AdmitHost
    | RetireHost
    | ForgetHost
    | CreateToken
    | RevokeToken
    | LockUser
    | CreateReservation
    | DeleteReservation
    | CreateSchedule
    | SetCrontab
    | ChangeSchedule
    | RunSchedule
    | PassSchedule
    | SeeMember
    | Audit
    | Delivered
    | Mailed
    | Remind
    | Purge
    | Continue
    | BeginTerm
    | NoteLoss
    | AcceptLoss
    | SkipIds
    | Adopt
    | Clear
    | RevokeAgain
    | ResumeAccess
    | Attach
    | Abandon
    | NoteGroups
)


class RequestKey(Record, frozen=True):
    key: str
    digest: str
    """Of the request, to tell a retry from another request under the same key."""
    lasting: bool = False
    """A day rather than ten minutes."""


class Call(Record, frozen=True):
    command: Command
    user: str = ""
    """Empty for the cluster's own commands."""
    admin: bool = False
    key: RequestKey | None = None


class Entry(Struct, frozen=True, omit_defaults=True):
    """One log entry. Calls are encoded one by one, as they arrive."""

    format: int
    """The level that it is written at. The first entry of a higher level raises the cluster to it."""
    time: float
    """The leader's wall clock."""
    elapsed: float
    """Monotonic seconds since the same leader's last entry. Their sum ages request keys."""
    calls: list[Raw]
    controllers: ControllerSet | None = None
    """The next set of controllers. It is no call, since raft acts on it before it is applied: nothing may refuse it."""


class _Result(Record, frozen=True, tag_field="type"):
    pass


class Done(_Result, frozen=True, tag="done"):
    ids: tuple[int, ...] = ()
    """The jobs submitted or acted on, up to a bound."""
    count: int = 0
    skipped: dict[int, str] = {}
    """Jobs named by id that the action did not apply to, and why."""
    version: int = 0
    """Of the config or the claim."""
    name: str = ""
    """Of the token or reservation that was made."""
    work: int = 0
    """Set where more jobs remain than one entry may touch. They are done once `State.work` no longer has this key."""


class Refusal(_Result, frozen=True, tag="refusal"):
    code: Literal["invalid", "forbidden", "not_found", "conflict", "too_many", "stale", "internal"]
    message: str


Result = Done | Refusal
