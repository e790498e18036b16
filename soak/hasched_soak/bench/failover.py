"""How long the cluster stands still when its leader crashes or falls silent."""

import signal
import statistics
import time
from pathlib import Path

from hasched_soak.bench import wire
from hasched_soak.bench.cluster import SLOTS, BenchCluster, local_cluster, until
from hasched_soak.bench.figures import Figure, require
from hasched_soak.real.processes import send

ACKNOWLEDGED = 200
"""Writes just before each fault, none of which may be lost."""
TRY_SECONDS = 0.1
DISPATCH_FAILOVERS = 3
HELD = {"command": ["true"], "hold": True}


def crash(count: int) -> list[Figure]:
    return _failovers(count, signal.SIGKILL, "crash", 0.3)


def silence(count: int) -> list[Figure]:
    return _failovers(count, signal.SIGSTOP, "silence", 1.2)


def _failovers(count: int, fault: signal.Signals, name: str, target: float) -> list[Figure]:
    with local_cluster() as cluster:
        gaps = [_gap(cluster, fault, turn) for turn in range(count)]
        cluster.expect(held=count * (ACKNOWLEDGED + 1))
    return [
        Figure(f"{name} to next write, median", statistics.median(gaps), "s", at_most=target),
        Figure(f"{name} to next write, longest", max(gaps), "s"),
    ]


def _gap(cluster: BenchCluster, fault: signal.Signals, turn: int) -> float:
    old, pid, message = cluster.leader, cluster.pid(cluster.leader), cluster.submission(HELD)
    term, port = cluster.term(), cluster.port(cluster.followers[turn % 2])

    def write() -> object:
        with wire.BareConnection(port, TRY_SECONDS) as connection:
            return connection.ask(message)

    cluster.submit((cluster.submission(HELD) for _ in range(ACKNOWLEDGED)), 8)
    began = time.perf_counter()
    send([pid], fault)
    until(write, "a write to be accepted", pause=0.01)
    gap = time.perf_counter() - began
    if fault == signal.SIGSTOP:
        send([pid], signal.SIGCONT)
    else:
        cluster.start(old)
    cluster.settle()
    require(cluster.term() > term, "there was no election")
    return gap


def dispatch(pending: int) -> list[Figure]:
    """A running job ends as the leader dies. The clock stops when the process of the next one has started."""
    with local_cluster() as cluster:
        starts = cluster.folder / "starts"
        count = pending + SLOTS + DISPATCH_FAILOVERS
        script = 'echo $$ >>"$0"; exec sleep 86400'
        cluster.submit_batches(count, lambda number: {"command": ["sh", "-c", script, str(starts), str(number)]})
        until(lambda: len(_pids(starts)) == SLOTS, "the slots to fill")
        gaps = [_dispatch_gap(cluster, starts, turn) for turn in range(DISPATCH_FAILOVERS)]
        cluster.settle()
        cluster.expect(pending=pending, running=SLOTS, failed=DISPATCH_FAILOVERS)
    return [Figure("crash to next start, median", statistics.median(gaps), "s", at_most=1)]


def _dispatch_gap(cluster: BenchCluster, starts: Path, turn: int) -> float:
    cluster.settle()
    victims = cluster.pid(cluster.leader), _pids(starts)[turn]
    began = time.perf_counter()
    send(victims, signal.SIGKILL)
    until(lambda: len(_pids(starts)) > SLOTS + turn, "the next job to start", pause=0.005)
    gap = time.perf_counter() - began
    cluster.start(cluster.leader)
    return gap


def _pids(starts: Path) -> list[int]:
    return [int(line) for line in starts.read_text().split()]
