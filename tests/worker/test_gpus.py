"""Which GPUs a worker offers, against a stand-in for the driver, and how a job is shown its own."""

import pynvml
import pytest

from hasched.model.jobs import GpuUse, Share
from hasched.worker.gpus import inventory, nvml
from hasched.worker.keeper.launch.gpus import JobGpus
from hasched.worker.keeper.protocol import GpuDevice
from hasched.worker.settings import DeclaredGpu, WorkerSettings
from tests.worker.keeper.harness import assignment
from tests.worker.nvml import Driver
from tests.worker.sysfs import lay_out

MINORS = "config 1\nmonitor 2\ngpu2/gi7/access 66\ngpu2/gi7/ci0/access 67\ngpu2/gi9/access 84\ngpu2/gi9/ci0/access 85\n"


@pytest.fixture
def driver(monkeypatch, tmp_path, two_nodes):
    for name, place in {"DEV": "dev", "PCI_DEVICES": "pci", "MIG_MINORS": "mig-minors"}.items():
        monkeypatch.setattr(nvml, name, tmp_path / place)
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    lay_out(tmp_path, {"mig-minors": MINORS, "dev/nvidia0": "", "dev/nvidia1": "", "dev/nvidia2": ""})
    for bus, node in {"a0": "-1", "a2": "2"}.items():
        lay_out(tmp_path / f"pci/0000:{bus}:00.0", {"numa_node": node, "vendor": "0x8086\n"})
    return Driver(monkeypatch.setattr)


def names(paths):
    return [path.rpartition("/dev/")[2] for path in paths]


def of(gpus=None):
    return WorkerSettings(controllers=("c:1",), gpus=gpus).gpu_inventory()


def test_gpus_are_detected_with_their_links_and_files(driver, tmp_path):
    lay_out(tmp_path, {"pci/0000:a0:00.0/drm/renderD128": ""})
    found = of()
    assert [(gpu.numa, gpu.links) for gpu in found.gpus] == [(0, (0, 25, 1)), (0, (25, 0, 1)), (1, (1, 1, 0))]
    assert (found.gpus[0].model, found.gpus[0].mem_mb, driver.sessions) == ("NVIDIA A100-SXM4-40GB", 40_960, 0)
    assert (found.devices[0].name, names(found.devices[0].files)) == ("GPU-0abc", ["nvidia2", "dri/renderD128"])
    assert names(found.files) == ["dri/renderD128", "nvidia0", "nvidia1", "nvidia2"]


def test_the_loss_of_a_gpu_changes_no_others_index_or_name(driver):
    before = of()
    assert inventory.vanished(before.gpus) == ""
    driver.fallen = {1}
    assert inventory.vanished(before.gpus) == "GPU 1 (GPU-1abc) has vanished"
    assert (of().devices, of().files, of().trouble) == (before.devices[::2], before.files, "")
    driver.fallen = {0, 1, 2}
    assert "GPU is lost" in of().trouble


@pytest.mark.parametrize("names_instances", [True, False])
def test_a_gpu_in_mig_mode_is_offered_only_as_its_instances(driver, names_instances):
    whole = of().gpus
    driver.mig, driver.names_instances = {0: {0, 2}, 1: set()}, names_instances
    found = of()
    assert [(gpu.index, gpu.uuid) for gpu in found.gpus] == [(2, "GPU-2abc"), (100, "MIG-00abc"), (102, "MIG-02abc")]
    instance = found.gpus[2]
    assert (instance.model, instance.mem_mb, instance.links) == ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4864, (1, 6, 0))
    assert names(found.devices[2].files) == ["nvidia2", "nvidia-caps/nvidia-cap84", "nvidia-caps/nvidia-cap85"]
    assert inventory.vanished(found.gpus) == "" and inventory.vanished(whole).count("vanished") == 2


