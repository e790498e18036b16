import pytest

from hasched.model.decisions import LimitUse
from tests.core.rig import Rig, gpus


def test_a_job_over_a_limit_pends_with_the_numbers_and_blocks_nobody():
    rig = Rig('[scheduler]\nbackfill = "none"\n[limits.each]\nper = ["user"]\ncpus = 4', hosts=2)
    rig.start(cpus=3)
    reason = rig.pend(cpus=2)
    assert reason.details == {"limit": "each", "resource": "cpus", "used": 3, "cap": 4, "asked": 2}
    assert reason.text == "limit each for user ann allows 4 CPUs; in use: 3 CPUs; the job needs 2 CPUs"
    rig.start(cpus=4, user="bob")
    assert rig.core.limits() == [
        LimitUse("each", {"user": user}, "cpus", used, 4) for user, used in (("ann", 3), ("bob", 4))
    ]
    rig.end(1)
    assert rig.round() == [2]


@pytest.mark.parametrize(
    ("limit", "needs", "started"),
    [
        ("jobs = 3", {}, 3),
        ("tasks = 5", {"tasks": 2}, 2),
        ('mem = "3G"', {"mem_mb": 1024}, 3),
        ("gpus = 1", {"gpu_percent": 25}, 4),
        ("gpus = 1", {}, 16),
        ('gpus = "50%"', {"gpus": 1}, 4),
        ('cpus = "25%"', {}, 4),
        ('cpus = "50%"\nper = ["host"]', {}, 8),
        ('jobs = 1\nper = ["host", "user"]', {}, 4),
        ('cpus = 3\nhosts = ["w1", "w2"]', {}, 11),
        ('cpus = 1\nhosts = ["w1", "w2"]\nper = ["host"]', {}, 10),
        ("lic = 2", {"request": "rusage[lic=1]"}, 2),
        ('lic = "30%"', {"request": "rusage[lic=1]"}, 3),
        ("cpus = 8", {"exclusive": True}, 2),
        ('jobs = 0\nusers = ["bob"]', {}, 16),
        ('jobs = 2\nusers = ["staff"]\nqueues = ["normal"]\nprojects = ["p*"]', {"project": "p1"}, 2),
    ],
)
def test_what_a_limit_lets_start(limit, needs, started):
    config = f'[limits.cap]\n{limit}\n[resources.lic]\nscope = "shared"\ntotal = 10\n[groups.users]\nstaff = ["ann"]'
    rig = Rig(config, hosts=4, gpus=gpus(2))
    array = rig.submit(size=20, **needs)
    assert len(rig.round()) == started
    assert rig.why(array).code == ("resources" if started in (16, 11, 10) else "limit")


def test_filters_make_one_pool_and_every_limit_holds():
    rig = Rig('[limits.pool]\nusers = ["ann", "bob"]\njobs = 3\n[limits.each]\nper = ["user"]\njobs = 2', hosts=4)
    for user in ("ann", "bob", "cy"):
        rig.submit(size=3, user=user)
    assert sorted(rig.jobs[job].user for job in rig.round()) == ["ann", "ann", "bob", "cy", "cy"]


def test_an_elastic_job_takes_what_the_limits_leave():
    rig = Rig('[limits.all]\ncpus = 9\n[limits.front]\nhosts = ["w1", "w2"]\ncpus = 5', hosts=3)
    assert rig.layout(rig.start(tasks=2, max_tasks=12)) == [("w1", 4), ("w3", 4), ("w2", 1)]


def test_lowering_a_limit_or_removing_a_queue_kills_nothing():
    rig = Rig("[queues.normal]\n[queues.old]", hosts=2)
    rig.start(cpus=4, queue="old")
    rig.configure("[limits.cap]\ncpus = 2")
    assert rig.pend().code == "limit"
    assert "no longer exists" in rig.pend(queue="old").text
    assert rig.core.summary().running == 1
    rig.configure("[queues.normal]\n[queues.old]")
    assert rig.round() == [2, 3]


def test_an_unused_limit_is_shown_with_its_percentage():
    assert Rig('[limits.half]\ncpus = "50%"', hosts=2).core.limits() == [LimitUse("half", {}, "cpus", 0, 4, 50)]
