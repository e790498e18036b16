"""The filters of `Client.list` and `Client.history`."""

from __future__ import annotations

from typing import TypedDict

from hasched.client import jobs, routes
from hasched.client.arguments import Past, SomeJobs, Words, ids_of, moment, word, words
from hasched.client.display import Table
from hasched.client.records import Job, job_cells, job_of
from hasched.client.requests import JobsQuery
from hasched.client.transport import Transport
from hasched.model.errors import Invalid, nearest


class Filters(TypedDict, total=False):
    """A job must match every one that is not None."""

    state: Words | None
    """Also `active` and `ended`."""
    user: Words | None
    mine: bool
    queue: Words | None
    project: Words | None
    name: Words | None
    host: str | None
    """Its last attempt ran on one of these, like `n[01-08]`."""
    search: str | None
    """Part of the name, user, queue or project."""
    since: Past | None
    """It had not ended by then."""
    until: Past | None
    """It was submitted by then."""
    expand: bool
    """The elements of arrays, in place of the arrays."""
    limit: int | None


def listed(transport: Transport, route: jobs.Listing, order: str, ids: SomeJobs | None, filters: Filters) -> Table[Job]:
    for key in filters.keys() - Filters.__annotations__:
        raise Invalid(f"jobs cannot be filtered by {key!r}; {nearest(key, Filters.__annotations__)}")
    me = [routes.WHOAMI.call(transport)["user"]] if filters.get("mine") else []
    query: JobsQuery = {
        "state": words("state", filters.get("state")),
        "user": (words("user", filters.get("user")) or []) + me,
        "queue": words("queue", filters.get("queue")),
        "project": words("project", filters.get("project")),
        "name": words("name", filters.get("name")),
        "host": word("host", filters.get("host")),
        "search": word("search", filters.get("search")),
        "since": moment(filters.get("since")),
        "until": moment(filters.get("until")),
        "expand": filters.get("expand", False),
        "reasons": True,
        "order": order,
    }
    if ids is None:
        return Table(map(job_of, jobs.matching(transport, query, filters.get("limit"), route)), job_cells)
    rows = {row["id"]: row for row in jobs.by_id(transport, query, ids_of(ids), route)}
    kept = sorted(rows, reverse=order == "desc")[: filters.get("limit")]
    return Table((job_of(rows[id_]) for id_ in kept), job_cells)
