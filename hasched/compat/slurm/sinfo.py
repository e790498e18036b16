"""`sinfo`: queues as partitions. The hosts of a queue that are alike in every column asked for share a row."""

import os
from collections.abc import Callable
from typing import NamedTuple

from hasched.client import routes
from hasched.client.answers import QueueView, WorkerView
from hasched.compat.columns import Column, Field, chosen, moment, print_columns, span
from hasched.compat.line import ONE_CLUSTER, CommandLine, connect, listed, names
from hasched.compat.words import NULL
from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import short_hosts
from hasched.options.table import Option, Settings, field, fixed, host_list, refused

_FORMATS = {
    "": "%{queue}P %.5a %.10l %.6D %.6t %N",
    "long": "%{queue}P %.5a %.10l %.6D %.11T %N",
    "summary": "%{queue}P %.5a %.10l %.16F %N",
    "reasons": "%20E %9u %19H %N",
    "nodes": "%{host}N %.6D %.{queue}P %6t",
    "nodeslong": "%{host}N %.6D %.{queue}P %.11T %.4c %.6m %.8f %E",
}
_SHORT = {"allocated": "alloc", "mixed": "mix", "draining": "drng", "drained": "drain"}
_STATES = (
    *("allocated", "down", "idle", "mixed", "drain", "drained", "draining", "drng", "no_respond", "all"),
    # No host is ever in these, but scripts ask for them.
    *("blocked", "cloud", "completing", "dynamic", "error", "fail", "failing", "future", "inval", "maint", "npc"),
    *("perfctrs", "planned", "power_down", "power_up", "powered_down", "powering_down", "powering_up"),
    *("reboot", "reboot_issued", "reboot_requested", "reserved", "resv", "unknown"),
)


class HostGroup(NamedTuple):
    queue: QueueView
    workers: list[WorkerView]


def node_state(worker: WorkerView) -> str:
    """A star marks a host that does not answer."""
    if worker["state"] in ("draining", "drained", "lost"):
        return "down*" if worker["state"] == "lost" else worker["state"]
    use = "idle" if not worker["used_cpus"] else "mixed" if worker["used_cpus"] < worker["cpus"] else "allocated"
    return use + ("*" if worker["state"] == "silent" else "")


def _short_state(worker: WorkerView) -> str:
    state = node_state(worker)
    return _SHORT.get(state.rstrip("*"), state.rstrip("*")) + "*" * state.endswith("*")


def _parse_states(text: str) -> list[str]:
    """As in Slurm, a name may be cut short."""
    states = []
    for word in names(text.lower()):
        if not (fitting := [state for state in _STATES if state.startswith(word)]):
            raise Invalid(f"{word!r} is not a state of a host; {nearest(word, _STATES)}")
        states.append(word if word in fitting else fitting[0])
    return states


def node_gres(worker: WorkerView) -> str:
    return f"gpu:{len(worker['gpus'])}" if worker["gpus"] else NULL


def _tally(group: HostGroup, total: Callable[[WorkerView], int], used: Callable[[WorkerView], int]) -> str:
    """Allocated, idle, other and all."""
    everything, taken = sum(map(total, group.workers)), sum(map(used, group.workers))
    idle = sum(max(total(worker) - used(worker), 0) for worker in group.workers if worker["state"] == "up")
    return f"{taken}/{idle}/{max(everything - taken - idle, 0)}/{everything}"


def _node_tally(group: HostGroup) -> str:
    return _tally(group, lambda _: 1, lambda worker: int(worker["jobs"] > 0))


