"""The arguments that many methods of `Client` share, from their friendly forms."""

import time
from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta

from hasched.client.records import JobId, Outcome
from hasched.client.submission import wire
from hasched.model.errors import Invalid
from hasched.model.units import parse_moment

OneJob = JobId | Outcome
"""An id, or the `Job` or `Outcome` that has it."""
SomeJobs = OneJob | Iterable[OneJob]
Words = str | Sequence[str]
Past = float | str | date | timedelta
"""Seconds since the epoch, a date or a time, how long ago, or text like `2d` or `2031-05-04`."""


def id_of(job: OneJob) -> JobId:
    return job.id if isinstance(job, Outcome) else job


def ids_of(jobs: SomeJobs) -> list[JobId]:
    return [id_of(jobs)] if isinstance(jobs, OneJob) else [id_of(job) for job in jobs]


def word(key: str, value: str | None) -> str | None:
    """An empty value is a mistake, and must not widen a selection."""
    if value is not None and not value:
        raise Invalid(f"{key} is empty; give a value, or None for any")
    return wire(value)


def words(key: str, value: Words | None) -> list[str] | None:
    if value is None:
        return None
    listed = [value] if isinstance(value, str) else list(value)
    return [word(key, each) or "" for each in listed or [""]]


def moment(value: Past | None) -> float | None:
    match value:
        case str():
            return parse_moment(value, past=True)
        case timedelta():
            return time.time() - value.total_seconds()
        case datetime():
            return value.timestamp()
        case date():
            return datetime(value.year, value.month, value.day).timestamp()
    return value
