"""`--json`, with the keys of Slurm's OpenAPI v0.0.38 for which hasched has a value."""

import json
from collections.abc import Iterable
from typing import Any

from hasched.client.answers import WorkerView
from hasched.client.jobs import ENDED
from hasched.compat import words
from hasched.compat.line import SLURM_VERSION
from hasched.compat.listing import ListedJob
from hasched.compat.slurm import nodes, sacct_fields
from hasched.model.units import format_signal

Json = dict[str, Any]


def print_json(key: str, records: Iterable[Json]) -> int:
    version = dict(zip(("major", "minor", "micro"), map(int, SLURM_VERSION.split(".")), strict=True))
    meta = {
        "plugin": {"type": "openapi/v0.0.38", "name": "hasched"},
        "Slurm": {"version": version, "release": SLURM_VERSION},
    }
    print(json.dumps({"meta": meta, "errors": [], key: list(records)}, indent=2))
    return 0


def _second(moment: float | None) -> int:
    return int(moment or 0)


def _text(shown: str) -> str:
    return "" if shown in (words.NULL, "N/A") else shown


def queued_job(job: ListedJob) -> Json:
    row, spec, given = job.row, job.spec, job.given
    (group, gid), per_cpu = words.group(row["user"]), given.get("mem-per-cpu", "")
    return {
        "account": row["project"],
        "array_job_id": row["parent"] or 0,
        "array_task_id": None if job.folded else row["index"],
        "array_task_string": job.folded and words.indexes(job),
        "array_max_tasks": job.array["throttle"] if job.array else 0,
        "batch_flag": not spec["interactive"],
        "batch_host": next(iter(job.hosts), ""),
        "cluster": job.cluster,
        "command": _text(words.command(job)),
        "comment": row["comment"],
        "cpus": words.cpus(job),
        "cpus_per_task": spec["cpus"],
        "current_working_directory": row["cwd"],
        "dependency": _text(words.dependency(job)),
        "derived_exit_code": words.as_wait_status(words.derived_exit_code(job)),
        "eligible_time": _second(words.eligible(job)),
        "end_time": _second(words.end(job)),
        "excluded_nodes": words.short_hosts(spec["exclude_hosts"]),
        "exit_code": words.wait_status(job),
        "features": given.get("constraint", ""),
        "flags": [],
        "gres_detail": [words.gpu_detail(share) for share in row["allocation"] if share["gpus"]],
        "group_id": gid,
        "group_name": group,
        "job_id": words.raw_id(job),
        "job_resources": _allocation(job),
        "job_state": words.state(job),
        "licenses": given.get("licenses", ""),
        "memory_per_cpu": int(per_cpu) if per_cpu.isdecimal() else None,
        "memory_per_node": None if per_cpu else row["mem_mb"] // words.node_count(job),
        "minimum_cpus_per_node": words.least_cpus(job),
        "name": words.name(job),
        "nice": words.nice(job),
        "node_count": words.node_count(job),
        "nodes": words.node_list(job),
        "partition": row["queue"],
        "priority": words.priority(job),
        "qos": words.qos(job),
        "requeue": bool(words.may_requeue(job)),
        "required_nodes": words.short_hosts(spec["include_hosts"]),
        "restart_cnt": words.restarts(job),
        "resv_name": spec["reservation"],
        "shared": "none" if spec["exclusive"] else None,
        "standard_error": words.file(job, "stderr"),
        "standard_input": words.file(job, "stdin"),
        "standard_output": words.file(job, "stdout"),
        "start_time": _second(job.start),
        "state_description": row["reason"],
        "state_reason": words.reason(job),
        "submit_time": _second(row["submitted"]),
        "tasks": words.tasks(job),
        "tasks_per_node": spec["tasks_per_host"] or 0,
        "time_limit": words.minutes(job),
        "tres_alloc_str": words.resources(job) if job.hosts else "",
        "tres_per_job": "gres:gpu:" + given["gpus"] if "gpus" in given else "",
        "tres_per_node": _text(words.gres(job)),
        "tres_per_task": "gres:gpu:" + given["gpus-per-task"] if "gpus-per-task" in given else "",
        "tres_req_str": words.resources(job),
        "user_id": words.uid(row["user"]),
        "user_name": row["user"],
    }


def _allocation(job: ListedJob) -> Json:
    shares = job.row["allocation"]
    each = [{"nodename": share["host"], "cpus": share["cpus"], "memory_allocated": share["mem_mb"]} for share in shares]
    totals = {"nodes": words.node_list(job), "allocated_cpus": job.row["cpus"], "allocated_hosts": len(shares)}
    return totals | {"allocated_nodes": each} if shares else {}


