"""What the raft log holds: entries of calls, each with one command, and the results that applying them gives.

Whatever is added here or to a record that a command holds has a level: see `levels.py`.
"""

from typing import Literal

from msgspec import Raw, Struct

from hasched.model.cluster import ControllerSet, Enrollment, Facts, Member, Reservation, Token
from hasched.model.config import Config
from hasched.model.decisions import Binding
from hasched.model.jobs import Exit, JobSpec, JobState, Ranges, Record, Share, Signal, Stop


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
    archived_done: dict[int, Ranges] = {}
    """For a dependency element by element: the ids of that array's elements that ended `done`."""
    archived_arrays: dict[int, str] = {}
    """For the same: the indexes of that array, where it has moved to the history."""


class Selector(Record, frozen=True, forbid_unknown_fields=True):
    """The jobs that meet every condition given. An array's id stands for all its elements."""

    ids: tuple[int, ...] = ()
    user: str = ""
    name: str = ""
    queue: str = ""
    states: tuple[JobState, ...] = ()


Action = Literal["cancel", "hold", "release", "requeue", "suspend", "resume", "signal"]


class Control(_Command, frozen=True, tag="control"):
    action: Action
    jobs: Selector
    signal: str = ""
    to: Literal["all", "main", "steps"] = "all"


class Update(_Command, frozen=True, tag="update"):
    job: int
    changes: dict[str, object]
    """Fields of the job's spec, with their new values. An array also has `throttle`."""


class ApplyConfig(_Command, frozen=True, tag="apply_config"):
    config: Config
    text: str = ""
    note: str = ""
    expected: int | None = None
    """The version that must still be current."""


class Claim(_Command, frozen=True, tag="claim"):
    owner: str


class Decide(_Command, frozen=True, tag="decide"):
    """Applied in order. The first refusal drops the rest and moves the owner to a new claim, voiding later batches."""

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


Command = (
    Submit
    | Control
    | Update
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
    | CreateToken
    | RevokeToken
    | LockUser
    | CreateReservation
    | DeleteReservation
    | SeeMember
    | Audit
    | Delivered
    | Purge
    | Continue
    | BeginTerm
    | NoteLoss
    | AcceptLoss
    | SkipIds
    | Adopt
    | Clear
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
