"""`sinfo`: queues as partitions. The hosts of a queue that are alike in every column asked for share a row."""

import math
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from hasched.client import routes
from hasched.client.answers import QueueView, ReservationView, WorkerView
from hasched.client.transport import Transport
from hasched.compat.columns import (
    ITERATE,
    Column,
    Field,
    by_letters,
    chosen,
    in_order,
    moment,
    print_columns,
    repeatedly,
    span,
    with_sort_attached,
)
from hasched.compat.line import ONE_CLUSTER, SLURM_VERSION, CommandLine, connect, listed, named_cluster, names
from hasched.compat.slurm import nodes
from hasched.compat.words import NULL, uid
from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import is_among, short_hosts
from hasched.options.table import Option, Settings, field, fixed, host_list, refused

_FORMATS = {
    (): "%#P %.5a %.10l %.6D %.6t %N",
    ("long",): "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    ("summary",): "%#P %.5a %.10l %.16F %N",
    ("reasons",): "%20E %9u %19H %N",
    ("reasons", "long"): "%20E %12U %19H %6t %N",
    ("nodes",): "%#N %.6D %.#P %6t",
    ("nodes", "long"): "%#N %.6D %.#P %.11T %.4c %.8z %.6m %.8d %.6w %.8f %20E",
}
"""By the options that choose each; the last that fits counts. `#` is the width of the longest name."""
_STATES = (
    *("allocated", "down", "idle", "mixed", "drain", "drained", "draining", "drng", "no_respond", "all"),
    # No host is ever in these, but scripts ask for them.
    *(
        "blocked",
        "cloud",
        "completing",
        "dynamic",
        "error",
        "fail",
        "failing",
        "future",
        "futr",
        "inval",
        "maint",
        "npc",
    ),
    *("perfctrs", "planned", "power_down", "power_up", "powered_down", "powering_down", "powering_up"),
    *("reboot", "reboot_issued", "reboot_requested", "reserved", "resv", "unknown"),
)


class HostGroup(NamedTuple):
    queue: QueueView
    workers: list[WorkerView]
    preempt_mode: str
    max_hosts: int | None


def _parse_states(text: str) -> list[frozenset[str]]:
    """A host must be in all the states of some set. As in Slurm, a name may be cut short."""
    states = []
    for word in names(text.lower().replace("&", ",")):
        if not (fitting := [state for state in _STATES if state.startswith(word)]):
            raise Invalid(f"{word!r} is not a state of a host; {nearest(word, _STATES)}")
        states.append(word if word in fitting else fitting[0])
    return [frozenset(states)] if "&" in text else [frozenset({state}) for state in states]


def _tally(group: HostGroup, total: Callable[[WorkerView], int], used: Callable[[WorkerView], int]) -> str:
    """Allocated, idle, other and all."""
    everything, taken = sum(map(total, group.workers)), sum(map(used, group.workers))
    idle = sum(max(total(worker) - used(worker), 0) for worker in group.workers if worker["state"] == "up")
    return f"{taken}/{idle}/{max(everything - taken - idle, 0)}/{everything}"


def _node_tally(group: HostGroup) -> str:
    return _tally(group, lambda _: 1, lambda worker: int(worker["jobs"] > 0))


def _of_host(letter: str, title: str, value: Callable[[WorkerView], object]) -> Field[HostGroup]:
    return Field(letter, title, lambda group: value(group.workers[0]) if group.workers else "n/a")


def _always(letter: str, title: str, shown: object) -> Field[HostGroup]:
    return Field(letter, title, lambda _: shown)


def _drainer(worker: WorkerView) -> str:
    return f"{worker['drained_by']}({uid(worker['drained_by'])})" if worker["drained_by"] else "Unknown"


