"""The limits of associations and of QoS, as `[limits]` and `[budgets]`.

A `Grp` limit covers an association with all below it, as a limit on a project does here. `MaxJobs` is handed down to
each user of each account, unless something nearer overrides it. No limit here can pick jobs by their QoS, so those of a
QoS carry over only where it stands for queues: as a partition's QoS, or as everybody's default.
"""

import math
import re

from hasched.migrate import values
from hasched.migrate.accounts import ROOT, Account, Accounts
from hasched.migrate.draft import Draft, Table
from hasched.migrate.notes import Fate, Ledger, Record, Setting
from hasched.migrate.queues import Partition
from hasched.model.errors import Invalid
from hasched.model.tomlrecords import tidy, write_duration, write_size
from hasched.model.units import parse_duration

_POOLED = {"grptres": "", "grpjobs": "jobs", "grpcpus": "cpu", "grpmemory": "mem", "grpmem": "mem"}
_PER_USER = {"maxtrespu": "", "maxtresperuser": "", "maxcpusperuser": "cpu", "maxcpuspu": "cpu"}
_PER_USER |= dict.fromkeys(("maxjobs", "maxjobspu", "maxjobsperuser"), "jobs")
_PER_ACCOUNT = {"maxtrespa": "", "maxtresperaccount": "", "maxjobspa": "jobs", "maxjobsperaccount": "jobs"}
_CAPS = {"jobs": "jobs", "cpu": "cpus", "mem": "mem", "gres/gpu": "gpus"}
_HOURS = {"cpu": "cpu_hours", "gres/gpu": "gpu_hours"}
_PERIODS = {"daily": "day", "weekly": "week", "monthly": "month", "quarterly": "quarter", "yearly": "year"}


