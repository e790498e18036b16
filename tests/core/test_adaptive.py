"""The default policy: guesses, turns, shares, backfill by guess, and estimated starts."""

from collections import Counter

import pytest

from hasched.core import forecast
from hasched.core.rounds.backfill import TRUST
from hasched.model import guesses
from hasched.model.cluster import FairUsage
from hasched.model.events import FairUsageChanged
from tests.core.rig import Rig

HOUR = 3600


def ran(rig, user, *seconds, usage=0.0):
    rig.push(FairUsageChanged(rig.now, FairUsage("", user, usage, rig.now, tuple((0, each) for each in seconds))))


def one_at_a_time(rig):
    order = []
    while started := rig.round():
        order += started
        rig.end(*started)
    return order


def start_of(rig, job_id):
    return rig.core.why(job_id, rig.now).estimated_start - rig.now


def test_a_guess_comes_from_alike_runs_else_from_the_last_two():
    runs = ()
    assert guesses.recall(runs, 7) == (0, 0)
    for kind, seconds in [(7, 9000), (7, 7000), *[(8, 100), (8, 300)] * 20]:
        runs = guesses.remember(runs, kind, seconds)
    assert (guesses.recall(runs, 7), guesses.recall(runs, 9)) == ((8000, 9000), (200, 300))
    for kind in range(100, 200):
        runs = guesses.remember(runs, kind, 0.01)
    assert (len(runs), guesses.recall(runs, 0)) == (guesses.MAX_RUNS, (60, 60))


def test_a_short_job_passes_a_long_one_but_only_for_a_bounded_time():
    rig = Rig(hosts=1, cpus=1)
    long = rig.submit(time_limit=100 * HOUR)
    rig.now += 10 * HOUR
    soon = rig.submit(user="bob", estimate=60)
    rig.now += 31 * HOUR
    late = rig.submit(user="cy", estimate=60)
    assert one_at_a_time(rig) == [soon, long, late]


def test_alike_jobs_keep_their_order_whatever_their_guesses():
    rig = Rig(hosts=1, cpus=1)
    ids = [rig.submit(guess=guess, soft_limit=9000) for guess in (9000, 60, 3000)]
    assert one_at_a_time(rig) == ids


def test_a_preference_orders_only_a_users_own_jobs_and_a_granted_priority_all():
    rig = Rig(hosts=1, cpus=1)
    other, low, high = rig.submit(user="bob"), rig.submit(estimate=60), rig.submit(preference=9)
    granted = rig.submit(user="cy", priority=1)
    assert [rig.core.why(each, rig.now).position for each in (granted, other, high, low)] == [1, 2, 3, 4]
    assert one_at_a_time(rig) == [granted, other, high, low]


@pytest.mark.parametrize("cpus", [1, 4])
@pytest.mark.parametrize("flooders", [1, 3])
def test_a_newcomer_takes_the_first_slot_however_old_a_flood_is(cpus, flooders):
    rig = Rig(hosts=1, cpus=cpus)
    for number in range(flooders):
        rig.submit(size=10_000, user=f"u{number}")
        ran(rig, f"u{number}", usage=1e6)
    running = rig.round()
    rig.now += 200 * HOUR
    newcomer = rig.submit(user="bob")
    rig.end(running[0])
    assert rig.round() == [newcomer]


@pytest.mark.parametrize(
    ("config", "held"),
    [
        ("", {"ann": 4, "bob": 4, "cy": 4}),
        ("[users.ann]\nshares = 4", {"ann": 8, "bob": 2, "cy": 2}),
        ("[projects.p]\nshares = 2\n[projects.q]", {"ann": 8, "bob": 2, "cy": 2}),
    ],
)
def test_floods_divide_the_cluster_by_their_shares(config, held):
    rig = Rig(config, hosts=3)
    for user, project in (("ann", "p"), ("bob", "q"), ("cy", "q")):
        rig.submit(size=1000, user=user, project=project)
    assert Counter(rig.jobs[each].user for each in rig.round()) == held


def blocked(config="", **fields):
    rig = Rig(config, hosts=1)
    rig.start(time_limit=100 * HOUR)
    rig.pend(cpus=4, user="bob", **fields)
    ran(rig, "cy", 100, 100)
    return rig


def test_a_job_passes_by_its_guess_until_the_blocked_one_has_waited_a_day():
    rig = blocked()
    assert rig.pend(user="dee", time_limit=200 * HOUR).code == "behind_reservation"
    rig.end(rig.start(user="dee", time_limit=200 * HOUR, estimate=60), rig.start(user="cy", time_limit=200 * HOUR))
    rig.now += TRUST + 1
    assert rig.pend(user="cy", time_limit=200 * HOUR).code == "behind_reservation"
    rig.start(user="cy", time_limit=HOUR)


def test_a_stream_of_jobs_that_pass_by_guess_holds_up_a_wide_one_for_three_of_their_limits_at_most():
    rig = Rig(hosts=1)
    ran(rig, "ann", 240, 240)
    rig.submit(size=10_000, time_limit=HOUR)
    running, wide = rig.round(), rig.submit(cpus=4, user="bob")
    while wide not in running:
        rig.now += 60
        rig.end(running.pop(0))
        running += rig.round()
        assert rig.now <= 1000 + 3 * HOUR


def test_no_guess_delays_a_job_of_a_higher_queue():
    rig = blocked("[queues.normal]\n[queues.high]\npriority = 1", queue="high")
    assert rig.pend(user="cy", time_limit=200 * HOUR).code == "behind_reservation"


@pytest.mark.parametrize("config", ['scheduler.picker = "fcfs"', 'scheduler.backfill = "easy"'])
def test_a_named_policy_goes_by_limits_alone(config):
    assert blocked(config).pend(user="cy", time_limit=200 * HOUR, estimate=60).code == "behind_reservation"


def test_a_round_is_due_when_a_soft_limit_doubles():
    rig = Rig(hosts=1)
    rig.start()
    rig.now += 60
    rig.submit(cpus=4, user="bob")
    small = rig.submit(user="cy")
    assert (rig.round(), rig.last.next_due) == ([], 1000 + HOUR)
    rig.now = rig.last.next_due
    assert rig.round() == [small]


@pytest.mark.parametrize("config", ["", 'scheduler.picker = "fcfs"'])
def test_every_job_that_waits_its_turn_has_an_estimated_start(config):
    rig = Rig(config, hosts=1, cpus=2)
    ran(rig, "ann", 600, 600)
    array = rig.submit(size=4 * forecast.MAX_LAID)
    rig.round()
    assert [start_of(rig, array + index) for index in (3, 4, 5, 101)] == [600, 600, 1200, 30_000]
    assert start_of(rig, array + 1001) == pytest.approx(300_000, rel=0.01)
    assert rig.core.why(array + 3, rig.now).order
    assert rig.core.why(rig.submit(state="held"), rig.now).estimated_start is None


def test_an_estimate_counts_only_the_hosts_that_the_job_can_use():
    rig = Rig(hosts=2, cpus=1)
    on = {
        host: [rig.submit(only_hosts=(host,), estimate=seconds) for _ in range(3)]
        for host, seconds in (("w1", 100), ("w2", 900))
    }
    rig.round()
    assert [start_of(rig, each) for each in (*on["w1"][1:], *on["w2"][1:])] == [100, 200, 900, 1800]
    assert "15m (its estimate)" in rig.core.why(on["w2"][1], rig.now).order
