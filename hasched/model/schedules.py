"""Schedules: jobs that the leader submits again at each due time.

The leader alone reads cron expressions and time zones. It writes each next due time to the log, so replicas agree
whatever library or zone data they have.
"""

from typing import Literal

from hasched.model.jobs import Record

MAX_OWN_SCHEDULES = 200
MAX_SCHEDULES = 20_000
CLOCK_CORRECTION = 3 * 3600.0
"""A clock that goes back by more than this was wrong before, as cron takes it. After less, no due time comes again."""

RunOutcome = Literal["", "submitted", "skipped", "failed"]


class Schedule(Record, frozen=True, kw_only=True):
    user: str
    name: str
    cron: str
    zone: str
    job: str
    """The content hash under which its spec is stored as JSON, with the script and the environment."""
    command: str
    """The start of it, for listings."""
    due: float
    """Later than every due time that has been dealt with. A pause leaves it as it is."""
    overlap: bool = False
    in_crontab: bool = False
    paused_by: str = ""
    revision: int = 0
    changed: float = 0.0
    """The number and the time of the entry that last wrote it."""
    tries: int = 0
    """How often the job of `due` has been refused."""
    doubted: bool = False
    """The job of `due` may have been submitted in entries that were lost."""
    last_due: float | None = None
    outcome: RunOutcome = ""
    """Of `last_due`."""
    problem: str = ""
    last_job: int = 0

    @property
    def key(self) -> str:
        return schedule_key(self.user, self.name)

    def is_from_wrong_clock(self, now: float) -> bool:
        return now < self.changed - CLOCK_CORRECTION


def schedule_key(user: str, name: str) -> str:
    """No user's name has a slash."""
    return f"{user}/{name}"
