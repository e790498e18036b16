"""Schedules and crontabs."""

from typing import Annotated

from msgspec import Meta

from hasched.model.api import MAX_PAGE, Answer, PageSize, Request
from hasched.model.jobs import JobSpec, JobState, Name
from hasched.model.schedules import MAX_OWN_SCHEDULES, RunOutcome

MAX_CRONTAB = 128 * 1024


class ScheduleEntry(Request, frozen=True):
    name: Name
    cron: Name
    job: JobSpec
    zone: Name = "UTC"
    overlap: bool = False
    """Submit a job even while the last has not ended."""


class ScheduleRequest(ScheduleEntry, frozen=True):
    user: Name = ""
    """An admin may make one for another user."""
    replace: bool = False


class CrontabRequest(Request, frozen=True):
    """The text is only kept. The entries say what it means."""

    text: Annotated[str, Meta(max_length=MAX_CRONTAB)]
    entries: Annotated[tuple[ScheduleEntry, ...], Meta(max_length=MAX_OWN_SCHEDULES)]


class OwnerQuery(Request, frozen=True):
    filters = ("user",)

    user: Name = ""
    """An admin may name another user."""


class SchedulesQuery(OwnerQuery, frozen=True):
    all: bool = False
    """Everybody's, for an admin."""
    limit: PageSize = MAX_PAGE
    cursor: str = ""


class ScheduleView(Answer, frozen=True):
    name: str
    user: str
    cron: str
    zone: str
    command: str
    """Cut off where it is long."""
    overlap: bool
    in_crontab: bool
    paused: bool
    due: float | None
    """The next due time; none while it is paused."""
    last_due: float | None
    outcome: RunOutcome
    """What became of `last_due`."""
    problem: str
    """Why that gave no job, or why the cluster paused the schedule."""
    last_job: int | None
    last_state: JobState | None


class CreatedSchedule(ScheduleView, frozen=True):
    warnings: tuple[str, ...]


class SchedulePage(Answer, frozen=True):
    schedules: tuple[ScheduleView, ...]
    next: str | None


class Crontab(Answer, frozen=True):
    text: str
    warnings: tuple[str, ...] = ()
