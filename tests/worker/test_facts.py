"""Detection against a made-up NVML and sysfs, and sensors."""

import sys
from types import SimpleNamespace

import pytest

from hasched.model.errors import Invalid
from hasched.worker import facts, sensors


class Nvml:
    """Cards 0 and 1 share a switch and two NVLinks; card 2 is on the other socket."""

    class NVMLError(Exception):
        pass

    def __init__(self):
        self.fallen = set()
        self.sessions = 0

    def nvmlInit(self):
        self.sessions += 1

    def nvmlShutdown(self):
        self.sessions -= 1

    def nvmlDeviceGetCount(self):
        return 3

    def nvmlDeviceGetHandleByIndex(self, index):
        if index in self.fallen:
            raise self.NVMLError("GPU is lost")
        return index

    def nvmlDeviceGetUUID(self, card):
        return f"GPU-{card}"

    def nvmlDeviceGetName(self, card):
        return b"NVIDIA A100"

    def nvmlDeviceGetMemoryInfo(self, card):
        return SimpleNamespace(total=40 << 30)

    def nvmlDeviceGetPciInfo(self, card):
        return SimpleNamespace(busId=f"00000000:A{card}:00.0")

    def nvmlDeviceGetNvLinkState(self, card, link):
        if card == 2 or link >= 2:
            raise self.NVMLError("not supported")
        return 1

    def nvmlDeviceGetNvLinkRemotePciInfo(self, card, link):
        return self.nvmlDeviceGetPciInfo(1 - card)

    def nvmlDeviceGetTopologyCommonAncestor(self, card, other):
        return 50 if 2 in (card, other) else 10


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    files = {"node0/cpulist": "0-1,4\n", "node1/cpulist": "\n", "node2/cpulist": "2-3,5\n"}
    for name, text in (files | {"0000:a0:00.0/numa_node": "-1\n", "0000:a2:00.0/numa_node": "2\n"}).items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(facts, "NODES", tmp_path)
    monkeypatch.setattr(facts, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(facts.os, "sched_getaffinity", lambda _: {1, 2, 3, 4})
    monkeypatch.setitem(sys.modules, "pynvml", fake := Nvml())
    return fake


def test_cores_nodes_and_cards_are_detected(nvml):
    found = facts.detect()
    assert (found.cpus, found.numa, facts.core_order()) == (4, ((0, 1), (2, 3)), (1, 4, 2, 3))
    assert [(gpu.numa, gpu.links) for gpu in found.gpus] == [(0, (0, 25, 1)), (0, (25, 0, 1)), (1, (1, 1, 0))]
    assert (found.gpus[0].model, found.gpus[0].mem_mb, nvml.sessions) == ("NVIDIA A100", 40_960, 0)


def test_declared_facts_replace_detected_ones(nvml):
    found = facts.detect(cpus=5, mem_mb=10, gpus=facts.made_up_gpus(4, numa_nodes=2), numa=2)
    assert (found.mem_mb, found.numa, [gpu.numa for gpu in found.gpus]) == (10, ((0, 1), (2, 3, 4)), [0, 0, 1, 1])
    assert facts.detect(cpus=6).numa == ((0, 1, 4, 5), (2, 3))
    assert facts.missing_gpus(found.gpus) == ""


def test_a_card_that_vanishes_is_named(nvml, monkeypatch):
    cards = facts.detect_gpus()
    assert facts.missing_gpus(cards) == ""
    nvml.fallen.add(1)
    assert facts.missing_gpus(cards) == "GPU 1 (GPU-1) has vanished"
    assert [gpu.index for gpu in facts.detect_gpus()] == [0, 2]
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "no longer answer" in facts.missing_gpus(cards)
    assert facts.detect_gpus() == ()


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
