"""Says in words, with the numbers, why a shape has no place in a room."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hasched.core.placement.limits import plain
from hasched.core.placement.place import place_option
from hasched.core.placement.search import UNAVAILABLE, Search, budgets_of, checks
from hasched.core.room import CPUS, IDLE_CARDS, MEM, PERCENT, Mask
from hasched.core.shapes.shape import Part, Shape, ShapeOption
from hasched.model.decisions import Reason
from hasched.model.units import format_size

_COUNTS = ("jobs", "tasks")
_NOUNS = {"cpus": "CPUs", "mem": "memory", "gpus": "GPUs"}


class Sieve(NamedTuple):
    """What the checks made of the hosts, for one part."""

    turned_away: dict[str, int]
    """Each host counts under the first check that it failed."""
    left: int
    tasks: int
    """What the hosts that are left have room for."""
    alive: Mask
    eligible: Mask
    """The hosts that failed nothing but for lack of room."""


def count_of(number: float, noun: str) -> str:
    return f"{number:.10g} {noun}{'' if number == 1 else 's'}"


def amount_of(resource: str, amount: float) -> str:
    """From the whole numbers that rooms and counters hold."""
    value = plain(resource, amount)
    if resource == "mem":
        return f"{format_size(value)} of memory"
    noun = {"cpus": "CPU", "gpus": "GPU", "jobs": "job", "tasks": "task"}.get(resource)
    return count_of(value, noun) if noun else f"{value:.10g} {resource}"


def sift(option: ShapeOption, part: Part, search: Search, at_least: int = 1, among: Mask | None = None) -> Sieve:
    """A host is turned away where it has room for fewer tasks than `at_least`."""
    alive = eligible = search.catalog.fleet.everywhere if among is None else among
    left, turned_away, tasks = int(np.count_nonzero(alive)), dict[str, int](), np.asarray(part.span.most)
    budgets = budgets_of(option, search) if search.budgets or option.shared else []
    for label, passed in (*part.filters, *checks(part, search, budgets)):
        if passed.dtype == bool:
            alive, eligible = np.logical_and(alive, passed), np.logical_and(eligible, passed)
        else:
            alive, tasks = alive & (passed >= at_least), np.minimum(tasks, passed)
        if (now_left := np.count_nonzero(alive)) < left:
            turned_away[label] = turned_away.get(label, 0) + int(left - now_left)
            left = int(now_left)
    room_for = int(np.minimum(tasks, part.span.tile or np.inf)[alive].sum()) if left else 0
    return Sieve(turned_away, left, room_for, alive, eligible)


def _failing_part(option: ShapeOption, search: Search) -> Part:
    if len(option.parts) > 1:
        for part in option.parts:
            if place_option(ShapeOption(0, [part], 0), search) is None:
                return part
    return option.parts[0]


def _wants(option: ShapeOption) -> str:
    names = dict.fromkeys(("cpus", "mem", "gpus", *option.floor))
    asked = [amount_of(name, option.floor[name]) for name in names if option.floor.get(name) and name not in _COUNTS]
    first, tasks = option.parts[0], option.floor["tasks"]
    clauses = " ".join(filter(None, (first.span.label, f"same[{':'.join(first.same)}]" if first.same else "")))
    where = f" ({clauses})" if clauses and len(option.parts) == 1 else ""
    whole = " on whole hosts" if first.needs.exclusive else ""
    return ", ".join(asked) + (f" for {count_of(tasks, 'task')}" if tasks > 1 else "") + whole + where


def _refusals(sieve: Sieve, part: Part, free: str, unavailable: str = "") -> str:
    phrases = []
    for label, count in sieve.turned_away.items():
        if label == UNAVAILABLE:
            phrases.append(f"{count} {unavailable}")
        elif label in _NOUNS or label in part.costs or label in part.shared:
            phrases.append(f"{count} {'lacks' if count == 1 else 'lack'} enough {free}{_NOUNS.get(label, label)}")
        else:
            phrases.append(f"{count} {'is' if count == 1 else 'are'} ruled out by {label}")
    if sieve.left:
        phrases.append(f"{sieve.left} {'has' if sieve.left == 1 else 'have'} room for {count_of(sieve.tasks, 'task')}")
    return f"of {count_of(len(sieve.eligible), 'host')}, " + ", ".join(phrases)


def _numbers(sieve: Sieve) -> dict[str, float | int | str]:
    return {"hosts": len(sieve.eligible), **{f"turned_away.{label}": n for label, n in sieve.turned_away.items()}}


def _short_pool(option: ShapeOption, search: Search) -> str | None:
    return next((name for name in option.shared if option.floor[name] > search.room.shared[name]), None)


def _clause(label: str, part: Part) -> str:
    """A check in the words of the request."""
    cost = part.costs.get(label)
    if label == "cpus":
        return "--exclusive" if part.needs.exclusive and part.cpus == 1 else f"-c {part.cpus}"
    if label == "gpus" and part.gpus:
        memory = f" with {format_size(part.gpus.mem_mb)} of memory" if part.gpus.mem_mb else ""
        return f"--gpus {part.ask(1).cards}{memory}"
    if label == "mem" and cost and cost.uniform:
        return f"memory {format_size(cost.on(0, 1, True))}"
    return f"rusage[{label}]" if cost else label


def never_fits(shape: Shape, search: Search) -> Reason:
    """`search` is of the empty room. The clause named is the one that turned the last host away."""
    if not search.catalog.fleet.size:
        return Reason("never_fits", "no worker has joined the cluster yet", {"clause": "", "hosts": 0})
    if shape.error:
        return Reason("never_fits", f"no known host can run it: {shape.error}", {"clause": shape.error})
    option = shape.options[0]
    others = " (nor do its other alternatives)" if len(shape.options) > 1 else ""
    if name := _short_pool(option, search):
        total = plain(name, search.room.shared[name])
        text = f"rusage[{name}] never fits{others}: it needs {amount_of(name, option.floor[name])}, of {total:g} in all"
        return Reason("never_fits", text, {"clause": f"rusage[{name}]", "total": total})
    part = _failing_part(option, search)
    sieve = sift(option, part, search)
    if not sieve.left:
        clause = _clause(list(sieve.turned_away)[-1], part)
    elif part.anchors and sieve.tasks >= part.span.least:
        clause = "the required hosts"
    elif part.span.label:
        clause = part.span.label
    elif sieve.tasks < part.span.least:
        clause = f"-n {part.span.least}"
    else:
        clause = f"same[{':'.join(part.same)}]" if part.same else "the request as a whole"
    text = f"no known host can satisfy {clause}{others}: it needs {_wants(option)}; {_refusals(sieve, part, '')}"
    if 0 < sieve.left < part.span.hosts:
        hosts = count_of(len(sieve.eligible), "host")
        text = (
            f"{clause} never fits{others}: it needs {part.span.hosts} hosts, and {sieve.left} of {hosts} could run it"
        )
    return Reason("never_fits", text, {"clause": clause, **_numbers(sieve)})


def lack(shape: Shape, search: Search, unavailable: Callable[[], str]) -> Reason:
    """`unavailable` words what keeps the job from the hosts that the search does not allow."""
    options = [option for option in shape.options if option.delay <= search.waited] or shape.options
    option = options[0]
    if name := _short_pool(option, search):
        free, total = (plain(name, room.shared[name]) for room in (search.room, search.catalog.fleet.empty))
        text = f"waiting for {amount_of(name, option.floor[name])}: {max(free, 0):g} of {total:g} free"
        asked = plain(name, option.floor[name])
        return Reason("resources", text, {"resource": name, "asked": asked, "free": free, "total": total})
    part = _failing_part(option, search)
    sieve = sift(option, part, search, part.span.least_on_host)
    refusals = _refusals(sieve, part, "free ", unavailable() if UNAVAILABLE in sieve.turned_away else "")
    if short_of_memory := _lacks_assured_memory(part, search, sieve):
        refusals += f"; {assured_memory(part, sieve.eligible)}"
    if len(options) < len(shape.options):
        refusals += "; a further alternative applies later"
    if missing := [search.catalog.fleet.names[column] for column in part.anchors if not sieve.alive[column]]:
        text = f"waiting for its required host {missing[0]}: it needs {_wants(option)}; {refusals}"
        return Reason("resources", text, {"host": missing[0], **_numbers(sieve)})
    if not short_of_memory and _scattered(option, part, search, sieve):
        text = f"enough is free in all, but not together: it needs {_wants(option)}; {refusals}"
        return Reason("fragmented", text, _numbers(sieve))
    return Reason("resources", f"waiting for {_wants(option)}: {refusals}", _numbers(sieve))


def _lacks_assured_memory(part: Part, search: Search, sieve: Sieve) -> bool:
    """Whether some host has the CPUs for more of its tasks than it has their part of the memory for."""
    if part.assured is None:
        return False
    free = search.room.free
    by_cpus = np.minimum(part.costs["cpus"].tasks_within(free[CPUS]), part.span.most)
    short = (part.assured.tasks_within(free[MEM]) < by_cpus) & (by_cpus >= part.span.least_on_host)
    return bool((short & sieve.eligible).any())


def assured_memory(part: Part, hosts: Mask) -> str:
    assert part.assured
    amounts = np.broadcast_to(np.maximum(part.assured.per_task, part.assured.per_host), hosts.shape)[hosts]
    sizes = dict.fromkeys(format_size(size) for size in (amounts.min(), amounts.max()))
    each = " a task" if part.span.most > 1 and not part.needs.exclusive else ""
    return (
        f"it names no memory, so it needs its CPUs' part of the host's, {' to '.join(sizes)}{each} "
        "(--mem asks for less)"
    )


def _scattered(option: ShapeOption, part: Part, search: Search, sieve: Sieve) -> bool:
    room, hosts = search.room, sieve.eligible
    if room.cpus < option.floor["cpus"] or any(label.startswith("limit ") for label in sieve.turned_away):
        return False
    rows = {name: room.free[cost.row] for name, cost in part.costs.items()}
    if part.gpus:
        rows["gpus"] = room.free[IDLE_CARDS] * 100 if part.gpus.exclusive else np.maximum(room.cards[PERCENT], 0).sum(0)
    if part.needs.exclusive or not all(cost.uniform or cost is part.assured for cost in part.costs.values()):
        return False
    several = np.count_nonzero(hosts & (room.free[CPUS] > 0)) > 1 or bool(part.gpus and not part.gpus.exclusive)
    return bool(several and all(np.maximum(free[hosts], 0).sum() >= option.floor[name] for name, free in rows.items()))
