"""What budgets count, and which of them a job draws on.

What ended attempts have used is replicated by project, user and queue, for each period that some budget has. No budget
is named there. So a budget that is renamed, resized or given other users still counts all of its period, and `apply`
matches no list.
"""

from collections.abc import Iterator

from hasched.model.cluster import Spent
from hasched.model.config import Config
from hasched.model.jobs import Allocation
from hasched.model.lists import UnixGroups, covers, takes_in
from hasched.model.periods import period_at
from hasched.model.projects import takes_in_project


def rates(allocation: Allocation) -> tuple[int, int]:
    """CPUs, and hundredths of GPUs. As in limits, a share that states no compute counts as a whole GPU."""
    uses = [use for share in allocation.shares for use in share.gpus]
    return sum(share.cpus for share in allocation.shares), sum(
        100 if use.exclusive else use.percent or 100 for use in uses
    )


def seconds_used(allocation: Allocation, held: float, running: float) -> tuple[float, float]:
    """Of CPUs and of GPUs. A suspended job holds its GPUs, and not its CPUs."""
    (cpus, percent), held = rates(allocation), max(held, 0.0)
    return cpus * min(max(running, 0.0), held), percent / 100 * held


def spent_after(
    spent: tuple[Spent, ...], config: Config, queue: str, allocation: Allocation, span: tuple[float, float], ran: float
) -> tuple[Spent, ...]:
    """With an attempt that was live for `span`, and ran for `ran` seconds of it. Periods that are over are dropped."""
    started, ended = span
    kept = {(each.since, each.until, each.queue): each for each in spent if each.until > ended}
    for since, until in {period_at(budget.period, budget.start, ended) for budget in config.budgets.values()}:
        old = kept.get((since, until, queue)) or Spent(since, until, queue, 0.0, 0.0)
        cpu, gpu = seconds_used(allocation, ended - max(started, since), ran)
        kept[since, until, queue] = Spent(since, until, queue, old.cpu_seconds + cpu, old.gpu_seconds + gpu)
    return tuple(kept[key] for key in sorted(kept))


def drawn_on(
    config: Config, user: str, queue: str, project: str, unix: UnixGroups
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each budget that covers such a job or might, with the values of its `per`. `project` is the charged one."""
    account, groups = {"user": user, "queue": queue, "project": project}, config.groups
    for name, budget in config.budgets.items():
        if (
            takes_in(budget.users, groups.users, (user,), unix) is not False
            and covers(budget.queues, groups.queues, queue)
            and takes_in_project(budget.projects, config, project)
        ):
            yield name, {each: account[each] for each in budget.per}
