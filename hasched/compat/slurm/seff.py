"""`seff`: how much of what it asked for a job has used, whether it runs or has ended."""

import sys
from collections.abc import Iterator

from hasched.client.answers import JobUse
from hasched.client.jobs import ENDED, WAITING
from hasched.compat import words
from hasched.compat.columns import print_lines, span
from hasched.compat.line import CommandLine, UsageError, connect, job_refs
from hasched.compat.listing import ListedJob, fetch
from hasched.compat.slurm.steps import load_steps
from hasched.model.text import printable
from hasched.options.table import Option

OPTIONS = [Option("-d -v", "accepted")]
_LINE = CommandLine("seff ID", "seff 42", OPTIONS, mixed=True)


def seff(argv: list[str]) -> int:
    """An array has a report for each element."""
    _, given = _LINE.read(argv)
    if not given:
        raise UsageError("give a job's id")
    with connect() as transport:
        if not (jobs := fetch(transport, {}, job_refs(" ".join(given)))):
            print("Job not found.", file=sys.stderr)
            return 2
        load_steps("seff", transport, jobs, usage=True)
        print_lines([printable(line) for job in jobs for line in ("", *_report(job))][1:])
    return 0


def _report(job: ListedJob) -> Iterator[str]:
    row, state = job.row, words.recorded_state(job)
    yield f"Job ID: {words.raw_id(job)}"
    if row["parent"]:
        yield f"Array Job ID: {words.label(job)}"
    yield f"Cluster: {job.cluster}"
    yield f"User/Group: {row['user']}/{words.group(row['user'])[0]}"
    yield f"State: {state}" + f" (exit code {words.exit_code(job).partition(':')[0]})" * (row["state"] in ENDED)
    if row["hosts"] > 1:
        yield from (f"Nodes: {row['hosts']}", f"Cores per node: {row['cpus'] / row['hosts']:g}")
    else:
        yield f"Cores: {row['cpus']}"
    if row["state"] in WAITING or not job.hosts:
        yield f"Efficiency not available for jobs in the {state} state."
        return
    used, had = _used(job), row["elapsed"] * row["cpus"]
    yield f"CPU Utilized: {span(used['cpu_seconds'])}"
    yield f"CPU Efficiency: {_percent(used['cpu_seconds'], had)} of {span(had)} core-walltime"
    yield f"Job Wall-clock time: {span(row['elapsed'])}"
    yield f"Memory Utilized: {_size(used['summed_peaks_mb'])}" + " (estimated maximum)" * (row["hosts"] > 1)
    memory = row["mem_mb"] or sum(share.get("assured_mb", 0) for share in row["allocation"])
    yield f"Memory Efficiency: {_percent(used['summed_peaks_mb'], memory)} of {_size(memory)}"
    if row["gpus"]:
        busy = "not measured" if used["gpu_percent"] is None else f"{used['gpu_percent']:.2f}%"
        yield from (f"GPUs: {row['gpus']}", f"GPU Efficiency: {busy}")
        if used["gpu_mem_mb"]:
            yield f"GPU Memory Utilized: {_size(used['gpu_mem_mb'])} (most on one GPU)"


def _used(job: ListedJob) -> JobUse:
    """An older controller has only what is in the job's row."""
    cpu, peak = job.row["cpu_seconds"], job.row["peak_mem_mb"]
    return (job.history["used"] if job.history else job.detail.get("used")) or {
        "cpu_seconds": cpu,
        "mem_mb": 0,
        "peak_mem_mb": peak,
        "summed_peaks_mb": peak,
        "gpu_percent": None,
        "gpu_mem_mb": 0,
    }


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole if whole else 0:.2f}%"


def _size(mebibytes: int) -> str:
    power = min(max(mebibytes.bit_length() - 1, 0) // 10, 3)
    return f"{mebibytes / 1024**power:.2f} {'MGTP'[power]}B"
