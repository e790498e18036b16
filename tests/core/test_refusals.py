"""Hosts that are paused, or that start no jobs of some user for now."""

from hasched.model.events import WorkerSilence
from tests.core.rig import Rig


def test_a_host_that_refuses_a_user_is_passed_over_for_that_user_alone():
    rig = Rig(hosts=2)
    rig.push(WorkerSilence(0, "w1", False, refused={"ann": "there is no user ann on this host"}))
    assert rig.hosts(rig.start(cpus=4, user="ann")) == ["w2"]
    waiting = rig.submit(cpus=4, user="ann")
    assert rig.round() == []
    assert "1 is closed to ann for now (w1: there is no user ann on this host)" in rig.why(waiting).text
    rig.end(rig.start(cpus=4, user="bob"))
    assert rig.round() == []
    rig.push(WorkerSilence(0, "w1", False))
    assert rig.round() == [waiting]


def test_a_job_waits_where_every_host_refuses_its_user():
    rig = Rig(hosts=1)
    rig.push(WorkerSilence(0, "w1", False, refused={"ann": "no scratch"}))
    assert rig.pend(user="ann").code == "resources"


def test_a_paused_host_is_not_called_silent():
    rig = Rig(hosts=1)
    rig.push(WorkerSilence(0, "w1", True, "the disk is full"))
    job = rig.submit()
    assert rig.round() == []
    assert rig.why(job).text.endswith("of 1 host, 1 is paused (w1: the disk is full)")
    rig.push(WorkerSilence(0, "w1", True))
    assert rig.why(job).text.endswith("of 1 host, 1 is silent")
