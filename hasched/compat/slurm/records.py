"""What `scontrol show` prints of jobs, hosts, queues, reservations, licences and the config."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from hasched.client import routes
from hasched.client.answers import QueueView, ReservationView, WorkerView
from hasched.client.jobs import LIVE
from hasched.client.transport import Transport
from hasched.compat import words
from hasched.compat.columns import moment, span
from hasched.compat.line import SLURM_VERSION, job_refs
from hasched.compat.listing import ListedJob, fetch
from hasched.compat.slurm import nodes, steps
from hasched.compat.words import MIN_JOB_AGE, NULL
from hasched.model.hostnames import short_hosts
from hasched.options.table import host_list

Pairs = list[Mapping[str, object]]
"""The `Key=value` pairs of each line."""

_MAX_ARRAY_SIZE = 1_000_001
_GPU_LINES = {
    "CpusPerTres": "cpus-per-gpu",
    "MemPerTres": "mem-per-gpu",
    "TresPerJob": "gpus",
    "TresPerTask": "gpus-per-task",
}


def jobs(transport: Transport, target: str, details: bool) -> list[Pairs]:
    found = fetch(
        transport, {"reasons": True, "since": time.time() - MIN_JOB_AGE}, job_refs(target) if target else None
    )
    return [_job(job, details) for job in found]


def job_steps(transport: Transport, target: str, details: bool) -> list[Pairs]:
    refs = steps.step_refs(target)
    found = fetch(transport, {"state": LIVE}, [job for job, _ in refs] or None)
    steps.load_steps("scontrol", transport, found)
    return [[*steps.described(step)] for step in steps.running_steps(found) if not refs or steps.is_named(step, refs)]


def _job(job: ListedJob, details: bool) -> Pairs:
    row, spec, given = job.row, job.spec, job.given
    array: dict[str, object] = {"ArrayJobId": row["parent"], "ArrayTaskId": words.indexes(job)} if row["parent"] else {}
    array |= {"ArrayTaskThrottle": job.array["throttle"]} if job.array and job.array["throttle"] else {}
    user, eligible = row["user"], moment(words.eligible(job))
    return [
        {"JobId": words.raw_id(job), **array, "JobName": words.name(job)},
        {"UserId": f"{user}({words.uid(user)})", "GroupId": "{}({})".format(*words.group(user)), "MCS_label": "N/A"},
        {"Priority": words.priority(job), "Nice": words.nice(job), "Account": row["project"] or NULL}
        | {"QOS": words.qos(job)},
        {"JobState": words.state(job), "Reason": words.reason(job), "Dependency": words.dependency(job)},
        {"Requeue": words.may_requeue(job), "Restarts": words.restarts(job), "BatchFlag": int(not spec["interactive"])}
        | {"Reboot": 0, "ExitCode": words.exit_code(job)},
        *_only(details, {"DerivedExitCode": words.derived_exit_code(job)}),
        {"RunTime": span(row["elapsed"]), "TimeLimit": span(row["time_limit"])}
        | {"TimeMin": span(spec.get("estimate"), endless="N/A")},
        {"SubmitTime": moment(row["submitted"]), "EligibleTime": eligible},
        {"AccrueTime": eligible},
        {"StartTime": moment(job.start), "EndTime": moment(words.end(job)), "Deadline": "N/A"},
        {"Partition": row["queue"], "AllocNode:Sid": f"{row['submit_host']}:0"},
        {"ReqNodeList": short_hosts(spec["include_hosts"]) or NULL}
        | {"ExcNodeList": short_hosts(spec["exclude_hosts"]) or NULL},
        {"NodeList": words.node_list(job) or NULL},
        *({"BatchHost": host} for host in job.hosts[:1]),
        {"NumNodes": (not job.hosts and given.get("nodes")) or words.node_count(job), "NumCPUs": words.cpus(job)}
        | {"NumTasks": words.tasks(job), "CPUs/Task": spec["cpus"] or 1, "ReqB:S:C:T": "0:0:*:*"},
        {"TRES": words.resources(job)},
        {"Socks/Node": "*", "NtasksPerN:B:S:C": f"{spec['tasks_per_host'] or 0}:0:*:*", "CoreSpec": "*"},
        *(_shares(job) if details and job.hosts else ()),
        {
            "MinCPUsNode": words.least_cpus(job),
            "MinMemoryCPU" if "mem-per-cpu" in given else "MinMemoryNode": words.memory(job),
        }
        | {"MinTmpDiskNode": words.tmp_disk(job)},
        {"Features": given.get("constraint", NULL), "DelayBoot": "00:00:00"},
        *_only(spec["reservation"], {"Reservation": spec["reservation"]}),
        {"OverSubscribe": words.oversubscribe(job), "Contiguous": 0, "Licenses": given.get("licenses", NULL)}
        | {"Network": NULL},
        {"Command": words.command(job)},
        {"WorkDir": row["cwd"]},
        *_only(row["comment"], {"Comment": row["comment"]}),
        {"StdErr": words.file(job, "stderr") or NULL},
        {"StdIn": words.file(job, "stdin")},
        {"StdOut": words.file(job, "stdout") or NULL},
        *({key: f"gres:gpu:{given[option]}"} for key, option in _GPU_LINES.items() if option in given),
        *_only(words.gres(job) != "N/A", {"TresPerNode": words.gres(job)}),
        *_only(spec["mail_type"], {"MailUser": spec["mail_user"] or user, "MailType": spec["mail_type"]}),
    ]


def _only(wanted: object, line: Mapping[str, object]) -> Pairs:
    return [line] if wanted else []


def _shares(job: ListedJob) -> Iterable[Mapping[str, object]]:
    yield {"JOB_GRES": f"gpu:{job.row['gpus']}" if job.row["gpus"] else NULL}
    for share in job.row["allocation"]:
        cores = {"CPU_IDs": words.ranges(sorted(share["cores"]))} if share["cores"] else {"CPUs": share["cpus"]}
        yield {"  Nodes": share["host"], **cores, "Mem": share["mem_mb"], "GRES": words.gpu_detail(share)}


def workers(transport: Transport, target: str, details: bool) -> list[Pairs]:
    wanted = host_list(target) if target != "ALL" else []
    found = routes.WORKERS.call(transport)["workers"]
    return [_worker(worker, details) for worker in found if not wanted or worker["name"] in wanted]


def _worker(worker: WorkerView, details: bool) -> Pairs:
    cpus, tags = worker["cpus"], ",".join(worker["tags"]) or NULL
    reason = f"{worker['drain']} [{worker['drained_by'] or 'hasched'}@{moment(worker['since'])}]"
    return [
        {"NodeName": worker["name"], "CoresPerSocket": 1},
        {"CPUAlloc": worker["used_cpus"], "CPUEfctv": cpus, "CPUTot": cpus, "CPULoad": f"{nodes.load(worker):.2f}"},
        {"AvailableFeatures": tags},
        {"ActiveFeatures": tags},
        {"Gres": nodes.gres(worker)},
        *_only(details, {"GresUsed": nodes.gres_used(worker)}),
        {"NodeAddr": worker["address"], "NodeHostName": worker["name"], "Version": SLURM_VERSION},
        {"RealMemory": worker["mem_mb"], "AllocMem": worker["used_mem_mb"], "FreeMem": nodes.free_memory(worker)}
        | {"Sockets": cpus, "Boards": 1},
        {"State": "+".join(nodes.full_state(worker)), "ThreadsPerCore": 1, "TmpDisk": nodes.tmp_disk(worker)}
        | {"Weight": 1, "Owner": "N/A", "MCS_label": "N/A"},
        {"Partitions": ",".join(worker["queues"])},
        {"CfgTRES": nodes.resources(worker)},
        {"AllocTRES": nodes.resources_used(worker)},
        *_only(worker["drain"], {"Reason": reason}),
    ]


def queues(transport: Transport, target: str, _: bool) -> list[Pairs]:
    found = routes.QUEUES.call(transport)["queues"]
    hosts = routes.WORKERS.call(transport)["workers"]
    settings = routes.CONFIG.call(transport)["config"]["queues"]
    return [
        _queue(queue, [each for each in hosts if queue["name"] in each["queues"]], settings.get(queue["name"], {}))
        for queue in found
        if target in ("", queue["name"])
    ]


def _queue(queue: QueueView, hosts: list[WorkerView], settings: Mapping[str, Any]) -> Pairs:
    def sizes(slurms: str, ours: str) -> dict[str, object]:
        units = {"CPU": "cpu", "Node": "host", "GPU": "gpu"}
        given = {f"{slurms}MemPer{unit}": settings.get(f"{ours}_mem_per_{own}") for unit, own in units.items()}
        given[f"{slurms}MemPerCPU"] = given[f"{slurms}MemPerCPU"] or settings.get(f"{ours}_mem")
        return {key: size for key, size in given.items() if size} or {f"{slurms}MemPerNode": "UNLIMITED"}

    groups, accounts = (name.removeprefix("@") for name in queue["users"]), settings.get("projects") or ["ALL"]
    return [
        {"PartitionName": queue["name"]},
        {"AllowGroups": ",".join(groups) or "ALL", "AllowAccounts": ",".join(accounts), "AllowQos": "ALL"},
        {"AllocNodes": "ALL", "Default": "YES" if queue["default"] else "NO", "QoS": "N/A"},
        {"DefaultTime": span(queue["default_time"], endless="NONE"), "Hidden": "NO"},
        {"MaxNodes": settings.get("max_hosts") or "UNLIMITED", "MaxTime": span(queue["max_time"])}
        | {"MinNodes": 0, "MaxCPUsPerNode": "UNLIMITED"},
        {"Nodes": short_hosts(worker["name"] for worker in hosts) or NULL},
        {"PriorityJobFactor": 1, "PriorityTier": queue["priority"], "RootOnly": "NO", "OverSubscribe": "NO"},
        {"State": "UP" if queue["open"] else "DOWN", "TotalCPUs": sum(worker["cpus"] for worker in hosts)}
        | {"TotalNodes": len(hosts)},
        sizes("Def", "default") | sizes("Max", "max"),
        {"TRES": nodes.resources(*hosts)},
    ]


def reservation_state(reservation: ReservationView) -> str:
    return "ACTIVE" if reservation["start"] <= time.time() < reservation["end"] else "INACTIVE"


def reservations(transport: Transport, target: str, _: bool) -> list[Pairs]:
    return [
        [
            {"ReservationName": each["name"], "StartTime": moment(each["start"]), "EndTime": moment(each["end"])}
            | {"Duration": span(each["end"] - each["start"])},
            {"Nodes": short_hosts(each["hosts"]), "NodeCnt": len(each["hosts"])}
            | {"Flags": "SPEC_NODES" if each["users"] else "MAINT,SPEC_NODES"},
            {"Users": ",".join(each["users"]) or NULL, "Accounts": NULL, "State": reservation_state(each)},
        ]
        for each in routes.RESERVATIONS.call(transport)["reservations"]
        if target in ("", each["name"])
    ]


def licenses(transport: Transport, target: str, _: bool) -> list[Pairs]:
    return [
        [
            {"LicenseName": each["name"]},
            {" Total": f"{total:.15g}", "Used": f"{each['used']:.15g}", "Free": f"{max(total - each['used'], 0):.15g}"}
            | {"Reserved": 0, "Remote": "no"},
        ]
        for each in routes.RESOURCES.call(transport)["resources"]
        if each["scope"] == "shared" and (total := each["total"]) is not None and target in ("", each["name"])
    ]


def config(transport: Transport) -> list[str]:
    answer = routes.CONFIG.call(transport)
    cluster = answer["config"]["cluster"]
    usual = [queue.get("default_on_lost") for queue in answer["config"]["queues"].values() if queue["default"]]
    values = {
        "ClusterName": cluster["name"],
        "JobRequeue": int(usual != ["fail"]),
        "KillWait": f"{cluster['kill_grace']:.0f} sec",
        "MaxArraySize": cluster.get("max_array") or _MAX_ARRAY_SIZE,
        "MaxJobCount": cluster["max_pending"],
        "MinJobAge": f"{MIN_JOB_AGE} sec",
        "MpiDefault": "pmix",
        "SLURM_VERSION": SLURM_VERSION,
        "SlurmdTimeout": f"{cluster['lost_after']:.0f} sec",
    }
    return [f"Configuration data as of {moment(answer['time'])}", *(f"{key:<23} = {values[key]}" for key in values)]
