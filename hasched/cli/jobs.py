"""`jobs` and `history`: listings that print as their pages arrive, however long they are."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from hasched.cli import views
from hasched.cli.output import note, print_csv, print_table
from hasched.cli.parsing import Parser, count, job_id, nonempty, past_moment, some_names, states
from hasched.client import routes
from hasched.client.answers import JobPage, JobView
from hasched.client.jobs import by_id, matching
from hasched.client.requests import JobsQuery
from hasched.client.transport import Transport
from hasched.model.units import format_moment, format_size

Columns = dict[str, Callable[[JobView], object]]

_HISTORY_ROWS = 100
_WHO: Columns = {
    "id": views.label,
    "name": lambda job: job["name"],
    "user": lambda job: job["user"],
    "queue": lambda job: job["queue"],
    "state": views.state,
}
_JOBS: Columns = _WHO | {
    "cpus": lambda job: job["cpus"],
    "gpus": lambda job: job["gpus"] or None,
    "time": lambda job: views.duration(job["elapsed"]) if job["started"] else "",
    "limit": lambda job: views.duration(job["time_limit"]),
    "hosts": views.hosts,
    "note": lambda job: _note(job),
}
_HISTORY: Columns = _WHO | {
    "exit": lambda job: job["exit_code"],
    "ended": lambda job: views.moment(job["ended"]).replace(" ", "T"),
    "time": lambda job: views.duration(job["elapsed"]) if job["started"] else "",
    "cpus": lambda job: job["cpus"],
    "peak_mem": lambda job: format_size(job["peak_mem_mb"]) if job["peak_mem_mb"] else "",
    "hosts": views.hosts,
    "note": lambda job: _note(job),
}
_CSV_FIELDS = (
    *("id", "label", "name", "user", "queue", "project", "state", "exit_code", "signal", "attempt"),
    *("submitted", "started", "ended", "elapsed", "time_limit", "tasks", "cpus", "mem_mb", "gpus"),
    *("peak_mem_mb", "cpu_seconds", "hosts", "reason", "comment", "entry"),
)


def jobs(argv: list[str]) -> int:
    parser = _parser(
        "jobs",
        "List the jobs that have not ended, oldest first. An array is one row.",
        "hasched jobs --mine\nhasched jobs --all --name train --json",
    )
    parser.add_argument("-a", "--all", action="store_true", help="ended jobs too")
    parser.add_argument("--limit", type=count, metavar="N", help="at most this many rows")
    args = parser.parse_intermixed_args(argv)
    everything = args.all or args.ids or args.since or args.until
    with Transport() as transport:
        query = _query(transport, args) | {"reasons": not args.quiet}
        query["state"] = args.state or (None if everything else ["active"])
        shown = _print(_rows(transport, routes.JOBS, query, args, args.limit), _JOBS, args)
        return _report_missing(transport, args.ids, shown)


def history(argv: list[str]) -> int:
    parser = _parser(
        "history",
        f"List ended jobs, newest first. A table shows the last {_HISTORY_ROWS}; JSON and CSV hold all.",
        "hasched history --state failed,timeout --since 2d\nhasched history --user ada --csv > jobs.csv",
    )
    parser.add_argument("-a", "--all", action="store_true", help="every row, in a table too")
    parser.add_argument("--limit", type=count, metavar="N", help="at most this many rows")
    args = parser.parse_intermixed_args(argv)
    bounded = not (args.limit or args.all or args.json or args.csv or args.quiet)
    with Transport() as transport:
        query = _query(transport, args) | {"state": args.state, "order": "desc"}
        shown = _print(
            _rows(transport, routes.HISTORY, query, args, _HISTORY_ROWS if bounded else args.limit), _HISTORY, args
        )
        if bounded and len(shown) >= _HISTORY_ROWS:
            note(f"These are the last {_HISTORY_ROWS}; --all shows every one.")
        return _report_missing(transport, args.ids, shown)


def _parser(command: str, description: str, example: str) -> Parser:
    parser = Parser(command, description, example)
    add = parser.add_argument
    add("ids", nargs="*", type=job_id, metavar="ID", help="only these jobs")
    add("-s", "--state", type=states, action="extend", metavar="STATES", help="also 'active' and 'ended'")
    add("-u", "--user", type=some_names, action="extend", metavar="USERS")
    add("--mine", action="store_true", help="your own jobs")
    add("-q", "--queue", type=some_names, action="extend", metavar="QUEUES")
    add("-P", "--project", type=some_names, action="extend", metavar="PROJECTS")
    add("--name", type=nonempty, help="jobs of exactly this name")
    add("--host", type=nonempty, help="jobs that run or ran on these hosts, like n[01-08]")
    add("--search", type=nonempty, metavar="TEXT", help="part of the name, user, queue or project")
    add("--since", "--from", type=past_moment, metavar="TIME", help="not ended by then, like 2d or 2031-05-04")
    add("--until", "--to", type=past_moment, metavar="TIME", help="submitted by then")
    add("--expand", action="store_true", help="a row for each element of an array")
    add("--no-header", action="store_true", help="leave out the table's first line")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print JSON")
    form("--csv", action="store_true", help="print CSV")
    form("--quiet", action="store_true", help="print only the ids")
    return parser


def _query(transport: Transport, args: argparse.Namespace) -> JobsQuery:
    me = [routes.WHOAMI.call(transport)["user"]] if args.mine else []
    return {
        "user": (args.user or []) + me,
        "queue": args.queue,
        "project": args.project,
        "name": args.name and [args.name],
        "host": args.host,
        "search": args.search,
        "since": args.since,
        "until": args.until,
        "expand": args.expand,
    }


def _rows(
    transport: Transport,
    route: routes.ClientRoute[JobsQuery, None, JobPage],
    query: JobsQuery,
    args: argparse.Namespace,
    limit: int | None,
) -> Iterator[JobView]:
    if args.ids:
        return islice(by_id(transport, query, args.ids, route), limit)
    return matching(transport, query, limit, route)


def _print(rows: Iterator[JobView], columns: Columns, args: argparse.Namespace) -> set[str]:
    """Returns the ids and labels of the first rows, and of all where jobs were named."""
    shown: set[str] = set()
    # Nothing is printed until the cluster has answered, so a failure never looks like an empty list.
    first = next(rows, None)

    def noted() -> Iterator[JobView]:
        row = first
        while row is not None:
            if args.ids or len(shown) < _HISTORY_ROWS:
                shown.update([str(row["id"]), row["label"]] if args.ids else [row["label"]])
            yield row
            row = next(rows, None)

    if args.json:
        _print_json_rows(noted())
    elif args.csv:
        print_csv(_CSV_FIELDS, ([_csv_value(job, key) for key in _CSV_FIELDS] for job in noted()))
    elif args.quiet:
        sys.stdout.writelines(f"{job['id']}\n" for job in noted())
    else:
        table = ([column(job) for column in columns.values()] for job in noted())
        print_table(list(columns), table, header=not args.no_header)
    return shown


def _print_json_rows(rows: Iterable[JobView]) -> None:
    sys.stdout.write('{"jobs": [')
    for number, row in enumerate(rows):
        sys.stdout.write((",\n" if number else "\n") + json.dumps(row))
    sys.stdout.write("\n]}\n")


def _report_missing(transport: Transport, ids: list[int | str], shown: set[str]) -> int:
    """A job that a filter or a limit left out is not missing."""
    unseen = [job for job in ids if str(job) not in shown]
    known = {name for row in by_id(transport, {}, unseen) for name in (str(row["id"]), row["label"])}
    missing = [str(job) for job in unseen if str(job) not in known]
    if missing:
        note(f"hasched: there is no job {', '.join(missing)}")
    return 1 if missing else 0


def _note(job: JobView) -> str:
    about = views.counts(job["array"]["counts"]) if job["array"] else job.get("entry")
    return "; ".join(filter(None, [about, job["reason"]]))


def _csv_value(job: JobView, key: str) -> object:
    if key == "hosts":
        return " ".join(share["host"] for share in job["allocation"])
    if not isinstance(value := job.get(key), float):
        return value
    return format_moment(value, zone=True) if key in ("submitted", "started", "ended") else round(value, 3)
