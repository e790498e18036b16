"""A queue's defaults and bounds, Unix groups and budgets, in the state machine."""

import pytest

from hasched.model import commands as c
from hasched.model.decisions import Preempt
from hasched.state.admission import fingerprint
from hasched.state.codes import outcome_code, skip_code
from hasched.state.memberships import unix_groups
from tests.state.harness import Machine, on, spec, submission

SMALL = {"default": True, "default_mem_per_cpu": 100, "default_mem_per_gpu": 900, "max_mem_per_cpu": 500}
SMALL |= {"max_mem_per_gpu": 1000, "max_hosts": 2, "max_array": 10, "default_on_lost": "fence"}


def site(**small):
    return Machine(queues={"small": SMALL | small, "big": {"default_mem_per_host": 7000}})


def memory(job):
    return job.spec.mem_mb, job.spec.mem_per_host_mb


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ({}, (100, None)),
        ({"cpus": 3}, (300, None)),
        ({"cpus": 4, "gpus": 2}, (1800, None)),
        ({"cpus": 2, "gpus_per_host": 1}, (None, 900)),
        ({"gpus": 1}, (500, None)),
        ({"mem_mb": 7}, (7, None)),
        ({"requests": ("rusage[mem=5]",)}, (None, None)),
    ],
)
def test_memory_defaults(asked, given):
    m = site()
    assert memory(m[m.submit(**asked)]) == given


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"mem_mb": 1200}, "(max_mem_per_cpu), and the job asks for 1.2G for 1 CPU; ask for less memory, or for 3"),
        ({"mem_per_host_mb": 600, "tasks": 2, "hosts": 2}, "max_mem_per_cpu"),
        ({"mem_mb": 1500, "cpus": 4, "gpus": 1}, "max_mem_per_gpu"),
        ({"hosts": 3}, "at most 2 hosts"),
        ({"tasks": 5, "tasks_per_host": 2}, "at most 2 hosts"),
    ],
)
def test_bounds_hold_for_a_submit_an_update_a_move_and_a_requeue(asked, words):
    m = site()
    assert words in m.refused(submission(spec(**asked)), "ann")
    assert words in m.refused(c.Update(m.submit(), asked), "ann")
    job = m.submit(queue="small,big", **asked)
    assert m[job].spec.queue == "big"
    assert words in m.refused(c.Update(job, {"queue": "small"}), "ann")
    m.control("cancel", job)
    m.configure(queues={"big": SMALL})
    why = m.control("requeue", job).skipped[job]
    assert (words in why, skip_code(why), m[job].state) == (True, "not_admitted", "cancelled")
    assert m.ok(c.Control("requeue", c.Selector((job,))), "root", admin=True).count == 1


def test_a_job_without_a_time_limit_is_not_requeued_into_a_queue_that_has_one():
    m = Machine(queues={"q": {}})
    m.control("cancel", job := m.submit())
    m.configure(queues={"q": {"max_time": 60}})
    assert skip_code(m.control("requeue", job).skipped[job]) == "not_admitted"


def test_defaults_follow_an_update_and_a_move():
    m = site()
    job = m.submit(on_lost_fallback="fail")
    m.ok(c.Update(job, {"cpus": 2}), "ann")
    assert (memory(m[job]), m[job].spec.on_lost) == ((200, None), "fence")
    m.ok(c.Update(job, {"queue": "big"}), "ann")
    assert (memory(m[job]), m[job].spec.on_lost) == ((None, 7000), "fail")
    m.ok(c.Update(job, {"on_lost": "requeue", "mem_mb": 5}), "ann")
    m.ok(c.Update(job, {"queue": "small"}), "ann")
    assert (memory(m[job]), m[job].spec.on_lost) == ((5, None), "requeue")


def test_the_largest_array():
    m = site()
    m.submit(array="1-1000:100")
    assert "at most 10 elements" in m.refused(submission(spec(array="0-10")), "ann")
    assert "at most 10 elements" in m.refused(c.Update(m.submit(queue="big", array="0-10"), {"queue": "small"}), "ann")
    m.configure(cluster={"max_array": 3})
    assert "the cluster allows" in m.refused(submission(spec(array="1-4")), "ann")


def test_a_queue_and_a_project_cover_what_is_below():
    projects = {"science": {"users": ["ann"]}, "physics": {"parent": "science"}, "art": {}}
    m = Machine(projects=projects, queues={"q": {"projects": ["science"]}})
    job = m.submit(project="physics")
    assert "may not use project 'physics'" in m.refused(submission(spec(project="physics")), "bob")
    assert "takes no jobs without a project" in m.refused(submission(spec()), "ann")
    assert "takes no jobs of project 'art'" in m.refused(c.Update(job, {"project": "art"}), "ann")


@pytest.mark.parametrize(("users", "inside", "outside"), [(["@lab"], "ann", "bob"), (["~@lab"], "bob", "ann")])
def test_unix_groups_admit_only_on_an_answer(users, inside, outside):
    m = Machine(queues={"q": {"users": users}})
    m.ok(c.NoteGroups(("lab",), {"ann": {"lab": True}, "bob": {"lab": False}, "cy": {}}))
    m.ok(c.NoteGroups(("lab",), {"ann": {}, "bob": {}}))
    m.submit(inside)
    assert "may not use queue" in m.refused(submission(spec()), outside)
    assert "could not look up the Unix groups of cy" in m.refused(submission(spec()), "cy")
    assert m.refused(c.NoteGroups(("lab",), {"bob": {"lab": True}}), "bob").startswith("forbidden")
    assert unix_groups(m.state, "bob") == {"lab": False}


def test_a_victim_is_cancelled_unless_it_has_ended_by_itself():
    m = Machine()
    stopped, done = (m.start(m.submit(on_lost="requeue", retries=2)) for _ in range(2))
    m.ok(m.batch(*(Preempt(job, 1, 99, "cancel") for job in (stopped, done))))
    m.exit(stopped, 143, outcome="stopped")
    m.exit(done)
    assert (m.states(stopped, done), outcome_code(m[stopped])) == (["cancelled", "done"], "preempted")


def test_an_attempt_is_charged_to_the_period_in_which_it_ends():
    m = Machine(budgets={"b": {"cpu_hours": 1, "period": "1000s"}}, scheduler={"weights": {}})
    for seconds, spent in ((100, 200), (50, 300), (1000, None)):
        job = m.start(m.submit(), on("w1", cpus=2))
        m.apply(elapsed=seconds)
        m.exit(job, ran_for=seconds)
        ((row,),) = (each.spent for each in m.state.fair_usage.values())
        assert row.cpu_seconds == (spent or 2 * (m[job].ended - row.since))
    assert row.cpu_seconds < 2000


def test_a_reviewed_update_changes_no_job_that_the_rules_did_not_see():
    m = Machine()
    array = m.submit(array="1-3")
    seen = fingerprint(m[array].spec)
    m.ok(c.Update(array + 1, {"gpus": 2}, seen), "ann")
    m.ok(c.Control("hold", c.Selector((array + 2,))), "ann")
    m.ok(c.Update(array, {"cpus": 2}, seen), "ann")
    assert [m[array + n].spec.cpus for n in (1, 2, 3)] == [None, 2, 2]
    assert m.refused(c.Update(array, {"gpus": 2}, seen), "ann").startswith("conflict")
