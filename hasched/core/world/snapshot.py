"""Saves a world as JSON, and loads it again.

Only what no event could say again is stored as it is: tentative decisions, and what each group last said or is parked
on. The rest goes back in through the events' own path, and arrays, counters and pickers are rebuilt from it.
"""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from hasched.core.plugins import Plugins
from hasched.core.world.backlog import Wake
from hasched.core.world.intake import Rotation
from hasched.core.world.pace import Pace
from hasched.core.world.runs import Run
from hasched.core.world.world import World
from hasched.model.cluster import FairUsage, Reservation, Value, Worker
from hasched.model.config import Config
from hasched.model.errors import Invalid
from hasched.model.events import Culprit, SlimJob
from hasched.model.jobs import Ranges

FORMAT = 1
K = TypeVar("K", int, str)
V = TypeVar("V")


class _Header(Struct):
    format: int


class _SavedGroup(Struct, array_like=True):
    lead: int
    said: str
    parked: Wake | None
    behind: tuple[int, float | None] | None
    owed: int = 0
    effort: float = 0
    fresh: bool = False


class _Saved(_Header):
    seed: int
    config: Config
    config_version: int
    picker_broken: bool
    workers: list[Worker]
    silent: list[str]
    values: dict[str, dict[str, Value]]
    gauges: list[str]
    capacities_sent: dict[str, dict[str, float]]
    reservations: list[Reservation]
    usage: list[FairUsage]
    runs: list[Run]
    jobs: list[SlimJob]
    ready: dict[int, Ranges]
    deferred: list[int]
    groups: list[_SavedGroup]
    pace: Pace
    paused: dict[str, str] = {}
    refused: dict[str, dict[str, str]] = {}
    rotations: dict[str, Rotation] = {}
    culprits: tuple[Culprit, ...] = ()
    uncompiled: bool = False


def _by_key(table: Mapping[K, V]) -> list[V]:
    return [table[key] for key in sorted(table)]


def save(world: World) -> bytes:
    backlog = world.backlog
    groups = {
        group.lead.id: _SavedGroup(
            group.lead.id, group.said, group.parked, group.behind, group.owed, group.effort, group.fresh
        )
        for group in backlog.groups.values()
        if group.said or group.parked or group.effort or group.fresh
    }
    saved = _Saved(
        FORMAT,
        world.seed,
        world.config,
        world.config_version,
        world.lineup.broken,
        _by_key(world.hosts.workers),
        sorted(world.hosts.silent),
        dict(world.hosts.values),
        sorted(world.hosts.gauges),
        dict(world.capacities.sent),
        _by_key(world.calendar.reservations),
        [usage for users in _by_key(world.usage.ended) for usage in _by_key(users)],
        [msgspec.structs.replace(run, charged=()) for run in _by_key(world.runs.by_id)],
        _by_key(backlog.jobs),
        dict(sorted(backlog.ready.items())),
        sorted(backlog.deferred),
        _by_key(groups),
        world.pace,
        dict(sorted(world.hosts.paused.items())),
        dict(sorted(world.hosts.refused.items())),
        dict(sorted(backlog.intake.rotations.items())),
        backlog.culprits,
        backlog.uncompiled,
    )
    return msgspec.json.encode(saved)


def load(data: bytes, plugins: Plugins, caching: bool) -> World:
    try:
        if (found := msgspec.json.decode(data, type=_Header).format) != FORMAT:
            raise Invalid(
                f"the scheduler snapshot has format {found}, and this release reads {FORMAT}; upgrade hasched"
            )
        saved = msgspec.json.decode(data, type=_Saved)
    except msgspec.MsgspecError as error:
        raise Invalid(f"the scheduler snapshot is damaged: {error}") from None
    world = World(saved.seed, plugins, caching)
    world.configure(saved.config, saved.config_version, saved.picker_broken)
    _load_hosts(world, saved)
    for usage in saved.usage:
        world.usage.record(usage)
    for run in saved.runs:
        world.add_run(run)
    _load_backlog(world, saved)
    world.pace.restore(saved.pace)
    world.build()
    return world


def _load_hosts(world: World, saved: _Saved) -> None:
    for worker in saved.workers:
        world.put_worker(worker)
    silent = set(saved.silent)
    for host in sorted({*silent, *saved.paused, *saved.refused}):
        world.set_silent(host, host in silent, saved.paused.get(host, ""), saved.refused.get(host, {}))
    world.hosts.add_gauges(set(saved.gauges), "the scheduler snapshot")
    for host, values in saved.values.items():
        world.set_values(host, values)
    world.capacities.mark_sent(saved.capacities_sent)
    for reservation in saved.reservations:
        world.put_reservation(reservation)


def _load_backlog(world: World, saved: _Saved) -> None:
    backlog, deferred = world.backlog, set(saved.deferred)
    for job in saved.jobs:
        backlog.add(job, saved.ready.get(job.id), due=job.id not in deferred)
    for each_group in backlog.groups.values():
        backlog.set_effort(each_group, 0)
    backlog.intake.rotations, backlog.culprits = saved.rotations, saved.culprits
    backlog.uncompiled = saved.uncompiled
    for each in saved.groups:
        if (lead := backlog.jobs.get(each.lead)) is None or (group := backlog.group_of(lead)) is None:
            raise Invalid(f"the scheduler snapshot is damaged: job {each.lead} leads a group, and is not pending")
        group.said, group.behind, group.owed = each.said, each.behind, each.owed
        backlog.set_effort(group, each.effort, each.fresh)
        if each.parked:
            backlog.park(group, each.parked)
