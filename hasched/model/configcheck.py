"""The checks of a config that span several keys: names, references, groups, preemption and timeouts.

Plugins, policy chains and queue requests are checked by the scheduler core, which knows them.
"""

import re
from collections.abc import Collection, Iterator
from urllib.parse import urlsplit

import msgspec

from hasched.model.config import Config, Queue, Receiver, UsageBudget
from hasched.model.errors import Invalid, nearest
from hasched.model.hostpools import check_pools
from hasched.model.jobs import JobSpec
from hasched.model.lists import covers, is_pattern
from hasched.model.mailcheck import check_mail
from hasched.model.periods import fixed_length, read_start
from hasched.model.tomlfile import Key, refuse
from hasched.model.tomlrecords import write_duration, write_size

BUILT_IN_CAPS = ("jobs", "tasks", "cpus", "mem", "gpus")
LIMIT_KEYS = ("per", "users", "queues", "projects", "hosts")
MAX_GROUP_DEPTH = 16
MAX_PROJECT_DEPTH = 16
MAX_RULE_SECONDS = 10.0
MAX_GROUP_MEMBERS = 100_000
"""After expanding inner groups, which is what one look-up may have to walk."""

_NAME = re.compile(r"[^\s,~*?\[\]]{1,256}")
_RESOURCE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_RESERVED = frozenset({*BUILT_IN_CAPS, *LIMIT_KEYS, "caps", "hname", "ut"})
_MOST = {
    "time_limit": "3650d",
    "mem_mb": "2^40 MiB",
    "cpus": "1,000,000",
    "tasks": "1,000,000",
    "project": "256 characters",
}
_GROUP_KINDS = ("users", "projects", "queues", "hosts")


def cappable(config: Config) -> list[str]:
    declared = (name for name, resource in config.resources.items() if resource.kind != "static")
    offered = (name for traits in config.hosts.values() for name in traits.resources)
    return list(dict.fromkeys((*BUILT_IN_CAPS, *declared, *offered)))


def check_references(config: Config) -> None:
    _check_names(config)
    for kind in _GROUP_KINDS:
        _check_groups(getattr(config.groups, kind), ("groups", kind))
    _check_queue_references(config)
    _check_default_queue(config)
    for name, queue in config.queues.items():
        _check_queue(name, queue, config)
    for name, user in config.users.items():
        _check_default(("users", name, "project"), "project", user.project)
    _check_projects(config)
    _check_resources(config)
    _check_hosts(config)
    check_pools(config)
    for name, budget in config.budgets.items():
        _check_budget(budget, ("budgets", name))
    for name, rule in config.submit_rules.items():
        if not 0 < rule.timeout <= MAX_RULE_SECONDS:
            raise refuse(("submit_rules", name, "timeout"), f"must be above 0, and at most {MAX_RULE_SECONDS:g}s")
    _check_timeouts(config)
    for name, receiver in config.notify.items():
        _check_receiver(receiver, ("notify", name))
    check_mail(config.mail)


def _check_names(config: Config) -> None:
    tables: list[tuple[Key, Collection[str]]] = [
        *(((kind,), getattr(config, kind)) for kind in ("queues", "users", "projects", "limits", "qos", "notify")),
        *((("groups", kind), getattr(config.groups, kind)) for kind in _GROUP_KINDS),
        (("budgets",), config.budgets),
    ]
    for key, names in tables:
        for name in names:
            if not (_NAME.fullmatch(name) and name.isprintable()):
                raise refuse((*key, name), "a name has 1 to 256 characters, and no blank or any of , ~ * ? [ ]")
    for name in config.users:
        if name.startswith("@"):
            raise refuse(("users", name), "this table is for one user; give a Unix group a project, with its users")
    for name in config.groups.queues:
        if name in config.queues:
            raise refuse(("groups", "queues", name), "a queue has the same name; rename one of them")


