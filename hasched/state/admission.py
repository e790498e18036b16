"""Admission: from the spec that a user sent to the spec that is stored.

It picks the queue, fills in the defaults of the config and checks the bounds. It needs only the config, so the API
calls it too, to judge a job before committing it. The `-R` language is left to the scheduler.
"""

from contextlib import suppress
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.structs import replace

from hasched.model import levels, lines
from hasched.model.arrays import parse_array
from hasched.model.config import Config, Queue
from hasched.model.errors import Invalid, nearest
from hasched.model.jobs import Job, JobSpec, Needs
from hasched.model.lists import UnixGroups, takes_in
from hasched.model.memlimits import reserves_memory
from hasched.model.projects import NamedProjects, default_project, takes_in_project, users_of
from hasched.model.queuebounds import allowed_spread, caps_memory, most_per_host, most_per_task, size_by_options
from hasched.model.units import format_duration
from hasched.state.txn import Refused, clip

RUNNING_FIELDS = frozenset(
    {"name", "comment", "priority", "time_limit", "retries", "mail_user", "mail_type", "no_time_limit", "as_given"}
    | {"grow"}
)
"""What an update may change once a job has started."""
PLACEMENT_FIELDS = frozenset({*Needs.__struct_fields__, "queue", "project", "time_limit", "begin"})
WAITING_FIELDS = (
    RUNNING_FIELDS
    | PLACEMENT_FIELDS
    | {"after", "on_lost", "launch", "warning", "chdir", "stdin", "stdout", "stderr", "append", "throttle"}
    | {"estimate", "mem_limit"}
)
QUEUE_FIELDS = ("cpus", "mem_mb", "time_limit", "mem_per_host_mb")
"""What a queue may fill in."""
_REVIEWED = sorted(WAITING_FIELDS - {"after", "throttle"})

_ENCODE = msgspec.json.Encoder().encode
_DECODE = msgspec.json.Decoder(JobSpec).decode


def admit(spec: JobSpec, user: str, config: Config, level: int, unix: UnixGroups = None) -> JobSpec:
    """The spec as it is stored, without environment and script. Raises `Refused`."""
    if "\0" in "".join(spec.command):
        raise Refused("invalid", "the command holds a NUL character, which no program can be given; remove it")
    if spec.array:
        try:
            parse_array(spec.array)
        except Invalid as error:
            raise Refused("invalid", str(error)) from None
    if spec.lines:
        _check_lines(spec)
    if spec.grow and not spec.retries:
        raise Refused("invalid", "grow applies to retries, and the job has none; give retries too")
    fields: dict[str, Any] = {"env": None, "script": None}
    if not spec.name:
        fields["name"] = spec.command[0].rpartition("/")[2][:256] or "job"
    if not spec.project:
        fields["project"] = default_project(user, config)
    elif level >= levels.NAMED_PROJECTS:
        _check_named(spec.project, config)
    if spec.qos:
        if (qos := config.qos.get(spec.qos)) is None:
            raise Refused("invalid", f"there is no qos {spec.qos!r}; {nearest(spec.qos, config.qos)}")
        if level >= levels.GRANTED_PRIORITY:
            _check_qos(spec.qos, user, config, unix)
        fields["queue"] = spec.queue or qos.queue
        fields["priority"] = max(-(2**31), min(spec.priority + qos.priority, 2**31))
    return _place(replace(spec, **fields), user, config, unix)


def _check_lines(spec: JobSpec) -> None:
    if not spec.array:
        raise Refused("invalid", "only an array has lines; give it the indexes of those to run, from 1")
    indexes, count = parse_array(spec.array), lines.count(spec.lines)
    for index in (indexes.index_at(0), indexes.index_at(indexes.size - 1)):
        if not 1 <= index <= count:
            raise Refused("invalid", f"there is no line for the index {index}; the lines are 1 to {count}")


def for_review(spec: JobSpec, user: str, config: Config, level: int, unix: UnixGroups) -> JobSpec:
    """As a submit rule sees it: with its queue and its project settled, and nothing else filled in."""
    queue = spec.queue or (config.qos[spec.qos].queue if spec.qos in config.qos else "")
    if "," in queue:
        with suppress(Refused):
            queue = admit(spec, user, config, level, unix).queue
    queue = queue.partition(",")[0].strip() or _candidates(replace(spec, queue=""), config)[0]
    return replace(spec, queue=queue, project=spec.project or default_project(user, config))


