"""Rates and latencies of a healthy cluster."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from hasched_soak.bench import wire
from hasched_soak.bench.cluster import HASCHED, BenchCluster, CpuMeter, local_cluster, until
from hasched_soak.bench.figures import Figure, require
from hasched_soak.bench.floor import median_ms

CLIENTS = 32
IDLE_PAUSE = 0.3
TRUE = {"command": ["true"]}


def distinct_job(number: int) -> object:
    """No two are equal, so none can share its record with another."""
    return {"command": ["true", f"--input=sample-{number}.dat"]}


def submits(count: int) -> list[Figure]:
    with local_cluster() as cluster:
        cluster.occupy()
        messages = [cluster.submission(distinct_job(number)) for number in range(count)]
        meter = CpuMeter(cluster)
        cluster.submit(messages, CLIENTS)
        rate = count / meter.seconds
        cluster.expect(running=1, pending=count)
        return [Figure("durable submits, one a request", rate, "/s", at_least=3000, cpu_ms=meter.cpu_ms(count))]


def batches(count: int) -> list[Figure]:
    with local_cluster() as cluster:
        cluster.occupy()
        meter = CpuMeter(cluster)
        cluster.submit_batches(count, distinct_job)
        rate = count / meter.seconds
        cluster.expect(running=1, pending=count)
        return [Figure("durable submits in batches", rate, "/s", at_least=20_000, cpu_ms=meter.cpu_ms(count))]


def jobs(count: int) -> list[Figure]:
    with local_cluster() as cluster:
        array = TRUE | {"array": f"1-{count}"}
        figures = [
            run_jobs(cluster, "separate", [cluster.submission(TRUE) for _ in range(count)], count, 500),
            run_jobs(cluster, "as an array", [cluster.submission(array)], count, 500),
        ]
        cluster.expect(done=2 * count)
        return figures


def run_jobs(cluster: BenchCluster, kind: str, messages: list[bytes], count: int, target: int | None = None) -> Figure:
    cluster.settle()
    meter = CpuMeter(cluster)
    ids = cluster.submit(messages, CLIENTS)
    cluster.wait([max(ids)])
    until(lambda: _is_empty(cluster), "the jobs to end", pause=0.005)
    return Figure(f"`true` jobs, {kind}", count / meter.seconds, "/s", at_least=target, cpu_ms=meter.cpu_ms(count))


def _is_empty(cluster: BenchCluster) -> bool:
    counts = cluster.call("GET", "/v1/status")["jobs"]
    return not (counts.get("pending") or counts.get("running"))


def start(count: int) -> list[Figure]:
    """From before the request is sent to the time that the job's own `date` prints."""
    with local_cluster() as cluster, wire.BareConnection(cluster.port()) as connection:
        times = [_time_to_start(cluster, connection, cluster.folder / f"start-{number}") for number in range(count + 1)]
        until(lambda: _is_empty(cluster), "the jobs to end")
        cluster.expect(done=count + 1)
        return [Figure("submit to start, median", 1000 * statistics.median(times[1:]), "ms", at_most=15)]


def _time_to_start(cluster: BenchCluster, connection: wire.BareConnection, stamp: Path) -> float:
    message = cluster.submission({"command": ["sh", "-c", 'date +%s.%N >"$0"', str(stamp)]})
    began = time.time()
    connection.ask(message)
    time.sleep(IDLE_PAUSE)
    return float(until(stamp.read_text, "a job to start")) - began


def command(count: int) -> list[Figure]:
    script = Path(sys.executable).with_name("hasched")
    words = [*([str(script)] if script.exists() else HASCHED), "submit", "--", "true"]
    with local_cluster() as cluster:
        cluster.occupy()

        def submit() -> None:
            done = subprocess.run(words, env=cluster.env, cwd=cluster.folder, capture_output=True, check=False)
            require(done.returncode == 0, f"hasched submit failed: {done.stderr.decode(errors='replace')}")

        spent = median_ms(submit, count)
        cluster.expect(running=1, pending=count)
        return [Figure("`hasched submit`, median", spent, "ms", at_most=75)]


def idle(seconds: int) -> list[Figure]:
    """Its operation is one second."""
    with local_cluster() as cluster:
        meter = CpuMeter(cluster)
        time.sleep(seconds)
        cpu_ms = meter.cpu_ms(meter.seconds)
        cluster.expect()
        percent = (sum(cpu_ms.values()) - cpu_ms["generator"]) / 10
        return [Figure("CPU of an idle cluster", percent, "% of a core", at_most=3, cpu_ms=cpu_ms)]
