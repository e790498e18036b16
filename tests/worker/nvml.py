"""A stand-in for NVIDIA's driver. It replaces functions of the real `pynvml`, whose names and errors stay in force."""

import pynvml


def fail(code):
    raise pynvml.NVMLError(code)


class Driver:
    """GPUs 0 and 1 share a switch and two NVLinks; GPU 2 is on the other socket. A handle is an index, or for a MIG
    instance the index and the slot."""

    def __init__(self, replace=setattr):
        self.fallen = set()
        self.error = 0
        self.mig = {}
        """For each GPU in MIG mode, the slots that have an instance."""
        self.names_instances = True
        self.sessions = 0
        for name in dir(self):
            if name.startswith("nvml"):
                assert hasattr(pynvml, name)
                replace(pynvml, name, getattr(self, name))

    def nvmlInit(self):
        if self.error:
            fail(self.error)
        self.sessions += 1

    def nvmlShutdown(self):
        self.sessions -= 1

    def nvmlDeviceGetCount(self):
        return 3

    def nvmlDeviceGetHandleByIndex(self, index):
        return fail(pynvml.NVML_ERROR_GPU_IS_LOST) if index in self.fallen else index

    def nvmlDeviceGetUUID(self, handle):
        return f"GPU-{handle}abc" if isinstance(handle, int) else "MIG-{}{}abc".format(*handle)

    def nvmlDeviceGetName(self, handle):
        if isinstance(handle, int):
            return "NVIDIA A100-SXM4-40GB"
        return "NVIDIA A100-SXM4-40GB MIG 1g.5gb" if self.names_instances else fail(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def nvmlDeviceGetMinorNumber(self, index):
        return 2 - index

    def nvmlDeviceGetMemoryInfo(self, handle):
        if handle in self.mig:
            fail(pynvml.NVML_ERROR_NO_PERMISSION)
        return pynvml.c_nvmlMemory_t(total=40 << 30 if isinstance(handle, int) else 4864 << 20)

    def nvmlDeviceGetPciInfo(self, index):
        return pynvml.nvmlPciInfo_t(busId=f"00000000:A{index}:00.0".encode())

    def nvmlDeviceGetNvLinkState(self, index, link):
        return fail(pynvml.NVML_ERROR_NOT_SUPPORTED) if index == 2 or link >= 2 else 1

    def nvmlDeviceGetNvLinkRemotePciInfo(self, index, link):
        return self.nvmlDeviceGetPciInfo(1 - index)

    def nvmlDeviceGetTopologyCommonAncestor(self, index, other):
        return pynvml.NVML_TOPOLOGY_SYSTEM if 2 in (index, other) else pynvml.NVML_TOPOLOGY_SINGLE

    def nvmlDeviceGetMigMode(self, index):
        """GPU 2 knows no MIG, and the others would have it after a reset."""
        return fail(pynvml.NVML_ERROR_NOT_SUPPORTED) if index == 2 else [int(index in self.mig), 1]

    def nvmlDeviceGetMaxMigDeviceCount(self, index):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, index, slot):
        return (index, slot) if slot in self.mig[index] else fail(pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetGpuInstanceId(self, instance):
        return 7 + instance[1]

    def nvmlDeviceGetComputeInstanceId(self, instance):
        return 0

    def nvmlDeviceGetAttributes(self, instance):
        return pynvml.c_nvmlDeviceAttributes(gpuInstanceSliceCount=1, computeInstanceSliceCount=1, memorySizeMB=4864)
