"""`hasched bench`: runs the benchmarks one after another, each on a cluster of its own, and prints their figures.

A missed target is a figure like any other. The exit code is 1 only where the work that was timed went wrong.
"""

import os
import platform
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import psutil

from hasched.cli.output import note, print_json, print_table
from hasched.cli.parsing import Parser, names, typed
from hasched.model.errors import Invalid, nearest
from hasched.version import __version__
from hasched_soak.bench import accounting, core, failover, fleet, floor, gpu_packing, real_jobs, rounds, speed, volume
from hasched_soak.bench.figures import Figure, Measurement, Spoiled, print_report

EXAMPLE = """\
hasched bench --list
hasched bench --only submits,jobs
hasched bench --scale 0.1 --json
hasched bench gpu-packing NODES.csv PODS.csv"""
MAX_SCALE = 2.0


class Benchmark(NamedTuple):
    run: Callable[[int], list[Figure]]
    size: int
    of: str
    summary: str
    tenth: bool = False
    """It is measured at a tenth of its size too, to show how the cost grows."""


def _placements(hosts: int) -> list[Figure]:
    return [Figure("placements", core.placements(hosts)["placements_per_second"], "/s", at_least=30_000)]


def _blocked_round(pending: int) -> list[Figure]:
    spent = core.blocked_round(pending, max(pending // 200, 10))["round_ms"]
    return [Figure("a round that starts nothing", spent, "ms", at_most=5)]


BENCHMARKS = {
    "floor": Benchmark(floor.floor, 2000, "processes", "the machine alone; part of every run"),
    "idle": Benchmark(speed.idle, 10, "seconds", "CPU of an idle cluster"),
    "start": Benchmark(speed.start, 20, "jobs", "submit to start on an idle cluster, by API"),
    "command": Benchmark(speed.command, 20, "submits", "`hasched submit` as a process"),
    "submits": Benchmark(speed.submits, 20_000, "jobs", "durable submits, one a request, 32 clients", True),
    "batches": Benchmark(speed.batches, 100_000, "jobs", "durable submits, 1,000 a request", True),
    "jobs": Benchmark(speed.jobs, 2000, "jobs", "`true` end to end on 16 slots, separate and as an array", True),
    "outputs": Benchmark(real_jobs.outputs, 2000, "jobs", "the same with an output file, and as another user"),
    "pool": Benchmark(real_jobs.pool, 10_000, "calls", "Python calls that do nothing, in a pool of two jobs"),
    "sbatch": Benchmark(real_jobs.sbatch, 40, "submits", "`sbatch` and `squeue` through the worker's socket"),
    "sacct": Benchmark(accounting.sacct, 200_000, "jobs", "`sacct -a -X` of a long history"),
    "crash": Benchmark(failover.crash, 20, "failovers", "leader killed, to the next accepted write"),
    "silence": Benchmark(failover.silence, 20, "failovers", "leader frozen, to the next accepted write"),
    "dispatch": Benchmark(failover.dispatch, 100_000, "pending", "leader killed, to the next job's start", True),
    "workers": Benchmark(fleet.workers, 1000, "workers", "stand-in workers through a failover", True),
    "pending": Benchmark(volume.pending, 10**6, "jobs", "memory, pages, restart and resync with a long queue", True),
    "finished": Benchmark(volume.finished, 10**6, "jobs", "memory and disk as jobs finish", True),
    "placements": Benchmark(_placements, 5000, "hosts", "the core alone: mixed requests, limits on", True),
    "round": Benchmark(_blocked_round, 10**6, "pending", "the core alone: a round where nothing can start", True),
    "shapes": Benchmark(rounds.shapes, 20_000, "shapes", "the core alone: a round after one job ends", True),
    "join": Benchmark(rounds.join, 2000, "hosts", "the core alone: a host joins a busy cluster", True),
    "fairshare": Benchmark(rounds.fairshare, 2000, "users", "the core alone: the cost of a user", True),
}


def main(argv: list[str]) -> int:
    if argv[:1] == ["gpu-packing"]:
        return gpu_packing.main(argv[1:])
    parser = Parser("bench", "Measures three-controller clusters that it starts under $TMPDIR.", EXAMPLE, json=True)
    parser.add_argument("--list", action="store_true", help="name the benchmarks, and run none")
    parser.add_argument("--only", type=typed(_known), action="extend", metavar="NAME,...", help="default: all")
    parser.add_argument("--scale", type=typed(_scale), default=1.0, metavar="X", help="multiplies every size")
    options = parser.parse_args(argv)
    chosen = {name: each for name, each in BENCHMARKS.items() if name in ("floor", *(options.only or BENCHMARKS))}
    if options.list:
        _list(chosen, options.scale, options.json)
        return 0
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
        signal.signal(number, signal.default_int_handler)
    measurements: list[Measurement] = []
    try:
        for name, benchmark in chosen.items():
            measurements.extend(_measure(name, size) for size in _sizes(benchmark, options.scale))
    finally:
        _report(measurements, options.scale, options.json)
    return int(any(each.problem for each in measurements))


def _known(text: str) -> list[str]:
    for name in names(text) or [text]:
        if name not in BENCHMARKS:
            raise Invalid(f"there is no benchmark {name!r}; {nearest(name, BENCHMARKS)}")
    return names(text)


def _scale(text: str) -> float:
    try:
        if 0 < (scale := float(text)) <= MAX_SCALE:
            return scale
    except ValueError:
        pass
    raise Invalid(f"{text!r} is not a number above 0 and up to {MAX_SCALE:g}")


def _sizes(benchmark: Benchmark, scale: float) -> list[int]:
    fractions = (0.1, 1) if benchmark.tenth else (1,)
    return sorted({max(round(benchmark.size * scale * fraction), 1) for fraction in fractions})


def _list(chosen: dict[str, Benchmark], scale: float, as_json: bool) -> None:
    rows = [(name, _sizes(each, scale), each.of, each.summary) for name, each in chosen.items()]
    headers = ("name", "sizes", "of", "measures")
    if as_json:
        print_json({"benchmarks": [dict(zip(headers, row, strict=True)) for row in rows]})
    else:
        print_table(headers, rows)


def _measure(name: str, size: int) -> Measurement:
    note(f"{name}: {size:,} {BENCHMARKS[name].of}")
    began, others = time.monotonic(), _others_cpu_seconds()
    try:
        figures, problem = BENCHMARKS[name].run(size), None
    except (Spoiled, OSError, psutil.Error) as error:
        figures, problem = [], str(error)
        note(f"{name} failed: {problem}")
    seconds = time.monotonic() - began
    return Measurement(name, size, figures, seconds, max((_others_cpu_seconds() - others) / seconds, 0.0), problem)


def _others_cpu_seconds() -> float:
    """Between benchmarks, when every process of the last one has been reaped."""
    machine = psutil.cpu_times()
    return float(machine.user + machine.nice + machine.system + machine.steal - sum(os.times()[:4]))


def _report(measurements: list[Measurement], scale: float, as_json: bool) -> None:
    cores, memory_mb = len(os.sched_getaffinity(0)), psutil.virtual_memory().total >> 20
    if not as_json:
        print(f"hasched {__version__}, Python {platform.python_version()}, {cores} cores, {memory_mb:,} MiB\n")
        print_report(measurements)
        return
    rows = msgspec.to_builtins(measurements)
    for row, measurement in zip(rows, measurements, strict=True):
        for shown, figure in zip(row["figures"], measurement.figures, strict=True):
            shown["met"] = figure.met
    machine = {"cores": cores, "memory_mb": memory_mb, "python": platform.python_version()}
    print_json({"version": __version__, "machine": machine, "scale": scale, "measurements": rows})
