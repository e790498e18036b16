"""Pending reasons that no amount of free room would remove.

A group with such a reason blocks nobody. A round parks it until the thing that it waits for happens, and `why` reports
the same reason, through the same functions.
"""

from collections import Counter as Tally
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hasched.core.placement import explain, limits
from hasched.core.placement.place import fits
from hasched.core.placement.search import Search, slots
from hasched.core.room import Mask
from hasched.core.shapes.catalog import Catalog, once_per_shape
from hasched.core.shapes.shape import Shape, at
from hasched.core.world.backlog import ANYTHING, HOSTS, Group, Wake
from hasched.core.world.budgets import AN_HOUR, BudgetCounter, affordable, cost
from hasched.core.world.hosts import Hosts
from hasched.core.world.world import World
from hasched.model.cluster import Reservation
from hasched.model.decisions import Reason
from hasched.model.events import SlimJob
from hasched.model.lists import takes_in
from hasched.model.periods import NEVER
from hasched.model.units import format_duration


class Wait(NamedTuple):
    """Why a group is parked, and what wakes it."""

    reason: Reason
    wake: Wake


_SAME_LIMIT = Reason("limit", "")


def search_for(world: World, group: Group, now: float, allowed: Mask | None = None) -> Search:
    """The question of whether the group's first job can start now."""
    job, ledger = group.lead, world.ledger
    if allowed is None:
        allowed = world.allowed(job, now)
    budgets = (*limits.budgets(group.counters), *affordable(group.budgets, job, now)) if group.by_place else ()
    salt = world.seed + (job.id if job.elements is None else world.backlog.ready[job.id][0][0]) * 1_000_003
    waited = now - job.submitted if now > job.submitted else 0
    return Search(ledger.catalog, ledger.room, allowed, ledger.mix, budgets, salt, waited)


@once_per_shape
def never_fits(shape: Shape, catalog: Catalog) -> Reason | None:
    search = Search(catalog, catalog.fleet.empty, catalog.fleet.everywhere, {}, least=True, ever=True)
    if fits(shape, search):
        return None
    if (upgraded := shape.if_upgraded) is None:
        return explain.never_fits(shape, search)
    return never_fits(upgraded, catalog) or _too_old(shape, upgraded, catalog)


@once_per_shape
def usable_when_idle(shape: Shape, catalog: Catalog) -> Mask:
    """The hosts on which some task of the shape could run."""
    fleet = catalog.fleet
    search = Search(catalog, fleet.empty, fleet.everywhere, {}, ever=True)
    parts = [part for option in shape.options for part in option.parts]
    able = [slots(part, search, []) >= (part.span.least if part.span.one_host else 1) for part in parts]
    mask = np.logical_or.reduce(able)
    return fleet.everywhere if mask.all() else fleet.shared_copy(mask)


def _too_old(shape: Shape, upgraded: Shape, catalog: Catalog) -> Reason:
    outdated = usable_when_idle(upgraded, catalog) & ~usable_when_idle(shape, catalog)
    hosts = catalog.fleet.listed(outdated)
    text = f"the hosts that could run it have a release that would ignore part of what it asks for; upgrade {hosts}"
    return Reason("worker_level", text, {"upgrade": hosts, "hosts": int(np.count_nonzero(outdated))})


def by_rule(world: World, group: Group, now: float, said: str = "") -> Wait | None:
    """The checks that need no look at any host. The caller needs no words for a reason that it has `said`."""
    job = group.lead
    if group.closed:
        gone = job.queue not in world.config.queues
        text = f"the queue {job.queue} " + ("no longer exists; move the job to another" if gone else "is closed")
        return Wait(Reason("queue_closed", text, {"queue": job.queue}), HOSTS)
    if group.key[-1] and (throttled := _throttle(world, job)):
        return throttled
    if job.needs.reservation and (unusable := _own_reservation(world, job, now)):
        return unusable
    if group.counters and (over := limits.exceeded(group.counters, group.shape.floor)):
        if hopeless := never_fits(group.shape, world.ledger.catalog):
            return Wait(hopeless, HOSTS)
        return Wait(_SAME_LIMIT, over[0].key) if said == "limit" else _over_limit(group, *over)
    for counter in group.budgets:
        for resource, cap in counter.caps.items():
            if (asked := cost(job, group.shape.floor.get(resource, 0))) and asked > counter.left(resource, now):
                if hopeless := never_fits(group.shape, world.ledger.catalog):
                    return Wait(hopeless, HOSTS)
                return Wait(_over_budget(group, counter, resource, now), HOSTS if asked > cap else counter.key)
    return None