def _of_host(letter: str, title: str, value: Callable[[WorkerView], object]) -> Field[HostGroup]:
    return Field(letter, title, lambda group: value(group.workers[0]) if group.workers else "n/a")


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
    "StateCompact": _of_host("t", "STATE", _short_state),
    "StateLong": _of_host("T", "STATE", node_state),
    "NodeHost": _of_host("n", "HOSTNAMES", lambda worker: worker["name"]),
    "NodeAddr": _of_host("o", "NODE_ADDR", lambda worker: worker["address"]),
    "CPUs": _of_host("c", "CPUS", lambda worker: worker["cpus"]),
    "Memory": _of_host("m", "MEMORY", lambda worker: worker["mem_mb"]),
    "AllocMem": _of_host("", "ALLOCMEM", lambda worker: worker["used_mem_mb"]),
    "FreeMem": _of_host("e", "FREE_MEM", lambda worker: worker["mem_mb"] - worker["used_mem_mb"]),
    "Gres": _of_host("G", "GRES", node_gres),
    "GresUsed": _of_host("", "GRES_USED", lambda worker: f"gpu:{worker['used_gpus']}"),
    "Features": _of_host("f", "AVAIL_FEATURES", lambda worker: ",".join(worker["tags"]) or NULL),
    "Reason": _of_host("E", "REASON", lambda worker: worker["drain"] or ("none" if worker["connected"] else "silent")),
    "User": _of_host("u", "USER", lambda worker: worker["drained_by"] or "Unknown"),
    "TimeStamp": _of_host("H", "TIMESTAMP", lambda worker: moment(worker["since"])),
}

OPTIONS = [
    listed("-p --partition NAMES", "these queues", "queues"),
    listed("-n --nodes HOSTS", "these hosts", "hosts", host_list),
    listed("-t --states STATES", "hosts in these states", "states", _parse_states),
    Option("-N --Node", "a row for each host", fixed(nodes=True)),
    Option("-l --long", "more columns", fixed(view="long")),
    Option("-s --summarize", "a row for each queue", fixed(view="summary")),
    Option("-R --list-reasons", "hosts that take no work, and why", fixed(view="reasons")),
    Option("-o --format FORMAT", "columns, like `%P %c %G`", field("by_letters")),
    Option("-O --Format FORMAT", "columns, like `NodeHost,Gres:30`", field("by_names")),
    Option("-h --noheader", "no header", fixed(header=False)),
    Option("-a --all -e --exact --local --noconvert", "accepted: nothing is hidden or rounded"),
    ONE_CLUSTER,
    *refused("use 'hasched workers --json'", "--json", "--yaml"),
]
_LINE = CommandLine("sinfo [OPTIONS]", "sinfo -N -o '%N %t %C %G'", OPTIONS)


def sinfo(argv: list[str]) -> int:
    settings = _LINE.read_alone(argv).settings
    with connect() as transport:
        queues = routes.QUEUES.call(transport)["queues"]
        workers = routes.WORKERS.call(transport)["workers"]
    view = "nodes" * settings.get("nodes", False) + settings.get("view", "")
    widths = {
        "queue": max([9, *(len(queue["name"]) + 1 for queue in queues)]),
        "host": max([8, *(len(worker["name"]) for worker in workers)]),
    }
    default = (not view and os.environ.get("SINFO_FORMAT")) or _FORMATS.get(view, _FORMATS["nodes"]).format(**widths)
    columns = chosen(settings, FIELDS, default)
    queues = [queue for queue in queues if queue["name"] in settings.get("queues", [queue["name"]])]
    print_columns(columns, _groups(queues, workers, columns, settings), settings.get("header", True))
    return 0


def _wanted(worker: WorkerView, settings: Settings) -> bool:
    states = set(settings.get("states", ["all"]))
    words = {node_state(worker).rstrip("*"), _short_state(worker).rstrip("*"), "drain" * bool(worker["drain"]), "all"}
    if node_state(worker).endswith("*"):
        words.add("no_respond")
    if settings.get("view") == "reasons" and worker["state"] == "up":
        return False
    return worker["name"] in settings.get("hosts", [worker["name"]]) and bool(states & words)


def _groups(
    queues: list[QueueView], workers: list[WorkerView], columns: list[Column[HostGroup]], settings: Settings
) -> list[HostGroup]:
    telling = [column.field for column in columns if column.field not in _SUMMED.values()]
    narrowed = "hosts" in settings or "states" in settings or "nodes" in settings or settings.get("view") == "reasons"
    groups: dict[tuple[object, ...], tuple[QueueView, dict[str, WorkerView]]] = {}
    for queue in queues:
        members = [[worker] for worker in workers if queue["name"] in worker["queues"] and _wanted(worker, settings)]
        for member in members or ([] if narrowed else [[]]):
            key = tuple(each.value(HostGroup(queue, member)) for each in telling)
            key += (queue["name"], member[0]["name"]) if settings.get("nodes") else ()
            groups.setdefault(key, (queue, {}))[1].update({worker["name"]: worker for worker in member})
    return [HostGroup(queue, list(members.values())) for queue, members in groups.values()]
