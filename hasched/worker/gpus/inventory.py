"""The GPUs that a worker offers: those detected or declared, less those that its own variable leaves out."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hasched.model.cluster import Gpu
from hasched.worker.facts import MADE_UP
from hasched.worker.gpus import nvml
from hasched.worker.gpus.nvml import Found, NvmlError
from hasched.worker.keeper.protocol import GpuDevice

CUDA = "CUDA_VISIBLE_DEVICES"


class Inventory(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    devices: tuple[GpuDevice, ...] = ()
    files: tuple[str, ...] = ()
    """Of all the host's GPUs, offered or not."""
    trouble: str = ""
    """Why it is not known which GPUs there are."""


def detected(environ: Mapping[str, str] = os.environ) -> Inventory:
    """Blocks."""
    try:
        found = nvml.survey()
    except NvmlError as error:
        # A worker that is to use no GPU has no need of the driver.
        trouble = f"the GPUs cannot be detected ({error}); fix the driver, or set gpus = 0"
        return Inventory(files=_all_files(()), trouble="" if environ.get(CUDA) in ("", "-1") else trouble)
    wanted = _named(environ[CUDA], found) if CUDA in environ else [each.gpu.index for each in found]
    gpus, files = _only([each.gpu for each in found], wanted), {each.gpu.index: each.files for each in found}
    devices = tuple(GpuDevice(gpu.index, gpu.uuid, files[gpu.index], gpu.numa) for gpu in gpus)
    return Inventory(gpus, devices, _all_files(path for each in found for path in each.files))


def declared(
    gpus: Sequence[Gpu], files: Mapping[int, tuple[str, ...]], counted: bool, environ: Mapping[str, str] = os.environ
) -> Inventory:
    """GPUs that are only `counted` take the indexes in the worker's variable. Blocks.

    One that has no `files` is NVIDIA's GPU of its index, if there is such a one. A made-up one keeps its number for
    a name, so that a trial goes the same on any host.
    """
    found: list[Found] = []
    with contextlib.suppress(NvmlError):
        found = nvml.survey()
    if variable := environ.get(CUDA) or environ.get("ROCR_VISIBLE_DEVICES"):
        wanted = _named(variable, found, any_number=True)
        if counted:
            gpus = [replace(gpu, index=index) for gpu, index in zip(gpus, sorted(wanted[: len(gpus)]), strict=False)]
        gpus = _only(gpus, wanted)
    real = {each.gpu.index: each for each in found}

    def device(gpu: Gpu) -> GpuDevice:
        if gpu.index not in files and (same := real.get(gpu.index)):
            return GpuDevice(gpu.index, "" if gpu.model == MADE_UP else same.gpu.uuid, same.files, gpu.numa)
        return GpuDevice(gpu.index, "", files.get(gpu.index, (f"{nvml.DEV}/nvidia{gpu.index}",)), gpu.numa)

    devices = tuple(map(device, gpus))
    listed = [path for paths in files.values() for path in paths]
    # A runtime numbers the GPUs that it can open, so those that are not declared must be hidden too.
    listed += [other for path in listed for other in glob.glob(re.sub(r"[0-9]+\Z", "[0-9]*", glob.escape(path)))]
    listed += [path for each in found for path in each.files] + [path for each in devices for path in each.files]
    return Inventory(tuple(gpus), devices, _all_files(listed))


def vanished(offered: Iterable[Gpu]) -> str:
    """Which detected GPUs no longer answer. Blocks. Raises `NvmlError`."""
    present = nvml.answering()
    return "; ".join(f"GPU {gpu.index} ({gpu.uuid}) has vanished" for gpu in offered if gpu.uuid not in present)


def _named(variable: str, found: Sequence[Found], any_number: bool = False) -> list[int]:
    """The indexes. As for CUDA, an entry is a number or the start of a UUID, and a malformed one ends the list."""
    indexes: list[int] = []
    for entry in map(str.strip, variable.split(",")):
        if number := re.fullmatch(r"[0-9]{1,4}", entry):
            named = [each.gpu.index for each in found if each.whole_index == int(entry)]
        else:
            named = [each.gpu.index for each in found if entry[4:] and _has_uuid(each, entry)]
        if not (named or number):
            break
        indexes += named or ([int(entry)] if any_number else [])
    return list(dict.fromkeys(indexes))


def _has_uuid(found: Found, start: str) -> bool:
    return found.gpu.uuid.startswith(start) or found.whole_uuid.startswith(start)


def _only(gpus: Sequence[Gpu], indexes: Sequence[int]) -> tuple[Gpu, ...]:
    places = [place for place, gpu in enumerate(gpus) if gpu.index in indexes]
    kept = (gpus[place] for place in places)
    return tuple(replace(gpu, links=gpu.links and tuple(gpu.links[place] for place in places)) for gpu in kept)


def _all_files(known: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({*known, *map(str, nvml.DEV.glob("nvidia[0-9]*"))}))
