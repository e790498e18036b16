"""Levels: how a release adds to the log without splitting the replicas.

Everything replicated has a level: each command, field, enum value, bound and config key, and each rule or default that
`apply` uses. A release supports every level up to its `LEVEL`. The cluster works at one level, `State.level`, which the
leader raises once every controller supports a higher one, and which never falls. Each entry names the level that it was
written at, and is read and applied as that level would. So replicas of two releases agree, and so does an old log.

To add to a stored record, give the new field a default and run `python -m tests.state.schema`. It writes
`schema/LEVEL.jsonl`, and refuses to change a file that exists: raise `LEVEL`, or, if no release has that level yet,
delete its file first. Until the cluster is at that level, the leader refuses a call that uses the field.

To change what `apply` does, name the rule below, and keep the old behaviour where `state.level` is lower.
"""

from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec

from hasched.model import schema
from hasched.model.cluster import Facts
from hasched.model.commands import Adopt, Call, Register, Report, Update
from hasched.model.jobs import JobSpec, Record
from hasched.model.launch import SPEC_FIELDS
from hasched.model.schema import Reading

LEVEL = 3
"""The highest level that this release supports."""

GPU_WORDING = 2
"""Rule: the stored reason for refusing a dispatch says "GPUs"."""
WORKER_LEVELS = 2
"""Rule: a dispatch is refused where a host's level is below `worker_level` of the job."""

ASSURED_MEMORY = 2
"""Rule, by the host's level: a job that names no memory is charged its CPUs' part of the host's."""

CORES_FOR_ALL_CPUS = 2
"""Rule, by the host's level: a job that asks for affinity gets a core for each of its CPUs."""

WHOLE_WORD_MODELS = 2
"""Rule, by the host's level: a GPU model matches by whole words, and not as any part of the name."""

WHOLE_QUEUE = 2
"""Rule, by the highest of the hosts' levels: a round finds each job that can start, however many wait before it."""

HOLD_UNSTARTABLE = 2
"""Rule: a job that hosts keep failing to start is held, and does not fail or go round every host."""

ADMINS_ORDERS = 2
"""Rule: a job records what an admin has ordered for it, and its owner cannot undo that."""

GRANTED_PRIORITY = 2
"""Rule: a job records how much of its priority a QoS gave, and a QoS is only for those who may use its queue."""

NAMED_PROJECTS = 2
"""Rule: a project that the config does not name is refused, or its usage goes to the user's default project."""

QUEUE_DEFAULTS = 2
"""Rule: a job records what its queue filled in, and another queue fills that in afresh."""

TOKEN_PARENTS = 2
"""A token records the token or host that it was made with."""

COUNTED_IDS = 2
"""Rule: the header counts the job ids that each of the last days has issued."""

LIVE_MEMBERSHIP = 2
"""The set of controllers can be changed through the log."""

RUN_TIMES = 2
"""Rule: each user's last runs are kept, and a new job records the guess that they give."""

NEW_DEFAULTS = 2
"""Rule: a config gets the defaults of `hasched.model.defaults` for the keys that its text does not name."""

WATERMARKS = 2
"""A leader opens its term with `BeginTerm`, and a worker of this level shows its watermark when it connects."""

UNRUN_JOBS = 3
"""Rule: a job that never ran meets fewer conditions than one that failed. See `hasched.state.endings`."""

NO_REQUEUE = 3
"""Rule: a preemption ends a Slurm job that has `--no-requeue`, and does not put it back in the queue."""

OPTIONS_AS_GIVEN = 3
"""A job has `all_gpus` and the `SOFT_FIELDS` of `hasched.model.given`. Below this level the leader leaves them out."""

HOSTS_TROUBLE = 3
"""Rule: a job that loses a host is requeued if its command had not started, and is lost, never failed, if it had."""

MEMORY_LIMITS = 3
"""A job may have `mem_limit`. By the host's level: what a job uses beyond the memory that it reserved is borrowed."""

BOUNDED_IDS = 3
"""Rule: job ids are issued so slowly that a restore can skip all that it does not know of."""

KEPT_REVOCATIONS = 3
"""Rule: tokens and revocations have stamps, by which a cluster that has lost entries repeats the revocations."""

KEPT_HOLDS = 3
"""Rule: a hold that a person gave after a recovery outlasts an attempt that a worker tells of later."""

SHARED_ROOM = 3
"""Rule: users share the waiting jobs, the room for specs and scripts, and the request keys. See `state.holdings`."""

SHARED_ENDINGS = 3
"""Rule: users share the memory for ended jobs. See `hasched.state.leaving`."""

SHARED_WORK = 3
"""Rule: users take turns at queued work, and a call is charged for the size of the jobs that it changes."""

LONG_WAITS = 3
"""Rule: a long list of dependencies is not written again for each one that is met. See `hasched.state.waits`."""

BITMAPS = 3
"""Rule: an array's scattered ids become a bitmap, and many of its elements are cancelled without records."""

