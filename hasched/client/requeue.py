"""Running jobs again, for both `hasched requeue` and `Client`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from hasched.client import jobs, routes
from hasched.client.errors import Refused
from hasched.client.submission import wire
from hasched.client.transport import Transport

if TYPE_CHECKING:
    from hasched.client.answers import Requeued
    from hasched.client.requests import ControlRequest, JobIds, JobsQuery, RequeueRequest

MAX_CHANGED = 100
TIMEOUT = 3600.0
"""The answer comes once all are back in the queue, which takes minutes for a million from the history."""


def requeue(
    transport: Transport,
    ids: JobIds | None,
    body: ControlRequest | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    dependents: str = "",
) -> Requeued:
    """Requeues the jobs among `ids` that match `body`. None stands for any id. `dependents` is `list` or `requeue`."""
    request = cast("RequeueRequest", {**(body or {})})
    if dependents:
        request["dependents"] = dependents
    if changes:
        request["changes"] = wire(changes)
        ids = _matching(transport, request) if ids is None else ids
    total: Requeued = {
        "ids": [],
        "count": 0,
        "skipped": {},
        "skipped_codes": {},
        "more": False,
        "dependents": [],
        "dependent_count": 0,
        "warnings": [],
    }
    size = MAX_CHANGED if changes else jobs.MAX_IDS
    for chunk in [None] if ids is None else [list(ids[start : start + size]) for start in range(0, len(ids), size)]:
        answer = _send(transport, {**request, "ids": chunk} if chunk else request)
        total["ids"] += answer["ids"]
        total["count"] += answer["count"]
        total["skipped"] |= answer["skipped"]
        total["skipped_codes"] |= answer.get("skipped_codes", {})
        total["more"] |= answer["more"]
        total["dependents"] += answer.get("dependents", [])
        total["dependent_count"] += answer.get("dependent_count", 0)
        total["warnings"] += answer.get("warnings", [])
    return total


def _send(transport: Transport, request: RequeueRequest) -> Requeued:
    """A client may be upgraded before the controllers, which cannot list dependents then."""
    try:
        return routes.REQUEUE.call(transport, request, timeout=TIMEOUT)
    except Refused as error:
        if request.get("dependents") != "list" or "unknown field 'dependents'" not in str(error):
            raise
    plain = request.copy()
    del plain["dependents"]
    return routes.REQUEUE.call(transport, plain, timeout=TIMEOUT)


def _matching(transport: Transport, request: ControlRequest) -> list[int]:
    """Changes go with ids. An array is listed under its own state, which need not be that of the elements meant."""
    query: JobsQuery = {
        "user": [request["user"]] if "user" in request else None,
        "name": [request["name"]] if "name" in request else None,
        "queue": [request["queue"]] if "queue" in request else None,
    }
    states = request.get("states") or jobs.LIVE
    rows = jobs.matching(transport, query)
    return [
        row["id"]
        for row in rows
        if (any(map(row["array"]["counts"].get, states)) if row["array"] else row["state"] in states)
    ]
