"""What a user cannot get round: an admin's orders, other users' places, and the config's projects and queues."""

import pytest

from hasched.model import commands as c
from hasched.model.decisions import Preempt
from hasched.state import events
from hasched.state.codes import skip_code
from tests.state.harness import Machine, spec, submission


def order(m, action, *ids):
    return m.ok(c.Control(action, c.Selector(ids)), "root", admin=True)


def is_barred(m, action, id_, signal=""):
    done = m.control(action, id_, signal=signal)
    return not done.count and skip_code(done.skipped[id_]) == "admin_order"


@pytest.mark.parametrize("held_before", [False, True])
@pytest.mark.parametrize(("array", "held", "tried"), [("", 1, 1), ("1-3", 1, 1), ("1-3", 1, 3), ("1-3", 3, 3)])
def test_only_an_admin_lifts_an_admins_hold(m, array, held, tried, held_before):
    m.submit(array=array, hold=held_before)
    assert order(m, "hold", held).count
    assert is_barred(m, "release", tried)
    m.control("release", user="ann")
    m.ok(c.Update(tried, {"cpus": 2, "after": []}), "ann")
    m.control("hold", tried)
    assert is_barred(m, "release", tried) and m[tried].state == "held"
    m.control("cancel", tried)
    assert is_barred(m, "requeue", tried)
    order(m, "requeue", tried)
    assert m[tried].state == "pending"
    assert m.control("hold", tried).count == m.control("release", tried).count > 0


def test_a_held_array_runs_no_element_again(m):
    m.run(m.submit(array="1-2") + 1)
    order(m, "hold", 1)
    assert is_barred(m, "requeue", 2)
    order(m, "release", 3), order(m, "release", 1)
    assert m.control("requeue", 2).count == 1


@pytest.mark.parametrize("suspended_before", [False, True])
def test_only_an_admin_ends_an_admins_suspension(m, suspended_before):
    m.start(m.submit())
    if suspended_before:
        m.control("suspend", 1)
    order(m, "suspend", 1)
    assert is_barred(m, "resume", 1) and is_barred(m, "requeue", 1) and is_barred(m, "signal", 1, "CONT")
    order(m, "resume", 1)
    assert m.control("suspend", 1).count == m.control("resume", 1).count == 1


@pytest.mark.parametrize("undoing", ["resume", "release"])
def test_killing_a_suspended_job_does_not_get_it_a_retry(m, undoing):
    order(m, "suspend", m.start(m.submit(retries=1)))
    m.control("signal", 1, signal="KILL")
    m.exit(1, 137, signal=9)
    assert m[1].state == "held" and is_barred(m, "release", 1) and is_barred(m, "resume", 1)
    order(m, undoing, 1)
    assert m[1].state == "pending"


def test_a_resume_that_comes_too_late_for_the_attempt_counts_for_the_next(m):
    order(m, "suspend", m.start(m.submit()))
    m.ok(m.batch(Preempt(1, 1, 0, "requeue")))
    order(m, "resume", 1)
    m.exit(1, 143, outcome="stopped")
    assert m[1].state == "pending"


@pytest.mark.parametrize("array", ["", "1-2"])
def test_only_an_admin_requeues_what_an_admin_cancelled(m, array):
    last = m.submit(array=array) + 2 * bool(array)
    m.start(last)
    order(m, "cancel", 1)
    m.exit(last, 143, outcome="stopped")
    assert all(is_barred(m, "requeue", id_) for id_ in range(1, last + 1))


@pytest.mark.parametrize(
    ("given", "undoing"),
    [
        ({"priority": -5}, {"priority": 0}),
        ({"time_limit": 60}, {"time_limit": None}),
        ({"queue": "slow"}, {"queue": "normal"}),
        ({"begin": 2e9}, {"begin": None}),
        ({"throttle": 1}, {"throttle": 0}),
        ({"cpus": 1}, {"cpus": 4}),
        ({"exclude_hosts": ["w1"]}, {"exclude_hosts": []}),
    ],
)
def test_only_an_admin_undoes_an_admins_update(given, undoing):
    m = Machine(queues={"normal": {"default": True}, "slow": {}})
    m.ok(c.Update(m.submit(array="1-2"), given), "root", admin=True)
    for id_ in (1,) if "throttle" in given else (1, 2):
        assert "an admin has set its" in m.refused(c.Update(id_, undoing), "ann")
    m.ok(c.Update(1, {"name": "x", "priority": -9, "time_limit": 30}), "ann")
    m.ok(c.Update(1, undoing), "root", admin=True)