_SUMMED: dict[str, Field[HostGroup]] = {
    "Nodes": Field("D", "NODES", lambda group: len(group.workers)),
    "NodeList": Field("N", "NODELIST", lambda group: short_hosts(worker["name"] for worker in group.workers)),
    "NodeAIOT": Field("F", "NODES(A/I/O/T)", _node_tally),
    "NodeAI": Field("A", "NODES(A/I)", lambda group: _node_tally(group).rsplit("/", 2)[0]),
    "CPUsState": Field(
        "C", "CPUS(A/I/O/T)", lambda group: _tally(group, lambda each: each["cpus"], lambda each: each["used_cpus"])
    ),
}
FIELDS: dict[str, Field[HostGroup]] = {
    **_SUMMED,
    "Partition": Field("P", "PARTITION", lambda group: group.queue["name"] + "*" * group.queue["default"]),
    "PartitionName": Field("R", "PARTITION", lambda group: group.queue["name"]),
    "Available": Field("a", "AVAIL", lambda group: "up" if group.queue["open"] else "down"),
    "Time": Field("l", "TIMELIMIT", lambda group: span(group.queue["max_time"], short=True, endless="infinite")),
    "DefaultTime": Field(
        "L", "DEFAULTTIME", lambda group: span(group.queue["default_time"], short=True, endless="n/a")
    ),
    "Groups": Field("g", "GROUPS", lambda group: ",".join(group.queue["users"]) or "all"),
    "PriorityTier": Field("p", "PRIO_TIER", lambda group: group.queue["priority"]),
    "Priority": Field("", "PRIO_TIER", lambda group: group.queue["priority"]),
    "PreemptMode": Field("M", "PREEMPT_MODE", lambda group: group.preempt_mode),
    "Size": Field("s", "JOB_SIZE", lambda group: 1 if group.max_hosts == 1 else f"1-{group.max_hosts or 'infinite'}"),
    "StateCompact": _of_host("t", "STATE", nodes.short_state),
    "StateLong": _of_host("T", "STATE", nodes.state),
    "StateComplete": _of_host("", "STATECOMPLETE", lambda worker: "+".join(nodes.full_state(worker)).lower()),
    "NodeHost": _of_host("n", "HOSTNAMES", lambda worker: worker["name"]),
    "NodeAddr": _of_host("o", "NODE_ADDR", lambda worker: worker["address"]),
    "CPUs": _of_host("c", "CPUS", lambda worker: worker["cpus"]),
    "CPUsLoad": _of_host("O", "CPU_LOAD", lambda worker: f"{nodes.load(worker):.2f}"),
    "Sockets": _of_host("X", "SOCKETS", lambda worker: worker["cpus"]),
    "SocketCoreThread": _of_host("z", "S:C:T", lambda worker: f"{worker['cpus']}:1:1"),
    "Memory": _of_host("m", "MEMORY", lambda worker: worker["mem_mb"]),
    "AllocMem": _of_host("", "ALLOCMEM", lambda worker: worker["used_mem_mb"]),
    "FreeMem": _of_host("e", "FREE_MEM", nodes.free_memory),
    "Disk": _of_host("d", "TMP_DISK", nodes.tmp_disk),
    "Gres": _of_host("G", "GRES", nodes.gres),
    "GresUsed": _of_host("", "GRES_USED", nodes.gres_used),
    "Features": _of_host("f", "AVAIL_FEATURES", lambda worker: ",".join(worker["tags"]) or NULL),
    "features_act": _of_host("b", "ACTIVE_FEATURES", lambda worker: ",".join(worker["tags"]) or NULL),
    "Reason": _of_host("E", "REASON", lambda worker: worker["drain"] or ("none" if worker["connected"] else "silent")),
    "User": _of_host("u", "USER", lambda worker: worker["drained_by"] or "Unknown"),
    "UserLong": _of_host("U", "USER", _drainer),
    "TimeStamp": _of_host(
        "H", "TIMESTAMP", lambda worker: moment(None if worker["state"] == "up" else worker["since"])
    ),
    "AllocNodes": _always("S", "ALLOCNODES", "all"),
    "Cluster": _always("V", "CLUSTER", "N/A"),
    "Comment": _always("", "COMMENT", NULL),
    "Cores": _always("Y", "CORES", 1),
    "Extra": _always("", "EXTRA", NULL),
    "MaxCPUsPerNode": _always("B", "MAX_CPUS_PER_NODE", "UNLIMITED"),
    "OverSubscribe": _always("h", "OVERSUBSCRIBE", "NO"),
    "Port": _always("", "PORT", 0),
    "PriorityJobFactor": _always("I", "PRIO_JOB_FACTOR", 1),
    "Root": _always("r", "ROOT", "no"),
    "Threads": _always("Z", "THREADS", 1),
    "Version": _always("v", "VERSION", SLURM_VERSION),
    "Weight": _always("w", "WEIGHT", 1),
}
_ORDERS: dict[str, Callable[[HostGroup], Any]] = {
    "l": lambda group: group.queue["max_time"] or math.inf,
    "L": lambda group: group.queue["default_time"] or math.inf,
    "O": lambda group: sum(map(nodes.load, group.workers)),
}

