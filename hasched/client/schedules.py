"""Schedules: what `hasched schedule`, `scrontab` and `Client.schedules` share."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Unpack

from hasched.client import routes
from hasched.client.display import Cells, Shown, Table
from hasched.client.lines import take_lines
from hasched.client.records import Command, JobOptions, job_fields, record
from hasched.client.submission import complete, surroundings
from hasched.client.transport import Transport
from hasched.model.errors import Invalid

if TYPE_CHECKING:
    from hasched.client.answers import JobState, ScheduleView
    from hasched.client.requests import ScheduleRequest, SchedulesQuery


def local_zone() -> str:
    """The name of the zone that `date` shows here. A rule in `TZ`, like `CET-1`, has none."""
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    import tzlocal

    try:
        name = tzlocal.get_localzone_name() or "UTC"
        offset = datetime.now(ZoneInfo(name)).utcoffset()
    except (ZoneInfoNotFoundError, ValueError):
        offset = None
    if offset is None or offset.total_seconds() != time.localtime().tm_gmtoff:
        raise Invalid("the time zone here has no name; give one, as in TZ=Europe/Berlin")
    return name


def matching(transport: Transport, query: SchedulesQuery) -> Iterator[ScheduleView]:
    cursor: str | None = ""
    while cursor is not None:
        page = routes.SCHEDULES.call(transport, query=query | {"cursor": cursor})
        yield from page["schedules"]
        cursor = page["next"]


@dataclass(frozen=True, kw_only=True)
class Schedule(Shown):
    """A schedule as it stood when it was read. `outcome` is `submitted`, `skipped` or `failed`, for `last_due`."""

    name: str
    user: str
    cron: str
    zone: str
    command: str
    overlap: bool
    paused: bool
    due: float | None
    last_due: float | None
    outcome: str
    problem: str
    last_job: int | None
    last_state: JobState | None

    def _fields(self) -> Cells:
        return vars(self)


class Schedules:
    """Jobs that the cluster submits again at set times. An admin may name another `user`, other than in `create`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def create(
        self,
        schedule: str,
        cron: str,
        command: Command,
        *,
        tz: str | None = None,
        overlap: bool = False,
        replace: bool = False,
        **options: Unpack[JobOptions],
    ) -> Schedule:
        """Each job runs in this folder, with this environment as it is now. `tz` is this host's zone by default."""
        if "each_line" in options:
            raise Invalid("the jobs of a schedule cannot have lines; let its command submit the sweep")
        take_lines(fields := job_fields({"command": command, **options}))
        job = complete(fields, surroundings())
        request: ScheduleRequest = {"name": schedule, "cron": cron, "zone": tz or local_zone(), "job": job}
        answer = routes.CREATE_SCHEDULE.call(self._transport, request | {"overlap": overlap, "replace": replace})
        for remark in answer["warnings"]:
            warnings.warn(remark, stacklevel=2)
        return record(Schedule, answer)

    def list(self, *, user: str | None = None, all: bool = False) -> Table[Schedule]:
        rows = matching(self._transport, {"user": _named(user), "all": all})
        return Table((record(Schedule, row) for row in rows), vars)

    def pause(self, schedule: str, *, user: str | None = None) -> None:
        routes.PAUSE_SCHEDULE.at(schedule).call(self._transport, query={"user": _named(user)})

    def resume(self, schedule: str, *, user: str | None = None) -> None:
        """The due times of the pause give no job."""
        routes.RESUME_SCHEDULE.at(schedule).call(self._transport, query={"user": _named(user)})

    def delete(self, schedule: str, *, user: str | None = None) -> None:
        """The jobs that it has submitted go on."""
        routes.DELETE_SCHEDULE.at(schedule).call(self._transport, query={"user": _named(user)})


def _named(user: str | None) -> str:
    if user == "":
        raise Invalid("user is empty; give a name, or None for yourself")
    return user or ""