@pytest.mark.parametrize(
    ("variable", "indexes"),
    [
        ("2, 1", [1, 2]),
        ("GPU-2a", [2]),
        ("0", [100, 102]),
        ("GPU-0abc", [100, 102]),
        ("MIG-02abc,1", [1, 102]),
        ("1,-1,2", [1]),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_the_workers_own_variable_is_honoured(driver, monkeypatch, variable, indexes):
    driver.mig = {0: {0, 2}}
    everything = of()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    found = of()
    assert [gpu.index for gpu in found.gpus] == [device.index for device in found.devices] == indexes
    assert found.files == everything.files and all(len(gpu.links) == len(indexes) for gpu in found.gpus)


@pytest.mark.parametrize(
    ("error", "bound_to", "control_file", "trouble"),
    [
        ("LIBRARY_NOT_FOUND", None, False, False),
        ("DRIVER_NOT_LOADED", None, False, False),
        ("LIBRARY_NOT_FOUND", "nouveau", False, False),
        ("LIBRARY_NOT_FOUND", "nvidia", False, False),
        ("DRIVER_NOT_LOADED", "vfio-pci", False, False),
        ("LIBRARY_NOT_FOUND", "nvidia", True, True),
        ("LIBRARY_NOT_FOUND", "", False, True),
        ("DRIVER_NOT_LOADED", "nouveau", False, True),
        ("LIB_RM_VERSION_MISMATCH", None, False, True),
    ],
)
def test_an_nvml_error_is_trouble_unless_the_host_has_no_gpu_for_it(
    driver, tmp_path, error, bound_to, control_file, trouble
):
    driver.error = getattr(pynvml, f"NVML_ERROR_{error}")
    if bound_to is not None:
        lay_out(tmp_path / "pci/gpu", {"vendor": "0x10de\n", "class": "0x030200\n"})
    if bound_to:
        (tmp_path / "pci/gpu/driver").symlink_to(f"../../drivers/{bound_to}")
    if control_file:
        (tmp_path / "dev/nvidiactl").touch()
    assert (of().gpus, bool(of().trouble), of(0).trouble) == ((), trouble, "")


def test_declared_gpus_are_the_real_ones_of_their_index(driver, monkeypatch):
    assert [device.name for device in of((DeclaredGpu(model="A100"),) * 4).devices] == [
        "GPU-0abc",
        "GPU-1abc",
        "GPU-2abc",
        "",
    ]
    assert names(of(4).devices[3].files) == ["nvidia3"] and len(of(0).files) == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-2abc,1,0")
    assert [(device.index, device.name) for device in of(2).devices] == [(1, ""), (2, "")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [gpu.model for gpu in of((DeclaredGpu(model="a"), DeclaredGpu(model="b"))).gpus] == ["b"]


def test_the_files_of_gpus_beside_the_declared_ones_are_hidden_too(driver, tmp_path):
    lay_out(tmp_path, {"dev/renderD128": "", "dev/renderD129": ""})
    found = of((DeclaredGpu(files=(f"{tmp_path}/dev/renderD129",)),))
    assert (found.devices[0].name, names(found.devices[0].files)) == ("", ["renderD129"])
    assert "renderD128" in names(found.files)


@pytest.mark.parametrize(
    ("uuids", "hidden", "cuda", "rocr"),
    [
        (True, False, "GPU-3,GPU-1", "3,1"),
        (True, True, "GPU-3,GPU-1", "1,0"),
        (False, False, "3,1", "3,1"),
        (False, True, "1,0", "1,0"),
    ],
)
def test_each_runtime_is_shown_the_same_gpus(uuids, hidden, cuda, rocr):
    job = assignment(share=Share("w1", 1, 1, gpus=(GpuUse(3, 100, 0), GpuUse(1, 100, 0))))
    gpus = JobGpus(job, [GpuDevice(index, f"GPU-{index}" * uuids) for index in range(4)], hidden)
    shown = gpus.variables(gpus.indexes)
    assert (shown["CUDA_VISIBLE_DEVICES"], shown["ROCR_VISIBLE_DEVICES"]) == (cuda, rocr)
    assert shown["HIP_VISIBLE_DEVICES"] == shown["GPU_DEVICE_ORDINAL"] == "0,1"
