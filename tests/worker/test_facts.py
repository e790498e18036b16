"""Detection against a made-up sysfs, and sensors."""

from types import SimpleNamespace

import pytest

from hasched.model.errors import Invalid
from hasched.worker import container, facts, sensors
from tests.worker.sysfs import lay_out

GIB = 1 << 30
NO_V1_LIMIT = "9223372036854771712\n"


def test_cores_and_nodes_are_detected(two_nodes):
    found = facts.detect()
    assert (found.cpus, found.numa, facts.core_order()) == (4, ((0, 1), (2, 3)), (1, 4, 2, 3))


def test_declared_facts_replace_detected_ones(two_nodes):
    found = facts.detect(cpus=5, mem_mb=10, gpus=facts.made_up_gpus(4, numa_nodes=2), numa=2)
    assert (found.mem_mb, found.numa, [gpu.numa for gpu in found.gpus]) == (10, ((0, 1), (2, 3, 4)), [0, 0, 1, 1])
    assert facts.detect(cpus=6).numa == ((0, 1, 4, 5), (2, 3))


@pytest.mark.parametrize(("total", "reserve"), [(1024, 256), (4096, 512), (65_536, 3276), (1 << 20, 8192)])
def test_the_system_keeps_a_reserve(total, reserve):
    assert facts.less_reserve(total) == total - reserve


@pytest.mark.parametrize(
    ("own", "root", "files", "offered"),
    [
        ("0::/", "/", {"memory.max": f"{4 * GIB}\n"}, 3584),
        ("0::/a/b", "/", {"a/memory.max": f"{4 * GIB}\n", "a/b/memory.max": "max\n"}, 3584),
        ("0::/a", "/", {"a/memory.max": "max\n", "b/memory.max": "1\n"}, 7680),
        ("0::/", "/", {"memory.max": f"{64 * GIB}\n"}, 7680),
        ("4:memory:/docker/x\n0::/", "/docker/x", {"memory.limit_in_bytes": f"{4 * GIB}\n"}, 3584),
        ("4:memory:/a", "/", {"a/memory.limit_in_bytes": NO_V1_LIMIT}, 7680),
        ("4:memory:/pod/x", "/pod/x", {"memory.stat": f"rss 1\nhierarchical_memory_limit {4 * GIB}\n"}, 3584),
    ],
)
def test_a_containers_limit_bounds_the_memory(tmp_path, monkeypatch, own, root, files, offered):
    kind = "cgroup cgroup rw,memory" if "memory" in own else "cgroup2 cgroup2 rw"
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root} {tmp_path}/cgroups rw shared:1 - {kind}\n"
    lay_out(tmp_path, {"cgroup": own + "\n", "mountinfo": mounts})
    lay_out(tmp_path / "cgroups", files)
    monkeypatch.setattr(container, "PROC", tmp_path)
    monkeypatch.setattr(facts.psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * GIB))
    assert facts.detect().mem_mb == offered


def test_the_limit_of_the_jobs_own_cgroup_counts(tmp_path):
    lay_out(tmp_path, {"jobs/memory.max": f"{GIB // 4}\n"})
    assert facts.detect(jobs_cgroup=tmp_path / "jobs").mem_mb == 192


def test_gauges():
    values = sensors.Gauges().read()
    assert values["mem"] > 0 and 0 <= values["ut"] <= 1


async def test_a_sensor_prints_values():
    text = "\ufeff# free space\r\nscratch = 12.5 \r\n\r\nib True\r\nrack: 'a 1'\r\n"
    assert await sensors.run_sensor(["printf", text], 30) == {"scratch": 12.5, "ib": True, "rack": "a 1"}


@pytest.mark.parametrize(
    ("argv", "timeout", "message"),
    [
        (["/no/such"], 30, "cannot run the sensor /no/such"),
        (["false"], 30, "exited with code 1"),
        (["sleep", "600"], 0.1, "took more than 0.1 s"),
        (["yes"], 30, "printed more than"),
        (["echo", "a=1\nnonsense"], 30, "line 2: expected NAME=VALUE"),
        (["echo", "a="], 30, "line 1: expected NAME=VALUE"),
        (["echo", "a=nan"], 30, "not a finite number"),
    ],
)
async def test_a_sensor_that_fails_says_how(argv, timeout, message):
    with pytest.raises(Invalid, match=message):
        await sensors.run_sensor(argv, timeout)
