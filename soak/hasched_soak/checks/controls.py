"""Whether holds, suspensions and signals did to the jobs what clients were told: P1, P2 and P3.

The log has an order at once, and a keeper only once it has been in touch. So what reads show is judged from the
acknowledgement on, and what a running task does only after a calm.
"""

from collections.abc import Iterator

from hasched_soak.checks.dossier import CLOCK_STEP, Dossier, Order, SeenTask
from hasched_soak.evidence import Violation


def holds_keep_jobs_back(dossier: Dossier) -> Iterator[Violation]:
    """Only a waiting job can be held, so whatever starts meanwhile was either dispatched in spite of it or is lost."""
    for task in dossier.tasks:
        mark = task.first
        if mark.host not in dossier.declared_lost(mark.job, mark.attempt):
            spans = dossier.held(dossier.parent_or_self(mark.job), task.plan)
            if any(start < mark.time < end - CLOCK_STEP for start, end in spans):
                yield Violation("P3", "ran_while_held", f"{task} started, and nobody had released it", mark.time)


def _met(dossier: Dossier, task: SeenTask, order: Order) -> bool:
    """Whether the order was for this task, if that lived to hear of it, and nothing else has stopped the task."""
    mark, account = task.first, dossier.account(task.first.job, task.first.attempt)
    if not order.acted or mark.time + CLOCK_STEP >= order.begun or mark.job not in dossier.finals:
        return False
    # A keeper that stops tasks for their failed sibling still calls that an exit.
    alone = sum(other.first.host == mark.host for other in dossier.attempts[mark.job][mark.attempt]) == 1
    return alone and (
        account.outcomes.get(mark.host) == "exited" if account else dossier.finals[mark.job].state == "done"
    )


def suspensions_stop_tasks(dossier: Dossier) -> Iterator[Violation]:
    for task in dossier.tasks:
        job, host = task.first.job, task.first.host
        for order in dossier.orders("suspend", job):
            if _met(dossier, task, order):
                start, end = dossier.in_touch_by(host, order.settled), dossier.stands_until(order, job, "resume")
                if mark := next((mark for mark in task.marks if start < mark.time < end - CLOCK_STEP), None):
                    detail = f"{task} ran {mark.time - order.settled:.1f} s after it was suspended"
                    yield Violation("P1", "lost_suspend", detail, mark.time)


def signals_arrive(dossier: Dossier) -> Iterator[Violation]:
    """Signals that come close together may be taken as one."""
    for task in dossier.tasks:
        for order in dossier.orders("signal", task.first.job):
            due = _met(dossier, task, order) and task.last.time > dossier.in_touch_by(task.first.host, order.settled)
            if due and not any(mark.time + CLOCK_STEP >= order.begun for mark in task.signals):
                detail = f"{task} lived {task.last.time - order.settled:.1f} s after a signal, and never got it"
                yield Violation("P1", "lost_signal", detail, order.settled)


def signals_arrive_once(dossier: Dossier) -> Iterator[Violation]:
    """A signal is for one attempt, and reaches each of its ranks."""
    for job, attempts in dossier.attempts.items():
        sent = [order.begun for order in dossier.orders("signal", job) if order.may_have_acted]
        got: dict[int, int] = {}
        marks = (mark for tasks in attempts.values() for task in tasks for mark in task.signals)
        for mark in sorted(marks, key=lambda mark: mark.time):
            got[mark.rank] = got.get(mark.rank, 0) + 1
            if got[mark.rank] > (asked := sum(begun <= mark.time + CLOCK_STEP for begun in sent)):
                detail = f"rank {mark.rank} of job {job} has had {got[mark.rank]} signals for {asked} requests"
                yield Violation("P2", "signal_repeated", detail, mark.time)


RULES = (holds_keep_jobs_back, suspensions_stop_tasks, signals_arrive, signals_arrive_once)
