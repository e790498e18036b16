"""Dependencies of which any one is enough, and a cancel that counts as success."""

from itertools import permutations, product

import pytest

from hasched.model import commands as c
from hasched.model.jobs import Dependency
from tests.state.harness import Machine
from tests.state.test_dependencies import verdict

AFTER = (Dependency(1, group=1), Dependency(2, group=1), Dependency(2, "failed", group=2), Dependency(3, group=2))


def expected(codes):
    """Of `(done(1) || done(2)) && (exit(2) || done(3))`, where a job that is not in `codes` has yet to end."""

    def holds(open_):
        done, failed = ({id_: codes[id_] == code if id_ in codes else open_ for id_ in (1, 2, 3)} for code in (0, 1))
        return (done[1] or done[2]) and (failed[2] or done[3])

    return "met" if holds(False) else "waits" if holds(True) else "never"


@pytest.mark.parametrize("array", ["", "1-2"])
def test_one_of_each_group_is_enough_in_any_order(array):
    for order, codes in product(permutations((1, 2, 3)), product((0, 1), repeat=3)):
        m, ended = Machine(), {}
        m.submit(), m.submit(), m.submit()
        waiters = []
        for id_, code in zip(order, codes, strict=True):
            waiters.append(m.submit(after=AFTER, array=array) + bool(array))
            m.run(id_, code)
            ended[id_] = code
            assert {verdict(m[each]) for each in waiters} == {expected(ended)}


def test_a_cancel_as_done_counts_only_for_a_job_that_has_started(m):
    running, waiting = m.submit(), m.submit()
    behind = m.submit(after=(Dependency(running),))
    m.start(running)
    m.apply(c.Call(c.Control("cancel", c.Selector((running, waiting)), as_done=True), "root", admin=True))
    m.exit(running, 143)
    assert (m[running].state, m[running].exit_code, m[waiting].state) == ("done", 0, "cancelled")
    assert verdict(m[behind]) == "met"
