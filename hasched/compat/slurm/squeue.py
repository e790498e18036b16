"""`squeue`: the jobs that wait or run, and with `-t` also those that have just ended."""

import math
import os
import re
import sys
import time
from collections.abc import Callable

from hasched.client.jobs import ENDED, LIVE, WAITING, by_id
from hasched.compat import words
from hasched.compat.columns import Field, by_letters, chosen, moment, print_columns, span
from hasched.compat.line import ONE_CLUSTER, CommandLine, connect, job_refs, listed, own_name
from hasched.compat.listing import ListedJob, fetch, filters, picks_nothing
from hasched.compat.words import NULL, SLURM_STATES
from hasched.options.table import Option, Settings, field, fixed, host_list, refused

MIN_JOB_AGE = 600
"""Seconds for which an ended job is still listed."""
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %R"
_ACTIVE = ["PENDING", "RUNNING", "SUSPENDED", "COMPLETING"]


def _where_or_why(job: ListedJob) -> str:
    return f"({words.reason(job)})" if job.row["state"] in (*WAITING, "failed", "timeout") else words.node_list(job)


def _time_left(job: ListedJob) -> str:
    limit = job.row["time_limit"]
    return span(limit and max(limit - job.row["elapsed"], 0), short=True)


FIELDS: dict[str, Field[ListedJob]] = {
    "JobArrayID": Field("i", "JOBID", words.label),
    "JobID": Field("A", "JOBID", words.raw_id),
    "ArrayJobID": Field("F", "ARRAY_JOB_ID", lambda job: job.row["parent"] or job.row["id"]),
    "ArrayTaskID": Field("K", "ARRAY_TASK_ID", words.indexes),
    "Name": Field("j", "NAME", words.name),
    "UserName": Field("u", "USER", lambda job: job.row["user"]),
    "UserID": Field("U", "UID", lambda job: words.uid(job.row["user"])),
    "Account": Field("a", "ACCOUNT", lambda job: job.row["project"] or NULL),
    "Partition": Field("P", "PARTITION", lambda job: job.row["queue"]),
    "QOS": Field("q", "QOS", lambda job: job.detail["spec"]["qos"] or "normal"),
    "State": Field("T", "STATE", words.state),
    "StateCompact": Field("t", "ST", lambda job: SLURM_STATES[words.state(job)][0]),
    "Reason": Field("r", "REASON", words.reason),
    "ReasonList": Field("R", "NODELIST(REASON)", _where_or_why),
    "Dependency": Field("E", "DEPENDENCY", words.dependency),
    "PriorityLong": Field("Q", "PRIORITY", lambda job: job.row["priority"]),
    "Priority": Field("p", "PRIORITY", lambda job: job.row["priority"]),
    "NodeList": Field("N", "NODELIST", words.node_list),
    "BatchHost": Field("B", "EXEC_HOST", lambda job: next(iter(job.hosts), "n/a")),
    "NumNodes": Field("D", "NODES", words.node_count),
    "NumCPUs": Field("C", "CPUS", lambda job: job.row["cpus"]),
    "MinCpus": Field("c", "MIN_CPUS", lambda job: job.row["cpus"] // words.node_count(job)),
    "NumTasks": Field("", "TASKS", lambda job: job.row["tasks"]),
    "MinMemory": Field("m", "MIN_MEMORY", words.memory),
    "tres-per-node": Field("b", "TRES_PER_NODE", words.gres),
    "Gres": Field("", "TRES_PER_NODE", words.gres),
    "tres-alloc": Field("", "TRES_ALLOC", words.resources),
    "Reservation": Field("v", "RESERVATION", lambda job: job.detail["spec"]["reservation"] or NULL),
    "TimeUsed": Field("M", "TIME", lambda job: span(job.row["elapsed"], short=True)),
    "TimeLimit": Field("l", "TIME_LIMIT", lambda job: span(job.row["time_limit"], short=True)),
    "TimeLeft": Field("L", "TIME_LEFT", _time_left),
    "SubmitTime": Field("V", "SUBMIT_TIME", lambda job: moment(job.row["submitted"])),
    "StartTime": Field("S", "START_TIME", lambda job: moment(job.start, "N/A")),
    "EndTime": Field("e", "END_TIME", lambda job: moment(words.end(job), "N/A")),
    "Command": Field("o", "COMMAND", lambda job: " ".join(job.row["command"])),
    "WorkDir": Field("Z", "WORK_DIR", lambda job: job.row["cwd"]),
    "Comment": Field("k", "COMMENT", lambda job: job.row["comment"] or NULL),
    "RestartCnt": Field("", "RESTART_COUNT", lambda job: max(job.row["attempt"] - 1, 0)),
}
_SORTED_BY_NUMBER: dict[str, Callable[[ListedJob], float]] = {
    "i": lambda job: job.row["id"],
    "K": lambda job: job.index,
    "M": lambda job: job.row["elapsed"],
    "l": lambda job: job.row["time_limit"] or math.inf,
    "L": lambda job: (job.row["time_limit"] or math.inf) - job.row["elapsed"],
    "m": lambda job: job.row["mem_mb"] // words.node_count(job),
}

OPTIONS = [
    listed("-j --jobs --job IDS", "these jobs", "ids", job_refs),
    listed("-u --user --users NAMES", "of these users", "user", words.users),
    Option("--me", "your own", fixed(me=True)),
    listed("-t --states --state STATES", "in these states, or `all`", "states", words.parse_states),
    listed("-p --partition NAMES", "in these queues", "queue"),
    listed("-n --name NAMES", "of these names", "name"),
    listed("-A --account NAMES", "of these projects", "project"),
    listed("-w --nodelist HOSTS", "on these hosts", "hosts", host_list),
    Option("-r --array", "a row for each waiting element", fixed(unfold=True)),
    Option("-o --format FORMAT", "columns, like `%.18i %j`", field("by_letters")),
    Option("-O --Format FORMAT", "columns, like `JobID,Name:30`", field("by_names")),
    Option("-l --long", "more columns", fixed(default=_LONG)),
    Option("--start", "pending jobs, with their expected start", fixed(default=_START)),
    Option("-S --sort LETTERS", "the order, like `P,-i`", field("sort")),
    Option("-h --noheader", "no header", fixed(header=False)),
    Option("-a --all --local --noconvert", "accepted: nothing is hidden"),
    ONE_CLUSTER,
    *refused("use 'hasched jobs --json'", "--json", "--yaml"),
    *refused("steps are not listed", "-s --steps"),
    *refused("use watch", "-i --iterate SECONDS"),
]
_LINE = CommandLine("squeue [OPTIONS]", "squeue --me -o '%i %T %r'", OPTIONS)


def squeue(argv: list[str]) -> int:
    if option := next((word for word in argv[:-1] if word in ("-S", "--sort")), None):
        # An order like `-t` would be taken for the next option.
        at = argv.index(option)
        argv = [*argv[:at], f"--sort={argv[at + 1]}", *argv[at + 2 :]]
    settings = _LINE.read_alone(argv).settings
    default = settings.get("default") or os.environ.get("SQUEUE_FORMAT") or _DEFAULT
    columns = chosen(settings, FIELDS, default)
    states = settings.get("states") or (["PENDING"] if default == _START else _ACTIVE)
    ids = settings.get("ids")
    ours = words.our_states(states)
    query = filters(settings) | {"state": ours, "reasons": any(column.field.letter in ("r", "R") for column in columns)}
    if ids is None and set(ours) - {*WAITING, *LIVE}:
        query["since"] = time.time() - MIN_JOB_AGE
    with connect() as transport:
        if settings.get("me"):
            query["user"] = [own_name(transport)]
        jobs = [] if picks_nothing(settings) else fetch(transport, query, ids, fold=not settings.get("unfold"))
        if not jobs and ids and len(ids) == 1 and not any(by_id(transport, {}, ids)):
            print("slurm_load_jobs error: Invalid job id specified", file=sys.stderr)
            return 1
        hosts = set(settings.get("hosts", ()))
        jobs = [job for job in jobs if words.state(job) in states and (not hosts or hosts & set(job.hosts))]
        print_columns(columns, _sorted(jobs, settings), settings.get("header", True))
    return 0


def _sorted(jobs: list[ListedJob], settings: Settings) -> list[ListedJob]:
    jobs.sort(key=lambda job: (job.row["queue"], job.row["state"] in ENDED, job.row["state"] in LIVE))
    for sign, letter in reversed(re.findall(r"([+-]?)([A-Za-z])", settings.get("sort", ""))):
        if key := _SORTED_BY_NUMBER.get(letter):
            jobs.sort(key=key, reverse=sign == "-")
        else:
            jobs.sort(key=by_letters(f"%{letter}", FIELDS)[0].field.value, reverse=sign == "-")  # type: ignore[arg-type]
    return jobs
