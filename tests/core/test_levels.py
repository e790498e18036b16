"""Rules that depend on a host's level: which jobs it may get, how many cores they get, and how GPU models match."""

import pytest

from hasched.core import admission
from hasched.model.cluster import Facts, Gpu, Worker
from hasched.model.config import Config
from hasched.model.jobs import JobSpec
from hasched.state import events
from tests.core.rig import Rig
from tests.state.harness import Machine

MIG = "NVIDIA A100-SXM4-40GB MIG 1g.5gb"


def test_a_job_waits_for_hosts_that_obey_all_of_it_and_names_those_to_upgrade():
    rig = Rig(hosts=2, level=1)
    rig.host("small", cpus=1, level=1)
    reason = rig.pend(cpus=2, level=2)
    assert (reason.code, reason.details["upgrade"]) == ("worker_level", "w1, w2")
    assert reason.text.endswith("upgrade w1, w2")
    assert rig.pend(cpus=9, level=2).details["clause"] == "-c 9"
    assert rig.hosts(rig.start(cpus=2)) == ["w1"]
    rig.host("w2")
    assert (rig.round(), rig.hosts(1)) == ([1], ["w2"])


def test_a_job_that_waits_for_room_names_the_old_hosts_too():
    rig = Rig(hosts=1)
    for name in ("old", "other"):
        rig.host(name, level=1)
    rig.start(cpus=4, level=2)
    reason = rig.pend(level=2, exclude_hosts=("other",))
    assert (reason.code, "1 is ruled out by an old release (upgrade old)" in reason.text) == ("resources", True)


def test_the_level_of_a_spec_reaches_the_scheduler_and_its_submitter(monkeypatch):
    for module in (admission, events):
        monkeypatch.setattr(module, "worker_level", lambda spec: 2 if spec.name == "new" else 1)
    machine = Machine()
    jobs = [machine[machine.submit(name=name)] for name in ("old", "new")]
    assert [events.slim(job, {}).level for job in jobs] == [1, 2]
    gate = admission.Admission(Config(), [Worker("w1", Facts(4, 1000))])
    assert gate.check(JobSpec(command=("true",))) is None
    assert gate.check(JobSpec(command=("true",), name="new")).endswith("upgrade w1")


@pytest.mark.parametrize(
    ("level", "asked", "cores"),
    [
        (2, {"cpus": 4}, 4),
        (2, {"cpus": 2, "tasks": 3}, 6),
        (2, {"exclusive": True, "tasks": 3}, 8),
        (2, {"request": "affinity[core(3)]", "cpus": 2}, 3),
        (1, {"cpus": 4}, 1),
    ],
)
def test_a_bound_job_has_a_core_for_each_cpu(level, asked, cores):
    rig = Rig('[queues.normal]\nrequest = "affinity[core(1)]"', hosts=1, cpus=8, level=level)
    assert rig.shares(rig.start(**asked))[0].cores == tuple(range(cores))


def test_affinity_in_one_part_binds_the_others_too():
    rig = Rig(hosts=1)
    assert sorted(rig.shares(rig.start("1*{affinity[core(2)]} + 2*{}"))[0].cores) == [0, 1, 2, 3]


def test_a_backfilled_job_gets_all_its_cores():
    rig = Rig('[queues.normal]\nrequest = "affinity[core(1)]"', hosts=1, cpus=8)
    first = rig.start(cpus=4)
    rig.start(cpus=4, time_limit=100)
    rig.end(first)
    rig.pend(cpus=6)
    assert rig.shares(rig.start(cpus=2))[0].cores == (0, 1)


@pytest.mark.parametrize(
    ("wanted", "model", "matches"),
    [
        ("l4", "NVIDIA L4", True),
        ("l4", "NVIDIA L40S", False),
        ("l40", "NVIDIA L40S", False),
        ("nvidia_l40s", "NVIDIA L40S", True),
        ("a10", "NVIDIA A100-SXM4-80GB", False),
        ("A100", "NVIDIA A100-SXM4-80GB", True),
        ("a100_80gb", "NVIDIA A100-SXM4-80GB", True),
        ("a100_40gb", "NVIDIA A100-SXM4-80GB", False),
        ("nvidia_a100-sxm4-80gb", "NVIDIA A100-SXM4-80GB", True),
        ("NVIDIA L40S", "nvidia_l40s", True),
        ("rtx2080ti", "NVIDIA GeForce RTX 2080 Ti", True),
        ("rtx_3090", "RTX3090", True),
        ("TeslaV100_SXM2_32GB", "Tesla V100-SXM2-32GB", True),
        ("1g.5gb", MIG, True),
        ("a100_1g.5gb", MIG, True),
        ("nvidia_a100_1g.5gb", MIG, True),
        ("2g.10gb", MIG, False),
        ("5gb", MIG, False),
        ("a100", MIG, False),
        ("a100_1g.5gb", "NVIDIA A100-SXM4-40GB", False),
        ("-", "NVIDIA L4", False),
    ],
)
def test_gpu_models_match_by_whole_words(wanted, model, matches):
    rig = Rig(hosts=1, gpus=(Gpu(0, model),))
    jobs = [rig.submit(gpus=1, gpu_models=(wanted,)), rig.submit(f"select[gpu_model=='{wanted}']")]
    other = rig.submit(f"select[gpu_model!='{wanted}']")
    assert rig.round() == (jobs if matches else [other])


def test_a_host_of_the_last_release_matches_any_part_of_a_model():
    rig = Rig(hosts=1, gpus=(Gpu(0, "NVIDIA L40S"),), level=1)
    assert rig.gpus(rig.start(gpus=1, gpu_models=("l4",))) == [0]
