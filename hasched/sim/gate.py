"""Admits a simulated job by the state machine's own rules, so a queue's defaults and bounds act as they do live."""

from msgspec.structs import asdict, replace

from hasched.model.config import Config
from hasched.model.events import SlimJob
from hasched.model.jobs import JobSpec, Needs, needs_of
from hasched.model.levels import LEVEL
from hasched.model.projects import NamedProjects
from hasched.state import admit


class Gate:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.projects = NamedProjects(config)
        self._specs: dict[Needs, JobSpec] = {}
        self._needs: dict[Needs, Needs] = {}

    def admit(self, job: SlimJob, *, new: bool) -> SlimJob:
        """Raises `Refused`. A job whose queue is not in this config goes to the default queue."""
        queue = job.queue if job.queue in self.config.queues else ""
        if not new and (queue or job.allocation):
            return job
        if job.needs not in self._specs:
            self._specs[job.needs] = JobSpec(command=("job",), **asdict(job.needs))
        asked = replace(self._specs[job.needs], queue=queue, project=job.project, time_limit=job.time_limit)
        # The groups of a workload trace, and the projects in a recording of level 1, are taken as they are.
        spec = admit(asked, job.user, self.config, LEVEL if job.loose_project else 1)
        needs = job.needs
        if (spec.mem_mb, spec.cpus) != (needs.mem_mb, needs.cpus):
            needs = needs_of(spec)
            needs = self._needs.setdefault(needs, needs)
        return replace(job, queue=spec.queue, project=spec.project, time_limit=spec.time_limit, needs=needs)
