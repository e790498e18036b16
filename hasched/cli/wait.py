"""`wait`: long polls that ride out an outage, with a progress bar on a terminal."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hasched.cli import summary, views
from hasched.cli.output import note, print_json, warn
from hasched.cli.parsing import Parser, duration, job_id
from hasched.client import jobs
from hasched.client.transport import Transport

TIMED_OUT = 124
_NAMED_FAILURES = 20


def main(argv: list[str]) -> int:
    parser = Parser(
        "wait",
        f"Wait for jobs to end. Exits 0 if all ended done, 1 if any did not, and {TIMED_OUT} at the timeout.",
        "hasched wait 42 43\nhasched wait $(hasched submit --array 1-100 job.sh) --timeout 2h",
        json=True,
    )
    parser.add_argument("ids", nargs="+", type=job_id, metavar="ID")
    parser.add_argument("--timeout", type=duration, metavar="DURATION", help="give up after this long")
    args = parser.parse_intermixed_args(argv)
    with Transport() as transport:
        return wait_for(transport, list(dict.fromkeys(args.ids)), args.timeout, args.json)


def wait_for(
    transport: Transport, ids: Sequence[int | str], timeout: float | None = None, as_json: bool = False
) -> int:
    transport.on_outage = lambda reason: warn(f"{reason}; still waiting")
    with _progress_bar() as progress:
        waited = jobs.wait(transport, ids, timeout, progress)
    if as_json:
        print_json(waited)
    if not waited["finished"]:
        note(f"hasched: not all jobs have ended in time: {views.counts(waited['counts'])}")
        return TIMED_OUT
    failures = [job for job in waited["jobs"] if job["state"] != "done"]
    shown = [job["id"] for job in failures[:_NAMED_FAILURES]]
    rows = {row["id"]: row for row in jobs.by_id(transport, {}, shown)}
    for job in failures[:_NAMED_FAILURES]:
        entry = rows[job["id"]].get("entry") if job["id"] in rows else ""
        note(": ".join(filter(None, [f"job {job['id']} ended {job['state']}", views.ending(job), entry])))
        if job.get("outcome_code") == "elements_failed" and (summed := summary.fetch(transport, job["id"])):
            for line in summary.failure_lines(summed):
                note(line)
    if failures and sum(waited["counts"].values()) > 1:
        note(f"in all: {views.counts(waited['counts'])}")
    return 1 if failures else 0


@contextmanager
def _progress_bar() -> Iterator[Callable[[Counter[str]], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)

        def update(counts: Counter[str]) -> None:
            ended = sum(counts[state] for state in jobs.ENDED)
            bar.update(task, completed=ended, total=counts.total(), description=views.counts(counts))

        yield update