def check_again(job: Job, config: Config, unix: UnixGroups) -> None:
    """Whether its user could still have it where it is. A job whose queue is gone waits until it is moved."""
    spec = job.spec
    _check_project(spec.project, job.user, config, unix)
    if spec.qos in config.qos:
        _check_qos(spec.qos, job.user, config, unix)
    if spec.queue in config.queues:
        _check_bounds(spec, job.user, spec.queue, config, unix)
        _check_size(spec, spec.queue, config.queues[spec.queue])
        if spec.time_limit is None and (most := config.queues[spec.queue].max_time):
            raise Refused("invalid", f"it has no time limit, and queue {spec.queue!r} allows {format_duration(most)}")


def is_listed(names: tuple[str, ...], user: str, what: str, config: Config, unix: UnixGroups) -> bool:
    """Raises `Refused` where that depends on a Unix group of which nothing is known."""
    if (listed := takes_in(names, config.groups.users, (user,), unix)) is None:
        cause = f"the leader could not look up the Unix groups of {user}"
        raise Refused("forbidden", f"{cause}, which {what} depends on; try again, and see `hasched status`")
    return listed


def fingerprint(spec: JobSpec) -> str:
    """Of what an update can change. An array's elements have their array's until they are changed alone."""
    return blake2b(_ENCODE([getattr(spec, name) for name in _REVIEWED]), digest_size=16).hexdigest()


def _check_named(project: str, config: Config) -> None:
    if config.projects and project not in config.projects and project not in (names := NamedProjects(config).names):
        raise Refused("invalid", f"there is no project {project!r}; {nearest(project, names)}")


def _check_qos(name: str, user: str, config: Config, unix: UnixGroups) -> None:
    """Its queue's users count even for a job in another queue, which would otherwise get the priority for nothing."""
    qos = config.qos[name]
    lists = qos.users, config.queues[qos.queue].users if qos.queue in config.queues else ()
    if not all(is_listed(names, user, f"qos {name!r}", config, unix) for names in lists):
        raise Refused("forbidden", f"{user} may not use qos {name!r}; ask an admin to add you to it")


def defaults_in(stored: JobSpec, asked: JobSpec) -> tuple[str, ...]:
    """The fields that the queue filled in."""
    return tuple(name for name in QUEUE_FIELDS if getattr(asked, name) is None and getattr(stored, name) is not None)


def defaults_after(job: Job, changes: dict[str, object], spec: JobSpec) -> tuple[str, ...]:
    """The same for an update that made `spec`. A value that changes without being given has come from the queue."""
    return tuple(
        name
        for name in QUEUE_FIELDS
        if getattr(spec, name) is not None
        and changes.get(name) is None
        and (name in job.defaults or name in changes or getattr(spec, name) != getattr(job.spec, name))
    )


def admitted_alike(spec: JobSpec, other: JobSpec) -> bool:
    """Whether `admit` would make the same of both, but for their arguments. Most jobs of a batch are so."""
    return (
        spec.command[0] == other.command[0]
        and replace(spec, command=other.command) == other
        and "\0" not in "".join(spec.command)
    )


def updated_spec(
    job: Job, changes: dict[str, object], config: Config, level: int, *, admin: bool = False, unix: UnixGroups = None
) -> JobSpec:
    """The job's spec with `changes`, admitted again where they bear on that. Raises `Refused`."""
    for name in changes:
        if name not in WAITING_FIELDS:
            raise Refused("invalid", f"{clip(name, 80)!r} cannot be updated; {nearest(name, WAITING_FIELDS)}")
    if changes.get("after"):
        raise Refused("invalid", "dependencies can only be cleared, with an empty list; submit a new job to add some")
    fields = msgspec.to_builtins(job.spec) | {name: value for name, value in changes.items() if name != "throttle"}
    if "queue" in changes:
        fields |= {name: None for name in job.defaults if name not in changes}
    if "on_lost" in changes:
        fields["on_lost_fallback"] = ""
    spec = _checked(fields | _outdated_defaults(job.spec, changes, config) | _outdated_memory(job, changes, config))
    if "project" in changes and level >= levels.NAMED_PROJECTS:
        if spec.project:
            _check_named(spec.project, config)
        else:
            spec = replace(spec, project=default_project(job.user, config))
    if job.live_attempt is None:
        return _place(spec, job.user, config, unix) if changes.keys() & PLACEMENT_FIELDS else spec
    if spec.time_limit != job.spec.time_limit and not admin:
        # Backfill started other jobs, and perhaps this one, on the promise of its limit.
        limit = job.spec.time_limit
        if limit is not None and (spec.time_limit is None or spec.time_limit > limit):
            raise Refused("forbidden", f"job {job.id} has started, so only an admin may lengthen its time limit")
    return spec


