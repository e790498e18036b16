"""`squeue`: the jobs that wait or run, and with `-t` also those that have just ended."""

import sys
import time

from hasched.client.jobs import ENDED, LIVE, WAITING, by_id
from hasched.client.transport import Transport
from hasched.compat import words
from hasched.compat.columns import ITERATE, chosen, in_order, print_columns, repeatedly, with_sort_attached
from hasched.compat.line import ONE_CLUSTER, CommandLine, connect, job_refs, listed, named_cluster, own_name
from hasched.compat.listing import ListedJob, fetch, filters, picks_nothing
from hasched.compat.slurm import steps
from hasched.compat.slurm.squeue_fields import FIELDS, ORDERS
from hasched.compat.words import MIN_JOB_AGE, SLURM_STATES
from hasched.options.table import Option, Settings, field, fixed, host_list, refused

_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_ACTIVE = ["PENDING", "RUNNING", "SUSPENDED", "COMPLETING"]

OPTIONS = [
    listed("-j --jobs --job IDS", "these jobs", "ids", job_refs),
    listed("-u --user --users NAMES", "of these users", "user", words.users),
    Option("--me", "your own", fixed(me=True)),
    listed("-t --states --state STATES", "in these states, or `all`", "states", words.parse_states),
    listed("-p --partition NAMES", "in these queues", "queue"),
    listed("-n --name NAMES", "of these names", "name"),
    listed("-A --account NAMES", "of these projects", "project"),
    listed("-q --qos NAMES", "with these QoS", "qos"),
    listed("-L --licenses NAMES", "that ask for one of these", "licenses"),
    listed("-R --reservation NAME", "in this reservation", "reservation"),
    listed("-w --nodelist HOSTS", "on these hosts", "hosts", host_list),
    Option("-r --array --array-unique", "a row for each waiting element", fixed(unfold=True)),
    Option("-o --format FORMAT", "columns, like `%.18i %j`", field("by_letters")),
    Option("-O --Format FORMAT", "columns, like `JobID,Name:30`", field("by_names")),
    Option("-l --long", "more columns, and the time", fixed(long=True)),
    Option("--start", "pending jobs, by their expected start", fixed(start=True)),
    Option("--json", "as JSON, with the jobs that have just ended", fixed(json=True)),
    Option("-S --sort LETTERS", "the order, like `P,-i`", field("sort")),
    Option("-h --noheader", "no header", fixed(header=False)),
    Option("--noconvert", "sizes in `M`", fixed(units="M")),
    Option("-s --steps [=IDS]", "the running steps; all, or those like `42.0`", field("steps", steps.step_refs)),
    ITERATE,
    Option(
        "-a --all --hide --local --federation --sibling -P --priority -v --verbose",
        "accepted: nothing is hidden, and a job is in one queue",
    ),
    ONE_CLUSTER,
    *refused("use --json", "--yaml"),
]
VARIABLES = {
    "SLURM_CLUSTERS": "--clusters",
    "SQUEUE_ACCOUNT": "--account",
    "SQUEUE_ARRAY": "--array",
    "SQUEUE_ARRAY_UNIQUE": "--array-unique",
    "SQUEUE_FORMAT": "--format",
    "SQUEUE_FORMAT2": "--Format",
    "SQUEUE_LICENSES": "--licenses",
    "SQUEUE_NAMES": "--name",
    "SQUEUE_PARTITION": "--partition",
    "SQUEUE_QOS": "--qos",
    "SQUEUE_SORT": "--sort",
    "SQUEUE_STATES": "--states",
    "SQUEUE_USERS": "--user",
}
_LINE = CommandLine("squeue [OPTIONS]", "squeue --me -o '%i %T %r'", OPTIONS)


def squeue(argv: list[str]) -> int:
    # Slurm takes the steps also as the next word.
    at = next(
        (at for at, word in enumerate(argv[:-1]) if word in ("-s", "--steps") and argv[at + 1][:1].isdecimal()), None
    )
    argv = argv if at is None else [*argv[:at], f"--steps={argv[at + 1]}", *argv[at + 2 :]]
    settings = _LINE.settings(with_sort_attached(argv), VARIABLES, formats=("by_letters", "by_names", "long", "start"))
    if settings.get("start"):
        settings = {"states": ["PENDING"], "sort": "S"} | settings
    with connect() as transport:
        if settings.get("me") and not picks_nothing(settings):
            settings["user"] = [own_name(transport)]
        show = _show_steps if "steps" in settings else _show
        return repeatedly(lambda: show(transport, settings), settings)


def _show(transport: Transport, settings: Settings) -> int:
    columns = chosen(settings, FIELDS, _START if "start" in settings else _LONG if "long" in settings else _DEFAULT)
    cluster, ids = named_cluster("squeue", transport, settings), settings.get("ids")
    reasons = "json" in settings or any(column.field.letter in ("r", "R") for column in columns)
    jobs, since = _select(transport, settings, reasons), time.time() - MIN_JOB_AGE
    # Tools take this failure for the end of a job, so it must come also for one that the history still has.
    if not jobs and ids and len(ids) == 1 and not any(by_id(transport, {"since": since}, ids)):
        print("slurm_load_jobs error: Invalid job id specified", file=sys.stderr)
        return 1
    jobs.sort(key=lambda job: (job.row["queue"], job.row["state"] in ENDED, job.row["state"] in LIVE))
    if settings.get("json"):
        from hasched.compat.slurm import dumps

        return dumps.print_json("jobs", map(dumps.queued_job, jobs))
    header = settings.get("header", True)
    above = [time.ctime()] * ("long" in settings or "iterate" in settings) + [f"CLUSTER: {cluster}"] * bool(cluster)
    print_columns(columns, in_order(jobs, settings.get("sort", ""), FIELDS, ORDERS), header, above)
    return 0


def _show_steps(transport: Transport, settings: Settings) -> int:
    fields, refs = FIELDS | steps.QUEUE_FIELDS, settings["steps"]
    columns = chosen(settings, fields, steps.QUEUE_FORMAT)
    jobs = _select(transport, settings | ({"ids": [job for job, _ in refs]} if refs else {}), False)
    steps.load_steps("squeue", transport, jobs)
    rows = [step for step in steps.running_steps(jobs) if not refs or steps.is_named(step, refs)]
    print_columns(columns, in_order(rows, settings.get("sort", ""), fields, ORDERS), settings.get("header", True))
    return 0


def _select(transport: Transport, settings: Settings, reasons: bool) -> list[ListedJob]:
    if picks_nothing(settings):
        return []
    states = settings.get("states") or (list(SLURM_STATES) if "json" in settings else _ACTIVE)
    ours = words.our_states(states)
    query = filters(settings) | {"state": ours, "reasons": reasons}
    if set(ours) - {*WAITING, *LIVE}:
        query["since"] = time.time() - MIN_JOB_AGE
    jobs = fetch(transport, query, settings.get("ids"), fold=not settings.get("unfold"))
    for job in jobs:
        job.units = settings.get("units", "")
    return [job for job in jobs if words.state(job) in states and words.is_picked(job, settings)]