DECLINED_DECISIONS = 3
"""Rule: a decision whose own job has changed is declined alone, and an update voids no decision about another job."""

PINNED_NEEDS = 3
"""Rule: what an admin has set of a job's resources and hosts, its owner cannot change."""

LOCKED_CALLS = 3
"""Rule: a call of a user who was locked out while it waited for the log is refused."""

NUMBERED_STEPS = 3
"""Rule, also by the hosts' levels: workers share out a job among its steps, and its first host reports them."""

USE_SAMPLES = 3
"""By the host's level: its keeper answers `ReadSamples`."""

ATTACHED_JOBS = 3
"""A job that a client shows is marked so, and is cancelled when the client is gone."""

SITE_RULES = 3
"""Rule: a user's requeue is held to the config as it is then. The leader records who is in which Unix group."""

SHARED_NOTICES = 3
"""Rule: a full outbox drops the oldest notice of the user who has the most, and not the oldest of all."""

TALLIES = 3
"""Rule: a new array keeps a tally of how its elements end."""

RECALLS = 3
"""Rule: the history keeps scripts and environments, so that a job there can be requeued, also with changes."""

LINES = 3
"""An array may have a line for each element. By the host's level: the element gets it as a variable."""

R = TypeVar("R", bound=Record)

_encode = msgspec.json.Encoder().encode


class Excess(NamedTuple):
    """What a call holds beyond some level."""

    level: int
    """The lowest that has all of it. Above `LEVEL` where the classes have something that the schema lacks."""
    what: str


@cache
def _reader(record: str, level: int, reading: Reading) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(schema.types_at(level, reading).record(record))


def objection(data: bytes | msgspec.Raw, record: str, level: int, reading: Reading = "exact") -> str | None:
    """Why a release of that level could not read all of this JSON as that record."""
    try:
        _reader(record, level, reading).decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return str(error)
    return None


def _excess(data: bytes, record: type[Record], level: int) -> Excess | None:
    """Raises `msgspec.ValidationError` where not even today's classes can read the data."""
    name = record.__name__
    if (what := objection(data, name, level)) is None:
        return None
    msgspec.json.decode(data, type=record)
    later = (each for each in range(level + 1, LEVEL + 1) if objection(data, name, each) is None)
    return Excess(next(later, LEVEL + 1), what)


def excess_of_update(update: Update, level: int) -> Excess | None:
    """An update's changes are free-form in the log, so they are judged as the fields of a spec that they are."""
    fields = {name: value for name, value in update.changes.items() if name in JobSpec.__struct_fields__}
    try:
        return _excess(_encode({"command": ["-"]} | fields), JobSpec, level)
    except msgspec.ValidationError:
        return None  # Every level refuses it when it is applied.


def excess_of(call: Call, data: bytes, level: int) -> Excess | None:
    """`data` is the call as JSON. Raises `msgspec.ValidationError` for one that no replica could read."""
    found = _excess(data, Call, level)
    return found or (excess_of_update(call.command, level) if isinstance(call.command, Update) else None)


def lowered(record: R, level: int) -> R:
    """Without the fields that are above the level. For what nodes say of themselves, never for what a user asks."""
    if level >= LEVEL:
        return record
    kept = _reader(type(record).__name__, level, "lenient").decode(_encode(record))
    return msgspec.json.decode(_encode(kept), type=type(record))


def held_back(call: Call, level: int) -> Call:
    """A newer worker says more of its host and its exits than the cluster may record yet. The rest still counts."""
    return lowered(call, level) if isinstance(call.command, Register | Report | Adopt) else call


def worker_level(spec: JobSpec) -> int:
    """The lowest level at which an agent and a keeper obey all that the job asks of them."""
    asked = {name: value for name, default in _newer_for_workers().items() if (value := getattr(spec, name)) != default}
    excess = _excess(_encode({"command": ["-"]} | asked), JobSpec, 1) if asked else None
    return max(excess.level if excess else 1, LINES if spec.lines else 1)


def assured_per_cpu(host: Facts) -> int:
    """The MiB that go with each CPU of a job that names no memory. Rounded down, so that such jobs can fill a host."""
    return host.mem_mb // max(host.cpus, 1) if host.level >= ASSURED_MEMORY else 0


@cache
def _newer_for_workers() -> dict[str, object]:
    """The options that reach a worker and are not as they were at level 1, with their defaults."""
    first, last = schema.lines_at(1), schema.lines_at(LEVEL)
    changed = {at for at, line in last.items() if first.get(at) != line}
    words = {at: set(_encode(line.get("type")).decode().split('"')) for at, line in last.items()}
    # A record that holds a changed record has changed too.
    holders = changed
    while records := {at.partition(".")[0] for at in holders}:
        holders = {at for at in last.keys() - changed if words[at] & records}
        changed = changed | holders
    plain = JobSpec(command=("-",))
    return {name: getattr(plain, name) for name in SPEC_FIELDS if f"JobSpec.{name}" in changed}
