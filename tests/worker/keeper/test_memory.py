"""Who gives way when memory runs out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hasched.worker.keeper.process.memory import Allowance, Budget, largest, oom_score, overdrawn, steadied

OFFER = 1000


def allowed(named, assured=0, limit=None):
    return Allowance(named or assured, named if limit is None else limit, bool(named))


def uses(**jobs):
    """Each is (named, assured, used) and perhaps a limit, in MiB."""
    return {
        name: (allowed(named, assured, *limit), used << 20) for name, (named, assured, used, *limit) in jobs.items()
    }


def test_idle_memory_may_be_borrowed_up_to_the_offer():
    assert overdrawn(uses(idle=(600, 0, 10), borrower=(0, 100, 990)), OFFER) == {}
    assert overdrawn(uses(borrower=(0, 100, 1001)), OFFER) == {"borrower": 1 << 20}


def test_whoever_has_borrowed_most_gives_way_and_not_whoever_is_largest():
    assert overdrawn(uses(large=(0, 600, 590), some=(0, 100, 150), most=(0, 100, 300)), OFFER) == {"most": 40 << 20}


def test_a_job_over_its_own_limit_costs_no_borrower():
    assert overdrawn(uses(over=(300, 0, 800), borrower=(0, 100, 600)), OFFER) == {"over": 500 << 20}


@pytest.mark.parametrize(
    ("held", "lacking"),
    [
        ({"stranded": 256, "firm": 8000}, 0),
        ({"stranded": 1256, "firm": 7000}, 0),
        ({"stranded": 1256, "firm": 7500}, 500),
        ({"stranded": 1256, "firm": 8000, "spare": 1000}, 0),
        ({"firm": 9000}, 0),
        ({"parked": 1256, "firm": 8000}, 1000),
        ({"parked": 4256, "firm": 4000}, 0),
    ],
)
def test_what_is_held_beyond_half_the_reserve_is_promised_to_no_job(held, lacking):
    assert Budget(**{"offer": 8000, "spare": 0} | held).lacking_mb == lacking


@given(*[st.integers(0, 8000)] * 3)
def test_where_nothing_lacks_every_promise_fits_in_the_host(stranded, firm, parked):
    budget = Budget(8000, 0, stranded, firm, parked)
    assert firm + parked <= budget.usable_mb
    assert budget.lacking_mb or firm + parked + stranded <= 8000 + 256


BORROWERS = st.lists(st.tuples(st.integers(0, 2500), st.integers(1, 2000)), max_size=4)


@given(BORROWERS, st.integers(0, 8000))
def test_whatever_the_scheduler_takes_for_free_beside_suspended_jobs_is_there(suspended, stranded):
    budget = Budget(8000, 0, stranded, parked=sum(map(min, suspended)))
    withheld = min(budget.unavailable_mb, 8000 - sum(share for _, share in suspended))
    free = 8000 - withheld - sum(budget.parked_in_offer(suspended, withheld))
    assert free == 0 or not budget._replace(firm=free).lacking_mb


@given(BORROWERS, st.integers(0, 256))
def test_suspension_frees_at_least_what_was_foretold(victims, stranded):
    kept = sum(Budget(8000, 0, stranded).parked_if_suspended(*each) for each in victims)
    assert not Budget(8000, 0, stranded, 8000 - kept, sum(map(min, victims))).lacking_mb


def test_small_jobs_give_up_their_whole_share_and_the_last_suspended_answers_for_the_rest():
    budget = Budget(8000, 0)
    assert [budget.parked_if_suspended(used, 2000) for used in (64, 65, 1064, 9000)] == [0, 125, 1000, 2000]
    assert budget.parked_in_offer([(200, 8000), (1056, 8000)], 0) == [0, 1000]


def test_what_is_withheld_covers_the_need_and_does_not_flutter():
    seen, withheld = [], 0
    for needed in (1, 100, 101, 99, 101, 450, 320, 290, 0):
        seen.append(withheld := steadied(needed, withheld, 6400))
    assert seen == [100, 100, 200, 200, 200, 500, 500, 300, 0]


def test_a_job_borrows_beyond_its_reservation_up_to_its_limit():
    assert overdrawn(uses(free=(100, 0, 500, 0), limited=(100, 0, 300, 300)), OFFER) == {}
    assert overdrawn(uses(limited=(100, 0, 301, 300)), OFFER) == {"limited": 1 << 20}
    assert overdrawn(uses(below=(500, 0, 301, 300)), OFFER) == {"below": 1 << 20}
    assert overdrawn(uses(above=(100, 0, 500, 900), within=(600, 0, 600, 0)), OFFER) == {"above": 100 << 20}


def test_the_kernel_ranks_borrowers_by_what_is_left_of_their_shares_and_a_suspended_one_last():
    def badness(used, largest_process, suspended=False):
        return largest_process + oom_score(allowed(0, 500), OFFER, used << 20, largest_process << 20, suspended)

    assert badness(501, 5) > badness(490, 5) > badness(460, 460) > badness(5, 5) > badness(500, 500, suspended=True)


def test_the_fewest_processes_are_killed():
    assert largest({"shell": 2, "first": 50, "second": 40}, 60) == ["first", "second"]


@given(st.integers(1, 500), st.integers(1, 500), st.data())
def test_the_kernel_ranks_a_borrower_above_its_share_first_even_before_it_is_seen(assured, other, data):
    def badness(share, size):
        return size + oom_score(share, OFFER) * OFFER // 1000

    greedy = badness(allowed(0, assured), assured + 1)
    size = data.draw(st.integers(0, other))
    assert greedy > max(badness(allowed(other), size), badness(allowed(0, other), size))
