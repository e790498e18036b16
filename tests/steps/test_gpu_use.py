"""From NVIDIA's driver to what a job has used of its GPUs."""

from types import SimpleNamespace

import pynvml

from hasched.model.cluster import Gpu
from hasched.model.jobs import GpuUse
from hasched.worker.gpus import nvml
from hasched.worker.keeper.steps.meters import GpuMeter
from tests.worker.nvml import Driver, fail


class BusyDriver(Driver):
    percent = 80

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return self.nvmlDeviceGetHandleByIndex(int(uuid[4]))

    def nvmlDeviceGetUtilizationRates(self, index):
        return pynvml.c_nvmlUtilization_t(gpu=self.percent) if index == 0 else fail(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def nvmlDeviceGetComputeRunningProcesses(self, index):
        return [SimpleNamespace(pid=pid, usedGpuMemory=pid << 20) for pid in (100, 300)]


def test_busy_time_is_averaged_and_a_shared_gpu_counts_only_the_jobs_memory(monkeypatch):
    driver, gpus = BusyDriver(monkeypatch.setattr), [Gpu(index, "A100", 0, 0, f"GPU-{index}abc") for index in range(3)]
    driver.fallen = {2}
    whole, shared = GpuMeter([GpuUse(0, 100, 0, exclusive=True)], 1.0), GpuMeter([GpuUse(1, 50, 0)], 1.0)
    # The first is from before the job, and the agent passes one on again until it has the next.
    for at, driver.percent in ((0.5, 100), (2.0, 80), (2.0, 80), (5.0, 20)):
        for meter in (whole, shared):
            meter.take(nvml.readings(gpus, at), {100})
    assert (whole.percent, whole.peak_mb, shared.percent, shared.peak_mb) == (50, 400, None, 100)
    assert driver.sessions == 0
