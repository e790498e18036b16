"""What jobs wrote, against what was asked for and what the product reports: P3 and P4."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from hasched.model.jobs import ENDED
from hasched_soak.checks.dossier import Dossier, SeenTask
from hasched_soak.checks.excuses import Excuses
from hasched_soak.evidence import Final, Plan, Violation
from hasched_soak.workload import PREEMPTED_QUEUE, PREEMPTING_QUEUE


def start_once(dossier: Dossier) -> Iterator[Violation]:
    for job, attempts in dossier.attempts.items():
        for number, tasks in attempts.items():
            starts: Counter[int] = Counter()
            for task in tasks:
                starts[task.first.rank] += task.starts
            if max(starts.values()) > 1 or len(starts) > tasks[0].plan.tasks:
                hosts = ", ".join(sorted({task.first.host for task in tasks}))
                detail = f"attempt {number} of job {job} started {starts.total()} processes on {hosts}"
                yield Violation("P3", "started_twice", f"{detail} for {tasks[0].plan.tasks} tasks", tasks[0].first.time)


def start_only_when_due(dossier: Dossier) -> Iterator[Violation]:
    for task in dossier.tasks:
        mark, final = task.first, dossier.finals.get(task.first.job)
        if final is None:
            continue
        account = dossier.account(final.id, mark.attempt)
        if mark.attempt > final.attempt or (account and mark.host not in account.hosts):
            yield Violation("P3", "unknown_attempt", f"{task} ran, and the job has no such attempt", mark.time)
        if (early := _unmet_dependency(dossier, task, final)) is not None:
            yield Violation("P3", "ran_too_early", f"{task} started while {early}, which it awaits, ran", mark.time)


def _unmet_dependency(dossier: Dossier, task: SeenTask, final: Final) -> SeenTask | None:
    running = [_still_running(dossier, task, final, after) for after in task.plan.awaited]
    return running[0] if running and None not in running else None


def _still_running(dossier: Dossier, task: SeenTask, final: Final, after: int) -> SeenTask | None:
    if dossier.calls("requeue", after) or dossier.asked("requeue", final):
        return None
    jobs = (after, *dossier.elements.get(after, ()))
    tasks = (other for job in jobs for tasks in dossier.attempts.get(job, {}).values() for other in tasks)
    late = (other for other in tasks if other.last_at > task.first_at)
    return next((other for other in late if not dossier.declared_lost(other.first.job, other.first.attempt)), None)


def _was_preempted(dossier: Dossier, plan: Plan, reason: str) -> bool:
    """The job that the product names must be one that may preempt it."""
    named = re.search(r"preempted\D*(\d+)", reason)
    by = dossier.finals.get(int(named[1])) if named else None
    preempting = dossier.plans.get(by.name) if by else None
    return preempting is not None and (plan.queue, preempting.queue) == (PREEMPTED_QUEUE, PREEMPTING_QUEUE)


def _was_handed_back(dossier: Dossier, excuses: Excuses, final: Final, number: int) -> bool:
    """A host that a fault had made unfit started none of the attempt."""
    account = dossier.account(final.id, number)
    ran_on = {task.first.host for task in dossier.attempts.get(final.id, {}).get(number, [])}
    unfit = [host for host, how in account.outcomes.items() if how == "host_failed"] if account else []
    return ran_on.isdisjoint(unfit) and any(excuses.may_hand_back(final, number, host) for host in unfit)


def _started_in_part(dossier: Dossier, excuses: Excuses, final: Final) -> bool:
    """One host handed its last attempt back, and another may have started it."""
    account = dossier.account(final.id, final.attempt)
    return bool(account and len(account.hosts) > 1) and _was_handed_back(dossier, excuses, final, final.attempt)


def further_attempts_have_cause(dossier: Dossier) -> Iterator[Violation]:
    excuses = Excuses(dossier)
    for final, plan in dossier.jobs():
        requeues = dossier.asked("requeue", final)
        # A requeue gives the job its retries afresh.
        retries = plan.retries * (1 + requeues)
        for number in range(1, final.attempt):
            tasks, account = dossier.attempts.get(final.id, {}).get(number, []), dossier.account(final.id, number)
            lost = dossier.declared_lost(final.id, number)
            never_started = account and len(account.hosts) > 1 and not tasks
            if lost and (plan.on_lost != "fail" or never_started):
                continue
            if account and _was_preempted(dossier, plan, account.stop_reason):
                continue
            if _was_handed_back(dossier, excuses, final, number):
                continue
            if retries and any(task.code for task in tasks):
                retries -= 1
            elif requeues:
                requeues -= 1
            else:
                detail = f"job {final.id} (on_lost={plan.on_lost}) got attempt {number + 1}, and nothing asked for it"
                yield Violation("P3", "needless_attempt", detail, tasks[0].last.time if tasks else None)


def attempts_keep_apart(dossier: Dossier) -> Iterator[Violation]:
    """Only a lost attempt may overlap the next, and under `fence` not even that while its keeper runs."""
    for job, attempts in dossier.attempts.items():
        for older, newer in combinations(sorted(attempts), 2):
            begins = min(attempts[newer], key=lambda task: task.first_at)
            for task in attempts[older]:
                if task.last_at > begins.first_at and not _may_overlap(dossier, task):
                    rule = "fence_overlap" if task.plan.on_lost == "fence" else "attempts_overlap"
                    detail = f"{task} ran {task.last.time - begins.first.time:.2f} s into attempt {newer} of job {job}"
                    yield Violation("P3", rule, detail, begins.first.time)


def _may_overlap(dossier: Dossier, task: SeenTask) -> bool:
    if task.first.host not in dossier.declared_lost(task.first.job, task.first.attempt):
        return False
    return task.plan.on_lost != "fence" or any(
        task.first.host in fault.unfences and fault.start <= task.last.time <= fault.end + dossier.site.slack
        for fault in dossier.evidence.faults
    )


def losses_have_cause(dossier: Dossier) -> Iterator[Violation]:
    excuses = Excuses(dossier)
    for final, plan in dossier.jobs():
        for attempt in final.attempts:
            for host in dossier.declared_lost(final.id, attempt.number):
                if not excuses.may_lose(final, attempt.number, host):
                    detail = f"job {final.id} attempt {attempt.number} was given up on {host}, and no fault explains it"
                    tasks = dossier.attempts.get(final.id, {}).get(attempt.number)
                    yield Violation("P4", "needless_loss", detail, tasks[0].last.time if tasks else None)
        lost_somewhere = dossier.declared_lost(final.id, final.attempt) or _started_in_part(dossier, excuses, final)
        if final.state == "lost" and not lost_somewhere:
            yield Violation("P4", "needless_loss", f"job {final.id} is lost, on none of its hosts: {final.reason}")
        elif final.state == "lost" and plan.on_lost != "fail":
            yield Violation("P8", "not_requeued", f"job {final.id} is lost in spite of on_lost={plan.on_lost}")


def outcomes_are_true(dossier: Dossier) -> Iterator[Violation]:
    excuses = Excuses(dossier)
    for final, plan in dossier.jobs():
        tasks = dossier.attempts.get(final.id, {}).get(final.attempt, [])
        if final.state in ENDED and (problem := _untruth(dossier, excuses, final, plan, tasks)):
            said = f"job {final.id} is {final.state} with exit code {final.exit_code} ({final.reason or 'no reason'})"
            yield Violation("P4", "wrong_outcome", f"{said}, but {problem}", tasks[0].last.time if tasks else None)


def _untruth(dossier: Dossier, excuses: Excuses, final: Final, plan: Plan, tasks: list[SeenTask]) -> str:
    codes = [task.code for task in tasks if task.code is not None]
    account = dossier.account(final.id, final.attempt)
    hosts = len(account.hosts) if account else 1
    match final.state:
        case "done" if codes != [0] * plan.tasks or final.exit_code != 0:
            return f"its {plan.tasks} tasks wrote the exit codes {codes}"
        # Below level 3, such a job is failed and not lost.
        case "failed" if (
            final.exit_code is None and plan.on_lost == "fail" and _started_in_part(dossier, excuses, final)
        ):
            return ""
        case "failed" if not final.exit_code or final.exit_code not in codes:
            # The first task to fail has its siblings stopped, and one of those may be the first of its host.
            stopped_sibling = final.exit_code and any(codes) and hosts < plan.tasks
            return "" if stopped_sibling else f"its tasks wrote the exit codes {codes}"
        case "cancelled" if not (dossier.asked("cancel", final) or dossier.calls("attend", final.id)):
            return "nobody cancelled it"
        case "timeout":
            return _early_timeout(dossier, plan, tasks)
    return ""


def _early_timeout(dossier: Dossier, plan: Plan, tasks: list[SeenTask]) -> str:
    if plan.time_limit is None:
        return "it has no time limit"
    lived = max((task.lived for task in tasks), default=0.0)
    return f"it ran for {lived:.1f} s of {plan.time_limit} s" if lived + dossier.site.blur < plan.time_limit else ""


RULES = (
    start_once,
    start_only_when_due,
    further_attempts_have_cause,
    attempts_keep_apart,
    losses_have_cause,
    outcomes_are_true,
)
