"""`scontrol`: shows jobs, hosts, queues and the config, and changes jobs. It does not operate the cluster."""

import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from hasched.client import routes
from hasched.client.answers import QueueView, WorkerView
from hasched.client.jobs import LIVE, WAITING, control, skips
from hasched.client.requests import JobsQuery
from hasched.client.submission import wire
from hasched.compat import words
from hasched.compat.columns import moment, print_lines, span
from hasched.compat.line import ONE_CLUSTER, SLURM_VERSION, CommandLine, UsageError, complain, connect, job_refs
from hasched.compat.listing import ListedJob, fetch
from hasched.compat.slurm.scancel import resolved
from hasched.compat.slurm.sinfo import node_gres, node_state
from hasched.compat.slurm.squeue import MIN_JOB_AGE
from hasched.compat.words import NULL
from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import short_hosts
from hasched.model.text import printable
from hasched.options.table import Layer, Option, fixed, host_list

Pairs = list[Mapping[str, object]]
"""The `Key=value` pairs of each line."""

_MAX_ARRAY_SIZE = 1_000_001
_UPDATES = {
    "timelimit": "--time",
    "jobname": "--job-name",
    "name": "--job-name",
    "partition": "--partition",
    "account": "--account",
    "comment": "--comment",
    "priority": "--priority",
    "starttime": "--begin",
}
OPTIONS = [
    Option("-o --oneliner", "each record on one line", fixed(one_line=True)),
    Option("-d --details -a --all -Q --quiet", "accepted"),
    ONE_CLUSTER,
]
_LINE = CommandLine(
    "scontrol show (job [ID] | node [HOSTS] | partition [NAME] | config | hostnames [HOSTS] | hostlist HOSTS)\n"
    "       scontrol (hold | release | requeue | suspend | resume) ID...\n"
    "       scontrol update JobId=ID KEY=VALUE...\n"
    "       scontrol ping",
    "scontrol update JobId=42 TimeLimit=2:00:00",
    OPTIONS,
    mixed=True,
)


def scontrol(argv: list[str]) -> int:
    layer, given = _LINE.read(argv)
    if not given:
        raise UsageError("give a command, like 'scontrol show job 42' (see 'scontrol --help')")
    verb, *rest = given
    if verb.lower() != "show":
        return _CHANGES[_choose(verb, _CHANGES, "show")](rest)
    entity, _, attached = (rest[0] if rest else "").partition("=")
    entity = _choose(re.sub(r"(?i)(s|id|(?<=node)name|(?<=partition)name)$", "", entity), [*_RECORDS, *_LINES])
    target = ",".join(filter(None, [attached, *rest[1:]]))
    if entity in _LINES:
        print_lines(map(printable, _LINES[entity](target)))
        return 0
    if not target and (rest[1:] or "=" in rest[0]):
        raise UsageError(f"the name of the {entity} is empty; leave it out to show all")
    records = _RECORDS[entity](target)
    if target and not records:
        missing = (
            "slurm_load_jobs error: Invalid job id specified" if entity == "job" else f"{entity} {target} not found"
        )
        print(printable(missing), file=sys.stderr)
        return 1
    between, after = (" ", "") if layer.settings.get("one_line") else ("\n   ", "\n")
    print_lines([between.join(map(_pairs, record)) + after for record in records] or [f"No {entity}s in the system"])
    return 0


def _choose(word: str, known: Iterable[str], *also: str) -> str:
    fitting = [name for name in known if word and name.startswith(word.lower())]
    if len(fitting) != 1:
        raise UsageError(f"{word!r} is not supported; {nearest(word, [*known, *also])}")
    return fitting[0]


def _pairs(line: Mapping[str, object]) -> str:
    return " ".join(printable(f"{key}={NULL if value == '' else value}") for key, value in line.items())


def _jobs(target: str) -> list[Pairs]:
    query: JobsQuery = {"reasons": True} if target else {"reasons": True, "state": [*WAITING, *LIVE]}
    with connect() as transport:
        return [_job(job) for job in fetch(transport, query, job_refs(target) if target else None)]