def _over_budget(group: Group, counter: BudgetCounter, resource: str, now: float) -> Reason:
    job, unit = group.lead, "CPU-hours" if resource == "cpus" else "GPU-hours"
    amounts = counter.caps[resource], *counter.use(resource, now), cost(job, group.shape.floor.get(resource, 0))
    cap, used, kept, asked = (amount / AN_HOUR[resource] for amount in amounts)
    text = (
        f"{counter.label} {'is spent' if used >= cap else 'has too little left'}: {used:.6g} of {cap:.6g} {unit} used"
    )
    details: dict[str, float | int | str] = {
        "budget": counter.name,
        "unit": unit,
        "used": used,
        "kept": kept,
        "cap": cap,
    }
    if kept:
        text += f", and {kept:.6g} kept for running jobs"
    if job.time_limit is not None and used < cap:
        least = "" if group.shape.fixed else "at least "
        text += f"; the job needs {least}{asked:.6g} for its time limit of {format_duration(job.time_limit)}"
    if asked > cap:
        text += "; it cannot start until it asks for less, or the budget is raised"
    elif (until := counter.period[1]) < NEVER:
        text, details["until"] = f"{text}; a new period begins in {format_duration(until - now)}", until
    return Reason("budget", text, details)


def _budget_too_small(group: Group, idle: Search, now: float) -> Wait:
    """For a job whose size depends on its hosts, and that only a budget keeps from all of them."""
    job, within = group.lead, limits.budgets(group.counters)
    ever = fits(group.shape, replace(idle, budgets=(*within, *affordable(group.budgets, job, None))))
    for counter in group.budgets:
        for allowed in affordable((counter,), job, now):
            if not fits(group.shape, replace(idle, budgets=(within := (*within, allowed)))):
                return Wait(_over_budget(group, counter, allowed.resource, now), counter.key if ever else ANYTHING)
    raise AssertionError("the job fits within every budget")


def throttle_room(world: World, job: SlimJob) -> float:
    """How many more of its array's elements may start."""
    array_id = job.parent or job.id
    array = world.backlog.jobs.get(array_id, job)
    return array.throttle - world.runs.elements.get(array_id, 0) if array.throttle else np.inf


def _throttle(world: World, job: SlimJob) -> Wait | None:
    if throttle_room(world, job) > 0:
        return None
    array_id = job.parent or job.id
    running, most = world.runs.elements[array_id], world.backlog.jobs.get(array_id, job).throttle
    text = f"its array may run {explain.count_of(most, 'element')} at a time, and is running {running}"
    return Wait(Reason("array_throttle", text, {"running": running, "throttle": most}), ("array", str(array_id)))


def _own_reservation(world: World, job: SlimJob, now: float) -> Wait | None:
    name = job.needs.reservation
    own = world.calendar.reservations.get(name)
    if own is None or own.end <= now:
        problem = "does not exist" if own is None else "has ended"
    elif not (
        own.users and takes_in(own.users, world.config.groups.users, (job.user,), world.usage.unix_groups(job.user))
    ):
        problem = f"is not for {job.user}"
    elif now < own.start:
        text = f"its reservation {name} starts in {format_duration(own.start - now)}"
        return Wait(Reason("reserved_hosts", text, {"reservation": name, "until": own.start}), ANYTHING)
    else:
        return None
    return Wait(Reason("never_fits", f"the reservation {name} {problem}", {"clause": f"--reservation {name}"}), HOSTS)


def _over_limit(group: Group, counter: limits.Counter, resource: str, column: int = 0) -> Wait:
    asked, used, cap = (
        group.shape.floor.get(resource, 0),
        at(counter.used[resource], column),
        at(counter.caps[resource], column),
    )
    part = group.shape.options[0].parts[0]
    text = f"{counter.label} allows {explain.amount_of(resource, cap)}" + (" on a host" if counter.per_host else "")
    if asked > cap and not counter.by_place:
        text += f", and the job alone needs {explain.amount_of(resource, asked)}"
    else:
        needs = f"the job needs {explain.amount_of(resource, asked)}"
        enough = used + asked <= cap or (counter.per_host and not part.span.one_host)
        text += f"; in use: {explain.amount_of(resource, used)}; " + (
            "the rest cannot hold the job" if enough else needs
        )
    if resource == "mem" and part.assured and part.mask.any():
        text += f"; {explain.assured_memory(part, part.mask)}"
    numbers = {"used": used, "cap": cap, "asked": asked}
    details = {name: limits.plain(resource, amount) for name, amount in numbers.items()}
    return Wait(Reason("limit", text, {"limit": counter.name, "resource": resource, **details}), counter.key)