def _check_groups(groups: dict[str, tuple[str, ...]], key: Key) -> None:
    measured: dict[str, tuple[int, int]] = {}

    def measure(name: str, trail: tuple[str, ...]) -> tuple[int, int]:
        """A group's depth and number of members."""
        if name in trail:
            cycle = " -> ".join((*trail[trail.index(name) :], name))
            raise refuse((*key, name), f"the group contains itself: {cycle}")
        if name not in measured and len(trail) < MAX_GROUP_DEPTH:
            words = [word.removeprefix("~") for word in groups[name]]
            inner = [measure(word, (*trail, name)) if word in groups else (0, 1) for word in words]
            measured[name] = (1 + max((depth for depth, _ in inner), default=0), 1 + sum(size for _, size in inner))
        return measured.get(name, (MAX_GROUP_DEPTH, 0))

    for name in groups:
        depth, size = measure(name, ())
        if depth > MAX_GROUP_DEPTH:
            raise refuse((*key, name), f"groups are nested more than {MAX_GROUP_DEPTH} deep")
        if size > MAX_GROUP_MEMBERS:
            raise refuse((*key, name), f"expands to more than {MAX_GROUP_MEMBERS:,} names; use patterns")


def _queue_lists(config: Config) -> Iterator[tuple[Key, tuple[str, ...]]]:
    for name, members in config.groups.queues.items():
        yield ("groups", "queues", name), members
    for name, limit in config.limits.items():
        yield ("limits", name, "queues"), limit.queues
    for name, budget in config.budgets.items():
        yield ("budgets", name, "queues"), budget.queues
    for name, queue in config.queues.items():
        yield ("queues", name, "preempts"), queue.preempts


def _check_queue_references(config: Config) -> None:
    """Queues are the one kind of name that the config lists in full, so the one kind where a typo can be told."""
    known = {*config.queues, *config.groups.queues}
    for key, words in _queue_lists(config):
        for word in (word.removeprefix("~") for word in words):
            if word not in known and not is_pattern(word):
                raise refuse(key, f"unknown queue or group of queues {word!r}; {nearest(word, known)}")
    for name, qos in config.qos.items():
        if qos.queue and qos.queue not in config.queues:
            raise refuse(("qos", name, "queue"), f"unknown queue {qos.queue!r}; {nearest(qos.queue, config.queues)}")


def _check_default_queue(config: Config) -> None:
    defaults = [name for name, queue in config.queues.items() if queue.default]
    if not defaults:
        raise refuse(("queues",), f"none is the default; add default = true to one of {', '.join(config.queues)}")
    if len(defaults) > 1:
        raise refuse(("queues", defaults[1], "default"), f"{defaults[0]!r} is the default already; only one can be")


def _check_queue(name: str, queue: Queue, config: Config) -> None:
    key = ("queues", name)
    for field in ("default_time", "max_time"):
        if getattr(queue, field) == 0:
            raise refuse((*key, field), "must be above 0; leave it out for no limit")
    if queue.default_time and queue.max_time and queue.default_time > queue.max_time:
        raise refuse((*key, "default_time"), f"is longer than max_time ({write_duration(queue.max_time)})")
    timed = "default_time" if queue.default_time else "max_time"
    filled = {timed: "time_limit", "default_mem": "mem_mb", "cpus_per_gpu": "cpus", "min_tasks": "tasks"}
    for field, option in filled.items():
        _check_default((*key, field), option, getattr(queue, field))
    if queue.max_tasks and queue.min_tasks > queue.max_tasks:
        raise refuse((*key, "min_tasks"), f"is above max_tasks ({queue.max_tasks})")
    _check_queue_memory(key, queue)
    for other, victim in config.queues.items() if queue.preempts else ():
        named = other != name or name in queue.preempts
        if named and victim.priority >= queue.priority and covers(queue.preempts, config.groups.queues, other):
            problem = f"{other!r} has priority {victim.priority}, which is not below this queue's {queue.priority}"
            raise refuse((*key, "preempts"), f"{problem}; a queue preempts only lower ones")


def _check_queue_memory(key: Key, queue: Queue) -> None:
    given = [name for name in ("default_mem", "default_mem_per_cpu", "default_mem_per_host") if getattr(queue, name)]
    if len(given) > 1:
        raise refuse((*key, given[1]), f"{given[0]} is given too, and a job can have only one of them; remove one")
    for unit in ("cpu", "gpu", "host"):
        default, most = getattr(queue, f"default_mem_per_{unit}"), getattr(queue, f"max_mem_per_{unit}")
        if default and most and default > most:
            raise refuse((*key, f"default_mem_per_{unit}"), f"is above max_mem_per_{unit} ({write_size(most)})")


