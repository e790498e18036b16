"""Benchmarks of the scheduler core alone. Each function returns its figures; times are CPU time.

`python -m hasched_soak.bench.core` prints them all, at full size and at a tenth of it.
"""

import json
import random
import statistics
import time
import tracemalloc
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from hasched.core import Core
from hasched.model.cluster import Facts, Gpu, Worker
from hasched.model.config import Cap, Config, Limit, Resource
from hasched.model.configfile import parse_config
from hasched.model.decisions import Dispatch
from hasched.model.events import ConfigChanged, Event, JobChanged, JobEnded, SlimJob, WorkerChanged
from hasched.model.jobs import Needs
from hasched.model.levels import LEVEL

USERS = 50
CONFIG = Config(
    scheduler=parse_config("").scheduler,
    limits={
        "user": Limit({"cpus": Cap(20, percent=True)}, per=("user",)),
        "project": Limit({"jobs": Cap(1_000_000), "gpus": Cap(100_000)}, per=("project",)),
    },
    resources={"licence": Resource(scope="shared", total=1_000_000)},
)
MIX = (
    (30, Needs()),
    (20, Needs(cpus=2, mem_mb=4096)),
    (15, Needs(cpus=4, mem_mb=16384)),
    (10, Needs(cpus=8, mem_mb=8192)),
    (8, Needs(mem_mb=2048, requests=("select[ssd]",))),
    (5, Needs(requests=("rusage[mem=2GB:licence=1]",))),
    (6, Needs(tasks=16, requests=("span[hosts=1]",))),
    (5, Needs(cpus=4, mem_mb=16384, gpus=1)),
    (1, Needs(tasks=32, requests=("span[ptile=16]",))),
)
"""Weights, and what is asked for."""


def _cluster(hosts: int) -> Core:
    """Hosts of 32 or 64 CPUs; half have a tag, and a tenth have eight GPUs."""
    core, gpus = Core(), tuple(Gpu(index, "A100", 81920, index // 4) for index in range(8))
    events: list[Event] = [ConfigChanged(0, 1, CONFIG)]
    for number in range(hosts):
        cpus = 64 if number % 3 else 32
        facts = Facts(cpus, cpus * 4096, () if number % 10 else gpus, tags=("ssd",) * (number % 2), level=LEVEL)
        events.append(WorkerChanged(0, Worker(f"n{number}", facts)))
    core.push(events)
    core.run_round(0)
    return core


def _jobs(first: int, count: int, seed: int = 0) -> Iterator[SlimJob]:
    rng = random.Random(seed)
    weights, kinds = zip(*MIX, strict=True)
    for job_id, needs in enumerate(rng.choices(kinds, weights, k=count), first):
        user = rng.randrange(USERS)
        yield SlimJob(job_id, f"u{user}", "normal", 0, needs, project=f"p{user % 5}", time_limit=3600)


def _start_all(core: Core, jobs: dict[int, SlimJob]) -> tuple[list[int], float]:
    """Runs rounds, confirming each one's dispatches, until one starts nothing. Returns the time in rounds too."""
    started: list[int] = []
    spent = 0.0
    while True:
        before = time.process_time()
        dispatches = [each for each in core.run_round(0).decisions if isinstance(each, Dispatch)]
        spent += time.process_time() - before
        if not dispatches:
            return started, spent
        started += (each.job for each in dispatches)
        core.push(
            JobChanged(0, replace(jobs[each.job], state="running", attempt=1, allocation=each.allocation, started=0))
            for each in dispatches
        )


def placements(hosts: int = 5000) -> dict[str, float]:
    """Mixed requests from many users, under limits, onto an idle cluster until it is about four fifths full."""
    core, jobs = _cluster(hosts), {job.id: job for job in _jobs(1, hosts * 11)}
    core.push(JobChanged(0, job) for job in jobs.values())
    started, spent = _start_all(core, jobs)
    return {"hosts": hosts, "placed": len(started), "placements_per_second": len(started) / spent}


def _median_round_ms(core: Core, batches: list[list[Event]]) -> float:
    times = []
    for events in batches:
        core.push(events)
        before = time.process_time()
        decisions = core.run_round(1).decisions
        times.append(time.process_time() - before)
        if any(isinstance(each, Dispatch) for each in decisions):
            raise AssertionError("a job started in a round that was meant to start none")
    return statistics.median(times) * 1000


def blocked_round(pending: int = 1_000_000, hosts: int = 5000) -> dict[str, float]:
    """A full cluster with a long backlog. Each measured round follows a submission or a cancellation."""
    core = _cluster(hosts)
    filling = {job.id: job for job in _jobs(1, hosts * 20)}
    core.push(JobChanged(0, job) for job in filling.values())
    _start_all(core, filling)
    first = len(filling) + 1
    before = time.process_time()
    core.push(JobChanged(0, job) for job in _jobs(first, pending, seed=1))
    ingest = time.process_time() - before
    while any(isinstance(each, Dispatch) for each in core.run_round(1).decisions):
        pass
    late = [replace(job, needs=Needs(cpus=64)) for job in _jobs(first + pending, 20, seed=2)]
    submits: list[list[Event]] = [[JobChanged(1, job)] for job in late]
    cancels: list[list[Event]] = [[JobEnded(1, job.id, "cancelled")] for job in late]
    round_ms = _median_round_ms(core, submits + cancels)
    before = time.process_time()
    for job_id in range(first + pending - 1000, first + pending):
        core.why(job_id, 1)
    return {
        "pending": core.summary().pending,
        "groups": core.summary().groups,
        "why_page_ms": (time.process_time() - before) * 1000,
        "round_ms": round_ms,
        "unprompted_round_ms": _median_round_ms(core, [[]] * 20),
        "jobs_ingested_per_second": pending / ingest,
    }


def pending_memory(pending: int = 100_000) -> dict[str, float]:
    """Of separate pending jobs, decoded as the live scheduler decodes them."""
    core, decoder = _cluster(10), msgspec.json.Decoder(JobChanged)
    tracemalloc.start()
    try:
        core.push(decoder.decode(msgspec.json.encode(JobChanged(0, job))) for job in _jobs(1, pending))
        used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    return {"pending": pending, "bytes_per_job": used / pending}


def first_placement(repeats: int = 2000) -> dict[str, float]:
    """Taking in one job and placing it, on an idle cluster of one host."""
    core, times, placed = Core(), [], 0
    core.push([WorkerChanged(0, Worker("w1", Facts(4, 4096, level=LEVEL)))])
    for job_id in range(1, repeats + 1):
        before = time.process_time()
        core.push([JobChanged(0, SlimJob(job_id, "u", "normal", 0))])
        decisions = core.run_round(0).decisions
        times.append(time.process_time() - before)
        placed += sum(isinstance(each, Dispatch) for each in decisions)
        core.push([JobEnded(0, job_id, "done")])
    return {"placed": placed, "placement_ms": statistics.median(times) * 1000}


def main() -> None:
    for tenth in (True, False):
        hosts, pending = (500, 100_000) if tenth else (5000, 1_000_000)
        print("placements", json.dumps(placements(hosts)))
        print("blocked_round", json.dumps(blocked_round(pending, hosts)))
    print("pending_memory", json.dumps(pending_memory()))
    print("first_placement", json.dumps(first_placement()))


if __name__ == "__main__":
    main()
