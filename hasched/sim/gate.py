"""Admits a simulated job by the state machine's own rules, so a queue's defaults and bounds act as they do live."""

from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import asdict, replace

from hasched.model import arrays
from hasched.model.config import Config
from hasched.model.events import ConfigChanged, ReservationChanged, SlimJob
from hasched.model.jobs import JobSpec, Needs, needs_of
from hasched.model.levels import LEVEL
from hasched.model.lists import UnixGroups
from hasched.model.projects import NamedProjects
from hasched.model.submitrules import Question, amended, ruling_of
from hasched.model.userlists import unix_groups_named
from hasched.node.rulehost import load_rule
from hasched.node.unixgroups import find_groups, memberships
from hasched.sim.workload import Arrival, Happening, Workload
from hasched.state import Refused, admit
from hasched.state.admission import for_review

_FILLED = attrgetter("cpus", "mem_mb", "mem_per_host_mb")


class Gate:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.projects = NamedProjects(config)
        self._rules = {name: load_rule(name, settings) for name, settings in config.submit_rules.items()}
        self._specs: dict[Needs, JobSpec] = {}
        self._needs: dict[Needs, Needs] = {}

    def admit(self, job: SlimJob, unix: UnixGroups, *, new: bool) -> SlimJob:
        """Raises `Refused`. A job whose queue is not in this config goes to the default queue."""
        queue = job.queue if job.queue in self.config.queues else ""
        if not new and (queue or job.allocation):
            return job
        if job.needs not in self._specs:
            self._specs[job.needs] = JobSpec(command=("job",), **asdict(job.needs))
        plain, array = self._specs[job.needs], f"1-{arrays.count(job.elements)}" if job.elements else ""
        asked = replace(plain, queue=queue, project=job.project, time_limit=job.time_limit, array=array)
        # The groups of a workload trace, and the projects in a recording of level 1, are taken as they are.
        level = LEVEL if job.loose_project else 1
        if self._rules:
            job, asked = self._reviewed(job, for_review(asked, job.user, self.config, level, unix))
        spec, needs = admit(asked, job.user, self.config, level, unix), job.needs
        if self._rules or _FILLED(spec) != _FILLED(needs):
            needs = needs_of(spec)
            needs = self._needs.setdefault(needs, needs)
        return replace(job, queue=spec.queue, project=spec.project, time_limit=spec.time_limit, needs=needs)

    def _reviewed(self, job: SlimJob, spec: JobSpec) -> tuple[SlimJob, JobSpec]:
        """As on a cluster, a rule cannot raise a job above other users'."""
        spec = replace(spec, priority=job.priority + job.preference, begin=job.begin, estimate=job.estimate)
        for name, rule in self._rules.items():
            try:
                ruling = ruling_of(rule, Question(spec, job.user))
            except Exception as error:
                raise Refused("invalid", f"the submit rule {name} failed: {type(error).__name__}: {error}") from None
            if ruling.refusal:
                raise Refused("forbidden", f"the site's rule {name} refuses the job: {ruling.refusal}")
            spec = amended(spec, ruling.changes)
        granted = min(job.priority, spec.priority)
        job = replace(
            job, priority=granted, preference=spec.priority - granted, begin=spec.begin, estimate=spec.estimate
        )
        return job, spec


def unix_groups_for(workload: Workload, timeline: Iterable[Happening]) -> dict[str, dict[str, bool]]:
    """For each user, what the workload says of the Unix groups that are named, and else what this host does."""
    users, configs, reservations = set[str](), [], []
    for each in timeline:
        if isinstance(each, Arrival):
            users.add(each.job.user)
        elif isinstance(each, ConfigChanged):
            configs.append(each.config)
        elif isinstance(each, ReservationChanged):
            reservations.append(each.reservation)
    named = sorted({name for config in configs for name in unix_groups_named(config, reservations)})
    known = {user: workload.unix_groups.get(user, {}) for user in sorted(users)} if named else {}
    here = find_groups(name for name in named if not all(name in answers for answers in known.values()))
    return {user: (memberships(user, here) if here else {}) | answers for user, answers in known.items()}
