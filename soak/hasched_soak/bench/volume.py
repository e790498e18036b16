"""A very long queue, and a very long history."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from hasched.persistence.disk import LOG_FILE, SNAPSHOT_FILE
from hasched_soak.bench import wire
from hasched_soak.bench.cluster import BenchCluster, CpuMeter, local_cluster
from hasched_soak.bench.figures import Figure, require
from hasched_soak.bench.floor import median_ms
from hasched_soak.bench.speed import distinct_job

PAGE = 100
PROBE_PAUSE = 0.05
ROUNDS = 50
MB = 1e6


def pending(count: int) -> list[Figure]:
    with local_cluster() as cluster:
        cluster.occupy()
        term, empty, meter = cluster.term(), cluster.memory(), CpuMeter(cluster)
        with probing(cluster) as stalls:
            ids = cluster.submit_batches(count, distinct_job)
            rate = count / meter.seconds
            cluster.settle()
            figures = [
                Figure("filling the queue", rate, "/s", cpu_ms=meter.cpu_ms(count)),
                Figure("memory for a job", (cluster.memory() - empty) / count / 1000, "kB", at_most=2.5),
                Figure("a page of jobs, slowest kind", _page_ms(cluster, ids), "ms", at_most=50),
                Figure("restart of a controller", _restart(cluster, wipe=False), "s", at_most=15),
                Figure("resync of an empty controller", _restart(cluster, wipe=True), "s"),
            ]
        cluster.expect(running=1, pending=count)
        return [
            *figures,
            Figure("leader's longest stall", 1000 * max(stalls), "ms"),
            Figure("elections", cluster.term() - term, "", at_most=0),
        ]


@contextmanager
def probing(cluster: BenchCluster) -> Iterator[list[float]]:
    """The seconds that the leader takes over each health check meanwhile."""
    times: list[float] = []
    stop, leader = threading.Event(), cluster.leader

    def probe() -> None:
        while not stop.wait(PROBE_PAUSE):
            began = time.perf_counter()
            with suppress(OSError, wire.Declined):
                cluster.health(leader)
            times.append(time.perf_counter() - began)

    threading.Thread(target=probe, daemon=True).start()
    try:
        yield times
    finally:
        stop.set()


def _page_ms(cluster: BenchCluster, ids: list[int]) -> float:
    def page(query: str) -> None:
        found = cluster.call("GET", f"/v1/jobs?limit={PAGE}&{query}")["jobs"]
        require(len(found) >= min(PAGE, len(ids)), f"the page for {query} has only {len(found)} jobs")

    return max(median_ms(partial(page, query), 5, 0.02) for query in ("", "order=desc", "state=pending&reasons=1"))


def _restart(cluster: BenchCluster, *, wipe: bool) -> float:
    """Until the follower is ready and has caught up."""
    name = cluster.followers[0]
    cluster.kill(name)
    for file in (LOG_FILE, SNAPSHOT_FILE) if wipe else ():
        for path in (cluster.folder / name).glob(f"{file}*"):
            path.unlink()
    began = time.perf_counter()
    cluster.start(name)
    cluster.catch_up(name)
    spent = time.perf_counter() - began
    cluster.settle()
    return spent


def finished(count: int) -> list[Figure]:
    """The jobs are cancelled while they wait, since running a million takes half an hour. History keeps a tenth."""
    step = max(count // ROUNDS, 1)
    with local_cluster(f"[cluster]\nmax_history = {max(count // 10, 1)}\n") as cluster:
        cluster.occupy()
        meter, sizes = CpuMeter(cluster), []
        for _ in range(ROUNDS):
            cluster.submit_batches(step, distinct_job)
            cluster.call("POST", "/v1/jobs/cancel", {"states": ["pending"]})
            sizes.append((cluster.memory(), _disk(cluster, SNAPSHOT_FILE), _disk(cluster, LOG_FILE)))
        rate = step * ROUNDS / meter.seconds
        cluster.expect(running=1, cancelled=step * ROUNDS)
        figures = [Figure("submitted and cancelled", rate, "/s", cpu_ms=meter.cpu_ms(step * ROUNDS))]
    for name, series in zip(("memory", "snapshot and history", "raft log"), zip(*sizes, strict=True), strict=True):
        figures.append(Figure(f"{name}, peak of first half", max(series[: ROUNDS // 2]) / MB, "MB"))
        figures.append(Figure(f"{name}, peak of second half", max(series[ROUNDS // 2 :]) / MB, "MB"))
    return figures


def _disk(cluster: BenchCluster, file: str) -> int:
    return sum(path.stat().st_size for path in (cluster.folder / cluster.leader).glob(f"{file}*"))
