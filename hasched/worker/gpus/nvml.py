"""What NVIDIA's driver says that this host has. Every call blocks, on a broken driver for good."""

import contextlib
import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from hasched.model.cluster import Gpu
from hasched.model.steps import GpuReading
from hasched.worker.facts import numa_place

log = logging.getLogger(__name__)
T = TypeVar("T")

DEV = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
MIG_MINORS = Path("/proc/driver/nvidia-caps/mig-minors")
MIG_STRIDE = 100
"""The MIG instances of GPU 0 have the indexes from 100, those of GPU 1 from 200, and so on."""
MAX_NVLINKS = 36
# NVML ranks a common ancestor from 0 (one board) to 50 (across sockets), in tens.
FARTHEST_ANCESTOR = 50
NVLINK_QUALITY = 10
ONE_BOARD = 6


class NvmlError(Exception):
    """The host has NVIDIA GPUs, and cannot say which."""


class Found(NamedTuple):
    """A whole GPU, or a MIG instance."""

    gpu: Gpu
    files: tuple[str, ...]
    whole_index: int
    """Of the GPU that it is, or is a part of."""
    whole_uuid: str


def survey() -> list[Found]:
    """In the order of their indexes. A GPU in MIG mode is there only as its instances. Raises `NvmlError`."""
    nvml = importlib.import_module("pynvml")
    try:
        with _session(nvml):
            wholes = _wholes(nvml)
            found = [each for index, handle in wholes.items() for each in _describe(nvml, index, handle)]
            return _linked(nvml, sorted(found, key=lambda each: each.gpu.index), wholes)
    except nvml.NVMLError as error:
        absent = error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND
        if (absent or error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED) and not _expects_driver(has_library=not absent):
            return []
        raise NvmlError(f"NVML says: {error}") from None
    except OSError as error:
        raise NvmlError(f"cannot read {error.filename}: {error.strerror}") from None


def answering() -> set[str]:
    """The UUIDs of the GPUs and MIG instances that are there now. Raises `NvmlError`."""
    nvml = importlib.import_module("pynvml")
    try:
        with _session(nvml):
            handles = [_ask(nvml, nvml.nvmlDeviceGetHandleByIndex, index) for index in range(nvml.nvmlDeviceGetCount())]
            wholes = [each for each in handles if each is not None and _ask(nvml, nvml.nvmlDeviceGetUUID, each)]
            usable = [_instances(nvml, each).values() if _in_mig_mode(nvml, each) else [each] for each in wholes]
            return {_text(nvml.nvmlDeviceGetUUID(handle)) for handles in usable for handle in handles}
    except nvml.NVMLError as error:
        raise NvmlError(f"NVML says: {error}") from None


def readings(gpus: Sequence[Gpu], now: float) -> tuple[GpuReading, ...]:
    """Of those that answer. A MIG instance does not tell how busy it is. Raises `NvmlError`."""
    nvml = importlib.import_module("pynvml")
    try:
        with _session(nvml):
            handles = {gpu.index: _ask(nvml, nvml.nvmlDeviceGetHandleByUUID, gpu.uuid) for gpu in gpus if gpu.uuid}
            return tuple(_reading(nvml, index, each, now) for index, each in handles.items() if each is not None)
    except nvml.NVMLError as error:
        raise NvmlError(f"NVML says: {error}") from None


