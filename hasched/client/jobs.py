"""Listing jobs and waiting for them, as plain JSON, for both the commands and `Client`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hasched.client.transport import LONG_PATIENCE, Transport

Json = dict[str, Any]

WAITING = ("pending", "held")
LIVE = ("running", "suspended")
ENDED = ("done", "failed", "timeout", "cancelled", "lost")
STATES = (*WAITING, *LIVE, *ENDED)
MAX_PAGE = 1000
MAX_IDS = 10_000
_IDS_IN_A_QUERY = 300
_POLL = 20.0
_POLL_MARGIN = 15.0


def paged(
    transport: Transport, path: str, query: Mapping[str, object], limit: int | None = None, field: str = "jobs"
) -> Iterator[Json]:
    """The rows of a listing, up to `limit`. A page may be empty and yet not the last."""
    cursor = None
    while limit is None or limit > 0:
        page = transport.json("GET", path, query={**query, "limit": min(limit or MAX_PAGE, MAX_PAGE), "cursor": cursor})
        yield from page[field]
        limit = None if limit is None else limit - len(page[field])
        if not (cursor := page["next"]):
            return


def by_id(transport: Transport, path: str, query: Mapping[str, object], ids: Sequence[int | str]) -> Iterator[Json]:
    """The rows of a listing for these jobs. Many go in several requests, since a request line is bounded."""
    for chunk in _chunks(ids, _IDS_IN_A_QUERY):
        yield from paged(transport, path, {**query, "ids": chunk})


def control(transport: Transport, action: str, ids: Sequence[int | str] | None, conditions: Json | None = None) -> Json:
    """Cancels, holds or otherwise acts on the jobs among `ids` that meet `conditions`. None stands for any id."""
    result: Json = {"ids": [], "count": 0, "skipped": {}, "more": False}
    for named in [{}] if ids is None else [{"ids": chunk} for chunk in _chunks(ids)]:
        answer = transport.json("POST", f"/v1/jobs/{action}", (conditions or {}) | named)
        result["ids"] += answer["ids"]
        result["count"] += answer["count"]
        result["skipped"] |= answer["skipped"]
        result["more"] |= answer.get("more", False)
    return result


def _chunks(ids: Sequence[int | str], size: int = MAX_IDS) -> list[list[int | str]]:
    return [list(ids[start : start + size]) for start in range(0, len(ids), size)]


def poll(transport: Transport, ids: Sequence[int | str], seconds: float, patience: float = LONG_PATIENCE) -> Json:
    """One long poll, which ends early once all these jobs have ended."""
    body = {"ids": list(ids), "timeout": seconds}
    answer: Json = transport.json("POST", "/v1/jobs/wait", body, None, "", seconds + _POLL_MARGIN, patience)
    return answer


def wait(
    transport: Transport,
    ids: Sequence[int | str],
    timeout: float | None = None,
    progress: Callable[[Counter[str]], None] | None = None,
) -> Json:
    """`finished`, `counts` and `jobs`, once all have ended or at `timeout`. `progress` is told twice a second."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    chunks = _chunks(ids)
    answers: list[Json] = [{"finished": False} for _ in chunks]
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
