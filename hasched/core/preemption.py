"""Choosing the least that must go for a job of a preempting queue to fit.

The question is asked of the room as it will be once the jobs already on their way out have gone, and less what has
been promised to other such jobs. So a need that is being met preempts nothing more.
"""

from collections.abc import Callable
from typing import NamedTuple

from hasched.core.backfill import Releases, charge_run, runs_in_the_way, usable_hosts
from hasched.core.placement import fits, place
from hasched.core.room import Room
from hasched.core.search import Search
from hasched.core.shapes import Shape
from hasched.core.world import Run, World
from hasched.model.config import Config, covers
from hasched.model.jobs import Allocation, Needs, Share

MAX_SINGLES = 32
"""How many victims are tried alone, against a set of smaller ones."""
MAX_VICTIMS = 1000
_NO_NEEDS = Needs()


class Eviction(NamedTuple):
    victims: list[Run]
    allocation: Allocation


def prey_of(config: Config, queue_name: str) -> dict[str, int]:
    """The queues that this one may preempt, with their priorities."""
    queue = config.queues[queue_name]
    return {
        name: other.priority
        for name, other in config.queues.items()
        if queue.preempts and other.priority < queue.priority and covers(queue.preempts, config.groups.queues, name)
    }


def cpus_of(run: Run) -> tuple[Share, ...]:
    """What suspension frees, and resumption takes back."""
    return tuple(Share(share.host, share.tasks, share.cpus, cores=share.cores) for share in run.allocation.shares)


def charge_cpus(room: Room, run: Run, sign: int) -> None:
    room.charge(cpus_of(run), {}, _NO_NEEDS, sign)


def room_soon(world: World) -> Room:
    room = world.room.copy()
    for run in world.special.values():
        if run.stopping:
            charge_run(room, run, -1)
        elif run.leaving and not run.suspended:
            charge_cpus(room, run, -1)
    return room


def _size(run: Run) -> tuple[int, int]:
    shares = run.allocation.shares
    return sum(use.percent for share in shares for use in share.gpus), sum(share.cpus for share in shares)


def candidates(world: World, shape: Shape, search: Search, prey: dict[str, int], suspend: bool) -> list[Run]:
    """The lowest queue first, then the smallest, then the one that has run least."""
    runs = [
        run
        for run in runs_in_the_way(world, shape, usable_hosts(world, shape, search.allowed))
        if run.job.queue in prey and not (run.id in world.unconfirmed or run.stopping or (suspend and run.suspended))
    ]
    return sorted(runs, key=lambda run: (prey[run.job.queue], _size(run), -run.started, -run.id))


def evict(shape: Shape, search: Search, runs: list[Run], prey: dict[str, int], suspend: bool) -> Eviction | None:
    """`search.room` is left as it was. There are no victims where the job fits it already."""
    if placed := place(shape, search):
        return Eviction([], placed[0])
    charge = charge_cpus if suspend else charge_run
    soon = search.room
    try:
        search.room = soon.copy()
        victims = _fewest(shape, search, runs, charge)
        if victims is None or len(victims) > MAX_VICTIMS:
            return None
        search.room = soon.copy()
        victims = _single(shape, search, runs, victims, prey, charge) or victims
        for run in victims:
            charge(search.room, run, -1)
        placed = place(shape, search)
        return placed and Eviction(victims, placed[0])
    finally:
        search.room = soon


def _fewest(
    shape: Shape, search: Search, runs: list[Run], charge: Callable[[Room, Run, int], None]
) -> list[Run] | None:
    """Releases in order until the job fits, then spares every victim that it fits without, the dearest first."""
    releases = Releases(search.room, iter(runs), charge)
    if not releases.until_fits(shape, search) or (placed := place(shape, search)) is None:
        return None
    hosts, shared = {share.host for share in placed[0].shares}, placed[0].shared
    suspects = []
    for run in reversed(releases.seen[: releases.count]):
        if any(share.host in hosts for share in run.held) or not shared.keys().isdisjoint(run.allocation.shared):
            suspects.append(run)
        else:
            charge(search.room, run, 1)
    victims = []
    for run in suspects:
        charge(search.room, run, 1)
        if not fits(shape, search):
            charge(search.room, run, -1)
            victims.append(run)
        if len(victims) > MAX_VICTIMS:
            break
    return victims


def _single(
    shape: Shape,
    search: Search,
    runs: list[Run],
    victims: list[Run],
    prey: dict[str, int],
    charge: Callable[[Room, Run, int], None],
) -> list[Run] | None:
    """One victim that does as well as several, is no larger than they are together, and is of no higher a queue."""
    if len(victims) < 2:
        return None
    total = tuple(map(sum, zip(*map(_size, victims), strict=True)))
    largest, highest = max(map(_size, victims)), max(prey[run.job.queue] for run in victims)
    worth = [run for run in runs if prey[run.job.queue] <= highest and largest < _size(run) <= total]
    for run in worth[:MAX_SINGLES]:
        charge(search.room, run, -1)
        enough = fits(shape, search)
        charge(search.room, run, 1)
        if enough:
            return [run]
    return None
