"""Which cores a task of a step gets. The job has eight, of which the first four are on one NUMA node."""

from types import SimpleNamespace

import pytest

from hasched.model.errors import Invalid
from hasched.model.steps import PartSpec, TaskSpec
from hasched.worker.keeper.steps.plans import TaskPlanner


def cores(of_job=tuple(range(10, 18)), named=(), **fields):
    isolation = SimpleNamespace(real_cores=tuple, node_of=lambda core: core >= 14)
    job, tree = SimpleNamespace(share=SimpleNamespace(cores=())), SimpleNamespace(cores=of_job)
    planner = TaskPlanner(SimpleNamespace(isolation=isolation), job, None, None, tree)
    spec = PartSpec(
        number=0, hosts=("a",), ranks=((0, 1),), command=("x",), tasks=(TaskSpec(cores=named),) * 2, **fields
    )
    return [planner._cores(spec, local_rank) for local_rank in (0, 1)]


def test_tasks_are_bound_within_their_step():
    assert cores(cpus=(2, 3, 4, 5)) == [(12, 13, 14, 15)] * 2
    assert cores(cpus=(2, 3, 4, 5), bind="cores", cpus_per_task=2) == [(12, 13), (14, 15)]
    assert cores(cpus=(3, 4, 5), bind="numa") == [(13,), (14, 15)]
    assert cores(cpus=(2, 3), named=(13,)) == [(13,)] * 2
    assert cores(of_job=(), cpus=(2, 3), bind="cores") == [(), ()]


@pytest.mark.parametrize("of_job", [(), (10, 11)])
def test_a_core_that_is_not_the_steps_fails_the_task(of_job):
    with pytest.raises(Invalid, match="CPU binding outside of job step allocation"):
        cores(of_job, named=(9999,), cpus=(0,))
