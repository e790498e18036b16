"""What `status` says of workers that take no work, and of jobs that wait in vain."""

from hasched.controller.service.workforce import PILE_SECONDS, capacity_warnings
from hasched.model.commands import Drain
from tests.state.harness import Machine

UP = {"w1": "up", "w2": "up", "w3": "up"}


def warnings(m, workers=UP, after=PILE_SECONDS):
    return list(capacity_warnings(m.state, workers, m.time + after))


def test_a_long_queue_is_trouble_only_when_nothing_has_run_for_a_while():
    m = Machine()
    first = m.submit(array="1-5000") + 1
    assert warnings(m, after=1) == []
    assert warnings(m) == ["5,000 jobs are pending and none runs; `hasched why ID` says what one waits for"]
    m.start(first)
    assert warnings(m) == []
    m.exit(first)
    assert (warnings(m, after=PILE_SECONDS / 2), len(warnings(m))) == ([], 1)


def test_drained_workers_are_counted_and_so_is_what_waits_when_none_is_up():
    m = Machine()
    m.submit(), m.ok(Drain(("w1", "w2"), "fans"))
    drained = "2 of 3 workers are drained (w1, w2); `hasched workers` says why"
    assert warnings(m, UP | {"w1": "drained", "w2": "drained"}) == [drained]
    nobody = "no worker is up (2 drained, 1 lost), so no job can start; 1 job is pending"
    assert warnings(m, {"w1": "drained", "w2": "drained", "w3": "lost"}) == [nobody, drained]
