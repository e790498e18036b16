"""Nodes with `State=CLOUD`, as host pools: one for each set of nodes that are alike and in the same partitions.

Slurm's programs are never named in the config. They start machines that run slurmd, and while both schedulers run,
`SuspendProgram` would switch off a machine that has Slurm's jobs. For the same reason a pool's hosts get names of their
own. The nodes stay in `[hosts]` and in the queues under Slurm's names, for the simulator.
"""

import re

from hasched.migrate import values
from hasched.migrate.draft import Draft
from hasched.migrate.hosts import CloudHost
from hasched.migrate.notes import Fate, Ledger, Record
from hasched.migrate.queues import Partition
from hasched.model.hostpools import LONGEST_TIMEOUT, MAX_HOSTS
from hasched.model.tomlrecords import write_duration, write_size

START, STOP = "/etc/hasched/start-host", "/etc/hasched/stop-host"
_MAX_CPUS, _MAX_GPUS = 1_000_000, 64


def carry_pools(
    settings: Record, cloud: dict[str, CloudHost], partitions: list[Partition], draft: Draft, ledger: Ledger
) -> None:
    queues_of: dict[str, list[int]] = {name: [] for name in cloud}
    for number, partition in enumerate(partitions):
        for name in partition.hosts & cloud.keys():
            queues_of[name].append(number)
    alike: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, host in cloud.items():
        alike.setdefault((repr(host.table), tuple(queues_of[name])), []).append(name)
    left = MAX_HOSTS
    for (_, numbers), names in alike.items():
        host, own = cloud[names[0]], [partitions[number] for number in numbers]
        states = {cloud[name].state: None for name in names}
        if len(names) > left or host.table["attributes"]["slurm_cpus"] > _MAX_CPUS or host.gpus.total() > _MAX_GPUS:
            text = f"pools have {MAX_HOSTS:,} hosts in all, each with up to {_MAX_GPUS} GPUs; add a smaller one"
            ledger.note(Fate.LEFT_OUT, text, *states)
            continue
        left -= len(names)
        pool = _free_name(names[0], draft)
        _describe(pool, host, len(names), draft)
        _time(pool, [each.record for each in own], settings, draft, ledger)
        for partition in own:
            if "hosts" in partition.table:
                partition.table["hosts"].append(f"{pool}-*")
        text = f"pools.{pool} stands for them, from {pool}-1 up; write {START} and {STOP} (docs/operators/pools.md)"
        ledger.note(Fate.CHANGED, text, *states)
    if draft.section("pools"):
        text = (
            f"it is not run; write {START} after it, to make one machine, $HASCHED_HOST, that runs "
            "'hasched join --run' with HASCHED_JOIN_URLS and HASCHED_JOIN_TOKEN"
        )
        ledger.note(Fate.CHANGED, text, settings.get("resumeprogram"))
        text = f"it is not run; write {STOP} after it, to remove $HASCHED_HOST, and to succeed where there is none"
        ledger.note(Fate.CHANGED, text, settings.get("suspendprogram"))


def _free_name(host: str, draft: Draft) -> str:
    """None begins with another and a dash, so that `NAME-*` is the hosts of one pool."""
    stem = found[0] if (found := re.match(r"[A-Za-z]{1,40}", host)) else "cloud"
    taken, count = draft.section("pools"), 1
    while (name := f"{stem}-pool{count if count > 1 else ''}") in taken:
        count += 1
    return name


def _describe(pool: str, host: CloudHost, count: int, draft: Draft) -> None:
    attributes, models = host.table["attributes"], list(+host.gpus)
    offer = {
        "cpus": attributes["slurm_cpus"],
        "mem": "slurm_mem" in attributes and write_size(attributes["slurm_mem"]),
        "gpus": host.gpus.total(),
        "gpu_model": len(models) == 1 and models[0],
        "tags": host.table["tags"],
    }
    table = draft.table("pools", pool, origin=host.state)
    table.update({key: value for key, value in offer.items() if value}, max=count, start=[START], stop=[STOP])
    traits = draft.table("hosts", f"{pool}-*")
    traits.update({"attributes": {"slurm_weight": attributes["slurm_weight"]}} if "slurm_weight" in attributes else {})
    traits.update({"resources": host.table["resources"]} if host.table["resources"] else {})


def _time(pool: str, partitions: list[Record], settings: Record, draft: Draft, ledger: Ledger) -> None:
    """As in Slurm, the highest of its partitions' values counts, and else the cluster's."""
    table = draft.table("pools", pool)
    for theirs, ours, longest in (
        ("suspendtime", "idle_after", values.LONGEST_TIME),
        ("resumetimeout", "join_timeout", LONGEST_TIMEOUT),
    ):
        given = [record.get(theirs) for record in partitions if theirs in record] or [settings.get(theirs)]
        if times := [seconds for each in given if (seconds := ledger.take(each, _seconds)) is not None]:
            table[ours] = write_duration(min(max(*times, 1), longest))
            if max(times) > longest:
                ledger.note(Fate.CHANGED, f"a pool's {ours} is at most {table[ours]}", *given)
        ledger.carried(settings.get(theirs))


def _seconds(text: str) -> float:
    return float("inf") if text.lower() in ("-1", "none", "infinite", "unlimited") else values.number(text)
