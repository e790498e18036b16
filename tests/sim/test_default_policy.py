"""What the default policy makes of the ways in which labs submit."""

import pytest

from tests.sim.test_swf import TRACE, archived

HOUR = 3600
WIDE = """
workers = [{ count = 2, cpus = 16 }]
[[jobs]]
user = "ada"
run = "%s"
[[jobs]]
user = "bo"
at = "1m"
tasks = 32
run = "10m"
[[jobs]]
user = "cy"
at = "2m"
"""


def longest_waits(sim, text):
    result = sim.json(sim.file(text))
    assert not result["waiting"]
    return {user: figures["max_wait"] for user, figures in result["users"].items()}


def test_behind_a_flood_another_user_starts_in_the_first_slot(sim):
    jobs = 'jobs = [{ user = "ada", array = "1-500", run = "10m" }, { user = "bo", at = "1m", run = "1m" }]'
    assert longest_waits(sim, "workers = [{ cpus = 8 }]\n" + jobs)["bo"] == 540


def test_small_jobs_use_a_cluster_that_idles_for_a_wide_one(sim):
    waits = longest_waits(sim, WIDE % "7d" + 'count = 100\nrun = "1m"')
    assert waits["cy"] < 2 * HOUR and waits["bo"] == 7 * 24 * HOUR - 60


def test_long_jobs_do_not_pass_one_that_waits_for_a_job_with_no_limit(sim):
    assert longest_waits(sim, WIDE % "1h" + 'count = 20\nevery = "10m"\ntime_limit = "3d"')["bo"] == HOUR - 60


def test_hidden_limits_change_no_run_time(sim):
    limited, hidden = (sim.json(sim.file(TRACE), *flags) for flags in ((), ("--no-limits",)))
    assert hidden["utilization"] * hidden["makespan"] == pytest.approx(limited["utilization"] * limited["makespan"])
    assert hidden["mean_wait"] != limited["mean_wait"]
    assert "for traces" in sim.refusal(sim.file("workers = [{ cpus = 1 }]"), "--no-limits")


def test_the_figures_of_the_tail_and_of_estimated_starts(sim):
    result = sim.json(sim.file(TRACE), "--set", "backfill=easy", "--check-starts", 2)
    assert (result["p99_wait"], result["widest_mean_wait"]) == (120, 90)
    assert (result["estimated_starts"]["jobs"], result["estimated_starts"]["median_error"]) == (2, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "mean", "longest", "widest"), [((), 5300, 100, 1.2), (("--no-limits",), 7000, 150, 2)]
)
def test_the_kth_trace_beats_easy(sim, flags, mean, longest, widest):
    result = sim.json(archived("KTH-SP2-filtered.swf"), *flags)
    assert result["mean_wait"] <= mean and result["max_wait"] <= longest * HOUR
    assert result["widest_mean_wait"] <= widest * 69_454