def _outdated_defaults(old: JobSpec, changes: dict[str, object], config: Config) -> dict[str, None]:
    """The fields to fill in afresh. One that has the value that its queue would give is taken to have come from it."""
    if (queue := config.queues.get(old.queue)) is None or "queue" in changes:
        return {}
    given = _with_defaults(replace(old, mem_mb=None, cpus=None), old.queue, queue)
    causes = {"mem_mb": {"requests"}, "cpus": {"gpus", "gpus_per_host"}}
    return {
        name: None
        for name, fields in causes.items()
        if name not in changes and fields & changes.keys() and getattr(old, name) == getattr(given, name)
    }


def _outdated_memory(job: Job, changes: dict[str, object], config: Config) -> dict[str, None]:
    """Memory that the queue worked out from the job's size is worked out again when that changes."""
    queue = config.queues.get(job.spec.queue)
    if queue is None or not _sizes_memory(queue) or changes.keys().isdisjoint(Needs.__struct_fields__):
        return {}
    return {name: None for name in ("mem_mb", "mem_per_host_mb") if name in job.defaults and name not in changes}


def _sizes_memory(queue: Queue) -> bool:
    defaults = queue.default_mem_per_cpu or queue.default_mem_per_gpu or queue.default_mem_per_host
    return bool(defaults) or caps_memory(queue)


def _checked(spec: object) -> JobSpec:
    """A fresh copy, by way of its stored form: what could not be loaded again must never enter the state."""
    try:
        return _DECODE(_ENCODE(spec))
    except msgspec.ValidationError as error:
        raise Refused("invalid", f"the job is not valid: {error}") from None


def _place(spec: JobSpec, user: str, config: Config, unix: UnixGroups) -> JobSpec:
    if spec.tasks and spec.max_tasks and spec.tasks > spec.max_tasks:
        raise Refused("invalid", f"the least task count, {spec.tasks}, is above the most, {spec.max_tasks}; swap them")
    _check_project(spec.project, user, config, unix)
    refusals = []
    for name in _candidates(spec, config):
        try:
            _check_bounds(spec, user, name, config, unix)
            _check_size(placed := _with_defaults(spec, name, config.queues[name]), name, config.queues[name])
        except Refused as refused:
            refusals.append(refused)
        else:
            return _checked(placed)
    raise Refused(refusals[0].code, "; ".join(each.message for each in refusals))


def _check_project(name: str, user: str, config: Config, unix: UnixGroups) -> None:
    if name in config.projects and not is_listed(users_of(name, config), user, f"project {name!r}", config, unix):
        raise Refused("forbidden", f"{user} may not use project {name!r}; ask an admin to add you to it")


def _candidates(spec: JobSpec, config: Config) -> list[str]:
    if not spec.queue:
        names = [name for name, queue in config.queues.items() if queue.default or len(config.queues) == 1]
    else:
        names = [name.strip() for name in spec.queue.split(",")]
    if not names:
        raise Refused("invalid", f"the cluster has no default queue; name one: {', '.join(config.queues)}")
    for name in names:
        if name not in config.queues:
            raise Refused("invalid", f"there is no queue {name!r}; {nearest(name, config.queues)}")
    return names


