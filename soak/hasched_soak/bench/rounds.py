"""Whether the core's work follows what changed, and not the size of the queue, the fleet or the user base.

Times are CPU time, with the default scheduler unless a figure names a picker.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from hasched.core import Core
from hasched.model.cluster import Facts, FairUsage, Gpu, Worker
from hasched.model.configfile import parse_config
from hasched.model.decisions import Dispatch
from hasched.model.events import ConfigChanged, Event, FairUsageChanged, JobChanged, JobEnded, SlimJob, WorkerChanged
from hasched.model.jobs import Needs
from hasched.model.levels import LEVEL
from hasched_soak.bench.figures import Figure, require

REPEATS = 15
_GPUS = tuple(Gpu(index, "A100", 81920, index // 2) for index in range(4))
_SHAPES: dict[str, Callable[[int], Needs]] = {
    "--mem N": lambda n: Needs(gpus=1, mem_mb=100 + n),
    "select[mem>N] rusage[mem=N]": lambda n: Needs(gpus=1, requests=(f"select[mem>{100 + n}] rusage[mem={100 + n}]",)),
}


class _Cluster:
    """A core whose dispatches are confirmed at once."""

    def __init__(self, config: str, hosts: int) -> None:
        self.core, self.jobs, self.spent, self.now = Core(), dict[int, SlimJob](), 0.0, 0.0
        self.core.push([ConfigChanged(0, 1, parse_config(config)), *map(self.host, range(hosts))])

    def host(self, number: int) -> Event:
        return WorkerChanged(self.now, Worker(f"n{number}", Facts(16, 262144, _GPUS, tags=("ssd",), level=LEVEL)))

    def job(self, needs: Needs, user: str = "") -> Event:
        job_id = len(self.jobs) + 1
        job = self.jobs[job_id] = SlimJob(job_id, user or f"u{job_id % 50}", "normal", self.now, needs, time_limit=3600)
        return JobChanged(self.now, job)

    def step(self, events: Iterable[Event]) -> list[int]:
        """The jobs that start. `spent` is the time for the events, and for rounds until one is not cut short."""
        events, started, due = list(events), list[Dispatch](), True
        self.now += 1
        began = time.process_time()
        self.core.push(events)
        while due:
            outcome = self.core.run_round(self.now)
            started += (each for each in outcome.decisions if isinstance(each, Dispatch))
            due = outcome.next_due == self.now
        self.spent = time.process_time() - began
        running = (
            replace(self.jobs[each.job], state="running", attempt=1, allocation=each.allocation, started=self.now)
            for each in started
        )
        self.core.push(JobChanged(self.now, job) for job in running)
        return [each.job for each in started]


def shapes(count: int) -> list[Figure]:
    """Every GPU is taken, and each waiting job asks for a GPU and an amount of memory of its own."""
    count = max(count, REPEATS)
    figures = [figure for name, needs in _SHAPES.items() for figure in _behind_shapes(name, needs, count)]
    return [*figures, _among_sizes(count)]


def _among_sizes(count: int) -> Figure:
    """Every CPU is taken. A quarter of the waiting jobs fit what one job frees, and most must not pass a wide one."""
    hosts, rng, times = max(count // 100, REPEATS), random.Random(0), []
    cluster = _Cluster("", hosts)
    running = cluster.step(cluster.job(Needs(cpus=4, mem_mb=1024)) for _ in range(4 * hosts))
    cluster.step(cluster.job(Needs(cpus=rng.randint(1, 16), mem_mb=100 + n)) for n in range(count))
    for job_id in rng.sample(running, REPEATS):
        cluster.step([JobEnded(cluster.now, job_id, "done")])
        times.append(cluster.spent * 1000)
    return Figure("1 to 16 CPUs: a job ends", statistics.median(times), "ms", at_most=3)


def _behind_shapes(name: str, needs: Callable[[int], Needs], count: int) -> list[Figure]:
    hosts = max(count // 10, REPEATS)
    cluster = _Cluster("", hosts)
    running = cluster.step(cluster.job(Needs(gpus=1, mem_mb=1024)) for _ in range(4 * hosts))
    require(not cluster.step(cluster.job(needs(n)) for n in range(count)), "a job started with every GPU taken")
    taking_in = cluster.spent
    times: dict[str, list[float]] = {"a GPU job ends": [], "a CPU job comes": [], "a CPU job ends": []}

    def timed(what: str, event: Event, starts: int) -> list[int]:
        started = cluster.step([event])
        require(len(started) == starts, f"{len(started)} jobs started when {what}, not {starts}")
        times[what].append(cluster.spent * 1000)
        return started

    for job_id in running[:REPEATS]:
        timed("a GPU job ends", JobEnded(cluster.now, job_id, "done"), 1)
        (plain,) = timed("a CPU job comes", cluster.job(Needs()), 1)
        timed("a CPU job ends", JobEnded(cluster.now, plain, "done"), 0)
    figures = [
        Figure(f"{name}: {what}", statistics.median(each), "ms", at_most=3 if what.endswith("ends") else None)
        for what, each in times.items()
    ]
    return [*figures, Figure(f"{name}: taking in a shape", taking_in / count * 1000, "ms")]


def join(hosts: int) -> list[Figure]:
    """Under a limit, with four jobs on each host. The time runs until a job has been placed on the new host."""
    cluster, times = _Cluster('[limits.user]\nper = ["user"]\ncpus = "50%"', hosts), []
    needs = Needs(cpus=4, mem_mb=4096, gpus=1, requests=("select[ssd]",))
    cluster.step(cluster.job(needs) for _ in range(4 * hosts))
    for number in range(hosts, hosts + REPEATS):
        waiting = replace(needs, cpus=16, gpus=4)
        require(not cluster.step([cluster.job(waiting)]), "a job started on a full cluster")
        require(cluster.step([cluster.host(number)]), "the new host got no job")
        times.append(cluster.spent * 1000)
    return [Figure("a host joins", statistics.median(times), "ms", at_most=5)]


def fairshare(users: int) -> list[Figure]:
    """Each user has past usage and five jobs, of which two fit. Each job left waiting is then asked `why`."""
    figures = []
    for name, config in (("default", ""), ("fairshare", '[scheduler]\npicker = "fairshare"')):
        cluster = _Cluster(config, users // 8 + 1)
        cluster.core.push(FairUsageChanged(0, FairUsage("", f"u{n}", 1000.0 + n, 0.0)) for n in range(users))
        started = cluster.step(cluster.job(Needs(), f"u{n % users}") for n in range(5 * users))
        require(len(started) >= 2 * users, "the cluster did not fill")
        waiting, began = cluster.jobs.keys() - started, time.process_time()
        require(all(cluster.core.why(job_id, cluster.now).position for job_id in waiting), "a job has no place")
        asking = time.process_time() - began
        figures.append(Figure(f"{name}: starting jobs, for a user", cluster.spent / users * 1000, "ms"))
        figures.append(Figure(f"{name}: `why`, for a user", asking / users * 1000, "ms"))
    return figures
