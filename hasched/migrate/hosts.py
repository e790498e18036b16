"""Nodes, node sets and gres.conf, as `[hosts]` tables and groups of hosts.

A worker detects its CPUs, memory and GPUs, so Slurm's figures for them decide nothing on a live cluster. They are kept
as the attributes `slurm_cpus`, `slurm_mem` and `slurm_gpus`, from which the simulator makes its hosts.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from hasched.migrate import values
from hasched.migrate.draft import BUILT_IN, Draft, Table
from hasched.migrate.notes import Fate, Ledger, Record, Setting
from hasched.migrate.syntax import Files
from hasched.model.errors import Invalid
from hasched.model.hostnames import host_list, shortened

MAX_HOSTS = 100_000
MAX_WRITTEN_OUT = 2_000_000
"""Names in all the lists of an import together."""
_SIZE_KEYS = ("cpus", "boards", "sockets", "socketsperboard", "corespersocket", "threadspercore", "corespeccount")
_GPU_SHARES = ("mps", "shard")


@dataclass
class _Host:
    origin: Setting
    tags: list[str]
    attributes: Table
    gpus: Counter[str] = field(default_factory=Counter)
    resources: Counter[str] = field(default_factory=Counter)
    in_service: bool = True
    cloud: Setting | None = None


class CloudHost(NamedTuple):
    state: Setting
    table: Table
    """As in `[hosts]`."""
    gpus: Counter[str]


class Hosts:
    def __init__(self, files: Files, draft: Draft, ledger: Ledger) -> None:
        self._draft, self._ledger = draft, ledger
        self._hosts: dict[str, _Host] = {}
        self._sets: dict[str, list[str]] = {}
        self._written_out = 0
        self.cloud: dict[str, CloudHost] = {}
        for head, record in files.of("nodename"):
            self._add(head, record)
        self._add_gres([record for _, record in files.of("gres")])
        for head, record in files.of("nodeset"):
            self._add_set(head, record)
        for head, record in files.of("downnodes"):
            self._take_out(self._listed(head), head, record.get("state"), record.get("reason"))
        self._write()

    def _spend(self, names: int) -> None:
        self._written_out += names
        if self._written_out > MAX_WRITTEN_OUT:
            raise Invalid(f"the lists of hosts come to over {MAX_WRITTEN_OUT:,} names, which is the most that is read")

    def _listed(self, setting: Setting | None) -> list[str]:
        listed = self._ledger.take(setting, _host_names)
        self._spend(MAX_HOSTS // 10 if setting and listed is None else len(listed or ()))
        return listed or []

    def of_partition(self, setting: Setting | None) -> tuple[list[str], set[str]]:
        """The list for the config, which is empty for all hosts, and the hosts that it stands for."""
        words = self._listed(setting)
        if "all" in map(str.lower, words):
            self._spend(len(self._hosts))
            return [], set(self._hosts)
        if unknown := [word for word in words if word not in self._hosts and word not in self._sets]:
            text = f"no NodeName defines {_brief(unknown)}; the queue takes such a host if one joins, so check the name"
            self._ledger.note(Fate.CHANGED, text, setting)
        hosts = {host for word in words for host in self._sets.get(word, [word])}
        self._spend(len(hosts))
        return shortened(words) or ["~ALL"], hosts

    def weights_differ(self, hosts: set[str]) -> bool:
        return len({self._hosts[name].attributes.get("slurm_weight") for name in hosts & self._hosts.keys()}) > 1

    def _add(self, head: Setting, record: Record) -> None:
        ledger, names = self._ledger, self._listed(head)
        if again := [name for name in names if name in self._hosts]:
            ledger.note(Fate.UNREADABLE, f"{_brief(again)} is defined above already; remove one of the two", head)
            names = [name for name in names if name not in self._hosts]
        if not head.value:
            ledger.note(Fate.UNREADABLE, "it names no host; remove the line", head)
        if not names:
            return
        if len(self._hosts) + len(names) > MAX_HOSTS:
            raise Invalid(f"{head.place}: that makes over {MAX_HOSTS:,} hosts, which is the most that is read")
        tags = ledger.take(record.get("features"), values.words) or []
        if taken := sorted(BUILT_IN.intersection(tags)):
            text = f"{', '.join(taken)} has a meaning of its own in a request; rename the tag, in jobs too"
            ledger.note(Fate.CHANGED, text, record["features"])
        attributes = self._size(head, record)
        if (weight := ledger.take(record.get("weight"), values.number)) is not None:
            attributes["slurm_weight"] = weight
        gpus, resources = self._gres(record.get("gres"))
        for name in names:
            self._hosts[name] = _Host(head, tags, attributes, gpus, resources)
        state = record.get("state")
        if state and state.value.lower() in ("down", "drain", "drained", "fail", "failing"):
            self._take_out(names, state, record.get("reason"))
        elif state and state.value.lower() == "future":
            ledger.note(Fate.NOT_NEEDED, "a host appears when it joins; the simulator leaves these out", state)
            for name in names:
                self._hosts[name].in_service = False
        elif state and state.value.lower() == "cloud":
            for name in names:
                self._hosts[name].cloud = state
        elif state and state.value.lower() in ("unknown", "idle", "up"):
            ledger.carried(state)

    def _take_out(self, names: list[str], *settings: Setting | None) -> None:
        text = f"a host works once it joins; join it later, or run: hasched workers drain '{_brief(names)}'"
        self._ledger.note(Fate.LEFT_OUT, text, *settings)
        for name in self._hosts.keys() & names:
            self._hosts[name].in_service = False

    def _size(self, head: Setting, record: Record) -> Table:
        given = {key: self._ledger.take(record.get(key), values.number) or 0 for key in _SIZE_KEYS}
        sockets = given["socketsperboard"] * (given["boards"] or 1) or given["sockets"] or given["boards"]
        cores, threads = (math.prod(filter(None, (sockets, given["corespersocket"]))), given["threadspercore"] or 1)
        cpus = given["cpus"] or cores * threads
        cpus = max(1, cpus - given["corespeccount"] * (1 if cpus == cores else threads))
        memory, spared = (
            self._ledger.take(record.get(key), values.size) or 0 for key in ("realmemory", "memspeclimit")
        )
        # Slurm's default of 1 MiB says that the site does not count memory.
        size = {"slurm_cpus": cpus} | ({"slurm_mem": memory - spared} if memory - spared > 1 else {})
        same = " and ".join(f"{key.removeprefix('slurm_')} = {value}" for key, value in size.items())
        text = "a worker offers the threads and memory that it detects"
        for setting in filter(None, map(record.get, (*_SIZE_KEYS, "realmemory", "memspeclimit"))):
            if setting.file == head.file and setting.line >= head.line:
                self._ledger.note(Fate.CHANGED, f"{text}; to offer this instead, set {same} in worker.toml", setting)
            else:
                self._ledger.note(Fate.CHANGED, f"{text}; to override that, set cpus and mem in worker.toml", setting)
        return size

    def _gres(self, setting: Setting | None) -> tuple[Counter[str], Counter[str]]:
        """GPUs by type, and the other resources by our names."""
        gpus, resources = Counter[str](), Counter[str]()
        for name, kind, count, lasting in self._ledger.take(setting, _gres_items) or ():
            assert setting
            if name.lower() == "gpu":
                gpus[kind] += values.amount(count)
                self._note_gpus(kind, setting)
            elif ours := self._resource(name, kind, count, setting):
                resources[ours] = min(values.LARGEST_AMOUNT, resources[ours] + values.amount(count))
                if lasting:
                    text = f"jobs use up {ours} here, so fewer fit at once; to only choose hosts by it, make it a tag"
                    self._ledger.note(Fate.CHANGED, text, setting)
        return gpus, resources

    def _note_gpus(self, kind: str, *settings: Setting | None) -> None:
        text = "a worker offers all the NVIDIA GPUs that it detects; declare others with gpus in worker.toml"
        if kind:
            text += (
                f", and see in 'hasched workers' that {kind} is part of their model's name, or jobs cannot ask for it"
            )
        self._ledger.note(Fate.CHANGED, text, *settings)

    def _resource(self, name: str, kind: str, count: str, setting: Setting) -> str:
        if name.lower() in _GPU_SHARES:
            self._ledger.note(Fate.LEFT_OUT, f"there is no {name}; jobs share a GPU with --gpu-percent", setting)
            return ""
        ours = self._draft.resource("gres", name, setting)
        if kind:
            self._ledger.note(Fate.CHANGED, f"only GPUs have types; jobs must ask for {ours} without {kind}", setting)
        if count[-1:].lower() in tuple("mgtp"):
            self._ledger.note(
                Fate.CHANGED, f"{ours} counts in MiB; jobs must give a unit, as in {ours}:{count}", setting
            )
        return ours

    def _add_gres(self, records: list[Record]) -> None:
        """slurm.conf has the last word on counts. gres.conf adds the GPUs' types, and what slurm.conf lacks."""
        ledger = self._ledger
        more_gpus: dict[str, Counter[str]] = {}
        more: dict[str, Counter[str]] = {}
        for record in records:
            if "name" not in record:
                ledger.note(Fate.NOT_NEEDED, "workers detect their GPUs", record.get("nodename"))
                continue
            name, kind = record["name"].value, record["type"].value if "type" in record else ""
            said = [record.get(key) for key in ("nodename", "name", "type", "count", "file")]
            devices = len(self._listed(record.get("file")))
            count = ledger.take(record.get("count"), values.amount) or devices or 1
            is_gpu, written = name.lower() == "gpu", record["count"].value if "count" in record else ""
            ours = "" if is_gpu else self._resource(name, kind, written, record["name"])
            self._spend(0 if "nodename" in record else len(self._hosts))
            listed = self._listed(record["nodename"]) if "nodename" in record else list(self._hosts)
            hosts = {each: self._hosts[each] for each in listed if each in self._hosts}
            lacking = [each for each, host in hosts.items() if not (host.gpus if is_gpu else ours in host.resources)]
            if "nodename" not in record:
                hosts, lacking = {each: hosts[each] for each in hosts.keys() - lacking}, []
            if not hosts or not (is_gpu or ours):
                ledger.note(Fate.LEFT_OUT, "no host in the config has it; add it under [hosts] if one should", *said)
                continue
            for each in hosts:
                (more_gpus if is_gpu else more).setdefault(each, Counter())[kind if is_gpu else ours] += count
            if lacking:
                text = f"slurm.conf does not give it to {_brief(lacking)}, but this config does; check [hosts]"
                ledger.note(Fate.CHANGED, text, *said)
            if is_gpu:
                self._note_gpus(kind, *said)
            elif not lacking:
                ledger.note(Fate.NOT_NEEDED, "the count is taken from Gres in slurm.conf", *said)
            if not is_gpu:
                ledger.note(Fate.LEFT_OUT, "it is counted, but its files are open to all jobs", record.get("file"))
        for name, found in more_gpus.items():
            host = self._hosts[name]
            if not host.gpus or (set(host.gpus) == {""} and found.total() == host.gpus.total()):
                host.gpus = found
        for name, found in more.items():
            self._hosts[name].resources = Counter({**found, **self._hosts[name].resources})

    def _add_set(self, head: Setting, record: Record) -> None:
        if (name := self._ledger.take(head, values.name)) is None:
            return
        listed = self._listed(record.get("nodes"))
        members = list(self._hosts) if "all" in map(str.lower, listed) else [each for each in listed if each != name]
        if feature := record.get("features"):
            members += [each for each, host in self._hosts.items() if feature.value in host.tags]
            text = "the group lists the hosts that have it today; add later ones to [groups.hosts]"
            self._ledger.note(Fate.CHANGED, text, feature)
        self._spend(len(self._hosts))
        self._sets[name] = list(dict.fromkeys(host for each in members for host in self._sets.get(each, [each])))
        self._draft.table("groups", "hosts")[name] = shortened(self._sets[name])

    def _write(self) -> None:
        weighted = any("slurm_weight" in host.attributes for host in self._hosts.values())
        alike: dict[str, tuple[Table, list[str]]] = {}
        for name, host in self._hosts.items():
            attributes = host.attributes = host.attributes | (
                {"slurm_weight": host.attributes.get("slurm_weight", 1)} if weighted else {}
            )
            if gpus := ",".join(f"{kind}:{count}".lstrip(":") for kind, count in (+host.gpus).items()):
                attributes = attributes | {"slurm_gpus": gpus}
            if not host.in_service:
                attributes = attributes | {"slurm_down": True}
            table = {"tags": host.tags, "attributes": attributes, "resources": dict(host.resources)}
            alike.setdefault(repr(table), (table, []))[1].append(name)
            if host.cloud:
                self.cloud[name] = CloudHost(host.cloud, table, host.gpus)
        for table, names in alike.values():
            written = self._draft.table("hosts", ",".join(shortened(names)), origin=self._hosts[names[0]].origin)
            written.update({key: value for key, value in table.items() if value})


def _host_names(text: str) -> list[str]:
    if "=" in text:
        raise Invalid("a list of hosts has no =; check the line's quotes and blanks")
    return list(map(values.name, host_list(text, MAX_HOSTS)))


def _gres_items(text: str) -> list[tuple[str, str, str, bool]]:
    """The name, type and count of each, and whether it is `no_consume`."""
    items = []
    for item in values.words(re.sub(r"\([^()]*\)", "", text)):
        name, *rest = [part for part in item.split(":") if part.lower() != "no_consume"] or [""]
        count = rest.pop() if rest and (len(rest) > 1 or re.fullmatch(r"[0-9]+[kmgtp]?", rest[0].lower())) else "1"
        if not name or len(rest) > 1 or (values.amount(count) > 1024 and name.lower() == "gpu"):
            raise Invalid(f"write {item!r} as NAME[:TYPE][:no_consume]:COUNT, with at most 1024 GPUs")
        items.append((name, "".join(rest), count, ":no_consume" in item.lower()))
    return items


def _brief(names: list[str]) -> str:
    return ",".join(short := shortened(names)[:20]) + ",..." * (len(short) == 20)
