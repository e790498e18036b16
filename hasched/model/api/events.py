"""The event stream."""

from typing import Literal

from hasched.model.api import Answer, Counts, Request
from hasched.model.api.jobs import JobOutcome
from hasched.model.jobs import Name

EventKind = Literal["job", "worker", "config", "tick"]


class EventsQuery(Request, frozen=True):
    filters = ("user",)

    kinds: tuple[EventKind, ...] = ("job", "worker", "config")
    """A `tick` says only that something changed, at most once a second."""
    user: Name = ""
    """Only this user's jobs."""


class JobEvent(JobOutcome, frozen=True):
    name: str
    user: str
    queue: str
    attempt: int
    parent: int | None
    index: int | None
    counts: Counts | None
    """Of an array's elements."""


class WorkerEvent(Answer, frozen=True):
    name: str
    state: Literal["up", "lost", "removed"]
    drain: str


class ConfigEvent(Answer, frozen=True):
    version: int
