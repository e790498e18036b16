"""Due times, through both changes of daylight saving."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from hasched.controller.service.cron import next_due
from hasched.model.errors import Invalid

BERLIN = "Europe/Berlin"


def due_times(cron, after, count, zone=BERLIN):
    moment, found = datetime.fromisoformat(after).timestamp(), []
    for _ in range(count):
        moment = next_due(cron, zone, moment)
        found.append(datetime.fromtimestamp(moment, ZoneInfo(zone)).strftime("%d %H:%M%z")[:-2])
    return found


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2031-03-29T00:00+01:00", ["29 02:30+01", "30 03:00+02", "31 02:30+02"]),
        ("30 2 * * *", "2031-10-25T00:00+02:00", ["25 02:30+02", "26 02:30+02", "27 02:30+01"]),
        ("30 2 * * *", "2031-10-26T02:10+01:00", ["27 02:30+01"]),
        ("30 * * * *", "2031-03-30T01:00+01:00", ["30 01:30+01", "30 03:30+02"]),
        ("@hourly", "2031-10-26T01:30+02:00", ["26 02:00+02", "26 02:00+01", "26 03:00+01"]),
        ("0 9 13 * fri", "2031-01-09T00:00+01:00", ["10 09:00+01", "13 09:00+01", "17 09:00+01"]),
        ("1-2,30 8-11/2 * * Wed", "2031-01-01T08:01:00.5+01:00", ["01 08:02+01", "01 08:30+01", "01 10:01+01"]),
        ("0 0 L * *", "2032-02-01T00:00+01:00", ["29 00:00+01", "31 00:00+02"]),
    ],
)
def test_due_times(cron, after, expected):
    assert due_times(cron, after, len(expected)) == expected


@pytest.mark.parametrize("zone", [BERLIN, "America/Santiago", "Australia/Lord_Howe"])
@pytest.mark.parametrize("cron", ["@daily", "30 23 * * *", "45 1 * * *", "15 2 * * *"])
def test_a_daily_schedule_is_due_once_on_each_day_of_a_year(zone, cron):
    moment, days = datetime(2030, 12, 31, 23, 59, tzinfo=ZoneInfo(zone)).timestamp(), []
    for _ in range(365):
        moment = next_due(cron, zone, moment)
        days.append(datetime.fromtimestamp(moment, ZoneInfo(zone)).timetuple().tm_yday)
    assert days == list(range(1, 366))


@pytest.mark.parametrize(
    ("cron", "zone", "words"),
    [
        ("30 2 * *", "UTC", "wrong number of fields"),
        ("", "UTC", "wrong number of fields"),
        ("60 2 * * *", "UTC", "bad minute"),
        ("0 0 30 2 *", "UTC", "bad day-of-month"),
        ("0 0 */31 2 1#5", "UTC", "never due"),
        ("0 30 2 * * *", "UTC", "six fields"),
        ("@dayly", "UTC", "did you mean '@daily'"),
        *(("@daily", zone, "no time zone") for zone in ("", "Europe", "Mars/Base", "localtime", "../UTC", "CEST")),
    ],
)
def test_what_is_refused(cron, zone, words):
    with pytest.raises(Invalid, match=words):
        next_due(cron, zone, 1.9e9)
