from hypothesis import given
from hypothesis import strategies as st

from hasched.model.jobs import Exit
from hasched.worker.keeper.protocol import Held
from hasched.worker.reconcile import Difference, reconcile

keys = st.tuples(st.integers(1, 5), st.integers(1, 2))


def held(job, attempt=1, *, epoch=1, ended=False):
    return Held(job, attempt, epoch, Exit(job, attempt, "w1", "exited", 0) if ended else None)


def test_each_standing_has_its_step():
    running, ended, disowned, spent = held(1), held(2, ended=True), held(3), held(4, ended=True)
    plan = reconcile([running, ended, disowned, spent], 1, [(1, 1), (2, 1), (3, 2), (9, 1)])
    assert plan == Difference(kill=((3, 1),), report=(ended.exit,), forget=((4, 1),))


def test_an_earlier_epoch_is_disowned_though_its_keys_are_expected():
    assert reconcile([held(1), held(2, ended=True)], 2, [(1, 1), (2, 1)]) == Difference(((1, 1),), (), ((2, 1),))


@given(st.dictionaries(keys, st.tuples(st.integers(1, 2), st.booleans())), st.sets(keys))
def test_only_expected_running_attempts_are_left_alone(holdings, expected):
    plan = reconcile([held(*key, epoch=epoch, ended=ended) for key, (epoch, ended) in holdings.items()], 2, expected)
    touched = [*plan.kill, *plan.forget, *((each.job, each.attempt) for each in plan.report)]
    assert len(touched) == len(set(touched))
    assert holdings.keys() - touched == {key for key in expected if holdings.get(key) == (2, False)}
