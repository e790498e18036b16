"""The rules on a heavy user, each with the nearest run that it must let pass."""

import pytest
from msgspec.structs import replace

from hasched_soak.evidence import Flood, Probe
from tests.soak.sample_runs import SampleRun

FINE = Flood("flood", 10, 20, (1, 1), 1024, (Probe(10, 12, 1.0),))


@pytest.mark.parametrize(
    ("changes", "fault_until", "broken"),
    [
        ({}, None, None),
        ({"probes": (Probe(10, 12.1, 1.0),)}, None, "P10 user_starved"),
        ({"probes": (Probe(10, 12.1, 1.0),)}, 4, "P10 user_starved"),
        ({"probes": (Probe(10, 12.1, 1.0),)}, 6, None),
        ({"probes": (Probe(10, 13.9, 2.0),)}, None, None),
        ({"probes": (Probe(10, 10.1, 9.0, "was refused"),)}, None, "P10 user_starved"),
        ({"terms": (1, 2)}, None, "P10 election"),
        ({"terms": (1, 2)}, 6, None),
        ({"peak_mb": 1025}, 6, "P10 memory"),
        ({"refusal": "a submit was refused"}, None, "run bad_answer"),
    ],
)
def test_only_a_fault_or_a_lack_of_cores_excuses_harm(changes, fault_until, broken):
    run = SampleRun()
    run.ran(job := run.submit(), 1, 2, 0)
    run.listed(job, "done", 0)
    before = run.broken()
    run.evidence.floods.append(replace(FINE, **changes))
    if fault_until:
        run.fault(3, fault_until, control=True)
    assert run.broken() - before == ({broken} if broken else set())
