"""Partitions, as queues.

Slurm gives defaults and caps to the cluster and lets a partition override them; here each queue has its own. Slurm
says on the victim how it is preempted; here the preempting queue says it for all its victims.
"""

from dataclasses import dataclass

from hasched.migrate import values
from hasched.migrate.draft import Draft, Table
from hasched.migrate.hosts import Hosts
from hasched.migrate.notes import Fate, Ledger, Record, Setting
from hasched.migrate.policy import carry_weights, flags
from hasched.migrate.syntax import Files
from hasched.model.errors import Invalid
from hasched.model.tomlrecords import write_duration, write_size

MAX_QUEUES = 1000
NOBODY = "~*"
_MODES = ("suspend", "requeue", "cancel")
"""From the one that loses the least work."""


@dataclass
class Partition:
    head: Setting
    record: Record
    table: Table
    hosts: set[str]
    own: Record
    """Without what `DEFAULT` records supply."""

    @property
    def name(self) -> str:
        return self.head.value


class Queues:
    def __init__(self, files: Files, hosts: Hosts, draft: Draft, ledger: Ledger) -> None:
        self._settings, self._hosts, self._draft, self._ledger = files.settings, hosts, draft, ledger
        self.partitions: list[Partition] = []
        own, named = dict(files.records), dict[str, tuple[Setting, Record]]()
        for head, record in files.of("partitionname"):
            if name := ledger.take(head, values.name):
                if name in named:
                    ledger.note(Fate.LEFT_OUT, f"{head.place} defines it again; merge the two lines", named[name][0])
                named[name] = head, record
        if len(named) > MAX_QUEUES:
            raise Invalid(f"there are over {MAX_QUEUES:,} partitions, which is the most that is read")
        for name, (head, record) in named.items():
            table = draft.table("queues", name, origin=head)
            listed, members = hosts.of_partition(record.get("nodes"))
            table.update({"hosts": listed} if listed else {})
            if not members and listed:
                ledger.note(Fate.CHANGED, "it has no hosts, so its jobs are refused; set the queue's hosts", head)
            self.partitions.append(Partition(head, record, table, members, own[head]))
        for partition in self.partitions:
            self._times(partition)
            self._memory(partition)
            self._sizes(partition)
            self._access(partition)
        self._default()
        self._tiers()
        self._preemption()
        first = sorted(self.partitions, key=lambda each: "default" not in each.table)
        carry_weights([each for one in first if (each := one.record.get("tresbillingweights"))], draft, ledger)

    def _default(self) -> None:
        chosen = [each for each in self.partitions if self._ledger.take(each.record.get("default"), values.yes)]
        for earlier in chosen[:-1]:
            if (setting := earlier.record["default"]) is not chosen[-1].record["default"]:
                self._ledger.note(Fate.NOT_NEEDED, f"the last default counts, which is {chosen[-1].name}", setting)
        if self.partitions and not chosen:
            chosen = [min(self.partitions, key=lambda each: len(each.table.keys() & {"users", "projects", "open"}))]
            text = "no partition is the default, and one queue must be, so this one is; move default = true if need be"
            self._ledger.note(Fate.CHANGED, text, chosen[0].head)
        for partition in chosen[-1:]:
            partition.table["default"] = True

    def _times(self, partition: Partition) -> None:
        record = partition.record
        most, default = (self._ledger.take(record.get(key), values.duration) for key in ("maxtime", "defaulttime"))
        if most and default and default > most:
            text = f"it is above the MaxTime of {partition.name}, which jobs there get instead"
            self._ledger.note(Fate.CHANGED, text, record["defaulttime"])
            default = None
        if most == 0 and not record["maxtime"].value.strip("0:-"):
            text = "a queue cannot have a limit of zero, so it has none; to stop its jobs, set open = false"
            self._ledger.note(Fate.CHANGED, text, record["maxtime"])
        times = {"default_time": default, "max_time": most}
        partition.table.update({key: write_duration(seconds) for key, seconds in times.items() if seconds})

    def _nearest(self, partition: Partition, *keys: str) -> tuple[Setting, int] | None:
        """The first of these rivals that is not zero: on its own line, else in a `DEFAULT`, else of the cluster."""
        for record in (partition.own, partition.record, self._settings):
            for setting in filter(None, map(record.get, keys)):
                if value := self._ledger.take(setting, values.size if "mem" in setting.name else values.number):
                    return setting, value
                if value == 0:
                    self._ledger.note(Fate.NOT_NEEDED, "it sets nothing", setting)
        return None

    def _memory(self, partition: Partition) -> None:
        sizes: dict[str, tuple[Setting, int]] = {}
        for keys in (("maxmempernode", "maxmempercpu"), ("defmempernode", "defmempercpu"), ("defmempergpu",)):
            if found := self._nearest(partition, *keys):
                kind, _, unit = found[0].name.replace("def", "default").replace("node", "host").partition("memper")
                setting, size = found
                most = sizes.get(f"max_mem_per_{unit}", found)[1]
                if size > most:
                    self._ledger.note(Fate.CHANGED, f"it is cut to the cap of {partition.name}, {most}M", setting)
                sizes[f"{kind}_mem_per_{unit}"] = setting, min(size, most)
        if cap := sizes.get("max_mem_per_cpu"):
            text = "a job that asks for more is refused, where Slurm gave it more CPUs; it must ask for those itself"
            self._ledger.note(Fate.CHANGED, text, cap[0])
        partition.table.update({key: write_size(size) for key, (_, size) in sorted(sizes.items())})

    def _sizes(self, partition: Partition) -> None:
        ledger, record, table = self._ledger, partition.record, partition.table
        if found := self._nearest(partition, "defcpupergpu"):
            table["cpus_per_gpu"] = min(found[1], 1_000_000)
        if most := ledger.take(record.get("maxnodes"), values.number):
            table["max_hosts"] = most
        elif "maxnodes" in record and record["maxnodes"].value == "0":
            ledger.note(
                Fate.LEFT_OUT, "a job has at least one host; to stop them, set open = false", record["maxnodes"]
            )
        if cpus := ledger.take(record.get("maxcpuspernode"), values.number):
            limit = self._draft.new_table("limits", f"{partition.name}-host", record["maxcpuspernode"])
            limit.update(queues=[partition.name], per=["host"], cpus=cpus)
        if ledger.take(record.get("lln"), values.yes):
            table["host_policy"] = "spread"
        if self._hosts.weights_differ(partition.hosts):
            table["request"] = "order[-slurm_weight]"
        requeue = self._settings.get("jobrequeue")
        if ledger.take(requeue, values.yes) is False:
            table["default_on_lost"] = "fail"
            text = "this covers lost hosts; a preempted job without --no-requeue follows its preemptor's preempt_mode"
            ledger.note(Fate.CHANGED, text, requeue)
        elif requeue and requeue.value == "1":
            ledger.note(Fate.NOT_NEEDED, "jobs of sbatch are requeued by default", requeue)

    def _access(self, partition: Partition) -> None:
        """A list that cannot be read admits nobody."""
        ledger, record, table = self._ledger, partition.record, partition.table
        if "allowgroups" in record and (groups := ledger.take(record["allowgroups"], values.names)) != []:
            table["users"] = [f"@{group}" for group in groups] if groups else [NOBODY]
        if "allowaccounts" in record and (allowed := ledger.take(record["allowaccounts"], values.names)) != []:
            table["projects"] = [name.lower() for name in allowed] if allowed else [NOBODY]
        elif "denyaccounts" in record and record["denyaccounts"].value:
            denied = ledger.take(record["denyaccounts"], values.names)
            table["projects"] = [f"~{name.lower()}" for name in denied] if denied else [NOBODY]
        if ledger.take(record.get("rootonly"), values.yes):
            table["users"] = ["root"]
            ledger.note(Fate.CHANGED, "root's own jobs run only with allow_root in worker.toml", record["rootonly"])
        state = ledger.take(record.get("state"), _state)
        if state in ("down", "inactive"):
            table["open"] = False
        if state in ("drain", "inactive"):
            table["users"] = [NOBODY]
            text = "the queue's users are nobody, in place of any AllowGroups; list them again to reopen it"
            ledger.note(Fate.CHANGED, text, record["state"])

    def _tiers(self) -> None:
        given = [each.record.get("prioritytier") or each.record.get("priority") for each in self.partitions]
        for partition, setting in zip(self.partitions, given, strict=True) if any(given) else ():
            tier = self._ledger.take(setting, values.number)
            partition.table["priority"] = 1 if tier is None else tier

    def _preemption(self) -> None:
        ledger, kind = self._ledger, self._settings.get("preempttype")
        if kind is None or not kind.value.lower().endswith("partition_prio"):
            return
        victims: list[tuple[Partition, str, Setting]] = []
        for partition in self.partitions:
            cluster_wide = flags(partition.record, "preemptmode") <= {"cluster"}
            record = self._settings if cluster_wide else partition.record
            given = flags(record, "preemptmode")
            if mode := next((mode for mode in _MODES if mode in given), None):
                victims.append((partition, mode, record["preemptmode"]))
            elif given == {"off"}:
                ledger.carried(record["preemptmode"])
        for partition in self.partitions:
            tier = partition.table.get("priority", 0)
            lower = [each for each in victims if each[0].table.get("priority", 0) < tier]
            if lower := [each for each in lower if not each[0].hosts.isdisjoint(partition.hosts)]:
                ledger.carried(kind)
                self._preempts(partition, lower)
        if not any("preempts" in each.table for each in self.partitions):
            text = "no partition shares a host with a lower one that can be preempted; see a queue's preempts"
            ledger.note(Fate.NOT_NEEDED, text, kind)

    def _preempts(self, partition: Partition, victims: list[tuple[Partition, str, Setting]]) -> None:
        ledger, mode = self._ledger, min((each[1] for each in victims), key=_MODES.index)
        partition.table.update(preempts=[each[0].name for each in victims], preempt_mode=mode)
        for victim, wanted, setting in victims:
            ledger.carried(setting)
            if wanted != mode:
                text = f"{partition.name} has one preempt_mode for all its victims, so it will {mode} those of"
                ledger.note(Fate.CHANGED, f"{text} {victim.name} too; change that if need be", setting)
            if "gang" in setting.value.lower():
                ledger.note(Fate.CHANGED, "jobs are preempted, but never take turns on a CPU as with GANG", setting)
        if mode != "suspend":
            settings = [each[0].record.get("gracetime") for each in victims]
            grace = max(ledger.take(each, values.number) or 0 for each in settings)
            partition.table["preempt_grace"] = (
                write_duration(grace) if grace else self._draft.table("cluster")["kill_grace"]
            )
            if grace:
                text = f"victims of {partition.name} get TERM, script and all, and KILL {write_duration(grace)} later"
                ledger.note(Fate.CHANGED, f"{text}; see its preempt_signal and preempt_grace", *settings)


def _state(text: str) -> str:
    if text.lower() not in ("up", "down", "drain", "inactive"):
        raise Invalid("write UP, DOWN, DRAIN or INACTIVE")
    return text.lower()