def _check_bounds(spec: JobSpec, user: str, name: str, config: Config, unix: UnixGroups) -> None:
    queue = config.queues[name]
    if queue.users and not is_listed(queue.users, user, f"queue {name!r}", config, unix):
        raise Refused("forbidden", f"{user} may not use queue {name!r}; choose another queue")
    if queue.projects and not takes_in_project(queue.projects, config, spec.project):
        whose = f"of project {spec.project!r}" if spec.project else "without a project"
        takes = clip(", ".join(queue.projects), 200)
        raise Refused("forbidden", f"queue {name!r} takes no jobs {whose}; its projects are {takes}")
    for largest, whose in ((config.cluster.max_array, "the cluster"), (queue.max_array, f"queue {name!r}")):
        if largest and spec.array and (size := parse_array(spec.array).size) > largest:
            problem = f"{whose} allows arrays of at most {largest:,} elements (max_array), not {size:,}"
            raise Refused("invalid", f"{problem}; split it")
    if queue.max_time and spec.time_limit and spec.time_limit > queue.max_time:
        asked, most = format_duration(spec.time_limit), format_duration(queue.max_time)
        raise Refused("invalid", f"the time limit {asked} is above the {most} that queue {name!r} allows; ask for less")
    if queue.min_tasks == 1 and queue.max_tasks is None:
        return
    # The task count of a compound request is known only to the scheduler's own admission check.
    if any("{" in request for request in spec.requests) and spec.tasks is None:
        return
    least = spec.tasks or (spec.hosts or 1) * (spec.tasks_per_host or 1)
    if least < queue.min_tasks:
        raise Refused("invalid", f"queue {name!r} needs at least {queue.min_tasks} tasks, not {least}; ask for more")
    if queue.max_tasks and (tasks := spec.max_tasks or least) > queue.max_tasks:
        raise Refused("invalid", f"queue {name!r} allows at most {queue.max_tasks} tasks, not {tasks}; ask for fewer")


def _check_size(spec: JobSpec, name: str, queue: Queue) -> None:
    """By its options alone. A request may give it more CPUs or GPUs, and then the core judges its memory."""
    if queue.max_hosts or caps_memory(queue):
        plain = all(request.startswith("select[") and request.count("[") == 1 for request in spec.requests)
        memory = (spec.mem_mb or 0, spec.mem_per_host_mb or 0) if plain and not queue.request else (0, 0)
        try:
            allowed_spread(size_by_options(spec), name, queue, *memory)
        except Invalid as error:
            raise Refused("invalid", str(error)) from None


def _default_memory(spec: JobSpec, queue: Queue) -> dict[str, int]:
    """Never more than the queue's caps allow."""
    per_task, per_host = queue.default_mem, queue.default_mem_per_host
    if not _sizes_memory(queue):
        return {"mem_mb": per_task} if per_task else {}
    if queue.default_mem_per_gpu and (spec.gpus or spec.gpus_per_host) and not spec.exclusive:
        per_task, per_host = spec.gpus * queue.default_mem_per_gpu, spec.gpus_per_host * queue.default_mem_per_gpu
    elif queue.default_mem_per_cpu and not spec.exclusive:
        per_task = (spec.cpus or 1) * queue.default_mem_per_cpu
    if per_task:
        return {"mem_mb": int(min(per_task, most_per_task(size_by_options(spec), queue)))}
    return {"mem_per_host_mb": int(min(per_host, most_per_host(size_by_options(spec), queue)))} if per_host else {}


def _with_defaults(spec: JobSpec, name: str, queue: Queue) -> JobSpec:
    # `or None` also keeps out -0.0, which the pool would take for 0.0.
    fields: dict[str, Any] = {"queue": name, "begin": spec.begin or None}
    if spec.time_limit is None:
        fields["time_limit"] = (not spec.no_time_limit and queue.default_time) or queue.max_time or None
    if spec.on_lost_fallback:
        fields["on_lost"] = (not spec.interactive and queue.default_on_lost) or spec.on_lost_fallback
    if queue.cpus_per_gpu and spec.cpus is None and (spec.gpus or spec.gpus_per_host):
        tasks_here = spec.tasks_per_host or -(-(spec.tasks or 1) // (spec.hosts or 1))
        fields["cpus"] = spec.gpus * queue.cpus_per_gpu or -(-spec.gpus_per_host * queue.cpus_per_gpu // tasks_here)
    spec = replace(spec, **fields)
    if spec.mem_mb is not None or spec.mem_per_host_mb is not None or not (memory := _default_memory(spec, queue)):
        return spec
    return spec if any(map(reserves_memory, spec.requests)) else replace(spec, **memory)
