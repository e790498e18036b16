"""The checks of schedules can fail, and excuse only what a fault explains."""

import pytest

from hasched_soak.checks import schedules
from hasched_soak.checks.dossier import Dossier
from hasched_soak.evidence import Evidence, Fault, ScheduledJob

GAP = [(0, 0.1), (6, 6.1)]


@pytest.mark.parametrize(
    ("times", "overlap", "fault", "broken"),
    [
        ([(0, 0.1), (3, 3.1), (6, 20.0), (21, 21.1)], True, None, []),
        ([(0, 0.1), (0, 0.9)], True, ("skew", "c1 by +30 s"), ["due_time_repeated"]),
        (GAP, True, None, ["due_time_missed"]),
        (GAP, True, ("skew", "w1 by +30 s"), ["due_time_missed"]),
        (GAP, True, ("skew", "c1 by +30 s"), []),
        (GAP, True, ("recover", "c1"), []),
        ([(0, 20.0), (3, 20.1), (6, 20.2)], True, None, ["burst"]),
        ([(0, 0.1)], False, None, []),
        ([(0, 0.1), (3, 3.1)], False, None, ["runs_overlap"]),
    ],
)
def test_what_is_a_violation(times, overlap, fault, broken):
    jobs = [ScheduledJob(id_, overlap, due, submitted) for id_, (due, submitted) in enumerate(times, 1)]
    faults = [Fault(kind=fault[0], target=fault[1], start=0, end=1)] if fault else []
    dossier = Dossier(Evidence(scheduled=jobs, faults=faults))
    assert [found.rule for rule in schedules.RULES for found in rule(dossier)] == broken
