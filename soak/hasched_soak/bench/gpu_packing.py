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
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hasched.core import Core
from hasched.core.admission import check_config
from hasched.model.cluster import Facts, Gpu, Worker
from hasched.model.config import Config, Scheduler
from hasched.model.decisions import Dispatch
from hasched.model.errors import Invalid
from hasched.model.events import ConfigChanged, JobChanged, JobEnded, SlimJob, WorkerChanged
from hasched.model.jobs import Needs
from hasched.model.text import decode_file

T = TypeVar("T")

DEMAND = 1.3
CPU_STEP = 10
"""The trace counts thousandths of a CPU and hasched counts whole ones, so here one stands for ten thousandths."""
CHAINS = (
    "random/random",
    "spread/spread",
    "binpack/numa,spread",
    "binpack/binpack",
    "fragmentation,binpack/fragmentation",
)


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


def allocated_fraction(hosts: list[Worker], jobs: list[Needs], chains: str, seed: int) -> float:
    """`chains` is a host policy and a GPU policy, joined by a slash."""
    capacity, rng = 100 * sum(len(host.facts.gpus) for host in hosts), random.Random(seed)
    asked = sum(map(_demand, jobs))
    if not capacity or not asked:
        raise Invalid("the trace needs hosts with GPUs, and jobs that ask for them")
    offered = rng.sample(jobs, len(jobs))
    while asked < DEMAND * capacity:
        offered.append(rng.choice(jobs))
        asked += _demand(offered[-1])
    host_policy, _, gpu_policy = chains.partition("/")
    config = Config(scheduler=Scheduler(host_policy=host_policy, gpu_policy=gpu_policy))
    check_config(config)
    core, allocated = Core(seed), 0
    core.push([ConfigChanged(0, 1, config), *(WorkerChanged(0, host) for host in hosts)])
    for job_id, needs in enumerate(offered, 1):
        core.push([JobChanged(0, SlimJob(job_id, "user", "normal", 0, needs))])
        if any(isinstance(each, Dispatch) for each in core.run_round(0).decisions):
            allocated += _demand(needs)
        else:
            core.push([JobEnded(0, job_id, "cancelled")])
    return allocated / capacity


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="hasched bench gpu-packing", description=__doc__.splitlines()[0])
    parser.add_argument("nodes", type=Path, help="openb_node_list_gpu_node.csv")
    parser.add_argument("pods", type=Path, help="openb_pod_list_default.csv")
    parser.add_argument("--chain", action="append", metavar="HOST_POLICY/GPU_POLICY", help="may be repeated")
    parser.add_argument("--seeds", type=int, default=10, help="how many shuffles to average (default: 10)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(argv)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    hosts, jobs = _read(options.nodes, _host), _read(options.pods, _needs)
    rows = []
    for chains in options.chain or CHAINS:
        parts = [allocated_fraction(hosts, jobs, chains, seed) for seed in range(options.seeds)]
        rows.append({"chain": chains, "allocated": statistics.mean(parts), "min": min(parts), "max": max(parts)})
        if not options.json:
            print(
                f"{chains:40} {statistics.mean(parts):6.2%}   ({min(parts):.2%} to {max(parts):.2%})",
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
