"""What clients were told, against each other and the final listing: P1, P2 and P7."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from hasched.model.jobs import ENDED
from hasched_soak.checks.dossier import CLOCK_STEP, Dossier
from hasched_soak.evidence import Call, Plan, Seen, Violation


def _issued(dossier: Dossier) -> Iterator[tuple[int, Plan, Call]]:
    for call in dossier.calls("submit"):
        if call.acknowledged:
            for id_, plan in zip(call.reply.ids, call.step.plans, strict=False):
                yield id_, plan, call


def submits_survive(dossier: Dossier) -> Iterator[Violation]:
    for id_, plan, call in _issued(dossier):
        final = dossier.finals.get(id_)
        if final is None or final.name != plan.name:
            now = f"is now {final.name}" if final else "is gone"
            detail = f"job {id_} ({plan.name}) was acknowledged by {call.controller} and {now}"
            yield Violation("P1", "lost_submit", detail, call.ended)
    for job, attempts in dossier.attempts.items():
        if job not in dossier.finals:
            task = next(iter(attempts.values()))[0]
            yield Violation("P1", "lost_dispatch", f"{task} ran, and there is no such job", task.first.time)


def _is_released(dossier: Dossier, job: int, start: float, end: float) -> bool:
    """Whether a release surely stood from `start` to `end`."""
    releases = (order for order in dossier.orders("release", job) if order.settled < start)
    stood = any(end <= dossier.stands_until(order, job, "hold") for order in releases)
    return stood and not _may_be_halted(dossier, job, start, end)


def _may_be_halted(dossier: Dossier, job: int, start: float, end: float) -> bool:
    """A job that loses its attempt while an admin has suspended it is held, until it is resumed or released."""
    undoings = (*dossier.orders("resume", job), *dossier.orders("release", job))
    undone = max((order.begun for order in undoings if order.acted and order.settled < start), default=-math.inf)
    suspensions = dossier.orders("suspend", job)
    return any(order.may_have_acted and order.begun < end and undone <= order.settled for order in suspensions)


def changes_survive(dossier: Dossier) -> Iterator[Violation]:
    for call in dossier.evidence.calls:
        step, final = call.step, dossier.finals.get(call.step.job)
        if not call.acknowledged:
            continue
        if step.op == "configure" and call.reply.version > dossier.evidence.config_version:
            detail = f"config {call.reply.version} was acknowledged; the last is {dossier.evidence.config_version}"
            yield Violation("P1", "lost_config", detail, call.ended)
        if final is None:
            continue
        if step.op == "write" and final.priority < step.value:
            detail = f"job {final.id} was given priority {step.value} and has {final.priority}"
            yield Violation("P1", "lost_update", detail, call.ended)
        if step.op == "release" and final.state == "held" and _is_released(dossier, final.id, math.inf, math.inf):
            yield Violation("P1", "lost_release", f"job {final.id} was released and is held", call.ended)
        cancelled = step.op == "cancel" and final.id in call.reply.ids and not final.is_array
        if cancelled and final.state != "cancelled" and not dossier.asked("requeue", final):
            yield Violation("P1", "lost_cancel", f"job {final.id} was cancelled and is {final.state}", call.ended)


def once_each(dossier: Dossier) -> Iterator[Violation]:
    """A plan, or an element of one, has one id, by the answers, the listing and the jobs themselves."""
    pairs = {(id_, (plan.name, -1)) for id_, plan, _ in _issued(dossier)}
    pairs |= {(final.id, (final.name, final.index or -1)) for final in dossier.evidence.finals}
    pairs |= {(task.first.job, (task.plan.name, task.first.index or -1)) for task in dossier.tasks}
    ids, owners = defaultdict(list), defaultdict(list)
    for id_, (name, index) in sorted(pairs):
        if name in dossier.plans:
            label = name if index < 0 else f"{name}[{index}]"
            ids[label].append(id_)
            owners[id_].append(label)
    for label, found in ids.items():
        if len(found) > 1:
            yield Violation("P2", "duplicate_job", f"{label} was submitted under one key and became jobs {found}")
    for id_, labels in owners.items():
        if len(labels) > 1:
            yield Violation("P2", "id_reused", f"id {id_} was issued to {' and '.join(labels)}")


def refusals_hold(dossier: Dossier) -> Iterator[Violation]:
    listed = {final.name for final in dossier.evidence.finals}
    for name, calls in dossier.submits.items():
        if name in listed and all(call.reply.outcome == "refused" for call in calls):
            yield Violation("P2", "refused_applied", f"{name} was only ever refused, and exists", calls[0].begun)
    for call in dossier.calls("submit"):
        made = [plan.name in listed for plan in call.step.plans]
        if any(made) and not all(made):
            yield Violation("P2", "partial_submit", f"only part of the request {call.step.key} exists", call.begun)
        if call.reply.status == 409:
            yield Violation("P2", "key_conflict", f"an exact repeat was refused: {call.reply.error}", call.begun)


class _Floor:
    """The highest value that had been reported before a given time."""

    def __init__(self, reports: Iterable[tuple[float, int]]) -> None:
        ordered = sorted(reports)
        self._times = [time for time, _ in ordered]
        self._highest = [0, *accumulate((value for _, value in ordered), max)]

    def before(self, time: float) -> int:
        return self._highest[bisect_left(self._times, time)]


def reads_are_fresh(dossier: Dossier) -> Iterator[Violation]:
    made: dict[int, float] = {}
    plans: dict[int, Plan] = {}
    for id_, plan, call in _issued(dossier):
        plans[id_] = plan
        made[id_] = min(call.ended, made.get(id_, call.ended))
    for id_, since in made.items():
        if reads := dossier.reads(id_):
            yield from _fresh(dossier, id_, plans[id_], since, reads)


def _fresh(dossier: Dossier, id_: int, plan: Plan, since: float, reads: list[Call]) -> Iterator[Violation]:
    seen = [(call.ended, call.reply.seen) for call in reads if call.reply.seen]
    written = [(call.ended, call.step.value) for call in dossier.calls("write", id_) if call.acknowledged]
    priority = _Floor([*written, *((time, what.priority) for time, what in seen)])
    started = [(tasks[0].first.time + CLOCK_STEP, number) for number, tasks in dossier.attempts.get(id_, {}).items()]
    attempt = _Floor([*started, *((time, what.attempt) for time, what in seen)])
    ended = _Floor((time, what.state in ENDED) for time, what in seen if not dossier.calls("requeue", id_))
    for call in reads:
        what, problem = call.reply.seen, ""
        if what is None:
            problem = "no such job" if call.begun > since else ""
        elif what.priority < priority.before(call.begun):
            problem = f"priority {what.priority} after {priority.before(call.begun)}"
        elif what.attempt < attempt.before(call.begun):
            problem = f"attempt {what.attempt} after attempt {attempt.before(call.begun)}"
        elif what.state not in ENDED and ended.before(call.begun):
            problem = f"{what.state} after its end"
        else:
            problem = _against_orders(dossier, id_, plan, call, what, attempt)
        if problem:
            yield Violation("P7", "stale_read", f"{call.controller} said of job {id_}: {problem}", call.begun)


def _against_orders(dossier: Dossier, id_: int, plan: Plan, read: Call, what: Seen, attempt: _Floor) -> str:
    if what.state == "held":
        return "held after its release" if _is_released(dossier, id_, read.begun, read.ended) else ""
    if what.state != "cancelled" and any(a < read.begun and read.ended < b for a, b in dossier.held(id_, plan)):
        return f"{what.state} while it was held"
    for order in dossier.orders("suspend", id_) if what.state == "running" else ():
        # A suspension is of one attempt, which is this one if it had begun by then.
        stands = order.settled < read.begun and read.ended < dossier.stands_until(order, id_, "resume")
        if order.acted and stands and attempt.before(order.begun) >= what.attempt:
            return "running while it was suspended"
    return ""


RULES = (submits_survive, changes_survive, once_each, refusals_hold, reads_are_fresh)
