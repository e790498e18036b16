"""`sprio`: the order of the pending jobs.

The scheduler ranks jobs and adds up no factors. So `PRIORITY` is a job's place in its queue, counted from the back, and
the other columns are the plain figures that bear on it. `hasched why` tells what a job's place rests on.
"""

import time
from typing import NamedTuple

from hasched.client import routes
from hasched.compat import words
from hasched.compat.columns import Field, chosen, in_order, print_columns, with_sort_attached
from hasched.compat.line import ONE_CLUSTER, CommandLine, connect, job_refs, listed, named_cluster
from hasched.compat.listing import ListedJob, fetch, filters, picks_nothing
from hasched.options.table import Option, field, fixed, refused


class Ranked(NamedTuple):
    job: ListedJob
    priority: int
    queue_priority: int
    highest: int


FIELDS: dict[str, Field[Ranked]] = {
    "JobID": Field("i", "JOBID", lambda row: words.raw_id(row.job)),
    "Partition": Field("r", "PARTITION", lambda row: row.job.row["queue"]),
    "User": Field("u", "USER", lambda row: row.job.row["user"]),
    "Cluster": Field("c", "CLUSTER", lambda row: row.job.cluster),
    "Priority": Field("Y", "PRIORITY", lambda row: row.priority),
    "Normalized": Field("y", "PRIORITY", lambda row: f"{row.priority / row.highest:.8f}"),
    "Site": Field("S", "SITE", lambda row: row.job.row["priority"]),
    "Age": Field("A", "AGE", lambda row: max(int(time.time() - row.job.row["submitted"]) // 60, 0)),
    "Queue": Field("P", "PARTITION", lambda row: row.queue_priority),
    "Nice": Field("N", "NICE", lambda row: words.nice(row.job)),
}
OPTIONS = [
    listed("-j --jobs IDS", "these jobs", "ids", job_refs),
    listed("-u --user --users NAMES", "of these users", "user", words.users),
    listed("-p --partition NAMES", "in these queues", "queue"),
    Option("-o --format FORMAT", "columns, like `%i %u %Y`", field("by_letters")),
    Option("-l --long", "more columns", fixed(default="%.15i %9r %.8u %.10Y %.10S %.10A %.10P %.11N")),
    Option("-n --norm", "the priority from 0 to 1", fixed(default="%.15i %9r %10y")),
    Option("-S --sort LETTERS", "the order, like `r,-Y`", field("sort")),
    Option("-h --noheader", "no header", fixed(header=False)),
    Option("--local --federation --sibling -v --verbose", "accepted: there is no more to show"),
    ONE_CLUSTER,
    *refused("jobs are ranked, not weighted; see 'hasched why'", "-w --weights"),
]
VARIABLES = {"SPRIO_FORMAT": "--format", "SLURM_CLUSTERS": "--clusters"}
_LINE = CommandLine("sprio [OPTIONS]", "sprio -l -S -Y", OPTIONS)


def sprio(argv: list[str]) -> int:
    settings = _LINE.settings(with_sort_attached(argv), VARIABLES, formats=("by_letters", "default"))
    columns = chosen(settings, FIELDS, settings.get("default", "%.15i %9r %.10Y %.10S %.10A %.10P"))
    with connect() as transport:
        named_cluster("sprio", transport, settings)
        queues = {queue["name"]: queue for queue in routes.QUEUES.call(transport)["queues"]}
        query = filters(settings) | {"state": ["pending"]}
        rows = []
        for job in [] if picks_nothing(settings) else fetch(transport, query, settings.get("ids")):
            if (queue := queues.get(job.row["queue"])) and (place := job.why["position"]):
                pending = max(queue["jobs"].get("pending", 0), place)
                rows.append(Ranked(job, pending + 1 - place, queue["priority"], pending))
        print_columns(columns, in_order(rows, settings.get("sort", ""), FIELDS, {}), settings.get("header", True))
    return 0
