"""`hasched usage`."""

from hasched.cli.output import note, print_csv, print_json, print_table
from hasched.cli.parsing import Parser, names, past_moment, some_names
from hasched.client import routes
from hasched.client.answers import UsageReport
from hasched.client.periods import PERIODS, cuts
from hasched.client.requests import UsageQuery
from hasched.client.transport import Transport
from hasched.model.errors import Invalid, nearest
from hasched.model.units import format_moment

DIMENSIONS = ("user", "project", "queue", "none")


def main(argv: list[str]) -> int:
    parser = Parser(
        "usage",
        "Reports allocated CPU-hours and GPU-hours over all attempts, running ones too, cut at the period's edges.",
        "hasched usage --from 2031-01-01 --to 2031-04-01 --by user,project\nhasched usage --from 7d --per day --csv",
        json=True,
    )
    add = parser.add_argument
    add("--from", dest="start", type=past_moment, metavar="TIME", help="default: 30 days before --to")
    add(
        "--to", dest="end", type=past_moment, metavar="TIME", help="not included; a date means its 00:00 (default: now)"
    )
    add(
        "--by",
        type=names,
        default=["user"],
        metavar="LIST",
        help="any of user, project, queue; or none (default: user)",
    )
    add("--per", choices=PERIODS, help="a row for each such period, by the local calendar")
    add("-u", "--user", type=some_names, default=[], metavar="LIST", help="only these users")
    add("-P", "--project", type=some_names, default=[], metavar="LIST", help="only these projects")
    add("-q", "--queue", type=some_names, default=[], metavar="LIST", help="only these queues")
    add("--csv", action="store_true", help="print CSV")
    args = parser.parse_args(argv)
    if args.csv and args.json:
        raise Invalid("choose one of --csv and --json")
    by = [word.lower() for word in args.by] or ["none"]
    for word in by:
        if word not in DIMENSIONS:
            raise Invalid(f"usage cannot be grouped by {word!r}; {nearest(word, DIMENSIONS)}")
    query: UsageQuery = {
        "from": args.start,
        "to": args.end,
        "by": by,
        "user": args.user,
        "project": args.project,
        "queue": args.queue,
        "cuts": cuts(args.start, args.end, args.per) if args.per else [],
    }
    with Transport() as transport:
        report = routes.USAGE.call(transport, query=query)
    if args.json:
        print_json(report)
    elif args.csv:
        _print_csv(report)
    else:
        _print_table(report, bool(args.per))
    return 0


def _print_csv(report: UsageReport) -> None:
    print_csv(
        ["from", "to", *report["by"], "cpu_hours", "gpu_hours"],
        (
            [format_moment(row[edge], zone=True) for edge in ("from", "to")]
            + [row[name] for name in report["by"]]
            + [round(row[name], 6) for name in ("cpu_hours", "gpu_hours")]
            for row in report["rows"]
        ),
    )


def _print_table(report: UsageReport, periods: bool) -> None:
    rows = sorted(report["rows"], key=lambda row: (row["from"], -row["cpu_hours"]))
    print_table(
        ["from"] * periods + [*report["by"], "cpu_hours", "gpu_hours"],
        (
            [format_moment(row["from"])] * periods
            + [row[name] for name in report["by"]]
            + [_hours(row["cpu_hours"]), _hours(row["gpu_hours"])]
            for row in rows
        ),
    )
    span = f"From {format_moment(report['from'])} to {format_moment(report['to'])}"
    note(f"{span}: {_hours(report['cpu_hours'])} CPU-hours and {_hours(report['gpu_hours'])} GPU-hours in all.")


def _hours(hours: float) -> str:
    return f"{hours:.4f}" if 0 < hours < 0.1 else f"{hours:.2f}"
