"""Turns the jobs that a new job waits for into ids, which is all that the cluster takes.

A dependency may name an element as `ID_INDEX`, several by `indexes`, or with `by_name` the jobs of a name. One that
stands for several jobs holds when it holds for each of them. Among alternatives, that makes a group for each way to
choose one job from every alternative.
"""

from __future__ import annotations

import itertools
import math
import time

from hasched.client import routes
from hasched.client.jobs import by_id, matching
from hasched.client.transport import Transport
from hasched.model.errors import Invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hasched.client.answers import JobView

MAX_DEPENDENCIES = 25_000
NAMED_FOR = 3600
"""Seconds for which a job that has ended still answers to its name, as LSF's do."""


def resolved(transport: Transport, after: list[dict[str, Any]], user: str) -> list[dict[str, Any]]:
    """`user` is the job's owner, if that is not the caller."""
    clauses: dict[object, list[list[dict[str, Any]]]] = {}
    for position, each in enumerate(after):
        plain = {key: value for key, value in each.items() if key not in ("by_name", "indexes", "group")}
        choices = [plain | {"job": id_} for id_ in _ids(transport, each, user)]
        clauses.setdefault(each.get("group") or (position,), []).append(choices)
    total = sum(len(clause) * math.prod(map(len, clause)) for clause in clauses.values())
    if total > MAX_DEPENDENCIES:
        raise Invalid(f"a job may have {MAX_DEPENDENCIES:,} dependencies, and this has {total:,}; wait for an array")
    groups = (group for clause in clauses.values() for group in itertools.product(*clause))
    return [
        each | {"group": number} if len(group) > 1 else each for number, group in enumerate(groups, 1) for each in group
    ]


def _ids(transport: Transport, dependency: dict[str, Any], user: str) -> list[Any]:
    job, indexes = dependency.get("job"), dependency.get("indexes")
    if dependency.get("by_name"):
        rows = _named(transport, str(job), user)
    elif indexes or isinstance(job, str):
        rows = [routes.JOB.at(str(job)).call(transport)]
    else:
        return [job]
    if indexes:
        rows = [element for row in rows for element in _elements(transport, row, indexes, dependency["on"])]
    if len(rows) > MAX_DEPENDENCIES and dependency["on"] != "failed":
        rows = [row for row in rows if row["state"] != "done"]
    return [row["id"] for row in rows]


def _named(transport: Transport, name: str, user: str) -> list[JobView]:
    """The user's own. A `*` at the end stands for any ending, and a number that is no name is an id."""
    start, user = name.removesuffix("*"), user or routes.WHOAMI.call(transport)["user"]
    # In a query a comma parts names, so the name goes as text to search for.
    found = matching(transport, {"user": [user], "since": time.time() - NAMED_FOR, "search": start})
    if rows := [row for row in found if row["name"] == name or (start != name and row["name"].startswith(start))]:
        return rows
    if name.isascii() and name.isdigit():
        return [routes.JOB.at(name).call(transport)]
    raise Invalid(f"there is no job named {name!r} to depend on, among yours that wait, run or ended in the last hour")


def _elements(transport: Transport, row: JobView, indexes: str, on: str) -> list[JobView]:
    from hasched.model.arrays import parse_array

    wanted = parse_array(indexes)
    if row["array"] and on in ("done", "ended") and parse_array(row["array"]["indexes"]).runs() == wanted.runs():
        return [row]
    if wanted.size > MAX_DEPENDENCIES:
        raise Invalid(f"[{indexes}] names more than {MAX_DEPENDENCIES:,} elements; wait for the whole array")
    found = list(by_id(transport, {}, [f"{row['id']}_{index}" for index in wanted.values()]))
    if len(found) < wanted.size:
        raise Invalid(f"job {row['id']} lacks some of the elements [{indexes}]")
    return found
