"""The recheck of a dispatch, and of a resumption, counts the memory that is assured to a job that names none."""

import pytest

from hasched.model import commands as c
from hasched.model.cluster import Facts
from hasched.model.decisions import Resume
from hasched.model.levels import LEVEL
from tests.state.harness import Machine, on


@pytest.fixture
def m():
    machine = Machine()
    machine.register("new", facts=Facts(4, 1000, level=LEVEL))
    return machine


@pytest.mark.parametrize(
    ("first", "second", "starts"),
    [
        (on("new", mem_mb=750), on("new", assured_mb=250), True),
        (on("new", mem_mb=751), on("new", assured_mb=250), False),
        (on("new", assured_mb=250), on("new", mem_mb=751), False),
        (on("new", mem_mb=1), on("new"), False),
        (on("new", mem_mb=1), on("new", cpus=2, assured_mb=250), False),
        (on("w1", mem_mb=8000), on("w1"), True),
        (on("w1"), on("w1", assured_mb=2000), False),
    ],
)
def test_a_dispatch_needs_its_part_of_the_memory(m, first, second, starts):
    m.start(m.submit(), first)
    m.call(m.batch(m.dispatch(m.submit(), second)))
    assert m[2].state == ("running" if starts else "pending")


def test_a_suspended_job_gives_its_part_up_and_needs_it_back(m):
    m.start(job := m.submit(), on("new", assured_mb=250))
    m.ok(c.Control("suspend", c.Selector(ids=(job,))), "ann")
    m.start(m.submit(), on("new", mem_mb=1000))
    m.ok(c.Control("resume", c.Selector(ids=(job,))), "ann")
    assert "no room for its memory" in m.refused(m.batch(Resume(job, 1)))