OPTIONS = [
    listed("-p --partition NAMES", "these queues", "queues"),
    listed("-n --nodes HOSTS", "these hosts", "hosts", host_list),
    listed("-t --states STATES", "hosts in these states", "states", _parse_states),
    Option("-d --dead", "hosts that do not answer", fixed(answering=False)),
    Option("-r --responding", "hosts that answer", fixed(answering=True)),
    Option("-N --Node", "a row for each host", fixed(nodes=True)),
    Option("-l --long", "more columns, and the time", fixed(long=True)),
    Option("-s --summarize", "a row for each queue", fixed(summary=True)),
    Option("-R --list-reasons", "hosts that take no work, and why", fixed(reasons=True)),
    Option("-T --reservation", "the reservations", fixed(reservations=True)),
    Option("-o --format FORMAT", "columns, like `%P %c %G`", field("by_letters")),
    Option("-O --Format FORMAT", "columns, like `NodeHost,Gres:30`", field("by_names")),
    Option("--json", "the hosts as JSON", fixed(json=True)),
    Option("-S --sort LETTERS", "the order, like `P,-m`", field("sort")),
    Option("-h --noheader", "no header", fixed(header=False)),
    ITERATE,
    Option(
        "-a --all --hide -e --exact --local --federation --noconvert -v --verbose",
        "accepted: nothing is hidden or rounded",
    ),
    ONE_CLUSTER,
    *refused("use --json", "--yaml"),
]
VARIABLES = {
    "SINFO_FORMAT": "--format",
    "SINFO_PARTITION": "--partition",
    "SINFO_SORT": "--sort",
    "SLURM_CLUSTERS": "--clusters",
}
_LINE = CommandLine("sinfo [OPTIONS]", "sinfo -N -o '%N %t %C %G'", OPTIONS)
_VIEWS = ("by_letters", "by_names", "long", "summary", "reasons", "nodes")


def sinfo(argv: list[str]) -> int:
    settings = _LINE.settings(with_sort_attached(argv), VARIABLES, formats=_VIEWS)
    with connect() as transport:
        show = _show_reservations if "reservations" in settings else _show
        return repeatedly(lambda: show(transport, settings), settings)


def _show(transport: Transport, settings: Settings) -> int:
    workers = routes.WORKERS.call(transport)["workers"]
    if "json" in settings:
        from hasched.compat.slurm import dumps

        return dumps.print_json("nodes", (dumps.node(worker) for worker in workers if _wanted(worker, settings)))
    queues = routes.QUEUES.call(transport)["queues"]
    widths = {
        "P": max([9, *(len(queue["name"]) + 1 for queue in queues)]),
        "N": max([8, *(len(worker["name"]) for worker in workers)]),
    }
    usual = [form for keys, form in _FORMATS.items() if settings.keys() >= set(keys)][-1]
    form = re.sub(
        r"(%\.?)#(\w)", lambda at: f"{at[1]}{widths.get(at[2], '')}{at[2]}", settings.get("by_letters") or usual
    )
    columns = chosen(settings | {"by_letters": form}, FIELDS, form)
    from_config = any(each.field.letter in ("M", "s") for each in columns)
    configured = routes.CONFIG.call(transport)["config"]["queues"] if from_config else {}
    groups = _groups(_without_hosts(queues, configured), workers, columns, settings)
    order = settings.get("sort", "N" * ("nodes" in settings))
    # After `#`, a field keeps the order of the config.
    groups = in_order(groups, re.sub(r"#\w", "", order), FIELDS, _ORDERS | {"N": _first_name})
    cluster = named_cluster("sinfo", transport, settings)
    above = [time.ctime()] * ("long" in settings or "iterate" in settings) + [f"CLUSTER: {cluster}"] * bool(cluster)
    print_columns(columns, groups, settings.get("header", True), above)
    return 0


