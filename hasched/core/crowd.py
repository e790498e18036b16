"""Who waits and who holds what, from which the `adaptive` picker tells who is over their share.

An *account* is a user within a project that the config names, or within none. The accounts that wait divide what they
hold between them: projects by their shares, and each project's part by its users' shares, among which the projects
below it count as one user each. All sums are whole numbers,
so they do not depend on the order of the events.
"""

import math

from hasched.core.interfaces import Usage
from hasched.model.cluster import Facts
from hasched.model.config import Config, Project, User
from hasched.model.events import SlimJob
from hasched.model.jobs import Allocation, Needs
from hasched.model.projects import NamedProjects, lineage

Account = tuple[str, str]
"""Project and user."""

_PROJECT, _USER = Project(), User()
_NOTHING = (0, 0)
_ROUNDING = 1 + 1e-9


class Crowd:
    """The cluster's size is always kept. The rest is kept only while `counting`, and starts empty at `reset`."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._size = [0, 0, 0, 0]
        self.scale = (0, 0, 0, 0)
        """Hosts, CPUs, MiB and GPUs, rounded up to powers of two, so that a host that joins seldom changes it."""
        self.reset(Config(), counting=False)

    def reset(self, config: Config, counting: bool) -> None:
        self._config, self._named, self.counting = config, NamedProjects(config), counting
        self.waiting: dict[Account, int] = {}
        """The jobs that are ready to start."""
        self._held: dict[Account, tuple[int, int]] = {}
        """CPUs, and percent of GPUs."""
        self._cpus = self._gpus = 0
        """Held by the accounts that wait."""
        self._user_shares: dict[str, int] = {}
        """For each project, those of the users and the projects that wait directly below it."""
        self._project_shares = 0
        self._used: tuple[float, float] | None = None
        """A time, and the usage then of the accounts that wait."""

    def resize(self, host: Facts, sign: int) -> None:
        amounts = 1, host.cpus, host.mem_mb, len(host.gpus)
        self._size = [total + sign * amount for total, amount in zip(self._size, amounts, strict=True)]
        hosts, cpus, mem_mb, gpus = (total and 1 << (total - 1).bit_length() for total in self._size)
        self.scale = hosts, cpus, mem_mb, gpus

    def width(self, needs: Needs) -> float:
        """About how much of the cluster a job takes, from 0 to 1, in whatever it takes most of."""
        hosts, cpus, mem_mb, gpus = self.scale
        tasks = needs.tasks or (needs.hosts or 1) * (needs.tasks_per_host or 1)
        width = tasks * (needs.cpus or 1) / (cpus or 1)
        if needs.exclusive:
            width = max(width, (needs.hosts or 1) / (hosts or 1))
        if needs.mem_mb:
            width = max(width, tasks * needs.mem_mb / (mem_mb or 1))
        if needs.gpus or needs.gpus_per_host:
            asked = tasks * needs.gpus + (needs.hosts or 1) * needs.gpus_per_host
            width = max(width, asked * (needs.gpu_percent or 100) / 100 / (gpus or 1))
        return min(width, 1.0)

    def account(self, job: SlimJob) -> Account:
        project = job.project and self._named.of(job)
        return project if project in self._config.projects else "", job.user

    def wait(self, job: SlimJob, step: int) -> None:
        if not self.counting:
            return
        account = self.account(job)
        before = self.waiting.get(account, 0)
        if before + step:
            self.waiting[account] = before + step
        else:
            del self.waiting[account]
        if not (before and before + step):
            self._contend(account, 1 if step > 0 else -1)

    def _contend(self, account: Account, sign: int) -> None:
        project, user = account
        cpus, gpus = self._held.get(account, _NOTHING)
        self._cpus, self._gpus, self._used = self._cpus + sign * cpus, self._gpus + sign * gpus, None
        shares = self._config.users.get(user, _USER).shares
        for name in lineage(project, self._config):
            before = self._user_shares.pop(name, 0)
            if after := before + sign * shares:
                self._user_shares[name] = after
            if before and after:
                return
            shares = self._config.projects.get(name, _PROJECT).shares
        self._project_shares += sign * shares

    def hold(self, job: SlimJob, allocation: Allocation, sign: int) -> None:
        if not self.counting:
            return
        account, cpus, gpus = self.account(job), 0, 0
        for share in allocation.shares:
            cpus += sign * share.cpus
            for use in share.gpus:
                gpus += sign * use.percent
        old = self._held.pop(account, _NOTHING)
        if (new := (old[0] + cpus, old[1] + gpus)) != _NOTHING:
            self._held[account] = new
        if account in self.waiting:
            self._cpus += cpus
            self._gpus += gpus

    def usage_changed(self) -> None:
        self._used = None

    @property
    def idle(self) -> bool:
        """No account that waits holds anything, as where each job fills the cluster. Past usage then decides."""
        return not self._cpus

    def _share(self, account: Account) -> float:
        project, user = account
        own, of_project = self._config.projects.get(project, _PROJECT), 1.0
        while own.parent:
            of_project *= own.shares / self._user_shares[own.parent]
            own = self._config.projects[own.parent]
        of_project *= own.shares / self._project_shares
        return of_project * self._config.users.get(user, _USER).shares / self._user_shares[project]

    def is_over(self, account: Account, now: float) -> bool:
        """For an account that waits: whether it has more than its share of the CPUs or of the GPUs."""
        if len(self.waiting) == 1:
            return False
        share = self._share(account) * _ROUNDING
        if not self.idle:
            cpus, gpus = self._held.get(account, _NOTHING)
            return cpus > share * self._cpus or gpus > share * self._gpus
        if self._used is None or self._used[0] != now:
            self._used = now, math.fsum(self._usage.of_user(*each, now) for each in self.waiting)
        return self._usage.of_user(*account, now) > share * self._used[1]

    def load(self, account: Account, now: float) -> float:
        """What it has for its share. It orders the accounts that are over."""
        if self.idle:
            return self._usage.of_user(*account, now) / self._share(account)
        (cpus, gpus), weights = self._held.get(account, _NOTHING), self._config.scheduler.weights
        return (cpus * weights.get("cpus", 0) + gpus / 100 * weights.get("gpus", 0)) / self._share(account)
