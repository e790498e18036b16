"""The host's block devices, by the MAJOR:MINOR that cgroups know them by."""

import glob
import os

from hasched.worker.keeper.process import procfs


def every_disk() -> list[str]:
    return [number for path in glob.glob("/sys/block/*/dev") if (number := procfs.read(path).strip().decode())]


def is_stacked(number: str) -> bool:
    """Whether it passes its requests on to other devices, as RAID, LVM and loop devices do, which count them again."""
    folder = f"/sys/dev/block/{number}"
    return bool(glob.glob(f"{folder}/slaves/*")) or os.path.exists(f"{folder}/loop")
