"""Who gives way when memory runs out."""

from hypothesis import given
from hypothesis import strategies as st

from hasched.model.jobs import Share
from hasched.worker.keeper.process.memory import largest, oom_score, overdrawn, score_while_suspended

OFFER = 1000


def uses(**jobs):
    """Each is (named, assured, used), in MiB."""
    return {
        name: (Share("w1", 1, 1, named, assured_mb=assured), used << 20)
        for name, (named, assured, used) in jobs.items()
    }


def test_idle_memory_may_be_borrowed_up_to_the_offer():
    assert overdrawn(uses(idle=(600, 0, 10), borrower=(0, 100, 990)), OFFER) == {}
    assert overdrawn(uses(borrower=(0, 100, 1001)), OFFER) == {"borrower": 1 << 20}


def test_whoever_has_borrowed_most_gives_way_and_not_whoever_is_largest():
    assert overdrawn(uses(large=(0, 600, 590), some=(0, 100, 150), most=(0, 100, 300)), OFFER) == {"most": 40 << 20}


def test_a_job_over_its_own_limit_costs_no_borrower():
    assert overdrawn(uses(over=(300, 0, 800), borrower=(0, 100, 600)), OFFER) == {"over": 500 << 20}


def test_a_suspended_borrower_within_its_share_goes_after_those_above_theirs_and_before_the_rest():
    jobs = {"suspended": (0, 600, 500), "within": (0, 300, 290)}
    assert overdrawn(uses(**jobs, above=(0, 100, 250)), OFFER, {"suspended"}) == {"above": 40 << 20}
    assert overdrawn(uses(**jobs, owner=(600, 0, 250)), OFFER, {"suspended"}) == {"suspended": 40 << 20}
    share = Share("w1", 1, 1, assured_mb=300)
    above, within = 1 + oom_score(share, OFFER, 301 << 20), 290 + oom_score(share, OFFER)
    assert above > 500 + score_while_suspended(500 << 20, OFFER) > within


def test_the_fewest_processes_are_killed():
    assert largest({"shell": 2, "first": 50, "second": 40}, 60) == ["first", "second"]


@given(st.integers(1, 500), st.integers(1, 500), st.data())
def test_the_kernel_ranks_a_borrower_above_its_share_first_even_before_it_is_seen(assured, other, data):
    def badness(share, size):
        return size + oom_score(share, OFFER) * OFFER // 1000

    greedy = badness(Share("w1", 1, 1, assured_mb=assured), assured + 1)
    size = data.draw(st.integers(0, other))
    assert greedy > max(badness(Share("w1", 1, 1, other), size), badness(Share("w1", 1, 1, assured_mb=other), size))
