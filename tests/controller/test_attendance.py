"""When the leader takes the client of an attached job for gone."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from hasched.controller.workers.attendance import GONE_AFTER, SWEEP_EVERY, Attendance


@pytest.mark.parametrize("last_call", [10.0, 10.5, 11.5])
def test_a_client_has_the_full_time_wherever_its_last_call_falls_between_sweeps(last_call):
    now = 0.0
    replica = Mock(state=SimpleNamespace(attached={7}, jobs={7: SimpleNamespace(live_attempt=None)}))
    attendance = Attendance(replica, SimpleNamespace(now=lambda: now, known={}), Mock())
    while not replica.propose.called and now < 2 * GONE_AFTER:
        now += 0.5
        attendance.sweep()
        if now == last_call:
            attendance.heard(7)
    assert GONE_AFTER <= now - last_call <= GONE_AFTER + SWEEP_EVERY
