import pytest

from hasched.worker import facts
from tests.worker.sysfs import lay_out


@pytest.fixture
def two_nodes(monkeypatch, tmp_path):
    """The worker may use cores 1 and 4 of NUMA node 0, and 2 and 3 of node 2."""
    lay_out(tmp_path, {"node0/cpulist": "0-1,4\n", "node1/cpulist": "\n", "node2/cpulist": "2-3,5\n"})
    monkeypatch.setattr(facts, "NODES", tmp_path)
    monkeypatch.setattr(facts.os, "sched_getaffinity", lambda _: {1, 2, 3, 4})