def _first_name(group: HostGroup) -> str:
    name = group.workers[0]["name"] if group.workers else ""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)


def _without_hosts(queues: list[QueueView], configured: dict[str, Any]) -> list[HostGroup]:
    """Slurm shows a preemption's mode on the queue whose jobs give way."""
    pairs = [(queue, configured.get(queue["name"], {})) for queue in queues]
    modes = {victim: own.get("preempt_mode", "requeue").upper() for queue, own in pairs for victim in queue["preempts"]}
    return [HostGroup(queue, [], modes.get(queue["name"], "OFF"), own.get("max_hosts")) for queue, own in pairs]


def _show_reservations(transport: Transport, settings: Settings) -> int:
    from hasched.compat.slurm.records import reservation_state

    fields: dict[str, Field[ReservationView]] = {
        "Name": Field("n", "RESV_NAME", lambda each: each["name"]),
        "State": Field("s", "STATE", reservation_state),
        "Start": Field("b", "START_TIME", lambda each: moment(each["start"])),
        "End": Field("e", "END_TIME", lambda each: moment(each["end"])),
        "Duration": Field("d", "DURATION", lambda each: span(each["end"] - each["start"])),
        "Nodes": Field("N", "NODELIST", lambda each: short_hosts(each["hosts"])),
    }
    found = routes.RESERVATIONS.call(transport)["reservations"]
    width = max([9, *(len(each["name"]) for each in found)])
    print_columns(by_letters(f"%{width}n  %.8s  %.19b  %.19e  %.11d  %N", fields), found, settings.get("header", True))
    return 0


def _wanted(worker: WorkerView, settings: Settings) -> bool:
    state = nodes.state(worker)
    words = {state.rstrip("*"), nodes.short_state(worker).rstrip("*"), "drain" * bool(worker["drain"]), "all"}
    words |= {"no_respond"} if state.endswith("*") else set()
    if ("reasons" in settings and worker["state"] == "up") or settings.get("answering") == state.endswith("*"):
        return False
    in_state = any(states <= words for states in settings.get("states", [{"all"}]))
    in_queue = "queues" not in settings or not set(settings["queues"]).isdisjoint(worker["queues"])
    return in_state and in_queue and is_among(worker["name"], settings.get("hosts", ["ALL"]))


def _groups(
    queues: list[HostGroup], workers: list[WorkerView], columns: list[Column[HostGroup]], settings: Settings
) -> list[HostGroup]:
    telling = [column.field for column in columns if column.field not in _SUMMED.values()]
    narrowed = not settings.keys().isdisjoint(("hosts", "states", "nodes", "reasons", "answering"))
    groups: dict[tuple[object, ...], tuple[HostGroup, dict[str, WorkerView]]] = {}
    for empty in queues:
        if (name := empty.queue["name"]) not in settings.get("queues", [name]):
            continue
        members = [[worker] for worker in workers if name in worker["queues"] and _wanted(worker, settings)]
        for member in members or ([] if narrowed else [[]]):
            key = tuple(each.value(empty._replace(workers=member)) for each in telling)
            key += (name, member[0]["name"]) if settings.get("nodes") else ()
            groups.setdefault(key, (empty, {}))[1].update({worker["name"]: worker for worker in member})
    return [empty._replace(workers=list(members.values())) for empty, members in groups.values()]