def by_prospect(world: World, group: Group, search: Search, now: float) -> Wait | None:
    """For a job that does not fit now: why it would not fit either if every other job had ended."""
    shape, fits_idle = group.shape, world.ledger.verdicts.fits_idle
    if fits_idle.known(group, search.allowed):
        return None
    idle = replace(search, room=world.ledger.fleet.empty, least=True, waited=np.inf)
    if fits(shape, idle):
        fits_idle.note(group, search.allowed)
        return None
    if hopeless := never_fits(shape, world.ledger.catalog):
        return Wait(hopeless, HOSTS)
    unlimited = replace(idle, budgets=())
    if search.budgets and fits(shape, unlimited):
        if group.budgets and fits(shape, replace(idle, budgets=limits.budgets(group.counters))):
            return _budget_too_small(group, idle, now)
        return _budget_in_the_way(group, idle)
    unreserved = world.open_to(group.lead.user)
    if search.allowed is not unreserved and fits(shape, replace(unlimited, allowed=unreserved)):
        return Wait(_reserved(world, group, now), ANYTHING)
    wake = ANYTHING if shape.volatile or world.calendar.reservations else HOSTS
    return Wait(lack(world, group, unlimited), wake)


def lack(world: World, group: Group, search: Search) -> Reason:
    return explain.lack(group.shape, search, lambda: _unavailable(world, group, search.allowed))


def _unavailable(world: World, group: Group, allowed: Mask) -> str:
    barred = ~allowed & np.logical_or.reduce([part.mask for part in group.shape.options[0].parts])
    names = [world.ledger.fleet.names[column] for column in np.flatnonzero(barred).tolist()]
    standings = [_standing(world.hosts, name, group.lead.user) for name in names]
    states = sorted(Tally(state for state, _ in standings).items())
    cause = next((f" ({name}: {why})" for name, (_, why) in zip(names, standings, strict=True) if why), "")
    verb = "is" if len(names) == 1 else "are"
    if len(states) == 1:
        return f"{verb} {states[0][0]}{cause}"
    return f"{verb} out of use ({', '.join(f'{count} {state}' for state, count in states)}){cause}"


def _standing(hosts: Hosts, name: str, user: str) -> tuple[str, str]:
    """Of a host that is not allowed: a word for it, and its own reason if it has given one."""
    state = hosts.state_of(name)
    if state == "silent" and name in hosts.paused:
        return "paused", hosts.paused[name]
    if state == "up" and user in hosts.refused.get(name, ()):
        return f"closed to {user} for now", hosts.refused[name][user]
    return "reserved" if state == "up" else state, ""


def _budget_in_the_way(group: Group, idle: Search) -> Wait:
    """The first cap that, with those before it, leaves the job no place."""
    caps = [(counter, resource) for counter in group.counters for resource in counter.caps]
    fitting = (fits(group.shape, replace(idle, budgets=idle.budgets[: n + 1])) for n in range(len(caps)))
    counter, resource = next(cap for cap, fit in zip(caps, fitting, strict=True) if not fit)
    column = 0
    if counter.per_host:
        covered = group.shape.options[0].parts[0].mask & (True if counter.hosts is None else counter.hosts)
        column = int(np.where(covered, counter.caps[resource] - counter.used[resource], -np.inf).argmax())
    return Wait(_over_limit(group, counter, resource, column).reason, ANYTHING)


def always_over_limit(group: Group, idle: Search) -> Reason | None:
    """For a job that fits the idle cluster, with counters that nothing draws on."""
    if over := limits.exceeded(group.counters, group.shape.floor):
        return _over_limit(group, *over).reason
    within = replace(idle, budgets=limits.budgets(group.counters))
    return None if fits(group.shape, within) else _budget_in_the_way(group, within).reason


def barring_reservation(world: World, group: Group, now: float) -> Reservation | None:
    wanted = np.logical_or.reduce([part.mask for option in group.shape.options for part in option.parts])
    barring = [
        each
        for each in world.calendar.in_the_way(group.lead, now)
        if (world.ledger.fleet.hosts(each.hosts) & wanted).any()
    ]
    return min(barring, key=lambda each: each.start, default=None)


def _reserved(world: World, group: Group, now: float) -> Reason:
    job = group.lead
    if (reservation := barring_reservation(world, group, now)) is None:
        name = job.needs.reservation
        return Reason("reserved_hosts", f"the hosts of its reservation {name} cannot hold it", {"reservation": name})
    return reserved_by(reservation, job, now)


def reserved_by(reservation: Reservation, job: SlimJob, now: float) -> Reason:
    name, ahead = reservation.name, reservation.start - now
    if ahead <= 0:
        text = f"its hosts are under the reservation {name} for {format_duration(reservation.end - now)} more"
    else:
        limit = (
            "it has no time limit" if job.time_limit is None else f"its time limit is {format_duration(job.time_limit)}"
        )
        text = f"it might not end before the reservation {name} starts in {format_duration(ahead)}: {limit}"
    return Reason("reserved_hosts", text, {"reservation": name, "from": reservation.start, "until": reservation.end})
