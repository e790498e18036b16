"""The bounded series of an attempt's CPU and memory."""

import random

import pytest

from hasched.model.samples import MAX_POINTS, UseSeries, with_busy_cpus


@pytest.mark.parametrize("looks", [3, 479, 480, 481, 20_000])
def test_any_run_keeps_its_cpu_time_its_peak_and_its_length_in_a_bounded_series(looks):
    rng, series, cpu, peak = random.Random(looks), UseSeries(), 0.0, 0
    for look in range(1, looks + 1):
        cpu, memory = cpu + rng.random(), rng.randrange(10**6)
        peak = max(peak, memory)
        series.add(look / 2, cpu, memory, peak)
    points = series.points()
    assert min(looks // 2, MAX_POINTS // 2) <= len(points) <= MAX_POINTS
    assert (points[-1].seconds, points[-1].cpu_seconds, max(each.mem_mb for each in points)) == (looks / 2, cpu, peak)


def test_rates_are_by_the_time_between_points_and_a_peak_between_looks_shows_once():
    series = UseSeries()
    for look in [(1, 2.0, 10, 10), (3, 3.0, 10, 90), (4, 3.0, 10, 90), (4.01, 3.01, 20, 90)]:
        series.add(*look)
    shown = [(point.seconds, round(cpus, 2), point.mem_mb) for point, cpus in with_busy_cpus(series.points())]
    assert shown == [(1, 2.0, 10), (3, 0.5, 90), (4.01, 0.01, 20)]
