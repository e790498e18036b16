"""The summary of an array, as `show` and `wait` print it."""

from collections.abc import Iterator

from hasched.cli import views
from hasched.cli.output import print_fields, print_table
from hasched.client import routes
from hasched.client.answers import FailureGroup, Spread, SweepSummary
from hasched.client.errors import NotFound
from hasched.client.transport import Transport
from hasched.model.units import format_size

_CAUSES_SHOWN = 10
_ENTRY_CHARS = 100


def fetch(transport: Transport, array: int) -> SweepSummary | None:
    """None from controllers that are older than this client."""
    try:
        return routes.SUMMARY.at(array).call(transport)
    except NotFound:
        return None


def print_summary(summary: SweepSummary) -> None:
    if failures := summary["failures"]:
        print("\nFailures:")
        print_table(
            ("elements", "cause", "such as", "line"), (row for each in failures[:_CAUSES_SHOWN] for row in _rows(each))
        )
        if rest := failures[_CAUSES_SHOWN:]:
            print(f"and {sum(each['count'] for each in rest):,} with {len(rest)} other causes")
        print(f"'hasched jobs {summary['job']} --expand --state {_failed_states(summary)}' lists them all.")
    if fields := list(_use(summary)):
        print("\nUse:")
        print_fields(fields)


def failure_lines(summary: SweepSummary) -> Iterator[str]:
    for group in summary["failures"][:_CAUSES_SHOWN]:
        first = [f"{each['label']} {_short(each['entry'])}".strip() for each in group["examples"][:1]]
        yield f"  {group['count']:,} {group['text']}" + "".join(f", such as {each}" for each in first)


def _failed_states(summary: SweepSummary) -> str:
    return ",".join(state for state in ("failed", "timeout", "lost") if summary["counts"].get(state))


def _short(entry: str) -> str:
    return entry if len(entry) <= _ENTRY_CHARS else entry[:_ENTRY_CHARS] + "..."


def _rows(group: FailureGroup) -> Iterator[list[str]]:
    shown = [[each["label"], _short(each["entry"])] for each in group["examples"]] or [["", ""]]
    yield [f"{group['count']:,}", group["text"], *shown[0]]
    yield from ([" ", " ", *each] for each in shown[1:])


def _use(summary: SweepSummary) -> Iterator[tuple[str, object]]:
    if times := summary["run_time"]:
        limit = f"; the limit was {views.duration(summary['time_limit'])}" if summary["time_limit"] else ""
        yield "run time", _worded(times, "done", [views.duration(each) for each in _figures(times)]) + limit
    if peaks := summary["peak_mem_mb"]:
        asked = summary["asked_mem_mb"]
        part = f"; {format_size(asked)} was asked for ({peaks['most'] / asked:.0%} at most)" if asked else ""
        yield "peak memory", _worded(peaks, "measured", [format_size(each) for each in _figures(peaks)]) + part
    if options := summary["advice_options"]:
        guess = " (a guess, since some ran out)" if summary["advice_is_guess"] else ""
        yield "right request", options + guess


def _figures(spread: Spread) -> tuple[float, ...]:
    return spread["least"], spread["median"], spread["high"], spread["most"]


def _worded(spread: Spread, which: str, figures: list[str]) -> str:
    least, median, high, most = figures
    return f"{least} to {most}, median {median}, 95% within {high}, of {spread['count']:,} {which}"
