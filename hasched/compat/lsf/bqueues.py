"""`bqueues` and `bhosts`. What they count is slots, and a slot is a CPU."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from hasched.client import routes
from hasched.client.answers import QueueView, WorkerView
from hasched.client.jobs import LIVE, matching
from hasched.compat.columns import print_lines
from hasched.compat.line import CommandLine, connect, listed
from hasched.compat.lsf.selecting import report
from hasched.compat.lsf.tables import LAYOUT, Table
from hasched.model.hostnames import host_list, shortened
from hasched.model.text import printable
from hasched.options.table import Option, fixed, refused

View = TypeVar("View", QueueView, WorkerView)


class _Row(NamedTuple, Generic[View]):
    view: View
    slots: Counter[str]
    """By the state of their jobs."""


def _slots(*states: str) -> Callable[["_Row[QueueView] | _Row[WorkerView]"], int]:
    return lambda row: sum(row.slots[state] for state in states)


def _host_status(host: WorkerView) -> str:
    if host["state"] != "up":
        return {"lost": "unavail", "silent": "unreach"}.get(host["state"], "closed_Adm")
    return "closed_Full" if host["used_cpus"] >= host["cpus"] else "ok"


_QUEUES: Table[_Row[QueueView]] = Table(
    "bqueues",
    {
        "queue_name": lambda row: row.view["name"],
        "description": lambda row: row.view["description"],
        "prio": lambda row: row.view["priority"],
        "status": lambda row: "Open:Active" if row.view["open"] else "Open:Inact",
        **dict.fromkeys(("max", "jl/u", "jl/p", "jl/h"), lambda _: ""),
        "njobs": _slots("pending", "held", *LIVE),
        "pend": _slots("pending", "held"),
        "run": _slots("running"),
        "susp": _slots("suspended"),
        "max_runlimit": lambda row: f"{limit / 60:.1f}" if (limit := row.view["max_time"]) else "",
        "default_runlimit": lambda row: f"{limit / 60:.1f}" if (limit := row.view["default_time"]) else "",
        "hosts": lambda row: " ".join(row.view["hosts"]) or "all",
    },
    {"queue_name": 15, "prio": -4, "status": 14}
    | dict.fromkeys(("max", "jl/u", "jl/p", "jl/h"), -4)
    | dict.fromkeys(("njobs", "pend", "run", "susp"), -5),
    {"qname": "queue_name", "priority": "prio", "stat": "status"},
    ("description",),
)
_HOSTS: Table[_Row[WorkerView]] = Table(
    "bhosts",
    {
        "host_name": lambda row: row.view["name"],
        "status": lambda row: row.view["state"],
        "jl/u": lambda _: "",
        "max": lambda row: row.view["cpus"],
        "njobs": _slots(*LIVE),
        "run": _slots("running"),
        "ssusp": _slots(),
        "ususp": _slots("suspended"),
        "rsv": _slots(),
        "ngpus": lambda row: len(row.view["gpus"]),
        "ngpus_alloc": lambda row: row.view["used_gpus"],
        "comments": lambda row: row.view["drain"],
    },
    {"host_name": 18, "status": 12, "jl/u": -4} | dict.fromkeys(("max", "njobs", "run", "ssusp", "ususp", "rsv"), -6),
    {"hname": "host_name", "stat": "status"},
    ("comments",),
)
_LONG = Option("-l", "more about each", fixed(long=True))
BQUEUES_OPTIONS = [
    listed("-m HOST", "the queues that use this host, or `all`", "hosts", host_list),
    _LONG,
    *LAYOUT,
    *refused("-l lists who may use a queue", "-u USER", "-r"),
]
BHOSTS_OPTIONS = [
    _LONG,
    *LAYOUT,
    *refused("use 'hasched workers'", "-R REQUEST", "-gpu", "-x", "-X", "-e"),
    *refused("use 'hasched resources'", "-s"),
]
_BQUEUES = CommandLine("bqueues [OPTIONS] [QUEUE...]", "bqueues -l normal", BQUEUES_OPTIONS, flavor="lsf", mixed=True)
_BHOSTS = CommandLine("bhosts [OPTIONS] [HOST...]", "bhosts -w", BHOSTS_OPTIONS, flavor="lsf", mixed=True)


def _named(views: list[View], names: Sequence[str]) -> tuple[list[View], list[str]]:
    """Those of these names, or all; and the names that none has."""
    known = {view["name"] for view in views}
    return [view for view in views if not names or view["name"] in names], [name for name in names if name not in known]


def bqueues(argv: list[str]) -> int:
    layer, names = _BQUEUES.read(argv)
    settings, slots = layer.settings, defaultdict[str, Counter[str]](Counter)
    with connect() as transport:
        queues, unknown = _named(routes.QUEUES.call(transport)["queues"], names)
        failures = [f"{name}: No such queue" for name in unknown]
        if {"all", "ALL"}.isdisjoint(wanted := settings.get("hosts", ["all"])):
            hosts, unknown = _named(routes.WORKERS.call(transport)["workers"], wanted or [""])
            queues = [queue for queue in queues if any(queue["name"] in host["queues"] for host in hosts)]
            failures += (f"{name}: Bad host name" for name in unknown)
        for job in matching(transport, {"state": ["active"], "queue": names}):
            for state, number in (job["array"]["counts"] if job["array"] else {job["state"]: 1}).items():
                slots[job["queue"]][state] += number * job["cpus"]
    rows = [_Row(queue, slots[queue["name"]]) for queue in sorted(queues, key=lambda queue: -queue["priority"])]
    if rows:
        long = (line for row in rows for line in _about_queue(row))
        print_lines(map(printable, long) if "long" in settings else _QUEUES.lines(rows, settings))
    return report(failures)


def _about_queue(row: _Row[QueueView]) -> Iterator[str]:
    queue = row.view
    default = "  This is the default queue." * queue["default"]
    yield from ("", f"QUEUE: {queue['name']}", f"  -- {queue['description'] or 'No description provided.'}{default}")
    yield from ("", "PARAMETERS/STATISTICS", *_QUEUES.lines([row], {"wide": True}))
    for title, seconds in (("DEFAULT", queue["default_time"]), ("MAXIMUM", queue["max_time"])):
        yield from ("", f"{title} LIMITS:", " RUNLIMIT", f" {seconds / 60:.1f} min") if seconds else ()
    yield from (
        "",
        f"USERS: {' '.join(queue['users']) or 'all'}",
        f"HOSTS:  {' '.join(shortened(queue['hosts'])) or 'all'}",
    )


def bhosts(argv: list[str]) -> int:
    layer, names = _BHOSTS.read(argv)
    settings, suspended = layer.settings, Counter[str]()
    with connect() as transport:
        hosts, unknown = _named(
            routes.WORKERS.call(transport)["workers"], [] if "ALL" in names else host_list(" ".join(names))
        )
        for job in matching(transport, {"state": ["suspended"], "expand": True}):
            suspended.update({share["host"]: share["cpus"] for share in job["allocation"]})
    rows = []
    for host in hosts:
        # Only the wider forms say why a host is closed.
        status = _host_status(host)
        host["state"] = status if settings.keys() & {"wide", "long", "format"} else status.partition("_")[0]
        rows.append(_Row(host, Counter(running=host["used_cpus"], suspended=suspended[host["name"]])))
    if rows:
        long = (line for row in rows for line in _about_host(row))
        print_lines(map(printable, long) if "long" in settings else _HOSTS.lines(rows, settings))
    return report([f"{name}: Bad host name, host group name or cluster name" for name in unknown])


def _about_host(row: _Row[WorkerView]) -> Iterator[str]:
    host = row.view
    yield from (f"HOST  {host['name']}", *_HOSTS.lines([row], {"wide": True}), "")
    yield from (" CURRENT LOAD USED FOR SCHEDULING:", f"{'':10} {'mem':>10} {'slots':>6} {'ngpus':>6}")
    used = host["used_mem_mb"], host["used_cpus"], host["used_gpus"]
    free = host["mem_mb"] - used[0], host["cpus"] - used[1], len(host["gpus"]) - used[2]
    for title, (mem_mb, cpus, gpus) in (("Total", free), ("Reserved", used)):
        yield f" {title:9} {mem_mb:9}M {cpus:6} {gpus:6}"
    yield from ("", f' ADMIN ACTION COMMENT: "{host["drain"]}"', "") if host["drain"] else ("",)