def _check_projects(config: Config) -> None:
    projects = config.projects
    for name in projects:
        trail = [name]
        while parent := projects[trail[-1]].parent:
            key = ("projects", trail[-1], "parent")
            if parent not in projects:
                raise refuse(key, f"unknown project {parent!r}; {nearest(parent, projects)}")
            if parent in trail:
                raise refuse(key, f"it is below itself: {' -> '.join((*trail[trail.index(parent) :], parent))}")
            if len(trail) == MAX_PROJECT_DEPTH:
                raise refuse(key, f"projects are nested more than {MAX_PROJECT_DEPTH} deep")
            trail.append(parent)
    known = {*projects, *config.groups.projects, *(user.project for user in config.users.values())}
    for kind in ("queues", "budgets") if projects else ():
        for name, each in getattr(config, kind).items():
            for word in (word.removeprefix("~") for word in each.projects):
                if word not in known and not is_pattern(word):
                    raise refuse((kind, name, "projects"), f"unknown project {word!r}; {nearest(word, known)}")


def _check_budget(budget: UsageBudget, key: Key) -> None:
    if budget.cpu_hours is None and budget.gpu_hours is None:
        raise refuse(key, "caps nothing; add cpu_hours or gpu_hours")
    field = "period"
    try:
        fixed_length(budget.period)
        field = "start"
        read_start(budget.start, budget.period)
    except Invalid as error:
        raise refuse((*key, field), str(error)) from None


def _check_hosts(config: Config) -> None:
    for heading, traits in config.hosts.items():
        for name in traits.resources:
            key, declared = ("hosts", heading, "resources", name), config.resources.get(name)
            _check_resource_name(name, key)
            if declared and (declared.kind, declared.scope) != ("counted", "host"):
                raise refuse(key, f"[resources.{name}] is no counted resource of hosts; change one of them")


def _check_resource_name(name: str, key: Key) -> None:
    if not _RESOURCE_NAME.fullmatch(name):
        raise refuse(key, "a resource's name has up to 64 letters, digits and _, and starts with no digit")
    if name in _RESERVED:
        raise refuse(key, "that name is built in; choose another")


def _check_default(key: Key, option: str, value: object) -> None:
    """A value that goes into jobs and is beyond what a job may hold would have every submit refused."""
    try:
        msgspec.convert({"command": ["-"], option: value}, JobSpec)
    except msgspec.ValidationError:
        raise refuse(key, f"is more than a job can have, which is {_MOST[option]}; lower it or leave it out") from None


def _check_resources(config: Config) -> None:
    for name, resource in config.resources.items():
        key = ("resources", name)
        _check_resource_name(name, key)
        if resource.scope == "shared" and resource.kind == "counted" and resource.total is None:
            raise refuse(key, "a shared resource needs a total, as in total = 10")
        if resource.scope == "shared" and resource.hosts:
            raise refuse((*key, "hosts"), 'a shared resource belongs to no host; remove this, or use scope = "host"')
    for name, weight in config.scheduler.weights.items():
        if name not in ("cpus", "gpus", "mem"):
            raise refuse(("scheduler", "weights", name), f"unknown key; {nearest(name, ('cpus', 'gpus', 'mem'))}")
        if weight < 0:
            raise refuse(("scheduler", "weights", name), "must be at least 0")


def _check_timeouts(config: Config) -> None:
    cluster = config.cluster
    for key, seconds in (
        (("scheduler", "half_life"), config.scheduler.half_life),
        (("cluster", "silent_after"), cluster.silent_after),
    ):
        if seconds <= 0:
            raise refuse(key, "must be above 0")
    for field in ("lost_after", "lease"):
        if getattr(cluster, field) < cluster.silent_after:
            problem = f"is shorter than silent_after ({write_duration(cluster.silent_after)})"
            raise refuse(("cluster", field), f"{problem}, so it could pass between two heartbeats; change one of them")


def _check_receiver(receiver: Receiver, key: Key) -> None:
    if bool(receiver.command) == bool(receiver.url):
        raise refuse(key, "needs either command or url")
    if receiver.timeout <= 0:
        raise refuse((*key, "timeout"), "must be above 0")
    if receiver.url and not _is_web_address(receiver.url):
        raise refuse((*key, "url"), "expected an address that starts with http:// or https://")


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
