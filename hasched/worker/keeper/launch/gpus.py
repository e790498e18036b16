"""The variables that show a process its GPUs, whoever made them. No I/O.

CUDA, and NVIDIA's OpenCL, read `CUDA_VISIBLE_DEVICES`. A position in it would name another GPU once one is lost, so it
holds UUIDs where they are known. On AMD, `ROCR_VISIBLE_DEVICES` picks first; HIP and OpenCL then count from 0 among
what is left, by `HIP_VISIBLE_DEVICES` and `GPU_DEVICE_ORDINAL`. HIP would otherwise take CUDA's variable for its own.
Every runtime numbers only the GPUs whose device files it can open.
"""

from collections.abc import Sequence

from hasched.model.launch import Assignment
from hasched.worker.keeper.protocol import GpuDevice


class JobGpus:
    def __init__(self, job: Assignment, devices: Sequence[GpuDevice], others_hidden: bool) -> None:
        self.indexes = list(dict.fromkeys(gpu.index for gpu in job.share.gpus))
        """In task order."""
        self._uuids = {device.index: device.name for device in devices}
        self._positions = {index: str(n if others_hidden else index) for n, index in enumerate(sorted(self.indexes))}

    def names(self, indexes: Sequence[int]) -> str:
        return ",".join(self._uuids.get(index) or self._positions[index] for index in indexes)

    def variables(self, indexes: Sequence[int]) -> dict[str, str]:
        """All are set even for no GPU, so that no value of the submitter's is left."""
        counted = ",".join(map(str, range(len(indexes))))
        values = {
            "CUDA_VISIBLE_DEVICES": self.names(indexes),
            "ROCR_VISIBLE_DEVICES": ",".join(self._positions[index] for index in indexes),
            "HIP_VISIBLE_DEVICES": counted,
            "GPU_DEVICE_ORDINAL": counted,
        }
        # NVML numbers GPUs by bus, and CUDA only when told to.
        return values | ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if indexes else {})

    def of_step(self, extra_env: dict[str, str]) -> dict[str, str]:
        """`srun` knows only indexes, and names those of a task in `SLURM_STEP_GPUS`."""
        if "SLURM_STEP_GPUS" not in extra_env:
            return {}
        own = {str(index): index for index in self.indexes}
        indexes = [own[word] for word in dict.fromkeys(extra_env["SLURM_STEP_GPUS"].split(",")) if word in own]
        return self.variables(indexes) | {"HASCHED_TASK_GPUS": self.names(indexes)}
