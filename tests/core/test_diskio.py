"""The rates to which a worker holds a job that has reserved disk bandwidth."""

import pytest

from hasched.core.diskio import reserved_rates
from hasched.model.cluster import Facts
from hasched.model.jobs import JobSpec
from tests.core.rig import Rig, config_of
from tests.core.test_plugins import DISKIO, IO


@pytest.mark.parametrize(
    ("request_", "tasks", "rates"),
    [
        (IO.format("4k"), 2, (20, 30)),
        ("rusage[diskio.write=10/task:diskio.block=1M]", 3, (0, 30)),
        ("{rusage[diskio.write=900:diskio.block=4k]} || {rusage[diskio.write=800:diskio.block=1M]}", 1, (0, 800)),
        ("select[ncpus>0]", 1, (0, 0)),
    ],
)
def test_a_worker_is_told_the_plain_rates_that_were_reserved(request_, tasks, rates):
    rig = Rig(DISKIO, hosts=1, cpus=16)
    (share,) = rig.shares(rig.start(request_, tasks=tasks))
    spec = JobSpec(command=("true",), requests=(request_,))
    assert reserved_rates(config_of(DISKIO), spec, Facts(16, 1024), share) == rates
