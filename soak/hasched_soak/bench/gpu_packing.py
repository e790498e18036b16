"""How much of a GPU cluster each policy chain manages to allocate, on Alibaba's 2023 trace.

The method is that of Weng et al., "Beware of Fragmentation", USENIX ATC 2023: shuffle the jobs, draw more of them at
random until they ask for 130% of the GPUs, offer them one at a time, and let none end. A job that does not fit when it
arrives is dropped. The trace is in alibaba/clusterdata, under cluster-trace-gpu-v2023.
"""

import argparse
import csv
import io
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from hasched.core import Core
from hasched.core.admission import check_config
from hasched.model.cluster import Facts, Gpu, Worker
from hasched.model.config import Config, Scheduler
from hasched.model.configfile import parse_config
from hasched.model.decisions import Dispatch
from hasched.model.errors import Invalid
from hasched.model.events import ConfigChanged, JobChanged, JobEnded, SlimJob, WorkerChanged
from hasched.model.jobs import Needs
from hasched.model.text import decode_file

T = TypeVar("T")

DEMAND = 1.3
CPU_STEP = 10
"""The trace counts thousandths of a CPU and hasched counts whole ones, so here one stands for ten thousandths."""
DEFAULT = "default"
CHAINS = (
    DEFAULT,
    "random/random",
    "spread/spread",
    "binpack/numa,spread",
    "binpack/binpack",
    "fragmentation,binpack/fragmentation",
)
LARGE = 4
"""A job of this many GPUs needs most of a host, so it is the first to find no place."""


class Packing(NamedTuple):
    allocated: float
    """The part of the GPU capacity."""
    large_placed: float
    large_offered: float
    without_gpus_placed: float
    without_gpus_offered: float
    us_per_job: float


def _read(path: Path, convert: Callable[[dict[str, str]], T]) -> list[T]:
    try:
        rows = csv.DictReader(io.StringIO(decode_file(path.read_bytes(), str(path))))
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    try:
        return [convert(row) for row in rows]
    except KeyError as error:
        raise Invalid(f"{path} has no column {error}; give the node list first, then the pod list") from None
    except (ValueError, TypeError, csv.Error) as error:
        raise Invalid(f"{path}, line {rows.line_num}: {error}") from None


def _host(row: dict[str, str]) -> Worker:
    gpus = tuple(Gpu(index, row["model"]) for index in range(int(row["gpu"])))
    return Worker(row["sn"], Facts(int(row["cpu_milli"]) // CPU_STEP, int(row["memory_mib"]), gpus))


def _needs(row: dict[str, str]) -> Needs:
    gpus, percent = int(row["num_gpu"]), -(-int(row["gpu_milli"]) // 10)
    return Needs(
        cpus=max(-(-int(row["cpu_milli"]) // CPU_STEP), 1),
        mem_mb=int(row["memory_mib"]),
        gpus=gpus,
        gpu_percent=percent if gpus and percent < 100 else None,
        gpu_models=tuple(filter(None, (row.get("gpu_spec") or "").split("|"))),
    )


def _demand(needs: Needs) -> int:
    return needs.gpus * (needs.gpu_percent or 100)


def pack(hosts: list[Worker], jobs: list[Needs], chains: str, seed: int) -> Packing:
    """`chains` is a host policy and a GPU policy, joined by a slash, or the word `default`."""
    capacity, rng = 100 * sum(len(host.facts.gpus) for host in hosts), random.Random(seed)
    asked = sum(map(_demand, jobs))
    if not capacity or not asked:
        raise Invalid("the trace needs hosts with GPUs, and jobs that ask for them")
    offered = rng.sample(jobs, len(jobs))
    while asked < DEMAND * capacity:
        offered.append(rng.choice(jobs))
        asked += _demand(offered[-1])
    default = parse_config("").scheduler
    host_policy, _, gpu_policy = chains.partition("/")
    if chains == DEFAULT:
        host_policy, gpu_policy = default.host_policy, default.gpu_policy
    config = Config(scheduler=Scheduler(host_policy=host_policy, gpu_policy=gpu_policy))
    check_config(config)
    core, placed = Core(seed), list[Needs]()
    core.push([ConfigChanged(0, 1, config), *(WorkerChanged(0, host) for host in hosts)])
    began = time.process_time()
    for job_id, needs in enumerate(offered, 1):
        core.push([JobChanged(0, SlimJob(job_id, "user", "normal", 0, needs))])
        if any(isinstance(each, Dispatch) for each in core.run_round(0).decisions):
            placed.append(needs)
        else:
            core.push([JobEnded(0, job_id, "cancelled")])
    spent = time.process_time() - began
    large = [sum(needs.gpus >= LARGE for needs in each) for each in (placed, offered)]
    plain = [sum(not needs.gpus for needs in each) for each in (placed, offered)]
    return Packing(
        sum(map(_demand, placed)) / capacity, large[0], large[1], plain[0], plain[1], spent / len(offered) * 1e6
    )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="hasched bench gpu-packing", description=__doc__.splitlines()[0])
    parser.add_argument("nodes", type=Path, help="openb_node_list_gpu_node.csv")
    parser.add_argument("pods", type=Path, help="openb_pod_list_default.csv")
    parser.add_argument(
        "--chain", action="append", metavar="HOST_POLICY/GPU_POLICY", help="or `default`; may be repeated"
    )
    parser.add_argument("--seeds", type=int, default=10, help="how many shuffles to average (default: 10)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(argv)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    hosts, jobs = _read(options.nodes, _host), _read(options.pods, _needs)
    rows = []
    for chains in options.chain or CHAINS:
        runs = [pack(hosts, jobs, chains, seed) for seed in range(options.seeds)]
        mean, parts = Packing(*map(statistics.mean, zip(*runs, strict=True))), [run.allocated for run in runs]
        rows.append({"chain": chains, "min": min(parts), "max": max(parts), **mean._asdict()})
        if not options.json:
            print(
                f"{chains:40} {mean.allocated:6.2%}   ({min(parts):.2%} to {max(parts):.2%})   "
                f"{mean.large_placed:.1f} of {mean.large_offered:.1f} jobs of {LARGE} or more GPUs   "
                f"{mean.without_gpus_placed:.0f} of {mean.without_gpus_offered:.0f} without GPUs   "
                f"{mean.us_per_job:.0f} us a job",
                flush=True,
            )
    if options.json:
        print(json.dumps({"seeds": options.seeds, "chains": rows}))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except Invalid as error:
        sys.exit(str(error))
