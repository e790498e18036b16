"""A Slurm cluster's history in two forms: as a workload to simulate, and as the steps that Slurm itself took.

One meter measures both, so the waits that users had and those that they would have are counted alike. A run arrives
when it became ready in Slurm, and asks for what it got there.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from hasched.core.gpu_models import means
from hasched.model.cluster import Worker
from hasched.model.config import Config, Queue
from hasched.model.defaults import with_defaults
from hasched.model.errors import Invalid
from hasched.model.events import ConfigChanged, Event, JobChanged, JobEnded, SlimJob, WorkerChanged
from hasched.model.guesses import kind_of
from hasched.model.hostlists import described
from hasched.model.hostnames import shortened
from hasched.model.jobs import Allocation, GpuUse, Needs, Share
from hasched.node.unixgroups import find_groups, memberships
from hasched.sim.labhosts import MACHINE, configured_hosts, guessed_hosts, hosts_of
from hasched.sim.runs import Step
from hasched.sim.sacct import History, PastRun, Size
from hasched.sim.words import count
from hasched.sim.workload import Arrival, Happening, Workload


class Lab:
    def __init__(self, history: History, config: Config | None, cpus: int | None) -> None:
        """Without a config, it has a queue for each partition, on the hosts that its jobs ran on."""
        self._runs, self._warnings = history.runs, list(history.warnings)
        self._workers = self._hosts(config, cpus)
        self._as_one = [worker.name for worker in self._workers] == [MACHINE]
        self._config = config or self._guessed_config()
        if self._as_one and any(queue.hosts for queue in self._config.queues.values()):
            problem = "the config's queues list hosts, but neither it nor the history says how large those are"
            raise Invalid(f"{problem}; use a config from 'hasched config import', or export NodeList and drop --cpus")
        offers = [described(worker, self._config).facts for worker in self._workers]
        self._tags = {tag for facts in offers for tag in facts.tags}
        self._models = {gpu.model for facts in offers for gpu in facts.gpus}
        self._memories = {facts.mem_mb for facts in offers}
        counted = (*self._config.resources, *(name for facts in offers for name in facts.resources))
        self._resources = {name.lower(): name for name in counted}
        self._needs: dict[tuple[Size, str], Needs] = {}
        self._unknown: set[str] = set()

        start = self._runs[0].ready
        self._jobs = [self._job(number, run) for number, run in enumerate(self._runs, start=1)]
        timeline: list[Happening] = [ConfigChanged(start, 1, self._config)]
        timeline += (WorkerChanged(start, worker) for worker in self._workers)
        timeline += (Arrival(run.ready, job, run.seconds) for run, job in zip(self._runs, self._jobs, strict=True))
        self._warn_of_strangers()
        names = {job.id: f"#{run.job}" for run, job in zip(self._runs, self._jobs, strict=True)}
        self.workload = Workload(timeline, names, history.skipped, self._warnings, unix_groups=self._presumed_groups())

    def _presumed_groups(self) -> dict[str, dict[str, bool]]:
        """Slurm let each job into its queue. That stands in for what this host does not know of the queue's groups."""
        lists = {
            name: [word[1:] for word in each.users if word[:1] == "@"] for name, each in self._config.queues.items()
        }
        here = find_groups({name for names in lists.values() for name in names})
        presumed: dict[str, dict[str, bool]] = {}
        for user, queue in dict.fromkeys((run.user, run.queue) for run in self._runs if lists.get(run.queue)):
            known = memberships(user, here)
            if not any(map(known.get, lists[queue])):
                presumed.setdefault(user, {}).update({name: True for name in lists[queue] if name not in known})
        if users := sum(map(bool, presumed.values())):
            text = f"this host does not know the Unix groups of {count(users, 'user')}"
            self._warnings.append(f"{text}; each counts as in those of the queues that they used")
        return presumed

    def _hosts(self, config: Config | None, cpus: int | None) -> list[Worker]:
        if config and not cpus and (workers := configured_hosts(config)):
            if gone := {host for run in self._runs for host in hosts_of(run.hosts)} - {each.name for each in workers}:
                names = ",".join(shortened(sorted(gone))[:5])
                self._warnings.append(f"jobs ran on {count(len(gone), 'host')} that the simulation lacks: {names}")
            return workers
        workers = guessed_hosts(self._runs, cpus)
        if not cpus:
            guess = f"{count(len(workers), 'host')} with {count(sum(each.facts.cpus for each in workers), 'CPU')}"
            self._warnings.append(f"guessed {guess} from the jobs' peak use; --config slurm.conf gives the real ones")
        return workers

    def _guessed_config(self) -> Config:
        hosts: dict[str, set[str]] = {}
        for run in self._runs:
            hosts.setdefault(run.queue or "normal", set()).update(() if self._as_one else hosts_of(run.hosts))
        first = min(hosts)
        queues = {name: Queue(default=name == first, hosts=tuple(sorted(each))) for name, each in hosts.items()}
        return with_defaults(Config(queues=queues), ())

    def _warn_of_strangers(self) -> None:
        strays = Counter(run.queue for run in self._runs if run.queue and run.queue not in self._config.queues)
        if strays:
            names = ", ".join(sorted(strays)[:5])
            self._warnings.append(
                f"the config has no queue {names}; the default one takes {count(strays.total(), 'job')}"
            )
        if self._unknown:
            self._warnings.append(f"no host is known to have {', '.join(sorted(self._unknown)[:5])}; jobs do without")

    def _job(self, number: int, run: PastRun) -> SlimJob:
        if (needs := self._needs.get((run.size, run.constraint))) is None:
            needs = self._needs[run.size, run.constraint] = self._needs_of(run.size, run.constraint)
        qos = self._config.qos.get(run.qos)
        return SlimJob(
            id=number,
            user=run.user,
            queue=run.queue,
            submitted=run.ready,
            needs=needs,
            project=run.project,
            loose_project=True,
            priority=qos.priority if qos else 0,
            time_limit=run.time_limit,
            kind=kind_of(run.name, needs),
        )

    def _needs_of(self, size: Size, constraint: str) -> Needs:
        """sacct does not say how the CPUs were divided into tasks, so over several hosts each CPU is one."""
        hosts, memory = 1 if self._as_one else size.hosts, size.mem_mb
        # sacct may round a whole host's memory up.
        whole = [each for each in self._memories if each <= memory / (hosts or 1) <= each * 1.005]
        if whole:
            memory = max(whole) * (hosts or 1) * size.mem_counted
        if hosts == 1 or size.cpus == 1:
            needs = Needs(cpus=size.cpus, mem_mb=memory or None, gpus=size.gpus)
        else:
            fixed = hosts if size.hosts_asked or size.gpus else None
            gpus = size.gpus and max(1, round(size.gpus / (hosts or 1)))
            needs = Needs(tasks=size.cpus, cpus=1, hosts=fixed or None, gpus_per_host=gpus)
            needs = replace(needs, mem_mb=memory // size.cpus or None)
        if size.gpu_model and any(means(size.gpu_model, model) for model in self._models):
            needs = replace(needs, gpu_models=(size.gpu_model,))
        elif size.gpu_model:
            self._unknown.add(f"gpu:{size.gpu_model}")
        return replace(needs, requests=(*self._selection(constraint), *self._amounts(size, hosts or 1))[:16])

    def _selection(self, constraint: str) -> Iterator[str]:
        either = [re.split("[&,]", each) for each in constraint.strip("[]()").split("|")] if constraint else []
        if all(tag in self._tags and "'" not in tag for tags in either for tag in tags):
            choices = (
                " && ".join(tag if re.fullmatch(r"[\w.-]+", tag) else f"'{tag}'" for tag in tags) for tags in either
            )
            yield from [f"select[{' || '.join(choices)}]"] * bool(either)
        else:
            self._unknown.add(constraint[:40])

    def _amounts(self, size: Size, hosts: int) -> Iterator[str]:
        for tres, amount in size.others:
            kind, _, name = tres.partition("@")[0].partition("/")
            if (ours := self._resources.get(re.sub(r"\W", "_", name))) is None:
                self._unknown.add(tres)
            elif amount:
                yield (
                    f"rusage[{ours}={amount}/job]"
                    if kind == "license"
                    else f"rusage[{ours}={-(-amount // hosts)}/host]"
                )

    def as_it_was(self) -> Iterator[Step]:
        yield Step(self._runs[0].ready, [WorkerChanged(self._runs[0].ready, worker) for worker in self._workers])
        moments = sorted(
            (time, phase, number)
            for number, run in enumerate(self._runs)
            for phase, time in enumerate((run.ready, run.started, run.started + run.seconds))
        )
        for time, alike in groupby(moments, key=lambda moment: moment[0]):
            yield Step(time, [self._event(*moment) for moment in alike])

    def _event(self, time: float, phase: int, number: int) -> Event:
        job, size = self._jobs[number], self._runs[number].size
        job = job if job.queue else replace(job, queue=next(n for n, q in self._config.queues.items() if q.default))
        if phase == 2:
            return JobEnded(time, job.id, "done")
        if phase == 1:
            share = Share(MACHINE, 1, size.cpus, size.mem_mb, (GpuUse(0, 100, 0),) * size.gpus)
            job = replace(job, state="running", started=time, allocation=Allocation((share,)))
        return JobChanged(time, job)
