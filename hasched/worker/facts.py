"""What this host has to offer: CPUs, memory, NUMA nodes and cards, detected unless the settings declare them.

Offered cores are numbered from 0 in the order of `core_order`, whatever the kernel calls them. Cards come from NVML
through the optional package nvidia-ml-py; without it, or without a driver, a host has none.
"""

import contextlib
import importlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil

from hasched.model.cluster import Facts, Gpu
from hasched.version import __version__

log = logging.getLogger(__name__)
T = TypeVar("T")

NODES = Path("/sys/devices/system/node")
PCI_DEVICES = Path("/sys/bus/pci/devices")
MAX_NVLINKS = 36
# NVML ranks a common ancestor from 0 (one board) to 50 (across sockets), in tens.
FARTHEST_ANCESTOR = 50
NVLINK_QUALITY = 10


def detect(
    cpus: int | None = None, mem_mb: int | None = None, gpus: tuple[Gpu, ...] | None = None, numa: int | None = None
) -> Facts:
    """Each argument that is given replaces what is detected. `numa` is a number of equal nodes."""
    cpus = cpus or len(core_order())
    return Facts(
        cpus=cpus,
        mem_mb=mem_mb or psutil.virtual_memory().total >> 20,
        gpus=detect_gpus() if gpus is None else gpus,
        numa=_even_nodes(cpus, numa) if numa else _real_nodes(cpus),
        version=__version__,
    )


def core_order() -> tuple[int, ...]:
    """The kernel's numbers of the cores that this process may use, node by node."""
    return tuple(core for cores in _cores_by_node().values() for core in cores)


def made_up_gpus(count: int, model: str = "made-up", mem_mb: int = 16_384, numa_nodes: int = 1) -> tuple[Gpu, ...]:
    """Cards for trying out placement, spread evenly over the nodes. Having no UUID, they never vanish."""
    return tuple(Gpu(index, model, mem_mb, index * max(numa_nodes, 1) // count) for index in range(count))


def detect_gpus() -> tuple[Gpu, ...]:
    try:
        with _nvml() as nvml:
            cards = _cards(nvml)
            return tuple(_describe(nvml, index, cards) for index in cards)
    except _NoNvml as error:
        if Path("/dev/nvidiactl").exists():
            log.warning("this host has an NVIDIA driver but offers no cards: %s", error)
        return ()


def missing_gpus(offered: tuple[Gpu, ...]) -> str:
    """Why the host must be drained, where a card that was detected no longer answers. Blocks."""
    if not (expected := [gpu for gpu in offered if gpu.uuid]):
        return ""
    try:
        with _nvml() as nvml:
            present = {index: _uuid(nvml, card) for index, card in _cards(nvml).items()}
    except _NoNvml as error:
        return f"the GPUs no longer answer: {error}"
    return "; ".join(
        f"GPU {gpu.index} ({gpu.uuid}) has vanished" for gpu in expected if present.get(gpu.index) != gpu.uuid
    )


def _cores_by_node() -> dict[int, list[int]]:
    allowed = os.sched_getaffinity(0)
    nodes = {
        int(path.parent.name[4:]): sorted(allowed.intersection(_cpu_list(path.read_text())))
        for path in NODES.glob("node[0-9]*/cpulist")
    }
    nodes = {node: cores for node, cores in sorted(nodes.items()) if cores}
    return nodes if sum(map(len, nodes.values())) == len(allowed) else {0: sorted(allowed)}


def _cpu_list(text: str) -> Iterator[int]:
    for part in filter(None, text.strip().split(",")):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


def _real_nodes(cpus: int) -> tuple[tuple[int, ...], ...]:
    """Offered cores beyond the real ones wrap around, as the keeper binds them."""
    node_of = [place for place, cores in enumerate(_cores_by_node().values()) for _ in cores]
    nodes: dict[int, list[int]] = {}
    for core in range(cpus):
        nodes.setdefault(node_of[core % len(node_of)], []).append(core)
    return tuple(map(tuple, nodes.values())) if len(nodes) > 1 else ()


def _even_nodes(cpus: int, count: int) -> tuple[tuple[int, ...], ...]:
    count = min(count, cpus)
    nodes = tuple(tuple(range(node * cpus // count, (node + 1) * cpus // count)) for node in range(count))
    return nodes if count > 1 else ()


class _NoNvml(Exception):
    pass


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        raise _NoNvml("nvidia-ml-py is not installed; install hasched[gpu]") from None
    try:
        nvml.nvmlInit()
        try:
            yield nvml
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        raise _NoNvml(f"NVML says: {error}") from None


def _ask(nvml: Any, question: Callable[..., T], *arguments: object) -> T | None:
    """None where the card lacks the feature, or has fallen off the bus."""
    try:
        return question(*arguments)
    except nvml.NVMLError:
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _cards(nvml: Any) -> dict[int, Any]:
    """The handles of the cards that answer, by index."""
    handles = {index: _ask(nvml, nvml.nvmlDeviceGetHandleByIndex, index) for index in range(nvml.nvmlDeviceGetCount())}
    return {index: card for index, card in handles.items() if card is not None and _uuid(nvml, card)}


def _uuid(nvml: Any, card: Any) -> str:
    return _text(_ask(nvml, nvml.nvmlDeviceGetUUID, card) or "")


def _describe(nvml: Any, index: int, cards: dict[int, Any]) -> Gpu:
    card = cards[index]
    memory = _ask(nvml, nvml.nvmlDeviceGetMemoryInfo, card)
    linked = _nvlink_peers(nvml, card)
    return Gpu(
        index=index,
        model=_text(nvml.nvmlDeviceGetName(card)),
        mem_mb=memory.total >> 20 if memory else 0,
        numa=_node_of_bus(_bus(nvml.nvmlDeviceGetPciInfo(card))),
        uuid=_uuid(nvml, card),
        links=tuple(0 if other == index else _link(nvml, card, cards[other], linked) for other in cards),
    )


def _bus(info: Any) -> str:
    """NVML pads the PCI domain to eight digits, and sysfs to four."""
    return _text(info.busId).lower()[-12:]


def _node_of_bus(bus: str) -> int:
    try:
        return list(_cores_by_node()).index(int((PCI_DEVICES / bus / "numa_node").read_text()))
    except (OSError, ValueError):
        return 0


def _nvlink_peers(nvml: Any, card: Any) -> list[str]:
    active = [link for link in range(MAX_NVLINKS) if _ask(nvml, nvml.nvmlDeviceGetNvLinkState, card, link)]
    return [_bus(info) for link in active if (info := _ask(nvml, nvml.nvmlDeviceGetNvLinkRemotePciInfo, card, link))]


def _link(nvml: Any, card: Any, other: Any, linked: list[str]) -> int:
    """From 1 (across sockets) to 6 (one board), and ten more for each direct NVLink."""
    ancestor = _ask(nvml, nvml.nvmlDeviceGetTopologyCommonAncestor, card, other)
    nearness = 1 + (FARTHEST_ANCESTOR - int(FARTHEST_ANCESTOR if ancestor is None else ancestor)) // 10
    return nearness + NVLINK_QUALITY * linked.count(_bus(nvml.nvmlDeviceGetPciInfo(other)))
