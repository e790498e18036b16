"""One row of the route table, and what its handler is given.

By the time a handler runs, this member leads, the caller holds the route's role, a read has passed a barrier, and the
body and query are decoded. A handler returns its answer, or a response of its own for bytes and streams. To refuse it
raises `Invalid` (400), `Refused`, or the replica's `Unavailable` (503). Others get their turn wherever it is suspended,
so a handler with much to do sleeps for 0 s between the pieces.
"""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

from aiohttp import web
from msgspec import Struct

from hasched.controller.api.metrics import Metrics
from hasched.controller.api.places import Places
from hasched.controller.parts import Parts
from hasched.controller.service import base as service
from hasched.controller.service.base import Caller, Refused
from hasched.controller.service.events import EventFeed
from hasched.controller.service.jobs import JobService
from hasched.controller.service.listing import Listing
from hasched.controller.service.requeue import Requeuer
from hasched.controller.service.schedules import ScheduleService
from hasched.controller.service.status import StatusViews
from hasched.controller.service.submit import Submitter
from hasched.controller.service.timekeeper import Timekeeper
from hasched.controller.service.workers import WorkerViews
from hasched.model.api import MAX_BODY
from hasched.model.commands import Command, Done, RequestKey
from hasched.model.jobs import Job
from hasched.node.sharing import LoopShares, Turns

Access = Literal["public", "join", "backup", "viewer", "user", "admin"]
"""The least role. A `join` or `backup` route takes admins and tokens of that role, which are good for nothing else."""

REAUTHORIZE_EVERY = 3.0
LARGE_READS = 8


@dataclass(frozen=True, slots=True)
class Services:
    """What outlasts a request, once for both ports."""

    submitter: Submitter
    jobs: JobService
    schedules: ScheduleService
    timekeeper: Timekeeper
    requeuer: Requeuer
    listing: Listing
    status: StatusViews
    workers: WorkerViews
    feed: EventFeed
    metrics: Metrics
    places: Places
    shares: LoopShares
    large_reads: defaultdict[str, Turns]
    """By host. Its link carries everybody's jobs, which must not wait behind one user's output."""
    salt: str
    """For `hasched.controller.api.seals`."""

    @classmethod
    def of(cls, parts: Parts) -> Self:
        replica = parts.replica
        jobs = JobService(replica, parts.supervisor, parts.scaler.explain)
        workers = WorkerViews(parts)
        submitter = Submitter(replica, workers.gauge_names)
        status = StatusViews(parts, lambda: [*submitter.directory.warnings(), *submitter.rules.warnings()])
        shares = LoopShares(time.thread_time)
        return cls(
            submitter=submitter,
            jobs=jobs,
            schedules=ScheduleService(replica, submitter, jobs),
            timekeeper=Timekeeper(replica, submitter, shares),
            requeuer=Requeuer(replica, jobs, submitter),
            listing=Listing(replica, jobs),
            status=status,
            workers=workers,
            feed=EventFeed(replica),
            metrics=Metrics(parts, status),
            places=Places(replica.name),
            shares=shares,
            large_reads=defaultdict(lambda: Turns(LARGE_READS)),
            salt=secrets.token_hex(16),
        )


@dataclass(slots=True)
class Context:
    """All that a handler is given for one request."""

    request: web.Request
    parts: Parts
    services: Services
    caller: Caller
    body: Any
    """Of the route's `body` type."""
    query: Any
    """Of the route's `query` type."""
    key: RequestKey | None
    reauthorize: Callable[[], Awaitable[None]]
    """Takes a barrier and checks the caller again. Streams and long polls call it every `REAUTHORIZE_EVERY` seconds."""

    def param(self, name: str) -> str:
        return self.request.match_info[name]

    async def commit(self, command: Command) -> Done:
        """As the caller, under the request's key."""
        return await service.commit(self.parts.replica, self.caller, command, self.key)

    async def job(self, *, own: bool = False) -> Job:
        """The job that `{id}` names, from memory or the history. With `own`, only for its owner or an admin."""
        job = await self.services.jobs.find(self.param("id"))
        if own and not self.caller.may_read(job.user):
            raise Refused("forbidden", f"job {job.id} belongs to {job.user}; only they or an admin may do this")
        return job


@dataclass(frozen=True, slots=True)
class Route:
    """All that the router, the check of the caller and the OpenAPI document know of one route."""

    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
    path: str
    """With parameters in braces. A job's is `{id}`."""
    access: Access
    handler: Callable[[Context], Awaitable[Struct | web.StreamResponse]]
    summary: str
    body: type[Struct] | None = None
    """Without one the body is left unread, for the handler to take from `request`."""
    query: type[Struct] | None = None
    answer: type[Struct] | str = "application/octet-stream"
    """A type, or the media type of a response that the handler makes."""
    reads: bool = False
    """Set on a route other than GET that must take a barrier first."""
    slow: bool = False
    """A long poll or a stream: it counts against their own bound, not that of requests in flight."""
    local: bool = False
    """Answered by the member that was asked, with no barrier."""
    steps: bool = False
    """Any worker that runs a part of job `{id}` may relay this for the job's owner."""
    max_body: int = MAX_BODY

    @property
    def writes(self) -> bool:
        return self.method != "GET" and not self.reads

    def matches(self, path: str) -> bool:
        return bool(re.fullmatch(re.sub(r"\\{\w+\\}", "[^/]+", re.escape(self.path)), path))