def _job(job: ListedJob) -> Pairs:
    row, spec = job.row, job.detail["spec"]
    array: dict[str, object] = {"ArrayJobId": row["parent"], "ArrayTaskId": words.indexes(job)} if row["parent"] else {}
    return [
        {"JobId": words.raw_id(job), **array, "JobName": words.name(job)},
        {"UserId": f"{row['user']}({words.uid(row['user'])})"},
        {"Priority": row["priority"], "Nice": 0, "Account": row["project"], "QOS": spec["qos"] or "normal"},
        {"JobState": words.state(job), "Reason": words.reason(job), "Dependency": words.dependency(job)},
        {"Requeue": int(spec["on_lost"] != "fail"), "Restarts": max(row["attempt"] - bool(job.hosts), 0)}
        | {"BatchFlag": int(not spec["interactive"]), "Reboot": 0, "ExitCode": words.exit_code(job)},
        {"RunTime": span(row["elapsed"]), "TimeLimit": span(row["time_limit"]), "TimeMin": "N/A"},
        {"SubmitTime": moment(row["submitted"]), "EligibleTime": moment(spec["begin"] or row["submitted"])},
        {"StartTime": moment(job.start), "EndTime": moment(words.end(job)), "Deadline": "N/A"},
        {"Partition": row["queue"], "AllocNode:Sid": f"{row['submit_host']}:0"},
        {"ReqNodeList": short_hosts(spec["include_hosts"]), "ExcNodeList": short_hosts(spec["exclude_hosts"])},
        {"NodeList": words.node_list(job)},
        *({"BatchHost": host} for host in job.hosts[:1]),
        {"NumNodes": words.node_count(job), "NumCPUs": row["cpus"], "NumTasks": row["tasks"]}
        | {"CPUs/Task": spec["cpus"] or 1},
        {"TRES": words.resources(job)},
        {"MinCPUsNode": row["cpus"] // words.node_count(job), "MinMemoryNode": words.memory(job)},
        {"Command": " ".join(row["command"])},
        {"WorkDir": row["cwd"]},
        *([{"Comment": row["comment"]}] if row["comment"] else []),
        {"StdErr": _file(job, spec["stderr"] or spec["stdout"])},
        {"StdIn": _file(job, spec["stdin"]) or "/dev/null"},
        {"StdOut": _file(job, spec["stdout"])},
    ]


def _file(job: ListedJob, pattern: str) -> str:
    """What only the start settles, such as the host of a waiting job, stays as it is written."""
    row = job.row
    values: dict[str, int | str | None] = {
        "j": row["id"],
        "J": row["id"],
        "A": row["parent"] or row["id"],
        "a": row["index"],
        "t": 0,
        "n": 0,
    }
    values |= {"x": words.name(job).replace("/", "_"), "u": row["user"], "N": next(iter(job.hosts), None), "%": "%"}

    def fill(found: re.Match[str]) -> str:
        value = values.get(found[2])
        return found[0] if value is None else str(value).zfill(min(int(found[1] or 0), 10) * isinstance(value, int))

    return pattern and os.path.join(row["cwd"], re.sub(r"%([0-9]{0,2})(.)", fill, pattern))


def _nodes(target: str) -> list[Pairs]:
    wanted = host_list(target)
    with connect() as transport:
        workers = routes.WORKERS.call(transport)["workers"]
    return [
        [
            {"NodeName": worker["name"]},
            {"CPUAlloc": worker["used_cpus"], "CPUTot": worker["cpus"]},
            {"AvailableFeatures": ",".join(worker["tags"])},
            {"Gres": node_gres(worker)},
            {"NodeAddr": worker["address"], "NodeHostName": worker["name"]},
            {"RealMemory": worker["mem_mb"], "AllocMem": worker["used_mem_mb"]},
            {"State": node_state(worker).upper()},
            {"Partitions": ",".join(worker["queues"])},
            *([{"Reason": worker["drain"]}] if worker["drain"] else []),
        ]
        for worker in workers
        if not wanted or worker["name"] in wanted
    ]


def _partitions(target: str) -> list[Pairs]:
    with connect() as transport:
        queues = routes.QUEUES.call(transport)["queues"]
        workers = routes.WORKERS.call(transport)["workers"]
    members = {queue["name"]: [each for each in workers if queue["name"] in each["queues"]] for queue in queues}
    return [_partition(queue, members[queue["name"]]) for queue in queues if target in ("", queue["name"])]


def _partition(queue: QueueView, workers: list[WorkerView]) -> Pairs:
    return [
        {"PartitionName": queue["name"]},
        {"Default": "YES" if queue["default"] else "NO"},
        {"DefaultTime": span(queue["default_time"], endless="NONE"), "MaxTime": span(queue["max_time"])},
        {"Nodes": short_hosts(worker["name"] for worker in workers)},
        {"State": "UP" if queue["open"] else "DOWN", "TotalCPUs": sum(worker["cpus"] for worker in workers)}
        | {"TotalNodes": len(workers)},
    ]


def _config(_: str) -> list[str]:
    with connect() as transport:
        answer = routes.CONFIG.call(transport)
    cluster = answer["config"]["cluster"]
    values = {
        "ClusterName": cluster["name"],
        "JobRequeue": 1,
        "KillWait": f"{cluster['kill_grace']:.0f} sec",
        "MaxArraySize": _MAX_ARRAY_SIZE,
        "MaxJobCount": cluster["max_pending"],
        "MinJobAge": f"{MIN_JOB_AGE} sec",
        "MpiDefault": "none",
        "SLURM_VERSION": SLURM_VERSION,
        "SlurmdTimeout": f"{cluster['lost_after']:.0f} sec",
    }
    return [f"Configuration data as of {moment(answer['time'])}", *(f"{key:<23} = {values[key]}" for key in values)]


def _host_names(target: str) -> list[str]:
    hosts = target or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("HASCHED_HOSTS")
    if not hosts:
        raise Invalid("host list is empty; give one, or run this inside a job")
    return host_list(hosts)


def _act(action: str, given: list[str]) -> int:
    ids = job_refs(re.sub(r"(?i)\bjob(id)?[= ]", "", " ".join(given)))
    if not ids:
        raise UsageError(f"give the ids of the jobs to {action}")
    if action == "requeue":
        # A job that requeues itself is stopped at once, and its caller must still see this succeed.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with connect() as transport:
        known = resolved(transport, ids)
        result = control(transport, action, known)
    # In Slurm it is no error to hold a job that is held or runs, or to release one that is not held.
    harmless = (*WAITING, *LIVE, "no_elements") if action in ("hold", "release") else ()
    failures = [f"job {id_}: {why}" for id_, code, why in skips(result) if code not in harmless]
    failures += ["Invalid job id specified"] * (len(known) < len(set(ids)))
    for failure in failures:
        complain("scontrol", failure)
    return int(bool(failures))


def _update(given: list[str]) -> int:
    from hasched.options.slurm import SLURM

    pairs = {key.lower(): value for key, _, value in (word.partition("=") for word in given)}
    ids, layer = job_refs(pairs.pop("jobid", "") or pairs.pop("job", "")), Layer()
    if not ids or not pairs:
        raise UsageError(
            "only jobs can be updated, as in 'scontrol update JobId=42 TimeLimit=60'; see also 'hasched workers'"
        )
    if bare := [word for word in given if "=" not in word]:
        raise UsageError(f"{bare[0]!r} has no value; write KEY=VALUE")
    shift = re.match(r"[+-](?=[0-9])(?!1$)", pairs.get("timelimit", ""))
    if shift:
        pairs["timelimit"] = pairs["timelimit"][1:]
    for key, value in pairs.items():
        if key not in _UPDATES:
            raise UsageError(f"{key!r} cannot be updated here; {nearest(key, _UPDATES)}, or use 'hasched update'")
        SLURM.scan([f"{_UPDATES[key]}={value}"], layer)
    with connect() as transport:
        for id_ in ids:
            changes = wire(layer.settings)
            if shift:
                if not (limit := routes.JOB.at(id_).call(transport)["time_limit"]):
                    raise Invalid(f"job {id_} has no time limit to add to or take from; give a whole one")
                changes["time_limit"] = limit + (changes["time_limit"] or 0) * (1 if shift[0] == "+" else -1)
                if changes["time_limit"] <= 0:
                    raise Invalid(f"job {id_} has a time limit of {span(limit)}, so that would leave it no time")
            routes.UPDATE.at(id_).call(transport, {"changes": changes})
    return 0


def _ping(_: list[str]) -> int:
    with connect() as transport:
        print(f"Slurmctld(primary) at {routes.STATUS.call(transport)['leader']} is UP")
    return 0


_RECORDS = {"job": _jobs, "node": _nodes, "partition": _partitions}
_LINES: dict[str, Callable[[str], list[str]]] = {
    "configuration": _config,
    "hostname": _host_names,
    "hostlist": lambda target: [short_hosts(_host_names(target))],
}
_CHANGES: dict[str, Callable[[list[str]], int]] = {
    **{action: partial(_act, action) for action in ("hold", "release", "requeue", "suspend", "resume")},
    "uhold": partial(_act, "hold"),
    "update": _update,
    "ping": _ping,
}
