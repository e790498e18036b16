"""`sreport`: allocated CPU time or GPU time by user and project, from the usage report."""

from collections import defaultdict
from typing import NamedTuple

from hasched.client import routes
from hasched.compat import reports
from hasched.compat.columns import moment, print_lines
from hasched.compat.line import ONE_CLUSTER, CommandLine, UsageError, cluster_name, connect, named_cluster, names
from hasched.model.errors import nearest
from hasched.options.slurm_times import parse_point
from hasched.options.table import Option, count, field, one_of, word_list

_UNITS = {"seconds": 3600, "minutes": 60, "hours": 1}
_REPORTS = {
    "cluster accountutilizationbyuser": "Cluster Account Login ProperName Used",
    "cluster userutilizationbyaccount": "Cluster Login ProperName Account Used",
    "user topusage": "Cluster Login ProperName Account Used",
}
_KEYS = ("start", "end", "users", "accounts", "format", "topcount")


class Used(NamedTuple):
    account: str
    user: str
    hours: float


def _unit(text: str) -> str:
    return one_of(*_UNITS)(next((unit for unit in _UNITS if text and unit.startswith(text.lower())), text))


OPTIONS = [
    Option("-t UNIT", "`seconds`, `minutes` (the default) or `hours`", field("unit", _unit)),
    Option("-T --tres NAME", "`cpu` (the default) or `gres/gpu`", field("tres", one_of("cpu", "gres/gpu"))),
    *reports.OPTIONS,
    Option("-a --all_clusters --local --federation -Q --quiet -v --verbose", "accepted: there is no more to show"),
    ONE_CLUSTER,
]
_LINE = CommandLine(
    "sreport [OPTIONS] (cluster (AccountUtilizationByUser | UserUtilizationByAccount) | user Top) [KEY=VALUE...]",
    "sreport -t hours user top start=2031-05-01 end=now",
    OPTIONS,
    mixed=True,
)


def sreport(argv: list[str]) -> int:
    layer, given = _LINE.read(argv)
    settings, asked = layer.settings, " ".join(given[:2]).lower()
    fitting = [name for name in _REPORTS if given[1:] and name.startswith(asked)]
    if len(fitting) != 1:
        raise UsageError(f"{asked!r} is not supported; choose from {', '.join(_REPORTS)}, or use 'hasched usage'")
    pairs = dict(map(_pair, given[2:]))
    start, end = (parse_point(pairs.get(*each), past=True) for each in (("start", "yesterday"), ("end", "today")))
    unit, tres = settings.get("unit", "minutes"), settings.get("tres", "cpu")
    with connect() as transport:
        named_cluster("sreport", transport, settings)
        cluster = cluster_name(transport)
        users, accounts = (names(pairs.get(key, "")) for key in ("users", "accounts"))
        report = routes.USAGE.call(
            transport, query={"from": start, "to": end, "by": ["project", "user"], "user": users, "project": accounts}
        )
    amounts = ((row, row["cpu_hours"] if tres == "cpu" else row["gpu_hours"]) for row in report["rows"])
    rows = _arranged(
        fitting[0], [Used(row["project"] or "", row["user"] or "", hours) for row, hours in amounts if hours]
    )
    fields: reports.Fields[Used] = {
        "Cluster": (9, lambda _: cluster),
        "Account": (15, lambda row: row.account),
        "Login": (9, lambda row: row.user),
        "Proper Name": (15, lambda _: ""),
        "TRES Name": (14, lambda _: tres),
        "Used": (9, lambda row: round(row.hours * _UNITS[unit])),
    }
    columns = reports.columns(word_list(pairs.get("format", _REPORTS[fitting[0]])), fields)
    if settings.get("header", True):
        title = f"Usage {moment(start)} - {moment(end - 1)} ({end - start:.0f} secs)"
        print_lines(["-" * 80, title, f"Usage reported in {tres} {unit}", "-" * 80])
    reports.print_report(columns, rows[: count(pairs.get("topcount", "10"))] if "top" in fitting[0] else rows, settings)
    return 0


def _pair(word: str) -> tuple[str, str]:
    key, equals, value = word.partition("=")
    if not equals or not (known := [name for name in _KEYS if key and name.startswith(key.lower())]):
        raise UsageError(f"{word!r} is not supported; {nearest(key, _KEYS)}")
    return known[0], value


def _arranged(report: str, rows: list[Used]) -> list[Used]:
    if "byuser" not in report:
        return sorted(rows, key=lambda row: -row.hours)
    totals: dict[str, float] = defaultdict(float)
    for row in rows:
        totals[row.account] += row.hours
    return sorted([*rows, *(Used(account, "", hours) for account, hours in totals.items())])