def _reading(nvml: Any, index: int, handle: Any, now: float) -> GpuReading:
    rates = _ask(nvml, nvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _ask(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    running = _ask(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    processes = {each.pid: (each.usedGpuMemory or 0) >> 20 for each in running}
    # What the whole GPU has in use includes a few hundred MiB of the driver's own, so the processes' sum goes first.
    used = sum(processes.values()) or (memory.used >> 20 if memory and processes else 0)
    return GpuReading(index, now, min(rates.gpu, 100) if rates else None, used, processes)


def _expects_driver(has_library: bool) -> bool:
    """Not so for a GPU that is passed to a virtual machine, left to nouveau, or kept from this container."""
    for device in PCI_DEVICES.glob("*"):
        if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03"):
            driver = (device / "driver").readlink().name if (device / "driver").is_symlink() else ""
            if not driver or (has_library and driver == "nouveau"):
                return True
    return (DEV / "nvidiactl").exists()


@contextlib.contextmanager
def _session(nvml: Any) -> Iterator[None]:
    nvml.nvmlInit()
    try:
        yield
    finally:
        nvml.nvmlShutdown()


def _ask(nvml: Any, question: Callable[..., T], *arguments: object, but: tuple[int, ...] | None = None) -> T | None:
    """None on an error: any, or with `but` only those."""
    try:
        return question(*arguments)
    except nvml.NVMLError as error:
        if but is not None and error.value not in but:
            raise
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _wholes(nvml: Any) -> dict[int, Any]:
    """The handles by index. A GPU that has fallen off the bus is left out, so long as another answers."""
    handles, failure = {}, None
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            nvml.nvmlDeviceGetUUID(handle := nvml.nvmlDeviceGetHandleByIndex(index))
            handles[index] = handle
        except nvml.NVMLError as error:
            log.warning("GPU %d is not offered; NVML says: %s", index, failure := error)
    if failure and not handles:
        raise failure
    return handles


def _in_mig_mode(nvml: Any, handle: Any) -> bool:
    unknown = nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND
    modes = _ask(nvml, nvml.nvmlDeviceGetMigMode, handle, but=unknown)
    return modes is not None and modes[0] == nvml.NVML_DEVICE_MIG_ENABLE


def _instances(nvml: Any, handle: Any) -> dict[int, Any]:
    slots, empty = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)), (nvml.NVML_ERROR_NOT_FOUND,)
    handles = {slot: _ask(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot, but=empty) for slot in slots}
    return {slot: each for slot, each in handles.items() if each is not None}


def _describe(nvml: Any, index: int, handle: Any) -> Iterator[Found]:
    name, uuid = _text(nvml.nvmlDeviceGetName(handle)), _text(nvml.nvmlDeviceGetUUID(handle))
    device = PCI_DEVICES / _bus(nvml.nvmlDeviceGetPciInfo(handle))
    # The number in a device file's name need not be the index. Under WSL there is no such file.
    minor = _ask(nvml, nvml.nvmlDeviceGetMinorNumber, handle, but=(nvml.NVML_ERROR_NOT_SUPPORTED,))
    files, numa = () if minor is None else (f"{DEV}/nvidia{minor}",), _numa(device)
    if not _in_mig_mode(nvml, handle):
        drawing = sorted(f"{DEV}/dri/{node.name}" for node in device.glob("drm/*"))
        yield Found(Gpu(index, name, _memory(nvml, handle), numa, uuid), (*files, *drawing), index, uuid)
        return
    for slot, instance in _instances(nvml, handle).items():
        model, own = _mig_model(nvml, name, instance), _text(nvml.nvmlDeviceGetUUID(instance))
        gpu = Gpu(MIG_STRIDE * (index + 1) + slot, model, _memory(nvml, instance), numa, own)
        yield Found(gpu, (*files, *_mig_files(nvml, minor, instance)), index, uuid)


def _memory(nvml: Any, handle: Any) -> int:
    """A GPU that uses the host's memory has none of its own."""
    memory = _ask(nvml, nvml.nvmlDeviceGetMemoryInfo, handle, but=(nvml.NVML_ERROR_NOT_SUPPORTED,))
    return memory.total >> 20 if memory else 0


def _mig_model(nvml: Any, whole: str, instance: Any) -> str:
    """As in `NVIDIA A100-SXM4-40GB MIG 1g.5gb`. Early drivers give an instance no such name."""
    if " MIG " in (name := _text(_ask(nvml, nvml.nvmlDeviceGetName, instance) or "")):
        return name
    size = nvml.nvmlDeviceGetAttributes(instance)
    part = f"{size.computeInstanceSliceCount}c." if size.computeInstanceSliceCount < size.gpuInstanceSliceCount else ""
    return f"{whole} MIG {part}{size.gpuInstanceSliceCount}g.{-(-size.memorySizeMB // 1024)}gb"


def _mig_files(nvml: Any, minor: int | None, instance: Any) -> list[str]:
    """The capabilities that open its GPU instance and its compute instance. A container may not see their table."""
    words = MIG_MINORS.read_text().split() if MIG_MINORS.exists() else []
    minors = dict(zip(words[::2], words[1::2], strict=False))
    outer = f"gpu{minor}/gi{nvml.nvmlDeviceGetGpuInstanceId(instance)}"
    names = f"{outer}/access", f"{outer}/ci{nvml.nvmlDeviceGetComputeInstanceId(instance)}/access"
    return [f"{DEV}/nvidia-caps/nvidia-cap{minors[name]}" for name in names if name in minors]


def _bus(info: Any) -> str:
    """NVML pads the PCI domain to eight digits, and sysfs to four."""
    return _text(info.busId).lower()[-12:]


def _numa(device: Path) -> int:
    try:
        return numa_place(int((device / "numa_node").read_text()))
    except (OSError, ValueError):
        return 0


def _linked(nvml: Any, found: list[Found], wholes: dict[int, Any]) -> list[Found]:
    quality = {index: _links(nvml, index, wholes) for index in wholes}

    def links(one: Found) -> tuple[int, ...]:
        return tuple(0 if other is one else quality[one.whole_index][other.whole_index] for other in found)

    return [each._replace(gpu=replace(each.gpu, links=links(each))) for each in found]


def _links(nvml: Any, index: int, wholes: dict[int, Any]) -> dict[int, int]:
    """To each GPU: from 1 (across sockets) to 6 (one board), and ten more for each direct NVLink."""
    handle, quality = wholes[index], {index: ONE_BOARD}
    active = [link for link in range(MAX_NVLINKS) if _ask(nvml, nvml.nvmlDeviceGetNvLinkState, handle, link)]
    peers = [_bus(info) for link in active if (info := _ask(nvml, nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link))]
    for other in wholes.keys() - {index}:
        ancestor = _ask(nvml, nvml.nvmlDeviceGetTopologyCommonAncestor, handle, wholes[other])
        nearness = 1 + (FARTHEST_ANCESTOR - int(FARTHEST_ANCESTOR if ancestor is None else ancestor)) // 10
        quality[other] = nearness + NVLINK_QUALITY * peers.count(_bus(nvml.nvmlDeviceGetPciInfo(wholes[other])))
    return quality
