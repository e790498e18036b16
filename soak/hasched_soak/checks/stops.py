"""Whether tasks stopped once they had to: for a cancel, at their time limit, and after they were given up.

A job's state says nothing of this: one that runs on to its natural end is still called cancelled.
"""

from collections.abc import Iterator

from hasched_soak.checks.dossier import CLOCK_STEP, Dossier, SeenTask, merged
from hasched_soak.evidence import Violation


def _gone_by(dossier: Dossier, task: SeenTask, time: float) -> float:
    """When the task is surely dead, if the log has wanted that since `time`."""
    heard = dossier.in_touch_by(task.first.host, time)
    # Another fault may stop the keeper before the grace is over.
    return dossier.in_touch_by(task.first.host, heard + dossier.site.kill_grace - dossier.site.slack)


def cancels_stop_tasks(dossier: Dossier) -> Iterator[Violation]:
    for task in dossier.tasks:
        job = task.first.job
        for named in {job, dossier.parent_or_self(job)}:
            for order in dossier.orders("cancel", named):
                # After a requeue, only what had started before it is known to be an attempt that the cancel met.
                met = order.acted and task.first.time + CLOCK_STEP < dossier.stands_until(order, named, "requeue")
                if met and task.last.time > _gone_by(dossier, task, order.settled):
                    detail = f"{task} ran {task.last.time - order.settled:.1f} s after it was cancelled"
                    yield Violation("P1", "cancel_ignored", detail, task.last.time)


def time_limits_stop_tasks(dossier: Dossier) -> Iterator[Violation]:
    """The keeper needs no controller for it. A task that may have been suspended is not judged."""
    site = dossier.site
    unkept = {
        host: merged((fault for fault in dossier.evidence.faults if host in fault.unfences), site.slack)
        for host in site.workers
    }
    for task in dossier.tasks:
        if task.plan.time_limit is None:
            continue
        reached = task.first.time + task.plan.time_limit
        if any(order.may_have_acted and order.begun <= reached for order in dossier.orders("suspend", task.first.job)):
            continue
        due = reached + site.kill_grace + site.slack
        for start, end in unkept.get(task.first.host, ()):
            if start <= due:
                due = max(due, end + site.kill_grace)
        if task.last.time > due:
            detail = f"{task} ran for {task.lived:.1f} s, and its limit is {task.plan.time_limit:g} s"
            yield Violation("P5", "time_limit_ignored", detail, task.last.time)


def lost_tasks_are_killed(dossier: Dossier) -> Iterator[Violation]:
    """An attempt that was given up may run on, but only until its worker is back."""
    for task in dossier.tasks:
        job, number, host = task.first.job, task.first.attempt, task.first.host
        if host not in dossier.declared_lost(job, number):
            continue
        if task.last.time > _gone_by(dossier, task, given_up := dossier.closed_by(job, number)):
            detail = f"{task} ran {task.last.time - given_up:.1f} s after it was given up, with its host in touch"
            yield Violation("P5", "lost_task_runs_on", detail, task.last.time)


RULES = (cancels_stop_tasks, time_limits_stop_tasks, lost_tasks_are_killed)