def test_level_1_has_none_of_these_rules():
    m = Machine(level=1, projects={"lab": {}})
    order(m, "hold", m.submit(project="made-up", priority=9))
    assert (m.control("release", 1).count, ranks(m, 1)) == (1, (9, 0))


def ranks(m, id_):
    slim = events.slim(m[id_], m.state.jobs)
    return slim.priority, slim.preference


QOS = {
    "queues": {"normal": {"default": True}, "staff": {"users": ["bob"]}},
    "qos": {"high": {"priority": 10}, "bobs": {"priority": 50, "users": ["bob"]}, "urgent": {"queue": "staff"}},
}


def test_only_an_admin_or_a_qos_raises_a_job_above_other_users():
    m = Machine(**QOS)
    assert ranks(m, m.submit(priority=10**6)) == (0, 10**6)
    assert ranks(m, m.submit(qos="high", priority=5)) == (10, 5)
    assert ranks(m, m.submit(qos="high", priority=5, array="1") + 1) == (10, 5)
    job = m.submit(qos="high")
    for priority, expected in ((-100, (-100, 0)), (10, (10, 0)), (99, (10, 89))):
        m.ok(c.Update(job, {"priority": priority}), "ann")
        assert ranks(m, job) == expected
    m.ok(c.Update(job, {"priority": 70}), "root", admin=True)
    assert ranks(m, job) == (70, 0)
    assert ranks(m, m.ok(submission(spec(priority=7)), "ann", admin=True).ids[0]) == (7, 0)


@pytest.mark.parametrize("qos", ["bobs", "urgent"])
def test_a_qos_is_for_those_who_may_use_it(qos):
    m = Machine(**QOS)
    assert "ann may not use qos" in m.refused(submission(spec(qos=qos, queue="normal")), "ann")
    m.submit("bob", qos=qos, queue="normal")


def test_where_the_config_has_projects_others_are_refused():
    m = Machine(projects={"lab": {}}, users={"ann": {"project": "stars"}})
    assert "no project 'lob'; did you mean 'lab'?" in m.refused(submission(spec(project="lob")), "ann")
    job = m.submit(project="lab")
    assert "no project" in m.refused(c.Update(job, {"project": "lob"}), "ann")
    m.ok(c.Update(job, {"project": ""}), "ann")
    assert m[job].spec.project == m[m.submit(project="stars")].spec.project == "stars"


def test_elsewhere_a_made_up_projects_usage_goes_to_the_users_default():
    m = Machine(users={"ann": {"project": "stars"}})
    for user, project in (("ann", "one"), ("ann", "two"), ("bob", "three")):
        m.run(m.submit(user, project=project))
    charged = {(each.project, each.user) for each in m.state.fair_usage.values() if each.value}
    assert charged == {("stars", "ann"), ("", "bob")}
    assert m[1].spec.project == "one"


QUEUES = {
    "long": {"default": True, "default_time": 7200, "default_mem": 500, "cpus_per_gpu": 3},
    "short": {"max_time": 600, "default_mem": 100, "cpus_per_gpu": 1},
    "plain": {},
}


@pytest.mark.parametrize("array", ["", "1-2"])
@pytest.mark.parametrize(
    ("asked", "updates", "stored"),
    [
        ({}, [{"queue": "short"}], (600, 100, 1)),
        ({}, [{"queue": "plain"}], (None, None, None)),
        ({}, [{"queue": "plain"}, {"queue": "short"}, {"queue": "long"}], (7200, 500, 3)),
        ({"time_limit": 7200, "mem_mb": 500}, [{"queue": "plain"}], (7200, 500, None)),
        ({}, [{"time_limit": 60}, {"queue": "short", "mem_mb": 9}, {"queue": "long"}], (60, 9, 3)),
    ],
)
def test_a_moved_job_gets_its_new_queues_defaults(asked, updates, stored, array):
    m = Machine(queues=QUEUES)
    last = m.submit(gpus=1, array=array, **asked) + 2 * bool(array)
    m.control("hold", last)
    for changes in updates:
        m.ok(c.Update(1, changes), "ann")
    assert {(m[id_].spec.time_limit, m[id_].spec.mem_mb, m[id_].spec.cpus) for id_ in range(1, last + 1)} == {stored}


def test_a_moved_job_meets_its_new_queues_bounds():
    m = Machine(queues=QUEUES)
    assert "that queue 'short' allows" in m.refused(c.Update(m.submit(time_limit=7200), {"queue": "short"}), "ann")