class Limits:
    def __init__(self, settings: Record, draft: Draft, ledger: Ledger) -> None:
        self._settings, self._draft, self._ledger = settings, draft, ledger

    def carry(self, accounts: Accounts, partitions: list[Partition]) -> None:
        queues, before = {each.name for each in partitions}, len(self._draft.section("limits"))
        for account in accounts.tree.values():
            self._pooled(account.name, account.record, {"projects": [account.name]} if account.parent else {})
            self._of_users(account, queues)
        accounts_are_limited = len(self._draft.section("limits")) > before
        for name, (_, record) in accounts.qos.items():
            own = [each for each in partitions if "qos" in each.record and each.record["qos"].value.lower() == name]
            self._ledger.carried(*(each.record["qos"] for each in own))
            if name == accounts.default_qos:
                own += [each for each in partitions if "qos" not in each.record]
            if own:
                self._of_qos(name, record, own, default=name == accounts.default_qos)
            if own and accounts_are_limited:
                text = (
                    "it holds beside the limits of accounts and users, where Slurm put it in their place; see [limits]"
                )
                self._ledger.note(Fate.CHANGED, text, *map(record.get, (*_POOLED, *_PER_USER)))

    def _of_users(self, account: Account, queues: set[str]) -> None:
        here = [account.name, *(f"~{child}" for child in account.children if account.name != ROOT)]
        exempt = []
        for head, record in account.users:
            scope, queue = {"users": [head.value], "projects": here}, record.get("partition")
            if queue and queue.value not in queues:
                self._ledger.note(Fate.LEFT_OUT, "slurm.conf has no such partition; remove the line", *record.values())
                continue
            if queue:
                scope["queues"] = [queue.value]
                text = "the user may use the project in other queues too; to prevent that, set those queues' users"
                self._ledger.note(Fate.CHANGED, text, queue)
            self._pooled(f"{account.name}-{head.value}", record, scope)
            self._limit(f"{account.name}-{head.value}", record, {"maxjobs": "jobs"}, scope)
            exempt += [f"~{head.value}"] * ("maxjobs" in record and not queue)
        nearest = next((each for each in account.lineage() if "maxjobs" in each.record), None)
        if nearest and len(exempt) < len(account.users):
            scope = {"projects": here, "per": ["user"]} | ({"users": exempt} if exempt else {})
            self._limit(f"{account.name}-each", nearest.record, {"maxjobs": "jobs"}, scope)

    def _of_qos(self, name: str, record: Record, partitions: list[Partition], *, default: bool) -> None:
        scope = {"queues": [each.name for each in partitions]}
        self._pooled(f"qos-{name}", record, scope)
        self._limit(f"qos-{name}-user", record, _PER_USER, scope | {"per": ["user"]})
        self._limit(f"qos-{name}-project", record, _PER_ACCOUNT, scope | {"per": ["project"]})
        wall = record.get("maxwalldurationperjob") or record.get("maxwall")
        if seconds := self._ledger.take(wall, values.duration):
            for partition in partitions:
                for key in {"max_time"} | ({"default_time"} & partition.table.keys()):
                    given = parse_duration(str(partition.table[key])) if key in partition.table else seconds
                    partition.table[key] = write_duration(min(given, seconds))
            self._ledger.note(Fate.CHANGED, "its queues' max_time is the lesser of this and their MaxTime", wall)
        if default:
            text = f"it holds for all jobs in {', '.join(scope['queues'])}, whatever their QoS; give others a queue"
            limits = (record.get(key) for key in (*_POOLED, *_PER_USER, *_PER_ACCOUNT))
            self._ledger.note(Fate.CHANGED, text, wall, *limits)

    def _pooled(self, name: str, record: Record, scope: Table) -> None:
        self._limit(name, record, _POOLED, scope)
        for key, only in (("grptresmins", ""), ("grpcpumins", "cpu")):
            if minutes := self._amounts(record.get(key), only, _HOURS):
                budget = self._draft.new_table("budgets", name, record[key])
                budget.update(scope | {unit: tidy(round(count / 60, 2)) for unit, count in minutes.items()})
                budget["period"] = self._period(record[key])

    def _limit(self, name: str, record: Record, keys: dict[str, str], scope: Table) -> None:
        caps: Table = {}
        for key, only in keys.items():
            caps |= self._amounts(record.get(key), only, _CAPS | self._draft.resources)
        if caps:
            limit = self._draft.new_table("limits", name, next(filter(None, map(record.get, keys))))
            limit.update(scope | caps | ({"mem": write_size(caps["mem"])} if "mem" in caps else {}))

    def _amounts(self, setting: Setting | None, only: str, ours: dict[str, str]) -> dict[str, int]:
        """By our names. A setting has a list such as `cpu=4,mem=8G`, or with `only` the amount of that."""
        given = self._ledger.take(setting, lambda text: _tres(f"{only}={text}" if only else text)) or {}
        if others := [name for name in given if name not in ours]:
            text = f"{', '.join(others)} cannot be capped this way, though the rest is; cap CPUs or GPUs instead"
            self._ledger.note(Fate.LEFT_OUT, text, setting)
        return {ours[name]: count for name, count in given.items() if name in ours}

    def _period(self, setting: Setting) -> str:
        reset = self._settings.get("priorityusageresetperiod")
        life = parse_duration(str(self._draft.table("scheduler").get("half_life", "7d")))
        if reset and (period := _PERIODS.get(reset.value.lower())):
            text = "each budget's period is this, in UTC and with weeks from Monday; fair-share usage is never reset"
            self._ledger.note(Fate.CHANGED, text, reset)
        elif life >= values.LONGEST_TIME:
            period = "ever"
        else:
            # Usage that decays with this half-life allows the same steady rate as a budget for this period.
            period = f"{math.ceil(life / math.log(2) / 3600)}h"
        text = f"the budget starts unspent and does not decay; its period is {period}; check [budgets]"
        self._ledger.note(Fate.CHANGED, text, setting)
        return period


def _tres(text: str) -> dict[str, int]:
    """Without those that -1 clears."""
    found = [re.fullmatch(r"([^=]+)=(.+)", word) for word in values.words(text.lower())]
    if not all(found):
        raise Invalid("write it like cpu=64,mem=256G,gres/gpu=4")
    given = {each[1]: each[2] for each in found if each and each[2] not in ("-1", "unlimited")}
    return {name: (values.size if name == "mem" else values.amount)(count) for name, count in given.items()}
