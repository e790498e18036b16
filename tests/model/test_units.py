import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hasched.model import units
from hasched.model.errors import Invalid
from hasched.options import lsf, slurm_times


@pytest.fixture
def berlin(monkeypatch):
    """Noon on the day before the clocks go forward."""
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield time.mktime((2031, 3, 29, 12, 0, 0, 0, 0, -1))
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"90m": 5400, "1h30m": 5400, "1.5H": 5400, " 2 days ": 172800, "1:30:00": 5400, "2-12:00:00": 216000}.items(),
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "-5s", "1h30", "1,5h", "10:00", "nan", "inf", "1e3", "5 months", "1 0m", "1:99:00"]
)
def test_a_duration_with_no_single_reading_is_refused(text):
    with pytest.raises(Invalid):
        units.parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"), {"400": 400, "12g": 12288, "220Gb": 225280, "1.5GiB": 1536, "1K": 1, "0": 0, "1 T": 2**20}.items()
)
def test_sizes(text, size):
    assert units.parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "4,000", "1,5G", "4GG", "4X", "9" * 40])
def test_bad_sizes(text):
    with pytest.raises(Invalid):
        units.parse_size(text)


@given(st.integers(0, 10**12), st.integers(0, 2**40))
def test_exact_forms_read_back(milliseconds, size):
    seconds = milliseconds / 1000
    assert units.parse_duration(units.format_duration(seconds, exact=True)) == pytest.approx(seconds, abs=1e-4)
    assert units.parse_size(units.format_size(size, exact=True)) == size


def test_short_forms():
    durations = [units.format_duration(each) for each in (0, 0.25, 3.0, 9.97, 59.7, 3601, 5400, 90061, -2, -0.001)]
    assert durations == ["0s", "0.25s", "3s", "10s", "1m", "1h", "1h30m", "1d1h", "-2s", "0s"]
    assert [units.format_size(each) for each in (0, 512, 1024, 1536, 2**20)] == ["0M", "512M", "1G", "1.5G", "1T"]


@pytest.mark.parametrize(
    ("text", "past", "expected"),
    [
        ("18:00", False, "2031-03-29T18:00:00+01:00"),
        ("9:00", False, "2031-03-30T09:00:00+02:00"),
        ("18:00", True, "2031-03-28T18:00:00+01:00"),
        ("tomorrow", False, "2031-03-30T00:00:00+01:00"),
        ("Tomorrow 8:30", False, "2031-03-30T08:30:00+02:00"),
        ("now+1hour", False, "2031-03-29T13:00:00+01:00"),
        ("2d", True, "2031-03-27T12:00:00+01:00"),
        ("2h ago", False, "2031-03-29T10:00:00+01:00"),
        ("2031-05-04", False, "2031-05-04T00:00:00+02:00"),
        ("2031-05-04 18:00Z", False, "2031-05-04T20:00:00+02:00"),
    ],
)
def test_moments(berlin, text, past, expected):
    assert units.format_moment(units.parse_moment(text, berlin, past), zone=True) == expected


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("26T02:10:00+02:00", "26T02:30:00+02:00"),
        ("26T02:45:00+02:00", "26T02:30:00+01:00"),
        ("26T02:10:00+01:00", "26T02:30:00+01:00"),
        ("26T02:45:00+01:00", "27T02:30:00+01:00"),
    ],
)
@pytest.mark.parametrize("parse", [units.parse_moment, slurm_times.parse_point, lsf.parse_begin])
def test_a_time_in_the_repeated_hour_is_its_next_pass(berlin, parse, now, expected):
    moment = parse("02:30", now=units.parse_moment(f"2031-10-{now}"))
    assert units.format_moment(moment, zone=True) == f"2031-10-{expected}"


@pytest.mark.parametrize("text", ["today 2:30", "2031-10-26T02:30"])
def test_a_day_with_a_time_in_the_repeated_hour_is_not_taken_for_the_past(berlin, text):
    now = units.parse_moment("2031-10-26T02:10+01:00")
    assert units.parse_moment(text, now) == now + 1200


@pytest.mark.parametrize("text", ["", "01/02/2031", "25:00", "2031-02-30", "1800", "soon", "9999-01-01"])
def test_bad_moments(text):
    with pytest.raises(Invalid, match="is not a time"):
        units.parse_moment(text)


def test_signals():
    assert [units.parse_signal(each) for each in ("usr1", "SIGTERM", "9")] == ["USR1", "TERM", "KILL"]
    with pytest.raises(Invalid, match="did you mean 'TERM'"):
        units.parse_signal("TREM")
    with pytest.raises(Invalid):
        units.parse_signal("0")
