"""Listing jobs, acting on them and waiting for them, for both the commands and `Client`."""

from __future__ import annotations

import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Literal, TypeVar

from hasched.client import routes
from hasched.client.transport import LONG_PATIENCE, Transport

if TYPE_CHECKING:
    from hasched.client.answers import Controlled, JobPage, JobView, Waited
    from hasched.client.requests import ControlRequest, JobIds, JobsQuery, PageQuery

    Listing = routes.ClientRoute[JobsQuery, None, JobPage]

T = TypeVar("T")

WAITING = ("pending", "held")
LIVE = ("running", "suspended")
ENDED = ("done", "failed", "timeout", "cancelled", "lost")
STATES = (*WAITING, *LIVE, *ENDED)
_GROUPS = {"active": WAITING + LIVE, "ended": ENDED}
MAX_PAGE = 1000
MAX_IDS = 10_000
_IDS_IN_A_QUERY = 300
_NAME_BYTES_IN_A_QUERY = 3000
_NAME_LISTS: tuple[Literal["user", "name", "queue", "project"], ...] = ("user", "name", "queue", "project")
_POLL = 20.0
_POLL_MARGIN = 15.0


def paged(fetch: Callable[[PageQuery], tuple[Sequence[T], str | None]], limit: int | None) -> Iterator[T]:
    """Rows up to `limit`. `fetch` gives a page's rows and its `next`. A page may be empty and yet not the last."""
    cursor = None
    while limit is None or limit > 0:
        rows, cursor = fetch({"limit": min(limit or MAX_PAGE, MAX_PAGE), "cursor": cursor})
        yield from rows
        limit = None if limit is None else limit - len(rows)
        if not cursor:
            return


def matching(
    transport: Transport, query: JobsQuery, limit: int | None = None, route: Listing = routes.JOBS
) -> Iterator[JobView]:
    """Long lists of names go in several requests, since a request line is bounded."""
    if halves := _halves(query):
        parts = [matching(transport, half, limit, route) for half in halves]
        return islice(heapq.merge(*parts, key=lambda row: row["id"], reverse=query.get("order") == "desc"), limit)

    def fetch(part: PageQuery) -> tuple[list[JobView], str | None]:
        page = route.call(transport, query={**query, **part})
        return page["jobs"], page["next"]

    return paged(fetch, limit)


def _halves(query: JobsQuery) -> list[JobsQuery]:
    """Two queries that share no job and together have all, if this one is too long."""
    lists = {key: [names] if isinstance(names, str) else names for key in _NAME_LISTS if (names := query.get(key))}
    sizes = {key: sum(map(_url_bytes, names)) for key, names in lists.items() if len(names) > 1}
    if sum(sizes.values()) <= _NAME_BYTES_IN_A_QUERY:
        return []
    key, halves = max(sizes, key=sizes.__getitem__), [query.copy(), query.copy()]
    distinct = list(dict.fromkeys(lists[key]))
    halves[0][key], halves[1][key] = distinct[::2], distinct[1::2]
    return [half for half in halves if half[key]]


def _url_bytes(name: str) -> int:
    """At most, with its key and its escapes."""
    return len("&project=") + (
        len(name) if name.isascii() and name.isalnum() else 3 * len(name.encode(errors="replace"))
    )


def by_id(transport: Transport, query: JobsQuery, ids: JobIds, route: Listing = routes.JOBS) -> Iterator[JobView]:
    """Those of these jobs that match. Many go in several requests, since a request line is bounded."""
    for chunk in _chunks(ids, _IDS_IN_A_QUERY):
        yield from matching(transport, {**query, "ids": chunk}, route=route)


def names_of(job: JobView) -> set[str]:
    """The ids by which a command line may have named this job: its own, its `ID_INDEX`, and its array's."""
    return {str(job["id"]), job["label"], str(job["parent"] or job["id"])}


def conditions(user: str | None, name: str | None, queue: str | None, states: Sequence[str]) -> ControlRequest:
    """Without the empty ones, which the cluster refuses. A state may be `active` or `ended`."""
    chosen = [state for word in states for state in _GROUPS.get(word, (word,))]
    given: ControlRequest = {"states": chosen} if chosen else {}
    if user:
        given["user"] = user
    if name:
        given["name"] = name
    if queue:
        given["queue"] = queue
    return given


def control(transport: Transport, action: str, ids: JobIds | None, body: ControlRequest | None = None) -> Controlled:
    """Cancels, holds or otherwise acts on the jobs among `ids` that match `body`. None stands for any id."""
    result: Controlled = {"ids": [], "count": 0, "skipped": {}, "skipped_codes": {}, "more": False}
    body = body or {}
    for chunk in [None] if ids is None else _chunks(ids):
        answer = routes.CONTROL.at(action).call(transport, {**body, "ids": chunk} if chunk else body)
        result["ids"] += answer["ids"]
        result["count"] += answer["count"]
        result["skipped"] |= answer["skipped"]
        result["skipped_codes"] |= answer.get("skipped_codes", {})
        result["more"] |= answer["more"]
    return result


def skips(result: Controlled) -> Iterator[tuple[str, str, str]]:
    """The id, the code and the sentence of each job that was skipped. The code is empty where none came."""
    for id_, why in result["skipped"].items():
        yield id_, result.get("skipped_codes", {}).get(id_, ""), why


def _chunks(ids: JobIds, size: int = MAX_IDS) -> list[list[int | str]]:
    return [list(ids[start : start + size]) for start in range(0, len(ids), size)]


def poll(transport: Transport, ids: JobIds, seconds: float, patience: float = LONG_PATIENCE) -> Waited:
    """One long poll, which ends early once all these jobs have ended."""
    timeout = seconds + _POLL_MARGIN
    return routes.WAIT.call(transport, {"ids": list(ids), "timeout": seconds}, timeout=timeout, patience=patience)


def wait(
    transport: Transport,
    ids: JobIds,
    timeout: float | None = None,
    progress: Callable[[Counter[str]], None] | None = None,
) -> Waited:
    """Answers once all have ended, or at `timeout`. `progress` is told twice a second."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    chunks = _chunks(ids)
    answers: list[Waited] = [{"finished": False, "counts": {}, "jobs": []} for _ in chunks]
    while True:
        seconds = 0.5 if progress else _POLL
        for number, chunk in enumerate(chunks):
            if not answers[number]["finished"]:
                left = max(deadline - time.monotonic(), 0)
                patience = min(max(left, transport.patience), LONG_PATIENCE)
                answers[number] = poll(transport, chunk, min(seconds, left), patience)
                seconds = seconds if answers[number]["finished"] else 0
        counts = sum((Counter(answer["counts"]) for answer in answers), Counter[str]())
        if progress:
            progress(counts)
        finished = all(answer["finished"] for answer in answers)
        if finished or time.monotonic() >= deadline:
            jobs = [job for answer in answers for job in answer["jobs"]]
            return {"finished": finished, "counts": dict(counts), "jobs": jobs}
