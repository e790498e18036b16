"""A row is built by position, so each field is given a value of its own here."""

import msgspec

from hasched.controller.service.base import Caller
from hasched.controller.service.steps import use_of
from hasched.controller.service.views import detail, row
from hasched.model.api.steps import JobSteps, StepHistoryView
from hasched.model.jobs import Allocation, Attempt, Exit, GpuUse, Job, JobSpec, Share, StepHistory


def test_every_field_of_a_row_holds_its_own_value():
    texts = {name: f"the {name}" for name in ("name", "queue", "project", "cwd", "submit_host", "comment", "qos")}
    spec = JobSpec(command=("run", "it"), time_limit=90.0, priority=21, as_given=("a=b",), **texts)
    shares = Share("w1", 5, 12, 300, gpus=(GpuUse(0, 100, 8),) * 4), Share("w2", 1, 2, 100, cores=(3,))
    exits = (
        Exit(70, 3, "w1", "stopped", peak_mem_mb=55, cpu_seconds=1.5, steps=StepHistory(17, 18, 19)),
        Exit(70, 3, "w2", "stopped", peak_mem_mb=44, cpu_seconds=2.0),
    )
    attempt = Attempt(3, 1010.0, Allocation(shares), exits=exits, ended=1030.0)
    ending = {"exit_code": 8, "signal": 9, "reason": "cancelled by bob", "ended": 1031.0}
    job = Job(70, "ann", spec, "cancelled", 1000.0, attempts=(attempt,), parent=60, index=11, **ending)
    shown = msgspec.json.decode(msgspec.json.encode(row(job, Caller("ann", "user"), 2000.0, entry="a line")))
    idle = {"gpus": [], "cores": [], "amounts": {}, "assured_mb": 0}
    gpus = [{"index": 0, "percent": 100, "mem_mb": 8, "exclusive": False}] * 4
    assert shown.pop("allocation") == [
        idle | {"host": "w1", "tasks": 5, "cpus": 12, "mem_mb": 300, "gpus": gpus},
        idle | {"host": "w2", "tasks": 1, "cpus": 2, "mem_mb": 100, "cores": [3]},
    ]
    parts = (
        {"id": 70, "label": "60_11", "user": "ann", "state": "cancelled", "parent": 60, "index": 11, "array": None},
        {"reason_code": "", "outcome_code": "cancelled", "cancelled_by": "bob", "attempt": 3, "stopping": False},
        {"submitted": 1000.0, "started": 1010.0, "elapsed": 20.0, "time_limit": 90.0, "priority": 21},
        {"tasks": 6, "cpus": 14, "mem_mb": 400, "gpus": 4, "hosts": 2, "peak_mem_mb": 55, "cpu_seconds": 3.5},
        {"step_count": 17, "derived_exit_code": 18, "derived_signal": 19},
        {"command": ["run", "it"], "as_given": ["a=b"], "held_by_admin": False, "entry": "a line"},
    )
    assert shown == {name: value for part in (texts, ending, *parts) for name, value in part.items()}


def test_only_its_owner_and_admins_see_the_line_of_a_wrapped_job():
    job = Job(7, "ann", JobSpec(command=("wrap",), as_given=("nice=1", "wrap=login s3cret")), "pending", 1000.0)
    steps = JobSteps(job=7, steps=StepHistoryView(), used=use_of([]), interactive=False, answered=True)
    for user, role, sees in [("ann", "user", True), ("bob", "admin", True), ("bob", "user", False)]:
        for view in (row(job, Caller(user, role), 2000.0), detail(job, Caller(user, role), 2000.0, steps)):
            assert (b"s3cret" in msgspec.json.encode(view), view.as_given[0]) == (sees, "nice=1")