def _exit(pair: str, ended: bool) -> Json:
    code, signal = map(int, pair.split(":"))
    if signal:
        return {
            "status": "SIGNALED",
            "return_code": None,
            "signal": {"signal_id": signal, "name": format_signal(signal)},
        }
    return {"status": "ERROR" if code else "SUCCESS" if ended else "PENDING", "return_code": code}


def _amounts(job: ListedJob) -> list[Json]:
    row = job.row
    counts = (("cpu", None, words.cpus(job)), ("mem", None, row["mem_mb"]), ("node", None, words.node_count(job)))
    return [
        {"type": kind, "name": name, "count": count}
        for kind, name, count in (*counts, ("gres", "gpu", row["gpus"]))
        if count
    ]


def _times(job: ListedJob) -> Json:
    row = job.row
    seconds, part = divmod(row["cpu_seconds"], 1)
    return {
        "start": _second(row["started"]),
        "end": _second(row["ended"]),
        "elapsed": int(row["elapsed"]),
        "suspended": int(sacct_fields.suspended(job)),
        "total": {"seconds": int(seconds), "microseconds": int(part * 10**6)},
    }


def recorded_job(job: ListedJob, steps: Iterable[ListedJob]) -> Json:
    row, ended = job.row, job.row["state"] in ENDED
    moments = {"submission": _second(row["submitted"]), "eligible": _second(words.eligible(job))}
    return {
        "account": row["project"],
        "allocation_nodes": len(job.hosts),
        "array": {
            "job_id": row["parent"] or 0,
            "task_id": None if job.folded else row["index"],
            "task": job.folded or None,
        },
        "association": {"account": row["project"], "cluster": job.cluster, "partition": None, "user": row["user"]},
        "cluster": job.cluster,
        "comment": {"administrator": None, "job": row["comment"] or None, "system": None},
        "constraints": job.given.get("constraint", ""),
        "derived_exit_code": _exit(words.derived_exit_code(job), ended),
        "exit_code": _exit(words.exit_code(job), ended),
        "flags": [],
        "group": words.group(row["user"])[0],
        "job_id": words.raw_id(job),
        "kill_request_user": row.get("cancelled_by") or None,
        "name": words.name(job),
        "nodes": words.node_list(job) or "None assigned",
        "partition": row["queue"],
        "priority": words.priority(job),
        "qos": words.qos(job),
        "required": {"CPUs": words.cpus(job), "memory": row["mem_mb"]},
        "state": {"current": words.recorded_state(job), "reason": words.reason(job)},
        "steps": list(map(_step, steps)),
        "time": _times(job) | moments | {"limit": words.minutes(job)},
        "tres": {"allocated": _amounts(job) if job.hosts else [], "requested": _amounts(job)},
        "user": row["user"],
        "working_directory": row["cwd"],
    }


def _step(step: ListedJob) -> Json:
    number = int(step.step) if step.step.isdecimal() else step.step
    peak = [{"type": "mem", "name": None, "count": step.row["peak_mem_mb"] << 20}]
    return {
        "step": {"job_id": words.raw_id(step), "id": number, "name": sacct_fields.FIELDS["JobName"][1](step)},
        "state": sacct_fields.state(step),
        "exit_code": _exit(words.exit_code(step), step.row["state"] in ENDED),
        "nodes": {"count": len(step.hosts), "range": words.node_list(step), "list": step.hosts},
        "time": _times(step),
        "tres": {"allocated": _amounts(step), "requested": {"max": peak}},
    }


def node(worker: WorkerView) -> Json:
    state, *flags = nodes.full_state(worker)
    return {
        "name": worker["name"],
        "hostname": worker["name"],
        "address": worker["address"],
        "state": state.lower(),
        "state_flags": flags,
        "reason": worker["drain"],
        "reason_set_by_user": worker["drained_by"] or None,
        "partitions": worker["queues"],
        "features": ",".join(worker["tags"]),
        "active_features": ",".join(worker["tags"]),
        "cpus": worker["cpus"],
        "alloc_cpus": worker["used_cpus"],
        "idle_cpus": max(worker["cpus"] - worker["used_cpus"], 0),
        "cpu_load": round(nodes.load(worker) * 100),
        "boards": 1,
        "sockets": worker["cpus"],
        "cores": 1,
        "threads": 1,
        "real_memory": worker["mem_mb"],
        "alloc_memory": worker["used_mem_mb"],
        "free_memory": nodes.free_memory(worker),
        "temporary_disk": nodes.tmp_disk(worker),
        "gres": _text(nodes.gres(worker)),
        "gres_used": nodes.gres_used(worker),
        "tres": nodes.resources(worker),
        "tres_used": nodes.resources_used(worker) or None,
        "weight": 1,
        "slurmd_version": SLURM_VERSION,
    }
