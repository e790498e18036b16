"""What each host of a step is told: its tasks, with Slurm's variables for them."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, cast

from hasched.compat.slurm.layout import cpu_binding, gpus_of_task, ranks_of
from hasched.compat.slurm.programs import Programs
from hasched.compat.slurm.stepfiles import StepFiles
from hasched.console.terminal import terminal_size
from hasched.model.hostnames import short_counts, short_hosts
from hasched.options import containers
from hasched.options.table import Settings

if TYPE_CHECKING:
    from hasched.client.answers import Granted, Placement, StepShare
    from hasched.client.requests import PartSpec, StepAsk, TaskSpec

Variables = dict[str, str | None]


def parts_of(
    place: Placement,
    ask: StepAsk,
    grant: Granted,
    settings: Settings,
    programs: Programs,
    around: PartSpec,
    files: StepFiles,
    takers: Container[int],
) -> list[PartSpec]:
    """`around` has the variables, folder and umask of `srun` itself. `takers` are the ranks that get its input."""
    shares, table = grant["shares"], settings.get("cpu_table")
    ranks, commands = ranks_of(shares, settings), programs.of_ranks(ask["tasks"])
    rows, columns = terminal_size() or (24, 80)
    common: PartSpec = around | {
        "number": grant["number"],
        "hosts": [share["host"] for share in shares],
        "ranks": ranks,
        "command": programs.command,
        "cpus_per_task": ask["cpus"] or 1,
        "nearest_gpus": settings.get("accel_bind", False) or settings.get("gpu_bind", [""])[0] == "closest",
        "prolog": settings.get("task_prolog", ""),
        "epilog": settings.get("task_epilog", ""),
        "mpi": settings.get("mpi", ""),
    }
    common |= _container(settings)
    if settings.get("pty"):
        common |= {"pty": True, "rows": rows, "columns": columns}
    of_step = _of_step(place, grant, settings, around) | dict(around.get("variables", {}))
    of_job = {share["host"]: share for share in place["hosts"]}
    parts = []
    for node, share in enumerate(shares):
        gpus = [of_job[share["host"]]["gpus"][at]["index"] for at in share["gpus"]]
        tasks: list[TaskSpec] = [
            {
                "command": commands[rank],
                "variables": {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local_rank)},
                "gpus": gpus_of_task(gpus, local_rank, ask, settings),
                "cores": table[local_rank % len(table)] if table else (),
                "input": rank in takers,
            }
            for local_rank, rank in enumerate(ranks[node])
        ]
        variables = of_step | _of_host(node, share, ranks[node], gpus, of_job[share["host"]]["cpus"])
        own: PartSpec = {"tasks": tasks, "variables": variables, "cpus": share["cpus"], "mem_mb": share["mem_mb"]}
        parts.append(common | own | files.of_host(node) | {"bind": cpu_binding(share, ask, settings)})
    return parts


def _container(settings: Settings) -> PartSpec:
    """Only what is asked for, since an older worker refuses a field that it does not know."""
    asked = {key: settings[key] for key in containers.KEYS if key in settings}
    if "container" in asked and (named := [each.partition("=")[0] for each in settings.get("variables", ())]):
        asked["container_env"] = [*asked.get("container_env", ()), *named]
    return cast("PartSpec", asked)


def _of_step(place: Placement, grant: Granted, settings: Settings, around: PartSpec) -> Variables:
    shares = grant["shares"]
    size, layout = sum(share["tasks"] for share in shares), short_counts(share["tasks"] for share in shares)
    counts = {"SLURM_NTASKS": size, "SLURM_NPROCS": size, "SLURM_NNODES": len(shares), "SLURM_TASKS_PER_NODE": layout}
    values: dict[str, object] = (
        {name: os.environ.get(name) for name in counts} if settings.get("preserve") else {**counts}
    )
    values |= dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), place["job"])
    values |= dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), grant["number"])
    values |= {"SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_NUM_NODES": len(shares), "SLURM_STEP_TASKS_PER_NODE": layout}
    values |= {"SLURM_STEP_NODELIST": short_hosts(share["host"] for share in shares), "SRUN_DEBUG": 3}
    values |= {"SLURM_UMASK": f"{around.get('umask') or 0:04o}"}
    asked = {"SLURM_CPUS_PER_TASK": "cpus", "SLURM_JOB_NAME": "name", "SLURM_DISTRIBUTION": "dealing_said"}
    asked |= {"SLURM_NTASKS_PER_NODE": "tasks_per_host", "SLURM_MEM_PER_NODE": "mem_per_host_mb"}
    asked |= {"SLURM_MEM_PER_CPU": "mem_per_cpu", "SLURM_MEM_PER_GPU": "mem_per_gpu", "SLURM_GPUS_PER_TASK": "gpus"}
    if settings.keys() & {"mem_per_host_mb", "mem_per_cpu", "mem_per_gpu"}:
        values |= {name: None for name in asked if name.startswith("SLURM_MEM_")}
    values |= {name: settings[key] for name, key in asked.items() if key in settings}
    values |= {f"SLURM_CPU_BIND_{name}": text for name, text in settings.get("cpu_bind_said", {}).items()}
    values |= {"SLURM_OVERCOMMIT": 1} if settings.get("overcommit") else {}
    return {name: None if value is None else str(value) for name, value in values.items()}


def _of_host(node: int, share: StepShare, ranks: Sequence[int], gpus: Sequence[int], of_job: int) -> Variables:
    indexes = dict.fromkeys(map(str, gpus))
    return {
        "SLURMD_NODENAME": share["host"],
        "SLURM_NODEID": str(node),
        "SLURM_GTIDS": ",".join(map(str, ranks)),
        "SLURM_CPUS_ON_NODE": str(len(share["cpus"]) or of_job),
        "SLURM_STEP_GPUS": ",".join(indexes) or None,
        "SLURM_GPUS_ON_NODE": str(len(indexes)) if indexes else None,
    }
