"""The evidence, indexed by job and attempt, with what it shows of the times at which orders stood."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hasched.model.jobs import ENDED
from hasched_soak.evidence import Call, Evidence, Fault, Final, FinalAttempt, Mark, Op, Plan

Span = tuple[float, float]

CLOCK_STEP = 0.02
"""Marks carry the time in hundredths of a second, and err only backwards."""


class Order(NamedTuple):
    """All the tries of one request about one job. If it took effect, it did so between `begun` and `settled`."""

    begun: float
    settled: float
    acted: bool
    """Its answer names the job as changed."""
    may_have_acted: bool


@dataclass(slots=True, eq=False)
class SeenTask:
    """One process of an attempt, which surely lived from its first mark to its last."""

    plan: Plan
    first: Mark
    last: Mark
    first_at: int
    """This and `last_at` are positions among all the marks."""
    last_at: int
    starts: int = 0
    code: int | None = None
    marks: list[Mark] = field(default_factory=list)

    @property
    def lived(self) -> float:
        return self.last.time - self.first.time

    @property
    def signals(self) -> list[Mark]:
        return [mark for mark in self.marks if mark.kind == "signal"]

    def __str__(self) -> str:
        return f"job {self.first.job} attempt {self.first.attempt} on {self.first.host}"


def merged(faults: Iterable[Fault], slack: float) -> list[Span]:
    """The periods in which any of the faults, or its aftermath, was at work."""
    spans: list[Span] = []
    for start, end in sorted((fault.start, fault.end + slack) for fault in faults):
        if spans and start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(spans[-1][1], end))
        else:
            spans.append((start, end))
    return spans


class Dossier:
    """Answers the rules' questions about a run: what ran, what was ordered, and who was in touch, and when.

    The evidence gives the time of an effect only as lying between a request and its answer. So a period has two
    forms: that in which something surely stood, to accuse with, and that in which it may have, to excuse with.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.site = evidence, evidence.site
        self.plans: dict[str, Plan] = {}
        self.submits: dict[str, list[Call]] = defaultdict(list)
        """By the name of the plan."""
        self._calls: dict[tuple[Op, int], list[Call]] = defaultdict(list)
        for call in evidence.calls:
            self._calls[call.step.op, call.step.job].append(call)
            for plan in call.step.plans:
                self.plans[plan.name] = plan
                self.submits[plan.name].append(call)
        self.finals = {final.id: final for final in evidence.finals}
        self.elements: dict[int, list[int]] = defaultdict(list)
        for final in evidence.finals:
            if final.parent:
                self.elements[final.parent].append(final.id)
        self.tasks = self._tasks()
        self.attempts: dict[int, dict[int, list[SeenTask]]] = defaultdict(dict)
        for task in self.tasks:
            self.attempts[task.first.job].setdefault(task.first.attempt, []).append(task)
        self._out_of_touch = {host: merged(self._between(host), self.site.slack) for host in self.site.workers}

    def _tasks(self) -> list[SeenTask]:
        tasks: dict[tuple[str, int, int, int, str], SeenTask] = {}
        for at, mark in enumerate(self.evidence.marks):
            if plan := self.plans.get(mark.name):
                key = (mark.name, mark.job, mark.attempt, mark.rank, mark.host)
                task = tasks.get(key) or tasks.setdefault(key, SeenTask(plan, mark, mark, at, at))
                task.last, task.last_at = mark, at
                task.marks.append(mark)
                task.starts += mark.kind == "start"
                task.code = mark.code if mark.kind == "end" else task.code
        return list(tasks.values())

    def _between(self, host: str) -> list[Fault]:
        """The faults that may come between the log and the host's keeper."""
        return [
            fault
            for fault in self.evidence.faults
            if fault.control or host in fault.cuts + fault.destroys or (fault.kind, fault.target) == ("disk-full", host)
        ]

    def calls(self, op: Op, job: int = 0) -> list[Call]:
        return self._calls.get((op, job), [])

    def reads(self, job: int) -> list[Call]:
        return [call for call in (*self.calls("read", job), *self.calls("list", job)) if call.acknowledged]

    def asked(self, op: Op, final: Final) -> int:
        """How many requests of a kind may have reached the job, alone or through its array."""
        own = sum(order.may_have_acted or final.is_array for order in self.orders(op, final.id))
        return own + (len(self.orders(op, final.parent)) if final.parent else 0)

    def orders(self, op: Op, job: int) -> list[Order]:
        tries: dict[str, list[Call]] = {}
        for call in self.calls(op, job):
            if call.reply.outcome != "refused":
                tries.setdefault(call.step.key, []).append(call)
        orders = []
        for calls in tries.values():
            answers = [call for call in calls if call.acknowledged]
            acted = any(job in call.reply.ids for call in answers)
            settled = min((call.ended for call in answers), default=math.inf)
            orders.append(Order(min(call.begun for call in calls), settled, acted, acted or not answers))
        return orders

    def stands_until(self, order: Order, job: int, *undoings: Op) -> float:
        """The earliest time at which a request of those kinds may have undone the order."""
        others = (other for op in undoings for other in self.orders(op, job))
        return min((other.begun for other in others if other.settled >= order.begun), default=math.inf)

    def held(self, job: int, plan: Plan) -> list[Span]:
        """The periods in which the job was surely held, or cancelled. A requeue of a cancelled job lifts its hold."""
        holds = [order for order in self.orders("hold", job) if order.acted]
        holds += [Order(-math.inf, -math.inf, True, True)] * plan.hold
        return [(order.settled, self.stands_until(order, job, "release", "requeue")) for order in holds]

    def maybe_suspended(self, job: int, number: int) -> list[Span]:
        """A resumed attempt waits for its CPUs, so only a read that shows it running ends such a period."""
        spans = []
        for order in self.orders("suspend", job):
            if order.may_have_acted:
                later = ((call.ended, call.reply.seen) for call in self.reads(job) if call.begun > order.settled)
                ends = (time for time, seen in later if seen and (seen.state, seen.attempt) == ("running", number))
                spans.append((order.begun, min(ends, default=math.inf)))
        return spans

    def in_touch_by(self, host: str, time: float) -> float:
        """When the host's keeper has surely heard what the log held at that time, and the log what the keeper knew."""
        time += self.site.slack
        return next((end for start, end in self._out_of_touch[host] if start <= time <= end), time)

    def closed_by(self, job: int, number: int) -> float:
        """When the log had surely closed an attempt: a later one started, or a read showed the job beyond it."""
        attempts = self.attempts.get(job, {})
        times = [task.first.time for later, tasks in attempts.items() if later > number for task in tasks]
        for call in self.reads(job):
            if (seen := call.reply.seen) and (seen.attempt, seen.state in ENDED) > (number, False):
                times.append(call.ended)
        return min(times, default=math.inf)

    def parent_or_self(self, job: int) -> int:
        return (self.finals[job].parent if job in self.finals else None) or job

    def submitted(self, name: str) -> float:
        return min(call.begun for call in self.submits[name])

    def jobs(self) -> list[tuple[Final, Plan]]:
        """Plain jobs and elements."""
        finals = (final for final in self.evidence.finals if not final.is_array)
        return [(final, self.plans[final.name]) for final in finals if final.name in self.plans]

    def account(self, job: int, number: int) -> FinalAttempt | None:
        final = self.finals.get(job)
        return next((attempt for attempt in final.attempts if attempt.number == number), None) if final else None

    def declared_lost(self, job: int, number: int) -> list[str]:
        """The hosts on which the product says that it gave the attempt up."""
        account = self.account(job, number)
        return [host for host, how in account.outcomes.items() if how in ("lost", "fenced")] if account else []
