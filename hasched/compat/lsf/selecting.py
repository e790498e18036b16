"""Which jobs a command line means: its ids, narrowed by its options, and without ids the caller's own."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hasched.client import routes
from hasched.client.jobs import by_id, matching, names_of
from hasched.client.transport import Transport
from hasched.compat.line import job_refs, listed, own_name
from hasched.compat.listing import ListedJob, fetch, picks_nothing
from hasched.model.hostnames import host_list, is_among
from hasched.model.text import printable, to_wire
from hasched.options.table import Option, Settings, field, refused

if TYPE_CHECKING:
    from hasched.client.answers import JobView
    from hasched.client.requests import JobIds, JobsQuery

FAILURE = 255

SELECTING = [
    listed("-u USER", "jobs of this user, or `all`", "user"),
    listed("-q QUEUE", "jobs in this queue", "queue"),
    listed("-m HOST", "jobs on this host", "hosts", host_list),
    Option("-J NAME", "jobs of this name, in which `*` is anything", field("name")),
]
NOT_SELECTING = refused("choose jobs by -u, -q, -m or -J", "-Jd TEXT", "-g GROUP", "-sla CLASS", "-app NAME")


def ids_in(words: Sequence[str]) -> JobIds:
    """`0` stands for every job, as no id does."""
    return [] if list(words) == ["0"] else job_refs(" ".join(words))


def reference(label: str) -> str:
    return re.sub(r"_(.*)", r"[\1]", label)


def missing(ids: JobIds, rows: Sequence[JobView]) -> list[str]:
    seen = {name for row in rows for name in names_of(row)}
    return [reference(str(each)) for each in ids if str(each) not in seen]


def _query(transport: Transport, settings: Settings, ids: JobIds) -> JobsQuery:
    users = settings.get("user") or (["all"] if ids else [own_name(transport)])
    return {
        "user": None if "all" in users else users,
        "queue": settings.get("queue"),
        "project": settings.get("project"),
    }


def _fits(row: JobView, settings: Settings) -> bool:
    pattern = ".*".join(map(re.escape, to_wire(settings.get("name", "*")).split("*")))
    hosts = settings.get("hosts")
    return bool(re.fullmatch(pattern, row["name"], re.DOTALL)) and (
        hosts is None or any(is_among(share["host"], hosts) for share in row["allocation"])
    )


def to_list(transport: Transport, settings: Settings, ids: JobIds, query: JobsQuery) -> list[ListedJob]:
    """With a row for each element of an array."""
    if picks_nothing(settings):
        return []
    found = fetch(transport, _query(transport, settings, ids) | query, ids or None, fold=False)
    return [job for job in found if _fits(job.row, settings)]


def to_act_on(transport: Transport, settings: Settings, ids: JobIds) -> list[JobView]:
    """With one row for a whole array, unless hosts are named. Without ids, only jobs that have not ended."""
    if picks_nothing(settings):
        return []
    query = _query(transport, settings, ids) | {"expand": "hosts" in settings}
    found = by_id(transport, query, ids) if ids else matching(transport, query | {"state": ["active"]})
    return [row for row in found if _fits(row, settings)]


def complain_of_queues(transport: Transport, settings: Settings) -> bool:
    """Whether `-q` names an unknown queue. Asked only where no job fits: jobs may outlast their queue."""
    if not settings.get("queue"):
        return False
    known = {queue["name"] for queue in routes.QUEUES.call(transport)["queues"]}
    return bool(report([f"{name}: No such queue" for name in settings["queue"] if name not in known]))


def report(failures: Sequence[str]) -> int:
    """Prints them, and gives the exit code."""
    for failure in failures:
        print(printable(failure), file=sys.stderr)
    return FAILURE if failures else 0
